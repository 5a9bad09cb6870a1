"""A uniform interface to the result of a level function: a distribution, or a list of independent ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.errors import ModelError
from astroinfer.model import small_linalg


class LevelDistribution:
    """The distribution of a value of known shape.

    Parameters
    ----------
    distribution
        A distribution, or a list of independent ones with one per element of the last axis.
    shape
        The shape of the value.
    """

    def __init__(self, distribution: Any, shape: tuple[int, ...]) -> None:
        self.shape, self.is_list = shape, isinstance(distribution, list | tuple)
        self.members = list(distribution) if self.is_list else [distribution]

    def log_prob(self, value: Any, observed_mask: Any = None) -> Any:
        """Compute the total log density of the elements of `value` where `observed_mask` is true."""
        if self.is_normal and self.members[0].event_shape:  # NumPyro calls LAPACK, and has no missing values
            residuals, log_scale = self.whiten_residuals(value, observed_mask)
            return -small_linalg.squared_norm(residuals) / 2 - log_scale
        if self.is_list:
            terms = jnp.stack(
                [_compute_log_prob(member, value[..., j]) for j, member in enumerate(self.members)], -1
            )
        else:
            terms = jnp.asarray(_compute_log_prob(self.members[0], value))
        # A joint density cannot omit individual elements.
        if observed_mask is not None and terms.ndim < observed_mask.ndim:
            terms, observed_mask = (
                jnp.where(observed_mask.all(axis=-1), terms, jnp.nan),
                observed_mask.any(axis=-1),
            )
        return small_linalg.sum_last_axis(
            (terms if observed_mask is None else jnp.where(observed_mask, terms, 0.0)).ravel()
        )

    @property
    def component_counts(self) -> list[int]:
        """Each member's number of mixture components; 1 where each of several rows has its own mixture."""
        shape = self.shape[:-1] if self.is_list else self.shape
        return [
            member.mixture_size
            if hasattr(member, "component_log_probs") and member.event_shape == shape
            else 1
            for member in self.members
        ]

    def compute_component_log_prob(self, index: Any, value: Any, observed_mask: Any = None) -> Any:
        """Compute the term of `log_prob` for one combination, `index`, of the members' mixture components."""
        counts = self.component_counts
        if max(counts) == 1:
            return self.log_prob(value, observed_mask)
        total = 0.0
        for j, (member, count) in enumerate(zip(self.members, counts, strict=True)):
            element = value[..., j] if self.is_list else value
            term = member.component_log_probs(element) if count > 1 else member.log_prob(element)
            if count > 1:  # a selection by mask is several times faster than a gather
                term = small_linalg.sum_last_axis(jnp.where(np.arange(count) == index % count, term, 0.0))
            if observed_mask is not None:  # the components of a missing value must sum to 1
                mask = observed_mask[..., j] if self.is_list else observed_mask
                term = jnp.where(mask.all(), term, jnp.where(mask.any(), jnp.nan, -np.log(count)))
            total, index = total + term, index // count
        return total

    def sample(self, key: Any) -> Any:
        """Draw one value with the JAX random `key`."""
        shape, draws = self.shape[:-1] if self.is_list else self.shape, []
        for member, member_key in zip(self.members, jax.random.split(key, len(self.members)), strict=True):
            if hasattr(member, "expand"):
                member = member.expand(shape[: len(shape) - len(member.event_shape)])
            draws.append(jnp.asarray(member.sample(member_key), float))
        return jnp.stack(draws, -1) if self.is_list else draws[0]

    def collect_attribute(self, name: str) -> Any:
        """Return the members' attribute `name`, such as the mean, as a vector; None if a member lacks it."""
        try:
            return self.broadcast_members([getattr(member, name) for member in self.members]).ravel()
        except AttributeError, NotImplementedError:
            return None

    def get_bounds(self) -> list[tuple[Any, Any]]:
        """Return the lower and upper bound of each component's support; None if unbounded."""
        bounds = []
        for member in self.members:
            support = getattr(member, "support", None)
            if getattr(support, "is_discrete", False):
                raise ModelError(
                    f"True values must be continuous, and {type(member).__name__} is not. "
                    "Sum over the classes with a Mixture distribution."
                )
            support = getattr(support, "base_constraint", support)
            if getattr(support, "event_dim", 0):
                raise ModelError(f"The true values cannot be confined to {support}. Transform them.")
            size = 1 if self.is_list else int(np.prod(self.shape))
            member_bounds = _get_bounds(member)
            low, high = (
                [None] * size if bound is None else jnp.broadcast_to(bound, (size,))
                for bound in member_bounds
            )
            bounds += [(low[j], high[j]) for j in range(size)]
        return bounds

    @property
    def is_normal(self) -> bool:
        """Whether every member is Gaussian."""
        from numpyro.distributions import MultivariateNormal, Normal

        return all(type(member) in (Normal, MultivariateNormal) for member in self.members)

    def whiten_residuals(self, value: Any, observed_mask: Any = None) -> tuple[Any, Any]:
        """For a Gaussian, return the whitened residuals (zero where masked) and the log normaliser."""
        first_member, mask = (
            self.members[0],
            np.ones(value.shape, bool) if observed_mask is None else observed_mask,
        )
        loc = self.broadcast_members([member.loc for member in self.members])
        if first_member.event_shape:
            root = first_member.scale_tril
            if observed_mask is not None:
                pair_mask = mask[..., None] & mask[..., None, :]
                root = small_linalg.cholesky(
                    jnp.where(pair_mask, small_linalg.matmul(root, root.mT), np.eye(root.shape[-1]))
                )
            residuals = small_linalg.matvec(
                small_linalg.invert_lower(root), jnp.where(mask, value - loc, 0.0)
            )
            scale = jnp.diagonal(root, axis1=-2, axis2=-1)
        else:
            scale = self.broadcast_members([member.scale for member in self.members])
            residuals = jnp.where(mask, (value - loc) / scale, 0.0)
        return residuals.ravel(), small_linalg.sum_last_axis(
            jnp.where(mask, jnp.log(scale) + np.log(2 * np.pi) / 2, 0.0).ravel()
        )

    def compute_covariance_root(self) -> Any:
        """For a Gaussian, return the lower Cholesky factor of the covariance, shape (d, d)."""
        if hasattr(self.members[0], "scale_tril"):
            return self.members[0].scale_tril
        scale = self.collect_attribute("scale")
        return jnp.where(scale < 0, jnp.nan, scale) * np.eye(int(np.prod(self.shape)))

    def broadcast_members(self, values: list[Any]) -> Any:
        """Broadcast one value per member to `shape`."""
        if self.is_list:
            return jnp.stack([jnp.broadcast_to(value, self.shape[:-1]) for value in values], axis=-1)
        return jnp.broadcast_to(values[0], self.shape)


def _compute_log_prob(distribution: Any, value: Any) -> Any:
    """``log_prob``, without NumPyro's restriction of a mixture to its first component's support."""
    if not hasattr(distribution, "component_log_probs"):
        return distribution.log_prob(value)
    terms = distribution.component_log_probs(value)
    return jax.nn.logsumexp(jnp.where(jnp.isneginf(terms), -jnp.inf, terms), axis=-1)


def _get_bounds(distribution: Any) -> list[Any]:
    """Return the support's bounds, or None; for a scalar mixture, bounds that cover every component."""
    support = getattr(distribution, "support", None)
    support = getattr(support, "base_constraint", support)
    if not hasattr(distribution, "component_log_probs") or distribution.shape():
        return [getattr(support, name, None) for name in ("lower_bound", "upper_bound")]
    components = getattr(distribution, "component_distributions", None) or [
        distribution.component_distribution
    ]
    return [
        None if any(bound is None for bound in bounds) else extreme(jnp.hstack(bounds))
        for bounds, extreme in zip(
            zip(*map(_get_bounds, components), strict=True), (jnp.min, jnp.max), strict=True
        )
    ]
