"""Importance weights, against closed forms for Gaussian targets."""

import numpy as np
import pytest
from scipy import stats

from astroinfer.inference.importance.weights import ImportanceWeights

DRAWS = np.random.default_rng(0).normal(size=20_000)


@pytest.mark.parametrize("smooth", [False, True])
def test_statistics_match_shifted_gaussian(smooth):
    weights = ImportanceWeights.from_log_weights(0.5 * DRAWS - 800, smooth)
    assert weights.log_evidence == pytest.approx(0.125 - 800, abs=0.01)
    assert weights.efficiency == pytest.approx(np.exp(-0.25), abs=0.01)
    assert weights.compute_mean(DRAWS) == pytest.approx(0.5, abs=0.02)
    resampled = DRAWS[weights.resample(np.random.default_rng(1), 2000)]
    assert stats.kstest(resampled, stats.norm(0.5).cdf).pvalue > 0.01
    assert not weights.check_convergence(10_000)
    assert "of the 19000 required" in weights.check_convergence(19_000)


def test_heavy_tail_fails_whatever_the_ess():
    assert "Pareto k" in ImportanceWeights.from_log_weights(0.6 * DRAWS**2, True).check_convergence(1)


def test_nan_counts_as_zero_weight():
    weights = ImportanceWeights.from_log_weights(np.array([np.nan, 0, 0, -np.inf]))
    assert weights.ess == 2 and weights.log_evidence == pytest.approx(np.log(0.5))
    assert weights.compute_mean(np.array([np.nan, 1, 3, 9])) == 2
    assert ImportanceWeights.from_log_weights(np.full(3, np.nan)).ess == 0
