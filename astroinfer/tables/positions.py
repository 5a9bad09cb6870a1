"""Positions on the sky, from right ascension and declination or from Galactic coordinates."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from astroinfer.errors import InputError
from astroinfer.tables.roles import Role

_ANGLE = Role("", unit="deg", required=False, blank="keep")
POSITION = (
    replace(
        _ANGLE,
        name="ra",
        aliases=("ra_icrs", "raj2000", "ra2000", "radeg", "right_ascension", "ra_gaia", "gaia_ra"),
        sexagesimal_unit="hourangle",
        description="right ascension (ICRS), with dec; or give l and b",
    ),
    replace(
        _ANGLE,
        name="dec",
        aliases=(
            "de_icrs",
            "dec_icrs",
            "dej2000",
            "decj2000",
            "dedeg",
            "declination",
            "decl",
            "de",
            "dec_gaia",
            "gaia_dec",
        ),
        description="declination (ICRS)",
    ),
    replace(
        _ANGLE,
        name="l",
        aliases=("glon", "gal_l", "l_gal", "gal_lon", "lii", "galactic_longitude"),
        description="Galactic longitude, with b",
    ),
    replace(
        _ANGLE,
        name="b",
        aliases=("glat", "gal_b", "b_gal", "gal_lat", "bii", "galactic_latitude"),
        description="Galactic latitude",
    ),
)
"""The roles of a position. All are optional, and `galactic` takes whichever pair a table has."""

_MAX_SEPARATION = 1.0  # degrees between a row's two positions, beyond any rounding


def unit_vectors(lon: np.ndarray | float, lat: np.ndarray | float) -> np.ndarray:
    """Convert longitudes and latitudes to Cartesian unit vectors.

    Parameters
    ----------
    lon, lat
        In degrees; they are broadcast together.

    Returns
    -------
    numpy.ndarray
        Shape (..., 3).
    """
    lon, lat = np.broadcast_arrays(np.radians(lon), np.radians(lat))
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)


def sky_angles(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convert Cartesian directions to angles: the inverse of `unit_vectors`.

    Parameters
    ----------
    vectors
        Shape (..., 3).

    Returns
    -------
    lon, lat
        In degrees, with `lon` from 0 to 360.
    """
    x, y, z = np.moveaxis(vectors, -1, 0)
    return np.degrees(np.arctan2(y, x)) % 360, np.degrees(np.arctan2(z, np.hypot(x, y)))


def _compute_icrs_to_galactic() -> np.ndarray:
    # The Galactic pole, and the celestial pole's longitude (ESA 1997, volume 1, section 1.5.3).
    pole, node, node_longitude = (
        unit_vectors(192.85948, 27.12825),
        unit_vectors(282.85948, 0.0),
        np.radians(32.93192),
    )
    centre = np.cos(node_longitude) * node - np.sin(node_longitude) * np.cross(pole, node)
    return np.array([centre, np.cross(pole, centre), pole])


ICRS_TO_GALACTIC = _compute_icrs_to_galactic()
"""The matrix that rotates an ICRS direction into a Galactic one."""


def galactic(columns: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
    """Return each row's Galactic coordinates, from whichever pair of columns the table has.

    Parameters
    ----------
    columns
        Those of a `Dataset` that was read with the `POSITION` roles.

    Returns
    -------
    tuple or None
        l and b in degrees, NaN where a row has no position; None if the table has no positions.
    """
    directions = []
    for lon, lat, rotation in (("l", "b", np.eye(3)), ("ra", "dec", ICRS_TO_GALACTIC)):
        if lon in columns and lat in columns:
            for name, low, high in ((lon, -360, 360), (lat, -90, 90)):
                for row in np.flatnonzero((columns[name] < low) | (columns[name] > high))[:1]:
                    raise InputError(
                        f"Row {row + 1} has {name} = {columns[name][row]:g}, but it must be from {low} to "
                        f"{high} degrees. Correct it, or choose another column with --column {name}=NAME."
                    )
            directions.append(unit_vectors(columns[lon], columns[lat]) @ rotation.T)
    if not directions:
        return None
    separations = np.degrees(np.arccos(np.clip((directions[0] * directions[-1]).sum(axis=1), -1, 1)))
    for row in np.flatnonzero(separations > _MAX_SEPARATION)[:1]:
        raise InputError(
            f"In row {row + 1}, ra and dec lie {separations[row]:.1f} degrees from l and b. If ra is in "
            "hours, give --unit ra=hourangle; if a pair is not a position, rename its columns."
        )
    return sky_angles(
        np.where(np.isnan(directions[-1].sum(axis=1, keepdims=True)), directions[0], directions[-1])
    )
