"""Maximisation by scoring, with the outer product of the rows' scores as the information matrix.

This is the method of Berndt, Hall, Hall & Hausman (1974). It suits a small NumPy model with many rows.
"""

from collections.abc import Callable

import numpy as np

_DIFFERENCE_STEP, _MAX_ITERATIONS, _MIN_GAIN = 1e-5, 60, 0.01


def maximise_by_scoring(
    compute_terms: Callable[[np.ndarray], np.ndarray], prior_mean: np.ndarray, prior_precision: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Maximise a sum of log-likelihood terms under a Gaussian prior, starting from the prior's mean.

    Parameters
    ----------
    compute_terms
        Maps parameters, shape (d,), to each row's log-likelihood, shape (rows,).
    prior_mean, prior_precision
        Shapes (d,) and (d, d).

    Returns
    -------
    position : ndarray
        The maximiser, shape (d,).
    covariance : ndarray
        The inverse of the information matrix there, shape (d, d).
    """

    def evaluate(z: np.ndarray) -> tuple[float, np.ndarray]:
        terms = compute_terms(z)
        return terms.sum() - (z - prior_mean) @ prior_precision @ (z - prior_mean) / 2, terms

    z, (value, terms) = prior_mean, evaluate(prior_mean)
    for _ in range(_MAX_ITERATIONS):
        scores = np.array([compute_terms(x) - terms for x in z + _DIFFERENCE_STEP * np.eye(len(z))])
        scores /= _DIFFERENCE_STEP
        covariance = np.linalg.inv(scores @ scores.T + prior_precision)
        step = covariance @ (scores.sum(axis=1) - prior_precision @ (z - prior_mean))
        previous_value, start = value, z
        for fraction in 2.0 ** -np.arange(-1, 12):
            with np.errstate(all="ignore"):
                trial_value, trial_terms = evaluate(start + fraction * step)
            if trial_value > value:
                z, value, terms = start + fraction * step, trial_value, trial_terms
            elif value > previous_value:
                break
        if value < previous_value + _MIN_GAIN:
            break
    return z, covariance
