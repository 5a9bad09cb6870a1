"""Plans, campaigns and updates of models that have no design hook."""

import numpy as np
import pytest
from scipy import stats

import astroinfer
from astroinfer.api.updating import update
from astroinfer.errors import InputError

X = np.linspace(-1, 1, 6)
LINE = {"x": X, "y": 1 + 2 * X + np.random.default_rng(0).normal(size=6), "y_error": np.ones(6)}
SETTINGS = {"options": {"outliers": False}, "priors": {"scatter": 0, "c": "Normal(0, 100)"}}
SCRIPT = """
from numpyro.distributions import Exponential

observed = "wait"
priors = {"rate": "Gamma(2, 1)"}


def measurement(rate, area):
    return Exponential(rate * area)
"""


@pytest.fixture(scope="module")
def line_run():
    return astroinfer.fit("polynomial", LINE, seed=1, ess=3000, **SETTINGS)


@pytest.fixture(scope="module")
def coin_run():
    return astroinfer.fit("coin", {"heads": [3], "tosses": [10]}, seed=1, ess=3000)


def test_line_matches_the_closed_form(line_run):
    plan = astroinfer.plan(line_run, start=-3, end=4, step=1)
    expected = np.log2(1 + 1 / 6 + plan.candidates["x"] ** 2 / (X @ X)) / 2
    assert np.all(np.abs(plan.candidates["gain_bits"] - expected) < 3 * plan.candidates["gain_error"])
    assert plan["plan"][0]["x"] == 4
    assert len(plan.plot().axes) == 2
    with pytest.raises(InputError, match="not times"):
        astroinfer.plan(line_run, start=0, end=1, site="keck")


def test_count_outcomes_are_ranked_by_gain_per_cost(coin_run):
    tosses = np.array([1, 10, 100])
    plan = astroinfer.plan(coin_run, candidates={"tosses": tosses, "cost": 5.0 + tosses})
    p = stats.beta(4, 8).ppf((np.arange(300) + 0.5) / 300)
    expected = np.array(
        [stats.betabinom(n, 4, 8).entropy() - stats.binom(n, p).entropy().mean() for n in tosses]
    ) / np.log(2)
    assert np.all(np.abs(plan.candidates["gain_bits"] - expected) < 3 * plan.candidates["gain_error"])
    assert plan["plan"][0]["tosses"] == 10
    assert len(plan.plot().axes) == 1


def test_plan_for_a_user_model_file_matches_closed_form(tmp_path):
    (path := tmp_path / "waits.py").write_text(SCRIPT)
    run = astroinfer.fit(path, {"wait": [0.5, 2.0], "area": [1.0, 1.0]}, seed=1, ess=3000)
    best = astroinfer.plan(run, candidates={"area": [2.0]}, model=path)["plan"][0]
    expected = (
        stats.lomax(4, scale=3.5).entropy() - 1 + stats.gamma(4, scale=1 / 3.5).expect(np.log)
    ) / np.log(2)
    assert abs(best["gain_bits"] - expected) < 3 * best["gain_error"] < 0.25 * expected
    with pytest.raises(InputError, match="--model"):
        astroinfer.plan(run, candidates={"area": [2.0]})


def test_campaign_shrinkage_matches_closed_form():
    result = astroinfer.campaign(
        "polynomial", LINE, start=-3, end=3, step=0.5, steps=2, seeds=6, seed=1, **SETTINGS
    )
    for name, histories in result.histories.items():
        for history, log_shrinkage in zip(histories, result.log_shrinkage(name)[:, -1], strict=True):
            initial_design, final_design = (
                np.vander(x, 2) for x in (X, np.append(X, result.candidates["x"][history.rows]))
            )
            assert log_shrinkage == pytest.approx(
                np.log(
                    np.linalg.det(final_design.T @ final_design)
                    / np.linalg.det(initial_design.T @ initial_design)
                )
                / 2,
                abs=0.2,
            )
    assert all(
        sorted(result.candidates["x"][history.rows]) == pytest.approx([-3, 3], abs=0.5)
        for history in result.histories["adaptive"]
    )
    assert "adaptive" in repr(result)
    assert len(result.plot().axes[0].lines) == 3


@pytest.mark.parametrize(
    ("heads", "tosses", "ess", "expected_note"),
    [
        (1, 2, 1000, "were reweighted"),
        (9, 20, 8000, "began from its draws"),
        (200, 200, 1000, "search was redone"),
    ],
)
def test_update_gives_the_posterior_of_all_the_data(coin_run, heads, tosses, ess, expected_note):
    run = update(coin_run, {"heads": [heads], "tosses": [tosses]}, seed=2, ess=ess)
    summary, expected = run.summary()["parameters"]["p"], stats.beta(4 + heads, 8 + tosses - heads)
    assert expected_note in run.notes[0]
    assert run.converged
    assert len(run.data) == 2
    assert summary["ess_bulk"] >= ess
    assert (
        abs(summary["mean"] - expected.mean())
        < 3 * expected.std() / np.sqrt(summary["ess_bulk"])
        < abs(summary["mean"] - 4 / 12)
    )
    assert summary["sd"] == pytest.approx(expected.std(), rel=0.1)


def test_update_refuses_other_columns_and_models(coin_run):
    with pytest.raises(InputError, match="column for tosses"):
        update(coin_run, {"heads": [1]})
    with pytest.raises(InputError, match="keeps the model"):
        update(coin_run, {"heads": [1], "tosses": [1]}, model="gaussian")
