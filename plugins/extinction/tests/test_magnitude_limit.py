"""Catalogues that are limited in apparent magnitude, simulated without the plugin."""

import numpy as np
import pytest

import astroinfer
from astroinfer.sdk import Dataset, InputError, Problem, SkyMap
from astroinfer_extinction.model.magnitude_limit import apply_selection, fit_selection
from astroinfer_extinction.plugin import MODEL

SLOPE, CONTRAST = 4e-4, 0.25  # mag/pc, and the fractional scatter


def simulate_population(rng, distances_pc, softness):
    """Return true reddenings, apparent magnitudes, and which stars are seen."""
    count = len(distances_pc)
    ebv = SLOPE * distances_pc * rng.normal(1, CONTRAST, count)
    absolute = np.where(
        rng.uniform(size=count) < 0.1, rng.normal(0.8, 0.6, count), rng.normal(4.8, 1.6, count)
    )
    magnitudes = absolute + 5 * np.log10(distances_pc / 10) + 2.7 * ebv
    return ebv, magnitudes, magnitudes + softness * rng.logistic(size=count) < 16


def simulate_catalogue(star_count, softness=0.0):
    rng = np.random.default_rng(1)
    distances_pc = rng.gamma(3, 1200, 30 * star_count)
    ebv, magnitudes, is_seen = simulate_population(rng, distances_pc, softness)
    rows = np.flatnonzero(is_seen)[:star_count]
    return {
        "parallax": rng.normal(1000 / distances_pc[rows], 0.03),
        "parallax_error": np.full(star_count, 0.03),
        "ebv": rng.normal(ebv[rows], 0.04),
        "ebv_error": np.full(star_count, 0.04),
        "magnitude": magnitudes[rows],
    }


def fit_catalogue_selection(table, **options):
    return fit_selection(MODEL.prepare(Problem(MODEL, Dataset(table), MODEL.resolve_options(options))))


@pytest.mark.parametrize("softness", [0.0, 0.2])
def test_selection_predicts_the_reddenings_of_the_stars_seen(softness):
    selection = fit_catalogue_selection(simulate_catalogue(3000, softness))
    assert (selection.limit, selection.softness) == pytest.approx((16, softness), abs=0.02 + 0.4 * softness)
    ebv, _, is_seen = simulate_population(np.random.default_rng(0), np.full(200_000, 2800.0), softness)
    constants, moments = selection.get_constants(), np.array([[ebv.mean()], [ebv.var()]])
    mean, variance = apply_selection(
        constants["log_seen"], constants, np.array([5 * np.log10(280)]), *moments
    )
    assert ebv.mean() - ebv[is_seen].mean() > 0.1
    assert (mean[0], variance[0] ** 0.5) == pytest.approx((ebv[is_seen].mean(), ebv[is_seen].std()), abs=0.03)


def test_the_limit_can_be_given_or_ignored():
    table = simulate_catalogue(300)
    selection = fit_catalogue_selection(table, magnitude_limit=16.05, magnitude_softness=0.1)
    assert (selection.limit, selection.softness) == pytest.approx((16.05, 0.1), abs=1e-3)
    assert fit_catalogue_selection(table, magnitude_limit="none") is None
    with pytest.raises(InputError, match="faintest star"):
        fit_catalogue_selection(table, magnitude_limit=12)


def test_a_map_is_corrected():
    lon, lat = np.random.default_rng(0).uniform(0, 2, (2, 2000))
    run = astroinfer.fit(
        "extinction", simulate_catalogue(2000) | {"l": lon, "b": lat}, nside=32, seed=1, progress=False
    )
    draws = SkyMap.read(run).query_gal(1.0, 1.0, 2.8, "samples")
    assert abs(draws.mean() - 2800 * SLOPE) < 3 * draws.std() < 0.2


@pytest.mark.slow
def test_the_profile_is_unbiased_with_magnitudes_and_a_zero_point():
    table = simulate_catalogue(1000)
    table["ebv"] -= 0.1
    run = astroinfer.fit(
        "extinction", table, priors={"zero_point": "Normal(0, 0.1)"}, ess=100, seed=1, progress=False
    )
    band, zero_point = run.details["profile"], run.draws["zero_point"]
    low, median, high = (np.interp(2800, band["distance"], band[q]) for q in ("q16", "median", "q84"))
    assert run.details["settled"] == {"steps": 0} and band["reliable"][1] > 2800
    assert abs(median - 2800 * SLOPE) < 1.5 * (high - low) < 0.25
    assert abs(zero_point.mean() + 0.1) < 3 * zero_point.std() < 0.09


@pytest.mark.slow
def test_without_magnitudes_the_reliable_range_ends_before_the_bias():
    table = simulate_catalogue(1000)
    parallax, _ = table.pop("parallax"), table.pop("magnitude")
    table |= {
        "distmod": 10 - 5 * np.log10(parallax),
        "distmod_error": 2.17 * table.pop("parallax_error") / parallax,
    }
    run = astroinfer.fit("extinction", table, ess=100, seed=1, progress=False)
    band, far = run.details["profile"], run.details["profile"]["reliable"][1]
    assert 2800 * SLOPE - np.interp(2800, band["distance"], band["q97.5"]) > 0.05
    ebv, _, is_seen = simulate_population(np.random.default_rng(0), np.full(200_000, far), 0.0)
    assert ebv.mean() - ebv[is_seen].mean() == pytest.approx(0.025, abs=0.015)
    assert abs(np.interp(far, band["distance"], band["median"]) - far * SLOPE) < 0.06
    assert "no magnitude limit" in " ".join(run.notes)
