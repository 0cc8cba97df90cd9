"""The `summary` command: a table of the layers in the configured network."""

from convline.config.compose import resolve_params
from convline.config.settings import validate_params
from convline.console import print_line
from convline.data.image_cache import are_tiny_and_grey, choose_input_size
from convline.data.manifest import fill_digests
from convline.explain.summary import LayerSummary, summarize_layers
from convline.models import build
from convline.models.settings import format_shape
from convline.project.paths import ProjectPaths
from convline.project.scan import scan_source
from convline.training.plan import DatasetStatistics, make_plans


def print_summary() -> None:
    """Print each candidate network's layers. It reads `conf/`, so it works before training."""
    project = ProjectPaths.find_current()
    settings = validate_params(resolve_params(project.conf_directory, project.params_file).params)
    manifest, tree = scan_source(project, settings)
    fill_digests(manifest.records, tree, project.get_digest_cache_path(tree.path))
    size = manifest.size or choose_input_size(manifest.records, tree)
    class_count = len(manifest.classes)
    statistics = DatasetStatistics(
        len(manifest.records), class_count, size, are_tiny_and_grey(manifest.records, tree)
    )
    for plan in make_plans(settings.model, settings.train, statistics):
        print_line(f"{plan.name}, for {class_count} classes and images of {size[1]}x{size[0]}")
        resolved_plan = plan.with_input(size, "last") if plan.depths == "auto" else plan
        layers = summarize_layers(build.build_network(resolved_plan.model_spec, project.root))
        _print_layer_table(layers, plan.model_spec.inner_size)


def _print_layer_table(layers: list[LayerSummary], input_size: tuple[int, int]) -> None:
    rows = [
        ["layer", "output", "weights", "multiply-adds", "receptive field"],
        ["input", format_shape((3, *input_size)), "", "", "1"],
    ]
    for name, shape, weight_count, multiply_adds, receptive_field in layers:
        counts = (f"{weight_count:,}", f"{multiply_adds:,}")
        rows.append([name, format_shape(shape), *counts, str(receptive_field or "all")])
    total_weights = sum(layer.weights for layer in layers)
    total_multiply_adds = sum(layer.multiply_adds for layer in layers)
    rows.append(["total", "", f"{total_weights:,}", f"{total_multiply_adds:,}", ""])

    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        aligned_cells = (cell.rjust(width) for cell, width in zip(cells, widths, strict=True))
        print_line("  ".join([name.ljust(name_width), *aligned_cells]).rstrip())
