"""The plugin's model declaration, option parsers and hook implementations."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from astroinfer.sdk import (
    Case,
    Design,
    InferenceResult,
    Kernel,
    Likelihood,
    Model,
    ModelSelection,
    Option,
    Parameter,
    Problem,
    Role,
    Run,
    Structure,
    Variants,
    hookimpl,
    real_number,
    whole_number,
    yes_or_no,
)
from astroinfer_rv.design import build_design, declare_candidate_roles
from astroinfer_rv.eccentricity_case import ECCENTRICITY_CASE
from astroinfer_rv.inference.mode_search import search_modes
from astroinfer_rv.inference.planet_kernel import PlanetKernel
from astroinfer_rv.methods import describe_methods
from astroinfer_rv.model.dependent_priors import check_dependent_priors
from astroinfer_rv.model.derived import derive_parameters, parse_stellar_mass
from astroinfer_rv.model.ephemeris import convert_event_priors
from astroinfer_rv.model.indicators import INDICATOR_ROLES, parse_indicators
from astroinfer_rv.model.instruments import format_break_notes, parse_instrument_breaks
from astroinfer_rv.model.likelihood import build_likelihood, validate_data
from astroinfer_rv.model.noise import KERNEL_PARAMETERS
from astroinfer_rv.model.priors import (
    PARAMETER_DESCRIPTIONS,
    declare_parameters,
    drop_absent_planet_priors,
    fix_trend_with_priors,
    group_exchangeable_planets,
)
from astroinfer_rv.model.settings import MAX_PLANETS, format_epoch_note, get_epoch, get_planet_count
from astroinfer_rv.model.stability import NonCrossingConstraint
from astroinfer_rv.model.transforms import build_transforms
from astroinfer_rv.model.variants import list_planet_counts
from astroinfer_rv.model_check import check_model
from astroinfer_rv.plots import create_figures
from astroinfer_rv.results import complete_result

CASE_DIRECTORY = Path(__file__).parent / "cases"


def _parse_noise(value: Any) -> str:
    """Parse the option ``noise``."""
    if (name := str(value).strip().lower().replace("-", "")) not in KERNEL_PARAMETERS:
        raise ValueError("auto, white, sho or quasiperiodic")
    return name


def _parse_trend(value: Any) -> int | str:
    """Parse the option ``trend``: a polynomial order, or ``auto``."""
    try:
        return "auto" if str(value).strip().lower() == "auto" else whole_number(0, 2)(value)
    except ValueError as error:
        raise ValueError(f"auto, or {error}") from None


def _prepare_problem(problem: Problem) -> Problem:
    """Adapt the user's priors and options to each other, and to the data's time offset."""
    problem = check_dependent_priors(problem)
    return convert_event_priors(fix_trend_with_priors(drop_absent_planet_priors(problem)))


def _parse_planet_odds(value: Any) -> float:
    """Parse the option ``planet_odds``."""
    if not 0 < real_number(value) <= 1:
        raise ValueError("a number above 0 and at most 1")
    return float(value)


def _parse_planet_count(value: Any) -> int | str:
    """Parse the option ``planets``: a count, or ``auto``."""
    try:
        return "auto" if str(value).strip().lower() == "auto" else whole_number(0, MAX_PLANETS)(value)
    except ValueError as error:
        # The permanent over n planets stores 2ⁿ floats for each of about 3,000 draws.
        gigabytes = 2.0 ** min(int(value), 999) * 2.5e-5 if str(value).strip().isdecimal() else 0
        memory_hint = f": that many would need about {gigabytes:.2g} GB of memory" if gigabytes else ""
        raise ValueError(f"auto, or {error}{memory_hint}") from None


_ROLES = (
    Role(
        "time",
        (
            *(
                "bjd",
                "bjd_tdb",
                "hjd",
                "jd",
                "jdb",
                "rjd",
                "mjd",
                "t",
                "btjd",
                "bkjd",
                "bmjd",
                "hmjd",
                "fcjd",
            ),
            *("obj_date_bjd", "mjd_obs", "jd_obs", "julian_date", "date", "epoch", "date_obs", "obs_date"),
            *("datetime", "timestamp"),
        ),
        kind="time",
        unit="d",
    ),
    Role(
        "rv",
        (
            *("vrad", "mnvel", "vel", "rvel", "radial_velocity", "velocity", "v", "vhelio", "hrv"),
            *("spectro_ccf_rv", "rv_mlc_nzp", "cbc_rv", "ccf_rv", "value"),
        ),
        # SERVAL's velocities after the drift correction (RVC), and after the nightly zero point too (AVC).
        preferred_aliases=("avc", "rvc"),
        unit="m/s",
        measured=True,
        error_aliases=("svrad", "errvel", "error", "err", "sigma", "uncertainty", "unc"),
        suspect=(0.15, "km/s"),
        suspect_range=(10, 1000),  # a systemic velocity in km/s
    ),
    Role(
        "instrument",
        ("inst", "instr", "tel", "telescope", "spectrograph"),
        kind="label",
        required=False,
        per_file=True,
        header_keywords=("instrument", "instrume", "instrument_name", "spectrograph"),
        implied_labels=(("rv_mlc_nzp", "HARPS"), ("drvmlcnzp", "HARPS"), ("cbc_rv", "EXPRES")),
        description="without it, each file is one instrument, named by its header or after it",
    ),
)
MODEL = Model(
    name="rv",
    summary="Keplerian orbits from radial velocities, found without starting values",
    roles=(*_ROLES, *INDICATOR_ROLES),
    candidates=declare_candidate_roles(*_ROLES),
    options=(
        Option(
            "planets",
            _parse_planet_count,
            "auto",
            "how many planets to fit; auto compares counts by evidence",
        ),
        Option(
            "max_planets",
            whole_number(1, MAX_PLANETS),
            None,
            "the largest count that auto tries; by default it stops at a Bayes factor under 150",
        ),
        Option(
            "planet_odds",
            _parse_planet_odds,
            1 / 3,
            "auto's prior odds of each further planet; 1 is uniform over counts",
        ),
        Option(
            "trend",
            _parse_trend,
            "auto",
            "auto weighs a drift; 0 for none, 1 for a slope, 2 for curvature too",
        ),
        Option("epoch", real_number, None, "the time of the mean anomalies and the trend; default mid-data"),
        Option(
            "noise",
            _parse_noise,
            "auto",
            "auto weighs activity, systematics and outliers; white; or one Gaussian process, sho or "
            "quasiperiodic",
        ),
        Option(
            "stability", yes_or_no, True, "give crossing orbits no prior weight", value_before_added=False
        ),
        Option("signed_k", yes_or_no, False, "allow negative K for a planet with a known ephemeris"),
        Option(
            "instrument_breaks",
            parse_instrument_breaks,
            "auto",
            "auto splits instruments at known upgrades; times such as HARPS:2457170 add to those; or none",
            value_before_added="none",
        ),
        Option("indicators", parse_indicators, [], "activity columns to fit a linear term in, such as fwhm"),
        Option("outliers", yes_or_no, False, "Student's t in place of Gaussian noise"),
        Option(
            "stellar_mass", parse_stellar_mass, None, "in solar masses, such as 0.87+-0.01; adds msini and a"
        ),
        Option("time_offset", real_number, None, "what to add to the times to get Julian dates"),
        Option("target", Design.position, None, "the star's RA,DEC in degrees or sexagesimal, for plans"),
    ),
    parameters=PARAMETER_DESCRIPTIONS,
    methods=describe_methods,
    check=check_model,
    prepare=_prepare_problem,
    validate=validate_data,
    supports_dependent_priors=True,
    conventions=(
        "v = K [cos(f + omega) + e cos omega] + offset + slope (t - epoch) + curvature (t - epoch)^2, "
        "positive away from us. Jitter adds to the errors in quadrature.",
        "omega is the star's argument of periastron, as in RadVel; the planet's is omega + pi. "
        "t_conj is when the planet would transit, f + omega = pi/2.",
    ),
)


@hookimpl
def astroinfer_models() -> list[Model]:
    """Declare the radial-velocity model."""
    return [MODEL]


@hookimpl
def astroinfer_cases() -> list[Case]:
    """List the bundled cases."""
    cases = {
        "51peg": ("51 Peg b, a hot Jupiter: 256 Lick velocities", "51Peg.rv"),
        "hd164922": ("Two planets of HD 164922: three instruments over 19 years", "164922_fixed.txt"),
        "k2-24": (
            "The masses of K2-24's two transiting planets, from known ephemerides",
            "epic203771098.csv",
        ),
        "hd106252": (
            "The eccentric giant of HD 106252: four files from four spectrographs",
            "HD106252_*.txt",
        ),
        "k2-131": ("The mass of a transiting planet, with stellar activity", "k2-131.txt"),
        "corot7": ("Two planets of the active star CoRoT-7, one of them transiting", "corot7.txt"),
        "loredo": ("A simulated orbit after Loredo (2004), for plans and campaigns", "loredo.csv"),
    }
    return [
        Case(name, "rv", summary, tuple(sorted(CASE_DIRECTORY.glob(files))), CASE_DIRECTORY / f"{name}.toml")
        for name, (summary, files) in cases.items()
    ] + [ECCENTRICITY_CASE]


@hookimpl
def astroinfer_priors(problem: Problem) -> list[Parameter]:
    """Declare the parameters and their default priors."""
    return declare_parameters(problem)


@hookimpl
def astroinfer_likelihood(problem: Problem) -> Likelihood:
    """Build the likelihood of the velocities."""
    return build_likelihood(problem)


@hookimpl
def astroinfer_design(problem: Problem) -> Design:
    """Provide the observation design."""
    return build_design(problem)


@hookimpl
def astroinfer_structure(problem: Problem, parameters: Sequence[Parameter]) -> Structure:
    """Provide the transforms, the mode search and the derived quantities."""
    planet_count, epoch = get_planet_count(problem), get_epoch(problem)
    groups = group_exchangeable_planets(parameters, planet_count)
    constraints = [NonCrossingConstraint(planet_count)] * (problem.options["stability"] and planet_count > 1)
    return Structure(
        charts=[*build_transforms(parameters, range(planet_count)), *constraints],
        search=partial(search_modes, problem.data, groups),
        derive=partial(derive_parameters, problem, parameters, groups),
        details={"epoch": epoch},
        notes=[*format_break_notes(problem), format_epoch_note(problem)],
    )


@hookimpl
def astroinfer_variants(problem: Problem, parameters: Sequence[Parameter]) -> Variants | None:
    """List the planet counts."""
    return list_planet_counts(problem, parameters)


@hookimpl
def astroinfer_kernel(problem: Problem, parameters: Sequence[Parameter]) -> Kernel:
    """Provide the SMC kernel."""
    return PlanetKernel(problem, parameters)


@hookimpl
def astroinfer_results(
    problem: Problem, result: InferenceResult, selection: ModelSelection
) -> InferenceResult:
    """Add the signals, the noise models, the stability and the detection limits."""
    return complete_result(problem, result, selection)


@hookimpl
def astroinfer_plots(problem: Problem, run: Run) -> Mapping[str, Any]:
    """Plot a finished fit."""
    return create_figures(problem, run)
