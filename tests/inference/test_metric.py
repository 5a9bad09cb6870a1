"""The metrics of NUTS, and the gradient of the partition among modes."""

import numpy as np
import pytest

from astroinfer.inference.mcmc.metric import create_metric
from astroinfer.inference.target import MAX_MODES, compute_log_partition, compute_partition_gradient


@pytest.mark.parametrize("is_dense", [True, False])
def test_metric_whitens_a_gaussian_from_unmixed_draws(is_dense):
    rng = np.random.default_rng(0)
    direction, scales = np.full(40, 40**-0.5), np.logspace(-3, 3, 40)
    root = scales[:, None] * (np.eye(40) - 0.95 * np.outer(direction, direction))
    offsets = 0.3 * rng.normal(size=(400, 40)) @ root.T  # too narrow for their covariance to be of use
    gradients = -offsets @ np.linalg.inv(root @ root.T)
    metric = create_metric(np.diag(scales) if is_dense else scales)
    for _ in range(3):
        metric = metric.refit(offsets, gradients, 100.0)
    factor = metric.transform(np.eye(40)).T
    np.testing.assert_allclose(metric.whiten(np.eye(40)), factor)
    singular_values = np.linalg.svdvals(np.linalg.solve(factor, root))
    assert singular_values.max() / singular_values.min() < 5  # 20 for the best diagonal metric


def test_partition_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    region = {
        "centre": np.zeros(3),
        "angles": np.array([1.0, 0.0, 0.0]),
        "log_peaks": np.append(rng.normal(size=3), [-np.inf] * (MAX_MODES - 3)),
        "positions": rng.normal(size=(MAX_MODES, 3)),
        "inverses": rng.normal(size=(MAX_MODES, 3, 3)),
    }
    z, steps = 2 * rng.normal(size=(20, 3)), 1e-6 * np.eye(3)
    forward, backward = (compute_log_partition(z[:, None] + sign * steps, region) for sign in (1, -1))
    np.testing.assert_allclose(compute_partition_gradient(z, region), (forward - backward) / 2e-6, atol=1e-6)
