"""The results of a fit by any sampler: the profile band, the modes, the selection and the table of stars."""

from dataclasses import replace
from typing import Any

import numpy as np

from astroinfer.sdk import InferenceResult, Objects, Problem, SkyMap
from astroinfer_extinction.inference.latent_variables import summarise_latent_variables
from astroinfer_extinction.model.field import FittedField
from astroinfer_extinction.model.magnitude_limit import MIN_MAGNITUDE_COUNT, fit_selection
from astroinfer_extinction.model.priors import NUISANCE_PREFIXES
from astroinfer_extinction.model.sightline import FittedSightline
from astroinfer_extinction.model.stars import Stars
from astroinfer_extinction.summaries import build_notes, compute_profile_band, label_modes
from astroinfer_extinction.truncation import find_truncation


def add_results(problem: Problem, result: InferenceResult, rng: np.random.Generator) -> InferenceResult:
    """Add the table of stars and the selection to a fit; for one sightline, also its band and its modes.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.
    result
        The fit.
    rng
        Random number generator.
    """
    columns, edges = problem.data.columns, np.array(problem.options["edges"])
    stars, result = Stars.from_columns(columns), _describe_selection(problem, result)
    if result.pixels:
        source = FittedField.from_problem(problem, SkyMap.restore(result.details, result.pixels))
    else:
        source = FittedSightline.from_problem(problem, result.draws)
    sample_count = int(np.clip(result.stats["mode"].size // 4, 128, 512))
    objects = summarise_latent_variables(stars, edges, source.draw_cells, sample_count, rng)
    if "row" in columns:
        objects = replace(objects, columns={"row": columns["row"].astype(int), **objects.columns})
    if isinstance(source, FittedField):
        return replace(result, objects=objects, details={**result.details, "shrinkage": False})
    return _add_profile(problem, result, source, objects)


def _describe_selection(problem: Problem, result: InferenceResult) -> InferenceResult:
    """Add a note on the magnitude limit, and its fitted values."""
    if not (selection := fit_selection(problem)):
        note = (
            "The fit assumes that the stars have no magnitude limit, which would hide reddened ones far away."
        )
        if problem.options["magnitude_limit"] != "none":
            note += f" To model one, give at least {MIN_MAGNITUDE_COUNT} stars a column magnitude."
        return replace(result, notes=(*result.notes, note))
    values = {"limit": selection.limit, "softness": selection.softness, "band_ratio": selection.band_ratio}
    note = (
        "The profile is corrected for a magnitude limit of {limit:.2f}, with a softness of {softness:.2f} "
        "mag. The band's extinction is taken to be {band_ratio:g} E(B-V); the option band_ratio sets that."
    )
    if selection.limit > selection.faint_end:
        note = "The magnitudes show no limit, so the profile needs no correction for one."
    return replace(
        result,
        notes=(*result.notes, note.format(**values)),
        details={**result.details, "magnitude_limit": values},
    )


def _add_profile(
    problem: Problem, result: InferenceResult, sightline: FittedSightline, objects: Objects
) -> InferenceResult:
    """Add the band, the clouds' modes, the notes and `objects`."""
    stars = Stars.from_columns(problem.data.columns)
    band = compute_profile_band(sightline.profile, sightline.constants["edges"], result.draws, stars)
    if "magnitude" not in problem.data.columns and problem.options["magnitude_limit"] != "none":
        band["reliable"][1] = min(band["reliable"][1], find_truncation(sightline, stars))
    details: dict[str, Any] = {"profile": band, "folded": NUISANCE_PREFIXES}
    notes, stats = (
        [*result.notes, *build_notes(stars, band["reliable"], result.draws, objects)],
        dict(result.stats),
    )
    labels, modes = label_modes(result.draws)
    if modes and "modes" not in result.details:  # The core's samplers label the modes themselves.
        details["modes"], stats["mode"] = modes, labels
        notes.append(
            f"The clouds' distances have {len(modes)} separate modes. The parameters shown are those of the "
            f"most probable, with {modes[0]['weight']:.1%} of the probability; the draws cover them all."
        )
    return replace(
        result, stats=stats, notes=tuple(notes), details={**result.details, **details}, objects=objects
    )
