"""Sensitivity of the evidence to prior widths, which can be large even if the posterior is insensitive."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from astroinfer.comparison.fitted_model import FittedModel
from astroinfer.model.parameters import Parameter
from astroinfer.model.priors import Prior

FACTORS = (2, 10)
_SCALE_ARGUMENT_INDEX = {"HalfNormal": 0, "HalfCauchy": 0, "Rayleigh": 0, "StudentT": 2} | dict.fromkeys(
    ("Normal", "Cauchy", "Laplace", "Logistic", "ModifiedJeffreys"), 1
)


def widen_prior(parameter: Parameter, factor: float) -> Prior | None:
    """Widen a parameter's prior.

    Parameters
    ----------
    parameter
        A free parameter.
    factor
        Ratio of the new width to the old.

    Returns
    -------
    Prior | None
        None for a circular parameter, a finite physical range, a joint prior or an unsupported family.
    """
    prior, name = parameter.prior, parameter.prior.family.name
    if parameter.circular or all(map(math.isfinite, parameter.bounds)) or not prior.arguments:
        return None
    if parameter.joint or any(prior.family.keywords[:-1]) or prior.family.keywords[-1] not in ("", "scale"):
        return None
    *leading, last = prior.arguments
    arguments: tuple[float, ...]
    if name == "Uniform" and prior.low == parameter.bounds[0]:
        arguments = (prior.low, prior.low + factor * (last - prior.low))
    elif name == "Uniform":
        margin = (factor - 1) * (last - leading[0]) / 2
        arguments = (leading[0] - margin, last + margin)
    elif name == "LogUniform":
        arguments = (leading[0] / factor**0.5, last * factor**0.5)
    elif _SCALE_ARGUMENT_INDEX.get(name) == len(leading):
        arguments = (*leading, factor * last)
    else:
        return None
    return replace(prior, arguments=arguments, low=-math.inf, high=math.inf).within(*parameter.bounds)


def compute_prior_sensitivity(fitted: FittedModel, names: Sequence[str]) -> dict | None:
    """Estimate the change in ln Z when several priors are widened together, by reweighting the draws.

    If the draws reach a prior's boundary, the region beyond it is unsampled and can only add to the
    evidence. The change is then a lower bound, marked ``at_least``.

    Parameters
    ----------
    fitted
        The run and its model.
    names
        Names of the parameters.

    Returns
    -------
    dict | None
        ``parameters``, ``change`` by factor, and ``at_least``. None if no prior can be widened.
    """
    parameters = [
        replace(parameter, prior=fitted.posterior.get_separable_prior(parameter.name))
        for parameter in fitted.posterior.parameters
        if parameter.name in names
    ]
    parameters = [parameter for parameter in parameters if parameter.prior and widen_prior(parameter, 2)]
    if not parameters:
        return None
    draws, changes = fitted.get_thinned_draws(4000), {}
    for factor in FACTORS:
        pairs = [
            (draws[parameter.name], parameter.prior, widen_prior(parameter, factor))
            for parameter in parameters
        ]
        log_ratios = np.sum([new.log_density(x) - old.log_density(x) for x, old, new in pairs if new], axis=0)
        changes[str(factor)] = float(np.logaddexp.reduce(log_ratios) - np.log(len(log_ratios)))
    return {
        "parameters": [parameter.name for parameter in parameters],
        "change": changes,
        "at_least": any(_reaches_boundary(parameter, draws[parameter.name]) for parameter in parameters),
    }


def _reaches_boundary(parameter: Parameter, x: np.ndarray) -> bool:
    prior = parameter.prior
    boundaries = [
        end for end in (prior.low, prior.high) if math.isfinite(end) and end not in parameter.bounds
    ]
    if boundaries:
        return any(np.abs(x - boundary).min() < 0.1 * x.std() for boundary in boundaries)
    return bool(np.ptp(prior.cdf(np.quantile(x, [0.025, 0.975]))) > 0.7)
