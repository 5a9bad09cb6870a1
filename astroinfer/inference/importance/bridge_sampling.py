"""The evidence of a target by bridge sampling (Meng & Wong 1996).

The error is that of Frühwirth-Schnatter (2004), with batch means for the chains' autocorrelation.
"""

from typing import NamedTuple

import numpy as np

from astroinfer.inference.target import Target

MAX_DRAWS = 4000
_BATCH_COUNT = 32


class Evidence(NamedTuple):
    """ln Z and its standard error."""

    value: float
    error: float


def fit_gaussian(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a Gaussian to points by their moments.

    Parameters
    ----------
    points
        Shape (n, d).

    Returns
    -------
    mean : numpy.ndarray
        Shape (d,).
    scale : numpy.ndarray
        A lower triangular square root of the covariance, shape (d, d).
    """
    mean = points.mean(axis=0)
    return mean, np.linalg.qr(points - mean).R.T / np.sqrt(len(points) - 1)


def bridge(target: Target, points: np.ndarray, rng: np.random.Generator, most: int = MAX_DRAWS) -> Evidence:
    """Estimate the evidence of a target by bridge sampling with Gaussian proposals.

    A Gaussian fitted to the draws at which it is evaluated would bias ln Z low. So the draws are split
    into four folds, and each is evaluated under a Gaussian fitted to the other three.

    Parameters
    ----------
    target
        The unnormalised density.
    points
        Draws of `target` in coordinates, shape (..., d), with each chain in order.
    rng
        The random generator.
    most
        The maximum number of these draws at which the density is evaluated.

    Returns
    -------
    Evidence
        ln Z and its standard error.
    """
    points = points.reshape(-1, points.shape[-1])
    folds = np.array_split(points, 4)
    fold_ratios = [
        _compute_log_ratios(target, np.concatenate(folds[:i] + folds[i + 1 :]), fold, most // 4, rng)
        for i, fold in enumerate(folds)
    ]
    target_ratios, proposal_ratios = (np.concatenate(ratios) for ratios in zip(*fold_ratios, strict=True))
    log_odds = np.log(len(target_ratios) / 2 / len(proposal_ratios))
    log_evidence = float(np.median(target_ratios))
    for _ in range(200):
        proposal_terms = np.exp(-np.logaddexp(log_odds, log_evidence - proposal_ratios))
        target_terms = np.exp(-np.logaddexp(log_odds + target_ratios - log_evidence, 0))
        step = np.log(proposal_terms.mean() / target_terms.mean())
        log_evidence += step
        if not abs(step) > 1e-8:
            break
    variance = proposal_terms.var() / proposal_terms.mean() ** 2 / len(proposal_ratios)
    variance += (compute_batch_means_error(target_terms) / target_terms.mean()) ** 2
    return Evidence(float(log_evidence), float(np.sqrt(variance)))


def compute_batch_means_error(series: np.ndarray) -> float:
    """Compute the standard error of the mean of an autocorrelated series, by batch means.

    Parameters
    ----------
    series
        Shape (n,).

    Returns
    -------
    float
        The standard error, in the units of `series`.
    """
    means = [batch.mean() for batch in np.array_split(series, min(_BATCH_COUNT, len(series)))]
    return float(np.std(means, ddof=1) / np.sqrt(len(means)))


def _compute_log_ratios(
    target: Target,
    training_points: np.ndarray,
    test_points: np.ndarray,
    max_draws: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return ln (target / Gaussian) at the target's draws, and at twice as many Gaussian draws."""
    (mean, scale), d = fit_gaussian(training_points), training_points.shape[1]
    test_points = test_points[:: -(-len(test_points) // max_draws)]
    z = np.vstack([test_points, mean + rng.normal(size=(2 * len(test_points), d)) @ scale.T])
    squared_distance = (np.linalg.solve(scale, (z - mean).T) ** 2).sum(axis=0)
    log_ratios = (
        target.log_density(z) + (squared_distance + d * np.log(2 * np.pi)) / 2 + np.linalg.slogdet(scale)[1]
    )
    return log_ratios[: len(test_points)], log_ratios[len(test_points) :]
