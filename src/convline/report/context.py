"""The inputs of a report, and the warnings derived from them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from convline.console import pluralize
from convline.data.audit import AuditSummary
from convline.errors import format_names
from convline.evaluation.diagnostics import Diagnostics
from convline.evaluation.error_analysis import Misclassification
from convline.evaluation.scorecard import LabelIssueSummary
from convline.images import Pixels
from convline.model_metadata import ModelMetadata
from convline.training.record import TrainingRecord
from convline.typing import FloatArray, IntArray

if TYPE_CHECKING:  # `convline evaluate` runs without the onnx package
    from convline.export.check import CheckResult

_MIN_TEST_IMAGES_PER_CLASS = 10
_MIN_TEST_GROUPS = 10
_WARNING_FINDINGS = ("leak", "label_conflict", "twins", "unreadable")


@dataclass(frozen=True)
class TrainingProvenance:
    """How a model was trained. A report on a model file alone does not have this."""

    params: dict[str, Any]
    split_sizes: list[int]  # training, validation and test
    class_counts: IntArray  # [class_count, split_count]
    audit: AuditSummary
    training: TrainingRecord
    sample_images: Pixels  # [sample_count, height, width, 3], after augmentation
    label_issues: LabelIssueSummary
    check: "CheckResult"


@dataclass(frozen=True)
class ReportContext:
    """Everything that `render_report` shows."""

    title: str
    source_name: str
    metadata: ModelMetadata
    model_bytes: int  # the size of the model file
    diagnostics: Diagnostics
    errors: Sequence[Misclassification]
    read_image: Callable[[str], bytes]  # returns the content of an image file, given its path
    heatmaps: Sequence[FloatArray] = ()  # one for each of `errors`, or none without a network
    provenance: TrainingProvenance | None = None
    notes: Sequence[str] = ()  # on which images were scored, if they are not the project's

    def collect_warnings(self) -> Iterator[str]:
        """Yield the warnings of `diagnostics`, then those on the test set's size and the data."""
        yield from self.diagnostics.collect_warnings()
        test = self.diagnostics.test
        rare_classes = [
            scores.name
            for scores in test.classes
            if scores.recall.total < _MIN_TEST_IMAGES_PER_CLASS
        ]
        if rare_classes:
            yield (
                f"Test scores are imprecise for {pluralize(len(rare_classes), 'class')} with under "
                f"{_MIN_TEST_IMAGES_PER_CLASS} test images: {format_names(rare_classes)}."
            )
        if test.metrics["groups"] < min(_MIN_TEST_GROUPS, test.metrics["count"]):
            yield (
                f"The test set has {test.size_description}. Only more groups can narrow its "
                "intervals."
            )
        if self.provenance is None:
            return
        audit = self.provenance.audit
        if audit.groups_may_leak:
            yield str(audit.groups)
        yield from (f"{audit.findings[key]}." for key in _WARNING_FINDINGS if key in audit.findings)
        if self.provenance.label_issues.count:
            yield (
                f"{pluralize(self.provenance.label_issues.count, 'label')} outside the test set "
                "may be wrong: see outputs/suspect_labels.csv, or `convline review`."
            )
