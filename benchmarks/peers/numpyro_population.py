"""The hierarchical Gaussian as a NumPyro user would write it, under NUTS with its defaults.

Draws are added a thousand at a time until mu and sigma reach an ESS of 1,000. Single precision is
NumPyro's default, and is the faster. The objects' draws are kept only for the last thousand.
"""

import json
import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

x, error = np.loadtxt(sys.argv[1], delimiter=",", skiprows=1, usecols=(0, 1), unpack=True)


def model():
    mu = numpyro.sample("mu", dist.Normal(0, 10))
    sigma = numpyro.sample("sigma", dist.HalfNormal(5))
    with numpyro.plate("objects", len(x)):
        true_values = numpyro.sample("x_true", dist.Normal(mu, sigma))
        numpyro.sample("x", dist.Normal(true_values, error), obs=x)


mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, progress_bar=False)
draws, key, ess = {"mu": np.zeros(0), "sigma": np.zeros(0)}, jax.random.key(1), 0
while ess < 1000:
    mcmc.run(key)
    mcmc.post_warmup_state, key = mcmc.last_state, mcmc.last_state.rng_key
    draws = {
        name: np.append(previous_draws, mcmc.get_samples()[name]) for name, previous_draws in draws.items()
    }
    ess = min(float(effective_sample_size(values[None])) for values in draws.values())
summaries = {
    name: {"mean": values.mean(), "sd": values.std(), "ess_bulk": ess} for name, values in draws.items()
}
print(json.dumps({"parameters": summaries, "draws": len(draws["mu"])}))
