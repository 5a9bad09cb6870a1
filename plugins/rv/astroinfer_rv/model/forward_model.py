"""The forward model, in NumPy or JAX, shared by fits, searches, plots and plans."""

from typing import Any

import numpy as np

from astroinfer.sdk import Data, Params
from astroinfer_rv.model.distributions import build_noise_distribution
from astroinfer_rv.model.kepler import (
    compute_cos_sin,
    compute_mean_anomaly,
    compute_velocity,
    get_array_namespace,
)
from astroinfer_rv.model.noise import compute_white_variance

EVENT_NAMES = ("t_peri", "t_conj")
TREND_NAMES = ("slope", "curvature")
LINEAR_PREFIXES = ("offset[", "activity[", *TREND_NAMES)  # name prefixes of the linear parameters
SCALED_TERMS = {
    "drift[linear]": "drift_amplitude",
    "drift[quadratic]": "drift_amplitude",
    **{f"annual[{name}]": "annual_amplitude" for name in ("cos", "sin", "cos2", "sin2")},
    "coupling[rotation]": "gp_amplitude",
    "coupling[derivative]": "gp_amplitude",
    "coupling[cycle]": "cycle_amplitude",
}
"""Linear parameters with a standard normal prior, and the amplitude in m/s that multiplies each."""

QUADRATIC_DRIFT_RATIO = 0.3  # of the prior scales of the quadratic and the linear term, at the data's ends
_YEAR, _HARMONIC_RATIO = 365.25, 0.6


def compute_planet_velocity(params: Params, active: Any, elapsed: Any) -> Any:
    """Compute the star's velocity due to the active planets.

    Parameters
    ----------
    params
        Parameter values by base name; per-planet and per-instrument values are 1D arrays.
    active
        1 for each planet to include and 0 otherwise; a scalar or shape (planets,).
    elapsed
        Days since the epoch, shape (n,).

    Returns
    -------
    array
        Velocity in m/s, shape (n,).
    """
    period, k, *other_elements = (params[name] for name in ("period", "k", "ecc", "omega", "mean_anomaly"))
    return compute_velocity(elapsed, period, k * active, *other_elements)


def build_scaled_basis(data: Data, base: str) -> list[Any]:
    """Evaluate the basis functions of one group of `SCALED_TERMS`.

    Parameters
    ----------
    data
        The likelihood's row arrays, each with n rows, and its constants.
    base
        ``drift``, ``annual`` or ``coupling``.

    Returns
    -------
    list
        For each term of the group, shape (n,).
    """
    if base == "coupling":
        return list(data["latent"].T)
    if base == "drift":
        x = (data["time"] - data["trend_origin"]) / data["trend_span"]
        return [x, QUADRATIC_DRIFT_RATIO * x * x]
    cos, sin = compute_cos_sin(2 * np.pi / _YEAR * (data["time"] - data["epoch"]))
    return [cos, sin, _HARMONIC_RATIO * (cos * cos - sin * sin), _HARMONIC_RATIO * 2 * cos * sin]


def compute_scaled_velocity(params: Params, data: Data, base: str) -> Any:
    """Sum one group of `SCALED_TERMS`, in m/s and of shape (n,); as for `build_scaled_basis`."""
    amplitudes = [amplitude for name, amplitude in SCALED_TERMS.items() if name.startswith(base)]
    terms = zip(params[base], amplitudes, build_scaled_basis(data, base), strict=False)
    return sum(coefficient * params[amplitude] * column for coefficient, amplitude, column in terms)


def compute_star_velocity(params: Params, data: Data) -> Any:
    """Compute the velocity due to the planets and the trend, without instrument offsets.

    Parameters
    ----------
    params
        Parameter values by base name; per-planet and per-instrument values are 1D arrays.
    data
        The likelihood's row arrays, each with n rows, and its constants.

    Returns
    -------
    array
        Velocity in m/s, shape (n,).
    """
    elapsed = data["time"] - data["epoch"]
    total = compute_planet_velocity(params, data["active"], elapsed) if "period" in params else 0 * elapsed
    if "drift" in params:
        return total + compute_scaled_velocity(params, data, "drift")
    for power, name in enumerate(TREND_NAMES, 1):
        if name in params:
            total = total + params[name] * elapsed**power
    return total


def compute_mean_velocity(params: Params, data: Data) -> Any:
    """Compute each row's expected velocity, including offsets and activity terms.

    Parameters
    ----------
    params
        Parameter values by base name; per-planet and per-instrument values are 1D arrays.
    data
        Row arrays and constants. ``data["instrument"]`` is one-hot, shape (n, instruments).

    Returns
    -------
    array
        Velocity in m/s, shape (n,).
    """
    mean = compute_star_velocity(params, data) + data["instrument"] @ params["offset"]
    for base in (base for base in ("annual", "coupling") if base in params):
        mean = mean + compute_scaled_velocity(params, data, base)
    return mean + data["indicators"] @ params["activity"] if "activity" in params else mean


def compute_mean_and_variance(params: Params, data: Data) -> tuple[Any, Any]:
    """Compute each row's expected velocity and white-noise variance.

    Parameters
    ----------
    params
        Parameter values by base name; per-planet and per-instrument values are 1D arrays.
    data
        The likelihood's row arrays, each with n rows, and its constants.

    Returns
    -------
    mean, variance
        In m/s and (m/s)², shape (n,).
    """
    return compute_mean_velocity(params, data), compute_white_variance(params, data)


def build_velocity_distribution(params: Params, data: Data) -> Any:
    """Build the distribution of the measured velocities.

    Parameters
    ----------
    params
        Parameter values by base name; per-planet and per-instrument values are 1D arrays.
    data
        The likelihood's row arrays, each with n rows, and its constants.

    Returns
    -------
    distribution
        The distribution of the n velocities, in m/s.
    """
    return build_noise_distribution(params, data, compute_mean_velocity(params, data))


def compute_event_anomaly(event: str, ecc: Any, omega: Any) -> Any:
    """Compute the mean anomaly at periastron, or at the transit conjunction (f + ω = π/2).

    Parameters
    ----------
    event
        ``t_peri`` or ``t_conj``.
    ecc
        Eccentricity, in [0, 1).
    omega
        The star's argument of periastron, in radians.

    Returns
    -------
    array
        The mean anomaly, in radians.
    """
    return compute_mean_anomaly(np.pi / 2 - omega, ecc) if event == "t_conj" else 0 * ecc


def compute_event_time(event: str, values: Params, planet: int, epoch: Any, reference_time: Any) -> Any:
    """Compute the time of the periastron or conjunction nearest `reference_time`.

    Parameters
    ----------
    event
        ``t_peri`` or ``t_conj``.
    values
        Parameter values by full name, such as ``period[0]``.
    planet
        Planet index, from 0.
    epoch
        The time at which the mean anomaly is defined, in days.
    reference_time
        In days; selects one of the periodic repetitions.

    Returns
    -------
    array
        The event time in days, with the shape of the values.
    """
    period, ecc, omega, phase = (
        values[f"{name}[{planet}]"] for name in ("period", "ecc", "omega", "mean_anomaly")
    )
    cycles = (compute_event_anomaly(event, ecc, omega) - phase) / (2 * np.pi) + (
        epoch - reference_time
    ) / period
    return reference_time + period * (cycles - get_array_namespace(cycles).rint(cycles))
