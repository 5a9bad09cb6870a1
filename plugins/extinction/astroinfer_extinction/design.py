"""Observation design: stars of known distance whose reddenings could be measured next."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from astroinfer.sdk import (
    DISTANCE_ROLES,
    POSITION,
    Data,
    Dataset,
    Design,
    Draws,
    InputError,
    Likelihood,
    Offer,
    Params,
    Problem,
    Role,
    Run,
    SkyMap,
    distance_column,
    galactic,
)
from astroinfer_extinction.model.likelihood import ReddeningOutcome, build_rows
from astroinfer_extinction.model.profiles import Profile
from astroinfer_extinction.model.stars import MODULUS_PER_LOG_DISTANCE, Stars, modulus_to_pc, pc_to_x, x_to_pc

_DEFAULT_ERROR_DESCRIPTION = "by default that of the data's stars at a similar distance"
_NEIGHBOUR_COUNT = 15
_MENU_DISTANCE_COUNT, _MAX_MENU_PIXELS = 6, 500

CANDIDATE_ROLES = (
    *(
        candidate_role
        for role in DISTANCE_ROLES
        for candidate_role in (
            replace(role, measured=False, blank="error"),
            Role(
                f"{role.name}_error",
                unit=role.unit,
                required=False,
                positive=True,
                description=_DEFAULT_ERROR_DESCRIPTION,
            ),
        )
    ),
    Role("ebv_error", unit="mag", required=False, positive=True, description=_DEFAULT_ERROR_DESCRIPTION),
    Role("av_error", unit="mag", required=False, positive=True),
)


def build_design(problem: Problem) -> Design:
    """Build the design. ``--start``, ``--end`` and ``--step`` are distances in pc, as for clouds.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.

    Returns
    -------
    Design
        Candidate roles and the outcome model.
    """
    stars = Stars.from_columns(problem.data.columns)
    roles = tuple(replace(role, unit="pc") if role.unit == "kpc" else role for role in CANDIDATE_ROLES)
    outcome = ReddeningOutcome(Profile(problem.options["profile"], stars.parallax), joint=False)
    return Design(
        roles, partial(_build_offer, problem, stars), "distance", outcome, _append_observation, refits=False
    )


def _build_offer(problem: Problem, stars: Stars, candidates: Dataset, draws: Draws) -> Offer:
    """Convert candidates to likelihood rows, taking missing errors from stars at similar distances."""
    columns, edges = candidates.columns, np.array(problem.options["edges"])
    name, notes = distance_column(candidates)
    value, error = columns[name], columns.get(f"{name}_error")
    if name == "parallax" and stars.parallax:
        x = -value
    elif name != "distmod" and not (value > 0).all():
        raise InputError(f"Candidate {np.argmin(value > 0) + 1}: its {name} must be above zero for this run.")
    else:
        distances_pc = (
            modulus_to_pc(value) if name == "distmod" else 1000 / value if name == "parallax" else value
        )
        x = pc_to_x(distances_pc, stars.parallax)
        if error is not None:
            fraction = error / (MODULUS_PER_LOG_DISTANCE if name == "distmod" else value)
            error = fraction * (-x if stars.parallax else MODULUS_PER_LOG_DISTANCE)

    order = np.argsort(stars.x)
    starts = np.clip(
        np.searchsorted(stars.x[order], x) - _NEIGHBOUR_COUNT // 2, 0, max(len(stars) - _NEIGHBOUR_COUNT, 0)
    )
    neighbours = stars[order[starts[:, None] + np.arange(min(_NEIGHBOUR_COUNT, len(stars)))]]
    ebv_error = (
        columns["av_error"] / problem.options["r_v"] if "av_error" in columns else columns.get("ebv_error")
    )
    if missing_names := [
        role for role, values in ((f"{name}_error", error), ("ebv_error", ebv_error)) if values is None
    ]:
        notes.append(f"Each {' and '.join(missing_names)} is that of the data's stars at a similar distance.")
    error = np.median(neighbours.x_error, axis=1) if error is None else error
    ebv_error = np.median(neighbours.ebv_error, axis=1) if ebv_error is None else ebv_error

    # The model has no stars outside its cells, so such candidates are clipped to the nearest edge.
    clipped_x = np.clip(x, *(pc_to_x(edges[[0, -1]], stars.parallax) + np.outer(error, [-2, 2])).T)
    if outside_count := int((clipped_x != x).sum()):
        notes.append(
            f"{outside_count} candidates lie outside the fit's {edges[0]:.4g} to {edges[-1]:.4g} pc, and "
            "count as at its edge. To evaluate them exactly, fit again with --set edges=NEAR,FAR in pc."
        )
    rows = build_rows(Stars(clipped_x, error, 0 * x, ebv_error, 0 * x, stars.parallax), edges)
    return Offer(rows, {"ebv_error": ebv_error}, notes=notes)


def build_map_design(problem: Problem) -> Design:
    """Build the design of a map: stars of known position and distance; by default, in every pixel.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.

    Returns
    -------
    Design
        Candidate roles and the outcome model.
    """
    roles = (
        *(replace(role, unit="pc") if role.unit == "kpc" else role for role in CANDIDATE_ROLES),
        *POSITION,
    )

    def bind_run(run: Run) -> Design:
        sky_map = SkyMap.read(run)
        offer = partial(_build_map_offer, problem, sky_map)
        return Design(
            roles, offer, outcome=_predict_map_outcome, menu=_list_map_candidates(sky_map), refits=False
        )

    return Design(
        roles, partial(_build_offer, problem, Stars.from_columns(problem.data.columns)), bind_run=bind_run
    )


def _list_map_candidates(sky_map: SkyMap) -> Dataset:
    """Return stars at the centres of the pixels, at distances that span the reliable range."""
    table = sky_map.sightlines
    distances = np.geomspace(np.median(table["near"]), np.median(table["far"]), _MENU_DISTANCE_COUNT).round()
    rows = np.arange(len(table["l"]))[:: -(-len(table["l"]) // _MAX_MENU_PIXELS)].repeat(len(distances))
    return Dataset(
        {"l": table["l"][rows], "b": table["b"][rows], "distance": np.resize(distances, len(rows))}
    )


def _build_map_offer(problem: Problem, sky_map: SkyMap, candidates: Dataset, draws: Draws) -> Offer:
    """Give each candidate the map's draws at its position and distance, and its noise."""
    if (position := galactic(candidates.columns)) is None:
        raise InputError("A candidate in a map needs a position. Add the columns l and b, or ra and dec.")
    stars, draw_count = Stars.from_columns(problem.data.columns), len(draws["sharing"])
    offer = _build_offer(problem, stars, candidates, draws)
    rows, indices = offer.rows, np.linspace(0, sky_map.samples.shape[1] - 1, draw_count).astype(int)
    pixels = sky_map.compute_weights(*position)[0]
    if (pixels < 0).any():
        raise InputError(f"Candidate {np.argmin(pixels) + 1} lies outside the map. Remove it.")
    # Gauss-Hermite quadrature over the error of the candidate's distance
    x = rows["x"] + np.sqrt(3) * np.array([[-1], [0], [1]]) * rows["x_error"]
    distances = x_to_pc(np.clip(x, *pc_to_x(sky_map.distances[[0, -1]], stars.parallax)), stars.parallax)
    samples, weights = (
        sky_map.query_gal(*position, distances / 1000, "samples")[..., indices],
        np.array([1, 4, 1]) / 6,
    )
    ebv, means = np.tensordot(weights, samples, 1), samples.mean(axis=-1)
    sigma_e, sigma_ratio = (
        sky_map.sightlines.get(name, np.zeros(len(sky_map.samples)))[pixels]
        for name in ("sigma_e", "sigma_ratio")
    )
    variance = (
        rows["noise_variance"]
        + sigma_e**2
        + weights @ ((sigma_ratio * means) ** 2 + (means - weights @ means) ** 2)
    )
    return replace(offer, rows={"noise": np.sqrt(variance)}, local={"ebv": ebv})


def _predict_map_outcome(params: Params, data: Data) -> Any:
    """Return the distribution of the candidates' measured reddenings, for one draw of a map."""
    from numpyro.distributions import Normal

    return Normal(params["ebv"], data["noise"])


def _append_observation(
    likelihood: Likelihood, rows: Mapping[str, np.ndarray], ebv: np.ndarray
) -> Likelihood:
    """Return `likelihood` with `rows` appended, and `ebv` as their measurement."""
    new_rows = {**rows, "ebv": np.ravel(ebv)}
    return replace(
        likelihood,
        rows={name: np.concatenate([column, new_rows[name]]) for name, column in likelihood.rows.items()},
    )
