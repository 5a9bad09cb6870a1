"""A posterior whose rows are summed in cache-sized blocks, by programs that serve any number of rows.

The outcome reduces the parameters to a state once, such as a profile on a grid. Each row's term depends on
that state alone, and may be computed in single precision; totals are in double precision.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.model.likelihood import Data, Params
from astroinfer.model.posterior import Posterior
from astroinfer.model.space import Space
from astroinfer.runtime.compilation import compiled, pad, tight_loop
from astroinfer.runtime.threads import thread_map

BLOCK_SIZE, BLOCKS_PER_CHUNK, POINTS_PER_CALL = 64, 64, 16
CHUNK_SIZE = BLOCK_SIZE * BLOCKS_PER_CHUNK
_MIN_THREADED_CHUNKS = 4


class BlockOutcome(Protocol):
    """What `BlockDensity` needs of `Likelihood.outcome`, which is a frozen dataclass."""

    def build_state(self, params: Params, constants: Data) -> tuple[Any, Any]:
        """Return a pytree of float arrays, and whether `params` satisfy the joint constraints."""

    def compute_terms(self, state: Any, rows: Data) -> Any:
        """Return each row's log-likelihood, in the precision of `state` and `rows`."""


@dataclass(frozen=True)
class BlockDensity:
    """The log posterior density over the free coordinates; the others are zero, and have no prior term.

    Nested models thus share the compiled programs of the largest.

    Attributes
    ----------
    posterior
        Its outcome is a `BlockOutcome`.
    is_free
        Boolean mask of the coordinates, shape (posterior.size,).
    dtype
        The precision of the rows' terms.
    """

    posterior: Posterior
    is_free: np.ndarray
    dtype: Any = np.float32

    def __len__(self) -> int:
        return len(self.posterior.likelihood)

    @property
    def size(self) -> int:
        """The number of free coordinates, d."""
        return int(self.is_free.sum())

    def select_rows(self, indices: np.ndarray, weights: np.ndarray | None = None) -> BlockDensity:
        """Return the density of the rows at `indices`, with their terms multiplied by `weights`."""
        posterior = self.posterior.of_rows(indices)
        return replace(self, posterior=posterior if weights is None else posterior.weighted(weights))

    def evaluate(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate the log density and its gradient.

        Parameters
        ----------
        z
            Free coordinates, shape (n, d).

        Returns
        -------
        log_density : ndarray
            Shape (n,): -inf where a joint constraint fails, and NaN where the computation overflows.
        gradient : ndarray
            Shape (n, d).
        """
        d, identity = self.size, np.eye(self.size)
        table = np.sum(
            self._map_chunks(lambda chunk: self._integrate(chunk, z, 0 * z, 0 * z, identity, 0.0, 1)), axis=0
        )
        return table[:, 0], table[:, 1 : 1 + d]

    def integrate(
        self,
        z: np.ndarray,
        gradient: np.ndarray,
        momentum: np.ndarray,
        scale: np.ndarray,
        step_sizes: np.ndarray,
        step_count: int,
    ) -> tuple[np.ndarray, ...]:
        """Follow leapfrog trajectories, in one call. The density has at most CHUNK_SIZE rows.

        Parameters
        ----------
        z, gradient, momentum
            The initial states, each of shape (n, d).
        scale
            A square root of the inverse mass matrix, shape (d, d).
        step_sizes, step_count
            Each trajectory's step size, shape (n,), and the number of steps.

        Returns
        -------
        tuple of ndarray
            The final log density as in `evaluate`, shape (n,); and gradient, position and momentum.
        """
        (chunk,) = self._chunks
        table = self._integrate(chunk, z, gradient, momentum, scale, step_sizes, step_count)
        return table[:, 0], *np.hsplit(table[:, 1:], 3)

    def _integrate(
        self, chunk: Data, z: Any, gradient: Any, momentum: Any, scale: Any, step_sizes: Any, step_count: int
    ) -> np.ndarray:
        """Return a table of the log density, gradient, position and momentum, over the free coordinates."""
        is_used, full_scale = np.append(True, np.tile(self.is_free, 3)), np.zeros((len(self.is_free),) * 2)
        full_scale[np.ix_(self.is_free, self.is_free)] = scale
        states = np.zeros((len(z), len(is_used)))
        states[:, is_used] = np.column_stack([np.broadcast_to(step_sizes, len(z)), gradient, z, momentum])
        return self._call_program(
            self._gradient_program, chunk, states, np.asarray, full_scale, np.int64(step_count)
        )[:, is_used]

    def log_density(self, z: np.ndarray) -> np.ndarray:
        """Evaluate the log density at `z`, shape (n, d); it is -inf where `evaluate` is not finite."""
        total = np.sum(self._map_chunks(lambda chunk: self._tabulate(chunk, z, 0)[:, 0]), axis=0)
        return np.where(np.isfinite(total), total, -np.inf)

    def compute_terms(self, z: np.ndarray) -> np.ndarray:
        """Compute each row's unweighted log-likelihood at `z`, shape (n, d); the shape is (n, rows)."""
        tables = self._map_chunks(lambda chunk: self._tabulate(chunk, z, 1))
        return np.hstack([table.reshape(len(z), -1) for table in tables])[:, : len(self)]

    def compute_draws(self, z: np.ndarray) -> dict[str, np.ndarray]:
        """Map `z`, shape (..., d), to parameter values by name, each of shape (...)."""
        empty_chunk = self._chunks[0] | {"block_count": np.int64(0)}
        values = self._tabulate(empty_chunk, z.reshape(-1, self.size), 0)
        return self.posterior.named(values[:, 1:].reshape(*z.shape[:-1], -1))

    def _tabulate(self, chunk: Data, z: np.ndarray, output_index: int) -> np.ndarray:
        points = np.zeros((len(z), len(self.is_free)))
        points[:, self.is_free] = z
        return self._call_program(
            self._terms_program, chunk, points, lambda outputs: np.asarray(outputs[output_index])
        )

    def _map_chunks(self, function: Callable[[Data], np.ndarray]) -> list[np.ndarray]:
        is_threaded = len(self._chunks) >= _MIN_THREADED_CHUNKS
        return thread_map(function, self._chunks) if is_threaded else list(map(function, self._chunks))

    def _call_program(
        self, program: Callable, chunk: Data, inputs: np.ndarray, extract: Callable, *settings: Any
    ) -> np.ndarray:
        tables = []
        for start in range(0, len(inputs), POINTS_PER_CALL):
            count = np.int64(min(POINTS_PER_CALL, len(inputs) - start))
            batch = pad(inputs[start : start + count], POINTS_PER_CALL)
            tables.append(extract(program(self._arguments, chunk, batch, count, *settings))[:count])
        return np.concatenate(tables)

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        constants = dict(self.posterior.likelihood.constants)
        return jax.device_put({"numbers": dict(self.posterior.numbers), "constants": constants})

    @cached_property
    def _chunks(self) -> list[dict[str, Any]]:
        """The rows, each of shape (blocks, ..., BLOCK_SIZE). Only the first chunk has the prior terms."""
        likelihood, chunks = self.posterior.likelihood, []
        weights = np.ones(len(self)) if likelihood.weights is None else likelihood.weights
        for start in range(0, len(self), CHUNK_SIZE):
            chunk_weights = weights[start : start + CHUNK_SIZE]
            rows = {
                name: pad(column[start : start + CHUNK_SIZE].astype(self.dtype), CHUNK_SIZE)
                for name, column in likelihood.rows.items()
            }
            chunk = {
                "rows": {
                    name: np.moveaxis(column.reshape(-1, BLOCK_SIZE, *column.shape[1:]), 1, -1).copy()
                    for name, column in rows.items()
                },
                "weights": np.pad(chunk_weights, (0, CHUNK_SIZE - len(chunk_weights))).reshape(
                    -1, BLOCK_SIZE
                ),
                "block_count": np.int64(-(-len(chunk_weights) // BLOCK_SIZE)),
                "prior_weights": self.is_free * float(start == 0),
            }
            chunks.append(jax.device_put(chunk))
        return chunks

    def _compile(self, function: Callable[..., Any], width: int, *settings: Any) -> Callable[..., Any]:
        likelihood = self.posterior.likelihood
        example = (
            self._arguments,
            self._chunks[0],
            np.zeros((POINTS_PER_CALL, width)),
            np.int64(0),
            *settings,
        )
        static = (self.posterior.space, likelihood.outcome)
        return compiled(function, static, *example, portable=likelihood.portable)

    @cached_property
    def _gradient_program(self) -> Callable[..., Any]:
        return self._compile(
            _run_leapfrog, 1 + 3 * self.posterior.size, np.eye(self.posterior.size), np.int64(0)
        )

    @cached_property
    def _terms_program(self) -> Callable[..., Any]:
        return self._compile(_compute_terms, self.posterior.size)


type _Static = tuple[Space, BlockOutcome]


def _build_state(static: _Static, arguments: Data, chunk: Data, z: Any) -> tuple[tuple, tuple]:
    """Return the state and the log prior; and 0 or -inf for the constraints, and the parameters."""
    (space, outcome), constants = static, arguments["constants"]
    params, prior_terms = space.forward(z, arguments["numbers"], constants)
    state, is_valid = outcome.build_state(params, constants)
    dtype = next(iter(chunk["rows"].values())).dtype
    state = jax.tree.map(lambda leaf: leaf.astype(dtype), state)
    return (state, prior_terms @ chunk["prior_weights"]), (jnp.where(is_valid, 0.0, -jnp.inf), params)


def _compute_block_terms(static: _Static, chunk: Data, state: Any, index: Any) -> tuple[Any, Any]:
    """Return the weighted sum of one block's terms, and the terms."""
    rows: Mapping[str, Any] = {name: column[index].T for name, column in chunk["rows"].items()}
    terms = static[1].compute_terms(state, rows)
    return terms.astype(float) @ chunk["weights"][index], terms


def _compute_gradient(static: _Static, arguments: Data, chunk: Data, z: Any) -> tuple[Any, Any]:
    """Return the log density and its gradient at `z`."""
    vjp: Any = jax.vjp
    (state, log_prior), pullback, (constraint, _) = vjp(
        lambda point: _build_state(static, arguments, chunk, point), z, has_aux=True
    )

    def add_block(index: Any, sums: Any) -> Any:
        evaluate = jax.value_and_grad(lambda x: _compute_block_terms(static, chunk, x, index)[0])
        return jax.tree.map(jnp.add, sums, evaluate(state))

    zero = (log_prior, jax.tree.map(jnp.zeros_like, state))
    total, state_gradient = jax.lax.fori_loop(0, chunk["block_count"], add_block, zero)
    gradient = pullback((state_gradient, jnp.ones(())))[0]
    return jnp.where(jnp.isfinite(total + gradient.sum()), total + constraint, jnp.nan), gradient


def _run_leapfrog(
    static: _Static, arguments: Data, chunk: Data, states: Any, count: Any, scale: Any, step_count: Any
) -> Any:
    """Advance the first `count` of `states`. Their first column is the step size, and becomes the density."""

    def advance_row(i: Any, table: Any) -> Any:
        step_size = states[i, 0]

        def take_step(_: Any, row: Any) -> Any:
            gradient, z, momentum = jnp.split(row[1:], 3)
            momentum += step_size / 2 * (gradient @ scale)
            z += step_size * (scale @ momentum)
            log_density, gradient = _compute_gradient(static, arguments, chunk, z)
            return jnp.concatenate(
                [log_density[None], gradient, z, momentum + step_size / 2 * (gradient @ scale)]
            )

        return jax.lax.dynamic_update_index_in_dim(
            table, jax.lax.fori_loop(0, step_count, take_step, states[i]), i, 0
        )

    return tight_loop(count, advance_row, jnp.zeros_like(states))


def _compute_terms(static: _Static, arguments: Data, chunk: Data, points: Any, count: Any) -> Any:
    """Return a table of the log density and the parameter values, and the terms of each row."""

    def fill_row(i: Any, outputs: tuple) -> tuple:
        (state, log_prior), (constraint, params) = _build_state(static, arguments, chunk, points[i])

        def add_block(index: Any, sums: tuple) -> tuple:
            total, terms = _compute_block_terms(static, chunk, state, index)
            return sums[0] + total, jax.lax.dynamic_update_slice(
                sums[1], terms[None, None], (i, index, 0 * i)
            )

        total, terms = jax.lax.fori_loop(0, chunk["block_count"], add_block, (log_prior, outputs[1]))
        row = jnp.append(total + constraint, static[0].flatten(params))
        return jax.lax.dynamic_update_index_in_dim(outputs[0], row, i, 0), terms

    terms = jnp.zeros((len(points), BLOCKS_PER_CHUNK, BLOCK_SIZE), next(iter(chunk["rows"].values())).dtype)
    return tight_loop(count, fill_row, (jnp.zeros((len(points), 1 + len(static[0].names))), terms))
