import weakref

import numpy as np
import pytest

import astroinfer
from astroinfer.api.comparing import load_fitted_model
from astroinfer.runs.storage import save_run


def get_failed_tests(run):
    return {name for name, test in astroinfer.check(run)["predictive"].items() if not test["passed"]}


def test_correct_model_passes_and_misspecified_models_fail_the_relevant_test(regression):
    correct_model = regression(2, rows=60)
    assert get_failed_tests(correct_model.fit()) == set()
    assert {"deviance", "serial correlation"} <= get_failed_tests(regression(2, (0, -3, 0, 5), rows=60).fit())
    for factor, meaning in ((0.5, "scatter more"), (2, "scatter less")):
        misspecified = regression(2, rows=60)
        misspecified.data["y_error"] *= factor
        assert meaning in astroinfer.check(misspecified.fit())["predictive"]["deviance"]["meaning"]


@pytest.mark.slow
def test_a_line_through_a_parabola_fails_even_where_outliers_are_allowed():
    run = astroinfer.case.run("polynomial", degree=1, seed=1, ess=300)
    assert "serial correlation" in get_failed_tests(run)


def test_outlier_is_reported_with_its_parameter_shift(regression, command):
    model = regression(2, rows=60)
    model.data["y"][59] += 6 * model.data["y_error"][59]
    save_run(model.fit(ess=10_000), "run.nc")
    result = command("check", "run.nc", "--json", "--plots", "p").json
    assert not result["passed"] and not result["predictive"]["worst point"]["passed"]
    most_influential = result["influential"][0]
    (mean, covariance), k = model.compute_posterior_moments(), int(most_influential["moves"][2])
    model.data = {name: column[:59] for name, column in model.data.items()}
    assert (most_influential["row"], most_influential["at"]) == ("60", 1.0)
    assert most_influential["by_sd"] == pytest.approx(
        (mean - model.compute_posterior_moments()[0])[k] / covariance[k, k] ** 0.5, rel=0.3
    )


@pytest.mark.slow
def test_calibration_passes_and_fails_with_halved_errors():
    data = {"x": np.random.default_rng(0).normal(0, 1.2, 30), "x_error": np.ones(30)}
    run = astroinfer.fit("gaussian", data, priors={"mu": "Normal(0, 2)", "sigma": "HalfNormal(1)"}, seed=1)
    result = astroinfer.check(run, calibrate=80)["calibration"]
    assert result["passed"] and result["converged"] > 70
    assert all(0.53 < statistics["coverage_68"] < 0.83 for statistics in result["parameters"].values())
    misspecified = astroinfer.check(run, calibrate=30, true_errors=2)
    assert not misspecified["calibration"]["passed"]
    assert set(misspecified.plot()) == {"check", "calibration"}


def test_posterior_variant_is_freed_without_garbage_collection(regression):
    posterior = load_fitted_model(regression(2).fit(), None).posterior
    variant = posterior.weighted(np.ones(len(posterior.likelihood)))
    variant.evaluate(np.zeros((1, posterior.size)))
    reference = weakref.ref(variant)
    del variant
    assert reference() is None
