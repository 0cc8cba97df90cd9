"""The shared intensity range of a data set's 16-bit and float images."""

import numpy as np
import pytest
from helpers import make_photo, make_project, read_output_table, run_stages, save_image
from PIL import Image

from convline.data.dataset import Dataset
from convline.errors import ConvlineError
from convline.images.bit_depth import compute_peak_range, compute_shared_intensity_range
from convline.project import artifacts
from convline.project.image_cache import load_pixels


def prepare_scans(tmp_path, *overrides):
    """Prepare two classes that differ only in brightness, with the brightest image in test.

    Return the input spec, and the gap in mean brightness between the classes after decoding.
    """
    for split, seeds in (("train", range(12)), ("test", range(12, 15))):
        for label, offset in (("cold", 1000), ("hot", 3000)):
            for seed in seeds:
                values = np.asarray(make_photo(seed, (32, 32)).convert("L")).astype(np.uint16)
                values += 8000 if (label, seed) == ("hot", 14) else offset
                save_image(Image.fromarray(values), tmp_path / f"images/{split}/{label}/{seed}.png")
    project = run_stages(make_project(tmp_path / "p", tmp_path / "images", *overrides), "prepare")
    assert len(read_output_table(project, "splits.csv")) == 30
    dataset = artifacts.DATASET.load(project, Dataset)
    pixels = load_pixels(project, dataset, dataset.input_spec.size)[np.arange(30)]
    cold, hot = (pixels[dataset.targets == target].mean((1, 2, 3)) for target in (0, 1))
    return dataset.input_spec, hot.min() - cold.max()


def test_default_intensity_range_comes_from_training_and_preserves_brightness(tmp_path):
    input_spec, gap = prepare_scans(tmp_path)
    assert input_spec.intensity_range == pytest.approx((1000, 3255), abs=64)
    assert gap > 200
    assert input_spec.peak_range == pytest.approx((1200, 8200), abs=64)


def test_levels_each_rescales_every_image_separately(tmp_path):
    input_spec, gap = prepare_scans(tmp_path, "data.levels=each")
    assert (input_spec.intensity_range, input_spec.is_high_bit_depth) == (None, True)
    assert gap <= 0


def test_intensity_range_is_rejected_for_8_bit_images(tmp_path, shapes_directory):
    with pytest.raises(ConvlineError, match=r"data\.levels"):
        run_stages(
            make_project(tmp_path / "p", shapes_directory, "data.levels=[0, 100]"), "prepare"
        )


# The intensity statistics of 200 images.
STATISTICS_12_BIT = [[0, 100, 3900, 4095]] * 200


def test_shared_range_ignores_8_bit_images():
    assert compute_shared_intensity_range(np.full((5, 4), np.nan)) is None
    assert compute_shared_intensity_range(np.array([*STATISTICS_12_BIT, [np.nan] * 4])) == (0, 4096)


@pytest.mark.parametrize("outlier", [[0, 100, 3900, 65535], [-3e38, -3e38, 3900, 4095]])
def test_shared_range_limits_outliers(outlier):
    black, white = compute_shared_intensity_range(np.array([*STATISTICS_12_BIT, outlier]))
    assert -2048 <= black <= 0 < 4095 <= white <= 6144


def test_shared_range_rejects_mixed_scales():
    with pytest.raises(ConvlineError, match=r"data\.levels=each"):
        compute_shared_intensity_range(np.array(STATISTICS_12_BIT + [[0, 0.02, 0.97, 1]] * 50))


def test_test_split_of_another_bit_depth_is_rejected():
    statistics = np.array(STATISTICS_12_BIT + [[0, 1600, 62000, 65535]] * 20)
    with pytest.raises(ConvlineError, match="20 of 20 test images"):
        compute_peak_range(statistics, is_test=np.arange(220) >= 200)
