"""The Earth, Sun and Moon from ERFA's analytic series, which need no downloaded table in any year.

UT1 is approximated by UTC; aberration and refraction are omitted. The first two change an altitude by under
0.01°; refraction only raises it. Times are Julian dates in UTC, and vectors are in au along ICRS axes.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import erfa
import numpy as np

LIGHT_DAYS_PER_AU = 499.004784 / 86400
_NODE_SPACING = 2.0  # days between the nodes
_EARTH_RADIUS = 6371.0 / 149_597_870.7


class Ephemeris(NamedTuple):
    """Positions at several times. The first axis of each field is time.

    Attributes
    ----------
    earth
        Barycentric position, in au.
    sun, moon
        Geocentric positions, in au.
    rotation
        Celestial-to-intermediate rotation matrix (precession and nutation).
    tt_minus_utc
        Dynamical time minus UTC, in days.
    """

    earth: np.ndarray
    sun: np.ndarray
    moon: np.ndarray
    rotation: np.ndarray
    tt_minus_utc: np.ndarray


def compute_ephemeris(utc: np.ndarray) -> Ephemeris:
    """Compute positions by cubic Hermite interpolation.

    The accuracy is 1 ms of light-travel time, and 0.01° for the Moon.

    Parameters
    ----------
    utc
        Julian dates in UTC, shape (times,).

    Returns
    -------
    Ephemeris
        The positions at each time.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", erfa.ErfaWarning)  # future leap seconds are unknown, and small
        tt_minus_utc = (32.184 + erfa.dat(*erfa.jd2cal(utc, 0.0))) / 86400
        node, x = np.divmod((utc + tt_minus_utc) / _NODE_SPACING, 1)
        nodes = np.union1d(node, node + 1)
        heliocentric, barycentric = erfa.epv00(nodes * _NODE_SPACING, 0.0)
    i, x = np.searchsorted(nodes, node), x[:, None]

    def interpolate(states: np.ndarray) -> np.ndarray:
        (start, end) = states["p"][[i, i + 1]]
        (start_slope, end_slope) = _NODE_SPACING * states["v"][[i, i + 1]]
        return (
            start
            + x * x * (3 - 2 * x) * (end - start)
            + x * (1 - x) * ((1 - x) * start_slope - x * end_slope)
        )

    moon, rotation = erfa.moon98(nodes * _NODE_SPACING, 0.0), erfa.c2i00b(nodes * _NODE_SPACING, 0.0)
    return Ephemeris(
        interpolate(barycentric), -interpolate(heliocentric), interpolate(moon), rotation[i], tt_minus_utc
    )


def compute_unit_vector(position: Sequence[float]) -> np.ndarray:
    """Return the ICRS unit vector of a sky position, shape (3,).

    Parameters
    ----------
    position
        Right ascension and declination, in degrees.
    """
    return erfa.s2c(*np.radians(position))


def compute_sky_angles(
    utc: np.ndarray, latitude: float, longitude: float, position: Sequence[float]
) -> dict[str, np.ndarray]:
    """Compute the altitudes of a target, the Sun and the Moon, and the Moon's separation from the target.

    Parameters
    ----------
    utc
        Julian dates in UTC, shape (times,).
    latitude
        Site latitude, in degrees.
    longitude
        Site longitude, in degrees east.
    position
        The target's right ascension and declination, in degrees.

    Returns
    -------
    dict[str, numpy.ndarray]
        ``altitude``, ``sun_altitude``, ``moon_altitude`` and ``moon_distance``, in degrees.
    """
    ephemeris, target = compute_ephemeris(utc), compute_unit_vector(position)
    intermediate_zenith = erfa.s2c(erfa.era00(utc, 0.0) + np.radians(longitude), np.radians(latitude))
    zenith = np.einsum("nij,ni->nj", ephemeris.rotation, intermediate_zenith)
    moon = ephemeris.moon - _EARTH_RADIUS * zenith
    return {
        "altitude": 90 - np.degrees(erfa.sepp(zenith, target)),
        "sun_altitude": 90 - np.degrees(erfa.sepp(zenith, ephemeris.sun)),
        "moon_altitude": 90 - np.degrees(erfa.sepp(zenith, moon)),
        "moon_distance": np.degrees(erfa.sepp(moon, target)),
    }
