"""Gaussian processes whose cost is linear in the rows (Foreman-Mackey et al. 2017).

For rows i > j in time order, the covariance is Σₛ left[i, s] right[j, s] Π decay[j + 1 … i, s]. The Cholesky
factorisation of such a matrix is a Kalman filter with one state for each s. Arrays have the rows first and
any batch axes last, which is the layout that XLA vectorises.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from astroinfer_rv.model.kepler import compute_cos_sin, get_array_namespace


class Term(NamedTuple):
    """The factors of a covariance, each of shape (n, states, ...)."""

    decay: Any
    left: Any
    right: Any

    def scale(self, amplitude: Any) -> Term:
        """Multiply the process by `amplitude`, a scalar or shape (n, 1 or states, ...)."""
        return Term(self.decay, self.left * amplitude, self.right * amplitude)


class Oscillators(NamedTuple):
    """The states of a sum of damped cosines, each field of shape (states, ...).

    Attributes
    ----------
    damping, frequency
        The decay rate and the angular frequency, per day.
    phase
        0 for a cosine state, and −π/2 for a sine state.
    ratio
        The amplitude of the covariance's sine term, relative to that of its cosine term.
    """

    damping: Any
    frequency: Any
    phase: Any
    ratio: Any


def create_oscillators(
    damping: Sequence[Any], frequency: Sequence[Any], decay_rates: Sequence[Any] = ()
) -> Oscillators:
    """Create the states of processes of unit variance.

    Parameters
    ----------
    damping, frequency
        The decay rate and the damped angular frequency of each of m oscillators driven by white noise.
    decay_rates
        Those of further processes with an exponential correlation. All are per day, and of one shape.

    Returns
    -------
    Oscillators
        The m cosine states, the m sine states, and one state for each further process.
    """
    zero = 0 * damping[0]
    states = [
        (d, f, zero + phase, d / f)
        for phase in (0, -np.pi / 2)
        for d, f in zip(damping, frequency, strict=True)
    ]
    states += [(zero + rate, zero, zero, zero) for rate in decay_rates]
    return Oscillators(*map(get_array_namespace(zero).stack, zip(*states, strict=True)))


def build_damped_cosines(oscillators: Oscillators, time: Any, time_step: Any, state_mask: Any = 1.0) -> Term:
    """Evaluate the factors of `oscillators`.

    Parameters
    ----------
    oscillators
        The states.
    time, time_step
        Each row's time and its distance from the previous row, in days; scalars, or shape (n, 1, ...).
    state_mask
        0 where a state is independent of the earlier rows, and otherwise 1; broadcast like the result.

    Returns
    -------
    Term
        Shape (n, states, ...), without the first axis for a scalar time.
    """
    xp = get_array_namespace(time, oscillators.damping)
    cos, sin = compute_cos_sin(oscillators.frequency * time + oscillators.phase)
    decay = xp.exp(-xp.minimum(oscillators.damping * time_step, 200)) * state_mask
    return Term(decay, cos + oscillators.ratio * sin, cos)


def differentiate_oscillators(term: Term, oscillators: Oscillators) -> Term:
    """Return the time derivative of `term`, scaled to unit variance; in NumPy, for oscillators alone."""
    damping, frequency = oscillators.damping, oscillators.frequency

    def differentiate(factor: np.ndarray, rate: np.ndarray) -> np.ndarray:
        cosines, sines = np.split(factor, 2, axis=1)
        return (rate * factor + frequency * np.concatenate([-sines, cosines], axis=1)) / np.hypot(
            damping, frequency
        )

    return Term(term.decay, differentiate(term.left, -damping), differentiate(term.right, damping))


def compute_oscillator_rates(period: Any, quality: Any) -> tuple[Any, Any]:
    """Return the damping rate and damped angular frequency, per day, given the undamped period in days."""
    damping = np.pi / (period * quality)
    return damping, damping * (4 * quality**2 - 1) ** 0.5


def whiten(term: Term, noise_variance: Any, columns: Any, gain_mask: Any = None) -> tuple[Any, Any]:
    """Compute the standardised innovations of `columns`: each row minus its prediction from earlier rows.

    Parameters
    ----------
    term
        The process.
    noise_variance
        Of the independent noise, shape (n, ...).
    columns
        Shape (n, p, ...).
    gain_mask
        Shape (n,): 0 for a row that is not used to predict later rows, and otherwise 1.

    Returns
    -------
    innovations
        Shape (n, p, ...).
    deviations
        The standard deviation of each row given the earlier rows, shape (n, ...).
    """
    innovations, precision_roots, _ = _run_filter(term, noise_variance, columns, gain_mask)
    return innovations, 1 / precision_roots


def colour(term: Term, noise_variance: Any, innovations: Any, gain_mask: Any = None) -> Any:
    """Invert `whiten`: return the columns that have the standardised `innovations`, shape (n, p, ...)."""
    _, precision_roots, predictions = _run_filter(
        term, noise_variance, innovations, gain_mask, is_inverse=True
    )
    return predictions + innovations / precision_roots[:, None]


def filter_states(term: Term, noise_variance: Any, values: Any, gain_mask: Any) -> tuple[Any, Any]:
    """Return the states' mean after the last of `values`, shape (n,), and the covariance that they explain.

    The arguments are those of `whiten`, as JAX arrays without batch axes.
    """
    state = create_filter_state(term.left.shape[1], 1, (), jax.numpy)
    rows = (*term, noise_variance, values[:, None], gain_mask)
    explained, means, gain, innovation = jax.lax.scan(
        lambda *pair: (advance_filter(*pair)[0], None), state, rows
    )[0]
    return means[:, 0] + gain * innovation, explained + gain[:, None] * gain


def smooth(
    term: Term, noise_variance: np.ndarray, values: np.ndarray, probes: Sequence[Term]
) -> tuple[np.ndarray, np.ndarray]:
    """Condition linear functions of the process on `values`, in NumPy.

    Parameters
    ----------
    term
        The process as each row measures it. Factors of 0 mark a row without a measurement.
    noise_variance, values
        Shape (n, ...).
    probes
        The factors of q functions of the same states, at the same rows.

    Returns
    -------
    mean, covariance
        At each row, shapes (n, q, ...) and (n, q, q, ...).
    """
    explained, predicted, gains, innovations, precision_roots, _ = _run_filter(
        term, noise_variance, values[:, None], None, keeps_states=True
    )
    loadings = term.left * precision_roots[:, None]
    scores, information = np.zeros_like(gains), np.zeros_like(explained)
    score, curvature = scores[-1], information[-1]
    for i in reversed(range(len(values))):  # the backward pass of the modified Bryson-Frazier smoother
        loading, gain, decay = loadings[i], gains[i], term.decay[i]
        scores[i] = score + loading * (innovations[i, 0] - (gain * score).sum(axis=0))
        projected = contract(curvature, gain)
        cross = loading[:, None] * (projected - loading * (1 + (gain * projected).sum(axis=0)) / 2)
        information[i] = curvature - cross - cross.swapaxes(0, 1)
        score, curvature = decay * scores[i], decay[:, None] * decay * information[i]
    left, right = (np.stack([getattr(probe, name) for probe in probes], axis=1) for name in ("left", "right"))
    unexplained = right - np.einsum("nst...,nqt...->nqs...", explained, left)
    mean = (left * predicted[:, None, :, 0] + unexplained * scores[:, None]).sum(axis=2)
    remainder = left - np.einsum("nst...,nqt...->nqs...", information, unexplained)
    return mean, np.einsum("nqs...,nrs...->nqr...", remainder, unexplained)


def create_filter_state(state_count: int, column_count: int, batch_shape: tuple[int, ...], xp: Any) -> tuple:
    """Return the state of `advance_filter` before the first row, as arrays of the module `xp`."""
    shapes = (state_count, state_count), (state_count, column_count), (state_count,), (column_count,)
    return tuple(xp.zeros(shape + batch_shape) for shape in shapes)


def advance_filter(state: tuple, row: tuple, is_inverse: bool = False) -> tuple[tuple, Any, Any]:
    """Advance the Kalman filter by one row.

    Parameters
    ----------
    state
        At the previous row: the covariance that earlier rows explain, the means that they predict, the gain,
        and each column's standardised innovation.
    row
        The three factors of the `Term`, the independent variance, the columns' values, and the gain mask.
    is_inverse
        Whether the values are the innovations.

    Returns
    -------
    state
        At this row.
    precision_root
        The reciprocal of the row's conditional standard deviation.
    predictions
        Of each column, from the earlier rows.
    """
    (explained, means, gain, innovation), (decay, left, right, variance, values, mask) = state, row
    is_traced = get_array_namespace(explained) is not np
    barrier: Any = jax.lax.optimization_barrier if is_traced else np.asarray
    explained = barrier(decay[:, None] * decay * (explained + gain[:, None] * gain))
    means = barrier(decay[:, None] * (means + gain[:, None] * innovation))
    unexplained, predictions = barrier(right - contract(explained, left)), contract(means, left)
    variance = variance + contract(unexplained[:, None], left)[0]
    precision_root = barrier(jax.lax.rsqrt(variance)) if is_traced else variance**-0.5
    innovation = values if is_inverse else barrier((values - predictions) * precision_root)
    return (explained, means, mask * unexplained * precision_root, innovation), precision_root, predictions


def contract(matrix: Any, vector: Any) -> Any:
    """Return Σₛ matrix[s] vector[s]. XLA vectorises the unrolled sum, but not a reduction over that axis."""
    if isinstance(matrix, np.ndarray):
        return (matrix * vector[:, None]).sum(axis=0)
    return sum((matrix[s] * vector[s] for s in range(len(vector))), jax.numpy.zeros(matrix.shape[1:]))


def _run_filter(
    term: Term,
    noise_variance: Any,
    columns: Any,
    gain_mask: Any,
    is_inverse: bool = False,
    keeps_states: bool = False,
) -> Any:
    """Stack the results of `advance_filter` over the rows; of its state, by default only the innovations."""
    xp = get_array_namespace(term.left, noise_variance, columns)

    def filter_row(state: tuple, row: tuple) -> tuple[tuple, tuple]:
        state, *results = advance_filter(state, row, is_inverse)
        return state, (*(state if keeps_states else state[3:]), *results)

    state = create_filter_state(term.left.shape[1], columns.shape[1], term.left.shape[2:], xp)
    rows = (*term, noise_variance, columns, np.ones(len(columns)) if gain_mask is None else gain_mask)
    if xp is not np:
        return jax.lax.scan(filter_row, state, rows)[1]
    outputs = []
    for row in zip(*rows, strict=True):
        state, output = filter_row(state, row)
        outputs.append(output)
    return tuple(map(np.array, zip(*outputs, strict=True)))
