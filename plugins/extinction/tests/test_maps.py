import numpy as np
import pytest
from astropy import units as u
from astropy.coordinates import SkyCoord
from astropy.table import Table
from astropy_healpix import healpix_to_lonlat

import astroinfer
from astroinfer.sdk import InputError, SkyMap
from astroinfer_extinction.inference import map_kernel
from astroinfer_extinction.model.spatial_prior import project_monotone


def test_a_map_is_fitted_stored_queried_and_exported(simulate_sightline, command):
    pixels, steps = 20480 + np.arange(4), np.array([0.2, 0.22, 0.24, 0.9])
    table = simulate_sightline(
        lambda distances_pc: 0.02 + np.repeat(steps, 60) * (distances_pc > 500), 240, 3, modulus_error=0.2
    )[0]
    centres = SkyCoord(*healpix_to_lonlat(pixels, 64, order="nested"), frame="galactic").icrs
    table |= {"ra": np.repeat(centres.ra.deg, 60), "dec": np.repeat(centres.dec.deg, 60)}
    run = astroinfer.fit("extinction", table, nside=64, ess=500, seed=1, output="map.nc", progress=False)
    assert run.converged
    assert command("summary", "map.nc", "--map", "map.fits", "--objects", "stars.csv").status == 0
    assert len(Table.read("stars.csv")["ebv_true_median"]) == 240

    sky_map, exported = SkyMap.read("map.nc"), SkyMap.read("map.fits")
    background_points = SkyCoord(centres.ra, centres.dec, distance=1 * u.kpc)
    median, flags = sky_map(background_points, return_flags=True)
    np.testing.assert_allclose(median, 0.02 + steps, atol=0.04)
    assert flags["reliable_dist"].all() and flags["converged"].all()
    samples = exported.query(background_points, mode="samples")
    np.testing.assert_allclose(
        sky_map(background_points, mode="percentile", pct=[16, 84]),
        np.percentile(samples, [16, 84], axis=1).T,
    )
    assert (
        sky_map(centres).shape == (4, len(sky_map.distances)) and np.ndim(sky_map(background_points[0])) == 0
    )

    coordinate = centres[0].galactic
    value, flags = sky_map.query_gal(
        [coordinate.l.deg, coordinate.l.deg + 40], coordinate.b, [50, 1] * u.kpc, return_flags=True
    )
    assert np.isfinite(value[0]) and np.isnan(value[1]) and not flags["reliable_dist"].any()
    with pytest.raises(InputError, match="not a map"):
        SkyMap.read("missing.fits")


def compute_true_ebv(lon, lat, distances_pc):
    cloud = 0.4 * np.exp(-((lon - 102) ** 2 + (lat - 2) ** 2) / (2 * 1.2**2))
    return 5e-5 * distances_pc + cloud * (distances_pc > 450)


@pytest.fixture(scope="module")
def round_cloud():
    """A table of stars behind a cloud about one pixel wide, their true reddenings, and its map."""
    rng = np.random.default_rng(1)
    lon, lat, distances_pc = rng.uniform([100, 0, 100], [104, 4, 1300], (2000, 3)).T
    true_ebv = rng.normal(compute_true_ebv(lon, lat, distances_pc), 0.02)
    table = {
        "l": lon,
        "b": lat,
        "parallax": rng.normal(1000 / distances_pc, 0.04),
        "ebv": rng.normal(true_ebv, 0.04),
    }
    table["ebv"][:20] += 1.0
    table |= dict.fromkeys(("parallax_error", "ebv_error"), np.full(2000, 0.04))
    return table, true_ebv, astroinfer.fit("extinction", table, nside=64, seed=1, progress=False)


def test_queries_cover_the_truth_between_pixel_centres(round_cloud):
    sky_map, (lon, lat) = (
        SkyMap.read(round_cloud[2]),
        np.random.default_rng(0).uniform([100.3, 0.3], [103.7, 3.7], (500, 2)).T,
    )
    draws = sky_map.query_gal(lon, lat, 0.8, "samples")
    scores = (draws.mean(axis=1) - compute_true_ebv(lon, lat, 800)) / draws.std(axis=1)
    assert 0.5 < np.sqrt(np.mean(scores**2)) < 1.5 and np.median(draws.std(axis=1)) < 0.008
    assert np.diff(sky_map.samples).min() > -1e-6
    # The draws are coherent: in front of the cloud, all pixels share one uncertain profile.
    foreground = sky_map.query_gal(sky_map.sightlines["l"], sky_map.sightlines["b"], 0.3, "samples")
    assert foreground.mean(axis=0).std() > 0.7 * np.median(foreground.std(axis=1))


def test_a_map_has_a_table_of_stars_a_check_and_a_plan(round_cloud):
    _, true_ebv, run = round_cloud
    stars = run.objects.columns
    rows = stars.get("row", np.arange(1, 2001)) - 1
    true_ebv = true_ebv[rows]
    assert np.mean((stars["ebv_true_q16"] < true_ebv) & (true_ebv < stars["ebv_true_q84"])) == pytest.approx(
        0.68, abs=0.08
    )
    assert np.mean((stars["flag"] == "outlier") == (rows < 20)) > 0.998
    assert (
        run.model_check.passed
        and astroinfer.check(run, progress=False)["predictive"]["serial correlation"]["passed"]
    )

    candidates = {
        "l": [102.0, 102.0],
        "b": [2.0, 2.0],
        "distance_pc": [300.0, 800.0],
        "ebv_error": [0.005, 0.005],
    }
    assert astroinfer.plan(run, candidates=candidates, progress=False).to_dict()["plan"][0]["distance"] == 800
    with pytest.raises(InputError, match="outside the map"):
        astroinfer.plan(run, candidates=candidates | {"l": [102.0, 20.0]}, progress=False)


def test_tiles_agree_with_one_fit_and_are_coherent(round_cloud, monkeypatch):
    monkeypatch.setattr(map_kernel, "_MAX_UNSPLIT_PIXELS", 16)
    tiled = SkyMap.read(astroinfer.fit("extinction", round_cloud[0], nside=64, seed=1, progress=False))
    whole, positions = SkyMap.read(round_cloud[2]), (tiled.sightlines["l"], tiled.sightlines["b"])
    expected, actual = (sky_map.query_gal(*positions, 0.8, "samples") for sky_map in (whole, tiled))
    assert np.median(np.abs(actual - expected).mean(axis=1) / expected.std(axis=1)) < 1.5
    assert actual.mean(axis=0).std() == pytest.approx(expected.mean(axis=0).std(), rel=0.2)


def test_monotone_projection_matches_isotonic_regression():
    from scipy.optimize import isotonic_regression

    rng = np.random.default_rng(0)
    curves, weights = rng.normal(np.arange(12), 2, (5, 12)), rng.lognormal(size=12)
    expected = [isotonic_regression(curve, weights=weights).x for curve in curves]
    np.testing.assert_allclose(project_monotone(curves, weights), expected)
