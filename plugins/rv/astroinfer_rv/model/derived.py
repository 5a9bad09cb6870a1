"""Quantities derived from the orbital elements: event times, minimum mass and semi-major axis."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from astroinfer.sdk import Draws, Parameter, Problem, real_number
from astroinfer_rv.model.forward_model import EVENT_NAMES, QUADRATIC_DRIFT_RATIO, compute_event_time
from astroinfer_rv.model.priors import ELEMENT_NAMES
from astroinfer_rv.model.settings import get_epoch, get_planet_count, get_trend_frame

# IAU 2012 B2 and 2015 B3, in SI units.
GM_SUN, GM_JUPITER, GM_EARTH, AU, DAY = 1.3271244e20, 1.2668653e17, 3.986004e14, 1.495978707e11, 86400.0


def parse_stellar_mass(value: Any) -> list[float]:
    """Parse the option ``stellar_mass``.

    Parameters
    ----------
    value
        Text such as ``0.87`` or ``0.87+-0.01``, a number, or a pair.

    Returns
    -------
    list[float]
        The mass and its error, in solar masses.
    """
    tokens = value if isinstance(value, list | tuple) else re.split(r"\+/?-|±", str(value))
    try:
        mass, error = map(real_number, tokens if len(tokens) > 1 else [*tokens, 0])
    except ValueError:
        mass = error = 0
    if not 0 <= error < mass:
        raise ValueError("a mass in solar masses, with a smaller error if any, such as 0.87+-0.01")
    return [mass, error]


def compute_mass_function(period: Any, k: Any, ecc: Any) -> Any:
    """Compute the mass function, (m sin i)³ / (M + m)² = P K³ (1 − e²)^(3/2) / 2πG.

    Parameters
    ----------
    period
        Orbital period, in days.
    k
        Velocity semi-amplitude, in m/s.
    ecc
        Eccentricity, in [0, 1).

    Returns
    -------
    array
        The mass function, in solar masses.
    """
    return period * DAY * k**3 * (1 - ecc**2) ** 1.5 / (2 * np.pi * GM_SUN)


def compute_mass_and_axis(period: Any, k: Any, ecc: Any, stellar_mass: Any) -> tuple[Any, Any]:
    """Solve the mass function for an edge-on orbit, without assuming m ≪ M.

    Parameters
    ----------
    period
        Orbital period, in days.
    k
        Velocity semi-amplitude, in m/s.
    ecc
        Eccentricity, in [0, 1).
    stellar_mass
        In solar masses.

    Returns
    -------
    msini
        The minimum mass, in Earth masses, with the sign of `k`.
    axis
        The semi-major axis of the relative orbit, in au.
    """
    ratio = np.maximum(np.abs(compute_mass_function(period, k, ecc)) / stellar_mass, 1e-300)
    q = np.cbrt(ratio) + ratio
    for _ in range(5):  # Newton's method on q = ∛(ratio (1 + q)²)
        right_side = np.cbrt(ratio * (1 + q) ** 2)
        q = q - (q - right_side) / (1 - 2 / 3 * right_side / (1 + q))
    axis = np.cbrt(GM_SUN * stellar_mass * (1 + q) * (period * DAY / (2 * np.pi)) ** 2) / AU
    return np.sign(k) * q * stellar_mass * GM_SUN / GM_EARTH, axis


def sort_exchangeable_planets(values: Draws, groups: Sequence[Sequence[int]]) -> dict[str, np.ndarray]:
    """Relabel exchangeable planets in order of increasing period.

    Parameters
    ----------
    values
        Parameter values by full name, such as ``period[0]``.
    groups
        Indices of the planets, grouped by identical priors.

    Returns
    -------
    dict[str, ndarray]
        The same orbits, relabelled in each draw.
    """
    relabelled = dict(values)
    for group in groups:
        order = np.argsort([values[f"period[{i}]"] for i in group], axis=0)
        for name in (name for name in ELEMENT_NAMES if f"{name}[{group[0]}]" in values):
            names = [f"{name}[{i}]" for i in group]
            relabelled |= zip(
                names, np.take_along_axis(np.array([values[n] for n in names]), order, 0), strict=True
            )
    return relabelled


def derive_parameters(
    problem: Problem,
    parameters: Sequence[Parameter],
    groups: Sequence[Sequence[int]],
    draws: Draws,
    rng: np.random.Generator,
) -> Draws:
    """Sort exchangeable planets and add the derived parameters.

    Parameters
    ----------
    problem
        The data, options and user priors.
    parameters
        The parameters, with resolved priors.
    groups
        Indices of the planets, grouped by identical priors.
    draws
        Posterior draws by parameter name, shape (chains, draws).
    rng
        Source of random numbers.

    Returns
    -------
    Draws
        The draws with event times, mass functions and, given ``stellar_mass``, ``msini`` and ``a``.
    """
    values = sort_exchangeable_planets(draws, groups)
    sampled = {parameter.name for parameter in parameters if parameter.prior is not None}
    if "drift_amplitude" in values:
        origin, span = get_trend_frame(problem)
        values["curvature"] = (
            values["drift_amplitude"] * values["drift[quadratic]"] * QUADRATIC_DRIFT_RATIO / span**2
        )
        values["slope"] = values["drift_amplitude"] * values["drift[linear]"] / span
        values["slope"] += 2 * values["curvature"] * (get_epoch(problem) - origin)
    stellar_mass = None
    if problem.options["stellar_mass"] and groups:
        mass, error = problem.options["stellar_mass"]
        stellar_mass = np.abs(rng.normal(mass, error, values["period[0]"].shape))
    for i in range(get_planet_count(problem)):
        period = values[f"period[{i}]"]
        event_times = [
            float(np.median(values[name])) for event in EVENT_NAMES if (name := f"{event}[{i}]") in sampled
        ]
        reference_time = (*event_times, float(problem.data.columns["time"].mean()))[0]
        for event in (event for event in EVENT_NAMES if f"{event}[{i}]" not in sampled):
            # Centre on the circular mean, so that draws near half a period from `reference_time` are not
            # split between two orbits.
            cycles = (
                compute_event_time(event, values, i, get_epoch(problem), reference_time) - reference_time
            ) / period
            mean_phase = np.angle(np.exp(2j * np.pi * cycles).mean()) / (2 * np.pi)
            values[f"{event}[{i}]"] = compute_event_time(
                event, values, i, get_epoch(problem), reference_time + mean_phase * period
            )
        values[f"mass_function[{i}]"] = compute_mass_function(period, values[f"k[{i}]"], values[f"ecc[{i}]"])
        if stellar_mass is not None:
            mass_and_axis = compute_mass_and_axis(
                period, values[f"k[{i}]"], values[f"ecc[{i}]"], stellar_mass
            )
            values[f"msini[{i}]"], values[f"a[{i}]"] = mass_and_axis
    return values
