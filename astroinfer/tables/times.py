"""Time systems and offsets: what each file declares, and whether files can share one time axis."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from astroinfer.errors import InputError
from astroinfer.tables.raw_table import Column, ColumnHeader, RawTable, format_list

# Files that declare no offset are assumed to share one unless this many days separate them. The nearest two
# offsets in common use, Kepler's and TESS's, differ by 2,167 days.
MAX_UNDECLARED_GAP = 2_000.0
# No series pauses for this long (82 years), while JD - 2400000 and JD - 2440000 differ by more.
MAX_GAP = 30_000.0

_MJD_OFFSET = 2400000.5
_SYSTEMS = {
    # The reduced Julian dates of the Geneva pipelines and DACE are barycentric.
    "BJD": r"bjd|jdb|btjd|bkjd|bmjd|rjd|barycentric (modified )?julian",
    "HJD": r"hjd|hmjd|heliocentric (modified )?julian",
    "MJD": r"mjd|modified julian",
    "JD": r"jd|fcjd|julian",
}
_CONVENTIONAL_OFFSETS = {
    r"[bh]?mjd|modified julian": _MJD_OFFSET,
    r"rjd|reduced julian": 2400000.0,
    r"btjd": 2457000.0,
    r"bkjd": 2454833.0,
}
_JD_OFFSET = r"2[, ]?4\d\d[, ]?\d{3}(?:\.\d+)?|2\.4\d*e\+?0?6"
_MINUS = r"[\s)\]]{0,5}[(\[]?(?:[-−–_]|minus)\s{0,5}"
_SMALL_OFFSET = r"(\d\d?,\d{3}|\d{4,6})(\.\d+)?(?![\d,])"


@dataclass(frozen=True)
class TimeAxis:
    """The times of one input.

    Attributes
    ----------
    times
        In days, sorted.
    system
        As `Dataset.time_system`.
    offset
        What to add to get Julian dates; None if it is not declared.
    problem
        Why a declaration in the file gives no `offset`, for messages.
    """

    source: str
    times: np.ndarray
    system: str
    offset: float | None
    problem: str = ""

    def __str__(self) -> str:
        return f"{self.source} ({self.times.min():.1f} to {self.times.max():.1f})"


def describe_storage(column: Column, times: np.ndarray, is_calendar: bool) -> list[str]:
    """Return a note if the representation of `times` has lost hours, or hides their zero point."""
    if is_calendar and np.all(times % 1 == 0.5):
        return [f"{column.location}: the dates have no time of day, so 0h UTC is used."]
    if column.header.name.lower() == "date" and times.size and 30_000 < times.min() <= times.max() < 50_000:
        return [
            f"{column.location}: if these are a spreadsheet's day numbers, their time_offset is 2415018.5."
        ]
    if column.values.dtype.str[1:] == "f4" and times.size and times.max() > 2**15:
        step = np.spacing(np.float32(times.max()))
        return [f"{column.location}: single precision resolves these times only to {step:.2g} d."]
    return []


def read_time_axis(
    table: RawTable, column: Column, times: np.ndarray, is_calendar: bool, has_option: bool
) -> TimeAxis:
    """Return what `table` declares about `times`, the values of `column` in days (NaN in unused rows).

    Parameters
    ----------
    is_calendar
        Whether the cells were calendar dates.
    has_option
        Whether the user gave ``time_offset``, which replaces a declaration that cannot be parsed.
    """
    sorted_times = np.sort(times[~np.isnan(times)])
    gaps = np.diff(sorted_times)
    if gaps.size and gaps.max() > MAX_GAP:
        is_late, is_early = times > sorted_times[gaps.argmax()], times <= sorted_times[gaps.argmax()]
        column.reject_cells(
            is_late if is_late.sum() <= is_early.sum() else is_early,
            f"{{}} is {gaps.max():,.0f} days from the other times. Give all times in days, with one offset.",
        )
    header = column.header
    texts = (header.name, header.unit, header.description, table.keywords.get("time_reference_frame", ""))
    system = next((name for text in texts for name, words in _SYSTEMS.items() if _mentions(text, words)), "")
    median = float(np.median(sorted_times)) if sorted_times.size else 0.0
    if is_calendar or _is_julian_date(median):
        is_converted = is_calendar or header.description == "astropy Time"
        if _mentions(header.name, "[bh]?mjd") and not is_converted:
            problem = (
                f"{column.location} is named as modified Julian dates, but holds full ones. Archives use "
                "that "
                "name for both JD and MJD + 2400000, which is half a day less: --set time_offset=0 or "
                "--set time_offset=0.5 says which."
            )
            return TimeAxis(table.source, sorted_times, system.replace("MJD", "JD"), None, problem)
        return TimeAxis(table.source, sorted_times, system.replace("MJD", "JD") or "JD" * is_calendar, 0.0)
    offsets, is_unparsed = _find_offsets(table, header, median)
    if (len(offsets) > 1 or is_unparsed) and not has_option:
        reason = (
            f"is given as both {' and '.join(f'{x:.10g}' for x in sorted(offsets))}"
            if offsets
            else "cannot be parsed"
        )
        raise InputError(
            f"{column.location}: the offset of the times {reason}. Say what to add to get Julian dates, "
            "as in --set time_offset=2450000."
        )
    offset = offsets.pop() if len(offsets) == 1 else None
    if system == "MJD" and offset != _MJD_OFFSET:
        system = "" if offset is None or offset % 1 != 0.5 else "JD"
    return TimeAxis(table.source, sorted_times, system, offset)


def align_time_axes(
    axes: Sequence[TimeAxis], user_offset: float | None
) -> tuple[list[float], str, float | None, list[str]]:
    """Put the times of several inputs on one axis.

    Parameters
    ----------
    user_offset
        The option ``time_offset``, for inputs that declare none.

    Returns
    -------
    shifts
        What to add to each input's times, in days.
    system, offset
        Those of the shifted times, as in `Dataset`.
    notes
    """
    notes = []
    undeclared = [axis for axis in axes if axis.offset is None]
    if user_offset is not None:
        if not undeclared and any(axis.offset != user_offset for axis in axes):
            notes.append(
                f"time_offset={user_offset:.10g} is not used, since the times declare their own offset."
            )
        axes = [replace(axis, offset=user_offset) if axis.offset is None else axis for axis in axes]
    elif undeclared and len(undeclared) < len(axes):
        other = next(axis for axis in axes if axis.offset is not None)
        raise InputError(
            undeclared[0].problem
            or f"The times of {undeclared[0]} have an undeclared offset, so they cannot be combined with "
            "those "
            f"of {other}. Say what to add to get Julian dates, as in --set time_offset=2400000, or name the "
            "column after it, as in BJD-2400000."
        )
    is_assumed = bool(undeclared) and user_offset is None
    _check_gaps(axes, is_assumed)
    if is_assumed:
        notes += [f"{axis.problem} Until then there are no calendar dates." for axis in axes if axis.problem]
        notes += ["The files do not declare their time offset. They are taken to share one."] * (
            len(axes) > 1
        )

    shifts, offset, systems = [0.0] * len(axes), axes[0].offset, [axis.system for axis in axes]
    if len({axis.offset for axis in axes}) > 1:
        shifts, offset = [axis.offset or 0.0 for axis in axes], 0.0
        systems = ["JD" if system == "MJD" else system for system in systems]
        additions = format_list([f"{axis.offset:.10g} to {axis.source}" for axis in axes if axis.offset])
        notes.append(f"Times are converted to full Julian dates, by adding {additions}.")
    if offset is not None and not all(
        _is_julian_date(time + offset) for time in axes[0].times[:1] + shifts[0]
    ):
        offset = None  # time_offset=0 states that the files agree, and not where their zero point is.
    named_systems = sorted(set(systems) - {""})
    if len(named_systems) > 1:
        notes.append(f"Times in {' and '.join(named_systems)} are combined; they can differ by 10 minutes.")
    return (
        shifts,
        "JD" if len(named_systems) > 1 else "" if "" in systems else named_systems[0],
        offset,
        notes,
    )


def _mentions(text: str, pattern: str) -> bool:
    return re.search(rf"(?<![a-z])({pattern})(?![a-z])", text.lower()) is not None


def _is_julian_date(time: float) -> bool:
    return 2_000_000 < time < 3_000_000


def _find_offsets(table: RawTable, header: ColumnHeader, median: float) -> tuple[set[float], bool]:
    """Return the offsets that the file states, and whether it states one that cannot be parsed."""
    header_text = f"{header.name} ; {header.unit} ; {header.description}".lower()
    pattern = rf"(?:{_MINUS}|jd\s?|\+ ?)({_JD_OFFSET})(?!\d)|({_JD_OFFSET}) ?\+"
    if offsets := _parse_offsets(header_text, pattern):
        return offsets, False
    if re.search(rf"(?:jd|julian da\w+|time|epoch){_MINUS}{_SMALL_OFFSET}", header_text):
        offsets = _parse_reduced_mjd(header_text)
        return offsets, not offsets
    if offsets := _get_conventional_offsets(header_text, median):
        return offsets, False
    # The FITS standard's reference time, which may be split into an integer and a fraction.
    for keyword, base in (("bjdref", 0.0), ("jdref", 0.0), ("mjdref", _MJD_OFFSET)):
        values = [table.keywords.get(keyword + suffix, "") for suffix in ("i", "f")]
        values = values if any(values) else [table.keywords.get(keyword, "")]
        if total := sum(float(value) for value in values if re.fullmatch(r"\d+(\.\d*)?(e[-+]\d\d?)?", value)):
            return {base + total}, False
    comments = [comment.lower() for comment in table.comments]
    for comment in comments:
        offsets |= _parse_offsets(comment, rf"(?:jd\w{{0,5}}?|julian da\w+){_MINUS}({_JD_OFFSET})(?!\d)")
        offsets |= _parse_reduced_mjd(comment)
        if re.search(r"subtract|\badd|offset|relative to|since|minus|\+", comment):
            offsets |= _parse_offsets(
                comment, r"(?<![\d.])(2,?4\d\d,?000(?:\.[05])?|2454833(?:\.0)?)(?![.,]?\d)"
            )
    if not offsets and not any(_mentions(header_text, words) for words in _SYSTEMS.values()):
        about_times = (
            comment for comment in comments if _mentions(comment, r"times?|dates?|epochs?|col(umn)? ?1")
        )
        offsets = offsets.union(*(_get_conventional_offsets(comment, median) for comment in about_times))
    return offsets, False


def _parse_offsets(text: str, pattern: str) -> set[float]:
    return {float(re.sub("[, ]", "", match[match.lastindex or 0])) for match in re.finditer(pattern, text)}


def _parse_reduced_mjd(text: str) -> set[float]:
    """Parse ``MJD-50000``."""
    matches = re.findall(rf"(?:mjd|modified julian da\w+){_MINUS}{_SMALL_OFFSET}", text)
    return {_MJD_OFFSET + float(whole.replace(",", "") + fraction) for whole, fraction in matches}


def _get_conventional_offsets(text: str, median: float) -> set[float]:
    # A column called MJD that holds 7000 has had a further offset subtracted.
    return {
        offset
        for words, offset in _CONVENTIONAL_OFFSETS.items()
        if _mentions(text, words) and (offset > 2400001 or 15_000 < median < 100_000)
    }


def _check_gaps(axes: Sequence[TimeAxis], is_assumed: bool) -> None:
    """Refuse inputs whose times are too far apart to share an offset; `is_assumed` if none was declared."""
    spans = [(axis.times[[0, -1]] + (axis.offset or 0.0), axis) for axis in axes if axis.times.size]
    spans.sort(key=lambda span: span[0][0])
    for index, ((start, _), axis) in enumerate(spans[1:], 1):
        (_, end), earlier = max(spans[:index], key=lambda span: span[0][1])
        if start - end > (MAX_UNDECLARED_GAP if is_assumed else MAX_GAP):
            remedy = (
                "If they do share one, give it with --set time_offset=N (0 if you don't know it)."
                if is_assumed and start - end <= MAX_GAP
                else "--set time_offset=N applies to every file that declares none."
            )
            raise InputError(
                f"The times of {earlier} and {axis} lie {start - end:,.0f} days apart, so their offsets "
                "seem to differ. Declare each file's in the name of its time column, as in BJD-2450000. "
                f"{remedy}"
            )
