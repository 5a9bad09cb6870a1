"""The Student t mixture and its fitter, against SciPy and exact moments."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from astroinfer.inference.mixture_fitting import fit_mixture
from astroinfer.inference.student_t_mixture import PiecewiseConstantDensity, StudentTMixture
from astroinfer.model.modes import Mode

COVARIANCE = np.array([[1, 0.5], [0.5, 2]])
MODES = [Mode(np.array([3.0, 0]), np.linalg.cholesky(COVARIANCE), 0), Mode(np.ones(2), 2 * np.eye(2), 0)]
MIXTURE = StudentTMixture.from_modes(MODES, np.array([1, 3]), 4)


def test_density_matches_scipy():
    points = np.random.default_rng(0).normal(0, 4, (50, 2))
    first, second = (
        stats.multivariate_t(mode.position, mode.scale @ mode.scale.T, 4).pdf(points) for mode in MODES
    )
    log_density, responsibilities = MIXTURE.evaluate_density(points)
    np.testing.assert_allclose(np.exp(log_density), (first + 3 * second) / 4)
    np.testing.assert_allclose(responsibilities[0], first / (first + 3 * second))


def test_draws_with_grid_match_density():
    """The importance weights of a normalised density must average 1."""
    grid = PiecewiseConstantDensity(np.array([-2, 0, 1, 3.0]), np.array([1, 3, 2.0]))
    mixture = StudentTMixture.from_mixtures(
        [
            (1, StudentTMixture.from_component(np.ones(2), COVARIANCE)),
            (3, StudentTMixture.from_component(np.zeros(2), COVARIANCE, grid)),
        ]
    )
    points = mixture.sample(np.random.default_rng(0), 100_000)
    log_weights = stats.norm.logpdf(points).sum(axis=1) - mixture.evaluate_density(points)[0]
    assert np.exp(log_weights).mean() == pytest.approx(1, abs=0.015)


def test_draws_with_angle_match_periodic_density():
    mixture = replace(MIXTURE, angles=(0,))
    points = mixture.sample(np.random.default_rng(0), 100_000)

    def estimate_mean_cosine(proposal):
        weights = stats.norm.pdf(points[:, 1]) / np.exp(proposal.evaluate_density(points)[0])
        return np.average(np.cos(points[:, 0]), weights=weights)

    assert abs(estimate_mean_cosine(mixture)) < 0.015 < abs(estimate_mean_cosine(MIXTURE))


def test_moves_preserve_target_only_with_hastings_ratio():
    def compute_p_value(ratio_factor):
        rng = np.random.default_rng(0)
        points = rng.normal(size=(4000, 2))
        for _ in range(10):
            proposed, log_ratios = MIXTURE.propose_moves(points, rng)
            log_acceptance = (points**2 - proposed**2).sum(axis=1) / 2 + ratio_factor * log_ratios
            points = np.where((-rng.exponential(size=4000) < log_acceptance)[:, None], proposed, points)
        return stats.kstest(points[:, 0], "norm").pvalue

    assert compute_p_value(1) > 0.01 > compute_p_value(0)


def test_weighted_em_step_recovers_target_moments():
    rng, proposal = np.random.default_rng(0), StudentTMixture.from_modes(MODES[1:], np.ones(1), 4)
    points = proposal.sample(rng, 50_000)
    weights = stats.multivariate_normal([2, -1], COVARIANCE).pdf(points)
    fitted = proposal.run_em_step(points, weights / np.exp(proposal.evaluate_density(points)[0]))
    np.testing.assert_allclose(fitted.centres[0], [2, -1], atol=0.04)
    np.testing.assert_allclose(fitted.covariances[0], COVARIANCE, atol=0.06)


def test_fit_recovers_cluster_weights():
    rng = np.random.default_rng(0)
    labels = (np.arange(2000) < 400).astype(int)
    points = rng.normal(size=(2000, 2)) + 30 * labels[:, None]
    draws = fit_mixture(points, labels, np.zeros_like(points), None, rng).sample(rng, 20_000)
    assert np.mean(draws[:, 0] > 15) == pytest.approx(0.2, abs=0.015)


def test_incompatible_mixtures_are_rejected():
    with pytest.raises(ValueError, match="differ"):
        StudentTMixture.from_mixtures([(1, MIXTURE), (1, replace(MIXTURE, dof=9))])
