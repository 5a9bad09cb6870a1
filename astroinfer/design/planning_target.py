"""The planner's representation of one run: its model, draws and candidates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from astroinfer.design.candidates import Candidates, ObservingWindow, build_candidates
from astroinfer.design.default_design import resolve_design
from astroinfer.design.forecast import Forecast
from astroinfer.design.simulation_model import SimulationModel
from astroinfer.design.time_conversion import TimeConverter
from astroinfer.errors import InputError
from astroinfer.inference.generic_kernel import assemble_posterior
from astroinfer.inference.pipeline import rebuild_problem
from astroinfer.model.design import Design, Offer
from astroinfer.registry.discovery import Registry
from astroinfer.runs.diagnostics import unwrap
from astroinfer.runs.run import Run
from astroinfer.tables.roles import Dataset, Role

_MAX_DRAWS_PER_ESS = 2  # draws per effective draw; more add cost without accuracy


@dataclass(frozen=True)
class PlanningTarget:
    """A run and its candidate observations.

    Attributes
    ----------
    simulation_model
        None for a model without a likelihood, whose design then defines the outcome.
    max_draws
        Maximum number of the run's draws to use.
    roles
        The roles of the model's data.
    """

    name: str
    run: Run
    simulation_model: SimulationModel | None
    design: Design
    window: ObservingWindow
    time_converter: TimeConverter
    max_draws: int
    roles: Sequence[Role] = ()

    @classmethod
    def from_run(
        cls,
        registry: Registry,
        name: str,
        run: Run,
        window: ObservingWindow,
        max_draws: int,
        target: Sequence[float] | None = None,
        time_offset: float | None = None,
        about: Sequence[str] = (),
    ) -> PlanningTarget:
        """Rebuild a run's model for planning.

        Parameters
        ----------
        registry
            The plugin registry.
        name
            Display name of the run.
        run
            The fitted run.
        window
            The requested candidates and constraints.
        max_draws
            Maximum number of draws to use.
        target
            Right ascension and declination in degrees, overriding the design's.
        time_offset
            Offset in days, if the run's data declare none.
        about
            Names of the parameters of interest.
        """
        problem = rebuild_problem(registry, run)
        design = resolve_design(registry, problem, run.details)
        design = design.bind_run(run) if design.bind_run else design
        design = replace(design, offer=design.aimed(about)) if design.aimed else design
        lacks_likelihood = design.outcome and registry.find_likelihood(problem) is None
        offset = time_offset if run.data.time_offset is None else run.data.time_offset
        if time_offset is not None and time_offset != offset:
            raise InputError(
                f"The data of {name} declare the time_offset {offset:.10g}. Leave out --time-offset."
            )
        time_converter = TimeConverter(
            run.data.time_system, offset, design.target if target is None else target
        )
        return cls(
            name,
            run,
            None if lacks_likelihood else SimulationModel(*assemble_posterior(registry, problem)),
            design,
            window,
            time_converter,
            max_draws,
            problem.model.roles,
        )

    @cached_property
    def candidates(self) -> Candidates:
        return build_candidates(self.design, self.run.data, self.time_converter, self.window)

    @cached_property
    def ess(self) -> float:
        """The minimum effective sample size over the run's parameters."""
        ess_values = [quantity.ess_bulk for quantity in self.run.quantities.values() if quantity.ess_bulk]
        return min(min(ess_values, default=self.run.ess), next(iter(self.run.posterior.values())).size)

    @cached_property
    def draws(self) -> dict[str, np.ndarray]:
        """The draws used for planning, evenly thinned and in chain order."""
        draw_count = next(iter(self.run.posterior.values())).size
        count = int(min(draw_count, self.max_draws, max(_MAX_DRAWS_PER_ESS * self.ess, 4000)))
        indices = np.linspace(0, draw_count - 1, count).astype(int)
        return {name: values[indices] for name, values in self.run.draws.items()}

    @cached_property
    def offer(self) -> Offer:
        return self.design.offer(self.candidates.table, self.draws)

    @cached_property
    def forecast(self) -> Forecast:
        return self._build_forecast(self.offer, self.draws)

    @property
    def cost(self) -> np.ndarray | None:
        """The user's cost of each candidate, or else the model's."""
        return self.candidates.table.columns.get("cost", self.offer.cost)

    def build_subsampled_forecast(self, table: Dataset, count: int) -> Forecast:
        """Build a forecast of other candidates from a subsample of the draws.

        Parameters
        ----------
        table
            The candidates.
        count
            Maximum number of draws.
        """
        draw_count = len(next(iter(self.draws.values())))
        subsample = {
            name: values[np.linspace(0, draw_count - 1, min(count, draw_count)).astype(int)]
            for name, values in self.draws.items()
        }
        return self._build_forecast(self.design.offer(replace(table, notes=()), subsample), subsample)

    def _build_forecast(self, offer: Offer, draws: Mapping[str, np.ndarray]) -> Forecast:
        draw_count = len(next(iter(draws.values())))
        if self.simulation_model is None:
            assert self.design.outcome
            ess = min(self.ess, draw_count)
            return Forecast(self.design.outcome, draws, offer.rows, offer.constants, ess, offer.local, True)
        return Forecast.from_posterior(
            self.simulation_model.posterior, offer, draws, min(self.ess, draw_count), self.design.outcome
        )


def unwrap_circular_draws(run: Run, draws: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return `draws` with circular parameters unwrapped around their means.

    Parameters
    ----------
    run
        The fitted run.
    draws
        Draws by parameter name, each of shape (draws,).
    """
    return {
        name: unwrap(values) if run.quantities[name].circular else values for name, values in draws.items()
    }
