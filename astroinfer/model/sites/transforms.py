"""The map from a sampler's coordinates to the value of a latent site.

The value is b(u), where b is a bijection onto the support. With a location m and a scale s from the prior,
u = m + s^(1 − c) (z − c m) for the coordinate z. The centring c is 0 for non-centred coordinates and 1 for
centred ones (Gorinova, Moore & Hoffman 2020). Any m, s and c give the same posterior.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

IMPROPER_SCALE = 1e6  # the mode search takes each coordinate's prior width to be about 1
_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)
_LOCATION_SCALE = (
    dist.Normal,
    dist.Cauchy,
    dist.StudentT,
    dist.Laplace,
    dist.Logistic,
    dist.Gumbel,
    dist.LogNormal,  # in ln x
)


def unwrap_distribution(distribution: Any) -> Any:
    """Return `distribution` without the wrappers that expand it, mask it or regroup its dimensions."""
    while isinstance(distribution, _WRAPPERS):
        distribution = distribution.base_dist
    return distribution


def remove_independence(distribution: Any) -> Any:
    """Return a distribution whose log density has a term for each independent element of `distribution`."""
    if isinstance(distribution, dist.Independent):
        return remove_independence(distribution.base_dist)
    if isinstance(distribution, dist.ExpandedDistribution) and distribution.event_shape:
        base = remove_independence(distribution.base_dist)
        return base.expand(distribution.shape()[: len(distribution.shape()) - base.event_dim])
    return distribution


def is_improper(distribution: Any) -> bool:
    """Return whether `distribution` is flat, or wholly masked."""
    while isinstance(distribution, _WRAPPERS):
        if getattr(distribution, "_mask", None) is False:
            return True
        distribution = distribution.base_dist
    return isinstance(distribution, dist.ImproperUniform)


def get_base_support(distribution: Any) -> Any:
    """Return the support of one independent element of `distribution`."""
    support = distribution.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


class SiteTransform:
    """The transform of one site, at given values of its parents.

    Parameters
    ----------
    distribution
        The site's prior.
    is_standardised
        Whether to use the prior's location and scale.

    Attributes
    ----------
    bijection
        b, a NumPyro transform.
    has_location
        Whether the prior's family gives `location` and `scale`, which otherwise are 0 and 1.
    """

    def __init__(self, distribution: Any, is_standardised: bool = True) -> None:
        base, support = unwrap_distribution(distribution), get_base_support(distribution)
        self.bijection: Any = transforms.biject_to(support)
        self.cholesky_factor: Any = None
        self.location: Any = 0.0
        self.scale: Any = 1.0
        self.has_location = False
        if is_improper(distribution):
            self.scale = IMPROPER_SCALE if support is constraints.real else 1.0
        elif is_standardised and isinstance(base, dist.LogUniform):
            log_low = jnp.log(base.low)
            stretch = transforms.AffineTransform(log_low, jnp.log(base.high) - log_low)
            self.bijection = transforms.ComposeTransform(
                [transforms.SigmoidTransform(), stretch, transforms.ExpTransform()]
            )
        elif is_standardised and type(base) is dist.MultivariateNormal:
            self.cholesky_factor, self.location, self.has_location = base.scale_tril, base.loc, True
            self.scale = jnp.diagonal(base.scale_tril, axis1=-2, axis2=-1)
        elif is_standardised and (location_scale := _get_location_scale(base)):
            (self.location, self.scale), self.has_location = location_scale, True

    def compute_unconstrained(self, z: Any, centring: Any) -> Any:
        """Map the coordinates `z` to u. A `centring` of None stands for zeros."""
        factor = self.cholesky_factor
        if factor is None:
            if centring is None:
                return self.location + self.scale * z
            return self.location + jnp.exp((1 - centring) * jnp.log(self.scale)) * (
                z - centring * self.location
            )
        if centring is not None:  # each element's m and s are conditional on the preceding elements
            diagonal = jnp.exp(centring * jnp.log(self.scale))[..., None] * np.eye(z.shape[-1])
            z = _solve_lower(
                centring[..., None] * jnp.tril(factor, -1) + diagonal, z - centring * self.location
            )
        return self.location + (factor @ z[..., None])[..., 0]

    def compute_log_jacobians(self, z: Any, centring: Any, is_included: Any = None) -> Any:
        """Compute ln |∂value / ∂z|, summed over all elements or those where `is_included` is true."""
        u = self.compute_unconstrained(z, centring)
        scale_terms = jnp.broadcast_to(
            (1 if centring is None else 1 - centring) * jnp.log(self.scale), z.shape
        )
        support_terms = self.bijection.log_abs_det_jacobian(u, self.bijection(u))
        if is_included is None:
            return scale_terms.sum() + jnp.sum(support_terms)
        return jnp.where(is_included, scale_terms + support_terms, 0.0).sum()

    def standardise_value(self, value: Any) -> tuple[Any, Any, Any]:
        """Return u, m and ln s for a `value`, each with the shape of the coordinates."""
        u, location = self.bijection.inv(value), self.location
        if self.cholesky_factor is not None:
            location = u - self.scale * _solve_lower(self.cholesky_factor, u - location)
        return u, jnp.broadcast_to(location, u.shape), jnp.broadcast_to(jnp.log(self.scale), u.shape)


def _solve_lower(matrix: Any, vector: Any) -> Any:
    matrix = jnp.broadcast_to(matrix, (*vector.shape, vector.shape[-1]))
    return jax.scipy.linalg.solve_triangular(matrix, vector[..., None], lower=True)[..., 0]


def _get_location_scale(base: Any) -> tuple[Any, Any] | None:
    """Return the typical value and the width of u, for the families that have simple ones."""
    if type(base) in _LOCATION_SCALE:
        return base.loc, base.scale
    if type(base) is dist.GaussianRandomWalk:
        return 0.0, jnp.asarray(base.scale)[..., None]
    if type(base) in (dist.HalfNormal, dist.HalfCauchy):
        return jnp.log(base.scale), 1.0
    if type(base) is dist.Exponential:
        return -jnp.log(base.rate), 1.0
    if type(base) is dist.Gamma:
        return jnp.log(base.concentration / base.rate), 1.0
    if type(base) is dist.InverseGamma:
        return jnp.log(base.rate / base.concentration), 1.0
    if type(base) is dist.LeftTruncatedDistribution:
        return jnp.log(jnp.maximum(base.base_dist.loc - base.low, base.base_dist.scale)), 1.0
    if type(base) is dist.RightTruncatedDistribution:
        return jnp.log(jnp.maximum(base.high - base.base_dist.loc, base.base_dist.scale)), 1.0
    return None
