"""Conversion of times that the user gives in another offset than the data's."""

from dataclasses import replace

from astroinfer.sdk import (
    Dataset,
    InputError,
    JointPrior,
    Parameter,
    Prior,
    Problem,
    parse_dependent_prior,
    resolve,
)

_MAX_DISTANCE = 20_000  # days between an event and the data; the usual offsets differ by more
_LOCATION_INDICES = {"Uniform": (0, 1), "StudentT": (1,)} | dict.fromkeys(
    ("Normal", "Cauchy", "Laplace", "Logistic"), (0,)
)


def convert_to_data_time(data: Dataset, time: float, name: str) -> float:
    """Convert a time to the data's offset.

    Parameters
    ----------
    data
        The validated columns.
    time
        In days: in the data's own offset, or a full Julian date.
    name
        What the time is, for the error message.

    Returns
    -------
    float
        The time in the data's offset. `InputError` is raised if the conversion is not known.
    """
    first, last = data.columns["time"].min(), data.columns["time"].max()
    for offset in (0.0, data.time_offset or 0.0):
        if first - _MAX_DISTANCE < time - offset < last + _MAX_DISTANCE:
            return time - offset
    remedy = " or as a full Julian date" if data.time_offset else ""
    if data.time_offset is None:
        remedy = ", or say what to add to the data to get Julian dates, as in --set time_offset=2450000"
    raise InputError(
        f"{name} is at {time:.10g}, but the data run from {first:.10g} to {last:.10g}, so the two have "
        f"different offsets. Give it in the data's own time{remedy}."
    )


def convert_event_priors(problem: Problem) -> Problem:
    """Convert priors on ``t_conj`` and ``t_peri`` from full Julian dates to the data's offset.

    Parameters
    ----------
    problem
        The data, options and user priors.

    Returns
    -------
    Problem
        The problem with those priors shifted, and a note for each.
    """
    priors, notes = dict(problem.priors), list(problem.data.notes)
    for name in (name for name in problem.priors if name.partition("[")[0] in ("t_conj", "t_peri")):
        joint = parse_dependent_prior(priors[name])
        specification = joint.get_marginal(name) if isinstance(joint, JointPrior) else priors[name]
        prior = resolve([Parameter(name, "Normal(0, 1)")], {name: specification})[0].prior
        time, width = prior.spread if isinstance(prior, Prior) else (prior, 0.0)
        if abs(time - problem.data.columns["time"].mean()) < 2 * width:
            continue  # a wide prior that covers the data
        if convert_to_data_time(problem.data, time, f"The prior of {name}") != time:
            offset = problem.data.time_offset or 0.0
            if isinstance(joint, JointPrior):
                priors |= dict.fromkeys(joint.names, str(joint.shift_member(name, -offset)))
            else:
                priors[name] = (
                    str(_shift_prior(prior, -offset, name)) if isinstance(prior, Prior) else time - offset
                )
            notes.append(
                f"The prior of {name} is a full Julian date, so {offset:.10g} was subtracted from it."
            )
    return replace(problem, priors=priors, data=replace(problem.data, notes=tuple(notes)))


def _shift_prior(prior: Prior, shift: float, name: str) -> Prior:
    keywords = prior.family.keywords
    if prior.family.name not in _LOCATION_INDICES:
        raise InputError(f"The prior of {name} is a full Julian date. Give it in the data's own time.")
    indices = [keywords.index("loc")] if "loc" in keywords else _LOCATION_INDICES[prior.family.name]
    arguments = tuple(round(x + shift, 9) if i in indices else x for i, x in enumerate(prior.arguments))
    return Prior(prior.family, arguments, round(prior.low + shift, 9), round(prior.high + shift, 9))
