"""Detect values and rows that are not measurements: missing-value sentinels, and repeated rows."""

import re
from collections.abc import Sequence

import numpy as np

from astroinfer.tables.raw_table import format_row_numbers

_NINES = re.compile(r"-99(\.9*)?|-?(9{3,}(\.9*)?|99\.9+|9\.9{3,})")
_OTHER_SENTINELS = re.compile(r"0|-?(10{3,}|8{4,}|7{4,}|3276[78]|214748364[78]|.*e\+[2-9]\d+)")
_MIN_DISTANCE = 3  # from the median of the other values, in units of their range
_SAME_EPOCH = 10 / 86400  # days


def find_sentinels(values: np.ndarray, groups: np.ndarray, is_time_series: bool) -> np.ndarray:
    """Return the mask of numbers such as -999999 that lie far outside the other values of their group.

    Parameters
    ----------
    values
        As written in the file, shape (rows,); NaN where blank.
    groups
        The index of each row's instrument.
    is_time_series
        Whether the values measure one object, so that a far outlying 0 or 1e6 is a sentinel too.
    """
    is_sentinel = np.zeros(len(values), dtype=bool)
    for rows in np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1]):
        distinct = np.unique(values[rows][np.isfinite(values[rows])])
        extremes = {*distinct[:3].tolist(), *distinct[-3:].tolist()}
        candidates = [
            value
            for value in extremes
            if _NINES.fullmatch(text := f"{value:.7g}" if abs(value) < 1e6 else f"{value:.15g}")
            or (is_time_series and _OTHER_SENTINELS.fullmatch(text))
        ]
        others = distinct[~np.isin(distinct, candidates)]
        if len(others) >= 3:
            limit = np.ptp(others) * _MIN_DISTANCE
            # Zero and round numbers are also ordinary values, so they must lie much farther out.
            sentinels = [
                value
                for value in candidates
                if abs(value - np.median(others)) > limit * (1 if "9" in f"{value:.7g}"[:2] else 10)
            ]
            is_sentinel[rows] = np.isin(values[rows], sentinels)
    return is_sentinel


def find_repeated_measurements(time: np.ndarray, value: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Return the mask of rows that repeat an earlier row's time, value and error, to within rounding."""
    order = np.lexsort((error, value, np.round(time, 4)))
    is_same = (
        (np.abs(np.diff(time[order])) < _SAME_EPOCH / 5)
        & (np.abs(np.diff(value[order])) <= 0.01 * error[order][1:])
        & (np.abs(np.diff(error[order])) <= 0.01 * error[order][1:])
    )
    run_starts = np.flatnonzero(np.append(True, ~is_same))
    is_repeat = np.ones(len(time), dtype=bool)
    is_repeat[np.minimum.reduceat(order, run_starts)] = False
    return is_repeat


def describe_shared_epochs(
    sources: Sequence[str], source_indices: np.ndarray, times: np.ndarray
) -> list[str]:
    """Return a note for each pair of inputs that have times within 10 s of each other."""
    order = np.argsort(times, kind="stable")
    files = source_indices[order]
    is_close = (np.diff(times[order]) < _SAME_EPOCH) & (np.diff(files) != 0)
    pairs, first_indices, counts = np.unique(
        np.sort(np.stack([files[:-1][is_close], files[1:][is_close]]), axis=0),
        axis=1,
        return_index=True,
        return_counts=True,
    )
    return [
        f"{sources[a]} and {sources[b]} share {count:,} epoch{'s' * (count > 1)}, the first at {time:.5f}. "
        "If these are the same observations, they count twice: remove one copy."
        for (a, b), time, count in zip(
            pairs.T, times[order][:-1][is_close][first_indices], counts.tolist(), strict=True
        )
    ]


def describe_repeated_rows(columns: Sequence[np.ndarray]) -> list[str]:
    """Return a note if a table of objects has equal rows, although its values are nearly all distinct."""
    numbers = [column for column in columns if column.dtype.kind == "f"]
    if len(numbers) < 3 or len(numbers[0]) < 10:
        return []
    checksums = np.nan_to_num(np.column_stack(numbers)) @ np.sqrt(np.arange(2, len(numbers) + 2) + np.pi)
    first_rows = np.unique(checksums, return_index=True)[1]
    is_continuous = sum(len(np.unique(column[first_rows])) > 0.9 * len(first_rows) for column in numbers) > 1
    if len(first_rows) == len(checksums) or not is_continuous:
        return []
    rows = np.setdiff1d(np.arange(len(checksums)), first_rows) + 1
    return [
        f"All the numbers of an earlier row are repeated in {format_row_numbers(rows, 'row')} of the data. "
        "If they are the same objects, they count twice: remove the copies."
    ]
