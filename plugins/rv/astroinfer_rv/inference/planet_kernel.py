"""The kernel of one planet count: rounds of annealed SMC, each started from the proposals of the last."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from astroinfer.sdk import (
    ConvergenceReport,
    ConvergenceThresholds,
    Draws,
    Evidence,
    IncrementalKernel,
    InferenceResult,
    Kernel,
    Parameter,
    Problem,
    StoppingCriteria,
)
from astroinfer_rv.inference.adaptive_smc import PlanetSMC
from astroinfer_rv.model.derived import derive_parameters
from astroinfer_rv.model.priors import NUISANCE_PREFIXES
from astroinfer_rv.model.variants import set_planet_count
from astroinfer_rv.model.whitened_posterior import WhitenedPosterior

_CHAIN_COUNT = 4
_MIN_ROWS_PER_PLANET = 15  # with fewer, the posterior is rarely a few near-Gaussian modes


class PlanetKernel(IncrementalKernel):
    """The first choice, except for a fixed count in plenty of data with Gaussian white noise.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.
    parameters
        The resolved parameters.
    """

    name = "annealed-smc"
    remedy = "Try a larger --budget, narrower priors, or fewer planets"
    thresholds = ConvergenceThresholds(tail_ess_fraction=0.4)  # Rare narrow modes lower the tail ESS.
    smc: PlanetSMC

    def __init__(self, problem: Problem, parameters: Sequence[Parameter]) -> None:
        self.problem, self.parameters, options = problem, parameters, problem.options
        period_count = sum(parameter.free for parameter in parameters if parameter.name.startswith("period["))
        if options["planets"] == "auto":
            self.exclusive_reason = "it needs a number of planets, such as --set planets=1"
        elif options["noise"] == "white" and options["trend"] != "auto" and not options["outliers"]:
            self.is_fallback = len(problem.data) >= _MIN_ROWS_PER_PLANET * period_count
        if options["noise"] == "auto":
            self.has_preliminary_evidence = True
            self.thresholds = replace(self.thresholds, nuisance_prefixes=(*NUISANCE_PREFIXES, "jitter"))

    def start(self, criteria: StoppingCriteria, rng: np.random.Generator, previous: Kernel | None) -> None:
        """Add planets one at a time, from the count of `previous` or from none."""
        super().start(criteria, rng, previous)
        smc = previous.smc if isinstance(previous, PlanetKernel) else None
        for count in range(smc.model.planet_count + 1 if smc else 0, self.problem.options["planets"] + 1):
            self.smc = smc = PlanetSMC(WhitenedPosterior(*set_planet_count(self.problem, count)), smc, rng)

    def screen(self, criteria: StoppingCriteria) -> None:
        """Run rounds until the evidence is steady."""
        self.smc.refine_evidence(criteria.budget)

    def estimate_evidence(self) -> Evidence:
        """Return ln Z, pooled over the retained rounds."""
        return Evidence(*self.smc.log_evidence)

    def advance(self, criteria: StoppingCriteria, report: ConvergenceReport | None) -> bool:
        """Run one more round."""
        if report is not None:
            return self.smc.extend_draws(criteria.ess, criteria.budget)
        self.screen(criteria)
        return True

    def collect_draws(self) -> Draws:
        """Return every parameter's draws, with exchangeable planets sorted by period."""
        model, evaluations = self.smc.model, self.get_evaluations()
        columns = model.unpack_parameters(evaluations.reshape(-1, evaluations.shape[-1]))
        values = {name: column.reshape(_CHAIN_COUNT, -1) for name, column in columns.items()}
        values = derive_parameters(model.problem, model.parameters, model.groups, values, self.rng)
        return {parameter.name: values[parameter.name] for parameter in model.parameters}

    def get_evaluations(self) -> np.ndarray:
        """Return each draw's log density, log-likelihood and parameters, shape (chains, draws, columns)."""
        evaluations = np.concatenate([result.evaluations for result in self.smc.result_rounds])
        return evaluations.reshape(_CHAIN_COUNT, -1, evaluations.shape[1])

    def complete_result(self, result: InferenceResult) -> InferenceResult:
        """Add the log densities and the evidence."""
        return replace(
            result,
            stats={"lp": self.get_evaluations()[..., 0], **result.stats},
            details={"evidence": self.name},
            log_evidence=self.estimate_evidence()._asdict(),
        )
