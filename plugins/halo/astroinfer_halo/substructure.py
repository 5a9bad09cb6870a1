"""Detection of streams and satellites, by a scan statistic against a flexible smooth halo.

The smooth halo is a mock catalogue, reweighted to fit the stars. It does not depend on the fit's density law
or priors, so fits of one catalogue share their masks and can be compared. Arcs of great circles and cones are
scanned in windows of distance. The most significant excess is masked at all distances, and the scan repeats.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from astroinfer.sdk import Problem, kpc_of, sky_angles, unit_vectors
from astroinfer_halo.model.density import DensityLaw
from astroinfer_halo.model.selection_function import build_box
from astroinfer_halo.simulation import SurveySimulator

MIN_STARS = 50
_MAX_STARS, _MOCK_RATIO, _MOCK_LIMITS = 20_000, 6, (6000, 50_000)
# Thresholds on the log-likelihood ratio. An excess that adjoins a mask has fewer trials, and the second.
_DETECTION_THRESHOLD, _EXTENSION_THRESHOLD = 15.0, 6.5
_BACKGROUND_MARGIN = 1.2  # the null hypothesis is this multiple of the smooth halo, which is approximate
_LENGTHENING_THRESHOLD, _WIDENING_THRESHOLD, _GROWTH_MARGIN = 2.5, 1.0, 1.1
_MAX_DETECTIONS, _MIN_VOLUME_FRACTION, _MIN_STAR_FRACTION = 12, 0.3, 0.1  # masks must leave these
_MAX_EXTENDED_DETECTIONS = 4  # after these, only the detection threshold applies
_BIN_COUNT, _WINDOW_LENGTHS = 12, (1, 2, 4, 12)
_POLE_COUNT, _SECTOR_COUNT, _ARC_LENGTHS = 800, 12, (1, 2, 3, 4, 6, 12)
_HALF_WIDTHS, _MAX_CELL_SIZE = np.radians([2.5, 5, 10]), np.radians(2.5)
_CONE_COUNT, _CANDIDATE_COUNT = 100, 12
_WINDOWS = np.array(
    [
        (np.arange(_BIN_COUNT) >= start) & (np.arange(_BIN_COUNT) < start + length)
        for length in _WINDOW_LENGTHS
        for start in range(0, _BIN_COUNT - length + 1, max(length // 2, 1))
    ]
)
_ARCS = [(start, length) for length in _ARC_LENGTHS for start in range(_SECTOR_COUNT if length < 12 else 1)]
_SECTOR_ANGLE = 2 * np.pi / _SECTOR_COUNT


@dataclass(frozen=True)
class _Region:
    """A cone about ``axes[2]`` if `length` is 0; otherwise an arc of its equator. Angles are in radians."""

    axes: np.ndarray
    half_width: float
    start: float = 0.0
    length: float = 0.0

    def contains(self, directions: np.ndarray) -> np.ndarray:
        heights = directions @ self.axes[2]
        if not self.length:
            return heights > np.cos(self.half_width)
        is_inside = np.abs(heights) < np.sin(self.half_width)
        x, y = self.axes[:2] @ directions[is_inside].T
        is_inside[is_inside] = (np.arctan2(y, x) - self.start) % (2 * np.pi) <= self.length
        return is_inside

    def dilate(self, width_factor: float, extension: float = 0.0) -> _Region:
        length = min(self.length + 2 * extension, 2 * np.pi) if self.length else 0.0
        half_width = min(self.half_width * width_factor, 1.0)
        return replace(self, half_width=half_width, start=self.start - extension, length=length)

    def to_masks(self) -> list[dict[str, Any]]:
        """Convert to entries of the option ``masks``, whose arcs must be under 180°."""
        size = round(float(np.degrees(self.half_width)), 3)
        if not self.length:
            lon, lat = (round(float(angle), 3) for angle in sky_angles(self.axes[2]))
            return [{"cone": {"frame": "galactic", "lon": lon, "lat": lat, "radius": size}}]
        angles = self.start + np.linspace(0, self.length, 2 + int(self.length / 2.2))
        directions = np.column_stack([np.cos(angles), np.sin(angles)]) @ self.axes[:2]
        ends = np.column_stack(sky_angles(directions)).round(3).tolist()
        return [
            {"stream": {"frame": "galactic", "start": ends[i], "end": ends[i + 1], "width": 2 * size}}
            for i in range(len(ends) - 1)
        ]


@dataclass(frozen=True)
class _Sample:
    """Stars followed by mock stars. Each has a count or an expected count, which is 0 if it is masked."""

    directions: np.ndarray
    bins: np.ndarray
    counts: np.ndarray
    expected: np.ndarray

    def compute_log_ratios(self, is_inside: np.ndarray, windows: np.ndarray, margin: float) -> np.ndarray:
        """Return each window's log-likelihood ratio for an excess, with stars and mock both Poisson."""
        rows = np.flatnonzero(is_inside)
        count, total, squares = (
            windows @ np.bincount(self.bins[rows], weights, _BIN_COUNT)
            for weights in (self.counts[rows], self.expected[rows], self.expected[rows] ** 2)
        )
        typical_weight = (windows * self._bin_weights).max(axis=1)
        weight = (squares + typical_weight**2) / (total + typical_weight)
        exposure, mock_count = margin * weight, total / weight + 1e-12
        count = np.maximum(count, exposure * mock_count)
        null_mock_count = (count + mock_count) / (1 + exposure)
        return count * np.log(count / (exposure * null_mock_count)) + mock_count * np.log(
            mock_count / null_mock_count
        )

    @cached_property
    def _bin_weights(self) -> np.ndarray:
        """The typical weight of a mock star in each distance bin."""
        total, squares = (np.bincount(self.bins, self.expected**power, _BIN_COUNT) for power in (1, 2))
        return np.where(total > 0, squares / (total + 1e-300), 1.0)


def mask_substructure(problem: Problem) -> Problem:
    """Resolve ``substructure=auto`` to a list of masks, and remove the stars in them.

    Parameters
    ----------
    problem
        The options, and the stars inside the selection.

    Returns
    -------
    Problem
        The problem to fit. An update inherits its masks, and does not search again.
    """
    data = problem.data
    if problem.options["substructure"] != "auto" or "l" not in data.columns:
        return problem
    masks, is_masked = (
        find_substructure(problem) if len(data) >= MIN_STARS else ([], np.zeros(len(data), bool))
    )
    if masks:
        note = (
            f"Substructure was found, and {is_masked.sum():,} of the {len(data):,} stars are masked with it: "
            f"{'; '.join(map(_describe_mask, masks))} (Galactic, in degrees). --set substructure=none keeps "
            "them."
        )
        columns = {name: column[~is_masked] for name, column in data.columns.items()}
        data = replace(data, columns=columns, notes=(note, *data.notes))
    return replace(problem, data=data, options={**problem.options, "substructure": masks})


def _describe_mask(mask: dict[str, Any]) -> str:
    if "cone" in mask:
        return "a cone of radius {radius:.2g} at ({lon:.1f}, {lat:.1f})".format(**mask["cone"])
    template = (
        "a band of width {width:.0f} from ({start[0]:.0f}, {start[1]:.0f}) to ({end[0]:.0f}, {end[1]:.0f})"
    )
    return template.format(**mask["stream"])


def find_substructure(problem: Problem) -> tuple[list[dict[str, Any]], np.ndarray]:
    """Find overdensities that no smooth halo explains.

    Parameters
    ----------
    problem
        The options, and at least MIN_STARS stars inside the selection. The result is deterministic.

    Returns
    -------
    masks : list of dict
        Entries like those of the option ``masks``. Empty if they would cover most of the survey, which
        suggests a wrong footprint.
    is_masked : np.ndarray
        Whether each star lies in one, shape (stars,).
    """
    columns, rng = problem.data.columns, np.random.default_rng(0)
    all_directions = unit_vectors(columns["l"], columns["b"])
    rows = np.lexsort([columns[name] for name in ("b", "l", "distmod")])  # independent of the file's order
    rows = rng.permutation(rows)[:_MAX_STARS]
    mock_rows = np.resize(rows, np.clip(_MOCK_RATIO * len(rows), *_MOCK_LIMITS))
    simulator = replace(SurveySimulator.from_problem(problem), density_law=DensityLaw())
    mock = simulator.sample_like({"slope": 3.0, "q": 0.8}, columns["distmod_error"], mock_rows, rng)
    directions = np.vstack([all_directions[rows], mock.directions])
    distances = np.append(kpc_of(columns["distmod"][rows]), mock.observed_distances)
    is_star, groups = np.arange(len(distances)) < len(rows), np.zeros(len(distances), dtype=int)
    if (tracers := simulator.tracers) and tracers.is_conditional:
        edges = tracers.compute_quantiles(np.arange(1, 8) / 8)
        groups = np.searchsorted(edges, tracers.absolute_magnitudes[np.append(rows, mock_rows)])
    features = _build_features(simulator.survey.frame.to_galactocentric(directions, distances), is_star)
    edges = np.quantile(distances[is_star], np.arange(1, _BIN_COUNT) / _BIN_COUNT)
    bins, scanner = np.searchsorted(edges, distances), _Scanner(directions)
    regions: list[_Region] = []
    is_active, is_adjoining = np.ones(len(distances), dtype=bool), np.zeros(len(distances), dtype=bool)
    while len(regions) < _MAX_DETECTIONS:
        expected = _fit_background(features, groups, is_star & is_active, ~is_star & is_active)
        sample = _Sample(directions, bins, 1.0 * (is_star & is_active), expected)
        if not (region := _find_best_region(scanner, sample, is_adjoining)):
            break
        regions.append(region)
        is_active &= ~region.contains(directions)
        is_adjoining |= region.dilate(1.5, region.half_width).contains(directions)
        is_adjoining &= len(regions) < _MAX_EXTENDED_DETECTIONS
        if (
            is_active[~is_star].mean() < _MIN_VOLUME_FRACTION
            or is_active[is_star].mean() < _MIN_STAR_FRACTION
        ):
            regions = []
            break
    masks = [mask for region in regions for mask in region.to_masks()]
    is_masked = np.zeros(len(all_directions), dtype=bool)
    for mask in masks:
        is_masked |= build_box(mask).evaluate(all_directions)
    return masks, is_masked


def _find_best_region(scanner: _Scanner, sample: _Sample, is_adjoining: np.ndarray) -> _Region | None:
    """Return the most significant excess, grown to cover its surroundings; or None."""
    best, best_score = None, 0.0
    for region, window in scanner.generate_candidates(sample):
        is_inside = region.contains(sample.directions)
        score = sample.compute_log_ratios(is_inside, window[None], _BACKGROUND_MARGIN)[0]
        stars_inside = is_inside & window[sample.bins] & (sample.counts > 0)
        is_extension = is_adjoining[stars_inside].sum() > 0.3 * stars_inside.sum()
        if score > max(best_score, _EXTENSION_THRESHOLD if is_extension else _DETECTION_THRESHOLD):
            best, best_score = (region, window), score
    # Lengthening a weak excess would follow noise, and each new mask would admit further weak ones.
    return best and _grow_region(*best, sample, best_score > _DETECTION_THRESHOLD)


def _grow_region(core: _Region, window: np.ndarray, sample: _Sample, may_lengthen: bool) -> _Region:
    """Lengthen an arc while it has an excess at any distance, and then widen it until its margin has none."""

    def compute_added_ratio(
        region: _Region, larger: _Region, windows: np.ndarray
    ) -> tuple[float, np.ndarray]:
        is_added = larger.contains(sample.directions) & ~region.contains(sample.directions)
        ratios = sample.compute_log_ratios(is_added, windows, _GROWTH_MARGIN)
        return ratios.max(), windows[ratios.argmax()]

    while may_lengthen and 0 < core.length < 2 * np.pi - 1e-6:
        extensions = np.unique(np.minimum(_SECTOR_ANGLE * np.array([1, 2, 4, 6]), 2 * np.pi - core.length))
        arcs = [
            replace(core, start=core.start - side * extension, length=core.length + extension)
            for extension in extensions
            for side in (0, 1)
        ]
        results = [compute_added_ratio(core, arc, _WINDOWS) for arc in arcs]
        index = int(np.argmax([ratio for ratio, _ in results]))
        if results[index][0] < _LENGTHENING_THRESHOLD:
            break
        core, window = arcs[index], window | results[index][1]
    region = core.dilate(1.5 if core.length else 2, _SECTOR_ANGLE / 3)
    for _ in range(8):
        if compute_added_ratio(region, region.dilate(1.25), window[None])[0] < _WIDENING_THRESHOLD:
            break
        region = region.dilate(1.25)
    return region


def _build_features(points: np.ndarray, is_star: np.ndarray) -> np.ndarray:
    """Return the terms of ln ρ, shape (n, terms): a linear spline in ln r, and low orders in direction."""
    radii = np.linalg.norm(points, axis=0)
    (x, y, z), log_radii = points / radii, np.log(np.maximum(radii, 0.5))
    knots = np.quantile(log_radii[is_star], [0.05, 0.25, 0.5, 0.75, 0.95])
    centred = log_radii - knots[2]
    angular_terms = [z * z, z**4, z * z * centred, x * x - y * y, x * y, x * z, y * z]
    return np.column_stack([centred, *np.maximum(log_radii - knots[:, None], 0), *angular_terms])


def _fit_background(
    features: np.ndarray, groups: np.ndarray, is_star: np.ndarray, is_mock: np.ndarray
) -> np.ndarray:
    """Tilt the mock's weights by exp(features · β), at the maximum likelihood given each group's count."""
    mock_features, mock_groups, ridge = features[is_mock], groups[is_mock], 0.2
    totals = np.bincount(groups[is_star], minlength=groups.max() + 1)
    observed, coefficients = features[is_star].sum(axis=0), np.zeros(features.shape[1])
    membership = 1.0 * (mock_groups == np.arange(len(totals))[:, None])
    for _ in range(25):
        exponents = mock_features @ coefficients
        weights = np.exp(exponents - exponents.max())
        weights *= (totals / (membership @ weights + 1e-300))[mock_groups]
        weighted = mock_features * weights[:, None]
        sums = membership @ weighted
        gradient = observed - sums.sum(axis=0) - ridge * coefficients
        hessian = weighted.T @ mock_features - sums.T / np.maximum(totals, 1) @ sums
        step = np.linalg.solve(hessian + ridge * np.eye(len(gradient)), gradient)
        if gradient @ step < 0.1:
            break
        coefficients += step / max(1.0, (gradient @ step / totals.sum()) ** 0.5 * 2)
    expected = np.zeros(len(groups))
    expected[is_mock] = weights
    return expected


class _Scanner:
    """Sums counts over every template, on cells of the sky, to shortlist the regions with an excess."""

    def __init__(self, directions: np.ndarray) -> None:
        self.cell_size = _MAX_CELL_SIZE
        while True:
            keys = np.rint(directions / self.cell_size).astype(np.int64) @ (1 << np.array([0, 21, 42]))
            occupied_keys, self.cells = np.unique(keys, return_inverse=True)
            if len(occupied_keys) > 150 or self.cell_size < 1e-4:
                break
            self.cell_size /= 2
        sums = np.column_stack([np.bincount(self.cells, component) for component in directions.T])
        self.centres = (sums / np.linalg.norm(sums, axis=1, keepdims=True)).astype(np.float32)
        indices = np.arange(_POLE_COUNT)
        self.frames = _build_frames(
            137.507764 * indices, np.degrees(np.arcsin((indices + 0.5) / _POLE_COUNT))
        )
        heights = np.abs(self.frames[:, 2].astype(np.float32) @ self.centres.T)
        poles, self.member_cells = np.nonzero(heights < np.sin(_HALF_WIDTHS[-1]))
        x, y = (
            (self.frames[:, i].astype(np.float32) @ self.centres.T)[poles, self.member_cells] for i in (0, 1)
        )
        sectors = np.floor(np.arctan2(y, x) / _SECTOR_ANGLE).astype(int) % _SECTOR_COUNT
        widths = np.searchsorted(np.sin(_HALF_WIDTHS[:-1]), heights[poles, self.member_cells])
        self.member_slots = (poles * len(_HALF_WIDTHS) + widths) * _SECTOR_COUNT + sectors

    def generate_candidates(self, sample: _Sample) -> Iterator[tuple[_Region, np.ndarray]]:
        """Yield the best arcs and cones, each with its window of distance bins."""
        keys, size = sample.bins * len(self.centres) + self.cells, _BIN_COUNT * len(self.centres)
        tables = np.array([np.bincount(keys, weights, size) for weights in (sample.counts, sample.expected)])
        tables = tables.reshape(2, _BIN_COUNT, -1)
        shape = (2, _BIN_COUNT, _POLE_COUNT, len(_HALF_WIDTHS), _SECTOR_COUNT)
        sector_sums = [
            np.bincount(self.member_slots, row[self.member_cells], int(np.prod(shape[2:])))
            for row in tables.reshape(2 * _BIN_COUNT, -1)
        ]
        arcs = np.array(
            [(np.arange(_SECTOR_COUNT) - start) % _SECTOR_COUNT < length for start, length in _ARCS]
        )
        band_sums = np.reshape(sector_sums, shape).cumsum(axis=3).astype(np.float32)
        arc_sums = band_sums.reshape(-1, _SECTOR_COUNT) @ arcs.T.astype(np.float32)
        for index, window in _rank_templates(arc_sums.reshape(2, _BIN_COUNT, -1), _CANDIDATE_COUNT):
            pole, width, arc = np.unravel_index(index, (*shape[2:4], len(_ARCS)))
            start, length = _SECTOR_ANGLE * np.array(_ARCS[arc])
            yield _Region(self.frames[pole], _HALF_WIDTHS[width], start, length), window
        centres = self.centres[[index for index, _ in _rank_templates(tables, _CONE_COUNT)]].astype(float)
        radii = np.geomspace(self.cell_size / 2, min(8 * self.cell_size, 0.26), 6)
        is_member = (centres @ self.centres.T)[:, None] > np.cos(radii)[:, None]
        cone_sums = tables @ is_member.reshape(-1, len(self.centres)).T.astype(float)
        for index, window in _rank_templates(cone_sums, _CANDIDATE_COUNT):
            lon, lat = sky_angles(centres[[index // len(radii)]])
            yield _Region(_build_frames(lon, lat)[0], radii[index % len(radii)]), window


def _rank_templates(sums: np.ndarray, count: int) -> list[tuple[int, np.ndarray]]:
    """Return the best templates' indices and windows, from counts and expectations, shape (2, bins, n)."""
    observed, expected = _WINDOWS.astype(sums.dtype) @ sums
    # Anscombe's transform gives Poisson counts a constant variance.
    scores = np.sqrt(observed + 0.375) - np.sqrt(_BACKGROUND_MARGIN * expected + 0.375)
    maxima = scores.max(axis=0)
    indices = np.argpartition(-maxima, min(count, len(maxima)) - 1)[:count]
    return [(int(index), _WINDOWS[scores[:, index].argmax()]) for index in indices]


def _build_frames(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    """Return orthonormal axes as rows, shape (n, 3, 3), whose third is at `lon` and `lat` in degrees."""
    return np.stack(
        [unit_vectors(lon, lat - 90), unit_vectors(lon + 90, 0 * lat), unit_vectors(lon, lat)], axis=1
    )
