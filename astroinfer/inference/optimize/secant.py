"""Mode finding by a secant method, for a posterior that is smooth only on the scale of its width.

A sharp break in a population density makes the likelihood's gradient discontinuous at every object. The
local Hessian misses that curvature, so it is estimated from gradients one standard deviation apart.
"""

from collections.abc import Sequence

import numpy as np

from astroinfer.errors import ModelError
from astroinfer.inference.optimize.newton import build_laplace_mode, select_best_step
from astroinfer.model.modes import Mode, ModeSearchResult, deduplicate_modes
from astroinfer.model.posterior import Posterior

_PRIOR_DRAW_COUNT, _MAX_STARTS, _MAX_ITERATIONS = 64, 6, 40
_DAMPINGS = np.array([0, 0.1, 1, 10])
_MAX_WIDTH = 1.8  # that of a uniform prior, in coordinates


def search_modes(posterior: Posterior, rng: np.random.Generator) -> ModeSearchResult:
    """Optimise from the best prior draws, until three starts have reached the dominant mode.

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
    points = posterior.sample_prior(rng, _PRIOR_DRAW_COUNT)
    log_densities = np.nan_to_num(posterior.check(posterior.evaluate(points)).log_density, nan=-np.inf)
    maxima: list[Mode] = []
    for start in points[np.argsort(-log_densities)[:_MAX_STARTS]]:
        maxima.append(find_mode_by_secant(posterior, start, known_modes=maxima))
        if sum(candidate is max(maxima, key=lambda maximum: maximum.log_mass) for candidate in maxima) == 3:
            break
    if not (modes := deduplicate_modes(maxima, posterior.space.angles)):
        raise ModelError("The likelihood is zero at every draw tried from the priors. Check them.")
    return ModeSearchResult(tuple(modes))


def track_modes(posterior: Posterior, previous: ModeSearchResult) -> ModeSearchResult:
    """Find the modes of a posterior, starting from those of a similar one.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    previous
        The modes of the similar posterior.

    Returns
    -------
    ModeSearchResult
        The new modes; the previous ones if none is found.
    """
    maxima = (find_mode_by_secant(posterior, mode.position, mode.scale) for mode in previous.modes)
    return ModeSearchResult(tuple(deduplicate_modes(maxima, posterior.space.angles)) or previous.modes)


def find_mode_by_secant(
    posterior: Posterior, z: np.ndarray, scale: np.ndarray | None = None, known_modes: Sequence[Mode] = ()
) -> Mode:
    """Find a local maximum, with curvature from gradient differences across the mode's width.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    z
        The initial coordinates, shape (d,).
    scale
        An initial square root of the covariance, shape (d, d).
    known_modes
        Modes already found. One is returned as soon as the iteration comes near it.

    Returns
    -------
    Mode
        The maximum and its Gaussian approximation.
    """
    d = posterior.size
    scale = 0.1 * np.eye(d) if scale is None else scale
    for _ in range(_MAX_ITERATIONS):
        for mode in known_modes:
            if np.sum(np.linalg.solve(mode.scale, z - mode.position) ** 2) < 4 * d:
                return mode
        evaluation = posterior.check(posterior.evaluate(np.vstack([z, z + scale.T, z - scale.T])))
        if not np.isfinite(evaluation.log_density[0]):
            return Mode(z, np.eye(d), -np.inf)
        if not np.isfinite(evaluation.gradient).all():
            scale = scale / 4
            continue
        whitened_gradients = evaluation.gradient @ scale
        curvature = (whitened_gradients[1 + d :] - whitened_gradients[1 : 1 + d]) / 2
        eigenvalues, eigenvectors = np.linalg.eigh((curvature + curvature.T) / 2)
        eigenvalues = np.maximum(np.abs(eigenvalues), 1 / 9)
        directions, widths, _ = np.linalg.svd(scale @ eigenvectors / np.sqrt(eigenvalues))
        widths = np.minimum(widths, _MAX_WIDTH)
        is_scale_stable = np.abs(np.log(widths / np.linalg.svd(scale, compute_uv=False))).max() < 0.2
        scale = directions * widths
        damped = widths**2 / (1 + _DAMPINGS[:, None] * (widths / widths.min()) ** 2)
        displacements = (
            np.vstack([damped, widths**2 / 3]) * (evaluation.gradient[0] @ directions) @ directions.T
        )
        candidate, log_density = select_best_step(posterior, z, displacements)
        improvement = log_density - evaluation.log_density[0]
        z = candidate if improvement > 0 else z
        if is_scale_stable and improvement < 0.02:
            break
    return build_laplace_mode(z, scale, evaluation.log_density[0])
