"""A 3D map: overlapping tiles of pixels are fitted independently, and their cores are joined."""

from dataclasses import replace
from functools import partial

import numpy as np

from astroinfer.sdk import (
    InferenceResult,
    Kernel,
    Problem,
    SkyMap,
    StoppingCriteria,
    check_object_convergence,
    checkpointed,
    galactic,
    seeded_map,
)
from astroinfer_extinction.inference.map_tile import Tile, TileFit
from astroinfer_extinction.model.field import NOISE_COLUMNS, Field
from astroinfer_extinction.model.preparation import assign_pixels
from astroinfer_extinction.model.profiles import sample_extrapolations
from astroinfer_extinction.model.stars import Stars, check_edges_cover_stars

_MAX_UNSPLIT_PIXELS, _MAX_CORE_PIXELS, _MAX_ITERATIONS = 100, 56, 16


class MapKernel(Kernel):
    """The sampler of a map of the stars in `problem`: one sightline for each pixel."""

    name = "hmc-jumps"
    exclusive_reason = "a map has its own Gaussian approximation, and no likelihood"

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def sample(self, criteria: StoppingCriteria) -> InferenceResult:
        """Fit every tile."""
        from astropy_healpix import healpix_to_lonlat

        check_edges_cover_stars(problem := self.problem)
        nside, sharing = problem.options["nside"], problem.options["sharing"]
        stars, field = Stars.from_columns(problem.data.columns), Field.from_problem(problem)
        star_pixels = assign_pixels(problem.data, nside)
        pixels, counts = np.unique(star_pixels, return_counts=True)
        pixel_rows = np.split(np.argsort(star_pixels, kind="stable"), counts.cumsum()[:-1])
        lon, lat = (angle.deg for angle in healpix_to_lonlat(pixels, nside, order="nested"))
        near, far = np.transpose([stars[rows].get_reliable_range() for rows in pixel_rows])
        table = {"healpix": pixels, "l": lon, "b": lat, "stars": counts, "near": near, "far": far}
        distances = np.append(field.edges, field.edges[-1] * np.array([1.2, 1.5, 2.0]))
        draw_count = max(100, criteria.ess // (4 if len(pixels) <= 2000 else 10))
        samples = np.empty((len(pixels), draw_count, len(distances)), np.float32)
        sky_map = SkyMap(nside, distances, samples, table, interpolated=sharing != 0)

        positions, jobs = np.array(galactic(problem.data.columns)), []
        cores, tiles = zip(*sky_map.split_tiles(_MAX_UNSPLIT_PIXELS, _MAX_CORE_PIXELS), strict=True)
        for core, members in zip(cores, tiles, strict=True):
            tile_map = replace(sky_map, sightlines={name: column[members] for name, column in table.items()})
            rows = np.concatenate([pixel_rows[member] for member in members])
            separations = np.linalg.norm(tile_map.centres - tile_map.centres[:, None], axis=-1)
            interpolation = tile_map.compute_weights(*positions[:, rows])[1]
            tile = Tile(pixels[members], separations, stars[rows], counts[members], interpolation)
            jobs.append((tile, np.searchsorted(members, core)))
        settings = (
            sharing,
            max(2, round(_MAX_ITERATIONS * criteria.budget)),
            draw_count,
            int(self.rng.integers(2**62)),
        )
        results = seeded_map(
            partial(_fit_tile, field, settings), jobs, self.rng, partial(criteria.progress, "Fitting tiles")
        )

        extrapolations = sample_extrapolations(field.edges[-1], distances, draw_count, self.rng)
        statistics = np.empty((len(pixels), 2 + len(NOISE_COLUMNS)))
        for core, (profiles, statistics[core]) in zip(cores, results, strict=True):
            samples[core] = np.pad(profiles, ((0, 0), (0, 0), (0, 3)), "edge") + extrapolations
        is_converged = statistics[:, -1] > 0
        table |= dict(zip(("sharing", *NOISE_COLUMNS), statistics.T[:-1], strict=True))
        table["flag"] = np.where(is_converged, "", "unconverged")
        details, stored_pixels = sky_map.stored()
        notes = [f"{sky_map}. SkyMap.read(RUN) queries it, and --objects gives its stars."]
        notes += [f"{(~is_converged).sum()} sightlines did not converge, and are flagged."] * (
            not is_converged.all()
        )
        failure_reason = ""
        if check_object_convergence(is_converged):
            failure_reason = f"{(~is_converged).sum():,} sightlines are still changing. Try a larger --budget"
        stats = {"mode": np.zeros((1, draw_count), int)}
        draws = {"sharing": np.full((1, draw_count), np.median(table["sharing"]))}
        return InferenceResult(
            "gaussian-process", draws, {}, stats, failure_reason, tuple(notes), details, pixels=stored_pixels
        )


def _fit_tile(field: Field, settings: tuple, job: tuple[Tile, np.ndarray], rng: np.random.Generator) -> tuple:
    """Return the draws and the statistics of a tile's core pixels, with a checkpoint."""
    (sharing, max_iterations, draw_count, seed), (tile, core) = settings, job

    def fit(tile_seed: int) -> tuple[np.ndarray, np.ndarray]:
        state = TileFit(field, tile, sharing)
        state.iterate(max_iterations, np.random.default_rng(tile_seed))
        shared = np.tile([state.prior.compute_neighbour_correlation(), *state.noise], (len(core), 1))
        return state.draw_profiles(draw_count, seed)[core].astype(np.float32), np.column_stack(
            [shared, state.is_converged[core]]
        )

    return checkpointed(fit, int(rng.integers(2**62)))
