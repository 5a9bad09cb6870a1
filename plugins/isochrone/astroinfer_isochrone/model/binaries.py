"""Unresolved binaries: their prior, the evidence of RUWE, and the combined light of a pair."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from astroinfer_isochrone.model.interpolation import get_namespace

MIN_MASS_RATIO = 0.1
"""Mass ratios are uniform from this value to 1, but for an excess of twins above 0.95."""
_TWIN_EXCESS, _TWIN_DENSITY = 0.08, 2.5  # a fraction of binaries; and the density there, over the uniform one
_LOG_FLUX_PER_MAGNITUDE = 0.4 * math.log(10)
_MIN_RUWE_MAGNITUDE = 6.0  # in G; saturation raises the RUWE of brighter single stars


def compute_binary_probability(mass: Any, odds_factor: Any = 1.0) -> Any:
    """Return the probability of a companion, for a primary of `mass` in Msun.

    It rises from 0.3 for M dwarfs through 0.45 for the Sun to 0.75 for O stars. `odds_factor` multiplies the
    odds.
    """
    fraction = 0.25 + 0.55 * mass / (mass + 1.8)
    return fraction * odds_factor / (1 + fraction * (odds_factor - 1))


def compute_mass_ratio(quantile: Any, binary_probability: Any) -> Any:
    """Return the mass ratio at a `quantile` of its prior, in which single stars have the ratio 0."""
    depth = (1 - quantile) / (binary_probability + 1e-20)
    xp = get_namespace(depth)
    uniform_depth = xp.maximum(depth / _TWIN_DENSITY, (depth - _TWIN_EXCESS) / (1 - _TWIN_EXCESS))
    return xp.where(depth < 1, 1 - (1 - MIN_MASS_RATIO) * uniform_depth, 0)


def get_usable_ruwe(columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return each row's RUWE; NaN if it has none, or is too bright for it to indicate a companion."""
    missing = np.full(len(next(iter(columns.values()))), np.nan)
    magnitude = columns.get("gaia_g", columns.get("gaia_dr2_g", missing))
    return np.where(magnitude < _MIN_RUWE_MAGNITUDE, np.nan, columns.get("ruwe", missing))


def compute_ruwe_odds(columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the likelihood of each row's RUWE for a binary over that for a single star; 1 if it has none.

    RUWE is log-normal about 1.02, with a tail to high values. The tail holds 2% of single stars, and up to
    half of the binaries: fewer at large distances, where the photocentre's orbit is small.
    """
    log_ruwe = np.log(np.maximum(get_usable_ruwe(columns), 1.0))
    core = np.exp(-(((log_ruwe - 0.02) / 0.09) ** 2) / 2) / (0.09 * math.sqrt(2 * math.pi))
    tail = np.exp(-log_ruwe / 0.6) * -np.expm1(-log_ruwe / 0.1) / 0.514
    parallax = np.maximum(np.nan_to_num(columns.get("parallax", np.nan), nan=2.0), 0)
    binary_tail = 0.04 + 0.46 * parallax / (parallax + 2)
    return np.nan_to_num((core + binary_tail * (tail - core)) / (core + 0.02 * (tail - core)), nan=1.0)


def combine_binary(primary: Any, secondary: Any, flux_ratio: Any, is_magnitude: Any, is_colour: Any) -> Any:
    """Combine the channels of unresolved pairs, with NumPy or JAX.

    Fluxes add, and a colour without its bands is weighted by flux. Other channels are the primary's.

    Parameters
    ----------
    primary, secondary
        Shape (channels, stars).
    flux_ratio
        The secondary's flux over the primary's in a typical band, shape (stars,); 0 for a single star.
    is_magnitude, is_colour
        1 or 0, shape (channels,).

    Returns
    -------
    array
        Shape (channels, stars).
    """
    xp, difference = get_namespace(primary, secondary), primary - secondary
    band_ratio = xp.exp(difference * (_LOG_FLUX_PER_MAGNITUDE * is_magnitude[:, None])) * (flux_ratio > 0)
    brightening = xp.log(1 + band_ratio) * (is_magnitude[:, None] / _LOG_FLUX_PER_MAGNITUDE)
    return primary - brightening - is_colour[:, None] * (flux_ratio / (1 + flux_ratio)) * difference
