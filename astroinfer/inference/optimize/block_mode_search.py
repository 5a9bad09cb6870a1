"""Multi-start mode search on a `BlockDensity`, from a model's own initial estimates."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from astroinfer.inference.block_density import BlockDensity
from astroinfer.inference.optimize.lbfgs import find_mode_by_lbfgs
from astroinfer.model.modes import Mode, deduplicate_modes

_SUBSAMPLE_SIZE = 4000
_MIN_CURVATURE, _DIFFERENCE_STEP = 0.1, 0.002  # that of a wide prior; above single precision's noise
_MAX_LOG_MASS_DEFICIT, _MAX_RESTARTS = 12.0, 3


def search_block_modes(
    density: BlockDensity, estimates: Sequence[Mapping[str, float]], max_refined: int
) -> list[Mode]:
    """Optimise from each estimate; with many rows, first on an evenly spaced subsample.

    Parameters
    ----------
    density
        The posterior.
    estimates
        Initial values by parameter name. Each is clipped to its prior, whose median replaces a missing one.
    max_refined
        The number of the subsample's modes that are optimised again on all the rows.

    Returns
    -------
    list of Mode
        Those of non-negligible mass, by decreasing mass; empty if the density is zero at every estimate.
    """
    points = [_to_coordinates(density, values) for values in estimates]
    if len(density) > 2 * _SUBSAMPLE_SIZE:
        subsample = density.select_rows(np.arange(0, len(density), len(density) // _SUBSAMPLE_SIZE))
        points = [mode.position for mode in _optimise_modes(subsample, points)[:max_refined]]
    return _optimise_modes(density, points)


def _optimise_modes(density: BlockDensity, points: list[np.ndarray]) -> list[Mode]:
    optimise = partial(
        find_mode_by_lbfgs, density.evaluate, difference_step=_DIFFERENCE_STEP, min_curvature=_MIN_CURVATURE
    )
    modes = list(map(optimise, points))
    for index, mode in enumerate(modes):  # An unfinished search would understate the evidence.
        for _ in range(_MAX_RESTARTS):
            if np.linalg.norm(density.evaluate(mode.position[None])[1] @ mode.scale) > 1:
                mode = modes[index] = optimise(mode.position, mode.scale)
    modes = deduplicate_modes(modes, np.zeros(density.size))
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - _MAX_LOG_MASS_DEFICIT]


def _to_coordinates(density: BlockDensity, estimates: Mapping[str, float]) -> np.ndarray:
    """Clip `estimates` to their priors, use prior medians for the rest, and return the free coordinates."""
    values = {}
    for parameter in (parameter for parameter in density.posterior.parameters if parameter.free):
        low, median, high = parameter.prior.quantile([1e-4, 0.5, 1 - 1e-4])
        values[parameter.name] = np.clip(estimates.get(parameter.name, median), low, high)
    return density.posterior.coordinates(values)[density.is_free]
