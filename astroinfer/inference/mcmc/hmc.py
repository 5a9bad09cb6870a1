"""Hamiltonian Monte Carlo with BlackJAX's kernel. Trajectories last about a quarter period, with jitter."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.inference.convergence import StoppingCriteria
from astroinfer.inference.mcmc import adaptive_chains
from astroinfer.inference.mcmc.adaptive_chains import ChainState, KernelContext, TransitionInfo
from astroinfer.inference.sampler import SamplerResult
from astroinfer.inference.target import Target, compute_log_target

STEP_SIZE_TUNING = (0.4, 0.95)
_MAX_LEAPFROG_STEPS = 128


def sample_hmc(target: Target, criteria: StoppingCriteria, rng: np.random.Generator) -> SamplerResult:
    """Sample by Hamiltonian Monte Carlo.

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
    return adaptive_chains.run_chains("hmc", HMCKernel(), target, criteria, rng)


def run_hmc_transition(
    context: KernelContext, key: Any, state: ChainState, log_density: Callable[[Any], Any]
) -> tuple[ChainState, TransitionInfo]:
    """Take one HMC transition in whitened coordinates.

    Parameters
    ----------
    context
        The model and the adapted proposal parameters.
    key
        The JAX random key.
    state
        The current state, whose `auxiliary` is the gradient of the log density, shape (d,).
    log_density
        The traceable log density of coordinates, shape (d,).

    Returns
    -------
    state : ChainState
        The next state.
    info : TransitionInfo
        The acceptance rate and the divergence flag.
    """
    from blackjax.mcmc import hmc

    keys, scale = jax.random.split(key), context.scale
    step_size, duration = jax.random.uniform(keys[0], (2,), minval=0.5, maxval=1.2) * jnp.array(
        [context.step_sizes[0], 2.0]
    )
    start = hmc.HMCState(jnp.zeros_like(state.z), state.log_density, state.auxiliary @ scale)
    step_count = jnp.clip(jnp.ceil(duration / step_size), 1, _MAX_LEAPFROG_STEPS).astype(int)
    end, info = hmc.build_kernel()(
        keys[1],
        start,
        lambda u: log_density(state.z + scale @ u),
        step_size,
        jnp.ones_like(state.z),
        step_count,
    )
    new_state = ChainState(
        state.z + scale @ end.position, end.logdensity, end.logdensity_grad @ jnp.linalg.inv(scale)
    )
    return new_state, TransitionInfo(info.acceptance_rate[None], is_divergent=info.is_divergent)


@dataclass(frozen=True)
class HMCKernel:
    """The HMC kernel. Its auxiliary state is the gradient."""

    tuning: tuple[tuple[float, float], ...] = (STEP_SIZE_TUNING,)

    def init_state(self, context: KernelContext, z: Any, carry: Any) -> ChainState:
        return ChainState(z, *jax.value_and_grad(partial(compute_log_target, *context[:3]))(z))

    def step(self, context: KernelContext, key: Any, state: ChainState) -> tuple[ChainState, TransitionInfo]:
        return run_hmc_transition(context, key, state, partial(compute_log_target, *context[:3]))

    def get_carry(self, state: ChainState) -> Any:
        return ()
