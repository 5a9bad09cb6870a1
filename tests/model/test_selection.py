"""Selections that depend on an object's columns and on the parameters, against closed forms."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from astroinfer.errors import InputError
from astroinfer.inference.hierarchical import selection_normaliser
from astroinfer.model.hierarchical.quadrature import RULES_BY_DIMENSION
from astroinfer.model.parameters import resolve
from astroinfer.model.posterior import Posterior
from astroinfer.model.predictive import compute_pointwise_log_likelihood, simulate_replicates
from astroinfer.sdk import Levels, Parameter, Selection, compute_log_limit_probability, hierarchy

DEPTHS, ERROR, SOFTNESS = np.linspace(0.2, 1.5, 20), 0.3, 0.4
VALUES, SPREAD = DEPTHS - np.linspace(1.8, 0.4, 20), np.hypot(1, ERROR)
DRAWS = {"mu": np.array([0.5]), "shift": np.array([0.1])}


def compute_soft_probability(value, params, row):
    return jax.scipy.special.ndtr((row["depth"] + params["shift"] - value) / SOFTNESS)


def compute_limits(params, row):
    return [(-jnp.inf, row["depth"] + params["shift"])]


def build_posterior(selection, values=VALUES):
    levels = Levels(
        ("x",),
        ("x_true",),
        population=lambda params, row: dist.Normal(params["mu"], 1.0),
        measurement=lambda x, params, row: dist.Normal(x, ERROR),
        selection=selection,
    )
    parameters = resolve([Parameter("mu", "Uniform(-2, 2)"), Parameter("shift", "Uniform(-0.2, 0.2)")], {})
    return Posterior.of(parameters, hierarchy(levels, {"x": values, "depth": DEPTHS}))


def test_soft_limit_on_the_measurement_matches_closed_form():
    posterior = build_posterior(
        Selection(((-7, 7),), kind="measured", object_probability=compute_soft_probability)
    )
    log_fraction = stats.norm.logcdf(DEPTHS + 0.1, 0.5, np.hypot(SPREAD, SOFTNESS))
    expected = stats.norm.logpdf(VALUES, 0.5, SPREAD) + stats.norm.logcdf(DEPTHS + 0.1, VALUES, SOFTNESS)
    actual = compute_pointwise_log_likelihood(posterior, DRAWS)[0]
    np.testing.assert_allclose(actual, expected - log_fraction, atol=1e-4)
    np.testing.assert_allclose(
        compute_log_limit_probability(0.5, SPREAD**2, DEPTHS + 0.1, SOFTNESS), log_fraction, atol=1e-6
    )


def test_object_limits_on_the_true_value_match_closed_form():
    posterior = build_posterior(Selection(((-7, 7),), object_limits=compute_limits))
    posterior = posterior.with_likelihood(
        outcome=replace(posterior.likelihood.outcome, rule=RULES_BY_DIMENSION[1][-1])
    )
    conditional = stats.norm((VALUES + 0.5 * ERROR**2) / SPREAD**2, ERROR / SPREAD)
    unselected = stats.norm.logpdf(VALUES, 0.5, SPREAD)
    expected = unselected + conditional.logcdf(DEPTHS + 0.1) - stats.norm.logcdf(DEPTHS + 0.1, 0.5)
    np.testing.assert_allclose(compute_pointwise_log_likelihood(posterior, DRAWS)[0], expected, atol=1e-3)
    assert np.abs(expected - unselected).mean() > 0.3


def test_object_limits_on_the_measurement_truncate_density_and_replicates():
    selection = Selection(((-7, 7),), kind="measured", object_limits=compute_limits)
    posterior = build_posterior(selection)
    truncated = stats.truncnorm(-np.inf, (DEPTHS - 0.4) / SPREAD, 0.5, SPREAD)
    actual = compute_pointwise_log_likelihood(posterior, DRAWS)[0]
    np.testing.assert_allclose(actual, truncated.logpdf(VALUES), atol=1e-6)
    draws = {name: np.repeat(values, 100) for name, values in DRAWS.items()}
    replicates = simulate_replicates(posterior, draws, np.random.default_rng(0))
    assert stats.kstest(truncated.cdf(replicates).ravel(), "uniform").pvalue > 0.01
    selection_normaliser.check_object_selection(posterior)
    with pytest.raises(InputError, match=r"1 objects could not have been selected, such as row 4"):
        selection_normaliser.check_object_selection(build_posterior(selection, VALUES + 3 * np.eye(20)[3]))
