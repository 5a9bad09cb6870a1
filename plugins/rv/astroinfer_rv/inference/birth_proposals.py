"""Birth proposals for one planet, from the periodogram of the other planets' residuals."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from astroinfer.sdk import PiecewiseConstantDensity, Prior, StudentTMixture, compute_moments
from astroinfer_rv.inference.period_search import get_frequency_range, search_periods
from astroinfer_rv.model.residuals import compute_residuals
from astroinfer_rv.model.whitened_posterior import WhitenedPosterior

_ORBIT_COUNT = 10
_MIN_SPLIT_LOG_GAIN = 5.0
_ROTATION_BAND = 0.04  # in log frequency
_MAX_LOG_GAIN = 20.0  # cap on a grid's log gain, so that secondary peaks are still proposed


class BirthProposal(NamedTuple):
    """Proposals for one planet, conditional on the others.

    Attributes
    ----------
    background
        The prior mixed with periodogram-weighted grids.
    mixture
        `background` mixed with components at the best single orbits.
    log_gain
        The increase in ln L at the highest periodogram peak.
    """

    background: StudentTMixture
    mixture: StudentTMixture
    log_gain: float


def build_prior_mixtures(model: WhitenedPosterior, rng: np.random.Generator) -> list[StudentTMixture]:
    """Build a proposal that covers the prior of each block of coordinates.

    Parameters
    ----------
    model
        The posterior for one planet count.
    rng
        Source of random numbers.

    Returns
    -------
    list[StudentTMixture]
        One mixture for each of ``model.blocks``.
    """
    z = model.compute_coordinates(model.sample_prior(rng, 256)) if model.nonlinear_size else np.zeros((2, 0))
    mixtures = []
    for i, block in enumerate(model.blocks):
        period = model.priors.get(f"period[{i}]")
        grid = _build_frequency_density(period, np.zeros(0)) if isinstance(period, Prior) else None
        mixtures.append(StudentTMixture.from_component(*compute_moments(z[:, block]), grid))
    return mixtures


def build_birth_proposals(
    model: WhitenedPosterior,
    planet: int,
    values: Mapping[str, Any],
    prior_mixture: StudentTMixture,
    rng: np.random.Generator,
    filters_activity: bool = True,
) -> BirthProposal:
    """Build two proposals for one planet, conditional on the others.

    Parameters
    ----------
    model
        The posterior for one planet count.
    planet
        Planet index, from 0.
    values
        One draw of the other planets and the noise, by full name.
    prior_mixture
        The planet's mixture from `build_prior_mixtures`.
    rng
        Source of random numbers.
    filters_activity
        As for `compute_residuals`.

    Returns
    -------
    BirthProposal
        The proposals.
    """
    period, ecc = model.priors[f"period[{planet}]"], model.priors[f"ecc[{planet}]"]
    if not isinstance(period, Prior) or np.ptp(get_frequency_range(period)) * model.phase_baseline < 1:
        return BirthProposal(prior_mixture, prior_mixture, 0.0)
    max_ecc = float(ecc.quantile(0.999)) if isinstance(ecc, Prior) else ecc
    search_result = search_periods(
        compute_residuals(model.data, values, planet, filters_activity),
        get_frequency_range(period),
        max_ecc,
        rng,
    )
    log_gain = search_result.residuals.compute_log_likelihood_gain(search_result.delta_chi_square)
    max_log_gain = float(log_gain.max())
    log_gain *= _MAX_LOG_GAIN / max(max_log_gain, _MAX_LOG_GAIN)
    peak_mixture = prior_mixture
    if model.linear_phases[planet]:  # centre K on the amplitude of the highest peaks
        index = list(model.blocks[planet]).index(model.space.coordinates.index(f"k[{planet}]"))
        centre, covariance = prior_mixture.centres[0].copy(), np.diag(prior_mixture.covariances[0].diagonal())
        centre[index] = np.log(np.median(search_result.circular_orbits[:3, 3]) + 1e-6)
        covariance[index, index] = 1.0
        peak_mixture = StudentTMixture.from_component(centre, covariance)
    grids = (
        _build_frequency_density(period, search_result.frequency, power * log_gain) for power in (1, 0.5)
    )
    background = StudentTMixture.from_mixtures(
        [(1, prior_mixture), *((1, replace(peak_mixture, grids=(grid,))) for grid in grids)]
    )
    if not model.linear_phases[planet]:
        return BirthProposal(background, background, max_log_gain)
    orbits = _build_orbit_mixture(model, planet, search_result.orbits, search_result.scores, prior_mixture)
    return BirthProposal(
        background, StudentTMixture.from_mixtures([(0.6, background), (0.4, orbits)]), max_log_gain
    )


def build_split_proposal(
    model: WhitenedPosterior, values: Mapping[str, Any], prior_mixtures: Sequence[StudentTMixture]
) -> dict[int, StudentTMixture]:
    """Propose two nearly circular orbits near a 2:1 ratio in place of an eccentric one, if they fit better.

    The eccentric orbit absorbs the inner planet's signal, so its residuals give no birth proposal there.

    Parameters
    ----------
    model
        The posterior for one planet count.
    values
        One draw for one planet fewer, by full name.
    prior_mixtures
        The result of `build_prior_mixtures`.

    Returns
    -------
    dict[int, StudentTMixture]
        Mixtures for the orbit that is split and for the last planet; empty if no split fits better.
    """
    new, proposals, best_gain = model.planet_count - 1, {}, _MIN_SPLIT_LOG_GAIN
    for planet in range(new):
        if not any({planet, new} <= set(group) for group in model.groups) or not model.linear_phases[new]:
            continue
        without, current = (compute_residuals(model.data, values, i, False) for i in (planet, None))
        orbits, variance = without.fit_sinusoid_pair(1 / float(values[f"period[{planet}]"]))
        gain = len(current.time) / 2 * np.log(current.chi_square * current.typical_error**2 / variance)
        low, high = get_frequency_range(model.priors[f"period[{new}]"])
        if gain > best_gain and low < orbits[:, 0].min() and orbits[:, 0].max() < high:
            best_gain = gain
            proposals = {
                i: _build_orbit_mixture(model, i, orbit[None], np.zeros(1), prior_mixtures[i])
                for i, orbit in zip((planet, new), orbits, strict=True)
            }
    return proposals


def build_rotation_births(
    model: WhitenedPosterior, values: Mapping[str, Any], prior_mixtures: Sequence[StudentTMixture]
) -> list[StudentTMixture]:
    """Add coherent rotation at the residuals' periodogram peaks to the noise blocks' prior mixtures.

    Parameters
    ----------
    model
        The posterior for one planet count, with ``noise=auto``.
    values
        One draw, by full name.
    prior_mixtures
        The result of `build_prior_mixtures`.

    Returns
    -------
    list[StudentTMixture]
        One mixture for each noise block.
    """
    mixtures, period = list(prior_mixtures[model.planet_count :]), model.priors["gp_period"]
    if not isinstance(period, Prior):
        return mixtures
    residuals, (low, high) = compute_residuals(model.data, values, None, False), get_frequency_range(period)
    frequency, power = residuals.compute_periodogram(low, 2 * high)
    # A rotation signal is coherent for a few turns, so its power is summed over a band of frequencies.
    bands = (np.log(frequency / low) / _ROTATION_BAND).astype(int)
    order = np.argsort(-power)
    peaks = frequency[order[np.sort(np.unique(bands[order], return_index=True)[1])[:_ORBIT_COUNT]]]
    periods, harmonics = np.concatenate([1 / peaks, 2 / peaks]), np.repeat([0.25, 0.75], len(peaks))
    is_allowed = (periods > 1 / high) & (periods < 1 / low)
    rotation = {
        "gp_amplitude": 0.7 * np.std(residuals.columns[:, 0] / residuals.weight) * residuals.typical_error
    }
    rotation |= {"gp_period": periods[is_allowed], "gp_harmonic": harmonics[is_allowed], "gp_quality": 15.0}
    centres, shifted = (
        model.compute_coordinates({**values, **rotation, "gp_period": rotation["gp_period"] * factor})
        for factor in (1, 1 - _ROTATION_BAND / 2)
    )
    for i, block in enumerate(model.blocks[model.planet_count :]):
        if "gp_period" in (names := [model.space.coordinates[j] for j in block]) and is_allowed.any():
            is_set, prior = np.isin(names, list(rotation)), mixtures[i]
            means = np.where(is_set, np.clip(centres[:, block], -6, 6), prior.centres[0])
            variances = np.where(is_set, 0.5, prior.covariances[0].diagonal()) * np.ones_like(means)
            variances[:, names.index("gp_period")] = (
                np.clip(np.ptp([centres, shifted], axis=0).max(axis=1), 1e-3, 1) ** 2
            )
            weights, covariances = (
                np.full(len(means), 1 / len(means)),
                variances[:, :, None] * np.eye(len(block)),
            )
            peak_mixture = StudentTMixture(weights, means, covariances, (None,) * len(means))
            mixtures[i] = StudentTMixture.from_mixtures([(0.4, prior), (0.6, peak_mixture)])
    return mixtures


def _build_frequency_density(
    period: Prior, frequency: np.ndarray, log_gain: np.ndarray | None = None
) -> PiecewiseConstantDensity:
    """Return the period's prior in log frequency, times exp(`log_gain`) interpolated over `frequency`."""
    min_period, max_period = period.quantile(np.array([1e-9, 1 - 1e-9]))
    nodes = -np.linspace(np.log(max_period), np.log(min_period), 256)
    edges = np.union1d(nodes, np.log(frequency))
    masses = np.maximum(np.diff(np.interp(edges, nodes, 1 - period.cdf(np.exp(-nodes)))), 0)
    if log_gain is not None:
        edge_log_gains = np.interp(edges, np.log(frequency), log_gain)
        masses *= np.exp(np.maximum(edge_log_gains[1:], edge_log_gains[:-1]))
    return PiecewiseConstantDensity(edges, masses)


def _build_orbit_mixture(
    model: WhitenedPosterior,
    planet: int,
    orbits: np.ndarray,
    scores: np.ndarray,
    prior_mixture: StudentTMixture,
) -> StudentTMixture:
    """Place a component at each of the best orbits, whose short periastron passages a grid would miss."""
    frequency, ecc, periastron, k, _ = orbits[:_ORBIT_COUNT].T
    phase = 2 * np.pi * frequency * (model.data["epoch"] - model.data["centre"] - periastron)
    orbit = {"period": 1 / frequency, "k": k + 1e-6, "ecc": np.maximum(ecc, 0.02), "mean_anomaly": phase}
    values = {name: np.full(len(k), model.priors[name].spread[0]) for name in model.space.coordinates}
    centres = model.compute_coordinates(
        values | {f"{name}[{planet}]": element for name, element in orbit.items()}
    )
    centres, width_factor = centres[:, model.blocks[planet]], (1 - ecc) ** 0.75
    widths = {"period": np.minimum(0.1 * width_factor / (frequency * model.phase_baseline), 0.3), "k": 0.7}
    if model.uses_eccentricity_plane(planet):
        widths |= dict.fromkeys(("ecc", "mean_anomaly"), 0.3 * width_factor)
    variances = np.tile(prior_mixture.covariances[0].diagonal(), (len(k), 1))
    for j, index in enumerate(model.blocks[planet]):
        if (base := model.space.coordinates[index].partition("[")[0]) in widths:
            variances[:, j] = np.square(widths[base])
        else:
            centres[:, j] = prior_mixture.centres[0, j]
    weights = np.exp(np.maximum(scores[:_ORBIT_COUNT] - scores[0], -6) / 2)
    covariances = variances[:, :, None] * np.eye(variances.shape[1])
    return StudentTMixture(weights / weights.sum(), centres, covariances, (None,) * len(k))
