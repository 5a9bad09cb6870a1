import numpy as np
import pytest
from scipy import stats

import astroinfer
from astroinfer.errors import InputError

RNG = np.random.default_rng(0)
LABELS = np.tile(["a", "b", "c"], 6)
DATA = {
    "time": np.sort(RNG.uniform(0, 100, 18)),
    "rv": 1 + 2.5 * RNG.normal(size=18),
    "rv_error": np.ones(18),
    "instrument": LABELS,
}
SETTINGS = {"planets": 0, "noise": "white", "trend": 0, "seed": 1, "progress": False}


@pytest.mark.parametrize("sampler", ["annealed-smc", "auto"])
def test_ties_and_a_joint_prior_match_quadrature(sampler):
    mean, covariance = np.array([2.0, 0.0]), np.array([[1.0, 0.9], [0.9, 1.0]])
    priors = {
        ("offset[a]", "offset[c]"): f"MultivariateNormal({mean.tolist()}, {covariance.tolist()})",
        "offset[b]": "offset[a]",
        "jitter": "jitter[b]",
        "jitter[b]": "Uniform(0, 8)",
    }
    run = astroinfer.fit("rv", DATA, priors=priors, sampler=sampler, **SETTINGS)
    design, jitters = 1.0 * np.column_stack([LABELS != "c", LABELS == "c"]), (np.arange(100) + 0.5) * 0.08
    predictives = [design @ covariance @ design.T + (1 + jitter**2) * np.eye(18) for jitter in jitters]
    weights = np.array([stats.multivariate_normal(design @ mean, c).pdf(DATA["rv"]) for c in predictives])
    means = [
        mean + covariance @ design.T @ np.linalg.solve(c, DATA["rv"] - design @ mean) for c in predictives
    ]

    draws = run.draws
    assert run.converged
    assert run.priors["jitter[c]"] == "jitter[b]"
    np.testing.assert_array_equal(draws["jitter[a]"], draws["jitter[c]"])
    np.testing.assert_array_equal(draws["offset[a]"], draws["offset[b]"])
    assert draws["jitter[a]"].mean() == pytest.approx(np.average(jitters, weights=weights), abs=0.06)
    offsets = [draws["offset[b]"].mean(), draws["offset[c]"].mean()]
    np.testing.assert_allclose(offsets, np.average(means, axis=0, weights=weights), atol=0.07)
    evidence = run.log_evidence or astroinfer.evidence(run, seed=1).log_evidence
    assert evidence["value"] == pytest.approx(np.log(weights.mean()), abs=0.1)


@pytest.mark.parametrize(
    "priors", [{"ecc[1]": "ecc[0]"}, {"k[0],k[1]": "MultivariateNormal([5, 5], [[1, 0], [0, 1]])"}]
)
def test_unsupported_dependent_priors_are_refused(priors):
    with pytest.raises(InputError, match="support"):
        astroinfer.fit("rv", DATA, priors=priors, **SETTINGS | {"planets": 2})
