"""Astropy's Galactocentric frame, with its version 4.0 parameters.

The matrices are built here because importing astropy.coordinates would add 20% to a short fit.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from astroinfer.sdk import ICRS_TO_GALACTIC

R_SUN, Z_SUN = 8.122, 0.0208
_CENTRE_RA, _CENTRE_DEC, _ROLL = 266.4051, -28.936175, 58.5986320306


def _make_rotation_matrix(degrees: float, axis: int) -> np.ndarray:
    """Return the matrix that rotates a frame by `degrees` about coordinate axis `axis`."""
    matrix, i, j, angle = np.eye(3), (axis + 1) % 3, (axis + 2) % 3, np.radians(degrees)
    matrix[[i, i, j, j], [i, j, i, j]] = np.cos(angle), np.sin(angle), -np.sin(angle), np.cos(angle)
    return matrix


CENTRE_AXES = (
    _make_rotation_matrix(_ROLL, 0)
    @ _make_rotation_matrix(-_CENTRE_DEC, 1)
    @ _make_rotation_matrix(_CENTRE_RA, 2)
    @ ICRS_TO_GALACTIC.T
)
"""Three axes, as rows of Galactic unit vectors. The first points at the Galactic centre."""


@dataclass(frozen=True)
class GalactocentricFrame:
    """The transformation from heliocentric Galactic to Galactocentric coordinates.

    Attributes
    ----------
    r_sun, z_sun
        The Sun's distance from the centre and height above the plane, in kpc.
    """

    r_sun: float = R_SUN
    z_sun: float = Z_SUN

    @cached_property
    def matrix(self) -> np.ndarray:
        """The rotation from Galactic to Galactocentric axes, shape (3, 3)."""
        return _make_rotation_matrix(-np.degrees(np.arcsin(self.z_sun / self.r_sun)), 1) @ CENTRE_AXES

    @cached_property
    def sun(self) -> np.ndarray:
        """The Sun's Galactocentric position in kpc, shape (3,)."""
        return -self.r_sun * self.matrix @ CENTRE_AXES[0]

    def to_galactocentric(self, directions: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Convert directions and distances to Galactocentric positions.

        Parameters
        ----------
        directions
            Galactic unit vectors, shape (n, 3).
        distances
            Distances from the Sun in kpc, shape (n,).

        Returns
        -------
        np.ndarray
            x, y and z in kpc, shape (3, n).
        """
        return self.matrix @ directions.T * distances + self.sun[:, None]

    def compute_radius(self, directions: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Compute distances from the Galactic centre.

        Parameters
        ----------
        directions
            Galactic unit vectors, shape (..., 3).
        distances
            Distances from the Sun in kpc, which broadcast against shape (...).

        Returns
        -------
        np.ndarray
            Spherical radii in kpc.
        """
        offset_from_tangent_point = distances - self.r_sun * (directions @ CENTRE_AXES[0])
        return np.sqrt(
            offset_from_tangent_point**2
            + self.r_sun**2 * np.maximum(1 - (directions @ CENTRE_AXES[0]) ** 2, 0)
        )
