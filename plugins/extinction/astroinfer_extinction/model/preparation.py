"""From the table as read to the problem to fit: column selection, validation and default options."""

from dataclasses import replace
from typing import Any

import numpy as np

from astroinfer.sdk import Dataset, InputError, Problem, distance_column, galactic, modulus_of, pixel_of
from astroinfer_extinction.model.magnitude_limit import DEFAULT_BAND_RATIO, MIN_MAGNITUDE_COUNT
from astroinfer_extinction.model.stars import (
    MAX_DISTANCE_SIGMAS,
    MAX_MODULUS,
    MIN_MODULUS,
    Stars,
    compute_cell_edges,
)

MIN_STARS, MAX_STARS, MAX_SIGHTLINES = 5, 1_000_000, 20_000
MAX_EBV = 30.0


def prepare_problem(problem: Problem) -> Problem:
    """Select one distance and one E(B-V) per star, and resolve the profile and edge options.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.

    Returns
    -------
    Problem
        The problem with validated columns and explicit cell edges.
    """
    data = _select_usable_data(problem.data, problem.options["r_v"])
    options = dict(problem.options)
    data = _select_magnitudes(
        _select_mapped_stars(data, options["nside"]) if options["nside"] else data, options
    )
    if options["clouds"] is not None and options["profile"] != "clouds":
        if options["profile"]:
            raise InputError(f"The option clouds goes with profile=clouds, not {options['profile']}.")
        options["profile"] = "clouds"
    options["profile"] = options["profile"] or "monotone"
    if options["profile"] == "clouds" and options["clouds"] is None:
        options["clouds"] = "auto"
    if options["steps"] is not None and (options["profile"] != "monotone" or options["nside"]):
        raise InputError("The option steps goes with profile=monotone, without nside.")
    if options["profile"] == "monotone" and options["steps"] is None and not options["nside"]:
        options["steps"] = "auto"
    if len(options["edges"] or ()) <= 2:
        cell_count = (
            32
            if options["profile"] == "saturating"
            else 28
            if len(data) > 10_000 and not options["nside"]
            else 20
        )
        options["edges"] = compute_cell_edges(Stars.from_columns(data.columns), cell_count, options["edges"])
    return replace(problem, data=data, options=options)


def _select_magnitudes(data: Dataset, options: dict[str, Any]) -> Dataset:
    """Keep the column ``magnitude`` only if a limit is modelled, and set the option ``band_ratio``."""
    columns, limit = dict(data.columns), options["magnitude_limit"]
    band_ratio = columns.pop("band_ratio", [DEFAULT_BAND_RATIO])[0]
    count = int(np.isfinite(columns.get("magnitude", [])).sum())
    if limit != "none" and count >= MIN_MAGNITUDE_COUNT:
        options["band_ratio"] = options["band_ratio"] or float(band_ratio)
        return replace(data, columns=columns)
    if limit not in ("auto", "none"):
        raise InputError(
            f"magnitude_limit needs the apparent magnitudes of at least {MIN_MAGNITUDE_COUNT} stars, but the "
            f"data have {count}. Name their column with --column magnitude=NAME."
        )
    columns.pop("magnitude", None)
    return replace(data, columns=columns)


def assign_pixels(data: Dataset, nside: int) -> np.ndarray:
    """Return each star's nested Galactic HEALPix pixel at the resolution `nside`; -1 without a position."""
    if (position := galactic(data.columns)) is None:
        raise InputError("A map needs the stars' positions. Add the columns l and b, or ra and dec.")
    has_position = np.isfinite(position[0] + position[1])
    return np.where(has_position, pixel_of(nside, *np.nan_to_num(position)), -1)


def _select_mapped_stars(data: Dataset, nside: int) -> Dataset:
    """Drop the stars without a position, or with too few in their pixel, with a note."""
    star_pixels = assign_pixels(data, nside)
    pixels, indices, counts = np.unique(star_pixels, return_inverse=True, return_counts=True)
    is_mapped = (counts >= MIN_STARS) & (pixels >= 0)
    is_kept, positioned_count = is_mapped[indices], (star_pixels >= 0).sum()
    if not 0 < is_mapped.sum() <= MAX_SIGHTLINES or is_kept.sum() < positioned_count / 2:
        raise InputError(
            f"With nside={nside}, {is_mapped.sum():,} pixels have {MIN_STARS} stars or more, and hold "
            f"{is_kept.sum():,} of {positioned_count:,}. A map takes up to {MAX_SIGHTLINES:,} pixels, with "
            "most of the stars. Use a smaller nside."
        )
    if is_kept.all():
        return data
    note = f"{(~is_kept).sum():,} stars are left out: no position, or fewer than {MIN_STARS} in their pixel."
    columns = {"row": np.arange(1.0, len(is_kept) + 1), **data.columns}
    return replace(data, columns={name: x[is_kept] for name, x in columns.items()}, notes=(*data.notes, note))


def _select_usable_data(data: Dataset, r_v: float) -> Dataset:
    """Validate the columns, convert A_V to E(B-V) and drop unusable rows, with notes."""
    columns, source = dict(data.columns), ", ".join(data.sources) or "The table"
    distance_name, notes = distance_column(data)
    finite_counts = {name: np.isfinite(columns[name]).sum() for name in ("ebv", "av") if name in columns}
    if not any(finite_counts.values()):
        raise InputError(
            f"{source}: no reddenings were found. Add a column ebv or av, or name one with --column ebv=NAME."
        )
    if max(finite_counts, key=finite_counts.__getitem__) == "av":
        columns |= {"ebv": columns["av"] / r_v, "ebv_error": columns["av_error"] / r_v}
        notes.append(f"A_V is converted to E(B-V) = A_V / {r_v:g}; the option r_v sets the ratio.")
    correlation_name, other_correlation_name = ("parallax_correlation", "correlation")[
        :: 1 if distance_name == "parallax" else -1
    ]
    if other_correlation_name in columns and correlation_name not in columns:
        if not ({"distance", "distmod"} if distance_name == "parallax" else {"parallax"}) & columns.keys():
            raise InputError(
                f"{source}: the distances are from '{distance_name}', so the sign of its "
                f"'{other_correlation_name}' is ambiguous. If it is that of the errors of {distance_name} "
                f"and reddening, add --column {correlation_name}=NAME."
            )
        notes.append(
            f"The column for '{other_correlation_name}' is unused, since the distances are from "
            f"'{distance_name}'."
        )
    required_names = [distance_name, f"{distance_name}_error", "ebv", "ebv_error"]
    is_usable = np.isfinite(np.stack([columns[name] for name in required_names])).all(axis=0)
    names = [
        *required_names,
        *(
            name
            for name in (correlation_name, "l", "b", "ra", "dec", "row", "magnitude", "band_ratio")
            if name in columns
        ),
    ]
    columns = {name: columns[name] for name in names}
    if correlation_name in columns:
        columns[correlation_name] = np.nan_to_num(columns[correlation_name])
        _reject_invalid_rows(
            source,
            np.abs(columns[correlation_name]) > 1,
            f"{correlation_name} must lie from -1 to 1: it is not a covariance",
        )
    _reject_invalid_rows(
        source, np.abs(columns["ebv"]) > MAX_EBV, f"E(B-V) is beyond {MAX_EBV:g} mag. Check its unit"
    )
    if distance_name != "parallax":
        modulus = columns["distmod"] if distance_name == "distmod" else modulus_of(columns["distance"])
        is_out_of_range = (modulus < MIN_MODULUS) | (modulus > MAX_MODULUS)
        _reject_invalid_rows(
            source, is_out_of_range, f"the {distance_name} is not between 1 pc and 1 Mpc. Check its unit"
        )
    else:
        is_negative = columns["parallax"] < (1 - MAX_DISTANCE_SIGMAS) * columns["parallax_error"]
        if is_negative.any():
            notes.append(
                f"{is_negative.sum():,} parallaxes are over {MAX_DISTANCE_SIGMAS - 1:g} errors below zero: "
                "they are unusable."
            )
        is_usable &= ~is_negative
    if not is_usable.all():
        rows = ", ".join(map(str, np.flatnonzero(~is_usable)[:8] + 1)) + ", ..." * int((~is_usable).sum() > 8)
        notes.append(
            f"{(~is_usable).sum():,} stars left out, lacking a {distance_name} or a reddening (rows {rows})."
        )
        columns.setdefault("row", np.arange(1.0, len(is_usable) + 1))
    if not MIN_STARS <= is_usable.sum() <= MAX_STARS:
        raise InputError(
            f"{source} has {is_usable.sum():,} stars with a distance and a reddening, but a fit takes from "
            f"{MIN_STARS} to {MAX_STARS:,}."
        )
    return replace(
        data,
        columns={name: column[is_usable] for name, column in columns.items()},
        notes=(*data.notes, *notes),
    )


def _reject_invalid_rows(source: str, is_invalid: np.ndarray, reason: str) -> None:
    """Raise an InputError for the first row where `is_invalid` is true."""
    if is_invalid.any():
        raise InputError(
            f"{source}, data row {is_invalid.argmax() + 1}: {reason}. Correct it, or remove the row."
        )
