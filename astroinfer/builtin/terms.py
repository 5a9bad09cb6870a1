"""The functions of a user's model file, called by argument name, with errors that cite the source line."""

import inspect
import re
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from astroinfer.errors import ModelError
from astroinfer.model.correlated import Correlated
from astroinfer.model.names import format_named_values

_UNTRACEABLE_ADVICE = (
    "Use jax.numpy and jnp.where, or put `traceable = False` in the file and use plain NumPy."
)
PRECOMPUTE_ADVICE = "Compute it beforehand, as a constant in the file or a column of the data."
# What JAX raises where a number is indexed, or passed to len, diff or another function of vectors.
_SCALAR_AS_VECTOR = re.compile(
    r"unsized object|0-d|0-dimensional|dimension 0|at least one.dimension|tuple index out of range"
)


def find_error_line(error: BaseException, file: str) -> int | None:
    """Return the last line of `file` in the traceback of `error`; None if it has none."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return lines[-1] if lines else None


def format_exception(error: BaseException) -> str:
    """Format the type and message of `error` as one line."""
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line}." if first_line else f"{type(error).__name__}."


@dataclass(frozen=True)
class Term:
    """One function of a model file.

    Attributes
    ----------
    example
        Values to show in error messages when the actual ones are tracers.
    file_sha256
        The hash of its file, if that is self-contained.
    variables
        The names of the variables whose distribution it defines. If they are among its arguments, it
        returns their log density.
    """

    name: str
    function: Callable[..., Any]
    variables: tuple[str, ...] = ()
    example: Mapping[str, Any] = field(default_factory=dict, compare=False)
    file_sha256: str = ""

    @property
    def source_key(self) -> str:
        """The term's part of the key of a stored trace; empty if there is no `file_sha256`."""
        return self.file_sha256 and repr((self.file_sha256, self.name, self.variables))

    @property
    def arguments(self) -> tuple[str, ...]:
        """The names of the function's arguments that have no default."""
        parameters = inspect.signature(self.function).parameters.values()
        return tuple(parameter.name for parameter in parameters if parameter.default is parameter.empty)

    @property
    def returns_log_density(self) -> bool:
        """Whether it returns a log density rather than a distribution."""
        return not set(self.variables).isdisjoint(self.arguments)

    @property
    def code(self) -> Any:
        return inspect.unwrap(self.function).__code__

    def format_location(self, line: int | None = None) -> str:
        """Format the file name, `line` (by default the function's last) and the function name."""
        line = line or max(number for _, _, number in self.code.co_lines() if number)
        return f"{Path(self.code.co_filename).name}, line {line}: {self.name}"

    def create_error(self, message: str, values: Mapping[str, Any], line: int | None = None) -> ModelError:
        """Create a ModelError that cites this term, its `line` and its argument `values` before `message`."""
        arguments = {name: values.get(name) for name in self.arguments}
        if any(isinstance(value, jax.core.Tracer) or value is None for value in arguments.values()):
            arguments = {name: self.example[name] for name in self.arguments if name in self.example}
        return ModelError(f"{self.format_location(line)}({format_named_values(arguments)}) {message}")

    def call(self, values: Mapping[str, Any]) -> Any:
        """Call the function with its arguments from `values`, converting any exception to ModelError."""
        try:
            return self.function(**{name: values[name] for name in self.arguments})
        except Exception as error:
            message = f"raised {format_exception(error)}"
            if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
                message = f"cannot be compiled ({type(error).__name__}). {_UNTRACEABLE_ADVICE}"
            elif isinstance(error, FloatingPointError):
                message = "makes NaN."
            elif _SCALAR_AS_VECTOR.search(str(error)):
                message += f" Each column arrives one row at a time, as a number. {PRECOMPUTE_ADVICE}"
            raise self.create_error(message, values, find_error_line(error, self.code.co_filename)) from None

    def split_value(self, value: Any) -> dict[str, Any]:
        """Split the last axis of `value` into a dict by variable name."""
        return {
            name: value[..., j] if len(self.variables) > 1 else value for j, name in enumerate(self.variables)
        }

    def build_distribution(self, values: Mapping[str, Any], shape: tuple[int, ...]) -> Any:
        """Return the term's distribution at `values`, after checking that it describes a value of `shape`."""
        if self.returns_log_density:
            return _LogDensity(self, values, shape)
        result = self.call(values)
        members = list(result) if isinstance(result, list | tuple) else [result]
        for item in (item for item in members if not hasattr(item, "log_prob")):
            advice = (
                _UNTRACEABLE_ADVICE
                if hasattr(item, "rvs")
                else (f"To return a log density instead, take {', '.join(self.variables)} as an argument.")
            )
            kind = "an array" if hasattr(item, "shape") else type(item).__name__
            raise self.create_error(f"returned {kind}, not a NumPyro distribution. {advice}", values)
        shapes, variable_count = (
            [_get_value_shape(member) for member in members],
            len(self.variables),
        )
        if isinstance(result, list | tuple) and (variable_count > 1 or len(members) != 1):
            shapes = [(*item, len(members)) for item in shapes]
        else:
            result = members[0]
        for item in (
            item for item in shapes if item not in (shape, (variable_count,) if variable_count > 1 else ())
        ):
            raise self.create_shape_error(item, shape, values)
        return result

    def create_shape_error(self, actual: tuple, expected: tuple, values: Mapping[str, Any]) -> ModelError:
        """Create the error for a result of shape `actual` instead of `expected`."""
        message = f"has shape {actual}, but {', '.join(self.variables) or 'it'} needs {expected}."
        if self.name == "measurement" and actual and not expected:
            message += (
                " It describes one row, which would count once for each element. For correlated rows, set "
                "group and give them the same label."
            )
        return self.create_error(message, values)

    def create_sampling_error(self) -> ModelError:
        """Create the error for an attempt to sample from a term that returns a log density."""
        return ModelError(f"{self.format_location()} returns a log density, but draws need a distribution.")


def _get_value_shape(distribution: Any) -> tuple[int, ...]:
    """The shape of the values that `distribution` describes; without ``shape()``, that of its terms."""
    if callable(getattr(distribution, "shape", None)):
        return tuple(distribution.shape())
    if isinstance(distribution, Correlated):
        return jnp.shape(distribution.covariance)[:1]
    try:
        return jnp.shape(jax.eval_shape(distribution.log_prob, np.zeros(())))
    except TypeError, ValueError, IndexError:  # it takes only vectors, so cannot repeat a single number
        return ()


@dataclass(frozen=True)
class _LogDensity:
    """An adapter that gives a log-density term the interface of a distribution."""

    term: Term
    values: Mapping[str, Any]
    size: tuple[int, ...]
    returns_log_density = True

    def log_prob(self, value: Any) -> Any:
        values = {**self.values, **self.term.split_value(value)}
        result, expected = (
            self.term.call(values),
            self.size[:-1] if len(self.term.variables) > 1 else self.size,
        )
        if not isinstance(result, float | int | np.ndarray | jax.Array):
            raise self.term.create_error(
                f"takes {self.term.variables[0]}, so must return a log density, not {type(result).__name__}.",
                values,
            )
        if jnp.shape(result) != expected:
            raise self.term.create_shape_error(jnp.shape(result), expected, values)
        return result

    def sample(self, key: Any) -> Any:
        raise self.term.create_sampling_error()
