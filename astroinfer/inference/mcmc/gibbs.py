"""Metropolis-within-Gibbs on the population parameters and the true values jointly, without quadrature.

A sweep interweaves two updates of θ (Yu & Meng 2011). The centred update fixes the true values. The
non-centred update fixes their standardised offsets from the Gaussian fitted to p(x | θ, y), so precise
objects barely move while noisy ones follow the population; this mixes for any ratio of errors to spread.
All the true values are then updated in parallel.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.errors import InputError
from astroinfer.inference.convergence import StoppingCriteria
from astroinfer.inference.hierarchical.latent_updates import resample_peaks, update_latent
from astroinfer.inference.mcmc import adaptive_chains, metropolis
from astroinfer.inference.mcmc.adaptive_chains import ChainState, KernelContext, TransitionInfo
from astroinfer.inference.sampler import SamplerResult
from astroinfer.inference.target import Target, compute_log_partition
from astroinfer.model import small_linalg
from astroinfer.model.hierarchical.latent_conditional import GaussianApproximation, LatentConditional


def sample_gibbs(target: Target, criteria: StoppingCriteria, rng: np.random.Generator) -> SamplerResult:
    """Sample by Metropolis-within-Gibbs, with each true value initialised at its fitted centre.

    Parameters
    ----------
    target
        The density to sample: the posterior restricted to one mode.
    criteria
        The target ESS and the budget.
    rng
        The random generator.

    Returns
    -------
    SamplerResult
        The draws, their diagnostics and any failure reason.
    """
    posterior = target.posterior
    if not np.isin(posterior.arguments["data"]["weight"], (0, 1)).all():
        raise InputError("gibbs cannot weight objects by fractions, and they could not be integrated out.")
    offsets = np.zeros((len(posterior.arguments["data"]["weight"]), len(posterior.likelihood.levels.true)))
    return replace(
        adaptive_chains.run_chains("gibbs", GibbsKernel(), target, criteria, rng, offsets), is_joint=True
    )


def _map_objects(context: KernelContext, z: Any, function: Any, *arrays: Any) -> Any:
    """Evaluate ``function(conditional, *elements)`` for every object."""
    marginal: Any = context.form.outcome
    data = context.arguments["data"]
    params = context.form.space.forward(z, context.arguments["numbers"], data)[0]
    return marginal.map_objects(
        lambda row, *elements: function(LatentConditional(marginal.levels, params, row), *elements),
        data,
        *arrays,
    )


def _compute_log_joint(context: KernelContext, z: Any, u: Any) -> Any:
    marginal: Any = context.form.outcome

    def compute_object_term(conditional: LatentConditional, latent: Any) -> Any:
        return conditional.log_joint(latent) - marginal.log_normaliser(conditional.params, conditional.row)

    data = context.arguments["data"]
    log_prior = context.form.space.forward(z, context.arguments["numbers"], data)[1].sum()
    return (
        log_prior
        + compute_log_partition(z, context.region)
        + _sum_over_objects(context, _map_objects(context, z, compute_object_term, u))
    )


def _sum_over_objects(context: KernelContext, terms: Any) -> Any:
    return jnp.where(context.arguments["data"]["weight"] > 0, terms, 0.0).sum()


@dataclass(frozen=True)
class GibbsKernel:
    """The interweaving kernel. Its auxiliary state is the objects' coordinates and fitted Gaussians."""

    tuning: tuple[tuple[float, float], ...] = (metropolis.RANDOM_WALK_TUNING, (0.5, 0.3))

    def init_state(self, context: KernelContext, z: Any, carry: Any) -> ChainState:
        frames = _map_objects(context, z, LatentConditional.approximate_posterior)
        u = frames.transform_offsets(carry)
        return ChainState(z, _compute_log_joint(context, z, u), (u, frames))

    def step(self, context: KernelContext, key: Any, state: ChainState) -> tuple[ChainState, TransitionInfo]:
        keys = jax.random.split(key, 5)
        proposal, log_hastings, is_random_walk = metropolis.draw_proposal(context, keys[0], state.z)
        proposed_state = self.init_state(context, proposal, self.get_carry(state))
        log_jacobian = _sum_over_objects(
            context,
            small_linalg.log_det(proposed_state.auxiliary[1].scale)
            - small_linalg.log_det(state.auxiliary[1].scale),
        )
        state, non_centred_rate = metropolis.accept_or_reject(
            keys[1],
            proposed_state.log_density - state.log_density + log_hastings + log_jacobian,
            proposed_state,
            state,
        )

        u = state.auxiliary[0]
        z = state.z + context.step_sizes[1] * context.scale @ jax.random.normal(keys[2], state.z.shape)
        z, centred_rate = metropolis.accept_or_reject(
            keys[3], _compute_log_joint(context, z, u) - state.log_density, z, state.z
        )

        def update_object(
            conditional: LatentConditional, latent: Any, key: Any
        ) -> tuple[Any, GaussianApproximation]:
            frame = conditional.approximate_posterior()
            marginal: Any = context.form.outcome
            if marginal.search or conditional.component_count > 1:
                return resample_peaks(conditional, marginal.search, latent, key), frame
            return update_latent(conditional, frame, latent, key), frame

        u, frames = _map_objects(context, z, update_object, u, jax.random.split(keys[4], len(u)))
        rates = jnp.stack([jnp.where(is_random_walk, non_centred_rate, jnp.nan), centred_rate])
        return ChainState(z, _compute_log_joint(context, z, u), (u, frames)), TransitionInfo(
            rates, jnp.isnan(proposed_state.log_density), proposal
        )

    def get_carry(self, state: ChainState) -> Any:
        u, frames = state.auxiliary
        return frames.standardise_points(u)
