"""The LightningDataModule, which reads whole batches from memory-mapped arrays.

A DataLoader would fetch and collate image by image, which takes longer than a linear head's step.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pytorch_lightning import LightningDataModule
from torch import Tensor

from convline.errors import ConvlineError
from convline.storage.arrays import IndexedArray
from convline.training.augment import ImageTransforms, augment_batch
from convline.training.components import seed_cpu_generators
from convline.training.settings import AugmentSettings
from convline.typing import IntArray

Batch = tuple[list[Tensor], Tensor]  # the network's arguments, and the targets

_PRELOAD_CHUNK_BYTES = 2**28


@dataclass(frozen=True)
class BatchLoader:
    """A sized iterable of batches, which is all that Lightning requires of a data loader."""

    batch_count: int
    iter_batches: Callable[[], Iterator[Batch]]

    def __len__(self) -> int:
        return self.batch_count

    def __iter__(self) -> Iterator[Batch]:
        return self.iter_batches()


@dataclass(eq=False)
class ImageDataModule(LightningDataModule):
    """Batches that depend only on the seed and the epoch, for any number of processes.

    View `v` of image `i` has the index `i + v * len(targets)` in `inputs`.
    """

    inputs: list[IndexedArray]  # pixels, or the cached outputs of frozen layers
    targets: IntArray
    train_indices: IntArray
    val_indices: IntArray
    batch_size: int
    augment: AugmentSettings | None
    seed: int
    first_epoch: int = 0  # in the run's history, so that each fit shuffles differently
    transforms: ImageTransforms | None = None

    def __post_init__(self) -> None:
        super().__init__()
        self.rank = 0
        self.world_size = 1
        self.device = torch.device("cpu")
        self.preloaded_inputs: list[Tensor] = []

    def setup(self, stage: str) -> None:
        assert self.trainer
        self.rank, self.world_size = self.trainer.global_rank, self.trainer.world_size
        self.device = self.trainer.strategy.root_device
        if len(self.train_indices) < 2 * self.world_size:
            raise ConvlineError(
                f"{self.world_size} processes need at least {2 * self.world_size} training images, "
                f"got {len(self.train_indices)}. Lower train.devices or train.nodes."
            )
        if self.device.type == "cuda" and not self.transforms:  # which run on the CPU
            self.preload_inputs(max_bytes=torch.cuda.mem_get_info(self.device)[0] // 4)

    def preload_inputs(self, max_bytes: int) -> None:
        """Copy the training and validation inputs to the device, if they fit in `max_bytes`."""
        indices = self._input_indices
        byte_count = len(indices) * sum(values.array[0].nbytes for values in self.inputs)
        if byte_count < max_bytes:
            chunks = np.array_split(indices, 1 + byte_count // _PRELOAD_CHUNK_BYTES)
            self.preloaded_inputs = [
                torch.cat([self._copy_to_device(values[chunk]) for chunk in chunks])
                for values in self.inputs
            ]

    @cached_property
    def _input_indices(self) -> IntArray:
        """The sorted indices of all views in use. Test images are absent from cached features."""
        view_offsets = np.arange(self.inputs[0].view_count)[:, None] * len(self.targets)
        return (np.union1d(self.train_indices, self.val_indices) + view_offsets).ravel()

    def train_dataloader(self) -> BatchLoader:
        """Return batches of nearly equal size, so that none is dropped or has a single image."""
        count = len(self.train_indices)
        max_batch_count = count // (2 * self.world_size)
        batch_count = max(1, min(math.ceil(count / self.batch_size), max_batch_count))
        return BatchLoader(batch_count, lambda: self._iter_train_batches(batch_count))

    def val_dataloader(self) -> BatchLoader:
        """Return this rank's shard in order. The last is padded, which the module undoes."""
        shard_size = math.ceil(len(self.val_indices) / self.world_size)
        shard = np.resize(self.val_indices, (self.world_size, shard_size))[self.rank]
        return self.create_ordered_loader(shard)

    def create_ordered_loader(self, indices: IntArray) -> BatchLoader:
        """Return batches of the images at `indices`, in order and without augmentation."""
        batches = np.split(indices, range(self.batch_size, len(indices), self.batch_size))
        return BatchLoader(len(batches), lambda: map(self._load_batch, batches))

    def _iter_train_batches(self, batch_count: int) -> Iterator[Batch]:
        """Yield this rank's shard of each shuffled and augmented batch of the current epoch."""
        epoch = self.first_epoch + (self.trainer.current_epoch if self.trainer else 0)
        rng = np.random.default_rng([self.seed, epoch])
        generator = torch.Generator().manual_seed(int(rng.integers(2**62)))
        permutation = rng.permutation(len(self.train_indices))
        process_seed = int(rng.integers(2**31)) + self.rank  # for dropout, and for components
        torch.manual_seed(process_seed)
        seed_cpu_generators(process_seed)
        for positions in np.array_split(permutation, batch_count):
            shard = positions[self.rank :: self.world_size]
            flip_counters = shard + epoch
            view_offsets = flip_counters % self.inputs[0].view_count * len(self.targets)
            inputs, targets = self._load_batch(self.train_indices[shard] + view_offsets, epoch)
            if self.augment:
                counters = torch.from_numpy(flip_counters)
                inputs = [augment_batch(inputs[0], self.augment, generator, counters)]
            yield inputs, targets

    def _load_batch(self, indices: IntArray, epoch: int | None = None) -> Batch:
        """Return a batch on the device. A training batch has an `epoch`, and is transformed."""
        if self.transforms and epoch is not None:
            pixels = self.transforms.transform_batch(
                self.inputs[0][indices], indices, self.seed, epoch
            )
            inputs = [self._copy_to_device(pixels)]
        elif self.preloaded_inputs:
            rows = self._copy_to_device(np.searchsorted(self._input_indices, indices))
            inputs = [values[rows] for values in self.preloaded_inputs]
        else:
            inputs = [self._copy_to_device(values[indices]) for values in self.inputs]
        return inputs, self._copy_to_device(self.targets[indices % len(self.targets)])

    def _copy_to_device(self, values: NDArray[Any]) -> Tensor:
        # Only CUDA keeps a temporary alive until its asynchronous copy is done.
        return torch.from_numpy(values).to(self.device, non_blocking=self.device.type == "cuda")
