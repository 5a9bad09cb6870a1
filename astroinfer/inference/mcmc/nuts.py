"""The No-U-Turn sampler: its warm-up, and sampling until convergence.

One program runs both. The metric starts from the mode's Laplace approximation, and is refitted in NumPy to
the pooled chains' draws and gradients.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from astroinfer.inference.convergence import (
    ConvergenceReport,
    Diagnostics,
    StoppingCriteria,
    check_convergence,
    diagnose_draws,
    sample_until_converged,
)
from astroinfer.inference.mcmc.adaptive_chains import MAX_DIVERGENT_FRACTION
from astroinfer.inference.mcmc.metric import DenseMetric, LowRankMetric, create_metric
from astroinfer.inference.mcmc.nuts_kernel import MAX_DEPTH, STAT_NAMES, ChunkInputs, run_chunk
from astroinfer.inference.sampler import SamplerResult
from astroinfer.inference.target import Target, compute_log_partition, compute_partition_gradient
from astroinfer.runtime.checkpoints import run_checkpointed_step
from astroinfer.runtime.threads import thread_map

CHAIN_COUNT = 4
TARGET_ACCEPTANCE_RATES = (0.85, 0.96, 0.995)  # raised while trajectories diverge
_CHUNK_SIZE = 128
_WARMUP_WINDOWS = (
    (16, 100.0, 6),
    (32, 10.0, 7),
    (64, 2.0, 8),
)  # draws, `max_ratio` of the metric, tree depth
_EXTRA_WINDOWS = ((128, 2.0, 9), (256, 2.0, MAX_DEPTH))  # while trajectories stay long
_LONG_TRAJECTORY = 40  # leapfrog steps
_SCREENED_COUNT = 12  # of many parameters, those that are diagnosed until they pass
_STAT_TYPES: dict[str, Any] = dict.fromkeys(STAT_NAMES[:-1], float) | {"n_steps": int, "diverging": bool}


class Trace(NamedTuple):
    """Transitions: the rows of `run_chunk`, shape (chains, draws, 2 d + 6)."""

    table: np.ndarray

    @property
    def points(self) -> np.ndarray:
        return self.table[..., : (self.table.shape[-1] - len(STAT_NAMES)) // 2]

    @property
    def gradients(self) -> np.ndarray:
        return self.table[..., self.points.shape[-1] : -len(STAT_NAMES)]

    @property
    def draw_count(self) -> int:
        return self.table.shape[1]

    def get_stat(self, name: str) -> np.ndarray:
        """Return one of `STAT_NAMES`, shape (chains, draws)."""
        return self.table[..., STAT_NAMES.index(name) - len(STAT_NAMES)]


def sample_nuts(target: Target, criteria: StoppingCriteria, rng: np.random.Generator) -> SamplerResult:
    """Run NUTS until convergence or the budget's end, adapting again on longer chains if mixing is poor.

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
    criteria.progress("Compiling", 0.0)
    chains = NUTSChains(target, target.scatter(rng, CHAIN_COUNT), rng)
    max_evaluations = criteria.budget * target.allowance(criteria.ess)
    level, draw_count = 0, max(100, criteria.ess // 3)
    criteria.progress("Warming up", 0.0)
    for i, (window, max_ratio, max_depth) in enumerate((*_WARMUP_WINDOWS, *_EXTRA_WINDOWS)):
        trace = chains.draw_trace(window, TARGET_ACCEPTANCE_RATES[0], max_depth)
        chains.adapt_metric(trace.points, trace.gradients, max_ratio)
        is_adapted = trace.get_stat("n_steps").mean() < _LONG_TRAJECTORY
        if i + 1 >= len(_WARMUP_WINDOWS) and (is_adapted or chains.evaluation_count > max_evaluations / 10):
            break
    values, draws = np.zeros((0, 0, 0)), {}

    def restart_chains() -> Trace:
        nonlocal values
        chains.draw_trace(_CHUNK_SIZE if level else 40, TARGET_ACCEPTANCE_RATES[level])
        values = np.zeros((CHAIN_COUNT, 0, len(target.posterior.space.names)))
        return chains.draw_trace(draw_count)

    def diagnose() -> Diagnostics:
        nonlocal values, draws
        new_points = trace.points[:, values.shape[1] :]
        new_values = target.posterior.evaluate(new_points.reshape(-1, new_points.shape[-1])).values
        values = np.concatenate([values, new_values.reshape(*new_points.shape[:2], -1)], axis=1)
        draws = criteria.monitor(values)
        if len(draws) > 3 * _SCREENED_COUNT:
            screened = diagnose_draws(_select_slowest(draws))
            if check_convergence(screened, criteria.ess):
                return screened
        return diagnose_draws(draws)

    def find_divergences() -> str:
        if (fraction := trace.get_stat("diverging").mean()) <= MAX_DIVERGENT_FRACTION:
            return ""
        return f"{fraction:.1%} of trajectories diverged. Try --sampler emcee, or narrower priors"

    def extend(report: ConvergenceReport) -> bool:
        nonlocal trace, level, draw_count
        # More draws do not lower the divergent fraction; only a smaller step size does.
        has_enough_draws = report.ess_fraction >= 1
        is_diverging = trace.get_stat("diverging").mean() > MAX_DIVERGENT_FRACTION * (
            1 if has_enough_draws else 2
        )
        should_reduce_step = bool(is_diverging) and level + 1 < len(TARGET_ACCEPTANCE_RATES)
        remaining_evaluations = max_evaluations - chains.evaluation_count
        if remaining_evaluations < 0 or (has_enough_draws and is_diverging and not should_reduce_step):
            return False
        is_mixing_slowly = (
            trace.draw_count >= 6 * draw_count
            and report.ess_fraction < 0.5
            and chains.evaluation_count < max_evaluations / 3
        )
        if should_reduce_step or is_mixing_slowly:
            level, draw_count = level + should_reduce_step, max(draw_count, trace.draw_count // 2)
            chains.adapt_metric(trace.points, trace.gradients, 2.0)
            chains.step_size /= 1 + should_reduce_step
            trace = restart_chains()
        else:
            remaining_draws = int(remaining_evaluations / CHAIN_COUNT / trace.get_stat("n_steps").mean())
            extra_draws = min(int(trace.draw_count * report.get_growth()), remaining_draws + 20)
            trace = Trace(np.concatenate([trace.table, chains.draw_trace(extra_draws).table], axis=1))
        return True

    trace = restart_chains()
    remedy = "Try a larger --budget, narrower priors, or fixing what the data do not constrain"
    report = sample_until_converged(diagnose, extend, criteria, remedy, find_defect=find_divergences)
    diagnostics = report.diagnostics if len(report.diagnostics) == len(draws) else diagnose_draws(draws)
    stats = {name: trace.get_stat(name).astype(dtype) for name, dtype in _STAT_TYPES.items()}
    return SamplerResult("nuts", trace.points.copy(), values, diagnostics, stats, report.failure_reason)


def _select_slowest(draws: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the quantities whose deviations, signed or absolute, have the highest lag-1 autocorrelation."""
    table = np.array(list(draws.values()))
    deviations = table - table.mean(axis=(1, 2), keepdims=True)
    magnitudes = np.abs(deviations)
    correlations = [
        np.einsum("pcn,pcn->p", x[..., 1:], x[..., :-1]) / (np.einsum("pcn,pcn->p", x, x) + 1e-300)
        for x in (deviations, magnitudes - magnitudes.mean(axis=(1, 2), keepdims=True))
    ]
    names = list(draws)
    return {names[i]: table[i] for i in np.argsort(-np.max(correlations, axis=0))[:_SCREENED_COUNT]}


class NUTSChains:
    """The states of the chains, and their shared step size and metric.

    Parameters
    ----------
    target
        The density to sample. Its mode gives the initial metric.
    positions
        The initial coordinates, shape (chains, d).
    rng
        The random generator.
    """

    def __init__(self, target: Target, positions: np.ndarray, rng: np.random.Generator) -> None:
        self.rng, self.metric, self.evaluation_count = rng, create_metric(target.mode.scale), 0
        self.step_size = self._typical_step_size = 0.9 * positions.shape[1] ** -0.25
        self.move_to(target, positions)

    def move_to(self, target: Target, positions: np.ndarray) -> None:
        """Continue on `target`, which has the same size, from `positions` of shape (chains, d)."""
        evaluation = target.posterior.evaluate(positions)
        has_partition = bool(target.others or target.region["angles"].any())
        log_densities, gradients = evaluation.log_density, evaluation.gradient
        if has_partition:
            log_densities = log_densities + compute_log_partition(positions, target.region)
            gradients = gradients + compute_partition_gradient(positions, target.region)
        self._starts = np.column_stack([positions, gradients, log_densities])
        example = self._build_inputs(
            self._starts[0], np.zeros(_CHUNK_SIZE), np.zeros(4), np.random.default_rng(0)
        )
        self._program = target.program(_run_chunk, tuple(self.metric), tuple(example), static=has_partition)

    def reset_metric(self) -> None:
        """Replace the metric by the identity, after a change of coordinates."""
        scale = self.metric.scale
        self.metric = create_metric(np.eye(len(scale)) if scale.ndim == 2 else np.ones(len(scale)))

    def draw_trace(
        self, draw_count: int, target_acceptance: float = 0.0, max_depth: int = MAX_DEPTH
    ) -> Trace:
        """Take `draw_count` transitions in each chain. If `target_acceptance` > 0, the step size adapts."""
        chunks = []
        for completed in range(0, draw_count, _CHUNK_SIZE):
            count = min(_CHUNK_SIZE, draw_count - completed)
            gains = (
                0.3
                * (1 + np.arange(completed, completed + _CHUNK_SIZE) / 4) ** -0.6
                * bool(target_acceptance)
            )
            settings = np.array([count, self.step_size, target_acceptance, max_depth])
            jobs = [tuple(self._build_inputs(start, gains, settings, self.rng)) for start in self._starts]
            chunks.append(chunk := np.array(thread_map(self._run_chain, jobs))[:, :count])
            self._starts = chunk[:, -1, : self._starts.shape[1]]
            if target_acceptance:
                self.step_size = float(
                    np.exp(np.log(Trace(chunk).get_stat("step_size")[:, count // 2 :]).mean())
                )
        trace = Trace(np.concatenate(chunks, axis=1))
        self.evaluation_count += trace.get_stat("n_steps").sum()
        return trace

    def adapt_metric(
        self, points: np.ndarray, gradients: np.ndarray, max_ratio: float, pool: bool = True
    ) -> None:
        """Refit the metric to the later `points` and their `gradients`, each of shape (chains, draws, d).

        `max_ratio` is that of `DenseMetric.refit`. Unless `pool` is set, each chain has its own mean.
        """
        later = (array[:, array.shape[1] // 5 :] for array in (points, gradients))
        centred = (
            (x - x.mean(axis=(0, 1) if pool else 1, keepdims=True)).reshape(-1, x.shape[-1]) for x in later
        )
        self.metric = self.metric.refit(*centred, max_ratio)
        if max_ratio > 2:  # an early metric may have needed a far smaller step
            self.step_size = max(self.step_size, self._typical_step_size / 2)

    def _run_chain(self, inputs: tuple) -> np.ndarray:
        return np.asarray(
            run_checkpointed_step(lambda *job: np.asarray(self._program(*job)), tuple(self.metric), inputs)
        )

    @staticmethod
    def _build_inputs(
        start: np.ndarray, gains: np.ndarray, settings: np.ndarray, rng: np.random.Generator
    ) -> ChunkInputs:
        momenta = np.zeros((_CHUNK_SIZE, len(start) // 2))
        rng.standard_normal(out=momenta[: int(settings[0])])
        seeds = rng.integers(2**64, size=_CHUNK_SIZE, dtype=np.uint64)
        # The jitter keeps a trajectory of 2^k steps from matching a period of the dynamics.
        return ChunkInputs(
            start, momenta, seeds, np.column_stack([rng.uniform(0.85, 1.1, _CHUNK_SIZE), gains]), settings
        )


def _run_chunk(static: Any, arguments: Any, region: Any, metric: tuple, inputs: tuple) -> Any:
    """Call `run_chunk`. Stored traces and checkpoints take plain tuples only."""
    metric_type = DenseMetric if len(metric) == 1 else LowRankMetric
    return run_chunk(static, arguments, region, metric_type(*metric), ChunkInputs(*inputs))
