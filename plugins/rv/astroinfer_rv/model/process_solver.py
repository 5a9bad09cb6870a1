"""The likelihood of a batch of draws under semiseparable noise, with the linear parameters solved for.

Every array ends in an axis of draws, and every loop handles one row or a few, so the work is vectorised and
stays in the CPU cache. The loops run over the actual rows, so one program serves data of many sizes. The
barriers stop XLA from recomputing a result inside each of its consumers, which is five times slower.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier as barrier

from astroinfer.sdk import Data, Params, tight_loop
from astroinfer_rv.model.distributions import compute_inlier_weights, compute_score_log_density
from astroinfer_rv.model.kepler import compute_true_anomaly
from astroinfer_rv.model.noise import describe_process
from astroinfer_rv.model.semiseparable import (
    advance_filter,
    build_damped_cosines,
    contract,
    create_filter_state,
)

_BLOCK_SIZE = 8  # rows
_MAX_IMPUTATIONS, _IMPUTATION_TOLERANCE = 8, 0.3  # the tolerance is a squared step in standard deviations
_MEAN_ROOT_SCORE = 0.822  # the mean of √|z| for a standard normal z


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
    batches = jax.tree.map(
        lambda x: jnp.moveaxis(x.reshape(len(x) // batch_size, batch_size, *x.shape[1:]), 1, -1),
        {**inputs, "process": jax.vmap(describe_process)(inputs["noise"])},
    )

    def solve_batch(whitened: Any, batch: Mapping[str, Any]) -> tuple[Any, Any]:
        whitened, log_determinant = _whiten_columns(data, batch, whitened)
        scales = jnp.concatenate([batch["scales"], jnp.ones((1, batch_size))])
        factors = _factorise(_compute_gram_matrix(data, whitened), scales)
        log_density, coefficients = _solve_robustly(
            data, batch["noise"], whitened, scales, factors, batch["z"]
        )
        return whitened, jnp.vstack([log_density - log_determinant, factors[-1], coefficients])

    buffer = jnp.zeros((len(data["weight"]), inputs["z"].shape[1] + 1, batch_size))
    return jax.lax.scan(solve_batch, buffer, batches)[1].swapaxes(1, 2).reshape(len(inputs["z"]), -1)


def _whiten_columns(data: Data, batch: Mapping[str, Any], whitened: Any) -> tuple[Any, Any]:
    """Fill `whitened` with the design matrix's innovations; return it, and ln det of the Cholesky factor."""
    (oscillators, amplitudes, jitter_variances), batch_size = batch["process"], whitened.shape[-1]
    orbits = jnp.concatenate([batch["linear_orbits"], batch["other_orbits"]]).swapaxes(0, 1)
    (period, k, ecc, omega, phase), linear_count = orbits, len(batch["linear_orbits"])
    motion, k_cos, k_sin = barrier((2 * np.pi / period, k * jnp.cos(omega), k * jnp.sin(omega)))
    row_names = ("time", "time_step", "rv_error", "instrument_index", "gain_mask")
    table = jnp.column_stack(
        [*(data[name] for name in row_names), data["state_scale"], data["state_mask"], data["columns"]]
    )
    state_count, is_target = (
        data["state_scale"].shape[1],
        np.arange(data["columns"].shape[1])[::-1, None] == 0,
    )

    def filter_row(i: Any, carry: tuple) -> tuple:
        row = barrier(jax.lax.dynamic_index_in_dim(table, i, keepdims=False))
        time, time_step, error, instrument, gain_mask = row[:5]
        state_scale, state_mask, fixed = jnp.split(row[5:, None], [state_count, 2 * state_count])
        amplitude, jitter_variance = barrier(
            [
                jax.lax.dynamic_index_in_dim(x, instrument.astype(int), keepdims=False)
                for x in (amplitudes, jitter_variances)
            ]
        )
        term = build_damped_cosines(oscillators, time - data["centre"], time_step, state_mask)
        cos, sin = compute_true_anomaly(phase + motion * (time - data["epoch"]), ecc)
        cos, sin = barrier((cos + ecc, sin))
        for j in range(linear_count, len(period)):
            fixed = fixed - is_target * (k_cos[j] * cos[j] - k_sin[j] * sin[j])
        values = jnp.concatenate([cos[:linear_count], sin[:linear_count], fixed * jnp.ones(batch_size)])
        factors = barrier((*term.scale(amplitude * state_scale), error**2 + jitter_variance, values))
        state, precision_root, _ = advance_filter(carry[0], (*factors, gain_mask))
        whitened = jax.lax.dynamic_update_index_in_dim(carry[1], state[3], i, 0)
        return state, whitened, carry[2] - jnp.log(precision_root)

    state = create_filter_state(state_count, whitened.shape[1], (batch_size,), jnp)
    return tight_loop(data["row_count"], filter_row, (state, whitened, jnp.zeros(batch_size)))[1:]


def _loop_over_blocks(data: Data, whitened: Any, accumulate: Any, totals: Any) -> Any:
    """Apply ``accumulate(totals, rows, weights)`` to each block of rows of `whitened`."""

    def add_block(i: Any, totals: Any) -> Any:
        block = [
            jax.lax.dynamic_slice_in_dim(x, i * _BLOCK_SIZE, _BLOCK_SIZE) for x in (whitened, data["weight"])
        ]
        return accumulate(totals, *barrier(block))

    return tight_loop(-(-data["row_count"] // _BLOCK_SIZE), add_block, totals)


def _compute_gram_matrix(data: Data, whitened: Any) -> Any:
    """Return the products of each pair of columns, shape (columns, columns, draws)."""
    zeros = jnp.zeros((whitened.shape[1], *whitened.shape[1:]))
    return _loop_over_blocks(
        data, whitened, lambda gram, rows, _: gram + sum(x[:, None] * x for x in rows), zeros
    )


def _factorise(gram: Any, scales: Any) -> tuple[Any, Any, Any, Any]:
    """Return the precision's inverse Cholesky factor, the whitened fit, its χ², and the log Jacobian."""
    size, identity = len(gram) - 1, np.eye(len(gram))[..., None]
    precision = gram * scales * scales[:, None] + identity * (np.arange(size + 1) < size)[:, None]
    table = jnp.concatenate([precision, identity * jnp.ones_like(gram)], axis=1)
    indices = np.arange(size + 1)[:, None]

    def eliminate_column(k: Any, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        row = barrier(jax.lax.dynamic_index_in_dim(carry[0], k, keepdims=False))
        inverse_root = barrier(jax.lax.rsqrt(jax.lax.dynamic_index_in_dim(row, k, keepdims=False)))
        row = barrier(row * inverse_root)
        below = barrier(jnp.where(indices > k, row[: size + 1], 0))
        table = jax.lax.dynamic_update_index_in_dim(barrier(carry[0] - below[:, None] * row), row, k, 0)
        return table, carry[1] + jnp.log(inverse_root)

    table, log_jacobian = tight_loop(size, eliminate_column, (table, jnp.zeros(gram.shape[-1])))
    return barrier((table[:size, size + 1 : -1], table[:size, size], table[size, size], log_jacobian))


def _solve_robustly(
    data: Data, noise: Params, whitened: Any, scales: Any, factors: tuple, z: Any
) -> tuple[Any, Any]:
    """Return the log density of the innovations, and the coefficients at `z`.

    The coordinates' centre is refitted with each outlier moved towards its prediction. A gross outlier pulls
    the first fit away from every row, so until the last pass the rows are judged by their own spread.
    """
    inverse_factor, projection, chi_square, _ = factors
    transposed_factor, batch_size = barrier(inverse_factor.swapaxes(0, 1)), z.shape[-1]
    max_pass_count = 1 + _MAX_IMPUTATIONS * bool({"dof", "outlier_fraction"} & noise.keys())

    def run_pass(state: dict[str, Any]) -> dict[str, Any]:
        is_last = (state["pass_count"] + 1 == max_pass_count) | ~state["is_active"].any()
        coefficients = barrier(contract(inverse_factor, barrier(state["centre"] + is_last * z)))
        weights = barrier(jnp.concatenate([-coefficients * scales[:-1], scales[-1:]]))
        inverse_spread = barrier(1 / jnp.maximum(state["spread"], 1))

        def accumulate(totals: tuple, rows: Any, row_weights: Any) -> tuple:
            scores = barrier(sum(rows[:, j] * weights[j] for j in range(len(weights))))
            excess = barrier(scores * (1 - compute_inlier_weights(noise, scores * inverse_spread)))
            log_density = compute_score_log_density(noise, scores) * row_weights[:, None]
            return (
                totals[0] + contract(rows, excess),
                totals[1] + jnp.sqrt(jnp.abs(scores)),
                totals[2] + log_density,
            )

        zeros = jnp.zeros((_BLOCK_SIZE, batch_size))
        pull, roots, log_density = _loop_over_blocks(data, whitened, accumulate, (0 * scales, zeros, zeros))
        centre = barrier(projection - contract(transposed_factor, barrier((pull * scales)[:-1])))
        is_active = state["is_active"]  # a draw's result must not depend on the rest of its batch
        return {
            "centre": jnp.where(is_active, centre, state["centre"]),
            "spread": (roots.sum(axis=0) / data["row_count"] / _MEAN_ROOT_SCORE) ** 2,
            "is_active": is_active & (((centre - state["centre"]) ** 2).sum(axis=0) > _IMPUTATION_TOLERANCE),
            "pass_count": jnp.where(is_last, max_pass_count, state["pass_count"] + 1),
            "log_density": log_density.sum(axis=0),
            "coefficients": coefficients,
        }

    state = {
        "centre": projection,
        "spread": jnp.sqrt(jnp.abs(chi_square) / data["row_count"]),
        "is_active": jnp.ones(batch_size, dtype=bool),
        "pass_count": jnp.zeros((), dtype=int),
        "log_density": chi_square,
        "coefficients": projection,
    }
    state = jax.lax.while_loop(lambda state: state["pass_count"] < max_pass_count, run_pass, state)
    return state["log_density"], state["coefficients"]
