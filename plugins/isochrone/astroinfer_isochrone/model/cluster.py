"""The model ``cluster``: its parameters, and the data of its likelihood."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from astroinfer.sdk import (
    InputError,
    Likelihood,
    Parameter,
    Problem,
    select_systematic,
    sky_angles,
    unit_vectors,
)
from astroinfer_isochrone.model import cluster_likelihood, cluster_sequence, dust, grid_files
from astroinfer_isochrone.model.bands import BANDS, COLOURS, R_V
from astroinfer_isochrone.model.columns import list_channels
from astroinfer_isochrone.model.gaia import correct_parallax
from astroinfer_isochrone.model.grid import (
    apply_extinction,
    compute_error_scale,
    load_bundled_grid,
    to_fractional_index,
)
from astroinfer_isochrone.model.initial_estimates import (
    GridCandidate,
    find_outlier_magnitudes,
    search_initial_grid,
    thin_grid,
)
from astroinfer_isochrone.model.noise import (
    COMMON_FLOOR_FACTOR,
    DEFAULT_FLOOR,
    ErrorFloors,
    compute_error_floors,
)
from astroinfer_isochrone.model.priors import MAX_EBV

Columns = Mapping[str, np.ndarray]
MIN_STARS, MAX_STARS = 5, 20_000
COOL_TEFF, MIN_WARM_STARS = 4500, 20
MAX_EFFECTIVE_NEIGHBOURS = 10
"""At the default floor, the largest total weight of stars within half a magnitude of one another."""
PARAMETER_DESCRIPTIONS = (
    ("log_age", "dex", "of years; uniform over the grid, up to 13.8 Gyr"),
    ("feh", "", "initial; StudentT(2, 0, 0.2) within the grid"),
    ("distance", "pc", "LogUniform(10, 300000)"),
    (
        "ebv",
        "mag",
        "a Student t from the all-sky dust map, given positions and parallaxes; else HalfCauchy(0.3)",
    ),
    (
        "differential_reddening",
        "",
        "LogNormal(ln 0.1, 0.7); the members' scatter in ebv, as a fraction of it",
    ),
    ("binary_fraction", "", "Beta(2, 3); mass ratios are uniform"),
    ("field_fraction", "", "Beta(1.5, 4)"),
    ("straggler_fraction", "", "Beta(1.5, 60)"),
    ("size", "pc", "LogNormal(1, 0.6); the members' spread in distance"),
    ("scatter", "mag", "LogNormal(ln floor/2, 0.8); a star's scatter in a band, beyond the floor"),
    ("spread", "mag", "LogNormal(ln 2 floor, 0.6); and in all bands alike"),
    ("parallax_zero", "mas", "Normal(0, 0.025), or 0.015 after Gaia's zero point; measured less true"),
    ("age_shift", "dex", "Normal(0, 1.5 floor); the error of the models' ages"),
    ("luminosity_shift", "mag", "Normal(0, 2.5 floor); of their luminosities"),
    ("ebv_shift", "mag", "Normal(0, 0.75 floor); of their colours, in the direction of reddening"),
    ("teff_shift[i]", "dex", "Normal(0, floor / 5), wider if cool; of their temperatures, at six points"),
    ("offset[BAND]", "", "Normal(0, the band's floor); of each measurement's zero point"),
    ("p_member, p_binary, p_straggler, mass", "", "for each object"),
)
_PARALLAX_FLOOR = 0.02  # mas; Gaia's zero point varies by about this much from star to star
_MAX_FITTED_STARS, _MAX_REPRESENTED_WEIGHT, _STRATUM_WIDTH = 256, 0.5, 0.4
_ESTIMATE_CACHE: dict[bytes, InitialEstimates] = {}


class InitialEstimates(NamedTuple):
    """Estimates from the data alone. They ignore the priors and the grid, so that fits stay comparable.

    Attributes
    ----------
    reference
        The band that most stars have.
    log_teff
        For each star, that of a dwarf member of its magnitude.
    candidates
        The results of the grid search, best first.
    is_outlier
        Shape (stars, channels): magnitudes that disagree with the star's others, as saturated ones do.
    """

    reference: str
    candidates: list[GridCandidate]
    log_teff: np.ndarray
    is_outlier: np.ndarray


def declare_parameters(problem: Problem) -> list[Parameter]:
    """Declare the cluster's parameters, with the default priors of `PARAMETER_DESCRIPTIONS`."""
    grid, floor, names = (
        grid_files.load_grid(problem.options["grid"]),
        problem.options["floor"],
        list_channels(problem.data.columns),
    )

    def declare_shift(name: str, sd: float, unit: str = "") -> Parameter:
        return Parameter(name, f"Normal(0, {sd:.3g})" if sd else 0.0, unit)

    def declare_grid_axis(name: str, nodes: np.ndarray, prior: str, unit: str, label: str) -> Parameter:
        low, high = (round(float(x), 6) for x in nodes[[0, -1]])
        return Parameter(name, prior if high > low else low, unit, label, (low, high))

    # The run files of release 0.1.0 record no column names, and have no draws of two parameters.
    has_dust_terms = bool(problem.data.column_names) or not problem.data.sources
    zero_point_sd = 0.015 if "parallax_offset" in problem.data.columns else 0.025
    age_prior = f"Uniform({grid.log_age[0]:.6g}, {10.14 if grid.log_age[0] < 10.1 else grid.log_age[-1]:.6g})"
    return [
        declare_grid_axis("log_age", grid.log_age, age_prior, "dex", "log age"),
        declare_grid_axis("feh", grid.feh, "StudentT(2, 0, 0.2)", "", "[Fe/H]"),
        Parameter("distance", "LogUniform(10, 300000)", "pc", bounds=(1, 1e7)),
        Parameter("ebv", _choose_ebv_prior(problem.data.columns), "mag", "E(B−V)", (0, MAX_EBV)),
        Parameter(
            "differential_reddening", "LogNormal(-2.3, 0.7)" if has_dust_terms else 0.0, bounds=(0, np.inf)
        ),
        Parameter("binary_fraction", "Beta(2, 3)", bounds=(0, 1)),
        Parameter("field_fraction", "Beta(1.5, 4)", bounds=(0, 1)),
        Parameter("straggler_fraction", "Beta(1.5, 60)", bounds=(0, 1)),
        Parameter("size", "LogNormal(1, 0.6)", "pc", bounds=(0, np.inf)),
        Parameter(
            "scatter", f"LogNormal({np.log(max(floor, 0.005) / 2):.3g}, 0.8)", "mag", bounds=(0, np.inf)
        ),
        Parameter(
            "spread",
            f"LogNormal({np.log(COMMON_FLOOR_FACTOR * max(floor, 0.005)):.3g}, 0.6)",
            "mag",
            bounds=(0, np.inf),
        ),
        declare_shift("parallax_zero", zero_point_sd * ("parallax" in problem.data.columns), "mas"),
        declare_shift("age_shift", 1.5 * floor, "dex"),
        declare_shift("luminosity_shift", 2.5 * floor, "mag"),
        declare_shift("ebv_shift", 0.75 * floor * has_dust_terms, "mag"),
        *(
            declare_shift(f"teff_shift[{i}]", floor / 5 * x, "dex")
            for i, x in enumerate(compute_error_scale(np.array(cluster_sequence.TEFF_KNOTS)))
        ),
        *(
            declare_shift(f"offset[{name}]", sd)
            for name, sd in zip(names, compute_error_floors(names, floor).base_variance ** 0.5, strict=True)
        ),
    ]


def _choose_ebv_prior(columns: Columns) -> str:
    """Return the dust map's prior at the stars' median position and parallax, if they have both."""
    parallax = correct_parallax(columns)[0]
    is_located = np.isfinite(parallax + columns.get("l", np.nan))
    if not is_located.any():
        return "HalfCauchy(0.3)"
    direction = np.median(unit_vectors(columns["l"][is_located], columns["b"][is_located]), axis=0)
    modulus = 10 - 5 * np.log10(max(np.median(parallax[is_located]), 0.05))
    prior = dust.compute_reddening_prior(*sky_angles(direction[None]), np.array([modulus]), True)
    centre, (core, cloud, _) = min(prior.centre.item(), MAX_EBV / 2), prior.scales.ravel()
    return f"StudentT(2, {centre:.3g}, {max(core, cloud / 2):.3g})"


def validate_table(problem: Problem) -> None:
    """Raise `InputError` if the table has too few channels, or too few or too many stars."""
    count, names = len(problem.data), list_channels(problem.data.columns)
    if not any(name in BANDS for name in names) or len(names) < 2:
        raise InputError(
            "cluster needs a magnitude, and a colour or a second band; the table has "
            f"{', '.join(names) or 'none'}. Name others with --column ROLE=NAME."
        )
    if not MIN_STARS <= count <= MAX_STARS:
        raise InputError(
            f"cluster takes {MIN_STARS} to {MAX_STARS:,} stars, not {count:,}. For one star, use isochrone; "
            "of a larger table, keep the brightest."
        )


def get_initial_estimates(columns: Columns) -> InitialEstimates:
    """Return the initial estimates for prepared `columns`, cached by their contents."""
    names = list_channels(columns)
    used = [name + suffix for name in (*names, "parallax") if name in columns for suffix in ("", "_error")]
    key = hashlib.sha256(b"".join(name.encode() + columns[name].tobytes() for name in used)).digest()
    if (estimates := _ESTIMATE_CACHE.get(key)) is None:
        grid = thin_grid(load_bundled_grid())
        reference = max(
            (name for name in names if name in BANDS), key=lambda n: np.isfinite(columns[n]).sum()
        )
        best = (candidates := search_initial_grid(grid, names, columns, reference))[0]
        indices = to_fractional_index(grid.feh, best.feh), to_fractional_index(grid.log_age, best.log_age)
        value, k1, k2, log_teff = (
            grid.interpolate(x, *indices)
            for x in (*grid.get_channel(reference)[:3], grid.columns["log_teff"])
        )
        magnitudes = apply_extinction(value, k1, k2, R_V * best.ebv) + 5 * np.log10(best.distance) - 5
        dwarfs = slice(0, int(log_teff[:100].argmax()) + 1)
        log_teff = np.interp(
            -columns[reference], np.maximum.accumulate(-magnitudes[dwarfs]), log_teff[dwarfs]
        )
        if len(_ESTIMATE_CACHE) > 8:
            _ESTIMATE_CACHE.clear()
        estimates = _ESTIMATE_CACHE[key] = InitialEstimates(
            reference,
            candidates,
            np.nan_to_num(log_teff, nan=3.75),
            find_outlier_magnitudes(grid, names, columns, best),
        )
    return estimates


def list_candidates(problem: Problem) -> list[GridCandidate]:
    """Return the results of the grid search with the stellar models of `problem`, best first."""
    columns, estimates = problem.data.columns, get_initial_estimates(problem.data.columns)
    if problem.options["grid"] == "mist":
        return estimates.candidates
    grid = thin_grid(grid_files.load_grid(problem.options["grid"]))
    return search_initial_grid(grid, list_channels(columns), columns, estimates.reference)


def find_cool_stars(problem: Problem) -> np.ndarray:
    """Return the mask of stars excluded from the fit, because the models are inaccurate for cool dwarfs."""
    is_cool = get_initial_estimates(problem.data.columns).log_teff < np.log10(COOL_TEFF)
    return is_cool & (not problem.options["cool_stars"] and (~is_cool).sum() >= MIN_WARM_STARS)


def build_constants(problem: Problem, names: tuple[str, ...], reference: str) -> dict[str, np.ndarray]:
    """Return the arrays that `cluster_sequence` needs for the channels `names`."""
    grid = grid_files.load_grid(problem.options["grid"])
    return {
        "table": cluster_sequence.build_segment_table(grid, names),
        "feh_nodes": grid.feh,
        "age_nodes": grid.log_age,
        "is_magnitude": compute_error_floors(names, 1).is_magnitude,
        "is_colour": np.array([float(name in COLOURS) for name in names]),
        "reference": np.array([float(name == reference) for name in names]),
        "min_scatter": np.array(max(problem.options["floor"], 0.004)),
    }


def build_likelihood(problem: Problem, include_all: bool = False) -> Likelihood:
    """Build the likelihood.

    It has no cool stars, and only a sample of the stars of crowded magnitudes, unless `include_all` is true,
    as memberships require.
    """
    columns, count = problem.data.columns, len(problem.data)
    names, estimates, is_included = (
        list_channels(columns),
        get_initial_estimates(columns),
        include_all | ~find_cool_stars(problem),
    )
    value, error = (
        np.transpose([columns.get(name + suffix, np.full(count, np.nan)) for name in (*names, "parallax")])[
            is_included
        ]
        for suffix in ("", "_error")
    )
    value[:, -1], error[:, -1] = (x[is_included] for x in correct_parallax(columns))
    is_observed = np.isfinite(value)
    is_observed[:, :-1] &= ~estimates.is_outlier[is_included]
    value, variance = np.where(is_observed, value, 0), np.where(is_observed, error**2, 1)
    floors, reference_magnitudes = (
        compute_error_floors(names, 1),
        value[is_observed[:, names.index(estimates.reference)], names.index(estimates.reference)],
    )
    magnitudes = np.linspace(reference_magnitudes.min() - 0.01, reference_magnitudes.max() + 0.01, 64)
    bins = np.rint(to_fractional_index(magnitudes, reference_magnitudes)).astype(int)
    field, field_rows = _fit_field_distribution(value, variance, is_observed, floors)
    counts, power = is_observed[:, :-1].sum(axis=1), cluster_likelihood.get_photometric_power(len(names))
    rows = {
        "measurements": value,
        "seen": is_observed.astype(float),
        "variances": variance[:, :-1],
        "floors": floors.base_variance
        + floors.cool_variance * (compute_error_scale(estimates.log_teff)[is_included, None] ** 2 - 1),
        "parallax_variance": variance[:, -1] + _PARALLAX_FLOOR**2 * ("parallax_offset_error" not in columns),
        "member_norm": cluster_likelihood.compute_student_normalisation(counts, 2 * power - counts),
        "likelihood_weight": 1
        / (
            1
            + _count_neighbours(columns[estimates.reference][is_included])
            / MAX_EFFECTIVE_NEIGHBOURS
            * (problem.options["floor"] / DEFAULT_FLOOR) ** 2
        ),
    }
    constants = build_constants(problem, names, estimates.reference) | field
    constants |= {
        "magnitudes": magnitudes,
        "magnitude_histogram": np.bincount(bins, minlength=64) / len(bins),
    }
    labels = columns.get("id", np.arange(1, count + 1).astype(str))[is_included]
    rows |= field_rows
    if not include_all:
        indices, weights = _select_representatives(
            rows, names.index(estimates.reference), floors.is_magnitude
        )
        rows, labels = (
            {name: x[indices] for name, x in rows.items()} | {"likelihood_weight": weights},
            labels[indices],
        )
    return Likelihood(
        cluster_likelihood.ClusterOutcome(),
        "measurements",
        rows,
        constants,
        portable=True,
        labels=labels,
        inexact="it down-weights and thins crowded magnitudes, and estimates the field from the table",
    )


def _select_representatives(
    rows: Columns, reference: int, is_magnitude: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and weights of a sample of the stars, stratified by magnitude and colour.

    A selected star carries the weight of those that it represents. All are kept if that weight would be
    large.
    """
    weights, (value, is_observed) = (
        rows["likelihood_weight"],
        (rows[name][:, :-1] for name in ("measurements", "seen")),
    )
    if len(weights) <= _MAX_FITTED_STARS or weights.sum() > _MAX_REPRESENTED_WEIGHT * _MAX_FITTED_STARS:
        return np.arange(len(weights)), weights
    magnitudes = np.where(is_observed[:, reference] > 0, value[:, reference], 99)
    colours = np.where(is_observed > 0, value - magnitudes[:, None] * is_magnitude, np.nan)
    colours = np.nan_to_num(colours - np.ma.median(np.ma.masked_invalid(colours), axis=0).filled(0))
    colour = colours @ np.linalg.eigh(colours.T @ colours)[1][:, -1]
    inclusion = weights.copy()
    for _ in range(20):
        inclusion = np.minimum(inclusion * (_MAX_FITTED_STARS - 1) / inclusion.sum(), 1)
    order = np.lexsort((colour, np.floor(magnitudes / _STRATUM_WIDTH)))
    indices = np.sort(order[select_systematic(inclusion[order], 0.5)])
    return indices, (weights / inclusion)[indices]


def _count_neighbours(magnitudes: np.ndarray) -> np.ndarray:
    """Count the other stars within half a magnitude of each. Stars with NaN form one group."""
    magnitudes = np.nan_to_num(magnitudes, nan=99)
    ordered = np.sort(magnitudes)
    return np.searchsorted(ordered, magnitudes + 0.5) - np.searchsorted(ordered, magnitudes - 0.5) - 1


def _fit_field_distribution(
    value: np.ndarray, variance: np.ndarray, is_observed: np.ndarray, floors: ErrorFloors
) -> tuple[dict, dict]:
    """Fit a Student-t field distribution to the whole table, broadened in each band and in distance."""
    counts = np.maximum(is_observed.sum(axis=0), 1)
    centre = value.sum(axis=0) / counts
    residuals = (value - centre) * is_observed
    covariance = residuals.T @ residuals / np.maximum(is_observed.T @ (1.0 * is_observed), 1)
    eigenvalues, eigenvectors = np.linalg.eigh(
        covariance[:-1, :-1]
    )  # pairwise covariances use different stars, so an eigenvalue may be negative
    covariance[:-1, :-1] = (
        eigenvectors * np.abs(eigenvalues) @ eigenvectors.T
        + np.diag(0.05**2 * floors.base_variance)
        + np.outer(floors.is_magnitude, floors.is_magnitude)
    )
    covariance[-1], covariance[:, -1] = 0, 0
    spread = np.median(np.abs(residuals[is_observed[:, -1], -1])) if is_observed[:, -1].any() else 0
    covariance[-1, -1] = (1.5 * spread) ** 2 + (0.3 * centre[-1]) ** 2 + 0.2**2
    pair_mask, identity = is_observed[:, :, None] & is_observed[:, None], np.eye(len(centre))
    star_covariances = np.where(pair_mask, covariance + variance[:, None] * identity, identity)
    rows = {
        "field_precision": np.linalg.inv(star_covariances),
        "field_norm": cluster_likelihood.compute_student_normalisation(
            is_observed.sum(axis=1), cluster_likelihood.FIELD_DOF
        )
        - np.linalg.slogdet(star_covariances)[1] / 2,
    }
    return {"field_centre": centre, "field_cholesky": np.linalg.cholesky(covariance)}, rows
