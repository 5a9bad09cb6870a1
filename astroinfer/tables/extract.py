"""Extract one input's columns by role: validated, and converted to the roles' units."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, tzinfo

import numpy as np
from astropy import units as u

from astroinfer.errors import InputError
from astroinfer.tables import angles, cells, dates, grouping, time_zones, times
from astroinfer.tables.annotations import find_declared_unit
from astroinfer.tables.limits import check_column_count, check_row_count
from astroinfer.tables.matching import ColumnSpec, list_unused_measurements, match_columns, normalize_name
from astroinfer.tables.raw_table import Column, RawTable, format_list, format_row_numbers
from astroinfer.tables.screening import find_sentinels
from astroinfer.tables.unit_resolution import UnitResolver

_TIME_OF_DAY_NAMES = (
    "ut",
    "utc",
    "uttime",
    "utctime",
    "timeut",
    "timeutc",
    "timeobs",
    "timeofday",
    "utstart",
    "utmid",
)


@dataclass
class ExtractedTable:
    """The contribution of one input to a `Dataset`.

    Attributes
    ----------
    row_numbers, row_label
        As in `RawTable`, for the rows in `columns`.
    columns
        By role, in the role's unit.
    declared_units
        By role, the units that the input itself states.
    assumed_units
        The roles whose unit neither the input nor the user stated.
    time_axes
        By time role.
    inferred_columns, column_names
        As in `Dataset`.
    """

    source: str
    row_numbers: np.ndarray
    row_label: str
    notes: list[str]
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    declared_units: dict[str, u.UnitBase] = field(default_factory=dict)
    assumed_units: list[str] = field(default_factory=list)
    time_axes: dict[str, times.TimeAxis] = field(default_factory=dict)
    inferred_columns: dict[str, str] = field(default_factory=dict)
    column_names: dict[str, str] = field(default_factory=dict)


def get_time_series_roles(specs: Mapping[str, ColumnSpec]) -> tuple[str, str] | None:
    """Return the time role and the measured role, if `specs` describe one quantity against time."""
    time_roles = [name for name, spec in specs.items() if spec.role.kind == "time" and spec.role.required]
    measured = [name for name, spec in specs.items() if spec.role.measured and spec.role.required]
    return (time_roles[0], measured[0]) if len(time_roles) == len(measured) == 1 else None


def extract_columns(
    table: RawTable,
    specs: Mapping[str, ColumnSpec],
    user_indices: Mapping[str, int | None],
    user_units: Mapping[str, u.UnitBase],
    has_time_offset: bool,
) -> ExtractedTable:
    """Read the columns of `specs` from `table`.

    Parameters
    ----------
    user_indices
        By role, the column that the user chose; None for a role that must not be read.
    user_units
        By role, for columns that declare no unit.
    has_time_offset
        Whether the user gave the option ``time_offset``.
    """
    check_column_count(table.source, len(table.headers))
    check_row_count(table.source, len(table))
    enabled = {name: spec for name, spec in specs.items() if user_indices.get(name, 0) is not None}
    indices, notes = match_columns(
        table, enabled, {name: i for name, i in user_indices.items() if i is not None}
    )
    if not indices:
        raise InputError(
            f"{table.source} has none of the columns {format_list(specs)}. Name one with --column ROLE=NAME."
        )
    if not len(table):
        raise InputError(f"{table.source} has no rows of data. Check that it is the right table.")
    names = [name for name in specs if name in indices]
    extractor = _Extractor(
        table,
        {name: specs[name] for name in names},
        dict(zip(names, table.read_columns([indices[name] for name in names]), strict=True)),
        [index for index in range(len(table.headers)) if index not in indices.values()],
        [*notes, *table.notes],
    )
    per_file_role = next((name for name, spec in specs.items() if spec.role.per_file), None)
    unused_columns = extractor.read_unused_columns() if per_file_role else []
    grouping.check_single_object(unused_columns)
    extractor.drop_blank_rows()
    declared = {
        name: unit
        for name, column in extractor.columns.items()
        if (
            unit := find_declared_unit(
                table,
                column.header,
                specs[name],
                extractor.specs,
                name in user_units or getattr(specs[name].parent, "name", "") in user_units,
            )
        )
    }
    resolver = UnitResolver(table.source, declared, user_units, extractor.notes)
    extractor.parse_cells(resolver)
    series_roles = get_time_series_roles(extractor.specs)
    if per_file_role and series_roles and per_file_role not in user_indices:
        extractor.infer_instrument(per_file_role, series_roles, unused_columns, resolver)
    extractor.remove_sentinels(per_file_role, bool(series_roles))
    if unused := list_unused_measurements(table, specs, indices.values()):
        extractor.notes.append(
            f"{table.source}: these columns look like measurements, but are not used: {format_list(unused)}. "
            "--column ROLE=NAME reads one."
        )
    return extractor.convert_units(resolver, bool(series_roles), has_time_offset)


@dataclass
class _Extractor:
    """The state of one extraction. Every array has an element for each row of `table`."""

    table: RawTable
    specs: dict[str, ColumnSpec]
    columns: dict[str, Column]
    unused_indices: list[int]
    notes: list[str]
    row_mask: np.ndarray = field(init=False)
    has_value: dict[str, np.ndarray] = field(default_factory=dict)
    values: dict[str, np.ndarray] = field(default_factory=dict)
    converted: set[str] = field(default_factory=set)  # dates and sexagesimal angles, in the role's unit
    inferred_columns: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.row_mask = np.ones(len(self.table), dtype=bool)

    def read_unused_columns(self) -> list[Column]:
        """Read the unused columns that have one value in each row."""
        try:
            return self.table.read_columns(self.unused_indices)
        except InputError:  # A table in memory may have columns of arrays.
            columns = []
            for index in self.unused_indices:
                try:
                    columns += self.table.read_columns([index])
                except InputError:
                    continue
            return columns

    def drop_blank_rows(self) -> None:
        """Apply each role's policy for blank cells."""
        for name, column in self.columns.items():
            spec = self.specs[name]
            self.has_value[name] = ~cells.find_blanks(
                column.values, self._get_policy(name) == "keep", spec.role.missing
            )
            if spec.parent:
                self.has_value[name] &= self.has_value[spec.parent.name]
            if self._get_policy(name) == "drop":
                self._drop_rows(name, ~self.has_value[name], "blank")
        for name, column in self.columns.items():
            if self._get_policy(name) == "error":
                is_blank = self.row_mask & ~self.has_value[name]
                column.reject_cells(is_blank, "the cell is blank. Fill it in, or remove the row.")

    def parse_cells(self, resolver: UnitResolver) -> None:
        """Parse each column into `values`, in the file's own unit."""
        numeric = [column for name, column in self.columns.items() if self.specs[name].role.kind != "label"]
        decimal_commas = cells.has_decimal_commas(numeric, self.table.delimiter)
        for name, column in self.columns.items():
            role, used = self.specs[name].role, self.row_mask & self.has_value[name]
            if role.kind == "label":
                self.values[name] = np.where(used, cells.parse_labels(column), "")
            elif role.kind == "time" and dates.has_dates(column, used):
                self.values[name] = np.where(used, self._parse_dates(column, used), np.nan)
                self.converted.add(name)
            elif role.unit == "deg" and angles.has_sexagesimal(column, used):
                unit = resolver.get_stated_unit(self.specs[name]) or role.sexagesimal_unit
                self.values[name] = angles.parse_sexagesimal(column, used, unit)
                self.converted.add(name)
            else:
                self.values[name] = values = cells.parse_numbers(column, used, decimal_commas, role.tolerant)
                if role.positive and role.tolerant:
                    values[values <= 0] = np.nan

    def infer_instrument(
        self, role: str, series_roles: tuple[str, str], unused_columns: list[Column], resolver: UnitResolver
    ) -> None:
        """Read an unused column as the instrument, if its name or the offsets that it explains say so."""
        time_role, measured = series_roles
        if f"{measured}_error" not in self.values:
            return
        groups = self._get_groups(role)
        time, value, error = (self.values[name] for name in (time_role, measured, f"{measured}_error"))
        used = self.row_mask & np.isfinite(value) & (error > 0) & ~find_sentinels(value, groups, True)
        value_unit, error_unit = (
            resolver.get_stated_unit(self.specs[name]) for name in (measured, f"{measured}_error")
        )
        error = error * (error_unit.to(value_unit) if value_unit and error_unit else 1)
        series = grouping.TimeSeries(time[used], value[used], error[used], groups[used])
        has_role = role in self.values
        if column := grouping.find_instrument_column(
            unused_columns, used, series, role, self.table.has_header, has_role
        ):
            self.values[role] = cells.parse_labels(column)
            if self.table.has_header:
                self.inferred_columns[role] = column.header.name
            labels = dict.fromkeys(self.values[role][self.row_mask].tolist())
            self.notes.append(
                f"{column.location} is taken as '{role}' ({format_list(labels)}); --column {role}=none "
                "ignores it."
            )

    def remove_sentinels(self, group_role: str | None, is_time_series: bool) -> None:
        """Treat outlying numbers such as -999999 as blank cells, and then require positive values."""
        groups = self._get_groups(group_role)
        for name, column in self.columns.items():
            spec, values = self.specs[name], self.values[name]
            if spec.role.kind == "label" or name in self.converted:
                continue
            values[~self.row_mask] = np.nan
            if spec.parent:
                values[np.isnan(self.values[spec.parent.name])] = np.nan
            elif (is_sentinel := find_sentinels(values, groups, is_time_series and spec.role.measured)).any():
                description = f"{values[is_sentinel][0]:.10g}, which marks a missing value"
                if self._get_policy(name) == "drop":
                    self._drop_rows(name, is_sentinel, description)
                elif self._get_policy(name) == "error":
                    column.reject_cells(
                        is_sentinel, "{} seems to mark a missing value. Correct it, or remove the row."
                    )
                else:
                    rows = format_row_numbers(column.row_numbers[is_sentinel], column.row_label)
                    self.notes.append(
                        f"{column.location} is taken as blank where it is {description} ({rows})."
                    )
                values[is_sentinel] = np.nan
        for name, column in self.columns.items():
            if self.specs[name].role.positive:
                is_invalid = self.row_mask & (self.values[name] <= 0)
                column.reject_cells(
                    is_invalid, f"{name} must be above zero, not {{}}. Correct it, or remove the row."
                )

    def convert_units(
        self, resolver: UnitResolver, is_time_series: bool, has_time_offset: bool
    ) -> ExtractedTable:
        """Return the retained rows in the roles' units, with the axis of each time role."""
        table = self.table
        result = ExtractedTable(table.source, table.row_numbers[self.row_mask], table.row_label, self.notes)
        result.declared_units, result.assumed_units = dict(resolver.declared_units), resolver.assumed_units
        result.inferred_columns = self.inferred_columns
        result.column_names = {role: column.header.name for role, column in self.columns.items()}
        for name, values in self.values.items():
            spec = self.specs.get(name)
            if spec and spec.role.kind != "label":
                values = np.where(self.row_mask, values, np.nan)
                if name not in self.converted:
                    values = values * resolver.resolve_scale(spec, values)
            if spec and spec.role.kind == "time":
                column, is_calendar = self.columns[name], name in self.converted
                self.notes += times.describe_storage(column, values[~np.isnan(values)], is_calendar)
                axis = result.time_axes[name] = times.read_time_axis(
                    table, column, values, is_calendar, has_time_offset
                )
                if not is_calendar:
                    _check_day_numbers(
                        column,
                        name,
                        axis,
                        name in resolver.assumed_units and is_time_series and not has_time_offset,
                    )
            result.columns[name] = values[self.row_mask]
        return result

    def _get_policy(self, name: str) -> str:
        role, parent = self.specs[name].role, self.specs[name].parent
        # In a format with nulls, a null error is deliberate. In delimited text it may be a misplaced cell.
        is_droppable = role.measured or (parent is not None and not self.table.delimiter)
        return role.blank or ("drop" if is_droppable else "error")

    def _get_groups(self, role: str | None) -> np.ndarray:
        if role not in self.values:
            return np.zeros(len(self.table), dtype=int)
        return np.unique(self.values[role], return_inverse=True)[1]

    def _drop_rows(self, name: str, is_missing: np.ndarray, description: str) -> None:
        column = self.columns[name]
        if not (count := int((is_dropped := self.row_mask & is_missing).sum())):
            return
        self.notes.append(
            f"{column.source}: {count:,} row{'s' * (count > 1)} left out, where '{column.header.name}' "
            f"is {description} ({format_row_numbers(column.row_numbers[is_dropped], column.row_label)})."
        )
        self.row_mask &= ~is_missing
        if not self.row_mask.any():
            raise InputError(
                f"{column.source}: no rows are left, since '{column.header.name}' is {description}. "
                f"Fill it in, or choose another column with --column {name}=NAME."
            )

    def _parse_dates(self, column: Column, used: np.ndarray) -> np.ndarray:
        zone_columns = [
            column,
            *(other for name, other in self.columns.items() if self.specs[name].role.kind == "time"),
        ]
        for index in self.unused_indices:
            if normalize_name(self.table.headers[index].name) in _TIME_OF_DAY_NAMES:
                column = dates.append_time_of_day(column, self.table.read_columns([index])[0], used) or column
        zone: tzinfo = UTC
        if dates.has_time_of_day(column):  # A date alone names a night, in any zone.
            zones = (_parse_header_zone(other, search_places=True) for other in zone_columns)
            zone = (
                next(filter(None, zones), None)
                or time_zones.find_zone_in_comments(self.table.comments, column.source)
                or UTC
            )
        self.notes.append(
            f"{column.source}: dates are converted to Julian dates, as {zone} unless they name a zone."
        )
        return dates.parse_dates(column, used, zone)


def _parse_header_zone(column: Column, search_places: bool) -> tzinfo | None:
    header = column.header
    text = f"{header.name} ({header.unit.strip('()[]')})" if header.unit else header.name
    return time_zones.parse_zone(text, column.location, search_places)


def _check_day_numbers(column: Column, role: str, axis: times.TimeAxis, is_unit_assumed: bool) -> None:
    """Refuse numeric times whose header or values contradict a count of days in UTC or TDB."""
    if _parse_header_zone(column, search_places=False) not in (None, UTC):
        raise InputError(
            f"{column.location} names a time zone, but holds day numbers. Give UTC, or calendar dates."
        )
    if not is_unit_assumed or axis.offset is not None or not axis.times.size:
        return
    first, last = axis.times[[0, -1]]
    if not axis.system and 1950 < first <= last < 2050:
        raise InputError(
            f"{column.location}: the times, {first:.6g} to {last:.6g}, could be decimal years or days. "
            f"Say which, with --unit {role}=yr or --unit {role}=d."
        )
    if last > 3e6 or (first > 1e5 and (axis.times % 100 < 32).all() and (axis.times % 1e4 < 1232).all()):
        raise InputError(
            f"{column.location}: the times, {first:.10g} to {last:.10g}, do not look like days. Write dates "
            f"as 2024-01-31T22:15:00, or give their unit, as in --unit {role}=s or --unit {role}=d."
        )
