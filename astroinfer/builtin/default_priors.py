"""Weakly informative default priors, scaled to the data and rounded."""

import math

import numpy as np

from astroinfer.sdk import Dataset, InputError, Parameter

POSITIVE = (0.0, math.inf)


def round_significant(value: float) -> float:
    """Round `value` to two significant figures."""
    return float(f"{value:.2g}")


def compute_median_and_range(data: Dataset, role: str) -> tuple[float, float]:
    """Return the rounded median of the column `role`, and its range plus twice the median error."""
    values = data.columns[role]
    errors = data.columns.get(f"{role}_error", np.zeros(len(values)))
    is_finite = np.isfinite(values + errors)
    if not is_finite.any():
        raise InputError(f"The column for '{role}' has no usable values.")
    median = float(np.median(values[is_finite]))
    width = round_significant(
        float(np.ptp(values[is_finite]) + 2 * np.median(errors[is_finite])) or abs(median) or 1.0
    )
    return round(median, 1 - math.floor(math.log10(width))), width


def create_location_parameter(name: str, data: Dataset, role: str, label: str = "") -> Parameter:
    """Create the location parameter `name`, with a wide normal prior about the median of the column
    `role`.
    """
    median, width = compute_median_and_range(data, role)
    return Parameter(name, f"Normal({median}, {2 * width})", label=label)


def create_scale_parameter(name: str, data: Dataset, role: str, label: str = "") -> Parameter:
    """Create the scale parameter `name`, with a half-normal prior as wide as the range of the column
    `role`.
    """
    return Parameter(
        name, f"HalfNormal({compute_median_and_range(data, role)[1]})", label=label, bounds=POSITIVE
    )
