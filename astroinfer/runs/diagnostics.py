"""Rank-normalised R-hat and effective sample sizes (Vehtari et al. 2021, Bayesian Analysis 16, 667).

ArviZ has the same, and the tests compare with it; importing it would add a third to a short fit.
"""

from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np


class ConvergenceDiagnostics(NamedTuple):
    """How well one parameter was sampled. None where a method has no such measure."""

    ess_bulk: float | None = None
    ess_tail: float | None = None
    r_hat: float | None = None


def compute_diagnostics(draws: np.ndarray) -> ConvergenceDiagnostics:
    """The diagnostics of independent chains, shape (chains, draws)."""
    half_length = draws.shape[1] // 2
    split_chains = np.concatenate([draws[:, :half_length], draws[:, -half_length:]])
    bulk_scores = _rank_normalise(split_chains)
    folded_scores = _rank_normalise(np.abs(split_chains - np.median(split_chains)))
    tail_ess = min(
        estimate_ess((split_chains <= quantile).astype(float))
        for quantile in np.quantile(draws, [0.05, 0.95])
    )
    return ConvergenceDiagnostics(
        estimate_ess(bulk_scores), tail_ess, max(_compute_r_hat(bulk_scores), _compute_r_hat(folded_scores))
    )


def estimate_ess(draws: np.ndarray) -> float:
    """Estimate the effective sample size by Geyer's initial monotone sequence.

    Parameters
    ----------
    draws
        Shape (chains, draws).

    Returns
    -------
    float
    """
    draw_count = draws.shape[1]
    spectrum = np.fft.rfft(draws - draws.mean(axis=1, keepdims=True), 2 ** (2 * draw_count - 1).bit_length())
    autocovariance = np.fft.irfft((np.abs(spectrum) ** 2).mean(axis=0))[:draw_count] / draw_count
    total_variance = autocovariance[0] + (draws.mean(axis=1).var(ddof=1) if len(draws) > 1 else 0.0)
    if total_variance == 0:
        return float(draws.size)
    autocorrelation = (
        1 - (autocovariance[0] * draw_count / (draw_count - 1) - autocovariance) / total_variance
    )
    autocorrelation[0] = 1
    pair_sums = autocorrelation[: draw_count - draw_count % 2].reshape(-1, 2).sum(axis=1)
    cutoff = int(np.argmax(pair_sums < 0)) if (pair_sums < 0).any() else len(pair_sums) - 1
    autocorrelation_time = (
        2 * np.minimum.accumulate(pair_sums[:cutoff]).sum() - 1 + max(autocorrelation[2 * cutoff], 0)
    )
    return float(draws.size / max(autocorrelation_time, 1 / np.log10(draws.size)))


def unwrap(angles: np.ndarray) -> np.ndarray:
    """Shift angles by multiples of 2π to within π of their circular mean, which is taken in [0, 2π).

    Parameters
    ----------
    angles
        In radians, of any shape.

    Returns
    -------
    ndarray
        In radians, with the shape of `angles`.
    """
    circular_mean = np.angle(np.exp(1j * angles).mean()) % (2 * np.pi)
    return circular_mean + (angles - circular_mean + np.pi) % (2 * np.pi) - np.pi


def _compute_r_hat(draws: np.ndarray) -> float:
    """Return the potential scale reduction factor of `draws`, shape (chains, draws)."""
    n, within_variance = draws.shape[1], draws.var(axis=1, ddof=1).mean()
    return (
        float(np.sqrt((n - 1) / n + draws.mean(axis=1).var(ddof=1) / within_variance))
        if within_variance > 0
        else np.inf
    )


def _rank_normalise(draws: np.ndarray) -> np.ndarray:
    """Replace draws by the normal scores of their ranks. Ties get their average rank."""
    _, inverse_indices, counts = np.unique(draws, return_inverse=True, return_counts=True)
    ranks = counts.cumsum() - (counts - 1) / 2
    return np.interp(ranks, np.arange(1, draws.size + 1), _compute_normal_scores(draws.size))[
        inverse_indices
    ].reshape(draws.shape)


@lru_cache(maxsize=2)
def _compute_normal_scores(size: int) -> np.ndarray:
    """Return Blom's normal scores of the ranks 1 to `size`."""
    return np.array(
        list(map(NormalDist().inv_cdf, ((np.arange(1, size + 1) - 3 / 8) / (size + 1 / 4)).tolist()))
    )
