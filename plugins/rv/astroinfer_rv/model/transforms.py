"""Transforms to coordinates in which an orbit's posterior is nearly Gaussian, for any choice of priors.

A nearly circular orbit constrains ω and the mean anomaly weakly, but their sum, the mean longitude, tightly,
especially at the mean time of the data. The eccentricity and ω are a radius and an angle, so they are sampled
as Cartesian coordinates. The classes implement the core's `Chart` protocol.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.sdk import Chart, Data, Density, InputError, Parameter, Params, Prior
from astroinfer_rv.model.forward_model import EVENT_NAMES, compute_event_anomaly, compute_event_time

Priors = Mapping[str, Density]
_TWO_PI = 2 * np.pi
_WRAP_COUNT = 16  # periods summed on each side of the event nearest a prior's median
_EXTENT_IN_WIDTHS = 12  # effective support of a prior


def build_transforms(parameters: Sequence[Parameter], planets: Iterable[int]) -> list[Chart]:
    """Build the transforms that the planets' priors allow.

    Parameters
    ----------
    parameters
        The parameters, with resolved priors.
    planets
        Indices of the planets to transform.

    Returns
    -------
    list[Chart]
        The transforms. Parameters that none covers use the core's default.
    """
    priors = {parameter.name: parameter.prior for parameter in parameters}
    joint_names = {parameter.name for parameter in parameters if parameter.joint}
    transforms: list[Chart] = []
    for planet in planets:
        ecc, omega, period = (priors[f"{name}[{planet}]"] for name in ("ecc", "omega", "period"))
        if _covers_circle(omega):
            use_plane = isinstance(ecc, Prior) and ecc.low == 0
            transforms.append(
                EccentricityPlaneTransform(planet, is_uniform_on_circle(omega))
                if use_plane
                else AngleTransform(f"omega[{planet}]", is_uniform_on_circle(omega))
            )
        phase = priors[f"mean_anomaly[{planet}]"]
        if _covers_circle(phase):
            transforms.append(MeanLongitudeTransform(planet, is_uniform_on_circle(phase)))
        for event in (event for event in EVENT_NAMES if priors[f"{event}[{planet}]"] is not None):
            prior = priors[f"{event}[{planet}]"]
            min_period = float(period.quantile(1e-6)) if isinstance(period, Prior) else period
            if isinstance(prior, Prior) and _get_extent(prior) > min_period:
                if f"{event}[{planet}]" in joint_names:
                    raise InputError(
                        f"The joint prior of {event}[{planet}] spans more than one orbit. Narrow it, or give "
                        "the period and the time separate priors."
                    )
                median_period = period.spread[0] if isinstance(period, Prior) else period
                transforms.append(
                    WrappedEventTransform(planet, event, is_narrow=prior.spread[1] < 0.01 * median_period)
                )
            else:
                transforms.append(KnownEventTransform(planet, event))
    return transforms


@dataclass(frozen=True)
class AngleTransform:
    """Periodic coordinate for an angle whose prior covers the full circle.

    Attributes
    ----------
    name
        The parameter's full name.
    is_uniform
        Whether the prior is uniform on the circle.
    """

    name: str
    is_uniform: bool
    gives = ()
    angles = (True,)

    @property
    def owns(self) -> tuple[str, ...]:
        return (self.name,)

    def forward(self, z: Any, values: Params, priors: Priors, data: Data) -> tuple[Params, Any]:
        return {self.name: z[0] % _TWO_PI}, _compute_angle_log_density(
            priors[self.name], z[0], self.is_uniform
        )

    def inverse(self, values: Params, priors: Priors, data: Data) -> list[Any]:
        return [values[self.name]]


@dataclass(frozen=True)
class EccentricityPlaneTransform:
    """Cartesian coordinates at angle ω and radius r, with e = e_max (1 − exp(−r²)).

    Near e = 0 they are proportional to √e (cos ω, sin ω).

    Attributes
    ----------
    planet
        Planet index.
    is_uniform
        Whether the prior of ω is uniform on the circle.
    """

    planet: int
    is_uniform: bool
    gives = ()
    angles = (False, False)

    @property
    def owns(self) -> tuple[str, ...]:
        return f"ecc[{self.planet}]", f"omega[{self.planet}]"

    def forward(self, z: Any, values: Params, priors: Priors, data: Data) -> tuple[Params, Any]:
        ecc_prior, omega_prior = (priors[name] for name in self.owns)
        ecc, omega, log_density = convert_from_plane(z[0], z[1], ecc_prior.high)
        log_density += ecc_prior.inside(ecc) + _compute_angle_log_density(omega_prior, omega, self.is_uniform)
        return dict(zip(self.owns, (ecc, omega % _TWO_PI), strict=True)), log_density

    def inverse(self, values: Params, priors: Priors, data: Data) -> list[Any]:
        return convert_to_plane(values[self.owns[0]], values[self.owns[1]], priors[self.owns[0]].high)


def convert_from_plane(x: Any, y: Any, max_ecc: Any) -> tuple[Any, Any, Any]:
    """Convert Cartesian coordinates to an eccentricity and an angle.

    Parameters
    ----------
    x, y
        Unconstrained coordinates.
    max_ecc
        Upper bound of the eccentricity.

    Returns
    -------
    ecc, angle, log_jacobian
        The angle is in radians, in [−π, π].
    """
    radius_squared = x**2 + y**2
    return -max_ecc * jnp.expm1(-radius_squared), jnp.arctan2(y, x), jnp.log(2 * max_ecc) - radius_squared


def convert_to_plane(ecc: Any, angle: Any, max_ecc: Any) -> list[Any]:
    """Invert `convert_from_plane`, in NumPy.

    Parameters
    ----------
    ecc
        Eccentricity, in [0, 1).
    angle
        In radians.
    max_ecc
        Upper bound of the eccentricity.

    Returns
    -------
    x, y
        Unconstrained coordinates.
    """
    radius = np.sqrt(-np.log(np.maximum(1 - ecc / max_ecc, 1e-300)))
    return [radius * np.cos(angle), radius * np.sin(angle)]


@dataclass(frozen=True)
class MeanLongitudeTransform:
    """Replaces the mean anomaly at the epoch by the mean longitude at the mean time of the data.

    Attributes
    ----------
    planet
        Planet index.
    is_uniform
        Whether the prior of the mean anomaly is uniform on the circle.
    """

    planet: int
    is_uniform: bool
    gives = ()
    angles = (True,)

    @property
    def owns(self) -> tuple[str, ...]:
        return (f"mean_anomaly[{self.planet}]",)

    def forward(self, z: Any, values: Params, priors: Priors, data: Data) -> tuple[Params, Any]:
        phase = z[0] - _compute_longitude_offset(values, self.planet, data)
        return {self.owns[0]: phase % _TWO_PI}, _compute_angle_log_density(
            priors[self.owns[0]], phase, self.is_uniform
        )

    def inverse(self, values: Params, priors: Priors, data: Data) -> list[Any]:
        return [(values[self.owns[0]] + _compute_longitude_offset(values, self.planet, data)) % _TWO_PI]


@dataclass(frozen=True)
class KnownEventTransform:
    """Derives the mean anomaly from an event time that is fixed or known to within one orbit.

    It has no coordinate.

    Attributes
    ----------
    planet
        Planet index.
    event
        ``t_peri`` or ``t_conj``.
    """

    planet: int
    event: str
    owns = ()
    angles = ()

    @property
    def gives(self) -> tuple[str, ...]:
        return (f"mean_anomaly[{self.planet}]",)

    def forward(self, z: Any, values: Params, priors: Priors, data: Data) -> tuple[Params, Any]:
        time = values[f"{self.event}[{self.planet}]"]
        return {
            self.gives[0]: _compute_epoch_anomaly(self.event, values, self.planet, time, data) % _TWO_PI
        }, 0.0

    def inverse(self, values: Params, priors: Priors, data: Data) -> list[Any]:
        return []


@dataclass(frozen=True)
class WrappedEventTransform:
    """Periodic coordinate for an event time whose prior may span several orbits.

    Times one period apart describe the same orbit, so their prior densities are summed.

    Attributes
    ----------
    planet
        Planet index.
    event
        ``t_peri`` or ``t_conj``.
    is_narrow
        Whether the prior is much narrower than the median period. If so, the coordinate is the time itself as
        an angle; otherwise it is the mean longitude.
    """

    planet: int
    event: str
    is_narrow: bool
    angles = (True,)

    @property
    def owns(self) -> tuple[str, ...]:
        return (f"{self.event}[{self.planet}]",)

    @property
    def gives(self) -> tuple[str, ...]:
        return (f"mean_anomaly[{self.planet}]",)

    def forward(self, z: Any, values: Params, priors: Priors, data: Data) -> tuple[Params, Any]:
        prior, period = priors[self.owns[0]], values[f"period[{self.planet}]"]
        derived = {self.gives[0]: (z[0] - self._compute_phase_offset(values, prior, data)) % _TWO_PI}
        time = compute_event_time(self.event, {**values, **derived}, self.planet, data["epoch"], prior.median)
        log_density = _compute_wrapped_log_density(prior, time, period) + jnp.log(period / _TWO_PI)
        is_effectively_uniform = (
            jnp.minimum(prior.high - prior.low, _EXTENT_IN_WIDTHS * prior.width) > 2 * _WRAP_COUNT * period
        )
        return derived | {self.owns[0]: time}, jnp.where(
            is_effectively_uniform, -np.log(_TWO_PI), log_density
        )

    def inverse(self, values: Params, priors: Priors, data: Data) -> list[Any]:
        phase = _compute_epoch_anomaly(self.event, values, self.planet, values[self.owns[0]], data)
        return [(phase + self._compute_phase_offset(values, priors[self.owns[0]], data)) % _TWO_PI]

    def _compute_phase_offset(self, values: Params, prior: Density, data: Data) -> Any:
        """Return the coordinate minus the mean anomaly at the epoch."""
        if self.is_narrow:
            return -_compute_epoch_anomaly(self.event, values, self.planet, prior.median, data)
        return _compute_longitude_offset(values, self.planet, data)


def _compute_longitude_offset(values: Params, planet: int, data: Data) -> Any:
    """Return the mean longitude at the mean time of the data minus the mean anomaly at the epoch."""
    return (
        values[f"omega[{planet}]"] + _TWO_PI * (data["centre"] - data["epoch"]) / values[f"period[{planet}]"]
    )


def _compute_epoch_anomaly(event: str, values: Params, planet: int, time: Any, data: Data) -> Any:
    """Return the mean anomaly at the epoch, given that `event` occurs at `time`."""
    anomaly = compute_event_anomaly(event, values[f"ecc[{planet}]"], values[f"omega[{planet}]"])
    return anomaly + _TWO_PI * (data["epoch"] - time) / values[f"period[{planet}]"]


def _compute_wrapped_log_density(prior: Density, x: Any, period: Any) -> Any:
    """Return the log of the prior density summed over `x` plus multiples of `period`."""
    return jax.nn.logsumexp(jnp.maximum(prior(x + period * np.arange(-_WRAP_COUNT, _WRAP_COUNT + 1)), -1e30))


def _compute_angle_log_density(prior: Density, angle: Any, is_uniform: bool) -> Any:
    """Return the log density of `angle` under `prior` wrapped onto the circle."""
    return (
        -np.log(_TWO_PI)
        if is_uniform
        else _compute_wrapped_log_density(
            prior, angle + _TWO_PI * jnp.rint((prior.median - angle) / _TWO_PI), _TWO_PI
        )
    )


def _get_extent(prior: Prior) -> float:
    """Return the length of the prior's effective support."""
    return min(prior.high - prior.low, _EXTENT_IN_WIDTHS * prior.spread[1])


def _covers_circle(prior: Any) -> bool:
    return isinstance(prior, Prior) and _get_extent(prior) > _TWO_PI - 0.01


def is_uniform_on_circle(prior: Prior) -> bool:
    """Test whether an angle's prior is uniform on the circle.

    Parameters
    ----------
    prior
        The prior, in radians.

    Returns
    -------
    bool
        True if it is uniform over an interval of 2π.
    """
    return prior.family.name == "Uniform" and abs(prior.high - prior.low - _TWO_PI) < 0.01
