"""Rejection sampling of selected stars. It shares only the density and S with the quadrature."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from astroinfer.sdk import Drawn, InputError, Params, Problem, modulus_of, sky_angles
from astroinfer_halo.model.catalogue import LOG_DISTANCE_PER_MAGNITUDE, check_distance_errors
from astroinfer_halo.model.density import DensityLaw
from astroinfer_halo.model.photometry import Tracers
from astroinfer_halo.model.selection_function import Survey
from astroinfer_halo.model.tracer_selection import build_selection

_DISTANCE_OFFSET = 1.0  # kpc; proposals are uniform in ln(distance + offset)
_CENTRAL_PROPOSAL_FRACTION = 0.4  # used if the footprint is near the Galactic centre
_MAX_SCATTER_SIGMAS = 6  # maximum scatter of a star into the survey
_MAX_PROPOSALS_PER_STAR, _MIN_BATCH_SIZE = 4000, 1024


class StarSample(NamedTuple):
    """Proposed or accepted stars.

    Attributes
    ----------
    directions
        Galactic unit vectors, shape (n, 3).
    true_distances, observed_distances
        Distances from the Sun in kpc, shape (n,).
    weights
        Density of selected stars over the proposal density, shape (n,).
    magnitudes
        Apparent magnitudes, shape (n,); 0 if the selection depends on position alone.
    """

    directions: np.ndarray
    true_distances: np.ndarray
    observed_distances: np.ndarray
    weights: np.ndarray
    magnitudes: np.ndarray


@dataclass(frozen=True)
class SurveySimulator:
    """A density law observed through a survey.

    Attributes
    ----------
    survey
        The selection function.
    density_law
        The functional form of the density.
    scales
        ``r_sun`` and ``r_inner`` in kpc.
    tracers
        As from `build_selection`. Conditional tracers correspond to the rows that are simulated.
    """

    survey: Survey
    density_law: DensityLaw
    scales: Mapping[str, Any]
    tracers: Tracers | None = None

    @classmethod
    def from_problem(cls, problem: Problem) -> SurveySimulator:
        """Build the simulator of a prepared `problem`."""
        survey, tracers = build_selection(problem)
        scales = {key: problem.options[key] for key in ("r_sun", "r_inner")}
        return cls(survey, DensityLaw.from_options(problem.options), scales, tracers)

    def sample_like(
        self, params: Params, modulus_errors: np.ndarray, rows: np.ndarray, rng: np.random.Generator
    ) -> StarSample:
        """Draw a star with the error and the tracer of each of the catalogue's `rows`.

        Parameters
        ----------
        params
            Parameter values by name.
        modulus_errors
            The catalogue's errors in mag, shape (stars,).
        rows
            Indices into the catalogue, which may repeat.
        rng
            Random number generator.

        Returns
        -------
        StarSample
            One star for each of `rows`.
        """
        simulator = replace(self, tracers=self.tracers and self.tracers.select_stars(rows))
        return simulator.sample_stars(params, LOG_DISTANCE_PER_MAGNITUDE * modulus_errors[rows], rng)

    def sample_stars(self, params: Params, errors: np.ndarray, rng: np.random.Generator) -> StarSample:
        """Draw one selected star per error, including contaminants.

        Parameters
        ----------
        params
            Parameter values by name.
        errors
            Standard deviations of ln distance, shape (stars,).
        rng
            Random number generator.

        Returns
        -------
        StarSample
            The accepted stars.
        """
        is_contaminant = rng.uniform(size=len(errors)) < params.get("contamination", 0.0)
        sample = StarSample(np.zeros((len(errors), 3)), *np.ones((4, len(errors))))
        for in_population, population_params in ((~is_contaminant, params), (is_contaminant, None)):
            pending_rows = np.flatnonzero(in_population)
            bound, proposal_count, acceptance = 0.0, 0, 0.5
            while len(pending_rows):
                # A row needs only its first accepted proposal, so each gets about half the expected number.
                attempt_count = max(1.0, 0.5 / acceptance)
                batch_size = int(
                    np.clip(attempt_count * len(pending_rows), _MIN_BATCH_SIZE if bound else 4096, 2**17)
                )
                rows = pending_rows[np.arange(batch_size) % len(pending_rows)]
                proposals = self._propose(
                    population_params, rows, errors[rows] * (population_params is not None), errors.max(), rng
                )
                # Stars accepted under a bound that proves too low are drawn again.
                if proposals.weights.max() > bound:
                    pending_rows, bound = np.flatnonzero(in_population), 1.2 * proposals.weights.max()
                accepted = np.flatnonzero(proposals.weights > bound * rng.uniform(size=batch_size))
                acceptance = max(len(accepted), 0.5) / batch_size
                completed_rows, first_indices = np.unique(rows[accepted], return_index=True)
                for column, values in zip(sample, proposals, strict=True):
                    column[completed_rows] = values[accepted[first_indices]]
                pending_rows = pending_rows[~np.isin(pending_rows, completed_rows, kind="table")]
                proposal_count = proposal_count + batch_size
                if proposal_count > (_MAX_PROPOSALS_PER_STAR * max(len(errors), 5000) if bound else 10**6):
                    raise InputError(
                        "Almost no proposed star is selected. Check the parameters and the fields."
                    )
        return sample

    def make_position_sampler(
        self, error: float, params: Params, rng: np.random.Generator
    ) -> Callable[[int], Drawn]:
        """Make a sampler of the selected stars' true positions, for `Tracers.reference`.

        All of its calls use one rejection bound, so that their weights are comparable.

        Parameters
        ----------
        error
            Standard deviation of ln distance.
        params
            Parameter values by name.
        rng
            Random number generator.

        Returns
        -------
        Callable[[int], Drawn]
            A function from a count to Galactocentric positions in kpc, shape (3, count), with weights.
        """
        simulator = replace(self, tracers=self.tracers and self.tracers.reference)
        errors, rows = np.full(2**16, error), np.zeros(2**16, dtype=int)
        bound = simulator._propose(params, rows, errors, error, rng).weights.max()

        def sample_positions(count: int) -> Drawn:
            batches, accepted_count = [], 0
            while accepted_count < count:
                proposals = simulator._propose(params, rows, errors, error, rng)
                is_accepted = proposals.weights > bound * rng.uniform(size=len(errors))
                points = self.survey.frame.to_galactocentric(
                    proposals.directions[is_accepted], proposals.true_distances[is_accepted]
                )
                batches.append(np.vstack([points, np.maximum(proposals.weights[is_accepted] / bound, 1)]))
                accepted_count += is_accepted.sum()
            table = np.hstack(batches)[:, :count]
            return Drawn(table[:3], table[3])

        return sample_positions

    def propose_positions(
        self, count: int, max_error: float, has_cusp: bool, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Draw true positions from a density that covers the survey, whatever the parameters.

        Parameters
        ----------
        count
            Number of positions.
        max_error
            The largest standard deviation of ln distance, which widens the range of distances.
        has_cusp
            Whether to concentrate some positions near the Galactic centre.
        rng
            Random number generator.

        Returns
        -------
        tuple of ndarray
            Galactic unit vectors, shape (count, 3); distances in kpc; and the density in kpc⁻³.
        """
        survey, frame = self.survey, self.survey.frame
        regions = list(dict.fromkeys(field.bounding_region for field in survey.fields))
        max_scatter_factor = np.exp(_MAX_SCATTER_SIGMAS * max_error)
        areas = np.array([region.area for region in regions])
        low = np.log(survey.near / max_scatter_factor + _DISTANCE_OFFSET)
        high = np.log(survey.far * max_scatter_factor + _DISTANCE_OFFSET)
        directions = np.empty((count, 3))
        region_indices = rng.choice(len(areas), count, p=areas / areas.sum())
        for i, region in enumerate(regions):
            directions[region_indices == i] = region.sample(rng, int(np.sum(region_indices == i)))
        true_distances = np.exp(rng.uniform(low, high, count)) - _DISTANCE_OFFSET

        min_radius, max_radius = self._min_central_radius, 2 * frame.r_sun
        central_fraction = _CENTRAL_PROPOSAL_FRACTION * (has_cusp and min_radius < max_radius)
        is_central = rng.uniform(size=count) < central_fraction
        central_points = rng.normal(size=(is_central.sum(), 3))
        central_points *= (
            min_radius
            * (max_radius / min_radius) ** rng.uniform(size=len(central_points))
            / np.linalg.norm(central_points, axis=1)
        )[:, None]
        offsets = (central_points - frame.sun) @ frame.matrix
        true_distances[is_central] = np.linalg.norm(offsets, axis=1)
        directions[is_central] = offsets / true_distances[is_central, None]

        in_distance_range = (np.log(true_distances + _DISTANCE_OFFSET) >= low) & (
            np.log(true_distances + _DISTANCE_OFFSET) <= high
        )
        region_count = sum(1.0 * (region.evaluate(directions) > 0) for region in regions) * in_distance_range
        proposal_density = (
            (1 - central_fraction)
            * region_count
            / (areas.sum() * (high - low) * (true_distances + _DISTANCE_OFFSET) * true_distances**2)
        )
        if central_fraction:
            radii = frame.compute_radius(directions, true_distances)
            in_radius_range = (radii >= min_radius) & (radii <= max_radius)
            proposal_density += (
                central_fraction * in_radius_range / (4 * np.pi * np.log(max_radius / min_radius) * radii**3)
            )
        return directions, true_distances, proposal_density

    def _propose(
        self,
        params: Params | None,
        rows: np.ndarray,
        errors: np.ndarray,
        max_error: float,
        rng: np.random.Generator,
    ) -> StarSample:
        """Propose a halo star for each of the catalogue's `rows` or, if `params` is None, a contaminant."""
        frame, count = self.survey.frame, len(errors)
        directions, true_distances, proposal_density = self.propose_positions(
            count, max_error, params is not None, rng
        )
        observed_distances = (
            true_distances * np.exp(errors * rng.normal(size=count)) if max_error else true_distances
        )
        rho = true_distances**-3.0
        if params is not None:
            rho = np.exp(
                self.density_law.log_density(
                    params, self.scales, frame.to_galactocentric(directions, true_distances)
                )
            )
        selection, magnitudes = self._compute_selection(rows, directions, observed_distances, rng)
        weights = np.divide(rho * selection, proposal_density, np.zeros(count), where=proposal_density > 0)
        return StarSample(directions, true_distances, observed_distances, weights, magnitudes)

    def _compute_selection(
        self, rows: np.ndarray, directions: np.ndarray, distances: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return S and the apparent magnitude of each proposal, at observed `distances` in kpc."""
        survey, sky_completeness = self.survey, self.survey.compute_sky_completeness(directions)
        if self.tracers is None:
            return survey.compute_selection(directions, distances, sky_completeness), np.zeros(len(rows))
        entries, is_covered = self.tracers.sample_entries(rows, rng), sky_completeness.any(axis=0)
        magnitudes = self.tracers.absolute_magnitudes[entries] + modulus_of(distances.clip(1e-9))
        if survey.dust:
            magnitudes[is_covered] += survey.compute_extinction(directions[is_covered])
        colours = self.tracers.colours[entries]
        return survey.compute_selection(
            directions, distances, sky_completeness, magnitudes, colours
        ), magnitudes

    @cached_property
    def _min_central_radius(self) -> float:
        """About the least radius in kpc that the footprint reaches; ∞ if it is over 45° from the centre."""
        azimuths, tangents = np.arange(256) * 2.399963, np.linspace(0, 1, 256)
        probes = np.column_stack([np.ones(256), *(tangents * [np.cos(azimuths), np.sin(azimuths)])])
        is_covered = self.survey.compute_sky_completeness(probes / np.hypot(1, tangents)[:, None]).any(axis=0)
        radii = self.survey.frame.r_sun * tangents / np.hypot(1, tangents)
        return max(0.3 * self.scales["r_inner"], 0.8 * radii[is_covered].min(initial=np.inf) - 0.5)


def simulate_catalogue(
    problem: Problem, values: Mapping[str, float], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Simulate a catalogue with the star count and the errors of the problem's data.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.
    values
        True parameter values by name.
    rng
        Random number generator.

    Returns
    -------
    dict[str, np.ndarray]
        ``l`` and ``b`` in degrees, and ``distmod`` and ``distmod_true`` in mag, shape (stars,).
        Also ``magnitude``, if the data have it, or if there are no data and a luminosity function.
    """
    errors = problem.data.columns["distmod_error"]
    check_distance_errors(errors)
    simulator = SurveySimulator.from_problem(problem)
    sample = simulator.sample_stars(values, LOG_DISTANCE_PER_MAGNITUDE * errors, rng)
    lon, lat = sky_angles(sample.directions)
    has_magnitudes = "magnitude" in problem.data.columns or (
        simulator.tracers and problem.options["luminosity_function"] and not problem.data.sources
    )
    return {
        "l": lon,
        "b": lat,
        "distmod": modulus_of(sample.observed_distances),
        "distmod_true": modulus_of(sample.true_distances),
    } | ({"magnitude": sample.magnitudes} if has_magnitudes else {})
