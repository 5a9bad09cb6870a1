"""The bundled all-sky map of total Galactic reddening.

It is the map of Schlegel, Finkbeiner & Davis (1998) in pixels of 0.9 degrees, multiplied by 0.86 (Schlafly &
Finkbeiner 2011). `data/scripts/dust_map.py` builds the file and its errors.
"""

from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from astroinfer.errors import InputError

MAP_PATH = Path(__file__).with_name("dust_map.npz")
NSIDE = 64  # HEALPix, in ring order and Galactic coordinates
LOG_STEP = 0.005  # the file holds natural logarithms, in integer multiples of this


@cache
def _load_map() -> np.ndarray:
    """Return E(B-V) and its error in mag, shape (2, pixels)."""
    with np.load(MAP_PATH) as file:
        return np.exp(LOG_STEP * file["log_values"])


def query_total_reddening(longitude_deg: ArrayLike, latitude_deg: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate the E(B-V) of all the dust along each line of sight.

    Within about 5 degrees of the Galactic plane, and towards the Magellanic Clouds and M31, the map includes
    dust far behind most stars, and is only an upper bound on a star's reddening.

    Parameters
    ----------
    longitude_deg, latitude_deg
        Galactic coordinates in degrees; they are broadcast together.

    Returns
    -------
    ebv : numpy.ndarray
        In mag, on the scale of Schlafly & Finkbeiner (2011). NaN where a coordinate is not finite.
    ebv_error : numpy.ndarray
        The standard deviation for one line of sight, in mag: structure within a pixel, half the difference
        from Planck's map, 10% for calibration and 0.005 mag for the zero point, in quadrature.
    """
    from astropy import units as u
    from astropy_healpix import bilinear_interpolation_weights

    longitude, latitude = np.broadcast_arrays(
        np.asarray(longitude_deg, float), np.asarray(latitude_deg, float)
    )
    is_finite = np.isfinite(longitude) & np.isfinite(latitude)
    for value in latitude[is_finite & (np.abs(latitude) > 90)][:1]:
        raise InputError(f"A Galactic latitude must be from -90 to 90 degrees, not {value:g}.")
    values = np.full((2, *longitude.shape), np.nan)
    if is_finite.any():
        pixels, weights = bilinear_interpolation_weights(
            longitude[is_finite] % 360 * u.deg, latitude[is_finite] * u.deg, NSIDE, order="ring"
        )
        values[:, is_finite] = (_load_map()[:, pixels] * weights).sum(axis=1)
    return values[0], values[1]
