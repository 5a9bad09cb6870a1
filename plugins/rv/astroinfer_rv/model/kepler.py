"""Non-iterative solver of Kepler's equation, M = E − e sin E, and Keplerian velocities.

The solver applies one fifth-order correction to Markley's starter (1995, Celestial Mechanics 63, 101). Every
function accepts NumPy or JAX arrays. XLA's CPU back end does not vectorise float64 sines or cube roots, and
recomputes cheap intermediate results for each consumer. Therefore the starter is in float32, the only tangent
is a rational approximation, and the solution is the single value tan(E/2), from which the other quantities
follow by a few multiplications.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def get_array_namespace(*arrays: Any) -> Any:
    """Return the array library to use for `arrays`.

    Parameters
    ----------
    arrays
        Arrays or scalars.

    Returns
    -------
    module
        `jax.numpy` if any argument is a JAX array; otherwise NumPy, which triggers no compilation.
    """
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def solve_kepler(mean_anomaly: Any, ecc: Any) -> Any:
    """Solve Kepler's equation for tan(E/2).

    Parameters
    ----------
    mean_anomaly
        In radians, of any magnitude; broadcast against `ecc`.
    ecc
        Eccentricity, in [0, 1).

    Returns
    -------
    array
        tan(E/2), where E is the eccentric anomaly.
    """
    xp = get_array_namespace(mean_anomaly, ecc)
    mean_anomaly = mean_anomaly - 2 * np.pi * xp.rint(mean_anomaly * (0.5 / np.pi))
    starter = _compute_markley_starter(
        mean_anomaly.astype(np.float32), xp.asarray(ecc).astype(np.float32), xp
    ).astype(float)
    starter = jax.lax.stop_gradient(starter) if xp is jnp else starter  # the root is independent of it
    square = starter * starter / 4
    t = (
        starter
        / 2
        * _evaluate_polynomial(_TAN_NUMERATOR, square)
        / _evaluate_polynomial(_TAN_DENOMINATOR, square)
    )

    # Revert the Taylor series of the equation about the starter. Every term is scaled by 1 + t².
    norm, sin, cos = 1 + t * t, 2 * ecc * t, ecc * (1 - t * t)
    inverse_slope = 1 / (norm - cos)
    u = (sin - (starter - mean_anomaly) * norm) * inverse_slope
    a = sin * inverse_slope / 2
    b = cos * inverse_slope * (1 / 6)
    half_correction = u / 2 * _evaluate_polynomial((1, -a, 2 * a * a - b, a * (5 * (b - a * a) + 1 / 12)), u)
    correction_tangent = half_correction + half_correction * half_correction * half_correction * (1 / 3)
    return (t + correction_tangent) / (1 - t * correction_tangent + 1e-30)


def compute_true_anomaly(mean_anomaly: Any, ecc: Any) -> tuple[Any, Any]:
    """Compute the cosine and sine of the true anomaly.

    Parameters
    ----------
    mean_anomaly
        In radians; broadcast against `ecc`.
    ecc
        Eccentricity, in [0, 1).

    Returns
    -------
    cos, sin
        Arrays of the broadcast shape.
    """
    t = get_array_namespace(mean_anomaly, ecc).sqrt((1 + ecc) / (1 - ecc)) * solve_kepler(mean_anomaly, ecc)
    scale = 2 / (1 + t * t)
    return scale - 1, scale * t


def compute_cos_sin(angle: Any) -> tuple[Any, Any]:
    """Return the cosine and sine of `angle` in radians, several times faster than XLA's own functions."""
    half = angle / 2 - np.pi * get_array_namespace(angle).rint(angle * (0.5 / np.pi))
    y = half * _evaluate_polynomial(_TAN_NUMERATOR, half * half)
    t = y / (_evaluate_polynomial(_TAN_DENOMINATOR, half * half) + 1e-30)
    scale = 2 / (1 + t * t)
    return scale - 1, scale * t


def compute_mean_anomaly(true_anomaly: Any, ecc: Any) -> Any:
    """Convert a true anomaly to a mean anomaly.

    Parameters
    ----------
    true_anomaly
        In radians; broadcast against `ecc`.
    ecc
        Eccentricity, in [0, 1).

    Returns
    -------
    array
        The mean anomaly in radians, in [−π, π].
    """
    xp = get_array_namespace(true_anomaly, ecc)
    eccentric_anomaly = xp.arctan2(xp.sqrt(1 - ecc**2) * xp.sin(true_anomaly), ecc + xp.cos(true_anomaly))
    return eccentric_anomaly - ecc * xp.sin(eccentric_anomaly)


def compute_velocity(elapsed: Any, period: Any, k: Any, ecc: Any, omega: Any, phase: Any) -> Any:
    """Compute Σ K [cos(f + ω) + e cos ω] over planets, with analytic derivatives under JAX.

    Parameters
    ----------
    elapsed
        Days since the epoch, shape (n,).
    period, k, ecc, omega
        Orbital elements in days, m/s, no unit and radians; shape (planets,).
    phase
        Mean anomaly at the epoch, in radians; shape (planets,).

    Returns
    -------
    array
        The star's velocity in m/s, shape (n,).
    """
    xp = get_array_namespace(elapsed, omega)
    elements = (2 * np.pi / period, phase, ecc, k * xp.cos(omega), -k * xp.sin(omega))
    return (
        _sum_velocities_with_jvp(elapsed, *elements) if xp is jnp else _sum_velocities(elapsed, *elements)[0]
    )


def _evaluate_polynomial(coefficients: Sequence[Any], x: Any) -> Any:
    """Evaluate a polynomial by Horner's method; `coefficients` are in ascending order."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _compute_tangent_coefficients(depth: int) -> tuple[list, list]:
    """Return tan(x) / x as a ratio of polynomials in x², from Lambert's continued fraction."""
    numerator, denominator = np.polynomial.Polynomial([1]), np.polynomial.Polynomial([2 * depth + 1])
    for n in range(2 * depth - 1, 0, -2):
        numerator, denominator = denominator, n * denominator - np.polynomial.Polynomial([0, 1]) * numerator
    return numerator.coef.tolist(), denominator.coef.tolist()


_TAN_NUMERATOR, _TAN_DENOMINATOR = _compute_tangent_coefficients(10)


def _compute_markley_starter(mean_anomaly: Any, ecc: Any, xp: Any) -> Any:
    """Return Markley's initial estimate of the eccentric anomaly."""
    m = xp.abs(mean_anomaly)
    alpha = 3 * np.pi**2 / (np.pi**2 - 6) + (np.pi - m) * (1.6 * np.pi / (np.pi**2 - 6) / (1 + ecc))
    d = 3 * (1 - ecc) + alpha * ecc
    q = 2 * alpha * d * (1 - ecc) - m * m
    r = 3 * alpha * d * (d - 1 + ecc) * m + m * m * m
    w = xp.exp(xp.log(r + xp.sqrt(q * q * q + r * r)) * (2 / 3))
    denominator = w * w + w * q + q * q
    return (2 * r * w + m * denominator) / xp.where(mean_anomaly < 0, -d * denominator, d * denominator)


def _sum_velocities(
    elapsed: Any, mean_motion: Any, phase: Any, ecc: Any, a: Any, b: Any
) -> tuple[Any, Any, Any]:
    """Return Σ a (cos f + e) + b sin f, shape (n,), and cos f and sin f, shape (planets, n)."""
    cos, sin = compute_true_anomaly(phase[:, None] + mean_motion[:, None] * elapsed, ecc[:, None])
    return a @ cos + b @ sin + a @ ecc, cos, sin


@jax.custom_jvp
def _sum_velocities_with_jvp(*arguments: Any) -> Any:
    """Return the velocity of `_sum_velocities`, with a custom derivative."""
    return _sum_velocities(*arguments)[0]


@_sum_velocities_with_jvp.defjvp
def _compute_velocity_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    """Compute the JVP by vector-matrix products, which XLA runs several times faster than sums."""
    (elapsed, mean_motion, _, ecc, a, b), (d_elapsed, d_motion, d_phase, d_ecc, d_a, d_b) = primals, tangents
    total, cos, sin = _sum_velocities(*primals)
    inverse_radius, dv_dtrue = 1 + ecc[:, None] * cos, b[:, None] * cos - a[:, None] * sin
    dv_dmean = dv_dtrue * inverse_radius * inverse_radius
    dv_decc = dv_dtrue * sin * (1 + inverse_radius)
    ecc_factor = 1 / (1 - ecc**2)
    mean_factor = ecc_factor * jnp.sqrt(ecc_factor)
    d_total = (d_phase * mean_factor) @ dv_dmean + (d_motion * mean_factor) @ dv_dmean * elapsed
    d_total += (mean_motion * mean_factor) @ dv_dmean * d_elapsed + (d_ecc * ecc_factor) @ dv_decc
    return total, d_total + d_a @ cos + d_b @ sin + (d_a @ ecc + a @ d_ecc)
