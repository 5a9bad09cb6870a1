"""Polynomial regression in which any point may be an outlier (after Hogg, Bovy & Lang 2010)."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from astroinfer.builtin.default_priors import (
    POSITIVE,
    compute_median_and_range,
    create_scale_parameter,
    round_significant,
)
from astroinfer.builtin.model_checks import check_polynomial
from astroinfer.sdk import (
    Data,
    Levels,
    Likelihood,
    Model,
    Option,
    Parameter,
    Params,
    Problem,
    Role,
    Structure,
    hierarchy,
    real_number,
    whole_number,
    yes_or_no,
)

MODEL = Model(
    name="polynomial",
    summary="A polynomial through points with scatter and outliers",
    roles=(
        Role("x"),
        Role("y", blank="drop"),
        Role("y_error", ("error", "err", "sigma", "uncertainty"), required=False, positive=True),
    ),
    options=(
        Option("degree", whole_number(0, 20), 1, "the highest power"),
        Option("outliers", yes_or_no, True, "whether points may come from a wider distribution"),
        Option("centre", real_number, None, "the origin of x; 0 unless the data lie far from it"),
    ),
    parameters=(
        (
            "c[k]",
            "",
            "Normal(0, 5 R / X^k), c[0] about the median; R is the range of y, X the largest |x - centre|",
        ),
        ("scatter", "", "HalfNormal(R); beyond y_error"),
        ("outlier_fraction", "", "Beta(1, 9), below 0.5"),
        ("outlier_scatter", "", "LogUniform(R / 10, 3 R)"),
        ("outlier_probability", "", "for each point"),
    ),
    check=check_polynomial,
    conventions=(
        "y = sum of c[k] (x - centre)^k, with variance y_error^2 + scatter^2; "
        "an outlier has outlier_scatter^2 more.",
    ),
)


def get_origin(problem: Problem) -> float:
    """Return the origin of x. Powers of x about a distant origin would be nearly collinear."""
    x, option = problem.data.columns["x"], problem.options["centre"]
    if option is not None:
        return option
    return compute_median_and_range(problem.data, "x")[0] if np.abs(x).min() > 2 * np.ptp(x) else 0.0


def build_marginal(params: Params, row: Data) -> Any:
    """Return the distribution of y for one `row`: a Gaussian, or a mixture with an outlier component."""
    import numpyro.distributions as dist

    mean = 0.0
    for coefficient in params["c"][::-1]:
        mean = mean * (row["x"] - row["centre"]) + coefficient
    variance = params["scatter"] ** 2 + row.get("y_error", 0.0) ** 2
    if "outlier_fraction" not in params:
        return dist.Normal(mean, jnp.sqrt(variance), validate_args=False)
    fraction, outlier_variance = params["outlier_fraction"], variance + params["outlier_scatter"] ** 2
    return dist.MixtureGeneral(
        dist.Categorical(jnp.stack([1 - fraction, fraction]), validate_args=False),
        [
            dist.Normal(mean, jnp.sqrt(component_variance), validate_args=False)
            for component_variance in (variance, outlier_variance)
        ],
        validate_args=False,
    )


def compute_outlier_probability(params: Params, row: Data) -> dict[str, Any]:
    """Return the probability that `row` is an outlier, given `params`."""
    log_inlier, log_outlier = build_marginal(params, row).component_log_probs(row["y"])
    return {"outlier_probability": jnp.exp(log_outlier - jnp.logaddexp(log_inlier, log_outlier))}


def declare_priors(problem: Problem) -> list[Parameter]:
    """Return the coefficients, scatter and outlier parameters, with default priors scaled to the data."""
    median, width = compute_median_and_range(problem.data, "y")
    max_distance = float(np.abs(problem.data.columns["x"] - get_origin(problem)).max()) or 1.0
    parameters = [
        Parameter(
            f"c[{k}]",
            f"Normal({0 if k else median}, {round_significant(5 * width / math.pow(max_distance, k))})",
            label=f"$c_{{{k}}}$",
        )
        for k in range(problem.options["degree"] + 1)
    ]
    parameters.append(create_scale_parameter("scatter", problem.data, "y"))
    if problem.options["outliers"]:
        parameters += [
            Parameter("outlier_fraction", "Beta(1, 9, high=0.5)", bounds=(0.0, 1.0)),
            Parameter(
                "outlier_scatter",
                f"LogUniform({round_significant(width / 10)}, {round_significant(3 * width)})",
                bounds=POSITIVE,
            ),
        ]
    return parameters


def build_likelihood(problem: Problem) -> Likelihood:
    """Return the likelihood of the data of `problem`."""
    levels = Levels(
        ("y",),
        marginal=build_marginal,
        classes=compute_outlier_probability if problem.options["outliers"] else None,
    )
    return hierarchy(levels, problem.data.columns, constants={"centre": get_origin(problem)}, portable=True)


def build_structure(problem: Problem) -> Structure:
    """Return the origin of x as a detail of the run."""
    origin = get_origin(problem)
    return Structure(
        details={"centre": origin}, notes=[f"The powers are of x - {origin:.12g}."] if origin else []
    )
