"""Simulation of a cluster star by star: masses, companions, depths and field stars."""

from collections.abc import Sequence

import numpy as np

from astroinfer.sdk import Data, Parameter, Params, Problem, by_base
from astroinfer_isochrone.model import cluster
from astroinfer_isochrone.model.bands import BANDS
from astroinfer_isochrone.model.cluster_sequence import (
    BINARY_SEGMENT_COUNT,
    STRAGGLER_AGE_OFFSETS,
    add_companions,
    compute_isochrones,
    interpolate_ramps,
)
from astroinfer_isochrone.model.columns import list_channels
from astroinfer_isochrone.model.grid import compute_error_scale
from astroinfer_isochrone.model.priors import kroupa_cdf
from astroinfer_isochrone.star_simulation import add_noise, simulate_parallax

_MIN_MASS = 0.6  # solar masses, or half the turn-off's mass if that is less


def simulate_cluster(
    problem: Problem, parameters: Sequence[Parameter], rng: np.random.Generator
) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """Draw parameters from their priors, and stars with the table's errors.

    Field stars are members displaced in distance.

    Returns
    -------
    truth, columns
        The parameter values; and the measurements, ``mass_true`` and ``kind_true``, shape (stars,).
    """
    values = {
        parameter.name: float(parameter.prior.sample(rng, 1)[0] if parameter.free else parameter.prior)
        for parameter in parameters
    }
    columns, count, params = problem.data.columns, len(problem.data), by_base(values, np.array)
    names = list_channels(columns)
    data = cluster.build_constants(problem, names, next(name for name in names if name in BANDS))
    is_field, is_straggler, is_binary = (
        rng.random(count) < values[f"{kind}_fraction"] for kind in ("field", "straggler", "binary")
    )
    isochrone_index = np.where(is_straggler, rng.integers(1, len(STRAGGLER_AGE_OFFSETS) + 1, count), 0)
    ratio = rng.random(count) * (is_binary & ~is_straggler)
    mean, mass, log_teff = _compute_star_models(params, data, isochrone_index, ratio, rng)

    distance = np.abs(values["distance"] + values["size"] * rng.normal(size=count))
    distance = np.where(is_field, values["distance"] * np.exp(0.7 * rng.normal(size=count)), distance)
    mean += 5 * np.log10(distance / values["distance"]) * data["is_magnitude"][:, None]
    scatter = float(np.hypot(data["min_scatter"], values["scatter"]))
    measurements = add_noise(mean, compute_error_scale(log_teff) + 2 * is_field, names, scatter, columns, rng)
    measurements |= simulate_parallax(columns, 1000 / distance + values["parallax_zero"], rng)
    kind = np.select([is_field, is_straggler, is_binary], ["field", "straggler", "binary"], "single")
    return values, measurements | {"mass_true": mass, "kind_true": kind}


def _compute_star_models(
    params: Params, data: Data, isochrone_index: np.ndarray, ratio: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Draw masses and reddenings. Return the channels, shape (channels, stars), the masses and log Teff."""
    isochrones, stars = (
        compute_isochrones(params, data),
        np.empty((len(data["is_magnitude"]) + 2, len(ratio))),
    )
    turn_offs = isochrones.mass[:, BINARY_SEGMENT_COUNT]
    for i, masses in enumerate(isochrones.mass):
        limits = (0.95 * turn_offs[0], turn_offs[i]) if i else (min(_MIN_MASS, turn_offs[0] / 2), masses[-1])
        (low, high), rows = kroupa_cdf(np.array(limits)), np.flatnonzero(isochrone_index == i)
        mass = np.interp(low + (high - low) * rng.random(len(rows)), kroupa_cdf(masses), masses)
        primary, reddening, log_teff = (
            interpolate_ramps(mass, masses, values)
            for values in (isochrones.channels[:, i], isochrones.reddening[:, i], isochrones.log_teff[i])
        )
        excess = params["ebv"] * params["differential_reddening"] * rng.normal(size=len(rows))
        channels = add_companions(primary, ratio[rows] * mass, isochrones, data) + reddening * excess
        stars[:, rows] = np.vstack([channels, mass, log_teff])
    return stars[:-2], stars[-2], stars[-1]
