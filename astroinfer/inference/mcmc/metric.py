"""Metrics for Hamiltonian Monte Carlo, estimated from draws and their gradients.

The covariance that minimises the Fisher divergence to a Gaussian is the geometric mean of the draws'
covariance and the inverse of the gradients' (Seyboldt, Carlson & Carpenter 2026). For a Gaussian target it is
exact after d + 1 draws, whether or not the chains have mixed.
"""

from typing import Any, NamedTuple

import numpy as np

LOW_RANK = 16
_MIN_EIGENVALUE_RATIO = 2.0  # of a direction that a low-rank metric corrects
_MAX_DRAWS = 512
_SHRINKAGE = 0.1  # towards the identity, times the ratio of dimensions to draws


class DenseMetric(NamedTuple):
    """A square root A of the inverse mass matrix, shape (d, d)."""

    factor: Any

    def transform(self, momentum: Any) -> Any:
        """Return A p, the velocity for a whitened `momentum`."""
        return momentum @ self.factor.T

    def whiten(self, gradient: Any) -> Any:
        """Return Aᵀ g, the whitened force for a `gradient`."""
        return gradient @ self.factor

    @property
    def scale(self) -> np.ndarray:
        """The value for `Mode.scale`."""
        return self.factor

    def refit(self, offsets: np.ndarray, gradients: np.ndarray, max_ratio: float) -> DenseMetric:
        """Return the metric of centred draws `offsets` and their centred `gradients`, each of shape (n, d).

        No variance exceeds that of the draws by more than `max_ratio`: at a boundary, gradients miss it.
        """
        offsets, gradients = np.linalg.solve(self.factor, offsets.T).T, self.whiten(gradients)
        scales = _estimate_scales(offsets, gradients, max_ratio, np.ones(len(self.factor)))
        basis, variances = _estimate_eigenvectors(offsets / scales, gradients * scales, max_ratio)
        factor = self.factor * scales
        return DenseMetric(factor + (factor @ basis) * (np.sqrt(variances) - 1) @ basis.T)


class LowRankMetric(NamedTuple):
    """A = diag(scales) (I + basis diag(gains) basisᵀ), with an orthonormal `basis` of shape (d, rank)."""

    scales: Any
    basis: Any
    gains: Any

    def transform(self, momentum: Any) -> Any:
        """Return A p, the velocity for a whitened `momentum`."""
        return self.scales * (momentum + (momentum @ self.basis * self.gains) @ self.basis.T)

    def whiten(self, gradient: Any) -> Any:
        """Return Aᵀ g, the whitened force for a `gradient`."""
        scaled = self.scales * gradient
        return scaled + (scaled @ self.basis * self.gains) @ self.basis.T

    @property
    def scale(self) -> np.ndarray:
        """The value for `Mode.scale`: the diagonal alone."""
        return self.scales

    def refit(self, offsets: np.ndarray, gradients: np.ndarray, max_ratio: float) -> LowRankMetric:
        """Return the metric of centred draws and gradients; the arguments are as for `DenseMetric.refit`."""
        scales = _estimate_scales(offsets, gradients, max_ratio, self.scales)
        stride = -(-len(offsets) // _MAX_DRAWS)
        basis, variances = _estimate_eigenvectors(
            offsets[::stride] / scales, gradients[::stride] * scales, max_ratio
        )
        deviations = np.abs(np.log(variances))
        largest = np.argsort(-deviations)[:LOW_RANK]
        gains = np.where(deviations > np.log(_MIN_EIGENVALUE_RATIO), np.sqrt(variances) - 1, 0.0)
        padding = LOW_RANK - len(largest)
        return LowRankMetric(
            scales, np.pad(basis[:, largest], ((0, 0), (0, padding))), np.pad(gains[largest], (0, padding))
        )


type Metric = DenseMetric | LowRankMetric


def create_metric(scale: np.ndarray) -> Metric:
    """Return a dense metric for a `scale` of shape (d, d), and a low-rank one for shape (d,)."""
    if scale.ndim == 2:
        return DenseMetric(scale)
    return LowRankMetric(scale, np.zeros((len(scale), LOW_RANK)), np.zeros(LOW_RANK))


def _estimate_scales(
    offsets: np.ndarray, gradients: np.ndarray, max_ratio: float, default: np.ndarray
) -> np.ndarray:
    widths, forces = (np.sqrt((array**2).mean(axis=0)) for array in (offsets, gradients))
    with np.errstate(divide="ignore", invalid="ignore"):
        scales = np.minimum(np.sqrt(widths / forces), np.sqrt(max_ratio) * widths)
    return np.where(
        np.isfinite(scales) & (scales > 1e-9 * default), scales, default / 4
    )  # else nothing moved


def _estimate_eigenvectors(
    offsets: np.ndarray, gradients: np.ndarray, max_ratio: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return orthonormal directions, shape (d, k), and the variance along each. It is 1 along any other."""
    n, d = offsets.shape
    span = np.linalg.qr(np.vstack([offsets, gradients]).T).Q if 2 * n < d else np.eye(d)
    ridge = _SHRINKAGE * d / n * np.eye(span.shape[1])
    covariance, precision = ((array @ span).T @ (array @ span) / n + ridge for array in (offsets, gradients))
    root = np.linalg.cholesky(precision)
    eigenvalues, vectors = np.linalg.eigh(root.T @ covariance @ root)
    factor = np.linalg.solve(root.T, vectors) * np.maximum(eigenvalues, 1e-300) ** 0.25
    variances, basis = np.linalg.eigh(factor @ factor.T)
    max_variances = max_ratio * ((covariance @ basis) * basis).sum(axis=0)
    return span @ basis, np.clip(variances, 1e-12, max_variances)
