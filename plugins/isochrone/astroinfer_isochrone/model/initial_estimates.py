"""Initial estimates for a cluster, by a grid search over age, metallicity, reddening and distance."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from astroinfer_isochrone.model.bands import R_V
from astroinfer_isochrone.model.grid import (
    Grid,
    compute_error_scale,
    compute_observables,
    to_fractional_index,
)
from astroinfer_isochrone.model.noise import compute_error_floors

_EBV_GRID = (0.01, 0.04, 0.08, 0.13, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1.0, 1.25, 1.5, 1.8, 2.2, 2.6)
_FEH_GRID, _AGE_STEP = (-1.8, -0.9, 0.0), 0.15
_MAX_STARS, _MIN_MODULUS, _MODULUS_STEP, _BIN_COUNT = 120, 1.0, 0.15, 150
_SEARCH_FLOOR, _OUTLIER_DENSITY = 0.05, 0.03
_MAX_SCALED_CHI2 = 7.0  # a worse match adds nothing beside the density of outliers


class GridCandidate(NamedTuple):
    """A point of the grid search and its score. `distance` is in pc and `ebv` in mag."""

    score: float
    log_age: float
    feh: float
    distance: float
    ebv: float


@lru_cache(maxsize=2)
def thin_grid(grid: Grid) -> Grid:
    """Return `grid` with every second phase, as the functions of this module take it."""
    return grid.select_phases(np.arange(0, grid.shape[2], 2))


def search_initial_grid(
    grid: Grid, channels: Sequence[str], columns: Mapping[str, np.ndarray], reference: str
) -> list[GridCandidate]:
    """Find the best reddening and distance for each age and metallicity.

    Parameters
    ----------
    grid, channels, columns
        The stellar models, the observables to compare, and the prepared table.
    reference
        The band by which stars are ordered.

    Returns
    -------
    list of GridCandidate
        In order of decreasing score.
    """
    order = np.argsort(columns[reference])[: np.isfinite(columns[reference]).sum()]
    # The few bright stars determine the age, so they are sampled more densely.
    star_indices = order[
        np.unique((np.linspace(0, 1, _MAX_STARS) ** 2 * 0.85 * (len(order) - 1)).astype(int))
    ]
    star_indices = order if len(order) <= _MAX_STARS else star_indices
    value, error = (
        np.transpose([columns[name + suffix][star_indices] for name in channels]) for suffix in ("", "_error")
    )
    floors, moduli = (
        compute_error_floors(channels, _SEARCH_FLOOR),
        _MIN_MODULUS + (np.arange(_BIN_COUNT) + 0.5) * _MODULUS_STEP,
    )
    weight, value = np.nan_to_num(1 / (error**2 + floors.base_variance)), np.nan_to_num(value)
    magnitude_weights = weight * floors.is_magnitude
    total_weight = magnitude_weights.sum(axis=1, keepdims=True)
    star_terms = np.column_stack([(weight * value**2).sum(axis=1), -2 * weight * value, weight])
    parallax_likelihood = np.ones((len(star_indices), _BIN_COUNT))
    if "parallax" in columns:
        parallax, parallax_error = (
            columns[name][star_indices, None] for name in ("parallax", "parallax_error")
        )
        model_parallax = 10 ** (2 - moduli / 5)
        parallax_likelihood = np.nan_to_num(
            np.exp(
                -((parallax - model_parallax) ** 2)
                / (2 * (parallax_error**2 + 0.002 + (0.06 * model_parallax) ** 2))
            ),
            nan=1,
        )

    table, candidates = grid.build_table(channels), []
    ages = np.unique(np.clip(np.arange(6.65, 10.14, _AGE_STEP), *grid.log_age[[0, -1]]))
    for feh, log_age in product(np.unique(np.clip(_FEH_GRID, *grid.feh[[0, -1]])), ages):
        rows = grid.interpolate(
            table, to_fractional_index(grid.feh, feh), to_fractional_index(grid.log_age, log_age)
        )
        # Weight a segment by its length, reduced where stars evolve too fast to be observed.
        length = np.hypot(2.5 * np.gradient(rows[:, -1]), 15 * np.gradient(rows[:, -3]))
        segment_weights = np.minimum(
            length / _MODULUS_STEP, np.maximum(1000 * rows[:, -5] / rows[:, -6], 0.1 * length / _MODULUS_STEP)
        )
        error_scale, ebv_candidates = compute_error_scale(rows[:, -3]), []
        for ebv in _EBV_GRID:
            model = compute_observables(rows, len(channels), np.full(len(rows), R_V * ebv))
            modulus = (
                (magnitude_weights * value).sum(axis=1)[:, None] - magnitude_weights @ model.T
            ) / total_weight
            chi2 = (
                star_terms @ np.vstack([np.ones(len(model)), model.T, model.T**2]) - total_weight * modulus**2
            )
            chi2 *= 1 / (error_scale**2 * (1 + ebv) * max(2, len(channels) / 2))
            stars, segments = np.nonzero(chi2 < _MAX_SCALED_CHI2)
            bin_index = np.clip((modulus[stars, segments] - _MIN_MODULUS) / _MODULUS_STEP, 0, _BIN_COUNT - 1)
            match_weights = np.exp(-chi2[stars, segments]) * (segment_weights / error_scale)[segments]
            density = np.bincount(
                _BIN_COUNT * stars + bin_index.astype(int), match_weights, parallax_likelihood.size
            ).reshape(parallax_likelihood.shape)
            density = density[:, 1:-1] + (density[:, :-2] + density[:, 2:]) / 2
            scores = np.log(_OUTLIER_DENSITY + np.minimum(density, 2) * parallax_likelihood[:, 1:-1]).sum(
                axis=0
            )
            distance = 10 ** (moduli[1 + scores.argmax()] / 5 + 1)
            ebv_candidates.append(
                GridCandidate(
                    scores.max() + _compute_log_prior(log_age, feh, ebv), log_age, feh, distance, ebv
                )
            )
        candidates.append(max(ebv_candidates))
    return sorted(candidates, reverse=True)


def _compute_log_prior(log_age: float, feh: float, ebv: float) -> float:
    """Return a rough log prior of a candidate. Clusters below [Fe/H] = −1.2 are several Gyr old.

    A young, metal-poor and reddened isochrone can match an old cluster's binaries and blue stragglers. The
    best candidate sets each star's temperature, and with it the star's model error.
    """
    return -3 * ebv + 2 * feh - 10 * max(9.5 - log_age, 0) * (feh < -1.2)


def find_outlier_magnitudes(
    grid: Grid, channels: Sequence[str], columns: Mapping[str, np.ndarray], candidate: GridCandidate
) -> np.ndarray:
    """Flag magnitudes over 3 sigma from the model that best fits the star's other bands.

    Only stars with six bands or more are tested, and at most half of a star's bands are flagged.

    Returns
    -------
    numpy.ndarray
        Boolean, shape (stars, channels).
    """
    value, error = (np.transpose([columns[name + suffix] for name in channels]) for suffix in ("", "_error"))
    floors, is_outlier = compute_error_floors(channels, 0.04), np.zeros(value.shape, dtype=bool)
    ages = to_fractional_index(grid.log_age, candidate.log_age - np.array([0, 1]))
    rows = np.concatenate(
        grid.interpolate(grid.build_table(channels), to_fractional_index(grid.feh, candidate.feh), ages)
    )
    model = compute_observables(rows, len(channels), np.full(len(rows), R_V * candidate.ebv))
    variance = floors.base_variance + floors.cool_variance * (compute_error_scale(rows[:, -3:-2]) ** 2 - 1)
    for star, is_observed in enumerate(np.isfinite(value) & (floors.is_magnitude > 0)):
        if is_observed.sum() >= 6:
            residuals = value[star, is_observed] - model[:, is_observed]
            residuals -= np.sort(residuals, axis=1)[:, is_observed.sum() // 2, None]
            total_variance = variance[:, is_observed] + error[star, is_observed] ** 2
            chi2 = residuals**2 / total_variance
            is_discrepant = chi2[(np.minimum(chi2, 9) + np.log(total_variance)).sum(axis=1).argmin()] > 9
            is_outlier[star, is_observed] = is_discrepant & (is_discrepant.mean() <= 0.5)
    return is_outlier
