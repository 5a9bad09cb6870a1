"""The arguments of a whole-data model: text as group indices, and the types that its code accepts."""

import hashlib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from astroinfer.builtin.user_function import FunctionError
from astroinfer.errors import InputError
from astroinfer.model import program_analysis
from astroinfer.model.definition import Problem
from astroinfer.model.likelihood import Data
from astroinfer.tables.raw_table import format_list

_PREFIX = "argument "  # keeps the user's names apart from the likelihood's own keys
_MAX_LISTED_LABELS = 12


@dataclass(frozen=True, eq=False)
class Arguments:
    """The values that a function receives, apart from parameters.

    Attributes
    ----------
    arrays
        Numeric arrays by argument name, or by ``TABLE.COLUMN``.
    scalars
        Python values, likewise.
    labels
        For each array that was text, the label of each index.
    is_traced
        Whether `arrays` are inputs of the compiled programs, which other data of the same shapes then reuse.
        Otherwise the function receives them as NumPy arrays.
    """

    arrays: Mapping[str, np.ndarray]
    scalars: Mapping[str, Any]
    labels: Mapping[str, np.ndarray]
    is_traced: bool = True

    @classmethod
    def from_problem(cls, problem: Problem, names: Collection[str]) -> Arguments:
        """Collect the arguments `names` from the data and the options of `problem`."""
        values = problem.data.columns | problem.data.arrays
        # A table's columns keep their order: they may be those of a matrix.
        values = {
            key: values[key] for name in sorted(names) for key in values if key.partition(".")[0] == name
        }
        scalars = {name: value for name, value in problem.options.items() if name in names}
        scalars = {name: value for name, value in scalars.items() if name not in values and value is not None}
        scalars |= {key: array.item() for key, array in values.items() if not array.ndim}
        arrays = {key: array.view() for key, array in values.items() if array.ndim}
        labels = _assign_labels({key: array for key, array in arrays.items() if array.dtype.kind == "U"})
        for key, vocabulary in labels.items():
            order = np.argsort(vocabulary)
            arrays[key] = order[np.searchsorted(vocabulary, arrays[key], sorter=order)]
        for array in arrays.values():
            array.flags.writeable = False
        return cls(arrays, scalars, labels)

    @property
    def constants(self) -> dict[str, np.ndarray]:
        """The entries of `Likelihood.constants`, in the order in which JAX flattens them."""
        return {_PREFIX + key: self.arrays[key] for key in sorted(self.arrays)} if self.is_traced else {}

    @property
    def signature(self) -> tuple:
        """A key that is equal for data on which a traced function is the same program."""
        shapes = tuple((key, a.shape, a.dtype.kind, _get_value_kind(a)) for key, a in self.arrays.items())
        return shapes, repr(self.scalars)

    def compute_hash(self) -> str:
        """Hash all that a function's traced program can depend on: for traced arrays, not their values."""
        shapes = [(key, array.shape, array.dtype.str) for key, array in self.arrays.items()]
        digest = hashlib.sha256(repr((shapes, self.scalars, self.is_traced)).encode())
        for array in () if self.is_traced else self.arrays.values():
            digest.update(array.tobytes())
        return digest.hexdigest()

    def bind(self, data: Data) -> dict[str, Any]:
        """Return the function's keywords, with the traced arrays from `data`."""
        keywords: dict[str, Any] = {}
        arrays = {key: data[_PREFIX + key] for key in self.arrays} if self.is_traced else self.arrays
        for key, value in {**arrays, **self.scalars}.items():
            table, dot, column = key.partition(".")
            keywords[table] = {**keywords.get(table, {}), column: value} if dot else value
        return keywords

    def convert_types(self, dtypes: Mapping[str, Any], is_traced: bool) -> Arguments:
        """Return a copy in which the arrays in `dtypes` have those types."""
        arrays = {key: a.astype(dtypes[key]) if key in dtypes else a for key, a in self.arrays.items()}
        return replace(self, arrays=arrays, is_traced=is_traced)

    def check_indices(self, closed_program: Any, location: str) -> None:
        """Raise InputError if the jaxpr, whose last inputs are `constants`, indexes out of bounds."""
        inputs = [None] * (len(closed_program.jaxpr.invars) - len(self.constants)) + [
            *self.constants.values()
        ]
        if overflow := program_analysis.find_index_overflow(closed_program, inputs):
            names = [
                k for k, a in self.arrays.items() if a.dtype.kind == "i" and 0 <= a.max() - overflow[0] <= 1
            ]
            raise InputError(
                f"{location}: the index {overflow[0]}{f', from {format_list(names)},' * bool(names)} is "
                "beyond an "
                f"array of length {overflow[1]}. Indices start at 0; a column of text is numbered for you."
            )

    def describe_labels(self) -> tuple[dict[str, list[str]], list[str]]:
        """Return the labels of each text column of the main table, in the order of the indices, and notes."""
        labels = {key: vocabulary.tolist() for key, vocabulary in self.labels.items() if "." not in key}
        notes = [
            f"The model receives {key} as an index: "
            f"{format_list([f'{i} is {label}' for i, label in enumerate(names)], _MAX_LISTED_LABELS)}."
            for key, names in labels.items()
        ]
        return labels, notes


def get_argument_name(key: str) -> str:
    """Return the key in `Arguments.arrays` for a `key` in `Arguments.constants`."""
    return key.removeprefix(_PREFIX)


def find_accepted_types[T](
    arguments: Arguments, attempt: Callable[[Arguments], T], may_trace: bool = True
) -> tuple[Arguments, T]:
    """Find types of the arrays for which a function does not raise.

    Numbers are floats, since integer arithmetic can overflow or truncate without an error. Whole numbers
    become integers, or booleans if they are 0 and 1, only in the arrays where the function needs that.

    Parameters
    ----------
    arguments
        The arguments as read.
    attempt
        Calls the function, and raises `FunctionError` if it fails.
    may_trace
        Whether to prefer traced arrays.

    Returns
    -------
    tuple
        The accepted arguments, and the result of `attempt` for them.
    """
    errors: list[FunctionError] = []

    def try_types(dtypes: Mapping[str, Any], is_traced: bool = False) -> tuple[Arguments, T] | None:
        candidate = arguments.convert_types(dtypes, is_traced)
        try:
            return candidate, attempt(candidate)
        except FunctionError as error:
            errors.extend([] if is_traced else [error])
            return None

    if accepted := (may_trace and try_types({}, True)) or try_types({}):
        return accepted
    kinds = {key: kind for key, array in arguments.arrays.items() if (kind := _get_value_kind(array))}
    integers = dict.fromkeys(kinds, int)
    candidates = [integers, kinds, *({k: int for k in kinds if k != key} for key in kinds)]
    for i, dtypes in enumerate(candidates):
        if dtypes and dtypes not in candidates[:i] and (accepted := try_types(dtypes)):
            break
    else:
        is_type_error = len(errors) > 1 and any(
            word in str(errors[0]).lower() for word in ("float", "integer")
        )
        raise errors[is_type_error]
    for key in list(dtypes):
        simpler = [{k: dtype for k, dtype in dtypes.items() if k != key}, {**dtypes, key: kinds[key]}]
        for other in (other for other in simpler if other and other != dtypes):
            if result := try_types(other):
                dtypes, accepted = other, result
                break
    return (may_trace and try_types(dtypes, True)) or accepted


def _get_value_kind(array: np.ndarray) -> type | None:
    """Return bool or int if the floats in `array` are all of that kind; otherwise None."""
    with suppress(TypeError), np.errstate(invalid="ignore"):
        if array.dtype.kind == "f" and not np.any(array % 1) and np.all(np.abs(array) < 2**53):
            return bool if np.isin(array, (0, 1)).all() else int
    return None


def _assign_labels(columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the labels of each text column, in the order of their indices.

    A column that refers to the rows of a further table gets those rows' indices. Otherwise columns of the
    same name share a numbering, in order of first appearance.
    """
    keys = {
        key: c for key, c in columns.items() if "." in key and c.ndim == 1 and len(np.unique(c)) == len(c)
    }
    labels = {}
    for key, column in columns.items():
        table, _, name = key.rpartition(".")
        namesakes = [other for other in columns if other.rpartition(".")[2] == name]
        references = [
            other
            for other, values in keys.items()
            if key not in keys
            and other.rpartition(".")[0] != table
            and np.isin(column, values).mean() > (0 if other in namesakes else 0.5)
        ]
        if references:
            reference = max(references, key=lambda other: other in namesakes)
            if len(unknown := np.setdiff1d(column, keys[reference])):
                raise InputError(
                    f"The column '{key}' has {format_list([f'{label!r}' for label in unknown.tolist()])}, "
                    f"which {reference} lacks. Add a row for each, or correct the spelling."
                )
            labels[key] = keys[reference]
        else:
            namesakes.sort(key=lambda other: (other not in keys, "." in other))
            values = np.concatenate([columns[other].ravel() for other in namesakes])
            labels[key] = values[np.sort(np.unique(values, return_index=True)[1])]
    return labels
