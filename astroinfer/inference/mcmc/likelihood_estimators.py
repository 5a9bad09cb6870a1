"""Stochastic estimators of a posterior's density, for pseudo-marginal and noisy MCMC.

An estimate is a compiled function of the coordinates and of auxiliary variables. The first axis of each
auxiliary array indexes independent units, so redrawing only some units correlates two estimates.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.inference.target import Target, compute_log_partition
from astroinfer.model import small_linalg
from astroinfer.model.hierarchical import peaks
from astroinfer.model.hierarchical.latent_conditional import LatentConditional
from astroinfer.model.names import by_base
from astroinfer.model.posterior import Posterior, PosteriorSpec
from astroinfer.runtime.compilation import bucket

Auxiliary = dict[str, np.ndarray]
MAX_EVALUATIONS = 4_000_000  # evaluations of the model in one estimate
_MEAN_FACTOR_COUNT, _UNIT_COUNT, _PILOT_UNITS = 48, 160, 56  # Poisson(48) exceeds 104 with probability 10⁻¹²
_DOF = 5
_POOL_FACTOR, _REUSE_FACTOR, _BATCH_SIZE = 64, 16, 2**15


class Estimator(Protocol):
    """A stochastic estimator of the posterior density.

    Attributes
    ----------
    unit_count
        The number of independent units of auxiliary variables.
    block_count
        A proposal redraws ``unit_count // block_count`` units.
    min_size
        The initial number of draws in a unit.
    function
        The traceable function that returns the estimate's log magnitude and sign.
    """

    unit_count: int
    block_count: int
    min_size: int
    function: Callable[..., Any]

    def draw_auxiliary(self, unit_count: int, size: int) -> Auxiliary:
        """Draw auxiliary variables for `unit_count` units of `size` draws each."""


def check_estimator_support(posterior: Posterior) -> str:
    """Check that the likelihood has an integral that can be estimated.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.

    Returns
    -------
    str
        Why it has none; empty if it has one.
    """
    likelihood = posterior.likelihood
    if likelihood.survey_integral:
        mixture_reason = "its likelihood is a mixture, and so no power of the selection's integral. Use auto"
        return "" if likelihood.survey_integral.source else mixture_reason
    if likelihood.levels and likelihood.levels.measurement:
        return ""
    return "it estimates a survey's normaliser or each object's integral, and this fit has neither. Use auto"


def create_estimator(target: Target, rng: np.random.Generator, unbiased: bool) -> Estimator:
    """Create the estimator of the selection normaliser if there is one, or else of the objects' integrals.

    Parameters
    ----------
    target
        The density to sample: the posterior restricted to one mode.
    rng
        The random generator.
    unbiased
        Whether the estimate must be unbiased. A biased normaliser estimate is cheaper.

    Returns
    -------
    Estimator
        The estimator.
    """
    if target.posterior.likelihood.survey_integral:
        return _NormaliserEstimator(target, rng, unbiased)
    return _LatentIntegralEstimator(target, rng)


class _NormaliserEstimator:
    """Z(θ) / Z(θ₀) is the mean of ρ(x | θ) / ρ(x | θ₀) over objects drawn at the mode, θ₀."""

    block_count = 32

    def __init__(self, target: Target, rng: np.random.Generator, unbiased: bool) -> None:
        posterior, self.rng = target.posterior, rng
        self.object_count, self.unit_count = len(posterior.likelihood), _UNIT_COUNT if unbiased else 1
        self.function: Callable[..., Any] = (
            _compute_poisson_estimate if unbiased else _compute_plug_in_estimate
        )
        self.min_size = bucket(self.object_count) // 8 if unbiased else 4 * bucket(self.object_count)
        values = posterior.evaluate(target.mode.position[None]).values[0]
        integral = posterior.likelihood.survey_integral
        assert integral and integral.source  # guaranteed by check_estimator_support
        self.source = integral.source(by_base(posterior.named(values), np.array), rng)
        self.reference_log_density = lambda points: posterior.program(
            _compute_population_log_density, values, points
        )(values, points)
        self.pool, self.remaining, self.unbiased = np.zeros((0, 0)), 0, unbiased

    def draw_auxiliary(self, unit_count: int, size: int) -> Auxiliary:
        objects = self._take_from_pool(unit_count * size).reshape(unit_count, size, -1).transpose(0, 2, 1)
        # The gamma and Poisson variables are sums of one term per unit, so they can be partly redrawn.
        return {
            "objects": np.ascontiguousarray(objects),
            "gamma": self.rng.gamma(self.object_count / self.unit_count, size=unit_count),
            "poisson": self.rng.poisson(_MEAN_FACTOR_COUNT / self.unit_count, size=unit_count).astype(float),
        }

    def _take_from_pool(self, count: int) -> np.ndarray:
        """Return `count` rows, each a point followed by ln (weight / ρ(x | θ₀))."""
        if self.remaining < count or (
            not self.unbiased and 2 * len(self.pool) < min(_POOL_FACTOR * count, MAX_EVALUATIONS)
        ):
            pool_size = 8 * count if self.unbiased else _POOL_FACTOR * count
            pool_size = max(min(pool_size, MAX_EVALUATIONS), count)
            batches = [self.source(_BATCH_SIZE) for _ in range(math.ceil(pool_size / _BATCH_SIZE))]
            self.pool = np.hstack(
                [[*x, np.log(weights) - self.reference_log_density(x)] for x, weights in batches]
            ).T
            self.remaining = len(self.pool) * (1 if self.unbiased else _REUSE_FACTOR)
        self.remaining -= count
        # The noisy chain needs far more draws, so it reuses a larger pool that is periodically redrawn.
        start = self.remaining if self.unbiased else self.rng.integers(len(self.pool) - count + 1)
        return self.pool[start : start + count]


class _LatentIntegralEstimator:
    """Estimates each object's integral by importance sampling, from a Student t at its fitted Gaussian."""

    block_count = 4

    def __init__(self, target: Target, rng: np.random.Generator) -> None:
        posterior, self.rng = target.posterior, rng
        self.unit_count, self.min_size = len(posterior.arguments["data"]["weight"]), 4
        self.function: Callable[..., Any] = _compute_importance_estimate
        self.d = len(posterior.likelihood.levels.true)

    def draw_auxiliary(self, unit_count: int, size: int) -> Auxiliary:
        d, nu = self.d, _DOF
        offsets = self.rng.normal(size=(unit_count, size, d)) / np.sqrt(
            self.rng.chisquare(nu, (unit_count, size, 1)) / nu
        )
        log_normaliser = math.lgamma((nu + d) / 2) - math.lgamma(nu / 2) - d / 2 * math.log(nu * math.pi)
        return {
            "offsets": offsets,
            "log_q": log_normaliser - (nu + d) / 2 * np.log1p((offsets**2).sum(axis=-1) / nu),
        }


def _compute_population_log_density(
    spec: PosteriorSpec, arguments: Mapping[str, Any], values: Any, points: Any
) -> Any:
    params = by_base(dict(zip(spec.space.flat_names, values, strict=True)), jnp.stack)
    outcome: Any = spec.outcome
    return outcome.model.log_density(params, arguments["data"], points)


def _compute_unnormalised_terms(
    spec: PosteriorSpec, arguments: Any, region: Any, z: Any, objects: Any
) -> tuple[Any, Any]:
    """Return ln (density × Z^N), and the single-object estimates of Z, shape (units, size)."""
    outcome: Any = spec.outcome
    data = arguments["data"]
    params, log_prior = spec.space.forward(z, arguments["numbers"], data)
    # Where objects with different errors have different normalisers, their ratios come from quadrature.
    log_integrals = (
        outcome.log_integrals(params, data) if len(data["selection_weights"]) > 1 else jnp.zeros(1)
    )
    log_normalisers = outcome.model.log_normalisers(params, data, log_integrals - log_integrals[0])
    terms = outcome.model.terms(params, data, data[spec.observed], log_normalisers)
    points = objects[:, :-1].transpose(1, 0, 2)
    ratios = jnp.exp(outcome.model.log_density(params, data, points) + objects[:, -1])
    return log_prior.sum() + compute_log_partition(z, region) + terms @ data["weight"], ratios


def _compute_plug_in_estimate(
    spec: PosteriorSpec, arguments: Any, region: Any, z: Any, auxiliary: Any
) -> Any:
    """Return the log magnitude and sign of the estimate with 1 / Ẑ^N, which is biased."""
    log_density, ratios = _compute_unnormalised_terms(spec, arguments, region, z, auxiliary["objects"])
    return jnp.array([log_density - arguments["data"]["weight"].sum() * jnp.log(ratios.mean()), 1.0])


def _compute_poisson_estimate(
    spec: PosteriorSpec, arguments: Any, region: Any, z: Any, auxiliary: Any
) -> Any:
    """Return the log magnitude and sign of an unbiased estimate, with Z^-N from a Poisson estimator.

    For any pilot value P, Z^-N = P^-N E exp(−G (Z/P − 1)) with G from Gamma(N). And exp(x) is the mean of
    the product of Poisson(λ) factors 1 + x̂/λ, with independent unbiased x̂ (Lyne et al. 2015).
    """
    log_density, ratios = _compute_unnormalised_terms(spec, arguments, region, z, auxiliary["objects"])
    means = ratios @ jnp.full(ratios.shape[1], 1 / ratios.shape[1])
    pilot = means[:_PILOT_UNITS].mean()
    factors = 1 - auxiliary["gamma"].sum() * (means[_PILOT_UNITS:] / pilot - 1) / _MEAN_FACTOR_COUNT
    factors = jnp.where(np.arange(_UNIT_COUNT - _PILOT_UNITS) < auxiliary["poisson"].sum(), factors, 1.0)
    log_magnitude = (
        log_density - arguments["data"]["weight"].sum() * jnp.log(pilot) + jnp.log(jnp.abs(factors)).sum()
    )
    return jnp.array([log_magnitude, jnp.sign(factors).prod()])


def _compute_importance_estimate(
    spec: PosteriorSpec, arguments: Any, region: Any, z: Any, auxiliary: Any
) -> Any:
    """Return the log and sign of the product of the objects' independent, unbiased integral estimates."""
    marginal: Any = spec.outcome
    data = arguments["data"]
    params, log_prior = spec.space.forward(z, arguments["numbers"], data)

    def compute_object_term(row: Any, offsets: Any, log_q: Any) -> Any:
        conditional = LatentConditional(marginal.levels, params, row)
        if marginal.is_multimodal:
            log_weights = peaks.compute_nodes(
                conditional, conditional, marginal.search, offsets, -log_q - np.log(len(log_q))
            )[1]
            return jax.nn.logsumexp(log_weights) - marginal.log_normaliser(params, row)
        frame = conditional.approximate_posterior()
        log_weights = jax.vmap(conditional.log_joint)(frame.transform_offsets(offsets)) - log_q
        log_weights = jnp.where(
            ((offsets**2).sum(axis=1) > 64) & jnp.isnan(log_weights), -jnp.inf, log_weights
        )  # overflow
        log_integral = jax.nn.logsumexp(log_weights) - np.log(len(log_q)) + small_linalg.log_det(frame.scale)
        return log_integral - marginal.log_normaliser(params, row)

    terms = marginal.map_objects(
        compute_object_term, data, auxiliary["offsets"], auxiliary["log_q"], width=auxiliary["log_q"].shape[1]
    )
    total = jnp.where(data["weight"] > 0, terms, 0.0) @ data["weight"]
    return jnp.array([log_prior.sum() + compute_log_partition(z, region) + total, 1.0])
