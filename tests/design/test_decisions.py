"""Decisions, risks and sample sizes against closed forms."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import astroinfer
from astroinfer.api.decisions import decide, risk
from astroinfer.errors import InputError

NOISE, COUNT = 2.0, 4
DATA = {"x": np.array([-1.0, 0.5, 2.0, 1.5]), "x_error": np.full(COUNT, NOISE)}
FLAT_PRIORS = {"mu": "Uniform(-100, 100)", "sigma": 0}


@pytest.fixture(scope="module")
def run():
    """A normal mean under a flat prior, with a standard error of 1."""
    return astroinfer.fit("gaussian", DATA, priors=FLAT_PRIORS, seed=1, ess=4000)


@pytest.fixture(scope="module")
def skewed_run(run):
    draws = np.random.default_rng(0).gamma(3, size=(4, 10_000))
    return replace(run, posterior={"mu": draws, "sigma": 0 * draws})


def test_losses_give_the_mean_median_and_mode(skewed_run):
    mean, median = (decide(skewed_run, about="mu", loss=name) for name in ("squared", "absolute"))
    mode = decide(skewed_run, about="mu", loss="zero-one")
    assert mean.action == pytest.approx(skewed_run.draws["mu"].mean(), abs=1e-3)
    assert median.action == pytest.approx(np.median(skewed_run.draws["mu"]), abs=1e-3)
    for decision, expected, wrong_value in ((mean, 3, 2.674), (median, 2.674, 3), (mode, 2, 2.674)):
        assert (
            abs(decision.action - expected) < 3 * decision.action_error < abs(decision.action - wrong_value)
        )
    assert abs(mean.expected_loss - 3) < 3 * mean.expected_loss_error < 0.15


def test_listed_actions(skewed_run):
    def loss(action, draws):
        return 4.0 * (draws["mu"] > 4) if action == "ignore" else 1.0

    decision = decide(skewed_run, loss=loss, actions=["follow up", "ignore"])
    assert decision.action == "ignore"
    assert abs(decision.expected_loss - 4 * stats.gamma(3).sf(4)) < 3 * decision.expected_loss_error < 0.04
    assert "follow up" in repr(decision)
    with pytest.raises(InputError, match="needs the actions"):
        decide(skewed_run, loss=loss)
    with pytest.raises(InputError, match="Did you mean 'squared'"):
        decide(skewed_run, about="mu", loss="square")


@pytest.mark.slow
def test_risk_coverage_and_false_positive_rate(run):
    def rule(draws):
        return draws["mu"].mean(), *np.quantile(draws["mu"], [0.1, 0.5, 0.9])

    def loss(action, truth):
        mean, low, median, high = np.array(action) - truth["mu"]
        return {
            "squared": mean**2,
            "absolute": abs(median),
            "coverage": low < 0 < high,
            "false_positive": low > 0,
            "shrunk": (mean - 1) ** 2,
        }

    risks = risk(run, {"mu": 3.0}, rule, loss, trials=400)
    for name, expected in {
        "squared": 1,
        "absolute": np.sqrt(2 / np.pi),
        "coverage": 0.8,
        "false_positive": 0.1,
        "shrunk": 2,
    }.items():
        assert abs(risks[name]["value"] - expected) < 3 * risks[name]["error"] < 0.5 * expected
    assert abs(risks["shrunk"]["value"] - 1) > 3 * risks["shrunk"]["error"]


def test_best_sample_size():
    """The loss σ²/n + c n is minimised at n = σ/√c."""
    settings = {
        "about": "mu",
        "loss": "squared",
        "strategies": "random",
        "seeds": 30,
        "seed": 1,
        "draws": 4096,
    }
    result = astroinfer.campaign(
        "gaussian", DATA, priors=FLAT_PRIORS, cost=(NOISE / 10) ** 2, baseline_steps=12, **settings
    )
    summary = result["strategies"]["random"]
    assert summary["best_count"] == 10 - COUNT
    assert np.allclose(summary["expected_loss"], NOISE**2 / (COUNT + np.arange(13)), rtol=0.06)
    assert replace(result, cost=(NOISE / 6) ** 2)["strategies"]["random"]["best_count"] == 6 - COUNT


@pytest.mark.slow
def test_stopping_rule(run):
    """The n-th observation lowers the squared loss by σ² / n (n − 1): 0.2, 0.133, 0.095, ..."""
    plan = astroinfer.plan(run, count=10, about="mu", loss="squared", min_gain=0.113)
    assert np.all(np.abs(plan.chosen["gain"] - [0.2, 0.1333]) < 3 * plan.chosen["gain_error"])
    assert not plan.stop
    empty_plan = astroinfer.plan(run, about="mu", loss="squared", min_gain=0.3)
    assert empty_plan["stop"]
    assert empty_plan["plan"] == []
    assert "Stop" in repr(empty_plan)
