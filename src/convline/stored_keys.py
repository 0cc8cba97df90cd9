"""The keys under which fields are stored, in model files and in the records of a project.

Released files must keep opening, so their keys keep their spelling. A field that is not listed is
stored under its own name.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

_STORED_KEYS = {
    # ONNX metadata
    "input_spec": "input",
    "intensity_range": "levels",
    "decoder_version": "decoder",
    "is_high_bit_depth": "is_deep",
    "decision_rule": "decision",
    "min_confidence": "unsure_below",
    "positive_threshold": "positive_from",
    "is_strict_threshold": "positive_only_from",
    "ood_tolerance": "unfamiliar_within",
    "logit_bias": "offsets",
    # training.json, evaluation.json, summary.json and run.json
    "model_spec": "blueprint",
    "class_count": "classes",
    "environment": "conditions",
    "best_epoch": "best",
    "resolved_settings": "chosen",
    "selection_log": "trials",
    "dataset_fingerprint": "data",
    "training_fingerprint": "training",
    "metadata_fingerprint": "card",
    "conflicting_near_duplicates": "twins",
    "group_pattern_indices": "group_readings",
}
# These are omitted if None, so that files and fingerprints without them stay as they were.
_OPTIONAL_FIELDS = ("peak_range",)


def get_stored_key(field_name: str) -> str:
    """Return the key under which the field `field_name` is stored."""
    return _STORED_KEYS.get(field_name, field_name)


def dump_fields(instance: object) -> dict[str, Any]:
    """Return the fields of a dataclass instance by their stored keys."""
    return {
        get_stored_key(name): value
        for name, value in vars(instance).items()
        if value is not None or name not in _OPTIONAL_FIELDS
    }


def select_fields(dataclass_type: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values in `stored` that are fields of `dataclass_type`, by their field names."""
    keys = {field.name: get_stored_key(field.name) for field in fields(dataclass_type)}
    return {name: stored[key] for name, key in keys.items() if key in stored}
