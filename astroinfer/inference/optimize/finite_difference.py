"""Mode finding without gradients, for a density that has small discontinuities or is slow to compile."""

import numpy as np

from astroinfer.model.modes import Mode
from astroinfer.model.posterior import Posterior

_STEP = 0.3  # of the finite differences, in posterior widths
_DAMPINGS = np.array([0, 0.1, 0.3, 1, 3, 10, 100, 1e3])
_MAX_STEP, _MIN_CURVATURE = 1.5, 0.16  # in the unconstrained coordinates
_MAX_WIDTH_GROWTH, _MAX_LOG_CURVATURE_CHANGE = 4.0, 1.0  # in one iteration


def refine_mode(
    posterior: Posterior, z: np.ndarray, scale: np.ndarray, steps: int
) -> tuple[np.ndarray, float]:
    """Take Newton steps with finite differences as wide as `scale`, which smooth over small discontinuities.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    z
        The initial coordinates, shape (d,).
    scale
        The finite-difference steps as columns, shape (d, k). The search stays in their span.
    steps
        The number of Newton steps, at least 1.

    Returns
    -------
    position : numpy.ndarray
        The final coordinates, shape (d,).
    log_density : float
        The log posterior density there; -inf if it is not finite at the start.
    """
    for _ in range(steps):
        log_densities = posterior.evaluate(z + np.vstack([scale.T, -scale.T, 0 * z]), False).log_density
        if not np.isfinite(log_densities[-1]):
            return z, -np.inf
        forward, backward = np.fmax(log_densities[:-1], log_densities[-1] - 50).reshape(2, -1)
        curvature = np.maximum(2 * log_densities[-1] - forward - backward, 0.5)
        candidates = z + np.outer([0, 0.3, 0.6, 1], scale @ ((forward - backward) / (2 * curvature)))
        log_densities = np.nan_to_num(posterior.evaluate(candidates, False).log_density, nan=-np.inf)
        z = candidates[log_densities.argmax()]
    return z, float(log_densities.max())


def find_mode_by_differences(
    posterior: Posterior, start: np.ndarray, scale: np.ndarray, steps: int, gain: float = 1.0
) -> Mode:
    """Find a local maximum by the damped Newton method, with a Hessian from differences of the density.

    It compiles no gradient. The differences are a fraction of the current posterior widths.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    start
        The initial coordinates, shape (d,).
    scale
        Estimates of the posterior's widths, as columns; shape (d, k). The search stays in their span.
    steps
        The maximum number of iterations, each of about k² / 2 evaluations.
    gain
        The increase in log density below which the iteration stops, once the widths are stable.

    Returns
    -------
    Mode
        The maximum. Its `scale` has shape (d, k), and its `log_mass` is Laplace's estimate within their span;
        -inf if the density is not finite at `start`.
    """
    z, count = start, scale.shape[1]
    axes, (first, second) = _STEP * np.eye(count), np.triu_indices(count, 1)
    stencil = np.vstack([np.zeros(count), axes, -axes, axes[first] + axes[second]])
    for _ in range(steps):
        log_densities = posterior.check(posterior.evaluate(z + stencil @ scale.T, False)).log_density
        if not np.isfinite(log_density := log_densities[0]):
            return Mode(z, scale, -np.inf)
        differences = np.fmax(log_densities[1:] - log_density, -1e4)
        forward, backward, pairs = np.split(differences, [count, 2 * count])
        curvature = np.diag(-forward - backward)
        curvature[first, second] = curvature[second, first] = forward[first] + forward[second] - pairs
        eigenvalues, rotation = np.linalg.eigh(curvature / _STEP**2)
        # Absolute eigenvalues make the step move away from saddle points.
        directions, gradient = scale @ rotation, (forward - backward) @ rotation / (2 * _STEP)
        smallest = np.maximum(_MIN_CURVATURE * (directions**2).sum(axis=0), 1 / _MAX_WIDTH_GROWTH**2)
        eigenvalues = np.maximum(np.abs(eigenvalues), smallest)
        displacements = gradient / (eigenvalues + _DAMPINGS[:, None]) @ directions.T
        candidates = z + displacements / np.maximum(
            1, np.abs(displacements).max(axis=1, keepdims=True) / _MAX_STEP
        )
        improvements = np.fmax(posterior.evaluate(candidates, False).log_density - log_density, -np.inf)
        scale, improvement = directions / np.sqrt(eigenvalues), improvements.max()
        if improvement > 0:
            z = candidates[improvements.argmax()]
        previous_log_density = log_density
        z, log_density = refine_mode(posterior, z, scale, 2)  # these steps reuse the Hessian's axes
        is_stable = np.abs(np.log(eigenvalues)).mean() < _MAX_LOG_CURVATURE_CHANGE
        if is_stable and log_density < previous_log_density + gain:
            break
    log_volume = (np.linalg.slogdet(scale.T @ scale)[1] + count * np.log(2 * np.pi)) / 2
    return Mode(z, scale, float(log_density + log_volume))
