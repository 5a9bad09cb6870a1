"""Regression with errors in both coordinates, intrinsic scatter and upper limits (Kelly 2007)."""

import jax.numpy as jnp
import numpyro.distributions as dist

observed = ["x", "y"]
priors = {
    "alpha": "Normal(0, 5)",
    "beta": "Normal(0, 5)",
    "scatter": "HalfNormal(2)",
    "mu": "Normal(0, 5)",
    "tau": "HalfNormal(3)",
}


def population(alpha, beta, scatter, mu, tau):
    root = jnp.array([[tau, 0], [beta * tau, scatter]])
    return dist.MultivariateNormal(jnp.array([mu, alpha + beta * mu]), scale_tril=root)


def measurement(x_true, y_true, x_error, y_error, upper):
    y = dist.LeftCensoredDistribution(dist.Normal(y_true, y_error), upper == 1)
    return [dist.Normal(x_true, x_error), y]
