"""Quadrature corrections for a density break, where the integrand's derivative is discontinuous.

Without them, the error of a Gaussian rule falls only as the square of the node spacing, and oscillates
with the break radius.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from astroinfer.sdk import Data, Params
from astroinfer_halo.model.density import DensityLaw, fast_log

_DISTANCE_FACTOR_STEP = 0.1
_MAX_STANDARD_SCORE = 30.0  # the normal density is below 1e-195 beyond it
# Mills's ratio as a polynomial in 1 / (1 + 0.2316419 x), highest power first (Abramowitz & Stegun 26.2.17).
_MILLS_COEFFICIENTS = (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530)


def compute_smoothing_term(law: DensityLaw, params: Params, squared_radius: Any, half_width: Any) -> Any:
    """Compute the change in ln ρ from convolving each break with a fourth-order kernel.

    The kernel, 105/64 (1 − u²)² (1 − 3u²), has a second moment of zero, so the smoothing changes ∫ρS
    only at third order in `half_width`.

    Parameters
    ----------
    law
        The density law.
    params
        Parameter values by name.
    squared_radius
        Squared ellipsoidal radii in kpc², shape (...).
    half_width
        The kernel's half width in ln r.

    Returns
    -------
    array
        Shape (...); zero further than `half_width` from every break.
    """
    term, log_radius = 0.0, fast_log(squared_radius) / 2
    for radius, slope_change in law.get_breaks(params):
        u = jnp.minimum(jnp.abs(log_radius - jnp.log(radius)) * (1 / half_width), 1.0)
        s = u * u
        ramp_change = 35 / 512 - u / 2 + s * (105 / 128 + s * (-175 / 256 + s * (49 / 128 - s * (45 / 512))))
        term -= slope_change * half_width * ramp_change
    return term


def compute_error_rule_correction(
    law: DensityLaw, params: Params, data: Data, locate: Callable[[Any], Any]
) -> Any:
    """Compute the leading error of the Gauss-Hermite rule over each star's distance error.

    Where a line of sight crosses a break, the integrand is a smooth function plus a ramp. The ramp's
    Gaussian integral has a closed form, and the correction is that minus the rule's value for it.

    Parameters
    ----------
    law
        The density law.
    params
        Parameter values by name.
    data
        Likelihood rows and constants, including ``error`` in ln distance and ``error_rule``.
    locate
        Maps a factor on the observed distances to Galactocentric x, y and z in kpc, each of shape (stars,).

    Returns
    -------
    array
        The term to add to the rule's sum, shape (stars,).
    """
    # r² is quadratic in the distance factor: exactly, unless the flattening varies.
    near, centre, far = (
        law.compute_squared_radius(params, locate(1 + i * _DISTANCE_FACTOR_STEP)) for i in (-1, 0, 1)
    )
    linear = (far - near) * (0.5 / _DISTANCE_FACTOR_STEP)
    quadratic = (far + near - 2 * centre) * (0.5 / _DISTANCE_FACTOR_STEP**2)
    positive_nodes = data["error_rule"][len(data["error_rule"]) // 2 + 1 :]
    correction = 0.0
    for radius, slope_change in law.get_breaks(params):
        constant = centre - radius**2
        discriminant = linear**2 - 4 * quadratic * constant
        root = jnp.sqrt(jnp.maximum(discriminant, 1e-12))
        factor = 1 - 2 * constant / (linear + jnp.where(linear < 0, -root, root))  # the nearer crossing
        has_crossing = (discriminant > 0) & (factor > 0)
        factor = jnp.where(has_crossing, factor, 1.0)
        score = jnp.minimum(jnp.abs(fast_log(factor)) / (data["error"] + 1e-12), _MAX_STANDARD_SCORE)
        ramp_error = _integrate_ramp(score) - sum(
            node[1] * jnp.maximum(node[0] - score, 0.0) for node in positive_nodes
        )
        # |d ln r / d ln distance| is factor × root / (2 radius²), and the volume element adds factor³.
        amplitude = (
            -slope_change * jnp.exp(law.log_profile(params, data, jnp.square(radius))) / (2 * radius**2)
        )
        correction += jnp.where(has_crossing, amplitude * factor**4 * root * data["error"] * ramp_error, 0.0)
    return correction


def _integrate_ramp(score: Any) -> Any:
    """Return E[max(x − `score`, 0)] for a standard normal x, to 3e-7. It compiles faster than erfc."""
    t, mills_ratio = 1 / (1 + 0.2316419 * score), 0.0
    for coefficient in _MILLS_COEFFICIENTS:
        mills_ratio = (mills_ratio + coefficient) * t
    return jnp.exp(-(score**2) / 2) * (1 - score * mills_ratio) / math.sqrt(2 * math.pi)
