"""End-to-end fits. Each profile compiles once per distance variable, so the tests share programs."""

import numpy as np
import pytest
from astropy.table import Table

import astroinfer
from astroinfer.errors import InputError
from astroinfer_extinction.case_studies import CASES_DIRECTORY


def fit_extinction(*data, **settings):
    return astroinfer.fit("extinction", *data, **{"ess": 200, "seed": 1, "progress": False, **settings})


@pytest.mark.slow
def test_ophiuchus_has_one_cloud_and_the_pole_has_none(command):
    run = fit_extinction(
        CASES_DIRECTORY / "ophiuchus.ecsv", profile="clouds", max_clouds=1, output="cloud.nc"
    )
    assert run.converged and run.details["cloud_count"]["1"] > 0.999
    assert (
        118 < command("summary", "cloud.nc", "--json").json["parameters"]["cloud_distance[0]"]["median"] < 139
    )

    control = fit_extinction(CASES_DIRECTORY / "south_pole.ecsv", profile="clouds", max_clouds=1, ess=600)
    log_evidence_0, log_evidence_1 = (control.details["cloud_evidence"][count]["value"] for count in "01")
    assert log_evidence_1 - log_evidence_0 < 3
    assert np.mean((control.draws["cloud_ebv[0]"] > 0.05) & (control.draws["cloud_distance[0]"] < 300)) < 0.02
    assert any("cloud_distance[0] is not constrained" in note for note in control.notes)

    plan = astroinfer.plan(
        run, candidates={"distance_pc": [60.0, 130.0, 500.0]}, about="cloud_distance", progress=False
    )
    assert plan.to_dict()["plan"][0]["distance"] == 130


def test_bimodal_cloud_distance_matches_quadrature_weights():
    """One group of stars has a reddening half-way up the step. Quadrature gives the mode weights."""
    distances_pc = np.concatenate(
        [np.geomspace(100, 200, 12), np.geomspace(204, 900, 12), np.geomspace(930, 2000, 12)]
    )
    ebv = np.repeat([0.1, 0.2, 0.3], 12) + np.tile([-0.01, 0.01], 18) * np.repeat([1, 0, 1], 12)
    ebv[12:24] += np.repeat([0.02, -0.02], 6) + 0.0005
    table = {
        "parallax": 1000 / distances_pc,
        "parallax_error": 1 / distances_pc,
        "ebv": ebv,
        "ebv_error": np.full(36, 0.03),
    }
    priors = {
        "cloud_distance": "LogUniform(100, 2000)",
        "cloud_ebv": 0.2,
        "ebv_0": 0.1,
        "outlier_fraction": 1e-9,
    }
    run = fit_extinction(
        table, clouds=1, priors=priors | {"sigma_e": 0.01, "cloud_sigma": 1e-4, "crowding": 0}, ess=600
    )
    distance_grid = np.geomspace(100, 2000, 5000)
    log_likelihoods = (
        -0.5
        * ((ebv - 0.1 - 0.2 * (distances_pc > distance_grid[:, None])) ** 2).sum(axis=1)
        / (0.03**2 + 0.01**2)
    )
    near_mode_weight = (
        np.exp(log_likelihoods - log_likelihoods.max())[distance_grid < 430].sum()
        / np.exp(log_likelihoods - log_likelihoods.max()).sum()
    )
    assert run.converged and 0.15 < near_mode_weight < 0.85 and len(run.details["modes"]) == 2
    assert np.mean(run.draws["cloud_distance[0]"] < 430) == pytest.approx(near_mode_weight, abs=0.06)


def test_jumps_preserve_priors_with_uninformative_data():
    moduli, ones = np.linspace(6, 11, 40), np.ones(40)
    stars = {"distmod": moduli, "distmod_error": 0.3 * ones, "ebv": 0.1 * ones, "ebv_error": 5 * ones}
    priors = {"sigma_e": "LogNormal(-4, 0.5)", "cloud_sigma": "LogNormal(-3, 1)"}
    run = astroinfer.fit("extinction", stars, clouds=1, priors=priors, seed=1, ess=2000)
    for name, expected in (("sigma_e", (-4, 0.5)), ("cloud_sigma[0]", (-3, 1))):
        log_draws = np.log(run.draws[name])
        assert (log_draws.mean(), log_draws.std()) == pytest.approx(expected, abs=0.06 * expected[1])


def test_shrinkage_follows_theory_and_outliers_are_flagged(simulate_sightline, command):
    table, true_ebv = simulate_sightline(
        lambda distances_pc: 0.5 * -np.expm1(-distances_pc / 800), 900, 2, 0.02, 0.03, outlier_fraction=0.05
    )
    table = table | {"av": 3.1 * table.pop("ebv"), "av_error": 3.1 * table.pop("ebv_error")}
    table = {name: column for name, column in table.items() if not name.startswith("ebv")}
    run = fit_extinction(table, profile="saturating", output="run.nc")
    for name, value in {"alpha": 0.8, "e_max": 0.5, "sigma_e": 0.03}.items():
        assert abs(run.draws[name].mean() - value) < 3 * run.draws[name].std() < 0.6 * value
    assert command("summary", "run.nc", "--objects", "stars.csv").status == 0
    stars = Table.read("stars.csv")
    assert np.std(stars["ebv_true_median"] - true_ebv) == pytest.approx(
        (0.03**-2 + 0.03**-2) ** -0.5, rel=0.08
    )
    assert np.mean((stars["ebv_true_q16"] < true_ebv) & (true_ebv < stars["ebv_true_q84"])) == pytest.approx(
        0.68, abs=0.07
    )
    assert np.mean(stars["p_outlier"][:45] > 0.5) > 0.9 and np.mean(stars["p_outlier"][45:] > 0.5) < 0.01

    template = {name: np.tile(column, 5) for name, column in table.items()}
    fixed_values = {"alpha": 0.8, "e_max": 0.5, "sigma_e": 0.03, "outlier_fraction": 0}
    simulated = astroinfer.simulate(
        "extinction", template, profile="saturating", priors=fixed_values, seed=1
    ).columns
    residuals = simulated["ebv"] - 0.5 * -np.expm1(-simulated["distance_true"] / 800)
    assert residuals.std() == pytest.approx(np.hypot(0.03, 0.03), rel=0.04) and abs(residuals.mean()) < 0.004


@pytest.mark.slow
def test_monotone_recovers_sharp_cloud_despite_distance_errors(simulate_sightline):
    run = fit_extinction(
        simulate_sightline(lambda distances_pc: 0.04 + 0.3 * (distances_pc > 600), 250, 2)[0], ess=100
    )
    band = run.details["profile"]
    low, median, high = (
        np.interp([500, 720], band["distance"], band[q]) for q in ("q2.5", "median", "q97.5")
    )
    assert run.converged and np.abs(median - [0.04, 0.34]).max() < 0.025 and (high - low).max() < 0.08
    assert run.details["settled"] == {"steps": 1}
    assert abs(run.draws["step_distance[0]"].mean() - 600) < 3 * run.draws["step_distance[0]"].std() < 120
    assert band["q97.5"][-1] - band["q2.5"][-1] > 0.3
    assert "dust[3]" not in repr(run) and "dust[3]" in run.summary().parameters


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"distmod": None, "distance": 500.0, "distance_error": 9.0}, {}, "--unit distance="),
        ({"distmod": None}, {}, "no distances"),
        ({"ebv": None}, {}, "no reddenings"),
        ({"distmod": 450.0}, {}, "between 1 pc and 1 Mpc"),
        ({"correlation": 1.7}, {}, "not a covariance"),
        ({"distmod": None, "parallax": 2.0, "parallax_error": 0.1, "corr": 0.3}, {}, "sign"),
        ({}, {"profile": "saturating", "clouds": 2}, "goes with profile=clouds"),
        ({}, {"edges": "10,20"}, "cannot lie between the edges"),
        ({}, {"profile": "clouds", "steps": 1}, "goes with profile=monotone"),
        ({}, {"magnitude_limit": 16}, "--column magnitude="),
        ({}, {"magnitude_limit": "faint"}, "auto, none"),
        ({}, {"nside": 64}, "positions"),
    ],
)
def test_invalid_input_raises_specific_error(simulate_sightline, change, options, message):
    table = simulate_sightline(np.zeros_like, 20, 0)[0]
    table = {name: np.full(20, value) for name, value in (table | change).items() if value is not None}
    with pytest.raises(InputError, match=message):
        fit_extinction(table, **options)
