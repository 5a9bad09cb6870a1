"""The fitted model and the helpers that the conformance checks share."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from astroinfer.inference.generic_kernel import assemble_posterior
from astroinfer.inference.pipeline import rebuild_problem
from astroinfer.model.definition import Problem
from astroinfer.model.posterior import Posterior
from astroinfer.registry.discovery import Registry
from astroinfer.runs.diagnostics import unwrap
from astroinfer.runs.run import Run

MAX_Z_SCORE = 5.0
"""The z-score above which a statistical check fails; false alarms are negligible at this threshold."""


class CheckFailedError(Exception):
    """The model fails a check. The message describes the failure and its likely cause."""


class NotApplicableError(Exception):
    """A check does not apply to this model. The message gives the reason."""


@dataclass(frozen=True)
class Trial:
    """A run and the plugins that produced it: the input of every check.

    Attributes
    ----------
    candidates
        A table of candidate observations, for a design whose columns are not among the data's.
    registry, run
        The loaded plugins, and the fit to check.
    """

    registry: Registry
    run: Run
    candidates: Any = None

    def rng(self) -> np.random.Generator:
        """Create a new generator, so that a check's result does not depend on which other checks ran."""
        return np.random.default_rng([self.run.seed, 7])

    @cached_property
    def problem(self) -> Problem:
        """The `Problem` rebuilt from the run."""
        return rebuild_problem(self.registry, self.run)

    @cached_property
    def has_likelihood(self) -> bool:
        """Whether the model implements the likelihood hook."""
        return self.registry.find_likelihood(self.problem) is not None

    @cached_property
    def posterior(self) -> Posterior:
        """The `Posterior` rebuilt from the run."""
        if not self.has_likelihood:
            raise NotApplicableError("the model has its own kernel, and hands the core no likelihood")
        return assemble_posterior(self.registry, self.problem)[0]

    @cached_property
    def points(self) -> np.ndarray:
        """The coordinates of the dominant mode's draws, shape (n, d), by increasing distance from the
        median.
        """
        z = self.posterior.coordinates(self.run.mode_draws())
        for j in np.flatnonzero(self.posterior.space.angles):
            z[:, j] = unwrap(z[:, j])
        return z[np.argsort((((z - np.median(z, axis=0)) / z.std(axis=0).clip(1e-300)) ** 2).sum(axis=1))]

    @cached_property
    def widths(self) -> np.ndarray:
        """The conditional posterior standard deviation of each coordinate, shape (d,)."""
        marginal_sd = self.points.std(axis=0)
        if not marginal_sd.all():
            raise CheckFailedError(
                f"the fit never moved {self.posterior.space.coordinates[marginal_sd.argmin()]}"
            )
        correlation = np.atleast_2d(np.corrcoef(self.points.T))
        return marginal_sd / np.sqrt(np.linalg.pinv(correlation, hermitian=True).diagonal())


def compute_z_score(terms: np.ndarray) -> np.ndarray:
    """Compute the z-score of the sum of `terms` along the last axis, under the hypothesis of zero mean."""
    return terms.sum(axis=-1) / np.sqrt((terms**2).sum(axis=-1) + 1e-12)


def replace_measurements(problem: Problem, simulated_columns: dict[str, np.ndarray]) -> Problem:
    """Return `problem` with its data columns replaced from `simulated_columns`, omitting the latent
    values.
    """
    columns = problem.data.columns
    if not simulated_columns.keys() & columns.keys():
        raise CheckFailedError(
            f"the simulator draws {', '.join(simulated_columns)}, which is not a column of the data. Name "
            "Likelihood.observed after its role, or give Model.simulate"
        )
    columns = {name: simulated_columns.get(name, column) for name, column in columns.items()}
    return replace(problem, data=replace(problem.data, columns=columns))
