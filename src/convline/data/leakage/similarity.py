"""Finding near-duplicate pairs of images from their grey 32 x 32 thumbnails.

Locality-sensitive hashing (LSH) of a low-frequency DCT descriptor proposes a few candidates for
each image, without comparing all pairs. Each candidate pair is then aligned and scored by the
correlation of its fine texture, which duplicates have in common and merely similar images do not.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convline.images import Pixels
from convline.parallel import map_in_threads
from convline.typing import BoolArray, FloatArray, IntArray

MIN_DUPLICATE_SCORE = 0.9  # a texture correlation
ORIENTATION_COUNT = 8  # the flips and 90-degree rotations of a square

_DCT_FREQUENCY_COUNT = 6  # along each axis
_LSH_ROUNDS, _REORIENTED_LSH_ROUNDS = 16, 4
_LSH_BLOCK_SIZE = 128
_MAX_NEIGHBOURS = 4
_MIN_DESCRIPTOR_SIMILARITY, _MIN_REORIENTED_DESCRIPTOR_SIMILARITY = 0.8, 0.9
_MAX_UNFILTERED_PAIRS = 30_000  # this many are scored in under a second
# Only one heavy crop in thousands is below both of these.
_MIN_PREFILTER_CORRELATION, _MIN_PREFILTER_TEXTURE_CORRELATION = 0.75, 0.6
_MIN_COARSE_CORRELATION = 0.95  # to refine an alignment at full resolution
_TEXTURE_SATURATION = 6  # in grey levels; stronger edges add little more
_MAX_WARP = 0.3  # as a fraction of half the side


def compute_dct_descriptors(thumbnails: Pixels) -> FloatArray:
    """Return a unit vector of low DCT frequencies for each thumbnail: `[image_count, 35]`."""
    side = thumbnails.shape[1]
    basis = _build_dct_basis(side)

    def describe_batch(batch: Pixels) -> FloatArray:
        vectors = batch.reshape(-1, side**2).astype(np.float32)
        descriptors = (vectors - vectors[:, :1]) @ basis  # exactly zero for a blank image
        return descriptors / (np.linalg.norm(descriptors, axis=1, keepdims=True) + 1)

    return _map_batches(describe_batch, thumbnails, 256)


def find_duplicate_pairs(
    thumbnails: Pixels,
    descriptors: FloatArray,
    checksums: NDArray[np.bytes_],
    short_sides: IntArray,
) -> tuple[IntArray, FloatArray]:
    """Return the pairs `[pair_count, 2]` of duplicates in the same orientation, and their scores.

    `checksums` are of the decoded pixels, and `short_sides` are those of the original images.
    """

    def prefilter_pairs(pairs: IntArray) -> BoolArray:
        return _are_roughly_similar(*thumbnails[pairs.T].astype(np.float32))

    def score_pairs(pairs: IntArray) -> FloatArray:
        first, second = thumbnails[pairs.T].astype(np.float32)
        is_tiny = short_sides[pairs].min(axis=1) <= thumbnails.shape[1]
        return _compute_scores(first, second, is_tiny)

    pairs = _find_lsh_candidates(
        [descriptors] * _LSH_ROUNDS, len(descriptors), _MIN_DESCRIPTOR_SIMILARITY
    )
    if len(pairs) > _MAX_UNFILTERED_PAIRS:  # false candidates multiply as the dataset grows
        pairs = pairs[_map_batches(prefilter_pairs, pairs, 128)]
    pairs, scores = _select_duplicates(pairs, score_pairs)
    # Equal pixels are duplicates whatever their score, since a blank image has no texture.
    _, first_indices, inverse = np.unique(checksums, return_index=True, return_inverse=True)
    repeats = np.flatnonzero(first_indices[inverse] != np.arange(len(checksums)))
    return (
        np.concatenate([pairs, np.column_stack([first_indices[inverse[repeats]], repeats])]),
        np.concatenate([scores, np.ones(len(repeats), np.float32)]),
    )


def find_reoriented_pairs(
    thumbnails: Pixels, descriptors: FloatArray, short_sides: IntArray, labels: IntArray
) -> tuple[IntArray, FloatArray]:
    """Return the pairs of duplicates that are flipped or rotated by 90-degree steps, and scores.

    Only pairs with the same label count: a left arrow is not a duplicate of a right arrow.
    """
    transforms = _build_orientation_transforms()
    directions = np.random.default_rng(1).standard_normal(
        (_REORIENTED_LSH_ROUNDS, descriptors.shape[1]), np.float32
    )
    rounds = (
        _map_batches(partial(_canonicalize_descriptors, transforms, direction), descriptors, 4096)
        for direction in directions
    )
    pairs = _find_lsh_candidates(rounds, len(descriptors), _MIN_REORIENTED_DESCRIPTOR_SIMILARITY)

    def score_pairs(pairs: IntArray) -> FloatArray:
        first, second = descriptors[pairs.T]
        distances = 1 - np.einsum("pf,tpf->tp", first, second @ transforms)  # by orientation
        selected = np.flatnonzero(distances.min(axis=0) < distances[0] / 2)
        first, second = thumbnails[pairs[selected].T].astype(np.float32)
        variants = np.stack([reorient_images(second, index) for index in range(ORIENTATION_COUNT)])
        reoriented = variants[distances[:, selected].argmin(axis=0), np.arange(len(selected))]
        is_tiny = short_sides[pairs[selected]].min(axis=1) <= first.shape[1]
        residual = 1 - _compute_scores(first, reoriented, is_tiny)
        # Symmetric objects match in any orientation, so scale by what reorienting changes.
        change = (1 - _correlate_textures(second, reoriented)).clip(1e-3, 1)
        scores = np.zeros(len(pairs), np.float32)
        scores[selected] = 1 - residual / change
        return scores

    return _select_duplicates(pairs[labels[pairs[:, 0]] == labels[pairs[:, 1]]], score_pairs)


def reorient_images(images: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Return `images` `[image_count, side, side]` in one of 8 orientations; 0 is the identity.

    The bits of `orientation` select a vertical flip, a horizontal flip and a transposition.
    """
    flipped = np.flip(images, tuple(axis for axis in (1, 2) if orientation & axis))
    return flipped.swapaxes(1, 2) if orientation & 4 else flipped


def _select_duplicates(
    pairs: IntArray, score_pairs: Callable[[IntArray], FloatArray]
) -> tuple[IntArray, FloatArray]:
    scores = _map_batches(score_pairs, pairs, 128)
    return pairs[scores >= MIN_DUPLICATE_SCORE], scores[scores >= MIN_DUPLICATE_SCORE]


def _map_batches(
    function: Callable[[NDArray[Any]], NDArray[Any]], rows: NDArray[Any], batch_size: int
) -> NDArray[Any]:
    """Apply `function` to batches of `rows` in threads, and return the concatenated results.

    The batches, and so the results, do not depend on the number of cores.
    """
    empty_result = function(rows[:0])  # gives the shape, so that no result is in memory twice
    results = np.empty((len(rows), *empty_result.shape[1:]), empty_result.dtype)

    def process_batch(start: int) -> None:
        results[start : start + batch_size] = function(rows[start : start + batch_size])

    list(map_in_threads(process_batch, range(0, len(rows), batch_size)))
    return results


def _build_dct_basis(side: int) -> FloatArray:
    """Return the lowest DCT basis functions but the constant one: `[side * side, 35]`.

    Each is weighted by its frequency, so that all contribute about equally in natural images.
    """
    frequencies = np.arange(_DCT_FREQUENCY_COUNT)
    cosines = np.cos(np.pi * frequencies[:, None] * (np.arange(side) + 0.5) / side)
    cosines[0] /= np.sqrt(2)
    weights = np.hypot(frequencies[:, None], frequencies).reshape(-1, 1)
    return (np.kron(cosines, cosines) * weights)[1:].T.astype(np.float32)


def _build_orientation_transforms() -> FloatArray:
    """Return the signed permutations `[8, 35, 35]` by which reorienting changes a descriptor."""
    basis = _build_dct_basis(8).T.reshape(-1, 8, 8)
    basis /= np.linalg.norm(basis, axis=(1, 2), keepdims=True)
    return np.array(
        [
            np.einsum("ayx,byx->ab", reorient_images(basis, orientation), basis)
            for orientation in range(ORIENTATION_COUNT)
        ]
    ).round()


def _canonicalize_descriptors(
    transforms: FloatArray, direction: FloatArray, descriptors: FloatArray
) -> FloatArray:
    """Return each descriptor in its orientation nearest to `direction`.

    An image and its reoriented duplicate then have similar descriptors.
    """
    orientations = (descriptors @ (transforms @ direction).T).argmax(axis=1)
    canonical = np.empty_like(descriptors)
    for index, transform in enumerate(transforms):
        canonical[orientations == index] = descriptors[orientations == index] @ transform
    return canonical


def _find_lsh_candidates(
    rounds: Iterable[FloatArray], image_count: int, min_similarity: float
) -> IntArray:
    """Return pairs `[pair_count, 2]` with a cosine similarity above `min_similarity`.

    Each round sorts its descriptors by a random-hyperplane hash, and compares them in blocks.
    """
    neighbours = np.zeros((image_count, _MAX_NEIGHBOURS), np.int32)
    similarities = np.zeros((image_count, _MAX_NEIGHBOURS), np.float32)  # 0 marks an empty slot
    rng = np.random.default_rng(0)
    for descriptors in rounds:
        hyperplanes = rng.standard_normal((32, descriptors.shape[1]), np.float32)
        hashes = _map_batches(partial(_hash_descriptors, hyperplanes), descriptors, 4096)
        # With the index in the low bits, a plain sort replaces a far slower stable argsort.
        order = np.sort(hashes << 32 | np.arange(image_count, dtype=np.uint64)).astype(np.int32)
        order = np.roll(order, rng.integers(_LSH_BLOCK_SIZE))  # moves the block boundaries
        order = np.pad(order, (0, -image_count % _LSH_BLOCK_SIZE), constant_values=-1)
        blocks = order.reshape(-1, _LSH_BLOCK_SIZE)
        # An image is in one block only, so threads never write to the same row.
        update = partial(_update_neighbours, descriptors, min_similarity, neighbours, similarities)
        list(map_in_threads(update, np.array_split(blocks, 1 + len(blocks) // 16)))
    rows, slots = np.nonzero(similarities)
    low, high = np.sort([rows, neighbours[rows, slots]], axis=0)
    keys = np.sort(low * image_count + high)  # np.unique hashes, which is slow beyond the CPU cache
    return np.column_stack(np.divmod(keys[np.diff(keys, prepend=-1) > 0], image_count))


def _hash_descriptors(hyperplanes: FloatArray, descriptors: FloatArray) -> NDArray[np.uint64]:
    """Return a 32-bit hash of each descriptor, with one bit for its side of each hyperplane."""
    return np.packbits(descriptors @ hyperplanes.T > 0).view(">u4").astype(np.uint64)


def _update_neighbours(
    descriptors: FloatArray,
    min_similarity: float,
    neighbours: IntArray,
    similarities: FloatArray,
    blocks: IntArray,
) -> None:
    """Replace each image's least similar neighbour by the best new one in its block, if better.

    `blocks` `[block_count, block_size]` has image indices, padded with -1. `neighbours` and
    `similarities`, both `[image_count, _MAX_NEIGHBOURS]`, are modified.
    """
    vectors = descriptors[blocks] * (blocks >= 0)[..., None]
    cosines = vectors @ np.ascontiguousarray(vectors.transpose(0, 2, 1))
    cosines = cosines.reshape(-1, _LSH_BLOCK_SIZE)
    positions = np.arange(len(cosines))
    cosines[positions, positions % _LSH_BLOCK_SIZE] = 0  # an image is not its own neighbour
    positions = positions[cosines[positions, cosines.argmax(axis=1)] >= min_similarity]
    rows = blocks.ravel()[positions]
    candidates, cosines = blocks[positions // _LSH_BLOCK_SIZE], cosines[positions]
    # An empty slot gets a negative index, so that it does not mask image 0.
    slot_offsets = np.where(similarities[rows].T, 0, -len(descriptors)).astype(np.int32)
    for known_neighbours in neighbours[rows].T + slot_offsets:
        cosines[candidates == known_neighbours[:, None]] = 0
    best = np.arange(len(rows)), cosines.argmax(axis=1)
    slots = similarities[rows].argmin(axis=1)
    is_better = cosines[best] > np.maximum(similarities[rows, slots], min_similarity)
    neighbours[rows[is_better], slots[is_better]] = candidates[best][is_better]
    similarities[rows[is_better], slots[is_better]] = cosines[best][is_better]


def _are_roughly_similar(first: FloatArray, second: FloatArray) -> BoolArray:
    """Return whether each pair correlates at half size: in texture, or in aligned intensity."""
    downsampled = _downsample_images(first), _downsample_images(second)
    warps = _refine_warps(*downsampled, np.zeros((len(first), 2, 2), np.float32), step_count=1)
    may_be_crop = _correlate_images(*_warp_pairs(*downsampled, warps)) >= _MIN_PREFILTER_CORRELATION
    return may_be_crop | (_correlate_textures(*downsampled) >= _MIN_PREFILTER_TEXTURE_CORRELATION)


def _compute_scores(first: FloatArray, second: FloatArray, is_tiny: BoolArray) -> FloatArray:
    """Return a duplicate score of at most 1 for each pair of thumbnails `[pair_count, 32, 32]`.

    It is the best texture correlation, with or without alignment. `is_tiny` marks the pairs with
    an original that is no larger than its thumbnail.
    """
    texture = _extract_texture(first)
    scores = _correlate_images(texture, _extract_texture(second))
    # The less detail an image has, the more others resemble it, and the closer a match must be.
    detail = (np.abs(texture) > 0.1).mean(axis=(1, 2))

    def rescore_tiny_pairs(
        images: tuple[FloatArray, FloatArray], indices: IntArray, thresholds: tuple[float, float]
    ) -> None:
        """Score at half size too, since a tiny image's finest texture is compression noise.

        `thresholds` are the correlations that a duplicate needs at low and at high detail.
        """
        tolerance = 1 - np.interp(detail[indices], (0.6, 0.9), thresholds)
        distance = 1 - _correlate_textures(*images)
        rescaled = is_tiny[indices] * (1 - (1 - MIN_DUPLICATE_SCORE) * distance / tolerance)
        scores[indices] = np.maximum(scores[indices], rescaled)

    downsampled = _downsample_images(first), _downsample_images(second)
    rescore_tiny_pairs(downsampled, np.arange(len(first)), (0.985, 0.83))

    # Any two plain shapes match once aligned, so only detailed images are tested as crops.
    indices = np.flatnonzero(
        (detail > np.where(is_tiny, 0.75, 0.6)) & (scores < MIN_DUPLICATE_SCORE)
    )
    downsampled = downsampled[0][indices], downsampled[1][indices]
    warps = _refine_warps(*downsampled, np.zeros((len(indices), 2, 2), np.float32), step_count=3)
    aligned = _warp_pairs(*downsampled, warps)
    rescore_tiny_pairs(aligned, indices, (1 - 1e-3, 0.94))

    is_close = _correlate_images(*aligned) >= _MIN_COARSE_CORRELATION
    indices = indices[is_close]
    warps = _refine_warps(first[indices], second[indices], warps[is_close], step_count=2)
    aligned = _warp_pairs(first[indices], second[indices], warps)
    scores[indices] = np.maximum(scores[indices], _correlate_textures(*aligned))
    return scores


def _downsample_images(images: FloatArray) -> FloatArray:
    """Return `images` at half size, by 2 x 2 average pooling."""
    row_sums = images[:, ::2] + images[:, 1::2]
    return (row_sums[..., ::2] + row_sums[..., 1::2]) / 4


def _extract_texture(images: FloatArray) -> FloatArray:
    """Return each inner pixel's difference from its 3 x 3 mean, saturated to (-1, 1)."""
    row_sums = images[:, :-2] + images[:, 1:-1] + images[:, 2:]
    local_means = (row_sums[..., :-2] + row_sums[..., 1:-1] + row_sums[..., 2:]) / 9
    high_pass = images[:, 1:-1, 1:-1] - local_means
    return high_pass / (np.abs(high_pass) + _TEXTURE_SATURATION)


def _normalize_images(images: FloatArray) -> FloatArray:
    """Return each image with zero mean and unit norm."""
    centered = images - images.mean(axis=(1, 2), keepdims=True)
    norms = np.sqrt(np.einsum("pyx,pyx->p", centered, centered))
    return centered / (norms[:, None, None] + 1e-3)


def _correlate_images(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the Pearson correlation of each pair."""
    return np.einsum("pyx,pyx->p", _normalize_images(first), _normalize_images(second))


def _correlate_textures(first: FloatArray, second: FloatArray) -> FloatArray:
    return _correlate_images(_extract_texture(first), _extract_texture(second))


def _warp_pairs(
    first: FloatArray, second: FloatArray, warps: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the central regions of each pair, aligned by `warps`.

    `warps` is `[pair_count, axis, (shift, zoom)]`, in units of half the side. Each image is warped
    halfway, so that interpolation blurs both equally.
    """
    side = first.shape[1]
    center = slice(side // 8, -side // 8)
    if not warps.any():
        return first[:, center, center].copy(), second[:, center, center].copy()
    grid = np.arange(side, dtype=np.float32) - (side - 1) / 2
    shifts = (warps[..., :1] * side / 2 + warps[..., 1:] * grid[center]) / 2

    def sample_bilinear(images: FloatArray, coordinates: FloatArray) -> FloatArray:
        weights = np.maximum(0, 1 - np.abs(coordinates.clip(grid[0], grid[-1])[..., None] - grid))
        return weights[:, 0] @ images @ weights[:, 1].transpose(0, 2, 1)

    return (
        sample_bilinear(first, grid[center] - shifts),
        sample_bilinear(second, grid[center] + shifts),
    )


def _refine_warps(
    first: FloatArray, second: FloatArray, warps: FloatArray, step_count: int
) -> FloatArray:
    """Return `warps` after `step_count` Gauss-Newton steps (the Lucas-Kanade method)."""
    pair_count, side, _ = first.shape
    for _ in range(step_count if pair_count else 0):
        warped_first, warped_second = map(_normalize_images, _warp_pairs(first, second, warps))
        gradient_y, gradient_x = np.gradient((warped_first + warped_second) / 2, axis=(1, 2))
        grid = np.arange(warped_first.shape[1], dtype=np.float32) - (warped_first.shape[1] - 1) / 2
        jacobian = np.stack(
            [
                gradient_y * (side / 2),
                gradient_y * grid[:, None],
                gradient_x * (side / 2),
                gradient_x * grid,
            ],
            axis=1,
        ).reshape(pair_count, 4, -1)
        hessian = jacobian @ jacobian.transpose(0, 2, 1) + 1e-3 * np.eye(4, dtype=np.float32)
        residuals = (warped_first - warped_second).reshape(pair_count, -1, 1)
        step = np.linalg.solve(hessian, jacobian @ residuals)
        warps = (warps + step.reshape(-1, 2, 2)).clip(-_MAX_WARP, _MAX_WARP)
    return warps
