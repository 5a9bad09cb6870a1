"""Maximisation by L-BFGS in whitened coordinates, for any function that gives its gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np

from astroinfer.inference.optimize.newton import build_laplace_mode
from astroinfer.model.modes import Mode

_INFEASIBLE_LOSS = 1e4  # relative to the start; the line search cannot interpolate a much larger value
_MAX_RESTARTS, _MAX_EVALUATIONS_PER_RESTART = 3, 60
_MIN_RESTART_GAIN = 2.0  # in log density


def maximise_lbfgs(
    function: Callable[[np.ndarray], tuple[Any, Any]],
    start: np.ndarray,
    scale: np.ndarray,
    gradient_tolerance: float = 1e-6,
    max_evaluations: int = 2000,
) -> tuple[np.ndarray, float, bool]:
    """Maximise a function by L-BFGS.

    Parameters
    ----------
    function
        Maps a point, shape (d,), to the value and the gradient.
    start
        The initial point, shape (d,).
    scale
        An approximate square root of the inverse negative Hessian, shape (d, d); or its diagonal.
    gradient_tolerance
        The largest gradient along any column of `scale` at which the iteration stops.
    max_evaluations
        The number of calls of `function` after which no further iteration starts.

    Returns
    -------
    position : numpy.ndarray
        The maximiser, shape (d,); `start` if the value there is not finite.
    value : float
        The value there.
    is_converged : bool
        Whether the gradient or the last improvement was negligible.
    """
    from scipy.optimize import minimize

    multiply = np.multiply if scale.ndim == 1 else np.matmul
    initial = function(start)
    if not np.isfinite(initial_value := float(initial[0])):
        return start, -np.inf, False

    def compute_loss(u: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = function(start + multiply(scale, u)) if u.any() else initial
        if not np.isfinite(value):
            return _INFEASIBLE_LOSS, 0 * u
        return initial_value - float(value), -multiply(np.asarray(gradient), scale)

    options = {"maxfun": max_evaluations, "gtol": gradient_tolerance, "ftol": 1e-14, "maxcor": 30}
    result = minimize(compute_loss, np.zeros(len(start)), jac=True, method="L-BFGS-B", options=options)
    return start + multiply(scale, result.x), initial_value - float(result.fun), bool(result.success)


def find_mode_by_lbfgs(
    evaluate: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    start: np.ndarray,
    scale: np.ndarray | None = None,
    *,
    difference_step: float,
    min_curvature: float,
) -> Mode:
    """Find a local maximum by L-BFGS, preconditioned and restarted with a finite-difference Hessian.

    It suits a density that is costly, or in single precision: `find_mode` takes d + 9 gradients an iteration,
    with differences that need double precision.

    Parameters
    ----------
    evaluate
        Maps points, shape (n, d), to log densities, shape (n,), and gradients, shape (n, d).
    start
        The initial coordinates, shape (d,).
    scale
        An initial square root of the covariance, shape (d, d); by default from the Hessian at `start`.
    difference_step
        The step in each coordinate for the Hessian.
    min_curvature
        The floor of the Hessian's absolute eigenvalues.

    Returns
    -------
    Mode
        The maximum and its Laplace approximation. `log_mass` is -inf if the density is zero at `start`.
    """

    def evaluate_point(z: np.ndarray) -> tuple[Any, Any]:
        log_densities, gradients = evaluate(z[None])
        return log_densities[0], gradients[0]

    def estimate_scale(z: np.ndarray) -> np.ndarray:
        gradients = evaluate(np.vstack([z, z + difference_step * np.eye(len(z))]))[1]
        curvature = np.nan_to_num((gradients[0] - gradients[1:]) / difference_step)
        eigenvalues, eigenvectors = np.linalg.eigh((curvature + curvature.T) / 2)
        return eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), min_curvature))

    z, scale = start, estimate_scale(start) if scale is None else scale
    log_density = evaluate_point(start)[0]
    for _ in range(_MAX_RESTARTS):
        previous_log_density = log_density
        z, log_density, is_converged = maximise_lbfgs(
            evaluate_point, z, scale, 0.1, _MAX_EVALUATIONS_PER_RESTART
        )
        scale = estimate_scale(z)
        if is_converged or not log_density >= previous_log_density + _MIN_RESTART_GAIN:
            break
    return build_laplace_mode(z, scale, log_density)
