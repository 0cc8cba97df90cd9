"""Measure the recall of near-duplicate detection, on planted copies and on known pairs."""

import argparse
import csv
import io
import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from convline.data.image_cache import make_thumbnail
from convline.data.leakage.duplicates import find_near_duplicates
from convline.images import InputSpec, decode_model_input, open_image


def encode_jpeg(image, quality=90):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return file.getvalue()


def crop_borders(image, *fractions):
    width, height = image.size
    left, top, right, bottom = fractions
    return image.crop((left * width, top * height, (1 - right) * width, (1 - bottom) * height))


TRANSFORMS = {
    "re-saved at quality 50": lambda image: encode_jpeg(image, 50),
    "resized to 60%": lambda image: encode_jpeg(
        image.resize((round(0.6 * image.width), round(0.6 * image.height)))
    ),
    "enlarged to 150%": lambda image: encode_jpeg(
        image.resize((round(1.5 * image.width), round(1.5 * image.height)))
    ),
    "3% off each side": lambda image: encode_jpeg(crop_borders(image, 0.03, 0.03, 0.03, 0.03)),
    "5% off each side": lambda image: encode_jpeg(crop_borders(image, 0.05, 0.05, 0.05, 0.05)),
    "5% off two sides": lambda image: encode_jpeg(crop_borders(image, 0.05, 0.05, 0, 0)),
    "flipped": lambda image: encode_jpeg(ImageOps.mirror(image)),
    "rotated by 90 degrees": lambda image: encode_jpeg(image.rotate(90, expand=True)),
    "flipped, and 3% off each side": lambda image: encode_jpeg(
        ImageOps.mirror(crop_borders(image, *[0.03] * 4))
    ),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="may hold known_duplicates.csv: path_a,path_b")
parser.add_argument("--size", type=int, default=224)
arguments = parser.parse_args()

paths = sorted(path for path in arguments.data.rglob("*") if path.suffix in (".jpg", ".png"))
contents = [path.read_bytes() for path in paths]
originals = iter(random.Random(0).sample(range(len(paths)), 200 * len(TRANSFORMS)))
pairs = {name: [] for name in TRANSFORMS}
for name, transform in TRANSFORMS.items():
    for _, original in zip(range(200), originals, strict=False):
        pairs[name].append((original, len(contents)))
        contents.append(transform(Image.open(paths[original]).convert("RGB")))
if (known_pairs_path := arguments.data / "known_duplicates.csv").exists():
    row_by_path = {
        path.relative_to(arguments.data).as_posix(): row for row, path in enumerate(paths)
    }
    rows = csv.DictReader(known_pairs_path.read_text().splitlines())
    pairs["known pairs"] = [
        (row_by_path[row["path_a"]], row_by_path[row["path_b"]]) for row in rows
    ]

input_spec = InputSpec((arguments.size,) * 2)
thumbnails = np.stack(
    [make_thumbnail(decode_model_input(open_image(content), input_spec)) for content in contents]
)
sides = np.array([min(open_image(content).size) for content in contents])
cluster_ids = find_near_duplicates(
    thumbnails, np.arange(len(contents)), sides, np.zeros(len(contents), int)
)
for name, planted in pairs.items():
    recall = np.mean([cluster_ids[original] == cluster_ids[copy] for original, copy in planted])
    print(f"{name}: {recall:.1%} of {len(planted)}")
sizes = np.bincount(cluster_ids[: len(paths)])
print(
    f"{sizes[sizes > 1].sum()} of {len(paths)} originals in clusters, the largest of {sizes.max()}"
)
