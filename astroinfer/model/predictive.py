"""Pointwise log-likelihoods and posterior predictive simulation over many parameter draws."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import jax
import numpy as np

from astroinfer.model.hierarchical.censoring import get_limit_side
from astroinfer.model.hierarchical.latent_conditional import LatentConditional
from astroinfer.model.hierarchical.level_distribution import LevelDistribution
from astroinfer.model.likelihood import Data, Likelihood, Params
from astroinfer.model.names import by_base
from astroinfer.model.posterior import Posterior, PosteriorSpec
from astroinfer.runtime.compilation import compiled, pad
from astroinfer.runtime.splitmix import wrap_splitmix_key

Draws = Mapping[str, np.ndarray]
_BATCH_ELEMENTS = 2**17  # draws times rows, computed at once
_SYMMETRIC_FAMILIES = ("Normal", "StudentT", "Cauchy", "Laplace", "Logistic")


def compute_pointwise_log_likelihood(posterior: Posterior, draws: Draws) -> np.ndarray:
    """Compute the log-likelihood of each row at each draw.

    Parameters
    ----------
    posterior
        The model and its data.
    draws
        A vector of draws for each parameter name.

    Returns
    -------
    ndarray
        Shape (draws, rows).
    """
    return _map_draws(_compute_terms, posterior, draws, np.random.default_rng(0))


def simulate_replicates(posterior: Posterior, draws: Draws, rng: np.random.Generator) -> np.ndarray:
    """Simulate one data set at each draw.

    Parameters
    ----------
    posterior
        The model and its data.
    draws
        A vector of draws for each parameter name.
    rng
        The random generator.

    Returns
    -------
    ndarray
        Shape (draws, rows, ...).
    """
    if (integral := posterior.likelihood.integral) and integral.replicate:
        rows = np.column_stack([draws[name] for name in posterior.space.names])
        parameter_sets = (
            by_base(dict(zip(posterior.space.names, row, strict=True)), np.array) for row in rows
        )
        return np.array([integral.replicate(params, rng) for params in parameter_sets])
    return _map_draws(_simulate_batch, posterior, draws, rng)


def simulate_with_noise_scales(
    likelihood: Likelihood, draws: Draws, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Simulate one data set at each draw, with one small program that needs neither priors nor quadrature.

    Parameters
    ----------
    likelihood
        The model's likelihood.
    draws
        A vector of draws for each parameter name.
    rng
        The random generator.

    Returns
    -------
    replicates : ndarray
        Shape (draws, rows, ...).
    noise_scales : ndarray
        The scale of each measurement about its true value, in its unit and of the same shape. NaN unless the
        measurement's distribution is a symmetric location-scale family, or a mixture of them. −∞ for an
        upper limit, and +∞ for a lower one.
    """
    params = [
        by_base({name: np.float64(x) for name, x in zip(draws, row, strict=True)}, np.array)
        for row in zip(*draws.values(), strict=True)
    ]
    if likelihood.integral and likelihood.integral.replicate:
        replicates = np.array([likelihood.integral.replicate(values, rng) for values in params])
        return replicates, np.full(replicates.shape, np.nan)
    data, keys = (
        jax.device_put(likelihood.padded()),
        rng.integers(2**32, size=(len(params), 2), dtype=np.uint32),
    )

    def compile_simulator(wrap_key: Callable[[Any], Any]) -> Callable[..., Any]:
        static = (likelihood.outcome, likelihood.observed, wrap_key)
        return compiled(
            _simulate_with_scales, static, params[0], data, keys[0], portable=likelihood.portability
        )

    try:
        program = compile_simulator(wrap_splitmix_key)
    except NotImplementedError:  # JAX's Poisson sampler accepts only Threefry keys
        program = compile_simulator(_wrap_threefry_key)
    results = np.array([program(values, data, key) for values, key in zip(params, keys, strict=True)])
    return results[:, 0, : len(likelihood)], results[:, 1, : len(likelihood)]


def _simulate_with_scales(static: tuple[Any, str, Any], params: Params, data: Data, key: Any) -> Any:
    """Return one simulated data set and its noise scales, stacked."""
    outcome, observed, wrap_key = static
    distribution, shape = outcome(params, data), data[observed].shape
    key = wrap_key(key)
    if not (levels := getattr(outcome, "levels", None)):
        scales = jax.numpy.broadcast_to(_get_noise_scale(distribution), shape)
        return jax.numpy.stack([LevelDistribution(distribution, shape).sample(key), scales])

    def get_object_scales(row: Data, x: Any) -> Any:
        measurement = (
            LatentConditional(levels, params, row).measurement(x)
            if levels.true
            else LevelDistribution(levels.marginal(params, row), shape[1:])
        )
        return measurement.broadcast_members([_get_noise_scale(member) for member in measurement.members])

    latent_values, replicate = distribution.sample_objects(key)
    return jax.numpy.stack([replicate, outcome.map_objects(get_object_scales, data, latent_values)])


def _wrap_threefry_key(key_data: Any) -> Any:
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


def _get_noise_scale(distribution: Any) -> Any:
    """Return the scale of a symmetric distribution, or of a mixture's narrowest component; otherwise NaN."""
    if side := get_limit_side(distribution):
        return jax.numpy.where(distribution.censored, side * np.inf, np.nan)
    if components := getattr(distribution, "component_distributions", None):
        return reduce(jax.numpy.minimum, map(_get_noise_scale, components))
    return distribution.scale if type(distribution).__name__ in _SYMMETRIC_FAMILIES else np.nan


def _map_draws(
    function: Callable[..., Any], posterior: Posterior, draws: Draws, rng: np.random.Generator
) -> Any:
    """Compile `function`, and apply it to `draws` in batches."""
    values = np.column_stack([draws[name] for name in posterior.space.names])
    batch_size = max(1, min(256, _BATCH_ELEMENTS // len(posterior.arguments["data"]["weight"])))
    if not posterior.likelihood.levels:  # an outcome that sums many terms for each row holds them all
        batch_size = max(1, min(batch_size, 8 * _BATCH_ELEMENTS // posterior.likelihood.cost))
    program = posterior.program(
        function, pad(values[:batch_size], batch_size), np.zeros((batch_size, 2), np.uint32)
    )
    for start in range(0, len(values), batch_size):
        batch, keys = (
            values[start : start + batch_size],
            rng.integers(2**32, size=(batch_size, 2), dtype=np.uint32),
        )
        batch_result = np.asarray(program(pad(batch, batch_size), keys))[
            : len(batch), : len(posterior.likelihood)
        ]
        if not start:
            results = np.empty((len(values), *batch_result.shape[1:]), batch_result.dtype)
        results[start : start + batch_size] = batch_result
    return results


def _unflatten_params(spec: PosteriorSpec, row: Any) -> dict[str, Any]:
    """Convert a vector of values to parameters by base name."""
    return by_base(dict(zip(spec.space.names, row, strict=True)), jax.numpy.stack)


def _compute_terms(spec: PosteriorSpec, arguments: Mapping[str, Any], values: Any, keys: Any) -> Any:
    """Compute the pointwise log-likelihood for each row of `values`."""
    return jax.vmap(
        lambda row: spec.compute_log_likelihood_terms(_unflatten_params(spec, row), arguments["data"])
    )(values)


def _simulate_batch(spec: PosteriorSpec, arguments: Mapping[str, Any], values: Any, keys: Any) -> Any:
    """Simulate a data set for each row of `values`."""

    def simulate_dataset(row: Any, key: Any) -> Any:
        data = arguments["data"]
        outcome = spec.outcome(_unflatten_params(spec, row), data)
        shape = data[spec.observed].shape
        if hasattr(outcome, "expand"):
            outcome = outcome.expand(shape[: len(shape) - len(outcome.event_shape)])
        return outcome.sample(_wrap_threefry_key(key))

    return jax.vmap(simulate_dataset)(values, keys)
