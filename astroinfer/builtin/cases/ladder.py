"""A period-luminosity relation of Cepheids in hosts, of which a few have precise geometric distances."""

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import plate, sample


def numpyro_model(host, log_period, m_error, hosts, m=None):
    zero_point, slope = sample("zero_point", dist.Normal(-6, 2)), sample("slope", dist.Normal(-3, 2))
    scatter = sample("scatter", dist.HalfNormal(0.5))
    with plate("hosts", len(hosts["mu"])):
        mu = sample("mu", dist.Normal(30, 10))
        sample("mu_measured", dist.Normal(mu, hosts["mu_error"]), obs=hosts["mu"])
    with plate("stars", len(host)):
        mean = mu[host] + zero_point + slope * (log_period - 1)
        sample("m", dist.Normal(mean, jnp.hypot(scatter, m_error)), obs=m)


def derived(mu):
    return {"distance": 10 ** (mu / 5 - 5)}


units = {"zero_point": "mag", "slope": "mag", "scatter": "mag", "mu": "mag", "distance": "Mpc"}
