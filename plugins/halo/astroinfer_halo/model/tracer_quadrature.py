"""The normaliser Z(M) of every absolute magnitude M, from one pass over the survey's volume.

A tracer's apparent magnitude is M + u, where the apparent modulus u is the distance modulus plus the
extinction. The volume is divided into bins of u, and into classes that share one completeness φ in magnitude
and colour. Then Z(M) = Σ ∫ g(u) φ(M + u) du over the classes, where g is the derivative of ∫ρS in u. Only the
bins' integrals depend on the parameters; g is linear within each bin, with van Leer's limited slope.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.sdk import Data, InputError, kpc_of, modulus_of
from astroinfer_halo.model.node_rules import NodeAccumulator, get_effective_level
from astroinfer_halo.model.photometry import Tracers
from astroinfer_halo.model.selection_function import Survey
from astroinfer_halo.model.volume_quadrature import (
    CHUNK_SIZE,
    REFINEMENT_FACTOR,
    build_sightline_quadrature,
    build_sky_quadrature,
)

_BIN_WIDTH = 0.2  # mag, at level 0
_ROW_LENGTH, _ROW_MULTIPLE, _BIN_MULTIPLE = 16, 512, 16  # padding, which limits recompilation
_MAX_EXTRA_EDGES, _MAX_RESPONSE_SIZE = 72, 1_000_000
_NARROW_SPREAD = 0.6  # mag, between the quartiles of M


@dataclass(frozen=True)
class BinnedRule:
    """Quadrature nodes in rows, each of which belongs to one distance error, class and bin.

    Attributes
    ----------
    points, weights
        Galactocentric positions in kpc, shape (3, rows, row length), and volumes in kpc³.
    row_groups
        Each row's flat index into (errors, classes, bins).
    edges
        The bins' edges in apparent modulus, in mag.
    patterns
        Each class's relative completeness under each radial selection, shape (classes, selections).
    contaminant_volumes
        ∫S / d³, shape (classes, bins).
    """

    points: np.ndarray
    weights: np.ndarray
    row_groups: np.ndarray
    edges: np.ndarray
    patterns: np.ndarray
    contaminant_volumes: np.ndarray


def compute_tracer_cell_sizes(axisymmetric: bool, effective_level: float) -> np.ndarray:
    """Return the cell sizes in ln r, latitude and, unless `axisymmetric`, longitude (rad), within a bin."""
    sizes = [0.05, 0.2] if axisymmetric else [0.15, 0.3, 0.45]
    return np.array(sizes) / (1.4 if axisymmetric else 1.25) ** effective_level


def choose_modulus_edges(
    survey: Survey, tracers: Tracers, axisymmetric: bool, level: float
) -> tuple[float, ...]:
    """Choose the bins' edges in apparent modulus, in mag, to resolve the steps of g and of φ(M + u)."""
    assert survey.magnitude_range
    (min_absolute, max_absolute), extinctions = (
        survey.magnitude_range,
        build_sky_quadrature(survey, level, axisymmetric)[3],
    )
    lows, highs, steps, geometric_edges = [], [], set(), set()
    for selection in survey.radial_selections:
        near, far = modulus_of(np.array([max(selection.near, 1e-3), selection.far]))
        geometric_edges |= {near + extinctions.min(), far + extinctions.min()}
        lows.append(near + extinctions.min())
        highs.append(far + extinctions.max())
        if photometric := selection.photometric:
            lows[-1] = max(lows[-1], photometric.bright - max_absolute)
            highs[-1] = min(highs[-1], photometric.faint - min_absolute)
            steps |= {photometric.bright, photometric.faint}
    low, high, width = min(lows), max(highs), _BIN_WIDTH / 1.3**level
    fine_low = min(8.0, min(highs) - 4)  # nearer than 400 pc, the density is almost constant
    candidates = [np.arange(high, max(low, fine_low), -width), fine_low - np.arange(0, 10, 4 * width), [low]]
    if len(geometric_edges) <= _MAX_EXTRA_EDGES:
        candidates.append(list(geometric_edges))
    if np.ptp(tracers.compute_quantiles([0.25, 0.75])) < _NARROW_SPREAD:
        quantile_count = min(int(9 * 1.3**level), _MAX_EXTRA_EDGES // max(len(steps), 1))
        quantiles = tracers.compute_quantiles((np.arange(quantile_count) + 0.5) / max(quantile_count, 1))
        candidates += [step - quantiles for step in steps]
    edges = np.unique(np.concatenate(candidates).clip(low, high).round(9))
    if len(edges) < 2:
        raise InputError("The fields have zero volume within their limits and masks. Check them.")
    return tuple(edges[np.diff(edges, prepend=-np.inf) > 1e-5].tolist())


def generate_binned_nodes(
    survey: Survey, edges: np.ndarray, axisymmetric: bool, level: float, patterns: list[np.ndarray]
) -> Iterator[tuple[np.ndarray, ...]]:
    """Generate quadrature nodes over the survey's volume, with panels that end at each bin's edges.

    Parameters
    ----------
    survey
        The selection function.
    edges
        The bins' edges in apparent modulus, in mag.
    axisymmetric
        Whether the density is symmetric about the Galactic z axis.
    level
        Refinement level; 0 is the coarsest.
    patterns
        An empty list. Each class's relative completeness under each radial selection is appended to it.

    Yields
    ------
    tuple of ndarray
        Galactic unit vectors, shape (n, 3); distances in kpc; volumes in kpc³, times the part of S that does
        not depend on the tracer; class indices; and bin indices.
    """
    directions, areas, sky_completeness, extinctions = build_sky_quadrature(survey, level, axisymmetric)
    order, class_by_key = 2 if len(areas) > 1000 else 4, {}
    chunk_length = max(1, CHUNK_SIZE // (order * (len(edges) + 2 * len(sky_completeness))))
    hash_keys = np.random.default_rng(0).integers(2**40, size=len(sky_completeness))
    for start in range(0, len(areas), chunk_length):
        chunk = slice(start, start + chunk_length)
        distances, lengths = build_sightline_quadrature(
            survey, directions[chunk], kpc_of(edges - extinctions[chunk, None]), order
        )
        bins = np.searchsorted(edges, modulus_of(distances + 1e-300) + extinctions[chunk, None]) - 1
        active_indices = np.flatnonzero(sky_completeness[:, chunk].any(axis=1))
        radii = survey.frame.compute_radius(directions[chunk, None], distances)
        factors = np.array(
            [
                sky_completeness[i, chunk, None]
                * survey.radial_selections[i].evaluate(directions[chunk, None], distances, radii)
                for i in active_indices
            ]
        )
        amplitudes = factors.max(axis=0)
        is_used = (amplitudes * lengths > 0) & (bins >= 0) & (bins < len(edges) - 1)
        if not is_used.any():
            continue
        ratios = factors[:, is_used] / amplitudes[is_used]
        node_keys = hash_keys[active_indices] @ np.ceil(ratios * int(32 * REFINEMENT_FACTOR**level)).astype(
            int
        )
        keys, first_nodes, key_indices = np.unique(node_keys, return_index=True, return_inverse=True)
        for key, node in zip(keys, first_nodes, strict=True):
            if class_by_key.setdefault(key, len(patterns)) == len(patterns):
                patterns.append(np.bincount(active_indices, ratios[:, node], len(sky_completeness)))
        weights = amplitudes * lengths * distances**2 * areas[chunk, None]
        classes = np.array([class_by_key[key] for key in keys])[key_indices]
        yield (
            directions[chunk][is_used.nonzero()[0]],
            distances[is_used],
            weights[is_used],
            classes,
            bins[is_used],
        )
    if not patterns:
        raise InputError("The fields have zero volume within their limits and masks. Check them.")


@lru_cache(maxsize=16)
def _build_binned_rule(
    survey: Survey, edges: tuple[float, ...], axisymmetric: bool, errors: tuple[float, ...], level: int
) -> BinnedRule:
    effective_level, patterns = get_effective_level(errors, level), []
    bin_count = -(-(len(edges) - 1) // _BIN_MULTIPLE) * _BIN_MULTIPLE
    accumulator = NodeAccumulator(
        survey.frame, compute_tracer_cell_sizes(axisymmetric, effective_level), errors, level
    )
    contaminant_volumes = np.zeros(0)
    for directions, distances, weights, classes, bins in generate_binned_nodes(
        survey, np.array(edges), axisymmetric, effective_level, patterns
    ):
        groups = classes * bin_count + bins
        accumulator.add_nodes(directions, distances, weights, groups)
        volumes = np.bincount(groups, weights / distances**3, len(patterns) * bin_count)
        volumes[: len(contaminant_volumes)] += contaminant_volumes
        contaminant_volumes = volumes
    points, weights, groups = zip(*accumulator.compute_rules(), strict=True)
    groups = np.concatenate([indices + i * len(patterns) * bin_count for i, indices in enumerate(groups)])
    points, weights, order = np.hstack(points), np.concatenate(weights), np.argsort(groups, kind="stable")
    counts = np.bincount(groups)
    row_counts = -(-counts // _ROW_LENGTH)
    row_count = -(-row_counts.sum() // _ROW_MULTIPLE) * _ROW_MULTIPLE
    padding = row_counts * _ROW_LENGTH - counts
    slots = np.arange(len(order)) + np.repeat(padding.cumsum() - padding, counts)
    packed_points, packed_weights = (
        np.tile(points[:, :1], row_count * _ROW_LENGTH),
        np.zeros(row_count * _ROW_LENGTH),
    )
    packed_points[:, slots], packed_weights[slots] = points[:, order], weights[order]
    row_groups = np.repeat(np.arange(len(counts), dtype=np.int32), row_counts)
    return BinnedRule(
        packed_points.reshape(3, row_count, -1),
        packed_weights.reshape(row_count, -1),
        np.append(row_groups, np.zeros(row_count - len(row_groups), np.int32)),
        np.append(edges, edges[-1] + _BIN_WIDTH * np.arange(1, bin_count + 2 - len(edges))),
        np.array(patterns),
        contaminant_volumes.reshape(len(patterns), -1),
    )


def _compute_responses(survey: Survey, rule: BinnedRule, magnitudes: np.ndarray, colour: float) -> np.ndarray:
    """Return the mean of φ(M + u) over each bin, and ∫ (u − centre) φ du; shape (2, classes, bins, M)."""
    apparent_edges = rule.edges[:, None] + magnitudes
    low, high = apparent_edges.min(), apparent_edges.max()
    responses = np.empty((2, len(rule.patterns), len(rule.edges) - 1, len(magnitudes)))
    for i, pattern in enumerate(rule.patterns):
        members = [(pattern[j], survey.radial_selections[j].photometric) for j in np.flatnonzero(pattern)]
        steps = [x for _, curve in members if curve for x in (curve.bright, curve.faint, *curve.magnitudes)]
        grid = np.unique(np.clip(np.append(np.arange(low, high + 0.002, 0.002), steps), low, high))
        centres = (grid[1:] + grid[:-1]) / 2
        completeness = np.max(
            [
                ratio * (curve.evaluate(centres, colour) if curve else np.ones(len(centres)))
                for ratio, curve in members
            ],
            axis=0,
        )
        zeroth, first = (
            np.diff(np.interp(apparent_edges, grid, np.append(0, terms.cumsum())), axis=0)
            for terms in (completeness * np.diff(grid), completeness * np.diff(grid) * centres)
        )
        responses[0, i] = zeroth / np.diff(rule.edges)[:, None]
        responses[1, i] = first - zeroth * (apparent_edges[1:] + apparent_edges[:-1]) / 2
    return responses


def assign_colour_bins(survey: Survey, tracers: Tracers) -> tuple[np.ndarray, np.ndarray]:
    """Return one colour from each occupied interval of constant completeness, and each tracer's interval."""
    intervals = np.searchsorted(survey.colour_steps, tracers.colours, side="right")
    _, first_rows, indices = np.unique(intervals, return_index=True, return_inverse=True)
    return tracers.colours[first_rows], indices


def build_tracer_constants(
    survey: Survey, tracers: Tracers, axisymmetric: bool, errors: tuple[float, ...], level: int
) -> dict[str, np.ndarray]:
    """Build the constants that `compute_log_normaliser_table` and `interpolate_table` read.

    Parameters
    ----------
    survey, tracers
        The selection function, and the tracers that it acts on.
    axisymmetric
        Whether the density is symmetric about the Galactic z axis.
    errors
        The standard deviations of ln distance at which the normaliser is tabulated.
    level
        Refinement level; 0 is the coarsest.

    Returns
    -------
    dict
        The table's first column is for `Tracers.reference`. For conditional tracers, a uniform grid of
        absolute magnitudes in each colour bin follows.
    """
    edges = choose_modulus_edges(survey, tracers, axisymmetric, get_effective_level(errors, level))
    rule, reference = _build_binned_rule(survey, edges, axisymmetric, errors, level), tracers.reference
    responses = _compute_responses(survey, rule, reference.absolute_magnitudes, reference.colours[0])
    assert reference.weights is not None
    columns, constants = [(responses @ reference.weights)[..., None]], {}
    if tracers.is_conditional:
        colours = assign_colour_bins(survey, tracers)[0]
        node_count = np.clip(_MAX_RESPONSE_SIZE // (rule.contaminant_volumes.size * len(colours)), 48, 256)
        low, high = tracers.absolute_magnitudes.min(), tracers.absolute_magnitudes.max() + 1e-6
        grid = np.linspace(low, high, int(node_count * REFINEMENT_FACTOR**level))
        columns += [_compute_responses(survey, rule, grid, colour) for colour in colours]
        constants["magnitude_grid"] = grid
    constants |= {
        "selection_nodes": rule.points,
        "selection_weights": rule.weights,
        "row_groups": rule.row_groups,
        "modulus_edges": rule.edges,
        "responses": np.concatenate(columns, axis=-1),
    }
    volumes = _apply_responses(rule.contaminant_volumes[None], constants, np)[0]
    return constants | {"contaminant_volume": volumes if tracers.is_conditional else volumes[0]}


def compute_log_normaliser_table(log_densities: Any, data: Data, error_count: int) -> Any:
    """Compute ln Z from ln ρ at the nodes in `data`; shape (`error_count` × columns,), with errors major."""
    shift = jax.lax.stop_gradient(log_densities.max())
    row_integrals = jnp.einsum("km,km->k", jnp.exp(log_densities - shift), data["selection_weights"])
    shape = (error_count, *data["responses"].shape[1:3])
    integrals = jax.ops.segment_sum(row_integrals, data["row_groups"], int(np.prod(shape)))
    return shift + jnp.log(_apply_responses(integrals.reshape(shape), data, jnp)).ravel()


def _apply_responses(integrals: Any, data: Data, xp: Any) -> Any:
    """Map the bins' `integrals`, shape (errors, classes, bins), to Z, shape (errors, columns)."""
    edges, responses = data["modulus_edges"], data["responses"]
    slopes = xp.diff(integrals / xp.diff(edges), axis=-1) / (edges[2:] - edges[:-2]) * 2
    left = xp.concatenate([slopes[..., :1], slopes], axis=-1)
    right = xp.concatenate([slopes, slopes[..., -1:]], axis=-1)
    is_monotonic = left * right > 1e-200
    limited_slopes = is_monotonic * 2 * left * right / xp.where(is_monotonic, left + right, 1.0)
    constant_term = xp.tensordot(integrals, responses[0], 2)
    total = xp.maximum(constant_term + xp.tensordot(limited_slopes, responses[1], 2), constant_term / 2)
    return total + 1e-12 * integrals.sum(axis=(1, 2))[:, None]  # the nodes can miss a very small volume


def interpolate_table(table: Any, data: Data) -> Any:
    """Interpolate `table`, shape (..., columns), at each star's absolute magnitude; shape (..., stars)."""
    grid = data["magnitude_grid"]
    position = (data["absolute_magnitude"] - grid[0]) / (grid[1] - grid[0])
    lower = jnp.clip(jnp.floor(position), 0, len(grid) - 2)
    column = (1 + data["colour_bin"] * len(grid) + lower).astype(jnp.int32)
    low, high = (jnp.take(table, column + i, axis=-1, mode="clip") for i in (0, 1))
    return low + (position - lower) * (high - low)
