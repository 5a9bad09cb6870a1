"""Adaptive importance sampling, in enough dimensions for a refitted proposal to overfit."""

import numpy as np
import pytest
from numpyro.distributions import Normal

from astroinfer.inference.importance.population_monte_carlo import run_population_monte_carlo
from astroinfer.sdk import Likelihood, Mode, Parameter, Posterior, StoppingCriteria, resolve

SIZE = 24


def build_outcome(params, data):
    return Normal(params["x"][0], data["error"])


def test_evidence_and_variances_are_unbiased_with_many_components():
    parameters = resolve([Parameter(f"x[{i}]", "Normal(0, 1)") for i in range(SIZE)], {})
    posterior = Posterior.of(
        parameters, Likelihood(build_outcome, "y", {"y": np.zeros(1), "error": np.ones(1)})
    )
    rng = np.random.default_rng(0)
    components = [Mode(rng.normal(0, 0.1, SIZE), np.eye(SIZE), 0.0) for _ in range(16)]
    result = run_population_monte_carlo(posterior, components, StoppingCriteria(2000, lambda values: {}), rng)
    assert not result.failure_reason
    assert result.log_evidence["value"] == pytest.approx(-np.log(4 * np.pi) / 2, abs=0.05)
    assert np.mean([result.draws[f"x[{i}]"].var() for i in range(1, SIZE)]) == pytest.approx(1, abs=0.025)
