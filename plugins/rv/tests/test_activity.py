"""Gaussian processes, activity indicators and outliers."""

from functools import partial

import numpy as np
import pytest
from scipy import stats

import astroinfer
from astroinfer.api import setup
from astroinfer.errors import InputError
from astroinfer.inference.generic_kernel import assemble_posterior
from astroinfer.model.predictive import compute_pointwise_log_likelihood
from astroinfer_rv.model.kepler import compute_velocity
from astroinfer_rv.model.whitened_posterior import WhitenedPosterior

fit_white_noise = partial(astroinfer.fit, "rv", noise="white", trend=0, stability=False)

FIXED_KERNEL = {"gp_amplitude": 3, "gp_period": 20, "gp_decay": 50, "gp_smoothness": 0.5}


def simulate_velocities(rng, row_count=60):
    time = rng.uniform(0, 200, row_count)
    return {
        "time": time,
        "rv": 6 * np.sin(2 * np.pi * time / 9.1) + rng.normal(size=row_count),
        "rv_error": np.ones(row_count),
    }


def compute_reference_log_likelihood(values, data):
    lag, mean = np.abs(data["time"][:, None] - data["time"]), values["offset[a]"]
    elements = (np.array([values[f"{name}[0]"]]) for name in ("period", "k", "ecc", "omega", "mean_anomaly"))
    mean = mean + compute_velocity(data["time"], *elements)
    white_variance = data["rv_error"] ** 2 + values["jitter[a]"] ** 2
    if "dof" in values:
        return stats.t.logpdf(data["rv"], values["dof"], mean, np.sqrt(white_variance)).sum()
    if "gp_quality" in values:  # Foreman-Mackey et al. (2017), equation 23
        angular_frequency, q = 2 * np.pi / values["gp_period"], values["gp_quality"]
        eta = np.sqrt(1 - 1 / (4 * q**2))
        correlation = np.exp(-angular_frequency * lag / (2 * q)) * (
            np.cos(eta * angular_frequency * lag) + np.sin(eta * angular_frequency * lag) / (2 * eta * q)
        )
    else:
        periodic = np.sin(np.pi * lag / values["gp_period"]) / values["gp_smoothness"]
        correlation = np.exp(-(periodic**2 + (lag / values["gp_decay"]) ** 2) / 2)
    return stats.multivariate_normal(
        mean, values["gp_amplitude"] ** 2 * correlation + np.diag(white_variance)
    ).logpdf(data["rv"])


@pytest.mark.parametrize(
    ("options", "priors"),
    [
        ({"noise": "sho"}, {}),
        ({"noise": "quasiperiodic"}, {}),
        ({"noise": "quasiperiodic"}, FIXED_KERNEL),
        ({"outliers": 1, "noise": "white"}, {}),
    ],
    ids=["sho", "quasiperiodic", "fixed kernel", "outliers"],
)
def test_both_likelihood_implementations_match_reference(options, priors):
    rng = np.random.default_rng(1)
    data, plugins = simulate_velocities(rng, 45) | {"instrument": np.full(45, "a")}, setup.load_registry()
    settings = setup.load_settings(
        None, options={"planets": 1, "epoch": 0, "trend": 0, **options}, priors=priors
    )
    problem = setup.build_problem(plugins, "rv", [data], settings)
    posterior = assemble_posterior(plugins, problem)[0]
    model = WhitenedPosterior(problem, posterior.parameters)
    points = np.hstack(
        [model.compute_coordinates(model.sample_prior(rng, 4)), rng.normal(size=(4, model.linear_size))]
    )
    evaluations = model.evaluate_points(points)
    expected = [compute_reference_log_likelihood(model.unpack_parameters(row), data) for row in evaluations]
    assert evaluations[:, 1] == pytest.approx(expected, rel=1e-7)
    assert compute_pointwise_log_likelihood(posterior, model.unpack_parameters(evaluations)).sum(
        axis=1
    ) == pytest.approx(expected, rel=1e-7)


@pytest.mark.slow
def test_k2_131_amplitude_matches_published_value():
    """The published K is 8.0 ± 1.3 m/s."""
    run = astroinfer.case.run("k2-131", seed=1, ess=200)
    k = run.summary().parameters["k[0]"]
    assert run.converged and k["q2.5"] < 8.0 < k["q97.5"] and 1.1 < k["sd"] < 2.2


def test_indicator_labels_signal_and_linear_term_removes_it():
    rng = np.random.default_rng(2)
    data = simulate_velocities(rng)
    data["FWHM"] = 7000 + 20 * np.sin(2 * np.pi * data["time"] / 9.1) + rng.normal(size=60)
    run = fit_white_noise(data, max_planets=1, seed=1, ess=100)
    assert "indicator fwhm" in run.details["signals"][0]["labels"][0]
    assert any("indicator fwhm" in note for note in fit_white_noise(data, planets=1, seed=1, ess=100).notes)

    run = fit_white_noise(data, max_planets=1, indicators="fwhm", seed=1, ess=100)
    assert run.details["planet_count"]["0"] > 0.7
    assert np.median(run.draws["activity[fwhm]"]) == pytest.approx(0.3 * data["FWHM"].std(), abs=0.4)
    with pytest.raises(InputError, match="--column halpha"):
        fit_white_noise(data, indicators="halpha")


def test_student_t_recovers_planet_despite_outliers():
    data = simulate_velocities(np.random.default_rng(3), 45)
    data["rv"][:3] += [300, -80, 40]
    run = fit_white_noise(data, planets=1, outliers=True, seed=1, ess=200)
    summary = run.summary().parameters
    assert run.converged and summary["period[0]"]["median"] == pytest.approx(9.1, rel=0.005)
    assert run.details["signals"][0]["probability"] is None and "1.00" not in " ".join(run.notes)
    assert summary["k[0]"]["median"] == pytest.approx(6, abs=0.8) and summary["k[0]"]["sd"] < 0.5
