"""The selection of a catalogue that is limited in apparent magnitude.

A star of absolute magnitude M is seen with probability S(M + D), where D = μ + R E is its apparent modulus.
So a fraction F(D) = ∫ φ(M) S(M + D) dM of the stars is seen, and the true reddenings of those at one distance
are distributed as p(E) F(μ + R E). The likelihood factorises: the magnitudes, given D, determine the
luminosity function φ and the limit S, and they are fitted first. Their uncertainty enters the profile's fit
as the parameters ``luminosity``.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from astroinfer.sdk import Data, InputError, Problem, maximise_by_scoring
from astroinfer_extinction.model.stars import MODULUS_PER_LOG_DISTANCE, Stars, estimate_profile

MIN_MAGNITUDE_COUNT, MODE_COUNT = 30, 4
DEFAULT_BAND_RATIO = 2.7  # A_G / E(B-V)
_MAX_FITTED_STARS, _TABLE_SIZE, _MAGNITUDE_BIN_COUNT, _MODULUS_BIN_COUNT = 8000, 96, 80, 128
# ln φ is linear between these quantiles of M. They are dense at the bright end, which alone is seen far away.
_KNOT_LEVELS = np.array([0, 0.01, 0.04, 0.12, 0.25, 0.45, 0.7, 0.9, 1])
_MIN_SOFTNESS = 0.005  # mag
_NODES = np.linspace(-4.5, 4.5, 11)  # standard deviations of the true reddening


@dataclass(frozen=True)
class MagnitudeSelection:
    """A fitted luminosity function and limit.

    Attributes
    ----------
    band_ratio
        R, the band's extinction over E(B-V).
    knots
        Absolute magnitudes, shape (knots,).
    bright_limit, faint_end
        The range of apparent magnitudes outside which S is zero.
    moduli
        The evenly spaced values of D at which ln F is tabulated, in mag.
    coefficients
        ln φ at the knots, the limit in mag, and the log of the softness in mag; shape (knots + 2,).
    modes
        The directions of their uncertainty that most change F, each of one standard deviation.
    """

    band_ratio: float
    knots: np.ndarray
    bright_limit: float
    faint_end: float
    moduli: np.ndarray
    coefficients: np.ndarray
    modes: np.ndarray

    @property
    def limit(self) -> float:
        """The magnitude at which half of the stars are seen."""
        return float(self.coefficients[-2])

    @property
    def softness(self) -> float:
        """The scale of the logistic function S, in mag."""
        return float(_MIN_SOFTNESS + np.exp(self.coefficients[-1]))

    def get_constants(self) -> dict[str, np.ndarray]:
        """Return the constants of `apply_selection`, with ln F and its change along each of `modes`."""
        table = self.compute_log_seen(self.coefficients)
        changes = [self.compute_log_seen(self.coefficients + 1e-4 * mode) - table for mode in self.modes]
        return {
            "band_ratio": np.array(self.band_ratio),
            "log_seen": table,
            "log_seen_modes": 1e4 * np.array(changes),
            "log_seen_axis": np.array([self.moduli[0], self.moduli[1] - self.moduli[0]]),
        }

    def compute_log_luminosity(self, coefficients: np.ndarray, absolute: np.ndarray) -> np.ndarray:
        """Evaluate ln φ at absolute magnitudes of any shape; it is linear beyond the knots."""
        knots, values = self.knots, coefficients[:-2]
        slopes = np.diff(values) / np.diff(knots)
        ends = values[0] - 100 * slopes[0], values[-1] + 100 * slopes[-1]
        return np.interp(absolute, [knots[0] - 100, *knots, knots[-1] + 100], [ends[0], *values, ends[1]])

    def compute_log_weights(
        self, coefficients: np.ndarray, moduli: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the edges of bins in magnitude, and ln ∫ φ S over each; shape (moduli, bins)."""
        edges = np.linspace(self.bright_limit, self.faint_end, _MAGNITUDE_BIN_COUNT + 1)
        softness = _MIN_SOFTNESS + np.exp(coefficients[-1])
        integrals = -np.diff(softness * np.logaddexp(0, (coefficients[-2] - edges) / softness))
        log_phi = self.compute_log_luminosity(coefficients, (edges[1:] + edges[:-1]) / 2 - moduli[:, None])
        return edges, log_phi + np.log(integrals + 1e-300)

    def compute_log_seen(self, coefficients: np.ndarray) -> np.ndarray:
        """Tabulate ln F at `moduli`, up to a constant."""
        return _log_sum_exp(self.compute_log_weights(coefficients, self.moduli)[1])

    def sample_magnitudes(
        self, weights: np.ndarray, moduli: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw the magnitudes of seen stars at the apparent `moduli`, given the `weights` of `modes`."""
        edges, log_weights = self.compute_log_weights(self.coefficients + weights @ self.modes, moduli)
        index = (log_weights + rng.gumbel(size=log_weights.shape)).argmax(axis=1)
        return rng.uniform(
            edges[index],
            np.maximum(np.minimum(edges[index + 1], self.limit + 10 * self.softness), edges[index]),
        )


def _log_sum_exp(values: np.ndarray) -> np.ndarray:
    peak = values.max(axis=1)
    return peak + np.log(np.exp(values - peak[:, None]).sum(axis=1))


def apply_selection(log_seen: Any, constants: Data, moduli: Any, ebv: Any, variance: Any) -> tuple[Any, Any]:
    """Compute the moments of the true reddenings of the stars that are seen, in NumPy or JAX.

    Parameters
    ----------
    log_seen
        The table of ln F.
    constants
        From `MagnitudeSelection.get_constants`.
    moduli
        Distance moduli in mag, of any shape.
    ebv, variance
        Mean (mag) and variance (mag²) of E(B-V) among all stars at those distances.

    Returns
    -------
    ebv, variance : array
        Those among the stars that are seen.
    """
    xp, sd = log_seen.__array_namespace__(), variance**0.5
    apparent = moduli[..., None] + constants["band_ratio"] * (ebv[..., None] + sd[..., None] * _NODES)
    position = (apparent - constants["log_seen_axis"][0]) / constants["log_seen_axis"][1]
    # A quadratic B-spline, whose gradient is continuous, and which is linear beyond the table
    index = xp.clip(position + 0.5, 1, len(log_seen) - 2).astype(int) - 1
    slopes, curvatures, offset = (
        (log_seen[2:] - log_seen[:-2]) / 2,
        xp.diff(log_seen, 2),
        position - index - 1,
    )
    log_weights = log_seen[1:-1][index] + offset * slopes[index] - _NODES**2 / 2
    log_weights += curvatures[index] * (xp.minimum(offset**2, 0.25) / 2 + 0.125)
    weights = xp.exp(log_weights - log_weights.max(axis=-1, keepdims=True))
    total, first, second = (weights @ _NODES**power for power in range(3))
    return ebv + sd * first / total, variance * xp.maximum(second / total - (first / total) ** 2, 0.01)


def fit_selection(problem: Problem) -> MagnitudeSelection | None:
    """Fit the luminosity function and the limit of the stars in `problem`; None if it has no magnitudes."""
    columns, options = problem.data.columns, problem.options
    if "magnitude" not in columns:
        return None
    rows = np.flatnonzero(np.isfinite(columns["magnitude"]))
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MAX_FITTED_STARS)).astype(int)]
    stars = Stars.from_columns(columns)[rows]
    table = np.array(
        [stars.x, stars.x_error, stars.ebv, stars.ebv_error, stars.correlation, columns["magnitude"][rows]]
    )
    limit = None if options["magnitude_limit"] == "auto" else options["magnitude_limit"]
    return _fit_selection(
        table.tobytes(), stars.parallax, options["band_ratio"], limit, options["magnitude_softness"]
    )


@lru_cache(maxsize=4)
def _fit_selection(
    table: bytes, parallax: bool, band_ratio: float, limit: float | None, softness: float | None
) -> MagnitudeSelection:
    """Maximise the likelihood of the magnitudes given each star's apparent modulus."""
    x, x_error, ebv, ebv_error, correlation, magnitudes = np.frombuffer(table).reshape(6, -1)
    faintest = magnitudes.max()
    if not np.ptp(magnitudes):
        raise InputError(
            "Every star has the same magnitude. Correct the column, or set magnitude_limit=none."
        )
    if limit is not None and faintest > limit + 0.02 + 12 * (0.25 if softness is None else softness):
        raise InputError(
            f"magnitude_limit is {limit:g}, but the faintest star has {faintest:g}. Remove the stars beyond "
            "the limit, or leave the option out."
        )
    mean, sd = _infer_apparent_moduli(Stars(x, x_error, ebv, ebv_error, correlation, parallax), band_ratio)
    nodes, node_weights = np.polynomial.hermite_e.hermegauss(5)
    star_moduli = mean[:, None] + sd[:, None] * nodes
    knots = np.quantile(magnitudes - mean, _KNOT_LEVELS)
    spacing = 0.02 * np.arange(len(knots) + 1)
    knots = np.maximum.accumulate(np.append(knots[0] - 0.3, knots) - spacing) + spacing
    moduli = np.linspace(mean.min() - 2, mean.max() + 3, _TABLE_SIZE)
    ends = (magnitudes.min() - 0.01, faintest + 0.3)
    model = MagnitudeSelection(band_ratio, knots, *ends, moduli, np.zeros(0), np.zeros(0))

    def compute_terms(coefficients: np.ndarray) -> np.ndarray:
        log_phi = model.compute_log_luminosity(coefficients, magnitudes[:, None] - star_moduli)
        log_seen = np.interp(star_moduli, moduli, model.compute_log_seen(coefficients))
        scaled = (magnitudes - coefficients[-2]) / (_MIN_SOFTNESS + np.exp(coefficients[-1]))
        return np.log(np.exp(log_phi - log_seen) @ node_weights + 1e-300) - np.logaddexp(0, scaled)

    # The prior penalises the second differences of ln φ. A given limit or softness gets a negligible width.
    differences = np.diff(np.eye(len(knots)), 2, axis=0) / 2
    precision = np.diag(
        [*[0.003] * len(knots), 0.5 if limit is None else 1e10, 0.3 if softness is None else 1e10]
    )
    precision[:-2, :-2] += differences.T @ differences
    log_softness = np.log(0.05 if softness is None else max(softness - _MIN_SOFTNESS, 1e-4))
    start = np.array([*0.5 * (knots - knots.mean()), faintest if limit is None else limit, log_softness])
    coefficients, covariance = maximise_by_scoring(compute_terms, start, precision)

    root, table_at_mode = np.linalg.cholesky(covariance).T, model.compute_log_seen(coefficients)
    gradients = np.diff([model.compute_log_seen(coefficients + 1e-4 * row) - table_at_mode for row in root])
    importance = np.histogram(mean, moduli)[0] ** 0.25 * (moduli[1:] > np.median(mean))
    modes = np.linalg.svd(gradients * importance)[0].T[:MODE_COUNT] @ root
    return MagnitudeSelection(band_ratio, knots, *ends, moduli, coefficients, modes)


def _infer_apparent_moduli(stars: Stars, band_ratio: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior mean and standard deviation of each star's D, under their own distribution."""
    moduli = stars.estimate_modulus()
    trend = estimate_profile(stars, moduli)
    residuals, order = stars.ebv - trend, np.argsort(moduli)
    scatter = np.empty(len(stars))
    for group in np.array_split(order, max(1, min(len(stars) // 40, 20))):
        scatter[group] = np.quantile(np.abs(residuals[group]), 0.8) / 1.28
    is_outlier = np.abs(residuals) > 4 * np.maximum(scatter, stars.ebv_error)
    extinction = band_ratio * np.where(is_outlier, trend, stars.ebv)
    extinction_error = band_ratio * np.where(is_outlier, scatter, stars.ebv_error)

    grid = np.linspace((moduli + extinction).min() - 1, (moduli + extinction).max() + 1, _MODULUS_BIN_COUNT)
    x = grid - extinction[:, None]
    derivative = np.ones_like(x)
    if stars.parallax:
        x = -(10 ** (2 - x / 5))
        derivative = -x / MODULUS_PER_LOG_DISTANCE
    error, x_error = derivative * extinction_error[:, None], stars.x_error[:, None]
    variance = x_error**2 + error**2 + 2 * stars.correlation[:, None] * x_error * error
    variance += (derivative * (grid[1] - grid[0]) / 2) ** 2
    log_likelihood = -((x - stars.x[:, None]) ** 2) / variance / 2 - np.log(variance) / 2
    likelihood = np.exp(np.maximum(log_likelihood - log_likelihood.max(axis=1, keepdims=True), -100))
    weights = likelihood * estimate_mixing_weights(likelihood, 6)
    weights /= weights.sum(axis=1, keepdims=True)
    mean = weights @ grid
    return mean, np.sqrt(np.maximum(weights @ grid**2 - mean**2, 0))


def estimate_mixing_weights(likelihood: np.ndarray, smoothing_width: int, iterations: int = 20) -> np.ndarray:
    """Deconvolve a distribution on a grid, by expectation-maximisation with smoothing.

    Parameters
    ----------
    likelihood
        Of each star in each bin, shape (stars, bins).
    smoothing_width
        The half-width in bins of a triangular kernel that is applied after each iteration; 1 for none.
    iterations
        Their number; more would amplify the noise.

    Returns
    -------
    np.ndarray
        The fraction of the stars in each bin, shape (bins,).
    """
    indices = np.arange(likelihood.shape[1])
    kernel = np.maximum(smoothing_width - np.abs(indices - indices[:, None]), 0)
    weights = np.full(len(indices), 1 / len(indices))
    for _ in range(iterations):
        counts = weights * (1 / (likelihood @ weights + 1e-100) @ likelihood)
        weights = kernel @ (counts / kernel.sum(axis=0)) + 0.1
        weights /= weights.sum()
    return weights
