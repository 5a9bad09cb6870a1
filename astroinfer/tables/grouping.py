"""Find unused columns that divide one object's time series: into several objects, or several instruments."""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from astroinfer.errors import InputError
from astroinfer.tables.cells import find_blanks, to_text
from astroinfer.tables.layout import is_value
from astroinfer.tables.matching import normalize_name, split_words
from astroinfer.tables.raw_table import Column, format_list

_CATALOGUES = (
    r"hd|hip|hr|gj|gl|tic|kic|epic|toi|koi|tyc|2mass|tmass|apogee|apstar|gaia(e?dr\d)?(source)?|simbad"
)
_OBJECT_NAME = re.compile(
    rf"(star|target|object|obj|host|system|{_CATALOGUES})(id|name|number|no)?|sourceid|designation"
)
_GENERIC_NAMES = ("name", "id", "identifier", "objid", "mainid")  # of an exposure, if they never repeat
_DESIGNATION = re.compile(r"(HD|HIP|GJ|TIC|KIC|EPIC|TOI|KOI|TYC|2M(ASS)?)[ _-]?J?\d.*", re.IGNORECASE)
_INSTRUMENT_NAME = re.compile(
    r"(ins|inst|instr|instrument|spectrograph|spectrometer|tel|telescope|dataset|observatory|facility)"
    r"(name|id|code|flag|number|no|index|label)?"
)
_ORIGIN_WORDS = frozenset(("source", "src", "ref", "reference", "setup", "mode", "set", "config"))
_CALENDAR_WORDS = frozenset(("night", "date", "day", "month", "year", "season", "phase", "bin"))
_QUALITY_WORDS = frozenset(
    ("flag", "flags", "quality", "qc", "outlier", "bad", "good", "reject", "use", "valid")
)
_MAX_GROUPS = 30
_MAX_TEST_ROWS = 300
_MAX_FREQUENCIES = 20_000
_MIN_OFFSET_IN_ERRORS = 5
_DECISIVE_VARIANCE_RATIO = 10  # without offsets, over that with them
_FALSE_ALARM_PROBABILITY = 1e-5


class TimeSeries(NamedTuple):
    """The fitted rows, as arrays of shape (rows,). `groups` indexes the instruments known so far."""

    time: np.ndarray
    value: np.ndarray
    error: np.ndarray
    groups: np.ndarray


def check_single_object(columns: Sequence[Column]) -> None:
    """Raise `InputError` if one of the unused `columns` names several stars."""
    for column in columns:
        name, text = normalize_name(column.header.name), to_text(column.values[:1])
        if not (
            name in _GENERIC_NAMES or _OBJECT_NAME.fullmatch(name) or _DESIGNATION.fullmatch(text[0][:80])
        ):
            continue
        labels = {normalize_name(label): label for label in sorted(set(to_text(column.values).tolist()))}
        labels.pop("", None)
        is_per_exposure = len(labels) == len(column.values) and (
            name in _GENERIC_NAMES or not _OBJECT_NAME.fullmatch(name)
        )
        if len(labels) > 1 and not is_per_exposure:
            raise InputError(
                f"{column.location}: the file holds {len(labels):,} stars ({format_list(labels.values())}). "
                f"Keep the rows of one, fit each with batch --by '{column.header.name}', or rename the "
                "column if these are not stars."
            )


def find_instrument_column(
    columns: Sequence[Column],
    used: np.ndarray,
    series: TimeSeries,
    role: str,
    has_header: bool,
    has_instruments: bool,
) -> Column | None:
    """Return the unused column that names each row's instrument, if there is one.

    Parameters
    ----------
    used
        The mask of the rows of `columns` that are in `series`.
    role
        The name of the instrument's role, for messages.
    has_instruments
        Whether another column already has that role.

    Raises
    ------
    InputError
        If a column explains offsets between the rows, but may not be an instrument.
    """
    candidates = []
    for column in columns:
        cells = to_text(column.values)[used].tolist()
        labels = {label: index for index, label in enumerate(dict.fromkeys(cells))}
        if len(labels) > 1 and (len(labels) < len(cells) or len(cells) <= _MAX_GROUPS):
            is_complete = not find_blanks(column.values, include_nan=True)[used].any()
            candidates.append(
                (column, np.array([labels[cell] for cell in cells]), labels.keys(), is_complete)
            )
    if not has_instruments:
        for column, _, labels, is_complete in candidates:
            if is_complete and _is_instrument_by_convention(column, labels, has_header, len(series.time)):
                return column
    tester, tested = _OffsetTest(series), {series.groups.tobytes()}
    for column, groups, labels, is_complete in sorted(candidates, key=lambda entry: -len(entry[2])):
        words = set(split_words(column.header.name))
        if (
            len(labels) > min(_MAX_GROUPS, len(groups) / 2)
            or words & _CALENDAR_WORDS
            or groups.tobytes() in tested
        ):
            continue
        tested.add(groups.tobytes())
        spread, variance_ratio = tester.measure_offsets(groups)
        if not spread:
            continue
        is_interleaved = np.count_nonzero(np.diff(groups[np.argsort(series.time)])) > 2 * len(labels)
        is_plausible = not words & _QUALITY_WORDS and not any(
            is_value(label) and "." in label for label in labels
        )
        is_decisive = (is_interleaved or words & _ORIGIN_WORDS) and variance_ratio > _DECISIVE_VARIANCE_RATIO
        is_plausible &= np.bincount(groups).min() >= 3
        if is_complete and is_plausible and is_decisive and not has_instruments:
            return column
        name = column.header.name
        remedy = "name the column to use with" if has_instruments else "add"
        raise InputError(
            f"{column.location} is not used, but its values ({format_list(labels, 5)}) divide the rows into "
            f"groups that are offset by up to {spread:,.0f} times the errors. If they are instruments, add "
            f"--column {role}='{name}'. If not, {remedy} --column "
            f"{role}={'NAME' if has_instruments else 'none'}."
        )
    return None


def _is_instrument_by_convention(
    column: Column, labels: Collection[str], has_header: bool, row_count: int
) -> bool:
    name = normalize_name(column.header.name)
    if not has_header:  # juliet and others put the instrument's name after the error
        return len(labels) <= min(_MAX_GROUPS, row_count / 2) and all(label[:1].isalpha() for label in labels)
    if name == "offset":  # PyORBIT numbers its zero points from 0
        return set(labels) == set(map(str, range(len(labels))))
    return _INSTRUMENT_NAME.fullmatch(name) is not None


class _OffsetTest:
    """An F test of one zero point for each group, against a trend and a periodic signal alone."""

    def __init__(self, series: TimeSeries) -> None:
        self.rows = np.sort(np.random.default_rng(0).permutation(len(series.time))[:_MAX_TEST_ROWS])
        self.time, self.value, self.error, self.known_groups = (array[self.rows] for array in series)
        self.phasors: np.ndarray | None = None

    def measure_offsets(self, groups: np.ndarray) -> tuple[float, float]:
        """Return the largest offset in median errors (0 if not significant), and the variance ratio."""
        from scipy.special import fdtrc

        row_count, known_count = len(self.rows), len(np.unique(self.known_groups))
        labels, split = np.unique([self.known_groups, groups[self.rows]], axis=1, return_inverse=True)
        extra_count = labels.shape[1] - known_count
        degree, has_signal = (2, True) if row_count >= labels.shape[1] + 20 else (0, False)
        dof = row_count - labels.shape[1] - degree - 5 * has_signal
        if extra_count < 1 or dof < 2:
            return 0.0, 1.0
        # The null model gets as many further polynomial terms, or a long period could pass for offsets.
        null_variance, *_ = self._fit(self.known_groups, degree + extra_count, has_signal)
        variance, offsets, signal = self._fit(split.ravel(), degree, has_signal)
        spread = max(np.ptp(offsets[labels[0] == known]) for known in set(labels[0])) / np.median(self.error)
        ratio = null_variance / max(variance, 1e-12 * np.median(self.error) ** 2)
        is_significant = (
            ratio > 2 and fdtrc(extra_count, dof, (ratio - 1) * dof / extra_count) < _FALSE_ALARM_PROBABILITY
        )
        if not (is_significant and spread > _MIN_OFFSET_IN_ERRORS):
            return 0.0, ratio
        return self._measure_steps(self.value - signal, split.ravel()) / float(np.median(self.error)), ratio

    def _measure_steps(self, value: np.ndarray, groups: np.ndarray) -> float:
        """Return the largest step between two groups at consecutive epochs; 0 if drifts could explain all.

        A long eccentric orbit also separates groups that cover different years, but it is continuous.
        """
        first, second = np.nonzero(np.triu(groups[:, None] == groups, 1))
        lags = np.abs(self.time[first] - self.time[second])
        order = np.argsort(lags)
        lags, changes = lags[order], np.abs(value[first] - value[second])[order]
        steps: dict[tuple[int, ...], list[tuple[float, float]]] = {}
        for known in np.unique(self.known_groups):
            rows = np.flatnonzero(self.known_groups == known)
            for a, b in pairwise(rows[np.argsort(self.time[rows])]):
                if groups[a] != groups[b]:
                    count = max(int(np.searchsorted(lags, 2 * (self.time[b] - self.time[a]))), 10)
                    step = (abs(value[b] - value[a]), np.quantile(changes[:count], 0.95))
                    steps.setdefault(tuple(sorted((groups[a], groups[b]))), []).append(step)
        medians = (np.median(pairs, axis=0) for pairs in steps.values())
        return max((float(step) for step, drift in medians if step > 2 * drift), default=0.0)

    def _fit(self, groups: np.ndarray, degree: int, has_signal: bool) -> tuple[float, np.ndarray, np.ndarray]:
        """Fit offsets, a polynomial and a periodic signal; return the mean square, offsets and signal."""
        baseline = np.ptp(self.time) or 1.0
        scaled_time = 2 * (self.time - self.time.min()) / baseline - 1
        indicators = groups[:, None] == np.unique(groups)
        design = np.hstack([indicators, np.polynomial.legendre.legvander(scaled_time, degree)[:, 1:]])
        (mean_square, coefficients), signal = self._solve(design), np.zeros(len(groups))
        if has_signal:
            cycles = 1 + np.arange(min(int(8 * baseline) + 100, _MAX_FREQUENCIES)) / 6  # in the baseline
            if self.phasors is None:
                phases = (np.pi * cycles[:, None] * scaled_time).astype(np.float32)
                self.phasors = np.cos(phases) + 1j * np.sin(phases)
            power = np.abs(self.phasors @ (self.value - design @ coefficients).astype(np.float32))
            # The highest peaks are refined by full fits, with a harmonic for eccentricity.
            trials = cycles[np.argsort(power)[-5:], None] + np.linspace(-0.08, 0.08, 9)
            for phases in np.pi * trials.reshape(-1, 1, 1) * np.outer(scaled_time, (1, 2)):
                harmonics = np.hstack([np.cos(phases), np.sin(phases)])
                if (fit := self._solve(np.hstack([design, harmonics])))[0] < mean_square:
                    mean_square, coefficients = fit
                    # A signal as long as the baseline is degenerate with the offsets, so it counts as drift.
                    signal = harmonics @ coefficients[-4:] * (np.ptp(phases[:, 0]) > 20 * np.pi)
        return mean_square, coefficients[: len(np.unique(groups))], signal

    def _solve(self, design: np.ndarray) -> tuple[float, np.ndarray]:
        coefficients = np.linalg.lstsq(design, self.value)[0]
        return float(np.mean((self.value - design @ coefficients) ** 2)), coefficients
