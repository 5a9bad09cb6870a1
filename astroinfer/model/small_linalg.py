"""Linear algebra on batches of small matrices, unrolled so that it vectorises over the batch.

`jax.numpy.linalg` calls LAPACK once per matrix, which would cost more than the whole likelihood.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np


def cholesky(a: Any, floor: float = 0.0) -> Any:
    """Compute the lower Cholesky factor of `a`, shape (..., d, d).

    With a nonzero `floor`, each squared pivot p is replaced by max(abs(p), `floor`).
    """
    d, columns = a.shape[-1], []
    for j in range(d):
        pivot = jnp.sqrt(jnp.maximum(jnp.abs(a[..., j, j]), floor) if floor else a[..., j, j])
        subdiagonal = [a[..., i, j] / pivot for i in range(j + 1, d)]
        columns.append(jnp.stack([jnp.zeros_like(pivot)] * j + [pivot, *subdiagonal], axis=-1))
        a = a - columns[-1][..., :, None] * columns[-1][..., None, :]
    return jnp.stack(columns, axis=-1)


def invert_lower(a: Any) -> Any:
    """Invert the lower triangular matrices `a`, shape (..., d, d)."""
    rows: list[Any] = []
    for i, unit_vector in enumerate(np.eye(a.shape[-1])):
        rows.append((unit_vector - sum(a[..., i, k, None] * rows[k] for k in range(i))) / a[..., i, i, None])
    return jnp.stack(rows, axis=-2)


def matvec(a: Any, v: Any) -> Any:
    """Multiply the matrices `a`, shape (..., m, n), by the vectors `v`, shape (..., n)."""
    return sum(a[..., j] * v[..., j, None] for j in range(v.shape[-1]))


def matmul(a: Any, b: Any) -> Any:
    """Multiply the matrices `a`, shape (..., m, n), by `b`, shape (..., n, k)."""
    return sum(a[..., j, None] * b[..., None, j, :] for j in range(a.shape[-1]))


def sum_last_axis(v: Any) -> Any:
    """Sum `v` along its last axis. XLA's reduction is slow on a short axis."""
    return sum(v[..., j] for j in range(v.shape[-1])) if v.shape[-1] <= 8 else v @ np.ones(v.shape[-1])


def squared_norm(v: Any) -> Any:
    """Compute the squared Euclidean norm of `v` along its last axis."""
    return sum_last_axis(v**2)


def log_det(a: Any) -> Any:
    """Compute the log determinant of the triangular matrices `a`, shape (..., d, d)."""
    return sum(jnp.log(a[..., j, j]) for j in range(a.shape[-1]))
