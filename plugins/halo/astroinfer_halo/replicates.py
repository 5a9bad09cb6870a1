"""Many replicate catalogues, by importance resampling from a pool of positions that they share."""

from typing import NamedTuple

import numpy as np

from astroinfer.sdk import Params, modulus_of
from astroinfer_halo.model.catalogue import LOG_DISTANCE_PER_MAGNITUDE
from astroinfer_halo.simulation import SurveySimulator

_POOL_RATIO, _MIN_POOL_SIZE, _POOL_USE_COUNT = 16, 2**14, 25
_MAX_PASSES, _MAX_SCATTER_SIGMAS = 12, 5


class _Pool(NamedTuple):
    """True positions, in order of apparent modulus. `envelopes` bound S, and `volumes` include them."""

    directions: np.ndarray
    distances: np.ndarray
    points: np.ndarray
    apparent_moduli: np.ndarray
    sky_completeness: np.ndarray
    envelopes: np.ndarray
    volumes: np.ndarray


class ReplicateSampler:
    """Draws catalogues with the observed errors and tracers. Its pool is replaced after a few catalogues.

    Parameters
    ----------
    simulator
        The survey, the density law, and the tracer of each row.
    errors
        Standard deviations of ln distance, shape (stars,).
    """

    def __init__(self, simulator: SurveySimulator, errors: np.ndarray) -> None:
        self._simulator, self._errors, self._call_count = simulator, errors, 0
        curves = [selection.photometric for selection in simulator.survey.radial_selections]
        self._bright = min(curve.bright if curve else -np.inf for curve in curves)
        self._faint = max(curve.faint if curve else np.inf for curve in curves)

    def __call__(self, params: Params, rng: np.random.Generator) -> np.ndarray:
        """Return observed offsets from the Sun in kpc, on the Galactocentric axes, shape (stars, 3)."""
        simulator, errors, survey = self._simulator, self._errors, self._simulator.survey
        tracers, offsets, pending_rows = simulator.tracers, np.empty((len(errors), 3)), np.arange(len(errors))
        if "contamination" not in params:
            if self._call_count % _POOL_USE_COUNT == 0:
                self._pool = self._create_pool(rng)
            self._call_count += 1
            pool = self._pool
            densities = np.exp(simulator.density_law.log_density(params, simulator.scales, pool.points))
            cumulative = np.append(0, (densities * pool.volumes).cumsum())
            for pass_index in range(_MAX_PASSES):
                rows = np.tile(pending_rows, min(3**pass_index, max(4 * len(errors) // len(pending_rows), 1)))
                low, high, absolute_magnitudes, colours = 0.0, cumulative[-1], 0.0, None
                if tracers:
                    entries = tracers.sample_entries(rows, rng)
                    absolute_magnitudes, colours = (
                        tracers.absolute_magnitudes[entries],
                        tracers.colours[entries],
                    )
                if tracers and tracers.is_conditional:
                    margins = _MAX_SCATTER_SIGMAS / LOG_DISTANCE_PER_MAGNITUDE * errors[rows]
                    low, high = (
                        cumulative[np.searchsorted(pool.apparent_moduli, limit - absolute_magnitudes)]
                        for limit in (self._bright - margins, self._faint + margins)
                    )
                targets = low + (high - low) * rng.uniform(size=len(rows))
                indices = np.searchsorted(cumulative[1:-1], targets, side="right")
                scatter = errors[rows] * rng.normal(size=len(rows))
                directions, distances = pool.directions[indices], pool.distances[indices] * np.exp(scatter)
                magnitudes = (
                    absolute_magnitudes + pool.apparent_moduli[indices] + scatter / LOG_DISTANCE_PER_MAGNITUDE
                )
                selection = survey.compute_selection(
                    directions, distances, pool.sky_completeness[:, indices], magnitudes, colours
                )
                is_accepted = selection > pool.envelopes[indices] * rng.uniform(size=len(rows))
                offsets[rows[is_accepted]] = directions[is_accepted] * distances[is_accepted, None]
                pending_rows = pending_rows[~np.isin(pending_rows, rows[is_accepted], kind="table")]
                if not len(pending_rows):
                    break
        if len(pending_rows):
            sample = simulator.sample_like(params, errors / LOG_DISTANCE_PER_MAGNITUDE, pending_rows, rng)
            offsets[pending_rows] = sample.directions * sample.observed_distances[:, None]
        return offsets @ survey.frame.matrix.T

    def _create_pool(self, rng: np.random.Generator) -> _Pool:
        survey, max_error = self._simulator.survey, self._errors.max()
        directions, distances, densities = self._simulator.propose_positions(
            max(_POOL_RATIO * len(self._errors), _MIN_POOL_SIZE), max_error, True, rng
        )
        sky_completeness = survey.compute_sky_completeness(directions)
        envelopes = (
            sky_completeness.max(axis=0)
            if max_error
            else survey.compute_selection(directions, distances, sky_completeness)
        )
        rows = np.flatnonzero(envelopes * densities > 0)
        moduli = modulus_of(distances[rows].clip(1e-9)) + survey.compute_extinction(directions[rows])
        order = np.argsort(moduli)
        rows = rows[order]
        directions, distances, envelopes = directions[rows], distances[rows], envelopes[rows]
        points = survey.frame.to_galactocentric(directions, distances)
        volumes = envelopes / densities[rows]
        return _Pool(
            directions, distances, points, moduli[order], sky_completeness[:, rows], envelopes, volumes
        )
