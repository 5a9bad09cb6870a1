"""Blocked Gibbs sampling of a Dirichlet-process Gaussian mixture, for points with measurement errors.

The process is approximated by K components with Dirichlet(α/K) weights (Ishwaran & Zarepour 2002), whose
labels are exchangeable, so the chain need not mix over their order. In standardised units:

    mean ~ Normal(0, 3²),  precision ~ Wishart(d + 3, I / 2β),  β ~ Exponential(mean 1/2).

The true values are marginalised in every step except the exact draw of the covariances (data
augmentation).
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from astroinfer.inference.mcmc.metropolis import accept_or_reject
from astroinfer.inference.sampler import wrap_key_data
from astroinfer.model import small_linalg

MEAN_PRIOR_SD, WISHART_EXTRA_DOF, BETA_RATE = 3.0, 3, 2.0
CHUNK_SIZE = 64
_MIN_LOG_DENSITY = -500.0


class MixtureState(NamedTuple):
    """The state of a mixture with K components in d dimensions."""

    log_weights: Any  # (K,)
    means: Any  # (K, d)
    covariances: Any  # (K, d, d)
    counts: Any  # (K,), the number of points assigned to each
    concentration_logit: Any  # the logit of the prior CDF at α


def compute_concentration(logit: Any, quantiles: Any) -> Any:
    """Compute the concentration α, in NumPy or JAX.

    Parameters
    ----------
    logit
        The logit of the prior CDF at α, of any shape.
    quantiles
        Evenly spaced quantiles of the prior of α, shape (m,).

    Returns
    -------
    array
        α, with the shape of `logit`.
    """
    xp = logit.__array_namespace__()
    return xp.interp(1 / (1 + xp.exp(-logit)), (xp.arange(len(quantiles)) + 0.5) / len(quantiles), quantiles)


def compute_convolved_log_density(mean: Any, covariance: Any, points: Any, variances: Any) -> tuple[Any, Any]:
    """Compute the log density of measured points under a component convolved with their errors.

    Parameters
    ----------
    mean
        The component's mean, shape (..., d).
    covariance
        Its covariance, shape (..., d, d).
    points
        The measurements, shape (n, d).
    variances
        Their error variances, shape (n, d).

    Returns
    -------
    log_density : array
        Up to a constant, shape (..., n).
    inverse_cholesky : array
        The inverse Cholesky factor of the total covariance, shape (..., n, d, d).
    """
    inverse_cholesky = small_linalg.invert_lower(
        small_linalg.cholesky(covariance + variances[..., None] * np.eye(points.shape[-1]))
    )
    return small_linalg.log_det(inverse_cholesky) - small_linalg.squared_norm(
        small_linalg.matvec(inverse_cholesky, points - mean)
    ) / 2, inverse_cholesky


def compute_responsibilities(state: MixtureState, data: Any) -> Any:
    """Compute each point's unnormalised probability of belonging to each component.

    Parameters
    ----------
    state
        The mixture.
    data
        The padded rows: ``points`` and ``variances``, shape (n, d), and ``weight``, shape (n,).

    Returns
    -------
    array
        Shape (K, n).
    """
    inverse_cholesky = compute_convolved_log_density(
        state.means[:, None], state.covariances[:, None], data["points"], data["variances"]
    )[1]
    squared_distance = small_linalg.squared_norm(
        small_linalg.matvec(inverse_cholesky, data["points"] - state.means[:, None])
    )
    # Logarithms are not vectorised, so they are avoided. The lower bound prevents underflow for outliers.
    densities = jnp.exp(jnp.maximum(state.log_weights[:, None] - squared_distance / 2, _MIN_LOG_DENSITY))
    return densities * math.prod(inverse_cholesky[..., j, j] for j in range(inverse_cholesky.shape[-1]))


def sample_assignments(key: Any, responsibilities: Any) -> Any:
    """Draw a component for each point.

    Parameters
    ----------
    key
        The JAX random key.
    responsibilities
        The result of `compute_responsibilities`, shape (K, n).

    Returns
    -------
    array
        Component indices, shape (n,).
    """
    cumulative = np.tri(len(responsibilities)) @ responsibilities
    is_below = cumulative < jax.random.uniform(key, cumulative.shape[1:]) * cumulative[-1]
    return (np.ones(len(responsibilities)) @ is_below.astype(float)).astype(int)


def sample_true_values(key: Any, state: MixtureState, assignments: Any, data: Any) -> Any:
    """Draw each point's true value exactly, by conditioning a draw from its component on the measurement.

    Parameters
    ----------
    key
        The JAX random key.
    state
        The mixture.
    assignments
        The component index of each point, shape (n,).
    data
        The padded rows: ``points`` and ``variances``, shape (n, d), and ``weight``, shape (n,).

    Returns
    -------
    array
        Shape (n, d).
    """
    covariance, mean, (n, d) = state.covariances[assignments], state.means[assignments], data["points"].shape
    noise = jax.random.normal(key, (2, n, d))
    inverse_cholesky = compute_convolved_log_density(mean, covariance, data["points"], data["variances"])[1]
    prior_draw = mean + small_linalg.matvec(small_linalg.cholesky(covariance), noise[0])
    residual = data["points"] - prior_draw - jnp.sqrt(data["variances"]) * noise[1]
    return prior_draw + small_linalg.matvec(
        covariance, small_linalg.matvec(inverse_cholesky.mT, small_linalg.matvec(inverse_cholesky, residual))
    )


def run_chunk(static: None, data: Any, state: MixtureState | tuple, thinning: Any, key: Any) -> tuple:
    """Advance one chain by `CHUNK_SIZE` recorded states.

    Parameters
    ----------
    static
        Unused; compiled programs take a static argument first.
    data
        The padded rows: ``points`` and ``variances``, shape (n, d), and ``weight``, shape (n,).
    state
        The initial mixture.
    thinning
        The number of Gibbs sweeps between recorded states.
    key
        The raw data of a random key.

    Returns
    -------
    tuple
        The fields of `MixtureState`, each with a leading axis of length `CHUNK_SIZE`.
    """

    def draw_state(state: MixtureState, key: Any) -> tuple[MixtureState, MixtureState]:
        state = jax.lax.fori_loop(
            0, thinning, lambda i, s: _run_gibbs_sweep(jax.random.fold_in(key, i), s, data), state
        )
        return state, state

    return tuple(
        jax.lax.scan(draw_state, MixtureState(*state), jax.random.split(wrap_key_data(key), CHUNK_SIZE))[1]
    )


def _run_gibbs_sweep(key: Any, state: MixtureState, data: Any) -> MixtureState:
    (component_count, d), keys = state.means.shape, jax.random.split(key, 7)
    eye, dof, points, variances = np.eye(d), d + WISHART_EXTRA_DOF, data["points"], data["variances"]
    noise = jax.random.normal(keys[0], (component_count, d + 2, d))
    assignments = sample_assignments(keys[1], compute_responsibilities(state, data))
    indicators = (assignments == np.arange(component_count)[:, None]) * data["weight"]
    counts = indicators @ data["weight"]

    def sum_by_component(values: Any) -> Any:
        return (indicators @ values.reshape(len(values), -1)).reshape(component_count, *values.shape[1:])

    def invert_matrix(matrix: Any) -> Any:
        factor = small_linalg.invert_lower(small_linalg.cholesky(matrix))
        return small_linalg.matmul(factor.mT, factor)

    logit = _update_concentration(keys[2], state.concentration_logit, counts, data["quantiles"])
    gamma_shapes = [
        compute_concentration(logit, data["quantiles"]) / component_count + counts,
        (dof + counts[:, None] - np.arange(d)).ravel() / 2,
        np.array([1 + component_count * dof * d / 2]),
    ]
    log_weights, log_squares, log_beta = jnp.split(
        jax.random.loggamma(keys[3], jnp.concatenate(gamma_shapes)),
        [component_count, component_count + component_count * d],
    )
    traces = jnp.trace(invert_matrix(state.covariances), axis1=1, axis2=2)
    beta = jnp.exp(log_beta[0]) / (BETA_RATE + traces.sum())

    # Also rescale the covariances with the true values marginalised: Gibbs mixes slowly at large errors.
    log_scale = noise[:, -1, 0] * jnp.where(
        noise[0, -2, 0] * noise[1, -2, 0] > 0, 1.0, 3 / jnp.sqrt(counts + 4)
    )
    proposed_covariances = state.covariances * jnp.exp(log_scale)[:, None, None]
    proposed_log_density, current_log_density = (
        compute_convolved_log_density(state.means[assignments], candidate[assignments], points, variances)[0]
        for candidate in (proposed_covariances, state.covariances)
    )
    log_ratio = (
        sum_by_component(proposed_log_density - current_log_density)
        - dof * d / 2 * log_scale
        - beta * traces * jnp.expm1(-log_scale)
    )
    covariances = jax.vmap(accept_or_reject)(
        jax.random.split(keys[4], component_count), log_ratio, proposed_covariances, state.covariances
    )[0]

    precisions = invert_matrix(covariances[assignments] + variances[..., None] * eye)
    factor = small_linalg.invert_lower(
        small_linalg.cholesky(sum_by_component(precisions) + eye / MEAN_PRIOR_SD**2)
    )
    whitened_mean = small_linalg.matvec(factor, sum_by_component(small_linalg.matvec(precisions, points)))
    means = small_linalg.matvec(factor.mT, whitened_mean + jax.random.normal(keys[5], (component_count, d)))

    offsets = (
        sample_true_values(keys[6], state._replace(means=means, covariances=covariances), assignments, data)
        - means[assignments]
    )
    scatter = small_linalg.cholesky(2 * beta * eye + sum_by_component(offsets[:, :, None] * offsets[:, None]))
    bartlett = (
        jnp.tril(noise[:, :d], -1) + jnp.sqrt(2 * jnp.exp(log_squares)).reshape(component_count, d, 1) * eye
    )
    factor = small_linalg.matmul(scatter, small_linalg.invert_lower(bartlett).mT)
    return MixtureState(
        jax.nn.log_softmax(log_weights), means, small_linalg.matmul(factor, factor.mT), counts, logit
    )


def _update_concentration(key: Any, logit: Any, counts: Any, quantiles: Any) -> Any:
    def compute_log_density(logit: Any) -> Any:
        alpha = compute_concentration(logit, quantiles)
        component_terms = gammaln(alpha / len(counts) + counts) - gammaln(alpha / len(counts))
        return (
            component_terms.sum()
            + gammaln(alpha)
            - gammaln(alpha + counts.sum())
            + logit
            - 2 * jax.nn.softplus(logit)
        )

    keys = jax.random.split(key)
    proposal = logit + 2 * jax.random.normal(keys[0])
    return accept_or_reject(
        keys[1], jnp.diff(jax.vmap(compute_log_density)(jnp.stack([logit, proposal])))[0], proposal, logit
    )[0]
