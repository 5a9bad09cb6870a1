"""Every sampler against posteriors known in closed form or by quadrature."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
from scipy import stats

import astroinfer
from astroinfer.api import setup
from astroinfer.inference.importance.psis import smooth_log_weights
from astroinfer.inference.mcmc import adaptive_chains, metropolis
from astroinfer.inference.pipeline import run_inference
from astroinfer.registry.discovery import Plugin, Registry
from astroinfer.sdk import Sampler, hookimpl

EXACT_SAMPLERS = ("auto", "nuts", "hmc", "metropolis", "gibbs", "emcee", "smc")
CORRECTED_SAMPLERS = ("laplace", "vi", "vi-meanfield")
PRIORS = {"mu": "Normal(0, 10)", "sigma": "HalfNormal(5)"}
ERROR_RANGES = {"tiny": (0.1, 0.1), "mixed": (0.1, 10), "huge": (10, 10)}  # in units of sigma


@cache
def simulate_measurements(errors, n=200):
    rng = np.random.default_rng(3)
    error = np.exp(rng.uniform(*np.log(ERROR_RANGES[errors]), n))
    return {"x": rng.normal(rng.normal(1, 1, n), error), "x_error": error}


@cache
def compute_grid_posterior(errors, n=200):
    """The exact posterior of `gaussian`: the axes, and the probability on their grid."""
    data = simulate_measurements(errors, n)
    half_width = 6 if n < 1000 else 0.15
    axes = {
        "mu": np.linspace(1 - half_width, 1 + half_width, 601),
        "sigma": np.linspace(max(1 - half_width, 0.005), 1 + half_width, 701),
    }
    weights = 1 / (axes["sigma"][:, None] ** 2 + data["x_error"] ** 2)
    mu, sums = axes["mu"][:, None], [weights @ data["x"] ** k for k in range(3)]
    log_values = (np.log(weights).sum(axis=1) - sums[2] + 2 * mu * sums[1] - mu**2 * sums[0]) / 2
    log_values += stats.norm.logpdf(mu, 0, 10) + stats.halfnorm.logpdf(axes["sigma"], scale=5)
    return axes, np.exp(log_values - np.logaddexp.reduce(log_values, axis=None))


def compute_max_error(run, axes, probability):
    """The largest error of a mean, a median or a width, in standard deviations."""
    errors = []
    for j, (name, axis) in enumerate(axes.items()):
        marginal = probability.sum(axis=1 - j) if probability.ndim == 2 else probability
        mean, draws = marginal @ axis, run.draws[name]
        sd = np.sqrt(marginal @ (axis - mean) ** 2)
        median = np.interp(0.5, marginal.cumsum() - marginal / 2, axis)
        errors += [(draws.mean() - mean) / sd, (np.median(draws) - median) / sd, draws.std() / sd - 1]
    return np.abs(errors).max()


@pytest.mark.parametrize("errors", ERROR_RANGES)
@pytest.mark.parametrize("sampler", EXACT_SAMPLERS)
def test_exact_methods_match_quadrature(sampler, errors):
    run = astroinfer.fit("gaussian", simulate_measurements(errors), priors=PRIORS, sampler=sampler, seed=1)
    assert run.converged
    assert compute_max_error(run, *compute_grid_posterior(errors)) < 0.15


@pytest.mark.parametrize("sampler", CORRECTED_SAMPLERS)
def test_corrected_approximations_match_quadrature(sampler):
    run = astroinfer.fit("gaussian", simulate_measurements("mixed"), priors=PRIORS, sampler=sampler, seed=1)
    assert run.converged and run.details["pareto_k"] < 0.7
    assert compute_max_error(run, *compute_grid_posterior("mixed")) < 0.15


@pytest.mark.parametrize("sampler", ["subsample", "vi", "auto"])
def test_large_data_sets_match_quadrature(sampler):
    run = astroinfer.fit(
        "gaussian", simulate_measurements("mixed", 8000), priors=PRIORS, sampler=sampler, seed=1
    )
    assert run.converged
    assert compute_max_error(run, *compute_grid_posterior("mixed", 8000)) < 0.15
    expected_note = {"subsample": "bias is estimated", "vi": "minibatches", "auto": "auto chose laplace"}[
        sampler
    ]
    assert expected_note in " ".join(run.notes)


@pytest.mark.parametrize("sampler", [name for name in EXACT_SAMPLERS + CORRECTED_SAMPLERS if name != "gibbs"])
def test_coin_matches_its_beta_posterior(sampler):
    run = astroinfer.fit("coin", {"heads": [2.0], "tosses": [12.0]}, sampler=sampler, seed=2)
    p = (np.arange(2000) + 0.5) / 2000
    assert run.converged
    assert compute_max_error(run, {"p": p}, stats.beta.pdf(p, 3, 11) / 2000) < 0.15
    if "elbo" in run.details:  # ln Z is -ln 13, and this posterior is close to a Gaussian in logit p
        assert -0.1 < run.details["elbo"] + np.log(13) < 3 * run.details["elbo_error"]


@dataclass(frozen=True)
class KernelWithoutHastingsRatio(metropolis.MetropolisKernel):
    """A deliberately incorrect kernel that omits the Hastings ratio."""

    def step(self, context, key, state):
        import jax

        keys = jax.random.split(key)
        proposed_state = self.init_state(context, metropolis.draw_proposal(context, keys[0], state.z)[0], ())
        state, probability = metropolis.accept_or_reject(
            keys[1], proposed_state.log_density - state.log_density, proposed_state, state
        )
        return state, adaptive_chains.TransitionInfo(probability[None])


def test_a_wrong_kernel_is_rejected(monkeypatch):
    monkeypatch.setattr(
        KernelWithoutHastingsRatio, "__module__", "pytest"
    )  # traced programs are keyed on a package's source

    class BiasedSamplerPlugin:
        @hookimpl
        def astroinfer_samplers(self):
            return [
                Sampler(
                    "wrong",
                    lambda *arguments: adaptive_chains.run_chains(
                        "wrong", KernelWithoutHastingsRatio(), *arguments
                    ),
                )
            ]

    plugins = Registry(
        (*setup.load_registry().plugins, Plugin.from_implementation("wrong", BiasedSamplerPlugin()))
    )
    problem = setup.build_problem(
        plugins, "gaussian", [simulate_measurements("mixed")], setup.load_settings(None, priors=PRIORS)
    )
    assert (
        compute_max_error(
            run_inference(plugins, problem, seed=1, sampler="wrong", budget=0.05),
            *compute_grid_posterior("mixed"),
        )
        > 0.15
    )


@pytest.mark.parametrize("errors", ["mixed", "huge"])
@pytest.mark.parametrize("sampler", ["map", "anneal", "em"])
def test_point_estimates_maximise_the_marginal_posterior(sampler, errors):
    run = astroinfer.fit("gaussian", simulate_measurements(errors), priors=PRIORS, sampler=sampler, seed=1)
    axes, probability = compute_grid_posterior(errors)
    peak = np.unravel_index(probability.argmax(), probability.shape)
    assert run.converged and run.point and "point estimate" in repr(run)
    for (name, axis), index in zip(axes.items(), peak, strict=True):
        assert run.summary()["parameters"][name]["median"] == pytest.approx(axis[index], abs=0.03)
        assert run.summary()["parameters"][name]["sd"] is None


BIMODAL_MODEL = """
import numpyro.distributions as dist
observed = "y"
priors = {"a": "Normal(1, 2)"}
def measurement(a):
    return dist.Normal(a**2, 0.3)
"""


def test_smc_recovers_mode_weights(tmp_path):
    (model := tmp_path / "square.py").write_text(BIMODAL_MODEL)
    run = astroinfer.fit(model, {"y": [4.0]}, sampler="smc", seed=1)
    a = np.linspace(-4, 4, 4001)
    exact = stats.norm.pdf(a, 1, 2) * stats.norm.pdf(4, a**2, 0.3)
    assert run.converged and len(run.details["modes"]) == 2
    assert run.details["modes"][0]["weight"] == pytest.approx(exact[a > 0].sum() / exact.sum(), abs=0.02)


@pytest.mark.slow
def test_failed_approximation_is_unconverged_and_auto_falls_back():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 2, 200)
    line = {"x": x, "y": rng.normal(x, 0.1)}
    run = astroinfer.fit("polynomial", line, degree=3, outliers=False, sampler="vi-meanfield", seed=1)
    assert "fails its check" in run.doubt
    heavy_tailed = {"x": np.linspace(0, 1, 1000), "y": rng.standard_t(30, 1000)}  # outliers, or only scatter?
    run = astroinfer.fit("polynomial", heavy_tailed, degree=0, seed=1, ess=200)
    assert run.converged and run.sampler == "nuts" and "laplace failed its check" in " ".join(run.notes)


@pytest.mark.parametrize(
    ("model", "sampler", "reason"),
    [
        ("coin", "gibbs", "true value"),
        ("coin", "em", "true value"),
        ("gaussian", "subsample", "4096 rows"),
        ("mixture", "nuts", "varies"),
    ],
)
def test_unsupported_sampler_raises_with_reason(model, sampler, reason):
    with pytest.raises(astroinfer.InputError, match=f"does not suit {model}.*{reason}"):
        astroinfer.fit(model, {"x": [0.0, 1.0], "x_error": [1.0, 1.0]}, sampler=sampler)


@pytest.mark.parametrize("width", [0.5, 1.5, 3])
def test_smoothing_matches_arviz(width):
    from arviz_stats.base import array_stats

    log_values = width * np.random.default_rng(0).normal(size=2000)
    expected, k = array_stats.psislw(-log_values, r_eff=1)  # it negates its input
    assert smooth_log_weights(log_values)[1] == pytest.approx(k, abs=1e-6)
    np.testing.assert_allclose(smooth_log_weights(log_values)[0], expected, atol=1e-6)
