"""Static analysis of a jaxpr for affine dependence. A numerical test could miss a distant nonlinearity."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

CONSTANT, AFFINE, OTHER = 0, 1, 2
_LINEAR_PRIMITIVES = {
    "add",
    "sub",
    "neg",
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "slice",
    "concatenate",
    "stack",
    "unstack",
    "split",
    "transpose",
    "reduce_sum",
}


def infer_degrees(function: Callable[[Any], Sequence[Any]], example: Any) -> list[int]:
    """Classify the dependence of each output of `function` on its argument.

    Parameters
    ----------
    function
        A traceable function of one array that returns a sequence of arrays.
    example
        An array with the argument's shape and dtype.

    Returns
    -------
    list of int
        `CONSTANT`, `AFFINE` or `OTHER` for each output; `OTHER` unless a lower degree is proved.
    """
    return _propagate_degrees(jax.make_jaxpr(function)(example).jaxpr, [AFFINE])


def _propagate_degrees(jaxpr: Any, input_degrees: Sequence[int]) -> list[int]:
    """Return the degree of each output variable of `jaxpr`."""
    degree_by_id = {
        id(variable): degree for variable, degree in zip(jaxpr.invars, input_degrees, strict=True)
    }
    for equation in jaxpr.eqns:
        inputs, name = (
            [degree_by_id.get(id(atom), CONSTANT) for atom in equation.invars],
            equation.primitive.name,
        )
        if name in ("jit", "pjit"):
            inner = equation.params["jaxpr"]
            outputs = _propagate_degrees(getattr(inner, "jaxpr", inner), inputs)
        else:
            outputs = [_infer_primitive_degree(name, inputs, equation.params)] * len(equation.outvars)
        degree_by_id |= zip(map(id, equation.outvars), outputs, strict=True)
    return [degree_by_id.get(id(atom), CONSTANT) for atom in jaxpr.outvars]


def _infer_primitive_degree(name: str, inputs: Sequence[int], params: Any) -> int:
    """Return the output degree of the primitive `name`, given the degrees of its `inputs`."""
    if not any(inputs):
        return CONSTANT
    if name in _LINEAR_PRIMITIVES or (name == "convert_element_type" and params["new_dtype"] == "float64"):
        return max(inputs)
    if name in ("mul", "dot_general"):
        return min(sum(inputs), OTHER)
    return inputs[0] if name in ("div", "dynamic_slice") and not any(inputs[1:]) else OTHER
