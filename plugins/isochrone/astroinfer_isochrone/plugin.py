"""The plugin's hook implementations and model declarations."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from astroinfer.sdk import (
    Case,
    Design,
    InferenceResult,
    InputError,
    Kernel,
    Likelihood,
    Model,
    Option,
    Parameter,
    Problem,
    Run,
    SkyMap,
    Structure,
    hookimpl,
    real_number,
    yes_or_no,
)
from astroinfer_isochrone import design, plots
from astroinfer_isochrone.cluster_simulation import simulate_cluster
from astroinfer_isochrone.cluster_summaries import add_members
from astroinfer_isochrone.core_sampler_results import convert_result
from astroinfer_isochrone.inference import catalogue_fit, cluster_fit
from astroinfer_isochrone.methods import describe_methods
from astroinfer_isochrone.model import cluster, columns, grid_files, noise, priors, star_likelihood
from astroinfer_isochrone.model.bands import R_V
from astroinfer_isochrone.model.catalogue_conventions import select_bands
from astroinfer_isochrone.model.dust import compute_default_ebv_error
from astroinfer_isochrone.model.dust_maps import read_dust_map
from astroinfer_isochrone.model.transforms import build_transforms
from astroinfer_isochrone.model_check import check_cluster, check_stars
from astroinfer_isochrone.star_simulation import simulate_catalogue

CASES = Path(__file__).parent / "cases"
_MAX_PARALLAX_OFFSET = 2.0  # mas; a larger value is probably in µas


def _parse_floor(value: Any) -> float:
    if not 0 <= real_number(value) <= 1:
        raise ValueError("from 0 to 1 mag")
    return float(value)


def _parse_parallax_offset(value: Any) -> str | float:
    if str(value).strip().lower() == "auto":
        return "auto"
    with suppress(ValueError):
        if abs(real_number(value)) <= _MAX_PARALLAX_OFFSET:
            return float(value)
    raise ValueError(f"auto, or the measured less the true parallax in mas, within ±{_MAX_PARALLAX_OFFSET:g}")


def _parse_dust(value: Any) -> Any:
    keyword = value.strip().lower() if isinstance(value, str) else ""
    return {"auto": None, "none": "none"}.get(keyword, value)


def _prepare_stars(problem: Problem) -> Problem:
    """Prepare the columns. A dust map is evaluated once, here, so that the run stores its values."""
    problem = columns.prepare_columns(problem)
    table, notes, dust = dict(problem.data.columns), problem.data.notes, problem.options["dust"]
    if "ebv_prior" in table:
        default_error = compute_default_ebv_error(table["ebv_prior"])
        if "ebv_prior_error" not in table:
            notes += ("ebv_prior has no errors: 20% and 0.01 mag, in quadrature, are assumed.",)
        error = table.get("ebv_prior_error", default_error)
        table["ebv_prior_error"] = np.maximum(np.where(np.isnan(error), default_error, error), 1e-4)
    if dust not in (None, "none") and "ebv_map" not in table:
        if "l" not in table:
            raise InputError("A dust map needs the stars' positions. Add columns ra and dec, or l and b.")
        dust_map = dust if callable(dust) else SkyMap.read(dust)
        map_columns, map_notes = read_dust_map(dust_map, table["l"], table["b"])
        table, notes = table | map_columns, (*notes, *map_notes)
        if outside_count := int(np.isnan(table["ebv_map"]).all(axis=1).sum()):
            notes += (
                f"{outside_count:,} stars lie outside the dust map, and keep the default prior on ebv.",
            )
        dust = (
            getattr(dust, "__name__", type(dust).__name__)
            if callable(dust)
            else str(getattr(dust, "path", dust))
        )
    data = replace(problem.data, columns=table, notes=notes)
    return replace(problem, data=data, options={**problem.options, "dust": dust})


_OPTIONS = (
    Option(
        "floor",
        _parse_floor,
        noise.DEFAULT_FLOOR,
        "the models' error in a band, in mag; it scales all floors; 0 for none",
    ),
    Option(
        "use", columns.parse_channel_list, None, "the measurements to fit, such as teff,2mass_ks; default all"
    ),
    Option(
        "grid",
        grid_files.parse_grid_option,
        "mist",
        "or your files or directory of MIST, PARSEC, BaSTI or Dartmouth",
    ),
    Option(
        "parallax_offset", _parse_parallax_offset, "auto", "Gaia's zero point; or measured less true, in mas"
    ),
)
_EXAMPLE_ERRORS = {"gaia_g": 0.003, "gaia_bp": 0.005, "gaia_rp": 0.005, "2mass_j": 0.025, "2mass_h": 0.025}
_EXAMPLE_ERRORS |= {"2mass_ks": 0.025, "parallax": 0.03}
_PLACEHOLDERS = tuple(pair for n, x in _EXAMPLE_ERRORS.items() for pair in ((n, 10.0), (f"{n}_error", x)))
_CONVENTIONS = (
    f"Mass and [Fe/H] are the initial ones. A_V = {R_V} ebv, with the law of Cardelli et al. (1989). SDSS "
    "and Pan-STARRS magnitudes are AB, and the others Vega.",
)
ISOCHRONE = Model(
    name="isochrone",
    summary="The age, mass, distance and reddening of a star, or of each in a catalogue",
    roles=columns.STAR_ROLES,
    catalogue=True,
    options=(
        *_OPTIONS,
        Option("binaries", yes_or_no, True, "whether each star may have an unresolved companion"),
        Option(
            "dust", _parse_dust, None, "the prior on ebv: auto, none, a map's run or FITS file, or a callable"
        ),
    ),
    parameters=priors.PARAMETER_DESCRIPTIONS,
    candidates=design.ROLES,
    select_columns=select_bands,
    methods=describe_methods,
    conventions=(*_CONVENTIONS, "For a binary, the parameters are those of the primary."),
    placeholders=(*_PLACEHOLDERS, ("l", 90.0), ("b", 30.0)),
    prepare=_prepare_stars,
    check=check_stars,
)


def _prepare_cluster(problem: Problem) -> Problem:
    cluster.validate_table(problem := columns.prepare_columns(problem))
    return problem


CLUSTER = Model(
    name="cluster",
    summary="A star cluster's age, metallicity, distance and reddening, with binaries and memberships",
    roles=columns.ROLES,
    options=(*_OPTIONS, Option("cool_stars", yes_or_no, False, "whether dwarfs below 4,500 K count too")),
    parameters=cluster.PARAMETER_DESCRIPTIONS,
    candidates=design.ROLES,
    select_columns=select_bands,
    methods=describe_methods,
    conventions=(*_CONVENTIONS, "The stars may be selected by magnitude in any way, but not by colour."),
    placeholders=(*_PLACEHOLDERS[:6], *_PLACEHOLDERS[-2:]),
    prepare=_prepare_cluster,
    check=check_cluster,
)


@hookimpl
def astroinfer_models() -> list[Model]:
    return [ISOCHRONE, CLUSTER]


@hookimpl
def astroinfer_priors(problem: Problem) -> list[Parameter]:
    if problem.model is CLUSTER:
        return cluster.declare_parameters(problem)
    return priors.declare_parameters(problem, grid_files.load_grid(problem.options["grid"]))


@hookimpl
def astroinfer_likelihood(problem: Problem) -> Likelihood | None:
    if problem.model is CLUSTER:
        return cluster.build_likelihood(problem)
    return star_likelihood.build_likelihood(problem) if len(problem.data) == 1 else None


@hookimpl
def astroinfer_structure(problem: Problem, parameters: Sequence[Parameter]) -> Structure:
    if problem.model is not CLUSTER:
        return Structure(
            search=partial(catalogue_fit.search_modes, problem),
            simulate=partial(simulate_catalogue, problem, parameters),
        )
    return Structure(
        build_transforms(parameters),
        search=partial(cluster_fit.search_modes, problem),
        simulate=partial(simulate_cluster, problem, parameters),
    )


@hookimpl
def astroinfer_kernel(problem: Problem, parameters: Sequence[Parameter]) -> Kernel:
    if problem.model is CLUSTER:
        return cluster_fit.ClusterKernel(problem, parameters)
    return catalogue_fit.CatalogueKernel(problem, parameters)


@hookimpl
def astroinfer_results(
    problem: Problem, result: InferenceResult, rng: np.random.Generator
) -> InferenceResult | None:
    if problem.model is CLUSTER:
        return add_members(problem, result, rng)
    return convert_result(problem, result, rng) if result.posterior else None


@hookimpl
def astroinfer_plots(problem: Problem, run: Run) -> Mapping[str, Any]:
    return (plots.plot_cluster if problem.model is CLUSTER else plots.plot_stars)(problem, run)


@hookimpl
def astroinfer_design(problem: Problem) -> Design:
    return design.build_design(problem)


@hookimpl
def astroinfer_cases() -> list[Case]:
    cases = {
        "sun": ("isochrone", "The Sun as a star at 10 pc, from its spectrum and magnitudes"),
        "kepler": ("isochrone", "2,236 Kepler dwarfs and giants, with asteroseismic gravities"),
        "ruprecht147": ("cluster", "The nearest old open cluster, with its turn-off and giants"),
        "pleiades": ("cluster", "A young cluster in a table that has no turn-off"),
    }
    return [
        Case(name, model, summary, tuple(CASES.glob(f"{name}.csv*")), CASES / f"{name}.toml")
        for name, (model, summary) in cases.items()
    ]
