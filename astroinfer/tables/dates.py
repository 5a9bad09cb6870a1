"""Convert a column of calendar dates to Julian dates."""

import re
from dataclasses import replace
from datetime import datetime, tzinfo

import numpy as np

from astroinfer.tables.cells import is_numeric, to_text
from astroinfer.tables.raw_table import TEXT, Column
from astroinfer.tables.time_zones import split_zone_suffix

_UNIX_EPOCH = 2440587.5
_DATE = re.compile(
    r"\d{1,4}([-/.])\w{1,3}\1\d{1,4}(\b|T)(?![.,]\d)"
    r"|(\d{1,4}[-/. ]+[a-z]{3,9}|[a-z]{3,9}\.? \d\d?)[-/., ]+\d",
    re.IGNORECASE,
)
# 20240131, alone or with a fraction of a day or a time of day
_COMPACT_DATE = re.compile(r"((?:1[89]|2[01])\d\d[01]\d[0-3]\d)(?:(\.\d*)|[T _]?(\d\d:?\d\d.*))?")
_DATE_AND_TIME = re.compile(r"(.*?)(?:[\sT,]+(\d\d?)(:\d\d.*?)\s*([ap]m)?)?", re.IGNORECASE | re.DOTALL)
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:\d\d(\.\d+)?)?")
_MONTH_FIRST = "%m %d %Y"
_FORMATS = (
    *("%Y %m %d", "%d %m %Y", _MONTH_FIRST),
    *(order.replace("%b", month) for order in ("%d %b %Y", "%b %d %Y", "%Y %b %d") for month in ("%b", "%B")),
)
_MAX_DATE_LENGTH = 80
_REMEDY = "Write dates as 2024-01-31T22:15:00, or give Julian dates throughout."


def has_dates(column: Column, used: np.ndarray) -> bool:
    """Whether the first cell marked in `used` is a calendar date."""
    if not used.any():
        return False
    cell = to_text(column.values[used.argmax() :][:1])[0][:_MAX_DATE_LENGTH]
    return bool(_COMPACT_DATE.fullmatch(cell) or (not is_numeric(column.values) and _DATE.match(cell)))


def append_time_of_day(date_column: Column, time_column: Column, used: np.ndarray) -> Column | None:
    """Join a column of dates to one of times such as ``22:15``; None unless the columns are such a pair."""
    dates, times = to_text(date_column.values), to_text(time_column.values)
    if any(":" in cell for cell in dates.tolist()) or not all(
        map(_TIME_OF_DAY.fullmatch, times[used].tolist())
    ):
        return None
    cells = [
        f"{date} {'0' * (time[1:2] == ':')}{time}"
        for date, time in zip(dates.tolist(), times.tolist(), strict=True)
    ]
    return replace(date_column, values=np.array(cells, TEXT))


def has_time_of_day(column: Column) -> bool:
    """Whether any date in `column` has a time of day."""
    return any(re.search(r"\d:\d|\d{8}(T?\d{4}|\.0*[1-9])", cell) for cell in to_text(column.values).tolist())


def parse_dates(column: Column, used: np.ndarray, zone: tzinfo) -> np.ndarray:
    """Return the Julian dates, in UTC, of the cells marked in `used`.

    Dates that are not ISO 8601 must share one order of day, month and year, which the column must determine.

    Parameters
    ----------
    zone
        The time zone of the cells that name none.
    """
    pairs = [split_zone_suffix(cell[:_MAX_DATE_LENGTH]) for cell in to_text(column.values).tolist()]
    cells = [(text, cell_zone or zone) for text, cell_zone in pairs]
    times = np.array([_parse_iso(text.replace("/", "-"), cell_zone) for text, cell_zone in cells])
    if not (remaining := np.flatnonzero(used & np.isnan(times))).size:
        return times
    first = cells[remaining[0]]
    is_dotted = re.match(r"\d+\.\d+\.", first[0])  # The month never comes first in this style.
    candidates = []
    for date_format in _FORMATS:
        if not (is_dotted and date_format == _MONTH_FIRST) and not np.isnan(
            _parse_with_format(*first, date_format)
        ):
            candidates.append(times.copy())
            candidates[-1][remaining] = [
                _parse_with_format(*cells[index], date_format) for index in remaining
            ]
    best, *alternatives = sorted(candidates or [times], key=lambda values: np.isnan(values[used]).sum())
    column.reject_cells(
        used & np.isnan(best),
        f"{{}} is not a date with a year of four digits, written as the others. {_REMEDY}",
    )
    for alternative in alternatives:
        if not np.isnan(alternative[used]).any():
            column.reject_cells(
                used & (alternative != best),
                f"{{}} is not an ISO date, and its day and month could be either way. {_REMEDY}",
            )
    return best


def _parse_iso(text: str, zone: tzinfo) -> float:
    day_fraction = 0.0
    if match := _COMPACT_DATE.fullmatch(text):
        text, day_fraction = match[1] + (f"T{match[3]}" if match[3] else ""), float(f"0{match[2] or ''}")
    try:
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or zone).timestamp() / 86400 + _UNIX_EPOCH + day_fraction
    except ValueError, OverflowError:
        return np.nan


def _parse_with_format(text: str, zone: tzinfo, date_format: str) -> float:
    match = _DATE_AND_TIME.fullmatch(text)
    assert match, "the pattern matches any text"
    date, hour, minutes_and_zone, meridiem = match.groups()
    try:
        day = datetime.strptime(re.sub(r"[\s,./-]+", " ", date), date_format).date()
        hours = datetime.strptime(f"{hour} {meridiem}", "%I %p").hour if meridiem else int(hour or 0)
    except ValueError:
        return np.nan
    return _parse_iso(f"{day}T{hours:02}{minutes_and_zone or ':00'}", zone)
