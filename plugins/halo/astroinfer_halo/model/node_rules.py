"""Compression of the survey's volume to the few thousand nodes at which the likelihood evaluates ρ."""

from functools import lru_cache

import numpy as np

from astroinfer.sdk import Condenser, unit_vectors
from astroinfer_halo.model.galactocentric_frame import GalactocentricFrame
from astroinfer_halo.model.selection_function import Survey
from astroinfer_halo.model.volume_quadrature import REFINEMENT_FACTOR, generate_volume_nodes

_ERROR_NODE_COUNTS = (3, 5, 9, 15, 25)
_GROUP_SPACING = 32.0  # in ln r; it exceeds the range of any group's nodes


class NodeAccumulator:
    """Condenses nodes in observed position to a rule in true position for each of several distance errors.

    The selection acts on the observed distance, so each node is displaced along its line of sight by
    Gauss-Hermite quadrature over the distance error.

    Parameters
    ----------
    frame
        The Galactocentric frame.
    cell_sizes
        In ln r, latitude and, if the density is not axisymmetric, longitude (rad).
    errors
        Standard deviations of ln distance.
    level
        Refinement level of the Gauss-Hermite rule.
    """

    def __init__(
        self, frame: GalactocentricFrame, cell_sizes: np.ndarray, errors: tuple[float, ...], level: int
    ) -> None:
        self._frame, self._errors, self._error_rule = frame, errors, build_error_quadrature(min(level, 2))
        self._condensers, self._axisymmetric = [Condenser(cell_sizes) for _ in errors], len(cell_sizes) == 2
        # Each group's cells are shifted by a different fraction, so that errors at a density break cancel.
        self._group_spacing = cell_sizes[0] * (int(_GROUP_SPACING / cell_sizes[0]) + 0.6180339887)

    def add_nodes(
        self, directions: np.ndarray, distances: np.ndarray, weights: np.ndarray, groups: np.ndarray | int = 0
    ) -> None:
        """Add a batch of nodes.

        Parameters
        ----------
        directions
            Galactic unit vectors, shape (n, 3).
        distances, weights
            Observed distances in kpc, and volumes in kpc³, shape (n,).
        groups
            Non-negative indices, shape (n,). Nodes of different groups are never merged.
        """
        offsets = self._frame.matrix @ directions.T * distances
        for condenser, error in zip(self._condensers, self._errors, strict=True):
            for abscissa, error_weight in self._error_rule if error else [(0.0, 1.0)]:
                x, y, z = offsets * np.exp(error * abscissa) + self._frame.sun[:, None]
                cylindrical_radius_squared = x * x + y * y
                # Every density law is symmetric under inversion, so the south is reflected onto the north.
                polar = [
                    np.log(cylindrical_radius_squared + z * z) / 2 + self._group_spacing * groups,
                    np.arctan(np.abs(z) / np.sqrt(cylindrical_radius_squared)),
                ]
                if not self._axisymmetric:
                    polar.append(np.arctan2(y * np.copysign(1, z), x * np.copysign(1, z)))
                condenser.add(np.array(polar), weights * (error_weight * np.exp(3 * error * abscissa)))

    def compute_rules(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Return, for each error: positions in kpc, shape (3, n); volumes in kpc³; and group indices."""
        rules = []
        for coordinates, weights in (condenser.rule() for condenser in self._condensers):
            directions = unit_vectors(
                0.0 if self._axisymmetric else np.degrees(coordinates[2]), np.degrees(coordinates[1])
            )
            groups = np.rint(coordinates[0] / self._group_spacing).astype(int)
            rules.append(
                (directions.T * np.exp(coordinates[0] - self._group_spacing * groups), weights, groups)
            )
        return rules


def build_error_quadrature(level: int) -> np.ndarray:
    """Return the abscissae and weights, shape (nodes, 2), of the Gauss-Hermite rule at refinement `level`."""
    abscissae, weights = np.polynomial.hermite_e.hermegauss(_ERROR_NODE_COUNTS[level])
    return np.column_stack([abscissae, weights / weights.sum()])


def get_effective_level(errors: tuple[float, ...], level: int) -> float:
    """Halve `level` if there are distance errors, which smooth the density and multiply the cost."""
    return level * (0.5 if any(errors) else 1)


def compute_cell_sizes(axisymmetric: bool, effective_level: float) -> np.ndarray:
    """Return the condenser's cell sizes in ln r, latitude and, unless `axisymmetric`, longitude (rad)."""
    if axisymmetric:
        return np.array([0.025, 0.07]) / REFINEMENT_FACTOR**effective_level
    return np.array([0.1, 0.2, 0.3]) / 1.3**effective_level


@lru_cache(maxsize=16)
def build_quadrature_rules(
    survey: Survey, axisymmetric: bool, errors: tuple[float, ...], level: int
) -> tuple[list, float]:
    """Return positions in kpc and volumes in kpc³ for each of the ln-distance `errors`, and ∫S / d³."""
    effective_level, contaminant_volume = get_effective_level(errors, level), 0.0
    accumulator = NodeAccumulator(
        survey.frame, compute_cell_sizes(axisymmetric, effective_level), errors, level
    )
    for directions, distances, weights in generate_volume_nodes(survey, effective_level):
        contaminant_volume += weights @ distances**-3.0
        accumulator.add_nodes(directions, distances, weights)
    return [rule[:2] for rule in accumulator.compute_rules()], contaminant_volume
