"""Stochastic-likelihood samplers, on an exponential truncated to (0, 1), which has a closed form."""

from dataclasses import dataclass

import numpy as np
import pytest

import astroinfer
from astroinfer.inference.convergence import StoppingCriteria
from astroinfer.inference.mcmc import likelihood_estimators, pseudo_marginal
from astroinfer.inference.optimize import secant
from astroinfer.inference.target import Target
from astroinfer.model.hierarchical.selection import Drawn, Integral, Normalised, nodes
from astroinfer.model.hierarchical.selection_quadrature import Condenser
from astroinfer.model.parameters import Parameter, resolve
from astroinfer.model.posterior import Posterior
from astroinfer.sdk import Likelihood

OBJECT_COUNT = 64
OBSERVATIONS = -np.log1p(np.expm1(-2.0) * (np.arange(OBJECT_COUNT) + 0.5) / OBJECT_COUNT) / 2
RATES = np.linspace(0.001, 8, 4000)


def compute_exact_log_likelihood(rate):
    return -rate * OBSERVATIONS.sum() - OBJECT_COUNT * np.log(-np.expm1(-rate) / rate)


WEIGHTS = np.exp(
    compute_exact_log_likelihood(RATES) - np.logaddexp.reduce(compute_exact_log_likelihood(RATES))
)
MEAN = WEIGHTS @ RATES
SD = np.sqrt(WEIGHTS @ (RATES - MEAN) ** 2)


@dataclass(frozen=True)
class ExponentialModel:
    def log_density(self, params, data, points):
        return -params["rate"] * points[0]

    def log_normalisers(self, params, data, log_integrals):
        return log_integrals[0]

    def terms(self, params, data, observed, log_normalisers):
        return -params["rate"] * observed - log_normalisers


def create_object_sampler(params, rng):
    rate = params["rate"]
    return lambda n: Drawn(-np.log1p(np.expm1(-rate) * rng.uniform(size=(1, n))) / rate, np.ones(n))


@pytest.fixture(scope="module")
def target():
    """A target with deliberately biased quadrature, which the stochastic samplers must not depend on."""
    biased_nodes = nodes([(np.linspace(0, 1.06, 50)[None], np.full(50, 0.02))], OBJECT_COUNT)
    integral = Integral(
        lambda level: biased_nodes, 1, "", lambda params, rng: OBSERVATIONS, create_object_sampler
    )
    likelihood = Likelihood(
        Normalised(ExponentialModel()), "x", {"x": OBSERVATIONS}, biased_nodes, integral=integral
    )
    posterior = Posterior.of(resolve([Parameter("rate", "Uniform(0, 8)")], {}), likelihood)
    return Target(posterior, secant.search_modes(posterior, np.random.default_rng(0)).modes[0])


def create_criteria(ess):
    return StoppingCriteria(ess, lambda values: {"rate": values[..., 0]})


def test_poisson_estimator_is_unbiased_and_plug_in_estimator_is_biased(target):
    posterior, rng = target.posterior, np.random.default_rng(1)
    estimator = likelihood_estimators.create_estimator(target, rng, True)
    mode = posterior.values(target.mode.position)[0]
    z = posterior.coordinates({"rate": mode + 1.0})
    prior = posterior.evaluate(z[None]).prior_terms.sum()
    exact = prior + compute_exact_log_likelihood(mode + 1.0) + OBJECT_COUNT * np.log(-np.expm1(-mode) / mode)

    def compute_bias_z_score(function):
        program = target.program(function, z, estimator.draw_auxiliary(estimator.unit_count, 4))
        log_magnitudes, signs = np.transpose(
            [program(z, estimator.draw_auxiliary(estimator.unit_count, 4)) for _ in range(4000)]
        )
        result = signs * np.exp(log_magnitudes - exact)
        return (result.mean() - 1) / result.std() * np.sqrt(len(result))

    assert (
        abs(compute_bias_z_score(likelihood_estimators._compute_poisson_estimate)) < 3
        and compute_bias_z_score(likelihood_estimators._compute_plug_in_estimate) > 10
    )


@pytest.mark.slow
def test_the_pseudo_marginal_chain_is_exact(target):
    result = pseudo_marginal.sample_pseudo_marginal(target, create_criteria(1500), np.random.default_rng(0))
    assert not result.failure_reason and result.details["log_variance"] < pseudo_marginal.MAX_VARIANCE
    assert (result.values.mean(), result.values.std()) == pytest.approx((MEAN, SD), abs=0.09 * SD)
    assert abs(target.posterior.values(target.mode.position)[0] - MEAN) > 0.2 * SD


@pytest.mark.slow
def test_noisy_chain_bias_decreases_with_sample_size(target):
    small, large = (
        pseudo_marginal.sample_noisy(target, create_criteria(1000), np.random.default_rng(0), n)
        for n in (64, 1024)
    )
    assert small.values.std() / SD > 1.1 and large.values.std() / SD == pytest.approx(1, abs=0.06)
    assert "bias" in small.failure_reason and not large.failure_reason and large.details["approximate"]
    assert small.details["bias"]["rate"]["sd"] > 3 * abs(large.details["bias"]["rate"]["sd"])


def test_negative_draws_cancel_positive_ones():
    rng = np.random.default_rng(0)
    points = np.concatenate([rng.normal(size=3920), rng.normal(8, 0.1, 80)])
    signs = np.where(np.arange(4000) < 3960, 1.0, -1.0)
    retained = pseudo_marginal._cancel_negative_draws(
        np.column_stack([0 * signs, signs, points]).reshape(4, -1, 3), np.eye(1)
    )
    assert retained.shape == (4, 980, 3) and retained[..., 2].max() < 5


def test_condensed_rule_preserves_integrals():
    points = np.random.default_rng(0).uniform(size=(2, 40_000))
    condenser = Condenser(np.array([0.1, 0.1]))
    for batch in np.split(points, 4, axis=1):
        condenser.add(batch, batch[0] ** 2)
    condensed_points, weights = condenser.rule()
    assert len(weights) == 400 and weights.min() > 0
    assert np.exp(condensed_points[0] * condensed_points[1]) @ weights == pytest.approx(
        np.exp(points.prod(axis=0)) @ points[0] ** 2, rel=1e-5
    )


def test_importance_sampled_latent_integrals_match_closed_form():
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(1, 1.5, 40), "x_error": rng.uniform(0.5, 1.5, 40)}
    run = astroinfer.fit("gaussian", data, sampler="pseudo-marginal", priors={"sigma": 1}, ess=500, seed=1)
    precision = 1 / (1 + data["x_error"] ** 2)
    exact = precision @ data["x"] / precision.sum(), precision.sum() ** -0.5
    assert (run.draws["mu"].mean(), run.draws["mu"].std()) == pytest.approx(exact, abs=0.15 * exact[1])
    with pytest.raises(astroinfer.InputError, match="has neither"):
        astroinfer.case.run("coin", sampler="noisy")


def test_a_poisson_process_gives_the_number_before_selection(tmp_path):
    (tmp_path / "model.py").write_text(
        "import numpyro.distributions as dist\n"
        "observed, priors, limits, total = 'x', {'rate': 'Uniform(0.1, 8)'}, {'x': (0, 1)}, 'number'\n"
        "def measurement(rate):\n    return dist.Exponential(rate)\n"
    )
    run = astroinfer.fit(tmp_path / "model.py", {"x": OBSERVATIONS}, sampler="laplace", seed=1)
    detected_count = run.draws["number"] * -np.expm1(-run.draws["rate"])
    assert (detected_count.mean(), detected_count.std()) == pytest.approx(
        (OBJECT_COUNT, OBJECT_COUNT**0.5), abs=0.8
    )
    assert run.details["selection_integral"]["log_likelihood_error"] < 1e-6
