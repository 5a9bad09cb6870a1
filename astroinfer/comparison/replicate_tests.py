"""The tests of the model check that compare the data with replicates, for noise of any distribution."""

from collections.abc import Callable, Mapping

import numpy as np

from astroinfer.comparison import discrepancies
from astroinfer.comparison.discrepancies import CLIP_SIGMAS, MEDIAN_ABSOLUTE_NORMAL
from astroinfer.model.discrepancy import Discrepancy

_HISTOGRAM_EDGES = np.linspace(-2, 2, 9) + 0.01  # offset, so that no discrete residual lies on an edge
_MIN_HISTOGRAM_DEVIATION = 0.25
_MIN_REPLICATES, _MAX_REPLICATES, _REPLICATED_ELEMENTS = 32, 256, 2**16


def select_draws(
    draws: Mapping[str, np.ndarray], row_count: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Select random `draws`, by name, at which to replicate data: fewer for a larger `row_count`."""
    count = np.clip(_REPLICATED_ELEMENTS // row_count, _MIN_REPLICATES, _MAX_REPLICATES)
    indices = rng.integers(len(next(iter(draws.values()))), size=count)
    return {name: values[indices] for name, values in draws.items()}


def impute_limits(observed: np.ndarray, replicates: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Replace each limit in `observed`, shape (rows,), by the first of `replicates` that satisfies it.

    `sides` is negative for an upper limit, positive for a lower one, and otherwise 0.
    """
    is_allowed = sides * (replicates - observed) > 0
    first_allowed = replicates[is_allowed.argmax(axis=0), np.arange(len(observed))]
    return np.where(is_allowed.any(axis=0), first_allowed, observed)


def check_replicates(
    observed: np.ndarray,
    replicates: np.ndarray,
    name: str,
    covariates: Mapping[str, np.ndarray],
    *,
    locate: Callable[[int], str] = lambda row: f"row {row + 1}",
    correlation_cause: str = "",
) -> list[Discrepancy]:
    """Test one column's residuals for size, outliers, distribution and correlation, against replicates.

    Parameters
    ----------
    observed
        Shape (rows,).
    replicates
        Posterior predictive data sets, shape (replicates, rows); at least 16.
    name
        The column's name.
    covariates
        Columns along which the residuals may be correlated, each of shape (rows,).
    locate
        Takes a row's index, and returns its description for a failure sentence.
    correlation_cause
        The likely cause of correlated residuals, in the terms of the domain.

    Returns
    -------
    list of Discrepancy
        Empty if there are fewer than five rows.
    """
    if len(observed) < discrepancies.MIN_ROWS:
        return []
    residuals = _standardise_rows(np.vstack([observed, replicates]))
    magnitudes = np.abs(residuals)
    rms = np.sqrt((np.minimum(magnitudes, CLIP_SIGMAS) ** 2).mean(axis=1)) + 1e-300
    scales = np.median(magnitudes, axis=1) / MEDIAN_ABSOLUTE_NORMAL
    # Over half of a discrete outcome's residuals may be zero.
    scales = np.maximum(scales, 0.01 if np.median(scales) > 0.5 else 1.0)
    sigmas = magnitudes.max(axis=1) / scales + 1e-300
    is_large = rms[0] > discrepancies.MIN_RMS * np.median(rms[1:])
    is_outlier = sigmas[0] > discrepancies.MIN_OUTLIER_SIGMAS
    tests = [
        Discrepancy(
            estimate_tail_probability(rms) if is_large else 1.0,
            discrepancies.describe_large_residuals(name, max(scales[0], rms[0])),
        ),
        Discrepancy(
            estimate_tail_probability(np.log(sigmas)) if is_outlier else 1.0,
            discrepancies.describe_outlier(name, locate(int(magnitudes[0].argmax())), sigmas[0]),
        ),
    ]
    # Either fault also distorts the histogram, and is the more specific diagnosis.
    if min(test.p_value for test in tests) > 1 / len(residuals):
        tests.append(_check_histogram(residuals, name))
    shuffled = np.random.default_rng(0).permutation(len(observed))  # ties must not follow the file's order
    for axis, positions in covariates.items():
        order = shuffled[np.argsort(positions[shuffled], kind="stable")]
        correlations = discrepancies.compute_serial_correlation(residuals[:, order])
        is_correlated = correlations[0] > discrepancies.MIN_CORRELATION
        tests.append(
            Discrepancy(
                estimate_tail_probability(correlations) if is_correlated else 1.0,
                discrepancies.describe_correlation(name, axis, correlations[0], correlation_cause),
            )
        )
    return tests


def estimate_tail_probability(statistics: np.ndarray) -> float:
    """Estimate the probability that a replicate's statistic is at least the data's.

    Beyond the largest replicate, the tail is extrapolated as an exponential that is fitted to the largest k,
    with its scale marginalised. That overstates the probability for any lighter tail.

    Parameters
    ----------
    statistics
        The data's value, followed by those of the replicates.
    """
    value, replicated = statistics[0], np.sort(statistics[1:])
    rank_probability = float(np.mean(statistics >= value))
    tail_count = min(32, len(replicated) // 2)
    threshold = replicated[-tail_count - 1]
    total_excess = (replicated[-tail_count:] - threshold).sum()
    if value <= replicated[-1] or total_excess <= 0:
        return rank_probability
    extrapolated = (
        (tail_count + 1) / len(statistics) * (1 + (value - threshold) / total_excess) ** -tail_count
    )
    return min(rank_probability, float(extrapolated))


def _standardise_rows(values: np.ndarray) -> np.ndarray:
    """Centre and scale each measurement robustly. The data take part, so they remain exchangeable."""
    trimmed_count = round(0.159 * len(values))
    central = np.sort(values, axis=0)[trimmed_count:-trimmed_count]
    scale = (central[-1] - central[0]) / 2
    if not scale.all():  # a count that is nearly always the same
        scale = np.where(scale > 0, scale, values.std(axis=0))
    return (values - central.mean(axis=0)) / np.where(scale > 0, scale, 1.0)


def _check_histogram(residuals: np.ndarray, name: str) -> Discrepancy:
    """Compare the histogram of the data's residuals, in the first row, with those of the replicates."""
    cumulative = np.transpose([np.count_nonzero(residuals < edge, axis=1) for edge in _HISTOGRAM_EDGES])
    counts = np.diff(cumulative, prepend=0, append=residuals.shape[1])
    expected = counts.mean(axis=0)
    deviations = np.sqrt(((counts - expected) ** 2 / (expected + 1)).sum(axis=1) / residuals.shape[1])
    return Discrepancy(
        estimate_tail_probability(deviations) if deviations[0] > _MIN_HISTOGRAM_DEVIATION else 1.0,
        f"The counts of the residuals of {name} differ from the model's by {deviations[0]:.0%}: the "
        "distribution probably has the wrong shape, as when the data mix populations or were selected.",
    )
