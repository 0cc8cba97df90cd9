"""The `predict` command, and its table, CSV and JSON Lines output."""

import heapq
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from convline.cli.model_file import open_model_file
from convline.console import escape_control_characters, pluralize, print_line
from convline.errors import ConvlineError
from convline.inference.inputs import TreeFile
from convline.inference.predictor import Prediction, Predictor
from convline.inference.sorting import ImageSorter
from convline.labels import Label
from convline.storage.files import write_csv_stream
from convline.tasks import Task

_CSV_DECIMALS = 6


def predict(
    model: str,
    paths: list[str],
    output_format: str,
    top_k: int | None,
    threads: int | None,
    min_confidence: float | None,
    copy_to: Path | None,
) -> None:
    """Print a prediction for each image in `paths`, and optionally copy it under `copy_to`.

    If any image is unreadable, raise ConvlineError after all the others have been printed.
    """
    with open_model_file(model) as path:
        predictor = Predictor(path, threads=threads, min_confidence=min_confidence)
    sorter = ImageSorter(copy_to, predictor.classes) if copy_to else None
    error_count = 0

    def iter_predictions() -> Iterator[Prediction]:
        nonlocal error_count
        stream = _predict_and_copy(predictor, paths, sorter) if sorter else predictor.stream(paths)
        for prediction in stream:
            error_count += prediction.error is not None
            yield prediction
            sys.stdout.flush()

    if output_format == "jsonl":
        for prediction in iter_predictions():
            print(json.dumps(prediction.to_json(top_k)))
    elif output_format == "csv":
        _print_csv(iter_predictions(), predictor.task, top_k or 0)
    elif predictor.task.is_multi_label:
        _print_multi_label_table(iter_predictions(), predictor.classes, top_k or 0)
    else:
        _print_single_label_table(iter_predictions(), predictor.classes, top_k or 0)
    if sorter:
        summary = (
            f"Copied {pluralize(sorter.copied_count, 'image')} to {copy_to}, with "
            f"{sorter.unsure_count:,} in {sorter.unsure_directory_name}/."
        )
        print(escape_control_characters(summary), file=sys.stderr)  # a program may parse stdout
    if error_count:
        raise ConvlineError(f"{pluralize(error_count, 'path')} could not be classified.")


def _predict_and_copy(
    predictor: Predictor, paths: list[str], sorter: ImageSorter
) -> Iterator[Prediction]:
    """Yield the predictions for `paths`, and copy each readable image with `sorter`."""
    files = sorter.list_inputs(paths)
    for file, prediction in zip(files, predictor.stream(files), strict=True):
        if isinstance(file, TreeFile) and not prediction.error:
            sorter.copy_image(file, prediction)
        yield prediction


def _rank_classes(prediction: Prediction, top_k: int) -> list[tuple[str, float]]:
    """Return `top_k` classes with their probabilities: `label` first, then the most probable.

    Under a threshold, `label` need not be the most probable class.
    """
    items = prediction.probabilities.items()
    return heapq.nlargest(top_k, items, key=lambda item: (item[0] == prediction.label, item[1]))


def _print_csv(predictions: Iterator[Prediction], task: Task, top_k: int) -> None:
    """Print a CSV header, and one row for each prediction."""
    if task.is_multi_label:
        header = [
            "path",
            "labels",
            "unsure",
            "error",
            *(f"probability_{name}" for name in task.classes),
        ]
    else:
        header = ["path", "label", "confidence", "unsure", "error"]
    first_rank = 1 if task.is_multi_label else 2  # the column `label` is rank 1
    for rank in range(first_rank, min(top_k, len(task.classes)) + 1):
        header += [f"label_{rank}", f"confidence_{rank}"]
    header.append("unfamiliar")
    rows = (_format_csv_cells(prediction, task, top_k) for prediction in predictions)
    write_csv_stream(sys.stdout, header, ([row.get(name) for name in header] for row in rows))


def _format_csv_cells(prediction: Prediction, task: Task, top_k: int) -> dict[str, object]:
    """Return the CSV cells of `prediction` by column name. Empty cells are omitted."""
    if prediction.error:
        return {"path": prediction.path, "error": prediction.error}
    cells: dict[str, object] = {
        "path": prediction.path,
        "unsure": str(prediction.unsure).lower(),
        "unfamiliar": str(prediction.unfamiliar).lower(),
    }
    if task.is_multi_label:
        cells["labels"] = str(Label.from_names(prediction.labels))
        for name, probability in prediction.probabilities.items():
            cells[f"probability_{name}"] = round(probability, _CSV_DECIMALS)
    else:
        cells["label"] = prediction.label
        cells["confidence"] = round(prediction.confidence or 0.0, _CSV_DECIMALS)
    for rank, (name, probability) in enumerate(_rank_classes(prediction, top_k), start=1):
        cells[f"label_{rank}"] = name
        cells[f"confidence_{rank}"] = round(probability, _CSV_DECIMALS)
    return cells


def _print_single_label_table(
    predictions: Iterator[Prediction], classes: list[str], top_k: int
) -> None:
    """Print a row for each prediction, followed by one for each of the next `top_k - 1` classes.

    The path is the last column, so that rows align without waiting for the longest path.
    """
    width = min(max(map(len, ["label", *classes])), 30)
    print(f"{'label':{width}}  confidence  path")
    for prediction in predictions:
        if prediction.error:
            print_line(f"{'error':{width}}  {'':10}  {_format_path(prediction)}")
            continue
        label = f"{prediction.label:{width}}  {prediction.confidence:10.1%}"
        print_line(f"{label}  {_format_path(prediction)}")
        for name, probability in _rank_classes(prediction, top_k)[1:]:
            print_line(f"{name:{width}}  {probability:10.1%}")


def _print_multi_label_table(
    predictions: Iterator[Prediction], classes: list[str], top_k: int
) -> None:
    """Print each image's predicted labels, followed by its `top_k` most probable classes."""
    width = min(sum(sorted(map(len, classes))[-2:]) + 2 * len(" 100%, "), 50)  # fits two labels
    print(f"{'labels':{width}}  path")
    for prediction in predictions:
        labels = ", ".join(
            f"{name} {probability:.0%}"
            for name, probability in prediction.top(len(classes))
            if name in prediction.labels
        )
        summary = "error" if prediction.error else labels or "(none)"
        print_line(f"{summary:{width}}  {_format_path(prediction)}")
        for name, probability in prediction.top(top_k):
            print_line(f"  {probability:6.1%}  {name}")


def _format_path(prediction: Prediction) -> str:
    """Return the last cell of a table row: the path, with any error or `unsure` flag."""
    if prediction.error:
        return f"{prediction.path}: {prediction.error}"
    if prediction.unfamiliar:
        return f"{prediction.path}  (unsure) out-of-distribution"
    return f"{prediction.path}  (unsure)" if prediction.unsure else f"{prediction.path}"
