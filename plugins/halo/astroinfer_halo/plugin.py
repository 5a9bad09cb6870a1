"""The plugin's model declaration and hook implementations."""

from collections.abc import Mapping
from typing import Any

from astroinfer.sdk import (
    Case,
    Design,
    Likelihood,
    Model,
    Option,
    Parameter,
    Problem,
    Run,
    Structure,
    hookimpl,
    yes_or_no,
)
from astroinfer_halo.case_studies import CASES
from astroinfer_halo.design import CANDIDATE_ROLES, build_design
from astroinfer_halo.isochrone_runs import build_dataset
from astroinfer_halo.methods import describe_methods
from astroinfer_halo.model.catalogue import MAX_LOG_DISTANCE_ERROR, ROLES, select_stars
from astroinfer_halo.model.density import PROFILES
from astroinfer_halo.model.galactocentric_frame import R_SUN, Z_SUN
from astroinfer_halo.model.likelihood import build_likelihood
from astroinfer_halo.model.priors import PARAMETER_DESCRIPTIONS, declare_parameters, derive_outer_break
from astroinfer_halo.model_check import check_model
from astroinfer_halo.options import (
    make_choice_parser,
    make_number_parser,
    parse_dust,
    parse_fields,
    parse_length,
    parse_luminosity_function,
    parse_masks,
    parse_substructure,
)
from astroinfer_halo.plots import create_figures
from astroinfer_halo.simulation import simulate_catalogue
from astroinfer_halo.substructure import mask_substructure


def prepare_problem(problem: Problem) -> Problem:
    """Keep the stars inside the selection, and mask any substructure among them."""
    return mask_substructure(select_stars(problem))


MODEL = Model(
    name="halo",
    summary="The stellar halo's density, through a survey's selection function",
    roles=ROLES,
    candidates=CANDIDATE_ROLES,
    options=(
        Option("fields", parse_fields, None, "the survey's footprint and depth; required. See docs/halo.md"),
        Option("masks", parse_masks, None, "cones, boxes and streams excluded from every field"),
        Option(
            "density",
            make_choice_parser(*PROFILES),
            "power",
            "power, broken, double (two breaks), einasto or cored",
        ),
        Option(
            "flattening",
            make_choice_parser("constant", "varying"),
            "constant",
            "constant, or varying with radius",
        ),
        Option("triaxial", yes_or_no, False, "adds p and yaw"),
        Option("tilted", yes_or_no, False, "adds tilt_x and tilt_y"),
        Option(
            "contaminant", yes_or_no, False, "adds stars that are uniform on the sky and in distance modulus"
        ),
        Option(
            "process",
            make_choice_parser("conditional", "poisson"),
            "conditional",
            "poisson also gives rho_sun",
        ),
        Option(
            "distance_error",
            make_number_parser(0, MAX_LOG_DISTANCE_ERROR),
            None,
            "one fraction for all, in place of a column",
        ),
        Option(
            "absolute_magnitude",
            make_number_parser(-15, 20, "mag"),
            None,
            "of standard candles, for limits in magnitude if the stars have no magnitudes",
        ),
        Option(
            "luminosity_function",
            parse_luminosity_function,
            None,
            "in place of absolute_magnitude: {mean, sd} or {magnitude, value}",
        ),
        Option("dust", parse_dust, "auto", "auto (the bundled map), none, or a HEALPix map of E(B-V)"),
        Option(
            "extinction_coefficient",
            make_number_parser(0, 20),
            None,
            "A / E(B-V) in the limits' band; by default 2.7, unless the stars contradict it",
        ),
        Option(
            "substructure", parse_substructure, "auto", "auto masks streams and satellites; none keeps them"
        ),
        Option("subset", yes_or_no, False, "allows the fields to exclude most of the file"),
        Option("r_sun", parse_length, R_SUN, "the Sun's distance from the Galactic centre, in kpc"),
        Option("z_sun", parse_length, Z_SUN, "the Sun's height above the plane, in kpc"),
        Option("r_inner", parse_length, 0.5, "the density is constant inside this radius, in kpc"),
    ),
    parameters=PARAMETER_DESCRIPTIONS,
    methods=describe_methods,
    check=check_model,
    conventions=(
        "Slopes are positive: rho goes as r^-slope, with r^2 = x^2 + (y / p)^2 + (z / q)^2.",
        "Distances are from the Sun. Their errors are Gaussian in the modulus, and the selection acts on the "
        "observed distance.",
    ),
    placeholders=(("distmod_error", 0.0),),
    alternatives=(("distance", "distmod"),),
    prepare=prepare_problem,
    from_runs=build_dataset,
    simulate=simulate_catalogue,
)


@hookimpl
def astroinfer_models() -> list[Model]:
    """Declare the halo model."""
    return [MODEL]


@hookimpl
def astroinfer_cases() -> list[Case]:
    """List the bundled cases."""
    return CASES


@hookimpl
def astroinfer_priors(problem: Problem) -> list[Parameter]:
    """Declare the parameters that the options require."""
    return declare_parameters(problem)


@hookimpl
def astroinfer_likelihood(problem: Problem) -> Likelihood:
    """Build the selection-normalised likelihood."""
    return build_likelihood(problem)


@hookimpl
def astroinfer_design(problem: Problem) -> Design:
    """Provide the design of new survey fields."""
    return build_design(problem)


@hookimpl
def astroinfer_structure(problem: Problem) -> Structure:
    """Provide the derived quantities, a note on the frame, and the parameter that may form a funnel."""
    frame_note = (
        "The frame is astropy's Galactocentric (version 4.0), with the Sun {r_sun:g} kpc from the centre, "
        "towards -x, and {z_sun:g} kpc above the plane. The density is constant inside r = {r_inner:g} kpc."
    )
    funnel_parameter = {"broken": "r_break", "cored": "r_core"}.get(problem.options["density"], "r_q")
    return Structure(
        derive=derive_outer_break, notes=[frame_note.format(**problem.options)], funnel=funnel_parameter
    )


@hookimpl
def astroinfer_plots(problem: Problem, run: Run) -> Mapping[str, Any]:
    """Plot a finished fit."""
    return create_figures(problem, run)
