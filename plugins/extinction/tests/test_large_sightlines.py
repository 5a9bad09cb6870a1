"""Fits whose trajectories follow a coreset, at 1,500 and at 6,000 stars."""

import numpy as np
import pytest

import astroinfer


def compute_true_profile(distances_pc):
    return 0.5 * -np.expm1(-distances_pc / 800)


def compute_coverage(run, true_ebv):
    stars = run.objects.columns
    return np.mean((stars["ebv_true_q16"] < true_ebv) & (true_ebv < stars["ebv_true_q84"]))


@pytest.mark.slow
def test_monotone_recovers_profile_of_1500_stars(simulate_sightline):
    table, true_ebv = simulate_sightline(compute_true_profile, 1500, 3, modulus_error=0.2)
    run = astroinfer.fit("extinction", table, ess=200, seed=1, progress=False)
    assert run.converged and run.details["settled"] == {"steps": 0}
    band, distances_pc = run.details["profile"], np.array([300.0, 500, 800, 1200, 1800])
    low, median, high = (
        np.interp(distances_pc, band["distance"], band[q]) for q in ("q2.5", "median", "q97.5")
    )
    sd = (high - low) / 3.92
    assert np.abs((median - compute_true_profile(distances_pc)) / sd).max() < 3
    assert np.abs(median - compute_true_profile(distances_pc)).max() < 0.015 and sd.max() < 0.025
    assert compute_coverage(run, true_ebv) == pytest.approx(0.68, abs=0.07)


@pytest.mark.slow
def test_coreset_recovers_parameters_of_6000_stars(simulate_sightline):
    table, true_ebv = simulate_sightline(compute_true_profile, 6000, 4, 0.02, 0.04)
    run = astroinfer.fit("extinction", table, profile="saturating", ess=400, seed=1, progress=False)
    assert run.converged
    for name, expected in {"alpha": 0.8, "e_max": 0.5, "sigma_e": 0.03}.items():
        assert abs(run.draws[name].mean() - expected) < 3 * run.draws[name].std()

    # With precise distances, the Fisher matrix of all the stars gives the widths. The coreset's stars
    # alone would give five times those.
    scaled_distances = 10 ** (table["distmod"] / 5 + 1) / 800
    jacobian = np.array(
        [-0.5 / 0.8 * scaled_distances * np.exp(-scaled_distances), -np.expm1(-scaled_distances)]
    )
    expected_sd = np.hypot(0.03, 0.04) * np.sqrt(np.diag(np.linalg.inv(jacobian @ jacobian.T)))
    assert [run.draws[name].std() for name in ("alpha", "e_max")] == pytest.approx(expected_sd, rel=0.15)
    assert compute_coverage(run, true_ebv) == pytest.approx(0.68, abs=0.04)
