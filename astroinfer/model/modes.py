"""Posterior modes and the result of a mode search."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Mode:
    """A local maximum, with the Gaussian that approximates the posterior around it.

    Attributes
    ----------
    position
        Coordinates, shape (d,).
    scale
        A square root of the covariance, shape (d, d): ``position + scale @ normal`` is a draw. For a large
        model that only NUTS samples, its diagonal, shape (d,).
    log_mass
        Laplace's estimate of the evidence in this mode.
    """

    position: np.ndarray
    scale: np.ndarray
    log_mass: float


@dataclass(frozen=True)
class ModeSearchResult:
    """The result of a global search.

    Attributes
    ----------
    failure_reason
        Why the modes may not hold all the probability, and what to try. It marks the run unconverged.
    log_copies
        The log of how many times relabelling repeats each mode. Only one copy is listed.
    use_fallback
        Whether they are so many or so curved that the model's own `Kernel`, if it has one, will do better.
    ridge
        If the data constrain only a combination of some parameters, a clause that says so.
    """

    modes: tuple[Mode, ...]
    failure_reason: str = ""
    log_copies: float = 0.0
    notes: tuple[str, ...] = ()
    use_fallback: bool = False
    ridge: str = ""


def subtract_periodic(z: np.ndarray, origin: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Subtract `origin` from `z`, wrapping periodic coordinates to [−π, π]. Works in NumPy and JAX.

    Parameters
    ----------
    z, origin
        Coordinates, shape (..., d).
    angles
        Boolean mask of the periodic coordinates, shape (d,).

    Returns
    -------
    array
        The differences, shape (..., d).
    """
    difference = z - origin
    return difference - 2 * np.pi * (difference / (2 * np.pi)).round() * angles


def deduplicate_modes(modes: Iterable[Mode], angles: np.ndarray) -> list[Mode]:
    """The modes by falling mass, without those that lie within a heavier one."""
    distinct_modes: list[Mode] = []
    for mode in sorted(modes, key=lambda mode: -mode.log_mass):
        steps = (
            np.linalg.pinv(other.scale) @ subtract_periodic(mode.position, other.position, angles)
            for other in distinct_modes
        )
        if np.isfinite(mode.log_mass) and all(step @ step > 9 for step in steps):
            distinct_modes.append(mode)
    return distinct_modes
