"""Posterior predictions of further measurements, from new draws of a run's stars."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from astroinfer.sdk import Data, Params, Problem, by_base
from astroinfer_isochrone.catalogue_summaries import convert_draws
from astroinfer_isochrone.inference.star_sampler import sample_stars
from astroinfer_isochrone.model import cluster
from astroinfer_isochrone.model.cluster_likelihood import ClusterStarDistribution
from astroinfer_isochrone.model.cluster_sequence import build_segments
from astroinfer_isochrone.model.columns import list_channels
from astroinfer_isochrone.model.noise import compute_error_floors
from astroinfer_isochrone.model.priors import UNITS
from astroinfer_isochrone.model.star_likelihood import BAD_BAND_VARIANCE
from astroinfer_isochrone.model.star_model import (
    StarModel,
    compute_channels,
    compute_cool_variance,
    get_star_model,
    interpolate_stars,
)

Columns = Mapping[str, np.ndarray]


def draw_star_posteriors(problem: Problem, rows: np.ndarray, size: int) -> dict[str, np.ndarray]:
    """Return `size` nearly independent draws of each star in `rows`. A run stores too few for planning."""
    model, columns = (
        get_star_model(problem),
        {name: column[rows] for name, column in problem.data.columns.items()},
    )
    raw, _, stars = sample_stars(model, columns, 0, size, max(500, 3 * size))
    # A star's luminosity error is common to its bands, so the measured bands constrain it for the others.
    (mean, variance), tables = _evaluate_model(model, raw), model.tables
    variance += stars["variance"][:, None] - tables["base_variance"]
    variance += BAD_BAND_VARIANCE * (raw["bad_band"][..., None] == np.arange(len(model.channels)))
    weights = stars["is_observed"][:, None] * tables["is_magnitude"] / (variance + 1e-12)
    common_variance = tables["common_variance"] / (1 + tables["common_variance"] * weights.sum(axis=-1))
    common_offset = common_variance * (weights * (stars["value"][:, None] - mean)).sum(axis=-1)
    draws = convert_draws(model, columns, raw) | {"grid_feh": raw["feh"]}
    return draws | {"common_offset": common_offset, "common_offset_variance": common_variance}


def predict_channels(problem: Problem, draws: Columns, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and model variance of the channels `names`, each of shape (stars, draws, channels)."""
    model = get_star_model(problem, channels=list_channels(dict.fromkeys(names, np.empty(0))))
    mean, variance = _evaluate_model(model, {**draws, "feh": draws["grid_feh"]})
    mean += draws["common_offset"][..., None] * model.tables["is_magnitude"]
    variance += draws["common_offset_variance"][..., None] * model.tables["is_magnitude"]
    order = [model.channels.index(name) for name in names]
    return mean[..., order], variance[..., order]


def _evaluate_model(model: StarModel, draws: Columns) -> tuple[np.ndarray, np.ndarray]:
    names = ("feh", "log_age", "phase", "mass_ratio", "teff_deviate", "ebv", "distmod")
    feh, log_age, phase, mass_ratio, teff_deviate, ebv, modulus = (draws[name].ravel() for name in names)
    tables = model.tables
    stars = interpolate_stars(tables, feh, log_age, phase)
    mean = compute_channels(tables, stars, mass_ratio, teff_deviate, ebv).T + np.outer(
        modulus, tables["is_magnitude"]
    )
    variance = tables["base_variance"] + compute_cool_variance(tables, stars).T
    shape = (*draws["feh"].shape, len(model.channels))
    return mean.reshape(shape).astype(float), variance.reshape(shape).astype(float)


def predict_field_stars(problem: Problem, rows: np.ndarray, names: Sequence[str], draws: Columns) -> tuple:
    """Return the result of `predict_channels` with the parallax last, and each star's parameter draws."""
    star_draws = draw_star_posteriors(problem, rows, len(draws["age"]))
    mean, variance = predict_channels(problem, star_draws, names)
    mean, variance = (
        np.dstack([mean, 1000 / star_draws["distance"]]),
        np.dstack([variance, 0 * star_draws["distance"]]),
    )
    return mean, variance, {name: star_draws[name].astype(float) for name in UNITS}


def predict_cluster_members(
    problem: Problem, rows: np.ndarray, names: Sequence[str], draws: Columns
) -> tuple:
    """Predict as `predict_field_stars` does, for cluster members. Each draw assigns each star a segment."""
    columns, rng, size = problem.data.columns, np.random.default_rng(0), len(draws["ebv"])
    missing = np.full(len(problem.data), np.nan)
    extended_columns = {name + suffix: missing for name in names for suffix in ("", "_error")} | columns
    all_channels = list_channels(extended_columns)
    likelihood = cluster.build_likelihood(
        replace(problem, data=replace(problem.data, columns=extended_columns)), include_all=True
    )
    data = {**likelihood.constants, **{name: x[rows] for name, x in likelihood.rows.items()}}
    spreads = np.sqrt(compute_error_floors(all_channels, problem.options["floor"]).base_variance)
    cluster_draws = {name: x for name, x in draws.items() if not name.startswith("offset")}
    for name, spread in zip(all_channels, spreads, strict=True):
        cluster_draws[f"offset[{name}]"] = draws.get(f"offset[{name}]", spread * rng.normal(size=size))
    predictions = [
        _draw_member_observables(
            by_base({name: x[i] for name, x in cluster_draws.items()}, np.array), data, rng
        )
        for i in range(size)
    ]
    mean, variance = np.transpose(predictions, (1, 2, 0, 3))[..., [*map(all_channels.index, names), -1]]
    return mean, variance, {}


def _draw_member_observables(params: Params, data: Data, rng: np.random.Generator) -> np.ndarray:
    """Draw each star's segment, depth and reddening. Return its channels' mean and variance."""
    distribution, segments = ClusterStarDistribution(params, data), build_segments(params, data)
    value = data["measurements"]
    index = distribution.draw_segments(
        segments, distribution.compute_segment_densities(segments, value)[0], 1, rng
    )[0]
    midpoint, depth = segments.midpoint.T[index], np.sqrt(distribution.common_variance) * data["is_magnitude"]
    basis = np.stack(
        np.broadcast_arrays(
            segments.half_length.T[index], depth, distribution.get_reddening_spread(segments)
        ),
        1,
    )
    weighted = basis * (data["seen"][:, :-1] / distribution.variances)[:, None]
    precision, noise = weighted @ basis.mT + np.eye(3), rng.normal(size=(len(value), 3, 1))
    information = weighted @ (value[:, :-1] - midpoint)[..., None] + np.linalg.cholesky(precision) @ noise
    mean = midpoint + (np.linalg.solve(precision, information) * basis).sum(axis=1)
    centre, variance = distribution.parallax
    variances = [distribution.variances - data["variances"], variance - data["parallax_variance"]]
    return np.array([np.column_stack([mean, np.full(len(mean), centre)]), np.column_stack(variances)])
