"""The likelihood of the population parameters, with each object's latent value marginalised."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from astroinfer.model import small_linalg
from astroinfer.model.hierarchical import peaks
from astroinfer.model.hierarchical.censoring import CensoredGaussian
from astroinfer.model.hierarchical.latent_conditional import GaussianApproximation, LatentConditional
from astroinfer.model.hierarchical.level_distribution import LevelDistribution
from astroinfer.model.hierarchical.levels import Levels
from astroinfer.model.hierarchical.quadrature import INITIAL_RULE, QuadratureRule
from astroinfer.model.likelihood import Data, Params

_BATCH_ELEMENTS = 2**16  # objects times nodes, computed at once
_RELATIVE_STEP = 1e-6
_MAX_REJECTION_ATTEMPTS = 100_000  # per simulated object, under a selection


@dataclass(frozen=True)
class MarginalLikelihood:
    """The `Likelihood.outcome` of a hierarchical model.

    Attributes
    ----------
    columns
        The keys of the data that have one row per object.
    rule
        The quadrature; None where the marginal is declared or has a closed form.
    search
        The search for separate peaks; None where each mixture component has one.
    component_count
        The number of mixture components that are integrated separately.
    censored_index
        For a `CensoredGaussian`, the index of the measurement that may be a limit.
    levels
        The model's distributions.
    """

    levels: Levels
    columns: tuple[str, ...]
    rule: QuadratureRule | None = None
    search: peaks.PeakSearch | None = None
    component_count: int = 1
    censored_index: int | None = None

    @property
    def is_multimodal(self) -> bool:
        """Whether an object's true value may have several peaks."""
        return self.search is not None or self.component_count > 1

    def __call__(self, params: Params, data: Data) -> CatalogueDistribution:
        return CatalogueDistribution(self, params, data)

    def map_objects(self, function: Callable[..., Any], data: Data, *arrays: Any, width: int = 1) -> Any:
        """Evaluate ``function(row, *elements)`` for every object.

        Parameters
        ----------
        function
            A traceable function of one object.
        data
            The likelihood's rows and constants.
        *arrays
            Additional arrays with one element per object along the first axis.
        width
            The number of nodes that `function` holds in memory, which sets the batch size.

        Returns
        -------
        pytree
            The results, stacked along a first axis.
        """
        rows = {name: data[name] for name in self.columns}
        object_count, batch_size = (
            len(rows[self.levels.key]),
            1 << max(4, (_BATCH_ELEMENTS // width).bit_length() - 1),
        )

        def apply_to_object(items: tuple) -> Any:
            return function({**data, **items[0]}, *items[1:])

        if width == 1 or object_count <= 4 * batch_size:
            return jax.vmap(apply_to_object)((rows, *arrays))
        return jax.lax.map(jax.checkpoint(apply_to_object), (rows, *arrays), batch_size=batch_size)

    def width(self, data: Data) -> int:
        """Return the number of model evaluations in one object's log-likelihood."""
        selection_function = self.levels.selection
        node_count = len(self.rule.compute_nodes(len(self.levels.true))[0]) if self.rule else 1
        if self.rule:
            node_count *= self.component_count * (self.search.peak_count if self.search else 1)
        if selection_function and selection_function.kind == "measured":
            return node_count * len(data["selection_nodes"])
        is_shared = not selection_function or selection_function.is_shared
        return node_count + (0 if is_shared else len(data["selection_nodes"]))

    def compute_log_likelihood(self, params: Params, row: Data) -> Any:
        """Compute the log-likelihood of the object `row`, including the selection's normaliser."""
        normaliser = self.log_normaliser(params, row)
        return jnp.where(normaliser == jnp.inf, -jnp.inf, self.compute_log_marginal(params, row) - normaliser)

    def compute_log_marginal(self, params: Params, row: Data) -> Any:
        """Compute ln ∫ p(x | θ) p(y | x) dx for the object `row`, without the selection's normaliser."""
        levels = self.levels
        if levels.marginal and not levels.cut:
            value = row[levels.key]
            return LevelDistribution(levels.marginal(params, row), value.shape).log_prob(
                value, row.get("seen")
            )
        latent = LatentConditional(levels, params, row)
        if latent.is_linear_gaussian:
            return latent.compute_conjugate_posterior()[0]
        if self.censored_index is not None:
            return CensoredGaussian(latent, self.censored_index).compute_log_marginal()
        return jax.nn.logsumexp(self.compute_nodes(params, row)[1])

    def compute_nodes(self, params: Params, row: Data) -> tuple[Any, Any]:
        """Compute the quadrature nodes of the object `row`.

        The nodes are constant under differentiation, which gives the gradient by Fisher's identity, unless
        `Levels.exact_gradient` is set.

        Returns
        -------
        points
            Unconstrained coordinates, shape (k, d).
        log_terms
            The log of each node's contribution to the integral, shape (k,).
        """
        latent, constant = (
            LatentConditional(self.levels, params, row),
            LatentConditional(self.levels, jax.lax.stop_gradient(params), row),
        )
        rule = self.rule or INITIAL_RULE
        log_weights: Any
        offsets, log_weights = rule.compute_nodes(latent.size)
        if self.is_multimodal:
            return peaks.compute_nodes(latent, constant, self.search, offsets, log_weights)
        approximation = (
            _fit_approximation(self.levels, params, dict(row))
            if self.levels.exact_gradient
            else constant.approximate_posterior()
        )
        points = approximation.transform_offsets(offsets)
        if rule.half_range:  # a node that overflows makes the gradient NaN, even at zero weight
            log_joints = _evaluate_log_joint(constant, jax.lax.stop_gradient(approximation), offsets)
            is_negligible = log_joints < log_joints.max() - 60
            points, log_weights = (
                jnp.where(is_negligible[:, None], approximation.centre, points),
                jnp.where(is_negligible, -jnp.inf, log_weights),
            )
        return points, jax.vmap(latent.log_joint)(points) + log_weights + small_linalg.log_det(
            approximation.scale
        )

    def log_normaliser(self, params: Params, row: Data) -> Any:
        """Compute ln ∫ p S for the object `row`, minus ln S(y) if the selection acts on the measurement."""
        selection = self.levels.selection
        if selection is None:
            return 0.0
        log_integral = self._compute_log_selected_fraction(params, row)
        if selection.kind != "measured":
            return log_integral
        return log_integral - jnp.log(selection.compute_probability(row[self.levels.key], params, row))

    def log_normalisers(self, params: Params, data: Data) -> Any:
        """Compute ln ∫ p S for each object of `data`, as `Normalised.log_normalisers` does."""
        return self.map_objects(
            partial(self._compute_log_selected_fraction, params), data, width=self.width(data)
        )

    def _compute_log_selected_fraction(self, params: Params, row: Data) -> Any:
        selection, key = self.levels.selection, self.levels.key
        assert selection

        def compute_log_density(point: Any) -> Any:
            if selection.kind == "measured":
                return self.compute_log_marginal(params, {**row, key: point.reshape(row[key].shape)})
            return LatentConditional(self.levels, params, row).compute_log_value_density(point)

        return selection.compute_log_normaliser(compute_log_density, params, row)

    def sample_object(self, params: Params, row: Data, key: Any) -> tuple[Any, Any]:
        """Simulate one selected object by rejection sampling, with the JAX random `key`.

        Returns
        -------
        x
            The latent value, shape (d,).
        y
            The measurement; NaN where `row` has a missing value, or if no proposal was selected.
        """
        levels, selection_function = self.levels, self.levels.selection

        def propose_object(attempt: Any) -> tuple:
            keys = jax.random.split(jax.random.fold_in(key, attempt), 3)
            if levels.marginal and not levels.true:
                x, y = (
                    jnp.zeros(0),
                    LevelDistribution(levels.marginal(params, row), row[levels.key].shape).sample(keys[1]),
                )
            else:
                latent = LatentConditional(levels, params, row)
                x = latent.population.sample(keys[0])
                y = latent.measurement(x).sample(keys[1])
            is_selected = selection_function is None or jax.random.uniform(
                keys[2]
            ) < selection_function.compute_probability(
                y if selection_function.kind == "measured" else x, params, row
            )
            return x.reshape(-1), y, is_selected, attempt + 1

        state = propose_object(0)
        if selection_function:
            state = jax.lax.while_loop(
                lambda carry: ~carry[2] & (carry[3] < _MAX_REJECTION_ATTEMPTS),
                lambda carry: propose_object(carry[3]),
                state,
            )
        return state[0], jnp.where(state[2] & row.get("seen", True), state[1], jnp.nan)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fit_approximation(levels: Levels, params: Params, row: Data) -> GaussianApproximation:
    """Fit the Gaussian approximation, with a derivative in `params` that supports reverse mode."""
    return LatentConditional(levels, params, row).approximate_posterior()


@_fit_approximation.defjvp
def _differentiate_approximation(
    levels: Levels, primals: tuple, tangents: tuple
) -> tuple[GaussianApproximation, GaussianApproximation]:
    """Use finite differences: the Newton loop has no transpose, and its JVP is slow to compile."""
    (values, unflatten), row = ravel_pytree(primals[0]), primals[1]
    count, steps = len(values), _RELATIVE_STEP * jnp.where(values == 0, 1.0, jnp.abs(values))
    shifts = np.vstack([np.zeros(count), np.eye(count), -np.eye(count)]) * steps
    frames = jax.vmap(lambda x: LatentConditional(levels, unflatten(x), row).approximate_posterior())(
        values + shifts
    )

    def compute_tangent(array: Any) -> Any:
        forward, backward = array[1 : count + 1] - array[0], array[0] - array[count + 1 :]
        # The frame jumps where the number of iterations changes, and the smaller difference avoids that.
        change = jnp.where(jnp.abs(forward) < jnp.abs(backward), forward, backward)
        jacobian = jnp.moveaxis(jnp.where(jnp.isfinite(change), change, 0.0), 0, -1) / steps
        return jacobian @ ravel_pytree(tangents[0])[0]

    return jax.tree.map(lambda array: array[0], frames), jax.tree.map(compute_tangent, frames)


def _evaluate_log_joint(
    latent: LatentConditional, approximation: GaussianApproximation, offsets: np.ndarray
) -> Any:
    """Evaluate the log joint at `offsets`. Beyond 8 standard deviations, NaN is overflow and maps to −∞."""
    log_joints = jax.vmap(latent.log_joint)(approximation.transform_offsets(offsets))
    return jnp.where(((offsets**2).sum(axis=1) > 64) & ~jnp.isfinite(log_joints), -jnp.inf, log_joints)


@dataclass(frozen=True)
class CatalogueDistribution:
    """The distribution of all objects' measurements, with NumPyro's `log_prob` and `sample` methods."""

    marginal: MarginalLikelihood
    params: Params
    data: Mapping[str, Any]

    def log_prob(self, value: Any) -> Any:
        """Compute the log-likelihood of each object's measurement in `value`; shape (objects,)."""
        marginal, data = self.marginal, {**self.data, self.marginal.levels.key: value}
        return marginal.map_objects(
            lambda row: marginal.compute_log_likelihood(self.params, row), data, width=marginal.width(data)
        )

    def sample_objects(self, key: Any) -> tuple[Any, Any]:
        """Simulate every object's latent value and measurement; NaN where the data have a missing value."""
        keys = jax.random.split(key, len(self.data[self.marginal.levels.key]))
        return self.marginal.map_objects(
            lambda row, object_key: self.marginal.sample_object(self.params, row, object_key), self.data, keys
        )

    def sample(self, key: Any) -> Any:
        """Simulate every object's measurement, with the JAX random `key`."""
        return self.sample_objects(key)[1]
