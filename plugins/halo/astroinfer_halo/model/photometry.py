"""Selection in apparent magnitude and colour, the dust that dims it, and the tracers that it acts on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from astroinfer.sdk import InputError, query_total_reddening, sky_angles
from astroinfer_halo.model.sky_regions import CompletenessMap, read_map_cells

BRIGHTEST_MAGNITUDE = -30.0
G_BAND_COEFFICIENT = 2.7  # A / E(B-V) in Gaia's G
_COEFFICIENT_BY_COLUMN = {"AV": G_BAND_COEFFICIENT / 3.1, "A": 1.0, "AG": 1.0, "EXTINCTION": 1.0}
_MAX_EXTINCTION = 10.0  # mag; this leaves 10⁻⁶ of a sightline's volume, and bounds the range of moduli
_EDGE_TOLERANCE = 1e-9  # mag
_LUMINOSITY_NODE_COUNT = 200
_DUST_ROW_COUNT = 240  # cells of 0.75°, which are smaller than the bundled map's pixels


@dataclass(frozen=True)
class PhotometricSelection:
    """A field's completeness in apparent magnitude and colour.

    Attributes
    ----------
    bright, faint
        Limits on the apparent magnitude.
    magnitudes
        Increasing magnitudes, between which the completeness is linear; empty if it is 1.
    values
        The completeness in each colour bin at each of `magnitudes`.
    colour_edges
        The edges of the colour bins in mag. A bin includes its lower edge.
    colour_limits
        Limits on the colour in mag.
    """

    bright: float = BRIGHTEST_MAGNITUDE
    faint: float = math.inf
    magnitudes: tuple[float, ...] = ()
    values: tuple[tuple[float, ...], ...] = ()
    colour_edges: tuple[float, ...] = (-math.inf, math.inf)
    colour_limits: tuple[float, ...] = (-math.inf, math.inf)

    @classmethod
    def from_field(cls, field: Mapping[str, Any]) -> PhotometricSelection | None:
        """Build the selection from a field's parsed options; None if they use no magnitude or colour."""
        curve = field.get("completeness")
        curve = curve if isinstance(curve, dict) and "value" in curve else {}
        if not (curve or "magnitude" in field or "colour" in field):
            return None
        bright, faint = field.get("magnitude", (BRIGHTEST_MAGNITUDE, math.inf))
        magnitudes, values = np.array(curve.get("magnitude", ())), np.atleast_2d(curve.get("value", ()))
        if "colour" in curve:  # the table is constant within bins of magnitude
            bright = max(bright, magnitudes[0])
            magnitudes = np.column_stack([magnitudes[:-1], magnitudes[1:] - _EDGE_TOLERANCE]).ravel()
            values = np.repeat(values, 2, axis=1)
        return cls(
            float(bright),
            min(faint, curve["magnitude"][-1]) if curve else faint,
            tuple(magnitudes.tolist()),
            tuple(map(tuple, values.tolist())),
            tuple(curve.get("colour", (-math.inf, math.inf))),
            tuple(field.get("colour", (-math.inf, math.inf))),
        )

    @property
    def colour_steps(self) -> list[float]:
        """The finite colours at which the completeness may change."""
        return [edge for edge in (*self.colour_edges, *self.colour_limits) if math.isfinite(edge)]

    @cached_property
    def _table(self) -> np.ndarray:
        return np.array(self.values)

    def evaluate(self, magnitudes: np.ndarray, colours: np.ndarray | float) -> np.ndarray:
        """Evaluate the completeness.

        Parameters
        ----------
        magnitudes
            Apparent magnitudes, of any shape.
        colours
            Colours in mag, which broadcast against `magnitudes`.

        Returns
        -------
        np.ndarray
            Probabilities, with the shape of `magnitudes`.
        """
        is_inside = (magnitudes >= self.bright - _EDGE_TOLERANCE) & (
            magnitudes <= self.faint + _EDGE_TOLERANCE
        )
        if self.colour_steps:
            is_inside &= colours >= max(self.colour_limits[0], self.colour_edges[0])
            is_inside &= colours < min(self.colour_limits[1], self.colour_edges[-1])
        if not self.magnitudes:
            return 1.0 * is_inside
        if len(self.values) == 1:
            return is_inside * np.interp(magnitudes, self.magnitudes, self.values[0])
        row = np.searchsorted(self.colour_edges[1:-1], colours, side="right")
        position = np.interp(magnitudes, self.magnitudes, np.arange(len(self.magnitudes)))
        column = np.minimum(position.astype(int), len(self.magnitudes) - 2)
        low, high = self._table[row, column], self._table[row, column + 1]
        return is_inside * (low + (position - column) * (high - low))


@dataclass(frozen=True, eq=False)
class Dust:
    """The extinction along each line of sight. All of it lies in front of the tracers.

    Attributes
    ----------
    coefficient
        The extinction in the survey's band, in mag, per unit of the map.
    map
        The user's map, or None for the bundled E(B-V).
    """

    coefficient: float
    map: CompletenessMap | None = None

    @staticmethod
    def from_option(option: Any) -> Dust | None:
        """Load the map that the parsed option ``dust`` names, with its default coefficient."""
        if isinstance(option, dict):
            return _read_dust(option["file"], option.get("frame", ""), option["sha256"])
        return Dust(G_BAND_COEFFICIENT) if option == "auto" else None

    def query_map(self, directions: np.ndarray) -> np.ndarray:
        """Return the map's values in mag, shape (n,), at Galactic unit vectors of shape (n, 3)."""
        if self.map is None:
            return _look_up_reddening(directions)
        values = self.map.evaluate(directions, np.nan)
        for lon, lat in np.column_stack(sky_angles(directions[np.isnan(values)][:1])):
            raise InputError(
                f"The dust map has no value at l = {lon:.1f}, b = {lat:.1f}, which is in a field. Give a map "
                "that covers the fields."
            )
        return values

    def compute_extinction(self, directions: np.ndarray) -> np.ndarray:
        """Return the extinction in mag, shape (n,), at Galactic unit vectors of shape (n, 3)."""
        return np.minimum(self.coefficient * self.query_map(directions), _MAX_EXTINCTION)


@cache
def _get_reddening_table() -> np.ndarray:
    """Return the table of `_look_up_reddening`, in which NaN marks a cell that has not been queried."""
    return np.full((2 * _DUST_ROW_COUNT, _DUST_ROW_COUNT), np.nan)


def _look_up_reddening(directions: np.ndarray) -> np.ndarray:
    """Return the bundled E(B-V) at the centres of cells in l and b, each of which is queried once."""
    table, (x, y, z) = _get_reddening_table(), directions.T
    columns = ((np.arctan2(y, x) / np.pi + 1) * _DUST_ROW_COUNT).astype(int) % len(table)
    rows = np.minimum((np.arccos(z.clip(-1, 1)) / np.pi * _DUST_ROW_COUNT).astype(int), _DUST_ROW_COUNT - 1)
    cells = columns * _DUST_ROW_COUNT + rows
    if len(new_cells := np.unique(cells[np.isnan(table.take(cells))])):
        lon, colatitude = (np.array(np.divmod(new_cells, _DUST_ROW_COUNT)) + 0.5) * (180 / _DUST_ROW_COUNT)
        table.flat[new_cells] = query_total_reddening(lon - 180, 90 - colatitude)[0]
    return table.take(cells)


@lru_cache(maxsize=2)
def _read_dust(file: str, frame: str, sha256: str) -> Dust:
    """Read a dust map. `sha256` only keys the cache."""
    cells, column_name = read_map_cells(Path(file), frame, "galactic", ("EBV", "E(B-V)", "E_BV"))
    is_valid = np.isfinite(cells.values)
    if not is_valid.any() or np.median(cells.values[is_valid]) < 0:
        raise InputError(f"{file} must hold E(B-V) in mag, but its values are missing or negative.")
    valid_cells = CompletenessMap(
        cells.frame, cells.starts[is_valid], cells.sizes[is_valid], cells.values[is_valid].clip(0)
    )
    return Dust(_COEFFICIENT_BY_COLUMN.get(column_name.replace("_", ""), G_BAND_COEFFICIENT), valid_cells)


@dataclass(frozen=True, eq=False)
class Tracers:
    """The absolute magnitudes and colours of the tracers.

    Attributes
    ----------
    absolute_magnitudes, colours
        In mag, shape (n,). The colours are 0 if the selection does not use them.
    weights
        The luminosity function's probabilities, shape (n,). None if each entry is a star of the catalogue,
        whose likelihood is conditional on it.
    """

    absolute_magnitudes: np.ndarray
    colours: np.ndarray
    weights: np.ndarray | None = None

    @classmethod
    def from_luminosity_function(cls, function: Mapping[str, Any]) -> Tracers:
        """Discretise a parsed ``luminosity_function``: a normal, or a curve in absolute magnitude."""
        fractions = (np.arange(_LUMINOSITY_NODE_COUNT) + 0.5) / _LUMINOSITY_NODE_COUNT
        if "sd" in function:
            scores = 10 * fractions - 5 if function["sd"] else np.zeros(1)
            magnitudes, weights = function["mean"] + function["sd"] * scores, np.exp(-(scores**2) / 2)
        else:
            magnitudes = function["magnitude"][0] + np.ptp(function["magnitude"]) * fractions
            weights = np.interp(magnitudes, function["magnitude"], function["value"])
        return cls(magnitudes, np.zeros(len(magnitudes)), weights / weights.sum())

    @property
    def is_conditional(self) -> bool:
        """Whether each star has its own distance limits."""
        return self.weights is None

    @cached_property
    def reference(self) -> Tracers:
        """The luminosity function; or, for conditional tracers, the star of median absolute magnitude."""
        if not self.is_conditional:
            return self
        index = np.argsort(self.absolute_magnitudes)[[len(self.colours) // 2]]
        return Tracers(self.absolute_magnitudes[index], self.colours[index], np.ones(1))

    def compute_quantiles(self, probabilities: Any) -> np.ndarray:
        """Return the quantiles of the absolute magnitude at `probabilities`."""
        return np.quantile(
            self.absolute_magnitudes, probabilities, weights=self.weights, method="inverted_cdf"
        )

    def select_stars(self, rows: np.ndarray) -> Tracers:
        """Return the tracers of the catalogue's `rows`; a luminosity function is unchanged."""
        return Tracers(self.absolute_magnitudes[rows], self.colours[rows]) if self.is_conditional else self

    def sample_entries(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the entry of each of the catalogue's `rows`: its own, or a random one."""
        return rows if self.weights is None else rng.choice(len(self.weights), len(rows), p=self.weights)
