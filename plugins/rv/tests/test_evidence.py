"""Evidences against quadrature, and simulation-based calibration."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy import special, stats

import astroinfer

fit_white_noise = partial(astroinfer.fit, "rv", noise="white", trend=0, stability=False)

CIRCULAR = {"ecc": 0, "omega": 0, "offset": 0, "jitter": 0, "k": "Rayleigh(5)"}


def test_two_planet_evidence_counts_both_labellings():
    """A Rayleigh amplitude with a uniform phase is two Normal amplitudes, so only the periods need a grid."""
    rng = np.random.default_rng(1)
    time = np.sort(rng.uniform(0, 100, 40))
    rv = 6 * np.sin(2 * np.pi * time / 7) + 5 * np.cos(2 * np.pi * time / 17) + rng.normal(size=40)
    data, priors = {"time": time, "rv": rv, "rv_error": np.ones(40)}, CIRCULAR | {"period": "Uniform(5, 25)"}
    actual = astroinfer.evidence(fit_white_noise(data, planets=2, priors=priors, seed=1)).log_evidence

    inner_periods, outer_periods = np.linspace(6.9, 7.1, 41), np.linspace(16.3, 17.7, 41)
    kernels = [
        25 * np.cos(2 * np.pi * (time[:, None] - time) / periods[:, None, None])
        for periods in (inner_periods, outer_periods)
    ]
    log_likelihoods = [
        stats.multivariate_normal(cov=a + b + np.eye(40)).logpdf(rv) for a in kernels[0] for b in kernels[1]
    ]
    log_evidence_one_labelling = special.logsumexp(log_likelihoods) + np.log(
        np.diff(inner_periods)[0] * np.diff(outer_periods)[0] / 20**2
    )
    assert actual["value"] == pytest.approx(log_evidence_one_labelling + np.log(2), abs=0.05)


@pytest.mark.slow
def test_calibration_passes_and_fails_with_halved_errors():
    rng = np.random.default_rng(2)
    time = np.sort(rng.uniform(0, 200, 40))
    data = {"time": time, "rv": 20 * np.sin(time / 3) + rng.normal(size=40), "rv_error": np.ones(40)}
    priors = {"period": "LogUniform(5, 100)", "k": "Uniform(10, 30)", "ecc": "Beta(2, 8)"}
    run = fit_white_noise(data, planets=1, priors=priors | {"offset": "Normal(0, 5)", "jitter": 0}, seed=1)
    assert astroinfer.check(run, calibrate=40)["calibration"]["passed"]
    assert not astroinfer.check(run, calibrate=25, true_errors=2)["calibration"]["passed"]


def test_updated_evidence_counts_both_labellings():
    rng = np.random.default_rng(1)
    time = np.sort(rng.uniform(0, 100, 44))
    rv = 6 * np.sin(2 * np.pi * time / 7) + 5 * np.cos(2 * np.pi * time / 17) + rng.normal(size=44)
    data, priors = {"time": time, "rv": rv, "rv_error": np.ones(44)}, CIRCULAR | {"period": "Uniform(5, 25)"}
    initial_data, new_data = (
        {name: column[rows] for name, column in data.items()} for rows in (slice(40), slice(40, None))
    )
    updated = astroinfer.update(
        fit_white_noise(initial_data, planets=2, priors=priors, seed=1), new_data, ess=3000, seed=1
    )
    full_run = fit_white_noise(data, planets=2, priors=priors, seed=1)
    assert "began from its draws" in updated.notes[0]
    actual, expected = (astroinfer.evidence(run).log_evidence["value"] for run in (updated, full_run))
    assert actual == pytest.approx(expected, abs=0.05)


@pytest.mark.slow
def test_evidence_is_precise_with_tightly_constrained_angle():
    run = astroinfer.case.run("51peg", seed=1, ess=4000)
    estimates = [astroinfer.evidence(replace(run, seed=seed)).log_evidence for seed in range(6)]
    assert max(estimate["error"] for estimate in estimates) < 0.02
    assert np.ptp([estimate["value"] for estimate in estimates]) < 0.05
