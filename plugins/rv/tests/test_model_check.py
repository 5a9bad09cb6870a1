"""The model check of radial-velocity fits."""

from functools import partial

import numpy as np
import pytest

import astroinfer

fit_white_noise = partial(astroinfer.fit, "rv", noise="white", trend=0, stability=False)

TIME = np.sort(np.random.default_rng(0).uniform(0, 200, 60)) + 2460000
NOISE = np.random.default_rng(1).normal(size=60)
OUTLIER = 40 * (np.arange(60) == 7)
ACTIVITY = 2.5 * np.sin(TIME / 8)


def check_velocities(residuals, **options):
    table = {"time": TIME, "rv": residuals, "rv_error": np.ones(60)}
    settings = {"planets": 0, "units": {"rv": "m/s"}, "seed": 1, "ess": 200, "progress": False}
    return fit_white_noise(table, **settings, **options).model_check


@pytest.mark.parametrize(
    ("residuals", "phrase"),
    [
        (10 * NOISE, "times the stated errors"),
        (NOISE + OUTLIER, f"time = {TIME[7]:.12g} is an outlier"),
        (NOISE + ACTIVITY, "correlated along time"),
    ],
)
def test_each_misfit_is_named(residuals, phrase):
    assert phrase in check_velocities(residuals).failures[0]


def test_a_modest_or_a_fixed_jitter_passes():
    assert check_velocities(2 * NOISE).passed
    assert check_velocities(10 * NOISE, priors={"jitter": 10}).passed


def test_a_jitter_fixed_too_low_fails():
    assert "times the noise" in check_velocities(10 * NOISE, priors={"jitter": 1}).failures[0]


@pytest.mark.slow
def test_the_suggested_noise_models_pass():
    assert check_velocities(NOISE + OUTLIER, outliers=True).passed
    assert check_velocities(NOISE + ACTIVITY, noise="sho").passed
