"""The interface of a convline ONNX file: its tensor names and its metadata."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from convline.errors import ConvlineError
from convline.images import BACKGROUND_RGB, InputSpec
from convline.storage.files import hash_values
from convline.stored_keys import dump_fields, select_fields

FORMAT_VERSION = 3
INPUT_NAME = "image"
OUTPUT_NAME = "probabilities"
EMBEDDING_NAME = "embedding"  # an output only if export.outputs lists it
# The input and outputs of the network inside the graph.
RESIZED_NAME = "resized"
LOGITS_NAME = "logits"
DISTANCE_NAME = "distance"


@dataclass(frozen=True)
class DecisionRule:
    """The thresholds that turn probabilities into predictions.

    Attributes:
        min_confidence: A prediction with a lower confidence is `unsure`.
        positive: The name of the positive class, or of several.
        positive_threshold: A positive class is predicted if the sum of the positive classes'
            probabilities reaches this value.
        is_strict_threshold: Whether, below `positive_threshold`, a positive class is never
            predicted, even if it is the most probable.
        thresholds: The threshold of each class, in a multi-label task.
        ood_tolerance: An image is out-of-distribution (OOD) if every probability is within this
            distance of its neutral value. None if the model has no OOD detector.
    """

    min_confidence: float | None = None
    positive: str | list[str] | None = None
    positive_threshold: float | None = None
    is_strict_threshold: bool = False
    thresholds: list[float] | None = None
    ood_tolerance: float | None = None

    @property
    def positive_classes(self) -> list[str]:
        return [self.positive] if isinstance(self.positive, str) else self.positive or []

    def get_effective_min_confidence(self, class_count: int) -> float | None:
        """Return `min_confidence`, or None if it is so near uniform as to flag only OOD images."""
        margin = abs((self.min_confidence or 0) - 1 / class_count)
        return None if margin < 2 * (self.ood_tolerance or 0) else self.min_confidence


@dataclass(frozen=True)
class ModelMetadata:
    """The metadata of a model file: one key for each field, with a JSON value.

    A field that was added after format 1 has a default, which applies to older files.
    """

    classes: list[str]
    input_spec: InputSpec
    decision_rule: DecisionRule
    temperature: float
    metrics: dict[str, Any]
    network: dict[str, Any]
    fingerprints: dict[str, str]
    task: str = "single_label"
    logit_bias: list[float] | None = None  # added to the logits, after the temperature
    convline_format: int = FORMAT_VERSION

    @property
    def fingerprint(self) -> str:
        """A hash that a model file shares with its int8 and portable copies."""
        return hash_values(self.fingerprints, dump_fields(self.decision_rule))

    def to_json(self) -> dict[str, Any]:
        """Return the metadata as JSON values under their stored keys."""
        values = {"convline_format": self.convline_format, **dump_fields(self)}
        values["decision"] = dump_fields(self.decision_rule)
        height, width = self.input_spec.size
        values["input"] = dump_fields(self.input_spec) | {
            "size": height if height == width else [height, width],
            "resize": "bilinear_antialiased",
            "background": BACKGROUND_RGB,
        }
        return values

    def to_onnx_properties(self) -> dict[str, str]:
        """Return the ONNX `metadata_props`, with each value serialized as JSON."""
        return {key: json.dumps(value) for key, value in self.to_json().items()}

    @classmethod
    def from_onnx_properties(cls, properties: Mapping[str, str], source: object) -> Self:
        """Parse ONNX `metadata_props`. `source` names the model file in error messages."""
        if "convline_format" not in properties:
            raise ConvlineError(
                f"{source} was not exported by convline: its metadata has no `convline_format`."
            )
        try:
            format_version = json.loads(properties["convline_format"])
            if format_version > FORMAT_VERSION:
                raise ConvlineError(
                    f"{source} was exported by a newer convline: its `convline_format` is "
                    f"{format_version}, and this version reads up to {FORMAT_VERSION}. "
                    "Upgrade convline to use it."
                )
            values = {key: json.loads(text) for key, text in select_fields(cls, properties).items()}
            values["input_spec"] = InputSpec.from_json(values["input_spec"])
            decision_fields = select_fields(DecisionRule, values["decision_rule"])
            values["decision_rule"] = DecisionRule(**decision_fields)
            return cls(**values)
        except (KeyError, TypeError, ValueError) as error:
            raise ConvlineError(f"The metadata of {source} is corrupt ({error!r}).") from error
