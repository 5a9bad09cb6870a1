"""The one definition of convergence, and the loop that samples until it holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from astroinfer.runs.diagnostics import ConvergenceDiagnostics, compute_diagnostics
from astroinfer.runtime.progress import Progress, ignore_progress

type Diagnostics = Mapping[str, ConvergenceDiagnostics]

NUISANCE_ESS_FRACTION, NUISANCE_MAX_R_HAT = 0.1, 1.05


@dataclass(frozen=True)
class StoppingCriteria:
    """The conditions under which a sampler stops.

    Attributes
    ----------
    ess
        The target effective sample size of every parameter.
    monitor
        Maps `Evaluation.values`, with any leading shape, to the quantities that must converge, by name.
    budget
        Multiplies the sampler's work limit. The limit counts evaluations, not seconds, so that a seed
        reproduces a run.
    progress
        Called with the name of the current stage and its completed fraction.
    """

    ess: int
    monitor: Callable[[np.ndarray], Mapping[str, np.ndarray]]
    budget: float = 1.0
    progress: Progress = ignore_progress


@dataclass(frozen=True)
class ConvergenceThresholds:
    """The limits that a converged fit meets. A kernel that needs other values than these states them.

    Attributes
    ----------
    max_r_hat
        For every parameter's rank-normalised split R-hat.
    tail_ess_fraction
        The required tail ESS, as a fraction of the target ESS.
    nuisance_prefixes
        Parameters whose names start with one of these need a tenth of the ESS, and an R-hat of at most 1.05.
    max_log_evidence_error, min_variant_probability
        The largest error in ln Z of any variant with at least this probability.
    max_unconverged_fraction
        Of independent objects, such as a catalogue's stars. Each unconverged one is flagged.
    """

    max_r_hat: float = 1.01
    tail_ess_fraction: float = 1.0
    nuisance_prefixes: tuple[str, ...] = ()
    max_log_evidence_error: float = 0.3
    min_variant_probability: float = 0.01
    max_unconverged_fraction: float = 0.1


DEFAULT_THRESHOLDS = ConvergenceThresholds()


@dataclass(frozen=True)
class ConvergenceReport:
    """The state of a sampler's draws so far.

    Attributes
    ----------
    diagnostics
        ESS and R-hat by parameter name.
    ess_fraction
        The smallest ratio of an ESS to its required value.
    failure_reason
        The criterion that fails; empty if the draws have converged.
    """

    diagnostics: Diagnostics
    ess_fraction: float
    failure_reason: str

    def get_growth(self, min_growth: float = 0.15) -> float:
        """Return the fraction by which to lengthen the chains next, from `min_growth` to 1."""
        return float(np.clip(1.05 / self.ess_fraction - 1, min_growth, 1))


def diagnose_draws(draws: Mapping[str, np.ndarray]) -> dict[str, ConvergenceDiagnostics]:
    """Compute the diagnostics of each quantity in `draws`, arrays of shape (chains, draws)."""
    return {name: compute_diagnostics(values) for name, values in draws.items()}


def get_min_ess(diagnostics: Diagnostics) -> tuple[float, str]:
    """Return the smallest bulk or tail effective sample size in `diagnostics`, and its parameter's name."""
    return min((ess, name) for name, entry in diagnostics.items() for ess in entry[:2] if ess is not None)


def check_convergence(
    diagnostics: Diagnostics, ess: int, thresholds: ConvergenceThresholds = DEFAULT_THRESHOLDS
) -> str:
    """Check every parameter's R-hat, bulk ESS and tail ESS.

    Parameters
    ----------
    diagnostics
        By parameter name. A statistic that is None does not apply to the method.
    ess
        The target effective sample size.
    thresholds
        The limits.

    Returns
    -------
    str
        The criterion that fails by most; empty if all hold.
    """
    return _assess(diagnostics, ess, thresholds).failure_reason


def check_object_convergence(
    is_converged: np.ndarray, thresholds: ConvergenceThresholds = DEFAULT_THRESHOLDS
) -> str:
    """Check a fit of independent objects, given a mask of those that converged; return any failure."""
    failure_count = int(np.count_nonzero(~is_converged))
    if failure_count <= thresholds.max_unconverged_fraction * len(is_converged):
        return ""
    return (
        f"the effective sample size is too low in {failure_count:,} of {len(is_converged):,} independent fits"
    )


def sample_until_converged(
    diagnose: Callable[[], Diagnostics],
    extend: Callable[[ConvergenceReport], bool],
    criteria: StoppingCriteria,
    remedy: str,
    thresholds: ConvergenceThresholds = DEFAULT_THRESHOLDS,
    find_defect: Callable[[], str] = str,
) -> ConvergenceReport:
    """Extend a sampler until its draws converge, or it can do no more.

    Parameters
    ----------
    diagnose
        Returns the diagnostics of the draws so far.
    extend
        Draws more and returns True; or returns False if the budget is exhausted, or more would not help.
    criteria
        The target ESS, and the progress callback.
    remedy
        The sentence that follows a failed criterion, such as ``Try a larger --budget``.
    thresholds
        The limits.
    find_defect
        Returns a failure of the method itself, such as divergences, with its remedy; or the empty string.

    Returns
    -------
    ConvergenceReport
        That of the final draws.
    """
    while True:
        report = _assess(diagnose(), criteria.ess, thresholds)
        failure_reason = f"{report.failure_reason}. {remedy}" if report.failure_reason else find_defect()
        report = replace(report, failure_reason=failure_reason)
        criteria.progress("Sampling", report.ess_fraction)
        if not failure_reason or not extend(report):
            return report


def _assess(diagnostics: Diagnostics, ess: int, thresholds: ConvergenceThresholds) -> ConvergenceReport:
    r_hat_excesses, ess_ratios = [(0.0, "", 1.0, 1.0)], [(np.inf, "", 0.0, 0.0)]
    for name, entry in diagnostics.items():
        is_nuisance = name.startswith(thresholds.nuisance_prefixes)
        max_r_hat = NUISANCE_MAX_R_HAT if is_nuisance else thresholds.max_r_hat
        min_bulk = ess * (NUISANCE_ESS_FRACTION if is_nuisance else 1)
        r_hat_excesses.append(((entry.r_hat or 1.0) - max_r_hat, name, entry.r_hat or 1.0, max_r_hat))
        for value, required in (
            (entry.ess_bulk, min_bulk),
            (entry.ess_tail, min_bulk * thresholds.tail_ess_fraction),
        ):
            if value is not None and required:
                ess_ratios.append((value / required, name, value, required))
    ess_fraction, name, value, required = min(ess_ratios)
    failure_reason = f"{name} has {value:.0f} effective draws of the {required:.0f} required" * bool(
        ess_fraction < 1
    )
    excess, name, r_hat, max_r_hat = max(r_hat_excesses)
    if excess > 0:
        failure_reason = f"the chains disagree on {name} (R-hat {r_hat:.3f}, above {max_r_hat})"
    return ConvergenceReport(diagnostics, ess_fraction, failure_reason)
