"""A lattice of overlapping cells, for importance proposals that are Gaussian within each cell.

Truncated Gaussian kernels, one for each cell, are normalised to a partition of unity. A draw from a cell's
proposal is weighted by that cell's kernel, so the cells are strata whose sum is the whole target.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

_KERNEL_WIDTH = 0.35  # in cells; narrower kernels would not add up smoothly, and wider ones be less linear
_KERNEL_RADIUS = 1.5
_SAMPLES_PER_CELL = 256


def contract_axes(values: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Apply one matrix to each axis of an array.

    Parameters
    ----------
    values
        Shape (a, b, c).
    matrices
        Of shapes (x, a), (y, b) and (z, c).

    Returns
    -------
    numpy.ndarray
        Shape (x, y, z).
    """
    first, second, third = matrices
    values = second @ np.tensordot(first, values, 1)
    return (values.reshape(-1, values.shape[2]) @ third.T).reshape(*values.shape[:2], -1)


class KernelLattice:
    """The moments of a density within each cell of a three-dimensional lattice. Lengths are in cells.

    Parameters
    ----------
    shape
        The number of cells along each axis.
    weight
        The density's positive mass at the centres of a finer regular grid over the same box.

    Attributes
    ----------
    total
        Each cell's mass, shape (cells,).
    centre
        Its mean, relative to the middle of the cell; shape (3, cells).
    cholesky
        The lower triangle of its covariance's Cholesky factor, by rows; shape (6, cells).
    """

    def __init__(self, shape: Sequence[int], weight: np.ndarray) -> None:
        self.shape, self._weight, self._kernels, log_sums = tuple(shape), weight, [], []
        for count, size in zip(shape, weight.shape, strict=True):
            offset, kernel = _evaluate_kernels(count, size)
            self._kernels.append([kernel / kernel.sum(axis=0) * offset**power for power in range(3)])
            log_sums.append(np.log(_evaluate_kernels(count, count * _SAMPLES_PER_CELL)[1].sum(axis=0)))
        self._log_sums = np.concatenate(log_sums, dtype=np.float32)
        self._first_samples = np.cumsum([0, *map(len, log_sums[:2])], dtype=np.float32)[:, None]
        self.total, axes = self.sum_cells(weight), np.eye(3, dtype=int)
        self.centre = np.array([self.sum_cells(weight, powers) for powers in axes]) / self.total
        second = np.array([[self.sum_cells(weight, a + b) for a in axes] for b in axes]) / self.total
        covariance = (second - self.centre * self.centre[:, None]).T
        # The added variance accounts for the width of the quadrature steps.
        factor = np.linalg.cholesky(covariance + 0.01 * np.eye(3))
        self._precision, self._factor = np.linalg.inv(covariance + 1e-3 * np.eye(3)).T.copy(), factor.T.copy()
        self.cholesky = factor[:, *np.tril_indices(3)].T

    def sum_cells(self, values: np.ndarray, powers: Sequence[int] | np.ndarray = (0, 0, 0)) -> np.ndarray:
        """Sum `values`, on the grid of `weight`, under each kernel times `powers` of the offset."""
        return contract_axes(values, [k[p] for k, p in zip(self._kernels, powers, strict=True)]).ravel()

    def fit_regression(self, values: np.ndarray) -> np.ndarray:
        """Regress `values`, on the grid of `weight`, on each cell's whitened coordinates.

        Returns
        -------
        numpy.ndarray
            The mean, three slopes and the residual variance; shape (5, cells).
        """
        weighted = self._weight * values
        mean, *products = (self.sum_cells(weighted, p) / self.total for p in np.eye(4, 3, -1, dtype=int))
        covariance = products - mean * self.centre
        slopes = (self._precision * covariance).sum(axis=1)
        variance = (
            self.sum_cells(weighted * values) / self.total - mean**2 - (slopes * covariance).sum(axis=0)
        )
        return np.array([mean, *(self._factor * slopes).sum(axis=1), np.maximum(variance, 0)])

    def locate_points(self, geometry: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map whitened coordinates in cells to the lattice.

        Parameters
        ----------
        geometry
            For each point, its cell's three indices, `centre` and `cholesky`; shape (12, points).
        z
            Shape (3, points).

        Returns
        -------
        position : numpy.ndarray
            From 0 to `shape`; shape (3, points).
        log_weight : numpy.ndarray
            The log of the cell's share of the partition, times the Jacobian; -inf outside the lattice.
        """
        offset = geometry[3:6] + geometry[[6, 7, 9]] * z[0]
        offset[1:] += geometry[[8, 10]] * z[1]
        offset[2] += geometry[11] * z[2]
        position = geometry[:3] + 0.5 + offset
        is_inside = (
            (position > 0) & (position < np.float32(self.shape)[:, None]) & (abs(offset) < _KERNEL_RADIUS)
        )
        samples = (np.where(is_inside, position, 0) * _SAMPLES_PER_CELL + self._first_samples).astype(np.intp)
        log_kernels = offset**2 / (-2 * _KERNEL_WIDTH**2) - self._log_sums.take(samples, mode="clip")
        log_weight = log_kernels.sum(axis=0) + np.log(geometry[6] * geometry[8] * geometry[11])
        return position, np.where(is_inside.all(axis=0), log_weight, -np.inf)

    @staticmethod
    def order_by_parent(shapes: Sequence[Sequence[int]]) -> np.ndarray:
        """Order the cells of the last of several nested lattices, so that siblings are adjacent.

        Parameters
        ----------
        shapes
            Each is a multiple of the one before.

        Returns
        -------
        numpy.ndarray
            Flat indices, shape (parents, children). The parents are in this same order for their own level.
        """
        levels = np.array([np.ones_like(shapes[0]), *shapes])
        indices = np.zeros((len(levels[0]), 1, 1), dtype=int)
        for factor in (fine // coarse for coarse, fine in pairwise(levels)):
            offsets = np.indices(factor).reshape(len(factor), 1, -1)
            indices = indices.reshape(len(factor), -1, 1) * factor[:, None, None] + offsets
        return np.asarray(np.ravel_multi_index(tuple(indices), shapes[-1]))


def _evaluate_kernels(count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets of `size` points from `count` cells, and the kernels; shape (count, size)."""
    offset = (np.arange(size) + 0.5) * count / size - (np.arange(count)[:, None] + 0.5)
    is_near = np.abs(offset) < _KERNEL_RADIUS
    return offset, np.exp(-((offset / _KERNEL_WIDTH) ** 2) / 2, where=is_near, out=np.zeros_like(offset))
