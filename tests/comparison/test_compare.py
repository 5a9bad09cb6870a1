from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

import astroinfer
from astroinfer.comparison.criteria import iterate_term_blocks
from astroinfer.comparison.fitted_model import FittedModel
from astroinfer.comparison.refits import cross_validate, generate_test_sets
from astroinfer.inference.pipeline import run_inference
from astroinfer.model.correlated import Correlated
from astroinfer.registry.discovery import Plugin, Registry
from astroinfer.runs.storage import save_run
from astroinfer.sdk import Dataset, Likelihood, Model, Parameter, Problem, Role, hookimpl

SELECTION_MODEL_SOURCE = """
import numpyro.distributions as dist

priors = {"mu": "Normal(0, 3)"}
observed = "y"
limits = {"y": (LOW, 12.0)}


def measurement(mu, y_error):
    return dist.Normal(mu, y_error)
"""


@pytest.fixture(scope="module")
def compared_pair(regression):
    models = regression(1), regression(2)
    runs = [model.fit(ess=4000) for model in models]
    return models, runs, astroinfer.compare(runs, cv="loo", wbic=True)


def compute_exact_loo(model):
    rows = np.arange(len(model.data["x"]))
    return -2 * np.array([model.compute_log_evidence() - model.compute_log_evidence(rows != i) for i in rows])


def test_bayes_factors_and_evidence_categories(compared_pair):
    models, _, result = compared_pair
    log_evidences = np.array([model.compute_log_evidence() for model in models])
    assert [entry.probability for entry in result.runs] == pytest.approx(
        special.softmax(log_evidences), abs=0.01
    )
    worse = result.runs[log_evidences.argmin()]
    assert worse.log_bayes_factor["value"] == pytest.approx(-np.ptp(log_evidences), abs=0.03)
    categories = ["not worth more than a bare mention", "positive", "strong", "very strong"]
    assert worse.against == categories[np.searchsorted([2, 6, 10], 2 * np.ptp(log_evidences))]


def test_criteria_match_their_definitions(compared_pair):
    model, result = compared_pair[0][1], compared_pair[2].runs[1].criteria
    rng, (mean, covariance), n = (
        np.random.default_rng(0),
        model.compute_posterior_moments(),
        len(model.data["x"]),
    )
    terms = model.compute_pointwise_log_likelihood(rng.multivariate_normal(mean, covariance, 400_000))
    max_log_likelihood = model.compute_pointwise_log_likelihood(
        np.linalg.lstsq(
            model.design_matrix / model.data["y_error"][:, None], model.data["y"] / model.data["y_error"]
        )[0]
    ).sum()
    lppd, at_mean = (
        np.log(np.exp(terms).mean(axis=0)).sum(),
        model.compute_pointwise_log_likelihood(mean).sum(),
    )
    tempered = model.compute_pointwise_log_likelihood(
        rng.multivariate_normal(*model.compute_posterior_moments(1 / np.log(n)), 400_000)
    )
    expected = {
        "aic": (-2 * max_log_likelihood + 6, 1e-4),
        "bic": (-2 * max_log_likelihood + 3 * np.log(n), 1e-4),
        "dic1": (-2 * at_mean + 4 * (at_mean - terms.sum(axis=1).mean()), 0.25),
        "dic2": (-2 * at_mean + 4 * terms.sum(axis=1).var(), 0.7),
        "waic1": (-2 * lppd + 4 * (lppd - terms.mean(axis=0).sum()), 0.25),
        "waic2": (-2 * lppd + 2 * terms.var(axis=0).sum(), 0.35),
        "wbic": (-2 * tempered.sum(axis=1).mean(), 0.6),
        "loo": (compute_exact_loo(model).sum(), 0.4),
        "cv": (compute_exact_loo(model).sum(), 0.5),
    }
    assert [
        name
        for name, (value, tolerance) in expected.items()
        if abs(result[name]["value"] - value) > tolerance
    ] == []
    assert abs(result["loo"]["value"] + 2 * lppd) > 2  # LOO must differ from the in-sample deviance


def test_loo_agrees_with_arviz(compared_pair):
    from arviz_stats.base import array_stats

    model, run, result = compared_pair[0][1], compared_pair[1][1], compared_pair[2].runs[1]
    draws = np.column_stack([run.draws[f"c[{k}]"] for k in range(3)])
    terms = model.compute_pointwise_log_likelihood(draws[:: -(-len(draws) // 4000)]).T
    weights, k = array_stats.psislw(terms)  # it negates its input itself
    assert result.criteria["loo"]["value"] == pytest.approx(
        -2 * special.logsumexp(terms + weights, axis=1).sum(), abs=1e-3
    )
    assert result.pareto_k["max"] == pytest.approx(k.max(), abs=0.02)


def test_differences_have_their_standard_error(compared_pair):
    models, _, result = compared_pair
    differences = compute_exact_loo(models[0]) - compute_exact_loo(models[1])
    loo = result.runs[int(differences.sum() < 0)].criteria["loo"]
    assert (loo["difference"], loo["error"]) == pytest.approx(
        (abs(differences.sum()), differences.std(ddof=1) * 14**0.5), abs=0.4
    )


def test_widening_the_added_prior(compared_pair, regression):
    result, model = compared_pair[2].runs[1].prior_sensitivity, compared_pair[0][1]
    prior = np.diag([4.0, 4.0, 400.0])
    wider = stats.multivariate_normal(
        cov=model.design_matrix @ prior @ model.design_matrix.T + np.diag(model.data["y_error"] ** 2)
    )
    assert (result["parameters"], result["at_least"]) == (["c[2]"], False)
    assert result["change"]["10"] == pytest.approx(
        wider.logpdf(model.data["y"]) - model.compute_log_evidence(), abs=0.02
    )
    assert compared_pair[2].runs[0].prior_sensitivity is None


@pytest.mark.parametrize(
    ("scheme", "sizes"), [("5-fold", [4] * 5), ("Holdout-25", [5]), ("leave-3-out", [3] * 20)]
)
def test_cross_validation_test_set_sizes(scheme, sizes):
    test_sets = generate_test_sets(scheme, 20, np.random.default_rng(0))
    assert [len(set(test_rows)) for test_rows in test_sets] == sizes
    assert scheme != "5-fold" or sorted(np.concatenate(test_sets)) == list(range(20))


@pytest.mark.parametrize("scheme", ["1-fold", "0-fold", "21-fold", "holdout-100", "leave-20-out", "some"])
def test_impossible_splits_are_refused(scheme):
    with pytest.raises(astroinfer.InputError, match="--cv"):
        generate_test_sets(scheme, 20, np.random.default_rng(0))


def test_the_command_prints_one_table_and_refuses_other_data(compared_pair, regression, command):
    for name, run in zip("ab", compared_pair[1], strict=True):
        save_run(run, f"{name}.nc")
    output = command("compare", "a.nc", "b.nc", "--nested", "c[2]=0", "--plots", "p").out
    assert all(text in output for text in ("ln Z", "ΔLOO", "ΔBIC", "Savage-Dickey", "wider", "predicts"))
    assert (
        command("compare", "a.nc", "b.nc", "--json").json["best"]
        == f"{'ab'[compared_pair[2].runs[1].probability > 0.5]}.nc"
    )
    save_run(regression(1, seed=5).fit(), "other.nc")
    save_run(replace(compared_pair[1][0], doubt="Not converged: stuck."), "stuck.nc")
    for name, message in (("other.nc", "columns for y differ"), ("stuck.nc", "stuck"), ("a.nc", "twice")):
        result = command("compare", "a.nc", name)
        assert result.status == 2 and message in result.err


def test_a_hierarchys_term_is_a_new_object():
    data = {"x": np.array([0.3, -1.2, 2.5, 0.9]), "x_error": np.array([0.1, 1.0, 2.0, 0.5])}
    fitted = astroinfer.api.comparing.load_fitted_model(astroinfer.fit("gaussian", data, seed=1), None)
    draws = fitted.get_thinned_draws(50)
    expected = stats.norm.logpdf(
        data["x"], draws["mu"][:, None], np.hypot(draws["sigma"][:, None], data["x_error"])
    )
    np.testing.assert_allclose(next(iterate_term_blocks(fitted.posterior, draws)), expected, atol=1e-6)


@pytest.mark.slow
def test_each_term_carries_the_selections_normaliser(tmp_path):
    data, runs = {"y": np.array([0.2, 0.5, 1.4, 0.9]), "y_error": np.ones(4)}, []
    files = [tmp_path / "cut.py", tmp_path / "deeper.py"]
    for file, low in zip(files, ("0.0", "-1.0"), strict=True):
        file.write_text(SELECTION_MODEL_SOURCE.replace("LOW", low))
        runs.append(astroinfer.fit(file, data, seed=1))
    fitted = astroinfer.api.comparing.load_fitted_model(runs[0], files[0])
    mu = fitted.get_thinned_draws(50)["mu"][:, None]
    expected = stats.truncnorm.logpdf(data["y"], -mu, 12 - mu, mu)
    np.testing.assert_allclose(
        next(iterate_term_blocks(fitted.posterior, fitted.get_thinned_draws(50))), expected, atol=1e-3
    )
    with pytest.raises(astroinfer.InputError, match="selections differ"):
        astroinfer.compare(runs, model=files)


def correlated_outcome(params, data):
    import jax.numpy as jnp

    correlation = jnp.exp(-jnp.abs(data["t"][:, None] - data["t"]) / 2)
    return Correlated(params["mu"], correlation + 0.1 * jnp.eye(len(correlation)))


class CorrelatedNoisePlugin:
    MODEL = Model("correlated_noise", "", (Role("t"), Role("y")))

    @hookimpl
    def astroinfer_models(self):
        return [self.MODEL]

    @hookimpl
    def astroinfer_priors(self):
        return [Parameter("mu", "Normal(0, 2)")]

    @hookimpl
    def astroinfer_likelihood(self, problem):
        return Likelihood(correlated_outcome, "y", problem.data.columns)


def test_correlated_terms_are_conditional_on_the_rest():
    from astroinfer.api.setup import load_registry
    from astroinfer.comparison.criteria import compute_predictive_criteria
    from astroinfer.comparison.evidence import estimate_run_evidence

    rng, t = np.random.default_rng(0), np.arange(9.0)
    covariance = 4 + np.exp(-np.abs(t[:, None] - t) / 2) + 0.1 * np.eye(9)
    y = rng.multivariate_normal(0 * t, covariance)
    plugins = Registry(
        (*load_registry().plugins, Plugin.from_implementation("test", CorrelatedNoisePlugin()))
    )
    run = run_inference(plugins, Problem(CorrelatedNoisePlugin.MODEL, Dataset({"t": t, "y": y}), {}), seed=1)
    fitted = FittedModel.from_run("run", run, plugins)

    def compute_log_evidence(rows):
        return stats.multivariate_normal(cov=covariance[rows][:, rows]).logpdf(y[rows])

    expected = -2 * np.array([compute_log_evidence(t >= 0) - compute_log_evidence(t != i) for i in t])
    assert estimate_run_evidence(fitted, rng).value == pytest.approx(compute_log_evidence(t >= 0), abs=0.02)
    np.testing.assert_allclose(compute_predictive_criteria(fitted)[0]["loo"].terms, expected, atol=0.1)
    np.testing.assert_allclose(
        cross_validate(fitted, generate_test_sets("loo", 9, rng), rng, print).terms, expected, atol=0.1
    )
