"""Mode finding by the damped Newton method.

A period may be known to one part in 10⁷ beside a jitter known to a factor of two, which is too
ill-conditioned for quasi-Newton methods. The Hessian comes from finite differences of the compiled
gradient, so no further program is compiled.
"""

import numpy as np

from astroinfer.errors import ModelError
from astroinfer.model.modes import Mode, ModeSearchResult, deduplicate_modes
from astroinfer.model.posterior import Posterior

_DAMPINGS = np.array([0, 1e-3, 1e-2, 0.1, 1, 10, 100, 1e4])
_MAX_STEP = 1.5
_MIN_CURVATURE = 1 / (2 * np.pi)  # gives a flat angle its true mass, 2π
_CANDIDATE_COUNT, _MAX_STARTS = 64, 12
_PATH_FRACTIONS = np.array([0.1, 0.3, 0.5, 0.75])


def find_mode(
    posterior: Posterior,
    start: np.ndarray,
    free: np.ndarray | None = None,
    steps: int = 60,
    gain: float = 2e-3,
) -> Mode:
    """Find the local maximum of the posterior by Newton's method.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    start
        The initial coordinates, shape (d,).
    free
        Which coordinates may change, shape (d,); by default all. The others, and their prior terms, are
        excluded from the mode's mass.
    steps
        The maximum number of iterations.
    gain
        The increase in log density below which the iteration stops.

    Returns
    -------
    Mode
        The maximum and its Laplace approximation. `log_mass` is -inf if the density or its gradient is not
        finite.
    """
    free = np.ones(posterior.size, dtype=bool) if free is None else free
    axes = np.eye(posterior.size)[free]
    z, width = start, np.full(len(axes), 1e-4)
    for remaining in reversed(range(steps)):
        evaluation = posterior.check(posterior.evaluate(np.vstack([z, z + 1e-4 * width[:, None] * axes])))
        if not (np.isfinite(evaluation.log_density[0]) and np.isfinite(evaluation.gradient).all()):
            return Mode(z, np.eye(posterior.size), -np.inf)
        gradient = evaluation.gradient[:, free]
        curvature = (gradient[0] - gradient[1:]) / (1e-4 * width[:, None])
        width = 1 / np.sqrt(np.abs(curvature.diagonal()) + _MIN_CURVATURE)
        eigenvalues, directions = np.linalg.eigh((curvature + curvature.T) / 2 * np.outer(width, width))
        directions *= width[:, None]
        # Absolute eigenvalues make the step move away from saddle points.
        eigenvalues = np.maximum(np.abs(eigenvalues), _MIN_CURVATURE * (directions**2).sum(axis=0))
        displacements = (gradient[0] @ directions / (eigenvalues + _DAMPINGS[:, None])) @ directions.T @ axes
        candidate, log_density = select_best_step(posterior, z, displacements)
        if log_density < evaluation.log_density[0] + gain or not remaining:
            break
        z = candidate
    scale = np.eye(posterior.size)
    scale[np.ix_(free, free)] = directions / np.sqrt(eigenvalues)
    log_density = evaluation.log_density[0] - evaluation.prior_terms[0, ~free].sum()
    return build_laplace_mode(z, scale, log_density, len(axes))


def select_best_step(
    posterior: Posterior, z: np.ndarray, displacements: np.ndarray
) -> tuple[np.ndarray, float]:
    """Try several steps at once, each shortened to the trust region.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    z
        The current coordinates, shape (d,).
    displacements
        The trial steps, shape (n, d).

    Returns
    -------
    position : numpy.ndarray
        The end point of highest density, shape (d,).
    log_density : float
        The log density there.
    """
    candidates = z + displacements / np.maximum(
        1, np.abs(displacements).max(axis=1, keepdims=True) / _MAX_STEP
    )
    log_densities = np.nan_to_num(posterior.evaluate_densities(candidates).log_density, nan=-np.inf)
    return candidates[log_densities.argmax()], float(log_densities.max())


def build_laplace_mode(
    z: np.ndarray, scale: np.ndarray, log_density: float, free_count: int | None = None
) -> Mode:
    """Build a mode whose mass is Laplace's estimate.

    Parameters
    ----------
    z, log_density
        The maximum's coordinates, shape (d,), and the log density there.
    scale
        A square root of the covariance, shape (d, d).
    free_count
        The number of coordinates integrated over; by default d.

    Returns
    -------
    Mode
        The mode.
    """
    dimension = len(z) if free_count is None else free_count
    return Mode(
        z, scale, float(log_density + np.linalg.slogdet(scale)[1] + dimension / 2 * np.log(2 * np.pi))
    )


def search_from_prior(posterior: Posterior, rng: np.random.Generator) -> ModeSearchResult:
    """Search for modes by multi-start Newton optimisation from prior draws.

    The first start is the draw of highest density. Each later one is the best draw that a density minimum
    separates from every mode found so far.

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

    def compute_log_densities(z: np.ndarray) -> np.ndarray:
        values = posterior.check(posterior.evaluate_densities(z.reshape(-1, posterior.size))).log_density
        return np.nan_to_num(values, nan=-np.inf).reshape(z.shape[:-1])

    points = posterior.draw_starts(rng, 256)
    log_densities = compute_log_densities(points)
    pending = np.argsort(-log_densities)[:_CANDIDATE_COUNT]
    maxima: list[Mode] = []
    while len(pending) and len(maxima) < _MAX_STARTS:
        maxima.append(find_mode(posterior, points[pending[0]]))
        pending = pending[1:]
        if len(pending) and np.isfinite(maxima[-1].log_mass):
            paths = points[pending] + _PATH_FRACTIONS[:, None, None] * (maxima[-1].position - points[pending])
            profile = np.vstack([log_densities[pending], compute_log_densities(paths)])
            pending = pending[(profile[1:] < profile[:-1]).any(axis=0)]
    modes = deduplicate_modes(maxima, posterior.space.angles)
    if not modes:
        raise ModelError(
            "The likelihood is zero, or has no gradient, at every draw tried from the priors. Check them."
        )
    return ModeSearchResult(tuple(modes))
