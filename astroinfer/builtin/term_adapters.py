"""Adapters from a user's terms to the functions of `Levels`, and the diagnosis of NaN likelihoods."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.builtin import numpy_callbacks
from astroinfer.builtin.terms import Term
from astroinfer.errors import ModelError
from astroinfer.model.hierarchical.interim_priors import INTERIM_PRIOR_COLUMN
from astroinfer.model.hierarchical.latent_conditional import LatentConditional
from astroinfer.model.hierarchical.level_distribution import LevelDistribution
from astroinfer.model.hierarchical.marginal_likelihood import MarginalLikelihood
from astroinfer.model.hierarchical.quadrature import QuadratureRule
from astroinfer.sdk import Data, Levels, Params


@dataclass(frozen=True)
class LevelAdapter:
    """A term that is called as ``(params, row)``, or as ``(x, params, row)`` with the latent values."""

    term: Term
    traceable: bool
    true: tuple[str, ...]
    observed: tuple[str, ...]

    @property
    def location(self) -> str:
        return self.term.format_location()

    def __call__(self, *call_arguments: Any) -> Any:
        params, columns, shape = self.bind_arguments(*call_arguments)
        if self.traceable:
            return self.term.build_distribution({**params, **columns}, shape)
        return numpy_callbacks.CallbackDistribution(self.term, params, columns, shape)

    def bind_arguments(self, *call_arguments: Any) -> tuple[dict[str, Any], dict[str, Any], tuple[int, ...]]:
        """Return the term's parameters, its other arguments, and the shape of the value that it describes."""
        *x, params, row = call_arguments
        columns, measured = dict(row), row[",".join(self.observed)]
        if len(self.observed) > 1:
            columns |= {name: measured[..., j] for j, name in enumerate(self.observed)}
        for value in x:
            columns |= {name: value[j] if len(self.true) > 1 else value for j, name in enumerate(self.true)}
        columns = {
            name: columns[name] for name in self.term.arguments if name in columns and name not in params
        }
        if self.term.name == "population":  # a group's rows agree on these columns
            columns = {name: jnp.ravel(value)[0] for name, value in columns.items()}
        shape = (
            measured.shape
            if self.term.variables == self.observed
            else (len(self.true),)
            if len(self.true) > 1
            else ()
        )
        return {name: params[name] for name in self.term.arguments if name in params}, columns, shape

    def check_finite(self, value: Any, *call_arguments: Any) -> None:
        """Evaluate the term eagerly at `value`, and raise ModelError if its log density is NaN or +∞."""
        params, columns, shape = self.bind_arguments(*call_arguments)
        values = {**params, **columns, **self.term.split_value(value)}
        if self.traceable:
            with jax.debug_nans(True):
                distribution = self.term.build_distribution(values, shape)
                if self.term.returns_log_density and not _has_invalid_log_density(value):
                    self.term.call(values)
            log_density = LevelDistribution(distribution, shape).log_prob(value)
        else:
            names = [name for name in values if name not in params]
            flat = dict(
                zip(names, map(np.ravel, np.broadcast_arrays(*(values[n] for n in names))), strict=True)
            )
            with np.errstate(all="ignore"):
                log_density = numpy_callbacks.compute_log_density(
                    self.term, {**jax.device_get(params), **flat}
                )
        if _has_invalid_log_density(log_density):
            raise self.term.create_error(
                f"gives {', '.join(self.term.variables)} a log density of NaN or +inf.", values
            )


@dataclass(frozen=True)
class SelectionAdapter:
    """The selection term, called with the value on which objects are selected."""

    term: Term
    traceable: bool

    @property
    def location(self) -> str:
        return self.term.format_location()

    def __call__(self, value: Any) -> Any:
        values = self.term.split_value(value)
        if not self.traceable:
            return numpy_callbacks.evaluate_with_callback(self.term.call, {}, values)
        probability = self.term.call(values)
        if jnp.shape(probability):
            raise self.term.create_shape_error(jnp.shape(probability), (), values)
        return jnp.asarray(probability, float)


@dataclass(frozen=True)
class ObjectSelectionAdapter:
    """A selection term that also takes parameters or an object's columns."""

    term: Term

    def compute_probability(self, value: Any, params: Params, row: Data) -> Any:
        """Compute S for the object `row` at `value`."""
        values = self._bind_arguments(params, row) | self.term.split_value(value)
        if jnp.shape(probability := self.term.call(values)):
            raise self.term.create_shape_error(jnp.shape(probability), (), values)
        return jnp.asarray(probability, float)

    def compute_limits(self, params: Params, row: Data) -> list[tuple[Any, Any]]:
        """Compute the lower and upper limit of each selected quantity, for the object `row`."""
        values = self._bind_arguments(params, row)
        limits = self.term.call(values)
        if not (isinstance(limits, Mapping) and limits.keys() <= set(self.term.variables)):
            raise self.term.create_error(
                f'must return a dict such as {{"{self.term.variables[0]}": (low, high)}}.', values
            )
        return [limits.get(name, (-np.inf, np.inf)) for name in self.term.variables]

    def _bind_arguments(self, params: Params, row: Data) -> dict[str, Any]:
        columns = {name: row[name] for name in self.term.arguments if name in row and name not in params}
        if any(jnp.ndim(column) for column in columns.values()):
            raise ModelError(f"{self.term.format_location()}() takes a column, so it does not go with group.")
        return {**columns, **params}


def diagnose_nan(levels: Levels, params: Params, row: Data) -> str:
    """Return a message that names the term that fails for the object `row`, with its line and arguments."""
    params, row = (jax.tree.map(jnp.asarray, dict(mapping)) for mapping in (params, row))
    terms: Mapping[str, Any] = vars(levels)
    try:
        if levels.marginal and INTERIM_PRIOR_COLUMN not in row:
            terms["marginal"].check_finite(row[levels.key], params, row)
        if INTERIM_PRIOR_COLUMN in row:
            for x in np.column_stack([row[f"{name}_draws"] for name in levels.true])[:20]:
                terms["population"].check_finite(x if len(x) > 1 else x[0], params, row)
        elif levels.true:
            x = _find_failing_value(levels, params, row)
            terms["population"].check_finite(x, params, row)
            terms["measurement"].check_finite(row[levels.key], x, params, row)
    except ModelError as error:
        return str(error)
    if not np.all(row.get("seen", True)):
        return "Some of its values are missing, which needs a list of distributions, one a column."
    return "Each function is finite alone, so look for values that overflow."


def _find_failing_value(levels: Levels, params: Params, row: Data) -> Any:
    """Return a latent value at which the log density is NaN or +∞, or else the first node."""

    def evaluate_grid(params: Params, row: Data) -> tuple[Any, Any]:
        latent = LatentConditional(levels, params, row)
        points = MarginalLikelihood(levels, (), QuadratureRule(15)).compute_nodes(params, row)[0]
        points = jnp.vstack(
            [
                jnp.nan_to_num(points),
                latent.approximate_posterior().transform_offsets(
                    np.linspace(-8, 8, 33)[:, None] + 0 * points[0]
                ),
            ]
        )
        return jax.vmap(latent.constrain_value)(points), jax.vmap(latent.log_joint)(points)

    values, log_joints = jax.jit(evaluate_grid)(params, row)
    x = np.nan_to_num(values[np.argmax(~(log_joints < np.inf))])
    return jnp.asarray(x if len(x) > 1 else x[0])


def _has_invalid_log_density(values: Any) -> bool:
    return not np.all(np.asarray(values) < np.inf)
