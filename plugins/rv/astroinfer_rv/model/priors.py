"""Parameter declarations, with default priors that are wide relative to the range of the data."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypedDict, Unpack

import numpy as np

from astroinfer.sdk import InputError, Parameter, Problem, applicable, literal, resolve
from astroinfer_rv.model.forward_model import EVENT_NAMES, SCALED_TERMS, TREND_NAMES
from astroinfer_rv.model.indicators import collect_indicator_series
from astroinfer_rv.model.instruments import label_rows, list_instruments
from astroinfer_rv.model.latent_activity import CYCLE_PERIOD_PRIOR, ROTATION_PERIOD_PRIOR
from astroinfer_rv.model.noise import KERNEL_PARAMETERS, find_night_boundary
from astroinfer_rv.model.settings import get_epoch, get_planet_count

SHORTEST_PERIOD = 0.2
MAX_DENSE_ROWS = 2000
ELEMENT_NAMES = ("period", "k", "ecc", "omega", "mean_anomaly", *EVENT_NAMES)
PLANET_PARAMETER_NAMES = (*ELEMENT_NAMES, "mass_function", "msini", "a")
NUISANCE_PREFIXES = ("gp_", "night_", "cycle_", "red_", "annual", "coupling", "outlier_", "drift")
PARAMETER_DESCRIPTIONS = (
    ("period[i]", "d", f"LogUniform({SHORTEST_PERIOD}, 10 T), where T is the baseline"),
    ("k[i]", "m/s", "ModifiedJeffreys(1, V); V is 10 times an instrument's widest range, at least 1000"),
    ("ecc[i]", "", "Uniform(0, 0.99)"),
    ("omega[i]", "rad", "Uniform(0, 2 pi); the star's argument of periastron"),
    ("mean_anomaly[i]", "rad", "Uniform(0, 2 pi), at the epoch"),
    ("t_peri[i]", "d", "derived, or takes a prior in place of mean_anomaly"),
    ("t_conj[i]", "d", "derived, or takes a prior in place of mean_anomaly"),
    ("offset[INST]", "m/s", "Uniform, V either side of the instrument's median"),
    ("jitter[INST]", "m/s", "ModifiedJeffreys(1, V)"),
    ("slope", "m/s/d", "Uniform(-V/T, V/T), with trend=1 or 2; derived with trend=auto"),
    ("curvature", "m/s/d^2", "Uniform(-4V/T^2, 4V/T^2), with trend=2; derived with trend=auto"),
    ("drift_amplitude", "m/s", "ModifiedJeffreys(1, V, null=0.5), the scale of the drift of trend=auto"),
    ("drift[TERM]", "", "Normal(0, 1), in units of drift_amplitude at the ends of the data"),
    ("activity[NAME]", "m/s", "Uniform(-V, V) for one standard deviation of each of the indicators"),
    ("dof", "", "LogUniform(2.5, 50), the degrees of freedom of Student's t, with outliers=true"),
    (
        "gp_amplitude",
        "m/s",
        "HalfCauchy(1.5 S, null=0.5), the rotation's; S is 2 m/s, or half the median error if that is "
        "larger. ModifiedJeffreys(1, V) with noise=sho or quasiperiodic",
    ),
    ("gp_period", "d", f"{ROTATION_PERIOD_PRIOR}, the rotation, or the undamped oscillator's period"),
    ("gp_decay", "d", "LogUniform(3, 300), with noise=quasiperiodic"),
    ("gp_smoothness", "", "LogUniform(0.1, 2), with noise=quasiperiodic"),
    ("gp_quality", "", "LogUniform(0.51, 30), with noise=auto or sho"),
    ("gp_harmonic", "", "Uniform(0, 1), the fraction of the rotation's variance at half its period"),
    (
        "night_fraction",
        "",
        "Uniform(0, 1, null=0.5), the fraction of the jitter's variance that a night shares",
    ),
    ("cycle_amplitude", "m/s", "Exponential of mean 2 S, null=0.5; the magnetic cycle's standard deviation"),
    ("cycle_period", "d", f"{CYCLE_PERIOD_PRIOR}, if T is over 300 d"),
    ("cycle_quality", "", "fixed at 2"),
    ("red_amplitude", "m/s", "HalfCauchy(S, null=0.5), of noise with an exponential correlation"),
    ("red_timescale", "d", "LogUniform(3, 1000), its correlation time"),
    ("annual_amplitude", "m/s", "Exponential of mean 0.75 S, null=0.5, if T is over 200 d"),
    ("annual[TERM]", "", "Normal(0, 1), the terms at a year and half a year, in units of annual_amplitude"),
    ("coupling[TERM]", "", "Normal(0, 1), the indicators' latent processes, in units of their amplitudes"),
    ("outlier_fraction", "", "Uniform(0, 0.1, null=0.5), the fraction of rows with heavy-tailed noise"),
    ("mass_function[i]", "Msun", "derived, where the velocities range over more than 500 m/s"),
    ("msini[i]", "earthMass", "derived, given stellar_mass"),
    ("a[i]", "au", "derived, given stellar_mass"),
)
_UNITS: dict[str, str] = {name.partition("[")[0]: unit for name, unit, _ in PARAMETER_DESCRIPTIONS}
_POSITIVE = (0.0, math.inf)
_MIN_BINARY_RANGE = 500.0  # m/s
_MIN_CYCLE_BASELINE, _MIN_ANNUAL_BASELINE = 300.0, 200.0  # days; in less, either is a drift
_NOISE_BOUNDS = {"gp_quality": (0.501, math.inf), "cycle_quality": (0.501, math.inf), "dof": (2.01, math.inf)}
_NOISE_BOUNDS |= dict.fromkeys(("gp_harmonic", "night_fraction", "outlier_fraction"), (0.0, 1.0))


class _ParameterKeywords(TypedDict, total=False):
    bounds: tuple[float, float]
    circular: bool


def declare_parameters(problem: Problem) -> list[Parameter]:
    """Declare the orbital elements, instrument terms, trend, activity terms and noise parameters.

    Parameters
    ----------
    problem
        The data, options and user priors.

    Returns
    -------
    list[Parameter]
        The parameters, with their default priors.
    """
    time, rv, labels = problem.data.columns["time"], problem.data.columns["rv"], label_rows(problem)
    velocities = {name: rv[labels == name] for name in list_instruments(problem)}
    baseline = max(float(np.ptp(time)), 1.0)
    max_range = max(np.ptp(values) for values in velocities.values())
    max_velocity = _round_to_two_digits(max(1000.0, 10 * max_range))
    amplitude_prior = f"ModifiedJeffreys(1, {max_velocity})"

    declared = [
        parameter
        for i in range(get_planet_count(problem))
        for parameter in _declare_planet_parameters(
            problem, i, baseline, max_velocity, max_range > _MIN_BINARY_RANGE
        )
    ]
    for name, values in velocities.items():
        median = round(float(np.median(values)))
        prior = f"Uniform({median - max_velocity}, {median + max_velocity})"
        declared.append(Parameter(f"offset[{name}]", prior, "m/s", f"offset {literal(name)}"))
    declared += [
        Parameter(f"jitter[{name}]", amplitude_prior, "m/s", f"jitter {literal(name)}", _POSITIVE)
        for name in velocities
    ]
    # The trend coefficients scale with the epoch's distance from the data, so their priors do too.
    epoch_factor = 1 + 2 * abs(get_epoch(problem) - time.mean()) // baseline
    limits = {"slope": epoch_factor * max_velocity / baseline, "curvature": 4 * max_velocity / baseline**2}
    if problem.options["trend"] == "auto":
        declared += [Parameter(name, None, _UNITS[name]) for name in TREND_NAMES]
        prior = f"ModifiedJeffreys(1, {max_velocity}, null=0.5)"
        declared += [Parameter("drift_amplitude", prior, "m/s", bounds=_POSITIVE), *_declare_terms("drift")]
    for name in () if problem.options["trend"] == "auto" else TREND_NAMES[: problem.options["trend"]]:
        declared.append(
            Parameter(
                name,
                f"Uniform({-_round_to_two_digits(limits[name])}, {_round_to_two_digits(limits[name])})",
                _UNITS[name],
            )
        )
    for name in problem.options["indicators"]:
        declared.append(
            Parameter(f"activity[{name}]", f"Uniform({-max_velocity}, {max_velocity})", "m/s", literal(name))
        )
    return declared + list(_declare_noise_parameters(problem, amplitude_prior))


def resolve_parameters(problem: Problem) -> Sequence[Parameter]:
    """Return the parameters of `problem`, with those of the user's priors that apply to them."""
    declared = declare_parameters(problem)
    return resolve(declared, applicable(problem.priors, declared), allow_dependent=True)


def fix_trend_with_priors(problem: Problem) -> Problem:
    """Return `problem` with ``trend=auto`` replaced by the order that the user's priors on a trend imply."""
    orders = [order for order, name in enumerate(TREND_NAMES, 1) if problem.has_prior(name)]
    if problem.options["trend"] != "auto" or not orders:
        return problem
    return replace(problem, options={**problem.options, "trend": max(orders)})


def drop_absent_planet_priors(problem: Problem) -> Problem:
    """Drop the priors of planets beyond the option ``planets``, so that one file serves every count.

    If no prior has the index 0, the user may have counted from 1, so an out-of-range index remains an error.

    Parameters
    ----------
    problem
        The data, options and user priors.

    Returns
    -------
    Problem
        The problem without those priors, and with a note that lists them.
    """
    planet_count = problem.options["planets"]
    if planet_count == "auto":
        return problem
    matches = (
        re.fullmatch(rf"(?:{'|'.join(ELEMENT_NAMES)})(?:\[(\d{{1,4}})\])?", name) for name in problem.priors
    )
    indices = {match[0]: match[1] and int(match[1]) for match in matches if match}
    if planet_count and 0 not in indices.values():
        return problem
    unused = [name for name, index in indices.items() if (index or 0) >= planet_count]
    if not unused:
        return problem
    note = f"With planets={planet_count}, the priors on {', '.join(unused)} are not used."
    return replace(
        problem,
        priors={name: prior for name, prior in problem.priors.items() if name not in unused},
        data=replace(problem.data, notes=(*problem.data.notes, note)),
    )


def group_exchangeable_planets(parameters: Sequence[Parameter], planet_count: int) -> list[list[int]]:
    """Group the planets by identical priors; within a group, only the periods identify them.

    Parameters
    ----------
    parameters
        The parameters, with resolved priors.
    planet_count
        Number of planets.

    Returns
    -------
    list[list[int]]
        The planet indices of each group.
    """
    priors = {parameter.name: parameter.joint or parameter.prior for parameter in parameters}
    groups: dict[tuple, list[int]] = {}
    for i in range(planet_count):
        groups.setdefault(tuple(priors[f"{name}[{i}]"] for name in ELEMENT_NAMES), []).append(i)
    return list(groups.values())


def _declare_noise_parameters(problem: Problem, amplitude_prior: str) -> Iterator[Parameter]:
    """Declare the parameters of the Gaussian processes, the systematic terms and the outliers."""
    options, names = problem.options, list(KERNEL_PARAMETERS[problem.options["noise"]])
    if options["noise"] in ("sho", "quasiperiodic") and options["outliers"]:
        raise InputError(
            "outliers=true needs noise=auto or white. Remove the outlying rows, or choose one of the two."
        )
    if "gp_decay" in names and len(problem.data) > MAX_DENSE_ROWS:
        raise InputError(
            f"noise=quasiperiodic takes at most {MAX_DENSE_ROWS:,} rows, as its cost is cubic in the row "
            "count. Use noise=sho, or average each night's velocities."
        )
    priors: dict[str, str | float] = {
        name: text.partition("), ")[0] + ")" for name, _, text in PARAMETER_DESCRIPTIONS
    }
    priors["gp_amplitude"], terms = amplitude_prior, []
    if options["noise"] == "auto":
        time = problem.data.columns["time"]
        scale = _round_to_two_digits(max(2.0, float(np.median(problem.data.columns["rv_error"])) / 2))
        priors |= {
            "gp_amplitude": f"HalfCauchy({1.5 * scale:.3g}, null=0.5)",
            "cycle_amplitude": f"Exponential({1 / (2 * scale):.2g}, null=0.5)",
            "cycle_quality": 2.0,
            "red_amplitude": f"HalfCauchy({scale}, null=0.5)",
            "annual_amplitude": f"Exponential({1 / (0.75 * scale):.2g}, null=0.5)",
        }
        if len(np.unique(np.floor(time - find_night_boundary(time)))) == len(time):
            names = [name for name in names if name != "night_fraction" or problem.has_prior(name)]
        if np.ptp(time) < _MIN_CYCLE_BASELINE and not any(
            name.startswith("cycle_") for name in problem.priors
        ):
            names = [name for name in names if not name.startswith("cycle_")]
        if np.ptp(time) >= _MIN_ANNUAL_BASELINE or problem.has_prior("annual_amplitude"):
            names.append("annual_amplitude")
            terms += _declare_terms("annual")
        if collect_indicator_series(problem.data):
            terms += [term for term in _declare_terms("coupling") if SCALED_TERMS[term.name] in names]
        names += ["outlier_fraction"] * (not options["outliers"])
    for name in (*names, *["dof"] * options["outliers"]):
        bounds = _POSITIVE if name.endswith("amplitude") else _NOISE_BOUNDS.get(name, (1e-6, math.inf))
        yield Parameter(
            name, priors[name], _UNITS[name], bounds=bounds, is_nuisance=options["noise"] == "auto"
        )
    yield from terms


def _declare_terms(base: str) -> list[Parameter]:
    """Declare one group of `SCALED_TERMS`."""
    return [
        Parameter(name, "Normal(0, 1)", is_nuisance=True) for name in SCALED_TERMS if name.startswith(base)
    ]


def _declare_planet_parameters(
    problem: Problem, planet: int, baseline: float, max_velocity: float, is_binary: bool
) -> Iterator[Parameter]:
    """Declare one planet's sampled and derived parameters."""
    phase_names = [name for name in ("mean_anomaly", *EVENT_NAMES) if problem.has_prior(f"{name}[{planet}]")]
    if len(phase_names) > 1:
        raise InputError(
            f"{phase_names[0]}[{planet}] and {phase_names[1]}[{planet}] both have a prior, but either sets "
            "the other. Keep one."
        )
    phase_name, angle_prior = (*phase_names, "mean_anomaly")[0], "Uniform(0, 2 * pi)"

    def declare_element(
        name: str, symbol: str, prior: str | None = None, **keywords: Unpack[_ParameterKeywords]
    ) -> Parameter:
        label = f"${symbol}$" + (f" [{planet}]" if get_planet_count(problem) > 1 else "")
        return Parameter(f"{name}[{planet}]", prior, _UNITS[name], label, **keywords)

    yield declare_element(
        "period",
        "P",
        f"LogUniform({SHORTEST_PERIOD}, {_round_to_two_digits(10 * baseline)})",
        bounds=(1e-6, math.inf),
    )
    if problem.options["signed_k"] and phase_names:  # with a free phase, −K is K half an orbit later
        yield declare_element("k", "K", f"Uniform({-max_velocity}, {max_velocity})")
    else:
        yield declare_element("k", "K", f"ModifiedJeffreys(1, {max_velocity})", bounds=_POSITIVE)
    yield declare_element("ecc", "e", "Uniform(0, 0.99)", bounds=(0.0, 0.999))
    yield declare_element("omega", r"\omega", angle_prior, circular=True)
    yield declare_element(
        "mean_anomaly", "M_0", angle_prior if phase_name == "mean_anomaly" else None, circular=True
    )
    for event in EVENT_NAMES:
        # A placeholder prior marks the event as sampled; the user's prior replaces it.
        yield declare_element(
            event, rf"t_\mathrm{{{event[2:]}}}", angle_prior if phase_name == event else None
        )
    if is_binary:
        yield declare_element("mass_function", "f")
    if problem.options["stellar_mass"]:
        yield declare_element("msini", r"m \sin i")
        yield declare_element("a", "a")


def _round_to_two_digits(value: float) -> float:
    """Round `value` to two significant digits."""
    return float(f"{value:.2g}")
