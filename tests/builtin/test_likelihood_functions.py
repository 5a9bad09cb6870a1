"""Log-likelihood functions of the whole data set, and the search of their modes."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import astroinfer
from astroinfer.builtin.code_hash import hash_definitions

RNG = np.random.default_rng(0)
COVARIANCE = np.eye(30) + 0.5
Y = RNG.multivariate_normal(np.full(30, 2.0), COVARIANCE)
PRIORS = {"mu": "Normal(0, 5)"}


def compute_numpy_likelihood(mu, y, covariance):
    return stats.multivariate_normal(np.full(len(y), mu), covariance).logpdf(y)


def compute_jax_terms(mu, y):
    return -((y - mu) ** 2 + jnp.log(2 * jnp.pi)) / 2


def test_numpy_function_with_a_covariance_matrix():
    model = SimpleNamespace(
        log_likelihood=compute_numpy_likelihood, priors=PRIORS, derived=lambda mu: {"flux": np.exp(mu)}
    )
    run = astroinfer.fit(model, {"y": Y, "covariance": COVARIANCE}, seed=1)
    weights = np.linalg.inv(COVARIANCE).sum(axis=0)
    precision = weights.sum() + 1 / 25
    assert run.converged and "write the model as numpyro_model" in run.model_check.reason
    assert run.draws["mu"].mean() == pytest.approx(weights @ Y / precision, abs=0.07)
    assert run.draws["mu"].std() == pytest.approx(precision**-0.5, rel=0.07)
    np.testing.assert_allclose(run.draws["flux"], np.exp(run.draws["mu"]))
    for command in (astroinfer.check, astroinfer.plan):
        with pytest.raises(astroinfer.InputError, match="write the model as numpyro_model"):
            command(run, model=model)


@pytest.mark.slow
def test_criteria_need_a_vector_of_terms():
    def compute_total(mu, y):
        return float(np.sum(stats.norm(mu).logpdf(y)))

    models = [compute_jax_terms, compute_total]
    runs = [astroinfer.fit(model, {"y": Y}, priors=PRIORS, seed=1) for model in models]
    comparison = astroinfer.compare(*runs, model=models).to_dict()
    expected = stats.multivariate_normal(np.zeros(30), np.eye(30) + 25).logpdf(Y)
    assert [row["log_evidence"]["value"] for row in comparison["runs"]] == pytest.approx(
        [expected] * 2, abs=0.02
    )
    assert "return a vector from log_likelihood" in " ".join(comparison["notes"])
    other = astroinfer.fit(compute_jax_terms, {"y": Y}, priors={"mu": "Normal(0, 1)"}, seed=1)
    criteria = astroinfer.compare(runs[0], other, model=compute_jax_terms).to_dict()["runs"][0]["criteria"]
    assert criteria["waic2"]["penalty"] == pytest.approx(Y.var(), rel=0.15)
    chains = astroinfer.fit(compute_total, {"y": Y}, priors=PRIORS, sampler="metropolis", ess=100, seed=1)
    assert chains.draws["mu"].mean() == pytest.approx(Y.mean(), abs=0.05)


def compute_sinusoid_terms(period, a, b, jitter, t, y):
    phase = 2 * jnp.pi * t / period
    return -(((y - a * jnp.sin(phase) - b * jnp.cos(phase)) / jitter) ** 2) / 2 - jnp.log(jitter)


@pytest.mark.parametrize("amplitude", [1.0, pytest.param(0.0, marks=pytest.mark.slow)])
def test_period_is_searched_globally(amplitude):
    rng = np.random.default_rng(1)
    t = rng.uniform(-300, 300, 50)
    y = amplitude * np.sin(2 * np.pi * t / 0.7312 + 2) + 0.3 * rng.normal(size=50)
    priors = {
        "period": "LogUniform(0.3, 50)",
        "a": "Normal(0, 2)",
        "b": "Normal(0, 2)",
        "jitter": "HalfNormal(2)",
    }
    run = astroinfer.fit(compute_sinusoid_terms, {"t": t, "y": y}, priors=priors, seed=1)
    if amplitude:
        assert run.converged and np.abs(run.draws["period"] - 0.7312).max() < 1e-3
    else:
        assert "many comparable peaks in period" in run.doubt


def test_ridge_is_named():
    def compute_terms(a, b, y):
        return -((y - a + 2 * b) ** 2) / 2

    run = astroinfer.fit(compute_terms, {"y": Y}, priors={"a": "Normal(0, 50)", "b": "Normal(0, 50)"}, seed=1)
    assert "only a − 2 b is constrained" in " ".join(run.notes)
    assert run.converged and run.draws["b"].std() == pytest.approx(50 / 5**0.5, rel=0.07)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda mu, y: y[:, None] - mu * y, r"returned shape \(30, 30\)"),
        (lambda mu, z: mu * z, "no entry for the model's argument 'z'|no column for 'z'"),
        (lambda mu, y: np.log(-np.abs(y - mu)), "is NaN for row 1 at mu"),
        (lambda mu, y: {}[mu], r"line \d+: log_likelihood raised KeyError"),
    ],
)
def test_faults_stop_the_fit(function, message):
    with pytest.raises(astroinfer.InputError, match=message):
        astroinfer.fit(function, {"y": Y}, priors=PRIORS, seed=1)


def test_hash_follows_the_values_that_a_function_uses():
    def hash_cell(source):
        namespace = {"np": np}
        exec(f"{source}\ndef model(x):\n    return helper(x) * PIVOT[0]", namespace)
        return hash_definitions({"log_likelihood": namespace["model"]})

    original = hash_cell("PIVOT = np.ones(2)\nhelper = lambda x: x + 1")
    assert original == hash_cell("unused = 3\n\nPIVOT = np.ones(2)\nhelper = lambda x: x + 1")
    assert original != hash_cell("PIVOT = np.zeros(2)\nhelper = lambda x: x + 1")
    assert original != hash_cell("PIVOT = np.ones(2)\nhelper = lambda x: x + 2")
