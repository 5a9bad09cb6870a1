"""Two-stage inference: a population fitted to stored runs."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy import stats

import astroinfer
from astroinfer.api import setup
from astroinfer.inference.generic_kernel import assemble_posterior
from astroinfer.inference.pipeline import rebuild_problem
from astroinfer.model.predictive import compute_pointwise_log_likelihood

TOSSES = np.arange(10.0, 22.0)
HEADS = np.random.default_rng(0).binomial(TOSSES.astype(int), np.random.default_rng(1).beta(2, 5, 12))


@cache
def fit_coins():
    """Fitted under a prior that is far from flat, so that it matters whether it is divided out."""
    settings = {"priors": {"p": "Beta(1, 3)"}, "sampler": "laplace", "ess": 2000, "seed": 1}
    return [
        astroinfer.fit("coin", {"heads": [1.0 * k], "tosses": [n]}, **settings)
        for k, n in zip(HEADS, TOSSES, strict=True)
    ]


@cache
def simulate_measurements():
    rng = np.random.default_rng(4)
    error = rng.uniform(0.05, 0.25, 200)
    return {"x": rng.normal(rng.beta(1, 6, 200), error), "x_error": error}


@cache
def fit_interim_model():
    return astroinfer.fit(
        "gaussian", simulate_measurements(), priors={"sigma": 0.3}, seed=1, sampler="laplace"
    )


@pytest.mark.slow
def test_terms_match_the_beta_binomial(tmp_path):
    astroinfer.population(
        "beta", fit_coins(), parameter="p", seed=1, sampler="laplace", output=tmp_path / "p.nc"
    )
    run, plugins = astroinfer.load(tmp_path / "p.nc"), setup.load_registry()
    actual = compute_pointwise_log_likelihood(
        assemble_posterior(plugins, rebuild_problem(plugins, run))[0],
        {"a": np.array([3.0]), "b": np.array([4.0])},
    )[0]
    expected = stats.betabinom.logpmf(HEADS, TOSSES, 3, 4)
    np.testing.assert_allclose(actual, expected - stats.betabinom.logpmf(HEADS, TOSSES, 1, 3), atol=0.06)
    assert np.abs(actual - expected + stats.betabinom.logpmf(HEADS, TOSSES, 1, 1)).max() > 0.3


@pytest.mark.slow
def test_two_stage_fit_matches_joint_fit():
    joint, two_stage = (
        astroinfer.fit("histogram", source, bins=4, seed=1)
        for source in (simulate_measurements(), fit_interim_model())
    )
    assert joint.converged and two_stage.converged and two_stage.details["log_likelihood_variance"] < 1
    truth = np.diff(stats.beta.cdf(np.linspace(0, 1, 5), 1, 6))
    for i in range(4):
        draws = joint.draws[f"fraction[{i}]"]
        assert abs(two_stage.draws[f"fraction[{i}]"].mean() - draws.mean()) < 0.25 * draws.std()
        assert abs(draws.mean() - truth[i]) < 2.5 * draws.std()
    naive = np.mean(np.abs(simulate_measurements()["x"]) < 0.25)
    assert abs(naive - truth[0]) > 2.5 * joint.draws["fraction[0]"].std()
    assert (
        np.abs(two_stage.objects.columns["x_true_median"] - joint.objects.columns["x_true_median"]).mean()
        < 0.01
    )


def test_low_importance_ess_is_flagged():
    run = astroinfer.population(
        "gaussian", fit_interim_model(), priors={"sigma": 0.002}, seed=1, sampler="map"
    )
    assert "effective draws" in run.doubt and (run.objects.columns["flag"] == "few draws").any()


@pytest.mark.slow
def test_population_outside_interim_prior_is_flagged():
    truncated_run = astroinfer.fit(
        "coin",
        {"heads": [3.0], "tosses": [9.0]},
        priors={"p": "Beta(1, 3, high=0.3)"},
        sampler="laplace",
        seed=1,
    )
    run = astroinfer.population(
        "beta", *fit_coins()[1:], truncated_run, parameter="p", seed=1, sampler="laplace"
    )
    assert "past the interim prior of run 12" in run.doubt


def test_invalid_input_runs_are_rejected():
    first, second = fit_coins()[:2]
    for runs, name, message in [
        ([first, first], "p", "count twice"),
        ([first, replace(second, doubt="Not converged")], "p", "did not converge"),
        ([first, second], None, "Name it with --parameter"),
        ([fit_interim_model()], "sigma", "not sampled under a prior"),
    ]:
        with pytest.raises(astroinfer.InputError, match=message):
            astroinfer.population("beta", runs, parameter=name)
