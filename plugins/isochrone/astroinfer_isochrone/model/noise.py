"""The error floor: the scatter of real stars about the models, in multiples of the option ``floor``."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from astroinfer_isochrone.model.bands import BANDS, COLOURS

DEFAULT_FLOOR = 0.02
COMMON_FLOOR_FACTOR = 2.0
"""An error in the luminosity, common to all of a star's bands."""
TEFF_FLOOR_FACTOR = 0.2
"""An error in the log Teff of a model like the Sun, at fixed mass and luminosity. It moves every channel."""
_OTHER_FLOORS = {
    "teff": (2500.0, 0.2),
    "logg": (1.0, 0.0),
    "feh": (2.0, 0.0),
    "evolutionary_state": (0.0, 0.0),
}
_OTHER_FLOORS |= {"numax": (0.13, 0.0), "delta_nu": (0.11, 0.0)}  # 0.6% and 0.5% at the default floor
_OTHER_FLOORS |= {"radius": (0.2, 0.0), "luminosity": (0.8, 0.0), "density": (0.6, 0.0)}


class ErrorFloors(NamedTuple):
    """Model variances, which are added to the measurement variances.

    Attributes
    ----------
    base_variance
        For a star like the Sun, shape (channels,).
    cool_variance
        Added after multiplication by ``error_scale**2 - 1``, shape (channels,).
    is_magnitude
        1 for a magnitude, which depends on distance and has `common_variance` too; otherwise 0.
    common_variance
        Of the error that all of a star's bands have in common, in mag².
    """

    base_variance: np.ndarray
    cool_variance: np.ndarray
    is_magnitude: np.ndarray
    common_variance: float


def compute_error_floors(channels: Sequence[str], floor: float) -> ErrorFloors:
    """Return the model variances of `channels`, for the option `floor` in mag."""
    factor, cool_fraction = np.array([_get_floor_factors(name) for name in channels]).reshape(-1, 2).T
    is_magnitude = np.array([float(name in BANDS) for name in channels])
    return ErrorFloors(
        (floor * factor) ** 2,
        (floor * factor) ** 2 * cool_fraction,
        is_magnitude,
        (COMMON_FLOOR_FACTOR * floor) ** 2,
    )


def _get_floor_factors(name: str) -> tuple[float, float]:
    """Return the multiple of the floor, and the fraction that grows for cool stars (less in infrared)."""
    if name in COLOURS:
        first, second = (_get_floor_factors(band) for band in COLOURS[name])
        return np.hypot(first[0], second[0]), first[1]
    if name in BANDS:
        return BANDS[name].floor, 1.0 if BANDS[name].microns < 1 else 0.25
    return _OTHER_FLOORS[name]
