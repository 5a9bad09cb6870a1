"""Laplace's approximation: the Gaussian at the mode, checked and corrected by importance sampling."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from astroinfer.inference.convergence import (
    ConvergenceReport,
    Diagnostics,
    StoppingCriteria,
    sample_until_converged,
)
from astroinfer.inference.importance.psis import MAX_PARETO_K
from astroinfer.inference.importance.weights import ImportanceWeights
from astroinfer.inference.resampling import compute_weights_ess
from astroinfer.inference.sampler import SamplerResult, evaluate_target
from astroinfer.inference.target import Target
from astroinfer.runs.diagnostics import ConvergenceDiagnostics

_PILOT_DRAWS = 200
_REMEDY = "Try --sampler auto"


class ImportanceSettings(NamedTuple):
    """The proposal of `correct_gaussian`, and the limits of its check.

    Attributes
    ----------
    min_efficiency, max_pareto_k
        The approximation fails below this ratio of ESS to draws, and above this Pareto k.
    min_ess
        The target ESS, if that of the criteria is lower. Fewer than 1,000 constrain the Pareto k poorly.
    tail_factor
        Divides the Student t's degrees of freedom, 8 + 2 d.
    """

    min_efficiency: float = 0.05
    max_pareto_k: float = MAX_PARETO_K
    min_ess: int = 1000
    tail_factor: int = 1


_DEFAULT_SETTINGS = ImportanceSettings()


def sample_laplace(target: Target, criteria: StoppingCriteria, rng: np.random.Generator) -> SamplerResult:
    """Importance-sample from the Gaussian that the mode search fitted.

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
    return correct_gaussian("laplace", target, target.mode.position, target.mode.scale, criteria, rng)


def correct_gaussian(
    name: str,
    target: Target,
    centre: np.ndarray,
    scale: np.ndarray,
    criteria: StoppingCriteria,
    rng: np.random.Generator,
    settings: ImportanceSettings = _DEFAULT_SETTINGS,
) -> SamplerResult:
    """Correct a Gaussian approximation by importance resampling.

    The proposal is a Student t with the same centre and scale, whose heavier tails cover more of the
    target.

    Parameters
    ----------
    name
        The sampler name to record.
    target
        The density to sample: the posterior restricted to one mode.
    centre
        The Gaussian's mean, shape (d,).
    scale
        A square root of its covariance, shape (d, d).
    criteria
        The target ESS and the budget.
    rng
        The random generator.
    settings
        The proposal's tails, and the limits of the check.

    Returns
    -------
    SamplerResult
        The draws, with the Pareto k, the efficiency and the ELBO in `details`.
    """
    min_efficiency, max_pareto_k, min_ess, tail_factor = settings
    draws = _WeightedDraws(target, centre, scale, (8 + 2 * len(centre)) / tail_factor, rng)
    draws.extend(_PILOT_DRAWS)

    def diagnose() -> Diagnostics:
        return {"the importance sample": ConvergenceDiagnostics(draws.ess, draws.ess)}

    def find_defect() -> str:
        is_heavy = (draws.weights.pareto_k or 0.0) > max_pareto_k
        if not is_heavy and draws.efficiency >= min_efficiency:
            return ""
        return (
            f"the Gaussian approximation fails its check (Pareto k {draws.weights.pareto_k:.2f}, efficiency "
            f"{draws.efficiency:.0%}). {_REMEDY}"
        )

    def extend(report: ConvergenceReport) -> bool:
        if report.ess_fraction >= 1 or draws.efficiency < min_efficiency:
            return False
        draws.extend(math.ceil(len(draws.offsets) * (1.03 / report.ess_fraction - 1)))
        return True

    stricter_criteria = replace(criteria, ess=max(criteria.ess, min_ess))
    report = sample_until_converged(diagnose, extend, stricter_criteria, _REMEDY, find_defect=find_defect)
    indices = rng.permutation(draws.indices)[None]
    squared_distance = (draws.offsets**2).sum(axis=1)
    log_gaussian = -(squared_distance + len(centre) * np.log(2 * np.pi)) / 2 - np.linalg.slogdet(scale)[1]
    return SamplerResult(
        name,
        centre + draws.offsets[indices] @ scale.T,
        draws.values[indices],
        dict.fromkeys(criteria.monitor(draws.values[indices]), ConvergenceDiagnostics(draws.ess, draws.ess)),
        {"lp": draws.log_densities[indices]},
        find_defect() or report.failure_reason,
        details={
            "pareto_k": draws.weights.pareto_k,
            "efficiency": draws.efficiency,
            **_estimate_elbo(draws.log_densities, log_gaussian, draws.log_proposal),
        },
    )


class _WeightedDraws:
    """Draws from a Student t, their importance weights, and a resampling of them with its ESS."""

    def __init__(
        self, target: Target, centre: np.ndarray, scale: np.ndarray, dof: float, rng: np.random.Generator
    ) -> None:
        self.target, self.centre, self.scale, self.dof, self.rng = target, centre, scale, dof, rng
        self.offsets, self.log_densities = np.zeros((0, len(centre))), np.zeros(0)
        self.values = np.zeros((0, len(target.posterior.space.names)))

    def extend(self, count: int) -> None:
        d, dof, rng = len(self.centre), self.dof, self.rng
        offsets = rng.normal(size=(count, d)) / np.sqrt(rng.chisquare(dof, (count, 1)) / dof)
        log_densities, values = evaluate_target(self.target, self.centre + offsets @ self.scale.T)
        self.offsets, self.values = np.vstack([self.offsets, offsets]), np.vstack([self.values, values])
        self.log_densities = np.concatenate([self.log_densities, log_densities])
        self.log_proposal = -(dof + d) / 2 * np.log1p((self.offsets**2).sum(axis=1) / dof)
        log_weights = np.fmax(self.log_densities, -1e300) - self.log_proposal
        self.weights = ImportanceWeights.from_log_weights(log_weights, smooth=True)
        self.indices = self.weights.resample(rng, len(log_weights))
        self.ess = compute_weights_ess(np.bincount(self.indices))
        self.efficiency = self.ess / len(log_weights)


def _estimate_elbo(
    log_densities: np.ndarray, log_gaussian: np.ndarray, log_proposal: np.ndarray
) -> dict[str, float]:
    """Estimate the Gaussian's mean of ln p − ln q, a lower bound on ln Z, from the Student t's draws."""
    if not np.isfinite(log_densities).all():
        return {}
    weights = ImportanceWeights.from_log_weights(log_gaussian - log_proposal).weights
    value = float(weights @ (log_densities - log_gaussian))
    return {
        "elbo": value,
        "elbo_error": float(np.linalg.norm(weights * (log_densities - log_gaussian - value))),
    }
