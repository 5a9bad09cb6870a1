"""Fixtures of models with closed-form information gains and exact posterior draws."""

from types import SimpleNamespace

import numpy as np
import pytest

from astroinfer.design.forecast import Forecast


def linear_outcome(params, data):
    from numpyro.distributions import Normal

    return Normal(data["basis"] @ params["c"], data["error"])


@pytest.fixture(scope="session")
def linear_model():
    """A parabola with a correlated normal posterior, whose information has a closed form."""
    cholesky = np.array([[1.0, 0, 0], [0.5, 0.8, 0], [-0.3, 0.2, 0.5]])
    covariance, x = cholesky @ cholesky.T, np.linspace(-2, 2, 9)
    basis, draws = x[:, None] ** np.arange(3), np.random.default_rng(1).normal(size=(4000, 3)) @ cholesky.T

    def build_forecast(error=1.0, outcome=linear_outcome, values=draws):
        rows = {"basis": basis, "error": np.broadcast_to(error, len(x))}
        return Forecast(outcome, {"c": values}, rows, {}, len(values))

    def compute_exact_information(rows, noise, target_indices=()):
        """I(y; c), or I(y; c[known]), for the candidates `rows` with this covariance of their noise."""
        target_indices, basis_rows = list(target_indices) or [0, 1, 2], basis[rows]
        conditional_covariance = covariance - covariance[:, target_indices] @ np.linalg.solve(
            covariance[np.ix_(target_indices, target_indices)], covariance[target_indices]
        )
        return (
            np.subtract(
                *(
                    np.linalg.slogdet(basis_rows @ c @ basis_rows.T + noise)[1]
                    for c in (covariance, conditional_covariance)
                )
            )
            / 2
        )

    return SimpleNamespace(
        x=x,
        basis=basis,
        covariance=covariance,
        draws=draws,
        build_forecast=build_forecast,
        compute_exact_information=compute_exact_information,
    )
