"""The kernel of one sightline: the core's HMC, with this model's mode search and jumps."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from astroinfer.sdk import (
    BlockDensity,
    ConvergenceThresholds,
    CoresetHMCKernel,
    Draws,
    Kernel,
    Parameter,
    Posterior,
    Problem,
    StoppingCriteria,
    resolve,
)
from astroinfer_extinction.inference.jumps import build_jumps
from astroinfer_extinction.inference.mode_search import find_modes
from astroinfer_extinction.model.likelihood import build_likelihood
from astroinfer_extinction.model.priors import (
    NUISANCE_PREFIXES,
    compute_log_order_normaliser,
    declare_parameters,
    derive_parameters,
    get_slot_count,
)
from astroinfer_extinction.model.stars import check_edges_cover_stars
from astroinfer_extinction.model.transforms import build_transforms
from astroinfer_extinction.model.variants import MAX_STEPS

_SMALL_SLOT_COUNT = 3


class SightlineKernel(CoresetHMCKernel):
    """The sampler of one profile, with a fixed number of clouds or steps.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.
    parameters
        The resolved parameters.
    """

    name = "hmc-jumps"
    remedy = "Try a larger --budget, narrower priors, or another profile"

    def __init__(self, problem: Problem, parameters: Sequence[Parameter]) -> None:
        self.problem, self.parameters = problem, parameters
        self._is_monotone = problem.options["profile"] == "monotone"
        self.thresholds = ConvergenceThresholds(
            nuisance_prefixes=NUISANCE_PREFIXES,
            max_log_evidence_error=np.inf if self._is_monotone else 0.5,
            min_variant_probability=0.02,
        )

    def start(self, criteria: StoppingCriteria, rng: np.random.Generator, previous: Kernel | None) -> None:
        """Find the modes, from those of `previous` if there is one."""
        super().start(criteria, rng, previous)
        check_edges_cover_stars(self.problem)
        criteria.progress("Searching", 0.0)
        self.density = build_density(self.problem, self.parameters)
        start = None
        if isinstance(previous, SightlineKernel):
            draws = previous.density.compute_draws(previous.modes[0].position)
            start = {p.name: float(draws[p.name]) for p in previous.parameters if p.prior is not None}
        self.modes = find_modes(self.problem, self.density, start)
        self.jumps = build_jumps(self.density)
        self.log_copies = compute_log_order_normaliser(self.parameters)

    def screen(self, criteria: StoppingCriteria) -> None:
        """Sample clouds on a twentieth of the budget. A count of steps is screened by Laplace's method."""
        if not self._is_monotone:
            super().screen(replace(criteria, budget=criteria.budget / 20))

    def collect_draws(self) -> Draws:
        """Return the parameters and the reddenings at the reference distances."""
        draws = self.density.compute_draws(self.points)
        draws = {p.name: draws[p.name] for p in self.parameters if p.prior is not None}
        return draws | derive_parameters(self.problem, self.parameters, draws)


def build_density(problem: Problem, parameters: Sequence[Parameter]) -> BlockDensity:
    """Build the posterior of `problem`, with unused clouds or steps so that all counts share its programs."""
    count, option = get_slot_count(problem), "clouds" if problem.options["profile"] == "clouds" else "steps"
    slot_count = _SMALL_SLOT_COUNT if count <= _SMALL_SLOT_COUNT else MAX_STEPS
    padded_problem = replace(problem, options={**problem.options, option: slot_count})
    by_name = {parameter.name: parameter for parameter in parameters}
    padded = [by_name.get(p.name) or resolve([p], {})[0] for p in declare_parameters(padded_problem)]
    likelihood = build_likelihood(problem)
    posterior = Posterior.of(padded, likelihood, build_transforms(padded))
    posterior = posterior.with_constants(used_slots=np.array(float(count)))
    is_free = np.isin(posterior.space.coordinates, list(by_name))
    # Without outliers, an outlying star's density would underflow in single precision.
    dtype = np.float64 if by_name["outlier_fraction"].prior == 0 else np.float32
    return BlockDensity(posterior, is_free, dtype).select_rows(np.argsort(likelihood.rows["x"]))
