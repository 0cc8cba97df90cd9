"""The command line: arguments, error messages and exit codes.

Each command imports its implementation when it runs, so that it loads only the libraries it uses.
"""

import errno
import io
import os
import shlex
import signal
import sys
import traceback
import warnings
from concurrent.futures import BrokenExecutor
from contextlib import redirect_stdout
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from convline import __version__
from convline.console import enable_console_logging, escape_control_characters, print_line
from convline.errors import ConvlineError, UsageError, format_names

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_SERVE_PACKAGES = ("fastapi", "uvicorn", "starlette", "python_multipart")
_OUT_OF_MEMORY_MESSAGES = (
    "out of memory",
    "can't allocate memory",
    "failed to allocate",
    "bad_alloc",
)
# `predict` and `serve` use no project, and a run needs recovery only before its first stage.
_COMMANDS_WITHOUT_RECOVERY = (None, "init", "predict", "serve", "stage")
_SOURCE_HELP = "A directory of class directories, an archive, or a label table."

ModelArgument = Annotated[
    str, Argument(help="An ONNX file, or models:/NAME@ALIAS in MLflow's registry.")
]
ThreadsOption = Annotated[
    int | None, Option(min=1, help="The number of CPU threads; by default, all usable cores.")
]
MinConfidenceOption = Annotated[
    float | None, Option(metavar="P", help="In [0, 1]: less confident predictions are unsure.")
]
ComparisonDataOption = Annotated[
    str | None,
    Option(
        metavar="SOURCE",
        help="Compare on these labelled images. Settings such as data.label_level=1 may follow.",
    ),
]
BrowserOption = Annotated[bool, Option(help="Open the page in a browser.")]


class OutputFormat(StrEnum):
    table = "table"
    csv = "csv"
    jsonl = "jsonl"


@app.callback(invoke_without_command=True)
def convline(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """Train a CNN on labelled images, and export it as one checked ONNX file."""
    enable_console_logging()
    if version:
        print(__version__)
        raise typer.Exit
    if context.invoked_subcommand not in _COMMANDS_WITHOUT_RECOVERY:
        _restore_project()


@app.command()
def init(
    directory: Annotated[Path, Argument(help="The project directory to create.")],
    overrides: Annotated[list[str] | None, Argument(help="Settings, such as train=fast.")] = None,
    data: Annotated[str | None, Option(help=_SOURCE_HELP)] = None,
    copy: Annotated[bool, Option("--copy", help="Copy the images in and version them.")] = False,
) -> None:
    """Create a project, which `dvc repro` then trains."""
    from convline.config.overrides import parse_overrides
    from convline.project.scaffold import create_project

    create_project(directory, data, parse_overrides(overrides or []), copy)
    commands = [f"cd {shlex.quote(str(directory))}"]
    user_name = os.environ.get("CONVLINE_ASSIGNED_USER")
    if user_name:
        commands.append(f"export USER={user_name}  # DVC requires a user name")
    if os.environ.get("HOME") == "/":
        commands.append('export HOME="$PWD/.convline/home"  # for downloaded weights')
    message = "The project is ready. Its settings are in conf/. To train:"
    print_line("\n  ".join([message, *commands, "dvc repro"]))


@app.command()
def upgrade() -> None:
    """Migrate a project from an earlier convline to the current format."""
    from convline.project.paths import ProjectPaths
    from convline.project.upgrade import upgrade_project

    changed_paths = upgrade_project(ProjectPaths.find_current())
    if changed_paths:
        print_line(
            f"Upgraded {', '.join(changed_paths)}. Your settings, stages, runs and model are kept."
            "\n`git diff` shows the changes. The next `dvc repro` retrains the model."
        )
    else:
        print_line("The project is up to date.")


@app.command()
def predict(
    model: ModelArgument,
    paths: Annotated[list[str], Argument(help="Files, directories, archives or globs.")],
    format: OutputFormat = OutputFormat.table,
    top_k: Annotated[int | None, Option("--top-k", "-k", min=1, help="List k classes.")] = None,
    threads: ThreadsOption = None,
    min_confidence: MinConfidenceOption = None,
    copy_to: Annotated[
        Path | None, Option(metavar="DIR", help="Also copy each image into its class directory.")
    ] = None,
) -> None:
    """Predict the classes of images."""
    from convline.cli.predict import predict

    predict(model, paths, format.value, top_k, threads, min_confidence, copy_to)


@app.command()
def evaluate(
    model: ModelArgument,
    source: Annotated[str, Argument(help=_SOURCE_HELP)],
    overrides: Annotated[
        list[str] | None, Argument(help="Settings, such as data.label_level=1.")
    ] = None,
    output: Annotated[Path, Option(metavar="DIR", help="The output directory.")] = Path(
        "evaluation"
    ),
    threads: ThreadsOption = None,
) -> None:
    """Score a model on new labelled images."""
    from convline.cli.evaluate import evaluate

    evaluate(model, source, overrides or [], output, threads)


@app.command()
def serve(
    model: ModelArgument = "outputs/model.onnx",
    host: str = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    max_upload_mb: Annotated[float, Option(min=0.001)] = 100,
    max_megapixels: Annotated[float, Option(min=0.001, max=250)] = 250,
    max_requests: Annotated[int, Option(min=1, help="Concurrent; more get a 503.")] = 128,
    threads: ThreadsOption = None,
    min_confidence: MinConfidenceOption = None,
) -> None:
    """Serve predictions over HTTP."""
    from convline.cli.servers import serve_model
    from convline.inference.server import UploadLimits

    limits = UploadLimits(round(max_upload_mb * 1e6), round(max_megapixels * 1e6), max_requests)
    serve_model(model, host, port, limits, threads, min_confidence)


@app.command()
def inspect(
    model: ModelArgument = "outputs/model.onnx",
    json: Annotated[bool, Option("--json", help="Print only the metadata, as JSON.")] = False,
) -> None:
    """Show a model file's metadata, and whether it is up to date."""
    from convline.cli.model_file import inspect

    inspect(model, json)


@app.command()
def summary() -> None:
    """Show each layer's output shape, weights, multiply-adds and receptive field."""
    from convline.cli.summary import print_summary

    print_summary()


@app.command()
def explain(image: Path, output: Path = Path("outputs/explain.html")) -> None:
    """Write a page that shows each layer's activations, and Grad-CAM, for one image."""
    from convline.cli.explain import explain

    explain(image, output)


@app.command()
def review(
    port: Annotated[int, Option(min=0, max=65535)] = 8100,
    browser: BrowserOption = True,
) -> None:
    """Review likely label errors, and label new images, in a browser."""
    from convline.cli.servers import serve_review_page

    serve_review_page(port, browser)


@app.command()
def compare(
    runs: Annotated[
        list[str] | None,
        Argument(help="MLflow runs, models:/ URIs, DVC experiments or ONNX files."),
    ] = None,
    data: ComparisonDataOption = None,
) -> None:
    """Compare two models on test or new images, or rank more (or all) on validation."""
    from convline.cli.compare import compare

    names, overrides = _split_overrides(runs or [])
    compare(names, data, overrides)


@app.command()
def promote(
    run: Annotated[list[str] | None, Argument(help="An MLflow run; by default, the last.")] = None,
    alias: str = "champion",
    force: Annotated[bool, Option("--force", help="Even if worse, or with other classes.")] = False,
    allow_new_classes: Annotated[
        bool, Option("--allow-new-classes", help="Accept added classes, but not a worse model.")
    ] = False,
    data: ComparisonDataOption = None,
) -> None:
    """Register a model in MLflow under an alias."""
    from convline.cli.compare import promote

    names, overrides = _split_overrides(run or [])
    if len(names) > 1:
        raise UsageError(f"promote takes one run, got {format_names(names)}.")
    promote(names[0] if names else None, alias, force, allow_new_classes, data, overrides)


@app.command()
def ui(
    port: Annotated[int, Option(min=1, max=65535)] = 5000,
    browser: BrowserOption = True,
) -> None:
    """Open the MLflow UI on this project's runs."""
    from convline.cli.servers import serve_mlflow_ui

    serve_mlflow_ui(port, browser)


@app.command(hidden=True)
def stage(name: str) -> None:
    """Run one stage; `dvc.yaml` calls this."""
    from convline.cli.stage import record_stage_error, run_stage

    try:
        if name == "configure":
            _restore_project(include_images=False)  # the stage restores those that conf/ names
        run_stage(name)
    except Exception as error:
        record_stage_error(describe_error(error), _get_exit_code(error))
        raise


def main() -> None:
    """Run a command, and report an error that the user can fix without a traceback."""
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Lightning's handler would exit with status 0, which DVC treats as success.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        app(prog_name="convline")
    except Exception as error:
        message = describe_error(error)
        if message is None or os.environ.get("CONVLINE_DEBUG"):
            raise
        print(escape_control_characters(f"Error: {message}"), file=sys.stderr)
        sys.exit(_get_exit_code(error))


def _restore_project(include_images: bool = True) -> None:
    """Restore what DVC or git removed from the current project, and report it on stderr."""
    directories = (Path.cwd(), *Path.cwd().parents)
    if not (any((path / "dvc.yaml").exists() for path in directories) and find_spec("dvc")):
        return
    from convline.project import git, recovery
    from convline.project.paths import FORMAT_VERSION, ProjectPaths

    project = ProjectPaths.find(Path.cwd())
    if project is None or project.format_version > FORMAT_VERSION:
        return
    with redirect_stdout(sys.stderr):
        try:
            recovery.restore_outputs_and_corrections(project)
            if not project.is_queued_experiment:
                git.update_experiment_identity(project.root)
            if include_images:
                recovery.restore_images(project)
        except (ConvlineError, OSError) as error:  # a read-only project must still open
            print_line(f"Warning: {describe_error(error) or error}")


def describe_error(error: Exception) -> str | None:
    """Return a message with a remedy if the user can fix `error`, or None if it is a bug."""
    if isinstance(error, ConvlineError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name:
        return _describe_missing_module(error.name, traceback.extract_tb(error.__traceback__))
    message = str(error).lower()
    is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    if is_disk_full or "no space left" in message:
        return (
            "The disk is full. Free some space, then run this again. A project's .convline/ "
            "directory is safe to delete."
        )
    if isinstance(error, BrokenExecutor):  # the pool does not expose the worker's exit status
        return (
            "A worker process terminated unexpectedly. It may have crashed in a native library, "
            "such as an image decoder, or been killed by a signal or a memory limit. Check the "
            "system log. PYTHONFAULTHANDLER=1 prints the traceback of a crash."
        )
    if isinstance(error, MemoryError) or any(text in message for text in _OUT_OF_MEMORY_MESSAGES):
        return "Out of memory. Lower train.batch_size or data.size, or choose a smaller model."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return None


def _describe_missing_module(module: str, frames: traceback.StackSummary) -> str:
    """Return a message that names the extra to install, if convline itself imported `module`."""
    if frames and not Path(frames[-1].filename).is_relative_to(Path(__file__).parents[1]):
        importer = f"{frames[-1].filename}, line {frames[-1].lineno}"
        origin = "" if importer.startswith("<") else f", which {importer} imports"
        return f"There is no module '{module}'{origin}. Install it, or correct its name."
    command_extra = "evaluate" if sys.argv[1:2] == ["evaluate"] and module != "mlflow" else "train"
    extra = "serve" if module.partition(".")[0] in _SERVE_PACKAGES else command_extra
    return f"This command requires {module}. Install convline with its extra: convline[{extra}]"


def _split_overrides(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the arguments that name models, and those of the form `data.KEY=VALUE`."""
    overrides = [text for text in arguments if text.startswith("data.") and "=" in text]
    return [text for text in arguments if text not in overrides], overrides


def _get_exit_code(error: Exception) -> int:
    return error.exit_code if isinstance(error, ConvlineError) else 1
