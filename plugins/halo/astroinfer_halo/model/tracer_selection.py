"""The survey and the tracers of one fit, and the extinction coefficient that its catalogue implies."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from astroinfer.sdk import InputError, Problem, kpc_of, modulus_of, unit_vectors
from astroinfer_halo.model.photometry import Dust, Tracers
from astroinfer_halo.model.selection_function import ANY_MAGNITUDE, Survey

_RANGE_STEP = 0.5  # mag; ranges are rounded outwards, so that similar catalogues share their quadrature
_MIN_EVIDENCE_COUNT = 20
# Relative bias of the fitted coefficient per mag² of spread, since dust removes the fainter tracers.
_SELECTION_BIAS = 0.3


def uses_photometry(options: Mapping[str, Any]) -> bool:
    """Return whether any field of the parsed `options` selects on magnitude or colour."""
    return any(
        "magnitude" in field or "colour" in field or _get_completeness_keys(field) & {"value", "query"}
        for field in options["fields"] or ()
    )


def _get_completeness_keys(field: Mapping[str, Any]) -> set[str]:
    return set(field["completeness"]) if isinstance(field.get("completeness"), dict) else set()


def build_selection(problem: Problem) -> tuple[Survey, Tracers | None]:
    """Build the survey and the tracers of a prepared problem.

    Parameters
    ----------
    problem
        The data and options.

    Returns
    -------
    survey : Survey
        The selection function.
    tracers : Tracers or None
        None if the selection is a function of position alone, as for standard candles with no dust.
    """
    options, columns = problem.options, problem.data.columns
    if "magnitude" not in columns or not uses_photometry(options):
        return build_population_selection(options)
    if np.isnan(columns["magnitude"] + columns.get("colour", 0)).any():
        raise InputError("Some stars have no magnitude or colour. Give every table the same columns.")
    extinctions = Survey.from_options(options, ANY_MAGNITUDE).compute_extinction(
        unit_vectors(columns["l"], columns["b"])
    )
    magnitudes = columns["magnitude"] - columns["distmod"] - extinctions
    tracers = Tracers(magnitudes, columns.get("colour", np.zeros(len(magnitudes))))
    return Survey.from_options(options, _round_range(magnitudes)), tracers


def build_population_selection(options: Mapping[str, Any]) -> tuple[Survey, Tracers | None]:
    """Return the result of `build_selection` for a catalogue that has no magnitudes."""
    if not uses_photometry(options):
        return Survey.from_options(options), None
    if Survey.from_options(options, ANY_MAGNITUDE).colour_steps:
        raise InputError(
            "The fields select on colour, so each star needs a magnitude and a colour. Add those columns, or "
            "name them with --column magnitude=NAME --column colour=NAME; to simulate, give --like."
        )
    function = options["luminosity_function"]
    if not function and options["absolute_magnitude"] is None:
        raise InputError(
            "The fields use magnitudes, so give each star's with --column magnitude=NAME, or set the "
            "tracers' absolute_magnitude or luminosity_function."
        )
    has_dust = options["dust"] != "none" and options["extinction_coefficient"]
    has_tables = any(_get_completeness_keys(field) & {"query"} for field in options["fields"])
    if not (function or has_dust or has_tables):
        return Survey.from_options(options), None
    tracers = Tracers.from_luminosity_function(function or {"mean": options["absolute_magnitude"], "sd": 0})
    return Survey.from_options(options, _round_range(tracers.absolute_magnitudes)), tracers


def _round_range(magnitudes: np.ndarray) -> tuple[float, float]:
    low, high = float(magnitudes.min()), float(magnitudes.max())
    step = _RANGE_STEP if high - low > 4 * _RANGE_STEP else _RANGE_STEP / 16
    return step * math.floor(low / step), step * math.ceil(high / step)


def compute_mean_selection(
    survey: Survey, tracers: Tracers | None, directions: np.ndarray, distances: np.ndarray
) -> np.ndarray:
    """Evaluate S for each conditional tracer, or else average it over the luminosity function.

    Parameters
    ----------
    survey, tracers
        As from `build_selection`.
    directions, distances
        Galactic unit vectors, shape (n, 3), and observed distances in kpc, shape (n,).

    Returns
    -------
    np.ndarray
        Probabilities, shape (n,).
    """
    if tracers is None:
        return survey.compute_selection(directions, distances)
    sky_completeness, moduli = survey.compute_sky_completeness(directions), modulus_of(distances)
    is_covered = sky_completeness.any(axis=0)
    moduli[is_covered] += survey.compute_extinction(directions[is_covered])
    if tracers.weights is None:
        magnitudes = moduli + tracers.absolute_magnitudes
        return survey.compute_selection(directions, distances, sky_completeness, magnitudes, tracers.colours)
    selection, colours = np.zeros(len(distances)), np.zeros(len(distances))
    for magnitude, weight in zip(tracers.absolute_magnitudes, tracers.weights, strict=True):
        selection += weight * survey.compute_selection(
            directions, distances, sky_completeness, moduli + magnitude, colours
        )
    return selection


def resolve_extinction_coefficient(
    options: Mapping[str, Any], directions: np.ndarray, moduli: np.ndarray, magnitudes: np.ndarray | None
) -> tuple[float | None, list[str]]:
    """Choose the extinction per unit of the dust map: the default, unless the catalogue contradicts it.

    Parameters
    ----------
    options
        The parsed options.
    directions
        Galactic unit vectors of the stars in the footprint, shape (n, 3).
    moduli, magnitudes
        Their distance moduli and, if known, apparent magnitudes, shape (n,).

    Returns
    -------
    coefficient : float or None
        The value of the option ``extinction_coefficient``; None if dust does not affect the selection.
    notes : list of str
        What was assumed or found.
    """
    coefficient, dust = options["extinction_coefficient"], None
    if not uses_photometry(options) or not (dust := Dust.from_option(options["dust"])):
        return coefficient, []
    reason = ""
    if coefficient is None:
        coefficient, reason = dust.coefficient, " That factor is assumed, for Gaia's G"
        has_evidence = len(moduli) >= _MIN_EVIDENCE_COUNT
        if has_evidence and magnitudes is not None:
            estimate, error = _fit_coefficient(dust.query_map(directions), magnitudes - moduli, coefficient)
            if abs(estimate - coefficient) > 3 * error:
                coefficient = round(float(np.clip(estimate, 0, 20)), 3)
                reason = " That factor is fitted to the stars' magnitudes"
        elif (
            has_evidence
            and options["dust"] == "auto"
            and _are_limits_dereddened(options, dust, directions, moduli)
        ):
            return 0.0, ["The stars fill the magnitude limits as if there were no dust, so none is applied."]
        reason += "; extinction_coefficient sets it, and dust=none is for dereddened magnitudes."
    source = "the bundled map of E(B-V)" if dust.map is None else f"the map, in {dust.map.frame} coordinates"
    return coefficient, [f"Dust dims the magnitudes by {coefficient:.3g} times {source}.{reason}"]


def _fit_coefficient(reddenings: np.ndarray, offsets: np.ndarray, default: float) -> tuple[float, float]:
    """Regress `offsets`, M + A in mag, on `reddenings`; return the slope and its total error."""
    # Exclude the highest values, where a map is least reliable and would have the most leverage.
    is_used = reddenings <= np.quantile(reddenings, 0.95)
    centred, offsets = reddenings[is_used] - reddenings[is_used].mean(), offsets[is_used]
    if (sum_of_squares := centred @ centred) < 1e-12:
        return default, math.inf
    slope = centred @ offsets / sum_of_squares
    residuals = offsets - offsets.mean() - slope * centred
    # The sandwich estimate of the variance allows for a map whose errors grow with its values.
    variance = max(residuals.var() / sum_of_squares, centred**2 @ residuals**2 / sum_of_squares**2)
    return slope, math.hypot(variance**0.5, _SELECTION_BIAS * default * residuals.var(), 1e-3)


def _are_limits_dereddened(
    options: Mapping[str, Any], dust: Dust, directions: np.ndarray, moduli: np.ndarray
) -> bool:
    """Test whether standard candles fill the volume that dust would hide, and none that it would add."""
    if options["luminosity_function"] or options["absolute_magnitude"] is None:
        return False
    survey = Survey.from_options({**options, "dust": "none"}, ANY_MAGNITUDE)
    magnitudes, extinctions = moduli + options["absolute_magnitude"], dust.compute_extinction(directions)
    undimmed, dimmed, twice_dimmed = (
        survey.compute_selection(directions, kpc_of(moduli), None, magnitudes + i * extinctions, 0 * moduli)
        > 0
        for i in range(3)
    )
    hidden_count, adjacent_count = np.sum(undimmed & ~dimmed), np.sum(dimmed & ~twice_dimmed)
    return bool(hidden_count >= max(3, 0.6 * adjacent_count) and not np.any(dimmed & ~undimmed))
