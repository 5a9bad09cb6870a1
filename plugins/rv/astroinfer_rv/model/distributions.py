"""The distribution of the velocities about their mean: correlated or not, with or without outliers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.sdk import Correlated, Data, Params
from astroinfer_rv.model.kepler import get_array_namespace
from astroinfer_rv.model.noise import (
    build_process,
    compute_covariance,
    compute_white_variance,
    describe_process,
    select_rows,
)
from astroinfer_rv.model.semiseparable import colour, filter_states, whiten

OUTLIER_SCALE = 3.0  # an outlier's standard score is Student's t with 2 degrees of freedom and this scale
_MASKED_VARIANCE_RATIO = 1e6


def build_noise_distribution(params: Params, data: Data, mean: Any) -> Any:
    """Build the distribution of the velocities about `mean`.

    Parameters
    ----------
    params
        Parameter values by base name; per-planet and per-instrument values are 1D arrays.
    data
        The likelihood's row arrays, each with n rows, and its constants.
    mean
        Expected velocities in m/s, shape (n,).

    Returns
    -------
    distribution
        A Gaussian process if `params` has ``gp_amplitude``, Student's t if it has ``dof``, and otherwise a
        normal distribution.
    """
    from numpyro.distributions import Normal, StudentT

    if "gp_quality" in params:
        return _SemiseparableProcess(params, data, mean)
    if "gp_amplitude" in params:
        return Correlated(mean, compute_covariance(params, data))
    scale = get_array_namespace(mean).sqrt(compute_white_variance(params, data))
    if "dof" in params:
        return StudentT(params["dof"], mean, scale, validate_args=False)
    return Normal(mean, scale, validate_args=False)


def compute_score_log_density(params: Params, scores: Any) -> Any:
    """Compute the log density of standardised innovations, in JAX.

    Parameters
    ----------
    params
        With ``dof``, the distribution is Student's t; with ``outlier_fraction``, a normal distribution mixed
        with a heavy-tailed one; and otherwise normal.
    scores
        Of any shape.

    Returns
    -------
    array
        With the shape of `scores`.
    """
    if "dof" in params:
        dof = params["dof"]
        log_normaliser = jax.lax.lgamma((dof + 1) / 2) - jax.lax.lgamma(dof / 2) - jnp.log(np.pi * dof) / 2
        return log_normaliser - (dof + 1) / 2 * jnp.log(1 + scores**2 / dof)
    log_normal = -(scores**2 + np.log(2 * np.pi)) / 2
    if "outlier_fraction" not in params:
        return log_normal
    inlier, outlier = _compute_mixture_densities(params["outlier_fraction"], scores)
    return jnp.where(params["outlier_fraction"] > 0, jnp.log(inlier + outlier), log_normal)


def compute_inlier_weights(params: Params, scores: Any) -> Any:
    """Return the factor, at most 1, by which each of `scores` is downweighted as a possible outlier."""
    if "dof" in params:
        return get_array_namespace(scores).minimum((params["dof"] + 1) / (params["dof"] + scores**2), 1)
    if "outlier_fraction" not in params:
        return 1 + 0 * scores
    inlier, outlier = _compute_mixture_densities(params["outlier_fraction"], scores)
    return (inlier + outlier * 3 / (2 * OUTLIER_SCALE**2 + scores**2)) / (inlier + outlier)


def _compute_mixture_densities(fraction: Any, scores: Any) -> tuple[Any, Any]:
    xp = get_array_namespace(fraction, scores)
    inlier = (1 - fraction) / np.sqrt(2 * np.pi) * xp.exp(-xp.minimum(scores**2 / 2, 600))
    base = 2 + scores**2 / OUTLIER_SCALE**2
    return inlier, fraction / (OUTLIER_SCALE * base * xp.sqrt(base))


class _SemiseparableProcess(Correlated):
    """Velocities whose standardised innovations are independent. Only `covariance` costs more than O(n)."""

    def __init__(self, params: Params, data: Data, mean: Any) -> None:
        self.mean, self.params, self.data = mean, params, data
        self.order = jnp.lexsort((data["time"], data["weight"] == 0))  # padding rows sort last
        self.inverse_order = jnp.argsort(self.order)
        self.rows = select_rows(data, self.order)
        self.term, self.variance = build_process(params, self.rows)

    @property
    def covariance(self) -> Any:
        """The dense covariance, in which a row that is masked as a spike has no weight."""
        masked_variance = self._compute_masked_variance()[self.inverse_order]
        return compute_covariance(self.params, self.data) + jnp.diag(masked_variance)

    def log_prob(self, observed: Any) -> Any:
        residual = (observed - self.mean)[self.order, None]
        scores, deviations = whiten(self.term, self.variance, residual, self.rows.get("gain_mask"))
        return (compute_score_log_density(self.params, scores[:, 0]) - jnp.log(deviations))[
            self.inverse_order
        ]

    def given_the_rest(self, observed: Any, present: Any) -> Any:
        """Compute leave-one-out log densities, from the derivatives of the Gaussian log-likelihood."""

        def compute_log_likelihood(residual: Any, variance: Any) -> Any:
            scores, deviations = whiten(self.term, variance, residual[:, None])
            return -jnp.where(present[self.order], scores[:, 0] ** 2 / 2 + jnp.log(deviations), 0).sum()

        masked_variance = self._compute_masked_variance()
        slope, variance_slope = jax.grad(compute_log_likelihood, (0, 1))(
            (observed - self.mean)[self.order], self.variance + masked_variance
        )
        precision = jnp.where(present[self.order], slope**2 - 2 * variance_slope, 1e-100)
        deviation = jnp.sqrt(1 / precision - masked_variance)
        log_densities = compute_score_log_density(self.params, slope / precision / deviation)
        return (log_densities - jnp.log(deviation))[self.inverse_order]

    def sample(self, key: Any) -> Any:
        normal_key, tail_key = jax.random.split(key)
        scores = jax.random.normal(normal_key, self.variance.shape)
        if "dof" in self.params:
            scores = jax.random.t(normal_key, self.params["dof"], scores.shape)
        elif "outlier_fraction" in self.params:
            choice, level = jax.random.uniform(tail_key, (2, len(scores)), minval=1e-12)
            outliers = OUTLIER_SCALE * (2 * level - 1) / jnp.sqrt(2 * level * (1 - level))
            scores = jnp.where(choice < self.params["outlier_fraction"], outliers, scores)
        noise = colour(self.term, self.variance, scores[:, None], self.rows.get("gain_mask"))
        return self.mean + noise[self.inverse_order, 0]

    def compute_final_state(self, observed: Any) -> Any:
        """Return a vector of the last time, and the conditional mean and explained covariance there."""
        is_present = self.data["weight"][self.order] > 0
        term = self.term._replace(decay=jnp.where(is_present[:, None], self.term.decay, 1))
        mask = is_present * self.rows.get("gain_mask", 1.0)
        mean, explained = filter_states(term, self.variance, (observed - self.mean)[self.order], mask)
        return jnp.concatenate([self.rows["time"].max(keepdims=True), mean, explained.ravel()])

    def forecast(self, state: Any, is_joint: bool) -> tuple[Any, Any]:
        """Return the mean, and the covariance or only the variance, of rows that follow `state`."""
        (term, variance), time = build_process(self.params, self.data), self.data["time"]
        damping = describe_process(self.params)[0].damping
        decay = jnp.exp(-damping * (time - state[0])[:, None])
        if "gp_harmonic" in self.params:  # the last state ends with its night
            night, last_night = (jnp.floor(t - self.data["night_boundary"]) for t in (time, state[0]))
            decay = decay.at[:, -1].set(night == last_night)
        loadings, explained = term.left * decay, state[1 + len(damping) :].reshape(len(damping), -1)
        mean, projected = self.mean + loadings @ state[1 : 1 + len(damping)], loadings @ explained
        if is_joint:
            return mean, compute_covariance(self.params, self.data) - projected @ loadings.T
        return mean, variance + (term.left * term.right - projected * loadings).sum(axis=1)

    def _compute_masked_variance(self) -> Any:
        return _MASKED_VARIANCE_RATIO * (1 - self.rows.get("gain_mask", 1.0)) * self.variance
