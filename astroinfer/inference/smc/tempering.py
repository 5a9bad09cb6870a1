"""The tempering loop of sequential Monte Carlo (Del Moral et al. 2006), for any transition kernel.

At inverse temperature β the particles follow q^(1−β) p^β, from an initial density q to the target p. The
caller holds the particles; this loop chooses each β, reweights, resamples and accumulates the evidence.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from astroinfer.inference.resampling import compute_weights_ess, resample_systematic

MIN_LOG_RATIO = -1e99  # callers floor a zero density below this, to keep their arithmetic finite
_INCREMENT_FACTOR = 0.8


class TemperingResult(NamedTuple):
    """The result of `run_tempering`.

    Attributes
    ----------
    log_evidence
        ln (∫p / ∫q); -inf if p is zero at every particle.
    log_evidence_error
        Its standard error, from the total weight of each initial particle's descendants (Chan & Lai 2013).
    step_count
        The number of tempering steps.
    failure_reason
        Why the ESS could not be maintained up to β = 1; empty if it was.
    """

    log_evidence: float
    log_evidence_error: float
    step_count: int
    failure_reason: str


def run_tempering(
    compute_log_ratios: Callable[[], np.ndarray],
    move_particles: Callable[[np.ndarray, float], None],
    particle_count: int,
    rng: np.random.Generator,
    *,
    initial_weights: np.ndarray | None = None,
    ess_fraction: float = 0.5,
    max_steps: int = 150,
) -> TemperingResult:
    """Temper particles from their initial density q to the target p. They end equally weighted.

    Parameters
    ----------
    compute_log_ratios
        Returns ln p − ln q at the current particles, shape (n,). It is called once before each step. NaN and
        values below -1e99 mean that p is zero.
    move_particles
        Called with resampled indices, shape (particle_count,), and β. It replaces the particles by those
        indexed, and applies a kernel that leaves q^(1−β) p^β invariant. In the last call β is exactly 1.
    particle_count
        The number of particles after resampling. There may be more initially.
    rng
        The random generator.
    initial_weights
        Normalised weights of the initial particles, shape (n,); by default equal.
    ess_fraction
        The minimum ESS of each step's weights, as a fraction of `particle_count`.
    max_steps
        The step that goes to β = 1 whatever the ESS.

    Returns
    -------
    TemperingResult
        The evidence and its error.
    """
    log_ratios = compute_log_ratios()
    initial_count = len(log_ratios)
    weights = np.full(initial_count, 1 / initial_count) if initial_weights is None else initial_weights
    ancestors, beta, log_evidence, step_count = np.arange(initial_count), 0.0, 0.0, 0
    while True:
        in_support = (weights > 0) & (log_ratios > MIN_LOG_RATIO)
        max_log_ratio = log_ratios.max(where=in_support, initial=-np.inf)
        if not np.isfinite(max_log_ratio):
            failure_reason = "the density is zero at every particle, or infinite at one"
            return TemperingResult(float(max_log_ratio), math.inf, step_count, failure_reason)
        weights, log_ratios = weights * in_support, np.where(in_support, log_ratios - max_log_ratio, 0)
        increment, step_count = 1 - beta, step_count + 1
        # The second term keeps the target attainable where the weights are already unequal.
        target_ess = min(
            ess_fraction * min(particle_count, in_support.sum()), 0.9 * compute_weights_ess(weights)
        )
        while (
            step_count < max_steps
            and compute_weights_ess(weights * np.exp(increment * log_ratios)) < target_ess
        ):
            increment *= _INCREMENT_FACTOR
        weights = weights * np.exp(increment * log_ratios)
        log_evidence += increment * max_log_ratio + math.log(weights.sum())
        is_last, indices = increment == 1 - beta, resample_systematic(weights, rng, particle_count)
        move_particles(indices, 1.0 if is_last else beta + increment)
        if is_last:
            break
        beta, ancestors = beta + increment, ancestors[indices]
        weights, log_ratios = np.full(particle_count, 1 / particle_count), compute_log_ratios()
    variance = 1 / compute_weights_ess(np.bincount(ancestors, weights)) - 1 / initial_count
    failure_reason = (
        f"the inverse temperature reached only {beta:.3g} in {max_steps} steps"
        if step_count == max_steps
        else ""
    )
    return TemperingResult(float(log_evidence), math.sqrt(max(variance, 0)), step_count, failure_reason)
