"""Simulated cycles of observe, infer and design."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from astroinfer.design.decisions import EstimateLoss
from astroinfer.design.gain import estimate_gains
from astroinfer.design.schedule import GreedySelector, TimeSlots, select_observations
from astroinfer.design.simulation_model import CandidateSimulator, Draws, SimulationModel
from astroinfer.design.utility_functions import TotalInformationGain, build_marginal_utility
from astroinfer.errors import InputError
from astroinfer.inference.smc.posterior_update import ParticleSet

STRATEGIES = ("adaptive", "random", "even")


class CampaignHistory(NamedTuple):
    """One simulated campaign of n observations, with the posterior of p tracked parameters at each step.

    Attributes
    ----------
    start
        The initial measurements.
    rows, outcomes
        Indices of the observed candidates, and their simulated outcomes.
    covariance
        Posterior covariance after 0 to n observations, shape (n + 1, p, p).
    loss
        Minimum expected loss, shape (n + 1,). NaN if no loss was specified.
    ranks
        CDF of the final posterior at each true value, shape (p,).
    unsettled
        Number of posteriors whose particles did not decorrelate within the move limit.
    """

    start: np.ndarray
    rows: np.ndarray
    outcomes: np.ndarray
    covariance: np.ndarray
    loss: np.ndarray
    ranks: np.ndarray
    unsettled: int


@dataclass(frozen=True)
class CampaignSimulator:
    """Simulator of sequential observations, which uses each candidate at most once.

    Attributes
    ----------
    cost
        Cost of each candidate, shape (candidates,).
    tracked
        Names of the parameters whose posterior is recorded.
    about
        Parameters of interest for adaptive selection. By default, all.
    in_order
        Whether to observe chronologically: plan all remaining observations, make the earliest, and replan.
    """

    simulation_model: SimulationModel
    candidate_simulator: CandidateSimulator
    cost: np.ndarray
    slots: TimeSlots | None
    tracked: Sequence[str]
    about: Sequence[str] = ()
    loss: EstimateLoss | None = None
    in_order: bool = False

    def __post_init__(self) -> None:
        if not self.candidate_simulator.can_append:
            raise InputError(
                "These candidates are not more rows like the data (a new instrument's are not), and the "
                "model's design has no `absorb` to say how they would join them. So no campaign can be "
                "simulated."
            )

    def run_campaign(
        self, strategy: str, count: int, particles: ParticleSet, truth: Draws, rng: np.random.Generator
    ) -> CampaignHistory:
        """Simulate one campaign.

        Parameters
        ----------
        strategy
            One of `STRATEGIES`.
        count
            Number of observations.
        particles
            Particles of the current posterior.
        truth
            True parameter values by name, each of shape (1,).
        rng
            Random number generator.

        Returns
        -------
        CampaignHistory
            The observations and the posterior after each.
        """
        rows: list[int] = []
        is_available, outcomes, states = np.ones(len(self.cost), dtype=bool), [], []
        even_indices = _generate_even_indices(len(is_available), count)
        initial_likelihood = particles.posterior.likelihood
        while True:
            values = particles.draw_values(rng)
            draws = self.simulation_model.derive_reported_draws(values, rng)
            loss = (
                -self.loss.compute_utility(
                    draws, np.full((1, len(particles.points)), 1 / len(particles.points))
                )[0]
                if self.loss
                else np.nan
            )
            states.append(
                (
                    np.atleast_2d(np.cov([draws[name] for name in self.tracked])),
                    loss,
                    not particles.is_decorrelated,
                )
            )
            if len(rows) == count:
                break
            if not is_available.any():
                raise InputError(
                    f"Only {len(rows)} observations can be scheduled. Give more candidates, or fewer steps."
                )
            available_rows = np.flatnonzero(is_available)
            if strategy == "adaptive":
                row = self._select_adaptive_row(
                    particles, values, draws, available_rows, count - len(rows), rng
                )
            else:
                row = int(
                    rng.spawn(1)[0].choice(available_rows)
                    if strategy == "random"
                    else available_rows[np.abs(available_rows - next(even_indices)).argmin()]
                )
            is_available[row] = False
            if self.slots:
                is_available &= self.slots.is_compatible_with(self.slots, row)
                if self.in_order and strategy == "adaptive":
                    is_available &= self.slots.start >= self.slots.start[row]
            particles, new_outcomes = self.candidate_simulator.simulate_observations(
                particles, [row], truth, rng
            )
            rows.append(row)
            outcomes += new_outcomes
        draws_with_truth = self.simulation_model.derive_reported_draws(
            {name: np.append(values[name], truth[name]) for name in values}, rng
        )
        ranks = np.array(
            [np.mean(draws_with_truth[name][:-1] < draws_with_truth[name][-1]) for name in self.tracked]
        )
        covariance, losses, is_unmixed = map(np.array, zip(*states, strict=True))
        return CampaignHistory(
            initial_likelihood.rows[initial_likelihood.observed],
            np.array(rows),
            np.array(outcomes),
            covariance,
            losses,
            ranks,
            int(is_unmixed.sum()),
        )

    def _select_adaptive_row(
        self,
        particles: ParticleSet,
        values: Draws,
        draws: Mapping[str, np.ndarray],
        available_rows: np.ndarray,
        count: int,
        rng: np.random.Generator,
    ) -> int:
        """Return the available row that the adaptive strategy observes next."""
        forecast = self.candidate_simulator.select_rows(available_rows).build_forecast(particles, values)
        utility = build_marginal_utility(self.about, draws) if self.about else TotalInformationGain()
        selector = GreedySelector(
            forecast, utility, estimate_gains(forecast, utility, rng), self.cost[available_rows], rng
        )
        if not (self.in_order and self.slots):
            return int(available_rows[select_observations([selector], 1)[0][0][1].row])
        slots = TimeSlots(self.slots.start[available_rows], self.slots.end[available_rows], self.slots.gap)
        selected_rows = [selection.row for _, selection in select_observations([selector], count, [slots])[0]]
        return int(available_rows[min(selected_rows, key=lambda row: slots.start[row])])


def _generate_even_indices(size: int, count: int) -> Iterator[float]:
    """Yield `count` evenly spaced fractional indices below `size`, in farthest-point order."""
    indices = np.linspace(0, size - 1, count) if count > 1 else np.array([(size - 1) / 2])
    distance = np.full(count, np.inf)
    for _ in range(count):
        index = indices[::-1][distance[::-1].argmax()]
        distance = np.minimum(distance, np.abs(indices - index))
        yield index
