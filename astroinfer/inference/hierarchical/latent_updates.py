"""Traceable updates of one object's true value, conditional on the population parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.inference.mcmc.metropolis import accept_or_reject
from astroinfer.model import small_linalg
from astroinfer.model.hierarchical.latent_conditional import GaussianApproximation, LatentConditional
from astroinfer.model.hierarchical.level_distribution import LevelDistribution
from astroinfer.model.hierarchical.peaks import Peaks, PeakSearch, find_all_peaks

_CANDIDATE_COUNT = 4
_PROPOSAL_WEIGHTS = (0.65, 0.15, 0.2)  # the fitted Gaussian, a wider one, and the population
_WIDTH_FACTOR = 3.0
_PEAK_CANDIDATES = 32
_PEAK_WEIGHTS = ((1.0, 0.7), (_WIDTH_FACTOR, 0.25), (_WIDTH_FACTOR**3, 0.05))  # (width factor, weight)


def update_latent(conditional: LatentConditional, frame: GaussianApproximation, u: Any, key: Any) -> Any:
    """Take a transition that leaves p(u | θ, y) invariant, or an exact draw where one is available.

    Parameters
    ----------
    conditional
        The object's conditional distribution.
    frame
        The Gaussian fitted to it.
    u
        The current coordinates, shape (d,).
    key
        The JAX random key.

    Returns
    -------
    array
        The new coordinates, shape (d,).
    """
    levels, d = conditional.levels, conditional.size
    if levels.conditional and not levels.cut:
        x = LevelDistribution(
            levels.conditional(conditional.params, conditional.row), conditional.shape
        ).sample(key)
        return conditional.unconstrain_value(x.reshape(d))
    if conditional.is_linear_gaussian:
        return frame.transform_offsets(jax.random.normal(key, (d,)))
    keys = jax.random.split(key, 3)
    noise = jax.random.normal(keys[0], (_CANDIDATE_COUNT + 1, d))
    uniforms = jax.random.uniform(keys[1], (_CANDIDATE_COUNT + 1,))
    population_frame = conditional.population_approximation or frame._replace(
        scale=_WIDTH_FACTOR**2 * frame.scale
    )
    proposals = (
        frame,
        frame._replace(scale=_WIDTH_FACTOR * frame.scale),
        population_frame._replace(scale=1.3 * population_frame.scale),
    )
    narrow_points, wide_points, population_points = (
        proposal.transform_offsets(noise[1:]) for proposal in proposals
    )
    selector = uniforms[1:, None]
    points = jnp.vstack(
        [
            u,
            jnp.where(
                selector < _PROPOSAL_WEIGHTS[0],
                narrow_points,
                jnp.where(selector < 1 - _PROPOSAL_WEIGHTS[2], wide_points, population_points),
            ),
        ]
    )

    # Importance resampling with the current value among the candidates is exact (Andrieu et al. 2010).
    log_densities = jnp.nan_to_num(jax.vmap(conditional.log_joint)(points), nan=-jnp.inf, neginf=-jnp.inf)
    log_proposals = [
        jnp.log(weight)
        - small_linalg.squared_norm(proposal.standardise_points(points)) / 2
        - small_linalg.log_det(proposal.scale)
        for weight, proposal in zip(_PROPOSAL_WEIGHTS, proposals, strict=True)
    ]
    log_weights = log_densities - jnp.logaddexp(jnp.logaddexp(*log_proposals[:2]), log_proposals[2])
    cumulative = jnp.cumsum(jnp.exp(log_weights - log_weights.max()))
    index = jnp.sum(cumulative < uniforms[0] * cumulative[-1])
    u, walk_proposal = points[index], points[index] + small_linalg.matvec(frame.scale, noise[0]) * 2 / d**0.5
    return accept_or_reject(
        keys[2], conditional.log_joint(walk_proposal) - log_densities[index], walk_proposal, u
    )[0]


def resample_peaks(conditional: LatentConditional, search: PeakSearch | None, u: Any, key: Any) -> Any:
    """Update an object with several peaks, by importance resampling from all of them.

    Parameters
    ----------
    conditional
        The object's conditional distribution.
    search
        The search for the peaks of each mixture component.
    u
        The current coordinates, shape (d,), which make the step leave p(u | θ, y) invariant. With None,
        the result is an independent draw, whose bias is of the order of 1 / the number of candidates.
    key
        The JAX random key.

    Returns
    -------
    array
        The new coordinates, shape (d,).
    """
    if conditional.levels.conditional and not conditional.levels.cut:
        x = LevelDistribution(
            conditional.levels.conditional(conditional.params, conditional.row), conditional.shape
        ).sample(key)
        return conditional.unconstrain_value(x.reshape(conditional.size))
    frames, log_masses = find_all_peaks(conditional, search)
    proposal = Peaks(
        GaussianApproximation(
            jnp.concatenate([frames.centre] * len(_PEAK_WEIGHTS)),
            jnp.concatenate([factor * frames.scale for factor, _ in _PEAK_WEIGHTS]),
        ),
        jnp.concatenate([log_masses + np.log(weight) for _, weight in _PEAK_WEIGHTS]),
    )
    normal_key, uniform_key = jax.random.split(key)
    uniforms = jax.random.uniform(uniform_key, (_PEAK_CANDIDATES + 1,))
    indices = _draw_indices(proposal.log_masses, uniforms[1:])
    points = jax.tree.map(lambda array: array[indices], proposal.frames).transform_offsets(
        jax.random.normal(normal_key, (_PEAK_CANDIDATES, conditional.size))
    )
    points = points if u is None else jnp.vstack([u, points])
    log_weights = jax.vmap(conditional.log_joint)(points) - jax.nn.logsumexp(
        proposal.compute_log_kernels(points), axis=-1
    )
    return points[_draw_indices(jnp.where(jnp.isnan(log_weights), -jnp.inf, log_weights), uniforms[0])]


def _draw_indices(log_weights: Any, uniforms: Any) -> Any:
    cumulative = jnp.cumsum(jnp.exp(log_weights - log_weights.max()))
    return jnp.sum(cumulative < uniforms[..., None] * cumulative[-1], axis=-1)
