"""The proposals and mode labels with which the core's adaptive SMC samples one planet count.

The first round's proposal is the fit for one planet fewer plus a birth proposal. Later rounds add each
planet's alternative periods, from the periodogram of the residuals without it.
"""

from collections.abc import Sequence

import numpy as np

from astroinfer.sdk import AdaptiveBlockSMC, Prior, StudentTMixture
from astroinfer_rv.inference.birth_proposals import (
    BirthProposal,
    build_birth_proposals,
    build_prior_mixtures,
    build_rotation_births,
    build_split_proposal,
)
from astroinfer_rv.inference.peak_labels import label_peaks
from astroinfer_rv.model.whitened_posterior import WhitenedPosterior

_MIN_PEAK_FRACTION, _MIN_LOCALISED_FRACTION = 0.001, 0.4
_MIN_LABELLED_POINTS = 1000  # with fewer, a component for each noise model would overfit
_DECISIVE_LOG_GAIN = 25.0


class PlanetSMC(AdaptiveBlockSMC):
    """The sampler of one planet count. Construction runs the first round.

    Parameters
    ----------
    model
        The posterior.
    previous
        The sampler for one planet fewer, if there are planets.
    rng
        Source of random numbers.
    """

    def __init__(
        self, model: WhitenedPosterior, previous: PlanetSMC | None, rng: np.random.Generator
    ) -> None:
        self.model, self.scanned_cycles, count = model, np.zeros(0), model.planet_count
        self.prior_mixtures = build_prior_mixtures(model, rng)
        self.birth_mixtures, proposal = list(self.prior_mixtures), list(self.prior_mixtures)
        self.background_mixtures = [None] * len(model.blocks)
        has_auto_noise = model.problem.options["noise"] == "auto"
        proposals = [proposal]
        if previous:
            new, births = count - 1, []
            best_draws = previous.select_best_draws()
            for values, filters_activity in [(x, True) for x in best_draws] + [
                (best_draws[0], False)
            ] * has_auto_noise:
                births.append(
                    build_birth_proposals(model, new, values, self.prior_mixtures[new], rng, filters_activity)
                )
            if has_auto_noise and births[0].log_gain < _DECISIVE_LOG_GAIN:
                previous.refine_evidence(1.0)  # the two counts will be compared, and share their noise
            self.background_mixtures[:new] = previous.background_mixtures[:new]
            self.background_mixtures[new] = births[0].background if self._has_free_period(new) else None
            proposal[new] = self.birth_mixtures[new] = _mix([(1, birth.mixture) for birth in births])
            for i in range(new):
                proposal[i] = _mix([(0.8, previous.fitted_mixtures[i]), (0.2, previous.birth_mixtures[i])])
            for i in range(count, len(proposal)) if has_auto_noise else ():
                proposal[i] = _mix(
                    [(0.7, previous.fitted_mixtures[i - 1]), (0.3, previous.birth_mixtures[i - 1])]
                )
            if split := build_split_proposal(model, best_draws[0], self.prior_mixtures):
                proposals.append(
                    [split.get(i, x) for i, x in enumerate(proposal[:count])] + self.prior_mixtures[count:]
                )
        elif has_auto_noise:
            medians = {name: p.spread[0] if isinstance(p, Prior) else p for name, p in model.priors.items()}
            proposal[:] = build_rotation_births(model, medians, self.prior_mixtures)
        particle_count = int(np.clip(1 << int(300_000 / model.cost).bit_length(), 512, 2048))
        super().__init__(model, proposals, 512 if has_auto_noise else particle_count, has_auto_noise, rng)
        if has_auto_noise:
            self.birth_mixtures[count:] = build_rotation_births(
                model, self.select_best_draws()[0], self.prior_mixtures
            )

    def select_best_draws(self) -> list[dict[str, np.ndarray]]:
        """Select the maximum-likelihood draws of the two most probable combinations of periods.

        Returns
        -------
        list[dict[str, ndarray]]
            Values by full name, with the planets in the order of the blocks. The second draw is omitted
            unless its combination has over a fifth of the first's probability.
        """
        labels = self._label_localised_planets(self.label_modes(self.points))[1]
        counts = np.bincount(labels)
        top_labels = [label for label in np.argsort(-counts)[:2] if counts[label] > counts.max() / 5]
        rows = [np.where(labels == label, self.evaluations[:, 1], -np.inf).argmax() for label in top_labels]
        return [self.model.unpack_parameters(row) for row in self.model.evaluate_points(self.points[rows])]

    def update_birth_mixtures(self) -> None:
        """Repeat each planet's period search, if any localised period has moved."""
        model = self.model
        if model.planet_count < 2:
            return
        localised = self._label_localised_planets(self.label_modes(self.points))[0]
        values = self.select_best_draws()[0]
        cycles = np.array([model.phase_baseline / values[f"period[{i}]"] for i in localised])
        if cycles.shape == self.scanned_cycles.shape and np.all(abs(cycles - self.scanned_cycles) <= 1):
            return
        self.scanned_cycles = cycles
        values |= {f"k[{i}]": np.zeros(()) for i in range(model.planet_count) if i not in localised}
        births: dict[object, BirthProposal] = {}
        for i in filter(self._has_free_period, range(model.planet_count)):
            key = i if i in localised else next(tuple(group) for group in model.groups if i in group)
            if key not in births:
                births[key] = build_birth_proposals(model, i, values, self.prior_mixtures[i], self.rng)
            self.background_mixtures[i], self.birth_mixtures[i], _ = births[key]

    def label_modes(self, points: np.ndarray) -> np.ndarray:
        """Label each planet by its frequency peak, and each noise block by the components that it has."""
        model, labels = self.model, np.zeros((len(points), len(self.model.blocks)), dtype=int)
        is_optional = np.array([family.is_zero_inflated for _, family in model.space.families], dtype=bool)
        for i, block in enumerate(model.blocks):
            if self._has_free_period(i):
                labels[:, i] = self._label_planet_peaks(points, [i])[:, 0]
            elif i >= model.planet_count and len(points) >= _MIN_LABELLED_POINTS:
                is_present = points[:, block[is_optional[block]]] > 0
                labels[:, i] = is_present @ 2 ** np.arange(is_present.shape[1])
        return labels

    def compute_resolution(self, points: np.ndarray) -> np.ndarray:
        """Return the number of periodogram peaks in a unit of each log frequency, and 0 elsewhere."""
        resolution = np.zeros_like(points)
        for i in filter(self._has_free_period, range(self.model.planet_count)):
            column = self.model.blocks[i][0]
            resolution[:, column] = np.exp(points[:, column]) * self.model.phase_baseline
        return resolution

    def select_joint_blocks(self, labels: np.ndarray) -> tuple[list[int], np.ndarray]:
        """Select the localised planets, and the last noise block, which has the longest timescales."""
        planets, joint_labels = self._label_localised_planets(labels)
        if self.model.planet_count == 1 and len(self.model.blocks) == 2:
            planets, joint_labels = [0], np.unique(labels[:, 0], return_inverse=True)[1]
        return [*planets, len(self.model.blocks) - 1], joint_labels

    def sort_exchangeable_blocks(self, points: np.ndarray) -> np.ndarray:
        """Sort exchangeable planets by the occupancy of their peaks, so that each index tracks one signal."""
        model, points = self.model, points.copy()
        for group in (group for group in model.groups if len(group) > 1 and self._has_free_period(group[0])):
            labels = self._label_planet_peaks(points, group)
            columns = np.array([model.blocks[i] for i in group])
            values = model.unpack_parameters(self.evaluations)
            k = np.column_stack([values[f"k[{i}]"] for i in group])
            peak_counts = np.append(np.bincount(labels[labels >= 0]), 0)[labels]
            order = np.lexsort((-k, labels, -peak_counts), axis=1)
            points[:, columns] = np.take_along_axis(points[:, columns], order[:, :, None], axis=1)
        return points

    def _has_free_period(self, i: int) -> bool:
        return isinstance(self.model.priors.get(f"period[{i}]"), Prior)

    def _label_localised_planets(self, labels: np.ndarray) -> tuple[list[int], np.ndarray]:
        """Return the planets that have a dominant peak, and a label for each combination of their peaks."""
        planets = [
            i for i in range(self.model.planet_count) if np.mean(labels[:, i] == 0) > _MIN_LOCALISED_FRACTION
        ]
        columns = labels[:, planets] if planets else np.zeros((len(labels), 1))
        return planets, np.unique(columns, axis=0, return_inverse=True)[1].ravel()

    def _label_planet_peaks(self, points: np.ndarray, planets: Sequence[int]) -> np.ndarray:
        """Label the frequency peaks of `planets`, pooled; shape (points, planets)."""
        cycles = np.exp(points[:, [self.model.blocks[i][0] for i in planets]]) * self.model.phase_baseline
        return label_peaks(cycles, max(4, _MIN_PEAK_FRACTION * len(points)))


_mix = StudentTMixture.from_mixtures
