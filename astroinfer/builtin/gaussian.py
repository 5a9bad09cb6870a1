"""A Gaussian population of latent values, each measured with a known Gaussian error."""

from typing import Any

import jax.numpy as jnp

from astroinfer.builtin.default_priors import create_location_parameter, create_scale_parameter
from astroinfer.builtin.model_checks import check_gaussian
from astroinfer.sdk import Data, Levels, Likelihood, Model, Parameter, Params, Problem, Role, hierarchy

X_ROLE = Role(
    "x", ("value",), measured=True, error_aliases=("error", "err", "sigma", "uncertainty"), blank="keep"
)
MODEL = Model(
    name="gaussian",
    summary="The mean and intrinsic spread of values that each have their own error",
    roles=(X_ROLE,),
    parameters=(
        ("mu", "", "Normal(median of x, 2 R), where R is the range of x plus two typical errors"),
        ("sigma", "", "HalfNormal(R)"),
        ("x_true", "", "for each object"),
    ),
    check=check_gaussian,
    conventions=("x_true ~ Normal(mu, sigma), and x ~ Normal(x_true, x_error).",),
    true=("x_true",),
)


def build_population(params: Params, row: Data) -> Any:
    """Return p(x_true | mu, sigma)."""
    from numpyro.distributions import Normal

    return Normal(params["mu"], params["sigma"], validate_args=False)


def build_measurement(x: Any, params: Params, row: Data) -> Any:
    """Return p(x | x_true) for the object `row`."""
    from numpyro.distributions import Normal

    return Normal(x, row["x_error"], validate_args=False)


def build_marginal(params: Params, row: Data) -> Any:
    """Return p(x | mu, sigma) for the object `row`, in closed form."""
    from numpyro.distributions import Normal

    return Normal(params["mu"], jnp.sqrt(params["sigma"] ** 2 + row["x_error"] ** 2), validate_args=False)


def declare_priors(problem: Problem) -> list[Parameter]:
    """Return ``mu`` and ``sigma``, with default priors scaled to the data."""
    return [
        create_location_parameter("mu", problem.data, "x", r"$\mu$"),
        create_scale_parameter("sigma", problem.data, "x", r"$\sigma$"),
    ]


def build_likelihood(problem: Problem) -> Likelihood:
    """Return the hierarchical likelihood of the data of `problem`."""
    levels = Levels(("x",), MODEL.true, build_population, build_measurement, build_marginal)
    return hierarchy(levels, problem.data.columns, portable=True)
