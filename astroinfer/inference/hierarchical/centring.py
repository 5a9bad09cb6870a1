"""A pilot run for a hierarchical or large model, whose joint mode says little about its posterior.

Short NUTS chains choose the centring of each coordinate, and give each mode a typical point and a scale.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from astroinfer.inference.mcmc.nuts import CHAIN_COUNT, TARGET_ACCEPTANCE_RATES, NUTSChains
from astroinfer.inference.target import Target
from astroinfer.model.definition import Draws
from astroinfer.model.modes import Mode, ModeSearchResult
from astroinfer.model.posterior import Posterior
from astroinfer.model.sites.centring import choose_centring, compute_coordinates

MAX_DENSE_SIZE = 100
_MAX_PARTITIONED_SIZE = 500
_PILOT_WINDOWS = ((24, 100.0, 6), (32, 10.0, 7), (48, 2.0, 7))  # draws, `max_ratio` of the metric, tree depth
_MAX_START_DEFICIT = 15.0  # in log density
_MIN_SEPARATION = 10.0  # between the chains of distinct modes, in standard deviations of some coordinate
_MAX_DRAWS = 512


def run_pilot(
    posterior: Posterior, search_result: ModeSearchResult, rng: np.random.Generator
) -> tuple[Posterior, ModeSearchResult]:
    """Adapt the coordinates of `posterior`, and replace the maxima of `search_result` by typical points.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    search_result
        Local maxima, by decreasing density, with diagonal scales. Several may belong to one mode.
    rng
        The random generator.

    Returns
    -------
    posterior : Posterior
        The same density, in the adapted coordinates.
    search_result : ModeSearchResult
        A mode for each group of chains that agree.
    """
    best, d = search_result.modes[0], posterior.size
    starts = _select_starts(search_result.modes)
    initial = replace(best, scale=np.diag(best.scale) if d <= MAX_DENSE_SIZE else best.scale)
    chains = NUTSChains(Target(posterior, initial), starts, rng)
    for window, max_ratio, max_depth in _PILOT_WINDOWS:
        trace = chains.draw_trace(window, TARGET_ACCEPTANCE_RATES[0], max_depth)
        points, gradients, log_densities = trace.points, trace.gradients, trace.get_stat("lp")
        if posterior.is_centring_adaptive.any():
            site_posterior: Any = posterior
            standardised = site_posterior.standardise_values(
                posterior.values(points).reshape(-1, len(posterior.space.names))
            )
            standardised = standardised.reshape(3, *points.shape)
            centring = choose_centring(standardised[:, :, window // 5 :], posterior.is_centring_adaptive)
            posterior, points = (
                site_posterior.with_centring(centring),
                compute_coordinates(standardised, centring),
            )
            evaluation = posterior.evaluate(points.reshape(-1, d))
            gradients, log_densities = (
                evaluation.gradient.reshape(points.shape),
                evaluation.log_density.reshape(-1, window),
            )
            chains.move_to(Target(posterior, initial), points[:, -1])
            chains.reset_metric()
        chains.adapt_metric(points, gradients, max_ratio, pool=False)

    points, log_densities, scale = (
        points[:, window // 4 :],
        log_densities[:, window // 4 :],
        chains.metric.scale,
    )
    means, widths = points.mean(axis=1), np.sqrt(points.var(axis=1).mean(axis=0))
    is_near = (np.abs(means[:, None] - means) <= _MIN_SEPARATION * widths).all(axis=-1)
    groups = np.linalg.matrix_power(is_near, CHAIN_COUNT).argmax(axis=1)
    members = sorted((groups == group for group in set(groups)), key=lambda mask: -log_densities[mask].mean())
    failure_reason = search_result.failure_reason
    if len(members) > 1 and scale.ndim == 1:
        if d <= _MAX_PARTITIONED_SIZE:
            scale = np.diag(scale)
        else:
            members, failure_reason = (
                members[:1],
                "the chains found separate modes. Try narrower priors, or ordering",
            )
    modes = [
        _build_typical_mode(posterior, points[mask].reshape(-1, d), log_densities[mask].ravel(), scale)
        for mask in members
    ]
    return posterior, replace(search_result, modes=tuple(modes), failure_reason=failure_reason)


def adapt_centring(posterior: Posterior, draws: Draws) -> Posterior:
    """Return `posterior` in the coordinates that suit its `draws`, by name, each of shape (draws,)."""
    if not posterior.is_centring_adaptive.any():
        return posterior
    site_posterior: Any = posterior
    values = np.column_stack([draws[name] for name in posterior.space.names])
    standardised = site_posterior.standardise_values(values[:: -(-len(values) // _MAX_DRAWS)])
    return site_posterior.with_centring(
        choose_centring(standardised[:, None], posterior.is_centring_adaptive)
    )


def _select_starts(maxima: tuple[Mode, ...]) -> np.ndarray:
    """Return the highest maximum and the competitive ones farthest from it and each other; (chains, d)."""
    best = maxima[0]
    positions = np.array(
        [mode.position for mode in maxima if mode.log_mass > best.log_mass - _MAX_START_DEFICIT]
    )
    indices = [0]
    while len(indices) < CHAIN_COUNT:
        distances = (((positions[:, None] - positions[indices]) / best.scale) ** 2).sum(axis=-1)
        indices.append(int(distances.min(axis=1).argmax()))
    return positions[indices]


def _build_typical_mode(
    posterior: Posterior, points: np.ndarray, log_densities: np.ndarray, scale: np.ndarray
) -> Mode:
    """Return a mode at the mean of `points`, or at the best of them if a curved posterior misses the mean."""
    mean = points.mean(axis=0)
    is_typical = posterior.evaluate(mean[None]).log_density[0] > log_densities.mean()
    return Mode(mean if is_typical else points[log_densities.argmax()], scale, float(log_densities.mean()))
