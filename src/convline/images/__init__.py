"""Image decoding, from a file to the input pixels of a model, for both training and inference."""

from convline.images.decoder import (
    DecodedImage,
    decode_full_size,
    decode_image,
    decode_model_input,
    decode_preview,
    get_upright_size,
)
from convline.images.formats import MAX_PIXELS, is_image, open_image
from convline.images.spec import (
    BACKGROUND_RGB,
    DECODER_VERSION,
    InputSpec,
    IntensityRange,
    Pixels,
    Size,
)

__all__ = [
    "BACKGROUND_RGB",
    "DECODER_VERSION",
    "MAX_PIXELS",
    "DecodedImage",
    "InputSpec",
    "IntensityRange",
    "Pixels",
    "Size",
    "decode_full_size",
    "decode_image",
    "decode_model_input",
    "decode_preview",
    "get_upright_size",
    "is_image",
    "open_image",
]
