"""Simulation of stars from the priors, with the measurement errors of a table."""

from collections.abc import Mapping, Sequence

import numpy as np

from astroinfer.sdk import InputError, Parameter, Problem
from astroinfer_isochrone.catalogue_summaries import convert_draws
from astroinfer_isochrone.model import binaries, sightlines
from astroinfer_isochrone.model.gaia import correct_parallax
from astroinfer_isochrone.model.interpolation import interpolate_bins
from astroinfer_isochrone.model.noise import compute_error_floors
from astroinfer_isochrone.model.observables import read_measurement, write_measurement
from astroinfer_isochrone.model.priors import UNITS, TabulatedDensity
from astroinfer_isochrone.model.star_model import (
    StarModel,
    compute_channels,
    compute_surface,
    get_star_model,
    interpolate_stars,
)

Columns = dict[str, np.ndarray]
_BLOCK_SIZE, _MIN_PROPOSALS, _MAX_ROUNDS = 2000, 1000, 200


def simulate_catalogue(
    problem: Problem, parameters: Sequence[Parameter], rng: np.random.Generator
) -> tuple[dict[str, float], Columns]:
    """Draw stars from the priors, and simulate their measurements.

    Parameters
    ----------
    problem
        The template. Its errors, blanks, positions, velocities, RUWE, ``distance_true`` and ``ebv_true`` are
        kept.
    parameters
        The resolved priors.
    rng
        The random generator.

    Returns
    -------
    truth, columns
        The median true values; and the measurements and ``NAME_true`` columns, shape (stars,).
    """
    model, columns = get_star_model(problem, parameters), problem.data.columns
    blocks = [
        _simulate_block(
            model, {name: column[start : start + _BLOCK_SIZE] for name, column in columns.items()}, rng
        )
        for start in range(0, len(problem.data), _BLOCK_SIZE)
    ]
    simulated = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    return {name: float(np.median(simulated[f"{name}_true"])) for name in UNITS}, simulated


def add_noise(
    mean: np.ndarray,
    error_scale: np.ndarray,
    channels: Sequence[str],
    floor: float,
    columns: Mapping[str, np.ndarray],
    rng: np.random.Generator,
) -> Columns:
    """Add measurement and model noise to `mean`, shape (channels, stars), and return it as columns."""
    floors, measurements = compute_error_floors(channels, floor), {}
    common_offset = np.sqrt(floors.common_variance) * rng.normal(size=len(error_scale))
    for j, name in enumerate(channels):
        variance = read_measurement(columns, name)[1] ** 2 + floors.base_variance[j]
        variance += floors.cool_variance[j] * (error_scale**2 - 1)
        noise = np.sqrt(variance) * rng.normal(size=len(error_scale)) * (name != "evolutionary_state")
        measurements |= write_measurement(
            columns, name, mean[j] + floors.is_magnitude[j] * common_offset + noise
        )
    return measurements


def simulate_parallax(
    columns: Mapping[str, np.ndarray], parallax: np.ndarray, rng: np.random.Generator
) -> Columns:
    """Add the table's offsets and errors to the true `parallax` in mas, if the table has parallaxes."""
    if "parallax" not in columns:
        return {}
    corrected, error = correct_parallax(columns)
    return {"parallax": parallax + columns["parallax"] - corrected + error * rng.normal(size=len(parallax))}


def _simulate_block(model: StarModel, columns: Columns, rng: np.random.Generator) -> Columns:
    tables, template = model.tables, model.pack_stars(columns)
    population, modulus, ebv = _draw_along_sightlines(model, columns, template["sightline"], rng)
    feh, log_age, phase = _draw_living_stars(model, population, rng)
    stars, teff_deviate = interpolate_stars(tables, feh, log_age, phase), rng.normal(size=len(feh))
    probability = binaries.compute_binary_probability(stars["mass"], template["binary_odds"])
    mass_ratio = binaries.compute_mass_ratio(rng.random(len(feh)), probability)
    mean = compute_channels(tables, stars, mass_ratio, teff_deviate, ebv) + np.outer(
        tables["is_magnitude"], modulus
    )
    raw = {"feh": feh, "log_age": log_age, "distmod": modulus, "ebv": ebv, "mass": stars["mass"]}
    raw |= compute_surface(tables, stars, teff_deviate)
    truth = convert_draws(
        model, columns, {name: values[:, None].astype(float) for name, values in raw.items()}
    )
    return (
        add_noise(mean, stars["error_scale"], model.channels, model.floor, columns, rng)
        | simulate_parallax(columns, 1000 / truth["distance"][:, 0], rng)
        | {f"{name}_true": truth[name][:, 0] for name in UNITS}
        | {"mass_ratio_true": mass_ratio}
    )


def _draw_along_sightlines(
    model: StarModel, columns: Columns, tables: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Draw each star's population, modulus and E(B-V), unless the table gives the true values."""
    from scipy.special import ndtr, ndtri

    priors, count = model.priors, len(tables)
    log_densities = np.log(tables[:, sightlines.POPULATION_ROWS].sum(axis=1, dtype=float))
    modulus = np.array(
        [TabulatedDensity(*priors.modulus_limits, x).quantile(rng.random()) for x in log_densities]
    )
    modulus = _override(modulus, 5 * np.log10(columns.get("distance_true", np.nan)) - 5)
    rows = np.hstack(
        [interpolate_bins(table, modulus[i : i + 1], priors.modulus_limits) for i, table in enumerate(tables)]
    )
    population = _draw_categories(rows[sightlines.POPULATION_ROWS], rng)
    if priors.ebv:
        ebv = priors.ebv.quantile(rng.random(count))
    else:
        centre, scales = rows[sightlines.CENTRE_ROW], rows[sightlines.SCALE_ROWS]
        low, high = (ndtr((limit - centre) / scales) for limit in priors.ebv_limits)
        component = _draw_categories(np.exp(rows[sightlines.LOG_WEIGHT_ROWS]) * (high - low), rng)
        ebv = np.choose(component, centre + scales * ndtri(rng.uniform(low, high)))
    return population, modulus, _override(ebv, columns.get("ebv_true", np.nan))


def _draw_living_stars(model: StarModel, population: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw [Fe/H], log age and phase by rejecting masses outside the isochrone, which needs no Jacobian."""
    priors, stars = model.priors, np.empty((3, len(population)))
    for index in np.unique(population).tolist():
        pending = np.flatnonzero(population == index)
        for _ in range(_MAX_ROUNDS):
            size = min(
                int(2 * len(pending) / priors.living_fractions[index]) + 10, _MIN_PROPOSALS + 2 * len(pending)
            )
            feh, log_age = (prior.quantile(rng.random(size), index) for prior in (priors.feh, priors.age))
            phase = model.grid.locate_stars(feh, log_age, np.exp(priors.mass.quantile(rng.random(size))))[2]
            living = np.array([feh, log_age, phase])[:, np.isfinite(phase)][:, : len(pending)]
            stars[:, pending[: living.shape[1]]], pending = living, pending[living.shape[1] :]
            if not len(pending):
                break
        else:
            raise InputError(
                "Hardly any living star of the grid has the mass and age that the priors ask for."
            )
    return stars


def _draw_categories(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw one row index for each column of `weights`."""
    totals = weights.cumsum(axis=0)
    return (totals[:-1] < rng.random(weights.shape[1]) * totals[-1]).sum(axis=0)


def _override(drawn: np.ndarray, true: np.ndarray | float) -> np.ndarray:
    return np.where(np.isfinite(true), true, drawn)
