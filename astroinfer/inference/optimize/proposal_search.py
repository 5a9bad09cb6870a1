"""A mode search that starts from the parameter values that a plugin proposes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from astroinfer.inference.optimize.newton import find_mode
from astroinfer.inference.optimize.subsampled_mode_search import search_modes
from astroinfer.model.definition import Draws
from astroinfer.model.modes import Mode, ModeSearchResult, deduplicate_modes
from astroinfer.model.posterior import Posterior

_MAX_STARTS = 24


def search_from_proposal(
    propose: Callable[[np.random.Generator], Draws], posterior: Posterior, rng: np.random.Generator
) -> ModeSearchResult:
    """Add the modes that optimisation reaches from the best proposed points to those of the default search.

    Parameters
    ----------
    propose
        Returns candidate values of some parameters by name, each of shape (candidates,). The other
        parameters start at the best mode of the default search, or one Newton step from there.
    posterior
        The density to search.
    rng
        The random generator.
    """
    default_result = search_modes(posterior, rng)
    best_values = posterior.named(posterior.values(default_result.modes[0].position))
    proposed = {name: np.ravel(values) for name, values in propose(rng).items() if name in best_values}
    if not proposed:
        return default_result
    values = best_values | proposed
    with np.errstate(invalid="ignore", divide="ignore"):  # A candidate may lie outside the prior's support.
        points = posterior.coordinates(dict(zip(values, np.broadcast_arrays(*values.values()), strict=True)))
    points = points[np.isfinite(points).all(axis=1)]
    if not len(points):
        return default_result
    if posterior.likelihood.traceable:
        points = np.vstack([points, _adjust_other_coordinates(posterior, default_result.modes[0], points)])
    log_densities = np.nan_to_num(posterior.evaluate(points, gradient=False).log_density, nan=-np.inf)
    modes = [find_mode(posterior, point) for point in points[np.argsort(-log_densities)[:_MAX_STARTS]]]
    distinct_modes = deduplicate_modes([*default_result.modes, *modes], posterior.space.angles)
    return replace(default_result, modes=tuple(distinct_modes))


def _adjust_other_coordinates(posterior: Posterior, mode: Mode, points: np.ndarray) -> np.ndarray:
    """Take a Newton step, with the curvature at `mode`, in the coordinates that all `points` share.

    Without it, a trial frequency would be ranked at the amplitude and phase of another one.
    """
    is_shared, adjusted = np.ptp(points, axis=0) == 0, points.copy()
    inverse_scale = np.linalg.inv(mode.scale)[:, is_shared]
    gradients = np.nan_to_num(posterior.evaluate(points).gradient[:, is_shared], posinf=0, neginf=0)
    adjusted[:, is_shared] += np.linalg.solve(inverse_scale.T @ inverse_scale, gradients.T).T
    return adjusted
