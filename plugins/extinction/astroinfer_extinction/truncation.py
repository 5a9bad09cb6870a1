"""Where a catalogue without magnitudes appears to have lost its reddened stars to a magnitude limit.

A limit lowers the mean reddening at one distance by R v γ, where v is the variance of the reddenings, and γ
the decline in the log fraction of stars seen, per magnitude of dimming.
"""

import numpy as np

from astroinfer_extinction.model.likelihood import build_mixture, build_rows, compute_outlier_density
from astroinfer_extinction.model.magnitude_limit import DEFAULT_BAND_RATIO
from astroinfer_extinction.model.profiles import Cells
from astroinfer_extinction.model.sightline import FittedSightline
from astroinfer_extinction.model.stars import Stars, modulus_to_pc, pc_to_x, x_to_pc

_MAX_STARS, _MIN_GROUP_SIZE, _GROUP_COUNT = 20_000, 40, 12
_MIN_SKEW_SIGMAS = 3.5
_EVIDENT_BIAS, _TOLERATED_BIAS = 0.05, 0.025  # mag
_UNIFORM_COUNT_SLOPE = 0.6 * np.log(10)  # d ln N / dμ at a constant density of stars


def find_truncation(sightline: FittedSightline, stars: Stars) -> float:
    """Find the distance beyond which the profile may be biased low.

    There are two signs: the residuals of the farther stars lack their upper tail, or the counts fall where
    the stars scatter widely. Given either, the whole shortfall of the counts is attributed to a limit.

    Parameters
    ----------
    sightline, stars
        The fit, and its measurements.

    Returns
    -------
    float
        In pc; infinite if there is no sign of truncation.
    """
    stars = stars[:: -(-len(stars) // _MAX_STARS)]
    if len(stars) < 2 * _MIN_GROUP_SIZE:
        return np.inf
    stars = stars[np.argsort(-stars.estimate_modulus())]
    moduli, draws = stars.estimate_modulus(), sightline.draw_cells(None, 16)
    grid = np.linspace(*np.quantile(moduli, [0.25, 0.995]) + np.array([0, 0.01]), 32)
    offsets = (grid[:, None] - moduli) / (width := max(0.15, moduli.std() * len(moduli) ** -0.2))
    kernel = np.exp(-np.minimum(offsets**2, 200) / 2)
    count_slopes = -(kernel * offsets).sum(axis=1) / kernel.sum(axis=1) / width
    sensitivities = np.median(
        [_compute_sensitivities(cells, stars.parallax, grid) for cells, *_ in draws], axis=0
    )
    is_falling = -count_slopes * sensitivities > _EVIDENT_BIAS
    limits = [*grid[is_falling][:1], *_find_skewed_tail(*draws[0][:2], stars, sightline.constants["edges"])]
    if not limits:
        return np.inf
    is_biased = (_UNIFORM_COUNT_SLOPE - count_slopes) * sensitivities > _TOLERATED_BIAS
    return float(modulus_to_pc(min(limits + list(grid[is_biased][:1]))))


def _compute_sensitivities(cells: Cells, parallax: bool, grid: np.ndarray) -> np.ndarray:
    """Return the bias in mag at the moduli `grid`, per unit decline of the log counts per unit modulus."""
    moduli = pc_to_x(x_to_pc(cells.centre, parallax), False)
    ebv, variance = (np.interp(grid, moduli, field) for field in (cells.ebv, cells.variance))
    return DEFAULT_BAND_RATIO * variance / (1 + DEFAULT_BAND_RATIO * np.gradient(ebv, grid))


def _find_skewed_tail(
    cells: Cells, outlier_params: np.ndarray, stars: Stars, edges: np.ndarray
) -> list[float]:
    """Return the modulus, if any, beyond which the residuals are skewed low; `stars` are farthest first."""
    mixture = build_mixture(cells, build_rows(stars, edges))
    mean, variance = mixture.compute_moments()
    # The skewness that the distance errors cause is subtracted, and outliers are left out.
    offsets, scores = mixture.mean - mean, (stars.ebv - mean) / np.sqrt(variance)
    expected = (mixture.weight * offsets * (offsets**2 + 3 * mixture.variance)).sum(axis=0) / variance**1.5
    is_inlier = mixture.compute_density(stars.ebv) > compute_outlier_density(outlier_params, stars.ebv)
    skews = (scores**3 - 3 * scores - expected) * (
        is_inlier & (np.abs(expected) < 0.3) & (np.abs(scores) < 4)
    )
    counts = np.geomspace(_MIN_GROUP_SIZE, len(stars) / 2, _GROUP_COUNT).astype(int)
    significance = -skews.cumsum()[counts - 1] / np.sqrt(
        np.maximum((skews**2).cumsum()[counts - 1], 6 * counts)
    )
    modulus = stars.estimate_modulus()[counts[significance.argmax()]]
    return [modulus] if significance.max() > _MIN_SKEW_SIGMAS else []
