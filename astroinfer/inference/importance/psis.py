"""Pareto-smoothed importance sampling (Vehtari et al. 2024).

ArviZ implements the smoothing, and the tests compare with it; importing it would add a third to a short
fit.
"""

import math

import numpy as np

MAX_PARETO_K = 0.7


def smooth_log_weights(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Replace the largest importance weights by the quantiles of a fitted generalised Pareto distribution.

    Parameters
    ----------
    log_weights
        Unnormalised log weights, shape (n,).

    Returns
    -------
    log_weights : numpy.ndarray
        The smoothed, normalised log weights, shape (n,).
    k : float
        The Pareto shape of the tail; inf if it cannot be fitted.
    """
    smoothed, size = log_weights - log_weights.max(), len(log_weights)
    tail_size = int(min(size / 5, 3 * math.sqrt(size)))
    order = np.argsort(smoothed)
    cutoff, tail_indices = np.exp(smoothed[order[-tail_size - 1]]), order[-tail_size:]
    excess, k = np.exp(smoothed[tail_indices]) - cutoff, math.inf
    if excess[int(tail_size / 4 + 0.5) - 1] > 0:
        k, scale = _fit_generalised_pareto(excess)
        expected = scale * np.expm1(-k * np.log1p(-(np.arange(tail_size) + 0.5) / tail_size)) / k
        smoothed[tail_indices] = np.minimum(np.log(cutoff + expected), 0)
    return smoothed - np.logaddexp.reduce(smoothed), k


def _fit_generalised_pareto(excess: np.ndarray) -> tuple[float, float]:
    """Return the shape and scale of a generalised Pareto, from sorted values (Zhang & Stephens 2009)."""
    n = len(excess)
    grid_size = 30 + int(math.sqrt(n))
    rates = 1 / excess[-1] + (1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))) / (
        3 * excess[int(n / 4 + 0.5) - 1]
    )
    shapes = np.log1p(-rates[:, None] * excess).mean(axis=1)
    profile = n * (np.log(-rates / shapes) - shapes - 1)
    rate = rates @ np.exp(profile - np.logaddexp.reduce(profile))
    k = float(np.log1p(-rate * excess).mean())
    return (n * k + 5) / (n + 10), -k / rate
