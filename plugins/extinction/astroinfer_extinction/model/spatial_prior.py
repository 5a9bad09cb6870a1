"""The prior of a map: in each layer of distance, the dust is a Gaussian process on the sky.

A layer's dust is a mean that all pixels share, plus a field whose correlation function is a sum of Gaussians
of several widths. The variances of each layer and the weights of the widths maximise the evidence. Dust is
not negative, which is imposed on each draw by projection.
"""

from dataclasses import dataclass, replace

import numpy as np

# Correlation lengths in pixels, and the weights that they take where the data say nothing.
_LENGTHS, _DEFAULT_WEIGHTS = np.array([0.3, 1.0, 2.0, 4.0]), np.array([0.002, 0.05, 0.3, 0.5])
_HYPERPRIOR_DOF = 0.5
_DEFAULT_CONTRAST = 0.3  # of a layer's dust across the sky
_MIN_SD = 5e-4  # mag


@dataclass(frozen=True)
class SpatialPrior:
    """Independent layers: the foreground, and then each cell of distance.

    Attributes
    ----------
    kernels, weights
        Correlation matrices, shape (kernels, pixels, pixels), and their weights, which sum to one.
    lengths
        Of the layers, in pc.
    mean
        The dust of each layer at a constant density, in mag.
    shared_variances, field_variances
        Of each layer's mean and field, in mag². With a given correlation the first are zero.
    """

    kernels: np.ndarray
    weights: np.ndarray
    lengths: np.ndarray
    mean: np.ndarray
    shared_variances: np.ndarray
    field_variances: np.ndarray

    @classmethod
    def create(
        cls, separations: np.ndarray, edges: np.ndarray, increments: np.ndarray, correlation: float | None
    ) -> SpatialPrior:
        """Create a broad initial prior.

        Parameters
        ----------
        separations
            Between the pixels' centres, in pixels; shape (pixels, pixels).
        edges
            Cell edges in pc, shape (layers,).
        increments
            A rough estimate of each layer's dust, in mag.
        correlation
            If not None, the correlation of every two pixels, which replaces the fitted function.
        """
        variances = increments**2 + (increments.mean() + _MIN_SD) ** 2
        layers = (np.diff(edges, prepend=0), np.zeros(len(edges)))
        if correlation is not None:
            kernel = correlation + (1 - correlation) * np.eye(len(separations))
            return cls(kernel[None], np.ones(1), *layers, 0 * variances, variances)
        kernels = np.exp(-((separations / _LENGTHS[:, None, None]) ** 2) / 2)
        return cls(kernels, np.array([0.05, 0.25, 0.35, 0.35]), *layers, variances, variances / 4)

    def compute_covariances(self) -> np.ndarray:
        """Return the covariance of each layer's dust in mag², shape (layers, pixels, pixels)."""
        correlations = np.tensordot(self.weights, self.kernels, 1)
        return self.field_variances[:, None, None] * correlations + self.shared_variances[:, None, None]

    def compute_neighbour_correlation(self) -> float:
        """Return the correlation of the total dust in two adjacent pixels."""
        if len(self.weights) == 1:
            return float(self.kernels[0, 0, -1])
        shared, field = self.shared_variances.sum(), self.field_variances.sum()
        return float((shared + field * self.weights @ np.exp(-0.5 / _LENGTHS**2)) / (shared + field))

    def update(self, increments: np.ndarray, covariances: np.ndarray) -> SpatialPrior:
        """Take one step of MacKay's (1992) fixed-point iteration towards the maximum of the evidence.

        Parameters
        ----------
        increments, covariances
            The posterior of each layer's dust under this prior: its mean in mag, shape (layers, pixels), and
            its covariance, shape (layers, pixels, pixels).
        """
        precisions = np.linalg.inv(self.compute_covariances())
        scores = np.matvec(precisions, increments - self.mean[:, None])
        information = precisions - precisions @ covariances @ precisions
        # For each layer and kernel K, the evidence is stationary where scoreᵀ K score = tr(information K).
        observed = np.einsum("lp,kpq,lq->lk", scores, self.kernels, scores, optimize=True)
        expected = np.tensordot(information, self.kernels, ((1, 2), (1, 2)))
        dust = np.maximum(increments.mean(axis=1), 0)
        mean = self.lengths * np.median(dust / self.lengths)
        fields = _update_variances(
            self.field_variances,
            observed @ self.weights,
            expected @ self.weights,
            (_DEFAULT_CONTRAST * np.maximum(dust, mean)) ** 2 + _MIN_SD**2,
        )
        if len(self.weights) == 1:
            return replace(self, field_variances=np.maximum(fields, mean**2))
        weights = _update_variances(
            self.weights, self.field_variances @ observed, self.field_variances @ expected, _DEFAULT_WEIGHTS
        )
        shared = _update_variances(
            self.shared_variances, scores.sum(axis=1) ** 2, information.sum(axis=(1, 2)), mean**2 + _MIN_SD**2
        )
        return replace(
            self, weights=weights / weights.sum(), mean=mean, shared_variances=shared, field_variances=fields
        )


def _update_variances(
    values: np.ndarray, observed: np.ndarray, expected: np.ndarray, defaults: np.ndarray
) -> np.ndarray:
    """Return the squared amplitudes over their effective number, with a weak prior about `defaults`."""
    return (values**2 * observed + _HYPERPRIOR_DOF * defaults) / (
        values * np.maximum(expected, 0) + _HYPERPRIOR_DOF
    )


def project_monotone(curves: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the nearest non-decreasing `curves`, shape (n, points), under `weights` of shape (points,)."""
    sums, totals = (np.cumulative_sum(x, axis=-1, include_initial=True) for x in (curves * weights, weights))
    is_interval = np.tri(len(weights), dtype=bool).T
    means = (sums[:, None, 1:] - sums[:, :-1, None]) / np.where(
        is_interval, totals[1:] - totals[:-1, None], 1
    )
    minima = np.minimum.accumulate(means[..., ::-1], axis=2)[..., ::-1]
    return np.where(is_interval, minima, -np.inf).max(axis=1)
