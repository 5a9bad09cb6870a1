"""Visibility constraints and allocated nights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from astroinfer.design.ephemeris import compute_sky_angles
from astroinfer.design.sites import Site
from astroinfer.errors import InputError
from astroinfer.tables.roles import Role

_MARGIN = 0.03  # degrees; exceeds the error of the ephemeris and of the rounded site coordinates
_CHECK_INTERVAL = 10 / 1440
_NIGHT_ROLES = (
    Role("start", ("night", "date", "begin", "from", "first", "utc", "jd", "mjd"), kind="time", unit="d"),
    Role("end", ("stop", "to", "until", "last"), kind="time", unit="d", required=False),
)


@dataclass(frozen=True)
class VisibilityConstraints:
    """A site and its visibility limits, in degrees, which must hold throughout an exposure."""

    site: Site
    min_altitude: float = 30.0
    max_sun_altitude: float = -12.0
    min_moon_distance: float = 30.0

    def __post_init__(self) -> None:
        for name, low, high in (
            ("min_altitude", 0, 90),
            ("max_sun_altitude", -90, 90),
            ("min_moon_distance", 0, 180),
        ):
            if not low <= getattr(self, name) <= high:
                flag = "--" + name.replace("_", "-")
                raise InputError(
                    f"{flag} is {getattr(self, name)}, but must be from {low} to {high} degrees."
                )

    def __str__(self) -> str:
        return (
            f"From {self.site.name}: altitude above {self.min_altitude:g}°, the Sun below "
            f"{self.max_sun_altitude:g}°, and the Moon over {self.min_moon_distance:g}° away or set, "
            f"throughout each exposure."
        )

    def compute_angles(self, utc: np.ndarray, target: Sequence[float]) -> dict[str, np.ndarray]:
        """Compute the angles of `compute_sky_angles` at this site, in degrees.

        Parameters
        ----------
        utc
            Julian dates in UTC, shape (times,).
        target
            Right ascension and declination, in degrees.
        """
        return compute_sky_angles(utc, self.site.latitude, self.site.longitude, target)

    def check_visibility(
        self, utc: np.ndarray, target: Sequence[float], exposure: float = 0.0
    ) -> tuple[np.ndarray, str]:
        """Test which exposures satisfy the limits.

        Parameters
        ----------
        utc
            Mid-exposure Julian dates in UTC, shape (times,).
        target
            Right ascension and declination, in degrees.
        exposure
            Duration in days.

        Returns
        -------
        tuple[numpy.ndarray, str]
            A boolean mask of shape (times,), and the reason if no exposure is visible.
        """
        is_dark, is_high, is_moon_clear = np.ones((3, len(utc)), dtype=bool)
        for shift in np.linspace(
            -exposure / 2, exposure / 2, 1 + 2 * int(np.ceil(exposure / 2 / _CHECK_INTERVAL))
        ):
            sky_angles = self.compute_angles(utc + shift, target)
            is_dark &= sky_angles["sun_altitude"] < self.max_sun_altitude - _MARGIN
            is_high &= sky_angles["altitude"] > self.min_altitude + _MARGIN
            is_moon_clear &= (sky_angles["moon_distance"] > self.min_moon_distance + 2 * _MARGIN) | (
                sky_angles["moon_altitude"] < -1
            )
        transit_altitude, name = 90 - abs(self.site.latitude - target[1]), self.site.name
        reasons = {
            f"it never rises at {name}. Choose another site, or check --target": transit_altitude <= 0,
            f"it never rises above {transit_altitude:.1f}° at {name}, and the limit is "
            f"{self.min_altitude:g}°. "
            "Lower --min-altitude, or choose another site": transit_altitude <= self.min_altitude,
            f"none of the candidate times is dark at {name}. Try a --step of 20min, or other "
            f"dates": not is_dark.any(),
            f"it is below {self.min_altitude:g}° at every dark candidate time. Try other dates, or a smaller "
            "--step": not (is_dark & is_high).any(),
            "the Moon is too near it whenever it is up. Try other dates, or lower --min-moon-distance": True,
        }
        is_visible = is_dark & is_high & is_moon_clear
        return is_visible, "" if is_visible.any() else next(
            text for text, applies in reasons.items() if applies
        )


def read_nights(table: Any, site: Site | None) -> np.ndarray:
    """Read the allocated telescope time.

    Plain dates denote whole nights, by the local date of the evening. With an ``end`` column they denote
    inclusive ranges of nights. Otherwise ``start`` and ``end`` are times in UTC.

    Parameters
    ----------
    table
        A path or a table.
    site
        The site, which plain dates require.

    Returns
    -------
    numpy.ndarray
        Disjoint, sorted (start, end) rows, as Julian dates in UTC.
    """
    from astroinfer.tables.read import read_data

    dataset = read_data([table], _NIGHT_ROLES)
    source = dataset.sources[0]
    if dataset.time_offset is None:
        raise InputError(
            f"{source}: give the nights as ISO dates, such as 2027-03-01, or as full Julian dates."
        )
    start, end = (dataset.columns.get(name, dataset.columns["start"]) for name in ("start", "end"))
    intervals = np.column_stack([start, end]) + dataset.time_offset
    if np.all(intervals % 1 == 0.5):
        if site is None:
            raise InputError(f"{source} names nights by their dates, which needs --site.")
        # Local noon to local noon.
        intervals += np.array([0.5, 1.5]) - ((site.longitude + 180) % 360 - 180) / 360
    elif "end" not in dataset.columns:
        raise InputError(
            f"{source} has times of day, so it needs two columns named start and end. Or give dates alone."
        )
    for row in np.flatnonzero(intervals[:, 1] <= intervals[:, 0] + 1e-8)[:1]:
        raise InputError(
            f"{source}, row {row + 1}: the end is not after the start. Times are in UTC, with their dates."
        )
    intervals = intervals[np.argsort(intervals[:, 0])]
    running_end = np.maximum.accumulate(intervals[:, 1])
    starts_interval = np.append(True, intervals[1:, 0] > running_end[:-1] + 1e-8)
    return np.column_stack([intervals[starts_interval, 0], running_end[np.append(starts_interval[1:], True)]])


def is_allocated(nights: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Test which intervals lie entirely inside one allocated interval.

    Parameters
    ----------
    nights
        As returned by `read_nights`.
    start
        Start times, as Julian dates in UTC.
    end
        End times, as Julian dates in UTC.

    Returns
    -------
    numpy.ndarray
        Boolean mask with the shape of `start`.
    """
    night = np.searchsorted(nights[:, 0], start + 1e-8) - 1
    return (night >= 0) & (end <= nights[night, 1] + 1e-8)
