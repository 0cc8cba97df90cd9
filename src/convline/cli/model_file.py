"""Resolution of a command's model argument to a file, and the `inspect` command."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from convline.console import print_line
from convline.errors import format_names
from convline.inference.predictor import Predictor
from convline.model_metadata import INPUT_NAME, OUTPUT_NAME, DecisionRule
from convline.storage.files import hash_file


@contextmanager
def open_model_file(name: str) -> Iterator[Path]:
    """Yield the path of a model. A `models:/` URI is downloaded to a temporary directory."""
    if not name.startswith("models:/"):
        yield Path(name).expanduser()
        return
    from convline.lineage.mlflow_sync import find_store
    from convline.tracking.client import connect_client
    from convline.tracking.registry import download_model

    with tempfile.TemporaryDirectory() as temporary_directory:
        with connect_client(find_store()):
            path = download_model(name, Path(temporary_directory))
        yield path


def inspect(model: str, as_json: bool) -> None:
    """Print a summary of the model file and whether it is up to date, or its metadata as JSON."""
    with open_model_file(model) as path:
        predictor = Predictor(path)
        if as_json:
            print(json.dumps(predictor.metadata.to_json(), indent=2))
            return
        file_summary = f"{model}, {path.stat().st_size / 1e6:.1f} MB"
        _print_fields({"File": file_summary, **_describe_model(predictor)})
        if find_spec("hydra"):  # the base install has no support for projects
            from convline.lineage.staleness import describe_staleness

            _print_fields(describe_staleness(predictor.metadata, hash_file(path), path))


def _print_fields(fields: dict[str, str]) -> None:
    for name, value in fields.items():
        print_line(f"{name:<13}{value}")


def _describe_model(predictor: Predictor) -> dict[str, str]:
    """Return the lines that `inspect` prints about the model's metadata, by field name."""
    metadata = predictor.metadata
    height, width = metadata.input_spec.size
    input_type = (
        f"float32 RGB from 0 to 255 [1, 3, {height}, {width}]"
        if predictor.is_portable
        else f"uint8 RGB [batch, height, width, 3], resized to {width}x{height}"
    )
    output_type = f"float32 [{1 if predictor.is_portable else 'batch'}, {len(metadata.classes)}]"
    fields = {
        "Classes": f"{len(metadata.classes)}: {format_names(metadata.classes, max_count=50)}",
        "Input": f"{INPUT_NAME}: {input_type}",
        "Output": f"{OUTPUT_NAME}: {output_type}, temperature {metadata.temperature}",
        "Network": f"{metadata.network['name']}, {metadata.network['weights']:,} weights",
    }
    backbone = metadata.network["pretrained"]
    if backbone:
        fields["Pretrained"] = f"{backbone['name']}, licence {backbone['licence'] or 'unknown'}"
    metrics = metadata.metrics
    key = predictor.task.primary_metric
    fields["Test"] = (
        f"{key.replace('_', ' ')} {metrics[key]:.1%} ({metrics[f'{key}_low']:.1%} to "
        f"{metrics[f'{key}_high']:.1%}) on {metrics['count']:,} images"
    )
    if metadata.input_spec.intensity_range:
        black, white = metadata.input_spec.intensity_range
        fields["Intensity"] = f"16-bit and float images are rescaled from [{black:g}, {white:g}]"
    fields |= _describe_decision_rule(metadata.decision_rule, metadata.classes)
    fields["Fingerprints"] = ", ".join(
        f"{name} {digest[:12]}" for name, digest in metadata.fingerprints.items()
    )
    return fields


def _describe_decision_rule(decision_rule: DecisionRule, classes: list[str]) -> dict[str, str]:
    """Return a line for each threshold that is set, by field name."""
    fields = {}
    unsure_conditions = ["for out-of-distribution images"] if decision_rule.ood_tolerance else []
    min_confidence = decision_rule.get_effective_min_confidence(len(classes))
    if min_confidence is not None:
        unsure_conditions.append(f"below a confidence of {min_confidence:.4f}")
    if unsure_conditions:
        fields["Unsure"] = ", and ".join(unsure_conditions)
    if decision_rule.positive_threshold is not None:
        names = format_names(decision_rule.positive_classes)
        fields["Positive"] = f"{names} from a probability of {decision_rule.positive_threshold:.4g}"
    if decision_rule.thresholds:
        pairs = zip(classes, decision_rule.thresholds, strict=True)
        fields["Thresholds"] = ", ".join(f"{name} {threshold:.3g}" for name, threshold in pairs)
    return fields
