"""The closed form of a linear-Gaussian object of which one measurement may be an upper or a lower limit.

Given the other measurements, the true value is Gaussian, and so is the censored measurement. Its probability
is then one normal integral.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.model import small_linalg
from astroinfer.model.hierarchical import affine_analysis
from astroinfer.model.hierarchical.latent_conditional import LatentConditional


def get_limit_side(distribution: Any) -> int:
    """Return −1 if `distribution` may give an upper limit, 1 for a lower limit, and otherwise 0."""
    return {"LeftCensoredDistribution": -1, "RightCensoredDistribution": 1}.get(
        type(distribution).__name__, 0
    )


def find_censored_index(latent: LatentConditional) -> int | None:
    """Return the index of the censored measurement if `latent` has this closed form; otherwise None."""
    levels = latent.levels
    if (
        levels.selection
        or not levels.measurement
        or latent.row[levels.key].ndim != (len(levels.observed) > 1)
    ):
        return None
    indices: list[int] = []

    def get_flags(x: Any) -> list[Any]:
        members = latent.measurement(x).members
        indices.extend(
            j for j, member in enumerate(members) if get_limit_side(member) and not member.batch_shape
        )
        return [members[j].censored for j in indices]

    if any(affine_analysis.infer_degrees(get_flags, np.zeros(latent.size))) or len(indices) != 1:
        return None
    return indices[0] if CensoredGaussian(latent, indices[0]).uncensored.is_linear_gaussian else None


class CensoredGaussian:
    """One object whose measurement number `index` may be a limit.

    Attributes
    ----------
    uncensored
        The object `latent` with Gaussian measurements, of which a limit is missing.
    """

    def __init__(self, latent: LatentConditional, index: int) -> None:
        levels, row, self._latent, self._index = latent.levels, latent.row, latent, index
        member = latent.measurement(jnp.zeros(latent.size)).members[index]
        value, is_seen = row[levels.key], row.get("seen", np.ones(row[levels.key].shape, bool))
        self._side, self._limit = get_limit_side(member), value.reshape(-1)[index]
        self._is_limit = member.censored & is_seen.reshape(-1)[index]

        def measure_uncensored(x: Any, *_: Any) -> Any:
            members = latent.measurement(x).members
            members[index] = members[index].base_dist
            return members if value.ndim else members[0]

        is_hidden = self._is_limit & (np.arange(value.size) == index).reshape(value.shape)
        self.uncensored = LatentConditional(
            replace(levels, measurement=measure_uncensored),
            latent.params,
            {**row, "seen": is_seen & ~is_hidden},
        )

    def compute_log_marginal(self) -> Any:
        """Compute ln p(y | θ)."""
        log_marginal, mean, root = self.uncensored.compute_conjugate_posterior()
        margin = self._predict_measurement(mean, root)[0]
        return log_marginal + jnp.where(self._is_limit, jax.scipy.special.log_ndtr(margin), 0.0)

    def draw_value(self, normal: Any, key: Any) -> Any:
        """Draw the true value, shape (d,), from `normal` deviates of that shape and the random `key`."""
        _, mean, root = self.uncensored.compute_conjugate_posterior()
        margin, slopes, noise = self._predict_measurement(mean, root)
        levels = jax.random.uniform(key, (2,), minval=1e-16) * jnp.stack(
            [jax.scipy.special.ndtr(margin), 1.0]
        )
        truncated, deviate = jax.scipy.special.ndtri(jnp.maximum(levels, 1e-300))
        residual = -self._side * truncated - small_linalg.sum_last_axis(slopes * normal) - noise * deviate
        return mean + small_linalg.matvec(root, normal + jnp.where(self._is_limit, slopes * residual, 0.0))

    def _predict_measurement(self, mean: Any, root: Any) -> tuple[Any, Any, Any]:
        """Return the limit's margin, the response to each column of `root` and the noise, all in units of
        the censored measurement's predictive standard deviation.
        """

        def compute_location(x: Any) -> tuple[Any, Any]:
            normal = self._latent.measurement(x).members[self._index].base_dist
            return normal.loc, jnp.asarray(normal.scale, float)

        location, differentiate, scale = jax.linearize(compute_location, mean, has_aux=True)
        slopes = jnp.stack([differentiate(root[:, j]) for j in range(len(mean))])
        deviation = jnp.sqrt(scale**2 + small_linalg.squared_norm(slopes))
        return self._side * (location - self._limit) / deviation, slopes / deviation, scale / deviation
