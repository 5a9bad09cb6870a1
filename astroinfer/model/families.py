"""The distribution families available as priors: NumPyro's, Rayleigh and modified Jeffreys."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from astroinfer.errors import InputError, create_unknown_name_error

NULL_KEYWORD = "null"
"""The keyword of a zero-inflated prior's probability of exactly 0."""


@dataclass(frozen=True)
class Family:
    """A distribution family and the layout of its arguments.

    Attributes
    ----------
    name
        The distribution's name, such as ``Normal``.
    keywords
        For each argument, its keyword, or "" if it is positional.
    """

    name: str
    keywords: tuple[str, ...]

    @property
    def is_zero_inflated(self) -> bool:
        """Whether the last argument is the probability of exactly 0."""
        return NULL_KEYWORD in self.keywords

    def build(self, arguments: Sequence[Any]) -> Any:
        """Construct the distribution; for a zero-inflated family, that of the nonzero values.

        Parameters
        ----------
        arguments
            One value for each entry of `keywords`.

        Returns
        -------
        numpyro.distributions.Distribution
            The distribution, with argument validation disabled.
        """
        constructors = _get_constructors()
        if self.name not in constructors:
            raise create_unknown_name_error("distribution", self.name, constructors)
        keyword_values = [(k, v) for k, v in zip(self.keywords, arguments, strict=True) if k != NULL_KEYWORD]
        signature = inspect.signature(constructors[self.name])
        try:
            bound = signature.bind(
                *(v for k, v in keyword_values if not k), **{k: v for k, v in keyword_values if k}
            )
        except TypeError:
            names = ", ".join(name for name in signature.parameters if name != "validate_args")
            raise InputError(f"write it as {self.name}({names})") from None
        return constructors[self.name](*bound.args, **(bound.kwargs | {"validate_args": False}))

    def measure(self, arguments: Any, x: Any) -> Any:
        """Validate the arguments, and compute the support and the cdf.

        Parameters
        ----------
        arguments
            One value for each entry of `keywords`.
        x
            The points at which to evaluate the cdf, shape (n,).

        Returns
        -------
        array
            Shape (3 + n,): 1 if the arguments are valid and otherwise 0, the two bounds of the support,
            the cdf.
        """
        from numpyro.distributions import constraints

        distribution = self.build(list(arguments))
        if distribution.event_shape or distribution.support.is_discrete:
            raise InputError(f"{self.name} is not a continuous distribution of one number")
        low = getattr(distribution.support, "lower_bound", -jnp.inf)
        high = getattr(distribution.support, "upper_bound", jnp.inf)
        try:
            cdf = distribution.cdf(jnp.clip(x, low, high))
        except NotImplementedError:
            if not hasattr(distribution.support, "upper_bound"):
                raise InputError(f"NumPyro's {self.name} has no cdf, which a prior needs") from None
            nodes, weights = np.polynomial.legendre.leggauss(256)
            half_width = (jnp.clip(x, low, high) - low) / 2
            cdf = half_width * (
                jnp.exp(distribution.log_prob(low + half_width[:, None] * (nodes + 1))) @ weights
            )
        cdf = jnp.where(x <= low, 0.0, jnp.where(x >= high, 1.0, cdf))
        is_valid = ~jnp.isnan(cdf).any()
        for candidate in (distribution, getattr(distribution, "base_dist", distribution)):
            for name, constraint in candidate.arg_constraints.items():
                if not constraints.is_dependent(constraint):
                    is_valid &= constraint(getattr(candidate, name))
        return jnp.concatenate([jnp.array([is_valid, low, high], dtype=float), cdf])


def _get_constructors() -> dict[str, Callable[..., Any]]:
    """Return the constructor of every family, by name."""
    import numpyro.distributions as dist

    def build_rayleigh(scale: Any, *, validate_args: bool = False) -> Any:
        return dist.Weibull(scale * math.sqrt(2), 2.0, validate_args=validate_args)

    def build_modified_jeffreys(knee: Any, high: Any, *, validate_args: bool = False) -> Any:
        shift = dist.transforms.AffineTransform(
            -knee, 1.0, domain=dist.constraints.interval(knee, knee + high)
        )
        base = dist.LogUniform(knee, knee + high, validate_args=validate_args)
        return dist.TransformedDistribution(base, shift, validate_args=validate_args)

    numpyro_constructors = {
        name: constructor
        for name, constructor in vars(dist).items()
        if inspect.isclass(constructor) and constructor.__module__.endswith(("continuous", "directional"))
    }
    return numpyro_constructors | {"Rayleigh": build_rayleigh, "ModifiedJeffreys": build_modified_jeffreys}
