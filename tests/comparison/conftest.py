from dataclasses import dataclass

import numpy as np
import pytest
from scipy import stats

import astroinfer


@dataclass
class Regression:
    """Polynomial regression with known errors and Normal priors, which has a closed-form posterior."""

    data: dict
    degree: int
    prior_scale: float = 2.0

    @classmethod
    def simulate(cls, degree, coefficients=(0.5, -1.0, 0.6), rows=14, seed=0):
        rng = np.random.default_rng(seed)
        x, error = np.linspace(-1, 1, rows), rng.uniform(0.2, 0.5, rows)
        y = np.polynomial.polynomial.polyval(x, coefficients) + rng.normal(0, error)
        return cls({"x": x, "y": y, "y_error": error}, degree)

    def fit(self, seed=1, ess=1000, **priors):
        priors = {"c": f"Normal(0, {self.prior_scale})", "scatter": 0} | priors
        settings = {"degree": self.degree, "outliers": False, "priors": priors, "seed": seed, "ess": ess}
        return astroinfer.fit("polynomial", self.data, **settings)

    @property
    def design_matrix(self):
        return np.vander(self.data["x"], self.degree + 1, increasing=True)

    def compute_log_evidence(self, rows=slice(None)):
        covariance = self.prior_scale**2 * self.design_matrix @ self.design_matrix.T + np.diag(
            self.data["y_error"] ** 2
        )
        return stats.multivariate_normal(cov=covariance[rows][:, rows]).logpdf(self.data["y"][rows])

    def compute_posterior_moments(self, power=1.0):
        scaled = self.design_matrix.T / self.data["y_error"] ** 2 * power
        covariance = np.linalg.inv(
            scaled @ self.design_matrix + np.eye(self.degree + 1) / self.prior_scale**2
        )
        return covariance @ scaled @ self.data["y"], covariance

    def compute_pointwise_log_likelihood(self, coefficients):
        return stats.norm.logpdf(self.data["y"], coefficients @ self.design_matrix.T, self.data["y_error"])


@pytest.fixture(scope="session")
def regression():
    return Regression.simulate
