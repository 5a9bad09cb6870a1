"""The rejuvenation step of SMC: Metropolis moves whose proposals are fitted to the particles."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from astroinfer.inference.student_t_mixture import StudentTMixture
from astroinfer.model.modes import Mode, subtract_periodic

LogDensity = Callable[[np.ndarray], np.ndarray]
_MAX_ROUNDS = 40
PROPOSAL_DOF = 5
_STRATUM_EDGES = np.array([0, 0.1, 0.35, 0.65, 0.9, 1])


def rejuvenate_particles(
    points: np.ndarray,
    log_density_fn: LogDensity,
    angles: np.ndarray,
    rng: np.random.Generator,
    max_correlation: float,
) -> tuple[np.ndarray, bool]:
    """Move equally weighted particles until they are decorrelated from their initial positions.

    Each half takes its proposals from the other, which leaves the target invariant. The proposals are a
    Student t mixture stratified along a slowly mixing coordinate, which follows a curved ridge, and
    differential evolution (ter Braak 2006).

    Parameters
    ----------
    points
        The particles' coordinates, shape (n, d).
    log_density_fn
        Maps coordinates, shape (m, d), to the target's log density, shape (m,).
    angles
        Whether each coordinate is an angle, shape (d,).
    rng
        The random generator.
    max_correlation
        The maximum rank correlation of any coordinate, or of the log density, with its initial value.

    Returns
    -------
    points : numpy.ndarray
        The new coordinates, shape (n, d).
    is_decorrelated : bool
        Whether `max_correlation` was reached within the round limit.
    """
    size, d = points.shape
    points, log_densities, has_moved = points.copy(), log_density_fn(points), np.zeros(size, dtype=bool)
    halves, origin = (slice(size // 2), slice(size // 2, None)), _compute_centre(points, angles)

    def compute_ranks() -> np.ndarray:
        order = np.vstack([subtract_periodic(points, origin, angles).T, log_densities]).argsort().argsort()
        return (order - (size - 1) / 2) / (size / np.sqrt(12))

    def apply_metropolis(half: slice, proposed: np.ndarray, log_hastings: np.ndarray | float) -> np.ndarray:
        proposed_log_densities = log_density_fn(proposed)
        is_accepted = (
            -rng.exponential(size=len(proposed_log_densities))
            < proposed_log_densities - log_densities[half] + log_hastings
        )
        points[half][is_accepted] = proposed[is_accepted]
        log_densities[half][is_accepted] = proposed_log_densities[is_accepted]
        has_moved[half] |= is_accepted
        return is_accepted

    initial_ranks, correlations = compute_ranks(), np.ones(d + 1)
    for _ in range(_MAX_ROUNDS):
        axis_weights = correlations[:d].clip(0.01) ** 4
        for half, complement in (halves, halves[::-1]):
            mixture = _build_stratified_proposal(
                points[complement], angles, rng.choice(d, p=axis_weights / axis_weights.sum())
            )
            count = len(points[half])
            draws = mixture.sample(rng, 3 * count)
            current_log_q, *proposal_log_qs = np.split(
                mixture.evaluate_density(np.vstack([points[half], draws]))[0], 4
            )
            for proposed, log_q in zip(np.split(draws, 3), proposal_log_qs, strict=True):
                current_log_q = np.where(
                    apply_metropolis(half, proposed, current_log_q - log_q), log_q, current_log_q
                )
            for _ in range(2):
                # One step in ten uses the full difference, which can jump between modes.
                step_scales = np.where(
                    rng.uniform(size=count) < 0.1, 1, 2 / np.sqrt(d) * 10 ** rng.uniform(-1, 0, count)
                )
                first, second = points[complement][rng.integers(len(points[complement]), size=(2, count))]
                apply_metropolis(
                    half, points[half] + step_scales[:, None] * subtract_periodic(first, second, angles), 0.0
                )
        correlations = (initial_ranks * compute_ranks()).mean(axis=1)
        if correlations.max() < max_correlation and has_moved.mean() > 1 - max_correlation / 4:
            return points, True
    return points, False


def _compute_centre(points: np.ndarray, angles: np.ndarray) -> np.ndarray:
    centre = points.mean(axis=0)
    centre[angles] = np.angle(np.exp(1j * points[:, angles]).mean(axis=0))
    return centre


def _build_stratified_proposal(points: np.ndarray, angles: np.ndarray, axis: int) -> StudentTMixture:
    """Match one component to the moments of all the points, and one to each large stratum along `axis`."""
    origin, d = _compute_centre(points, angles), len(angles)
    steps = subtract_periodic(points, origin, angles)
    steps, total_covariance = steps[steps[:, axis].argsort()], np.atleast_2d(np.cov(steps.T))
    total_covariance = total_covariance + np.diag(1e-12 * total_covariance.diagonal() + 1e-300)
    modes = [Mode(origin + steps.mean(axis=0), np.linalg.cholesky(total_covariance), 0.0)]
    weights = [0.25 * len(steps)]
    for stratum in (steps[low:high] for low, high in pairwise((_STRATUM_EDGES * len(steps)).astype(int))):
        if len(stratum) > 4 * d:
            covariance = np.atleast_2d(np.cov(stratum.T)) + total_covariance * d / len(stratum) / 4
            modes.append(Mode(origin + stratum.mean(axis=0), np.linalg.cholesky(covariance), 0.0))
            weights.append(len(stratum))
    return StudentTMixture.from_modes(modes, np.array(weights), PROPOSAL_DOF, angles)
