"""Quadrature rules for a selection's normaliser: product rules on a box, and compression of any rule.

On a box, the shared part of S is absorbed into the weights once, by product integration: each weight is the
integral of S times that node's Lagrange polynomial, on a fine grid. That part may therefore be discontinuous.
"""

import hashlib
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.errors import ModelError
from astroinfer.model.hierarchical.selection import Integral, Selection

PANEL_COUNTS = {1: (8, 16, 32, 64, 128, 256), 2: (4, 8, 16, 32), 3: (2, 4, 8)}
"""By dimension, the panel counts per axis, in order of cost."""
_ORDER = 8
_SUBDIVISIONS = {1: 1024, 2: 16, 3: 1}  # of a panel, where S is sampled


def build_box_integral(selection: Selection) -> Integral:
    """Build the refinable integral of `selection`; each level has twice the panels of the previous one."""
    default_counts = PANEL_COUNTS[len(selection.limits)]
    first_count = -(-default_counts[0] // selection.cells) * selection.cells
    absorbed = replace(selection, probability=None) if selection.object_limits else selection
    must_cover_population = selection.kind == "detection" and not selection.object_limits
    return Integral(
        partial(_compute_level_constants, absorbed, first_count, False),
        finest=len(default_counts),
        identity=partial(_compute_identity, selection),
        strict_level_count=len(default_counts),
        extended_constants=(
            partial(_compute_level_constants, absorbed, first_count, True) if must_cover_population else None
        ),
    )


def _compute_level_constants(
    selection: Selection, first_count: int, is_extended: bool, level: int
) -> dict[str, np.ndarray]:
    panel_count = first_count << level
    if is_extended:
        return compute_quadrature_constants(_extend_limits(selection, panel_count), 2 * panel_count)
    return compute_quadrature_constants(selection, panel_count)


def _compute_identity(selection: Selection) -> str:
    """Identify the shared part of S by its kind, limits and quadrature weights, rounded to nine digits."""
    weights = compute_quadrature_constants(selection, 4)["selection_weights"]
    relative_weights = np.round(weights / (np.abs(weights).max() or 1), 9) + 0.0
    digest = hashlib.sha256(relative_weights.tobytes()).hexdigest()
    return f"{selection.kind} {np.array(selection.limits, float).tolist()} {weights.sum():.9g} {digest}"


def compute_quadrature_constants(selection: Selection, panel_count: int) -> dict[str, np.ndarray]:
    """Compute the quadrature rule of a selection, as constants of a likelihood.

    Parameters
    ----------
    selection
        The selection function.
    panel_count
        The number of panels per axis.

    Returns
    -------
    dict
        ``selection_nodes``, shape (k, d); and ``selection_weights``, shape (k,).
    """
    legendre, d = np.polynomial.legendre, len(selection.limits)
    nodes, weights = legendre.leggauss(_ORDER)
    edges = np.linspace(0, 1, panel_count + 1)
    if d == 1 and selection.kind != "measured":  # a density such as a beta may be infinite at either end
        graded_edges = 6.0 ** -np.arange(1, 9) / panel_count
        edges = np.sort(np.concatenate([edges, graded_edges, 1 - graded_edges]))

    def tile_nodes(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
        return (edges[:-1, None] + np.diff(edges)[:, None] * (values + 1) / 2).ravel()

    def build_grid(values: np.ndarray) -> np.ndarray:
        axes = [low + (high - low) * tile_nodes(values, edges) for low, high in selection.limits]
        return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, d)

    subdivision_count = _SUBDIVISIONS[d] if selection.probability else 1
    fine_nodes = tile_nodes(nodes, np.linspace(-1, 1, subdivision_count + 1))
    basis = legendre.legvander(fine_nodes, _ORDER - 1) @ np.linalg.inv(legendre.legvander(nodes, _ORDER - 1))
    basis *= np.tile(weights, subdivision_count)[:, None] / subdivision_count
    table = _compute_validated_probabilities(selection, build_grid(fine_nodes)).reshape(
        ((len(edges) - 1) * len(fine_nodes),) * d
    )
    for low, high in selection.limits:
        table = np.moveaxis(table, 0, -1)
        table = table.reshape(*table.shape[:-1], -1, len(fine_nodes)) @ basis
        table = (table * (high - low) * np.diff(edges)[:, None] / 2).reshape(*table.shape[:-2], -1)
    return {"selection_nodes": build_grid(nodes), "selection_weights": table.ravel()}


def _extend_limits(selection: Selection, panel_count: int) -> Selection:
    """Double the range of `selection`, with S constant beyond the limits and the same panel edges."""
    low, high = np.array(selection.limits).T
    start = low - (high - low) * (panel_count // 2) / panel_count

    def compute_clamped_probability(value: Any) -> Any:
        clamped = jnp.clip(value, low.squeeze(), high.squeeze())
        return selection.probability(clamped) if selection.probability else 1.0

    return Selection(
        tuple(zip(start, start + 2 * (high - low), strict=True)), compute_clamped_probability, selection.kind
    )


def compute_shared_probabilities(selection: Selection, values: np.ndarray) -> np.ndarray:
    """Compute the part of S that all objects share, at each row of `values`, shape (k, d)."""
    shared = Selection(selection.limits, selection.probability)
    values = values[:, 0] if values.shape[1] == 1 else values
    return np.asarray(jax.jit(jax.vmap(lambda value: shared.compute_probability(value, {}, {})))(values))


def _compute_validated_probabilities(selection: Selection, points: np.ndarray) -> np.ndarray:
    """Compute S at `points`, and raise ModelError if it is outside [0, 1]."""
    probabilities = (
        compute_shared_probabilities(selection, points) if selection.probability else np.ones(len(points))
    )
    for k in np.flatnonzero(~((probabilities >= 0) & (probabilities <= 1)))[:1]:
        raise ModelError(
            f"{getattr(selection.probability, 'location', 'The selection')} gives {probabilities[k]:g} at "
            f"{', '.join(f'{value:g}' for value in points[k])}, but must be a probability, from 0 to 1."
        )
    return probabilities


class Condenser:
    """Compresses a fine quadrature rule, added in batches, to a few nodes in each cell of a grid.

    A cell's points are replaced by 2^d of equal weight with the same total, mean and covariance. For a
    uniform cell that is the two-point Gauss rule. The weights stay positive, so the integral of a positive
    density is positive.

    Parameters
    ----------
    steps
        The cell size in each coordinate, shape (d,).
    """

    def __init__(self, steps: np.ndarray) -> None:
        self.steps, d = np.asarray(steps, dtype=float)[:, None], len(steps)
        self._pairs = np.triu_indices(d)
        self._cells, self._sums = np.zeros((d, 0), dtype=np.int64), np.zeros((1 + d + d * (d + 1) // 2, 0))

    def add(self, points: np.ndarray, weights: np.ndarray) -> None:
        """Accumulate the moments of a batch of points.

        Parameters
        ----------
        points
            Shape (d, n).
        weights
            Positive, shape (n,).
        """
        scaled = points / self.steps
        cells = np.floor(scaled).astype(np.int64)
        cell_offsets = scaled - cells
        first_moments = cell_offsets * weights
        sums = [
            weights,
            *first_moments,
            *(first_moments[i] * cell_offsets[j] for i, j in zip(*self._pairs, strict=True)),
        ]
        cells = np.hstack([self._cells, cells])
        if not cells.size:
            return
        low = cells.min(axis=1, keepdims=True)
        shape = np.ptp(cells, axis=1) + 1
        keys = np.ravel_multi_index(tuple(cells - low), shape)
        if shape.prod() < 4 * len(keys) + 100_000:  # counting is far faster than sorting
            is_occupied = np.bincount(keys) > 0
            occupied_keys, cell_indices = np.flatnonzero(is_occupied), (is_occupied.cumsum() - 1)[keys]
        else:
            occupied_keys, cell_indices = np.unique(keys, return_inverse=True)
        self._cells = np.array(np.unravel_index(occupied_keys, shape)) + low
        self._sums = np.array(
            [
                np.bincount(cell_indices, np.append(*old_and_new))
                for old_and_new in zip(self._sums, sums, strict=True)
            ]
        )

    def rule(self) -> tuple[np.ndarray, np.ndarray]:
        """Compute the compressed quadrature rule.

        Returns
        -------
        points
            Shape (d, n).
        weights
            Shape (n,).
        """
        d, total = len(self.steps), self._sums[0]
        mean, second_moments = (self._sums[1 : 1 + d] / total).T, np.zeros((len(total), d, d))
        second_moments[:, *self._pairs] = second_moments[:, *self._pairs[::-1]] = (
            self._sums[1 + d :] / total
        ).T
        root = np.linalg.cholesky(second_moments - mean[:, :, None] * mean[:, None] + 1e-12 * np.eye(d))
        corners = np.array(list(product((-1.0, 1.0), repeat=d))).T
        points = (self._cells.T + mean)[:, :, None] + root @ corners
        return points.transpose(1, 0, 2).reshape(d, -1) * self.steps, np.repeat(total / 2**d, 2**d)
