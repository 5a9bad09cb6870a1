"""Monte Carlo estimators of the entropy of a predictive distribution, in nats."""

import math
from typing import NamedTuple

import numpy as np

MAX_BIAS = 0.05  # nats; above this, the draws are too sparse to represent the predictive distribution
_MAX_CELLS = 8192
_VARIANCE_RATIO = 1.3  # ratio of adjacent variance levels
_NEIGHBOUR_COUNT = 12
_UNIT_NORMAL_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)


class Information(NamedTuple):
    """Predictive entropy minus mean noise entropy, in nats, for each of n candidates.

    Attributes
    ----------
    terms
        Contribution of each draw, shape (n, draws). Their scatter gives the Monte Carlo error.
    bias_magnitude
        Absolute value of the bias correction applied to `value`.
    saturated
        Whether the draws were too sparse for quadrature, so that `value` is from
        `estimate_knn_information`.
    """

    value: np.ndarray
    terms: np.ndarray
    bias_magnitude: np.ndarray
    saturated: np.ndarray


def estimate_normal_information(
    mean: np.ndarray, deviation: np.ndarray, rng: np.random.Generator
) -> Information:
    """Estimate the mutual information between a normal outcome and the parameters.

    Parameters
    ----------
    mean
        Mean of the outcome, shape (n, draws).
    deviation
        Standard deviation of the outcome, shape (n, draws).
    rng
        Random number generator.

    Returns
    -------
    Information
        The estimates for the n candidates.
    """
    cell_counts = 2 * (np.ptp(mean, axis=1) + 11 * deviation.max(axis=1)) / deviation.min(axis=1)
    fits_grid, count = cell_counts < _MAX_CELLS, len(mean)
    if fits_grid.all():
        value, terms, bias_magnitude = _integrate_by_convolution(mean, deviation, cell_counts.max())
    else:
        value, terms, bias_magnitude = np.zeros(count), np.zeros(mean.shape), np.full(count, np.inf)
        if fits_grid.any():
            value[fits_grid], terms[fits_grid], bias_magnitude[fits_grid] = _integrate_by_convolution(
                mean[fits_grid], deviation[fits_grid], cell_counts[fits_grid].max()
            )
    saturated = bias_magnitude > MAX_BIAS
    if saturated.any():
        outcomes = mean[saturated] + deviation[saturated] * rng.normal(size=mean.shape[1])
        knn_estimate = estimate_knn_information(
            outcomes[..., None], _UNIT_NORMAL_ENTROPY + np.log(deviation[saturated])
        )
        value[saturated], terms[saturated], bias_magnitude[saturated] = knn_estimate
    return Information(value, terms, bias_magnitude, saturated)


def estimate_knn_information(
    outcomes: np.ndarray, noise_entropy: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Estimate mutual information by the Kozachenko-Leonenko estimator, which does not saturate.

    Parameters
    ----------
    outcomes
        One simulated outcome for each draw, shape (n, draws, components).
    noise_entropy
        Entropy of the outcome given each draw, or an unbiased estimate of it, shape (n, draws).

    Returns
    -------
    tuple[numpy.ndarray, numpy.ndarray, numpy.ndarray]
        The fields `value`, `terms` and `bias_magnitude` of `Information`.
    """
    terms = _estimate_surprisal(outcomes, _NEIGHBOUR_COUNT) - noise_entropy
    # The bias grows with k, so estimate it from the difference between two values of k.
    bias_magnitude = np.abs(
        (_estimate_surprisal(outcomes, _NEIGHBOUR_COUNT // 3) - noise_entropy - terms).mean(axis=1)
    )
    return terms.mean(axis=1), terms, bias_magnitude


def _estimate_surprisal(outcomes: np.ndarray, k: int) -> np.ndarray:
    """Estimate the negative log density at each outcome from the distance to its `k`th neighbour."""
    _, size, d = outcomes.shape
    if d == 1:
        order = np.argsort(outcomes[..., 0], axis=1)
        sorted_values = np.take_along_axis(outcomes[..., 0], order, axis=1)
        padded = np.pad(sorted_values, ((0, 0), (k, k)), constant_values=(-np.inf, np.inf))
        radius = np.full(sorted_values.shape, np.inf)
        for j in range(k + 1):
            window_radius = np.maximum(
                sorted_values - padded[:, j : j + size], padded[:, j + k : j + k + size] - sorted_values
            )
            np.minimum(radius, window_radius, out=radius)
        log_volume = np.empty(sorted_values.shape)
        np.put_along_axis(log_volume, order, np.log(2 * radius), axis=1)
    else:
        log_volume = np.array([_compute_log_volumes(points, k) for points in outcomes])
    return log_volume + np.sum(1 / np.arange(k, size))  # the sum is ψ(size) − ψ(k)


def _compute_log_volumes(points: np.ndarray, k: int) -> np.ndarray:
    """Return the log volume of the whitened cube that reaches each point's `k`th neighbour."""
    from scipy.spatial import KDTree

    cholesky = np.linalg.cholesky(np.cov(points.T))
    whitened = np.linalg.solve(cholesky, points.T).T
    radius = KDTree(whitened).query(whitened, [k + 1], p=np.inf)[0][:, 0]
    return len(cholesky) * np.log(2 * radius) + np.log(cholesky.diagonal()).sum()


def _integrate_by_convolution(
    mean: np.ndarray, deviation: np.ndarray, cell_count: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Integrate the entropy on a grid with spacing of half the minimum `deviation`, by FFT convolution.

    Each draw is split between two cells and two variance levels, preserving its mean and variance. Each
    level's histogram is convolved with the Gaussian of that variance, so the cost depends little on the
    grid size.
    """
    count, size = mean.shape
    length = 2 ** math.ceil(math.log2(cell_count + 2))
    cells_per_unit = 2 / deviation.min(axis=1, keepdims=True)
    origin = mean.min(axis=1, keepdims=True) - 5.5 * deviation.max(axis=1, keepdims=True)
    position = ((mean - origin) * cells_per_unit).astype("f4")
    variance = ((deviation * cells_per_unit) ** 2).astype("f4")
    noise_entropy = _UNIT_NORMAL_ENTROPY + 0.5 * np.log(variance).mean(axis=1, dtype=float)
    cell = np.floor(position)
    cell_fraction = position - cell
    variance -= cell_fraction * (1 - cell_fraction)
    min_variance = 3.74  # 2² minus the maximum variance added by splitting between cells
    level_position = np.log(variance / min_variance) / math.log(_VARIANCE_RATIO)
    level = np.floor(level_position)
    level_fraction = np.expm1((level_position - level) * math.log(_VARIANCE_RATIO)) / (_VARIANCE_RATIO - 1)
    level_variances = min_variance * _VARIANCE_RATIO ** np.arange(int(level.max()) + 2)

    # Bin the two halves of the draws separately: their divergence estimates the finite-sample bias.
    half_index, shape = np.arange(size) >= size // 2, (count, 2, len(level_variances), length)
    offsets = (2 * np.arange(count)[:, None] + half_index) * (len(level_variances) * length)
    index = (offsets + (level * length + cell).astype(int)).ravel()
    joint_fraction = cell_fraction * level_fraction
    counts = np.zeros(math.prod(shape))
    for shift, weight in (
        (0, 1 - cell_fraction - level_fraction + joint_fraction),
        (1, cell_fraction - joint_fraction),
        (length, level_fraction - joint_fraction),
        (length + 1, joint_fraction),
    ):
        counts[shift:] += np.bincount(index, weight.ravel(), len(counts) - shift)
    kernels = np.exp(-2 * level_variances[:, None] * (np.pi * np.fft.rfftfreq(length)) ** 2)
    density = np.fft.irfft((np.fft.rfft(counts.reshape(shape)) * kernels).sum(axis=2)).clip(1e-14) / size

    total_density = density.sum(axis=1)
    surprisal = -np.log(total_density)
    entropy = (total_density * surprisal).sum(axis=1)
    bias = entropy + (density * np.log(density / density.sum(axis=2, keepdims=True))).sum(axis=(1, 2))
    term_table = (
        np.fft.irfft(np.fft.rfft(surprisal)[:, None] * kernels)
        - _UNIT_NORMAL_ENTROPY
        - 0.5 * np.log(level_variances)[:, None]
    )
    nearest = (np.rint(level_position) * length + np.rint(position)).astype(int)
    return (
        entropy - noise_entropy + bias,
        np.take_along_axis(term_table.reshape(count, -1), nearest, axis=1),
        np.abs(bias),
    )
