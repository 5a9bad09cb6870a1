"""The choice between centred and non-centred coordinates, for each element of a hierarchical site."""

from typing import Any

import numpy as np

_CENTRING_GRID = np.linspace(0, 1, 9)


def compute_coordinates(standardised: np.ndarray, centring: Any) -> np.ndarray:
    """Compute the coordinates under `centring`, from u, m and ln s of `SiteTransform`, stacked."""
    u, location, log_scale = standardised
    return centring * location + (u - location) * np.exp((centring - 1) * log_scale)


def choose_centring(standardised: np.ndarray, is_adaptive: np.ndarray) -> np.ndarray:
    """Choose the centring under which each coordinate depends least on the others.

    It minimises the Kullback-Leibler divergence from the draws to independent Gaussians. Up to a constant,
    that is the log of the coordinate's standard deviation plus the mean log Jacobian.

    Parameters
    ----------
    standardised
        u, m and ln s of `SiteTransform`, shape (3, chains, draws, d).
    is_adaptive
        Which coordinates may be centred, shape (d,).

    Returns
    -------
    numpy.ndarray
        Shape (d,), from 0 to 1.
    """
    selected, centring = standardised[..., is_adaptive], np.zeros(len(is_adaptive))
    mean_log_scale = selected[2].mean(axis=(0, 1))
    with np.errstate(all="ignore"):
        losses = [
            np.log(compute_coordinates(selected, c).var(axis=1).mean(axis=0)) / 2 + (1 - c) * mean_log_scale
            for c in _CENTRING_GRID
        ]
    centring[is_adaptive] = _CENTRING_GRID[np.nan_to_num(losses, nan=np.inf).argmin(axis=0)]
    return centring
