"""Running frozen layers once for each image, and caching their outputs on disk.

The cache's code hash covers this module and its imports, so everything that builds or splits a
backbone for the cache must be imported here.
"""

import copy
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from itertools import cycle
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from convline.data.dataset import Dataset
from convline.data.manifest import TRAIN, VAL
from convline.images import Pixels, Size
from convline.inference.runtime import create_session
from convline.models.build import build_network
from convline.models.classifier import Classifier, LinearHead, Preprocessing, make_blank_batch
from convline.models.forward import export_onnx, get_inference_batch_size, use_exact_arithmetic
from convline.storage.arrays import (
    ConcatenatedArray,
    IndexedArray,
    MemmapStore,
    RowErrors,
    load_or_compute_rows,
    map_batches,
)
from convline.storage.cache import DirectoryCache
from convline.storage.files import hash_file
from convline.training.distributed import Workers
from convline.training.plan import Depths, TrainingPlan
from convline.typing import IntArray

_MAX_FLOAT16 = 65504
# For each view of an image, the suffix of its cache directory and the axes to flip.
_VIEWS = (("", ()), ("mirrored", (2,)), ("flipped", (1,)), ("turned", (1, 2)))


@dataclass(frozen=True)
class TrainingStorage:
    """The inputs and caches that the caller provides to training."""

    load_pixels: Callable[[Size, IntArray | None], IndexedArray]  # of these indices, or of all
    get_feature_cache: Callable[[type, Size, str], DirectoryCache]  # by producer, size and suffix
    code_directory: Path  # from which a custom network is imported
    weights_path: Path | None  # of a backbone, in place of the download
    checkpoint_directory: Path


@dataclass(frozen=True)
class Features:
    """The float16 outputs of a frozen backbone, by image index."""

    last_layer: IndexedArray
    all_depths: IndexedArray  # the last layer, then the statistics of any earlier stages
    tail_inputs: list[IndexedArray]  # empty unless the tail is fine-tuned on cached inputs

    @classmethod
    def from_arrays(cls, arrays: list[IndexedArray]) -> Self:
        return cls(arrays[0], arrays[1], arrays[2:])

    def get_head_inputs(self, depths: Depths | None) -> IndexedArray:
        """Return the features that the head reads with `model.depths=depths`."""
        return self.last_layer if depths == "last" else self.all_depths


class FeatureCache:
    """The features of one pretrained backbone for the training and validation images."""

    def __init__(
        self, plan: TrainingPlan, dataset: Dataset, storage: TrainingStorage, workers: Workers
    ) -> None:
        from convline.models.pretrained import download_weights, get_pretrained_config

        self.plan = plan
        self.dataset = dataset
        self.storage = storage
        self.workers = workers
        self.indices = np.sort(dataset.get_indices(TRAIN, VAL))
        self.weights_path = storage.weights_path or download_weights(plan.name)
        config = get_pretrained_config(plan.name)
        self.weights_info = {
            "name": self.weights_path.name if storage.weights_path else config.hf_hub_id,
            "licence": None if storage.weights_path else config.license,
            # The hub stores a file under snapshots/<revision>/.
            "revision": None if storage.weights_path else self.weights_path.parent.name,
            "digest": hash_file(self.weights_path),
        }
        self.get_network = cache(self.build_network)
        self.get_features = cache(self._load_features)
        self._get_extractor = cache(self._create_extractor)

    def build_network(self, size: Size, depths: Depths | None = None) -> Classifier:
        """Return a new network with the pretrained weights, for inputs of `size`."""
        model_spec = self.plan.with_input(size, depths).model_spec
        return build_network(model_spec, self.storage.code_directory, self.weights_path)

    def load_sample_features(self, size: Size, sample: IntArray) -> Features:
        """Return the features of the images in `sample`, without decoding any others."""
        if len(sample) == len(self.indices):
            return self.get_features(size, 1)
        pixels = self.storage.load_pixels(size, sample)
        extractor = self._get_extractor(size, False)
        return Features.from_arrays(self._extract_shards(extractor, pixels, sample, "trial"))

    def _load_features(self, size: Size, view_count: int) -> Features:
        """Return the features of the first `view_count` views of all images."""
        pixels = self.storage.load_pixels(size, None)
        extractor = self._get_extractor(size, self.plan.tune == "tail" and not self.plan.augment)

        views = [
            self._extract_shards(extractor, pixels, self.indices, suffix, flipped_axes)
            for suffix, flipped_axes in _VIEWS[:view_count]
        ]
        return Features.from_arrays(
            _concatenate_parts(views, np.arange(view_count).repeat(len(self.dataset)))
        )

    def _create_extractor(self, size: Size, with_tail_inputs: bool) -> "FeatureExtractor":
        module = _FrozenBackbone(self.get_network(size), with_tail_inputs)
        return FeatureExtractor(module, module.preprocessing, self.workers.devices, is_exact=False)

    def _extract_shards(
        self,
        extractor: "FeatureExtractor",
        pixels: IndexedArray,
        indices: IntArray,
        cache_suffix: str,
        flipped_axes: tuple[int, ...] = (),
    ) -> list[IndexedArray]:
        """Return the outputs for `indices`, which are cached in one shard for each worker.

        Each worker starts with its own shard, so on a shared disk it finds the others cached.
        """
        size, inner_size = extractor.preprocessing.size, extractor.preprocessing.inner_size
        input_spec = replace(self.dataset.input_spec, size=size)
        backbone_key = [self.plan.name, self.plan.backbone_arguments, self.weights_info]
        cache_key = [asdict(input_spec), inner_size, *backbone_key]
        rank, world_size, _ = self.workers
        image_shards = self.dataset.digests.view(np.uint64)[::4] % 65521 % world_size
        shards = np.unique(image_shards[indices]).tolist()
        outputs = {}
        for shard in sorted(shards, key=lambda shard: (shard - rank) % world_size):
            suffix = f"{cache_suffix}shard{shard}" if world_size > 1 else cache_suffix
            directory_cache = self.storage.get_feature_cache(FeatureCache, size, suffix)
            shard_indices = indices[image_shards[indices] == shard]
            outputs[shard] = extractor.extract_features(
                pixels,
                self.dataset.digests,
                shard_indices,
                directory_cache,
                cache_key,
                flipped_axes,
            )
        # An image of a shard that was not requested maps to another shard, where it is absent.
        part_indices = np.searchsorted(shards, image_shards) % len(shards)
        return _concatenate_parts([outputs[shard] for shard in shards], part_indices)


@dataclass
class FeatureExtractor:
    """Runs a module on the images whose outputs are not cached yet."""

    module: nn.Module  # from pixels to a tuple of outputs
    preprocessing: Preprocessing  # the one inside `module`
    devices: list[torch.device]
    is_exact: bool  # True: PyTorch's float32 values. False: float16, from the fastest runtime

    def extract_features(
        self,
        pixels: IndexedArray,
        digests: NDArray[np.bytes_],
        indices: IntArray,
        directory_cache: DirectoryCache,
        cache_key: object,
        flipped_axes: tuple[int, ...] = (),
    ) -> list[IndexedArray]:
        """Return each output of `module`, with rows for the images in `indices` only.

        `digests` identifies each image. `directory_cache` and `cache_key` together identify the
        decoding, the weights and `flipped_axes`.
        """
        row_digests, positions, rows = np.unique(
            digests[indices], return_index=True, return_inverse=True
        )
        device = self.devices[0]
        batch_size = (
            2 if self._uses_onnxruntime else get_inference_batch_size(self.preprocessing, device)
        )

        def compute_rows(store: MemmapStore, missing_rows: IntArray) -> RowErrors:
            forward = self._forward  # created here, before the threads start

            def write_batch(batch_rows: IntArray) -> None:
                # The batch is padded to full size, since rounding can depend on the batch size.
                batch = pixels[np.resize(indices[positions[batch_rows]], batch_size)]
                outputs = forward(np.ascontiguousarray(np.flip(batch, flipped_axes)))
                for name, output in zip(self._row_dtypes, outputs, strict=True):
                    if not self.is_exact:
                        output = output.clip(-_MAX_FLOAT16, _MAX_FLOAT16).astype(np.float16)
                    store.write_rows(name, batch_rows, output[: len(batch_rows)].tobytes())

            with use_exact_arithmetic(device) as threads_per_device:
                threads = threads_per_device and threads_per_device * len(self.devices)
                list(map_batches(write_batch, missing_rows, batch_size, "Features", threads))
            return []

        store = load_or_compute_rows(
            directory_cache, [cache_key, device.type], row_digests, self._row_dtypes, compute_rows
        )
        image_rows = np.full(len(digests), -1)
        image_rows[indices] = rows
        return [IndexedArray(store.open_array(name), image_rows) for name in self._row_dtypes]

    @property
    def _uses_onnxruntime(self) -> bool:
        """Whether to use onnxruntime, which is up to three times as fast as PyTorch on a CPU."""
        return self.devices[0].type == "cpu" and not self.is_exact

    @cached_property
    @torch.no_grad()
    def _row_dtypes(self) -> dict[str, np.dtype[Any]]:
        """The dtype and shape of each output for one image, by file name."""
        outputs = self.module.eval()(make_blank_batch(self.preprocessing.size, batch_size=1))
        dtype = np.float32 if self.is_exact else np.float16
        return {
            f"output{index}": np.dtype((dtype, output.shape[1:]))
            for index, output in enumerate(outputs)
        }

    @cached_property
    def _forward(self) -> Callable[[Pixels], list[NDArray[Any]]]:
        """The function from a batch to its outputs. It uses the devices round-robin."""
        if self._uses_onnxruntime:
            names = list(self._row_dtypes)
            example = make_blank_batch(self.preprocessing.size)
            session = create_session(export_onnx(self.module, example, "pixels", names), threads=1)
            return lambda batch: session.run(names, {"pixels": batch})

        replicas = cycle([(copy.deepcopy(self.module).to(d), d) for d in self.devices])

        @torch.inference_mode()
        def run_replica(batch: Pixels) -> list[NDArray[Any]]:
            replica, device = next(replicas)
            return [output.cpu().numpy() for output in replica(torch.from_numpy(batch).to(device))]

        return run_replica


def _concatenate_parts(
    parts: list[list[IndexedArray]], part_indices: IntArray
) -> list[IndexedArray]:
    """Join the outputs of several shards or views. `part_indices` has the part of each index."""
    return [
        ConcatenatedArray.from_parts(list(arrays), part_indices)
        for arrays in zip(*parts, strict=True)
    ]


def split_body(network: Classifier) -> tuple[nn.Module, nn.Module]:
    """Return the trunk and the tail of the backbone, which share their weights with `network`."""
    from convline.models.graph_split import split_backbone

    images = network.preprocessing(make_blank_batch(network.preprocessing.size, batch_size=1))
    return split_backbone(network.body, images)


class _FrozenBackbone(nn.Module):
    """Maps pixels to the arrays of `Features`, in their order."""

    trunk: nn.Module | None

    def __init__(self, network: Classifier, with_tail_inputs: bool) -> None:
        super().__init__()
        self.preprocessing = network.preprocessing
        assert isinstance(network.head, LinearHead)
        self.last_layer_width = network.head.last_layer_width
        self.trunk, self.tail = split_body(network) if with_tail_inputs else (None, network.body)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        images = self.preprocessing(pixels)
        tail_inputs = () if self.trunk is None else self.trunk(images)
        features = self.tail(*(tail_inputs or [images]))
        return features[:, : self.last_layer_width], features, *tail_inputs
