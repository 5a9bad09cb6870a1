"""A plugin whose future observations have noise that is correlated with the observed data."""

from dataclasses import replace
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import astroinfer
from astroinfer.api import setup
from astroinfer.registry.discovery import Plugin, Registry
from astroinfer.sdk import Correlated, Design, InputError, Likelihood, Model, Offer, Parameter, Role, hookimpl

TIMES = np.array([0.1, 0.5, 0.7, 3.0, 3.2, 6.0])


def compute_kernel(a, b):
    return 0.9 * np.exp(-np.abs(np.subtract.outer(a, b))) + 0.1 * np.equal.outer(a, b)


def compute_precision(times):
    """Return the level's posterior precision under a flat prior, given data at 0 and at `times`."""
    return np.linalg.inv(compute_kernel([0.0, *times], [0.0, *times])).sum()


def level_outcome(params, data):
    return dist.Normal(params["level"] + 0 * data["y"], 1.0)


def conditional_outcome(params, data):
    return dist.Normal(
        params["level"] + data["correlation"] * (data["observed"] - params["level"]),
        (1 - data["correlation"] ** 2) ** 0.5,
    )


def build_design(problem):
    def offer(table, draws):
        time = table.columns["t"]
        correlation = compute_kernel(time, 0.0)
        return Offer(
            {"correlation": correlation},
            constants={"observed": problem.data.columns["y"][0]},
            cost=1 + time / 100,
            shared_noise=lambda i: compute_kernel(time, time[i]) - correlation * correlation[i],
        )

    return Design((Role("t"),), offer, axis="t", outcome=conditional_outcome)


def install_plugin(monkeypatch, design_hook, outcome=level_outcome, roles="y"):
    hooks = SimpleNamespace(
        astroinfer_models=hookimpl(lambda: [Model("level", "A constant", tuple(map(Role, roles)))]),
        astroinfer_priors=hookimpl(lambda problem: [Parameter("level", "Normal(0, 1000)")]),
        astroinfer_likelihood=hookimpl(lambda problem: Likelihood(outcome, "y", problem.data.columns)),
        astroinfer_design=hookimpl(design_hook),
    )
    plugins = Registry((setup.load_registry().plugins[0], Plugin.from_implementation("level", hooks)))
    monkeypatch.setattr(setup, "load_registry", lambda *_: plugins)


def assert_plan_matches(plan):
    individual_gains = np.log2([compute_precision([time]) for time in TIMES]) / 2
    conditional_gains = np.diff(np.log2([compute_precision(plan.chosen["t"][:n]) for n in range(4)])) / 2
    assert np.all(np.abs(plan.candidates["gain_bits"] - individual_gains) < 3 * plan.candidates["gain_error"])
    assert np.all(np.abs(plan.chosen["gain_bits"] - conditional_gains) < 3 * plan.chosen["gain_error"])
    assert (
        abs(plan.chosen["gain_bits"][2] - np.log2(4 / 3) / 2) > 3 * plan.chosen["gain_error"][2]
    )  # the value for white noise


def test_correlated_likelihood_needs_no_hook(monkeypatch):
    def outcome(params, data):
        lags = jnp.abs(data["t"][:, None] - data["t"])
        return Correlated(params["level"], 0.9 * jnp.exp(-lags) + 0.1 * jnp.eye(len(lags)))

    install_plugin(monkeypatch, lambda problem: None, outcome, "ty")
    run = astroinfer.fit("level", {"t": [0.0], "y": [1.0]}, seed=1, ess=2000)
    assert_plan_matches(astroinfer.plan(run, candidates={"t": TIMES}, count=3))


def test_correlated_noise_and_cost(monkeypatch):
    install_plugin(monkeypatch, build_design)
    run = astroinfer.fit("level", {"y": [1.0]}, seed=1, ess=4000)
    plan = astroinfer.plan(run, candidates={"t": TIMES}, count=3)
    assert_plan_matches(plan)
    assert np.allclose(plan.chosen["gain_per_cost"], plan.chosen["gain_bits"] / (1 + plan.chosen["t"] / 100))
    with pytest.raises(InputError, match="absorb"):
        astroinfer.campaign("level", {"y": [1.0]}, candidates={"t": TIMES})


def test_campaign_appends_outcomes_with_the_absorb_hook(monkeypatch):
    """A candidate gives four measurements at once."""

    def outcome(params, data):
        return dist.Normal(params["level"] + data["zeros"], 1.0)

    def absorb(likelihood, rows, values):
        return replace(likelihood, rows={"y": np.append(likelihood.rows["y"], values)})

    def offer(table, draws):
        return Offer({"zeros": np.zeros((len(table), 4))})

    install_plugin(monkeypatch, lambda problem: Design((), offer, outcome=outcome, absorb=absorb))
    campaign = astroinfer.campaign("level", {"y": [1.0]}, steps=2, strategies="adaptive", seeds=4, seed=1)
    assert campaign["strategies"]["adaptive"]["shrinkage"] == pytest.approx(np.sqrt([1, 5, 9]), rel=0.08)
