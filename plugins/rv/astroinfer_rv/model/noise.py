"""The covariance of the noise: jitter, and Gaussian processes for stellar activity and instruments."""

from typing import Any

import numpy as np

from astroinfer.sdk import Data, Params
from astroinfer_rv.model.kepler import compute_cos_sin, get_array_namespace
from astroinfer_rv.model.semiseparable import (
    Oscillators,
    Term,
    build_damped_cosines,
    compute_oscillator_rates,
    create_oscillators,
)

KERNEL_PARAMETERS = {
    "auto": (
        *("gp_amplitude", "gp_period", "gp_quality", "gp_harmonic", "night_fraction"),
        *("cycle_amplitude", "cycle_period", "cycle_quality", "red_amplitude", "red_timescale"),
    ),
    "white": (),
    "sho": ("gp_amplitude", "gp_period", "gp_quality"),
    "quasiperiodic": ("gp_amplitude", "gp_period", "gp_decay", "gp_smoothness"),
}
ABSENT_COMPONENTS = {"night_fraction": 0.0, "cycle_amplitude": 0.0, "cycle_period": 1.0, "cycle_quality": 1.0}
"""Values of the parameters that ``noise=auto`` omits where the data cannot show their component."""

COMPONENT_AMPLITUDES = {
    "night": "night_fraction",
    "rotation": "gp_amplitude",
    "cycle": "cycle_amplitude",
    "red": "red_amplitude",
    "annual": "annual_amplitude",
    "outliers": "outlier_fraction",
}
"""Each component of ``noise=auto``, and the parameter that is 0 where it is absent."""


def compute_white_variance(params: Params, data: Data) -> Any:
    """Add each row's error and its instrument's jitter in quadrature.

    Parameters
    ----------
    params
        Parameter values by base name; per-planet and per-instrument values are 1D arrays.
    data
        The likelihood's row arrays, each with n rows, and its constants.

    Returns
    -------
    array
        Variance in (m/s)², shape (n,).
    """
    return data["rv_error"] ** 2 + data["instrument"] @ params["jitter"] ** 2


def find_night_boundary(time: np.ndarray) -> float:
    """Return the fraction of a day that is farthest from the observations at `time`, in days."""
    phases = np.sort(time % 1)
    gaps = np.diff(phases, append=phases[0] + 1)
    return float((phases + gaps / 2)[gaps.argmax()] % 1)


def describe_process(params: Params) -> tuple[Oscillators, Any, Any]:
    """Convert the parameters of ``noise=auto`` or ``noise=sho`` to states, in NumPy or JAX.

    With ``noise=auto`` the oscillators are the rotation, its harmonic and the cycle. The red noise and the
    noise of one night follow.

    Parameters
    ----------
    params
        Parameter values by base name. Each may have the same further axes, for a batch of draws.

    Returns
    -------
    oscillators
        The states.
    amplitudes
        In m/s, shape (instruments, states, ...).
    variances
        Of the part of the jitter that is independent between rows, in (m/s)²; shape (instruments, ...).
    """
    xp, jitter, rotation = get_array_namespace(params["gp_period"]), params["jitter"], params["gp_amplitude"]
    damping, frequency = compute_oscillator_rates(params["gp_period"], params["gp_quality"])
    if "gp_harmonic" not in params:
        amplitudes = xp.stack([rotation + 0 * jitter] * 2, axis=1)
        return create_oscillators([damping], [frequency]), amplitudes, jitter**2
    params = {name: value + 0 * rotation for name, value in ABSENT_COMPONENTS.items()} | dict(params)
    cycle_damping, cycle_frequency = compute_oscillator_rates(params["cycle_period"], params["cycle_quality"])
    oscillators = create_oscillators(
        [damping, damping, cycle_damping],
        [frequency, 2 * frequency, cycle_frequency],
        [1 / params["red_timescale"], 0],
    )
    harmonic, night = params["gp_harmonic"], params["night_fraction"]
    amplitudes = [
        rotation * _compute_root(1 - harmonic),
        rotation * _compute_root(harmonic),
        params["cycle_amplitude"],
    ]
    amplitudes = [*amplitudes, *amplitudes, params["red_amplitude"], _compute_root(night) * jitter]
    return oscillators, xp.stack([x + 0 * jitter for x in amplitudes], axis=1), (1 - night) * jitter**2


def describe_rows(data: Data, is_auto: bool) -> tuple[Any, Any, Any]:
    """Return what the states of `describe_process` depend on in each row.

    Parameters
    ----------
    data
        The likelihood's row arrays, each with n rows in time order, and its constants.
    is_auto
        Whether the noise is ``auto``, and not ``sho``.

    Returns
    -------
    time_step
        Days from the previous row, shape (n,).
    scale, mask
        The factor on each state's amplitude, and whether it continues from the previous row; shape
        (n, states). A row that is out of order continues nothing.
    """
    xp, time = get_array_namespace(data["time"]), data["time"]
    time_step, ones = xp.diff(time, prepend=time[:1]), xp.ones(len(time))
    scales, masks = [ones] * 2, [ones] * 2
    if is_auto:
        (rotation, cycle), night = data["latent_scale"].T, xp.floor(time - data["night_boundary"])
        scales = [rotation, rotation, cycle] * 2 + scales
        masks = [ones] * 7 + [1.0 * (xp.diff(night, prepend=night[:1]) == 0)]
    return xp.abs(time_step), xp.stack(scales, axis=1), xp.stack(masks, axis=1) * (time_step >= 0)[:, None]


def build_process(params: Params, data: Data) -> tuple[Term, Any]:
    """Build the semiseparable covariance of ``noise=auto`` or ``noise=sho``, in NumPy or JAX.

    Parameters
    ----------
    params
        Parameter values by base name. Each may have the same further axes, for a batch of draws.
    data
        The likelihood's row arrays, each with n rows in time order, and its constants.

    Returns
    -------
    term
        The correlated noise, in m/s.
    variance
        Of the independent noise in (m/s)², shape (n, ...).
    """
    xp, batch_axes = (
        get_array_namespace(params["gp_period"], data["time"]),
        [1] * np.ndim(params["gp_period"]),
    )
    oscillators, amplitudes, variances = describe_process(params)
    row_arrays = (
        data["time"] - data["centre"],
        data["rv_error"],
        *describe_rows(data, "gp_harmonic" in params),
    )
    time, error, time_step, scale, mask = (x.reshape(len(x), -1, *batch_axes) for x in row_arrays)
    term = build_damped_cosines(oscillators, time, time_step, mask)
    amplitudes = xp.tensordot(data["instrument"], amplitudes, 1)
    return term.scale(scale * amplitudes), error[:, 0] ** 2 + data["instrument"] @ variances


def compute_covariance(params: Params, data: Data) -> Any:
    """Compute the dense covariance of the Gaussian process plus white noise, in NumPy or JAX.

    Parameters
    ----------
    params
        Parameter values by base name; per-planet and per-instrument values are 1D arrays.
    data
        The likelihood's row arrays, each with n rows, and its constants.

    Returns
    -------
    array
        Covariance in (m/s)², shape (n, n).
    """
    xp, time = get_array_namespace(params["gp_period"], data["time"]), data["time"] - data["centre"]
    if "gp_quality" in params:
        order = xp.argsort(time, stable=True)
        term, variance = build_process(params, select_rows(data, order))
        log_decay = xp.cumsum(xp.log(xp.maximum(term.decay, 1e-100)), axis=0)
        lower = xp.tril(
            sum(
                xp.outer(left, right) * xp.exp(-xp.minimum(xp.abs(logs[:, None] - logs), 200))
                for left, right, logs in zip(term.left.T, term.right.T, log_decay.T, strict=True)
            )
        )
        inverse_order = xp.argsort(order)
        return (lower + xp.tril(lower, -1).T + xp.diag(variance))[inverse_order][:, inverse_order]
    cos, sin = compute_cos_sin(2 * np.pi * time / params["gp_period"])
    sine_squared = (1 - xp.outer(cos, cos) - xp.outer(sin, sin)) / 2
    exponent = (
        sine_squared / params["gp_smoothness"] ** 2 + ((time[:, None] - time) / params["gp_decay"]) ** 2
    )
    correlation = xp.exp(-xp.minimum(exponent, 200) / 2)  # denormals would slow the factorisation
    return params["gp_amplitude"] ** 2 * correlation + xp.diag(compute_white_variance(params, data))


def select_rows(data: Data, indices: Any) -> dict[str, Any]:
    """Return `data` with the rows that the noise depends on reduced to `indices`."""
    names = ("time", "rv_error", "instrument", "latent_scale", "gain_mask")
    return {**data, **{name: data[name][indices] for name in names if name in data}}


def _compute_root(fraction: Any) -> Any:
    """Return the square root, with a finite derivative at 0."""
    return (fraction + 1e-30) ** 0.5
