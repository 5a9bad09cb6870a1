"""Diagnostics of posteriors that are dominated or truncated by their priors."""

from collections.abc import Mapping, Sequence

import numpy as np

from astroinfer.model.names import split_name
from astroinfer.model.parameters import Parameter
from astroinfer.model.priors import Prior

_MAX_LISTED_ELEMENTS = 3  # a vector with more unconstrained elements gets a single note


def diagnose_prior_dependence(parameters: Sequence[Parameter], draws: Mapping[str, np.ndarray]) -> list[str]:
    """Find parameters whose posterior equals the prior, or has mass at a non-physical prior bound.

    Parameters
    ----------
    parameters
        The resolved parameters.
    draws
        Posterior draws by parameter name.

    Returns
    -------
    list of str
        One note for each such parameter.
    """
    notes: list[str] = []
    unconstrained: dict[str, list[str]] = {}
    for parameter in (candidate for candidate in parameters if isinstance(candidate.prior, Prior)):
        name, prior, values = parameter.name, parameter.prior, draws[parameter.name]
        if parameter.circular and prior.high - prior.low >= 2 * np.pi - 1e-9:
            continue
        if parameter.is_nuisance or prior.null_probability:  # the fraction of zeros is itself a result
            continue
        probabilities = np.linspace(0.05, 0.95, 19)
        if np.abs(prior.cdf(np.quantile(values, probabilities)) - probabilities).max() < 0.06:
            unconstrained.setdefault(split_name(name)[0], []).append(name)
            continue
        for side, bound in (("lower", prior.low), ("upper", prior.high)):
            if bound not in parameter.bounds and np.mean(np.abs(values - bound) < 0.2 * values.std()) > 0.015:
                notes.append(
                    f"{name} presses on its prior's {side} bound, {bound:g}, so the result depends on it."
                )
    for base, names in unconstrained.items():
        if len(names) > _MAX_LISTED_ELEMENTS:
            notes.append(f"{len(names)} elements of {base} only repeat their priors: these data add little.")
        else:
            notes += [f"{name} only repeats its prior: these data add little to it." for name in names]
    return notes
