"""Regions of the sky. Directions are Galactic unit vectors, shape (..., 3)."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from astroinfer.sdk import ICRS_TO_GALACTIC, InputError, sky_angles, unit_vectors

FRAMES = {"icrs": ICRS_TO_GALACTIC, "galactic": np.eye(3)}
MAX_PIXELS = 13_000_000
MAX_ORDER = 29
_EDGE_TOLERANCE = 1e-11  # a star on an edge is inside despite rounding


@dataclass(frozen=True, eq=False)
class SphericalBox:
    """Limits in longitude and latitude about arbitrary axes. Cones and streams are special cases.

    Attributes
    ----------
    axes
        Galactic unit vectors as rows, shape (3, 3). Longitude runs from the first towards the second.
    width
        Extent in longitude, in radians.
    low, high
        Limits in latitude, in radians.
    """

    axes: np.ndarray
    width: float = 2 * np.pi
    low: float = -np.pi / 2
    high: float = np.pi / 2

    @classmethod
    def from_limits(cls, frame: str, lon: list[float], lat: list[float]) -> SphericalBox:
        """Build a box from limits in a standard frame.

        Parameters
        ----------
        frame
            ``icrs`` or ``galactic``.
        lon
            Two longitudes in degrees; the box extends eastwards from the first to the second.
        lat
            Lower and upper latitude in degrees.

        Returns
        -------
        SphericalBox
            The region.
        """
        axes = unit_vectors(np.array([lon[0], lon[0] + 90, 0]), np.array([0, 0, 90])) @ FRAMES[frame].T
        return cls(axes, *np.radians([(lon[1] - lon[0]) % 360 or 360, *lat]))

    @classmethod
    def from_cone(cls, frame: str, lon: float, lat: float, radius: float) -> SphericalBox:
        """Build a cone.

        Parameters
        ----------
        frame
            ``icrs`` or ``galactic``.
        lon
            Longitude of the centre in degrees.
        lat
            Latitude of the centre in degrees.
        radius
            Angular radius in degrees.

        Returns
        -------
        SphericalBox
            The region.
        """
        axes = unit_vectors(np.array([lon, lon + 90, lon]), np.array([lat - 90, 0, lat])) @ FRAMES[frame].T
        return cls(axes, low=np.radians(90 - radius))

    @classmethod
    def from_stream(cls, frame: str, start: list[float], end: list[float], width: float) -> SphericalBox:
        """Build a band along the shorter great-circle arc between two points.

        Parameters
        ----------
        frame
            ``icrs`` or ``galactic``.
        start
            Longitude and latitude of one end, in degrees.
        end
            Those of the other end.
        width
            Full width in degrees.

        Returns
        -------
        SphericalBox
            The region.
        """
        first, last = (FRAMES[frame] @ unit_vectors(*endpoint) for endpoint in (start, end))
        pole = np.cross(first, last)
        if (sine := np.linalg.norm(pole)) < 1e-6:
            raise InputError("A stream's ends must be neither the same point nor opposite ones.")
        axes = np.array([first, np.cross(pole / sine, first), pole / sine])
        return cls(axes, math.atan2(sine, first @ last), *np.radians([-width / 2, width / 2]))

    @property
    def area(self) -> float:
        """The solid angle in steradians."""
        return self.width * (math.sin(self.high) - math.sin(self.low))

    def evaluate(self, directions: np.ndarray) -> np.ndarray:
        """Test which directions are inside the region.

        Parameters
        ----------
        directions
            Galactic unit vectors, shape (..., 3).

        Returns
        -------
        np.ndarray
            Booleans, shape (...).
        """
        z = directions @ self.axes[2]
        in_latitude = (z >= math.sin(self.low) - _EDGE_TOLERANCE) & (
            z <= math.sin(self.high) + _EDGE_TOLERANCE
        )
        in_half_spaces = [directions @ axis >= -_EDGE_TOLERANCE for axis in self._get_meridian_normals()]
        return (
            in_latitude
            & (
                in_half_spaces[0] & in_half_spaces[1]
                if self.width <= np.pi
                else in_half_spaces[0] | in_half_spaces[1]
            )
            if in_half_spaces
            else in_latitude
        )

    def get_edge_circles(self) -> list[tuple[np.ndarray, float]]:
        """List the circles on which the region's edges lie.

        Returns
        -------
        list[tuple[np.ndarray, float]]
            Each circle's axis, and the cosine of its angular radius.
        """
        parallels = [
            (self.axes[2], math.sin(latitude))
            for latitude in (self.low, self.high)
            if abs(latitude) < np.pi / 2 - 1e-12
        ]
        return parallels + [(axis, 0.0) for axis in self._get_meridian_normals()]

    def sample(self, rng: np.random.Generator, sample_count: int) -> np.ndarray:
        """Draw directions uniformly within the region.

        Parameters
        ----------
        rng
            Random number generator.
        sample_count
            Number of samples.

        Returns
        -------
        np.ndarray
            Galactic unit vectors, shape (sample_count, 3).
        """
        z = rng.uniform(math.sin(self.low), math.sin(self.high), sample_count)
        lon = rng.uniform(0, self.width, sample_count)
        cos_lat = np.sqrt(1 - z**2)
        return np.column_stack([cos_lat * np.cos(lon), cos_lat * np.sin(lon), z]) @ self.axes

    def _get_meridian_normals(self) -> list[np.ndarray]:
        """Return the inward normals of the two bounding meridians; none for a full circle."""
        if self.width > 2 * np.pi - 1e-12:
            return []
        return [self.axes[1], math.sin(self.width) * self.axes[0] - math.cos(self.width) * self.axes[1]]


@dataclass(frozen=True, eq=False)
class CompletenessMap:
    """The completeness of a set of HEALPix cells.

    Attributes
    ----------
    frame
        ``icrs`` or ``galactic``.
    starts, sizes
        Each cell as a range of nested pixels of order 29, in increasing order.
    values
        Completeness of each cell, above 0 and at most 1.
    """

    frame: str
    starts: np.ndarray
    sizes: np.ndarray
    values: np.ndarray

    @classmethod
    def read_fits(cls, path: Path, frame: str = "") -> CompletenessMap:
        """Read a full or partial HEALPix map, or a MOC.

        Parameters
        ----------
        path
            The FITS file.
        frame
            ``icrs`` or ``galactic``; required if the header has no COORDSYS.

        Returns
        -------
        CompletenessMap
            The cells of positive completeness.
        """
        cells = read_map_cells(path, frame, "", ("COMPLETENESS",))[0]
        values = np.nan_to_num(cells.values)
        if not (values.min(initial=0) >= 0 and 0 < values.max(initial=0) <= 1 + 1e-6):
            raise InputError(f"{path} must hold a completeness from 0 to 1, above 0 somewhere.")
        return cls(cells.frame, cells.starts[values > 0], cells.sizes[values > 0], values[values > 0])

    @property
    def area(self) -> float:
        """The solid angle of the cells in steradians."""
        return float(self.sizes.sum(dtype=float)) * np.pi / 3 / 4**MAX_ORDER

    def evaluate(self, directions: np.ndarray, fill_value: float = 0.0) -> np.ndarray:
        """Look up the completeness.

        Parameters
        ----------
        directions
            Galactic unit vectors, shape (..., 3).
        fill_value
            The value outside the cells.

        Returns
        -------
        np.ndarray
            Shape (...).
        """
        from astropy import units as u
        from astropy_healpix import lonlat_to_healpix

        lon, lat = sky_angles(directions @ FRAMES[self.frame])
        pixels = lonlat_to_healpix(lon * u.deg, lat * u.deg, 2**MAX_ORDER, order="nested")
        cell = np.searchsorted(self.starts, pixels, side="right") - 1
        return np.where(
            (cell >= 0) & (pixels < self.starts[cell] + self.sizes[cell]), self.values[cell], fill_value
        )

    def sample(self, rng: np.random.Generator, sample_count: int) -> np.ndarray:
        """Draw directions uniformly within the cells.

        Parameters
        ----------
        rng
            Random number generator.
        sample_count
            Number of samples.

        Returns
        -------
        np.ndarray
            Galactic unit vectors, shape (sample_count, 3).
        """
        ends = self.sizes.cumsum()
        pixel_offsets = rng.integers(ends[-1], size=sample_count)
        cell = np.searchsorted(ends, pixel_offsets, side="right")
        return self._compute_pixel_centres(self.starts[cell] + ends[cell] - 1 - pixel_offsets, MAX_ORDER)

    def build_quadrature(self, min_node_count: float) -> tuple[np.ndarray, np.ndarray]:
        """Subdivide the cells into a midpoint quadrature rule.

        Parameters
        ----------
        min_node_count
            Minimum number of nodes.

        Returns
        -------
        directions : ndarray
            Centres of the subcells, shape (nodes, 3).
        areas : ndarray
            Their solid angles in steradians.
        """
        max_size = 4 ** max(int(math.log(self.sizes.sum(dtype=float) / min_node_count, 4)), 0)
        sizes = np.minimum(self.sizes, max_size)
        counts = self.sizes // sizes
        cell = np.repeat(np.arange(len(counts)), counts)
        starts = self.starts[cell] + (np.arange(len(cell)) - (counts.cumsum() - counts)[cell]) * sizes[cell]
        directions = np.empty((len(cell), 3))
        for size in np.unique(sizes):
            has_size = sizes[cell] == size
            directions[has_size] = self._compute_pixel_centres(
                starts[has_size] // size, MAX_ORDER - round(math.log(size, 4))
            )
        return directions, sizes[cell] * (np.pi / 3 / 4**MAX_ORDER)

    def _compute_pixel_centres(self, pixels: np.ndarray, order: int) -> np.ndarray:
        """Return the Galactic unit vectors of nested `pixels` of `order`."""
        from astropy_healpix import healpix_to_lonlat

        lon, lat = healpix_to_lonlat(pixels, 2**order, order="nested")
        return unit_vectors(lon.deg, lat.deg) @ FRAMES[self.frame].T


def read_map_cells(
    path: Path, frame: str, default_frame: str, preferred_columns: tuple[str, ...]
) -> tuple[CompletenessMap, str]:
    """Read every cell of a HEALPix map or MOC, without validating its values.

    Parameters
    ----------
    path
        The FITS file.
    frame, default_frame
        The frame that the user stated, and that to use if the header names none either. Each may be empty.
    preferred_columns
        Upper-case names of the column to read. Without one, the first column is read.

    Returns
    -------
    cells : CompletenessMap
        The cells, with NaN for HEALPix's UNSEEN value.
    column_name : str
        The name of the column that was read.
    """
    from astropy.io import fits

    try:
        with fits.open(path, memmap=False) as file:
            header, table = file[1].header, file[1].data
            columns = {name.upper(): table[name].ravel() for name in table.names}
            starts, sizes = _parse_cells(header, columns)
            column_name = next((name for name in (*preferred_columns, *columns) if name in columns), "")
            values = columns[column_name].astype(float) if column_name else np.ones(len(starts))
            if len(values) != len(starts):
                raise ValueError(f"it has {len(values):,} values for {len(starts):,} pixels")
    except (OSError, IndexError, KeyError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{path} cannot be read as a HEALPix map or a MOC in FITS: {error}.") from None
    system = str(header.get("COORDSYS", "")).strip().upper()
    header_frame = (
        "galactic" if system[:1] == "G" else "icrs" if system[:2] in ("C", "Q", "CE", "EQ", "IC") else ""
    )
    frame = frame or header_frame or default_frame
    if not frame or (system and frame != header_frame):
        raise InputError(
            f"{path} has COORDSYS '{system}'. A map must be equatorial or Galactic; if its header "
            'does not say which, give it as { file = "...", frame = "icrs" }.'
        )
    order = np.argsort(starts, kind="stable")
    if np.any(np.diff(starts[order]) < sizes[order][:-1]):
        raise InputError(f"{path} has overlapping cells.")
    values = np.where(values < -1e30, np.nan, values)
    return CompletenessMap(frame, starts[order], sizes[order], values[order]), column_name


def _parse_cells(header: Any, columns: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and size of each cell of a HEALPix or MOC table; remove its indices from `columns`."""
    from astropy_healpix import HEALPix, uniq_to_level_ipix

    ordering, first_name = str(header["ORDERING"]).strip().upper(), next(iter(columns))
    if len(columns[first_name]) > MAX_PIXELS:
        raise ValueError(f"it has more than {MAX_PIXELS:,} pixels; lower its resolution")
    if ordering == "RANGE":  # split the ranges into the largest aligned cells
        starts, ends = columns[first_name].astype(np.int64).reshape(-1, 2).T
        cell_batches = []
        while len(starts):
            sizes = np.ones_like(starts)
            for size in 4 ** np.arange(1, MAX_ORDER + 1):
                sizes[(starts % size == 0) & (starts + size <= ends)] = size
            cell_batches.append(np.array([starts, sizes]))
            starts, ends = (starts + sizes)[starts + sizes < ends], ends[starts + sizes < ends]
        starts, sizes = np.hstack(cell_batches)
        columns.clear()
        return starts, sizes
    if ordering == "NUNIQ":
        orders, pixels = uniq_to_level_ipix(columns.pop(first_name).astype(np.int64))
    elif ordering in ("RING", "NESTED", "NEST"):
        grid = HEALPix(int(header["NSIDE"]))
        is_partial = "PIXEL" in columns or str(header.get("INDXSCHM", "")).strip().upper() == "EXPLICIT"
        pixels = (
            columns.pop("PIXEL" if "PIXEL" in columns else first_name) if is_partial else np.arange(grid.npix)
        )
        pixels = (
            grid.ring_to_nested(pixels.astype(np.int64)) if ordering == "RING" else pixels.astype(np.int64)
        )
        orders = np.full(len(pixels), grid.level)
    else:
        raise ValueError(f"its ORDERING is '{ordering}'")
    sizes = 4 ** (MAX_ORDER - orders.astype(np.int64))
    return pixels * sizes, sizes
