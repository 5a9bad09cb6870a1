"""Sinusoidal and Keplerian periodograms of residual velocities, with offsets and trend refitted."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from astroinfer.sdk import Data, Params
from astroinfer_rv.model.forward_model import TREND_NAMES, compute_mean_and_variance
from astroinfer_rv.model.kepler import compute_true_anomaly

OVERSAMPLING = 5
_ECCENTRICITIES = 1 - np.geomspace(1, 0.015, 32)
_PHASE_COUNT = 4096
_CHUNK_SIZE = 100_000  # velocities per chunk, sized to fit in the CPU cache


@dataclass(frozen=True)
class WeightedResiduals:
    """Residuals and linear nuisance terms, in units of the typical error.

    Attributes
    ----------
    time
        Days from the mean time of the data, shape (n,).
    weight
        Inverse variances, with mean 1; shape (n,).
    columns
        Shape (n, 1 + m): the weighted residuals, then a weighted basis of the m nuisance terms.
    typical_error
        Root of the harmonic mean of the variances, in m/s.
    chi_square
        χ² after the nuisance terms are fitted.
    min_variance_ratio
        The fraction of the variance that is stated error rather than jitter.
    filter_correction
        Frequencies per day, and at each the factor that compensates for a filter's attenuation of a sinusoid.
    """

    time: np.ndarray
    weight: np.ndarray
    columns: np.ndarray
    typical_error: float
    chi_square: float
    min_variance_ratio: float
    filter_correction: tuple[Any, Any] = ((0.0,), (1.0,))

    @classmethod
    def from_params(cls, params: Params, data: Data, refit_planets: bool = False) -> WeightedResiduals:
        """Compute the residuals of the model with `params`.

        Parameters
        ----------
        params
            Parameter values by base name; per-planet and per-instrument values are 1D arrays.
        data
            The likelihood's row arrays, each with n rows, and its constants.
        refit_planets
            If true, and there are over 12 rows per planet, add nuisance terms for small changes of the active
            orbits.

        Returns
        -------
        WeightedResiduals
            The residuals, with the nuisance terms projected out.
        """
        mean, variance = compute_mean_and_variance(params, data)
        time, sigma = data["time"] - data["centre"], np.sqrt(variance)
        typical_error = float(np.mean(1 / variance) ** -0.5)
        nuisance_columns = [
            (time / (np.ptp(time) or 1)) ** power
            for power, name in enumerate(TREND_NAMES, 1)
            if name in params and params.get("drift_amplitude", 1.0)
        ]
        if refit_planets and len(time) > 12 * sum(data["active"]):
            for angle in (2 * np.pi * time / params["period"][i] for i in np.flatnonzero(data["active"])):
                nuisance_columns += [
                    wave(angle) * time**power for wave in (np.cos, np.sin) for power in (0, 1)
                ]
        nuisance_columns += list(data["indicators"].T) if "activity" in params else []
        basis = np.linalg.qr(np.column_stack([data["instrument"], *nuisance_columns]) / sigma[:, None])[0]
        scaled = (data["rv"] - mean) / sigma
        scaled -= basis @ (basis.T @ scaled)
        columns = np.column_stack([scaled, basis]) * (typical_error / sigma[:, None])
        min_variance_ratio = float(np.exp(np.log(data["rv_error"] ** 2 / variance).mean()))
        return cls(
            time,
            typical_error**2 / variance,
            columns,
            typical_error,
            float(scaled @ scaled),
            min_variance_ratio,
        )

    @property
    def baseline(self) -> float:
        """Time span of the data in days, at least 0.001."""
        return max(float(np.ptp(self.time)), 1e-3)

    def compute_periodogram(self, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
        """Compute the least-squares periodogram of a sinusoid.

        exp(2πi (f + g) t) factorises, so the sums over a grid of f + g are one matrix product.

        Parameters
        ----------
        low, high
            Frequency limits, per day.

        Returns
        -------
        frequency
            Evenly spaced frequencies, per day.
        delta_chi_square
            The reduction in χ² at each frequency.
        """
        count = int((high - low) * self.baseline * OVERSAMPLING) + 2
        frequency, step = np.linspace(low, high, count, retstep=True)
        block_size = int(np.sqrt(count)) + 1
        coarse, fine = (
            np.exp(2j * np.pi * (np.outer(grid, self.time) % 1).astype(np.float32))
            for grid in (frequency[::block_size], step * np.arange(block_size))
        )

        def sum_over_time(left: np.ndarray, column: np.ndarray, right: np.ndarray) -> np.ndarray:
            return ((left * column.astype(np.float32)) @ right.T).ravel()[:count]

        projections = np.array([sum_over_time(coarse, column, fine) for column in self.columns.T])
        double_frequency_sums = sum_over_time(coarse**2, self.weight, fine**2)
        total_weight = np.float32(self.weight.sum())
        squares = (
            (total_weight + double_frequency_sums.real) / 2,
            (total_weight - double_frequency_sums.real) / 2,
            double_frequency_sums.imag / 2,
        )
        return frequency, self._fit_amplitudes(projections.real, projections.imag, *squares)[0] * np.interp(
            frequency, *self.filter_correction
        )

    def fit_keplerians(self, orbits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Fit the two linear amplitudes of each trial orbit, using a lookup table of orbit shapes.

        Parameters
        ----------
        orbits
            Shape (m, 3): frequency per day, eccentricity, and periastron in days from the mean time.

        Returns
        -------
        delta_chi_square, k, omega
            The reduction in χ², K in m/s and ω in radians; shape (m,).
        """
        columns, weight = self.columns.astype(np.float32), self.weight.astype(np.float32)
        chunks = []
        for block in np.array_split(orbits, 1 + len(orbits) * len(self.time) // _CHUNK_SIZE):
            frequency, ecc, periastron = block[:, 0], block[:, 1], block[:, 2]
            phase_coefficients = np.column_stack([frequency, -frequency * periastron]) * _PHASE_COUNT
            index: Any = (phase_coefficients @ np.array([self.time, np.ones_like(self.time)])).astype(
                np.int64
            )
            index &= _PHASE_COUNT - 1
            index += np.searchsorted(_ECCENTRICITIES[:-1], ecc)[:, None] * _PHASE_COUNT
            cos, sin = (table.take(index, mode="wrap") for table in _build_shape_tables())
            squares = (cos * cos) @ weight, (sin * sin) @ weight, (cos * sin) @ weight
            chunks.append(np.column_stack([cos @ columns, sin @ columns, *squares]))
        table, m = np.concatenate(chunks).T, columns.shape[1]
        delta_chi_square, a, b = self._fit_amplitudes(table[:m], table[m : 2 * m], *table[2 * m :])
        correction = np.interp(orbits[:, 0], *self.filter_correction)
        return (
            delta_chi_square * correction,
            np.hypot(a, b) * self.typical_error * correction,
            np.arctan2(-b, a),
        )

    def fit_sinusoid_pair(self, frequency: float) -> tuple[np.ndarray, float]:
        """Fit two sinusoids, within one peak width of `frequency` per day and within two of twice that.

        Returns
        -------
        orbits
            Shape (2, 5), as in `PeriodSearchResult`, with no phases.
        sum_of_squares
            Of the remaining residuals in m/s, with weights of mean 1.
        """
        root_weight, steps = (
            np.sqrt(self.weight),
            np.linspace(-1, 1, 41) * min(1 / self.baseline, frequency / 3),
        )
        target, basis = self.columns[:, 0] / root_weight, self.columns[:, 1:] / root_weight[:, None]
        grids = frequency + steps, 2 * (frequency + steps)
        angles = 2 * np.pi * np.multiply.outer(np.concatenate(grids), self.time)
        waves = np.stack([np.cos(angles), np.sin(angles)], axis=1).reshape(-1, len(self.time)) * root_weight
        waves -= waves @ basis @ basis.T
        outer, inner = np.divmod(np.arange(len(steps) ** 2), len(steps))
        indices = 2 * np.column_stack([outer, outer, inner + len(steps), inner + len(steps)]) + [0, 1, 0, 1]
        gram = (waves @ waves.T)[indices[:, :, None], indices[:, None]] + 1e-6 * len(self.time) * np.eye(4)
        projections = (waves @ target)[indices]
        amplitudes = np.linalg.solve(gram, projections[..., None])[..., 0]
        best = (explained := (amplitudes * projections).sum(axis=1)).argmax()
        orbits = np.zeros((2, 5))
        orbits[:, 0] = grids[0][outer[best]], grids[1][inner[best]]
        orbits[:, 3] = np.linalg.norm(amplitudes[best].reshape(2, 2), axis=1) * self.typical_error
        return orbits, max(float(target @ target - explained[best]), 1e-12) * self.typical_error**2

    def compute_log_likelihood_gain(self, delta_chi_square: np.ndarray) -> np.ndarray:
        """Convert reductions in χ² to gains in ln L, with the jitter refitted.

        Parameters
        ----------
        delta_chi_square
            Reductions in χ².

        Returns
        -------
        ndarray
            The increase in ln L for each.
        """
        n, remaining_chi_square = len(self.time), self.chi_square - delta_chi_square
        variance = np.clip(remaining_chi_square / n, self.min_variance_ratio, 1)
        return (self.chi_square - remaining_chi_square / variance - n * np.log(variance)) / 2

    def _fit_amplitudes(self, cos: Any, sin: Any, cc: Any, ss: Any, cs: Any) -> tuple[Any, Any, Any]:
        """Fit two amplitudes by ridge regression, which suppresses those far larger than the residuals."""
        ridge = np.float32(1e-4 * len(self.time) + 0.01 * len(self.time) / max(self.chi_square, 1))
        cc, ss = cc - (cos[1:] ** 2).sum(axis=0) + ridge, ss - (sin[1:] ** 2).sum(axis=0) + ridge
        cs = cs - (cos[1:] * sin[1:]).sum(axis=0)
        determinant = cc * ss - cs**2
        a, b = (ss * cos[0] - cs * sin[0]) / determinant, (cc * sin[0] - cs * cos[0]) / determinant
        return a * cos[0] + b * sin[0], a, b


@cache
def _build_shape_tables() -> tuple[np.ndarray, np.ndarray]:
    """Tabulate cos f + e and sin f, flattened by eccentricity and then by phase."""
    ecc = _ECCENTRICITIES[:, None]
    cos, sin = compute_true_anomaly(2 * np.pi * (np.arange(_PHASE_COUNT // 2) + 0.5) / _PHASE_COUNT, ecc)
    tables = np.hstack([cos, cos[:, ::-1]]) + ecc, np.hstack([sin, -sin[:, ::-1]])
    return tables[0].astype(np.float32).ravel(), tables[1].astype(np.float32).ravel()
