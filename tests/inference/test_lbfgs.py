"""L-BFGS, against closed forms."""

import numpy as np
import pytest

from astroinfer.inference.optimize.lbfgs import find_mode_by_lbfgs, maximise_lbfgs


def test_single_precision_gaussian_gives_exact_mode_and_mass():
    centre, precision = np.array([1.0, -2]), np.array([[400.0, 30], [30, 4]])

    def evaluate(points):
        gradients = (centre - points) @ precision
        return np.float32((gradients * (points - centre)).sum(axis=1) / 2), np.float32(gradients)

    mode = find_mode_by_lbfgs(evaluate, np.zeros(2), difference_step=0.002, min_curvature=0.2)
    np.testing.assert_allclose(mode.position, centre, atol=0.01)
    np.testing.assert_allclose(mode.scale @ mode.scale.T, np.linalg.inv(precision), rtol=1e-3)
    assert mode.log_mass == pytest.approx(np.log(2 * np.pi / np.sqrt(np.linalg.det(precision))), abs=0.01)


def test_step_outside_support_is_shortened():
    def compute_log_gamma(z):
        return (np.log(z[0]) - 10 * z[0], 1 / z - 10) if z[0] > 0 else (-np.inf, z * np.nan)

    position, value, _ = maximise_lbfgs(compute_log_gamma, np.array([0.5]), np.eye(1))
    assert (position[0], value) == pytest.approx((0.1, np.log(0.1) - 1), abs=1e-6)
    assert maximise_lbfgs(compute_log_gamma, -np.ones(1), np.eye(1))[1:] == (-np.inf, False)
