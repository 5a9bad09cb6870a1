"""Reading the arguments of a whole-data model: columns, further tables, and arrays from Python."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from astroinfer.errors import InputError, create_unknown_name_error
from astroinfer.tables import cells
from astroinfer.tables.load import is_path, load_table
from astroinfer.tables.matching import build_specs, create_name_predicate, find_column
from astroinfer.tables.raw_table import Column, RawTable
from astroinfer.tables.read import name_inputs, read_data
from astroinfer.tables.roles import Dataset, Role

ROW_COLUMN = "row number"  # gives a length to data that have no other column
_BOOLEAN_WORDS = ("false", "true")


def read_arguments(
    roles: Sequence[Role],
    inputs: Sequence[Any],
    settings: Mapping[str, Mapping[str, Any]],
    default_units: Mapping[str, str] | None = None,
) -> Dataset:
    """Read the data that a function's arguments name.

    Parameters
    ----------
    roles
        One for each argument. Its kind is taken from the data.
    inputs
        Tables, or their paths. One mapping may also hold numbers, arrays of any shape, and tables.
    settings
        The tables ``columns``, ``units`` and ``tables``.
    default_units
        Units by role, for columns that declare none.

    Returns
    -------
    Dataset
        Its `arrays` have whatever is not a column of `inputs`; a further table's as ``TABLE.COLUMN``.
    """
    names, tables = [role.name for role in roles], dict(settings.get("tables", {}))
    choices = {role: str(name) for role, name in settings["columns"].items()}
    for name in (name for name in tables if name not in names):
        raise InputError(f"--table {name}: {create_unknown_name_error('argument of the model', name, names)}")
    arrays: dict[str, np.ndarray] = {}
    if len(inputs) == 1 and (isinstance(inputs[0], Mapping) or hasattr(inputs[0], "colnames")):
        inputs, others = _separate_columns(inputs[0], {name: choices.get(name, name) for name in names})
        tables = {name: value for name, value in others.items() if _is_table(value)} | tables
        arrays = {name: _convert_array(name, value) for name, value in others.items() if name not in tables}
    roles = [role for role in roles if role.name not in arrays and role.name not in tables]
    choices = {role: name for role, name in choices.items() if role not in arrays}
    for name, table in tables.items():
        arrays |= {f"{name}.{key}": values for key, values in _read_further_table(name, table).items()}
    if not inputs:
        for role in (role for role in roles if role.required):
            raise InputError(f"The data have no entry for the model's argument '{role.name}'. Add one.")
        row_count = max((len(array) for array in arrays.values() if array.ndim), default=1)
        return Dataset({ROW_COLUMN: np.arange(1.0, row_count + 1)}, ("table1",), arrays=arrays)

    is_known = create_name_predicate(build_specs(roles), choices.values())
    raw_tables = [
        (value if isinstance(value, RawTable) else load_table(value, source, is_known)).cache_columns()
        for value, source in zip(inputs, name_inputs(inputs), strict=True)
    ]
    kinds = {}
    for role in roles:
        indices = [find_column(table, choices.get(role.name, role.name), role) for table in raw_tables]
        columns = [t.read_columns([i])[0] for t, i in zip(raw_tables, indices, strict=True) if i is not None]
        kinds[role.name] = _infer_kind(columns)
        if all(role.name in table.names for table in raw_tables):  # so that `t` and `T` stay apart
            choices.setdefault(role.name, role.name)
    roles = [
        role if kinds[role.name] == "number" else replace(role, kind="label", unit="", blank="error")
        for role in roles
    ]
    units = {role: str(text) for role, text in settings["units"].items()}
    data = read_data(raw_tables, roles, columns=choices, units=units, default_units=default_units)
    flags = {name: _parse_booleans(data.columns[name]) for name in kinds if kinds[name] == "boolean"}
    data = replace(data, columns=data.columns | flags, arrays=arrays)
    blank_notes = [
        f"'{name}' is blank in {count:,} row{'s' * (count > 1)}, which the model receives as NaN."
        for name, column in (data.columns | arrays).items()
        if column.dtype.kind == "f" and (count := int(np.isnan(column).sum()))
    ]
    return replace(data, notes=(*data.notes, *blank_notes))


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "colnames") or hasattr(value, "columns")


def _separate_columns(table: Any, keys: Mapping[str, str]) -> tuple[list[Any], dict[str, Any]]:
    """Return a list with the table of the commonest length, if there is one, and the other arguments."""
    entries = {str(key): table[key] for key in table.keys()}  # noqa: SIM118
    lengths = {}
    for key, value in entries.items():
        if (
            not _is_table(value)
            and np.ndim(value if hasattr(value, "ndim") else np.array(value, object)) == 1
        ):
            lengths[key] = len(value)
    counts = Counter(lengths[key] for key in keys.values() if key in lengths)
    row_count = max(counts, key=lambda length: (counts[length], length), default=None)
    others = {
        name: entries[key]
        for name, key in keys.items()
        if key in entries and lengths.get(key, -1) != row_count
    }
    if all(lengths.get(key, -1) == row_count for key in entries) or not (counts or others):
        return [table], {}
    columns = {key: entries[key] for key, length in lengths.items() if length == row_count}
    return [columns] if columns else [], others


def _convert_array(name: str, value: Any) -> np.ndarray:
    array = np.asarray(value.filled(np.nan) if np.ma.is_masked(value) else value)
    if array.dtype.kind == "O" and all(isinstance(cell, str) for cell in array.flat):
        array = array.astype(str)
    if array.dtype.kind not in "biufU":
        raise InputError(f"The data's '{name}' is a {type(value).__name__}, but must hold numbers or text.")
    return (
        array.astype(float) if array.dtype.kind == "f" or (array.ndim and array.dtype.kind in "iu") else array
    )


def _read_further_table(name: str, table: Any) -> dict[str, np.ndarray]:
    if isinstance(table, Mapping):
        return {str(key): _convert_array(f"{name}.{key}", value) for key, value in table.items()}
    raw_table = load_table(table, Path(table).name if is_path(table) else name, lambda _: False)
    if not len(raw_table):
        raise InputError(f"{raw_table.source} has no rows of data. Check that it is the right table.")
    for key in (key for key, count in Counter(raw_table.names).items() if count > 1):
        raise InputError(f"{raw_table.source} has two columns called '{key}'. Rename one.")
    columns, result = raw_table.read_columns(range(len(raw_table.headers))), {}
    decimal_commas = cells.has_decimal_commas(columns, raw_table.delimiter)
    for column in columns:
        if (kind := _infer_kind([column])) == "number":
            values = cells.parse_numbers(column, ~cells.find_blanks(column.values, True), decimal_commas)
        else:
            values = cells.parse_labels(column)
        result[column.header.name] = _parse_booleans(values) if kind == "boolean" else values
    return result


def _infer_kind(columns: Sequence[Column]) -> str:
    """Return ``boolean``; ``label`` if most cells are not numbers; or else ``number``."""
    if columns and all(column.values.dtype.kind == "b" for column in columns):
        return "boolean"
    texts = [c.values[~cells.find_blanks(c.values, True)] for c in columns if not cells.is_numeric(c.values)]
    if not sum(map(len, texts)):
        return "number"
    text = np.concatenate(texts)
    sample = text[:: 1 + len(text) // 1000].tolist()
    if all(cell.lower() in _BOOLEAN_WORDS for cell in sample):
        is_boolean = set(np.strings.lower(text).tolist()) <= set(_BOOLEAN_WORDS)
        return "boolean" if is_boolean else "label"
    return "label" if np.mean([cells.resembles_number(cell) for cell in sample]) < 0.5 else "number"


def _parse_booleans(labels: np.ndarray) -> np.ndarray:
    return np.strings.lower(labels) == "true"
