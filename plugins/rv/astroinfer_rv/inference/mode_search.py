"""Global mode search for a fixed planet count, without initial values.

A beam search adds planets one at a time, each from a period search of the others' residuals. Each planet is
then removed and searched for again, which corrects early errors and finds alternative periods. Every
candidate is optimised on the full posterior, so the user's priors determine the ranking.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from astroinfer.sdk import (
    Dataset,
    InputError,
    Mode,
    ModeSearchResult,
    Posterior,
    Prior,
    by_base,
    deduplicate_modes,
    find_mode,
)
from astroinfer_rv.inference.period_search import (
    PeriodSearchResult,
    format_residual_notes,
    get_frequency_range,
    search_periods,
)
from astroinfer_rv.model.derived import sort_exchangeable_planets
from astroinfer_rv.model.forward_model import EVENT_NAMES, compute_event_time
from astroinfer_rv.model.periodogram import WeightedResiduals
from astroinfer_rv.model.priors import ELEMENT_NAMES
from astroinfer_rv.signals import format_period_warnings

_MAX_UNSAMPLED_PROBABILITY = 0.02
_MAX_NON_GAUSSIANITY = 4.0
Values = dict[str, Any]


@dataclass(frozen=True)
class _Candidate:
    """A local maximum of the posterior with only the `active` planets in the model."""

    mode: Mode
    active: frozenset[int]
    values: Values


@dataclass(frozen=True)
class _PlanetSearch:
    """The result of searching for one planet, given the planets of `base`."""

    base: _Candidate
    period_search: PeriodSearchResult
    searched_frequencies: np.ndarray
    candidates: list[_Candidate]


def search_modes(
    dataset: Dataset, groups: Sequence[Sequence[int]], posterior: Posterior, rng: np.random.Generator
) -> ModeSearchResult:
    """Find the modes of the posterior.

    Parameters
    ----------
    dataset
        The validated columns.
    groups
        Indices of the planets, grouped by identical priors.
    posterior
        The posterior for a fixed planet count.
    rng
        Source of random numbers.

    Returns
    -------
    Search
        The modes by decreasing mass, with notes, any failure reason, and whether to use the fallback kernel.
    """
    # Newton's method cannot follow a wall, so the search allows crossing orbits, and their modes go below.
    forbids_crossing = "forbids_crossing" in posterior.likelihood.constants
    unconstrained = posterior.with_constants(forbids_crossing=0.0) if forbids_crossing else posterior
    searcher = _BeamSearch(unconstrained, groups, rng)
    all_planets = frozenset(planet for group in groups for planet in group)
    candidates = [searcher.refine_candidate(searcher.estimate_initial_values(), frozenset())]
    for _ in all_planets:
        bases = searcher.select_beam(candidates)
        unassigned_by_base = [
            (base, [planet for planet in group if planet not in base.active])
            for base in bases
            for group in groups
        ]
        candidates = [
            candidate
            for base, unassigned in unassigned_by_base
            if unassigned
            for candidate in searcher.search_planet_cached(base, unassigned[0]).candidates
        ]
    candidates = searcher.rank_candidates(candidates)

    visited: list[_Candidate] = []
    while len(visited) < 2 * searcher.beam_width:
        best = next(
            (
                candidate
                for candidate in searcher.select_beam(candidates)
                if not any(candidate is other for other in visited)
            ),
            None,
        )
        if best is None:
            break
        visited.append(best)
        alternatives = [
            candidate
            for planet in all_planets
            for candidate in (
                *searcher.search_planet_cached(best, planet).candidates,
                *searcher.restart_from_perturbations(best, planet),
            )
        ]
        # A duplicate must not replace a visited mode, or that mode would be revisited indefinitely.
        candidates = searcher.rank_candidates(
            candidates + [candidate for candidate in alternatives if searcher.is_new(candidate, candidates)]
        )
    failure_reason = next(
        filter(None, (searcher.check_period_coverage(candidates, planet) for planet in all_planets)), ""
    )
    log_permutation_count = sum(math.lgamma(len(group) + 1) for group in groups)
    notes = format_residual_notes(searcher.compute_candidate_residuals(candidates[0]))
    notes += format_period_warnings(
        dataset, [candidates[0].values[f"period[{planet}]"] for planet in sorted(all_planets)]
    )
    modes = tuple(candidate.mode for candidate in candidates)
    if forbids_crossing:
        positions = np.array([mode.position for mode in modes])
        is_allowed = list(map(math.isfinite, posterior.evaluate(positions).log_density))
        if not is_allowed[0]:
            failure_reason = "the best orbits cross. Use --sampler auto, or set stability=false"
        modes = tuple(mode for mode, allowed in zip(modes, is_allowed, strict=True) if allowed) or modes
    use_fallback = (
        sum(mode.log_mass > modes[0].log_mass - 7 for mode in modes) > 2
        or _measure_non_gaussianity(posterior, modes[0], rng) > _MAX_NON_GAUSSIANITY
    )
    return ModeSearchResult(
        modes, failure_reason, log_permutation_count, notes=notes, use_fallback=use_fallback
    )


def _measure_non_gaussianity(posterior: Posterior, mode: Mode, rng: np.random.Generator) -> float:
    """Return the upper quartile of the log density's deficit relative to the mode's Laplace approximation."""
    steps = np.vstack([np.zeros(posterior.size), rng.normal(size=(127, posterior.size))])
    log_ratios = (
        posterior.evaluate(mode.position + steps @ mode.scale.T).log_density + (steps**2).sum(axis=1) / 2
    )
    return float(np.quantile(np.minimum(np.nan_to_num(log_ratios[0] - log_ratios, nan=1e9), 1e9), 0.75))


class _BeamSearch:
    """The state and operations of the beam search over planets."""

    def __init__(
        self, posterior: Posterior, groups: Sequence[Sequence[int]], rng: np.random.Generator
    ) -> None:
        self.posterior, self.groups, self.rng = posterior, groups, rng
        self.data = {**posterior.likelihood.rows, **posterior.likelihood.constants}
        self.baseline = float(np.ptp(self.data["time"]))
        self.priors = {
            parameter.name: parameter.prior
            for parameter in posterior.parameters
            if parameter.prior is not None
        }
        self.free_priors = {name: prior for name, prior in self.priors.items() if isinstance(prior, Prior)}
        self.start_bounds = {name: _get_start_bounds(prior) for name, prior in self.free_priors.items()}
        self.completed_searches: list[tuple[Sequence[int], _PlanetSearch]] = []
        # With few rows a greedy search fails more often and costs less, so the beam is wider.
        self.beam_width = int(np.clip(600 / len(self.data["time"]), 2, 8))

    def select_beam(self, candidates: Sequence[_Candidate]) -> list[_Candidate]:
        """Select the candidates to extend, in order of decreasing mass."""
        ranked = self._deduplicate_candidates(candidates)
        if not ranked:
            raise InputError(
                "The likelihood is zero for every orbit tried within the priors. Widen the priors."
            )
        min_log_mass = ranked[0].mode.log_mass - 2 - self.beam_width
        best = [
            candidate for candidate in ranked[: self.beam_width] if candidate.mode.log_mass > min_log_mass
        ]
        if len(ranked[0].active) == len(self.data["active"]):
            return best
        # In an incomplete model, a spurious eccentric orbit can outscore a real one by absorbing the missing
        # planets' signal.
        low_ecc_candidates = [
            candidate
            for candidate in ranked
            if all(candidate.values[f"ecc[{planet}]"] < 0.5 for planet in candidate.active)
        ]
        min_log_mass -= self.beam_width
        return self._deduplicate_candidates(
            best
            + [
                candidate
                for candidate in low_ecc_candidates[: self.beam_width // 2]
                if candidate.mode.log_mass > min_log_mass
            ]
        )

    def restart_from_perturbations(self, candidate: _Candidate, planet: int) -> Iterator[_Candidate]:
        """Optimise from perturbations of an orbit with e > 0.6, whose periastron may fit in several ways."""
        if candidate.values[f"ecc[{planet}]"] > 0.6:
            mode = candidate.mode
            for scale in np.geomspace(3, 30, 2 * self.beam_width):
                start = mode.position + scale * mode.scale @ self.rng.normal(size=len(mode.scale))
                perturbed = self._compute_values(start)
                planet_values = {
                    name: perturbed[name]
                    for name in perturbed
                    if name.endswith(f"[{planet}]") and name[:2] != "k["
                }
                yield self.refine_candidate(candidate.values | planet_values, candidate.active)

    def is_new(self, candidate: _Candidate, candidates: Sequence[_Candidate]) -> bool:
        """Return whether `candidate` is a different mode from all of `candidates`."""
        return all(
            abs(other.mode.log_mass - candidate.mode.log_mass) > 0.5
            or len(self._deduplicate_candidates([other, candidate])) == 2
            for other in candidates
        )

    def estimate_initial_values(self) -> Values:
        """Return prior medians, with each instrument's offset and jitter estimated from its velocities."""
        values = {
            name: prior.spread[0] if name in self.free_priors else prior
            for name, prior in self.priors.items()
        }
        labels = [name.removeprefix("offset") for name in values if name.startswith("offset[")]
        for label, mask in zip(labels, self.data["instrument"].T > 0, strict=True):
            rv, error = self.data["rv"][mask], self.data["rv_error"][mask]
            values |= {f"offset{label}": rv.mean(), f"jitter{label}": np.hypot(rv.std(), np.median(error))}
        return values

    def refine_candidate(self, values: Values, active: frozenset[int]) -> _Candidate:
        """Find the local maximum from `values`, with only the `active` planets in the model."""
        active_mask = self._build_active_mask(active)
        posterior = self.posterior.with_constants(active=active_mask)
        frozen = {
            f"{name}[{planet}]" for planet in np.flatnonzero(active_mask == 0) for name in ELEMENT_NAMES
        }
        start = posterior.coordinates(
            {name: np.clip(values[name], *self.start_bounds[name]) for name in self.free_priors}
        )
        mode = find_mode(
            posterior, start, np.array([name not in frozen for name in posterior.space.coordinates])
        )
        return _Candidate(mode, active, self._compute_values(mode.position))

    def compute_candidate_residuals(self, candidate: _Candidate) -> WeightedResiduals:
        """Return the residuals of `candidate`."""
        data = self.data | {"active": self._build_active_mask(candidate.active)}
        return WeightedResiduals.from_params(by_base(candidate.values, np.array), data, refit_planets=True)

    def search_planet(self, base: _Candidate, planet: int) -> _PlanetSearch:
        """Run the period search for `planet`, and optimise the orbits that score near the best."""
        max_ecc = (
            self.start_bounds[f"ecc[{planet}]"][1]
            if f"ecc[{planet}]" in self.free_priors
            else self.priors[f"ecc[{planet}]"]
        )
        result = search_periods(
            self.compute_candidate_residuals(base),
            get_frequency_range(self.priors[f"period[{planet}]"]),
            max_ecc,
            self.rng,
        )
        # The scores are approximate, with larger errors for a strong signal, so the margin grows with the
        # best score.
        margin = (
            6
            + self.beam_width / 2
            + 0.2 * (result.scores[0] - min(np.median(result.scores), result.scores[0]))
        )
        orbits = result.orbits[result.scores > result.scores[0] - margin]
        if len(base.active) + 1 < len(self.data["active"]):
            orbits = np.vstack([orbits, result.circular_orbits[: self.beam_width // 2]])
        starts = [
            values for orbit in orbits for values in self._generate_initial_values(base.values, planet, orbit)
        ]
        planet_search = _PlanetSearch(
            base,
            result,
            orbits[:, 0],
            self._deduplicate_candidates(
                [self.refine_candidate(start, base.active | {planet}) for start in starts]
            ),
        )
        self.completed_searches.append((self._get_group(planet), planet_search))
        return planet_search

    def search_planet_cached(self, candidate: _Candidate, planet: int) -> _PlanetSearch:
        """Search for `planet` given the other planets of `candidate`, reusing an equivalent search."""
        signature = self._compute_signature(candidate.values, candidate.active - {planet})
        for group, planet_search in self.completed_searches:
            cached_signature = self._compute_signature(planet_search.base.values, planet_search.base.active)
            if (
                planet in group
                and len(cached_signature) == len(signature)
                and np.all(np.abs(cached_signature - signature) < 0.25)
            ):
                return planet_search
        base = (
            self.refine_candidate(candidate.values, candidate.active - {planet})
            if planet in candidate.active
            else candidate
        )
        return self.search_planet(base, planet)

    def rank_candidates(self, candidates: Sequence[_Candidate]) -> list[_Candidate]:
        """Sort complete candidates by decreasing mass, with planets in period order and no duplicates."""
        max_log_mass = self.select_beam(candidates)[0].mode.log_mass
        ordered = []
        for candidate in (
            candidate for candidate in candidates if candidate.mode.log_mass > max_log_mass - 15
        ):
            values = sort_exchangeable_planets(candidate.values, self.groups)
            ordered.append(
                candidate if values == candidate.values else self.refine_candidate(values, candidate.active)
            )
        return self._deduplicate_candidates(ordered)

    def check_period_coverage(self, candidates: Sequence[_Candidate], planet: int) -> str:
        """Return a failure reason if 2% or more of the probability has `planet` at unsearched periods."""
        period = self.priors[f"period[{planet}]"]
        if np.ptp(get_frequency_range(period)) * self.baseline < 2:
            return ""  # one peak covers the prior, so the sampler explores all of it
        planet_search = self.search_planet_cached(candidates[0], planet)
        log_unsearched_mass = (
            planet_search.base.mode.log_mass
            + planet_search.period_search.estimate_log_unsearched_evidence(
                period, self.priors[f"k[{planet}]"], planet_search.searched_frequencies
            )
        )
        unsampled_probability = np.exp(
            log_unsearched_mass
            - np.logaddexp.reduce(
                [log_unsearched_mass, *(candidate.mode.log_mass for candidate in candidates)]
            )
        )
        if unsampled_probability < _MAX_UNSAMPLED_PROBABILITY:
            return ""
        return (
            f"the data do not constrain the period of planet {planet}: roughly {unsampled_probability:.0%} "
            "of the probability is "
            "spread over periods that were not sampled. Fit fewer planets, or give the period a narrow prior"
        )

    def _generate_initial_values(self, values: Values, planet: int, orbit: np.ndarray) -> Iterator[Values]:
        """Yield `values` with `planet` on `orbit`, once for each cycle count since a known event time."""
        frequency, ecc, periastron, k, omega = orbit
        epoch, centre = self.data["epoch"], self.data["centre"]
        phase = 2 * np.pi * frequency * (epoch - centre - periastron)
        elements = (1 / frequency, k, max(ecc, 0.02), omega, phase)
        values = values | {
            f"{name}[{planet}]": value for name, value in zip(ELEMENT_NAMES, elements, strict=False)
        }
        for name in (
            name for angle in ("omega", "mean_anomaly") if (name := f"{angle}[{planet}]") in self.free_priors
        ):
            median = self.free_priors[name].spread[0]
            values[name] = median + (values[name] - median + np.pi) % (2 * np.pi) - np.pi
        event = next((event for event in EVENT_NAMES if f"{event}[{planet}]" in self.priors), None)
        if event is None:
            yield values
            return
        name = f"{event}[{planet}]"
        known_time, width = (
            self.free_priors[name].spread if name in self.free_priors else (self.priors[name], 0.0)
        )
        if width * frequency > 0.05 or f"period[{planet}]" not in self.free_priors:
            yield values | {name: compute_event_time(event, values, planet, epoch, known_time)}
            return
        interval = compute_event_time(event, values, planet, epoch, centre) - known_time
        cycle_counts = np.rint(interval * frequency) + np.arange(-6, 7)
        min_period, max_period = self.start_bounds[f"period[{planet}]"]
        is_within_peak = (
            np.abs(cycle_counts - interval * frequency) * self.baseline < 0.5 * abs(interval)
        ) & (cycle_counts != 0)
        periods = [
            period for period in interval / cycle_counts[is_within_peak] if min_period < period < max_period
        ]
        for period in periods or [1 / frequency]:
            yield values | {name: known_time, f"period[{planet}]": period}

    def _compute_values(self, position: np.ndarray) -> Values:
        return self.posterior.named(self.posterior.evaluate(position[None]).values[0])

    def _deduplicate_candidates(self, candidates: Sequence[_Candidate]) -> list[_Candidate]:
        by_mode = {id(candidate.mode): candidate for candidate in candidates}
        return [
            by_mode[id(mode)]
            for mode in deduplicate_modes(
                [candidate.mode for candidate in candidates], self.posterior.space.angles
            )
        ]

    def _build_active_mask(self, active: frozenset[int]) -> np.ndarray:
        return np.array([float(planet in active) for planet in range(len(self.data["active"]))])

    def _get_group(self, planet: int) -> Sequence[int]:
        return next(group for group in self.groups if planet in group)

    def _compute_signature(self, values: Values, active: frozenset[int]) -> np.ndarray:
        """Return the active planets' frequencies in peak widths, sorted to be invariant to relabelling."""
        pairs = sorted(
            (self._get_group(planet)[0], self.baseline / values[f"period[{planet}]"]) for planet in active
        )
        return np.array(pairs).reshape(-1, 2)


def _get_start_bounds(prior: Prior) -> tuple[float, float]:
    """Return bounds for initial values: strictly inside the support, and excluding the far tails."""
    median, width = prior.spread
    low = prior.low + 1e-4 * (median - prior.low) if np.isfinite(prior.low) else median - 50 * width
    high = prior.high - 1e-3 * (prior.high - median) if np.isfinite(prior.high) else median + 1e4 * width
    return low, high
