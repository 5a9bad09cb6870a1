"""A multivariate Gaussian outcome with correlated rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


class Correlated:
    """A Gaussian distribution with a full covariance, for `Likelihood.outcome` to return.

    `log_prob` factorises the density by the chain rule. The terms therefore sum to the joint log density,
    and the trailing padding rows can be removed by their zero weights.

    Parameters
    ----------
    mean
        Shape (n,), in the unit of the observations.
    covariance
        Shape (n, n), in the square of that unit.
    """

    def __init__(self, mean: Any, covariance: Any) -> None:
        self.mean, self.covariance = mean, covariance

    def log_prob(self, observed: Any) -> Any:
        """Compute the log density of each row, conditional on the preceding rows.

        Parameters
        ----------
        observed
            Shape (n,).

        Returns
        -------
        array
            Shape (n,).
        """
        cholesky_factor = jnp.linalg.cholesky(self.covariance)
        whitened = jax.scipy.linalg.solve_triangular(cholesky_factor, observed - self.mean, lower=True)
        return -(whitened**2 + np.log(2 * np.pi)) / 2 - jnp.log(cholesky_factor.diagonal())

    def given_the_rest(self, observed: Any, present: Any) -> Any:
        """Compute leave-one-out conditional log densities (Sundararajan & Keerthi 2001).

        Parameters
        ----------
        observed
            Shape (n,).
        present
            Boolean mask of the rows to condition on, shape (n,).

        Returns
        -------
        array
            Shape (n,).
        """
        masked_covariance = jnp.where(present[:, None] & present, self.covariance, jnp.eye(len(observed)))
        precision = jnp.linalg.inv(masked_covariance)
        weighted_residuals, diagonal = precision @ (observed - self.mean), precision.diagonal()
        return (jnp.log(diagonal / (2 * np.pi)) - weighted_residuals**2 / diagonal) / 2

    def sample(self, key: Any) -> Any:
        """Draw one data set, shape (n,), with the JAX random `key`."""
        return self.mean + jnp.linalg.cholesky(self.covariance) @ jax.random.normal(
            key, self.covariance.shape[:1]
        )
