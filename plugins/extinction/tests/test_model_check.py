"""The model check of sightlines."""

import numpy as np

import astroinfer


def check_sightline(table):
    return astroinfer.fit(
        "extinction", table, profile="saturating", seed=1, ess=200, progress=False
    ).model_check


def test_the_true_profile_passes_with_outliers(simulate_sightline):
    table = simulate_sightline(lambda s: -0.5 * np.expm1(-s / 800), 200, 1, outlier_fraction=0.04)[0]
    assert check_sightline(table).passed


def test_a_cloud_fails_a_smooth_profile(simulate_sightline):
    table = simulate_sightline(lambda s: 0.5 * (s > 700), 200, 1, modulus_error=0.1)[0]
    assert "correlated along distance" in " ".join(check_sightline(table).failures)


def test_scatter_far_beyond_the_errors_fails(simulate_sightline):
    table = simulate_sightline(lambda s: -3 * np.expm1(-s / 800), 200, 1)[0]
    table["ebv"] += np.random.default_rng(2).normal(0, 0.8, 200)
    assert "far beyond the errors" in " ".join(check_sightline(table).failures)
