"""Validation of a catalogue, and selection of the stars inside the survey."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from astroinfer.sdk import (
    DISTANCE_ROLES,
    ICRS_TO_GALACTIC,
    POSITION,
    Dataset,
    InputError,
    Problem,
    Role,
    galactic,
    kpc_of,
    modulus_of,
    sky_angles,
    unit_vectors,
)
from astroinfer_halo.model.selection_function import ANY_MAGNITUDE, Survey
from astroinfer_halo.model.tracer_selection import (
    build_population_selection,
    compute_mean_selection,
    resolve_extinction_coefficient,
    uses_photometry,
)
from astroinfer_halo.model.volume_quadrature import build_sky_quadrature
from astroinfer_halo.options import MAX_DISTANCE_KPC

LOG_DISTANCE_PER_MAGNITUDE = math.log(10) / 5
MAX_LOG_DISTANCE_ERROR = 0.5
MAX_STARS = 5_000_000
_MISSING_PHOTOMETRY = (-9999.0, -999.0, -99.0, 99.0, 99.99, 99.999)
# A distance needs no unit, since a wrong one puts the stars outside the selection, which is detected. An
# error of 0 counts as missing.
ROLES = (
    *POSITION,
    *(
        replace(
            role,
            error_optional=True,
            suspect=None,
            needs_unit=False,
            missing=(*role.missing, 0.0),
            description=text,
        )
        for role, text in zip(
            DISTANCE_ROLES[1:], ("free of extinction; or give distance", "from the Sun"), strict=True
        )
    ),
    *(
        Role(
            name,
            aliases,
            unit="mag",
            required=False,
            blank="keep",
            missing=_MISSING_PHOTOMETRY,
            tolerant=True,
            description=text,
        )
        for name, aliases, text in (
            (
                "magnitude",
                ("apparent_magnitude", "app_mag", "mag", "phot_g_mean_mag"),
                "apparent, as observed, in the band of the fields' limits",
            ),
            ("colour", ("color",), "the one on which targets were selected"),
        )
    ),
)


def select_stars(problem: Problem) -> Problem:
    """Validate the catalogue and keep the stars inside the selection.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.

    Returns
    -------
    Problem
        The problem with the columns ``l`` and ``b`` (deg), and ``distmod`` and ``distmod_error`` (mag);
        and ``magnitude`` and ``colour`` where the selection uses them.
    """
    data, options = problem.data, dict(problem.options)
    survey = _build_geometry(options)
    if not data.sources:  # rows to be simulated
        options["extinction_coefficient"] = resolve_extinction_coefficient(
            options, np.zeros((0, 3)), np.zeros(0), None
        )[0]
        errors = np.full(len(data), (options["distance_error"] or 0.0) / LOG_DISTANCE_PER_MAGNITUDE)
        return replace(problem, data=replace(data, columns={"distmod_error": errors}), options=options)
    source, notes = ", ".join(data.sources), list(data.notes)
    if len(data) > MAX_STARS:
        raise InputError(
            f"{source} has more than {MAX_STARS:,} stars, which is the limit. Use a random subset."
        )
    if (position := galactic(data.columns)) is None:
        raise InputError(
            f"{source}: no positions were found. Add ra and dec, or l and b; or use --column ra=NAME."
        )
    moduli, errors = _extract_moduli(data, notes)
    photometry = _extract_photometry(data, options, survey, notes)
    is_finite = np.isfinite(position[0] + moduli + sum(photometry.values()))
    directions, finite_moduli = unit_vectors(*position)[is_finite], moduli[is_finite].clip(-50, 50)
    finite_photometry = {name: column[is_finite] for name, column in photometry.items()}
    if uses_photometry(options):
        is_covered = survey.compute_selection(directions, kpc_of(finite_moduli)) > 0
        magnitudes = finite_photometry["magnitude"][is_covered] if photometry else None
        options["extinction_coefficient"], dust_notes = resolve_extinction_coefficient(
            options, directions[is_covered], finite_moduli[is_covered], magnitudes
        )
        notes += dust_notes
    is_selected = is_finite.copy()
    is_selected[is_finite] = _test_selection(options, directions, finite_moduli, finite_photometry)
    for is_excluded, reason in (
        (~is_finite, f"with no position or {' or '.join(['distance', *photometry])}"),
        (is_finite & ~is_selected, "outside the selection"),
    ):
        if is_excluded.any():
            rows = ", ".join(map(str, np.flatnonzero(is_excluded)[:5] + 1)) + ", ..." * int(
                is_excluded.sum() > 5
            )
            notes.append(
                f"{is_excluded.sum():,} of the {len(data):,} stars are left out, {reason} (rows {rows})."
            )
    _check_ra_unit(data, survey)
    if 2 * (selected_count := int(is_selected.sum())) <= is_finite.sum():
        is_intended = options["subset"] or _is_explained_by_cuts(
            options, directions, finite_moduli, finite_photometry, selected_count
        )
        if not (is_selected.any() and is_intended):
            survey = survey if photometry else build_population_selection(options)[0]
            magnitudes = finite_photometry.get("magnitude")
            raise InputError(
                _describe_selection_mismatch(
                    source, survey, directions, finite_moduli, magnitudes, selected_count
                )
            )
    errors = _fill_missing_errors(errors[is_selected], problem.options["distance_error"], notes)
    check_distance_errors(errors)
    columns = {
        "l": position[0][is_selected],
        "b": position[1][is_selected],
        "distmod": moduli[is_selected],
        "distmod_error": errors,
    } | {name: column[is_selected] for name, column in photometry.items()}
    return replace(problem, data=replace(data, columns=columns, notes=tuple(notes)), options=options)


def _build_geometry(options: Mapping[str, Any]) -> Survey:
    """Build the survey for tracers of any absolute magnitude."""
    return Survey.from_options(options, ANY_MAGNITUDE if uses_photometry(options) else None)


def _extract_photometry(
    data: Dataset, options: Mapping[str, Any], survey: Survey, notes: list[str]
) -> dict[str, np.ndarray]:
    """Return the columns ``magnitude`` and ``colour`` that the selection uses; append to `notes`."""
    if not uses_photometry(options):
        return {}
    names = ("magnitude", "colour") if survey.colour_steps else ("magnitude",)
    if all(np.isfinite(data.columns.get(name, np.nan)).any() for name in names):
        notes.append("Each star has its own distance limits, from its magnitude.")
        return {name: data.columns[name] for name in names}
    if not options["luminosity_function"]:
        notes.append(
            "The stars have no magnitudes, and are assumed to be standard candles. If their luminosities "
            "differ, give --column magnitude=NAME or a luminosity_function."
        )
    return {}


def _test_selection(
    options: Mapping[str, Any],
    directions: np.ndarray,
    moduli: np.ndarray,
    photometry: Mapping[str, np.ndarray],
) -> np.ndarray:
    """Return whether each star has a positive probability of selection."""
    if not photometry:
        return compute_mean_selection(*build_population_selection(options), directions, kpc_of(moduli)) > 0
    colours = photometry.get("colour", np.zeros(len(moduli)))
    survey = _build_geometry(options)
    return survey.compute_selection(directions, kpc_of(moduli), None, photometry["magnitude"], colours) > 0


def check_distance_errors(errors: np.ndarray) -> None:
    """Raise an InputError for a negative distance error, or one above MAX_LOG_DISTANCE_ERROR.

    Parameters
    ----------
    errors
        Errors of the distance modulus in mag, shape (stars,).
    """
    if len(
        invalid_errors := errors[
            ~((errors >= 0) & (errors * LOG_DISTANCE_PER_MAGNITUDE <= MAX_LOG_DISTANCE_ERROR))
        ]
    ):
        raise InputError(
            f"{len(invalid_errors):,} distance errors are not from 0 to {MAX_LOG_DISTANCE_ERROR:.0%}, such "
            f"as {invalid_errors[0] * LOG_DISTANCE_PER_MAGNITUDE:.0%}. Check their column and unit, or give "
            "one fraction for all with --set distance_error=0.1."
        )


def _extract_moduli(data: Dataset, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return moduli and their errors in mag, merged from ``distance`` and ``distmod``."""
    columns, blank = data.columns, np.full(len(data), np.nan)
    estimates = {}
    if "distance" in columns:
        fraction = columns.get("distance_error", blank) / columns["distance"]
        estimates["distance"] = modulus_of(columns["distance"]), fraction / LOG_DISTANCE_PER_MAGNITUDE
    if "distmod" in columns:
        estimates["distmod"] = columns["distmod"], columns.get("distmod_error", blank)
    if not estimates:
        raise InputError(
            f"{', '.join(data.sources)}: no distances were found. Add a column distance or distmod, or name "
            f"one with --column distance=NAME."
        )
    (moduli, errors), *others = estimates.values()
    for other_moduli, other_errors in others:
        if np.any(np.abs(moduli - other_moduli) > 0.1):
            raise InputError(
                "The columns distance and distmod disagree. Choose one, as with --column distance=NAME."
            )
        moduli = np.where(np.isnan(moduli), other_moduli, moduli)
        errors = np.where(np.isnan(errors), other_errors, errors)
    return moduli, errors


def _fill_missing_errors(errors: np.ndarray, fractional_error: float | None, notes: list[str]) -> np.ndarray:
    """Return `errors` with NaN replaced, or `fractional_error` for every star; append to `notes`."""
    is_missing = np.isnan(errors)
    if fractional_error is not None:
        notes.append(f"Every distance is taken to have an error of {fractional_error:.1%}.")
        return np.full(len(errors), fractional_error / LOG_DISTANCE_PER_MAGNITUDE)
    if is_missing.all():
        notes.append(
            "The distances have no errors, and are taken as exact; --set distance_error=0.1 gives them some."
        )
        return np.zeros(len(errors))
    median_error = np.median(errors[~is_missing])
    if is_missing.any():
        notes.append(
            f"{is_missing.sum():,} stars have no distance error, and get the median, "
            f"{median_error * LOG_DISTANCE_PER_MAGNITUDE:.1%}."
        )
    return np.where(is_missing, median_error, errors)


def _is_explained_by_cuts(
    options: Mapping[str, Any],
    directions: np.ndarray,
    moduli: np.ndarray,
    photometry: Mapping[str, np.ndarray],
    selected_count: int,
) -> bool:
    """Test that a tenth of the stars remain, and half would without masks or latitude and radius cuts."""

    def remove_cuts(field: dict) -> dict:
        cone = field.get("cone", {})
        is_polar_cap = cone.get("frame") == "galactic" and abs(cone["lat"]) == 90
        uncut_field = {
            key: value for key, value in field.items() if key not in ("min_abs_b", "cone" * is_polar_cap)
        }
        return uncut_field | {"galactocentric": [0.0, MAX_DISTANCE_KPC / 2]}

    uncut_options = {**options, "fields": list(map(remove_cuts, options["fields"])), "masks": None}
    # A dust map need not cover the sky that the cuts exclude.
    inside = _test_selection(
        uncut_options | {"substructure": [], "dust": "none"}, directions, moduli, photometry
    )
    return bool(10 * selected_count >= len(moduli) and inside.mean() >= 0.5)


def _check_ra_unit(data: Dataset, survey: Survey) -> None:
    """Reject right ascensions that appear to be in hours, which may all fall in a field at the equinox."""
    ra = data.columns.get("ra", np.zeros(0))
    if np.sum(ra >= 0) >= 20 and np.nanmax(np.abs(ra)) <= 24:
        directions, areas, *_ = build_sky_quadrature(survey, 0)
        if areas @ (sky_angles(directions @ ICRS_TO_GALACTIC)[0] > 24) > areas.sum() / 2:
            raise InputError(
                "Every ra is below 24, though the fields lie mostly beyond. If it is in hours, give "
                "--unit ra=hourangle; otherwise the fields are larger than what was surveyed."
            )


def _describe_selection_mismatch(
    source: str,
    survey: Survey,
    directions: np.ndarray,
    moduli: np.ndarray,
    magnitudes: np.ndarray | None,
    selected_count: int,
) -> str:
    """Return the error message for a catalogue that lies mostly outside the selection."""
    if not len(moduli):
        return f"{source}: no star has both a position and a distance."
    outside_count = int(np.sum(~survey.compute_sky_completeness(directions).any(axis=0)))
    median_distance = kpc_of(np.median(moduli).clip(-50, 50))
    cause = (
        f"{outside_count:,} lie off the fields on the sky, so check each field's frame, and that ra is in "
        "degrees"
        if 2 * outside_count > len(moduli) - selected_count
        else f"Their median distance is {median_distance:.4g} kpc and their median magnitude "
        f"{np.median(magnitudes):.1f}, so check the limits, the band and the unit (--unit distance=pc)"
        if magnitudes is not None
        else f"Their median distance is {median_distance:.4g} kpc and the fields reach from "
        f"{survey.near:.3g} to {survey.far:.3g}, so check the limits and the unit (--unit distance=pc)"
    )
    subset_hint = (
        " If the fields are meant to select a small subset of the file, add --set subset=true."
        * bool(selected_count)
    )
    return (
        f"{source}: only {selected_count:,} of the {len(moduli):,} stars are inside the selection. "
        f"{cause}.{subset_hint}"
    )
