"""The `compare` and `promote` commands."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from convline.console import pluralize, print_line
from convline.errors import ConvlineError, UsageError, format_names
from convline.evaluation.comparison import (
    Comparison,
    PairedRuns,
    RunResult,
    compare_runs,
    compare_shared_classes,
    get_promotion_blocker,
    validate_same_task,
)
from convline.lineage.mlflow_sync import get_store, get_synced_store, sync_project
from convline.lineage.provenance import (
    create_file_result,
    find_provenance,
    find_run_result,
    load_run_result,
    parse_run_result,
)
from convline.project.paths import ProjectPaths
from convline.storage.files import make_absolute
from convline.tracking.store import TrackingStore

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run
    from mlflow.entities.model_registry import ModelVersion

    from convline.lineage.pairing import LoadedModel

_MAX_LISTED_IMAGES = 10
_MAX_LISTED_CLASSES = 20


def compare(names: list[str], data: str | None = None, overrides: Sequence[str] = ()) -> None:
    """Print a paired comparison of two runs, or a ranking of more. No `names` ranks all runs.

    `data` is a source of labelled images to compare on, which is read with `overrides`.
    """
    _validate_source(data, overrides)
    if len(names) == 1:
        raise UsageError(
            f"Got one model, '{names[0]}'. Name two to compare, more to rank, or none to rank "
            "every run."
        )
    if len(names) != 2:
        if data is not None:
            raise UsageError(f"--data compares exactly two models, got {len(names)}.")
        _print_ranking([find_run_result(name) for name in names] or _load_finished_runs())
        return
    if data is None:
        runs = _pair_on_test_images(*map(find_run_result, names))
    else:
        runs = _pair_on_source([_load_model(name) for name in names], data, overrides)
    comparison, _ = _print_comparison(runs, *names)
    _print_changed_images(comparison, names[1])


def promote(
    name: str | None,
    alias: str,
    force: bool,
    allow_new_classes: bool = False,
    data: str | None = None,
    overrides: Sequence[str] = (),
) -> None:
    """Register the model of run `name`, by default the last run, and point `alias` at it.

    It is first compared with the model at `alias`, as by `compare`.
    """
    from convline.tracking import registry
    from convline.tracking.client import connect_client

    _validate_source(data, overrides)
    project = ProjectPaths.find_current()
    store = get_store(project)
    last_run_id = sync_project(project)
    name = name or last_run_id
    if not name:
        raise ConvlineError(
            "The last run did not end with a model that passed the check. Run `dvc repro`, or "
            "name an earlier MLflow run."
        )
    runs, blocker = None, None
    with connect_client(store) as client:
        version = registry.resolve_model_uri(client, name) if name.startswith("models:/") else None
        if version and version.name == store.model_name:
            run = registry.find_version_run(client, version)  # a version outlives its run
        else:
            version, run = None, registry.find_run_by_name(client, store, name)
            if run is None:
                raise UsageError(f"MLflow has no run called '{name}'.")
        if run:
            _print_run_scores("new", run)
        current_version = registry.get_alias_version(client, store.model_name, alias)
        if current_version and not (version and version.version == current_version.version):
            try:
                runs = _load_promotion_runs(client, store, alias, current_version, run)
            except ConvlineError as error:
                blocker = f"the two cannot be compared. {str(error).removesuffix('.')}"
        elif data is not None:
            print_line(f"--data is not used, since no other model has the alias {alias}.")
    added_classes = []
    if runs:
        current, candidate = runs
        blocker = _find_blocker(current, candidate, data, overrides)
        added_classes = sorted(set(candidate.classes) - set(current.classes))
    if not force:
        _validate_promotion(blocker, [] if allow_new_classes else added_classes)
    with connect_client(store) as client:
        if version is None:
            assert run
            version = registry.register_model(client, store.model_name, run)
        registry.assign_alias(client, version, alias)
    print_line(f"models:/{store.model_name}@{alias} is version {version.version}.")


def choose_ranking_metric(runs: list[RunResult]) -> tuple[str, str]:
    """Return the held-out split and the metric that rank `runs`, and that all of them have."""
    is_cross_validated = runs and all("cv.count" in run.metrics for run in runs)
    is_multi_label = runs and all(run.is_multi_label for run in runs)
    return (
        "cv" if is_cross_validated else "val",
        "mean_average_precision" if is_multi_label else "balanced_accuracy",
    )


def format_comparison(comparison: Comparison, first_name: str, second_name: str) -> Iterator[str]:
    """Yield the lines of a comparison, in which the models are called A and B."""
    images = pluralize(comparison.image_count, "test image")
    if comparison.group_count < comparison.image_count:
        images += f" (in {pluralize(comparison.group_count, 'group')})"
    yield f"On the {images} that neither has seen:\n  A is {first_name}\n  B is {second_name}\n"
    yield from _format_metric_table(comparison)
    rates = comparison.detection_rates
    for classes, recalls, false_alarms in rates[:_MAX_LISTED_CLASSES]:
        yield f"\n{format_names(classes)}"
        for model, recall, false_alarm_rate in zip("AB", recalls, false_alarms, strict=True):
            yield f"  {model}: recall {recall}; false alarms {false_alarm_rate}"
    if len(rates) > _MAX_LISTED_CLASSES:
        yield f"and {pluralize(len(rates) - _MAX_LISTED_CLASSES, 'more label')}"
    yield ""
    if comparison.excluded_count:
        yield (
            f"Excluded {pluralize(comparison.excluded_count, 'image')} that one model was trained "
            "or validated on, counting near duplicates and images of the same group."
        )
    if comparison.relabelled_count:
        yield f"{pluralize(comparison.relabelled_count, 'label')} changed; those of B are used."
    for model, other, classes in zip("AB", "BA", comparison.missed_classes, strict=True):
        if classes:
            yield f"{model} never detects {format_names(classes)}, which {other} does."
    yield _format_conclusion(comparison, (first_name, second_name))


def _format_metric_table(comparison: Comparison) -> Iterator[str]:
    width = max(len(metric.name) for metric in comparison.metrics)
    yield f"{'':{width}}  {'A':>6}  {'B':>6}  Difference, in points (95% interval)"
    for name, first, second, low, high in comparison.metrics:
        yield (
            f"{name:{width}}  {first:6.1%}  {second:6.1%}  {100 * (second - first):+6.1f} "
            f"({100 * low:+.1f} to {100 * high:+.1f})"
        )


def _format_conclusion(comparison: Comparison, names: tuple[str, str]) -> str:
    if comparison.winner_index is not None:
        return f"{names[comparison.winner_index]} is better, and the difference is significant."
    if not comparison.is_significant:
        return "The difference is within noise: these images cannot distinguish the two."
    first_leads, second_leads = (
        " and ".join(metric.name for metric in comparison.metrics if metric.sign == sign)
        or "the classes that it detects"
        for sign in (-1, 1)
    )
    return (
        f"The metrics disagree, so there is no winner: A leads in {first_leads}; B leads in "
        f"{second_leads}."
    )


def _validate_source(data: str | None, overrides: Sequence[str]) -> None:
    """Raise `UsageError` if the source `data` is missing, or `overrides` have no source."""
    if data is None and overrides:
        raise UsageError(f"The setting {overrides[0]} applies only with --data.")
    if data is not None and not (data and make_absolute(data).exists()):
        raise UsageError(f"--data '{data}' does not exist.")


def _load_model(name: str) -> "LoadedModel":
    """Return the model `name`. As in `evaluate`, a file or a registered model needs no run."""
    from convline.cli.model_file import open_model_file
    from convline.inference.predictor import Predictor
    from convline.lineage.pairing import LoadedModel, load_run_model

    if not (name.startswith("models:/") or Path(name).is_file()):
        return load_run_model(find_run_result(name))
    with open_model_file(name) as model_path:
        predictor = Predictor(model_path)
    metadata = predictor.metadata
    return LoadedModel(
        create_file_result(name, metadata), predictor, find_provenance(name, metadata)
    )


def _pair_on_test_images(first: RunResult, second: RunResult) -> PairedRuns:
    """Return the runs with outcomes on the test images of both. With equal ones, no model runs."""
    validate_same_task(first, second)
    first_tests, second_tests = (
        {outcome.digest for outcome in run.test_outcomes} for run in (first, second)
    )
    if first_tests == second_tests and not (first.has_proxy_outcomes or second.has_proxy_outcomes):
        return PairedRuns(first, second, [])
    from convline.lineage.pairing import pair_on_test_images

    return pair_on_test_images(first, second)


def _pair_on_source(models: "list[LoadedModel]", data: str, overrides: Sequence[str]) -> PairedRuns:
    """Return the runs of two `models`, with their outcomes on the labelled images at `data`."""
    from convline.cli.evaluate import parse_source_settings, read_source
    from convline.lineage.pairing import pair_on_source
    from convline.storage.cache import DirectoryCache

    validate_same_task(*(model.run for model in models))
    source_path = make_absolute(data)
    settings = parse_source_settings(source_path, list(overrides), models[0].run.is_multi_label)
    with tempfile.TemporaryDirectory() as temporary_directory:
        manifest, tree = read_source(source_path, settings, Path(temporary_directory))
        cache = DirectoryCache(Path(temporary_directory, "images"))
        return pair_on_source(models, manifest, tree, cache, settings.group_pattern == "auto")


def _print_comparison(
    runs: PairedRuns, first_name: str, second_name: str
) -> tuple[Comparison, Comparison | None]:
    """Print and return the comparison on all images, and that on the classes of both models."""
    first, second, notes = runs
    for note in notes:
        print_line(note)
    comparison = compare_runs(first, second)
    print_line("\n".join(format_comparison(comparison, first_name, second_name)))
    if set(first.classes) == set(second.classes):
        return comparison, comparison
    shared_comparison = compare_shared_classes(first, second)
    if shared_comparison:
        images = pluralize(shared_comparison.image_count, "image")
        lines = (
            f"\nOn the classes that both models have ({images}):",
            *_format_metric_table(shared_comparison),
            _format_conclusion(shared_comparison, (first_name, second_name)),
        )
        print_line("\n".join(lines))
    return comparison, shared_comparison


def _print_changed_images(comparison: Comparison, second_name: str) -> None:
    """Print the images that the second model fixed and broke."""
    for verb, pairs in (("fixed", comparison.fixed), ("broke", comparison.broken)):
        print_line(f"\n{second_name} {verb} {pluralize(len(pairs), 'image')}")
        for before, after in pairs[:_MAX_LISTED_IMAGES]:
            print_line(
                f"  {after.path}: {before.prediction or '(none)'} -> {after.prediction or '(none)'}"
            )
        if len(pairs) > _MAX_LISTED_IMAGES:
            print_line(f"  and {len(pairs) - _MAX_LISTED_IMAGES:,} more")


def _load_finished_runs() -> list[RunResult]:
    """Return every finished MLflow run, newest first, without its outcomes."""
    from convline.tracking.client import connect_client
    from convline.tracking.registry import list_finished_runs

    store = get_synced_store()
    with connect_client(store) as client:
        runs = list_finished_runs(client, store)
    if not runs:
        raise ConvlineError("There are no finished runs yet. Run `dvc repro`.")
    return [
        parse_run_result(f"{runs[0].info.run_name} (newest)", runs[0].data),
        *(parse_run_result(run.info.run_name, run.data) for run in runs[1:]),
    ]


def _print_ranking(runs: list[RunResult]) -> None:
    """Print `runs` in the order of their held-out scores, with the settings that differ.

    Test scores are omitted, since selecting a run by them would inflate its score.
    """
    for run in runs:
        if run.has_proxy_outcomes:
            raise UsageError(f"{run.name} has no validation score to rank by. Name two models.")
    split, metric = choose_ranking_metric(runs)
    heading = "balanced" if metric == "balanced_accuracy" else "mAP"
    runs.sort(key=lambda run: (-run.metrics[f"{split}.{metric}"], run.metrics[f"{split}.log_loss"]))
    keys = sorted({key for run in runs for key in run.params if not key.startswith("chosen.")})
    varied_keys = [
        key for key in keys if len({run.params[key] for run in runs if key in run.params}) > 1
    ]
    width = max(len(run.name) for run in runs)
    print_line(
        f"Ranked on {'cross-validation' if split == 'cv' else 'validation'}, by "
        f"{metric.replace('_', ' ')}.\n"
        f"{heading:>8}  {'accuracy':>8}  {'images':>7}  {'run':{width}}  settings that differ"
    )
    for run in runs:
        score, accuracy, count = (
            run.metrics[f"{split}.{name}"] for name in (metric, "accuracy", "count")
        )
        settings = " ".join(
            f"{key}={run.params[key][:40]}" for key in varied_keys if key in run.params
        )
        print_line(f"{score:8.1%}  {accuracy:8.1%}  {count:7,.0f}  {run.name:{width}}  {settings}")
    if "images" in varied_keys:
        print_line(
            "The images or labels differ between runs. Name two to compare them on the same ones."
        )


def _print_run_scores(role: str, run: "Run") -> None:
    result = parse_run_result(run.info.run_name, run.data)
    metric = result.task_type.primary_metric
    print_line(
        f"{role:<24}{metric.replace('_', ' ')}: validation {result.metrics[f'val.{metric}']:.1%}, "
        f"test {result.metrics[f'test.{metric}']:.1%} on {result.metrics['test.count']:,.0f} "
        f"images ({result.name})"
    )


def _load_promotion_runs(
    client: "MlflowClient",
    store: TrackingStore,
    alias: str,
    current_version: "ModelVersion",
    candidate_run: "Run | None",
) -> tuple[RunResult, RunResult]:
    """Print the scores of the model at `alias`, and return its result and the candidate's."""
    from convline.tracking.registry import find_version_run

    role = f"{alias} (version {current_version.version})"
    current_run = find_version_run(client, current_version)
    if current_run:
        _print_run_scores(role, current_run)
    if not (current_run and candidate_run):
        raise ConvlineError(
            f"MLflow has no convline run for {'the new model' if current_run else role}, as after "
            "`mlflow gc`."
        )
    return load_run_result(store, current_run), load_run_result(store, candidate_run)


def _find_blocker(
    current: RunResult, candidate: RunResult, data: str | None, overrides: Sequence[str]
) -> str | None:
    """Print the comparison of the two runs, and return any reason not to promote `candidate`."""
    names = ("the current model", "the new model")
    comparison = None
    if current.is_multi_label != candidate.is_multi_label:
        return get_promotion_blocker(current, candidate, None)
    if data is None:
        runs = _pair_on_test_images(current, candidate)
        with suppress(ConvlineError):  # no test image is unseen by both
            _, comparison = _print_comparison(runs, *names)
    else:
        from convline.lineage.pairing import load_run_model

        runs = _pair_on_source([*map(load_run_model, (current, candidate))], data, overrides)
        _, comparison = _print_comparison(runs, *names)
    return get_promotion_blocker(current, candidate, comparison)


def _validate_promotion(blocker: str | None, added_classes: list[str]) -> None:
    """Raise `ConvlineError`, which names the sufficient option, if either argument is set."""
    if blocker:
        raise ConvlineError(f"Not promoted: {blocker}. Use --force to promote it anyway.")
    if added_classes:
        raise ConvlineError(
            f"Not promoted: it adds {format_names(added_classes)} to the classes, which can break "
            "its callers. Use --allow-new-classes to accept that."
        )
