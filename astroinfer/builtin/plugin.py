"""The hooks through which the core registers its own models and samplers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from astroinfer.builtin import bounded_populations, coin, degrees, gaussian, groups, mixture, polynomial
from astroinfer.inference.sampler_selection import SAMPLERS
from astroinfer.sdk import (
    Case,
    Kernel,
    Likelihood,
    Model,
    Parameter,
    Problem,
    Run,
    Sampler,
    Structure,
    hookimpl,
)

_MODELS: tuple[Any, ...] = (
    gaussian,
    groups,
    coin,
    polynomial,
    mixture,
    bounded_populations.beta,
    bounded_populations.histogram,
)
_MODULES = {module.MODEL.name: module for module in _MODELS}


def _call_model_function(name: str, problem: Problem, *arguments: Any) -> Any:
    """Call the function `name` of the module that defines the model of `problem`; None if it has none."""
    function = getattr(_MODULES[problem.model.name], name, None)
    return function(problem, *arguments) if function else None


@hookimpl
def astroinfer_models() -> list[Model]:
    return [module.MODEL for module in _MODULES.values()]


@hookimpl
def astroinfer_cases() -> list[Case]:
    summaries = {
        "gaussian": "100 simulated values with unequal errors, and how each shrinks",
        "groups": "The means of 20 small simulated groups",
        "coin": "40 tosses of a simulated biased coin",
        "polynomial": "A parabola through simulated points with outliers",
        "mixture": "Three simulated components, blurred by errors",
    }
    directory = Path(__file__).parent / "cases"
    single_fit_cases = [
        Case(name, name, summary, (directory / f"{name}.csv",), directory / f"{name}.toml")
        for name, summary in summaries.items()
    ]
    own_summaries = {
        "kelly": "Your own model: a simulated regression with errors in x and y, and upper limits",
        "supernovae": "Your own model: simulated supernovae with a covariance matrix, in NumPyro",
        "ladder": "Your own model: a simulated period-luminosity ladder of hosts and stars, in NumPyro",
    }
    own_model_cases = [
        Case(
            name,
            f"{name}.py",
            summary,
            (directory / f"{name}.csv",),
            directory / f"{name}.toml",
            model_file=directory / f"{name}.py",
        )
        for name, summary in own_summaries.items()
    ]
    return [*single_fit_cases, degrees.CASE, *own_model_cases]


@hookimpl
def astroinfer_samplers() -> Sequence[Sampler]:
    return SAMPLERS


@hookimpl
def astroinfer_priors(problem: Problem) -> list[Parameter]:
    return _call_model_function("declare_priors", problem)


@hookimpl
def astroinfer_likelihood(problem: Problem) -> Likelihood | None:
    return _call_model_function("build_likelihood", problem)


@hookimpl
def astroinfer_structure(problem: Problem) -> Structure | None:
    return _call_model_function("build_structure", problem)


@hookimpl
def astroinfer_kernel(problem: Problem, parameters: Sequence[Parameter]) -> Kernel | None:
    return _call_model_function("build_kernel", problem, parameters)


@hookimpl
def astroinfer_plots(problem: Problem, run: Run) -> Mapping[str, Any] | None:
    return _call_model_function("create_plots", problem, run)
