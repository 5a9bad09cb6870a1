"""The model check of whole fits, and where it is reported."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import astroinfer
from astroinfer.api.setup import load_registry
from astroinfer.comparison.model_check import attach_model_check

SETTINGS = {"seed": 1, "ess": 200, "progress": False}
LINE_MODEL = """
import jax.numpy as jnp
import numpyro.distributions as dist

observed = "y"
priors = {"slope": "Normal(0, 10)", "scatter": "HalfNormal(5)"}


def measurement(slope, scatter, x, y_error):
    return dist.Normal(slope * x, jnp.hypot(scatter, y_error))
"""
X = np.linspace(-3, 3, 60)
NOISE = np.random.default_rng(0).normal(size=60)
LINE_MISFITS = {
    "times the stated errors": 10 * NOISE,
    "fitted row 8 is an outlier": NOISE + 15 * (np.arange(60) == 7),
    "correlated along x": NOISE + 3 * np.cos(2 * X),
}


def make_table(residuals):
    return {"x": X, "y": 2 * X + residuals, "y_error": np.ones(60)}


def make_values(values):
    return {"x": values, "x_error": np.full(len(values), 0.3)}


@pytest.fixture(scope="module")
def good_run():
    return astroinfer.fit("gaussian", make_values(NOISE), **SETTINGS)


@pytest.fixture(scope="module")
def bad_run():
    return astroinfer.fit("gaussian", make_values(NOISE + 40 * (np.arange(60) == 7)), **SETTINGS)


def test_a_model_file_passes_good_data_and_names_each_misfit(tmp_path):
    (path := tmp_path / "line.py").write_text(LINE_MODEL)
    assert astroinfer.fit(path, make_table(NOISE), **SETTINGS).model_check.passed
    run = astroinfer.fit(path, make_table(LINE_MISFITS["times the stated errors"]), **SETTINGS)
    assert "times the stated errors" in run.model_check.failures[0]


@pytest.mark.parametrize("phrase", LINE_MISFITS)
def test_the_polynomial_names_each_misfit(phrase):
    run = astroinfer.fit("polynomial", make_table(LINE_MISFITS[phrase]), outliers=False, **SETTINGS)
    assert phrase.removeprefix("fitted ") in " ".join(run.model_check.failures)


def test_a_failure_is_the_first_note_and_heads_the_report(bad_run, command):
    from astroinfer.runs.storage import save_run

    (failure,) = bad_run.model_check.failures
    assert "row 8 is an outlier" in failure
    result = command("summary", save_run(bad_run, "run.nc").path, "--json")
    assert result.status == 0
    assert result.json["model_check"] == {"passed": False, "failures": [failure]}
    assert result.json["notes"][0] == failure
    html = astroinfer.report(bad_run, quick=True, progress=False).html
    assert html.index("MODEL CHECK FAILED") < html.index(failure) < html.index(": converged")


def test_the_seed_repeats_the_check(bad_run):
    assert attach_model_check(load_registry(), bad_run).model_check == bad_run.model_check


def test_an_update_is_checked_again(good_run):
    assert good_run.summary()["model_check"] == {"passed": True, "failures": []}
    assert astroinfer.update(good_run, make_values(np.array([50.0])), **SETTINGS).model_check.passed is False


def test_a_batch_has_the_column(good_run, bad_run):
    tables = [dict(run.data.columns) for run in (good_run, bad_run)]
    result = astroinfer.batch("gaussian", *tables, workers=1, **SETTINGS)
    assert list(result.table["model_check"]) == ["passed", "failed"]
    assert list(result.table["status"]) == ["ok", "ok"]


def test_a_run_that_cannot_be_checked_does_not_pass(good_run):
    point = replace(good_run, stats={"mode": np.zeros((1, 1), int)})
    unconverged = replace(good_run, doubt="Not converged.")
    broken = replace(good_run, posterior={"mu": good_run.posterior["mu"]})
    for run, phrase in ((point, "point estimate"), (unconverged, "not converge"), (broken, "KeyError")):
        check = attach_model_check(load_registry(), run).model_check.to_dict()
        assert check["passed"] is None and phrase in check["reason"]


def test_a_run_file_of_release_0_1_0_opens_unchecked():
    run = astroinfer.load(Path(__file__).parents[1] / "runs" / "coin-0.1.0.nc")
    assert run.versions["astroinfer"] == "0.1.0" and run.converged
    assert run.data.columns["heads"].tolist() == [7, 5, 6]
    assert run.draws["p"].mean() == pytest.approx(19 / 32, abs=0.03)  # Beta(19, 13)
    assert run.summary()["model_check"]["passed"] is None
