"""Refusing a model file whose functions treat one row as if it were the whole table.

A compiled function receives one row, so the mean of a column is that row's value. A grouped or plain NumPy
function receives padded or repeated rows. None of these raises, and each changes the likelihood.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.builtin import numpy_callbacks
from astroinfer.builtin.terms import PRECOMPUTE_ADVICE, Term
from astroinfer.errors import ModelError
from astroinfer.model.likelihood import Likelihood

_REDUCTIONS = re.compile(r"reduce_(sum|prod|max|min)$|arg(max|min)$|cum|sort$|dot_general$")
_REDUCTION_CALL = re.compile(
    r"\b((nan)?(mean|average|median|std|var|sum|prod|max|min|percentile|quantile|cumsum|cumprod)"
    r"|ptp|diff|gradient|roll|sort|argsort|len|zscore)\(|\.(size|shape)\b"
)
_PROBE_ROWS = 13  # a prime, so that it rarely equals the length of a parameter vector
_MIN_BROADCAST_ROWS = 5
_ROW, _OBSERVED, _PARAMETER = "row", "observed", "parameter"


class _Operation(NamedTuple):
    """A traced primitive: its first operand's shape, the kinds of input that it depends on, and its line."""

    name: str
    shape: tuple[int, ...]
    sources: frozenset[str]
    line: int | None


def check_terms(terms: Mapping[str, Term], params: Mapping[str, Any], likelihood: Likelihood) -> None:
    """Raise `ModelError`, with the line, if a function's result depends on how rows are passed to it.

    Parameters
    ----------
    terms
        The model file's functions by name.
    params
        Values of the parameters that the priors allow.
    likelihood
        The hierarchy built from `terms`.
    """
    levels, is_grouped = likelihood.levels, likelihood.owner is not None
    columns = dict(likelihood.rows)
    observed = columns.pop(levels.key)
    observed = observed if len(levels.observed) > 1 else observed[..., None]
    columns |= {name: observed[..., j] for j, name in enumerate(levels.observed)}
    # Any distinct values serve as true values. These lie in the support of most populations.
    fractions = np.random.default_rng(0).uniform(0.3, 0.7, (len(levels.true), len(likelihood)))
    for name, (low, high), fraction in zip(levels.true, levels.bounds, fractions, strict=True):
        start = low if np.isfinite(low) else min(high - 1, 0)
        columns[name] = start + fraction * (high - start if np.isfinite(high) else 1)
    sizes = np.bincount(likelihood.owner) if likelihood.owner is not None else np.ones(1, int)

    for term in (term for term in terms.values() if term.variables):
        arguments = {name: columns[name] for name in (*term.arguments, *term.variables) if name in columns}
        if not likelihood.traceable or not is_grouped or term.name == "population":
            first_rows = {name: array.reshape(len(array), -1) for name, array in arguments.items()}
            width = 1 if term.name == "population" else sizes.max()
            flat = {
                name: np.broadcast_to(array[:, :width], (len(array), width)).ravel()
                for name, array in first_rows.items()
            }
            (check_single_row if likelihood.traceable else check_elementwise)(term, params, flat)
        elif term.variables == levels.observed:
            short = np.flatnonzero(sizes < sizes.max())
            # A group of one row hides the fault: its padding has the same mean.
            for index in short[np.argsort(sizes[short] < 2, kind="stable")][:1]:
                group = {
                    name: array[index, : sizes[index]] if array.ndim > 1 else array[index]
                    for name, array in arguments.items()
                }
                check_group_padding(term, params, group, int(sizes.max()))


def check_single_row(term: Term, params: Mapping[str, Any], columns: Mapping[str, np.ndarray]) -> None:
    """Raise `ModelError` if `term`, which is compiled for one row, reduces over it or repeats it.

    Parameters
    ----------
    term
        A function of the model file.
    params
        Values of the parameters.
    columns
        The other arguments, and the quantities that `term` describes, each of shape (rows,).
    """
    row_count = len(next(iter(columns.values())))
    operations = _trace(term, params, {name: column[0] for name, column in columns.items()})
    # A reduction of one number is harmless in itself, as is the sum in a hand-made log density.
    suspects = [
        operation
        for operation in operations
        if _REDUCTIONS.match(operation.name)
        and _ROW in operation.sources
        and np.prod(operation.shape) == 1
        and not (operation.shape and _PARAMETER in operation.sources)
    ]
    if suspects:
        suspect = min(suspects, key=lambda operation: _PARAMETER in operation.sources)
        indices = np.linspace(0, row_count - 1, _PROBE_ROWS).astype(int)

        def evaluate_both(params: Any, rows: Any) -> tuple[Any, Any]:
            separate = jax.vmap(lambda row: _compute_log_density(term, params | row))(rows)
            return separate.sum(), jnp.sum(_compute_log_density(term, params | rows))

        try:
            rows = {name: column[indices] for name, column in columns.items()}
            totals = jax.jit(evaluate_both)(dict(params), rows)
            is_changed = _differ(*totals) if np.isfinite(totals).any() else _PARAMETER not in suspect.sources
        except ModelError, TypeError, ValueError:  # it takes no vectors, so only its operand can decide
            is_changed = _PARAMETER not in suspect.sources
        if is_changed:
            raise ModelError(
                f"{term.format_location(suspect.line)}() reduces over a column, but receives one row at a "
                f"time, so the result is that row's own value. {PRECOMPUTE_ADVICE}"
            )
    if term.returns_log_density and row_count >= _MIN_BROADCAST_ROWS:
        repeated = [op for op in operations if _OBSERVED in op.sources and row_count in op.shape]
        if repeated and not any(op.name == "exp" for op in repeated):  # a mixture sums densities, not logs
            raise ModelError(
                f"{term.format_location(repeated[0].line)}() repeats one row's {', '.join(term.variables)} "
                "along "
                f"{row_count} elements, the number of rows, so each datum would count {row_count} times. "
                "Describe one row, or set group and give correlated rows the same label."
            )


def check_group_padding(term: Term, params: Mapping[str, Any], group: Mapping[str, Any], width: int) -> None:
    """Raise `ModelError` if padding a `group`'s columns to `width` rows changes `term`'s log density."""
    row_count = len(group[term.variables[0]])
    indices = np.where(np.arange(width) < row_count, np.arange(width), 0)
    padded = {name: value[indices] if np.ndim(value) else value for name, value in group.items()}

    def evaluate_both(params: Any, *variants: Any) -> list[Any]:
        return [jnp.atleast_1d(_compute_log_density(term, params | rows))[:row_count] for rows in variants]

    try:
        is_changed = _differ(*jax.jit(evaluate_both)(dict(params), dict(group), padded))
    except ModelError, TypeError, ValueError:  # it takes only `width` rows; the fit reports other faults
        return
    if is_changed:
        raise ModelError(
            f"{term.format_location(_find_reduction_line(term))}() reduces over a group's rows, but groups "
            f"shorter than {width} rows are padded with their first row, which changes the result. "
            f"{PRECOMPUTE_ADVICE}"
        )


def check_elementwise(term: Term, params: Mapping[str, Any], columns: Mapping[str, np.ndarray]) -> None:
    """Raise `ModelError` if a plain NumPy `term` gives a row a density that depends on the other rows."""
    row_count = len(next(iter(columns.values())))
    indices = np.random.default_rng(0).permutation(row_count)[:64]

    def evaluate(rows: np.ndarray) -> np.ndarray:
        return numpy_callbacks.compute_log_density(
            term, {**params, **{name: array[rows] for name, array in columns.items()}}
        )

    try:
        with np.errstate(all="ignore"):
            together = evaluate(indices)
            subsets = np.array_split(np.arange(len(indices)), min(len(indices), 4))
            is_changed = any(
                _differ(together[subset], evaluate(indices[subset].repeat(2))[1::2]) for subset in subsets
            )
    except ModelError, IndexError:  # the fit reports it, with the values that fail
        return
    if is_changed:
        raise ModelError(
            f"{term.format_location(_find_reduction_line(term))}() gives each row a result that depends on "
            f"the other rows, but it receives rows repeated and in any order. {PRECOMPUTE_ADVICE}"
        )


def _compute_log_density(term: Term, values: Mapping[str, Any]) -> Any:
    """The log density of the values that `term` describes, for one row or, unsummed, for a vector of rows."""
    result = term.call(values)
    if term.returns_log_density:
        return result
    targets = [values[name] for name in term.variables]
    if isinstance(result, list | tuple):
        return sum(member.log_prob(target) for member, target in zip(result, targets, strict=True))
    if len(targets) == 1:
        return result.log_prob(targets[0])
    logs = result.log_prob(jnp.stack(targets, axis=-1))
    return logs if getattr(result, "event_shape", ()) else logs.sum(axis=-1)


def _differ(first: Any, second: Any) -> bool:
    return not np.allclose(first, second, rtol=1e-9, atol=1e-9, equal_nan=True)


def _trace(term: Term, params: Mapping[str, Any], row: Mapping[str, Any]) -> list[_Operation]:
    """The operations of `term` for one row; none if it raises, which the fit then reports."""
    values = {**params, **row}
    names = [name for name in term.arguments if name in values]

    def call(*arguments: Any) -> None:
        term.call(dict(zip(names, arguments, strict=True)))

    try:
        program = jax.make_jaxpr(call)(*(values[name] for name in names)).jaxpr
    except ModelError:
        return []
    sources = [
        frozenset([_PARAMETER] if name in params else [_ROW, _OBSERVED] if name in term.variables else [_ROW])
        for name in names
    ]

    def find_line(equation: Any) -> int | None:
        frames = getattr(equation.source_info.traceback, "frames", ())
        return next((frame.line_num for frame in frames if frame.file_name == term.code.co_filename), None)

    return list(_walk(program, sources, find_line))


def _walk(program: Any, sources: list[frozenset], find_line: Callable) -> Iterator[_Operation]:
    known = dict(zip(map(id, program.invars), sources, strict=True))
    for equation in program.eqns:
        inputs = [known.get(id(variable), frozenset()) for variable in equation.invars]
        merged, line = frozenset().union(*inputs), find_line(equation)
        known |= dict.fromkeys(map(id, equation.outvars), merged)
        if equation.primitive.name in ("jit", "pjit"):
            inner = equation.params["jaxpr"]
            yield from _walk(getattr(inner, "jaxpr", inner), inputs, lambda _, line=line: line)
        elif inputs:
            yield _Operation(equation.primitive.name, equation.invars[0].aval.shape, merged, line)


def _find_reduction_line(term: Term) -> int | None:
    """The first line of `term` that calls a reduction, or else that indexes an argument."""
    try:
        lines, start = inspect.getsourcelines(term.code)
    except OSError:
        return None
    for pattern in (_REDUCTION_CALL, re.compile(rf"\b({'|'.join(term.arguments)})\[")):
        for number, text in enumerate(lines, start):
            if pattern.search(text.partition("#")[0]):
                return number
    return None
