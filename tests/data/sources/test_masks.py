"""Segmentation masks are skipped, and images that only resemble them are kept."""

import numpy as np
import pytest
from helpers import make_photo, save_image
from PIL import Image, ImageDraw
from source_helpers import (
    CLASSES,
    get_finding_paths,
    get_labels,
    read_manifest,
    read_suggested_overrides,
    write_files,
)

IMAGE_SIZE = (96, 72)


def make_mask(seed, values=(0, 255)):
    x, y, width, height = np.random.default_rng(seed).integers(6, 36, 4).tolist()
    image = Image.new("L", IMAGE_SIZE, values[0])
    ImageDraw.Draw(image).ellipse((x, y, x + width, y + height), fill=values[1])
    return image


def make_drawing(seed):
    image = Image.new("L", IMAGE_SIZE, 255)
    ImageDraw.Draw(image).line(np.random.default_rng(seed).integers(0, 72, 12).tolist(), 0, 2)
    return image


def write_series(root, template, make_image, classes=CLASSES):
    """Write four images for each class, and return their paths.

    In `template`, `{label}` is the class, `{n}` a number within it, and `{id}` a unique number.
    """
    paths = [
        template.format(label=class_name, n=n, id=f"{index}{n}")
        for index, class_name in enumerate(classes)
        for n in range(4)
    ]
    for seed, path in enumerate(paths):
        save_image(make_image(seed), root / path)
    return set(paths)


@pytest.mark.parametrize(
    ("photo_template", "mask_template", "make_image"),
    [
        ("{label}/{n}.jpg", "{label}/{n}.png", make_mask),
        ("{label}/{n}.jpg", "{label}/{n}.png", lambda seed: Image.new("L", IMAGE_SIZE)),
        ("{label}/{label} ({n}).png", "{label}/{label} ({n})_mask.png", make_mask),
        ("{label}/{label} ({n}).png", "{label}/{label} ({n})_mask_1.png", make_mask),
        ("{label}/Part{n}.jpg", "{label}/Part{n}_label.bmp", make_mask),
        ("{label}/{n}.png", "{label}/{n}-roi.png", lambda seed: make_mask(seed, (0, 1))),
        ("{label}/{n}.png", "{label}/mask_{n}.png", make_mask),
        ("{label}/{n}_sat.jpg", "{label}/{n}_mask.png", make_mask),
        ("{label}/images/{n}.jpg", "{label}/masks/{n}.jpg", make_mask),
        ("{label}/{id}.jpg", "masks/{id}.png", lambda seed: make_mask(seed, (2, 1)).convert("P")),
        (
            "images/{label}/{n}.jpg",
            "SegmentationClass/{label}/{n}.png",
            lambda seed: make_mask(seed).convert("RGB"),
        ),
        (
            "{label}/{n}.png",
            "ground_truth/{label}/{n}_mask.png",
            lambda seed: make_mask(seed).convert("1"),
        ),
        (
            "{label}/{label}_{n}.jpg",
            "annotations/trimaps/{label}_{n}.png",
            lambda seed: make_mask(seed, (2, 1)),
        ),
        ("{label}/{n}.tif", "{label}/{n}_GT.tif", lambda seed: make_mask(seed).convert("I;16")),
    ],
)
def test_masks_are_skipped_and_reported(tmp_path, photo_template, mask_template, make_image):
    photos = write_series(tmp_path, photo_template, make_photo)
    masks = write_series(tmp_path, mask_template, make_image)
    manifest = read_manifest(tmp_path)
    assert (set(get_labels(manifest)), get_finding_paths(manifest, "mask")) == (photos, masks)
    assert manifest.classes == list(CLASSES)
    assert "12 segmentation masks" in manifest.notes[-1]


@pytest.mark.parametrize(
    "series",
    [
        [("{label}/{n}.png", make_photo, ["mask", "no_mask"])],
        [("{label}/{n}.png", make_drawing, ["face", "mask"])],
        [
            ("{label}/{n}.png", make_drawing, ["label", "mask"]),
            ("{label}/{n}.jpg", make_photo, ["cat", "dog"]),
        ],
        [("{label}/{n}.png", make_drawing, ["sketch"]), ("{label}/{n}.jpg", make_photo, ["real"])],
        [("{label}/{n}.jpg", make_photo, CLASSES), ("{label}/{n}.png", make_photo, CLASSES)],
        [("{label}/{n}.jpg", make_photo, CLASSES), ("{label}/{n}_mask.jpg", make_photo, CLASSES)],
        [
            ("{label}/{n}.png", make_drawing, CLASSES),
            ("{label}/{n}_flip.png", make_drawing, CLASSES),
        ],
    ],
)
def test_images_that_resemble_masks_are_kept(tmp_path, series):
    all_paths = set().union(*(write_series(tmp_path, *arguments) for arguments in series))
    assert set(get_labels(read_manifest(tmp_path))) == all_paths


@pytest.mark.parametrize("template", ["masks/{label}/{n}.png", "images/{label}/{n}_mask.png"])
def test_masks_of_drawings_are_skipped(tmp_path, template):
    drawings = write_series(tmp_path, "images/{label}/{n}.png", make_drawing)
    write_series(tmp_path, template, make_mask)
    assert set(get_labels(read_manifest(tmp_path))) == drawings


def test_configured_class_is_not_treated_as_masks(tmp_path):
    write_series(tmp_path, "{label}/{id}.jpg", make_photo)
    write_series(tmp_path, "mask/{id}.png", make_mask)
    assert "mask" in read_manifest(tmp_path, "data.classes={mask: mask}").classes


def test_table_id_matches_photo_instead_of_mask(tmp_path):
    photos = write_series(tmp_path, "scans/{id}.jpg", make_photo)
    write_series(tmp_path, "scans/{id}.png", make_mask)
    write_files(tmp_path, {"t.csv": ["id,label", *(f"{p[6:8]},{p[6]}" for p in photos)]})
    assert set(get_labels(read_manifest(tmp_path / "t.csv"))) == photos


def test_pooled_anomaly_dataset_skips_masks(tmp_path):
    photos = write_series(tmp_path, "train/{label}/{n}.png", make_photo, ["good"])
    photos |= write_series(tmp_path, "test/{label}/{n}.png", make_photo, ["good", "bent", "cut"])
    masks = write_series(tmp_path, "ground_truth/{label}/{n}_mask.png", make_mask, ["bent", "cut"])
    (pool_override,) = read_suggested_overrides(tmp_path)
    manifest = read_manifest(tmp_path, pool_override)
    assert (set(get_labels(manifest)), get_finding_paths(manifest, "mask")) == (photos, masks)
