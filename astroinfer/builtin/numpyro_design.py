"""The design of a NumPyro model: further rows of its table.

The model runs on the data and the candidates together, so it may use the table's length and its groups.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from astroinfer.builtin.argument_reader import ROW_COLUMN
from astroinfer.builtin.arguments import get_argument_name
from astroinfer.builtin.numpyro_simulation import Binder, get_observed_values, stack_latent_draws
from astroinfer.errors import InputError, ModelError
from astroinfer.model.correlated import Correlated
from astroinfer.model.sites.outcome import SiteOutcome
from astroinfer.model.sites.program import SiteProgram, compute_site_terms
from astroinfer.model.sites.transforms import remove_independence, unwrap_distribution
from astroinfer.model.whole_data import TERM_INDEX
from astroinfer.runtime.compilation import compiled
from astroinfer.sdk import Data, Dataset, Design, Offer, Params, Problem, Role


def build_design(bind: Binder, problem: Problem) -> Design:
    """Return a design whose candidates have the columns of `problem` that are not observed.

    Parameters
    ----------
    bind
        Returns a problem's arguments and sites.
    problem
        The fitted model and its data.
    """
    program = bind(problem)[1]
    if program.discrete or not all(site.is_data for site in program.observed):
        raise _create_error(
            "it has a factor or a discrete latent site", "Use obs=, and a Mixture distribution"
        )
    measured = {get_argument_name(site.source) for site in program.observed}
    units = {role.name: role.unit for role in problem.model.roles}
    roles = [
        Role(
            name,
            kind="label" if column.dtype.kind == "U" else "number",
            unit=units[name],
            required=is_required,
        )
        for name, column in problem.data.columns.items()
        if name not in measured and name != ROW_COLUMN
        for is_required in [column.dtype.kind != "b" and not name.endswith(("_error", "err"))]
    ]
    required = [role for role in roles if role.required]
    axis = required[0].name if len(required) == 1 and required[0].kind == "number" else ""
    return Design(tuple(roles), partial(_build_offer, bind, problem, measured), axis=axis, refits=False)


def _create_error(reason: str, remedy: str) -> ModelError:
    return ModelError(f"The model cannot be planned for: {reason}. {remedy}.")


def _build_offer(
    bind: Binder, problem: Problem, measured: set[str], candidates: Dataset, draws: Mapping[str, np.ndarray]
) -> Offer:
    old_columns, row_count = problem.data.columns, len(problem.data)

    def fill_columns(observed_level: float) -> dict[str, np.ndarray]:
        return {
            name: np.full(len(candidates), _get_quantile(column, observed_level if name in measured else 0.5))
            for name, column in old_columns.items()
            if name not in candidates.columns
        }

    def append_candidates(observed_level: float) -> Problem:
        new_columns = fill_columns(observed_level) | candidates.columns
        columns = {
            name: np.concatenate(
                [column, new_columns[name].astype(bool) if column.dtype == bool else new_columns[name]]
            )
            for name, column in old_columns.items()
        }
        return replace(problem, data=replace(problem.data, columns=columns))

    old_arguments, old_program = bind(problem)
    try:
        (arguments, program), (other_arguments, other_program) = map(bind, map(append_candidates, (0.0, 1.0)))
    except InputError as error:
        raise _create_error("it fails on a longer table", str(error).rstrip(".")) from None
    for old, new in zip(old_program.latent, program.latent, strict=False):
        if old.shape != new.shape:
            raise _create_error(
                f"the candidates need new elements of the site '{old.name}'",
                "Offer only groups that the data have; or, for a true value in each row, use population() "
                "and measurement()",
            )
    names = tuple(site.name for site in program.observed if site not in old_program.observed)
    for site in (site for site in program.observed if site.name in names):
        if site.shape != (row_count + len(candidates),) or (site.event_shape and len(program.observed) > 1):
            raise _create_error(
                f"the site '{site.name}' does not have one value for each row", "Observe whole columns"
            )
    if not names:
        raise _create_error("no observed site has a value for each row", "Observe whole columns")

    params = {label: values[-1] for label, values in stack_latent_draws(program, draws).items()}
    values = get_observed_values(program, arguments)
    old_terms, terms, other_terms = (
        jax.device_get(compiled(_compute_terms, each_program, params, data, observed)(params, data, observed))
        for each_program, data, observed in (
            (old_program, old_arguments.constants, get_observed_values(old_program, old_arguments)),
            (program, arguments.constants, values),
            (other_program, other_arguments.constants, values),
        )
    )
    if not all(np.allclose(terms[name][: len(old)], old, equal_nan=True) for name, old in old_terms.items()):
        raise _create_error(
            "a further row changes the likelihood of the others, as when a column's mean is subtracted",
            "Make that a constant in the model",
        )
    if not all(np.allclose(terms[name], other_terms[name], equal_nan=True) for name in names):
        raise _create_error("each row depends on the values observed in others", "Use a MultivariateNormal")
    filled = {name: column for name, column in fill_columns(0.5).items() if name not in measured}
    notes = [
        f"{name} is taken to be {column[0]}, as is typical of the data." for name, column in filled.items()
    ]
    outcome = SiteOutcome(program)
    return Offer(
        {TERM_INDEX: row_count + np.arange(len(candidates))},
        filled,
        arguments.constants,
        notes=notes,
        outcome=outcome if outcome.is_correlated else _CandidateOutcome(program, names),
    )


def _get_quantile(column: np.ndarray, level: float) -> Any:
    values = np.sort(column[column == column])
    return values[round(level * (len(values) - 1))]


def _compute_terms(
    program: SiteProgram, params: Params, data: Data, values: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the terms of each observed site at `values`, each conditional on the preceding rows only."""
    trace, terms = program.trace_sites(program.substitute_params(params), data), {}
    for name, site in ((site.name, site) for site in program.observed):
        if site.is_multivariate_normal:
            terms[name] = Correlated(trace[name]["fn"].mean, trace[name]["fn"].covariance_matrix).log_prob(
                values[name]
            )
        else:
            terms[name] = jnp.atleast_1d(compute_site_terms(trace[name], values[name]))
    return terms


@dataclass(frozen=True)
class _CandidateOutcome:
    """The distribution of the sites `names` in the rows that the data select."""

    program: SiteProgram
    names: tuple[str, ...]

    def __call__(self, params: Params, data: Data) -> Any:
        trace = self.program.trace_sites(self.program.substitute_params(params), data)
        members = [
            _select_rows(trace[name]["fn"], jnp.shape(trace[name]["value"]), data[TERM_INDEX])
            for name in self.names
        ]
        return members[0] if len(members) == 1 else _IndependentColumns(members)


def _select_rows(distribution: Any, shape: tuple[int, ...], indices: Any) -> Any:
    """Return the distribution of the elements `indices`, uncensored and unmasked."""
    base = unwrap_distribution(distribution)
    base = unwrap_distribution(base.base_dist) if hasattr(base, "censored") else base
    names = [name for name in inspect.signature(type(base)).parameters if name != "validate_args"]
    is_rebuildable = all(name in vars(base) and base.arg_constraints.get(name) is not None for name in names)
    if is_rebuildable and not base.event_shape and all(_is_scalar_constraint(base, name) for name in names):
        arrays = {name: jnp.broadcast_to(getattr(base, name), shape)[indices] for name in names}
        return type(base)(**arrays, validate_args=False)
    return _SelectedRows(remove_independence(base).expand(shape), indices)


def _is_scalar_constraint(distribution: Any, name: str) -> bool:
    constraint = distribution.arg_constraints[name]
    return constraints.is_dependent(constraint) or not constraint.event_dim


@dataclass(frozen=True)
class _SelectedRows:
    distribution: Any
    indices: Any

    def sample(self, key: Any) -> Any:
        return self.distribution.sample(key)[self.indices]

    def log_prob(self, value: Any) -> Any:
        column = (
            jnp.broadcast_to(jnp.ravel(value)[0], self.distribution.batch_shape).at[self.indices].set(value)
        )
        return self.distribution.log_prob(column)[self.indices]


@dataclass(frozen=True)
class _IndependentColumns:
    members: list[Any]

    def sample(self, key: Any) -> Any:
        keys = jax.random.split(key, len(self.members))
        return jnp.stack([member.sample(k) for member, k in zip(self.members, keys, strict=True)], axis=-1)

    def log_prob(self, value: Any) -> Any:
        return sum(member.log_prob(value[..., j]) for j, member in enumerate(self.members))
