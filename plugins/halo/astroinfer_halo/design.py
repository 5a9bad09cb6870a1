"""Observation design: the position and depth of the next survey field.

A candidate is a cone, and its outcome is the number of new stars in each distance bin. Given the N stars
so far, the halo's normalisation is distributed as Gamma(N) / ∫ρS, and is marginalised.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, xlogy

from astroinfer.sdk import (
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
    galactic,
    kpc_of,
    unit_vectors,
)
from astroinfer_halo.model.density import DensityLaw
from astroinfer_halo.model.likelihood import HaloModel, build_model, get_length_scales, subsample_quadrature
from astroinfer_halo.model.photometry import Tracers
from astroinfer_halo.model.selection_function import Survey
from astroinfer_halo.model.sky_regions import SphericalBox
from astroinfer_halo.model.tracer_selection import build_selection, compute_mean_selection
from astroinfer_halo.options import MAX_DISTANCE_KPC

BIN_COUNT, _SIGHTLINE_COUNT = 6, 12
MAX_CANDIDATES = 5000
_SURVEY_NODE_COUNT = 384  # quadrature nodes that represent the existing survey
_REFERENCE_AREA, _REFERENCE_DEPTH = 100.0, 50.0  # deg² and kpc of a field of unit cost
_DEFAULT_LATITUDE = 30.0
_SKY_AREA = 4 * np.pi * np.degrees(1) ** 2
CANDIDATE_ROLES = (
    *(replace(role, blank="error") for role in POSITION),
    Role(
        "depth",
        ("distance", "max_distance", "far"),
        unit="kpc",
        required=False,
        positive=True,
        description="the far limit; default the survey's",
    ),
    Role(
        "magnitude",
        ("mag", "limit", "mag_limit"),
        unit="mag",
        required=False,
        description="the faint limit, in place of depth",
    ),
    Role(
        "area",
        unit="deg2",
        required=False,
        positive=True,
        description=f"of the cone; default {_REFERENCE_AREA:g}",
    ),
    Role("radius", unit="deg", required=False, positive=True, description="in place of area"),
    Role("completeness", required=False, positive=True, description="default 1"),
    Role(
        "cost", ("time", "hours"), required=False, positive=True, description="default: as area times depth^4"
    ),
)


def build_design(problem: Problem) -> Design:
    """Build the design of new survey fields.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.

    Returns
    -------
    Design
        Candidate roles and the outcome model.
    """
    return Design(
        CANDIDATE_ROLES,
        partial(_build_offer, problem),
        "l",
        FieldCountOutcome(build_model(problem)),
        _append_observation,
        refits=False,
    )


@dataclass(frozen=True)
class FieldCountOutcome:
    """The star counts of each candidate field, as a function of the parameters.

    Attributes
    ----------
    halo
        The fitted model.
    """

    halo: HaloModel

    def __call__(self, params: Params, data: Data) -> NegativeMultinomial:
        survey_integral = (
            jnp.exp(self.halo.log_density(params, data, data["survey_points"])) @ data["survey_volumes"]
        )
        star_count = data["selection_rows"] * (1 - params.get("contamination", 0.0))
        if "planned_counts" in data:
            survey_integral = survey_integral + self.halo.compute_planned_integrals(params, data).sum()
            star_count = star_count + data["planned_counts"].sum()
        density = jnp.exp(self.halo.log_density(params, data, jnp.moveaxis(data["points"], -1, 0)))
        return NegativeMultinomial(star_count, (density * data["volumes"]).sum(axis=-1) / survey_integral)


@dataclass(frozen=True)
class NegativeMultinomial:
    """Poisson counts whose means are `odds` times a common Gamma(`star_count`) variable.

    Attributes
    ----------
    star_count
        Number of halo stars observed so far.
    odds
        ∫ρS of each bin over that of the existing survey, shape (rows, bins).
    """

    star_count: Any
    odds: Any

    def log_prob(self, counts: Any) -> Any:
        """Evaluate the log probability of counts.

        Parameters
        ----------
        counts
            Shape (rows, bins).

        Returns
        -------
        array
            Shape (rows,).
        """
        total = self.star_count + counts.sum(axis=-1)
        log_coefficient = gammaln(total) - gammaln(self.star_count) - gammaln(counts + 1).sum(axis=-1)
        return (
            log_coefficient
            + xlogy(counts, self.odds).sum(axis=-1)
            - total * jnp.log1p(self.odds.sum(axis=-1))
        )

    def sample(self, key: Any) -> Any:
        """Draw counts.

        Parameters
        ----------
        key
            JAX random key.

        Returns
        -------
        array
            Shape (rows, bins).
        """
        keys = jax.random.split(key, 3)
        rate = jax.random.gamma(keys[0], self.star_count, (len(self.odds), 1)) * self.odds
        normal = jnp.rint(rate + jnp.sqrt(rate) * jax.random.normal(keys[2], rate.shape))
        # JAX samples the Poisson distribution in single precision, so large rates use a normal.
        return jnp.where(rate > 1e5, normal, jax.random.poisson(keys[1], rate))


def _build_offer(problem: Problem, candidates: Dataset, draws: Draws) -> Offer:
    """Validate the candidates, and build their quadrature nodes and costs."""
    (survey, tracers), candidate_count = build_selection(problem), len(candidates)
    if candidate_count > MAX_CANDIDATES:
        raise InputError(
            f"There are {candidate_count:,} candidate fields, above the limit of {MAX_CANDIDATES:,}."
        )
    if problem.options["contaminant"]:
        raise InputError("Plans do not support contaminant=true, since its count in a new field is unknown.")
    absolute_magnitude, typical_survey = problem.options["absolute_magnitude"], survey
    if tracers:
        absolute_magnitude = float(tracers.compute_quantiles(0.5))
        typical_survey = Survey.from_options(
            {**problem.options, "dust": "none"}, (absolute_magnitude, absolute_magnitude)
        )
    default_columns = _fill_default_columns(candidates.columns, absolute_magnitude, typical_survey.far)
    columns = {**candidates.columns, **default_columns}
    position = galactic(columns)
    assert position is not None
    if "magnitude" in columns and "depth" in default_columns:
        dimming = 10 ** (-0.2 * survey.compute_extinction(unit_vectors(*position)))
        columns["depth"] = default_columns["depth"] = columns["depth"] * dimming
    near = max(typical_survey.near, 1.0)
    if not (columns["depth"].min() > near and columns["depth"].max() <= MAX_DISTANCE_KPC):
        raise InputError(
            f"Each candidate's depth must be from the survey's near limit, {near:g}, to {MAX_DISTANCE_KPC} "
            "kpc."
        )
    if columns["area"].max() > _SKY_AREA * 1.0001 or columns["completeness"].max() > 1:
        raise InputError("A candidate's area must not exceed the whole sky, nor its completeness 1.")
    reference = tracers and tracers.reference
    table = zip(*position, *(columns[name] for name in ("area", "depth", "completeness")), strict=True)
    points, volumes = (
        np.array(arrays)
        for arrays in zip(
            *(_build_candidate_nodes(survey, reference, near, *row) for row in table), strict=True
        )
    )
    notes = [
        f"A field's outcome is its count of new stars in {BIN_COUNT} bins of distance, from {near:.3g} kpc "
        "to its depth. What the survey has already covered, and its masks, add nothing."
    ]
    if tracers and np.ptp(tracers.absolute_magnitudes) > 0.1:
        notes.append(
            f"A field's depth is for tracers of the median absolute magnitude, {absolute_magnitude:.2f}."
        )
    cost = columns["area"] / _REFERENCE_AREA * (columns["depth"] / _REFERENCE_DEPTH) ** 4
    if "cost" not in columns:
        notes.append(
            f"The cost is a time, as for imaging limited by the sky: 1 for {_REFERENCE_AREA:g} square "
            f"degrees to {_REFERENCE_DEPTH:g} kpc, rising as the area and the fourth power of the depth. A "
            "column cost replaces it."
        )
    median_params = {name: np.median(values) for name, values in draws.items()}
    survey_nodes = dict(
        zip(
            ("survey_points", "survey_volumes"),
            subsample_quadrature(problem, median_params, _SURVEY_NODE_COUNT),
            strict=True,
        )
    )
    centres = unit_vectors(*position)
    radii = np.arccos((1 - 2 * columns["area"] / _SKY_AREA).clip(-1))

    def find_overlaps(row: int) -> np.ndarray:
        """Flag the candidates that overlap `row`, which would count its stars twice."""
        return np.arccos((centres @ centres[row]).clip(-1, 1)) < 0.9 * (radii + radii[row])

    def compute_count_moments(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the mean counts at the draws `indices`, and their Poisson and normalisation noise."""
        law, scales = DensityLaw.from_options(problem.options), get_length_scales(problem.options)
        params = {name: values[indices] for name, values in draws.items()}

        def integrate_density(nodes: np.ndarray, weights: np.ndarray) -> np.ndarray:
            return np.einsum(
                "...n,...nd->...d", weights, np.exp(law.log_density(params, scales, nodes[..., None]))
            )

        counts = np.array(
            [integrate_density(np.moveaxis(x, -1, 0), w) for x, w in zip(points, volumes, strict=True)]
        )
        counts *= len(problem.data) / integrate_density(*survey_nodes.values())
        mean_counts = counts.mean(axis=-1)
        return counts, np.sqrt(mean_counts), mean_counts / np.sqrt(len(problem.data))

    return Offer(
        {"points": points, "volumes": volumes},
        default_columns,
        survey_nodes,
        cost,
        notes=notes,
        clashes=find_overlaps,
        vector_moments=compute_count_moments,
    )


def _fill_default_columns(
    columns: Mapping[str, np.ndarray], absolute_magnitude: float | None, default_depth: float
) -> dict[str, np.ndarray]:
    """Return the candidate columns that the user's table omits."""
    ones, derived_columns = np.ones(len(next(iter(columns.values())))), {}
    if not columns.keys() & {role.name for role in POSITION}:
        raise InputError(
            "Give --candidates, a table of fields with l and b (or ra and dec), and depth in kpc."
        )
    if "magnitude" in columns and "depth" not in columns:
        if absolute_magnitude is None:
            raise InputError("Candidates' magnitudes need a fit with absolute_magnitude. Give depth in kpc.")
        derived_columns["depth"] = kpc_of(columns["magnitude"] - absolute_magnitude)
    if list(columns) == ["l"]:  # a grid from --start, --end and --step
        derived_columns["b"] = _DEFAULT_LATITUDE * ones
    elif galactic(columns) is None:
        raise InputError("The candidates need both ra and dec, or both l and b.")
    if "radius" in columns and "area" not in columns:
        derived_columns["area"] = _SKY_AREA * np.sin(np.radians(columns["radius"].clip(0, 180)) / 2) ** 2
    defaults = {"area": _REFERENCE_AREA * ones, "completeness": ones, "depth": default_depth * ones}
    return {name: column for name, column in defaults.items() if name not in columns} | derived_columns


def _build_candidate_nodes(
    survey: Survey,
    tracers: Tracers | None,
    near: float,
    lon: float,
    lat: float,
    area: float,
    depth: float,
    completeness: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return points, shape (bins, nodes, 3), on a Fibonacci spiral of sightlines, and their new volumes."""
    z = 1 - 2 * area / _SKY_AREA * (np.arange(_SIGHTLINE_COUNT) + 0.5) / _SIGHTLINE_COUNT
    azimuth = 2.399963 * np.arange(_SIGHTLINE_COUNT)
    sin_polar = np.sqrt((1 - z**2).clip(0))
    sightlines = (
        np.column_stack([sin_polar * np.cos(azimuth), sin_polar * np.sin(azimuth), z])
        @ SphericalBox.from_cone("galactic", lon, lat, 1).axes
    )
    step = np.log(depth / near) / BIN_COUNT
    # Two nodes per sightline and bin, staggered between sightlines to cover the bin uniformly.
    bin_positions = (
        np.arange(2) + (np.arange(_SIGHTLINE_COUNT)[:, None] * 5 % _SIGHTLINE_COUNT + 0.5) / _SIGHTLINE_COUNT
    ) / 2
    distances = (near * np.exp(step * (np.arange(BIN_COUNT)[:, None, None] + bin_positions))).ravel()
    directions = np.broadcast_to(sightlines[None, :, None], (BIN_COUNT, _SIGHTLINE_COUNT, 2, 3)).reshape(
        -1, 3
    )
    radii = survey.frame.compute_radius(directions, distances)
    # The model is not extrapolated to radii that the fit excluded.
    in_fitted_range = (radii >= min(selection.inner for selection in survey.radial_selections)) & (
        radii <= max(selection.outer for selection in survey.radial_selections)
    )
    added_completeness = (
        np.maximum(completeness - compute_mean_selection(survey, tracers, directions, distances), 0)
        * in_fitted_range
        * ~survey.is_masked(directions)
    )
    volumes = added_completeness * distances**3 * step / 2 * 4 * np.pi * area / _SKY_AREA / _SIGHTLINE_COUNT
    return survey.frame.to_galactocentric(directions, distances).T.reshape(BIN_COUNT, -1, 3), volumes.reshape(
        BIN_COUNT, -1
    )


def _append_observation(
    likelihood: Likelihood, rows: Mapping[str, np.ndarray], outcome: np.ndarray
) -> Likelihood:
    """Return `likelihood` with a field's counts added, padded to 8 fields at a time to limit compilation."""
    constants = dict(likelihood.constants)
    used_bin_count = int(constants.get("planned_bins", 0))
    for name, new_values in {
        "points": rows["points"][0],
        "volumes": rows["volumes"][0],
        "counts": outcome,
    }.items():
        table = np.zeros(((used_bin_count // (8 * BIN_COUNT) + 1) * 8 * BIN_COUNT, *new_values.shape[1:]))
        table[:used_bin_count] = constants.get(f"planned_{name}", table)[:used_bin_count]
        table[used_bin_count : used_bin_count + BIN_COUNT] = new_values
        constants[f"planned_{name}"] = table
    return replace(likelihood, constants=constants | {"planned_bins": np.array(used_bin_count + BIN_COUNT)})
