"""Loading a subset of a project's decoded images."""

import numpy as np
import pytest

from convline.data.dataset import Dataset
from convline.project import artifacts
from convline.project.image_cache import load_pixels


def test_access_to_unrequested_image_raises_index_error(project_copy):
    dataset = artifacts.DATASET.load(project_copy, Dataset)
    size = dataset.input_spec.size
    image_indices = np.array([3, 7])
    subset = load_pixels(project_copy, dataset, size, image_indices)
    expected = load_pixels(project_copy, dataset, size)[image_indices]
    np.testing.assert_array_equal(subset[image_indices], expected)
    with pytest.raises(IndexError):
        subset[np.array([4])]
