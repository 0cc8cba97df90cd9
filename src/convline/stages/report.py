"""The report stage: write the report, log the run to MLflow, and print the results."""

from convline.console import log_info
from convline.errors import ConvlineError
from convline.lineage.mlflow_sync import mark_sync_failed, sync_project
from convline.parallel import create_process_pool
from convline.project.paths import ProjectPaths


def run(project: ProjectPaths) -> None:
    with create_process_pool(1) as pool:
        future = pool.submit(_write_report, project)
        import convline.tracking.runs  # noqa: F401  (imports MLflow while the worker renders)

        summary_lines, warnings = future.result()
    try:
        sync_project(project)
        mlflow_status = "convline ui"
    except ConvlineError as error:
        mark_sync_failed(project)
        mlflow_status = f"not logged. {error} The next `dvc repro` or `convline ui` logs it."

    log_info("\n".join(["", *summary_lines]))
    log_info(
        f"  Model   outputs/model.onnx\n  Report  outputs/report.html\n  MLflow  {mlflow_status}\n"
    )
    for warning in warnings:
        log_info(f"Warning: {warning}\n")


def _write_report(project: ProjectPaths) -> tuple[list[str], list[str]]:
    """Call `write_report`, importing it here so that only the worker process pays for that."""
    from convline.report.project_report import write_report

    return write_report(project)
