"""Optional declarations of a model file, each tested against an independent result."""

import numpy as np
import pytest
from scipy import stats

import astroinfer
from astroinfer.api import setup
from astroinfer.inference.generic_kernel import assemble_posterior
from astroinfer.model.predictive import compute_pointwise_log_likelihood

POPULATION = """
priors = {"mu": "Normal(0, 5)", "sigma": 1.0}
def population(mu, sigma):
    return dist.Normal(mu, sigma)
"""
MEASUREMENT = """
observed = "x"
def measurement(x_true, x_error):
    return dist.Normal(x_true, x_error)
"""
RNG = np.random.default_rng(0)
ERROR = RNG.uniform(0.3, 1.5, 30)
DATA = {"x": RNG.normal(1, np.hypot(1, ERROR)), "x_error": ERROR}


def matches_closed_form(run):
    weights = 1 / (1 + ERROR**2)
    sd = (weights.sum() + 1 / 25) ** -0.5
    statistics = run.summary().parameters["mu"]
    return (
        run.converged
        and abs(statistics["mean"] - weights @ DATA["x"] * sd**2) < 0.15 * sd
        and abs(statistics["sd"] / sd - 1) < 0.1
    )


@pytest.mark.parametrize(("prior_mean", "is_correct"), [("mu", True), ("0", False)])
@pytest.mark.slow
def test_gibbs_draws_from_a_declared_conditional(write_model, prior_mean, is_correct):
    conditional = f"""
def conditional(mu, sigma, x, x_error):
    variance = 1 / (1 / sigma**2 + 1 / x_error**2)
    return dist.Normal(variance * ({prior_mean} / sigma**2 + x / x_error**2), variance**0.5)
"""
    run = astroinfer.fit(
        write_model(POPULATION + MEASUREMENT + conditional), DATA, sampler="gibbs", seed=1, budget=0.2
    )
    assert matches_closed_form(run) == is_correct


def test_scipy_distributions(write_model):
    text = "from scipy import stats\ntraceable = False\nobserved = 'x'\npriors = {'mu': 'Normal(0, 5)'}\n"
    text += "def measurement(mu, x_error):\n    return stats.norm(mu, (1 + x_error**2) ** 0.5)\n"
    assert matches_closed_form(astroinfer.fit(write_model(text), DATA, seed=1))


def test_population_only_model_fits_stored_runs(write_model):
    interim_run = astroinfer.fit("gaussian", DATA, priors={"mu": "Normal(0, 0.01)", "sigma": 3}, seed=1)
    assert matches_closed_form(
        astroinfer.population(write_model('true = "x_true"' + POPULATION), interim_run, seed=1)
    )


def test_two_dimensional_selection_matches_truncated_normal(write_model):
    model = write_model("""
        observed = ["x", "y"]
        priors = {"mu": "Normal(0, 5)"}
        limits = {"x": (0, 4), "y": (-1, 3)}
        def measurement(mu):
            return [dist.Normal(mu, 1), dist.Normal(2 * mu, 1.5)]
    """)
    data, plugins = {"x": np.array([0.3, 2.0]), "y": np.array([-0.5, 1.0])}, setup.load_registry(model)
    posterior, _ = assemble_posterior(
        plugins, setup.build_problem(plugins, model, [data], setup.load_settings(None))
    )
    exact = stats.truncnorm.logpdf(data["x"], -0.4, 3.6, 0.4) + stats.truncnorm.logpdf(
        data["y"], -1.2, 2.2 / 1.5, 0.8, 1.5
    )
    np.testing.assert_allclose(
        compute_pointwise_log_likelihood(posterior, {"mu": np.array([0.4])})[0], exact, atol=1e-5
    )
