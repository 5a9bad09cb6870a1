"""Transforms between a cluster's bounded parameters and unconstrained coordinates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.sdk import Density, Parameter

_TRANSITION_WIDTHS = {"log_age": 0.03, "feh": 0.03, "ebv": 0.015}
_COORDINATE_SCALE = 6.0  # transition widths per unit of the coordinate, about the optimiser's largest step


@dataclass(frozen=True)
class SoftClipTransform:
    """An affine transform that saturates only within `transition_width` of the bounds.

    The degeneracies between age, metallicity and reddening are linear, and a logit would curve them.
    """

    owns: tuple[str, ...]
    transition_width: float
    gives: tuple[str, ...] = ()
    angles: tuple[bool, ...] = (False,)

    def forward(self, z: Any, values: Any, priors: Mapping[str, Density], data: Any) -> tuple[dict, Any]:
        """Return the parameter at the coordinate `z`, and its log prior plus the log Jacobian."""
        prior = priors[self.owns[0]]
        width = jnp.minimum(self.transition_width, (prior.high - prior.low) / 4)
        lower_gap = _COORDINATE_SCALE * z[0]
        upper_excess = lower_gap - (prior.high - prior.low) / width
        x = jnp.minimum(
            prior.low + width * (jax.nn.softplus(lower_gap) - jax.nn.softplus(upper_excess)), prior.high
        )
        log_jacobian = (
            jnp.log(-_COORDINATE_SCALE * width * jnp.expm1(upper_excess - lower_gap))
            - jax.nn.softplus(-lower_gap)
            - jax.nn.softplus(upper_excess)
        )
        return {self.owns[0]: x}, prior.inside(x) + log_jacobian

    def inverse(self, values: Any, priors: Mapping[str, Density], data: Any) -> list[Any]:
        """Return the unconstrained coordinate of the parameter in `values`."""
        prior, x = priors[self.owns[0]], values[self.owns[0]]
        width = min(self.transition_width, (prior.high - prior.low) / 4)
        lower_gap, upper_gap = (
            np.maximum(distance / width, 1e-12) for distance in (x - prior.low, prior.high - x)
        )
        return [(lower_gap + np.log(np.expm1(-lower_gap) / np.expm1(-upper_gap))) / _COORDINATE_SCALE]


def build_transforms(parameters: Sequence[Parameter]) -> list[SoftClipTransform]:
    """Return a transform for each of log age, [Fe/H] and E(B-V) that is free in `parameters`."""
    return [
        SoftClipTransform((parameter.name,), _TRANSITION_WIDTHS[parameter.name])
        for parameter in parameters
        if parameter.free and parameter.name in _TRANSITION_WIDTHS
    ]
