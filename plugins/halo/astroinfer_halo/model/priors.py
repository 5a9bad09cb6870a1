"""The parameters, with default priors that depend on the survey and never on its stars' positions."""

import math

import numpy as np

from astroinfer.sdk import Draws, Parameter, Problem
from astroinfer_halo.model.selection_function import Survey
from astroinfer_halo.model.tracer_selection import build_selection
from astroinfer_halo.model.volume_quadrature import generate_volume_nodes

_SLOPE_PRIOR = "Uniform(0, 10)"
_AXIS_RATIO_PRIOR = "Uniform(0.2, 2)"
_SURVEYED_RADIUS_PRIOR = "LogUniform over the radii surveyed"
_POSITIVE, _UNBOUNDED = (1e-6, math.inf), (-math.inf, math.inf)
_PARAMETER_TABLE = {
    "slope": ("", _SLOPE_PRIOR, r"$\alpha$", _UNBOUNDED, "power and cored"),
    "slope_inner": ("", _SLOPE_PRIOR, r"$\alpha_\mathrm{in}$", _UNBOUNDED, "broken and double"),
    "slope_middle": ("", _SLOPE_PRIOR, r"$\alpha_\mathrm{mid}$", _UNBOUNDED, "double"),
    "slope_outer": ("", _SLOPE_PRIOR, r"$\alpha_\mathrm{out}$", _UNBOUNDED, "broken and double"),
    "r_break": ("kpc", _SURVEYED_RADIUS_PRIOR, r"$r_\mathrm{b}$", _POSITIVE, "broken and double"),
    "break_ratio": ("", "LogUniform(1.2, 10)", r"$r_\mathrm{b2}/r_\mathrm{b}$", (1, math.inf), "double"),
    "r_break_outer": ("kpc", None, r"$r_\mathrm{b2}$", _UNBOUNDED, "double"),
    "n": ("", "LogUniform(0.5, 20)", "$n$", (0.2, math.inf), "einasto"),
    "r_eff": ("kpc", "LogUniform(1, 500)", r"$r_\mathrm{eff}$", _POSITIVE, "einasto"),
    "r_core": ("kpc", "LogUniform(0.1, 100)", r"$r_\mathrm{core}$", (0, math.inf), "cored"),
    "q": ("", _AXIS_RATIO_PRIOR, "$q$", (0.05, 20), "the vertical axis ratio; at the centre, if it varies"),
    "q_outer": ("", _AXIS_RATIO_PRIOR, r"$q_\infty$", (0.05, 20), "flattening=varying"),
    "r_q": ("kpc", _SURVEYED_RADIUS_PRIOR, "$r_q$", _POSITIVE, "flattening=varying"),
    "p": ("", "Uniform(0.2, 1)", "$p$", (0.05, 1), "triaxial: the axis ratio in the plane"),
    "yaw": ("deg", "Uniform(-90, 90)", "yaw", _UNBOUNDED, "triaxial: the long axis, from x towards y"),
    "tilt_x": (
        "deg",
        "Uniform(-45, 45)",
        "tilt $x$",
        _UNBOUNDED,
        "tilted: the vertical axis tilts towards x",
    ),
    "tilt_y": ("deg", "Uniform(-45, 45)", "tilt $y$", _UNBOUNDED, "tilted: and then towards y"),
    "contamination": ("", "Uniform(0, 0.5)", "$f$", (0, 0.999), "contaminant: its fraction of the catalogue"),
    "rho_sun": (
        "1/kpc^3",
        None,
        r"$\rho_\odot$",
        _UNBOUNDED,
        "process=poisson: stars per volume at r = r_sun",
    ),
}
PARAMETER_DESCRIPTIONS = tuple(
    (name, row[0], f"{row[1] or 'derived'}; {row[4]}") for name, row in _PARAMETER_TABLE.items()
)
_PROFILE_PARAMETERS = {
    "power": ("slope",),
    "broken": ("slope_inner", "slope_outer", "r_break"),
    "double": ("slope_inner", "slope_middle", "slope_outer", "r_break", "break_ratio", "r_break_outer"),
    "einasto": ("n", "r_eff"),
    "cored": ("slope", "r_core"),
}


def declare_parameters(problem: Problem) -> list[Parameter]:
    """Declare the parameters that the options require.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.

    Returns
    -------
    list[Parameter]
        The parameters, with their default priors.
    """
    options = problem.options
    names = [*_PROFILE_PARAMETERS[options["density"]], "q"]
    names += ["q_outer", "r_q"] * (options["flattening"] == "varying") + ["p", "yaw"] * options["triaxial"]
    names += ["tilt_x", "tilt_y"] * options["tilted"] + ["contamination"] * options["contaminant"]
    names += ["rho_sun"] * (options["process"] == "poisson")
    parameters = []
    for name in names:
        unit, prior, label, bounds, _ = _PARAMETER_TABLE[name]
        if prior == _SURVEYED_RADIUS_PRIOR:
            prior = "LogUniform({:.3g}, {:.3g})".format(*compute_radius_range(problem))
        parameters.append(Parameter(name, prior, unit, label, bounds))
    return parameters


def compute_radius_range(problem: Problem) -> tuple[float, float]:
    """Compute the range of Galactocentric radii that the survey covers, for the central 90% of the tracers.

    Parameters
    ----------
    problem
        The data and options of the fit.

    Returns
    -------
    tuple[float, float]
        Minimum and maximum radius in kpc.
    """
    (survey, tracers), r_inner = build_selection(problem), problem.options["r_inner"]
    if tracers:
        low, high = tracers.compute_quantiles([0.05, 0.95]).round(1).tolist()
        survey = Survey.from_options({**problem.options, "dust": "none"}, (low, high))
    radii = [
        survey.frame.compute_radius(directions, distances)
        for directions, distances, _ in generate_volume_nodes(survey, 0)
    ]
    high = float(max(map(np.max, radii)))
    return min(max(float(min(map(np.min, radii))), r_inner), high / 1.1), high


def derive_outer_break(draws: Draws, rng: np.random.Generator) -> Draws:
    """Compute the second break radius of the ``double`` profile.

    Parameters
    ----------
    draws
        Posterior draws by parameter name.
    rng
        Unused; required by the core's interface.

    Returns
    -------
    Draws
        ``r_break_outer`` in kpc; empty for the other profiles.
    """
    return {"r_break_outer": draws["r_break"] * draws["break_ratio"]} if "break_ratio" in draws else {}
