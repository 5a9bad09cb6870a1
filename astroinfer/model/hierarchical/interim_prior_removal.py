"""The quadratic approximation of an interim prior, for dividing it out of per-object posteriors."""

import numpy as np


def fit_log_prior_quadratic(
    scores: np.ndarray, log_prior: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a quadratic to each object's log interim prior, by least squares over its posterior draws.

    Dividing a Gaussian posterior by the fitted prior has lower variance than weighting the draws by the
    inverse prior. It is exact for a Gaussian likelihood under a locally quadratic log prior.

    Parameters
    ----------
    scores
        Draws minus their mean, over their standard deviation, shape (objects, draws).
    log_prior
        Log prior density at each draw, shape (objects, draws).
    weights
        Weights of the draws, shape (objects, draws). By default they are equal.

    Returns
    -------
    gradient, precision : ndarray
        The fit is ``constant + gradient * score - precision * score**2 / 2``; each of shape (objects,).
    """
    basis = scores[..., None] ** np.arange(3)
    weighted_basis = (basis if weights is None else basis * weights[..., None]).mT
    _, gradient, curvature = np.linalg.solve(
        weighted_basis @ basis + 1e-9 * np.eye(3), weighted_basis @ log_prior[..., None]
    )[..., 0].T
    return gradient, -2 * curvature
