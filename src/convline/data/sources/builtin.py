"""Build the named datasets. Each is cached as a zip, and then read like any other source."""

import io
import math
import random
import re
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZipInfo

from PIL import Image, ImageDraw

from convline.console import log_info
from convline.errors import ConvlineError, describe_root_cause
from convline.storage.cache import DirectoryCache
from convline.storage.conversion import build_cached_zip

_XO_IMAGES_PER_CLASS = 1000
_XO_SUPERSAMPLING = 4  # Pillow draws without antialiasing
_XO_CANVAS_SIZE = 28 * _XO_SUPERSAMPLING


def build_builtin_dataset(name: str, download_directory: Path, cache: DirectoryCache) -> Path:
    """Return the path of a zip with the dataset `name` as class directories of PNG files."""
    images = _generate_xo() if name == "xo" else _load_torchvision(name, download_directory)
    members = ((ZipInfo(path), _encode_png(image)) for path, image in images)
    return build_cached_zip(cache, [name, str(download_directory)], members)


def _load_torchvision(name: str, download_directory: Path) -> Iterator[tuple[str, Image.Image]]:
    """Yield `(path, image)` for each training and test image of a torchvision dataset."""
    log_info(f"Loading {name} with torchvision, from {download_directory} or else the internet.")
    from torchvision.datasets import CIFAR10, MNIST, FashionMNIST

    dataset_class = {"mnist": MNIST, "fashion_mnist": FashionMNIST, "cifar10": CIFAR10}[name]
    for split in ("train", "test"):
        try:
            dataset = dataset_class(download_directory, train=split == "train", download=True)
        except (OSError, RuntimeError) as error:
            raise ConvlineError(
                f"{name} is not in {download_directory}, and could not be downloaded "
                f"({describe_root_cause(error)}). To use an existing copy, set data.source to "
                "the directory where torchvision stores it."
            ) from error
        # MNIST's classes are called "0 - zero", and Fashion-MNIST has a "T-shirt/top".
        class_names = [re.sub(r" - .*", "", label).replace("/", "_") for label in dataset.classes]
        for index, (image, target) in enumerate(dataset):
            yield f"{split}/{class_names[target]}/{index:05}.png", image


def _generate_xo() -> Iterator[tuple[str, Image.Image]]:
    """Yield `(path, image)` for a fixed set of drawings of the letters X and O."""
    generator = random.Random(0)
    for index in range(_XO_IMAGES_PER_CLASS):
        for letter in "XO":
            yield f"{letter}/{index:04}.png", _draw_letter(letter, generator)


def _draw_letter(letter: str, generator: random.Random) -> Image.Image:
    """Return a 28x28 X or O with a random size, aspect ratio, rotation, position and line width."""
    radius = _XO_CANVAS_SIZE * generator.uniform(0.2, 0.36)
    aspect_ratio = generator.uniform(0.75, 1)
    rotation = generator.uniform(-0.45, 0.45)
    max_offset = 0.43 * _XO_CANVAS_SIZE - radius
    center = complex(
        *(_XO_CANVAS_SIZE / 2 + generator.uniform(-max_offset, max_offset) for _ in "xy")
    )

    def compute_point(angle: float) -> tuple[float, float]:
        unrotated = complex(aspect_ratio * math.cos(angle), math.sin(angle))
        point = center + radius * unrotated * complex(math.cos(rotation), math.sin(rotation))
        return point.real, point.imag

    if letter == "X":
        stroke_angles = [[angle, angle + math.pi] for angle in (math.pi / 4, -math.pi / 4)]
    else:
        stroke_angles = [[step * math.pi / 16 for step in range(34)]]
    canvas = Image.new("L", (_XO_CANVAS_SIZE, _XO_CANVAS_SIZE))
    line_width = round(_XO_CANVAS_SIZE * generator.uniform(0.04, 0.11))
    for angles in stroke_angles:
        ImageDraw.Draw(canvas).line(
            [compute_point(angle) for angle in angles], fill=255, width=line_width, joint="curve"
        )
    return canvas.reduce(_XO_SUPERSAMPLING)


def _encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=0)
    return buffer.getvalue()
