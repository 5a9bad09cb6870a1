"""Hamiltonian Monte Carlo with energy-conserving subsampling (Dang et al. 2019).

The chain's state includes a subset of the rows. A Metropolis step redraws part of the subset, which is
then fixed for a whole trajectory. The result is slightly biased. Weighting draws by the ratio of the full
likelihood to its estimate would remove the bias, so the shift that those weights cause estimates it.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.inference import minibatch
from astroinfer.inference.convergence import StoppingCriteria
from astroinfer.inference.mcmc import adaptive_chains, hmc
from astroinfer.inference.mcmc.adaptive_chains import ChainState, KernelContext, TransitionInfo
from astroinfer.inference.mcmc.metropolis import accept_or_reject
from astroinfer.inference.sampler import SamplerResult, evaluate_target
from astroinfer.inference.target import Target

MAX_BIAS = 0.05  # standard deviations
_CHECK_POINT_COUNT = 100


def sample_subsampled_hmc(
    target: Target, criteria: StoppingCriteria, rng: np.random.Generator
) -> SamplerResult:
    """Sample with subsets of the rows, then estimate the bias with all the rows.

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
    likelihood = target.posterior.likelihood
    carry = (
        rng.integers(len(likelihood), size=minibatch.BATCH_SIZE),
        minibatch.compute_taylor_expansion(target),
    )
    result = adaptive_chains.run_chains(
        "subsample", SubsampledHMCKernel(tuple(likelihood.rows)), target, criteria, rng, carry
    )
    indices = np.unravel_index(
        rng.permutation(result.stats["lp"].size)[:_CHECK_POINT_COUNT], result.stats["lp"].shape
    )
    points = result.points[indices]
    errors = evaluate_target(target, points)[0] - result.stats["lp"][indices]
    weights = np.exp(errors - np.logaddexp.reduce(errors))
    scores = (points - points.mean(axis=0)) / points.std(axis=0)
    bias = float(max(np.abs(weights @ scores).max(), np.abs(np.sqrt(weights @ scores**2) - 1).max()))
    note = (
        f"Each step used {minibatch.BATCH_SIZE} rows. "
        f"The bias is estimated at {bias:.1g} standard deviations."
    )
    failure_reason = result.failure_reason
    if not (bias < MAX_BIAS and errors.std() < 1):
        failure_reason = (
            f"the subsampling error in ln L, {errors.std():.2g}, biases the result. Try --sampler auto"
        )
    details = {"subsample_bias": bias, "subsample_log_likelihood_error": float(errors.std())}
    return replace(result, failure_reason=failure_reason, notes=(note,), details=details)


@dataclass(frozen=True)
class SubsampledHMCKernel:
    """The kernel. Its auxiliary state is the subset's indices and the control variates."""

    columns: tuple[str, ...]
    tuning: tuple[tuple[float, float], ...] = (hmc.STEP_SIZE_TUNING,)

    def estimate_log_density(self, context: KernelContext, carry: Any, z: Any) -> Any:
        """Return the estimate minus half its variance, whose exponential is nearly unbiased."""
        batch = minibatch.take_rows(context.arguments, self.columns, carry[0])
        value, variance = minibatch.estimate_log_target(*context[:3], carry[1], batch, z)
        return value - variance / 2

    def init_state(self, context: KernelContext, z: Any, carry: Any) -> ChainState:
        return ChainState(z, self.estimate_log_density(context, carry, z), carry)

    def step(self, context: KernelContext, key: Any, state: ChainState) -> tuple[ChainState, TransitionInfo]:
        keys, (indices, expansion) = jax.random.split(key, 4), state.auxiliary
        new_indices = jax.random.randint(keys[0], indices.shape, 0, expansion["count"])
        indices = jnp.where(jax.random.uniform(keys[1], indices.shape) < 0.25, new_indices, indices)
        proposed_state = self.init_state(context, state.z, (indices, expansion))
        state, _ = accept_or_reject(
            keys[2], proposed_state.log_density - state.log_density, proposed_state, state
        )
        log_density_fn = partial(self.estimate_log_density, context, state.auxiliary)
        new_state, info = hmc.run_hmc_transition(
            context, keys[3], state._replace(auxiliary=jax.grad(log_density_fn)(state.z)), log_density_fn
        )
        return new_state._replace(auxiliary=state.auxiliary), info

    def get_carry(self, state: ChainState) -> Any:
        return state.auxiliary
