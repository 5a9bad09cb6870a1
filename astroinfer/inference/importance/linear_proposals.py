"""Proposals from many small linear Gaussian models at once. The models are on the last axis of each array.

The variates are logistic, whose tails are heavier than the normal's, and so bound the importance weights.
"""

import math

import numpy as np

LOGISTIC_SCALE = 0.6
"""The logistic distribution of this scale approximates a unit normal."""


def factor_gram_matrices(design: np.ndarray, latent_count: int) -> np.ndarray:
    """Integrate unit normal latent variables out of weighted least-squares problems.

    Parameters
    ----------
    design
        Shape (columns, measurements, models), divided by the errors. The latent variables' columns are first.
    latent_count
        The number of latent variables.

    Returns
    -------
    numpy.ndarray
        Shape (columns, columns, models), of which only the lower triangle is set. The latent variables'
        columns are those of the Cholesky factor of the Gram matrix plus their prior precision. The remaining
        block is the Gram matrix of the other columns, with the latent variables integrated out.
    """
    factor = np.empty((len(design), len(design), design.shape[2]), design.dtype)
    for i in range(len(design)):
        column, rank = np.einsum("jn,ajn->an", design[i], design[i:], out=factor[i:, i]), min(i, latent_count)
        if rank:
            column -= np.einsum("kn,akn->an", factor[i, :rank], factor[i:, :rank])
        if i < latent_count:
            column[0] = np.sqrt(1 + np.maximum(column[0], 0))
            column[1:] /= column[0]
    return factor


def solve_transposed(factor: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Solve Lᵀ x = `values` in place, for the lower triangles L of `factor`.

    Parameters
    ----------
    factor
        From `factor_gram_matrices`.
    values
        Shape (latent variables, models).
    """
    for i in reversed(range(len(values))):
        values[i] /= factor[i, i]
        values[:i] -= factor[i, :i] * values[i]
    return values


def draw_logistic(rng: np.random.Generator, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Draw logistic approximations to unit normals, in single precision.

    Parameters
    ----------
    rng
        The random generator.
    shape
        The numbers of variables and of draws.

    Returns
    -------
    draws, log_density : numpy.ndarray
        The density is the joint one of the variables, shape (draws,).
    """
    uniform = np.maximum(rng.random(shape, np.float32), 2**-25)
    log_lower, log_upper = np.log(uniform), np.log(1 - uniform)
    log_density = (log_lower + log_upper).sum(axis=0) - shape[0] * math.log(LOGISTIC_SCALE)
    return LOGISTIC_SCALE * (log_lower - log_upper), log_density


def draw_truncated_logistic(
    rng: np.random.Generator, mean: np.ndarray, sd: np.ndarray, limits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Draw from logistic approximations to truncated normals.

    Parameters
    ----------
    rng
        The random generator.
    mean, sd
        Of the normals before truncation, shape (draws,).
    limits
        The lower and upper limit.

    Returns
    -------
    draws, log_density : numpy.ndarray
        Shape (draws,).
    """
    low, high = limits
    # Far beyond a limit, a normal's tail is steeper than the logistic's.
    scale = LOGISTIC_SCALE * sd / np.maximum(1, 0.4 * np.maximum(low - mean, mean - high) / sd)
    mean = np.minimum(np.maximum(mean, low - 3 * scale), high + 3 * scale)
    cdf_low, cdf_high = (1 / (1 + np.exp(np.minimum((mean - limit) / scale, 30))) for limit in limits)
    quantile = cdf_low + np.maximum(rng.random(len(mean), np.float32), 2**-25) * (cdf_high - cdf_low)
    draws = np.minimum(np.maximum(mean + scale * np.log(quantile / (1 - quantile)), low), high)
    return draws, np.log(quantile * (1 - quantile) / (scale * (cdf_high - cdf_low)) + 1e-20)
