"""Greedy selection of several observations.

Each maximises the gain conditional on the earlier selections, whose outcomes are unknown. By the chain
rule, these gains sum to the gain of the schedule.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from astroinfer.design.forecast import PosteriorPredictive
from astroinfer.design.gain import ERROR_FLOOR, Gains
from astroinfer.design.gaussian_gain import Covariance, GaussianGains, VectorGaussianGains
from astroinfer.design.rollouts import ImportanceRollouts, ParticleRollouts, SelectedCandidate
from astroinfer.design.utility_functions import (
    CustomUtility,
    LabelInformationGain,
    MarginalInformationGain,
    TotalInformationGain,
    Utility,
)
from astroinfer.model.design import VectorMoments
from astroinfer.runtime.progress import Progress, ignore_progress

_MAX_PARTICLE_UPDATES = 30  # observations, after which each rollout's posterior is approximated as normal


@dataclass
class GreedySelector:
    """One object's candidates, and their gains conditional on those already selected.

    Gains are in closed form if the outcomes are nearly jointly normal. Otherwise they are averaged over
    rollouts: `ImportanceRollouts` while their ESS is sufficient, then `ParticleRollouts`.

    Attributes
    ----------
    individual_gains
        The candidates' gains before any selection.
    cost
        Cost of each candidate, shape (candidates,).
    max_draws
        Number of draws that `GaussianGains` stores.
    build_particle_rollouts
        Factory of `ParticleRollouts`, or None if the candidates cannot be appended to the data.
    shared_noise, clashes, vector_moments
        As in `Offer`.
    """

    predictive: PosteriorPredictive
    utility: Utility
    individual_gains: Gains
    cost: np.ndarray
    rng: np.random.Generator
    shared_noise: Covariance | None = None
    max_draws: int = 2000
    build_particle_rollouts: Callable[[], ParticleRollouts] | None = None
    clashes: Callable[[int], np.ndarray] | None = None
    rescaled: bool = False  # use the normal approximation only for the remaining fraction of each gain
    vector_moments: VectorMoments | None = None

    def __post_init__(self) -> None:
        self.selected_rows: list[int] = []
        self._gaussian_gains: Sequence[GaussianGains | VectorGaussianGains] = []
        self._rollouts: ImportanceRollouts | ParticleRollouts | None = None
        self._cached_selections: dict[int, SelectedCandidate] = {}
        self._conditioned_count = 0
        self._has_white_noise = not (self.shared_noise or self.predictive.correlation)

    def select_best(self, available_rows: np.ndarray) -> SelectedCandidate | None:
        """Find the available candidate with the highest gain per unit cost.

        Parameters
        ----------
        available_rows
            Indices of the available candidates.

        Returns
        -------
        SelectedCandidate | None
            None if the candidates can no longer be ranked.
        """
        # Gains of different objects are additive, and `clashes` limits a plan to one candidate for each.
        is_additive = (
            self.clashes
            and isinstance(self.utility, MarginalInformationGain)
            and len(self.utility.values) > 1
        )
        if not self.selected_rows or is_additive:
            score = self.individual_gains.value
            if self.shared_noise and score[available_rows].max() < 10 * ERROR_FLOOR:
                # The first measurement by an uncalibrated instrument has no gain, so rank by predictive
                # variance.
                score = GaussianGains(self.predictive, self.utility, self.max_draws, self.shared_noise).value
            row = available_rows[np.argmax((score / self.cost)[available_rows])]
            method = "neighbours" if self.individual_gains.saturated[row] else "direct"
            return SelectedCandidate(
                row, self.individual_gains.value[row], self.individual_gains.error[row], method
            )
        if not self._gaussian_gains:
            self._initialise_estimators()
        while self._conditioned_count < len(self.selected_rows):
            self._conditioned_count += 1
            self._update_estimators(self.selected_rows[: self._conditioned_count])
        return (
            self._select_by_rollouts(available_rows, self._rollouts)
            if self._rollouts
            else self._select_by_normal_approximation(available_rows)
        )

    def condition_on(self, row: int) -> None:
        """Record a candidate as selected.

        Parameters
        ----------
        row
            Index of the candidate.
        """
        self.selected_rows.append(row)
        self._cached_selections.clear()

    def _initialise_estimators(self) -> None:
        """Test the normal approximation, and create rollouts if it is inaccurate."""
        gaussian_gains = (
            VectorGaussianGains(self.predictive, self.utility, self.vector_moments)
            if self.vector_moments
            else GaussianGains(self.predictive, self.utility, self.max_draws, self.shared_noise)
        )
        individual_gains = self.individual_gains
        self._gaussian_gains = [gaussian_gains]
        self._approximation_error = np.abs(gaussian_gains.individual_gains - individual_gains.value)
        is_top_decile = individual_gains.value / self.cost >= np.quantile(
            individual_gains.value / self.cost, 0.9
        )
        tolerance = (
            np.minimum(0.005 + 0.08 * individual_gains.value, 0.3 * individual_gains.value)
            + 2 * individual_gains.error
        )
        is_normal = np.all(
            (self._approximation_error + gaussian_gains.nonlinearity_error < tolerance)[is_top_decile]
        )
        if not self._has_white_noise or (
            is_normal and isinstance(self.utility, TotalInformationGain | MarginalInformationGain)
        ):
            return
        if not isinstance(self.utility, MarginalInformationGain):
            self._rollouts = ImportanceRollouts(
                self.predictive, self.utility, individual_gains.error, self.rng
            )
        elif self.build_particle_rollouts:
            self._rollouts = self.build_particle_rollouts()

    def _update_estimators(self, selected_rows: Sequence[int]) -> None:
        """Condition the estimators on the last of `selected_rows`, and replace invalid ones."""
        for gaussian_gains in self._gaussian_gains:
            gaussian_gains.condition_on(selected_rows[-1])
        if isinstance(self._rollouts, ImportanceRollouts) and not self._rollouts.condition_on(
            selected_rows[-1]
        ):
            self._rollouts = self.build_particle_rollouts() if self.build_particle_rollouts else None
        if isinstance(self._rollouts, ParticleRollouts):
            self._rollouts.advance_to(selected_rows)
            if len(selected_rows) >= _MAX_PARTICLE_UPDATES and not isinstance(self.utility, CustomUtility):
                states = self._rollouts.states[:8]
                rollout_gains = [
                    GaussianGains(*state, max(self.max_draws // 4, 200), None) for state in states
                ]
                if not np.isnan(rollout_gains[0].value).any():
                    self._gaussian_gains = rollout_gains
                    self._approximation_error = 0 * self._approximation_error
                    self._rollouts = None

    def _select_by_rollouts(
        self, available_rows: np.ndarray, rollouts: ImportanceRollouts | ParticleRollouts
    ) -> SelectedCandidate:
        """Limit rollout cost: evaluate the best candidate of each interval, then the maximum's neighbours."""

        def find_best(rows: np.ndarray) -> SelectedCandidate:
            if len(new_rows := np.setdiff1d(rows, list(self._cached_selections)).astype(int)):
                self._cached_selections |= {
                    selection.row: selection for selection in rollouts.estimate_gains(new_rows)
                }
            return max(
                (self._cached_selections[row] for row in rows),
                key=lambda selection: selection.value / self.cost[selection.row],
            )

        count = 16 if isinstance(rollouts, ImportanceRollouts) else 64
        gaussian_gains = self._gaussian_gains[0]
        if len(available_rows) <= 1.5 * count:
            return find_best(available_rows)
        remaining_fraction = np.nan_to_num(
            gaussian_gains.value / np.maximum(gaussian_gains.individual_gains, 1e-300), nan=1.0
        )
        approximate_score = (
            np.maximum(self.individual_gains.value, 1e-300) * remaining_fraction / self.cost
        )[available_rows]
        # Intervals are shorter where the approximate gain is high, to resolve narrow peaks.
        interval_weight = approximate_score**2 / max(
            approximate_score @ approximate_score, 1e-300
        ) + 0.25 / len(available_rows)
        edges = np.searchsorted(interval_weight.cumsum(), interval_weight.sum() * np.arange(1, count) / count)
        trial_indices = np.array(
            [
                interval[approximate_score[interval].argmax()]
                for interval in np.split(np.arange(len(available_rows)), edges)
                if len(interval)
            ]
        )
        best_index = int(
            np.flatnonzero(available_rows[trial_indices] == find_best(available_rows[trial_indices]).row)[0]
        )
        bracket = np.concatenate([[0], trial_indices, [len(available_rows) - 1]])[
            [best_index, best_index + 2]
        ]
        return find_best(
            available_rows[
                np.union1d(trial_indices, np.linspace(bracket[0], bracket[1], count // 2).astype(int))
            ]
        )

    def _select_by_normal_approximation(self, available_rows: np.ndarray) -> SelectedCandidate | None:
        """Select by the normal approximation, or return None if it does not apply."""
        values = np.array([estimator.value for estimator in self._gaussian_gains])
        value = values.mean(axis=0)
        if isinstance(self.utility, CustomUtility | LabelInformationGain) or np.isnan(value).any():
            return None
        if self.rescaled:
            value = self.individual_gains.value * np.minimum(
                value / np.maximum(self._gaussian_gains[0].individual_gains, 1e-300), 1
            )
        if isinstance(self.utility, TotalInformationGain) and self._has_white_noise:
            value = np.minimum(
                value, self.individual_gains.value
            )  # with independent noise, gains cannot increase
        row = available_rows[np.argmax((value / self.cost)[available_rows])]
        gain, first_estimator = value[row], self._gaussian_gains[0]
        # Assume that the approximation error scales with the gain. An overestimate cannot exceed the gain.
        shrinkage = (
            min(1, gain / first_estimator.individual_gains[row])
            if first_estimator.individual_gains[row] > self.individual_gains.value[row]
            else 1
        )
        approximation_error = self._approximation_error[row] * shrinkage + min(
            first_estimator.nonlinearity_error[row], gain
        )
        scatter = values[:, row].std() / math.sqrt(len(values))
        return SelectedCandidate(
            row,
            gain,
            math.hypot(first_estimator.compute_error(row), approximation_error, scatter, ERROR_FLOOR),
            "gaussian",
        )


class TimeSlots(NamedTuple):
    """Telescope time intervals of one object's candidates, and the minimum `gap` between visits, in days."""

    start: np.ndarray
    end: np.ndarray
    gap: float = 0.0

    def is_compatible_with(self, owner: TimeSlots, row: int) -> np.ndarray:
        """Test which of these slots remain available after a selection.

        Parameters
        ----------
        owner
            Slots of the selected object, which may be this one.
        row
            Index of the selected slot in `owner`.

        Returns
        -------
        numpy.ndarray
            Boolean mask, shape (candidates,).
        """
        start, end, tolerance = owner.start[row], owner.end[row], 1e-8
        is_disjoint = (self.end <= start + tolerance) | (self.start >= end - tolerance)
        return (
            is_disjoint & (np.abs(self.start - start) >= self.gap - tolerance)
            if owner is self
            else is_disjoint
        )


def select_observations(
    selectors: Sequence[GreedySelector],
    count: int,
    slots: Sequence[TimeSlots] = (),
    min_gain: float = -math.inf,
    progress: Progress = ignore_progress,
) -> tuple[list[tuple[int, SelectedCandidate]], str]:
    """Select non-overlapping observations greedily.

    Parameters
    ----------
    selectors
        One for each object.
    count
        Maximum number of observations.
    slots
        One for each object, if the candidates are times.
    min_gain
        Minimum gain per unit cost.
    progress
        Callback that takes a label and the completed fraction.

    Returns
    -------
    tuple[list[tuple[int, SelectedCandidate]], str]
        Pairs of object index and selection, and the reason if there are fewer than `count`: ``full``,
        ``cost`` or ``saturated``.
    """
    is_available = [np.ones(len(selector.predictive), dtype=bool) for selector in selectors]
    proposals: dict[int, SelectedCandidate | None] = {}
    selections: list[tuple[int, SelectedCandidate]] = []
    while len(selections) < count:
        progress("Scheduling", len(selections) / count)
        for i, selector in enumerate(selectors):
            if i not in proposals:
                proposals[i] = (
                    selector.select_best(np.flatnonzero(is_available[i])) if is_available[i].any() else None
                )
        ranked = [
            (selection.value / selectors[i].cost[selection.row], i, selection)
            for i, selection in proposals.items()
            if selection
        ]
        if not ranked:
            return selections, "saturated" if any(mask.any() for mask in is_available) else "full"
        score, i, selection = max(ranked)
        # A proposal whose slot another object has taken is still an upper bound on its next best gain.
        del proposals[i]
        if not is_available[i][selection.row]:
            continue
        if score < min_gain:
            return selections, "cost"
        selections.append((i, selection))
        selectors[i].condition_on(selection.row)
        is_available[i][selection.row] = False
        if clashes := selectors[i].clashes:
            is_available[i] &= ~clashes(selection.row)
        for mask, object_slots in zip(is_available, slots, strict=False):
            mask &= object_slots.is_compatible_with(slots[i], selection.row)
    return selections, ""
