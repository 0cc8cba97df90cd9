"""The `data` settings, and the command-line overrides that error messages suggest for them."""

import codecs
import glob
import json
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool, field_validator

from convline.errors import UsageError
from convline.schema import Auto, PositiveCount, Seed, Settings

DEFAULT_HOLDOUT_FRACTION = 0.15  # for validation, and again for test

Column = PositiveCount | str | None  # a position, a name, "auto", or None for no such column
Levels = tuple[float, float] | Literal["each"] | None  # None: one range from the training images
SideLength = Annotated[int, Field(strict=True, ge=4, le=4096)]


class SplitShares(Settings):
    """`data.split_shares`: the fraction of the images in each held-out split."""

    val: Annotated[float, Field(strict=True, gt=0, le=0.45)]
    test: Annotated[float, Field(strict=True, gt=0, le=0.45)]


class Columns(Settings):
    """`data.columns`: the column of a label table for each role."""

    path: PositiveCount | str
    label: PositiveCount | str | Annotated[list[PositiveCount | str], Field(min_length=1)]
    split: Column
    group: Column

    @field_validator("*", mode="before")
    @classmethod
    def _validate_position(cls, column: Any) -> Any:
        if isinstance(column, int) and column < 1:
            raise ValueError("columns are counted from 1")
        return column


class DataSettings(Settings):
    """`data`: where the images are, and how they are labelled, decoded and split."""

    dataset: Literal["mnist", "fashion_mnist", "cifar10", "xo"] | None
    source: Annotated[str, Field(min_length=1)]
    unlabelled: Annotated[str, Field(min_length=1)] | None
    size: SideLength | tuple[SideLength, SideLength] | Auto
    levels: Levels
    classes: dict[str, str | None]
    split_seed: Seed
    split_shares: SplitShares
    keep_splits: bool
    label_level: PositiveCount | Literal["last"] | None
    label_pattern: str | None
    group_pattern: str | None
    images: str | None
    columns: Columns
    exclude: list[str]
    tables: list[str] | Auto
    multi_label: StrictBool | Auto
    zip_encoding: str | None

    @property
    def path_label_key(self) -> str:
        """The setting that takes the labels from the image paths, or "" if none is set."""
        return "label_pattern" if self.label_pattern else "label_level" if self.label_level else ""

    @field_validator("exclude", "tables", mode="before")
    @classmethod
    def _coerce_to_list(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) and names != "auto" else names or []

    @field_validator("zip_encoding")
    @classmethod
    def _normalize_encoding(cls, encoding: str | None) -> str | None:
        try:
            return encoding and codecs.lookup(encoding).name
        except LookupError:
            raise ValueError("not the name of an encoding, such as cp866 or gbk") from None

    @field_validator("label_pattern", "group_pattern")
    @classmethod
    def _validate_pattern(cls, pattern: str | None) -> str | None:
        try:
            if pattern not in (None, "auto") and not re.compile(str(pattern)).groups:
                raise ValueError(r"put the part to capture in parentheses, as in '(\w+)_\d+'")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    @field_validator("levels")
    @classmethod
    def _validate_levels(cls, levels: Levels) -> Levels:
        if isinstance(levels, tuple) and levels[0] >= levels[1]:
            raise ValueError("expected [black, white] with black < white")
        return levels

    @field_validator("classes", mode="before")
    @classmethod
    def _reject_boolean_names(cls, classes: Any) -> Any:
        names = [*classes, *classes.values()] if isinstance(classes, dict) else []
        if any(isinstance(name, bool) for name in names):
            raise ValueError("YAML reads yes, no, on and off as true or false; put them in quotes")
        return classes


class AmbiguousSourceError(UsageError):
    """The source has several interpretations. `choices` maps each to its override."""

    def __init__(self, problem: str, choices: Mapping[str, str]) -> None:
        self.problem = problem
        self.choices = choices
        lines = [f"{description}:\n    {override}" for description, override in choices.items()]
        remedy = "Add the setting that fits to `convline init`, or write it in conf/data/."
        super().__init__("\n  ".join([f"{problem} {remedy}", *lines]) if choices else problem)


def format_override(key: str, value: object) -> str:
    """Return the shell-quoted override `data.<key>=<value>`."""
    if key in ("exclude", "tables") and isinstance(value, list):  # parsed without escapes
        text = "[" + ",".join(f'"{name}"' if "," in name else name for name in value) + "]"
    else:
        text = str(value) if key.endswith("_pattern") else _format_yaml(value)
    return shlex.quote(f"data.{key}={text}")


def format_exclude_override(paths: Iterable[str], settings: DataSettings) -> str:
    """Return the override that adds `paths` to `data.exclude`."""
    return format_override(
        "exclude", [*settings.exclude, *[f"/{glob.escape(path)}" for path in paths]]
    )


def format_rename_override(renames: Mapping[str, str | None], settings: DataSettings) -> str:
    """Return the override that adds `renames` to `data.classes`."""
    return format_override("classes", {**settings.classes, **renames})


def _format_yaml(value: object) -> str:
    """Return `value` in YAML flow style, with quotes only where they are needed."""
    if isinstance(value, dict):
        items = (f"{_format_yaml(key)}: {_format_yaml(item)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_format_yaml, value)) + "]"
    if isinstance(value, str) and re.fullmatch(r"(?i)(?!(true|false|null)$)[a-z][\w./-]*", value):
        return value
    return json.dumps(value, ensure_ascii=False).replace(":", r"\x3a")  # a colon would end a key
