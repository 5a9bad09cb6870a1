"""The model checks of stars and of clusters."""

import numpy as np
import pytest

import astroinfer

SETTINGS = {"seed": 1, "ess": 200, "progress": False}


def select_measurements(simulation):
    return {name: values for name, values in simulation.columns.items() if not name.endswith("_true")}


@pytest.fixture(scope="module")
def stars():
    return select_measurements(astroinfer.simulate("isochrone", n=20, seed=1))


def test_simulated_stars_pass(stars):
    assert astroinfer.fit("isochrone", stars, **SETTINGS).model_check.passed


def test_a_bad_cross_match_is_named_in_a_fit_and_in_a_batch(stars):
    stars = stars | {name: stars[name] + 1.5 * (np.arange(20) == 4) for name in ("2mass_h", "gaia_rp")}
    assert "row 5" in astroinfer.fit("isochrone", stars, **SETTINGS).model_check.failures[0]
    table = astroinfer.batch("isochrone", stars, workers=1, **SETTINGS).table
    assert np.flatnonzero(table["model_check"] != "passed").tolist() == [4]


def test_a_band_that_is_bad_in_every_star_is_named(stars):
    run = astroinfer.fit("isochrone", stars | {"2mass_h": stars["2mass_h"] + 0.8}, **SETTINGS)
    assert any("2mass_h is down-weighted" in failure for failure in run.model_check.failures)


@pytest.mark.slow
def test_a_cluster_fails_with_noise_far_beyond_its_errors():
    truth = {"log_age": 9.3, "feh": -0.1, "distance": 900, "ebv": 0.15, "field_fraction": 0.15}
    stars = select_measurements(astroinfer.simulate("cluster", n=100, priors=truth, seed=2))
    assert astroinfer.fit("cluster", stars, **SETTINGS).model_check.passed
    rng = np.random.default_rng(3)
    noisy = {name: rng.normal(stars[name], 0.15) for name in ("gaia_g", "gaia_bp", "gaia_rp")}
    assert astroinfer.fit("cluster", stars | noisy, **SETTINGS).model_check.passed is False
