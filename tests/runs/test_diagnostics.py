import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.signal import lfilter

from astroinfer.runs.diagnostics import compute_diagnostics, unwrap


@pytest.mark.parametrize(("autocorrelation", "shift"), [(0.0, 0.0), (0.9, 0.0), (-0.4, 0.0), (0.5, 0.7)])
def test_diagnostics_agree_with_arviz(autocorrelation, shift):
    draws = lfilter([1], [1, -autocorrelation], np.random.default_rng(1).normal(size=(4, 1001)))
    draws[0] += shift
    draws = np.exp(draws).round(2)  # skewed, with ties
    diagnostics = compute_diagnostics(draws)
    assert diagnostics.ess_bulk == pytest.approx(array_stats.ess(draws, method="bulk"), rel=0.02)
    assert diagnostics.ess_tail == pytest.approx(
        array_stats.ess(draws, method="tail", prob=(0.05, 0.95)), rel=0.02
    )
    assert diagnostics.r_hat == pytest.approx(array_stats.rhat(draws), abs=1e-6)
    assert (diagnostics.r_hat > 1.01) == (shift > 0 or autocorrelation > 0.8)


def test_constant_chains_have_large_r_hat():
    assert compute_diagnostics(np.arange(4.0)[:, None] * np.ones(100)).r_hat > 10


def test_angles_are_unwrapped_across_zero():
    angles = np.random.default_rng(0).normal(0.05, 0.2, 4000)
    np.testing.assert_allclose(unwrap(angles % (2 * np.pi)), angles, atol=1e-12)
