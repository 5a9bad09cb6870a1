"""Candidate observations: a table or a grid, filtered by visibility and allocated nights."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from astroinfer.design.schedule import TimeSlots
from astroinfer.design.time_conversion import TimeConverter, format_iso
from astroinfer.design.visibility import VisibilityConstraints, is_allocated
from astroinfer.errors import InputError, create_limit_error
from astroinfer.model.design import Design
from astroinfer.tables.roles import Dataset, Role

MAX_CANDIDATES = 1_000_000
_COST_ROLE = Role("cost", required=False, positive=True)
_MAX_DAYS_FROM_DATA = 40_000.0  # days from the data; a larger distance implies a different time offset
_DAYS_PER_UNIT = {"d": 1.0, "h": 1 / 24, "min": 1 / 1440, "s": 1 / 86400}


@dataclass(frozen=True)
class ObservingWindow:
    """The requested candidates and scheduling constraints. Durations are in days.

    Attributes
    ----------
    table
        Candidates, as a path or a table. If None, `start`, `end` and `step` define a grid.
    nights
        Allocated intervals, as returned by `read_nights`.
    is_shared
        Whether several objects share the telescope. If so, the grid is in UTC, not in each object's time
        system.
    count
        Number of observations requested. A design with no required roles gets this many identical
        candidates.
    """

    table: Any = None
    start: Any = None
    end: Any = None
    step: Any = None
    constraints: VisibilityConstraints | None = None
    nights: np.ndarray | None = None
    exposure: float = 0.0
    overhead: float = 0.0
    gap: float = 0.0
    is_shared: bool = False
    count: int = 1


@dataclass(frozen=True)
class Candidates:
    """The feasible observations of one object.

    Attributes
    ----------
    extra_columns
        Additional columns of the plan: input row number, date and angles.
    unfiltered_table
        The candidates before filtering, for plots.
    unavailable_reason
        Why `table` is empty, if it is.
    """

    table: Dataset
    unfiltered_table: Dataset
    extra_columns: dict[str, np.ndarray] = field(default_factory=dict)
    slots: TimeSlots | None = None
    unavailable_reason: str = ""


def parse_duration(duration: Any, flag: str, unit: str = "d") -> float:
    """Parse a non-negative duration.

    Parameters
    ----------
    duration
        Text such as ``20min``, ``2h`` or ``0.5d``, or a number.
    flag
        Option name for error messages.
    unit
        Unit of a number that has no suffix.

    Returns
    -------
    float
        The duration in days.
    """
    number, suffix, *_ = (*re.split(r"(d|h|min|s)$", str(duration).strip()), unit)
    try:
        if 0 <= float(number) < math.inf:
            return float(number) * _DAYS_PER_UNIT[suffix]
    except ValueError:
        pass
    raise InputError(
        f"{flag} is '{duration}', but must be a duration of 0 or more, such as 20min, 2h or 0.5d."
    )


def build_candidates(
    design: Design, data: Dataset, time_converter: TimeConverter, window: ObservingWindow
) -> Candidates:
    """Build and filter the candidates of one object.

    Parameters
    ----------
    design
        The model's design.
    data
        The object's past observations.
    time_converter
        The data's time system.
    window
        The requested candidates and constraints.

    Returns
    -------
    Candidates
        The feasible candidates, with their time slots if the axis is a time.
    """
    has_time_axis = any(role.name == design.axis and role.kind == "time" for role in design.roles)
    if not has_time_axis and (window.constraints or window.nights is not None or window.exposure):
        raise InputError(
            "This model's candidates are not times, so it takes one run, and no --site, --nights or "
            "--exposure."
        )
    if window.table is not None:
        table = _read_candidates(design, time_converter if has_time_axis else None, window)
    elif window.start is None and design.menu:
        table = design.menu
    elif window.start is None and not any(role.required for role in design.roles):
        table = Dataset({"row": np.arange(1, window.count + 1)})
    else:
        table = Dataset({design.axis: _build_grid(design, time_converter if has_time_axis else None, window)})
    row_numbers = (
        {"row": np.arange(1, len(table) + 1)} if window.table is not None or table is design.menu else {}
    )
    if not has_time_axis:
        return Candidates(table, table, row_numbers)

    times = table.columns[design.axis]
    if (
        design.axis in data.columns
        and np.abs(times - np.median(data.columns[design.axis])).max() > _MAX_DAYS_FROM_DATA
    ):
        raise InputError(
            f"The candidate times ({times.min():.1f} to {times.max():.1f}) are over a century from the "
            f"data's (about {np.median(data.columns[design.axis]):.1f}). Give them as the data have them, "
            f"or as dates."
        )
    for flag, is_used in (
        ("--site", window.constraints),
        ("--nights", window.nights is not None),
        ("Sharing time", window.is_shared),
    ):
        if is_used:
            time_converter.require_offset(flag)
    utc = times if time_converter.offset is None else time_converter.to_utc(times)
    start, end = utc - window.exposure / 2 - window.overhead, utc + window.exposure / 2
    feasible_rows, unavailable_reason = np.arange(len(table)), ""
    if window.nights is not None:
        feasible_rows = feasible_rows[is_allocated(window.nights, start, end)]
        unavailable_reason = "no candidate time falls in the nights allotted"
    if window.constraints and len(feasible_rows):
        if time_converter.target is None:
            raise InputError(
                "--site needs the object's position. Give --target RA,DEC, or fit with --set target=RA,DEC."
            )
        is_visible, unavailable_reason = window.constraints.check_visibility(
            utc[feasible_rows], time_converter.target, window.exposure
        )
        feasible_rows = feasible_rows[is_visible]
    extra_columns = {name: column[feasible_rows] for name, column in row_numbers.items()}
    if time_converter.offset is not None:
        extra_columns["utc"] = format_iso(utc[feasible_rows])
    if window.constraints and time_converter.target is not None and len(feasible_rows):
        sky_angles = window.constraints.compute_angles(utc[feasible_rows], time_converter.target)
        extra_columns |= {
            name: sky_angles[name].round(2) for name in ("altitude", "sun_altitude", "moon_distance")
        }
    feasible_table = replace(
        table, columns={name: column[feasible_rows] for name, column in table.columns.items()}
    )
    slots = TimeSlots(start[feasible_rows], end[feasible_rows], window.gap)
    return Candidates(
        feasible_table, table, extra_columns, slots, "" if len(feasible_rows) else unavailable_reason
    )


def _read_candidates(
    design: Design, time_converter: TimeConverter | None, window: ObservingWindow
) -> Dataset:
    """Read the table of candidates, and convert its times to the data's time system."""
    from astroinfer.tables.read import read_data

    if any(value is not None for value in (window.start, window.end, window.step)):
        raise InputError("Give either --candidates, or --start, --end and --step, but not both.")
    roles: Sequence[Role] = (
        design.roles if any(r.name == "cost" for r in design.roles) else (*design.roles, _COST_ROLE)
    )
    table = read_data([window.table], roles)
    _check_count(len(table))
    if time_converter is None:
        return table
    times = table.columns[design.axis]
    if table.time_offset is not None:
        shift = table.time_offset - time_converter.require_offset(
            f"{table.sources[0]}, with its Julian or calendar times,"
        )
        # Times without a declared system are in the data's. Others, including ISO dates, are converted.
        table_converter = TimeConverter(table.time_system, table.time_offset, time_converter.target)
        needs_conversion = (
            table.time_system
            and table.time_system != time_converter.system
            and {time_converter.system, table_converter.system} & {"BJD", "HJD"}
        )
        times = (
            time_converter.from_utc(table_converter.to_utc(times))
            if needs_conversion or window.is_shared
            else times + shift
        )
    elif window.is_shared:
        raise InputError(
            f"{table.sources[0]}: objects that share time need candidates as ISO or full Julian dates."
        )
    return replace(table, columns=table.columns | {design.axis: times})


def _build_grid(design: Design, time_converter: TimeConverter | None, window: ObservingWindow) -> np.ndarray:
    """Build an evenly spaced grid along `design.axis`."""
    missing_roles = [role.name for role in design.roles if role.required and role.name != design.axis]
    if missing_roles or not design.axis:
        columns = ", ".join(role.name for role in design.roles)
        raise InputError(
            f"Give the candidates as a table, with --candidates FILE. Its columns are: {columns}."
        )
    is_utc_grid = window.is_shared or (window.nights is not None and window.start is None)
    parser, endpoints = TimeConverter() if is_utc_grid else time_converter, []
    for i, (flag, endpoint) in enumerate((("--start", window.start), ("--end", window.end))):
        if endpoint is None and window.nights is not None:
            endpoints.append(window.nights[-i, i] + (1 - i) * (window.overhead + window.exposure / 2))
            if not is_utc_grid and time_converter:
                time_converter.require_offset("--nights")
                endpoints[-1] = time_converter.from_utc(np.array(endpoints[-1:]))[0]
        elif endpoint is None:
            raise InputError("Specify the candidates: --start, --end and --step, or --candidates FILE.")
        else:
            endpoints.append(parser.parse_time(endpoint, flag) if parser else _parse_number(endpoint, flag))
    start, end = endpoints
    if end < start:
        raise InputError("--end is before --start.")
    if window.step is None:
        step = window.exposure + window.overhead or (end - start) / 1000 or 1.0
    else:
        step = (
            parse_duration(window.step, "--step") if time_converter else _parse_number(window.step, "--step")
        )
    if not step > 0:
        raise InputError(f"--step is {window.step}, but must be above 0.")
    _check_count((end - start) / step)
    grid = start + step * np.arange(int((end - start) / step + 1e-6) + 1)
    if not (is_utc_grid and time_converter):
        return grid
    time_converter.require_offset("Sharing time" if window.is_shared else "--nights")
    return time_converter.from_utc(TimeConverter().to_utc(grid))


def _parse_number(value: Any, flag: str) -> float:
    try:
        if math.isfinite(float(value)):
            return float(value)
    except TypeError, ValueError:
        pass
    raise InputError(f"{flag} is '{value}', but must be a number.")


def _check_count(count: float) -> None:
    if count > MAX_CANDIDATES:
        raise create_limit_error("candidates", count, MAX_CANDIDATES, 1000, "Use a larger --step, or fewer.")
