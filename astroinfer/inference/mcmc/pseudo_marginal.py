"""Metropolis-Hastings on stochastic estimates of the likelihood.

``pseudo-marginal`` stores the current state's estimate, and is exact (Andrieu & Roberts 2009). A proposal
redraws one block of the auxiliary variables, which correlates the two estimates (Tran et al. 2016).
``noisy`` re-estimates both states from the same new draws, so it cannot get stuck on an overestimate, but
it is approximate (Alquier et al. 2016).
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from astroinfer.errors import InputError
from astroinfer.inference.convergence import (
    ConvergenceReport,
    Diagnostics,
    StoppingCriteria,
    diagnose_draws,
    sample_until_converged,
)
from astroinfer.inference.importance.bridge_sampling import compute_batch_means_error, fit_gaussian
from astroinfer.inference.mcmc.adaptive_chains import CHAIN_COUNT
from astroinfer.inference.mcmc.likelihood_estimators import (
    MAX_EVALUATIONS,
    Auxiliary,
    Estimator,
    create_estimator,
)
from astroinfer.inference.sampler import SamplerResult
from astroinfer.inference.target import Target

MAX_VARIANCE = 1.0  # of the log of an estimate, twice as far from the mode as typical points
MAX_BIAS = 0.1  # in standard deviations
MAX_NEGATIVE_FRACTION = 0.02
_DOF, _RANDOM_WALK_PROBABILITY = 6, 0.3
_WARMUP_WINDOWS, _MAX_STEPS_PER_ESS = (100, 150), 100
_COUPLED_SIZE_RATIO = 4  # the noisy chain's coupled chain has this many times fewer draws


def sample_pseudo_marginal(
    target: Target, criteria: StoppingCriteria, rng: np.random.Generator
) -> SamplerResult:
    """Sample exactly, enlarging the estimator until its variance is small. Negative estimates subtract.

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
    estimator = create_estimator(target, rng, unbiased=True)
    # The chain targets the estimate's magnitude, so a high variance would trap it in the tails.
    size, points = estimator.min_size, 2 * target.scatter(rng, 12) - target.mode.position
    while True:
        estimate = _compile_estimator(target, estimator, size)
        is_max_size = 4 * size * estimator.unit_count > MAX_EVALUATIONS
        draws = (estimator.draw_auxiliary(estimator.unit_count, size) for _ in range(8))
        log_estimates = np.array([[estimate(z, auxiliary)[0] for z in points] for auxiliary in draws])
        variance = float(
            np.nan_to_num(
                log_estimates.var(axis=0, ddof=1)[np.isfinite(log_estimates).any(axis=0)], nan=1e9
            ).mean()
        )
        if variance < MAX_VARIANCE or is_max_size:
            trace, result = _run_correlated_chains(target, criteria, rng, estimator, size)
            if (
                negative_fraction := float(np.mean(trace[..., 1] < 0))
            ) <= MAX_NEGATIVE_FRACTION or is_max_size:
                break
        size *= 2 if MAX_VARIANCE <= variance < 2 * MAX_VARIANCE else 4
    details = {
        "estimator_draws": size * estimator.unit_count,
        "log_variance": variance,
        "negative_share": negative_fraction,
    }
    note = (
        f"Each estimate of the likelihood used {size * estimator.unit_count:,} draws, and its log has a "
        f"variance of {variance:.2g} in the tails. {negative_fraction:.2%} of the estimates were negative."
    )
    failure_reason = f"{negative_fraction:.0%} of the estimates were negative. Use auto" * (
        negative_fraction > MAX_NEGATIVE_FRACTION
    )
    return replace(
        result, details=details, notes=(note,), failure_reason=failure_reason or result.failure_reason
    )


def _run_correlated_chains(
    target: Target, criteria: StoppingCriteria, rng: np.random.Generator, estimator: Estimator, size: int
) -> tuple[np.ndarray, SamplerResult]:
    estimate = _compile_estimator(target, estimator, size)
    block_size = estimator.unit_count // estimator.block_count

    def init_state(z: np.ndarray) -> dict:
        auxiliary = estimator.draw_auxiliary(estimator.unit_count, size)
        return {"z": z[None], "auxiliary": auxiliary, "estimate": estimate(z, auxiliary)}

    def run_step(state: dict, proposal: _Proposal) -> list:
        auxiliary, unit_indices = state["auxiliary"], rng.permutation(estimator.unit_count)[:block_size]
        previous = {name: values[unit_indices] for name, values in auxiliary.items()}
        for name, values in estimator.draw_auxiliary(block_size, size).items():
            auxiliary[name][unit_indices] = values
        z, log_hastings = proposal.propose_from(state["z"][0])
        proposed_estimate = estimate(z, auxiliary)
        if proposed_estimate[0] - state["estimate"][0] + log_hastings > proposal.threshold:
            state |= {"z": z[None], "estimate": proposed_estimate}
        else:
            for name, values in previous.items():
                auxiliary[name][unit_indices] = values
        return [*state["estimate"], *state["z"][0]]

    return _run_chains("pseudo-marginal", target, criteria, rng, init_state, run_step)


def sample_noisy(
    target: Target, criteria: StoppingCriteria, rng: np.random.Generator, size: int | None = None
) -> SamplerResult:
    """Sample approximately, and estimate the bias.

    A coupled chain uses the same proposals and a quarter of the draws. The bias falls roughly as the
    inverse square root of their number, so it is about the difference between the two chains.

    Parameters
    ----------
    target
        The density to sample: the posterior restricted to one mode.
    criteria
        The target ESS and the budget.
    rng
        The random generator.
    size
        The number of draws in each unit. By default it grows until the bias is below `MAX_BIAS`.

    Returns
    -------
    SamplerResult
        The draws, their diagnostics and any failure reason.
    """
    estimator = create_estimator(target, rng, unbiased=False)
    is_size_adaptive, size, d = size is None, size or estimator.min_size, target.posterior.size
    while True:
        trace, result = _run_noisy_chains(target, criteria, rng, estimator, size)
        main_draws, coupled_draws = (
            target.posterior.values(points) for points in (result.points, trace[..., 2 + d :])
        )
        bias = _estimate_bias(*(criteria.monitor(values) for values in (main_draws, coupled_draws)))
        max_bias, error = max(
            (abs(entry[statistic]), entry[f"{statistic}_error"])
            for entry in bias.values()
            for statistic in ("mean", "sd")
        )
        if (
            max_bias - error < MAX_BIAS
            or not is_size_adaptive
            or result.failure_reason
            or 4 * size * estimator.unit_count > MAX_EVALUATIONS // 16
        ):
            break
        size *= 4
    note = (
        f"This chain is approximate. With {size * estimator.unit_count:,} fresh draws a step, its largest "
        f"bias in a mean or a width is estimated at {max_bias:.3f} ± {error:.3f} standard deviations."
    )
    failure_reason = f"its bias is {max_bias:.2f} standard deviations. Use pseudo-marginal" * (
        max_bias - error > MAX_BIAS
    )
    details = {"approximate": True, "estimator_draws": size * estimator.unit_count, "bias": bias}
    return replace(
        result, details=details, notes=(note,), failure_reason=result.failure_reason or failure_reason
    )


def _run_noisy_chains(
    target: Target, criteria: StoppingCriteria, rng: np.random.Generator, estimator: Estimator, size: int
) -> tuple[np.ndarray, SamplerResult]:
    sizes = (size, max(size // _COUPLED_SIZE_RATIO, 1))
    estimates = [_compile_estimator(target, estimator, unit_size) for unit_size in sizes]

    def run_step(state: dict, proposal: _Proposal) -> list:
        log_densities = []
        for i, estimate in enumerate(estimates):
            auxiliary = estimator.draw_auxiliary(estimator.unit_count, sizes[i])
            (z, log_hastings) = proposal.propose_from(state["z"][i])
            current, proposed = estimate(state["z"][i], auxiliary)[0], estimate(z, auxiliary)[0]
            if is_accepted := proposed - current + log_hastings > proposal.threshold:
                state["z"][i] = z
            log_densities.append(proposed if is_accepted else current)
        return [log_densities[0], 1.0, *state["z"].ravel()]

    return _run_chains("noisy", target, criteria, rng, lambda z: {"z": np.array([z, z])}, run_step)


def _estimate_bias(main_draws: Any, coupled_draws: Any) -> dict[str, dict[str, float]]:
    """Return the bias of each mean and standard deviation, and its error, in standard deviations."""
    bias: dict[str, dict[str, float]] = {}
    for name, draws in main_draws.items():
        main_scores, coupled_scores = (
            ((series - draws.mean()) / draws.std()).ravel() for series in (draws, coupled_draws[name])
        )
        bias[name] = {}
        for key, differences in (
            ("mean", coupled_scores - main_scores),
            ("sd", ((coupled_scores - coupled_scores.mean()) ** 2 - main_scores**2) / 2),
        ):
            differences = differences / (_COUPLED_SIZE_RATIO**0.5 - 1)
            bias[name] |= {
                key: float(differences.mean()),
                f"{key}_error": compute_batch_means_error(differences),
            }
    return bias


def _compile_estimator(
    target: Target, estimator: Estimator, size: int
) -> Callable[[np.ndarray, Auxiliary], np.ndarray]:
    if size * estimator.unit_count > MAX_EVALUATIONS:
        raise InputError(
            f"One estimate would take {size * estimator.unit_count:,} draws, above the limit of "
            f"{MAX_EVALUATIONS:,}. Use --sampler auto."
        )
    program = target.program(
        estimator.function, target.mode.position, estimator.draw_auxiliary(estimator.unit_count, size)
    )

    def compute_estimate(z: np.ndarray, auxiliary: Auxiliary) -> np.ndarray:
        result = np.array(program(z, auxiliary))
        if np.isnan(result[0]):
            target.log_density(z[None])  # raises, unless the NaN came from outside the prior
            result[0] = -np.inf
        return result

    return compute_estimate


class _Proposal:
    """The random numbers of one step: a random walk, or an independence proposal from a Student t."""

    def __init__(self, centre: np.ndarray, scale: np.ndarray, rng: np.random.Generator) -> None:
        self.centre, self.scale, self.inverse, self.rng = centre, scale, np.linalg.inv(scale), rng

    def redraw_noise(self) -> _Proposal:
        rng, d = self.rng, len(self.centre)
        self.is_random_walk, self.threshold = rng.uniform() < _RANDOM_WALK_PROBABILITY, -rng.exponential()
        self.noise = rng.normal(size=d) * (
            2 / d**0.5 if self.is_random_walk else (_DOF / rng.chisquare(_DOF)) ** 0.5
        )
        return self

    def propose_from(self, z: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the proposal from `z`, and the log of the Hastings ratio."""
        if self.is_random_walk:
            return z + self.scale @ self.noise, 0.0
        whitened = self.inverse @ (z - self.centre)
        log_hastings = np.log((_DOF + self.noise @ self.noise) / (_DOF + whitened @ whitened))
        return self.centre + self.scale @ self.noise, (_DOF + len(z)) / 2 * log_hastings


def _run_chains(
    name: str,
    target: Target,
    criteria: StoppingCriteria,
    rng: np.random.Generator,
    init_state: Callable,
    run_step: Callable,
) -> tuple[np.ndarray, SamplerResult]:
    """Return rows of log density, sign and coordinates, shape (chains, draws, ...), and the result."""
    d, states = target.posterior.size, [init_state(z) for z in target.scatter(rng, CHAIN_COUNT)]
    proposal = _Proposal(target.mode.position, target.mode.scale, rng)

    def draw_trace(count: int) -> np.ndarray:
        return np.array(
            [[run_step(state, proposal.redraw_noise()) for _ in range(count)] for state in states]
        )

    for count in _WARMUP_WINDOWS:
        centre, scale = fit_gaussian(draw_trace(count * (1 + d // 4))[..., 2 : 2 + d].reshape(-1, d))
        covariance = 0.8 * scale @ scale.T + 0.2 * proposal.scale @ proposal.scale.T
        proposal = _Proposal(centre, np.linalg.cholesky(covariance), rng)
    trace = unsigned_trace = values = draw_trace(criteria.ess // 2)

    def diagnose() -> Diagnostics:
        nonlocal unsigned_trace, values
        unsigned_trace = _cancel_negative_draws(trace, proposal.inverse)
        values = target.posterior.values(unsigned_trace[..., 2 : 2 + d])
        return diagnose_draws(criteria.monitor(values))

    def extend(report: ConvergenceReport) -> bool:
        nonlocal trace
        max_steps = criteria.budget * _MAX_STEPS_PER_ESS * max(criteria.ess, 1000)
        if np.mean(trace[..., 1] < 0) > MAX_NEGATIVE_FRACTION or trace[..., 0].size > max_steps:
            return False
        trace = np.hstack([trace, draw_trace(int(trace.shape[1] * report.get_growth()))])
        return True

    report = sample_until_converged(diagnose, extend, criteria, "Try a larger --budget, or --sampler auto")
    return trace, SamplerResult(
        name,
        unsigned_trace[..., 2 : 2 + d],
        values,
        report.diagnostics,
        {"lp": unsigned_trace[..., 0]},
        report.failure_reason,
        is_joint=True,
    )


def _cancel_negative_draws(trace: np.ndarray, whitening: np.ndarray) -> np.ndarray:
    """Convert signed draws to equally weighted ones: each negative draw cancels the nearest positive one."""
    flat = trace.reshape(-1, trace.shape[-1])
    is_retained, points = flat[:, 1] > 0, flat[:, 2 : 2 + len(whitening)] @ whitening.T
    if not 0 < np.mean(~is_retained) <= MAX_NEGATIVE_FRACTION:
        return trace
    for point in points[~is_retained]:
        is_retained[np.where(is_retained, ((points - point) ** 2).sum(axis=1), np.inf).argmin()] = False
    return flat[is_retained][: is_retained.sum() // CHAIN_COUNT * CHAIN_COUNT].reshape(
        CHAIN_COUNT, -1, flat.shape[1]
    )
