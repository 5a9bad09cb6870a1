"""Default design for a model without a design hook: additional rows with the data's columns."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from astroinfer.errors import InputError, ModelError
from astroinfer.model.definition import Problem
from astroinfer.model.design import Design, Offer
from astroinfer.model.hierarchical.interim_priors import INTERIM_PRIOR_COLUMN
from astroinfer.model.likelihood import Likelihood
from astroinfer.registry.discovery import Registry
from astroinfer.runs.objects import IDENTIFIER
from astroinfer.tables.roles import Dataset, Role


def freeze_options(problem: Problem, details: Mapping[str, Any]) -> Problem:
    """Return `problem` with data-dependent options, such as an epoch, fixed at their values in `details`.

    Parameters
    ----------
    problem
        The model, data and options.
    details
        The run's `details`.
    """
    return replace(
        problem, options={k: details.get(k) if v is None else v for k, v in problem.options.items()}
    )


def resolve_design(registry: Registry, problem: Problem, details: Mapping[str, Any]) -> Design:
    """Return the model's design, or the default design if it has no hook.

    Parameters
    ----------
    registry
        The plugin registry.
    problem
        The model, data and options.
    details
        The run's `details`.

    Returns
    -------
    Design
        The design. By default, candidates have the data's columns except the measured ones.
    """
    if INTERIM_PRIOR_COLUMN in problem.data.columns:
        raise InputError("A population fitted to runs has no measurement to plan. Plan from those runs.")
    if design := registry.find_design(problem):
        return design
    likelihood, columns = registry.find_likelihood(problem), problem.data.columns
    if likelihood is None:
        raise _build_missing_hook_error(problem)
    levels = likelihood.levels
    measured = tuple(levels.observed) if levels else (likelihood.observed,)
    if not set(measured) <= columns.keys():
        raise _build_missing_hook_error(problem)
    roles = []
    for role in (role for role in problem.model.roles if role.name in columns):
        if role.name not in measured:
            roles.append(
                replace(role, measured=False, per_file=False, required=role.required and role.kind != "label")
            )
        if (error := f"{role.name}_error") in columns and role.measured:
            roles.append(Role(error, role.error_aliases, unit=role.unit, required=False, positive=True))
    required_roles = [role.name for role in roles if role.required]
    offer = partial(_build_offer, registry, freeze_options(problem, details), likelihood, measured)
    return Design(tuple(roles), offer, axis=required_roles[0] if len(required_roles) == 1 else "")


def _build_offer(
    registry: Registry,
    problem: Problem,
    old_likelihood: Likelihood,
    measured: tuple[str, ...],
    candidates: Dataset,
    draws: Mapping[str, np.ndarray],
) -> Offer:
    """Build the likelihood of the data and the candidates together, and return the candidates' rows."""
    data = problem.data.columns
    absent = (name for name in data if name not in candidates.columns)
    filled = {
        name: np.full(len(candidates), _get_placeholder(data[name], name in measured)) for name in absent
    }
    columns = {
        name: np.concatenate([column, (filled | candidates.columns)[name]]) for name, column in data.items()
    }
    new_likelihood = registry.get_likelihood(replace(problem, data=replace(problem.data, columns=columns)))
    # The draws are invalid if adding the candidates changes the encoding of the existing rows.
    old_arrays = {name: column[: len(old_likelihood)] for name, column in new_likelihood.rows.items()} | dict(
        new_likelihood.constants
    )
    is_unchanged = all(
        np.array_equal(old_arrays.get(name, ()), array)
        for name, array in {**old_likelihood.rows, **old_likelihood.constants}.items()
    )
    if (
        not is_unchanged
        or old_likelihood.owner is not None
        or len(new_likelihood) != len(old_likelihood) + len(candidates)
    ):
        raise _build_missing_hook_error(problem)
    filled = {name: column for name, column in filled.items() if name not in (*measured, IDENTIFIER)}
    notes = [
        f"{name} is taken to be {column[0]}, as is typical of the data." for name, column in filled.items()
    ]
    return Offer(
        {name: column[len(old_likelihood) :] for name, column in new_likelihood.rows.items()},
        filled,
        notes=notes,
    )


def _get_placeholder(column: np.ndarray, is_measured: bool) -> Any:
    """Return a placeholder value for a column that the candidates lack."""
    if column.dtype.kind == "U":
        return column[-1]
    # A measured value is never read, but must pass the model's validation, such as heads <= tosses.
    return 0.0 if is_measured and not np.any(column % 1) else np.nanquantile(column, 0.5, method="nearest")


def _build_missing_hook_error(problem: Problem) -> ModelError:
    return ModelError(
        f"The model {problem.model.name} cannot be planned for: a new measurement is not simply one more "
        "row like its data, and it has no astroinfer_design hook to say what that would be."
    )
