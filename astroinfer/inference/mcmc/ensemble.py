"""emcee's ensemble sampler (Foreman-Mackey et al. 2013), with differential-evolution moves.

Walkers are not independent chains. So the ESS comes from autocorrelation times, and R-hat compares
separate ensembles.
"""

from typing import Any

import numpy as np

from astroinfer.inference.convergence import (
    ConvergenceReport,
    Diagnostics,
    StoppingCriteria,
    get_min_ess,
    sample_until_converged,
)
from astroinfer.inference.sampler import SamplerResult, evaluate_target
from astroinfer.inference.target import Target
from astroinfer.runs.diagnostics import ConvergenceDiagnostics, compute_diagnostics

ENSEMBLE_COUNT = 2
MIN_AUTOCORRELATION_TIMES = 50  # shorter chains underestimate the autocorrelation time
_STORED_STEPS = 400  # steps held in memory; the chain is thinned as it grows
_BURN_IN_STEPS = _STORED_STEPS // 5
_REMEDY = "Try a larger --budget, or narrower priors"


def sample_ensemble(target: Target, criteria: StoppingCriteria, rng: np.random.Generator) -> SamplerResult:
    """Double the chains, discarding their first fifth, until they converge or the budget is exhausted.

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
    walker_count = max(32, 4 * target.posterior.size)
    max_evaluations = criteria.budget * target.allowance(criteria.ess)
    ensembles = [_init_ensemble(target, walker_count, rng) for _ in range(ENSEMBLE_COUNT)]
    chain, thinning = np.stack([_advance_ensemble(ensemble, _STORED_STEPS, 1) for ensemble in ensembles]), 1
    values, autocorrelation_times, slowest_name = chain, 0.0, ""

    def diagnose() -> Diagnostics:
        nonlocal values, autocorrelation_times, slowest_name
        values = target.posterior.values(chain[:, _BURN_IN_STEPS:])
        diagnostics = {
            name: _compute_ensemble_diagnostics(draws) for name, draws in criteria.monitor(values).items()
        }
        ess, slowest_name = get_min_ess(
            {name: entry._replace(ess_tail=None) for name, entry in diagnostics.items()}
        )
        autocorrelation_times = ess / (ENSEMBLE_COUNT * walker_count)
        return diagnostics

    def check_length() -> str:
        if autocorrelation_times >= MIN_AUTOCORRELATION_TIMES:
            return ""
        return (
            f"the chains are {autocorrelation_times:.0f} autocorrelation times of {slowest_name} long, "
            f"and need {MIN_AUTOCORRELATION_TIMES}. {_REMEDY}"
        )

    def extend(report: ConvergenceReport) -> bool:
        nonlocal chain, thinning
        if 2 * thinning * _STORED_STEPS * walker_count * ENSEMBLE_COUNT > max_evaluations:
            return False
        thinning *= 2
        extension = [_advance_ensemble(ensemble, _STORED_STEPS // 2, thinning) for ensemble in ensembles]
        chain = np.concatenate([chain[:, 1::2], np.stack(extension)], axis=1)
        return True

    report = sample_until_converged(diagnose, extend, criteria, _REMEDY, find_defect=check_length)
    stride = max(1, int(values.shape[1] / max(autocorrelation_times, MIN_AUTOCORRELATION_TIMES) / 2))
    points, thinned_values = (
        array[:, ::stride].reshape(ENSEMBLE_COUNT, -1, *array.shape[3:])
        for array in (chain[:, _BURN_IN_STEPS:], values)
    )
    return SamplerResult("emcee", points, thinned_values, report.diagnostics, {}, report.failure_reason)


def _init_ensemble(target: Target, walker_count: int, rng: np.random.Generator) -> list[Any]:
    import emcee

    moves = [(emcee.moves.DEMove(), 0.8), (emcee.moves.StretchMove(), 0.2)]
    sampler = emcee.EnsembleSampler(
        walker_count,
        target.posterior.size,
        lambda z: evaluate_target(target, z)[0],
        moves=moves,
        vectorize=True,
    )
    generator = np.random.RandomState(rng.integers(2**32))
    return [sampler, emcee.State(target.scatter(rng, walker_count), random_state=generator.get_state())]


def _advance_ensemble(ensemble: list[Any], step_count: int, thinning: int) -> np.ndarray:
    sampler, state = ensemble
    sampler.reset()
    ensemble[1] = sampler.run_mcmc(state, step_count, thin_by=thinning, skip_initial_state_check=True)
    return sampler.get_chain()


def _compute_ensemble_diagnostics(draws: np.ndarray) -> ConvergenceDiagnostics:
    """Compute ESS across walkers, so that a stuck walker lowers it, and R-hat across ensembles."""
    by_walker = compute_diagnostics(np.moveaxis(draws, 1, 2).reshape(-1, draws.shape[1]))
    return by_walker._replace(r_hat=compute_diagnostics(draws.reshape(ENSEMBLE_COUNT, -1)).r_hat)
