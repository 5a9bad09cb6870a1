"""The columns that a model reads, and the validated data that it receives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

type ColumnSelector = Callable[[Sequence[str]], Mapping[str, str]]
"""Takes a table's column names, and returns by role those whose meaning depends on case or on the others."""


@dataclass(frozen=True)
class Role:
    """A column that a model reads.

    Attributes
    ----------
    name
        The role's name, which is also a spelling of its column.
    aliases
        Other usual spellings, the preferred first. Case, spaces and punctuation do not matter.
    kind
        ``number``; ``time``, in days; or ``label``, opaque text.
    unit
        The unit that values are converted to, and are taken to be in when the file names none.
    required
        Whether a file must have the column.
    measured
        The role comes with an error role, ``NAME_error``, whose values must be positive.
    error_aliases
        Spellings of the error column beyond the usual patterns (``e_X``, ``X_err``, ``sig_X``, ...).
    positive
        Values must be above zero.
    blank
        What a blank cell means: an ``error``, a row to ``drop``, or a missing value to ``keep`` as NaN.
        By default a blank measurement drops its row, and any other blank is an error.
    suspect
        ``(limit, unit)``: with no unit declared, a median error below `limit` suggests `unit`, and stops.
    per_file
        For a label: a file without the column gives all its rows one label of its own.
    missing
        Numbers that catalogues write for a blank, such as -99; in the error column too.
    error_optional
        A measured role's error column may be absent.
    tolerant
        An infinite value, or one that must be positive and is not, counts as a blank, so that one bad cell
        does not stop a catalogue.
    needs_unit
        The file or the user must state the unit.
    preferred_aliases
        Spellings that rank above `name`, such as a pipeline's corrected values beside its raw ones.
    suspect_range
        ``(low, high)``: with no unit declared, values of one sign whose magnitudes all lie in this range
        also suggest the unit in `suspect`.
    sexagesimal_unit
        For an angle: the unit of the first field of text such as ``13:46:26.8``.
    header_keywords
        For a per-file label: the keywords, in lower case, whose value replaces the file's name.
    implied_labels
        For a per-file label: pairs of a column name that only one source writes, and that source's label.
    repeatable
        ``--column`` may list several columns, and each is read under its own name. One that is a spelling
        of a role with the same `description` takes that role. Errors and S/N ratios are refused.
    """

    name: str
    aliases: tuple[str, ...] = ()
    kind: Literal["number", "time", "label"] = "number"
    unit: str = ""
    required: bool = True
    measured: bool = False
    error_aliases: tuple[str, ...] = ()
    positive: bool = False
    blank: Literal["error", "drop", "keep"] | None = None
    suspect: tuple[float, str] | None = None
    per_file: bool = False
    description: str = ""
    missing: tuple[float, ...] = ()
    error_optional: bool = False
    tolerant: bool = False
    needs_unit: bool = False
    preferred_aliases: tuple[str, ...] = ()
    suspect_range: tuple[float, float] | None = None
    sexagesimal_unit: Literal["deg", "hourangle"] = "deg"
    header_keywords: tuple[str, ...] = ()
    implied_labels: tuple[tuple[str, str], ...] = ()
    repeatable: bool = False


@dataclass(frozen=True)
class Dataset:
    """Checked columns, by role, in input order.

    Attributes
    ----------
    columns
        float64 arrays in the roles' units, and arrays of `str` for labels.
    sources
        The names of the files.
    notes
        What the user should know: rows left out, units assumed, time systems combined.
    time_system
        ``BJD``, ``HJD``, ``JD`` or ``MJD``; empty where the files do not say.
    time_offset
        What to add to the times to get Julian dates; None where that cannot be known.
    units
        By role, the unit of the input's values, where it was declared or given and all inputs agree.
    inferred_columns
        By role, the name of a column that was chosen for its content and not as a spelling of the role.
    column_names
        By role, the name of the column that was read; with several inputs, the last one's.
    file_labels
        By source, the per-file label that the source's header gave.
    arrays
        For a user's model of the whole data set, whatever is not a column: numbers, arrays of other shapes,
        and the columns of further tables, as ``TABLE.COLUMN``.
    """

    columns: dict[str, np.ndarray]
    sources: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    time_system: str = ""
    time_offset: float | None = None
    units: dict[str, str] = field(default_factory=dict)
    inferred_columns: dict[str, str] = field(default_factory=dict)
    column_names: dict[str, str] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    file_labels: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))
