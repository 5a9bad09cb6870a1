"""A binomial model for any counted fraction, such as that of stars with a companion."""

from typing import Any

import numpy as np

from astroinfer.builtin.model_checks import check_coin
from astroinfer.sdk import Data, InputError, Likelihood, Model, Parameter, Params, Problem, Role

MODEL = Model(
    name="coin",
    summary="The probability of heads, from tosses or counts",
    roles=(
        Role("heads", ("x", "k", "successes", "outcome", "toss"), description="0 or 1, or a count"),
        Role("tosses", ("n", "trials"), required=False, description="1 without it"),
    ),
    parameters=(("p", "", "Beta(1, 1)"),),
    check=check_coin,
    conventions=("heads ~ Binomial(tosses, p).",),
    placeholders=(("heads", 0.0),),
)


def build_outcome(params: Params, data: Data) -> Any:
    """Return the binomial distribution of the count in every row."""
    from numpyro.distributions import Binomial

    return Binomial(data["tosses"].astype(int), params["p"], validate_args=False)


def declare_priors(problem: Problem) -> list[Parameter]:
    """Return the success probability ``p``, with a uniform prior."""
    return [Parameter("p", "Beta(1, 1)", label="$p$", bounds=(0.0, 1.0))]


def build_likelihood(problem: Problem) -> Likelihood:
    """Validate the counts of `problem`, and return their likelihood."""
    heads = problem.data.columns["heads"]
    tosses = problem.data.columns.get("tosses", np.ones(len(heads)))
    for i in np.flatnonzero((heads % 1 != 0) | (tosses % 1 != 0) | (heads < 0) | (heads > tosses))[:1]:
        raise InputError(
            f"Row {i + 1} has {heads[i]:g} heads in {tosses[i]:g} tosses. Give whole numbers, "
            "and a column 'tosses' where a row counts more than one."
        )
    return Likelihood(build_outcome, "heads", {"heads": heads, "tosses": tosses}, portable=True)
