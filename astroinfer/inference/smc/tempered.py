"""Tempered sequential Monte Carlo from the prior.

Particles move by differential evolution (ter Braak 2006), which adapts to the shape of each mode.
Independent populations take the role of chains in the diagnostics.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.inference.convergence import (
    ConvergenceReport,
    StoppingCriteria,
    diagnose_draws,
    sample_until_converged,
)
from astroinfer.inference.optimize.newton import find_mode
from astroinfer.inference.sampler import SamplerResult, draw_key_data, wrap_key_data
from astroinfer.inference.smc.tempering import TemperingResult, run_tempering
from astroinfer.inference.target import Target, compute_log_partition
from astroinfer.model.modes import Mode, ModeSearchResult, deduplicate_modes
from astroinfer.model.posterior import Posterior, PosteriorSpec
from astroinfer.runtime import checkpoints
from astroinfer.runtime.threads import thread_map

PARTICLE_COUNT = 512
MAX_ROWS = 20_000
_MAX_STAGES = 300
_MAX_STARTS = 32
_REMEDY = "Try narrower priors, or --sampler auto"


def search_modes(posterior: Posterior, rng: np.random.Generator) -> ModeSearchResult:
    """Find the modes that contain particles, each time starting at the particle farthest from known modes.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    rng
        The random generator.

    Returns
    -------
    ModeSearchResult
        The distinct modes.
    """
    points = _run_populations(_create_global_target(posterior), rng, 2)[0].reshape(-1, posterior.size)
    modes: list[Mode] = []
    squared_distance = rng.uniform(1e300, 2e300, len(points))
    while len(modes) < _MAX_STARTS and squared_distance.max() > 2 * posterior.size + 16:
        start_index = squared_distance.argmax()
        modes.append(find_mode(posterior, points[start_index]))
        offsets = np.linalg.solve(modes[-1].scale, (points - modes[-1].position).T)
        squared_distance = np.minimum(squared_distance, (offsets**2).sum(axis=0))
        squared_distance[start_index] = 0
    return ModeSearchResult(tuple(deduplicate_modes(modes, posterior.space.angles)))


def sample_smc(target: Target, criteria: StoppingCriteria, rng: np.random.Generator) -> SamplerResult:
    """Add independent populations until they agree and reach the target ESS.

    Parameters
    ----------
    target
        The density to sample: the posterior restricted to one mode.
    criteria
        The target ESS and the budget.
    rng
        The random generator.

    Returns
    -------
    SamplerResult
        The draws, their diagnostics and any failure reason.
    """
    points, results = _run_populations(target, rng, 4)
    values = target.posterior.values(points)

    def add_populations(_: ConvergenceReport) -> bool:
        nonlocal points, values
        if points[..., 0].size > 8 * criteria.budget * max(criteria.ess, 1000):
            return False
        new_points, new_results = _run_populations(target, rng, len(points) // 2)
        points = np.concatenate([points, new_points])
        values = target.posterior.values(points)
        results.extend(new_results)
        return True

    report = sample_until_converged(
        lambda: diagnose_draws(criteria.monitor(values)), add_populations, criteria, _REMEDY
    )
    failure_reason, d = report.failure_reason, points.shape[-1]
    log_densities = target.log_density(np.vstack([target.mode.position, points[:, ::16].reshape(-1, d)]))
    if (
        any(result.failure_reason for result in results)
        or log_densities[1:].max() < log_densities[0] - 2 * d - 5
    ):
        failure_reason = f"the particles never reached the posterior's peak. {_REMEDY}"
    details = {"temperatures": max(result.step_count for result in results)}
    return SamplerResult("smc", points, values, dict(report.diagnostics), {}, failure_reason, details=details)


def estimate_log_evidence(
    posterior: Posterior, rng: np.random.Generator, particle_count: int = PARTICLE_COUNT
) -> float:
    """Estimate ln Z over the whole prior from one population.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    rng
        The random generator.
    particle_count
        The size of the population.

    Returns
    -------
    float
        The estimate; NaN if the tempering did not finish.
    """
    (result,) = _run_populations(_create_global_target(posterior), rng, 1, particle_count)[1]
    return np.nan if result.failure_reason else result.log_evidence


def _create_global_target(posterior: Posterior) -> Target:
    return Target(posterior, Mode(np.zeros(posterior.size), np.eye(posterior.size), 0.0))


def _run_populations(
    target: Target, rng: np.random.Generator, population_count: int, particle_count: int = PARTICLE_COUNT
) -> tuple[np.ndarray, list[TemperingResult]]:
    """Return independent populations' particles, shape (populations, particles, d), and their results."""
    posterior = target.posterior
    starts = posterior.sample_prior(rng, population_count * particle_count)
    target.log_density(starts[:64])  # raises on a NaN, which the stages would ignore
    for axis in np.eye(posterior.size)[posterior.space.angles]:  # draw each angle's period from its window
        nearest = ((target.mode.position - starts) @ axis / (2 * np.pi)).round()
        copies = starts + 2 * np.pi * (nearest + np.arange(-1, 2)[:, None])[..., None] * axis
        scores = compute_log_partition(copies, _get_angle_windows(target.region)) + rng.gumbel(
            size=copies.shape[:2]
        )
        starts = copies[scores.argmax(axis=0), np.arange(len(starts))]
    starts = starts.reshape(population_count, particle_count, -1)
    program = target.program(_move_particles, starts[0], np.float64(0), np.int64(0), draw_key_data(rng))

    def temper_population(job: tuple[np.ndarray, np.random.Generator]) -> tuple[np.ndarray, TemperingResult]:
        points, generator = job

        def run_moves(start: np.ndarray, beta: float, move_count: int) -> list[np.ndarray]:
            inputs = start, np.float64(beta), np.int64(move_count), draw_key_data(generator)
            return [np.asarray(array) for array in checkpoints.run_checkpointed_step(program, *inputs)]

        def move_particles(indices: np.ndarray, beta: float) -> None:
            nonlocal points, log_likelihoods
            points, log_likelihoods = run_moves(points[indices], beta, 8 + 6 * posterior.size)

        log_likelihoods = run_moves(points, 0, 0)[1]
        result = run_tempering(
            lambda: log_likelihoods,
            move_particles,
            particle_count,
            generator,
            max_steps=_MAX_STAGES,
        )
        return points, result

    populations = list(thread_map(temper_population, zip(starts, rng.spawn(population_count), strict=True)))
    return np.array([points for points, _ in populations]), [result for _, result in populations]


def _get_angle_windows(region: Mapping[str, Any]) -> dict[str, Any]:
    """Return the angle windows of `region`. They are part of the prior, which they make proper."""
    return {name: region[name] for name in ("centre", "angles")}


def _move_particles(
    spec: PosteriorSpec,
    arguments: Mapping[str, Any],
    region: Any,
    points: Any,
    beta: Any,
    move_count: Any,
    key: Any,
) -> tuple[Any, Any]:
    """Apply `move_count` Metropolis moves at inverse temperature `beta`; return the points and their ln L."""
    particle_count, d = points.shape

    @jax.vmap
    def compute_log_terms(z: Any) -> tuple[Any, Any]:
        log_window = compute_log_partition(z, _get_angle_windows(region))
        log_prior = spec.space.forward(z, arguments["numbers"], arguments["data"])[1].sum() + log_window
        log_likelihood = (
            spec.compute_density_terms(z, arguments)[2] + compute_log_partition(z, region) - log_window
        )
        return log_prior, jnp.where(log_likelihood > -1e100, log_likelihood, -1e100)

    def run_move(index: Any, state: tuple) -> tuple:
        z, log_prior, log_likelihood = state
        uniform = jax.random.uniform(jax.random.fold_in(wrap_key_data(key), index), (4, particle_count))
        first, second = points[(uniform[:2] * particle_count).astype(int)]
        factor = jnp.where(uniform[2] > 0.9, 1.0, 2.4 / d**0.5 * (0.02 + uniform[2]))
        proposed = z + factor[:, None] * (first - second)
        new_log_prior, new_log_likelihood = compute_log_terms(proposed)
        log_acceptance = new_log_prior - log_prior + beta * (new_log_likelihood - log_likelihood)
        is_accepted = jnp.log(uniform[3]) < log_acceptance
        return (
            jnp.where(is_accepted[:, None], proposed, z),
            jnp.where(is_accepted, new_log_prior, log_prior),
            jnp.where(is_accepted, new_log_likelihood, log_likelihood),
        )

    z, _, log_likelihood = jax.lax.fori_loop(0, move_count, run_move, (points, *compute_log_terms(points)))
    return z, log_likelihood
