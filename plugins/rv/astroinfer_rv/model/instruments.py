"""Instrument labels, split at upgrades that changed an instrument's zero point."""

import re
from datetime import date
from typing import Any

import numpy as np

from astroinfer.sdk import InputError, Problem, real_number
from astroinfer_rv.model.ephemeris import convert_to_data_time

_ORDINAL_TO_JULIAN_DATE = 1721424.5
_UPGRADES = {
    r"harps(?![ _-]?n(orth)?(?![a-z]))": ("2015-05-27", "2020-06-01"),  # new fibres; warm-up during a closure
    r"hires|keck": ("2004-08-19",),  # new detector
    r"sophie": ("2011-06-13",),  # octagonal fibres
    r"coralie": ("2007-06-15", "2014-11-15"),  # new cross-disperser; octagonal fibres
    r"espresso": ("2019-06-27",),  # new fibre link
    r"neid": ("2022-08-01",),  # thermal cycle after the Contreras fire
}


def parse_instrument_breaks(value: Any) -> str | list[str]:
    """Parse the option ``instrument_breaks``.

    Parameters
    ----------
    value
        ``auto``, ``none``, or times or ISO dates, each optionally after ``INSTRUMENT:``. Several are a
        sequence, or are separated by commas. A mapping gives the times by instrument.

    Returns
    -------
    str or list[str]
        The keyword, or the breaks.
    """
    if (keyword := str(value).strip().lower()) in ("auto", "none"):
        return keyword
    if isinstance(value, dict):
        value = [f"{label}:{time}" for label, times in value.items() for time in np.atleast_1d(times)]
    tokens = value if isinstance(value, list | tuple) else str(value).split(",")
    breaks = [str(token).strip() for token in tokens]
    try:
        for token in breaks:
            _parse_break(token)
    except ValueError:
        raise ValueError("auto, none, or times such as 2457170 or HARPS:2015-06-01") from None
    return breaks


def label_rows(
    problem: Problem, labels: np.ndarray | None = None, time: np.ndarray | None = None
) -> np.ndarray:
    """Label each row with its instrument, adding a suffix after each break that the data span.

    Parameters
    ----------
    problem
        The data and options.
    labels, time
        The instruments and times (days) of other rows than the data's, shape (n,).

    Returns
    -------
    ndarray
        Labels such as ``HARPS`` and ``HARPS_2015``, shape (n,).
    """
    columns = problem.data.columns
    if labels is None or time is None:
        labels, time = columns["instrument"], columns["time"]
    split_labels = labels.astype(object)
    for label, break_time, segment_label in _list_breaks(problem):
        split_labels[(labels == label) & (time > break_time)] = segment_label
    return split_labels.astype(str)


def list_instruments(problem: Problem) -> list[str]:
    """List the labels of `label_rows`, in order of first appearance in the data of `problem`."""
    return list(dict.fromkeys(label_rows(problem).tolist()))


def format_break_notes(problem: Problem) -> list[str]:
    """Return one note for each break that splits an instrument in the data of `problem`."""
    return [
        f"{label} is split at {time:.10g}: its later velocities have their own offset and jitter, as "
        f"{segment_label}. instrument_breaks=none turns this off."
        for label, time, segment_label in _list_breaks(problem)
    ]


def _parse_break(token: str) -> tuple[str, date | float]:
    label, _, text = token.rpartition(":")
    is_date = re.fullmatch(r"\d{4}-\d\d-\d\d", text := text.strip())
    return label.strip(), date.fromisoformat(text) if is_date else real_number(text)


def _list_breaks(problem: Problem) -> list[tuple[str, float, str]]:
    """Return the instrument, time and new label of each break with data on both sides, in time order."""
    option, data = problem.options["instrument_breaks"], problem.data
    labels, time = data.columns["instrument"], data.columns["time"]
    if option == "none":
        return []
    instruments, offset = list(dict.fromkeys(labels.tolist())), data.time_offset
    if offset is None and time.min() > 44_000 and time.max() < 70_000:
        offset = 2_400_000.0  # half a day does not matter at an upgrade
    requested: list[tuple[str, date | float]] = [
        (label, date.fromisoformat(text))
        for pattern, dates in _UPGRADES.items()
        for label in instruments
        for text in dates
        if offset is not None and re.search(rf"(?<![a-z])({pattern})", label.lower())
    ]
    for label, moment in map(_parse_break, [] if option == "auto" else option):
        matches = [name for name in instruments if not label or name.lower() == label.lower()]
        if not matches:
            raise InputError(f"instrument_breaks names {label}, but the data have {', '.join(instruments)}.")
        requested += [(name, moment) for name in matches]

    def convert_moment(moment: date | float) -> float:
        if not isinstance(moment, date):
            return convert_to_data_time(data, moment, "instrument_breaks")
        if offset is None:
            raise InputError(
                "A date in instrument_breaks needs the data's time_offset. Set it, or give a time."
            )
        return moment.toordinal() + _ORDINAL_TO_JULIAN_DATE - offset

    breaks: list[tuple[str, float, str]] = []
    for label, moment in sorted(requested, key=lambda item: convert_moment(item[1])):
        break_time, earlier = convert_moment(moment), [item for item in breaks if item[0] == label]
        times = time[(labels == label) & (time > (earlier[-1][1] if earlier else -np.inf))]
        if times.min() <= break_time < times.max():
            name = f"{label}_{moment.year if isinstance(moment, date) else len(earlier) + 2}"
            while name in instruments or any(name == item[2] for item in breaks):
                name += "b"
            breaks.append((label, break_time, name))
    return breaks
