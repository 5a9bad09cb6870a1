"""The Gaussian posterior of the dust in a tile of a map, by iteratively reweighted least squares.

Given its measured distance, a star's expected reddening is linear in the layers' dust. Its variance, its
outlier probability and the bias from a magnitude limit depend on the map, and are iterated.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from astroinfer_extinction.model.field import Field
from astroinfer_extinction.model.likelihood import build_mixture, build_rows, compute_outlier_density
from astroinfer_extinction.model.magnitude_limit import MODE_COUNT
from astroinfer_extinction.model.spatial_prior import SpatialPrior, project_monotone
from astroinfer_extinction.model.stars import Stars, estimate_profile, pc_to_x, x_to_pc

_MIN_ITERATIONS, _MAX_CHANGE = 5, 0.3  # in posterior standard deviations
_VARIANCE_DRAW_COUNT = 16


@dataclass(frozen=True)
class Tile:
    """Adjacent pixels and their stars.

    Attributes
    ----------
    pixels, separations
        HEALPix indices, shape (pixels,), and the distances between their centres in pixels.
    stars, star_counts
        The stars in the order of their pixels, and the number in each.
    interpolation
        The sparse matrix from the pixels' values to the stars', shape (stars, pixels).
    """

    pixels: np.ndarray
    separations: np.ndarray
    stars: Stars
    star_counts: np.ndarray
    interpolation: Any


class TileFit:
    """The state of the iteration for a `tile` of a `field`; `correlation` is the option ``sharing``."""

    def __init__(self, field: Field, tile: Tile, correlation: float | None) -> None:
        self.field, self.tile, self.rows = field, tile, build_rows(tile.stars, field.edges)
        stars, moduli = tile.stars, pc_to_x(field.edges, False)
        increments = np.diff(estimate_profile(stars, moduli), prepend=0)
        self.prior = SpatialPrior.create(tile.separations, field.edges, increments, correlation)
        self.increments = np.tile(increments[:, None], len(tile.pixels))
        scatter = np.std(stars.ebv - estimate_profile(stars, stars.estimate_modulus()))
        self.noise, self.is_converged = (
            np.array([scatter + 0.01, 0.1, 0.02]),
            np.zeros(len(tile.pixels), bool),
        )
        # The fraction of each layer that is in front of each star; a map is linear in the modulus.
        cells = self._build_cells()
        mixture = build_mixture(cells, self.rows)
        x = cells.centre + (mixture.position - 0.5) * cells.width
        fractions = (pc_to_x(x_to_pc(x, field.parallax), False) - moduli[:-1, None]) / np.diff(moduli)[
            :, None
        ]
        self.design = np.vstack(
            [np.ones(len(stars)), 1 - mixture.weight.cumsum(axis=0) + mixture.weight * fractions]
        )
        self._curvature = mixture.weight * (fractions - mixture.position)
        self._blocks = []
        for rows in np.split(np.arange(len(stars)), tile.star_counts.cumsum()[:-1]):
            columns = np.unique((block := tile.interpolation[rows]).indices)
            self._blocks.append((rows, columns, block[:, columns].toarray()))

    def iterate(self, max_iterations: int, rng: np.random.Generator) -> None:
        """Alternate between the weights, the prior and the posterior, until the map stops changing."""
        from scipy.linalg import cholesky, get_lapack_funcs, solve_triangular

        (invert,) = get_lapack_funcs(["potri"])
        variance, (layer_count, pixel_count) = None, self.increments.shape
        layers = np.arange(layer_count)
        for iteration in range(max_iterations):
            targets, previous = self._update_weights(variance), self.increments
            information, score = self._compute_information(), self._project(self.weights * targets)
            for step in range(3 if iteration < 2 else 2):
                if step:
                    inverse = invert(self.factor, lower=True)[0].T.reshape(information.shape)[
                        layers, :, layers
                    ]
                    self.prior = self.prior.update(self.increments, np.triu(inverse) + np.triu(inverse, 1).mT)
                prior_precisions, precision = (
                    np.linalg.inv(self.prior.compute_covariances()),
                    information.copy(),
                )
                precision[layers, :, layers] += prior_precisions
                self.factor = cholesky(
                    precision.reshape(-1, layer_count * pixel_count).T,
                    lower=True,
                    overwrite_a=True,
                    check_finite=False,
                )
                self.increments = self._solve(score + prior_precisions.sum(axis=2) * self.prior.mean[:, None])
            noise = rng.normal(size=(len(self.factor), _VARIANCE_DRAW_COUNT))
            deviations = solve_triangular(self.factor, noise, 1, lower=True, check_finite=False).T.reshape(
                -1, *previous.shape
            )
            variance = np.mean([self._predict(deviation) ** 2 for deviation in deviations], axis=0)
            changes = (self.increments - previous).cumsum(axis=0) ** 2 / np.mean(
                deviations.cumsum(axis=1) ** 2, axis=0
            )
            self.is_converged = changes.mean(axis=0) < _MAX_CHANGE**2
            if iteration + 1 >= _MIN_ITERATIONS and self.is_converged.all():
                break

    def draw_profiles(self, draw_count: int, seed: int) -> np.ndarray:
        """Draw E(B-V) at the edges, shape (pixels, draws, edges), by perturbing the data and the prior.

        The perturbations depend only on `seed` and the pixel, so the draws of overlapping tiles are coherent.
        """
        generators = [np.random.default_rng([seed, pixel]) for pixel in self.tile.pixels]
        prior_noise = np.stack(
            [rng.normal(size=(len(self.design), draw_count)) for rng in generators], axis=1
        )
        variances, axes = np.linalg.eigh(self.prior.compute_covariances())
        scores = axes / np.sqrt(variances)[:, None] @ axes.mT @ prior_noise
        shifts = np.zeros((MODE_COUNT + 1, len(self.weights)))
        if (
            self.field.selection
        ):  # The luminosity function is uncertain, and so is the variance that it tilts.
            cells = self._build_cells()
            means = [
                self._predict_seen(cells, weights)[1] for weights in np.eye(MODE_COUNT + 1, MODE_COUNT, -1)
            ]
            bias = means[0] - build_mixture(cells, self.rows).compute_moments()[0]
            shifts = np.vstack([means[1:] - means[0], 3 * bias / len(bias) ** 0.5]) / self._gain
        shift_weights = np.random.default_rng(seed).normal(size=(len(shifts), draw_count))
        for rng, (rows, columns, interpolation) in zip(generators, self._blocks, strict=True):
            weights = self.weights[rows, None]
            noise = weights**0.5 * rng.normal(size=(len(rows), draw_count)) + weights * (
                shifts[:, rows].T @ shift_weights
            )
            scores[:, columns] += (self.design[:, None, rows] * interpolation.T) @ noise
        profiles = (self.increments[..., None] + self._solve(scores)).cumsum(axis=0).transpose(1, 2, 0)
        return np.maximum([project_monotone(draws, 1 / draws.var(axis=0)) for draws in profiles], 0)

    def _build_cells(self) -> Any:
        return self.field.build_cells(
            (self.tile.interpolation @ self.increments.cumsum(axis=0).T).T, *self.noise[:2]
        )

    def _predict_seen(self, cells: Any, luminosity: np.ndarray) -> tuple:
        """Return the mixture of the stars as they are seen, its mean and variance, and the seen cells."""
        seen = self.field.select_cells(cells, self.tile.stars, luminosity)
        return (mixture := build_mixture(seen, self.rows)), *mixture.compute_moments(), seen

    def _update_weights(self, map_variance: np.ndarray | None) -> np.ndarray:
        """Update the stars' weights and the noise parameters, and return the working measurements."""
        ebv, cells = self.rows["ebv"], self._build_cells()
        mixture, mean, variance, seen = self._predict_seen(cells, np.zeros(MODE_COUNT))
        residuals = ebv - mean - (self._curvature * cells.slope * cells.width).sum(axis=0)
        self._gain = (mixture.weight * seen.variance / cells.variance).sum(axis=0)
        outlier_density = compute_outlier_density((self.noise[2], *self.field.outlier_shape), ebv)
        inliers = 1 - outlier_density / (outlier_density + (1 - self.noise[2]) * mixture.compute_density(ebv))
        if map_variance is not None:
            terms = self._gain * np.array([np.ones(len(ebv)), (mixture.weight * cells.ebv**2).sum(axis=0)])
            components, squares = self.noise[:2] ** 2, residuals**2 + map_variance * self._gain**2
            other_variance = variance - components @ terms
            for _ in range(30):
                components = (
                    components
                    * (terms @ (inliers * squares / variance**2))
                    / (terms @ (inliers / variance) + 1e-30)
                )
                variance = other_variance + (components := np.maximum(components, [4e-6, 1e-4])) @ terms
            self.noise = np.array([*components**0.5, ((1 - inliers).sum() + 1) / (len(ebv) + 20)])
        self.weights = inliers * self._gain**2 / variance
        return self._predict(self.increments) + residuals / self._gain

    def _predict(self, increments: np.ndarray) -> np.ndarray:
        return np.vecdot(self.tile.interpolation @ increments.T, self.design.T)

    def _project(self, values: np.ndarray) -> np.ndarray:
        return (self.tile.interpolation.T @ (self.design * values).T).T

    def _solve(self, scores: np.ndarray) -> np.ndarray:
        from scipy.linalg import cho_solve

        columns = scores.reshape(len(self.factor), -1)
        return cho_solve((self.factor, True), columns, check_finite=False).reshape(scores.shape)

    def _compute_information(self) -> np.ndarray:
        """Return the stars' Fisher information, shape (layers, pixels, layers, pixels)."""
        layer_count, pixel_count = self.increments.shape
        information = np.zeros((pixel_count, pixel_count, layer_count, layer_count))
        for rows, columns, interpolation in self._blocks:
            features = interpolation.T[:, None] * (self.design[:, rows] * self.weights[rows] ** 0.5)
            features = features.reshape(-1, len(rows))
            information[np.ix_(columns, columns)] += (
                (features @ features.T).reshape((len(columns), layer_count) * 2).swapaxes(1, 2)
            )
        return np.ascontiguousarray(information.transpose(2, 0, 3, 1))
