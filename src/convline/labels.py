"""The label of one image, in both tasks."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from convline.names import get_natural_sort_key


class Label(NamedTuple):
    """The classes of one image. In a single-label task, `present` has one and `unknown` none.

    `str(label)` is the text that tables hold, such as `miner;rust;?phoma`.
    """

    present: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()  # the classes of which it is not known whether they apply

    @classmethod
    def from_names(cls, present: Iterable[str], unknown: Iterable[str] = ()) -> Self:
        """Return a label with its names in natural order. A name in both counts as present."""
        present_names = set(present)
        return cls(
            tuple(sorted(present_names, key=get_natural_sort_key)),
            tuple(sorted(set(unknown) - present_names, key=get_natural_sort_key)),
        )

    @classmethod
    def parse(cls, text: str, is_multi_label: bool) -> Self:
        """Parse the text form of a label. `;` and `?` are special only if `is_multi_label`."""
        if not is_multi_label:
            return cls((text,)) if text else cls()
        names = [name.strip() for name in text.split(";") if name.strip()]
        return cls.from_names(
            (name for name in names if not name.startswith("?")),
            (name[1:] for name in names if name.startswith("?")),
        )

    def __str__(self) -> str:
        return ";".join([*self.present, *(f"?{name}" for name in self.unknown)])
