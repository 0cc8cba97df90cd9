"""The `export` settings."""

from typing import Literal

from convline.schema import Settings


class ExportSettings(Settings):
    """Which additional copies of the model to write, and which additional outputs it has."""

    int8: bool
    portable: bool
    outputs: list[Literal["embedding"]]
