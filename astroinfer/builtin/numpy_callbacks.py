"""Plain NumPy functions inside compiled programs, through host callbacks.

A function receives the parameters as numbers and everything else as flat arrays with one element per
object. It returns a frozen `scipy.stats` distribution, a list of them, or log densities. Its derivatives
are central differences, and are used only in the mode search.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.builtin.terms import Term
from astroinfer.errors import ModelError
from astroinfer.model.likelihood import Params

_RELATIVE_STEP = 1e-6


@dataclass(frozen=True)
class CallbackDistribution:
    """The distribution that a NumPy `term` defines for a value of shape `size`."""

    term: Term
    params: Params
    columns: Mapping[str, Any]
    size: tuple[int, ...]

    @property
    def returns_log_density(self) -> bool:
        return self.term.returns_log_density

    def log_prob(self, value: Any) -> Any:
        return evaluate_with_callback(
            partial(compute_log_density, self.term),
            self.params,
            {**self.columns, **self.term.split_value(value)},
        )

    def sample(self, key: Any) -> Any:
        if self.term.returns_log_density:
            raise self.term.create_sampling_error()
        is_vector = len(self.term.variables) > 1
        probabilities = jax.random.uniform(key, self.size if is_vector else (*self.size, 1))
        draws = [
            evaluate_with_callback(
                partial(_compute_quantile, self.term, j),
                self.params,
                {**self.columns, "_level": probabilities[..., j]},
            )
            for j in range(probabilities.shape[-1])
        ]
        return jnp.stack(draws, axis=-1) if is_vector else draws[0]


def compute_log_density(term: Term, values: Mapping[str, Any]) -> np.ndarray:
    """Compute the log density of `term` for each element of `values`, in NumPy."""
    result, expected_shape = term.call(values), np.shape(values[term.variables[0]])
    if not term.returns_log_density:
        members = _validate_distributions(term, result, values)
        try:
            result = sum(
                (member.logpmf if hasattr(member.dist, "pmf") else member.logpdf)(values[name])
                for member, name in zip(members, term.variables, strict=True)
            )
        except ValueError:
            raise term.create_shape_error(np.shape(members[0].support()[0]), expected_shape, values) from None
    if np.shape(result) != expected_shape or np.asarray(result).dtype.kind not in "fi":
        raise term.create_shape_error(np.shape(result), expected_shape, values)
    return result


def evaluate_with_callback(
    function: Callable[[Mapping[str, Any]], Any], params: Params, columns: Mapping[str, Any]
) -> Any:
    """Evaluate ``function(params | columns)`` elementwise from traced code.

    Parameters
    ----------
    function
        A NumPy function of values by name.
    params
        The parameters, passed as numbers or vectors.
    columns
        Arrays that are broadcast together and passed flattened.

    Returns
    -------
    array
        The broadcast shape of `columns`; NaN where `function` fails, which `Posterior.check` diagnoses.
    """
    flat_params = jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, params.values())])
    shapes = {name: jnp.shape(value) for name, value in params.items()}
    names, arrays = list(columns), jnp.broadcast_arrays(*columns.values())
    rank = arrays[0].ndim

    def evaluate_on_host(flat_params: Any, *inputs: Any) -> np.ndarray:
        flat_params = np.asarray(flat_params)
        flat_params = flat_params.reshape(*flat_params.shape[:-1], *(1,) * rank, flat_params.shape[-1])
        *arrays, out = np.broadcast_arrays(*map(np.asarray, inputs), np.zeros(flat_params.shape[:-1]))
        out = np.full(out.shape, np.nan)
        for index in np.ndindex(flat_params.shape[:-1]):
            selector = tuple(
                i if count > 1 else slice(None) for i, count in zip(index, flat_params.shape, strict=False)
            )
            numbers = iter(flat_params[index])
            values = {
                name: np.fromiter(numbers, float, shape[0]) if shape else next(numbers)
                for name, shape in shapes.items()
            }
            values |= {name: array[selector].flatten() for name, array in zip(names, arrays, strict=True)}
            try:
                with np.errstate(all="ignore"):
                    out[selector] = np.reshape(function(values), np.shape(out[selector]))
            except ModelError, ValueError:
                continue
        return out

    @jax.custom_jvp
    def call_host(flat_params: Any, *arrays: Any) -> Any:
        result = jax.ShapeDtypeStruct(arrays[0].shape, float)
        return jax.pure_callback(evaluate_on_host, result, flat_params, *arrays, vmap_method="expand_dims")

    @call_host.defjvp
    def compute_jvp(primals: tuple, tangents: tuple) -> tuple:
        flat_params, *arrays = primals
        value, tangent = call_host(*primals), jnp.zeros(arrays[0].shape)
        for j, axis in enumerate(np.eye(len(flat_params))):
            step = _RELATIVE_STEP * jnp.where(flat_params[j] == 0, 1.0, jnp.abs(flat_params[j]))
            derivative = (
                call_host(flat_params + step * axis, *arrays) - call_host(flat_params - step * axis, *arrays)
            ) / (2 * step)
            tangent += jnp.where(jnp.isfinite(derivative), derivative, 0.0) * tangents[0][j]
        return value, tangent

    return call_host(flat_params, *arrays)


def _validate_distributions(term: Term, result: Any, values: Mapping[str, Any]) -> list[Any]:
    """Return `result` as a list with one frozen SciPy distribution per variable, or raise ModelError."""
    members = list(result) if isinstance(result, list | tuple) else [result]
    if len(members) != len(term.variables) or not all(
        hasattr(member, "ppf") and hasattr(member, "dist") for member in members
    ):
        raise term.create_error(
            f"must return a frozen scipy.stats distribution for each of {', '.join(term.variables)}, "
            "or take them as arguments and return the log density.",
            values,
        )
    return members


def _compute_quantile(term: Term, j: int, values: Mapping[str, Any]) -> np.ndarray:
    return _validate_distributions(term, term.call(values), values)[j].ppf(values["_level"])
