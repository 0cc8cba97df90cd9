"""The Python API of a project. No stage imports this module, so editing it reruns none."""

import os
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from convline.console import enable_console_logging
from convline.errors import ConvlineError, UsageError
from convline.project import artifacts
from convline.project.paths import ProjectPaths
from convline.project.scaffold import create_project
from convline.storage.files import make_absolute, read_json

if TYPE_CHECKING:
    from convline.models.classifier import Classifier

_SHUTDOWN_TIMEOUT_SECONDS = 30
_MAX_ERROR_LENGTH = 4000  # characters of DVC's output


@dataclass(frozen=True)
class Result:
    """The outputs of a finished run."""

    metrics: dict[str, dict[str, Any]]  # outputs/metrics.json
    predictions: list[dict[str, Any]] = field(repr=False)  # the rows of outputs/predictions.csv
    model: Path
    report: Path


class Project:
    """The directory that `convline init` creates, and in which `dvc repro` trains."""

    def __init__(self, directory: str | Path = ".") -> None:
        self.root = make_absolute(directory)
        self._paths = ProjectPaths.from_root(self.root)
        if not self._paths.is_project:
            raise UsageError(f"{self.root} is not a convline project. Create it with Project.init.")
        self._paths.validate_format(min_version=1)

    def __repr__(self) -> str:
        return f"Project({str(self.root)!r})"

    @classmethod
    def init(
        cls,
        directory: str | Path,
        data: str | Path | None = None,
        settings: Mapping[str, Any] | None = None,
        copy: bool = False,
    ) -> Self:
        """Create a project in `directory`, as `convline init` does.

        `data` is the image source, and `copy` copies it into the project and versions it.
        `settings` has dotted keys or nested sections, as in `{"train": "fast", "train.epochs": 3}`.
        """
        enable_console_logging()
        create_project(directory, data, settings or {}, copy)
        return cls(directory)

    def repro(self) -> Result:
        """Run the stages that are out of date and print their progress, as `dvc repro` does.

        Raises `ConvlineError` with the failing stage's message, or else the end of DVC's output.
        """
        self._paths.validate_format()
        error_path = self._paths.stage_error_file
        error_path.unlink(missing_ok=True)
        exit_code, output = _run_dvc_repro(self.root)
        if exit_code and error_path.exists():
            error = read_json(error_path)
            error_type = UsageError if error["exit_code"] == UsageError.exit_code else ConvlineError
            raise error_type(error["message"])
        if exit_code:
            raise ConvlineError(f"`dvc repro` failed: {output[-_MAX_ERROR_LENGTH:].strip()}")
        rows = artifacts.PREDICTIONS.load(self._paths)
        return Result(
            metrics=artifacts.METRICS.load(self._paths),
            predictions=[{**row, "confidence": float(row["confidence"])} for row in rows],
            model=artifacts.MODEL.get_path(self._paths),
            report=artifacts.REPORT.get_path(self._paths),
        )

    def load_network(self) -> "Classifier":
        """Return the trained `nn.Module`, frozen, in evaluation mode and on the CPU.

        It maps uint8 images `[batch, *network.preprocessing.size, 3]` to uncalibrated logits.
        """
        if not artifacts.WEIGHTS.exists(self._paths):
            raise ConvlineError(f"{self.root} has no trained network. Run `dvc repro` there.")
        from convline.models.build import load_network
        from convline.training.record import TrainingRecord

        model_spec = artifacts.TRAINING.load(self._paths, TrainingRecord).model_spec
        return load_network(model_spec, artifacts.WEIGHTS.get_path(self._paths), self.root)


def _run_dvc_repro(root: Path) -> tuple[int, str]:
    """Return DVC's exit code and output. That is echoed to `sys.stdout`, which notebooks show."""
    # dvc.yaml calls `convline`, and a kernel is often started without its environment's PATH.
    schemes = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))
    script_directories = [sysconfig.get_path("scripts", scheme) for scheme in schemes]
    environment = os.environ | {
        "PATH": os.pathsep.join([*script_directories, *os.get_exec_path()]),
        "PYTHONIOENCODING": "utf-8",
        "MPLBACKEND": "agg",  # in place of the notebook's inline backend
    }
    if environment.get("HOME") == "/":  # of a user with no passwd entry, who cannot write there
        environment["HOME"] = str(ProjectPaths.from_root(root).cache_directory / "home")
    lines = []
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "dvc", "repro"],
        cwd=root,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        try:
            for line in process.stdout or ():
                sys.stdout.write(line)
                sys.stdout.flush()
                lines.append(line)
        except KeyboardInterrupt:  # the stage got the signal too, and DVC must release its locks
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=_SHUTDOWN_TIMEOUT_SECONDS)
            process.terminate()
            raise
    return process.returncode, "".join(lines)
