"""Simulation of a data set from a model's priors and likelihood."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from astroinfer.errors import InputError
from astroinfer.inference.sampler import draw_key_data, wrap_key_data
from astroinfer.model.definition import Model, Problem
from astroinfer.model.hierarchical.likelihood_builder import index_within_groups
from astroinfer.model.names import format_named_values
from astroinfer.model.parameters import Parameter, complete_values, resolve, sample_free_parameters
from astroinfer.model.posterior import Posterior, PosteriorSpec
from astroinfer.model.predictive import simulate_replicates
from astroinfer.registry.discovery import Registry
from astroinfer.tables.roles import Dataset

_GROUP_SIZE = 10
_DUMMY_PARAMETER = Parameter("_spare", "Uniform(0, 1)")  # all others may be fixed, but one must be free


def create_template_dataset(model: Model, row_count: int, rng: np.random.Generator) -> Dataset:
    """Create columns to simulate on: errors of 1, times over 1,000 days, and other numbers from 0 to 1.

    Parameters
    ----------
    model
        The model, whose roles determine the columns.
    row_count
        The number of rows.
    rng
        The random generator.

    Returns
    -------
    Dataset
        The columns, each of shape (row_count,).
    """
    columns: dict[str, np.ndarray] = {}
    for role in (
        candidate
        for candidate in model.roles
        if candidate.required or candidate.per_file or candidate.name.endswith("_error")
    ):
        if role.kind == "label":
            groups = np.arange(row_count) // (row_count if role.per_file else _GROUP_SIZE)
            columns[role.name] = np.strings.add(role.name, (groups + 1).astype(str))
        elif role.kind == "time":
            columns[role.name] = np.sort(rng.uniform(0, 1000, row_count))
        else:
            columns[role.name] = (
                np.ones(row_count) if role.name.endswith("_error") else rng.uniform(size=row_count)
            )
        if role.measured:
            columns[f"{role.name}_error"] = np.ones(row_count)
    if model.read and not columns:  # every argument is optional
        columns["row number"] = np.arange(1.0, row_count + 1)
    if not (columns or model.placeholders):
        raise InputError(
            f"{model.name} does not say how objects are measured, so it has no data to simulate."
        )
    return Dataset(columns | {name: np.full(row_count, value) for name, value in model.placeholders})


def simulate_dataset(
    registry: Registry, problem: Problem, rng: np.random.Generator
) -> tuple[dict[str, float], dict]:
    """Draw parameters from the priors, and new measurements from the likelihood.

    Parameters
    ----------
    registry
        The loaded plugins.
    problem
        The model, data, options and priors.
    rng
        The random generator.

    Returns
    -------
    values : dict
        The parameter values by name.
    columns : dict
        The measurements and their true values by column, each of shape (rows,).
    """
    parameters = registry.resolve_priors(problem)
    structure = registry.get_structure(problem, parameters)
    if structure.simulate:
        return structure.simulate(rng)
    if problem.model.simulate:
        prior_draws = complete_values(
            parameters, {name: x[0] for name, x in sample_free_parameters(parameters, rng, 1).items()}
        )
        values = {
            name: float(x)
            for name, x in (
                prior_draws | dict(structure.derive(prior_draws, rng) if structure.derive else {})
            ).items()
        }
        return values, problem.model.simulate(problem, values, rng)
    likelihood = registry.get_likelihood(problem)
    posterior = Posterior.of((*parameters, *resolve([_DUMMY_PARAMETER], {})), likelihood, structure.charts)
    z = posterior.sample_prior(rng, 1)
    draws = posterior.named(posterior.values(z))
    if levels := likelihood.levels:
        program = posterior.program(_simulate_objects, z[0], draw_key_data(rng))
        x, y = (np.asarray(array)[: len(likelihood)] for array in program(z[0], draw_key_data(rng)))
        is_observed = likelihood.rows.get("seen", True)
        has_failed = (~np.isfinite(y) & is_observed).any()
        if likelihood.owner is not None:
            x, y = x[likelihood.owner], y[likelihood.owner, index_within_groups(likelihood.owner)]
        columns = dict(zip((*levels.observed, *levels.true), np.column_stack([y, x]).T, strict=True))
    else:
        columns = {likelihood.observed: simulate_replicates(posterior, draws, rng)[0].astype(float)}
        has_failed = not np.isfinite(columns[likelihood.observed]).all()
    draws |= structure.derive(draws, rng) if structure.derive else {}
    values = {
        parameter.name: float(draws[parameter.name][0])
        for parameter in parameters
        if parameter.name != likelihood.total
    }
    if has_failed:
        posterior.check(posterior.evaluate(z))
        raise InputError(
            f"No data could be drawn at {format_named_values(values)}: they are not finite, or hardly ever "
            "selected. Fix the parameters with --prior."
        )
    return values, columns


def _simulate_objects(spec: PosteriorSpec, arguments: Mapping[str, Any], z: Any, key: Any) -> Any:
    params = spec.space.forward(z, arguments["numbers"], arguments["data"])[0]
    return spec.outcome(params, arguments["data"]).sample_objects(wrap_key_data(key))
