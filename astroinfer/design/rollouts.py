"""Rollouts: a candidate's gain given earlier observations, averaged over their simulated outcomes.

Each rollout has a truth drawn from the posterior, outcomes simulated from it, and the updated posterior.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from astroinfer.design.forecast import Forecast, PosteriorPredictive
from astroinfer.design.gain import estimate_gains, get_max_nodes
from astroinfer.design.outcome_table import tabulate_outcomes
from astroinfer.design.simulation_model import CandidateSimulator, SimulationModel
from astroinfer.design.utility_functions import TabulatedUtility, Utility, compute_expected_utility
from astroinfer.inference.smc.posterior_update import ParticleSet

_MIN_ESS = 50  # minimum ESS of a typical rollout
_ROLLOUT_COUNT = 40


class SelectedCandidate(NamedTuple):
    """A selected candidate, with its gain given earlier selections, the error and the estimation method."""

    row: int
    value: float
    error: float
    method: str


class ImportanceRollouts:
    """Rollouts that reweight the current draws, which is valid for a few bits of gain."""

    def __init__(
        self,
        predictive: PosteriorPredictive,
        utility: TabulatedUtility,
        errors: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.predictive, self.utility, self.errors, self.rng = predictive, utility, errors, rng
        self.truths = rng.choice(predictive.size, 128, p=predictive.weights)
        self.weights = predictive.weights[None]

    def condition_on(self, row: int) -> bool:
        """Reweight each rollout by a simulated observation.

        Parameters
        ----------
        row
            Index of the candidate.

        Returns
        -------
        bool
            Whether the effective sample size is still sufficient.
        """
        predictive = self.predictive
        log_likelihoods = predictive.log_density(row, predictive.simulate(row, self.rng)[0][self.truths])
        weights = self.weights * np.exp(
            np.maximum(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True), -100)
        )
        self.weights = np.maximum(weights / weights.sum(axis=1, keepdims=True), 1e-100)
        return min(1, predictive.ess / predictive.size) / (self.weights**2).sum(axis=1).mean() > _MIN_ESS

    def estimate_gains(self, rows: np.ndarray) -> list[SelectedCandidate]:
        """Estimate the mean gains over rollouts.

        The bias is estimated from the half of the draws that contains each truth.

        Parameters
        ----------
        rows
            Indices of the candidates.

        Returns
        -------
        list[SelectedCandidate]
            One entry for each of `rows`.
        """
        is_second_half, selections = self.predictive.chain_positions >= 0.5, []
        half_weights = self.weights * (is_second_half == is_second_half[self.truths, None])
        stacked_weights = np.vstack([self.weights, half_weights / half_weights.sum(axis=1, keepdims=True)])
        for row in rows:
            table = tabulate_outcomes(self.predictive, row, self.rng, get_max_nodes(self.utility))
            full_gains, half_gains = compute_expected_utility(self.utility, table, stacked_weights)[
                0
            ].reshape(2, -1)
            corrected = 2 * full_gains - half_gains
            error = math.hypot(
                corrected.std() / math.sqrt(len(full_gains)),
                (half_gains - full_gains).mean(),
                self.errors[row],
            )
            selections.append(SelectedCandidate(row, corrected.mean(), error, "reweighted"))
        return selections


class ParticleRollouts:
    """Rollouts that each update their own particles by SMC, and so do not saturate."""

    def __init__(
        self,
        simulation_model: SimulationModel,
        candidate_simulator: CandidateSimulator,
        draws: Mapping[str, np.ndarray],
        build_utility: Callable[[Mapping[str, np.ndarray]], Utility],
        rng: np.random.Generator,
    ) -> None:
        """Initialise each rollout with a subsample of the current posterior.

        Parameters
        ----------
        simulation_model
            The model and its current data.
        candidate_simulator
            Simulator of the candidates.
        draws
            Draws by parameter name, each of shape (draws,).
        build_utility
            Maps a rollout's draws to its utility.
        rng
            Random number generator.
        """
        self.simulation_model = simulation_model
        self.candidate_simulator = candidate_simulator
        self.build_utility = build_utility
        self.rng = rng
        self.count = 0
        self.draws, points = dict(draws), simulation_model.posterior.coordinates(draws)
        needs_replacement = len(points) < simulation_model.size
        initial_indices = (
            rng.choice(len(points), simulation_model.size, replace=needs_replacement)
            for _ in range(_ROLLOUT_COUNT)
        )
        self.particle_sets = [
            ParticleSet(
                simulation_model.posterior,
                points[i],
                np.full(simulation_model.size, 1 / simulation_model.size),
            )
            for i in initial_indices
        ]

    def advance_to(self, selected_rows: Sequence[int]) -> None:
        """Update each rollout with the observations that it has not yet simulated.

        Parameters
        ----------
        selected_rows
            Indices of all candidates selected so far, in order.
        """
        if not self.count:
            self.truths = self._draw_stratified_truths(selected_rows[0])
        rows, self.count, self.states = selected_rows[self.count :], len(selected_rows), []
        for i, truth in enumerate(self.truths):
            self.particle_sets[i] = particles = self.candidate_simulator.simulate_observations(
                self.particle_sets[i], rows, truth, self.rng
            )[0]
            values = particles.draw_values(self.rng)
            self.states.append(
                (
                    self.candidate_simulator.build_forecast(particles, values),
                    self.build_utility(self.simulation_model.derive_reported_draws(values, self.rng)),
                )
            )

    def _draw_stratified_truths(self, row: int) -> list[dict[str, np.ndarray]]:
        """Draw truths stratified by their outcome at `row`, which determines most of the remaining gain."""
        forecast = self.candidate_simulator.select_rows([row]).build_forecast(
            self.particle_sets[0], self.draws
        )
        outcomes = forecast.simulate(0, self.rng)[0]
        order = np.argsort(outcomes.reshape(len(outcomes), -1)[:, 0])
        quantile_indices = (
            (np.arange(_ROLLOUT_COUNT) + self.rng.uniform(size=_ROLLOUT_COUNT)) * len(order) / _ROLLOUT_COUNT
        )
        return [{name: x[[i]] for name, x in self.draws.items()} for i in order[quantile_indices.astype(int)]]

    def estimate_gains(self, rows: np.ndarray) -> list[SelectedCandidate]:
        """Estimate the mean gains over rollouts.

        Parameters
        ----------
        rows
            Indices of the candidates.

        Returns
        -------
        list[SelectedCandidate]
            One entry for each of `rows`.
        """
        estimates = [
            estimate_gains(_select_rows(forecast, rows), utility, self.rng)
            for forecast, utility in self.states
        ]
        values = np.array([estimate.value for estimate in estimates])
        errors = np.array([estimate.error for estimate in estimates])
        error = np.hypot(values.std(axis=0, ddof=1) / math.sqrt(len(values)), errors.mean(axis=0))
        return [
            SelectedCandidate(*fields, "refitted")
            for fields in zip(rows, values.mean(axis=0), error, strict=True)
        ]


def _select_rows(forecast: Forecast, rows: np.ndarray) -> Forecast:
    return replace(forecast, rows={name: column[rows] for name, column in forecast.rows.items()})
