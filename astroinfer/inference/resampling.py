"""Systematic resampling and subsampling of weighted items, and the effective sample size of weights."""

import numpy as np

_CAPPING_ITERATIONS = 20


def compute_weights_ess(weights: np.ndarray) -> float:
    """Compute the effective sample size of weights, (Σw)² / Σw².

    Parameters
    ----------
    weights
        Non-negative weights, shape (n,), with any normalisation.

    Returns
    -------
    float
        Between 1 and n; 0 if no weight is positive.
    """
    total = weights.sum()
    return float(total**2 / (weights @ weights)) if total > 0 else 0.0


def resample_systematic(
    weights: np.ndarray, rng: np.random.Generator | None, size: int | None = None
) -> np.ndarray:
    """Draw indices at equally spaced quantiles of the weights.

    Each index occurs its expected number of times, rounded up or down.

    Parameters
    ----------
    weights
        Non-negative weights, shape (n,), with any normalisation.
    rng
        The random generator for the quantiles' common offset. If None, the midpoints are used.
    size
        The number of indices; by default n.

    Returns
    -------
    numpy.ndarray
        The indices in ascending order, shape (size,).

    Raises
    ------
    ValueError
        If the sum of `weights` is not positive and finite.
    """
    cumulative, size = weights.cumsum(dtype=float), len(weights) if size is None else size
    total = cumulative[-1]
    if not 0 < total < np.inf:
        raise ValueError(f"The sum of the weights must be positive and finite, not {total}.")
    quantiles = (np.arange(size) + (0.5 if rng is None else rng.random())) * (total / max(size, 1))
    # The last quantile can round up to the total, which must not select a trailing zero weight.
    return np.searchsorted(cumulative[: np.searchsorted(cumulative, total)], quantiles, side="right")


def select_systematic(probabilities: np.ndarray, offset: float) -> np.ndarray:
    """Select distinct items, each with its own probability, at equal steps of the cumulative probability.

    Parameters
    ----------
    probabilities
        From 0 to 1, shape (n,). Similar items should be adjacent.
    offset
        A uniform variate from 0 to 1.

    Returns
    -------
    numpy.ndarray
        The indices in ascending order.
    """
    return np.flatnonzero(np.diff(np.floor(probabilities.cumsum(dtype=float) + offset), prepend=0) > 0)


def subsample_by_weight(
    weights: np.ndarray, rng: np.random.Generator, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Select distinct items, with inclusion probabilities proportional to `weights` but capped at 1.

    Parameters
    ----------
    weights
        Positive weights, shape (n,), with any normalisation.
    rng
        The random generator.
    size
        The expected number of items, and their maximum number.

    Returns
    -------
    indices : numpy.ndarray
        The selected items, by increasing weight.
    inverse_probabilities : numpy.ndarray
        Their factors in an unbiased (Horvitz-Thompson) estimate of a sum over all n items.
    """
    probabilities = weights / weights.sum()
    for _ in range(_CAPPING_ITERATIONS):
        probabilities = np.minimum(probabilities * size / probabilities.sum(), 1)
    order = np.argsort(weights, kind="stable")
    indices = order[select_systematic(probabilities[order], rng.random())]
    return indices, 1 / probabilities[indices]
