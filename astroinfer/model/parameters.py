"""Parameter declarations, and the resolution of users' prior overrides."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from astroinfer.errors import InputError, create_unknown_name_error
from astroinfer.model.dependent_priors import JointPrior, Tie, expand_joint_priors, parse_dependent_prior
from astroinfer.model.names import get_prior_override, split_name
from astroinfer.model.priors import Prior, parse_prior
from astroinfer.model.sites.prior import SitePrior


@dataclass(frozen=True)
class Parameter:
    """A scalar parameter that a fit reports.

    Attributes
    ----------
    name
        ``slope``, or ``period[0]`` for an element. The likelihood gets the elements as one vector.
    prior
        Text such as ``Uniform(0, 1)``, a NumPyro distribution, a number that fixes the parameter, or None
        for a quantity that is derived from the others. Another parameter's name ties the two.
    bounds
        The physical range. A prior that reaches past it is truncated and renormalised.
    circular
        An angle in radians, which is summarised on the circle.
    is_nuisance
        Whether it is expected to repeat its prior or to reach its bounds, which then gets no note.
    unit, label
        The unit as text, and the axis label for plots.
    joint
        Set by `resolve` for a member of a joint prior; `prior` is then its marginal distribution.
    """

    name: str
    prior: Any = None
    unit: str = ""
    label: str = ""
    bounds: tuple[float, float] = (-math.inf, math.inf)
    circular: bool = False
    is_nuisance: bool = False
    joint: JointPrior | None = None

    @property
    def free(self) -> bool:
        """Whether it is sampled. Meaningful after `resolve`."""
        return isinstance(self.prior, Prior | SitePrior)

    @property
    def is_dependent(self) -> bool:
        """Whether it is tied, or has a joint prior. Meaningful after `resolve`."""
        return isinstance(self.prior, Tie) or self.joint is not None


def resolve(
    declared: Sequence[Parameter], priors: Mapping[str, Any], allow_dependent: bool = False
) -> tuple[Parameter, ...]:
    """Apply the user's prior overrides, and truncate each prior to its parameter's bounds.

    Parameters
    ----------
    declared
        The model's parameters.
    priors
        Overrides by full or base name.
    allow_dependent
        Whether the caller implements ties and joint priors. If not, they raise `InputError`.

    Returns
    -------
    tuple of Parameter
        The parameters, each with a `Prior`, a float (fixed), a `Tie` or None (derived).
    """
    # A run passes back the text that it stored for a site of a NumPyro model.
    site_texts = {p.name: str(p.prior) for p in declared if isinstance(p.prior, SitePrior)}
    unchanged = {name for name, text in site_texts.items() if str(get_prior_override(priors, name)) == text}
    priors = expand_joint_priors({name: prior for name, prior in priors.items() if name not in unchanged})
    _check_names(priors, declared)
    by_name = {parameter.name: parameter for parameter in declared}
    specifications = {
        p.name: p.prior if p.name in unchanged else _get_specification(p, priors)
        for p in declared
        if p.prior is not None
    }
    dependent = {
        name: prior for name, text in specifications.items() if (prior := parse_dependent_prior(text))
    }
    sources = {
        name: _find_source(name, dependent, by_name) for name, p in dependent.items() if isinstance(p, Tie)
    }
    if dependent and (site_texts or not allow_dependent):
        raise create_dependent_prior_error(dependent, "this model")
    bounds = {name: by_name[name].bounds for name in specifications}
    for name, source in sources.items():  # the shared value must lie in both ranges
        bounds[source] = max(bounds[source][0], bounds[name][0]), min(bounds[source][1], bounds[name][1])
    resolved = dict(by_name)
    for name in (name for name in specifications if name not in sources):
        resolved[name] = (
            _resolve_member(by_name[name], prior, bounds)
            if isinstance(prior := dependent.get(name), JointPrior)
            else _resolve_parameter(by_name[name], specifications[name], bounds[name])
        )
    for name, source in sources.items():
        resolved[name] = replace(
            by_name[name], prior=Tie(source) if resolved[source].free else resolved[source].prior
        )
    return tuple(resolved.values())


def create_dependent_prior_error(names: Iterable[str], subject: str) -> InputError:
    """Create the error for ties or joint priors on `names` that `subject`, a model, does not implement."""
    return InputError(
        f"A tie or a joint prior is given for {', '.join(names)}, which {subject} does not support. "
        "Give each parameter a distribution of its own, or a number."
    )


def complete_values(parameters: Sequence[Parameter], free_values: Mapping[str, Any]) -> dict[str, Any]:
    """Add the fixed and the tied `parameters` to `free_values`, by full name, in declaration order."""
    return {
        p.name: p.prior if isinstance(p.prior, float) else free_values[p.name if p.free else p.prior.source]
        for p in parameters
        if p.prior is not None
    }


def sample_free_parameters(
    parameters: Sequence[Parameter],
    rng: np.random.Generator,
    size: int,
    fixed_values: Mapping[str, Any] | None = None,
) -> dict[str, np.ndarray]:
    """Draw the free parameters from their priors.

    Parameters
    ----------
    parameters
        The resolved parameters.
    rng, size
        The random generator, and the number of draws.
    fixed_values
        Values by full name of free parameters that are not drawn. Joint priors are conditioned on them.

    Returns
    -------
    dict of ndarray
        Draws by full name, each of shape (size,).
    """
    draws = {name: np.full(size, value) for name, value in (fixed_values or {}).items()}
    for parameter in (parameter for parameter in parameters if parameter.free):
        if parameter.name in draws:
            continue
        if parameter.joint:
            draws |= parameter.joint.sample(rng, size, fixed_values)
        else:
            draws[parameter.name] = parameter.prior.sample(rng, size)
    return draws


def applicable(priors: Mapping[str, Any], declared: Sequence[Parameter]) -> dict[str, Any]:
    """Filter prior overrides to those that apply to one model of a nested family.

    Parameters
    ----------
    priors
        Overrides by full or base name.
    declared
        That model's parameters.

    Returns
    -------
    dict
        The overrides that name one of `declared`.
    """
    names = {name for parameter in declared for name in (split_name(parameter.name)[0], parameter.name)}
    return {name: prior for name, prior in priors.items() if name in names}


def _check_names(override_names: Iterable[str], declared: Sequence[Parameter]) -> None:
    """Raise InputError if an override names an unknown or a derived parameter."""

    def collect_names(parameters: Iterable[Parameter]) -> dict[str, None]:
        return {
            name: None for parameter in parameters for name in (split_name(parameter.name)[0], parameter.name)
        }

    settable = collect_names(parameter for parameter in declared if parameter.prior is not None)
    for name in override_names:
        if name not in collect_names(declared):
            raise create_unknown_name_error("parameter", name, collect_names(declared))
        if name not in settable:
            raise InputError(
                f"{name} is derived from other parameters and takes no prior. "
                f"Put priors on: {', '.join(settable)}."
            )


def _get_specification(parameter: Parameter, priors: Mapping[str, Any]) -> Any:
    """Return the override or the default. A tie of a whole vector to one element exempts that element."""
    override = get_prior_override(priors, parameter.name)
    is_source = parameter.name not in priors and parse_dependent_prior(override) == Tie(parameter.name)
    return parameter.prior if override is None or is_source else override


def _find_source(
    name: str, dependent: Mapping[str, Tie | JointPrior], by_name: Mapping[str, Parameter]
) -> str:
    """Follow and validate the ties from the parameter `name`, and return the first that is not tied."""
    chain = [name]
    while isinstance(tie := dependent.get(chain[-1]), Tie):
        parameter, source = by_name[chain[-1]], by_name.get(tie.source)
        prefix = f"The prior of {parameter.name} ({tie.source})"
        if source is None or source.prior is None:
            names = [other for other, p in by_name.items() if p.prior is not None and other != parameter.name]
            reason = (
                f"{tie.source} is derived, and takes no tie."
                if source
                else create_unknown_name_error("parameter", tie.source, names)
            )
            raise InputError(
                f"{prefix} is neither a number, a distribution nor a sampled parameter. {reason}"
            )
        if source.name in chain:
            raise InputError(
                f"The ties {' = '.join([*chain, source.name])} form a cycle. Give one of them a distribution."
            )
        if (source.unit, source.circular) != (parameter.unit, parameter.circular):
            units = [(p.unit or "no unit") + " (circular)" * p.circular for p in (parameter, source)]
            raise InputError(f"{prefix} ties {units[0]} to {units[1]}. Tie parameters of the same unit.")
        chain.append(source.name)
    return chain[-1]


def _resolve_member(
    parameter: Parameter, prior: JointPrior, bounds: Mapping[str, tuple[float, float]]
) -> Parameter:
    """Truncate a joint prior to the `bounds` of its members, and attach it to the member `parameter`."""
    try:
        for name in (name for name in prior.names if name not in bounds):
            raise InputError(f"{name} is not a single sampled parameter; name each element, with its index")
        if parameter.circular:
            raise InputError(f"{parameter.name} is circular, and needs a prior of its own")
        joint = prior.within([bounds[name] for name in prior.names])
        return replace(parameter, prior=joint.get_marginal(parameter.name), joint=joint)
    except InputError as error:
        raise InputError(f"The joint prior of {', '.join(prior.names)}: {error}.") from None


def _resolve_parameter(parameter: Parameter, specification: Any, bounds: tuple[float, float]) -> Parameter:
    """Parse `specification`, and truncate it to `bounds`."""
    if isinstance(specification, SitePrior):
        return parameter
    low, high = bounds
    try:
        prior = parse_prior(specification)
        if isinstance(prior, Prior):
            return replace(parameter, prior=prior.within(low, high))
        if not low <= prior <= high:
            raise InputError(f"it must lie between {low:g} and {high:g}")
    except InputError as error:
        prior_text = f" ({specification})" if isinstance(specification, str | int | float) else ""
        raise InputError(f"The prior of {parameter.name}{prior_text}: {str(error).rstrip('.')}.") from None
    return replace(parameter, prior=prior)
