"""Pydantic base classes and field types for settings and for stored records."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from convline.errors import ConvlineError
from convline.storage.files import read_json, write_json
from convline.stored_keys import get_stored_key

Auto = Literal["auto"]
# Strict, because YAML reads `yes` as true, which would otherwise be accepted as 1.
PositiveCount = Annotated[int, Field(strict=True, ge=1)]
Seed = Annotated[int, Field(strict=True, ge=0, lt=2**32)]
Fraction = Annotated[float, Field(strict=True, gt=0, le=1)]


class Settings(BaseModel):
    """A validated, immutable group of settings. Default values are defined in `conf/`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
    )


class Record(BaseModel):
    """A JSON file that one stage writes and others read."""

    model_config = ConfigDict(
        frozen=True,
        protected_namespaces=(),
        alias_generator=get_stored_key,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    def save(self, path: Path) -> None:
        """Write the record to `path` as JSON, under its stored keys."""
        write_json(path, self.model_dump())

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a record from `path`. Raise ConvlineError if it is missing or invalid."""
        try:
            return cls.model_validate(read_json(path))
        except (FileNotFoundError, ValueError):  # of the encoding, the JSON or a field
            raise ConvlineError(f"{path} is missing or out of date. Run `dvc repro`.") from None
