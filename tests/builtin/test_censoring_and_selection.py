"""Per-object models with limits, with a selection that depends on columns, and with derived quantities."""

import numpy as np
import pytest
from scipy import integrate, stats

import astroinfer
from astroinfer.api import setup
from astroinfer.inference.generic_kernel import assemble_posterior

CENSORED = """
observed = "y"
priors = {"mu": "Normal(0, 2)"}
def population(mu):
    return dist.Normal(mu, 1.5)
def measurement(y_true, y_error, is_limit):
    return dist.SIDECensoredDistribution(dist.Normal(2 * y_true, y_error), is_limit == 1)
def derived(mu):
    return {"powers": jnp.stack([mu, mu**2])}
"""
SELECTED = """
observed = "x"
priors = {"mu": "Normal(0, 2)", "width": "Uniform(0.5, 1.5)"}
limits = {"x": (-12, 12)}
def measurement(mu):
    return dist.Normal(mu, 1)
def selection(x, width):
    return 1 / (1 + jnp.exp(-x / width))
def selection_limits(depth):
    return {"x": (depth, jnp.inf)}
"""


def build_posterior(path, data):
    registry = setup.load_registry(path)
    return assemble_posterior(
        registry, setup.build_problem(registry, path, [data], setup.load_settings(None))
    )[0]


@pytest.mark.parametrize("side", ["Left", pytest.param("Right", marks=pytest.mark.slow)])
def test_limits_match_quadrature(write_model, side):
    y, is_limit = np.array([1.0, -2.0, 3.0, 0.5]), np.array([0, 1, 0, 1])
    data = {"name": list("abcd"), "y": y, "y_error": np.full(4, 0.8), "is_limit": is_limit}
    run = astroinfer.fit(write_model(CENSORED.replace("SIDE", side)), data, seed=1)
    mu, x = np.linspace(-7, 7, 281)[:, None, None], np.linspace(-14, 14, 1401)[:, None]
    noise = stats.norm(2 * x, 0.8)
    joint = stats.norm(mu, 1.5).pdf(x) * np.where(
        is_limit, (noise.cdf if side == "Left" else noise.sf)(y), noise.pdf(y)
    )
    marginals = joint.sum(axis=1, keepdims=True)
    weights = stats.norm(0, 2).pdf(mu) * marginals.prod(axis=2, keepdims=True)
    weights /= weights.sum()
    assert "exactly" in " ".join(run.notes)
    assert run.draws["mu"].mean() == pytest.approx((weights * mu).sum(), abs=0.05)
    np.testing.assert_allclose(run.draws["powers[1]"], run.draws["mu"] ** 2)
    densities, objects = (weights * joint / marginals).sum(axis=0), run.objects.columns
    means = (densities * x).sum(axis=0)
    assert objects["id"].tolist() == list("abcd")
    np.testing.assert_allclose(objects["y_true_mean"], means, atol=0.1)
    np.testing.assert_allclose(
        objects["y_true_sd"], np.sqrt((densities * (x - means) ** 2).sum(axis=0)), rtol=0.1
    )


@pytest.mark.slow
def test_selection_takes_parameters_and_columns(write_model):
    x, depth = np.array([0.3, 1.5, 2.0, -0.2]), np.array([0.0, 1.0, -1.0, -2.0])
    posterior = build_posterior(write_model(SELECTED), {"x": x, "depth": depth})

    def compute_density(value):
        return stats.norm(0.4).pdf(value) / (1 + np.exp(-value / 0.7))

    expected = np.log(
        compute_density(x) / [integrate.quad(compute_density, low, 12)[0] for low in depth]
    ).sum()
    z = posterior.coordinates({"mu": 0.4, "width": 0.7})
    assert posterior.evaluate(z[None]).log_likelihood[0] == pytest.approx(expected, abs=0.01)
