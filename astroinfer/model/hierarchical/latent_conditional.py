"""The distribution of one object's latent (true) value given the population parameters, in traced code.

The unconstrained coordinates `u`, shape (d,), map the population's support onto the real line.
"""

import math
from collections.abc import Callable
from copy import copy
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.model import small_linalg
from astroinfer.model.hierarchical import affine_analysis
from astroinfer.model.hierarchical.level_distribution import LevelDistribution
from astroinfer.model.hierarchical.levels import Levels
from astroinfer.model.likelihood import Data, Params

_DIFFERENCE_STEP = 0.5  # finite-difference step, in standard deviations
_MAX_ITERATIONS = 40
_MAX_COMPONENTS = 64  # beyond this, mixtures are left to the peak search
_MAX_COORDINATE = 100.0  # for a transformed coordinate; exp(u) overflows at a few times this value


class GaussianApproximation(NamedTuple):
    """A Gaussian approximation to p(u | θ, y); ``centre + scale @ normal`` is a draw.

    Attributes
    ----------
    centre
        The mean, shape (..., d).
    scale
        An upper triangular square root of the covariance, shape (..., d, d).
    """

    centre: Any
    scale: Any

    def transform_offsets(self, offset: Any) -> Any:
        """Map `offset`, shape (..., d) in standard deviations, to unconstrained coordinates."""
        return self.centre + small_linalg.matvec(self.scale, offset)

    def standardise_points(self, u: Any) -> Any:
        """Map the coordinates `u`, shape (..., d), to offsets in standard deviations."""
        return small_linalg.matvec(small_linalg.invert_lower(self.scale.mT).mT, u - self.centre)


class LatentConditional:
    """The joint density of one object's latent value and measurement.

    Parameters
    ----------
    levels
        The hierarchical model.
    params
        The population parameters θ.
    row
        The object's columns and the likelihood's constants.
    """

    def __init__(self, levels: Levels, params: Params, row: Data) -> None:
        assert levels.population
        self.levels, self.params, self.row, self.size = levels, params, row, len(levels.true)
        self.shape, self._measurement_function = () if self.size == 1 else (self.size,), levels.measurement
        self.population = LevelDistribution(levels.population(params, row), self.shape)
        self._bounds = self.population.get_bounds()
        self._component: Any = None
        for j, (declared_low, declared_high) in (
            *enumerate(levels.bounds),
            *enumerate(levels.cut.compute_limits(params, row) if levels.cut else ()),
        ):
            low, high = self._bounds[j]
            self._bounds[j] = (
                _intersect_bound(low, declared_low, jnp.maximum),
                _intersect_bound(high, declared_high, jnp.minimum),
            )

    def measurement(self, x: Any) -> LevelDistribution:
        """Return the distribution p(y | x), for `x` of shape (d,)."""
        assert self._measurement_function
        distribution = self._measurement_function(x.reshape(self.shape), self.params, self.row)
        return LevelDistribution(distribution, self.row[self.levels.key].shape)

    def compute_log_measurement_density(self, x: Any) -> Any:
        """Compute ln p(y | x) over the non-missing measurements, for `x` of shape (d,)."""
        value, observed_mask = self.row[self.levels.key], self.row.get("seen")
        if self._component is None:
            return self.measurement(x).log_prob(value, observed_mask)
        index = self._component // math.prod(self.population.component_counts)
        return self.measurement(x).compute_component_log_prob(index, value, observed_mask)

    @cached_property
    def component_count(self) -> int:
        """The number of combinations of both levels' mixture components that are integrated separately."""
        counts = self.population.component_counts
        jax.eval_shape(lambda x: counts.extend(self.measurement(x).component_counts), np.zeros(self.size))
        return math.prod(counts) if math.prod(counts) <= _MAX_COMPONENTS else 1

    def select_component(self, index: Any) -> LatentConditional:
        """Return a copy restricted to combination `index`; the `component_count` densities sum to the
        total.
        """
        if self.component_count == 1:
            return self
        component = copy(self)
        component._component = index
        return component

    def map_components(self, function: Callable[[LatentConditional], Any]) -> Any:
        """Apply `function` to every combination, and stack the results along a new first axis."""
        if self.component_count == 1:
            return jax.tree.map(lambda array: jnp.asarray(array)[None], function(self))
        return jax.vmap(lambda index: function(self.select_component(index)))(np.arange(self.component_count))

    def is_in_support(self, x: Any) -> Any:
        """Return whether `x`, shape (d,), is within the population's support."""
        return jnp.array(
            [
                (low is None or x[j] > low) & (high is None or x[j] < high)
                for j, (low, high) in enumerate(self._bounds)
            ]
        ).all()

    def compute_log_value_density(self, x: Any) -> Any:
        """Compute ln p(x | θ) for `x` of shape (d,); −∞ outside the support."""
        is_inside = self.is_in_support(x)
        x = jnp.where(is_inside, x, self.constrain_value(jnp.zeros(self.size)))  # keeps the gradient finite
        return jnp.where(is_inside, self.population.log_prob(x.reshape(self.shape)), -jnp.inf)

    def compute_log_selection_probability(self, x: Any) -> Any:
        """Compute ln S(x) for a selection on the latent value; `x`, shape (d,), must be within its limits."""
        selection = self.levels.cut
        if not selection or not (selection.probability or selection.object_probability):
            return 0.0
        return jnp.log(selection.compute_interior_probability(x.reshape(self.shape), self.params, self.row))

    def log_prior(self, x: Any) -> Any:
        """Compute ln p(x | θ) S(x), without the selection's normaliser, for `x` of shape (d,)."""
        value = x.reshape(self.shape)
        if self._component is None:
            return self.population.log_prob(value) + self.compute_log_selection_probability(x)
        return self.population.compute_component_log_prob(
            self._component, value
        ) + self.compute_log_selection_probability(x)

    def compute_log_population_density(self, u: Any) -> Any:
        """Compute ln p(u | θ) for `u` of shape (d,)."""
        x = self.constrain_value(u)
        return self.log_prior(x) + small_linalg.sum_last_axis(self._compute_log_jacobians(u, x))

    def constrain_value(self, u: Any) -> Any:
        """Map the unconstrained coordinates `u` to the latent value; both have shape (d,)."""
        return jnp.stack([transform(u[j]) for j, transform in enumerate(self._transforms)])

    def unconstrain_value(self, x: Any) -> Any:
        """Map the latent value `x`, shape (d,), to unconstrained coordinates; not finite outside the
        support.
        """
        return jnp.stack([transform.inv(x[j]) for j, transform in enumerate(self._transforms)])

    def log_joint(self, u: Any) -> Any:
        """Compute ln p(u | θ) p(y | u) for `u` of shape (d,)."""
        clipped = (
            jnp.where(self._is_transformed, jnp.clip(u, -_MAX_COORDINATE, _MAX_COORDINATE), u)
            if self._is_transformed.any()
            else u
        )
        x = self.constrain_value(clipped)
        if self._is_unbounded_beta:  # 1 - x loses precision from u = 25, where a small b still has mass
            a, b = self.population.members[0].concentration1, self.population.members[0].concentration0
            log_norm = jax.lax.lgamma(1.0 * a) + jax.lax.lgamma(1.0 * b) - jax.lax.lgamma(1.0 * a + b)
            log_density = a * jax.nn.log_sigmoid(clipped[0]) + b * jax.nn.log_sigmoid(-clipped[0]) - log_norm
            log_density += self.compute_log_measurement_density(x)
        else:
            log_density = (
                self.log_prior(x)
                + self.compute_log_measurement_density(x)
                + small_linalg.sum_last_axis(self._compute_log_jacobians(clipped, x))
            )
        return jnp.where((jnp.abs(u - clipped) > 0).any(), -jnp.inf, log_density)

    @cached_property
    def is_linear_gaussian(self) -> bool:
        """Whether both levels are normal, with a mean that is affine in the true value."""
        if self._is_transformed.any() or not self.population.is_normal:
            return False
        is_normal = []

        def compute_locations_and_scales(x: Any) -> list[Any]:
            measurement = self.measurement(x)
            is_normal.append(measurement.is_normal)
            scales = [
                member.scale_tril if member.event_shape else member.scale
                for member in measurement.members
                if is_normal[0]
            ]
            return [member.loc for member in measurement.members if is_normal[0]] + scales

        degrees = affine_analysis.infer_degrees(compute_locations_and_scales, np.zeros(self.size))
        return (
            is_normal[0] and max(degrees) <= affine_analysis.AFFINE and not any(degrees[len(degrees) // 2 :])
        )

    def compute_conjugate_posterior(self) -> tuple[Any, Any, Any]:
        """Compute the exact posterior of a linear-Gaussian model.

        The calculation is in units of the population's standard deviations, which preserves precision as
        they tend to zero.

        Returns
        -------
        log_marginal
            ln p(y
        θ).
        mean
            The mean of p(x
        θ, y), shape (d,).
        root
            A square root of its covariance, shape (d, d).
        """
        mean, root = self.population.collect_attribute("loc"), self.population.compute_covariance_root()

        def whiten_residuals(x: Any) -> tuple[Any, Any]:
            return self.measurement(x).whiten_residuals(self.row[self.levels.key], self.row.get("seen"))

        residuals, jvp, log_scale = jax.linearize(whiten_residuals, mean, has_aux=True)
        jacobian = jnp.stack([jvp(root[:, j]) for j in range(self.size)])
        factor = small_linalg.cholesky(
            np.eye(self.size) + small_linalg.sum_last_axis(jacobian[:, None] * jacobian)
        )
        inverse = small_linalg.invert_lower(factor)
        mode_offset = -small_linalg.matvec(
            inverse.mT, small_linalg.matvec(inverse, small_linalg.sum_last_axis(jacobian * residuals))
        )
        chi_square = small_linalg.squared_norm(
            residuals + small_linalg.matvec(jacobian.mT, mode_offset)
        ) + small_linalg.squared_norm(mode_offset)
        log_marginal = -chi_square / 2 - log_scale - small_linalg.log_det(factor)
        return (
            log_marginal,
            mean + small_linalg.matvec(root, mode_offset),
            small_linalg.matmul(root, inverse.mT),
        )

    @property
    def population_approximation(self) -> GaussianApproximation | None:
        """A Gaussian approximation to p(u | θ) from the population's moments; None if they are
        unavailable.
        """
        mean, variance = (
            self.population.collect_attribute("mean"),
            self.population.collect_attribute("variance"),
        )
        if mean is None or variance is None:
            return None
        u = self.unconstrain_value(mean)
        u = jnp.where(jnp.isfinite(u), u, 0.0)
        width = jnp.sqrt(variance) * jnp.exp(-self._compute_log_jacobians(u, self.constrain_value(u)))
        width = jnp.where(self._is_transformed, jnp.minimum(width, 2.0), width)
        return GaussianApproximation(
            u, jnp.where(jnp.isfinite(width) & (width > 0), width, 1.0) * np.eye(self.size)
        )

    def approximate_posterior(self) -> GaussianApproximation:
        """Fit a Gaussian to p(u | θ, y) by Newton's method; finite differences tolerate non-smooth
        densities.
        """
        if self.is_linear_gaussian:
            _, mean, root = self.compute_conjugate_posterior()
            return GaussianApproximation(
                mean, small_linalg.cholesky(small_linalg.matmul(root, root.mT)[::-1, ::-1])[::-1, ::-1]
            )
        return self.fit_approximation(self.choose_start())

    def choose_start(self) -> GaussianApproximation:
        """Return the population's Gaussian, centred on the measured value if the density is higher there."""
        start = self.population_approximation or GaussianApproximation(
            jnp.zeros(self.size), jnp.eye(self.size)
        )
        measured = self.row[self.levels.key]
        if measured.shape == self.shape:  # the measurement often estimates the latent value directly
            starts = jnp.stack([start.centre, self.unconstrain_value(measured.reshape(-1))])
            log_joints = jnp.nan_to_num(jax.vmap(self.log_joint)(starts), nan=-jnp.inf)
            start = start._replace(centre=jnp.where(log_joints[1] > log_joints[0], starts[1], starts[0]))
        return start

    def fit_approximation(
        self, start: GaussianApproximation, max_iterations: int = _MAX_ITERATIONS
    ) -> GaussianApproximation:
        """Run Newton's method from `start` for at most `max_iterations`; return the Gaussian at the peak."""
        state: tuple = (start, start.centre, -jnp.inf, False, 0)
        return jax.lax.while_loop(
            lambda carry: ~carry[3] & (carry[4] < max_iterations), self._take_newton_step, state
        )[0]

    def _take_newton_step(self, state: tuple) -> tuple:
        """Update the loop state: (approximation, last centre, last log joint, is_done, iteration)."""
        current, last_centre, last_log_joint, _, iteration = state
        d, axes, pairs = self.size, np.eye(self.size), list(combinations(range(self.size), 2))
        stencil = _DIFFERENCE_STEP * np.vstack(
            [np.zeros(d), axes, -axes, *(axes[i] + axes[j] for i, j in pairs)]
        )
        log_joints = jax.vmap(self.log_joint)(current.transform_offsets(stencil))
        central, forward, backward = log_joints[0], log_joints[1 : 1 + d], log_joints[1 + d : 1 + 2 * d]
        curvature = (2 * central - forward - backward) * axes
        for k, (i, j) in enumerate(pairs):
            cross = forward[i] + forward[j] - central - log_joints[1 + 2 * d + k]
            curvature += cross * (np.outer(axes[i], axes[j]) + np.outer(axes[j], axes[i]))
        inverse = small_linalg.invert_lower(
            small_linalg.cholesky(curvature / _DIFFERENCE_STEP**2, floor=1 / 9)
        )
        whitened_gradient = small_linalg.matvec(inverse, (forward - backward) / (2 * _DIFFERENCE_STEP))
        scale_ratio = jnp.stack([inverse[j, j] for j in range(d)])
        # A discontinuity within the stencil inflates the curvature, so limit shrinkage to a factor of 20.
        scale = small_linalg.matmul(current.scale, inverse.mT * jnp.maximum(1, 0.05 / scale_ratio))
        has_decreased, is_finite = ~(central >= last_log_joint - 0.5), jnp.isfinite(log_joints).all()
        centre = jnp.where(
            is_finite,
            current.transform_offsets(small_linalg.matvec(inverse.mT, whitened_gradient)),
            current.centre,
        )
        updated = GaussianApproximation(
            jnp.where(has_decreased, last_centre + (current.centre - last_centre) / 4, centre),
            jnp.where(has_decreased, current.scale, jnp.where(is_finite, scale, current.scale / 4)),
        )
        is_done = (
            ~has_decreased
            & is_finite
            & (small_linalg.squared_norm(whitened_gradient) < 0.1)
            & (jnp.abs(scale_ratio - 1) < 0.2).all()
        )
        is_done |= (iteration > 3) & ~jnp.isfinite(last_log_joint)
        return (
            updated,
            jnp.where(has_decreased, last_centre, current.centre),
            jnp.where(has_decreased, last_log_joint, central),
            is_done,
            iteration + 1,
        )

    def _compute_log_jacobians(self, u: Any, x: Any) -> Any:
        """Compute ln |dx/du| for each coordinate."""
        return jnp.stack(
            [transform.log_abs_det_jacobian(u[j], x[j]) for j, transform in enumerate(self._transforms)]
        )

    @property
    def _is_unbounded_beta(self) -> bool:
        """Whether the population is a beta with no further bounds, so that `u` is the logit of the value."""
        from numpyro.distributions import Beta

        has_bounds = self.levels.cut or np.isfinite(self.levels.bounds).any()
        return self.size == 1 and type(self.population.members[0]) is Beta and not has_bounds

    @property
    def _is_transformed(self) -> np.ndarray:
        """Whether each coordinate has a bounded support, and therefore a nonlinear transform."""
        return np.array([low is not None or high is not None for low, high in self._bounds])

    @property
    def _transforms(self) -> list[Any]:
        """The bijection from the real line onto the support of each coordinate."""
        from numpyro.distributions import biject_to, constraints

        def build_constraint(low: Any, high: Any) -> Any:
            if high is None:
                return constraints.real if low is None else constraints.greater_than(low)
            return constraints.less_than(high) if low is None else constraints.interval(low, high)

        return [biject_to(build_constraint(*bounds)) for bounds in self._bounds]


def _intersect_bound(support_bound: Any, declared_bound: Any, combine: Any) -> Any:
    """Combine a support bound (None if absent) with a declared bound (infinite if absent)."""
    return (
        support_bound
        if not isinstance(declared_bound, jax.Array) and np.isinf(declared_bound)
        else declared_bound
        if support_bound is None
        else combine(support_bound, declared_bound)
    )
