"""Tracers of unequal luminosity, dust and photometric completeness, against direct quadrature."""

import jax
import numpy as np
import pytest
from astropy.io import fits
from astropy_healpix import HEALPix
from halo_reference import HIGH_LATITUDES, simulate_tracer_mock
from scipy import special, stats

import astroinfer
from astroinfer.api import setup
from astroinfer.sdk import query_total_reddening
from astroinfer_halo.model.likelihood import build_likelihood

PLUGINS = setup.load_registry()
PARAMS = {"slope": 3.5, "q": 1.0}
PENCIL = {"cone": {"frame": "galactic", "lon": 0, "lat": 90, "radius": 0.01}}
MODULI = np.linspace(5, 26, 42_001)
STARS = {
    "l": np.zeros(5),
    "b": np.full(5, 90.0),
    "distmod": np.array([14.2, 15, 16.4, 17.7, 18.6]),
    "magnitude": np.array([17.3, 14.6, 19.4, 18.1, 16.9]),
    "colour": np.array([0.3, 0.9, 0.35, 0.7, 0.5]),
}


def build_problem(stars, **options):
    settings = setup.load_settings(None, options={"dust": "none", "substructure": "none"} | options)
    return setup.build_problem(PLUGINS, "halo", [stars], settings)


def compute_normalisers(stars, **options):
    """Return ∫ρS for each star, in the order of `stars`."""
    likelihood = build_likelihood(build_problem(stars, **options))
    data = {**likelihood.rows, **likelihood.constants}
    values = np.exp(jax.jit(likelihood.outcome.log_normalisers)(PARAMS, data))
    return np.broadcast_to(values, len(likelihood))[np.argsort(likelihood.labels)]


def integrate_pencil(selection, radius=0.01):
    """Integrate ρ times `selection`, tabulated on MODULI, in a narrow cone at the pole."""
    distances = 10 ** (MODULI / 5 - 2)
    counts = distances**3 * (1 + (distances / 8.122) ** 2) ** -1.75 * np.log(10) / 5
    return np.pi * np.radians(radius) ** 2 * np.trapezoid(selection * counts, MODULI)


def compute_apparent_magnitudes():
    return (STARS["magnitude"] - STARS["distmod"])[:, None] + MODULI


def write_dust_map(path, function, name="T"):
    grid = HEALPix(64)
    latitudes = grid.healpix_to_lonlat(np.arange(grid.npix))[1].rad
    table = fits.BinTableHDU(np.rec.fromarrays([function(latitudes)], names=[name]))
    table.header.update(ORDERING="RING", NSIDE=64)
    table.writeto(path)
    return str(path)


def test_each_star_has_its_own_limits_in_overlapping_fields():
    curve = {"magnitude": [18, 20], "value": [0.9, 0.2]}
    fields = [
        PENCIL | {"magnitude": [14, 21], "completeness": curve, "distance": [5, 60]},
        PENCIL | {"magnitude": [16, 19.5], "completeness": 0.5},
    ]
    m, in_range = compute_apparent_magnitudes(), (5 * np.log10(500) < MODULI) & (5 * np.log10(6000) > MODULI)
    first = np.interp(m, [18, 20], [0.9, 0.2]) * (m > 14) * (m < 20) * in_range
    expected = integrate_pencil(np.maximum(first, 0.5 * (m > 16) * (m < 19.5)))
    np.testing.assert_allclose(compute_normalisers(STARS, fields=fields), expected, rtol=5e-4)
    assert np.ptp(np.log(expected)) > 0.3


def test_colour_magnitude_table_and_distance_errors_match_quadrature():
    table = {"magnitude": [14, 17, 20], "colour": [0, 0.5, 1], "value": [[0.9, 0.3], [0.2, 0.6]]}
    errors, m = np.array([0.1, 0.3, 0.2, 0.15, 0.25]), compute_apparent_magnitudes()
    bins = -np.diff(stats.norm.cdf(m, np.array([14, 17, 20])[:, None, None], errors[:, None]), axis=0)
    selection = np.einsum("sb,bsm->sm", np.array(table["value"])[[0, 1, 0, 1, 1]], bins)
    actual = compute_normalisers(STARS | {"distmod_error": errors}, fields=PENCIL | {"completeness": table})
    np.testing.assert_allclose(actual, integrate_pencil(selection), rtol=5e-4)


def test_luminosity_function_softens_the_limits():
    stars = {name: STARS[name] for name in ("l", "b", "distmod")}
    actual = compute_normalisers(
        stars, fields=PENCIL | {"magnitude": [14, 20]}, luminosity_function="{mean = 0.6, sd = 0.8}"
    )
    selection = stats.norm.cdf(19.4, MODULI, 0.8) - stats.norm.cdf(13.4, MODULI, 0.8)
    np.testing.assert_allclose(actual, integrate_pencil(selection), rtol=3e-4)


class SubsampleFunction:
    """The interface of GaiaUnlimited's subsample selection functions."""

    factors = frozenset({"g", "c"})

    def query(self, coords, **factors):
        return np.where(factors["c"] < 0.6, 0.9, 0.8 - 0.03 * factors["g"]) + 0 * coords.ra.deg


class SurveyFunction:
    """The interface of its survey selection functions. The depth differs across a meridian."""

    def query(self, coords, gmag):
        return special.expit((np.where(coords.galactic.l.deg < 90, 17.0, 19.0) - gmag) / 0.5)


def test_queried_selection_functions_are_multiplied():
    cone = {"cone": PENCIL["cone"] | {"radius": 0.1}, "magnitude": [14, 20]}
    m = compute_apparent_magnitudes()
    survey = 0.25 * special.expit((17 - m) / 0.5) + 0.75 * special.expit((19 - m) / 0.5)
    subsample = np.where(STARS["colour"][:, None] < 0.6, 0.9, 0.8 - 0.03 * m)
    stars = STARS | {"b": np.full(5, 89.95)}
    actual = compute_normalisers(
        stars, fields=cone | {"completeness": [SurveyFunction(), SubsampleFunction()]}
    )
    np.testing.assert_allclose(
        actual, integrate_pencil(survey * subsample * (m > 14) * (m < 20), 0.1), rtol=0.01
    )


def test_bundled_dust_dims_standard_candles():
    lon, lat = np.meshgrid(np.linspace(150.1, 179.9, 150), np.linspace(-39.9, -20.1, 100))
    moduli = np.linspace(13.4, 19.4, 121) - 2.7 * query_total_reddening(lon, lat)[0][..., None]
    distances, cosines = 10 ** (moduli / 5 - 2), np.cos(np.radians(lat))
    squared_radii = (
        distances**2 + 8.122**2 - 2 * 8.122 * distances * (cosines * np.cos(np.radians(lon)))[..., None]
    )
    sightlines = np.trapezoid(distances**3 * (squared_radii / 8.122**2) ** -1.75, moduli) * np.log(10) / 5
    expected = (sightlines * cosines).sum() * np.radians(0.2) ** 2
    field = {"box": {"frame": "galactic", "lon": [150, 180], "lat": [-40, -20]}, "magnitude": [14, 20]}
    stars = {"l": np.full(5, 160.0), "b": np.full(5, -35.0), "distmod": np.linspace(14, 17, 5)}
    dimmed, undimmed = (
        compute_normalisers(stars, fields=field, absolute_magnitude=0.6, dust=dust)[0]
        for dust in ("auto", "none")
    )
    assert dimmed == pytest.approx(expected, rel=2e-3) and abs(undimmed / expected - 1) > 0.02


def test_catalogue_overrules_default_extinction_coefficient(tmp_path):
    rng = np.random.default_rng(0)
    stars = simulate_tracer_mock(rng, 1500, 3, 0.7, spread=0.05, polar_extinction=0.15)
    path = write_dust_map(tmp_path / "a.fits", lambda b: 0.15 / np.maximum(np.abs(np.sin(b)), 0.1))

    def get_coefficient(stars, **options):
        return build_problem(stars, fields=HIGH_LATITUDES, **options).options["extinction_coefficient"]

    assert get_coefficient(stars, dust=path) == pytest.approx(1, abs=0.06)
    assert get_coefficient(stars, dust=path, extinction_coefficient=3) == 3
    for extinction, expected in ((0.0, 0.0), (0.06, 2.7)):
        candles = simulate_tracer_mock(rng, 1500, 3, 0.7, spread=0, polar_extinction=extinction)
        del candles["magnitude"]
        assert get_coefficient(candles, dust="auto", absolute_magnitude=0.6) == expected


def test_replicates_match_independent_mocks():
    rng = np.random.default_rng(1)
    stars = simulate_tracer_mock(rng, 3000, 3.5, 0.6, error=0.1)
    fields = [HIGH_LATITUDES]
    likelihood = build_likelihood(build_problem(stars, fields=fields))
    observed = likelihood.rows["offset"]

    def compute_p_value(slope):
        replicate = likelihood.integral.replicate({"slope": slope, "q": 0.6}, rng)
        moduli = 5 * np.log10(np.linalg.norm(replicate, axis=1)) + 10
        assert np.abs(moduli + likelihood.rows["absolute_magnitude"] - 17).max() <= 3 + 1e-6
        return min(stats.ks_2samp(replicate[:, i], observed[:, i]).pvalue for i in range(3))

    assert compute_p_value(3.5) > 0.005 > compute_p_value(3.0)


@pytest.mark.slow
def test_spread_and_dust_leave_slope_unbiased(tmp_path):
    stars = simulate_tracer_mock(np.random.default_rng(2), 4000, 3.4, 0.7, polar_extinction=0.3)
    path = write_dust_map(tmp_path / "ebv.fits", lambda b: 0.3 / 2.7 / np.maximum(np.abs(np.sin(b)), 0.1))
    run = astroinfer.fit("halo", stars, fields=HIGH_LATITUDES, dust=path, ess=300, seed=1, progress=False)
    assert run.converged and run.model_check.passed and len(run.data) == 4000
    for name, truth in (("slope", 3.4), ("q", 0.7)):
        assert abs(run.draws[name].mean() - truth) < 2.5 * run.draws[name].std()


@pytest.mark.parametrize(
    ("stars", "options", "message"),
    [
        (STARS, {"fields": PENCIL | {"magnitude": [4, 10]}}, "median magnitude"),
        (STARS, {"dust": "absent.fits"}, "cannot be read"),
        (STARS, {"luminosity_function": "{mean = 0.6}"}, "mean, sd"),
        (
            STARS | {"colour": np.full(5, np.nan)},
            {"fields": HIGH_LATITUDES | {"colour": [0, 1]}},
            "colour=NAME",
        ),
        (
            STARS,
            {"fields": PENCIL | {"completeness": {"magnitude": [14, 20], "colour": [0, 1], "value": [1]}}},
            "each bin",
        ),
    ],
)
def test_invalid_photometry_raises_specific_error(stars, options, message):
    with pytest.raises(astroinfer.InputError, match=message):
        build_problem(stars, **{"fields": HIGH_LATITUDES} | options)
