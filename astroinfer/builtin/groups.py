"""A hierarchical model of group means, with partial pooling."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from astroinfer.builtin import gaussian
from astroinfer.builtin.default_priors import create_scale_parameter
from astroinfer.builtin.model_checks import check_groups
from astroinfer.sdk import Data, Levels, Likelihood, Model, Parameter, Params, Problem, Role, hierarchy

MODEL = Model(
    name="groups",
    summary="The means of groups of values, and the spreads between and within the groups",
    roles=(
        Role("group", ("name", "id", "cluster", "label"), kind="label"),
        replace(gaussian.X_ROLE, measured=False, error_aliases=()),
        Role("x_error", gaussian.X_ROLE.error_aliases, required=False, positive=True, blank="keep"),
    ),
    parameters=(
        *gaussian.MODEL.parameters[:2],
        ("scatter", "", "HalfNormal(R); within a group, beyond x_error"),
        ("group_mean", "", "for each group"),
    ),
    check=check_groups,
    conventions=("group_mean ~ Normal(mu, sigma), and x ~ Normal(group_mean, sqrt(scatter^2 + x_error^2)).",),
)


def build_measurement(mean: Any, params: Params, row: Data) -> Any:
    """Return the distribution of a group's rows, given the group's `mean`."""
    from numpyro.distributions import Normal

    return Normal(mean, jnp.sqrt(params["scatter"] ** 2 + row.get("x_error", 0.0) ** 2), validate_args=False)


def declare_priors(problem: Problem) -> list[Parameter]:
    """Return the parameters of the Gaussian population, and the within-group ``scatter``."""
    return [*gaussian.declare_priors(problem), create_scale_parameter("scatter", problem.data, "x")]


def build_likelihood(problem: Problem) -> Likelihood:
    """Return the hierarchical likelihood, with one row per group."""
    levels = Levels(("x",), ("group_mean",), gaussian.build_population, build_measurement)
    return hierarchy(levels, problem.data.columns, group="group", portable=True)
