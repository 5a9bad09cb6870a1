"""Simulation-based calibration (Talts et al. 2018), with truths drawn from the run's priors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from astroinfer.comparison.fitted_model import FittedModel
from astroinfer.errors import InputError
from astroinfer.inference.generic_kernel import assemble_posterior
from astroinfer.inference.pipeline import run_inference
from astroinfer.inference.simulation import simulate_dataset
from astroinfer.runs.diagnostics import unwrap
from astroinfer.runtime.executor import seeded_map

MIN_FITS, MAX_FITS = 20, 10_000
SIGNIFICANCE_LEVEL = 0.01  # family-wise, over all parameters and tests
_RANK_COUNT, _ESS, _BUDGET = 100, 200, 0.03


@dataclass(frozen=True)
class Calibration:
    """Result of simulation-based calibration.

    Attributes
    ----------
    fits
        Number of fits attempted.
    ranks
        By parameter, the truth's normalised posterior rank (0 to 1) in each converged fit.
    """

    fits: int
    ranks: Mapping[str, np.ndarray]

    def to_dict(self) -> dict[str, Any]:
        """Return the coverage, and a p-value for uniform ranks that tests both location and dispersion."""
        from scipy import stats

        parameters = {}
        for name, ranks in self.ranks.items():
            dispersion_cdf = stats.chi2.cdf(np.sum(stats.norm.ppf(ranks) ** 2), len(ranks))
            p = min(stats.kstest(ranks, "uniform").pvalue, 2 * dispersion_cdf, 2 * (1 - dispersion_cdf))
            coverage = {f"coverage_{c}": float(np.mean(np.abs(ranks - 0.5) < c / 200)) for c in (68, 95)}
            parameters[name] = coverage | {"p_value": min(1.0, 2 * float(p))}
        passed = min(result["p_value"] for result in parameters.values()) > SIGNIFICANCE_LEVEL / len(
            parameters
        )
        converged_count = len(next(iter(self.ranks.values())))
        return {"passed": passed, "fits": self.fits, "converged": converged_count, "parameters": parameters}


def run_calibration(
    fitted: FittedModel,
    fit_count: int,
    true_errors: float,
    rng: np.random.Generator,
    on_progress: Callable[[float], None],
) -> Calibration:
    """Simulate data on the run's rows and fit each data set, including the mode search.

    Unconverged fits are excluded, as a user would exclude them. The exclusion depends only on the data, so
    the ranks remain uniform.

    Parameters
    ----------
    fitted
        The run and its model.
    fit_count
        Number of simulated data sets.
    true_errors
        Ratio of the simulated errors to the errors passed to the fits.
    rng
        Random number generator.
    on_progress
        Callback that takes the completed fraction.

    Returns
    -------
    Calibration
        The ranks of the truths.
    """
    problem, columns = fitted.problem, fitted.problem.data.columns
    errors = {role: column * true_errors for role, column in columns.items() if role.endswith("_error")}
    if not MIN_FITS <= fit_count <= MAX_FITS:
        raise InputError(f"--calibrate is {fit_count}, but must be from {MIN_FITS} to {MAX_FITS:,}.")
    if not 0 < true_errors < np.inf or (true_errors != 1 and not errors):
        raise InputError("--true-errors must be above 0, and needs data with a column of errors.")
    true_problem = replace(problem, data=replace(problem.data, columns=columns | errors))
    free_parameters = [parameter for parameter in fitted.posterior.parameters if parameter.free]

    kernel = fitted.registry.find_kernel(problem, fitted.posterior.parameters)

    def compute_ranks(_: int, rng: np.random.Generator) -> list[float]:
        truth, simulated_columns = simulate_dataset(fitted.registry, true_problem, rng)
        simulated_columns = {
            role: np.where(np.isnan(columns[role]), np.nan, x)
            for role, x in simulated_columns.items()
            if role in columns
        }
        trial = replace(problem, data=replace(problem.data, columns=columns | simulated_columns))
        search = None
        # Skip sampling if the mode search fails its check.
        if not (fitted.posterior.likelihood.levels or kernel):
            posterior, structure = assemble_posterior(fitted.registry, trial)
            search_result = structure.search(posterior, rng) if structure.search else None
            if search_result and search_result.failure_reason:
                return []
            search = (lambda *_: search_result) if search_result else None
        seed = int(rng.integers(2**31))
        run = run_inference(fitted.registry, trial, seed=seed, ess=_ESS, budget=_BUDGET, search=search)
        ranks = []
        for parameter in free_parameters if run.converged else ():
            draws = run.draws[parameter.name]
            pool = np.append(
                draws[np.linspace(0, len(draws) - 1, _RANK_COUNT - 1, dtype=int)], truth[parameter.name]
            )
            pool = unwrap(pool) if parameter.circular else pool
            ranks.append((np.sum(pool < pool[-1]) + rng.uniform()) / _RANK_COUNT)
        return ranks

    converged_ranks = [
        ranks for ranks in seeded_map(compute_ranks, range(fit_count), rng, on_progress) if ranks
    ]
    if len(converged_ranks) < MIN_FITS / 2:
        raise InputError(
            f"Only {len(converged_ranks)} of {fit_count} simulated fits converged, too few to judge. Most "
            "truths from these priors cannot be detected: raise --calibrate, or fit with narrower priors."
        )
    return Calibration(
        fit_count,
        dict(
            zip((parameter.name for parameter in free_parameters), np.transpose(converged_ranks), strict=True)
        ),
    )
