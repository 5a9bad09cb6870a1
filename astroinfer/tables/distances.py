"""The three ways in which catalogues give a star's distance."""

from typing import Any

import numpy as np

from astroinfer.errors import InputError
from astroinfer.tables.roles import Dataset, Role

_MISSING_VALUES = (-99.0, -999.0, -9999.0)

PARALLAX = Role(
    "parallax",
    ("plx", "par", "varpi", "parallax_gaia", "gaia_parallax"),
    unit="mas",
    required=False,
    measured=True,
    blank="keep",
    missing=_MISSING_VALUES,
    suspect=(0.001, "arcsec"),
    description="fitted as measured, negative values included",
)
DISTMOD = Role(
    "distmod",
    ("distance_modulus", "dist_mod", "dm", "mu", "mu0", "dmod", "modulus"),
    unit="mag",
    required=False,
    measured=True,
    blank="keep",
    missing=_MISSING_VALUES,
    description="the true modulus, free of extinction",
)
DISTANCE = Role(
    "distance",
    ("dist", "d", "helio_distance", "d_helio", "d_sun", "r_helio"),
    unit="kpc",
    required=False,
    measured=True,
    positive=True,
    blank="keep",
    missing=_MISSING_VALUES,
    needs_unit=True,
    description="from the Sun; the file or --unit must give its unit",
)
DISTANCE_ROLES = (PARALLAX, DISTMOD, DISTANCE)
DISTANCE_NAMES = tuple(role.name for role in DISTANCE_ROLES)


def modulus_of(kpc: Any) -> Any:
    """Return the distance modulus, in mag, of the distance `kpc`."""
    return 10 + 5 * np.log10(kpc)


def kpc_of(modulus: Any) -> Any:
    """Return the distance in kpc of a distance `modulus` in mag, a NumPy or JAX array."""
    return 10 ** (modulus / 5 - 2)


def distance_column(data: Dataset) -> tuple[str, list[str]]:
    """Choose the distance role with most values; among equals, the most direct measurement.

    Parameters
    ----------
    data
        Read with `DISTANCE_ROLES`.

    Returns
    -------
    name, notes
        The role's name, and a note if the table has more than one.
    """
    columns = data.columns
    counts = {
        name: int(np.isfinite(columns[name] + columns.get(f"{name}_error", 0)).sum())
        for name in DISTANCE_NAMES
        if name in columns
    }
    if not any(counts.values()):
        raise InputError(
            f"{', '.join(data.sources) or 'The table'}: no distances were found. Add a column distance, "
            "distmod or parallax, or name one, as in --column parallax=NAME."
        )
    name = max(counts, key=counts.__getitem__)
    others = [other for other in counts if other != name]
    note = f"Distances are from '{name}', not {' or '.join(map(repr, others))}; --column chooses another."
    return name, [note] if others else []
