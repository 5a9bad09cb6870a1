"""Systematic resampling and subsampling, against their exact expectations."""

from types import SimpleNamespace

import numpy as np
import pytest

from astroinfer.inference.resampling import compute_weights_ess, resample_systematic, subsample_by_weight


def test_counts_are_unbiased_and_within_one_of_expectation():
    rng, weights = np.random.default_rng(0), np.array([0, 3.3, 0.1, 0, 5.2, 1.4, 0])
    counts = np.array([np.bincount(resample_systematic(weights, rng, 10), minlength=7) for _ in range(2000)])
    assert np.abs(counts - weights).max() < 1
    np.testing.assert_allclose(counts.mean(axis=0), weights, atol=0.04)


def test_midpoints_are_used_without_generator():
    assert resample_systematic(np.ones(9), None, 3).tolist() == [1, 4, 7]


@pytest.mark.parametrize("offset", [0.0, 1 - 2**-53])
def test_extreme_offset_never_selects_zero_weight(offset):
    rng = SimpleNamespace(random=lambda: offset)
    assert set(resample_systematic(np.array([0, 0.5, 0.5, 0]), rng, 64)) == {1, 2}


@pytest.mark.parametrize("weight", [0.0, np.nan, np.inf])
def test_invalid_weights_are_rejected(weight):
    with pytest.raises(ValueError, match="positive and finite"):
        resample_systematic(np.array([0.0, weight]), None)


@pytest.mark.parametrize(("weights", "expected"), [([2, 2, 2, 0], 3), ([3, 1], 1.6), ([0, 0], 0)])
def test_ess_matches_closed_form(weights, expected):
    assert compute_weights_ess(np.array(weights, dtype=float)) == pytest.approx(expected)


def test_subsample_includes_heavy_items_and_is_unbiased():
    rng, weights = np.random.default_rng(1), np.array([100, 1, 2, 3, 1, 2, 1.0])
    totals = np.zeros(7)
    for _ in range(2000):
        indices, factors = subsample_by_weight(weights, rng, 4)
        assert len(set(indices)) == len(indices) == 4 and 0 in indices
        totals[indices] += factors
    np.testing.assert_allclose(totals / 2000, 1, atol=0.1)
