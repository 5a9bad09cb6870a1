"""Adaptive MCMC with diminishing adaptation (Roberts & Rosenthal 2007), for any kernel.

After chunk k, the log step sizes change in proportion to k^-0.6 times the error in their acceptance rates.
The proposal's centre and covariance move about 1/k of the way to that chunk's moments. The chains are
extended, and thinned, until they converge.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.inference.convergence import (
    ConvergenceReport,
    Diagnostics,
    StoppingCriteria,
    diagnose_draws,
    sample_until_converged,
)
from astroinfer.inference.sampler import SamplerResult, draw_key_data, wrap_key_data
from astroinfer.inference.target import Target
from astroinfer.model.posterior import PosteriorSpec
from astroinfer.runtime import checkpoints
from astroinfer.runtime.threads import thread_map

CHAIN_COUNT = 4
MAX_STEPS_PER_ESS = 600  # at a budget of 1
MAX_DIVERGENT_FRACTION = 0.002
_REMEDY = "Try a larger --budget, another --sampler, or narrower priors"
_CHUNK_SIZE, _WARMUP_CHUNKS, _MAX_STORED_DRAWS = 64, 3, 2048


class KernelContext(NamedTuple):
    """The inputs of a kernel. `centre`, shape (d,), and `scale`, shape (d, d), are the adapted moments."""

    form: PosteriorSpec
    arguments: Mapping[str, Any]
    region: Any
    centre: Any
    scale: Any
    step_sizes: Any


class ChainState(NamedTuple):
    """The coordinates of a chain, shape (d,), their log density, and the kernel's auxiliary state."""

    z: Any
    log_density: Any
    auxiliary: Any = ()


class TransitionInfo(NamedTuple):
    """The diagnostics of one transition."""

    acceptance_rates: Any  # one for each step size; NaN for one that was not used
    is_nan: Any = False  # whether the density was NaN at `proposal`
    proposal: Any = 0.0
    is_divergent: Any = False


class Kernel(Hashable, Protocol):
    """A transition kernel. It must be a frozen dataclass, since it is a static argument."""

    @property
    def tuning(self) -> tuple[tuple[float, float], ...]:
        """The initial value and the target acceptance rate of each step size."""

    def init_state(self, context: KernelContext, z: Any, carry: Any) -> ChainState:
        """Return the state at the start of a chunk, from the coordinates `z` and the previous `carry`."""

    def step(self, context: KernelContext, key: Any, state: ChainState) -> tuple[ChainState, TransitionInfo]:
        """Take one transition from `state`."""

    def get_carry(self, state: ChainState) -> Any:
        """Return what the next chunk needs besides the coordinates."""


def run_chains(
    name: str,
    kernel: Kernel,
    target: Target,
    criteria: StoppingCriteria,
    rng: np.random.Generator,
    carry: Any = (),
) -> SamplerResult:
    """Run adaptive chains until they converge or the budget is exhausted.

    Parameters
    ----------
    name
        The sampler name to record in the result.
    kernel
        The transition kernel.
    target
        The density to sample: the posterior restricted to one mode.
    criteria
        The target ESS and the budget.
    rng
        The random generator.
    carry
        The initial value that `Kernel.init_state` receives in each chain.

    Returns
    -------
    SamplerResult
        The draws, their diagnostics and any failure reason.
    """
    criteria.progress("Compiling", 0.0)
    chains = _Chains(kernel, target, rng, carry)
    max_steps = criteria.budget * MAX_STEPS_PER_ESS * max(criteria.ess, 1000)
    chains.draw_chunks(_WARMUP_CHUNKS, 1)
    trace, thinning = chains.draw_chunks(4, 1), 1
    retained = values = trace

    def diagnose() -> Diagnostics:
        nonlocal retained, values
        retained = trace[:, trace.shape[1] // 8 :]
        values = target.posterior.values(retained[..., 2:])
        return diagnose_draws(criteria.monitor(values))

    def find_divergences() -> str:
        fraction = retained[..., 1].mean()
        return (
            f"{fraction:.1%} of trajectories diverged. {_REMEDY}" if fraction > MAX_DIVERGENT_FRACTION else ""
        )

    def extend(report: ConvergenceReport) -> bool:
        nonlocal trace, thinning
        if report.ess_fraction > 4 or CHAIN_COUNT * thinning * trace.shape[1] > max_steps:
            return False
        if trace.shape[1] > max(_MAX_STORED_DRAWS, criteria.ess):
            trace, thinning = trace[:, 1::2], 2 * thinning
        chunk_count = int(trace.shape[1] * report.get_growth() / _CHUNK_SIZE) + 1
        trace = np.concatenate([trace, chains.draw_chunks(chunk_count, thinning)], axis=1)
        return True

    report = sample_until_converged(diagnose, extend, criteria, _REMEDY, find_defect=find_divergences)
    stats = {"lp": retained[..., 0], "diverging": retained[..., 1] > 0}
    return SamplerResult(name, retained[..., 2:], values, report.diagnostics, stats, report.failure_reason)


class _Chains:
    """The states of the chains and their shared, adapted proposal."""

    def __init__(self, kernel: Kernel, target: Target, rng: np.random.Generator, carry: Any) -> None:
        self.target, self.rng, self.chunk_count = target, rng, 0
        self.states = [(z, carry) for z in target.scatter(rng, CHAIN_COUNT)]
        self.centre, self.scale = target.mode.position, target.mode.scale
        self.step_sizes, self.target_rates = np.array(kernel.tuning, dtype=float).T
        self.program = target.program(_run_chunk, *self._build_job(self.states[0], 1), static=kernel)

    def draw_chunks(self, chunk_count: int, thinning: int) -> np.ndarray:
        """Return rows of log density, divergence rate and coordinates, shape (chains, draws, 2 + d)."""
        chunk_traces = []
        for _ in range(chunk_count):
            jobs = [self._build_job(state, thinning) for state in self.states]
            traces, carry, acceptance_rates, nan_points = zip(
                *thread_map(lambda job: checkpoints.run_checkpointed_step(self.program, *job), jobs),
                strict=True,
            )
            for nan_point in (
                nan_point for nan_point in np.array(nan_points) if np.isfinite(nan_point).all()
            ):
                self.target.log_density(nan_point[None])  # raises, unless the NaN came from outside the prior
            chunk_traces.append(np.array(traces))
            self.states = list(zip(chunk_traces[-1][:, -1, 2:], carry, strict=True))
            self._adapt_proposal(
                chunk_traces[-1][..., 2:].reshape(-1, len(self.centre)), np.mean(acceptance_rates, axis=0)
            )
        return np.concatenate(chunk_traces, axis=1)

    def _build_job(self, state: tuple, thinning: int) -> tuple:
        return *state, (self.centre, self.scale, self.step_sizes), np.int64(thinning), draw_key_data(self.rng)

    def _adapt_proposal(self, points: np.ndarray, acceptance_rates: np.ndarray) -> None:
        self.chunk_count += 1
        learning_rate, d = 1 / (self.chunk_count + 1 + len(self.centre) / 4), len(self.centre)
        self.step_sizes = self.step_sizes * np.exp(
            2 * (acceptance_rates - self.target_rates) / self.chunk_count**0.6
        )
        whitened = np.linalg.solve(self.scale, (points - self.centre).T)
        self.centre = self.centre + learning_rate * (points.mean(axis=0) - self.centre)
        self.scale = self.scale @ np.linalg.cholesky(
            (1 - learning_rate) * np.eye(d) + learning_rate * whitened @ whitened.T / len(points)
        )


def _run_chunk(
    static: tuple[PosteriorSpec, Kernel],
    arguments: Any,
    region: Any,
    z: Any,
    carry: Any,
    adapted: Any,
    thinning: Any,
    key: Any,
) -> tuple:
    spec, kernel = static
    context = KernelContext(spec, arguments, region, *adapted)

    def step(i: Any, loop_state: tuple) -> tuple:
        state, trace, rate_sums, nan_point = loop_state
        state, info = kernel.step(context, jax.random.fold_in(wrap_key_data(key), i), state)
        row = jnp.concatenate(
            [jnp.array([state.log_density, trace[i // thinning, 1] + info.is_divergent / thinning]), state.z]
        )
        rate_sums += jnp.stack([jnp.nan_to_num(info.acceptance_rates), ~jnp.isnan(info.acceptance_rates)])
        trace = jax.lax.dynamic_update_index_in_dim(trace, row, i // thinning, 0)
        return state, trace, rate_sums, jnp.where(info.is_nan, info.proposal, nan_point)

    initial = (
        jnp.zeros((_CHUNK_SIZE, 2 + len(z))),
        jnp.zeros((2, len(context.step_sizes))),
        jnp.full_like(z, jnp.nan),
    )
    state, trace, rate_sums, nan_point = jax.lax.fori_loop(
        0, _CHUNK_SIZE * thinning, step, (kernel.init_state(context, z, carry), *initial)
    )
    return trace, kernel.get_carry(state), rate_sums[0] / jnp.maximum(rate_sums[1], 1), nan_point
