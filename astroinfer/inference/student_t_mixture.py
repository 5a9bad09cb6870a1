"""The Student t mixture that the SMC and importance samplers use as a proposal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from astroinfer.model.modes import Mode

_GRID_LOG10_STEP_RANGE = (-6.5, -1.5)  # a tabulated coordinate has no single scale
_MIN_RESPONSIBILITY = 0.003


@dataclass(frozen=True)
class PiecewiseConstantDensity:
    """A piecewise-constant density in one dimension.

    Attributes
    ----------
    edges
        Increasing bin edges, shape (m + 1,).
    masses
        Unnormalised probability of each bin, shape (m,).
    """

    edges: np.ndarray
    masses: np.ndarray

    def sample(self, rng: np.random.Generator, size: int | np.integer) -> np.ndarray:
        """Draw by inverting the cumulative distribution.

        Parameters
        ----------
        rng
            Source of random numbers.
        size
            Number of draws.

        Returns
        -------
        ndarray
            Shape (size,).
        """
        return np.interp(rng.uniform(size=size), self._tables[0], self.edges)

    def log_density(self, x: np.ndarray) -> np.ndarray:
        """Evaluate the log density.

        Parameters
        ----------
        x
            Shape (n,).

        Returns
        -------
        ndarray
            Shape (n,); −inf outside the edges.
        """
        return self._tables[1][np.searchsorted(self.edges, x)]

    @cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        """The cumulative probability at each edge, and the padded log density of each bin."""
        probabilities = (self.masses + 1e-300) / (self.masses + 1e-300).sum()
        log_densities = np.log(probabilities) - np.log(np.diff(self.edges))
        return np.append(0, probabilities.cumsum()), np.pad(log_densities, 1, constant_values=-np.inf)


@dataclass(frozen=True)
class StudentTMixture:
    """A mixture of c multivariate Student-t components in d dimensions.

    Attributes
    ----------
    weights, centres, covariances
        Shapes (c,), (c, d) and (c, d, d).
    grids
        For each component, an independent density of its first coordinate; or None if that coordinate is part
        of the Student-t distribution.
    dof
        The degrees of freedom.
    scale_factor
        The ratio of a component's scale matrix to its entry of `covariances`.
    angles
        Indices of the periodic coordinates. In them each component is truncated to ±π about its centre, so
        the density is then normalised only up to a constant.
    """

    weights: np.ndarray
    centres: np.ndarray
    covariances: np.ndarray
    grids: tuple[PiecewiseConstantDensity | None, ...]
    dof: float = 7
    scale_factor: float = 0.9
    angles: tuple[int, ...] = ()

    @classmethod
    def from_modes(
        cls, modes: Sequence[Mode], weights: np.ndarray, dof: float, angles: np.ndarray | None = None
    ) -> StudentTMixture:
        """Build a mixture with one component at each mode, whose scale matrix is the mode's covariance.

        Parameters
        ----------
        modes
            c modes in d coordinates.
        weights
            Unnormalised weights, shape (c,).
        dof
            The degrees of freedom.
        angles
            Whether each coordinate is periodic, shape (d,); by default none is.

        Returns
        -------
        StudentTMixture
            The mixture.
        """
        return cls(
            weights / weights.sum(),
            np.array([mode.position for mode in modes]),
            np.array([mode.scale @ mode.scale.T for mode in modes]),
            (None,) * len(modes),
            dof,
            1.0,
            () if angles is None else tuple(np.flatnonzero(angles).tolist()),
        )

    @classmethod
    def from_component(
        cls, centre: np.ndarray, covariance: np.ndarray, grid: PiecewiseConstantDensity | None = None
    ) -> StudentTMixture:
        """Build a mixture with one component.

        Parameters
        ----------
        centre, covariance
            Shapes (d,) and (d, d).
        grid
            Density of the first coordinate, if it is not Student-t.

        Returns
        -------
        StudentTMixture
            The mixture.
        """
        return cls(np.ones(1), centre[None], covariance[None], (grid,))

    @classmethod
    def from_mixtures(cls, weighted_mixtures: Sequence[tuple[float, StudentTMixture]]) -> StudentTMixture:
        """Concatenate mixtures.

        Parameters
        ----------
        weighted_mixtures
            Pairs of an unnormalised weight and a mixture. `dof`, `scale_factor` and `angles` must agree.

        Returns
        -------
        StudentTMixture
            A mixture of all their components.
        """
        weights = np.concatenate([weight * mixture.weights for weight, mixture in weighted_mixtures])
        centres, covariances = (
            np.concatenate([getattr(mixture, name) for _, mixture in weighted_mixtures])
            for name in ("centres", "covariances")
        )
        grids = tuple(grid for _, mixture in weighted_mixtures for grid in mixture.grids)
        settings = {(mixture.dof, mixture.scale_factor, mixture.angles) for _, mixture in weighted_mixtures}
        if len(settings) > 1:
            raise ValueError(f"The mixtures differ in (dof, scale_factor, angles): {sorted(settings)}.")
        return cls(weights / weights.sum(), centres, covariances, grids, *settings.pop())

    def sample(self, rng: np.random.Generator, size: int | np.integer) -> np.ndarray:
        """Draw from the mixture.

        Parameters
        ----------
        rng
            Source of random numbers.
        size
            Number of draws.

        Returns
        -------
        ndarray
            Shape (size, d).
        """
        points, pending = np.empty((size, self.centres.shape[1])), np.arange(size)
        while len(pending):
            components = rng.choice(len(self.weights), len(pending), p=self.weights)
            scales = np.sqrt(self.dof / rng.chisquare(self.dof, len(pending)))
            steps = self._sample_steps(components, rng) * scales[:, None]
            points[pending] = self.centres[components] + steps
            for c, grid in enumerate(self.grids):
                if grid:
                    points[pending[components == c], 0] = grid.sample(rng, np.sum(components == c))
            pending = pending[(np.abs(steps[:, list(self.angles)]) >= np.pi).any(axis=1)]
        return points

    def propose_moves(self, points: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Make a Metropolis-Hastings proposal for each point.

        With equal probability it is an independent draw, or a random-walk step with the shape of a component
        that is drawn from the point's responsibilities.

        Parameters
        ----------
        points
            Shape (n, d).
        rng
            Source of random numbers.

        Returns
        -------
        proposed
            Shape (n, d).
        log_hastings_ratios
            ln q(point | proposed) − ln q(proposed | point), shape (n,).
        """
        (n, d), rows = points.shape, np.arange(len(points))
        is_independent = rng.uniform(size=n) < 0.5
        log_density, responsibilities = self.evaluate_density(points)
        components = (responsibilities[:-1].cumsum(axis=0) < rng.uniform(size=n)).sum(axis=0)
        step_scale = np.exp(rng.uniform(np.log(0.25), np.log(2.5), (n, 1))) / np.sqrt(d or 1)
        step_scale[rng.uniform(size=n) < 0.15] /= 10  # for ridges narrower than the mixture resolves
        proposed = points + step_scale * self._sample_steps(components, rng)
        proposed[is_independent] = self.sample(rng, is_independent.sum())
        new_log_density, new_responsibilities = self.evaluate_density(proposed)
        return proposed, np.where(
            is_independent,
            log_density - new_log_density,
            np.log(new_responsibilities[components, rows] / responsibilities[components, rows]),
        )

    def evaluate_density(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate the log density and the component responsibilities.

        Parameters
        ----------
        points
            Shape (n, d).

        Returns
        -------
        log_density
            Shape (n,).
        responsibilities
            Shape (c, n).
        """
        (c, d), (_, inverses, shifts, log_normalisers, exponents) = self.centres.shape, self._factors
        log_density, responsibilities = np.empty(len(points)), np.empty((c, len(points)))
        chunk_size = max(64, 2**16 // (c * d + 1))  # sized to fit in the CPU cache
        for chunk in (slice(start, start + chunk_size) for start in range(0, len(points), chunk_size)):
            x = points[chunk].T
            whitened = (inverses @ x - shifts).reshape(c, d, x.shape[1])
            for axis in self.angles:
                turns = ((x[axis] - self.centres[:, axis, None]) / (2 * np.pi)).round()
                whitened -= 2 * np.pi * inverses[:, axis].reshape(c, d, 1) * turns[:, None]
            log_terms = log_normalisers - exponents * np.log(
                1 + np.einsum("cdn,cdn->cn", whitened, whitened) / self.dof
            )
            for i, grid in enumerate(self.grids):
                if grid:
                    log_terms[i] += grid.log_density(x[0])
            max_log_term = np.maximum(log_terms.max(axis=0), -1e300)
            terms = np.exp(np.maximum(log_terms - max_log_term, -200))
            total = terms.sum(axis=0)
            log_density[chunk], responsibilities[:, chunk] = max_log_term + np.log(total), terms / total
        return log_density, responsibilities

    def run_em_step(
        self,
        points: np.ndarray,
        weights: np.ndarray | None = None,
        pseudo_counts: tuple[float, float, float] | None = None,
    ) -> StudentTMixture:
        """Run one expectation-maximisation step, with a conjugate prior centred on the current components.

        Parameters
        ----------
        points
            Shape (n, d). Angles are not wrapped.
        weights
            The number of observations that each point represents, shape (n,); by default 1.
        pseudo_counts
            The prior's number of observations for each component's weight, centre and covariance; by default
            0.5, d + 2 and d + 2.

        Returns
        -------
        StudentTMixture
            The updated mixture.
        """
        d, responsibilities = points.shape[1], self.evaluate_density(points)[1]
        weight_count, centre_count, covariance_count = pseudo_counts or (0.5, d + 2, d + 2)
        memberships = responsibilities if weights is None else responsibilities * weights
        centres, covariances = self.centres.copy(), self.covariances.copy()
        for c, mask in enumerate(responsibilities > _MIN_RESPONSIBILITY):
            deviations, membership = points[mask] - centres[c], memberships[c, mask]
            count = membership.sum()
            shift = membership @ deviations / (count + centre_count)
            scatter = (deviations.T * membership) @ deviations - (count + centre_count) * np.outer(
                shift, shift
            )
            centres[c] += shift
            covariances[c] = (covariance_count * covariances[c] + scatter) / (count + covariance_count)
        counts = memberships.sum(axis=1) + weight_count
        return replace(self, weights=counts / counts.sum(), centres=centres, covariances=covariances)

    def _sample_steps(self, components: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw a zero-mean normal step with the scale matrix of each of `components`; shape (n, d)."""
        normal = rng.normal(size=(len(components), self.centres.shape[1]))
        steps = np.einsum("nij,nj->ni", self._factors[0][components], normal)
        has_grid = np.array([grid is not None for grid in self.grids])[components]
        log10_scales = rng.uniform(*_GRID_LOG10_STEP_RANGE, (has_grid.sum(), 1))
        steps[has_grid, :1] = normal[has_grid, :1] * 10**log10_scales
        return steps

    @cached_property
    def _factors(self) -> tuple[np.ndarray, ...]:
        """Cholesky factors, their inverses, whitened centres, log normalisers and exponents."""
        (c, d), has_grid = self.centres.shape, np.array([grid is not None for grid in self.grids])
        mask = np.ones((c, d))
        mask[has_grid, :1] = 0
        matrix_mask = mask[:, :, None] * mask[:, None, :]
        scales = np.linalg.cholesky(
            self.scale_factor * self.covariances * matrix_mask * (1 + 1e-12 * np.eye(d))
            + (1 - matrix_mask) * np.eye(d)
        )
        inverses, exponents = np.linalg.inv(scales) * matrix_mask, (self.dof + d - has_grid) / 2
        log_normalisers = np.log(self.weights + 1e-300) - np.log(np.einsum("cii->ci", scales)).sum(axis=1)
        log_normalisers += np.array([math.lgamma(exponent) for exponent in exponents]) - math.lgamma(
            self.dof / 2
        )
        log_normalisers -= (d - has_grid) / 2 * np.log(self.dof * np.pi)
        shifts = np.einsum("cij,cj->ci", inverses, self.centres).reshape(c * d, 1)
        return (
            scales * matrix_mask,
            inverses.reshape(c * d, d),
            shifts,
            log_normalisers[:, None],
            exponents[:, None],
        )
