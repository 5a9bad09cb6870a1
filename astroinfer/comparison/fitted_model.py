"""A stored run with its model rebuilt."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from astroinfer.errors import InputError
from astroinfer.inference.convergence import StoppingCriteria
from astroinfer.inference.evidence import fit_modes, split_by_mode
from astroinfer.inference.generic_kernel import assemble_posterior
from astroinfer.inference.hierarchical.centring import adapt_centring
from astroinfer.inference.hierarchical.integration import verify_quadrature
from astroinfer.inference.multimodal import sample_modes
from astroinfer.inference.optimize.newton import find_mode
from astroinfer.inference.pipeline import rebuild_problem
from astroinfer.inference.sampler import SamplerResult
from astroinfer.model.definition import Problem
from astroinfer.model.modes import Mode, deduplicate_modes
from astroinfer.model.posterior import Posterior
from astroinfer.registry.discovery import Registry
from astroinfer.runs.diagnostics import unwrap
from astroinfer.runs.run import Run


@dataclass(frozen=True)
class FittedModel:
    """A converged run and the posterior that it sampled. A hierarchy's latent values are marginalised."""

    name: str
    run: Run
    registry: Registry
    problem: Problem
    posterior: Posterior

    @classmethod
    def from_run(cls, name: str, run: Run, registry: Registry) -> FittedModel:
        """Rebuild a run's posterior. Raise `InputError` for an unconverged run or a point estimate.

        Parameters
        ----------
        name
            Display name of the run.
        run
            The fitted run.
        registry
            The plugin registry.
        """
        if not run.converged:
            raise InputError(f"{name} cannot be used. {run.doubt}")
        if run.point:
            raise InputError(f"{name} is a point estimate, with no draws. Fit it again with --sampler auto.")
        problem = rebuild_problem(registry, run)
        posterior = adapt_centring(assemble_posterior(registry, problem)[0], run.draws)
        points, rng = posterior.coordinates(run.draws), np.random.default_rng(run.seed)
        while (refined := verify_quadrature(posterior, points[None], rng)) is not posterior:
            posterior = refined
        if posterior.likelihood.doubt:
            raise InputError(f"{name} cannot be used, since {posterior.likelihood.doubt}.")
        return cls(name, run, registry, problem, posterior)

    def get_thinned_draws(self, max_count: int) -> dict[str, np.ndarray]:
        """Return evenly thinned draws by name, in chain order.

        Parameters
        ----------
        max_count
            Maximum number of draws.
        """
        return {name: values[:: -(-len(values) // max_count)] for name, values in self.run.draws.items()}

    @property
    def is_expensive(self) -> bool:
        """Whether thousands of evaluations of the likelihood would be slow."""
        return self.posterior.likelihood.cost >= 10_000

    def get_draws_within_budget(self, max_count: int) -> dict[str, np.ndarray]:
        """Return thinned draws, with a quarter as many if the likelihood `is_expensive`.

        Parameters
        ----------
        max_count
            Maximum number of draws for an inexpensive likelihood.
        """
        return self.get_thinned_draws(max_count // 4 if self.is_expensive else max_count)

    @cached_property
    def mode_points(self) -> list[np.ndarray]:
        """The coordinates of each mode's draws, by decreasing weight, with angles unwrapped."""
        points, rng = self.posterior.coordinates(self.run.draws), np.random.default_rng([self.run.seed, 2])
        return split_by_mode(self.posterior, points, self.run.stats["mode"], rng)

    @cached_property
    def modes(self) -> list[Mode]:
        """A Gaussian fit to each mode. A mode with too few draws uses the dominant mode's covariance."""
        return fit_modes(self.mode_points)

    def find_modes(self, posterior: Posterior) -> list[Mode]:
        """Find the modes of a variant of the posterior by optimising from draws of each fitted mode.

        Parameters
        ----------
        posterior
            The posterior density.
        """
        starts = [z for points in self.mode_points for z in points[:: -(-len(points) // 3)]]
        return deduplicate_modes((find_mode(posterior, start) for start in starts), posterior.space.angles)

    def sample_variant(self, posterior: Posterior, ess: int, rng: np.random.Generator) -> SamplerResult:
        """Sample a variant of the posterior, such as one with held-out rows.

        Parameters
        ----------
        posterior
            The posterior density.
        ess
            Target effective sample size.
        rng
            Random number generator.
        """
        stopping_criteria = StoppingCriteria(ess, self._build_monitor(), budget=0.5)
        return sample_modes(
            posterior, self.find_modes(posterior), self.registry.samplers["auto"], stopping_criteria, rng
        ).sample

    def _build_monitor(self) -> Callable[[np.ndarray], Mapping[str, np.ndarray]]:
        free_parameters = [parameter for parameter in self.posterior.parameters if parameter.free]

        def get_monitored_draws(values: np.ndarray) -> dict[str, np.ndarray]:
            draws = self.posterior.named(values)
            return {
                parameter.name: unwrap(draws[parameter.name]) if parameter.circular else draws[parameter.name]
                for parameter in free_parameters
            }

        return get_monitored_draws
