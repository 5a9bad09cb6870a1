"""One input table in any format, before its columns are matched to roles."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from astroinfer.errors import CellError

type NamePredicate = Callable[[str], bool]
"""Whether a string is the name of a column that the model reads. It identifies the header row."""

TEXT = np.dtypes.StringDType()
"""The dtype of text cells. Its length is variable, so one long cell does not enlarge the others."""


@dataclass(frozen=True)
class ColumnHeader:
    """The name, unit and description that a file gives for one column."""

    name: str
    unit: str = ""
    description: str = ""


@dataclass(frozen=True)
class Column:
    """The cells of one column, with the location of each for error messages.

    Attributes
    ----------
    values
        Shape (rows,): a masked numeric array, or stripped `TEXT` in which a masked cell is empty.
    row_numbers, row_label
        As in `RawTable`.
    """

    source: str
    header: ColumnHeader
    values: np.ndarray
    row_numbers: np.ndarray
    row_label: str

    @property
    def location(self) -> str:
        """The file and the column, as the start of a message."""
        return f"{self.source}, column '{self.header.name}'"

    def reject_cells(self, is_invalid: np.ndarray, message: str) -> None:
        """Raise `CellError` for the first true element of `is_invalid`; ``{}`` in `message` is its value."""
        if not is_invalid.any():
            return
        index, count = int(is_invalid.argmax()), int(is_invalid.sum())
        suffix = f" ({count:,} cells of this column are like it.)" if count > 1 else ""
        raise CellError(
            f"{self.source}, {self.row_label} {self.row_numbers[index]}, column '{self.header.name}': "
            f"{message.replace('{}', repr(str(self.values[index])[:60]))}{suffix}"
        )


@dataclass(frozen=True)
class RawTable:
    """The metadata of one input, with lazy access to its cells.

    Attributes
    ----------
    source
        The input's name in messages.
    read_values
        Takes column indices, and returns the `Column.values` of each.
    row_numbers
        The number of each row in the input, from 1.
    row_label
        What `row_numbers` counts: a text file's ``line``, or a table's ``row``.
    has_header
        False if the columns are named by position.
    keywords
        The file's ``key = value`` pairs, with keys in lower case.
    comments
        The lines of free text: titles, comments and captions.
    """

    source: str
    headers: tuple[ColumnHeader, ...]
    read_values: Callable[[Sequence[int]], list[np.ndarray]]
    row_numbers: np.ndarray
    row_label: str = "line"
    has_header: bool = True
    keywords: dict[str, str] = field(default_factory=dict)
    comments: tuple[str, ...] = ()
    delimiter: str = ""
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.row_numbers)

    @property
    def names(self) -> list[str]:
        """The column names."""
        return [header.name for header in self.headers]

    def read_columns(self, indices: Sequence[int]) -> list[Column]:
        """Read the columns at `indices`, in one pass over the rows."""
        return [
            Column(self.source, self.headers[index], values, self.row_numbers, self.row_label)
            for index, values in zip(indices, self.read_values(indices), strict=True)
        ]

    def select_rows(self, rows: np.ndarray | slice) -> RawTable:
        """Return the table of `rows`, which keep their numbers in messages."""
        return replace(
            self,
            read_values=lambda indices: [values[rows] for values in self.read_values(indices)],
            row_numbers=self.row_numbers[rows],
        )

    def cache_columns(self) -> RawTable:
        """Return the same table, with each column parsed at most once."""
        cache: dict[int, np.ndarray] = {}

        def read_cached(indices: Sequence[int]) -> list[np.ndarray]:
            if missing := [index for index in indices if index not in cache]:
                cache.update(zip(missing, self.read_values(missing), strict=True))
            return [cache[index] for index in indices]

        return replace(self, read_values=read_cached)


def format_row_numbers(numbers: Collection[int], label: str = "line") -> str:
    """Format row numbers as ``line 3`` or ``lines 3, 8``."""
    return f"{label}{'s' * (len(numbers) > 1)} {format_list(numbers)}"


def format_list(items: Collection[object], limit: int = 10) -> str:
    """Join the first `limit` items for a message, and count the rest."""
    text = ", ".join(str(item)[:200] for item in islice(items, limit))
    return text + (f" and {len(items) - limit:,} more" if len(items) > limit else "")
