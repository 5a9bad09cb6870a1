"""Type Ia supernovae standardised by stretch and colour, with a covariance matrix, in a flat universe."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample

NODES, WEIGHTS = np.polynomial.legendre.leggauss(8)
HUBBLE_DISTANCE = 299_792.458 / 70  # Mpc


def numpyro_model(z, x1, c, covariance, m=None):
    omega_m = sample("omega_m", dist.Uniform(0, 1))
    absolute_magnitude = sample("absolute_magnitude", dist.Normal(-19, 1))
    alpha, beta = sample("alpha", dist.Normal(0, 1)), sample("beta", dist.Normal(3, 2))
    scatter = sample("scatter", dist.HalfNormal(0.5))
    expansion = jnp.sqrt(omega_m * (1 + z[:, None] * (NODES + 1) / 2) ** 3 + 1 - omega_m)
    distance = HUBBLE_DISTANCE * (1 + z) * z / 2 * (1 / expansion @ WEIGHTS)
    mean = absolute_magnitude + 5 * jnp.log10(distance) + 25 - alpha * x1 + beta * c
    matrix = jnp.column_stack(list(covariance.values())) + scatter**2 * jnp.eye(len(z))
    sample("m", dist.MultivariateNormal(mean, matrix), obs=m)
