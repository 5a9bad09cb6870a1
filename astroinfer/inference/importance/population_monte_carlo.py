"""Adaptive importance sampling, for an expensive, near-Gaussian posterior.

The proposal is a Student t mixture, initialised at the modes and refitted to the weighted draws (Cappé et
al. 2008).
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from astroinfer.inference.convergence import StoppingCriteria
from astroinfer.inference.importance.weights import ImportanceWeights
from astroinfer.inference.optimize.finite_difference import refine_mode
from astroinfer.inference.resampling import compute_weights_ess
from astroinfer.inference.student_t_mixture import StudentTMixture
from astroinfer.model.modes import Mode
from astroinfer.model.posterior import Posterior
from astroinfer.runtime.threads import thread_map

_BATCH_SIZE = 768
_MAX_DRAWS_PER_ESS = 60
_DEFENSIVE_WEIGHT = 0.1  # total mixture weight added uniformly to the components
_WIDE_WEIGHT, _WIDE_VARIANCE_RATIO = 0.15, 1.3  # a widened initial proposal is part of each later one
_MAX_RIDGE_STEPS, _MAX_LOG_DENSITY_DROP = 12, 9.0


class ImportanceResult(NamedTuple):
    """The result of adaptive importance sampling.

    Attributes
    ----------
    draws
        Equally weighted draws by parameter name, each of shape (1, draws).
    points
        Their coordinates, shape (1, draws, d).
    ess
        The effective sample size of the importance weights.
    log_evidence
        The ``value`` and standard ``error`` of ln Z.
    details
        ``pareto_k``, and ``efficiency``, the ESS divided by the number of proposals.
    failure_reason
        Why the run did not converge; empty if it did.
    """

    draws: dict[str, np.ndarray]
    points: np.ndarray
    ess: float
    log_evidence: dict[str, float]
    details: dict[str, Any]
    failure_reason: str


def adaptive_importance(
    posterior: Posterior,
    modes: Sequence[Mode],
    goal: StoppingCriteria,
    rng: np.random.Generator,
    axis: int = 0,
) -> ImportanceResult:
    """Sample the posterior by adaptive importance sampling around all its modes.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    modes
        The modes at which the proposal is initialised.
    goal
        The target ESS and the budget.
    rng
        The random generator.
    axis
        The index of the least Gaussian coordinate. Components are added along each mode's ridge in it.

    Returns
    -------
    ImportanceResult
        The resampled draws, the evidence and the diagnostics.
    """
    return run_population_monte_carlo(
        posterior,
        [component for mode in modes for component in _trace_ridge(posterior, mode, axis)],
        goal,
        rng,
    )


def run_population_monte_carlo(
    posterior: Posterior, components: Sequence[Mode], criteria: StoppingCriteria, rng: np.random.Generator
) -> ImportanceResult:
    """Sample from a Student t mixture, refitting it after each batch until `criteria` is met.

    A draw is weighted only against the proposal that made it. Weighting it against the later proposals too
    would bias the result, since they are too dense at the draws that they were fitted to.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    components
        The initial mixture's components, with weights in proportion to their masses.
    criteria
        The target ESS and the budget.
    rng
        The random generator.

    Returns
    -------
    ImportanceResult
        The resampled draws, the evidence and the diagnostics.
    """
    d, target_ess = posterior.size, max(criteria.ess, 500)
    max_draws = criteria.budget * _MAX_DRAWS_PER_ESS * max(target_ess, 1000)
    masses = ImportanceWeights.from_log_weights(np.array([mode.log_mass for mode in components])).weights
    initial = StudentTMixture.from_modes(components, masses + _DEFENSIVE_WEIGHT / len(masses), 5 + d // 2)
    wide = replace(initial, covariances=_WIDE_VARIANCE_RATIO * initial.covariances)
    points, values, log_weights = np.zeros((0, d)), np.zeros((0, len(posterior.space.names))), np.zeros(0)
    proposal = fitted = initial
    while True:
        new_points = proposal.sample(rng, _BATCH_SIZE)
        evaluations = thread_map(
            lambda z: posterior.check(posterior.evaluate(z, False)), np.split(new_points, 4)
        )
        log_densities = np.concatenate([np.fmax(batch.log_density, -1e300) for batch in evaluations])
        log_weights = np.append(log_weights, log_densities - proposal.evaluate_density(new_points)[0])
        points = np.vstack([points, new_points])
        values = np.vstack([values, *(batch.values for batch in evaluations)])
        first_row = (
            (len(points) // _BATCH_SIZE + 2) // 4 * _BATCH_SIZE
        )  # the earliest proposals are the poorest
        weights = ImportanceWeights.from_log_weights(log_weights[first_row:], smooth=True)
        criteria.progress("Sampling", weights.ess / target_ess)
        if not weights.check_convergence(target_ess) or len(points) > max_draws:
            break
        fitted = _adapt_proposal(fitted, points, log_weights)
        proposal = StudentTMixture.from_mixtures([(1 - _WIDE_WEIGHT, fitted), (_WIDE_WEIGHT, wide)])

    indices = first_row + rng.permutation(weights.resample(rng, int(3 * max(weights.ess, 200))))
    failure_reason = weights.check_convergence(criteria.ess)
    return ImportanceResult(
        posterior.named(values[indices][None]),
        points[indices][None],
        weights.ess,
        {"value": weights.log_evidence, "error": weights.ess**-0.5},
        {"pareto_k": weights.pareto_k, "efficiency": weights.efficiency},
        failure_reason and f"{failure_reason}. Try --sampler nuts",
    )


def _trace_ridge(posterior: Posterior, mode: Mode, axis: int) -> list[Mode]:
    """Return components along the ridge on both sides of `mode`, until the density is negligible."""
    order = np.roll(np.arange(posterior.size), -axis)
    # Only the first column has a non-zero element along `axis`.
    cholesky = np.linalg.cholesky((mode.scale @ mode.scale.T)[np.ix_(order, order)])[np.argsort(order)]
    start, peak_log_density = refine_mode(posterior, mode.position, cholesky[:, 1:], 1)
    ridge_points = [(start, peak_log_density, 1.0)]
    for direction in (-1, 1):
        z, log_density, stride = start, peak_log_density, 1.0
        for _ in range(_MAX_RIDGE_STEPS):
            z, next_log_density = refine_mode(
                posterior, z + 1.5 * direction * stride * cholesky[:, 0], cholesky[:, 1:], 2
            )
            if not next_log_density > peak_log_density - _MAX_LOG_DENSITY_DROP:
                break
            ridge_points.append((z, next_log_density, stride))
            log_density, stride = (
                next_log_density,
                stride * (1.3 if abs(next_log_density - log_density) < 1 else 1),
            )
    components = []
    for z, log_density, stride in ridge_points:
        scale = cholesky * np.where(np.arange(len(cholesky)), 1, stride)
        log_mass = mode.log_mass + log_density - peak_log_density + math.log(stride)
        components.append(Mode(z, scale, log_mass / 2))
    return components


def _adapt_proposal(
    proposal: StudentTMixture, points: np.ndarray, log_weights: np.ndarray
) -> StudentTMixture:
    """Take one EM step. Weights are tempered and covariances shrunk, since the ESS may be small."""
    min_ess = 8 * points.shape[1]
    clipped = np.minimum(log_weights - np.sort(log_weights)[-4], 0)
    for power in 0.85 ** np.arange(40):
        weights = np.exp(power * clipped)
        if (ess := compute_weights_ess(weights)) > min_ess:
            break
    pseudo_counts = (_DEFENSIVE_WEIGHT * ess / len(proposal.weights), 2, min_ess)
    return proposal.run_em_step(points, weights * ess / weights.sum(), pseudo_counts)
