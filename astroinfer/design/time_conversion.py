"""Conversion between a data set's time system and UTC."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np

from astroinfer.design.ephemeris import LIGHT_DAYS_PER_AU, compute_ephemeris, compute_unit_vector
from astroinfer.errors import InputError

_UNIX_EPOCH = 2440587.5
_JULIAN_DATE_RANGE = (2_086_308.0, 2_816_787.0)  # the years 1000 to 3000


@dataclass(frozen=True)
class TimeConverter:
    """A data set's time system. BJD is assumed to be in TDB, and all other systems in UTC.

    Attributes
    ----------
    system, offset
        `Dataset.time_system`, and `Dataset.time_offset` in days.
    target
        Right ascension and declination in degrees, for the light-travel time.
    """

    system: str = "JD"
    offset: float | None = 0.0
    target: Sequence[float] | None = None

    @property
    def notes(self) -> list[str]:
        """Notes on the accuracy of the converted dates."""
        if self.offset is None:
            return ["There are no calendar dates, since the data's time_offset is not known."]
        if self.system in ("BJD", "HJD") and self.target is None:
            return [f"Without --target, {self.system} is converted to UTC only to within 9 minutes."]
        if not self.system:
            return [
                "The data name no time system, so it is taken as JD in UTC; BJD would differ by up to 10 "
                "minutes."
            ]
        return []

    def require_offset(self, purpose: str) -> float:
        """Return the time offset in days, or raise `InputError` if it is unknown.

        Parameters
        ----------
        purpose
            The operation that needs the offset, for the error message.
        """
        if self.offset is None:
            raise InputError(
                f"{purpose} needs calendar dates, but the data do not say what was subtracted from their "
                f"Julian dates. Give the time_offset: --time-offset 2450000 here, or --set "
                f"time_offset=2450000 in the fit."
            )
        return self.offset

    def from_utc(self, utc: np.ndarray) -> np.ndarray:
        """Convert from UTC to the data's time system.

        Parameters
        ----------
        utc
            Julian dates in UTC, shape (times,).

        Returns
        -------
        numpy.ndarray
            Times in days, shape (times,).
        """
        return utc - self.require_offset("This") + self._compute_time_correction(utc)

    def to_utc(self, times: np.ndarray) -> np.ndarray:
        """Convert from the data's time system to UTC.

        Parameters
        ----------
        times
            Times in days, shape (times,).

        Returns
        -------
        numpy.ndarray
            Julian dates in UTC at which the light reaches the Earth.
        """
        julian = times + self.require_offset("This")
        if not (_JULIAN_DATE_RANGE[0] < julian.min() and julian.max() < _JULIAN_DATE_RANGE[1]):
            raise InputError(
                "These times do not lie between the years 1000 and 3000. Check them, and time_offset."
            )
        return julian - self._compute_time_correction(julian - self._compute_time_correction(julian))

    def parse_time(self, value: Any, flag: str) -> float:
        """Parse a time option.

        Parameters
        ----------
        value
            An ISO date (UTC unless it has a zone), a Julian date, or a time in the data's system.
        flag
            Option name for error messages.

        Returns
        -------
        float
            The time in the data's system, in days.
        """
        try:
            number = float(value)
        except TypeError, ValueError:
            try:
                timestamp = datetime.fromisoformat(str(value).strip())
            except ValueError:
                raise InputError(
                    f"{flag} is '{value}', but must be a time like the data's, a Julian date, or an ISO date "
                    "such as 2027-03-01 or 2027-03-01T22:30."
                ) from None
            self.require_offset(f"{flag} {value}")
            utc = timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp() / 86400 + _UNIX_EPOCH
            return float(self.from_utc(np.array([utc]))[0])
        if not math.isfinite(number):
            raise InputError(f"{flag} is {value}, but must be a finite number or a date.")
        return (
            number - self.require_offset(f"{flag} {value}")
            if _JULIAN_DATE_RANGE[0] < number < _JULIAN_DATE_RANGE[1]
            else number
        )

    def _compute_time_correction(self, utc: np.ndarray) -> np.ndarray:
        """Return the data's time minus UTC, in days, excluding `offset`."""
        if self.system not in ("BJD", "HJD"):
            return np.zeros_like(utc)
        ephemeris = compute_ephemeris(utc)
        light_time_vector = (
            np.zeros(3) if self.target is None else compute_unit_vector(self.target) * LIGHT_DAYS_PER_AU
        )
        return (
            ephemeris.earth @ light_time_vector + ephemeris.tt_minus_utc
            if self.system == "BJD"
            else -ephemeris.sun @ light_time_vector
        )


def format_iso(utc: np.ndarray) -> np.ndarray:
    """Format times as ISO 8601 strings, rounded to the second.

    Parameters
    ----------
    utc
        Julian dates in UTC, shape (times,).
    """
    return np.datetime_as_string(np.rint((utc - _UNIX_EPOCH) * 86400).astype("int64").astype("datetime64[s]"))
