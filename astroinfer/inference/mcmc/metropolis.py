"""Metropolis-Hastings: random-walk steps, mixed with independence proposals from a fitted Student t.

BlackJAX's kernel rejects a NaN silently, whereas this one reports it.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.inference.convergence import StoppingCriteria
from astroinfer.inference.mcmc import adaptive_chains
from astroinfer.inference.mcmc.adaptive_chains import ChainState, KernelContext, TransitionInfo
from astroinfer.inference.sampler import SamplerResult
from astroinfer.inference.target import Target, compute_log_target

_DOF = 6
RANDOM_WALK_TUNING = (1.0, 0.3)


def sample_metropolis(target: Target, criteria: StoppingCriteria, rng: np.random.Generator) -> SamplerResult:
    """Sample by adaptive Metropolis-Hastings, which needs no gradient.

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
    return adaptive_chains.run_chains("metropolis", MetropolisKernel(), target, criteria, rng)


def draw_proposal(context: KernelContext, key: Any, z: Any) -> tuple[Any, Any, Any]:
    """Draw a random-walk or an independence proposal, with equal probability.

    Parameters
    ----------
    context
        The model and the adapted proposal parameters.
    key
        The JAX random key.
    z
        The current coordinates, shape (d,).

    Returns
    -------
    proposal : array
        Shape (d,).
    log_hastings : array
        The log of the Hastings ratio.
    is_random_walk : array
        Whether the proposal is a random-walk step.
    """
    d = len(z)
    noise = jax.random.normal(key, (d + _DOF + 1,))
    is_random_walk, whitened = noise[-1] > 0, jnp.linalg.inv(context.scale) @ (z - context.centre)
    independent = noise[:d] / jnp.sqrt((noise[d:-1] ** 2).mean())
    log_hastings = (
        (_DOF + d) / 2 * (jnp.log1p(independent @ independent / _DOF) - jnp.log1p(whitened @ whitened / _DOF))
    )
    whitened_proposal = jnp.where(is_random_walk, whitened + context.step_sizes[0] * noise[:d], independent)
    return (
        context.centre + context.scale @ whitened_proposal,
        jnp.where(is_random_walk, 0.0, log_hastings),
        is_random_walk,
    )


def accept_or_reject(key: Any, log_ratio: Any, proposed: Any, current: Any) -> tuple[Any, Any]:
    """Apply the Metropolis acceptance rule.

    Parameters
    ----------
    key
        The JAX random key.
    log_ratio
        The log acceptance ratio. NaN rejects.
    proposed
        The proposed state, a pytree.
    current
        The current state, of the same structure.

    Returns
    -------
    state : pytree
        `proposed` or `current`.
    probability : array
        The acceptance probability.
    """
    probability = jnp.where(jnp.isnan(log_ratio), 0.0, jnp.exp(jnp.minimum(log_ratio, 0.0)))
    is_accepted = jax.random.uniform(key) < probability
    return jax.tree.map(lambda a, b: jnp.where(is_accepted, a, b), proposed, current), probability


@dataclass(frozen=True)
class MetropolisKernel:
    """The Metropolis-Hastings kernel. It has no auxiliary state."""

    tuning: tuple[tuple[float, float], ...] = (RANDOM_WALK_TUNING,)

    def init_state(self, context: KernelContext, z: Any, carry: Any) -> ChainState:
        return ChainState(z, compute_log_target(*context[:3], z))

    def step(self, context: KernelContext, key: Any, state: ChainState) -> tuple[ChainState, TransitionInfo]:
        keys = jax.random.split(key)
        z, log_hastings, is_random_walk = draw_proposal(context, keys[0], state.z)
        proposed_state = self.init_state(context, z, ())
        state, probability = accept_or_reject(
            keys[1], proposed_state.log_density - state.log_density + log_hastings, proposed_state, state
        )
        return state, TransitionInfo(
            jnp.where(is_random_walk, probability, jnp.nan)[None], jnp.isnan(proposed_state.log_density), z
        )

    def get_carry(self, state: ChainState) -> Any:
        return ()
