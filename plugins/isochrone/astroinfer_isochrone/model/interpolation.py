"""Linear interpolation in tables, with NumPy or JAX. Points are on the last axis of every result."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np


def get_namespace(*arrays: Any) -> Any:
    """Return ``jax.numpy`` if any of `arrays` is JAX's, or else ``numpy``."""
    for array in arrays:
        if not isinstance(array, np.ndarray | np.generic | float | int):
            return array.__array_namespace__()
    return np


def interpolate_bins(table: Any, x: Any, limits: Any) -> Any:
    """Interpolate functions that are tabulated at the centres of equal bins.

    Parameters
    ----------
    table
        Shape (..., bins). Beyond the outer centres, the functions are constant.
    x
        Shape (points,).
    limits
        The lower edge of the first bin, and the upper edge of the last.

    Returns
    -------
    array
        Shape (..., points).
    """
    count = table.shape[-1]
    index, fraction = _split_index((x - limits[0]) * (count / (limits[1] - limits[0])) - 0.5, count)
    lower = table.take(index, axis=-1, mode="clip")
    return lower + (table.take(index + 1, axis=-1, mode="clip") - lower) * fraction


def interpolate_table(table: Any, indices: Sequence[Any]) -> Any:
    """Interpolate the rows of a table multilinearly.

    Parameters
    ----------
    table
        Shape (*axes, columns).
    indices
        Fractional indices: one array of shape (points,) for each axis. They are clipped to the table.

    Returns
    -------
    array
        Shape (columns, points).
    """
    flat = table.reshape(-1, table.shape[-1])
    if get_namespace(table, *indices) is np:
        return np.ascontiguousarray((build_interpolation_matrix(table.shape[:-1], indices) @ flat).T)
    corners, weights = _compute_stencil(table.shape[:-1], indices)
    return (flat.take(corners, axis=0, mode="clip") * weights[..., None]).sum(axis=0).T


def build_interpolation_matrix(shape: Sequence[int], indices: Sequence[np.ndarray]) -> Any:
    """Return the sparse matrix that maps a flattened table of `shape` to its values at `indices`."""
    from scipy.sparse import csr_array

    corners, weights = _compute_stencil(shape, indices)
    row_starts = np.arange(0, corners.size + 1, len(corners), dtype=np.int32)
    return csr_array((weights.T.ravel(), corners.T.ravel(), row_starts), (corners.shape[1], np.prod(shape)))


def _compute_stencil(shape: Sequence[int], indices: Sequence[Any]) -> tuple[Any, Any]:
    """Return the flat indices and the weights of the corners around each point; shape (corners, points)."""
    xp, flat_index, weights, offsets = get_namespace(*indices), 0, None, np.zeros(1, np.int32)
    for position, count in zip(indices, shape, strict=True):
        index, fraction = _split_index(position, count)
        flat_index, pair = flat_index * count + index, xp.asarray([1 - fraction, fraction])
        weights = pair if weights is None else (weights[:, None] * pair).reshape(-1, len(index))
        offsets = np.array([count * offset + step for offset, step in product(offsets, (0, 1))], np.int32)
    return offsets[:, None] + flat_index, weights


def _split_index(position: Any, count: int) -> tuple[Any, Any]:
    """Return the lower node and the fraction beyond it. NaN maps to the first node."""
    xp = get_namespace(position)
    position = xp.fmin(xp.fmax(position, 0), count - 1)
    lower = xp.minimum(xp.floor(position), count - 2)
    return lower.astype(np.int32), position - lower
