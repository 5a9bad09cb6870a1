"""Each star's priors along its line of sight: on population and distance, and on reddening given distance."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from astroinfer_isochrone.model import dust, galaxy
from astroinfer_isochrone.model.interpolation import get_namespace
from astroinfer_isochrone.model.priors import StarPriors

POPULATION_COUNT = len(galaxy.POPULATIONS)
POPULATION_ROWS, CENTRE_ROW = slice(0, POPULATION_COUNT), POPULATION_COUNT
SCALE_ROWS, LOG_WEIGHT_ROWS = slice(CENTRE_ROW + 1, CENTRE_ROW + 4), slice(CENTRE_ROW + 4, CENTRE_ROW + 7)
_SINGLE_COMPONENT_WEIGHTS = np.array([[1.0], [1e-30], [1e-30]])


def tabulate_sightlines(
    columns: Mapping[str, np.ndarray], priors: StarPriors, has_distance_data: np.ndarray, use_map: bool
) -> np.ndarray:
    """Tabulate the priors that depend on a star's position, velocity and reddening columns.

    Parameters
    ----------
    columns
        The prepared table.
    priors
        The priors common to all stars. Those that the user gave for distance and reddening prevail.
    has_distance_data
        Whether each star has a magnitude or a parallax. If not, the populations have their local proportions,
        since a star with only a spectrum is not drawn from the whole Galaxy.
    use_map
        Whether the all-sky dust map scales the default prior on reddening.

    Returns
    -------
    numpy.ndarray
        Shape (stars, rows, bins), at `priors.moduli`. `POPULATION_ROWS` are the joint density of population
        and modulus. The others are the `dust.ReddeningPrior`, with weights divided by each component's
        probability within `priors.ebv_limits`.
    """
    from scipy.special import ndtr

    longitude, latitude = (columns.get(name, np.full(len(has_distance_data), np.nan)) for name in "lb")
    counts = galaxy.compute_star_counts(longitude, latitude, priors.moduli)
    local_counts = (
        counts[~has_distance_data].sum(axis=1, keepdims=True) * galaxy.get_local_fractions()[:, None]
    )
    counts[~has_distance_data] = local_counts
    if "l" in columns and not columns.keys().isdisjoint(galaxy.KINEMATIC_ERRORS):
        counts *= galaxy.compute_velocity_likelihood(columns, priors.moduli)
    counts *= priors.living_fractions[:, None]
    if priors.distance:
        counts *= np.exp(priors.distance.log_density) / counts.sum(axis=1, keepdims=True)
    counts /= counts.sum(axis=(1, 2), keepdims=True) * (priors.moduli[1] - priors.moduli[0])

    centre, scales, weights = _tabulate_reddening(columns, longitude, latitude, priors, use_map)
    centre, (low, high) = np.clip(centre, *priors.ebv_limits), priors.ebv_limits
    log_weights = np.log(weights / (ndtr((high - centre) / scales) - ndtr((low - centre) / scales)))
    return np.concatenate([np.maximum(counts, 1e-25), centre, scales, log_weights], axis=1, dtype=np.float32)


def compute_reddening_terms(rows: Any, ebv: Any) -> Any:
    """Return the log density of each component at `ebv`, given `rows` of a sightline; shape (3, points)."""
    deviate = (ebv - rows[CENTRE_ROW]) / rows[SCALE_ROWS]
    return (
        rows[LOG_WEIGHT_ROWS]
        - deviate**2 / 2
        - get_namespace(deviate).log(math.sqrt(2 * math.pi) * rows[SCALE_ROWS])
    )


def _tabulate_reddening(
    columns: Mapping[str, np.ndarray],
    longitude: np.ndarray,
    latitude: np.ndarray,
    priors: StarPriors,
    use_map: bool,
) -> dust.ReddeningPrior:
    """With a user's prior on E(B-V), the mixture approximates it, and serves only as a proposal."""
    prior = dust.compute_reddening_prior(longitude, latitude, priors.moduli, use_map and not priors.ebv)
    if priors.ebv:
        q16, median, q84 = priors.ebv.quantile([0.16, 0.5, 0.84])
        prior.centre[:], prior.scales[:] = median, (q84 - q16) / 2 * np.array([[1.2], [3], [10]])
        return prior
    if "ebv_map" in columns:
        for row in np.flatnonzero(np.isfinite(columns["ebv_map"]).any(axis=1)):
            is_finite = np.isfinite(columns["ebv_map"][row])
            prior.centre[row], prior.scales[row] = (
                np.interp(priors.moduli, dust.MAP_MODULI[is_finite], columns[name][row, is_finite])
                for name in ("ebv_map", "ebv_map_error")
            )
            prior.weights[row] = _SINGLE_COMPONENT_WEIGHTS
    if "ebv_prior" in columns:
        rows = np.isfinite(columns["ebv_prior"])
        prior.centre[rows], prior.scales[rows] = (
            columns[name][rows, None, None] for name in ("ebv_prior", "ebv_prior_error")
        )
        prior.weights[rows] = _SINGLE_COMPONENT_WEIGHTS
    return prior
