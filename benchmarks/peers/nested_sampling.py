"""The evidence of a benchmark regression by dynesty or nautilus, at their default settings.

Usage: nested_sampling.py dynesty|nautilus DATA.csv DEGREE SEED. Prints one line of JSON.
"""

import json
import sys

import numpy as np
from scipy.special import ndtri

sampler_name, path, degree, seed = sys.argv[1:]
x, y, error = np.loadtxt(path, delimiter=",", skiprows=1).T
design = np.vander(x, int(degree) + 1, increasing=True)
parameter_count = design.shape[1] + 1


def transform_prior(u):
    """Coefficients Normal(0, 2), and a scatter HalfNormal(1)."""
    return np.concatenate([2 * ndtri(u[..., :-1]), ndtri((1 + u[..., -1:]) / 2)], axis=-1)


def log_likelihood(theta):
    variance = error**2 + theta[..., -1:] ** 2
    return -((y - theta[..., :-1] @ design.T) ** 2 / variance + np.log(2 * np.pi * variance)).sum(axis=-1) / 2


if sampler_name == "dynesty":
    import dynesty

    sampler = dynesty.NestedSampler(
        log_likelihood, transform_prior, parameter_count, rstate=np.random.default_rng(int(seed))
    )
    sampler.run_nested(print_progress=False)
    log_evidence = sampler.results.logz[-1]
else:
    import nautilus

    sampler = nautilus.Sampler(
        transform_prior, log_likelihood, n_dim=parameter_count, vectorized=True, seed=int(seed)
    )
    sampler.run(discard_exploration=True)
    log_evidence = sampler.log_z
print(json.dumps({"log_evidence": {"value": float(log_evidence)}}))
