"""Likelihoods that are functions of the whole data set, which therefore cannot be padded or split."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from astroinfer.model.likelihood import Data, Likelihood

TERM_INDEX = "term index"
"""The key of each row's index among the model's terms. Rows are selected and reordered through it."""
_COMPLETE_MARKER = "all terms"
_OPERATIONS_PER_DENSITY = 10


@dataclass(frozen=True)
class WholeDataLikelihood(Likelihood):
    """A likelihood whose rows are its terms, and whose data are `constants` or are part of `outcome`.

    Attributes
    ----------
    complete_rows
        The original `rows`. While they are in use and unweighted, a program need not select terms.
    operation_count
        The estimated number of elementwise operations in one evaluation.
    not_pointwise
        If the terms are not those of single data: what the model needs for pointwise criteria.
    """

    complete_rows: Mapping[str, np.ndarray] = field(default_factory=dict)
    operation_count: float = 0.0
    not_pointwise: str = ""

    @classmethod
    def from_values(
        cls, outcome: Callable[..., Any], observed: str, values: np.ndarray, **fields: Any
    ) -> WholeDataLikelihood:
        """Build the likelihood of `values`, shape (terms, ...), which are NaN where they are not known."""
        rows = {TERM_INDEX: np.arange(len(values)), observed: values}
        return cls(outcome, observed, rows, complete_rows=rows, **fields)

    @property
    def cost(self) -> int:
        """The approximate number of density evaluations in one evaluation of the likelihood."""
        return max(int(self.operation_count / _OPERATIONS_PER_DENSITY), len(self))

    def padded(self) -> dict[str, np.ndarray]:
        """Return the rows, the constants and ``weight``. Nothing is padded."""
        data = {name: np.asarray(value) for name, value in {**self.rows, **self.constants}.items()}
        if self.weights is None and self.rows is self.complete_rows:
            data[_COMPLETE_MARKER] = np.zeros(0)
        return data | {"weight": np.ones(len(self)) if self.weights is None else self.weights}


def has_all_terms(data: Data) -> bool:
    """Return whether `data`, from `WholeDataLikelihood.padded`, has every term, in order and unweighted."""
    return _COMPLETE_MARKER in data
