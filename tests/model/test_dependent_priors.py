import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import astroinfer
from astroinfer.api import setup
from astroinfer.errors import InputError
from astroinfer.model.dependent_priors import Tie, compute_log_coupling
from astroinfer.model.parameters import Parameter, resolve, sample_free_parameters

DECLARED = [
    Parameter("a", "Normal(0, 1)", "m"),
    Parameter("b[0]", "Normal(0, 2)", "m", bounds=(0, np.inf)),
    Parameter("b[1]", "Normal(0, 2)", "m", bounds=(0, np.inf)),
    Parameter("time", "Normal(0, 1)", "s"),
    Parameter("area"),
]
JOINT = "MultivariateNormal([0, 0], [[1, 1.2], [1.2, 4]])"
X = np.linspace(-1, 2, 8)
Y = 0.3 + 0.4 * X + 0.5 * np.random.default_rng(0).normal(size=8)
LINE = {"x": X, "y": Y}
SETTINGS = {"outliers": False, "seed": 1, "ess": 2000, "progress": False}


def resolve_by_name(priors):
    return {p.name: p for p in resolve(DECLARED, priors, allow_dependent=True)}


def solve_linear_model(design, mean, covariance, y=Y):
    """Return the posterior mean and covariance, and ln Z, for noise of 0.5."""
    predictive = design @ covariance @ design.T + 0.25 * np.eye(len(y))
    gain = covariance @ design.T @ np.linalg.inv(predictive)
    log_evidence = stats.multivariate_normal(design @ mean, predictive).logpdf(y)
    return mean + gain @ (y - design @ mean), covariance - gain @ design @ covariance, log_evidence


def test_ties_follow_chains_and_share_bounds():
    parameters = resolve_by_name({"b[1]": "b[0]", "b[0]": "a"})
    assert parameters["b[1]"].prior == parameters["b[0]"].prior == Tie("a")
    assert parameters["a"].prior.low == 0
    assert resolve_by_name({"b": "a", "a": 2})["b[1]"].prior == 2
    parameters = resolve_by_name({"b": "b[1]"})
    assert parameters["b[0]"].prior == Tie("b[1]")
    assert parameters["b[1]"].free


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"a": "b[0]", "b[0]": "a"}, "form a cycle"),
        ({"a": "a"}, "form a cycle"),
        ({"a": "b[2]"}, "Unknown parameter"),
        ({"a": "area"}, "is derived"),
        ({"a": "time"}, "ties m to s"),
        ({("a", "c"): JOINT}, "Unknown parameter 'c'"),
        ({("a", "b"): JOINT}, "with its index"),
        ({("a", "time"): JOINT, "a": 1}, "both a joint prior"),
        ({("a", "time"): "Normal(0, 1)"}, "MultivariateNormal"),
        ({"a": JOINT}, "two or more"),
        ({"a,time,b[0]": JOINT}, "3 means"),
        ({"a,time": "MultivariateNormal([0, 0], [[1, 2], [2, 1]])"}, "positive definite"),
        ({"a,time": "MultivariateNormal([0, 0], [[1, 0.5], [0, 1]])"}, "symmetric"),
        ({"a,time": "MultivariateNormal([0, 0], open('x'))"}, "Write a joint prior"),
        ({"a,b[0]": "MultivariateNormal([0, -9], [[1, 0], [0, 1]])"}, "of its probability"),
    ],
)
def test_invalid_dependent_priors_are_refused(priors, message):
    with pytest.raises(InputError, match=message):
        resolve_by_name(priors)


def test_rounded_means_are_refused():
    with jax.enable_x64(False):
        prior = dist.MultivariateNormal(np.array([3.3, 2458010.2]), 1e-4 * np.eye(2))
    with pytest.raises(InputError, match="float32"):
        resolve_by_name({("a", "time"): prior})


def test_truncated_joint_prior_is_normalised_and_sampled():
    parameters = resolve_by_name({("b[0]", "b[1]"): JOINT})
    first, second = parameters["b[0]"], parameters["b[1]"]
    mass, x = 0.25 + np.arcsin(0.6) / (2 * np.pi), np.array([[0.2, 3.0], [1.5, 0.1]])
    log_density = first.prior.log_density(x[:, 0]) + second.prior.log_density(x[:, 1])
    log_density += compute_log_coupling(first.joint.pack_numbers(), x)
    expected = stats.multivariate_normal(cov=[[1, 1.2], [1.2, 4]]).logpdf(x) - np.log(mass)
    np.testing.assert_allclose(log_density, expected, atol=1e-4)

    rng = np.random.default_rng(0)
    draws = sample_free_parameters([first, second], rng, 20_000)
    assert draws["b[0]"].mean() == pytest.approx(1.6 / (2 * np.sqrt(2 * np.pi) * mass), abs=0.015)
    conditional = sample_free_parameters([first, second], rng, 20_000, {"b[0]": 1.0})["b[1]"]
    assert stats.kstest(conditional, stats.truncnorm(-0.75, np.inf, 1.2, 1.6).cdf).pvalue > 0.001


def test_tie_matches_the_closed_form(tmp_path):
    priors = {"c[1]": "c[0]", "c[0]": "Normal(0, 1)", "scatter": 0.5}
    astroinfer.fit("polynomial", LINE, priors=priors, output=tmp_path / "run.nc", **SETTINGS)
    run = astroinfer.load(tmp_path / "run.nc")
    mean, covariance, log_evidence = solve_linear_model(1 + X[:, None], np.zeros(1), np.eye(1))
    assert run.priors == priors
    assert run.summary().parameters["c[1]"]["prior"] == "c[0]"
    np.testing.assert_array_equal(run.draws["c[0]"], run.draws["c[1]"])
    assert run.draws["c[1]"].mean() == pytest.approx(mean[0], abs=0.1 * covariance[0, 0] ** 0.5)
    assert astroinfer.evidence(run, seed=1).log_evidence["value"] == pytest.approx(log_evidence, abs=0.05)
    truth = astroinfer.simulate("polynomial", like=LINE, priors=run.priors, outliers=False, seed=1).parameters
    assert truth["c[0]"] == truth["c[1]"]


def test_joint_prior_matches_the_closed_form(tmp_path):
    mean, covariance = np.array([0.5, 0.25]), np.array([[0.0625, -0.109375], [-0.109375, 0.25]])
    priors = {("c[0]", "c[1]"): dist.MultivariateNormal(mean, covariance), "scatter": 0.5}
    astroinfer.fit("polynomial", LINE, priors=priors, output=tmp_path / "run.nc", **SETTINGS)
    run, design = astroinfer.load(tmp_path / "run.nc"), np.vander(X, 2, increasing=True)
    expected_mean, expected_covariance, log_evidence = solve_linear_model(design, mean, covariance)
    draws = np.array([run.draws["c[0]"], run.draws["c[1]"]])
    np.testing.assert_allclose(draws.mean(axis=1), expected_mean, atol=0.015)
    np.testing.assert_allclose(np.cov(draws), expected_covariance, rtol=0.15)
    assert astroinfer.evidence(run, seed=1).log_evidence["value"] == pytest.approx(log_evidence, abs=0.05)
    assert abs(solve_linear_model(design, mean, np.diag(np.diag(covariance)))[2] - log_evidence) > 0.2
    updated = astroinfer.update(run, {"x": [0.5], "y": [0.4]}, seed=1, progress=False)
    assert updated.priors == run.priors


def test_zero_inflated_prior_matches_the_closed_form():
    y = 0.5 * Y
    mean, covariance, log_slab = solve_linear_model(np.ones((8, 1)), np.zeros(1), np.eye(1), y)
    log_slab += np.log(2 * 0.7) + stats.norm.logcdf(mean[0] / covariance[0, 0] ** 0.5)
    log_null = np.log(0.3) + stats.norm.logpdf(y, scale=0.5).sum()
    log_evidence = np.logaddexp(log_null, log_slab)
    priors = {"c[0]": "HalfNormal(1, null=0.3)", "c[1]": 0, "scatter": 0.5}
    run = astroinfer.fit("polynomial", {"x": X, "y": y}, priors=priors, **SETTINGS)
    assert run.converged
    assert np.mean(run.draws["c[0]"] == 0) == pytest.approx(np.exp(log_null - log_evidence), abs=0.035)
    assert astroinfer.evidence(run, seed=1).log_evidence["value"] == pytest.approx(log_evidence, abs=0.05)


def test_a_kernel_without_dependent_priors_refuses_them(monkeypatch):
    registry = setup.load_registry()
    problem = setup.build_problem(
        registry, "polynomial", [LINE], setup.load_settings(None, priors={"c[1]": "c[0]"})
    )
    monkeypatch.setattr(type(registry), "find_kernel", lambda *_: object())
    with pytest.raises(InputError, match="the sampler of polynomial does not support"):
        registry.resolve_priors(problem)
