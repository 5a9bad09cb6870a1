"""The halo's density: the forward model shared by the fit, the simulator, the planner and the plots."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.sdk import Data, Params

PROFILES = ("power", "broken", "double", "einasto", "cored")


@dataclass(frozen=True)
class DensityLaw:
    """The functional form of the density. Its methods accept NumPy or JAX arrays.

    Attributes
    ----------
    profile
        Radial profile, one of PROFILES.
    has_varying_flattening
        Whether the vertical axis ratio q varies with radius.
    triaxial
        Whether the in-plane axis ratio p and the yaw are parameters.
    tilted
        Whether the vertical axis may be tilted.
    """

    profile: str = "power"
    has_varying_flattening: bool = False
    triaxial: bool = False
    tilted: bool = False

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> DensityLaw:
        """Build the law from a fit's options.

        Parameters
        ----------
        options
            The fit's resolved options.

        Returns
        -------
        DensityLaw
            The density law.
        """
        return cls(
            options["density"], options["flattening"] == "varying", options["triaxial"], options["tilted"]
        )

    @property
    def axisymmetric(self) -> bool:
        """Whether the density is symmetric about the Galactic z axis."""
        return not (self.triaxial or self.tilted)

    def log_density(self, params: Params, data: Data, points: Any) -> Any:
        """Evaluate the log density at Galactocentric positions.

        Parameters
        ----------
        params
            Parameter values by name.
        data
            Likelihood rows and constants, including ``r_sun`` and ``r_inner`` in kpc.
        points
            Galactocentric x, y and z in kpc, shape (3, ...).

        Returns
        -------
        array
            ln ρ minus its value at r = ``r_sun``, shape (...).
        """
        return self.log_profile(params, data, self.compute_squared_radius(params, points))

    def compute_squared_radius(self, params: Params, points: Any) -> Any:
        """Compute r² = x² + (y / p)² + (z / q)², along the halo's principal axes.

        Parameters
        ----------
        params
            Parameter values by name.
        points
            Galactocentric x, y and z in kpc, shape (3, ...).

        Returns
        -------
        array
            Squared ellipsoidal radii in kpc², shape (...).
        """
        x, y, z = points[0], points[1], points[2]
        xp, q = _get_array_module(x, *params.values()), params["q"]

        def rotate(first: Any, second: Any, angle_name: str) -> tuple[Any, Any]:
            cosine = xp.cos(params[angle_name] * (np.pi / 180))
            sine = xp.sin(params[angle_name] * (np.pi / 180))
            return cosine * first + sine * second, cosine * second - sine * first

        if self.has_varying_flattening:  # Xue et al. 2015
            scaled_radius = xp.sqrt(1 + (x * x + y * y + z * z) / params["r_q"] ** 2)
            q = params["q_outer"] + (q - params["q_outer"]) * xp.exp(1 - scaled_radius)
        if self.tilted:
            z, x = rotate(z, x, "tilt_x")
            z, y = rotate(z, y, "tilt_y")
        if self.triaxial:
            x, y = rotate(x, y, "yaw")
            y = y * (1 / params["p"])
        return x * x + y * y + z * z * (1 / q**2)

    def log_profile(self, params: Params, data: Data, squared_radius: Any) -> Any:
        """Evaluate the log radial profile.

        It is constant inside ``r_inner``, which keeps the integral of a steep cusp finite.

        Parameters
        ----------
        params
            Parameter values by name.
        data
            Likelihood rows and constants, including ``r_sun`` and ``r_inner`` in kpc.
        squared_radius
            Squared ellipsoidal radii in kpc².

        Returns
        -------
        array
            ln ρ minus its value at r = ``r_sun``.
        """
        xp = _get_array_module(squared_radius, *params.values())
        log_profile = self._evaluate_log_profile(params, xp.maximum(squared_radius, data["r_inner"] ** 2), xp)
        return log_profile - self._evaluate_log_profile(params, xp.asarray(data["r_sun"] ** 2), xp)

    def get_breaks(self, params: Params) -> list[tuple[Any, Any]]:
        """List the radii at which the profile's slope is discontinuous, apart from ``r_inner``.

        Parameters
        ----------
        params
            Parameter values by name.

        Returns
        -------
        list of tuple
            Each break's radius in kpc, and the outer slope minus the inner slope.
        """
        if self.profile == "broken":
            return [(params["r_break"], params["slope_outer"] - params["slope_inner"])]
        if self.profile == "double":
            return [
                (params["r_break"], params["slope_middle"] - params["slope_inner"]),
                (params["r_break"] * params["break_ratio"], params["slope_outer"] - params["slope_middle"]),
            ]
        return []

    def _evaluate_log_profile(self, params: Params, squared_radius: Any, xp: Any) -> Any:
        """Return the unnormalised log profile, using the array module `xp`."""
        log = np.log if xp is np else fast_log
        if self.profile == "cored":
            return -params["slope"] / 2 * log(squared_radius + params["r_core"] ** 2)
        log_radius = log(squared_radius) / 2
        if self.profile == "power":
            return -params["slope"] * log_radius
        if self.profile == "einasto":  # r_eff encloses half the stars (Merritt et al. 2006)
            n = params["n"]
            return -(3 * n - 1 / 3 + 0.0079 / n) * xp.exp((log_radius - xp.log(params["r_eff"])) / n)
        log_break_ratio = log_radius - xp.log(params["r_break"])
        second_slope = params["slope_outer" if self.profile == "broken" else "slope_middle"]
        log_profile = -params["slope_inner"] * log_radius - (second_slope - params["slope_inner"]) * xp.where(
            log_break_ratio > 0, log_break_ratio, 0.0
        )
        if self.profile == "double":
            log_break_ratio = log_break_ratio - xp.log(params["break_ratio"])
            log_profile = log_profile - (params["slope_outer"] - second_slope) * xp.where(
                log_break_ratio > 0, log_break_ratio, 0.0
            )
        return log_profile


def _get_array_module(*arrays: Any) -> Any:
    """Return ``jax.numpy`` if any of `arrays` is a JAX array, and ``numpy`` otherwise."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


@jax.custom_jvp
def fast_log(x: Any) -> Any:
    """Compute the natural logarithm to rounding error. XLA does not vectorise its float64 logarithm.

    Parameters
    ----------
    x
        Positive, normal float64 numbers.

    Returns
    -------
    array
        ln x.
    """
    bits = jax.lax.bitcast_convert_type(x, jnp.int64)
    biased_exponent = jax.lax.shift_right_logical(
        bits + (0x3FF0000000000000 - 0x3FE6A09E667F3BCD), np.int64(52)
    )
    mantissa = jax.lax.bitcast_convert_type(
        bits - ((biased_exponent - 1023) << 52), jnp.float64
    )  # from 1/√2 to √2
    exponent = jax.lax.bitcast_convert_type(biased_exponent | 0x4330000000000000, jnp.float64) - (
        2.0**52 + 1023
    )
    s = (mantissa - 1) / (mantissa + 1)
    series: Any = 2 / 19
    for k in range(17, 0, -2):
        series = 2 / k + s * s * series
    return exponent * math.log(2) + s * series


@fast_log.defjvp
def _compute_fast_log_jvp(primals: tuple, tangents: tuple) -> tuple:
    """Return `fast_log` and its directional derivative."""
    return fast_log(primals[0]), tangents[0] / primals[0]
