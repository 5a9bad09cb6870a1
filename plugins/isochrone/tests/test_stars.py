"""Single stars and catalogues. Most tables here have the same six channels, and so share their lattices."""

import numpy as np
import pytest
from scipy.stats import norm

import astroinfer
from astroinfer_isochrone.model import galaxy
from astroinfer_isochrone.model.grid import load_bundled_grid, to_fractional_index
from astroinfer_isochrone.model.priors import kroupa_cdf

ERRORS = {
    "gaia_g": 0.02,
    "gaia_bp": 0.02,
    "2mass_ks": 0.03,
    "teff": 100,
    "logg": 0.1,
    "feh": 0.1,
    "parallax": 0.05,
}


def make_table(count=1, **values):
    columns = {"l": np.full(count, 90.0), "b": np.full(count, 30.0)}
    for name, error in ERRORS.items():
        columns |= {name: np.full(count, np.nan), f"{name}_error": np.full(count, error)}
    columns = columns | {
        name: np.resize(np.array(value, dtype=float), count) for name, value in values.items()
    }
    return columns


def make_two_star_table(**values):
    """Return a table of one star with `values`, and a second that has every channel."""
    complete_star = {
        "gaia_g": 10,
        "gaia_bp": 10.35,
        "2mass_ks": 8.55,
        "teff": 5800,
        "logg": 4.4,
        "feh": 0,
        "parallax": 8,
    }
    complete_star |= {f"{name}_error": error for name, error in ERRORS.items()} | {"l": 90, "b": 30}
    return make_table(
        2,
        **{
            name: [values.get(name, x if name not in ERRORS else np.nan), x]
            for name, x in complete_star.items()
        },
    )


@pytest.fixture(scope="module")
def simulated_stars():
    template = make_table(300, **dict.fromkeys(ERRORS, 1) | {"teff": 5000})
    return dict(astroinfer.simulate("isochrone", template, seed=1).columns)


@pytest.fixture(scope="module")
def run(simulated_stars):
    return astroinfer.fit("isochrone", simulated_stars, seed=1, ess=300)


def compute_coverage(objects, stars, name):
    truth = stars[f"{name}_true"]
    return np.mean((objects[f"{name}_q16"] < truth) & (truth < objects[f"{name}_q84"]))


def test_intervals_cover_the_truth_unless_the_errors_are_wrong(simulated_stars, run):
    for name in run.quantities:
        assert compute_coverage(run.objects.columns, simulated_stars, name) == pytest.approx(0.68, abs=0.08)
    block = {name: column[:100] for name, column in simulated_stars.items()}
    wrong = astroinfer.fit("isochrone", block | {"feh": block["feh"] + 0.3}, seed=1, ess=300)
    assert compute_coverage(wrong.objects.columns, block, "feh") < 0.4


def test_star_result_is_independent_of_other_rows(simulated_stars, run):
    rows = np.array([250, 7, 64])
    alone = astroinfer.fit(
        "isochrone", {name: column[rows] for name, column in simulated_stars.items()}, seed=1, ess=300
    )
    for name in ("age_median", "distance_q84", "log_evidence"):
        assert alone.objects.columns[name].tolist() == run.objects.columns[name][rows].tolist()


def test_evidence_and_both_solutions_match_a_sum_over_the_grid():
    priors = {"feh": "Normal(-0.1, 0.25)", "age": "Uniform(0.01, 13.8)"}
    table = make_two_star_table(teff=5150, logg=4.1, logg_error=0.3, feh=0.0)
    objects = astroinfer.fit("isochrone", table, priors=priors, seed=1, ess=4000).objects.columns
    grid, feh, age = load_bundled_grid(), np.arange(-0.975, 0.5, 0.05), np.arange(0.06, 13.8, 0.1)
    indices = np.meshgrid(
        to_fractional_index(grid.feh, feh),
        to_fractional_index(grid.log_age, np.log10(age) + 9),
        indexing="ij",
    )
    mass = grid.interpolate(grid.columns["mass"], *indices)
    teff, logg, surface_feh = (
        grid.interpolate(grid.get_channel(n)[0], *indices) for n in ("teff", "logg", "feh")
    )
    teff, logg, surface_feh = ((x[..., 1:] + x[..., :-1]) / 2 for x in (teff, logg, surface_feh))
    feh_prior = norm.pdf(feh, -0.1, 0.25)[:, None, None]
    prior = np.diff(kroupa_cdf(mass)) * feh_prior
    likelihood = norm.pdf(5150, teff, np.linalg.norm([100, 51, 53])) * norm.pdf(4.1, logg, 0.3)
    likelihood *= norm.pdf(0, surface_feh, 0.108)
    evolved = (prior * likelihood)[..., 221:].sum() / (prior * likelihood).sum()
    assert objects["log_evidence"][0] == pytest.approx(
        np.log((prior * likelihood).sum() / prior.sum()), abs=0.05
    )
    assert objects["p_evolved"][0] == pytest.approx(evolved, abs=0.012) and evolved > 0.025
    without_jacobian = (likelihood * feh_prior)[..., 221:].sum() / (likelihood * feh_prior).sum()
    assert abs(without_jacobian - evolved) > 0.1


def test_a_negative_parallax_gives_the_posterior_of_quadrature():
    table = make_two_star_table(parallax=-0.3, parallax_error=0.2)
    objects = astroinfer.fit("isochrone", table, seed=1, ess=4000).objects
    prior = galaxy.compute_star_counts(np.array([90.0]), np.array([30.0]), galaxy.MODULI)[0].sum(axis=0)
    weights = prior * norm.pdf(-0.3, 10 ** (2 - galaxy.MODULI / 5), 0.2) / prior.sum()
    assert objects.columns["distmod_mean"][0] == pytest.approx(
        weights @ galaxy.MODULI / weights.sum(), abs=0.1
    )
    assert objects.columns["log_evidence"][0] == pytest.approx(np.log(weights.sum()), abs=0.1)
    # Other models divide this density, in distance, out of the draws.
    distance = objects.draws["distance"][0]
    density = np.interp(5 * np.log10(distance / 10), galaxy.MODULI, prior / prior.sum() * 10) * 5 / np.log(10)
    np.testing.assert_allclose(objects.draws["log_prior_distance"][0], np.log(density / distance), atol=0.05)


def test_binary_probabilities_are_calibrated(simulated_stars, run):
    probability, ratio = run.objects.columns["p_binary"], simulated_stars["mass_ratio_true"]
    assert probability.mean() == pytest.approx((ratio > 0).mean(), abs=0.07)
    is_likely = probability > np.quantile(probability, 0.75)
    assert probability[is_likely].mean() == pytest.approx((ratio[is_likely] > 0).mean(), abs=0.15)


SOLAR_TWIN = {"gaia_g": 9.65, "gaia_bp": 9.98, "2mass_ks": 8.28, "teff": 5772, "feh": 0, "parallax": 10}


def test_twins_are_a_binary_and_not_a_young_star():
    # Two dwarfs of 0.8 Msun at 100 pc.
    twins = make_two_star_table(
        gaia_g=10.14, gaia_bp=10.6, **{"2mass_ks": 8.3}, teff=5000, feh=0, parallax=10
    )
    default, single = (
        astroinfer.fit("isochrone", twins, seed=1, binaries=x).objects.columns for x in (True, False)
    )
    assert default["p_binary"][0] > 0.9 and default["age_q16"][0] > 0.5
    assert (
        single["p_binary"][0] == 0
        and single["p_pre_main_sequence"][0] > 0.2 > default["p_pre_main_sequence"][0]
    )


def test_ruwe_is_evidence_of_a_companion():
    table = make_table(3, **SOLAR_TWIN, ruwe=[1.0, np.nan, 3.0])
    low, unknown, high = astroinfer.fit("isochrone", table, seed=1).objects.columns["p_binary"]
    assert low < unknown - 0.05 and high > 0.85


def test_one_bad_band_is_named_and_does_not_move_the_fit():
    table = make_table(4, **SOLAR_TWIN | {"2mass_ks": 8.28 + np.array([0, -0.45, -1, 1])})
    objects = astroinfer.fit("isochrone", table, seed=1).objects.columns
    assert objects["bad_band"].tolist() == ["", *["2mass_ks"] * 3] and objects["ess"].min() > 1000
    np.testing.assert_allclose(objects["radius_median"], 1, atol=0.05)


def test_a_high_velocity_makes_a_giant_old_and_metal_poor():
    giant = {"gaia_g": 5.87, "gaia_bp": 6.4, "2mass_ks": 3.73, "parallax": 3.1, "l": 350.2, "b": 65.8}
    objects = astroinfer.fit(
        "isochrone", make_table(3, **giant, pmra=[-190, -5, np.nan]), seed=1
    ).objects.columns
    assert objects["mass_q84"][0] < 1.1 and objects["feh_q84"][0] < -1 and objects["p_halo"][0] > 0.8
    assert objects["p_halo"][1] < objects["p_halo"][2] / 2
    # Without a velocity, a massive young giant fits as well, and the table shows both.
    assert "multimodal" in objects["flag"][2] and objects["mass_q84"][2] > 2 > objects["mass_q16"][2]


def test_seismology_gives_the_mass_of_the_scaling_relations():
    # The correction to the Δν relation is 0.969 on the branch at 4,600 K, and 1 in the clump at 4,750 K.
    mass, radius, teff = 1.4, 11.0, np.array([4600, 4750])
    table = {"teff": teff, "teff_error": [50] * 2, "feh": [-0.1] * 2, "feh_error": [0.1] * 2}
    table["numax"] = 3090 * mass / radius**2 * (teff / 5772) ** -0.5
    table["dnu"] = 135.1 * np.sqrt(mass / radius**3) * np.array([0.969, 1])
    table |= {"e_numax": 0.01 * table["numax"], "e_dnu": 0.005 * table["dnu"], "evol_state": ["RGB", "RC"]}
    objects = astroinfer.fit("isochrone", table, seed=1).objects.columns
    np.testing.assert_allclose(objects["current_mass_median"], mass, rtol=0.03)
    # These errors give 4.0% by the scaling relations, and 5.1% with the floors. On the branch the correction
    # to Δν varies with Teff too; in the clump, the narrow range of radii helps.
    errors = (objects["current_mass_q84"] - objects["current_mass_q16"]) / (2 * mass)
    assert 0.051 < errors[0] < 0.07 and errors[1] < 0.051
    assert objects["p_clump"][0] < 0.2 and objects["p_clump"][1] > 0.95
    assert objects["mass_median"][1] > objects["current_mass_median"][1] + 0.01


def test_alpha_elements_count_as_metals():
    table = make_table(2, teff=4900, logg=2.5, feh=[-1, -0.787], feh_error=0.02, alpha_fe=[0.3, 0])
    objects = astroinfer.fit("isochrone", table, seed=1).objects.columns
    assert objects["feh_median"][1] - objects["feh_median"][0] == pytest.approx(0.213, abs=0.01)
    assert objects["log_evidence"][0] == pytest.approx(objects["log_evidence"][1], abs=0.1)


def test_the_age_of_a_cool_dwarf_is_flagged_as_its_prior():
    table = make_two_star_table(gaia_g=12.5, gaia_bp=13.25, **{"2mass_ks": 9.75}, teff=4200, parallax=10)
    objects = astroinfer.fit("isochrone", table, seed=1).objects.columns
    assert "prior_dominated" in objects["flag"][0] and "age" in objects["prior_dominated"][0]
    assert "mass" not in objects["prior_dominated"][0] and "distance" not in objects["prior_dominated"][0]


def test_the_dust_map_bounds_the_reddening():
    table = make_table(
        3, parallax=[0.3, 0.3, 30], parallax_error=0.01, l=[3.86, 338.17, 338.17], b=[46.8, -11.96, -11.96]
    )
    objects = astroinfer.fit("isochrone", table, seed=1).objects.columns
    np.testing.assert_allclose(
        objects["ebv_median"], [0.03, 0.17, 0], atol=0.02
    )  # M5, NGC 6397, the Local Bubble
    assert (
        objects["ebv_q84"][0]
        < 0.05
        < astroinfer.fit("isochrone", table, dust="none", seed=1).objects.columns["ebv_q84"][0]
    )


def test_a_giant_towards_the_large_magellanic_cloud_lies_in_it():
    star = {"gaia_g": 17.0, "gaia_bp": 17.65, "2mass_ks": 14.2, "teff": 4400, "logg": 1.5, "parallax": 0.0}
    result = astroinfer.fit(
        "isochrone", make_two_star_table(**star, l=280.5, b=-32.9), seed=1
    ).objects.columns
    assert 45_000 < result["distance_q16"][0] < result["distance_q84"][0] < 54_000


def test_invalid_stars_are_flagged_without_stopping_the_fit():
    stars = make_table(
        4,
        gaia_g=[10, np.nan, 10, np.nan],
        gaia_bp=[10.35, np.nan, 10.35, np.nan],
        teff=[5800, np.nan, 5800, 5600],
    )
    stars |= {"2mass_ks": np.array([8.55, np.nan, 16, np.nan]), "logg": np.array([4.4, np.nan, 4.4, 4.4])}
    result = astroinfer.fit("isochrone", stars | {"feh": np.array([0, np.nan, 0, 0.8])}, seed=1, ess=300)
    flags = result.objects.columns["flag"]
    assert flags[0] in ("", "prior_dominated") and flags[1] == "no_data"
    assert "poor_fit" in flags[2] and "grid_edge" in flags[3]
    assert result.converged and np.isnan(result.objects.columns["age_median"][1])


def test_reddening_priors_from_a_column_and_from_a_map(tmp_path):
    stars = make_two_star_table(parallax=2.0, parallax_error=0.01)
    column_run = astroinfer.fit(
        "isochrone", stars | {"ebv_prior": [0.5, 0.0], "ebv_prior_error": [0.05, 0.1]}, seed=1
    )
    draws = column_run.objects.draws
    assert (draws["ebv"][0].mean(), draws["ebv"][0].std()) == pytest.approx((0.5, 0.05), abs=0.008)
    assert draws["log_prior_ebv"][0] == pytest.approx(norm.logpdf(draws["ebv"][0], 0.5, 0.05), abs=1e-3)
    map_run = astroinfer.fit(
        "isochrone", stars, dust=lambda c: c.distance.kpc * 0.6, seed=1, output=tmp_path / "a.nc"
    )
    assert astroinfer.load(map_run.path).objects.columns["ebv_mean"][0] == pytest.approx(0.3, abs=0.015)


def test_the_sun_from_the_command_line(command, tmp_path):
    result = command("case", "run", "sun", "--seed", 1, "-o", "sun.nc", "--json")
    parameters = result.json["parameters"]
    assert parameters["mass"]["median"] == pytest.approx(1, abs=0.05)
    assert parameters["age"]["q2.5"] < 4.57 < parameters["age"]["q97.5"]
    assert (tmp_path / "sun-plots/diagrams.png").exists()
    assert command("summary", "sun.nc", "--objects", "sun.csv").status == 0


def test_information_gain_matches_gaussian_channel():
    result = astroinfer.fit(
        "isochrone", make_two_star_table(gaia_g=10, gaia_bp=10.35, parallax=5, parallax_error=0.3), seed=1
    )
    candidates = {
        "star": ["1", "2", "1"],
        "measurement": ["parallax"] * 2 + ["spectrum"],
        "error": [0.05, 0.05, 1],
    }
    gains = astroinfer.plan(result, candidates=candidates, about="distance").candidates["gain_bits"]
    spreads = (1000 / result.objects.draws["distance"]).std(axis=1)
    assert gains[:2] == pytest.approx(np.log2(1 + (spreads / 0.05) ** 2) / 2, abs=0.15)
    assert gains[2] < gains[0] / 2
    costly = astroinfer.plan(
        result, candidates=candidates | {"cost": [100, 1, 1e4]}, about="distance", count=3
    )
    assert costly.chosen["star"].tolist() == ["2", "1"]
    assert astroinfer.plan(result, about="age").plot()


def test_priors_are_compared_by_their_evidence():
    stars = make_two_star_table(parallax=2.0)
    nearby_run, default_run = (
        astroinfer.fit("isochrone", stars, priors=p, seed=1) for p in ({"distance": "Uniform(100, 300)"}, {})
    )
    assert [entry["against"] == "" for entry in astroinfer.compare(nearby_run, default_run)["runs"]] == [
        False,
        True,
    ]
    with pytest.raises(astroinfer.InputError, match="different measurements"):
        astroinfer.compare(
            default_run, astroinfer.fit("isochrone", make_two_star_table(parallax=3.0), seed=1)
        )
