"""True values from a Gaussian, each with its own error. No marginal is declared."""

import numpyro.distributions as dist

observed = "x"
priors = {"mu": "Normal(0, 10)", "sigma": "HalfNormal(5)"}


def population(mu, sigma):
    return dist.Normal(mu, sigma)


def measurement(x_true, x_error):
    return dist.Normal(x_true, x_error)
