"""The planet count and the epoch that a problem's options and priors imply."""

import re

from astroinfer.sdk import Problem

MAX_PLANETS = 12
_ELEMENT_PATTERN = r"(?:period|k|ecc|omega|mean_anomaly|t_peri|t_conj)\[(\d{1,3})\]"


def count_known_planets(problem: Problem) -> int:
    """Count the planets that the user's priors name by index; they are assumed to exist.

    Parameters
    ----------
    problem
        The data, options and user priors.

    Returns
    -------
    int
        The largest index plus one, or 0.
    """
    matches = (re.fullmatch(_ELEMENT_PATTERN, name) for name in problem.priors)
    return max((int(match[1]) + 1 for match in matches if match), default=0)


def get_planet_count(problem: Problem) -> int:
    """Return the number of planets in the likelihood.

    Parameters
    ----------
    problem
        The data, options and user priors.

    Returns
    -------
    int
        The option ``planets``; while it is ``auto``, the number of known planets, and at least 1.
    """
    option = problem.options["planets"]
    return max(min(count_known_planets(problem), MAX_PLANETS), 1) if option == "auto" else option


def get_epoch(problem: Problem) -> float:
    """Return the reference time of the mean anomalies and the trend.

    Parameters
    ----------
    problem
        The data, options and user priors.

    Returns
    -------
    float
        The option ``epoch``, or by default the midpoint of the times, in days.
    """
    time, option = problem.data.columns["time"], problem.options["epoch"]
    return round(float(time.min() + time.max()) / 2, 2) if option is None else option


def get_trend_frame(problem: Problem) -> tuple[float, float]:
    """Return the time at which the drift of ``trend=auto`` is 0, and half the baseline; both in days."""
    time = problem.data.columns["time"]
    first, last = float(time.min()), float(time.max())
    return min(max(get_epoch(problem), first), last), max(last - first, 1e-3) / 2


def format_epoch_note(problem: Problem) -> str:
    """Format the note that states the epoch.

    Parameters
    ----------
    problem
        The data, options and user priors.

    Returns
    -------
    str
        One sentence.
    """
    return (
        f"The epoch of the mean anomalies and any trend is {get_epoch(problem):.12g}, in the data's own time."
    )
