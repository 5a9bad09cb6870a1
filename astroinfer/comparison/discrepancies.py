"""The statistical tests of the model check that need no replicated data.

They use NumPy alone, because importing SciPy would cost more than a tenth of a short fit.

Residuals at one posterior draw are pivotal: for data from the model they are independent standard normals
(Johnson 2007, Bayesian Analysis 2, 719). The median of several draws' p-values is below α with probability at
most 2α. Each test also has a minimum effect size, so that large data sets do not fail for trivial ones.
"""

import math
from collections.abc import Sequence

import numpy as np

from astroinfer.model.discrepancy import Discrepancy

MAX_NOISE_RATIO = 3.0  # of the fitted excess noise to the stated errors
MIN_RMS, MIN_OUTLIER_SIGMAS, MIN_COUNT_DEVIATION = 1.25, 5.0, 0.1
MIN_CORRELATION = 1 / 3  # at which the effective number of rows, n (1 − r) / (1 + r), is halved
CLIP_SIGMAS = 3.0
MEDIAN_ABSOLUTE_NORMAL = 0.67449
MIN_ROWS = 5
_MIN_CELL_COUNT, _MAX_SPLITS = 12, 6


def describe_large_residuals(name: str, ratio: float) -> str:
    """Return the failure sentence for residuals of `name` that are `ratio` times too large."""
    return (
        f"The residuals of {name} are {ratio:.1f} times the noise that the model predicts: the errors are "
        "probably underestimated, or the model lacks a component."
    )


def describe_outlier(name: str, location: str, sigmas: float, advice: str = "") -> str:
    """Return the failure sentence for the value of `name` at `location`, `sigmas` from the model."""
    return (
        f"The value of {name} at {location} is an outlier, {sigmas:.0f} robust standard deviations from the "
        f"model: probably a bad measurement or a typing error{advice and '; '}{advice}."
    )


def describe_correlation(name: str, axis: str, correlation: float, cause: str = "") -> str:
    """Return the failure sentence for residuals of `name` with a lag-1 `correlation` along `axis`."""
    return (
        f"The residuals of {name} are correlated along {axis} (lag-1 correlation {correlation:.2f}): "
        f"{cause or f'the model probably lacks a term in {axis}, or the noise is correlated'}."
    )


def compute_serial_correlation(residuals: np.ndarray) -> np.ndarray:
    """Compute the lag-1 correlation along the last axis, with outliers clipped."""
    centred = residuals - np.median(residuals, axis=-1, keepdims=True)
    limit = CLIP_SIGMAS * np.abs(centred).mean(axis=-1, keepdims=True)
    centred = np.clip(centred, -limit, limit)
    centred -= centred.mean(axis=-1, keepdims=True)
    return (centred[..., 1:] * centred[..., :-1]).sum(axis=-1) / ((centred**2).sum(axis=-1) + 1e-300)


def check_residuals(
    residuals: np.ndarray,
    name: str,
    axis: str,
    positions: np.ndarray,
    *,
    correlation_cause: str = "",
    outlier_advice: str = "",
    allows_outliers: bool = False,
) -> list[Discrepancy]:
    """Test standardised residuals for their size, for a gross outlier and for serial correlation.

    Parameters
    ----------
    residuals
        Shape (draws, rows), at a few posterior draws. Under the model, those of one draw are independent
        standard normals.
    name, axis
        The names of the measured column, and of the column along which residuals may be correlated.
    positions
        The values of `axis`, shape (rows,).
    correlation_cause, outlier_advice
        Clauses for the failure sentences, in the terms of the domain.
    allows_outliers
        Whether the noise model describes outliers, so that none is a failure.

    Returns
    -------
    list of Discrepancy
        Empty if there are fewer than five rows.
    """
    row_count = residuals.shape[1]
    if row_count < MIN_ROWS:
        return []
    magnitudes = np.abs(residuals)
    mean_square = float(np.median((np.minimum(magnitudes, CLIP_SIGMAS) ** 2).mean(axis=1)))
    medians = np.partition(magnitudes, row_count // 2, axis=1)[:, row_count // 2] + 1e-300
    ratio = float(np.median(magnitudes.max(axis=1) / medians))
    sigmas, worst_row = ratio * MEDIAN_ABSOLUTE_NORMAL, int(magnitudes.mean(axis=0).argmax())
    correlation = float(
        np.median(compute_serial_correlation(residuals[:, np.argsort(positions, kind="stable")]))
    )
    return [
        Discrepancy(
            _compute_chi_square_tail(mean_square * row_count, row_count) if mean_square > MIN_RMS**2 else 1.0,
            describe_large_residuals(name, float(np.median(medians)) / MEDIAN_ABSOLUTE_NORMAL),
        ),
        Discrepancy(
            compute_outlier_tail(ratio, row_count)
            if sigmas > MIN_OUTLIER_SIGMAS and not allows_outliers
            else 1.0,
            describe_outlier(name, f"{axis} = {positions[worst_row]:.12g}", sigmas, outlier_advice),
        ),
        Discrepancy(
            _compute_normal_tail((correlation + 1 / row_count) * row_count**0.5)
            if correlation > MIN_CORRELATION
            else 1.0,
            describe_correlation(name, axis, correlation, correlation_cause),
        ),
    ]


def check_upper_limit(draws: np.ndarray, limit: float, failure: str) -> Discrepancy:
    """Test whether a parameter that can absorb a misfit, such as a jitter, is certainly above a limit.

    Parameters
    ----------
    draws
        The parameter's posterior draws.
    limit
        The largest plausible value, in the parameter's unit.
    failure
        The sentence to report.

    Returns
    -------
    Discrepancy
        Its p-value is the posterior probability that the parameter is at most `limit`.
    """
    return Discrepancy(float(np.mean(draws <= limit)), failure)


def check_noise_scale(name: str, scales: np.ndarray, errors: np.ndarray) -> list[Discrepancy]:
    """Test the fitted noise `scales`, shape (draws, rows), against the stated `errors`, shape (rows,)."""
    has_error = errors > 0
    if not has_error.any() or np.isnan(scales).any():
        return []
    ratios = np.median(scales[:, has_error] / errors[has_error], axis=1)
    if not np.ptp(ratios):  # the user fixed the noise, and the residuals test it
        return []
    failure = (
        f"The fitted noise of {name} is {np.median(ratios):.1f} times the stated errors: {name}_error is "
        "probably underestimated or in the wrong unit, or a scatter parameter absorbs a missing component."
    )
    return [check_upper_limit(ratios, np.hypot(1, MAX_NOISE_RATIO), failure)]


def check_counts(
    observed: np.ndarray, simulated: np.ndarray, coordinates: str, cause: str
) -> list[Discrepancy]:
    """Compare the counts of observed and simulated objects by Pearson's χ², in cells of equal probability.

    Parameters
    ----------
    observed, simulated
        Coordinates of the objects, shapes (n, d) and (m, d), on comparable scales. The simulated objects are
        independent draws from the fitted model.
    coordinates, cause
        For the failure sentence: a phrase such as "in distance", and the likely cause.

    Returns
    -------
    list of Discrepancy
        One test; none if there are too few objects for two cells.
    """
    split_count = min(_MAX_SPLITS, (len(observed) // _MIN_CELL_COUNT).bit_length() - 1)
    if split_count < 1:
        return []
    cells: Sequence[tuple[np.ndarray, np.ndarray]] = [(observed, simulated)]
    for _ in range(split_count):
        cells = [half for cell in cells for half in _bisect_cell(*cell)]
    counts, expected = np.array([[len(points) for points in cell] for cell in cells], dtype=float).T
    weight = len(observed) / len(simulated)
    expected *= weight
    terms = (counts - expected) ** 2 / expected
    chi_square, dof, worst = terms.sum() / (1 + weight), len(cells) - 1, int(terms.argmax())
    is_large = (chi_square - dof) * (1 + weight) > MIN_COUNT_DEVIATION**2 * len(observed)
    failure = (
        f"The counts {coordinates} differ from the model's (χ² = {chi_square:.0f} in {len(cells)} cells; one "
        f"has {counts[worst]:,.0f} objects where {expected[worst]:,.0f} are expected): {cause}."
    )
    return [Discrepancy(_compute_chi_square_tail(chi_square, dof) if is_large else 1.0, failure)]


def compute_outlier_tail(ratio: float, row_count: int) -> float:
    """Return the probability that the largest of `row_count` normal magnitudes exceeds `ratio` medians.

    Given the median m, the magnitudes above it are independent normals truncated at m. The density of m is
    that of an order statistic, and is integrated on a grid.
    """
    lower_count, upper_count = row_count // 2, (row_count - 1) // 2
    half_width = 8 / row_count**0.5
    medians = np.geomspace(*(MEDIAN_ABSOLUTE_NORMAL * np.exp([-1.5 * half_width, half_width / 1.5])), 200)
    tail, far_tail = ([math.erfc(x / 2**0.5) + 1e-300 for x in factor * medians] for factor in (1, ratio))
    tail = np.array(tail)
    log_weights = (
        lower_count * np.log1p(-tail) + upper_count * np.log(tail) - medians**2 / 2 + np.log(medians)
    )
    weights = np.exp(log_weights - log_weights.max())
    exceedance = -np.expm1(upper_count * np.log1p(-np.minimum(far_tail / tail, 1 - 1e-16)))
    return float(weights @ exceedance / weights.sum())


def _bisect_cell(observed: np.ndarray, simulated: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Split a cell at the simulated median of its widest coordinate."""
    axis = int(simulated.var(axis=0).argmax())
    edge = np.median(simulated[:, axis])
    is_observed_low, is_simulated_low = observed[:, axis] < edge, simulated[:, axis] < edge
    return [
        (observed[is_observed_low], simulated[is_simulated_low]),
        (observed[~is_observed_low], simulated[~is_simulated_low]),
    ]


def _compute_normal_tail(score: float) -> float:
    return math.erfc(score / 2**0.5) / 2


def _compute_chi_square_tail(value: float, dof: int) -> float:
    """Return the upper tail probability of χ², in the approximation of Wilson & Hilferty (1931)."""
    variance = 2 / (9 * dof)
    return _compute_normal_tail(((value / dof) ** (1 / 3) - 1 + variance) / variance**0.5)
