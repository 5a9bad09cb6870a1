"""Static analysis of traced programs: their dependencies, their cost, and the bounds of their indices."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_ASSUMED_ITERATIONS = 50  # of a while loop
_LINEAR_ALGEBRA_SPEEDUP = 8  # floating-point operations in the time of one elementwise operation
_VALUE_PRESERVING = frozenset(
    {"broadcast_in_dim", "convert_element_type", "copy", "expand_dims", "reshape", "squeeze", "transpose"}
)


def find_dependencies(program: Any) -> list[frozenset[int]]:
    """Return the indices of the inputs that each output of the jaxpr `program` may depend on."""
    sources = {id(variable): frozenset([index]) for index, variable in enumerate(program.invars)}
    for equation in program.eqns:
        merged = frozenset().union(*(sources.get(id(variable), ()) for variable in equation.invars))
        sources |= dict.fromkeys(map(id, equation.outvars), merged)
    return [sources.get(id(variable), frozenset()) for variable in program.outvars]


def count_operations(program: Any) -> float:
    """Estimate the cost of the jaxpr `program`, in elementwise operations."""
    total = 0.0
    for equation in program.eqns:
        name = equation.primitive.name
        if inner_programs := list(_iterate_inner_programs(equation)):
            repeats = _ASSUMED_ITERATIONS if name == "while" else equation.params.get("length", 1)
            total += repeats * sum(map(count_operations, inner_programs))
            continue
        size = max((math.prod(getattr(item.aval, "shape", ())) for item in equation.outvars), default=0)
        if name == "dot_general":
            contracted_axes = equation.params["dimension_numbers"][0][0]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted_axes)
            size *= 1 + depth / _LINEAR_ALGEBRA_SPEEDUP
        elif name in ("cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"):
            size *= 1 + equation.invars[0].aval.shape[-1] / _LINEAR_ALGEBRA_SPEEDUP
        total += 1 + size
    return total


def find_index_overflow(closed_program: Any, inputs: Sequence[Any]) -> tuple[int, int] | None:
    """Find an index from the data that is out of bounds, which JAX would clamp without an error.

    Parameters
    ----------
    closed_program
        A closed jaxpr.
    inputs
        The value of each of its inputs; None where it is not known.

    Returns
    -------
    tuple of int or None
        The index, and the length of the axis that it indexes.
    """
    return _trace_largest_values(closed_program, [_get_largest_integer(value) for value in inputs])[1]


def _trace_largest_values(closed_program: Any, largest_inputs: list) -> tuple[list, tuple[int, int] | None]:
    """Propagate the largest element of each known integer array, and stop at the first overflow."""
    program = closed_program.jaxpr
    largest = dict(zip(map(id, program.invars), largest_inputs, strict=True))
    largest |= zip(map(id, program.constvars), map(_get_largest_integer, closed_program.consts), strict=True)

    def read_largest(variable: Any) -> int | None:
        return _get_largest_integer(variable.val) if hasattr(variable, "val") else largest.get(id(variable))

    for equation in program.eqns:
        name, values = equation.primitive.name, list(map(read_largest, equation.invars))
        if all(value is None for value in values):
            continue
        results: list = []
        first, last = values[0], values[-1]
        if name == "jit":
            results, overflow = _trace_largest_values(equation.params["jaxpr"], values)
            if overflow:
                return [], overflow
        elif name in _VALUE_PRESERVING or name == "select_n":  # its first case is the non-negative index
            results = [values[name == "select_n"]]
        elif (
            name in ("add", "sub")
            and first is not None
            and last is not None
            and not equation.invars[1].aval.shape
        ):
            results = [first + last if name == "add" else first - last]
        elif name == "gather" and values[1] is not None and "CLIP" not in str(equation.params["mode"]):
            axes = equation.params["dimension_numbers"].start_index_map
            if len(axes) == 1 and values[1] >= (length := equation.invars[0].aval.shape[axes[0]]):
                return [], (values[1], length)
        largest |= zip(map(id, equation.outvars), results, strict=False)
    return list(map(read_largest, program.outvars)), None


def _get_largest_integer(value: Any) -> int | None:
    is_integer = isinstance(value, int) or np.dtype(getattr(value, "dtype", float)).kind in "iu"
    return int(np.max(np.asarray(value))) if is_integer and np.size(value) else None


def _iterate_inner_programs(equation: Any) -> Iterator[Any]:
    for value in equation.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if hasattr(program := getattr(item, "jaxpr", item), "eqns"):
                yield program
