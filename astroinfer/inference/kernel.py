"""The interface through which a plugin supplies its own transition kernel or sampling algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from astroinfer.errors import ModelError
from astroinfer.inference.convergence import (
    DEFAULT_THRESHOLDS,
    ConvergenceReport,
    ConvergenceThresholds,
    Diagnostics,
    StoppingCriteria,
    diagnose_draws,
    sample_until_converged,
)
from astroinfer.inference.importance.bridge_sampling import Evidence
from astroinfer.inference.importance.population_monte_carlo import adaptive_importance
from astroinfer.inference.results import InferenceResult
from astroinfer.model.definition import Draws
from astroinfer.model.modes import Mode
from astroinfer.model.parameters import Parameter
from astroinfer.model.posterior import Posterior
from astroinfer.runs.diagnostics import ConvergenceDiagnostics, unwrap

SCREENING_ESS = 250  # sufficient for the evidence of a variant that may not be selected


class Kernel(ABC):
    """The sampler of one variant of a model. Constructing it is cheap; `start` does the set-up.

    Attributes
    ----------
    name
        The value of ``--sampler``.
    exclusive_reason
        Why the core's samplers do not suit the model. If it is empty, the user may select any of them.
    is_fallback
        Whether ``auto`` tries the core's samplers first, and uses this kernel only if they fail.
    has_preliminary_evidence
        Whether `estimate_evidence` gives a rough ln Z straight after `start`. A variant that this rules out
        is then not screened.
    thresholds
        The limits of convergence.
    rng
        The source of all randomness, from `start` on.
    """

    name: str
    exclusive_reason: str = ""
    is_fallback: bool = False
    has_preliminary_evidence: bool = False
    thresholds: ConvergenceThresholds = DEFAULT_THRESHOLDS
    rng: np.random.Generator

    def start(self, criteria: StoppingCriteria, rng: np.random.Generator, previous: Kernel | None) -> None:
        """Prepare to sample: compile, search and warm up.

        Parameters
        ----------
        criteria
            Those of the fit.
        rng
            The random generator.
        previous
            The kernel of the preceding variant, whose adaptation may be reused.
        """
        self.rng = rng

    @abstractmethod
    def sample(self, criteria: StoppingCriteria) -> InferenceResult:
        """Sample until `criteria` are met or the budget is exhausted. A later call may ask for more."""

    def screen(self, criteria: StoppingCriteria) -> None:
        """Sample just enough for `estimate_evidence`, for a fit with `criteria`."""
        self.sample(replace(criteria, ess=min(criteria.ess, SCREENING_ESS)))

    def estimate_evidence(self) -> Evidence:
        """Return ln Z and its error from the draws so far. A model with variants needs it."""
        raise ModelError(f"The kernel {self.name} does not estimate the evidence that variants need.")

    def collect_draws(self) -> Draws:
        """Return the draws so far by parameter name, each of shape (chains, draws)."""
        raise ModelError(f"The kernel {self.name} does not provide the draws that model averaging needs.")


class IncrementalKernel(Kernel):
    """A kernel that advances in rounds. The core computes the diagnostics, and decides when to stop.

    Attributes
    ----------
    parameters
        The variant's parameters. Those that are free or vary must converge.
    remedy
        The sentence that follows a failed criterion.
    """

    parameters: Sequence[Parameter]
    remedy: str = "Try a larger --budget, or narrower priors"

    @abstractmethod
    def advance(self, criteria: StoppingCriteria, report: ConvergenceReport | None) -> bool:
        """Add draws, and return False instead if the budget is exhausted.

        Parameters
        ----------
        criteria
            The target ESS and the budget.
        report
            The state of the draws so far; None in the first call of each `sample`.
        """

    @abstractmethod
    def collect_draws(self) -> Draws:
        """Return the draws so far by parameter name, each of shape (chains, draws)."""

    def complete_result(self, result: InferenceResult) -> InferenceResult:
        """Return `result` with what only the kernel knows, such as ``stats["lp"]``."""
        return result

    def sample(self, criteria: StoppingCriteria) -> InferenceResult:
        """Call `advance` until the draws meet `criteria`, or the budget is exhausted."""
        draws: Draws = {}
        free_names = {parameter.name for parameter in self.parameters if parameter.free}
        free_names -= {
            p.name for p in self.parameters if p.free and p.prior.null_probability
        }  # may stay at 0
        angle_names = {parameter.name for parameter in self.parameters if parameter.circular}

        def diagnose() -> Diagnostics:
            nonlocal draws
            draws = self.collect_draws()
            return diagnose_draws(
                {
                    name: unwrap(values) if name in angle_names else values
                    for name, values in draws.items()
                    if name in free_names or np.ptp(values) > 0
                }
            )

        self.advance(criteria, None)
        report = sample_until_converged(
            diagnose, lambda report: self.advance(criteria, report), criteria, self.remedy, self.thresholds
        )
        stats = {"mode": np.zeros(next(iter(draws.values())).shape, dtype=int)}
        return self.complete_result(
            InferenceResult(self.name, draws, report.diagnostics, stats, report.failure_reason)
        )


class ImportanceKernel(Kernel):
    """Adaptive importance sampling, for a costly and roughly Gaussian posterior.

    Attributes
    ----------
    stratified_name
        The parameter along which the posterior is least Gaussian; by default the first.
    """

    name = "importance"
    stratified_name: str = ""

    @abstractmethod
    def find_modes(self) -> tuple[Posterior, Sequence[Mode]]:
        """Return the posterior, and the modes that the first proposal covers."""

    def sample(self, criteria: StoppingCriteria) -> InferenceResult:
        """Find the modes, and adapt the proposal until the weights meet `criteria`."""
        criteria.progress("Searching", 0.0)
        posterior, modes = self.find_modes()
        names = [name for name, _ in posterior.space.families]
        axis = names.index(self.stratified_name) if self.stratified_name in names else 0
        result = adaptive_importance(posterior, modes, criteria, self.rng, axis)
        return InferenceResult(
            self.name,
            {parameter.name: result.draws[parameter.name] for parameter in posterior.parameters},
            {
                parameter.name: ConvergenceDiagnostics(result.ess)
                for parameter in posterior.parameters
                if parameter.free
            },
            {"mode": np.zeros(result.points.shape[:2], dtype=int)},
            result.failure_reason,
            details=result.details,
            log_evidence=result.log_evidence,
            posterior=posterior,
            points=result.points,
        )
