"""The stars of a map. Each has its own profile, and is otherwise modelled like a star of a sightline."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from astroinfer.sdk import Data, Problem, SkyMap, galactic
from astroinfer_extinction.model.likelihood import build_rows
from astroinfer_extinction.model.magnitude_limit import (
    apply_selection,
    estimate_mixing_weights,
    fit_selection,
)
from astroinfer_extinction.model.priors import estimate_outlier_shape
from astroinfer_extinction.model.profiles import Cells
from astroinfer_extinction.model.stars import Stars, pc_to_x, x_to_pc

NOISE_COLUMNS = ("sigma_e", "sigma_ratio", "outlier_fraction")
_MAX_COUNTED_STARS = 20_000
_SELECTED_SIGMAS = 5.0  # cells farther than this from a star's measured distance do not contribute


@dataclass(frozen=True)
class Field:
    """What all the sightlines of a map share.

    Attributes
    ----------
    edges
        Cell edges in pc, shape (cells + 1,).
    parallax
        Whether x is minus the parallax.
    star_densities
        Fraction of all stars per unit of x, shape (cells,).
    outlier_shape
        The centre and the width of the outliers, in mag.
    selection
        The constants of `apply_selection`; empty without a magnitude limit.
    """

    edges: np.ndarray
    parallax: bool
    star_densities: np.ndarray
    outlier_shape: tuple[float, float]
    selection: Data

    @classmethod
    def from_problem(cls, problem: Problem) -> Field:
        """Estimate the distribution of the distances, and the selection, from all the stars of `problem`."""
        stars, edges = Stars.from_columns(problem.data.columns), np.array(problem.options["edges"])
        widths, selection = np.diff(pc_to_x(edges, stars.parallax)), fit_selection(problem)
        likelihood = build_rows(stars[:: -(-len(stars) // _MAX_COUNTED_STARS)], edges)["mass"] / widths
        centre, width = estimate_outlier_shape(stars)
        densities = estimate_mixing_weights(likelihood, 1, 15) / widths
        return cls(
            edges,
            stars.parallax,
            densities,
            (centre, 1.5 * width),
            selection.get_constants() if selection else {},
        )

    def build_cells(self, edge_ebv: np.ndarray, sigma_e: Any, sigma_ratio: Any) -> Cells:
        """Discretise each star's profile, before the selection.

        Parameters
        ----------
        edge_ebv
            E(B-V) at the edges in mag, shape (cells + 1, stars).
        sigma_e, sigma_ratio
            The scatter, as for a ``monotone`` sightline: numbers, or of shape (stars,).
        """
        x = pc_to_x(self.edges, self.parallax)[:, None]
        rise, lengths = np.diff(edge_ebv, axis=0), np.diff(self.edges)[:, None]
        ebv, width = edge_ebv[:-1] + rise / 2, np.diff(x, axis=0)
        # Dust beyond the typical density may lie anywhere in its cell, which adds to the scatter.
        excess = np.maximum(rise - lengths * np.median(rise.mean(axis=1) / lengths[:, 0]), 0)
        variance = sigma_e**2 + (sigma_ratio * ebv) ** 2 + excess**2 / 12
        return Cells(x[:-1] + width / 2, width, self.star_densities[:, None], ebv, rise / width, variance)

    def select_cells(self, cells: Cells, stars: Stars, luminosity: np.ndarray) -> Cells:
        """Return the `cells` of `stars` as the magnitude limit leaves them, for the weights `luminosity`."""
        if not self.selection:
            return cells
        is_near = np.abs(cells.centre - stars.x) < _SELECTED_SIGMAS * stars.x_error + cells.width / 2
        moduli = np.broadcast_to(pc_to_x(x_to_pc(cells.centre, self.parallax), False), is_near.shape)
        table = self.selection["log_seen"] + luminosity @ self.selection["log_seen_modes"]
        ebv, variance = cells.ebv.copy(), cells.variance.copy()
        ebv[is_near], variance[is_near] = apply_selection(
            table, self.selection, moduli[is_near], ebv[is_near], variance[is_near]
        )
        return cells._replace(ebv=ebv, variance=variance)


@dataclass(frozen=True)
class FittedField:
    """A fitted map with its stars, as a source of each star's cells."""

    field: Field
    sky_map: SkyMap
    stars: Stars
    positions: np.ndarray

    @classmethod
    def from_problem(cls, problem: Problem, sky_map: SkyMap) -> FittedField:
        """Combine the stars of `problem` with the `sky_map` that was fitted to them."""
        positions, stars = np.array(galactic(problem.data.columns)), Stars.from_columns(problem.data.columns)
        return cls(Field.from_problem(problem), sky_map, stars, positions)

    def draw_cells(self, rows: Any, count: int) -> list[tuple[Cells, Any, float]]:
        """Return `count` draws of the cells, outlier parameters and zero point of the stars at `rows`."""
        field, samples = self.field, self.sky_map.samples
        indices, weights = self.sky_map.compute_weights(*self.positions[:, rows])
        sigma_e, sigma_ratio, fraction = (self.sky_map.sightlines[name][indices] for name in NOISE_COLUMNS)
        draws = []
        for index in np.linspace(0, samples.shape[1] - 1, count).astype(int):
            cells = field.build_cells(
                (weights @ samples[:, index, : len(field.edges)]).T, sigma_e, sigma_ratio
            )
            cells = field.select_cells(
                cells, self.stars[rows], np.zeros(len(field.selection.get("log_seen_modes", ())))
            )
            draws.append((cells, (fraction, *field.outlier_shape), 0.0))
        return draws
