"""Reading a dust map as a prior on E(B-V) against distance."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from astroinfer.sdk import InputError
from astroinfer_isochrone.model.dust import MAP_MODULI, compute_column_fraction, compute_default_ebv_error

_MIN_ERROR = 0.01  # mag
_MAX_POLAR_COLUMN = 0.3  # mag; the true column at the north Galactic pole is about 0.01
_BLOCK_STARS = 1000
# For the classes of the dustmaps package: the factor to E(B-V). Schlafly & Finkbeiner (2011) recalibrated
# the scale of SFD. Bayestar's unit is near SFD's, for which Table 6 gives A_V = 2.742 = 3.1 × 0.884.
_TOTAL_COLUMN_FACTORS = {"SFDQuery": 0.86, "SFDWebQuery": 0.86, "CSFDQuery": 0.86}
_TOTAL_COLUMN_FACTORS |= dict.fromkeys(("PlanckQuery", "PlanckGNILCQuery", "Lenz2017Query", "BHQuery"), 1.0)
_EBV_FACTORS = _TOTAL_COLUMN_FACTORS | {"BayestarQuery": 0.884, "BayestarWebQuery": 0.884}
_EBV_FACTORS |= {"DECaPSQuery": 1.0, "DECaPSQueryLite": 1.0}
_OTHER_QUANTITIES = {
    "Edenhofer2023Query": "an extinction density, or its integral in a unit of its own",
    "Leike2020Query": "an extinction density",
    "LeikeEnsslin2019Query": "an extinction density",
    "MarshallQuery": "extinction in the Ks band",
    "IPHASQuery": "the monochromatic extinction A0",
    "GaiaTGEQuery": "the monochromatic extinction A0",
    "Chen2014Query": "extinction in the r band",
    "Chen2018Query": "a colour excess in other bands",
    "PG2010Query": "a correction to SFD's map",
}
_REMEDY = "Pass as dust a function of a SkyCoord that returns E(B-V) in mag, integrated out to its distance."


def read_dust_map(
    dust: Callable[..., Any], longitude: np.ndarray, latitude: np.ndarray
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Evaluate a map's E(B-V) and its error at `MAP_MODULI` towards each star.

    A value that does not depend on distance is the total column, of which a star sees a fraction.

    Parameters
    ----------
    dust
        Takes a `SkyCoord` with distances, and if it can, ``mode="percentile", pct=[16, 50, 84]``.
    longitude, latitude
        Galactic, in degrees, shape (stars,).

    Returns
    -------
    columns
        ``ebv_map`` and ``ebv_map_error`` in mag, shape (stars, moduli); NaN where the map has no value.
    notes
        How the map's values were interpreted.
    """
    class_name = _identify_map_class(dust)
    factor, is_2d = _EBV_FACTORS.get(class_name, 1.0), class_name in _TOTAL_COLUMN_FACTORS
    if class_name == "PlanckQuery":  # its other components have the same class, and some have no unit
        polar_column = _query_map(dust, np.zeros(1), np.full(1, 90.0), is_2d)[0].max()
        if polar_column > _MAX_POLAR_COLUMN:
            raise InputError(f"This PlanckQuery's component is not a reddening. {_REMEDY}")
    ebv, error = np.full((2, len(longitude), len(MAP_MODULI)), np.nan, np.float32)
    positioned_rows = np.flatnonzero(np.isfinite(longitude + latitude))
    for start in range(0, len(positioned_rows), _BLOCK_STARS):
        rows = positioned_rows[start : start + _BLOCK_STARS]
        ebv[rows], error[rows] = factor * _query_map(dust, longitude[rows], latitude[rows], is_2d)
    _check_cumulative(ebv)
    notes = [f"The values of {class_name} were multiplied by {factor} to give E(B-V)."] * (factor != 1)
    if (is_total := np.ptp(ebv, axis=1) == 0).any() and ebv[is_total].any():
        total, fraction = ebv[is_total], compute_column_fraction(latitude[is_total], MAP_MODULI)
        ebv[is_total] = total * fraction
        # If one cloud holds the whole column, it lies in front of the star with probability `fraction`.
        error[is_total] = np.hypot(
            compute_default_ebv_error(total * fraction), total * np.sqrt(fraction * (1 - fraction))
        )
        notes.append(
            "The dust map does not depend on distance, so it is taken as the total column. The fraction in "
            "front of a star is that of a smooth layer outside the Local Bubble, with a wide error."
        )
    return {"ebv_map": ebv, "ebv_map_error": error}, notes


def _identify_map_class(dust: Any) -> str:
    """Return the name of the dustmaps class behind `dust`, or an empty string. Refuse other quantities."""
    while isinstance(dust, partial):
        dust = dust.func
    map_class = type(getattr(dust, "__self__", dust))
    for name in (base.__name__ for base in map_class.__mro__):
        if name in _OTHER_QUANTITIES:
            raise InputError(f"{name} returns {_OTHER_QUANTITIES[name]}, not E(B-V). {_REMEDY}")
        if name in _EBV_FACTORS:
            return name
    if map_class.__module__.partition(".")[0] == "dustmaps":
        raise InputError(f"The quantity that {map_class.__name__} returns is not known. {_REMEDY}")
    return ""


def _query_map(
    dust: Callable[..., Any], longitude: np.ndarray, latitude: np.ndarray, is_2d: bool
) -> np.ndarray:
    """Return the map's values and their errors, shape (2, stars, moduli)."""
    from astropy import units as u
    from astropy.coordinates import SkyCoord

    grids = np.broadcast_arrays(longitude[:, None], latitude[:, None], 10 ** (MAP_MODULI / 5 + 1))
    lon, lat, distance = (grid.ravel() for grid in grids)
    coords = SkyCoord(l=lon * u.deg, b=lat * u.deg, distance=distance * u.pc, frame="galactic")
    result = None
    if not is_2d:
        with suppress(TypeError, ValueError):  # the map has no percentiles
            result = dust(coords, mode="percentile", pct=[16, 50, 84])
    result = dust(coords) if result is None else result
    if getattr(result, "unit", None) not in (None, u.mag, u.one):
        raise InputError(f"The dust map returns values in {result.unit}, not E(B-V). {_REMEDY}")
    field_names = getattr(getattr(result, "dtype", None), "names", None) or ()
    values = np.asarray(result["EBV"] if "EBV" in field_names else result, dtype=float)
    if values.shape == (len(lon), 3):
        median, error = values[:, 1], np.hypot((values[:, 2] - values[:, 0]) / 2, _MIN_ERROR)
    elif values.shape == (len(lon),):
        median, error = values, compute_default_ebv_error(values)
    else:
        raise InputError(
            f"The dust map gave an array of shape {values.shape} for {len(lon)} positions. It must give "
            "one E(B-V) for each, or three percentiles."
        )
    return np.reshape([median + 0 * error, error], (2, len(longitude), -1))  # NaN if either is


def _check_cumulative(ebv: np.ndarray) -> None:
    """Refuse a map that falls with distance on most sightlines, as a density does."""
    profiles = [row[np.isfinite(row)] for row in ebv[:_BLOCK_STARS]]
    is_falling = [row[-3:].max() < row.max() / 4 for row in profiles if len(row) and row.max() > 0]
    if is_falling and np.mean(is_falling) > 0.5:
        raise InputError(f"The dust map's values fall with distance, as a density's would. {_REMEDY}")
