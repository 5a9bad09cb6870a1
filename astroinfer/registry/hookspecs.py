"""The hook specifications: the interface between the core and a plugin.

Hooks return objects at set-up; none is called inside a likelihood. A hook that takes a `problem` is called
only on the plugin that registered `problem.model`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pluggy

from astroinfer.model.definition import Case, Model, Problem, Structure
from astroinfer.model.design import Design
from astroinfer.model.likelihood import Likelihood
from astroinfer.model.parameters import Parameter

if TYPE_CHECKING:
    import numpy as np

    from astroinfer.inference.kernel import Kernel
    from astroinfer.inference.model_selection import ModelSelection, Variants
    from astroinfer.inference.results import InferenceResult

hookspec = pluggy.HookspecMarker("astroinfer")
hookimpl = pluggy.HookimplMarker("astroinfer")


@hookspec
def astroinfer_models() -> Sequence[Model] | None:
    """Return the models that this plugin provides, as a sequence of `Model`."""


@hookspec
def astroinfer_cases() -> Sequence[Case] | None:
    """Return the worked examples for ``astroinfer case``, as a sequence of `Case`."""


@hookspec
def astroinfer_samplers() -> Sequence[Any] | None:
    """Return the methods for ``--sampler``, as a sequence of `Sampler`."""


@hookspec(firstresult=True)
def astroinfer_priors(problem: Problem) -> Sequence[Parameter] | None:
    """Declare the model's parameters. The core applies the user's priors afterwards.

    Parameters
    ----------
    problem
        The model, with its data, options and the user's priors.

    Returns
    -------
    sequence of Parameter
        Every parameter, with its default prior, unit and label.
    """


@hookspec(firstresult=True)
def astroinfer_likelihood(problem: Problem) -> Likelihood | None:
    """Declare the distribution of the data given the parameters.

    Parameters
    ----------
    problem
        The model, with its data, options and the user's priors.

    Returns
    -------
    Likelihood
    """


@hookspec(firstresult=True)
def astroinfer_design(problem: Problem) -> Design | None:
    """Declare the observations that could be made next.

    Parameters
    ----------
    problem
        The model, with its data, options and the user's priors.

    Returns
    -------
    Design
    """


@hookspec(firstresult=True)
def astroinfer_structure(problem: Problem, parameters: Sequence[Parameter]) -> Structure | None:
    """Optional: declare a reparameterisation, a mode search or derived quantities.

    Parameters
    ----------
    problem
        The model, with its data, options and the user's priors.
    parameters
        The parameters, with their resolved priors.

    Returns
    -------
    Structure or None
    """


@hookspec(firstresult=True)
def astroinfer_variants(problem: Problem, parameters: Sequence[Parameter]) -> Variants | None:
    """Optional: list alternative models, which the core weighs by their evidence.

    The other hooks are then called for each variant, with its options in the problem.

    Parameters
    ----------
    problem
        The model, with its data, options and the user's priors.
    parameters
        The parameters, with their resolved priors.

    Returns
    -------
    Variants or None
        None if the options determine one model.
    """


@hookspec(firstresult=True)
def astroinfer_kernel(problem: Problem, parameters: Sequence[Parameter]) -> Kernel | None:
    """Optional: supply the model's own sampler, in addition to a likelihood or instead of one.

    Parameters
    ----------
    problem
        The model, with its data, options and the user's priors.
    parameters
        The parameters, with their resolved priors.

    Returns
    -------
    Kernel or None
        None to use the core's samplers.
    """


@hookspec(firstresult=True)
def astroinfer_results(
    problem: Problem, result: InferenceResult, selection: ModelSelection, rng: np.random.Generator
) -> InferenceResult | None:
    """Optional: add the domain's notes, details and table of objects to a fit by any sampler.

    Parameters
    ----------
    problem
        The model, with its data, options and the user's priors.
    result
        The fit of the most probable variant.
    selection
        The variants that were fitted, with their probabilities.
    rng
        The random generator.

    Returns
    -------
    InferenceResult or None
        None to leave `result` unchanged.
    """


@hookspec(firstresult=True)
def astroinfer_plots(problem: Problem, run: Any) -> Mapping[str, Any] | None:
    """Optional: draw the domain's figures.

    Parameters
    ----------
    problem
        The model, with its data, options and the user's priors.
    run
        The fitted `Run`.

    Returns
    -------
    dict or None
        Matplotlib figures by name.
    """
