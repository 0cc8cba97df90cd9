"""The files that stages exchange: the path, type and format of each. `dvc.yaml` lists them too.

The types are imported for type checking only. Otherwise the code hash of every stage would cover
the code of all the others.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

from convline.project.paths import ProjectPaths
from convline.storage import files

if TYPE_CHECKING:
    from convline.data.audit import AuditSummary
    from convline.data.dataset import Dataset
    from convline.data.manifest import Manifest
    from convline.data.splits import OutOfFoldLogits
    from convline.evaluation.evaluate import EvaluationRecord
    from convline.evaluation.scorecard import EvaluationDetails
    from convline.export.check import CheckResult
    from convline.images import Pixels
    from convline.ood.detector import MahalanobisDetector
    from convline.project.stage_inputs import BackboneRevision
    from convline.tracking.store import RunRecord
    from convline.training.record import TrainingRecord
    from convline.typing import FloatArray

HASHED_STAGES = ("prepare", "train", "evaluate", "export", "check", "suggest", "report")


class Serializable(Protocol):
    """A type that defines its own file format."""

    def save(self, path: Path, /) -> None: ...

    @classmethod
    def load(cls, path: Path, /) -> Self: ...


@dataclass(frozen=True)
class Artifact:
    """A file or directory that a stage writes. Subclasses load and save one format each."""

    relative_path: str

    def get_path(self, project: ProjectPaths) -> Path:
        return project.root / self.relative_path

    def exists(self, project: ProjectPaths) -> bool:
        return self.get_path(project).exists()


class BytesArtifact(Artifact):
    def load(self, project: ProjectPaths) -> bytes:
        return self.get_path(project).read_bytes()

    def save(self, project: ProjectPaths, content: bytes) -> None:
        files.write_bytes(self.get_path(project), content)


class TextArtifact(Artifact):
    def load(self, project: ProjectPaths) -> str:
        return self.get_path(project).read_text(encoding="utf-8")

    def save(self, project: ProjectPaths, text: str) -> None:
        files.write_text(self.get_path(project), text)


@dataclass(frozen=True)
class JsonArtifact[Value](Artifact):
    indent: int | None = 2

    def load(self, project: ProjectPaths) -> Value:
        return files.read_json(self.get_path(project))

    def save(self, project: ProjectPaths, value: Value) -> None:
        files.write_json(self.get_path(project), value, self.indent)


@dataclass(frozen=True)
class TableArtifact(Artifact):
    """A CSV file."""

    header: tuple[str, ...]

    def load(self, project: ProjectPaths) -> Iterator[dict[str, str]]:
        return files.read_csv(self.get_path(project))

    def save(self, project: ProjectPaths, rows: Iterable[Sequence[object]]) -> None:
        files.write_csv(self.get_path(project), self.header, rows)


class ArrayArtifact(Artifact):
    """A `.npy` file. NumPy is imported on use, since the configure stage does not need it."""

    def load(self, project: ProjectPaths) -> "FloatArray":
        import numpy as np

        return np.load(self.get_path(project))

    def save(self, project: ProjectPaths, array: "FloatArray") -> None:
        import numpy as np

        self.get_path(project).parent.mkdir(parents=True, exist_ok=True)
        np.save(self.get_path(project), array)


class SampleImages:
    """The training samples of the current weights. They are pixels, so they are no DVC output."""

    def load(self, project: ProjectPaths) -> "Pixels":
        """Return uint8 `[sample_count, height, width, 3]`, with no sample if they are missing."""
        import numpy as np

        with suppress(OSError, EOFError, ValueError):
            return np.load(self._get_path(project))
        return np.empty((0, 0, 0, 3), np.uint8)

    def save(self, project: ProjectPaths, pixels: "Pixels") -> None:
        """Save `pixels` under the digest of `WEIGHTS`, which must be saved first."""
        import numpy as np

        with files.write_atomically(self._get_path(project)) as path, path.open("wb") as file:
            np.save(file, pixels)

    def _get_path(self, project: ProjectPaths) -> Path:
        return project.get_private_path(files.hash_file(WEIGHTS.get_path(project)), ".npy")


class ObjectArtifact[Value: Serializable](Artifact):
    """A serializable object. The caller passes its type, so that this module imports none."""

    def load(self, project: ProjectPaths, value_type: type[Value]) -> Value:
        return value_type.load(self.get_path(project))

    def save(self, project: ProjectPaths, value: Value) -> None:
        value.save(self.get_path(project))


# configure
MANIFEST: "ObjectArtifact[Manifest]" = ObjectArtifact("work/configured/manifest.jsonl")
# A separate manifest, so that new unlabelled images retrain nothing.
UNLABELLED_MANIFEST: "ObjectArtifact[Manifest]" = ObjectArtifact("work/configured/unlabelled.jsonl")
CODE_HASHES = {stage: TextArtifact(f"work/configured/code/{stage}") for stage in HASHED_STAGES}
STAGE_SETTINGS = {
    stage: JsonArtifact[dict[str, Any]](f"work/configured/settings/{stage}.json")
    for stage in HASHED_STAGES
}

# prepare
DATASET: "ObjectArtifact[Dataset]" = ObjectArtifact("work/prepared")
DATASET_HEADER = JsonArtifact[dict[str, Any]]("work/prepared/dataset.json")  # part of DATASET
IMAGE_PATHS = JsonArtifact[list[str]]("work/prepared/paths.json")  # by image index
LABEL_CONFLICTS = JsonArtifact[list[list[str]]]("work/prepared/conflicts.json")
AUDIT_SUMMARY: "ObjectArtifact[AuditSummary]" = ObjectArtifact("work/prepared/summary.json")
SPLITS = TableArtifact("outputs/splits.csv", ("path", "label", "split"))
AUDIT = TableArtifact("outputs/audit.csv", ("path", "finding", "detail"))

# train
TRAINING: "ObjectArtifact[TrainingRecord]" = ObjectArtifact("work/trained/training.json")
WEIGHTS = BytesArtifact("work/trained/weights.safetensors")
TRACED_NETWORK = BytesArtifact("work/trained/network.onnx")
OOD_DETECTOR: "ObjectArtifact[MahalanobisDetector]" = ObjectArtifact(
    "work/trained/familiarity.safetensors"
)
BACKBONE_REVISION: "ObjectArtifact[BackboneRevision]" = ObjectArtifact(
    "work/trained/backbone_revision.json"
)
HOLDOUT_LOGITS: "ObjectArtifact[OutOfFoldLogits]" = ObjectArtifact("work/trained/held_out")
# Of a linear probe on the training images. It exists only without cross-validation.
TRAINING_LOGITS: "ObjectArtifact[OutOfFoldLogits]" = ObjectArtifact("work/trained/out_of_fold")
TEST_LOGITS = ArrayArtifact("work/trained/test_logits.npy")
TEST_DISTANCES = ArrayArtifact("work/trained/test_distances.npy")
SAMPLE_IMAGES = SampleImages()
HISTORY = TableArtifact(
    "outputs/history.csv",
    ("epoch", "phase", "train_loss", "val_loss", "val_accuracy", "val_balanced_accuracy"),
)

# evaluate
EVALUATION: "ObjectArtifact[EvaluationRecord]" = ObjectArtifact("work/evaluated/evaluation.json")
EVALUATION_DETAILS: "ObjectArtifact[EvaluationDetails]" = ObjectArtifact(
    "work/evaluated/details.json"
)
TEST_PROBABILITIES = ArrayArtifact("work/evaluated/test_probabilities.npy")
ACTIVATION_MAPS = ArrayArtifact("work/evaluated/maps.npy")
# The fields of an `ImageOutcome` for each image.
OUTCOMES = JsonArtifact[Sequence[Sequence[Any]]]("work/evaluated/outcomes.json", indent=None)
METRICS = JsonArtifact[dict[str, dict[str, Any]]]("outputs/metrics.json")
PREDICTIONS = TableArtifact(
    "outputs/predictions.csv", ("path", "split", "label", "prediction", "confidence")
)
LABEL_ISSUES = TableArtifact(
    "outputs/suspect_labels.csv", ("path", "label", "suggested", "score", "split")
)

# export and check
CANDIDATE_MODEL = BytesArtifact("work/candidate.onnx")
MODEL = BytesArtifact("outputs/model.onnx")
CHECK: "ObjectArtifact[CheckResult]" = ObjectArtifact("outputs/check.json")
INT8_MODEL = BytesArtifact("outputs/int8/model.onnx")
INT8_CHECK = JsonArtifact[dict[str, Any]]("outputs/int8/int8.json")
PORTABLE_MODEL = BytesArtifact("outputs/portable/model.onnx")
PORTABLE_METADATA = JsonArtifact[dict[str, Any]]("outputs/portable/model.json")
PORTABLE_CHECK = JsonArtifact[dict[str, Any]]("outputs/portable/check.json")

# suggest
LABELLING_QUEUE = TableArtifact(
    "outputs/to_label.csv", ("path", "suggested", "confidence", "unfamiliar")
)

# report
REPORT = TextArtifact("outputs/report.html")  # it has pixels, so DVC neither caches nor pushes it
REPORT_DIGEST = TextArtifact("work/reported/report.digest")
SHARED_REPORT = TextArtifact("work/reported/report.html")  # a copy, if pixels may be pushed
REPORT_WITHOUT_IMAGES = TextArtifact("work/reported/no_pictures.html")
RUN_RECORD: "ObjectArtifact[RunRecord]" = ObjectArtifact("work/reported/run.json")
