"""The Dirichlet-process mixture."""

import numpy as np
import pytest
from scipy import stats

import astroinfer
from astroinfer.inference.mcmc import dirichlet_process
from astroinfer.runtime.compilation import compiled


@pytest.mark.slow
def test_three_components_are_deconvolved():
    run = astroinfer.case.run("mixture", seed=1, ess=100)
    band = {name: np.array(values) for name, values in run.details["density"]["x"].items()}
    components = [(0.3, -3, 0.6), (0.4, 0, 0.5), (0.3, 3.5, 1)]

    def compute_l1_distance(error):
        density = sum(
            w * stats.norm.pdf(band["grid"], mean, np.hypot(sd, error)) for w, mean, sd in components
        )
        return np.trapezoid(np.abs(density - band["median"]), band["grid"])

    assert run.converged and run.details["component_count"]["3"] > 0.5
    assert compute_l1_distance(0) < 0.2 and compute_l1_distance(0) < compute_l1_distance(0.6)
    assert np.mean(run.objects.columns["component"] == np.repeat([0, 1, 2], [75, 100, 75])) > 0.93
    assert "density" in astroinfer.plot(run)


def test_gaussian_data_give_one_component():
    rng = np.random.default_rng(0)
    error = rng.uniform(0.2, 1.5, 250)
    run = astroinfer.fit(
        "mixture", {"x": rng.normal(rng.normal(size=250), error), "x_error": error}, seed=1, ess=100
    )
    assert run.converged and run.details["component_count"]["1"] > 0.7


@pytest.mark.slow
def test_two_points_in_a_plane_match_direct_integration():
    """The probability of a shared component matches a Monte Carlo average over the prior."""
    points, variances, size, draws = (
        np.array([[0.0, 0.0], [2.0, 1.5]]),
        np.array([[0.1, 0.3], [0.2, 0.1]]),
        4,
        100_000,
    )
    data = {"points": points, "variances": variances, "weight": np.ones(2), "quantiles": np.ones(8)}
    state = (
        np.zeros(size),
        np.zeros((size, 2)),
        np.tile(np.eye(2), (size, 1, 1)),
        np.zeros(size),
        np.float64(0),
    )
    program = compiled(dirichlet_process.run_chunk, None, data, state, np.int64(1), np.zeros(2, np.uint32))
    counts = np.concatenate(
        [program(data, state, np.int64(12), np.array([0, i], np.uint32))[3] for i in range(80)]
    )

    rng = np.random.default_rng(0)
    beta = rng.exponential(0.5, (draws, 1, 1))
    first, second = (2 * beta * np.linalg.inv(stats.wishart.rvs(5, np.eye(2), draws, rng)) for _ in range(2))

    def compute_evidence(other, is_shared):
        covariance = np.tile(
            np.kron([[9, 9 * is_shared], [9 * is_shared, 9]], np.eye(2)) + np.diag(variances.ravel()),
            (draws, 1, 1),
        )
        covariance[:, :2, :2] += first
        covariance[:, 2:, 2:] += other
        chi_square = np.linalg.solve(covariance, points.reshape(4, 1))[..., 0] @ points.ravel()
        return np.mean(np.exp(-chi_square / 2) / np.sqrt(np.linalg.det(covariance)))

    prior = (1 + 1 / size) / 2
    odds = prior * compute_evidence(first, 1) / ((1 - prior) * compute_evidence(second, 0))
    assert np.mean(counts.max(axis=1) == 2) == pytest.approx(odds / (1 + odds), abs=0.025)
    assert abs(odds / (1 + odds) - prior) > 0.05
