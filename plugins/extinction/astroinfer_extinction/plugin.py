"""The plugin's model declaration, option parsers and hook implementations."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from astroinfer.sdk import (
    DISTANCE_NAMES,
    DISTANCE_ROLES,
    POSITION,
    BlockDensity,
    Case,
    Design,
    InferenceResult,
    Kernel,
    Likelihood,
    Model,
    ModeSearchResult,
    Option,
    Parameter,
    Posterior,
    Problem,
    Role,
    Run,
    Structure,
    Variants,
    hookimpl,
    real_number,
    whole_number,
)
from astroinfer_extinction.case_studies import list_cases
from astroinfer_extinction.design import CANDIDATE_ROLES, build_design, build_map_design
from astroinfer_extinction.inference.map_kernel import MapKernel
from astroinfer_extinction.inference.mode_search import find_modes
from astroinfer_extinction.inference.sightline_kernel import SightlineKernel
from astroinfer_extinction.isochrone_runs import build_dataset
from astroinfer_extinction.methods import describe_methods
from astroinfer_extinction.model.likelihood import build_likelihood
from astroinfer_extinction.model.preparation import prepare_problem
from astroinfer_extinction.model.priors import (
    PARAMETER_DESCRIPTIONS,
    compute_log_order_normaliser,
    declare_map_parameters,
    declare_parameters,
    derive_parameters,
)
from astroinfer_extinction.model.stars import check_edges_cover_stars
from astroinfer_extinction.model.transforms import build_transforms
from astroinfer_extinction.model.variants import list_variants
from astroinfer_extinction.model_check import check_model, replicate_reddenings
from astroinfer_extinction.plots import create_figures
from astroinfer_extinction.results import add_results
from astroinfer_extinction.simulation import simulate_sightline

MAX_CLOUDS, MAX_CELLS = 6, 128
_MISSING_VALUES = (-99.0, -999.0, -9999.0, 99.0, 99.9, 99.99)
PROFILES = ("monotone", "saturating", "clouds")


def _parse_profile(value: Any) -> str:
    """Parse the option ``profile``."""
    if str(value).strip().lower() not in PROFILES:
        raise ValueError("monotone, saturating or clouds")
    return str(value).strip().lower()


def _parse_magnitude_limit(value: Any) -> float | str:
    """Parse the option ``magnitude_limit``: a magnitude, ``auto`` or ``none``."""
    try:
        return text if (text := str(value).strip().lower()) in ("auto", "none") else real_number(value)
    except ValueError:
        raise ValueError("auto, none, or an apparent magnitude") from None


def _parse_count(value: Any) -> int | str:
    """Parse the option ``clouds`` or ``steps``: a count, or ``auto``."""
    try:
        return "auto" if str(value).strip().lower() == "auto" else whole_number(0, MAX_CLOUDS)(value)
    except ValueError as error:
        raise ValueError(f"auto, or {error}") from None


def _parse_edges(value: Any) -> list[float]:
    """Parse the option ``edges``: two limits, or every cell edge, in pc."""
    try:
        tokens = value.strip("[]()").split(",") if isinstance(value, str) else list(value)
        edges = [real_number(token) for token in tokens]
        if (len(edges) == 2 or 4 < len(edges) <= MAX_CELLS + 1) and np.all(np.diff([0, *edges]) > 0):
            return edges
    except TypeError, ValueError:
        pass
    raise ValueError(
        f"increasing distances in pc: the two ends, such as 50,3000, or 5 to {MAX_CELLS + 1} edges"
    )


def _make_range_parser(low: float, high: float) -> Callable[[Any], float]:
    """Return a parser for a number from `low` to `high`."""

    def parse(value: Any) -> float:
        if not low <= real_number(value) <= high:
            raise ValueError(f"a number from {low:g} to {high:g}")
        return float(value)

    return parse


def _parse_nside(value: Any) -> int:
    """Parse the option ``nside``: a power of two."""
    if str(value).strip() not in [str(2**exponent) for exponent in range(17)]:
        raise ValueError("a power of two, such as 64")
    return int(value)


def _make_reddening_role(name: str, *aliases: str) -> Role:
    """Return the role of a reddening column."""
    description = "negative values are ordinary data"
    return Role(
        name,
        aliases,
        "number",
        "mag",
        False,
        True,
        blank="keep",
        missing=_MISSING_VALUES,
        description=description,
    )


def _make_correlation_role(
    name: str, distance_names: Sequence[str], description: str, *extra_aliases: str
) -> Role:
    """Return the role of an error-correlation column, with its aliases."""
    aliases = [
        f"{distance_name}_{reddening_name}_{suffix}"
        for distance_name in distance_names
        for reddening_name in ("ebv", "av")
        for suffix in ("correlation", "corr")
    ]
    return Role(name, (*extra_aliases, *aliases), required=False, blank="keep", description=description)


MODEL = Model(
    name="extinction",
    summary="Reddening against distance: a profile, the distances of clouds, or a 3D map",
    roles=(
        *DISTANCE_ROLES,
        _make_reddening_role("ebv", "e_bv", "reddening", "color_excess", "colour_excess"),
        _make_reddening_role("av", "a0", "extinction"),
        _make_correlation_role(
            "correlation",
            ("distmod", "distance"),
            "of the errors of distance and reddening",
            "corr",
            "rho",
        ),
        _make_correlation_role(
            "parallax_correlation", ("parallax",), "of the errors of parallax and reddening"
        ),
        Role(
            "magnitude",
            ("phot_g_mean_mag", "gaia_g", "gmag", "g_mag", "apparent_magnitude", "mag"),
            unit="mag",
            required=False,
            blank="keep",
            missing=_MISSING_VALUES,
            description="apparent, as observed, in the band that limits the catalogue",
        ),
        *POSITION,
    ),
    alternatives=(DISTANCE_NAMES, ("ebv", "av")),
    candidates=CANDIDATE_ROLES,
    options=(
        Option("profile", _parse_profile, None, "monotone (the default), saturating or clouds"),
        Option(
            "clouds",
            _parse_count,
            None,
            "number of clouds, or auto (the default) to choose by evidence",
        ),
        Option("max_clouds", whole_number(1, MAX_CLOUDS), 4, "the largest count that auto tries"),
        Option(
            "steps", _parse_count, None, "number of sharp steps in a monotone profile, or auto (the default)"
        ),
        Option(
            "magnitude_limit",
            _parse_magnitude_limit,
            "auto",
            "the magnitude at which half of the stars are seen; auto fits it, and none ignores it",
        ),
        Option(
            "magnitude_softness",
            _make_range_parser(0, 3),
            None,
            "the scale of that logistic limit, in mag; by default fitted",
        ),
        Option(
            "band_ratio",
            _make_range_parser(0.01, 10),
            None,
            "the extinction in the band of magnitude, over E(B-V); by default 2.7, as for Gaia G",
        ),
        Option("r_v", _make_range_parser(1, 10), 3.1, "A_V / E(B-V)"),
        Option(
            "edges",
            _parse_edges,
            None,
            "of the cells of distance, in pc, or only the two ends; by default from the data",
        ),
        Option("nside", _parse_nside, None, "make a 3D map, with a sightline for each HEALPix pixel"),
        Option(
            "sharing",
            _make_range_parser(0, 0.99),
            None,
            "a map's correlation between neighbours; by default fitted",
        ),
    ),
    parameters=PARAMETER_DESCRIPTIONS,
    methods=describe_methods,
    check=check_model,
    replicate=replicate_reddenings,
    conventions=(
        "Reddening is E(B-V) in magnitudes, and A_V = r_v E(B-V). Distances are from the Sun.",
        "Errors are Gaussian in parallax or in modulus; a distance's error counts as a fraction of it. "
        "An outlier's measured reddening is independent of its true one.",
    ),
    placeholders=(("distmod", 9.0), ("distmod_error", 0.2), ("ebv", 0.2), ("ebv_error", 0.05)),
    prepare=prepare_problem,
    from_runs=build_dataset,
)


@hookimpl
def astroinfer_models() -> list[Model]:
    """Declare the extinction model."""
    return [MODEL]


@hookimpl
def astroinfer_cases() -> list[Case]:
    """List the bundled cases."""
    return list_cases()


@hookimpl
def astroinfer_priors(problem: Problem) -> list[Parameter]:
    """Declare the parameters of a sightline or a map."""
    return declare_map_parameters(problem) if problem.options["nside"] else declare_parameters(problem)


@hookimpl
def astroinfer_likelihood(problem: Problem) -> Likelihood | None:
    """Build the likelihood of one sightline. A map has none."""
    return None if problem.options["nside"] else build_likelihood(problem)


@hookimpl
def astroinfer_variants(problem: Problem) -> Variants | None:
    """List the counts of clouds or of steps."""
    return list_variants(problem)


@hookimpl
def astroinfer_kernel(problem: Problem, parameters: Sequence[Parameter]) -> Kernel:
    """Provide the HMC kernel."""
    return MapKernel(problem) if problem.options["nside"] else SightlineKernel(problem, parameters)


@hookimpl
def astroinfer_results(
    problem: Problem, result: InferenceResult, rng: np.random.Generator
) -> InferenceResult:
    """Add the profile band and the table of stars."""
    return add_results(problem, result, rng)


@hookimpl
def astroinfer_structure(problem: Problem, parameters: Sequence[Parameter]) -> Structure:
    """Provide the reparameterisation, the mode search and the derived quantities."""

    def search_modes(posterior: Posterior, rng: np.random.Generator) -> ModeSearchResult:
        check_edges_cover_stars(problem)
        modes = find_modes(problem, BlockDensity(posterior, np.ones(posterior.size, bool), np.float64))
        return ModeSearchResult(tuple(modes), log_copies=compute_log_order_normaliser(parameters))

    return Structure(
        build_transforms(parameters),
        search=search_modes,
        derive=lambda draws, rng: derive_parameters(problem, parameters, draws),
        simulate=partial(simulate_sightline, problem, parameters),
    )


@hookimpl
def astroinfer_design(problem: Problem) -> Design:
    """Provide the observation design."""
    return build_map_design(problem) if problem.options["nside"] else build_design(problem)


@hookimpl
def astroinfer_plots(problem: Problem, run: Run) -> Mapping[str, Any]:
    """Plot a finished fit."""
    return create_figures(run)
