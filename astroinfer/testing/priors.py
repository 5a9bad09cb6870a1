"""Checks that priors integrate to one, both as declared and in unconstrained coordinates."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.model.posterior import Posterior, PosteriorSpec
from astroinfer.model.priors import Prior
from astroinfer.testing.trial import MAX_Z_SCORE, CheckFailedError, NotApplicableError, Trial, compute_z_score

_DRAW_COUNT = 256
_PROBABILITIES = 1 / (1 + np.exp(np.linspace(9, -9, 129)))


def check_normalisation(trial: Trial) -> str:
    """Integrate each prior, and compare the charts' density with the priors times the Jacobian."""
    parameters = trial.registry.resolve_priors(trial.problem)
    free = {item.prior: item.name for item in parameters if item.free}
    if not free:
        raise NotApplicableError("the model's kernel keeps its priors to itself; only recovery tests them")
    for prior, name in free.items():
        if not abs((integral := _integrate_prior(prior)) - 1) < 1e-3:
            raise CheckFailedError(f"the prior of {name}, {prior}, integrates to {integral:.4g}")
    message = f"{sum(item.free for item in parameters)} priors integrate to 1"
    if trial.has_likelihood and trial.posterior.space.charts:
        _check_charts(trial.posterior, trial.rng())
        message += ", and the charts keep their density"
    return message


def _integrate_prior(prior: Prior) -> float:
    """Integrate the density by Gauss-Legendre between quantiles, and add the two tail probabilities."""
    prior = prior.slab
    edges, (nodes, weights) = prior.quantile(_PROBABILITIES), np.polynomial.legendre.leggauss(8)
    half_widths = np.diff(edges)[:, None] / 2
    density = np.exp(prior.log_density((edges[:-1, None] + half_widths * (nodes + 1)).ravel()))
    return float(density @ (half_widths * weights).ravel() + 2 * _PROBABILITIES[0])


def _check_charts(posterior: Posterior, rng: np.random.Generator) -> None:
    """Check that priors times Jacobian over the charts' density is one, at prior draws.

    A periodic chart may map several values to one point. The ratio is then the relative weight of the
    value that it returns, so its mean is the probability that a draw survives the round trip.
    """
    priors = {item.name: item.prior for item in posterior.parameters if item.free}
    draws = {name: prior.slab.sample(rng, _DRAW_COUNT) for name, prior in priors.items()}
    z = posterior.coordinates(draws)
    values, log_jacobian, actual = map(np.asarray, posterior.program(_transform_points, z)(z))
    expected, is_recovered = log_jacobian, np.ones(_DRAW_COUNT, dtype=bool)
    for name, x in zip(posterior.space.coordinates, values.T, strict=True):
        prior = priors[name]
        expected = expected + np.where((x >= prior.low) & (x <= prior.high), prior.log_density(x), -np.inf)
        is_recovered &= np.isclose(x, draws[name], rtol=1e-12, atol=1e-6 * prior.spread[1])
    ratio, is_periodic = np.exp(expected - actual), posterior.space.angles.any()
    residuals, charts = (
        ratio - is_recovered,
        ", ".join({type(item).__name__: 0 for item in posterior.space.charts}),
    )
    if not is_periodic and is_recovered.mean() < 0.98:
        raise CheckFailedError(f"in the charts ({charts}), forward does not undo inverse")
    if not (
        np.mean(np.abs(residuals) < 1e-5) > 0.98
        or (is_periodic and abs(compute_z_score(residuals)) < MAX_Z_SCORE)
    ):
        raise CheckFailedError(
            f"the density of the charts ({charts}) is not the priors' times the Jacobian: its log is "
            f"typically off by {np.median(np.abs(actual - expected)):.3g}"
        )


def _transform_points(spec: PosteriorSpec, arguments: Mapping[str, Any], points: Any) -> tuple[Any, Any, Any]:
    """Return the free parameter values, log Jacobian and log prior density at each of `points`."""
    space = spec.space
    indices = np.array([space.flat_names.index(name) for name in space.coordinates])

    def compute_free_values(z: Any) -> tuple[Any, tuple[Any, Any]]:
        params, terms = space.forward(z, arguments["numbers"], arguments["data"])
        values = space.flatten(params)[indices]
        return values, (values, terms.sum())

    jacobians, (values, densities) = jax.vmap(jax.jacfwd(compute_free_values, has_aux=True))(points)
    return values, jnp.linalg.slogdet(jacobians)[1], densities
