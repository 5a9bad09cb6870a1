"""Coordinates for ``monotone``, in which what the data constrain best lies along an axis.

In the parameters' own logarithms those combinations are thin curved ridges. With respect to the logarithms,
each Jacobian determinant is one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from astroinfer.sdk import Density, Parameter, by_base
from astroinfer_extinction.model.profiles import compute_diffuse_increments, get_slot_mask, stack_vector_draws


@dataclass(frozen=True)
class ScatterTransform:
    """The two scatters' total at a typical reddening, and their ratio; in the core's chart protocol."""

    owns: tuple[str, ...] = ("sigma_e", "sigma_ratio")
    gives: tuple[str, ...] = ()
    angles: tuple[bool, ...] = (False, False)

    def forward(self, z: Any, values: Any, priors: Mapping[str, Density], data: Any) -> tuple[dict, Any]:
        """Return both parameters by name, and the log prior density of the coordinates `z`."""
        log_sigma = z[0] - jnp.logaddexp(0.0, 2 * z[1]) / 2
        logs = dict(zip(self.owns, (log_sigma, log_sigma + z[1] - jnp.log(data["typical_ebv"])), strict=True))
        log_prior = sum(priors[name].inside(jnp.exp(log)) + log for name, log in logs.items())
        return {name: jnp.exp(log) for name, log in logs.items()}, log_prior

    def inverse(self, values: Mapping[str, Any], priors: Any, data: Any) -> list[Any]:
        """Return the coordinates of the parameters in `values`."""
        sigma, proportional = values["sigma_e"], values["sigma_ratio"] * data["typical_ebv"]
        return [np.log(np.hypot(sigma, proportional)), np.log(proportional / sigma)]


@dataclass(frozen=True)
class AmplitudeTransform:
    """``ebv_far`` through the approximate mean reddening of the stars; in the core's chart protocol."""

    owns: tuple[str, ...] = ("ebv_far",)
    gives: tuple[str, ...] = ()
    angles: tuple[bool, ...] = (False,)

    def forward(self, z: Any, values: Any, priors: Mapping[str, Density], data: Any) -> tuple[dict, Any]:
        """Return ``ebv_far`` by name, and the log prior density of the coordinate `z`."""
        log_ebv = z[0] - jnp.log(_compute_mean_fraction(by_base(values, jnp.stack), data))
        return {"ebv_far": jnp.exp(log_ebv)}, priors["ebv_far"].inside(jnp.exp(log_ebv)) + log_ebv

    def inverse(self, values: Mapping[str, Any], priors: Any, data: Any) -> list[Any]:
        """Return the coordinate of ``ebv_far``, given all the parameters in `values`."""
        params = stack_vector_draws(dict(zip(values, np.broadcast_arrays(*values.values()), strict=True)))
        return [np.log(values["ebv_far"] * _compute_mean_fraction(params, data))]


def _compute_mean_fraction(params: Mapping[str, Any], constants: Any) -> Any:
    """Return the stars' mean reddening over ``ebv_far``, with every step counted as in front of them all."""
    steps = 0.0
    if "step_ratio" in params:
        steps = (params["step_ratio"] * get_slot_mask(params["step_ratio"], constants)).sum(axis=-1)
    return (compute_diffuse_increments(params, constants) @ constants["background_fractions"] + steps) / (
        1 + steps
    )


def build_transforms(parameters: Sequence[Parameter]) -> list[Any]:
    """Return the transforms whose own resolved `parameters` are all free from 0 to ∞."""
    names = {p.name for p in parameters if p.free and (p.prior.low, p.prior.high) == (0, np.inf)}
    return [
        transform for transform in (ScatterTransform(), AmplitudeTransform()) if names >= set(transform.owns)
    ]
