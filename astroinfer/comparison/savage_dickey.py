"""The Savage-Dickey ratio: the Bayes factor of a nested model, from the larger model's run alone.

It is the posterior density at the nested value over the prior density there. The posterior density is
Chen's (1994) importance-weighted estimate, which needs no kernel and so holds at a boundary too.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from astroinfer.comparison.fitted_model import FittedModel
from astroinfer.errors import InputError, create_unknown_name_error
from astroinfer.inference.importance.bridge_sampling import compute_batch_means_error, fit_gaussian
from astroinfer.inference.importance.psis import MAX_PARETO_K, smooth_log_weights
from astroinfer.model.names import format_named_values, split_name
from astroinfer.model.priors import Prior

_MAX_DRAWS = 8000
_MIN_ESS = 25
_MAX_EXTRAPOLATION = 10  # maximum distance in ln B below the bound that the draws support
_erfc = np.vectorize(math.erfc, otypes=[float])


@dataclass(frozen=True, repr=False)
class SavageDickeyRatio:
    """ln B of the nested model against the larger model, or only an upper bound if it is far in the tail."""

    run: str
    values: Mapping[str, float]
    log_bayes_factor: float | None
    error: float | None
    upper_bound: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        prefix = f"Savage-Dickey: ln B of {format_named_values(self.values)} against {self.run} is"
        if self.log_bayes_factor is None:
            return f"{prefix} below {self.upper_bound:.1f}; the value is too far in the tail for a number."
        return f"{prefix} {self.log_bayes_factor:.3f} ± {self.error:.3f}."


def estimate_savage_dickey_ratio(
    fitted: FittedModel, values: Mapping[str, float], rng: np.random.Generator
) -> SavageDickeyRatio:
    """Estimate the Bayes factor for fixing parameters at `values`, with the other priors unchanged.

    Parameters
    ----------
    fitted
        The run and its model.
    values
        Values of the parameters that the nested model fixes, by name.
    rng
        Random number generator.

    Returns
    -------
    SavageDickeyRatio
        ln B with its error, or an upper bound.
    """
    posterior, draws = fitted.posterior, fitted.get_thinned_draws(_MAX_DRAWS)
    priors = {name: _get_separable_prior(fitted, name, value) for name, value in values.items()}
    z = posterior.coordinates(draws)
    nested_points = posterior.coordinates(
        draws | {name: np.full(len(z), value) for name, value in values.items()}
    )
    log_ratios = posterior.evaluate(nested_points).log_likelihood - posterior.evaluate(z).log_likelihood
    covariates = [
        draws[parameter.name]
        for parameter in posterior.parameters
        if parameter.free and parameter.name not in values
    ]
    for name, prior in priors.items():
        log_ratios += _approximate_log_conditional(draws[name], covariates, prior) - prior.log_density(
            draws[name]
        )
        covariates.append(draws[name])
    log_prior = sum(float(prior.log_density(np.array([values[name]]))[0]) for name, prior in priors.items())
    bound = _bound_log_density(fitted, draws, values, priors, rng) - log_prior
    if log_ratios.max() > bound - _MAX_EXTRAPOLATION:
        terms = np.exp(log_ratios - log_ratios.max())
        value, ess = float(log_ratios.max() + np.log(terms.mean())), terms.sum() ** 2 / (terms @ terms)
        # A heavy tail is acceptable unless a few draws dominate the sum.
        is_stable = ess > len(terms) / 10 or (
            ess > _MIN_ESS and smooth_log_weights(log_ratios)[1] < MAX_PARETO_K
        )
        if is_stable and value > bound - _MAX_EXTRAPOLATION:
            return SavageDickeyRatio(
                fitted.name, values, value, compute_batch_means_error(terms) / float(terms.mean())
            )
    return SavageDickeyRatio(fitted.name, values, None, None, bound)


def check_nesting(larger: FittedModel, smaller: FittedModel, values: Mapping[str, float]) -> None:
    """Raise `InputError` if the runs' shared priors differ, which invalidates the ratio.

    Parameters
    ----------
    larger
        The run of the larger model.
    smaller
        The run of the nested model.
    values
        Values of the parameters that the nested model fixes, by name.
    """
    larger_priors, smaller_priors = larger.run.priors, smaller.run.priors
    for name in larger_priors.keys() & smaller_priors.keys():
        if smaller_priors[name] != values.get(name, larger_priors[name]):
            raise InputError(
                f"{smaller.name} is not {larger.name} with {format_named_values(values)}: its {name} is "
                f"{smaller_priors[name]}, "
                f"not {values.get(name, larger_priors[name])}. Fit both with the same priors, or leave "
                "--nested out."
            )


def _get_separable_prior(fitted: FittedModel, name: str, value: float) -> Prior:
    """Return the parameter's prior, after checking that it is separable and has density at `value`."""
    free_parameters = {
        parameter.name: parameter for parameter in fitted.posterior.parameters if parameter.free
    }
    if name not in free_parameters:
        raise create_unknown_name_error(f"free parameter of {fitted.name}", name, free_parameters)
    prior, space = fitted.posterior.get_separable_prior(name), fitted.posterior.space
    if prior is None:
        raise InputError(
            f"The prior of {name} is not a named distribution that is independent of the other parameters. "
            "Fit the nested model too, and compare the two runs."
        )
    is_sorted = fitted.run.details.get("log_copies") and (split_name(name)[1] or "").isdecimal()
    if is_sorted or free_parameters[name].circular or space.angles[space.coordinates.index(name)]:
        reason = "its label comes from sorting" if is_sorted else "it is circular"
        raise InputError(
            f"The prior of {name} does not separate from the others, since {reason}. "
            "Fit the nested model too, and compare the two runs."
        )
    if not (prior.low <= value <= prior.high and np.isfinite(prior.log_density(np.array([value]))[0])):
        raise InputError(
            f"The prior of {name}, {prior}, has no finite density at {value:g}, so that model is not nested "
            "in it. Fit with a prior that includes the value."
        )
    return prior


def _approximate_log_conditional(x: np.ndarray, covariates: list[np.ndarray], prior: Prior) -> np.ndarray:
    """Approximate the log density of `x` given `covariates` by a regression truncated to `prior`."""
    design = np.column_stack(
        [np.ones(len(x)), *((column - column.mean()) / column.std() for column in covariates)]
    )
    mean = np.clip(design @ np.linalg.lstsq(design, x)[0], prior.low, prior.high)
    scale = 0.9 * np.std(x - mean)  # lighter tails than the truth keep the estimate's variance finite
    mass = (_erfc((prior.low - mean) / scale / 2**0.5) - _erfc((prior.high - mean) / scale / 2**0.5)) / 2
    return -(((x - mean) / scale) ** 2) / 2 - np.log(np.sqrt(2 * np.pi) * scale * mass)


def _bound_log_density(
    fitted: FittedModel,
    draws: Mapping[str, np.ndarray],
    values: Mapping[str, float],
    priors: Mapping[str, Prior],
    rng: np.random.Generator,
) -> float:
    """Bound the log posterior density at `values`, assuming that it decreases towards them.

    The bound is the mean density in a cone from the posterior mean to `values`, excluding its inner part.
    Few draws, or none, lie in that region.
    """
    x, d = np.column_stack([draws[name] for name in values]), len(values)
    mean, scale = fit_gaussian(x)
    nested_point = np.linalg.solve(scale, np.array([*values.values()]) - mean)
    distance = float(np.linalg.norm(nested_point))
    low, high = np.transpose([(prior.low, prior.high) for prior in priors.values()])

    def is_in_cone(u: np.ndarray, inner_radius: float) -> np.ndarray:
        radius = np.linalg.norm(u, axis=1)
        return (radius > inner_radius) & (radius <= distance) & (u @ nested_point > 0.8 * radius * distance)

    uniform_points = rng.uniform(-distance, distance, (200_000, d))
    whitened_draws = np.linalg.solve(scale, (x - mean).T).T
    uniform_points = uniform_points[
        ((mean + uniform_points @ scale.T >= low) & (mean + uniform_points @ scale.T <= high)).all(axis=1)
    ]
    ess = min(len(x), *(fitted.run.quantities[name].ess_tail or len(x) for name in values))
    inner_radius = min(distance * 0.8, 3.5)
    # Rule of three: a 95% upper limit.
    probability = is_in_cone(whitened_draws, inner_radius).mean() + 3 / ess
    volume_fraction = max(is_in_cone(uniform_points, inner_radius).sum(), 1) / 200_000
    return float(
        np.log(probability / volume_fraction) - d * np.log(2 * distance) - np.linalg.slogdet(scale)[1]
    )
