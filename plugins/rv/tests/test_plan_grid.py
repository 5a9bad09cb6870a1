"""Plans for an orbit with only P, e and K free, against grid quadrature with an independent Kepler solver."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import astroinfer

TIMES = np.arange(740.0, 2191, 10)
NOISE = 8.0


def compute_unit_velocities(times, period, ecc):
    """Return velocities for K = 1, ω = 1 and periastron at 300 d, by Newton's method."""
    mean_anomaly = 2 * np.pi * (times - 300) / period
    eccentric_anomaly = mean_anomaly + ecc * np.sin(mean_anomaly)
    for _ in range(12):
        eccentric_anomaly -= (eccentric_anomaly - ecc * np.sin(eccentric_anomaly) - mean_anomaly) / (
            1 - ecc * np.cos(eccentric_anomaly)
        )
    true_anomaly = 2 * np.arctan2(
        np.sqrt(1 + ecc) * np.sin(eccentric_anomaly / 2), np.sqrt(1 - ecc) * np.cos(eccentric_anomaly / 2)
    )
    return np.cos(true_anomaly + 1) + ecc * np.cos(1)


class GridPosterior:
    """The posterior on the grid cells with non-negligible probability."""

    def __init__(self, time, rv):
        period, ecc = np.meshgrid(np.arange(502.0, 1300, 4), np.arange(0.01, 0.8, 0.02))
        k = np.arange(0.5, 200)
        unit_velocities = compute_unit_velocities(time, period.reshape(-1, 1), ecc.reshape(-1, 1))
        log_likelihoods = (
            np.outer(unit_velocities @ rv, k) - np.outer((unit_velocities**2).sum(axis=1), k**2) / 2
        ) / NOISE**2
        self.orbit_indices, k_indices = np.nonzero(log_likelihoods > log_likelihoods.max() - 12)
        self.weights = np.exp(log_likelihoods[self.orbit_indices, k_indices] - log_likelihoods.max())
        self.weights /= self.weights.sum()
        self.period, self.ecc, self.k = period.ravel(), ecc.ravel(), k[k_indices]

    def predict_velocities(self, time):
        return self.k * compute_unit_velocities(time, self.period, self.ecc)[self.orbit_indices]

    def compute_joint_probabilities(self, time, labels, noise=NOISE):
        """Return the joint probability of each label and measured velocity, in bins of 1 m/s."""
        counts = np.zeros((labels.max() + 1, 1601))
        np.add.at(
            counts, (labels, np.rint(4 * self.predict_velocities(time)).astype(int) + 800), self.weights
        )
        kernel = np.exp(-0.5 * ((np.arange(-800, 801)[:, None] / 4 - np.arange(-240, 241)) / noise) ** 2)
        return counts @ kernel / (noise * np.sqrt(2 * np.pi))

    def compute_gain(self, time, noise=NOISE):
        return compute_entropy_bits(
            self.compute_joint_probabilities(time, 0 * self.orbit_indices, noise)
        ) - np.log2(noise * np.sqrt(2 * np.pi * np.e))


def compute_entropy_bits(probabilities):
    return -np.sum(probabilities * np.log2(probabilities + 1e-300))


@pytest.fixture(scope="module")
def run():
    return astroinfer.case.run("loredo", seed=1, ess=10_000)


@pytest.fixture(scope="module")
def grid(run):
    return GridPosterior(run.data.columns["time"], run.data.columns["rv"])


def test_gain_matches_grid_at_every_candidate(run, grid):
    plan = astroinfer.plan(run, start=740, end=2190, step=10)
    actual, error = plan.candidates["gain_bits"], plan.candidates["gain_error"]
    expected = np.array([grid.compute_gain(time) for time in TIMES])
    assert np.array_equal(plan.candidates["time"], TIMES)
    assert np.abs(actual - expected).max() < 0.05
    assert np.all(np.abs(actual - expected) < 3 * error)
    assert expected[plan["plan"][0]["time"] == TIMES] > expected.max() - 0.02
    wrong_noise_gains = np.array([grid.compute_gain(time, noise=1.1 * NOISE) for time in TIMES[::5]])
    assert np.abs(actual[::5] - wrong_noise_gains).max() > 0.05


def test_gain_about_k_matches_grid(run, grid):
    plan = astroinfer.plan(run, start=740, end=2190, step=50, about="k[0]")
    joints = [grid.compute_joint_probabilities(time, grid.k.astype(int)) for time in TIMES[::5]]
    expected = np.array(
        [
            compute_entropy_bits(p.sum(axis=0))
            + compute_entropy_bits(p.sum(axis=1))
            - compute_entropy_bits(p)
            for p in joints
        ]
    )
    actual, error = plan.candidates["gain_bits"], plan.candidates["gain_error"]
    assert np.all(np.abs(actual - expected) < 3 * error)
    assert error.max() < 0.03
    assert np.any(np.abs(actual - [grid.compute_gain(time) for time in TIMES[::5]]) > 3 * error)


@pytest.mark.parametrize(("noise", "method"), [(8.0, "reweighted"), (3.0, "refitted")])
def test_second_observation_gain_matches_grid(run, grid, noise, method):
    def compute_joint_gain(first, second):
        bin_edges = np.arange(-250, 250, noise / 4)
        counts = np.histogram2d(
            grid.predict_velocities(first), grid.predict_velocities(second), bin_edges, weights=grid.weights
        )[0]
        return compute_entropy_bits(gaussian_filter(counts, 4.0, truncate=6)) - np.log2(2 * np.pi * np.e * 16)

    if method == "refitted":  # a low ESS forces a refit instead of reweighting
        run = replace(
            run,
            quantities={name: replace(quantity, ess_bulk=300) for name, quantity in run.quantities.items()},
        )
    table = {"time": TIMES, "rv_error": np.full(len(TIMES), noise)}
    first, second = astroinfer.plan(run, candidates=table, count=2)["plan"]
    first_gain = grid.compute_gain(first["time"], noise)
    incremental_gain = compute_joint_gain(first["time"], second["time"]) - first_gain
    assert second["method"] == method
    assert abs(second["gain_bits"] - incremental_gain) < 3 * second["gain_error"] < 0.5
    assert grid.compute_gain(second["time"], noise) - incremental_gain > 3 * second["gain_error"]
    assert (
        compute_joint_gain(first["time"], first["time"]) - first_gain
        < second["gain_bits"] - 3 * second["gain_error"]
    )
    assert (
        incremental_gain
        > max(compute_joint_gain(first["time"], time) for time in TIMES[::6]) - first_gain - 0.15
    )
