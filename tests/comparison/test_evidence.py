import numpy as np
import pytest
from scipy import integrate, special, stats

import astroinfer
from astroinfer.api import setup
from astroinfer.inference.generic_kernel import assemble_posterior
from astroinfer.inference.optimize.newton import search_from_prior

BIMODAL_MODEL_SOURCE = """
import numpyro.distributions as dist

priors = {"a": "Normal(0.5, 2)"}
observed = "y"


def measurement(a, y_error):
    return dist.Normal(a**2, y_error)
"""


def evidence_matches(run, expected, method="bridge", **overrides):
    estimate = astroinfer.evidence(run, method=method, **overrides).log_evidence
    return abs(estimate["value"] - expected) < min(0.05, 4 * estimate["error"])


@pytest.mark.parametrize("method", ["bridge", "smc"])
def test_coin(method):
    run = astroinfer.fit("coin", {"heads": np.arange(30) < 4}, priors={"p": "Beta(2, 3)"}, seed=1)
    expected = special.betaln(2 + 4, 3 + 26) - special.betaln(2, 3)
    assert evidence_matches(run, expected, method)
    assert not evidence_matches(run, special.betaln(2 + 4, 3 + 26), method)  # the prior left unnormalised


@pytest.mark.parametrize("method", ["bridge", "smc"])
def test_regression(regression, method):
    assert evidence_matches(regression(2).fit(), regression(2).compute_log_evidence(), method)


@pytest.mark.slow
def test_reported_error_has_nominal_coverage(regression):
    estimate = [astroinfer.evidence(regression(2).fit(seed)).log_evidence for seed in range(50)]
    z_scores = np.array(
        [
            (evidence["value"] - regression(2).compute_log_evidence()) / evidence["error"]
            for evidence in estimate
        ]
    )
    assert 25 <= np.sum(np.abs(z_scores) < 1) <= 42


def test_a_hierarchys_objects_are_integrated_out():
    rng = np.random.default_rng(0)
    error = rng.uniform(0.5, 2, 25)
    x = rng.normal(1, np.hypot(1, error))
    priors = {"mu": "Normal(0, 3)", "sigma": "HalfNormal(2)"}
    run = astroinfer.fit("gaussian", {"x": x, "x_error": error}, priors=priors, seed=1)

    def integrand(sigma):
        marginal = stats.multivariate_normal(cov=9 + np.diag(sigma**2 + error**2))
        return marginal.pdf(x) * stats.halfnorm.pdf(sigma, scale=2)

    assert evidence_matches(run, np.log(integrate.quad(integrand, 0, 10, epsabs=0)[0]))


@pytest.mark.parametrize("method", ["bridge", "smc"])
@pytest.mark.slow
def test_separate_modes_are_summed(tmp_path, method):
    (model := tmp_path / "square.py").write_text(BIMODAL_MODEL_SOURCE)
    run = astroinfer.fit(model, {"y": [4.1, 3.8], "y_error": [0.3, 0.3]}, seed=1)
    a = np.linspace(-4, 4, 40001)
    density = stats.norm.pdf(a, 0.5, 2) * stats.norm.pdf(4.1, a**2, 0.3) * stats.norm.pdf(3.8, a**2, 0.3)
    assert len(run.details["modes"]) == 2
    assert evidence_matches(run, np.log(np.trapezoid(density, a)), method, model=model)
    assert not evidence_matches(run, np.log(np.trapezoid(density[a > 0], a[a > 0])), method, model=model)


def test_savage_dickey_is_the_ratio_of_evidences(regression):
    run = regression(2).fit()
    estimate = astroinfer.savage_dickey(run, {"c[2]": 0})
    assert estimate.log_bayes_factor == pytest.approx(
        regression(1).compute_log_evidence() - regression(2).compute_log_evidence(), abs=0.05
    )
    flat_model = regression(2, (0.5, 0.1, 0.2))
    joint_ratio = astroinfer.savage_dickey(flat_model.fit(), {"c[1]": 0, "c[2]": 0})
    expected = regression(0, (0.5, 0.1, 0.2)).compute_log_evidence() - flat_model.compute_log_evidence()
    assert abs(joint_ratio.log_bayes_factor - expected) < min(0.05, 4 * joint_ratio.error)


def test_savage_dickey_at_a_boundary(regression):
    larger = regression(2).fit(scatter="HalfNormal(0.5)")
    estimate = astroinfer.savage_dickey(larger, {"scatter": 0})
    expected = regression(2).compute_log_evidence() - astroinfer.evidence(larger).log_evidence["value"]
    assert abs(estimate.log_bayes_factor - expected) < min(0.1, 4 * estimate.error + 0.02)


@pytest.mark.slow
def test_savage_dickey_gives_a_valid_upper_bound_in_the_tail():
    run = astroinfer.fit("coin", {"heads": np.arange(60) < 3}, priors={"p": "Uniform(0, 1)"}, seed=1)
    assert astroinfer.savage_dickey(run, {"p": 0}).upper_bound is not None  # the likelihood is zero at p = 0
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(5, 1, 40), "x_error": np.full(40, 0.1)}
    priors = {"mu": "Normal(0, 10)", "sigma": "HalfNormal(10)"}
    run, null = (
        astroinfer.fit("gaussian", data, priors=priors | overrides, seed=1) for overrides in ({}, {"mu": 0})
    )
    estimate = astroinfer.savage_dickey(run, {"mu": 0})
    expected = (
        astroinfer.evidence(null).log_evidence["value"] - astroinfer.evidence(run).log_evidence["value"]
    )
    assert estimate.log_bayes_factor is None
    assert expected < estimate.upper_bound < -2


def test_savage_dickey_checks_the_priors(regression):
    with pytest.raises(astroinfer.InputError, match="not nested"):
        astroinfer.savage_dickey(regression(2).fit(scatter="HalfNormal(0.5)"), {"scatter": -1})
    with pytest.raises(astroinfer.InputError, match="same priors"):
        astroinfer.compare(regression(2).fit(), regression(1).fit(c="Normal(0, 9)"), nested={"c[2]": 0})


def test_the_search_finds_both_modes_on_every_seed(tmp_path):
    (model := tmp_path / "square.py").write_text(BIMODAL_MODEL_SOURCE)
    plugins = setup.load_registry(model)
    data = {"y": [4.1, 3.8], "y_error": [0.3, 0.3]}
    posterior, _ = assemble_posterior(
        plugins, setup.build_problem(plugins, model, [data], setup.load_settings(None))
    )
    assert {len(search_from_prior(posterior, np.random.default_rng(seed)).modes) for seed in range(100)} == {
        2
    }
