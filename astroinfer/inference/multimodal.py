"""Sampling each significant mode separately, and merging the draws by evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from astroinfer.inference.convergence import StoppingCriteria
from astroinfer.inference.importance.bridge_sampling import bridge
from astroinfer.inference.resampling import resample_systematic
from astroinfer.inference.sampler import Sampler, SamplerResult
from astroinfer.inference.target import MAX_MODES, Target
from astroinfer.model.modes import Mode
from astroinfer.model.posterior import Posterior
from astroinfer.runs.diagnostics import ConvergenceDiagnostics
from astroinfer.runs.summary import statistics

_MIN_MODE_WEIGHT = 2e-4  # by Laplace's estimate, which may be wrong by a factor of ten or more
_MAX_NEGLECTED_WEIGHT = 0.02
_PILOT_ESS = 200


@dataclass(frozen=True)
class MultimodalResult:
    """Draws from the whole posterior.

    Attributes
    ----------
    sample
        The merged draws, with ``mode`` among their stats.
    modes
        The weight and parameter summaries of each separate mode; empty if there is only one.
    log_evidence
        The ``value`` and ``error`` of ln Z, if the sampler estimates it.
    """

    sample: SamplerResult
    modes: Sequence[Mapping[str, Any]] = ()
    log_evidence: Mapping[str, float] | None = None


def sample_modes(
    posterior: Posterior,
    modes: Sequence[Mode],
    sampler: Sampler,
    criteria: StoppingCriteria,
    rng: np.random.Generator,
) -> MultimodalResult:
    """Sample the posterior's partition around each mode, and weight the partitions by bridge sampling.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    modes
        The modes from the search. Those of negligible mass are dropped.
    sampler
        The algorithm to run on each mode.
    criteria
        The target ESS and the budget.
    rng
        The random generator.

    Returns
    -------
    MultimodalResult
        The merged draws and the table of modes.
    """
    laplace_weights = _normalise_log_weights([mode.log_mass for mode in modes])
    selected = [
        modes[i] for i in np.argsort(-laplace_weights)[:MAX_MODES] if laplace_weights[i] > _MIN_MODE_WEIGHT
    ]
    targets = [
        Target(posterior, mode, [other for other in selected if other is not mode]) for mode in selected
    ]
    has_too_many_modes = np.sort(laplace_weights)[:-MAX_MODES].sum() > _MAX_NEGLECTED_WEIGHT
    if has_too_many_modes:  # the run cannot converge, so a short one only reports the modes
        criteria = replace(criteria, ess=min(criteria.ess, _PILOT_ESS), budget=criteria.budget / 20)
    results = [sampler.sample(targets[0], criteria, rng)]
    if len(targets) == 1:
        stats = {**results[0].stats, "mode": np.zeros(results[0].points.shape[:2], dtype=int)}
        return MultimodalResult(replace(results[0], stats=stats))

    pilot_criteria = replace(criteria, ess=min(criteria.ess, _PILOT_ESS), budget=criteria.budget / 20)
    results += [sampler.sample(target, pilot_criteria, rng) for target in targets[1:]]
    evidences = [bridge(target, result.points, rng) for target, result in zip(targets, results, strict=True)]
    weights = _normalise_log_weights([evidence.value for evidence in evidences])
    for i, ess in enumerate(np.ceil(criteria.ess * weights / weights.max()).astype(int)):
        if (
            i
            and weights[i] > _MAX_NEGLECTED_WEIGHT / len(targets)
            and (ess > pilot_criteria.ess or results[i].failure_reason)
        ):
            mode_budget = criteria.budget * max(weights[i] / weights.max(), 0.15)
            results[i] = sampler.sample(
                targets[i], replace(criteria, ess=max(int(ess), pilot_criteria.ess), budget=mode_budget), rng
            )
            evidences[i] = bridge(targets[i], results[i].points, rng)
    weights = _normalise_log_weights([evidence.value for evidence in evidences])
    merged = _merge_results(
        results, weights, np.array([evidence.error for evidence in evidences]), criteria, rng
    )

    failures = [
        (weight, result.failure_reason)
        for weight, result in zip(weights, results, strict=True)
        if result.failure_reason
    ]
    failure_reason = max(failures)[1] if sum(weight for weight, _ in failures) > _MAX_NEGLECTED_WEIGHT else ""
    if has_too_many_modes:
        failure_reason = (
            f"the posterior has more than {MAX_MODES} significant modes. Try narrower priors, or more data"
        )
    return replace(merged, sample=replace(merged.sample, failure_reason=failure_reason))


def _normalise_log_weights(log_weights: Sequence[float]) -> np.ndarray:
    return np.exp(np.asarray(log_weights) - np.logaddexp.reduce(log_weights))


def _merge_results(
    results: Sequence[SamplerResult],
    weights: np.ndarray,
    errors: np.ndarray,
    criteria: StoppingCriteria,
    rng: np.random.Generator,
) -> MultimodalResult:
    draws = [criteria.monitor(result.values) for result in results]
    groups, separating_names = _group_overlapping_modes(draws, weights)
    dominant = results[int(weights.argmax())]
    chain_count = len(dominant.points)
    sizes = np.array([result.points[..., 0].size for result in results])
    draw_count = int(np.min(sizes / np.maximum(weights, 1e-300))) // chain_count * chain_count
    mode_indices = rng.permutation(resample_systematic(weights, None, draw_count))

    def merge_arrays(arrays: Sequence[np.ndarray]) -> np.ndarray:
        merged = np.empty((draw_count, *arrays[0].shape[2:]), dtype=arrays[0].dtype)
        for i, array in enumerate(arrays):
            indices = np.linspace(0, sizes[i] - 1, np.sum(mode_indices == i)).astype(int)
            merged[mode_indices == i] = array.reshape(sizes[i], *array.shape[2:])[indices]
        return merged.reshape(chain_count, -1, *merged.shape[1:])

    common_stats = [name for name in dominant.stats if all(name in result.stats for result in results)]
    stats = {name: merge_arrays([result.stats[name] for result in results]) for name in common_stats}
    stats["mode"] = groups[mode_indices].reshape(chain_count, -1)
    draw_counts = np.bincount(mode_indices, minlength=len(results))
    sample = replace(
        dominant,
        points=merge_arrays([result.points for result in results]),
        values=merge_arrays([result.values for result in results]),
        stats=stats,
        diagnostics={
            name: _pool_diagnostics(
                [result.diagnostics[name] for result in results], draw_counts * (groups == 0)
            )
            for name in draws[0]
        },
    )
    table = []
    for group in range(groups.max() + 1):
        in_group = groups == group
        weight, dominant_index = weights[in_group].sum(), int(np.argmax(weights * in_group))
        error = np.linalg.norm(weights * errors * (in_group - weight))
        parameters = {name: statistics(draws[dominant_index][name]) for name in separating_names}
        table.append({"weight": float(weight), "weight_error": float(error), "parameters": parameters})
    return MultimodalResult(sample, table if len(table) > 1 else ())


def _group_overlapping_modes(
    draws: Sequence[Mapping[str, np.ndarray]], weights: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Return each mode's group, by descending weight, and the parameters that separate the groups.

    Modes that overlap in every parameter are in the same group.
    """
    names = list(draws[0])
    ranges = np.array(
        [[np.quantile(mode_draws[name], [0.005, 0.995]) for name in names] for mode_draws in draws]
    )
    low, high = ranges[..., 0], ranges[..., 1]
    gaps = (low[:, None] - high[None]) / ((high - low)[:, None] + (high - low)[None] + 1e-300)
    gaps = np.maximum(gaps, gaps.transpose(1, 0, 2))
    is_connected = np.linalg.matrix_power((gaps <= 0).all(axis=-1), len(draws))
    representatives = is_connected.argmax(axis=1)
    order = sorted(set(representatives), key=lambda i: -weights[is_connected[i]].sum())
    separating_indices = set(gaps.argmax(axis=-1)[~is_connected])
    return np.array([order.index(i) for i in representatives]), [names[i] for i in sorted(separating_indices)]


def _pool_diagnostics(
    diagnostics: Sequence[ConvergenceDiagnostics], draw_counts: np.ndarray
) -> ConvergenceDiagnostics:
    """Return the diagnostics of a mixture that takes `draw_counts` draws from each mode."""
    weights = draw_counts / draw_counts.sum()

    def pool_ess(ess_values: Sequence[float | None]) -> float:
        return float(
            1 / np.sum(weights**2 / np.clip(np.array(ess_values, dtype=float), 1, np.maximum(draw_counts, 1)))
        )

    r_hat = max(
        entry.r_hat or 1.0
        for entry, weight in zip(diagnostics, weights, strict=True)
        if weight > _MAX_NEGLECTED_WEIGHT
    )
    return ConvergenceDiagnostics(
        pool_ess([entry.ess_bulk for entry in diagnostics]),
        pool_ess([entry.ess_tail for entry in diagnostics]),
        r_hat,
    )
