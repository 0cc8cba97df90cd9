"""A project's caches of decoded images, which any stage rebuilds if they are missing."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from convline.data.dataset import Dataset
from convline.data.image_cache import ImageCache, open_image_cache
from convline.data.manifest import Manifest
from convline.images import InputSpec, Size
from convline.project import artifacts
from convline.project.paths import ProjectPaths
from convline.project.sources import open_project_tree
from convline.storage.arrays import IndexedArray
from convline.storage.cache import DirectoryCache
from convline.storage.filesystem import FileTree
from convline.typing import IntArray


def open_project_image_cache(
    project: ProjectPaths, manifest: Manifest, tree: FileTree, input_spec: InputSpec
) -> ImageCache:
    """Return the cache of the manifest's readable images, decoding those that it lacks."""
    records = [record for record in manifest.records if record.digest]
    cache = project.get_cache("images", open_image_cache)
    return open_image_cache(records, tree, input_spec, cache)


def load_pixels(
    project: ProjectPaths, dataset: Dataset, size: Size, image_indices: IntArray | None = None
) -> IndexedArray:
    """Return the uint8 pixels `[image_count, height, width, 3]` of `dataset`, resized to `size`.

    With `image_indices`, only those images are decoded, and no other may be accessed.
    """
    manifest = artifacts.MANIFEST.load(project, Manifest)
    records = [record for record in manifest.records if record.digest]
    purpose = ""
    if image_indices is None:
        image_indices = np.arange(len(dataset))
    else:
        purpose = "trial"
        requested_digests = {digest.decode() for digest in dataset.digests[image_indices]}
        records = [record for record in records if record.digest in requested_digests]
    image_cache = open_image_cache(
        records,
        open_project_tree(project),
        replace(dataset.input_spec, size=size),
        get_sized_cache(project, dataset, "images", open_image_cache, size, purpose),
    )
    rows = np.full(len(dataset), -1)  # marks an image that was not requested
    rows[image_indices] = image_cache.find_rows(dataset.digests[image_indices])
    return IndexedArray(image_cache.pixels, rows)


def get_sized_cache(
    project: ProjectPaths,
    dataset: Dataset,
    kind: str,
    producer: Callable[..., object],
    size: Size,
    purpose: str,
) -> DirectoryCache:
    """Return a separate cache for each `size` and `purpose`, so that none evicts another."""
    area_ratio = 2 ** round(np.log2(np.prod(size) / np.prod(dataset.input_spec.size)))
    name_parts = (kind, "" if area_ratio == 1 else f"{area_ratio}x", purpose)
    return project.get_cache("-".join(filter(None, name_parts)), producer)
