"""An unbiased estimate of the log-likelihood from a minibatch of rows (Quiroz et al. 2019).

Each row's term has its second-order Taylor expansion about the mode as a control variate. The expansions
are summed exactly, once, so only the small remainders are sampled.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.inference.target import Target, compute_log_partition
from astroinfer.model.posterior import PosteriorSpec

BATCH_SIZE = 512
MIN_ROWS = 8 * BATCH_SIZE  # with fewer rows the full likelihood is as cheap


def compute_taylor_expansion(target: Target) -> dict[str, Any]:
    """Expand the full log-likelihood to second order about the target's mode.

    Parameters
    ----------
    target
        The density to sample: the posterior restricted to one mode.

    Returns
    -------
    dict
        ``origin``, shape (d,); the ``value``, ``gradient`` and ``hessian`` there; and the row ``count``.
    """
    origin = target.mode.position
    value, gradient, hessian = jax.device_get(target.posterior.program(_compute_derivatives, origin)(origin))
    count = np.int64(len(target.posterior.likelihood))
    return {"origin": origin, "value": value[0], "gradient": gradient[0], "hessian": hessian, "count": count}


def estimate_log_target(
    spec: PosteriorSpec,
    arguments: Mapping[str, Any],
    region: Any,
    expansion: Any,
    batch: Mapping[str, Any],
    z: Any,
) -> tuple[Any, Any]:
    """Estimate the target's log density from a minibatch, inside a compiled program.

    Parameters
    ----------
    spec
        The static description of the posterior.
    arguments
        The prior parameters and the data, as `Posterior.arguments`.
    region
        The arrays of `Target.region`.
    expansion
        The result of `compute_taylor_expansion`.
    batch
        The minibatch's columns, from `take_rows`.
    z
        Coordinates, shape (d,).

    Returns
    -------
    estimate : array
        The log density.
    variance : array
        The variance of the estimate.
    """
    data, step = {**arguments["data"], **batch}, z - expansion["origin"]

    def compute_terms(point: Any) -> Any:
        return spec.compute_log_likelihood_terms(
            spec.space.forward(point, arguments["numbers"], data)[0], data
        )

    (value, first_order), (_, second_order) = jax.jvp(
        lambda point: jax.jvp(compute_terms, (point,), (step,)), (expansion["origin"],), (step,)
    )
    remainder = expansion["count"] * (compute_terms(z) - value - first_order - second_order / 2)
    total = (
        expansion["value"]
        + step @ (expansion["gradient"] + expansion["hessian"] @ step / 2)
        + remainder.mean()
    )
    log_prior = spec.space.forward(z, arguments["numbers"], data)[1].sum()
    return log_prior + compute_log_partition(z, region) + total, remainder.var() / len(remainder)


def take_rows(arguments: Mapping[str, Any], columns: tuple[str, ...], indices: Any) -> dict[str, Any]:
    """Select rows of the data.

    Parameters
    ----------
    arguments
        The prior parameters and the data, as `Posterior.arguments`.
    columns
        The names of the per-row columns.
    indices
        The row indices, shape (batch,).

    Returns
    -------
    dict
        The selected rows of each column.
    """
    return {name: arguments["data"][name][indices] for name in columns}


def _compute_derivatives(
    spec: PosteriorSpec, arguments: Mapping[str, Any], origin: Any
) -> tuple[Any, Any, Any]:
    def differentiate_along(axis: Any) -> tuple[Any, Any, Any]:
        value_and_gradient, tangents = jax.jvp(
            jax.value_and_grad(lambda z: spec.compute_density_terms(z, arguments)[2]), (origin,), (axis,)
        )
        return *value_and_gradient, tangents[1]

    return jax.lax.map(differentiate_along, jnp.eye(len(origin)))
