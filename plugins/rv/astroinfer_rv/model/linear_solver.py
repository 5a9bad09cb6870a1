"""The likelihood of a batch of draws under white or dense noise, with the linear parameters solved for."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.sdk import Data, Params
from astroinfer_rv.model.distributions import compute_score_log_density
from astroinfer_rv.model.kepler import compute_true_anomaly, compute_velocity
from astroinfer_rv.model.noise import compute_covariance, compute_white_variance

_IRLS_ITERATIONS = 2  # iteratively reweighted least squares, under Student's t


def solve_draws(batch_size: int, data: Data, inputs: Mapping[str, Any]) -> Any:
    """Convert whitened linear coordinates to coefficients, and evaluate the likelihood there.

    Parameters
    ----------
    batch_size
        Number of draws that are vectorised together.
    data, inputs
        As `BatchLikelihood` prepares them.

    Returns
    -------
    array
        One row per draw: the log-likelihood, the log Jacobian, then the coefficients in units of the scales.
    """
    return jax.lax.map(
        lambda draw: _solve_draw(data, draw), inputs, batch_size=batch_size if batch_size > 1 else None
    )


def _solve_draw(data: Data, draw: Mapping[str, Any]) -> Any:
    params, z, scales = draw["noise"], draw["z"], draw["scales"]
    whitened, variance = _whiten_columns(params, data, _build_design_matrix(data, draw))
    whitened, weights, dof = whitened * data["weight"], 1.0, params.get("dof")
    for remaining in reversed(range(1 if dof is None else 1 + _IRLS_ITERATIONS)):
        gram = scales[:, None] * ((whitened[:-1] * weights) @ whitened.T)
        factor = jax.lax.linalg.cholesky(gram[:, :-1] * scales + jnp.eye(len(z)), symmetrize_input=False)
        projection = jax.scipy.linalg.solve_triangular(factor, gram[:, -1], lower=True)
        coefficients = jax.scipy.linalg.solve_triangular(
            factor, projection if remaining else projection + z, lower=True, trans=1
        )
        scores = jnp.append(-coefficients * scales, 1) @ whitened
        weights = 1.0 if dof is None else (dof + 1) ** 2 / (dof + 3) / (dof + scores**2)
    log_likelihood = compute_score_log_density(params, scores) @ data["weight"]
    # Multiply variances in groups of 8 first, since a logarithm costs more than several products.
    log_likelihood -= (
        jnp.log(jnp.where(data["weight"] > 0, variance, 1).reshape(8, -1).prod(axis=0)).sum() / 2
    )
    return jnp.concatenate([jnp.array([log_likelihood, -jnp.log(factor.diagonal()).sum()]), coefficients])


def _build_design_matrix(data: Data, draw: Mapping[str, Any]) -> Any:
    """Return each linear term's velocities, then the velocities to be fitted; shape (terms + 1, n)."""
    elapsed, columns = data["time"] - data["epoch"], data["columns"].T
    if len(draw["other_orbits"]):
        columns = columns.at[-1].add(-compute_velocity(elapsed, *draw["other_orbits"].T))
    if not len(draw["linear_orbits"]):
        return columns
    period, _, ecc, _, phase = draw["linear_orbits"].T[..., None]
    cos, sin = compute_true_anomaly(phase + 2 * np.pi / period * elapsed, ecc)
    return jnp.concatenate([cos + ecc, sin, columns])


def _whiten_columns(params: Params, data: Data, columns: Any) -> tuple[Any, Any]:
    """Return `columns` whitened, and each row's variance conditional on the earlier rows."""
    if "eigenvectors" in data:  # only the jitter varies, so no factorisation is needed
        columns, variance = columns @ data["eigenvectors"], data["eigenvalues"] + params["jitter"][0] ** 2
    elif "gp_amplitude" in params:
        factor = jax.lax.linalg.cholesky(compute_covariance(params, data), symmetrize_input=False)
        return jax.scipy.linalg.solve_triangular(factor, columns.T, lower=True).T, factor.diagonal() ** 2
    else:
        variance = compute_white_variance(params, data)
    return columns * variance**-0.5, variance
