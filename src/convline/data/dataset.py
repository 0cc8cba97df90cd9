"""The prepared dataset: the target, split and group of each image in use."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from convline.data.manifest import SPLIT_NAMES
from convline.images import InputSpec, Size
from convline.schema import Record
from convline.storage.files import hash_bytes, hash_values
from convline.stored_keys import dump_fields
from convline.tasks import TASKS, Task
from convline.typing import IntArray


class _DatasetHeader(Record):
    """The fields of a `Dataset` that are not arrays."""

    task: str
    classes: list[str]
    input_spec: Annotated[InputSpec, Field(alias="rule")]
    is_tiny_and_grey: bool
    original_size: Size


@dataclass(frozen=True)
class Dataset:
    """The images in use, ordered by digest. It holds no paths, so renaming retrains nothing.

    An image's index here is its index in every later stage: in pixels, features and paths.
    """

    task: Task
    input_spec: InputSpec
    is_tiny_and_grey: bool
    digests: NDArray[np.bytes_]
    targets: IntArray  # [image_count], or [image_count, class_count] if multi-label
    splits: IntArray  # TRAIN, VAL or TEST
    groups: IntArray  # an ID that duplicates, and images of one patient or part, have in common
    original_size: Size = (0, 0)  # of the image with the median area, upright

    @property
    def classes(self) -> list[str]:
        return self.task.classes

    @property
    def fingerprint(self) -> str:
        examples_digest = hash_bytes(self._to_structured_array().tobytes())
        return hash_values(self.classes, dump_fields(self.input_spec), examples_digest)

    def __len__(self) -> int:
        return len(self.digests)

    def get_indices(self, *splits: int) -> IntArray:
        """Return the image indices of `splits`, concatenated in that order."""
        return np.concatenate([np.flatnonzero(self.splits == split) for split in splits])

    def count_by_class_and_split(self) -> IntArray:
        """Return the image counts `[class_count, 3]`."""
        split_targets = (self.targets[self.splits == split] for split in range(len(SPLIT_NAMES)))
        return np.column_stack([self.task.count_by_class(targets) for targets in split_targets])

    def save(self, directory: Path) -> None:
        _DatasetHeader(
            task=self.task.name,
            classes=self.classes,
            input_spec=self.input_spec,
            is_tiny_and_grey=self.is_tiny_and_grey,
            original_size=self.original_size,
        ).save(directory / "dataset.json")
        np.save(directory / "examples.npy", self._to_structured_array())

    @classmethod
    def load(cls, directory: Path) -> Self:
        header = _DatasetHeader.load(directory / "dataset.json")
        examples = np.load(directory / "examples.npy")
        return cls(
            task=TASKS[header.task](header.classes),
            input_spec=header.input_spec,
            is_tiny_and_grey=header.is_tiny_and_grey,
            digests=examples["digests"].copy(),
            targets=examples["targets"].copy(),
            splits=examples["splits"].copy(),
            groups=examples["groups"].copy(),
            original_size=header.original_size,
        )

    def _to_structured_array(self) -> NDArray[Any]:
        """Return the per-image arrays as one array with a fixed layout, to be stored or hashed."""
        targets_field = ("targets", self.targets.dtype, self.targets.shape[1:])
        dtype = np.dtype([("digests", "S32"), targets_field, ("splits", "i1"), ("groups", "<i4")])
        return np.asarray(
            np.rec.fromarrays([self.digests, self.targets, self.splits, self.groups], dtype=dtype)
        )
