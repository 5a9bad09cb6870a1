"""One test of a fitted model against its data."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Discrepancy:
    """One test of the model check, as `Model.check` returns it.

    Attributes
    ----------
    p_value
        The probability of so large a discrepancy in data from the model, or an upper bound on it.
    failure
        The sentence that is reported if the test fails: what was found, and its likely cause.
    """

    p_value: float
    failure: str


class Replicates(NamedTuple):
    """Posterior predictive data sets of one measured column, from a model that has no likelihood.

    Attributes
    ----------
    axis, x
        Name and values of the independent variable, shape (rows,).
    observed
        The measurements, shape (rows,).
    values
        Shape (replicates, rows). Rows 2i and 2i + 1 are from the same posterior draw.
    rows
        The index of each row in the data.
    """

    axis: str
    x: np.ndarray
    observed: np.ndarray
    values: np.ndarray
    rows: np.ndarray
