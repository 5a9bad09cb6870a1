"""Automatic differentiation variational inference (Kucukelbir et al. 2017), with BlackJAX's steps."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.inference import minibatch
from astroinfer.inference.convergence import StoppingCriteria
from astroinfer.inference.importance.laplace import correct_gaussian
from astroinfer.inference.sampler import SamplerResult, draw_key_data, wrap_key_data
from astroinfer.inference.target import Target, compute_log_target
from astroinfer.model.posterior import PosteriorSpec
from astroinfer.model.whole_data import WholeDataLikelihood

_STEP_COUNT = 600
_DRAWS_PER_STEP = 8  # for each step's gradient


def sample_advi(
    target: Target, criteria: StoppingCriteria, rng: np.random.Generator, full_rank: bool = True
) -> SamplerResult:
    """Fit a Gaussian by ADVI from Laplace's approximation, and correct it by importance sampling.

    Minibatches are used from `minibatch.MIN_ROWS` rows.

    Parameters
    ----------
    target
        The density to sample: the posterior restricted to one mode.
    criteria
        The target ESS and the budget.
    rng
        The random generator.
    full_rank
        Whether the covariance is dense. Otherwise it is diagonal (mean-field).

    Returns
    -------
    SamplerResult
        The draws, their diagnostics and any failure reason.
    """
    likelihood, origin, scale = target.posterior.likelihood, target.mode.position, target.mode.scale
    if not full_rank:
        scale = np.diag(1 / np.linalg.norm(np.linalg.inv(scale), axis=0))
    use_minibatches = len(likelihood) >= minibatch.MIN_ROWS and not isinstance(
        likelihood, WholeDataLikelihood
    )
    inputs = (
        origin,
        scale,
        minibatch.compute_taylor_expansion(target) if use_minibatches else {},
        draw_key_data(rng),
    )
    criteria.progress("Optimising", 0.0)
    static = (full_rank, tuple(likelihood.rows), max(100, round(_STEP_COUNT * criteria.budget)))
    shift, cholesky = jax.device_get(target.program(_fit_gaussian, *inputs, static=static)(*inputs))
    name = "vi" if full_rank else "vi-meanfield"
    result = correct_gaussian(name, target, origin + scale @ shift, scale @ cholesky, criteria, rng)
    if "elbo" not in result.details:
        return result
    minibatch_clause = f", in minibatches of {minibatch.BATCH_SIZE} rows," if use_minibatches else ""
    note = (
        "The fitted Gaussian{} has an ELBO of {elbo:.2f} ± {elbo_error:.2f} and a Pareto k of {pareto_k:.2f}."
    )
    return replace(result, notes=(note.format(minibatch_clause, **result.details),))


def _fit_gaussian(
    static: tuple[PosteriorSpec, Any],
    arguments: Mapping[str, Any],
    region: Any,
    origin: Any,
    scale: Any,
    expansion: Any,
    key: Any,
) -> tuple[Any, Any]:
    import optax
    from blackjax.vi import fullrank_vi, meanfield_vi

    spec, (full_rank, columns, step_count) = static
    algorithm: Any = fullrank_vi if full_rank else meanfield_vi
    d, adam = len(origin), optax.adam(optax.cosine_decay_schedule(0.05, step_count))
    optimiser = optax.chain(optax.zero_nans(), optax.clip(10.0), adam)

    def run_step(state: Any, key: Any) -> tuple[Any, None]:
        keys = jax.random.split(key)

        def compute_log_density(u: Any) -> Any:
            if not expansion:
                return compute_log_target(spec, arguments, region, origin + scale @ u)
            batch = minibatch.take_rows(
                arguments,
                columns,
                jax.random.randint(keys[0], (minibatch.BATCH_SIZE,), 0, expansion["count"]),
            )
            return minibatch.estimate_log_target(
                spec, arguments, region, expansion, batch, origin + scale @ u
            )[0]

        return algorithm.step(keys[1], state, compute_log_density, optimiser, _DRAWS_PER_STEP)[0], None

    state = algorithm.init(jnp.zeros(d), optimiser)
    state = state if full_rank else state._replace(rho=jnp.zeros(d))
    mean, scale_parameters, _ = jax.lax.scan(
        run_step, state, jax.random.split(wrap_key_data(key), step_count)
    )[0]
    cholesky = jnp.diag(jnp.exp(scale_parameters[:d]))
    return mean, cholesky.at[np.tril_indices(d, -1)].set(scale_parameters[d:]) if full_rank else cholesky
