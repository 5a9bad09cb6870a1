"""The reader of users' tables: any number of inputs become one `Dataset`."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from astropy import units as u
from astropy.utils.exceptions import AstropyWarning

from astroinfer.errors import InputError, create_unknown_name_error
from astroinfer.tables import screening
from astroinfer.tables.extract import ExtractedTable, extract_columns, get_time_series_roles
from astroinfer.tables.file_labels import describe_file_labels, find_header_label, get_stem, qualify_label
from astroinfer.tables.load import is_path, load_table
from astroinfer.tables.matching import (
    ColumnSpec,
    build_specs,
    create_name_predicate,
    find_column,
    normalize_name,
)
from astroinfer.tables.raw_table import RawTable, format_list, format_row_numbers
from astroinfer.tables.repeated_roles import check_measurement_column, expand_repeated_roles
from astroinfer.tables.roles import ColumnSelector, Dataset, Role
from astroinfer.tables.times import align_time_axes
from astroinfer.tables.units import format_unit, parse_unit_option

_MAX_LABEL_NOTES = 5
# Fewer duplicates than this fraction shrink no error by over 0.25%. They are retained, so that a published
# table gives the fit of its paper and of other codes.
_NEGLIGIBLE_DUPLICATE_FRACTION = 0.005


def read_data(
    inputs: Sequence[Any],
    roles: Sequence[Role],
    *,
    columns: Mapping[str, str] | None = None,
    units: Mapping[str, str] | None = None,
    default_units: Mapping[str, str] | None = None,
    time_offset: float | None = None,
    select_columns: ColumnSelector | None = None,
) -> Dataset:
    """Read and validate the columns that a model needs, from one or more tables.

    Parameters
    ----------
    inputs
        Paths, astropy Tables, DataFrames, or mappings of names to arrays.
    roles
        The columns to read. An optional role that no input has is absent from the result.
    columns
        The user's choice of column for a role: its name, its position from 1, or ``none``.
    units
        The user's unit for a role and its error, in inputs that declare none.
    default_units
        Like `units`, with lower priority, and not an error if every input declares another unit.
    time_offset
        What to add to get Julian dates, in inputs that declare nothing.
    select_columns
        The model's own choice of columns, for the roles that are not in `columns`.

    Raises
    ------
    InputError
        With the file, line and column at fault, and the remedy.
    """
    if not inputs:
        raise InputError("No data were given. Name at least one table.")
    roles, columns, listed_roles = expand_repeated_roles(
        roles, {role: str(name) for role, name in (columns or {}).items()}
    )
    specs = build_specs(roles)
    for role in (*columns, *(units or {})):
        if role not in specs:
            raise create_unknown_name_error("column role", role, specs)
    user_units = {
        role: parse_unit_option(role, str(text), specs[role].role.unit)
        for role, text in (units or {}).items()
    }
    fallback_units = user_units | {
        role: parse_unit_option(role, text, specs[role].role.unit)
        for role, text in (default_units or {}).items()
        if role in specs and user_units.keys().isdisjoint((role, role.removesuffix("_error")))
    }

    sources, is_known = name_inputs(inputs), create_name_predicate(specs, columns.values())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AstropyWarning)  # They concern style, and unused columns.
        tables = [
            value if isinstance(value, RawTable) else load_table(value, source, is_known)
            for value, source in zip(inputs, sources, strict=True)
        ]
        choices = _resolve_columns(tables, specs, columns, select_columns)
        for table, indices in zip(tables, choices, strict=True):
            for role in listed_roles:
                if (index := indices.get(role)) is not None:
                    check_measurement_column(table, index)
        extracted = [
            extract_columns(table, specs, indices, fallback_units, time_offset is not None)
            for table, indices in zip(tables, choices, strict=True)
        ]

    _check_user_units(extracted, user_units)
    notes = [note for table in extracted for note in table.notes] + _describe_units(extracted, specs)
    file_labels = {}
    for role in (role for role in roles if role.per_file):
        header_labels = [
            "" if indices.get(role.name, 0) is None else find_header_label(table, role)
            for table, indices in zip(tables, choices, strict=True)
        ]
        file_labels = _assign_file_labels(extracted, role.name, header_labels)
        notes += describe_file_labels(role.name, file_labels)
    _fill_absent_columns(extracted, specs)
    system, offset = "", None
    for name in reversed(specs):  # The data set has the system and offset of the first time role.
        if timed := [table for table in extracted if name in table.time_axes]:
            shifts, system, offset, time_notes = align_time_axes(
                [table.time_axes[name] for table in timed], time_offset
            )
            for table, shift in zip(timed, shifts, strict=True):
                table.columns[name] += shift
            notes += time_notes
    names = [name for name in specs if name in extracted[0].columns]
    merged = {name: np.concatenate([table.columns[name] for table in extracted]) for name in names}
    merged = _remove_repeated_rows(merged, extracted, specs, notes)
    notes += _describe_labels(tables, specs, merged)
    input_units = {}
    for name in names:
        distinct = {table.declared_units.get(name, fallback_units.get(name)) for table in extracted}
        if len(distinct) == 1 and (unit := distinct.pop()) is not None:
            input_units[name] = format_unit(unit)
    inferred_columns = {role: name for table in extracted for role, name in table.inferred_columns.items()}
    column_names = {role: name for table in extracted for role, name in table.column_names.items()}
    return Dataset(
        merged,
        tuple(sources),
        tuple(dict.fromkeys(notes)),
        system,
        offset,
        input_units,
        inferred_columns,
        column_names,
        file_labels=file_labels,
    )


def name_inputs(inputs: Sequence[Any]) -> list[str]:
    """Return a distinct name for each input: the file's, with its directories only where needed."""
    identities = set()
    for value in inputs:
        identity = os.path.realpath(value) if is_path(value) else id(value)
        if identity in identities:
            name = os.fspath(value) if is_path(value) else "The same table"
            raise InputError(f"{name} is given twice, so its data would count twice. Give it once.")
        identities.add(identity)
    names = [
        Path(value).name or os.fspath(value)
        if is_path(value)
        else value.source
        if isinstance(value, RawTable)
        else f"table{i}"
        for i, value in enumerate(inputs, 1)
    ]
    counts = Counter(names)
    return [
        os.fspath(value) if is_path(value) and counts[name] > 1 else name
        for value, name in zip(inputs, names, strict=True)
    ]


def _resolve_columns(
    tables: Sequence[RawTable],
    specs: Mapping[str, ColumnSpec],
    columns: Mapping[str, str],
    select_columns: ColumnSelector | None,
) -> list[dict[str, int | None]]:
    """Return each table's indices of the chosen columns. A table that lacks a name uses its usual column."""
    resolved: list[dict[str, int | None]] = [{} for _ in tables]
    all_have_headers = all(table.has_header for table in tables)
    for role, name in columns.items():
        indices = [find_column(table, name, specs[role].role) for table in tables]
        is_absent = all(index is None for index in indices)
        if is_absent and name.lower() == "none" and not specs[role].role.required:
            for choices in resolved:
                choices[role] = None
            continue
        if is_absent and name.isdecimal():
            for i, table in enumerate(tables):
                if all_have_headers or not table.has_header:
                    if len(name) > 9 or not 1 <= int(name) <= len(table.headers):
                        raise InputError(
                            f"{table.source} has no column {name}. "
                            f"Give --column {role}=N with N from 1 to {len(table.headers)}."
                        )
                    indices[i] = int(name) - 1
        elif is_absent:
            names = [name for table in tables for name in table.names if name]
            raise InputError(
                f"{format_list([table.source for table in tables])}: "
                f"{create_unknown_name_error('column', name, names)}"
            )
        for choices, index in zip(resolved, indices, strict=True):
            if index is not None:
                choices[role] = index
    for table, choices in zip(tables, resolved, strict=True):
        if select_columns and table.has_header:
            free = [name for index, name in enumerate(table.names) if index not in choices.values()]
            for role, name in select_columns(free).items():
                if role in specs:
                    choices.setdefault(role, table.names.index(name))
    return resolved


def _check_user_units(tables: Sequence[ExtractedTable], user_units: Mapping[str, u.UnitBase]) -> None:
    """Refuse a unit from the user that every input contradicts."""
    for role, unit in user_units.items():
        having = [table for table in tables if role in table.columns]
        if having and all(table.declared_units.get(role, unit) != unit for table in having):
            raise InputError(
                f"{having[0].source} declares '{role}' in {format_unit(having[0].declared_units[role])}, "
                f"against --unit {role}={format_unit(unit)}. Leave the option out, or correct the file."
            )


def _describe_units(tables: Sequence[ExtractedTable], specs: Mapping[str, ColumnSpec]) -> list[str]:
    """Return notes on assumed units, and on inputs whose errors differ as if their units did."""
    notes = []
    for name, spec in specs.items():
        if sources := [
            table.source for table in tables if name in table.assumed_units and not _is_julian(table, name)
        ]:
            notes.append(
                f"No unit is declared for '{name}' in {format_list(sources)}: {spec.role.unit} is assumed."
            )
        if spec.parent and spec.role.suspect and len(tables) > 1:
            errors = sorted(
                (np.median(table.columns[name]), table.source) for table in tables if name in table.columns
            )
            if errors and errors[-1][0] > 100 * errors[0][0]:
                notes.append(
                    f"The errors in {errors[-1][1]} are {errors[-1][0] / errors[0][0]:,.0f} times those in "
                    f"{errors[0][1]}. If the files differ in unit, declare each one's in its header, as in "
                    f"'{spec.parent.name} ({spec.role.suspect[1]})'."
                )
    return notes


def _is_julian(table: ExtractedTable, role: str) -> bool:
    """Whether a role's times are known to be Julian dates of some kind, and therefore in days."""
    axis = table.time_axes.get(role)
    return axis is not None and (bool(axis.system) or axis.offset is not None)


def _assign_file_labels(
    tables: Sequence[ExtractedTable], role: str, header_labels: Sequence[str]
) -> dict[str, str]:
    """Give each input that lacks `role` a distinct label; return by source those from `header_labels`.

    Files that name the same instrument may have different zero points, so they never share a label.
    """
    lacking = [
        (table, label)
        for table, label in zip(tables, header_labels, strict=True)
        if role not in table.columns
    ]
    if not lacking:
        return {}
    used = [
        label
        for table in tables
        if role in table.columns
        for label in np.unique(table.columns[role]).tolist()
    ]
    counts = Counter(used) + Counter(label or get_stem(table.source) for table, label in lacking)
    preferred = [
        (label if counts[label] == 1 else qualify_label(label, table.source))
        if label
        else get_stem(table.source)
        for table, label in lacking
    ]
    counts, file_labels = Counter(used) + Counter(preferred), {}
    for (table, header_label), label in zip(lacking, preferred, strict=True):
        if counts[label] > 1:
            label = f"{header_label}_{table.source}" if header_label else table.source
            while counts[label]:
                label += "'"
            counts[label] += 1
        table.columns[role] = np.full(len(table.row_numbers), label)
        file_labels |= {table.source: label} if header_label else {}
    return file_labels


def _fill_absent_columns(tables: Sequence[ExtractedTable], specs: Mapping[str, ColumnSpec]) -> None:
    """Give every input the columns that another has."""
    for name, spec in specs.items():
        having = [table for table in tables if name in table.columns]
        for table in (table for table in tables if having and name not in table.columns):
            if spec.role.blank != "keep":
                raise InputError(
                    f"{table.source}: no column for '{name}', which {having[0].source} has. "
                    f"Add one, or name it with --column {name}=NAME."
                )
            table.columns[name] = np.full(len(table.row_numbers), "" if spec.role.kind == "label" else np.nan)


def _remove_repeated_rows(
    columns: dict[str, np.ndarray],
    tables: Sequence[ExtractedTable],
    specs: Mapping[str, ColumnSpec],
    notes: list[str],
) -> dict[str, np.ndarray]:
    """Count each measurement of a time series once. Equal rows of other tables may be distinct objects."""
    series_roles = get_time_series_roles(specs)
    if not series_roles or f"{series_roles[1]}_error" not in columns:
        if any(spec.role.measured for spec in specs.values()):
            notes += screening.describe_repeated_rows(list(columns.values()))
        return columns
    time_role, measured = series_roles
    is_repeat = screening.find_repeated_measurements(
        columns[time_role], columns[measured], columns[f"{measured}_error"]
    )
    source_indices = np.repeat(np.arange(len(tables)), [len(table.row_numbers) for table in tables])
    is_negligible = is_repeat.mean() < _NEGLIGIBLE_DUPLICATE_FRACTION
    for index, table in enumerate(tables):
        if len(rows := table.row_numbers[is_repeat[source_indices == index]]):
            notes.append(
                f"{table.source}: {len(rows):,} duplicate row{'s' * (len(rows) > 1)}, with the time, value "
                f"and error of an earlier row ({format_row_numbers(rows, table.row_label)}): "
                + (
                    "too few to affect the fit, and retained."
                    if is_negligible
                    else "left out, to count once."
                )
            )
    is_repeat &= not is_negligible
    columns = {name: values[~is_repeat] for name, values in columns.items()}
    notes += screening.describe_shared_epochs(
        [table.source for table in tables], source_indices[~is_repeat], columns[time_role]
    )
    return columns


def _describe_labels(
    tables: Sequence[RawTable], specs: Mapping[str, ColumnSpec], columns: Mapping[str, np.ndarray]
) -> list[str]:
    """Return notes on labels that may be misspellings of one, and on files that name different stars."""
    notes = []
    for name, spec in specs.items():
        if spec.role.kind != "label" or not (spec.role.per_file or spec.role.required):
            continue
        spellings: dict[str, list[str]] = {}
        for label in sorted(set(columns[name].tolist())):
            spellings.setdefault(normalize_name(label) or label, []).append(f"'{label}'")
        notes += [
            f"The '{name}' labels {format_list(labels)} are kept apart. If they mean the same, spell them "
            "alike."
            for labels in spellings.values()
            if len(labels) > 1
        ][:_MAX_LABEL_NOTES]
        stars = {normalize_name(star): star for table in tables if (star := table.keywords.get("star_id"))}
        if spec.role.per_file and len(stars) > 1:
            notes.append(
                f"The files name different stars ({format_list(stars.values())}). Check that they are one."
            )
    return notes
