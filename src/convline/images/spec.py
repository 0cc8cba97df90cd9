"""The specification of a model's input, which the model file stores."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from convline.stored_keys import select_fields

Pixels = NDArray[np.uint8]
IntensityRange = tuple[float, float]
Size = tuple[int, int]  # height and width

# Grey, because white or black would hide a drawing in that colour on a transparent background.
BACKGROUND_RGB = (128, 128, 128)
# A model keeps the decoder version that it was trained with. Version 1 ignores ICC profiles, and
# reads every TIFF with Pillow, which inverts or scrambles some variants.
DECODER_VERSION = 2

_STANDARD_SIDES = (28, 32, 48, 64, 96, 128, 160, 224)


@dataclass(frozen=True)
class InputSpec:
    """How images are decoded for a model. Defaults apply to model files that lack a field."""

    size: Size
    # The values of black and white in 16-bit and float images. None: each image's extremes.
    intensity_range: IntensityRange | None = None
    decoder_version: int = 1
    is_high_bit_depth: bool = False  # whether it was trained on 16-bit or float images
    # With `intensity_range`: the lowest and highest peak value among the dataset's images.
    peak_range: IntensityRange | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Parse the `input` value of the model metadata."""
        size = stored["size"]
        intensity_range = stored["levels"]
        height, width = (size, size) if isinstance(size, int) else size
        converted: dict[str, Any] = {
            "size": (height, width),
            "intensity_range": intensity_range and tuple(intensity_range),
            "peak_range": tuple(stored.get("peak_range") or ()) or None,
        }
        return cls(**select_fields(cls, stored) | converted)


def round_to_standard_side(side: float) -> int:
    """Return the standard input side length that is nearest to `side` on a log scale."""
    return min(_STANDARD_SIDES, key=lambda standard: max(standard / side, side / standard))


def get_equivalent_square(size: Size) -> Size:
    """Return `size` if it is square, or else the standard square of about the same area."""
    if size[0] == size[1]:
        return size
    side = round_to_standard_side(math.sqrt(size[0] * size[1]))
    return side, side
