"""Each star's likelihood, marginalised over its true distance and true reddening.

Within a cell the stars are uniform in x and the profile is linear, so both integrals are in closed form: a
Gaussian in the measured reddening, times the mass of a Gaussian in x between the cell's edges. Predictions
use a mixture with the same mean and variance in each cell. The functions take NumPy or JAX arrays.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.sdk import Data, Likelihood, Params, Problem
from astroinfer_extinction.model.magnitude_limit import fit_selection
from astroinfer_extinction.model.profiles import Cells, DustGrid, Profile, build_constants, get_slot_mask
from astroinfer_extinction.model.stars import Stars, pc_to_x

OUTLIER_DOF = 4
_ROOT_2PI = float(np.sqrt(2 * np.pi))
# Abramowitz & Stegun (1964), 26.2.17. Its absolute error is below 7.5e-8, and it vectorises.
_TAIL_SCALE, _TAIL_COEFFICIENTS = (
    0.2316419,
    (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.31938153),
)


class CellPosteriors(NamedTuple):
    """The joint density of an inlier's measurements and its cell; fields have shape (cells, stars).

    Attributes
    ----------
    density
        Per mag, and per unit of x.
    offset, offset_sd
        The Gaussian in (true x − measured x) / error that is truncated to the cell.
    """

    density: Any
    offset: Any
    offset_sd: Any


class MixtureComponents(NamedTuple):
    """A Gaussian mixture for an inlier's measured reddening; fields have shape (cells, stars).

    Attributes
    ----------
    weight
        Probability of the cell, given the measured distance.
    mean, variance
        Moments of the measured E(B-V), in mag and mag².
    position
        Mean position in the cell, as a fraction of its width.
    """

    weight: Any
    mean: Any
    variance: Any
    position: Any

    def compute_moments(self) -> tuple[Any, Any]:
        """Return the mixture's mean and variance, shape (stars,)."""
        mean = (self.weight * self.mean).sum(axis=0)
        return mean, (self.weight * (self.variance + (self.mean - mean) ** 2)).sum(axis=0)

    def compute_density(self, ebv: Any) -> Any:
        """Evaluate the mixture's density in 1/mag at `ebv`, shape (stars,)."""
        inverse_sd = self.variance**-0.5
        return _sum_rows(self.weight * inverse_sd * _compute_normal_density((ebv - self.mean) * inverse_sd))

    def sample(self, uniform: Any, normal: Any) -> Any:
        """Draw measured reddenings in mag, from uniform and standard normal variates of shape (stars,)."""
        xp = self.weight.__array_namespace__()
        index = (xp.cumsum(self.weight, axis=0)[:-1] < uniform).sum(axis=0)[None]
        mean, variance = (xp.take_along_axis(field, index, axis=0)[0] for field in (self.mean, self.variance))
        return mean + variance**0.5 * normal


def _compute_normal_density(t: Any) -> Any:
    return t.__array_namespace__().exp(-0.5 * t * t) * (1 / _ROOT_2PI)


def _compute_signed_tail(t: Any) -> Any:
    """Return Φ(t) for negative t and Φ(t) − 1 for positive t, which keeps the precision in both tails."""
    xp = t.__array_namespace__()
    ratio, polynomial = 1 / (1 + _TAIL_SCALE * xp.abs(t)), 0.0
    for coefficient in _TAIL_COEFFICIENTS:
        polynomial = (polynomial + coefficient) * ratio
    return xp.where(t > 0, -polynomial, polynomial) * _compute_normal_density(t)


def compute_normal_mass(low: Any, high: Any) -> Any:
    """Return the probability of a standard normal between `low` and `high`."""
    return (
        _compute_signed_tail(high) - _compute_signed_tail(low) + ((high > 0) & (low <= 0)).astype(low.dtype)
    )


_compute_fast_mass: Any = jax.custom_jvp(compute_normal_mass)
_compute_fast_mass.defjvps(
    lambda tangent, _, low, high: -_compute_normal_density(low) * tangent,
    lambda tangent, _, low, high: _compute_normal_density(high) * tangent,
)


def _sum_rows(matrix: Any) -> Any:
    """Sum over the first axis by a matrix product, which XLA evaluates far faster than a sum."""
    return np.ones(len(matrix), matrix.dtype) @ matrix


def _broadcast_to_stars(cells: Cells, rows: Data) -> Cells:
    """Give each field an axis of stars; in JAX by a matrix product, whose gradient is a fast sum."""
    if isinstance(cells.ebv, np.ndarray):
        return Cells(*(field.reshape(len(field), -1) for field in cells))
    return Cells(*(field[:, None] @ jnp.ones((1, len(rows["x"])), field.dtype) for field in cells))


def build_rows(stars: Stars, edges: np.ndarray) -> dict[str, np.ndarray]:
    """Tabulate the parameter-independent terms of the likelihood.

    Parameters
    ----------
    stars
        The measurements.
    edges
        Cell edges in pc, increasing, shape (cells + 1,).

    Returns
    -------
    dict[str, np.ndarray]
        ``mass``, the integral of the measured distance's density over each cell, shape (stars, cells), in
        single precision because it dominates memory; and the measurements, shape (stars,).
    """
    x, mass = pc_to_x(edges, stars.parallax), np.empty((len(stars), len(edges) - 1), np.float32)
    for start in range(0, len(stars), 2048):
        chunk = stars[start : start + 2048]
        limits = np.clip((x - chunk.x[:, None]) / chunk.x_error[:, None], -12, 12)
        mass[start : start + 2048] = np.diff(_compute_signed_tail(limits)) + np.diff(limits > 0)
    correlation = np.clip(stars.correlation, -0.999, 0.999)
    return {
        "mass": mass,
        "x": stars.x,
        "x_error": stars.x_error,
        "ebv": stars.ebv,
        "noise_variance": stars.ebv_error**2 * (1 - correlation**2),
        "error_slope": correlation * stars.ebv_error / stars.x_error,
    }


def compute_cell_posteriors(cells: Cells, rows: Data) -> CellPosteriors:
    """Integrate each star's true values over each cell, exactly.

    Parameters
    ----------
    cells
        The discretised profile.
    rows
        Per-star arrays from `build_rows`.

    Returns
    -------
    CellPosteriors
        For the stars as inliers.
    """
    is_numpy, cells = isinstance(cells.ebv, np.ndarray), _broadcast_to_stars(cells, rows)
    separation = cells.centre - rows["x"]
    residual = rows["ebv"] - cells.ebv + cells.slope * separation
    gain = (cells.slope - rows["error_slope"]) * rows["x_error"]
    variance = rows["noise_variance"] + cells.variance
    total_variance = variance + gain * gain
    rsqrt = (lambda x: 1 / np.sqrt(x)) if is_numpy else jax.lax.rsqrt
    inverse_sd = rsqrt(total_variance)
    score, sharpness = residual * inverse_sd, total_variance * inverse_sd * rsqrt(variance)
    offset, inverse_error = gain * inverse_sd * score, 1 / rows["x_error"]
    middle, half_width = separation * inverse_error - offset, cells.width * (0.5 * inverse_error)
    # The exact derivative is cheaper than the approximation's, and within single precision of it.
    compute_mass = compute_normal_mass if is_numpy or score.dtype == np.float64 else _compute_fast_mass
    mass = compute_mass((middle - half_width) * sharpness, (middle + half_width) * sharpness)
    density = cells.star_density * inverse_sd * _compute_normal_density(score) * mass
    return CellPosteriors(density, offset, 1 / sharpness)


def build_mixture(cells: Cells, rows: Data) -> MixtureComponents:
    """Match the moments of each star's measured reddening in each cell, given its measured distance.

    Parameters
    ----------
    cells
        The discretised profile.
    rows
        Per-star arrays from `build_rows`.

    Returns
    -------
    MixtureComponents
        For the stars as inliers.
    """
    xp, cells = cells.ebv.__array_namespace__(), _broadcast_to_stars(cells, rows)
    width = cells.width / rows["x_error"]
    low = (cells.centre - rows["x"]) / rows["x_error"] - width / 2
    mass, safe_width = xp.maximum(compute_normal_mass(low, low + width), 0), xp.maximum(width, 1e-3)
    low_density, high_density = (_compute_normal_density(end) / (mass + 1e-15) for end in (low, low + width))
    offset = low_density - high_density
    offset_variance = 1 + low * low_density - (low + width) * high_density - offset**2
    position = xp.clip((offset - low) / safe_width, 0, 1)
    rise = (cells.slope - rows["error_slope"]) * cells.width
    mean = cells.ebv + rows["error_slope"] * (rows["x"] - cells.centre) + (position - 0.5) * rise
    spread = xp.clip(offset_variance / safe_width**2, 0, 1 / 12) * rise**2
    weight = cells.star_density * mass + 1e-200
    return MixtureComponents(
        weight / weight.sum(axis=0), mean, rows["noise_variance"] + cells.variance + spread, position
    )


def compute_outlier_density(outlier_params: Any, ebv: Any) -> Any:
    """Evaluate the outliers' fraction times their density, Student's t with four degrees of freedom.

    Parameters
    ----------
    outlier_params
        The outliers' fraction, centre (mag) and width (mag).
    ebv
        Measured E(B-V) in mag, shape (stars,).

    Returns
    -------
    array
        In 1/mag, shape (stars,).
    """
    fraction, centre, width = outlier_params
    base = 1 + ((ebv - centre) / width) ** 2 / OUTLIER_DOF
    return 0.375 * fraction / (width * base * base * base.__array_namespace__().sqrt(base))


def apply_outliers(outlier_params: Any, ebv: Any, uniform: Any, student_t: Any) -> Any:
    """Replace a random fraction of simulated measurements by outliers.

    Parameters
    ----------
    outlier_params
        The outliers' fraction, centre (mag) and width (mag).
    ebv
        Simulated measurements of E(B-V) in mag, shape (stars,).
    uniform, student_t
        Variates of Uniform(0, 1) and of Student's t with OUTLIER_DOF degrees of freedom, shape (stars,).

    Returns
    -------
    array
        E(B-V) in mag, shape (stars,).
    """
    fraction, centre, width = outlier_params
    return ebv.__array_namespace__().where(uniform < fraction, centre + width * student_t, ebv)


@dataclass(frozen=True)
class ReddeningOutcome:
    """The distribution of the measured reddenings of stars with measured distances.

    Attributes
    ----------
    profile
        The profile law.
    joint
        If true, ``log_prob`` includes the measured distances, so that their distribution is fitted too.
    """

    profile: Profile
    joint: bool

    def __call__(self, params: Params, data: Data) -> _ReddeningDistribution:
        return _ReddeningDistribution(self, *self.build_state(params, data), data)

    def build_state(self, params: Params, constants: Data) -> tuple[DustGrid, Any]:
        """Return the grid, and whether the clouds' distances increase by at least ``cloud_separation``."""
        is_ordered: Any = True
        if len(distances := params.get("cloud_distance", ())) > 1:
            is_separated = distances[1:] >= distances[:-1] * (1 + params["cloud_separation"])
            is_ordered = jnp.all(is_separated | ~get_slot_mask(distances, constants)[1:])
        return self.profile.build_grid(params, constants), is_ordered

    def compute_terms(self, state: DustGrid, rows: Data) -> Any:
        """Return the joint log density of each star's measured reddening and distance, shape (stars,)."""
        inlier_density = _sum_rows(compute_cell_posteriors(state.cells, rows).density)
        distance_density = state.star_densities @ rows["mass"].T
        density = (1 - state.outlier_params[0]) * inlier_density
        density += compute_outlier_density(state.outlier_params, rows["ebv"]) * distance_density
        return jnp.log(jnp.maximum(density, 1e-30 if density.dtype == np.float32 else 1e-300))

    def width(self, data: Data) -> int:
        """Return the number of intermediate values per row, for the core's batching."""
        return len(data["edges"])


@dataclass
class _ReddeningDistribution:
    """The outcome's distribution at fixed parameter values."""

    outcome: ReddeningOutcome
    grid: DustGrid
    is_ordered: Any
    rows: Data

    def log_prob(self, ebv: Any) -> Any:
        """Return each star's log density, joint with or conditional on its measured distance."""
        if self.outcome.joint:
            terms = self.outcome.compute_terms(self.grid, {**self.rows, "ebv": ebv})
            return jnp.where(self.is_ordered, terms, -1e6)  # finite, because padded rows multiply it by zero
        outlier_params = self.grid.outlier_params
        density = (1 - outlier_params[0]) * build_mixture(self.grid.cells, self.rows).compute_density(ebv)
        return jnp.log(density + compute_outlier_density(outlier_params, ebv) + 1e-300)

    def moments(self) -> tuple[Any, Any]:
        """Return the mean and standard deviation for schedules, without the uninformative outliers."""
        mean, variance = build_mixture(self.grid.cells, self.rows).compute_moments()
        return mean, jnp.sqrt(variance)

    def sample(self, key: Any) -> Any:
        """Draw a measured reddening for each star."""
        keys, star_count = jax.random.split(key, 3), len(self.rows["x"])
        uniform = jax.random.uniform(keys[0], (2, star_count))
        # The sum of two unit exponentials is half a chi-square of four degrees of freedom.
        t_scale = jax.random.exponential(keys[1], (2, star_count)).mean(axis=0) ** -0.5
        normal = jax.random.normal(keys[2], (star_count,))
        ebv = build_mixture(self.grid.cells, self.rows).sample(uniform[0], normal)
        return apply_outliers(self.grid.outlier_params, ebv, uniform[1], t_scale * normal)


def build_problem_constants(problem: Problem) -> dict[str, np.ndarray]:
    """Return the constants of `Profile.build_grid` for `problem`, with those of any magnitude limit."""
    constants, selection = build_constants(np.array(problem.options["edges"])), fit_selection(problem)
    constants["typical_ebv"] = np.array(max(np.median(problem.data.columns["ebv"]), 0.02))
    moduli, edges = np.sort(Stars.from_columns(problem.data.columns).estimate_modulus()), constants["edges"]
    centres = pc_to_x(np.sqrt(edges[1:] * edges[:-1]), False)
    constants["background_fractions"] = np.append(1, 1 - np.searchsorted(moduli, centres) / len(moduli))
    return constants | (selection.get_constants() if selection else {})


def build_likelihood(problem: Problem) -> Likelihood:
    """Build the joint likelihood of the measured reddenings and distances of the sightline in `problem`."""
    stars, constants = Stars.from_columns(problem.data.columns), build_problem_constants(problem)
    outcome = ReddeningOutcome(Profile(problem.options["profile"], stars.parallax), joint=True)
    return Likelihood(outcome, "ebv", build_rows(stars, constants["edges"]), constants, portable=True)
