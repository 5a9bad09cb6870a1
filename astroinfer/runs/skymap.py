"""A 3D reddening map: draws of E(B−V) against distance, for a set of HEALPix pixels.

It is in the core because one plugin writes it and another reads it. Its query interface follows the
``dustmaps`` package's Bayestar.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from astroinfer.errors import InputError, create_unknown_name_error
from astroinfer.files import PathLike, write_atomically
from astroinfer.runs import storage
from astroinfer.runs.objects import Objects
from astroinfer.runs.run import Run
from astroinfer.tables.positions import unit_vectors

QUERY_MODES = ("median", "mean", "samples", "random_sample", "percentile")
_UNITS = {"l": "deg", "b": "deg", "near": "pc", "far": "pc"}
_BLOCK_SIZE = 20_000
# Interpolation is kriging from the nearest centres: their number, their greatest distance and the Gaussian
# kernel's width, in pixels.
_NEIGHBOUR_COUNT, _NEIGHBOUR_RADIUS, _KERNEL_WIDTH = 21, 2.7, 1.3


def pixel_of(nside: int, lon: Any, lat: Any) -> np.ndarray:
    """Return the nested HEALPix indices of sky positions.

    Parameters
    ----------
    nside
        The HEALPix resolution.
    lon, lat
        Longitudes and latitudes in degrees, of the same shape.

    Returns
    -------
    ndarray of int
        With the shape of `lon`.
    """
    from astropy import units
    from astropy_healpix import lonlat_to_healpix

    return lonlat_to_healpix(lon * units.deg, lat * units.deg, nside, order="nested")


@dataclass(frozen=True, eq=False, repr=False)
class SkyMap:
    """Reddening in nested Galactic HEALPix pixels.

    Attributes
    ----------
    distances
        Increasing distances in pc, shape (distances,). The reddening is interpolated linearly in distance
        modulus, and is constant beyond the last.
    samples
        E(B−V) in magnitudes, shape (pixels, draws, distances).
    sightlines
        One row per pixel, by increasing ``healpix``: its centre ``l`` and ``b`` in degrees, its number of
        ``stars``, the ``near`` and ``far`` ends of its reliable range in pc, and a ``flag`` that is empty if
        it converged.
    interpolated
        Whether `samples` are values at the pixels' centres, between which queries interpolate. Otherwise
        each pixel is uniform.
    """

    nside: int
    distances: np.ndarray
    samples: np.ndarray
    sightlines: Mapping[str, np.ndarray]
    interpolated: bool = False

    @classmethod
    def read(cls, source: Run | PathLike) -> SkyMap:
        """Read a map.

        Parameters
        ----------
        source
            A run of ``fit extinction --set nside=N``, its file, or a FITS file from `write`.

        Returns
        -------
        SkyMap
        """
        if not isinstance(source, Run) and Path(source).suffix.lower() != ".nc":
            return cls._read_fits(Path(source).expanduser())
        run = source if isinstance(source, Run) else storage.load_run(source)
        if "map" not in run.details or not (pixels := run.pixels or run.objects):
            raise InputError(f"{run.path or 'The run'} holds no map. Fit extinction with --set nside=N.")
        return cls.restore(run.details, pixels)

    @classmethod
    def restore(cls, details: Mapping[str, Any], pixels: Objects) -> SkyMap:
        """Rebuild a map from the `details` and `pixels` that `stored` returns."""
        distances = np.array(details["map"]["distances"])
        samples = np.stack([pixels.draws[f"ebv_{i}"] for i in range(len(distances))], axis=-1)
        return cls(
            details["map"]["nside"],
            distances,
            samples,
            pixels.columns,
            details["map"].get("interpolated", False),
        )

    def stored(self) -> tuple[dict[str, Any], Objects]:
        """Return the map as the `details` and `pixels` of a run."""
        draws = {f"ebv_{i}": self.samples[..., i].astype(np.float32) for i in range(len(self.distances))}
        layout = {
            "nside": self.nside,
            "distances": self.distances.tolist(),
            "interpolated": self.interpolated,
        }
        return {"map": layout}, Objects(self.sightlines, draws)

    @cached_property
    def centres(self) -> np.ndarray:
        """The Cartesian coordinates of the pixels' centres, in units of a pixel's side; shape (pixels, 3)."""
        return self._to_pixel_units(self.sightlines["l"], self.sightlines["b"])

    def compute_weights(self, lon: np.ndarray, lat: np.ndarray) -> tuple[np.ndarray, Any]:
        """Locate sky positions, and compute the weights that interpolate the map to them.

        Parameters
        ----------
        lon, lat
            Galactic coordinates in degrees, shape (n,).

        Returns
        -------
        rows : ndarray
            The row of `sightlines` whose pixel contains each position; -1 outside the map.
        weights : scipy.sparse.csr_array
            Shape (n, pixels).
        """
        from scipy.sparse import csr_array

        is_valid, pixels = np.isfinite(lon) & (np.abs(lat) <= 90), self.sightlines["healpix"]
        lon, lat = np.where(is_valid, lon, 0), np.where(is_valid, lat, 0)
        query_pixels = pixel_of(self.nside, lon, lat)
        rows = np.minimum(np.searchsorted(pixels, query_pixels), len(pixels) - 1)
        columns, weights = rows[:, None], np.ones((len(rows), 1))
        if self.interpolated:
            neighbours, is_present, inverses = self._stencils
            columns, points = neighbours[rows], self._to_pixel_units(lon, lat)[:, None]
            weights = _compute_kernel(self.centres[columns] - points) * is_present[rows]
            for start in range(0, len(rows), 4096):
                block = slice(start, start + 4096)
                weights[block] = np.matvec(inverses[rows[block]], weights[block])
        pointers = np.arange(len(rows) + 1) * columns.shape[1]
        matrix = csr_array((weights.ravel(), columns.ravel(), pointers), (len(rows), len(pixels)))
        return np.where(is_valid & (pixels[rows] == query_pixels), rows, -1), matrix

    def split_tiles(self, max_unsplit: int, max_core: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Bisect the map along its longest axes, into compact tiles that overlap.

        Parameters
        ----------
        max_unsplit, max_core
            The most pixels of a map that is one tile, and of each tile's core otherwise.

        Returns
        -------
        list of tuple
            For each tile, the sorted rows of its core, and of every pixel that interpolation within the core
            uses. The cores partition the map.
        """
        groups, tiles = [np.arange(len(self.centres))], []
        for rows in groups:
            if len(rows) <= (max_core if len(groups) > 1 else max_unsplit):
                tiles.append(
                    (np.sort(rows), np.unique(self._stencils[0][rows] if self.interpolated else rows))
                )
            else:
                offsets = self.centres[rows] - self.centres[rows].mean(axis=0)
                order = np.argsort(offsets @ np.linalg.eigh(offsets.T @ offsets)[1][:, -1])
                groups += np.array_split(rows[order], 2)
        return tiles

    def _to_pixel_units(self, lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
        return unit_vectors(lon, lat) * self.nside / math.sqrt(math.pi / 3)

    @cached_property
    def _stencils(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each pixel's nearest pixels, which of them exist, and the inverse of their kernel matrix."""
        from scipy.spatial import KDTree

        own_rows = np.arange(len(self.centres))[:, None]
        neighbours: Any = KDTree(self.centres).query(
            self.centres, _NEIGHBOUR_COUNT, distance_upper_bound=_NEIGHBOUR_RADIUS
        )[1]
        is_present = neighbours < len(self.centres)
        neighbours = np.where(is_present, neighbours, own_rows)
        points = self.centres[neighbours]
        kernels = _compute_kernel(points[:, None] - points[:, :, None]) * (
            is_present[:, None] & is_present[..., None]
        )
        return (
            neighbours,
            is_present,
            np.linalg.inv(kernels + np.eye(_NEIGHBOUR_COUNT) * (~is_present[:, None] + 1e-9)),
        )

    def query(self, coords: Any, mode: str = "median", pct: Any = None, return_flags: bool = False) -> Any:
        """Return E(B−V) at sky positions.

        Parameters
        ----------
        coords
            A `SkyCoord`, with or without distances.
        mode
            ``median``, ``mean``, ``random_sample``; or, on a new axis after those of `coords`, ``samples``
            or the ``percentile`` values in `pct`.
        pct
            Percentiles from 0 to 100, for the mode ``percentile``.
        return_flags
            Also return a record of ``converged`` and, with distances, ``reliable_dist``.

        Returns
        -------
        ndarray
            E(B−V) in magnitudes, with the shape of `coords`; NaN outside the map. If `coords` has no
            distances, a last axis runs over `distances`.
        """
        if not hasattr(coords, "galactic"):
            raise InputError("A map is queried with a SkyCoord. For plain numbers, use query_gal(l, b, d).")
        galactic = coords.galactic
        distance_kpc = (
            galactic.distance.to_value("kpc") if galactic.distance.unit.is_equivalent("kpc") else None
        )
        return self.query_gal(galactic.l.deg, galactic.b.deg, distance_kpc, mode, pct, return_flags)

    __call__ = query

    def query_gal(
        self,
        lon: Any,
        lat: Any,
        d: Any = None,
        mode: str = "median",
        pct: Any = None,
        return_flags: bool = False,
    ) -> Any:
        """Return E(B−V) at Galactic coordinates, like `query`.

        Parameters
        ----------
        lon, lat
            Galactic coordinates, in degrees or as Quantities.
        d
            Distances, in kpc or as a Quantity; or None for all of `distances`.
        mode, pct, return_flags
            As in `query`.

        Returns
        -------
        ndarray
            E(B−V) in magnitudes.
        """
        if mode not in QUERY_MODES:
            raise create_unknown_name_error("mode", mode, QUERY_MODES)
        if mode == "percentile" and (pct is None or not np.all(np.abs(np.subtract(pct, 50)) <= 50)):
            raise InputError("The mode percentile needs pct, from 0 to 100.")
        values_with_units: Any = zip(
            (lon, lat, np.nan if d is None else d), ("deg", "deg", "kpc"), strict=True
        )
        arrays = np.broadcast_arrays(
            *(x.to_value(unit) if hasattr(x, "unit") else x for x, unit in values_with_units)
        )
        shape, (lon, lat, distance_kpc) = arrays[0].shape, (array.astype(float).ravel() for array in arrays)
        row_indices, weights = self.compute_weights(lon, lat)
        in_map, distance_pc = row_indices >= 0, 1000 * distance_kpc
        blocks = (
            slice(start, start + _BLOCK_SIZE) for start in range(0, max(len(row_indices), 1), _BLOCK_SIZE)
        )
        reddening = np.concatenate(
            [
                _reduce_samples(
                    self._interpolate_samples(weights[block], None if d is None else distance_pc[block]),
                    mode,
                    pct,
                )
                for block in blocks
            ]
        )
        reddening[~in_map] = np.nan
        reddening = reddening.reshape(shape + reddening.shape[1:])[()]
        if not return_flags:
            return reddening
        flags = {"converged": in_map & (self.sightlines["flag"][row_indices] == "")}
        if d is not None:
            flags["reliable_dist"] = (
                in_map
                & (self.sightlines["near"][row_indices] <= distance_pc)
                & (distance_pc <= self.sightlines["far"][row_indices])
            )
        return reddening, np.rec.fromarrays(
            list(flags.values()), dtype=[(name, bool) for name in flags]
        ).reshape(shape)

    def _interpolate_samples(self, weights: Any, distance_pc: np.ndarray | None) -> np.ndarray:
        """Return the draws at `distance_pc`, shape (rows, draws); if it is None, at all `distances`."""
        from scipy.sparse import csr_array

        used_rows, columns = np.unique(weights.indices, return_inverse=True)
        samples, (count, distance_count) = (
            self.samples[used_rows].astype(float),
            (weights.shape[0], len(self.distances)),
        )
        if distance_pc is None:
            matrix = csr_array((weights.data, columns, weights.indptr), (count, len(samples)))
            values = matrix @ samples.reshape(len(samples), math.prod(samples.shape[1:]))
            return np.maximum(values, samples.min(initial=0)).reshape(count, *samples.shape[1:])
        min_distance, last_index = self.distances[0], len(self.distances) - 1
        fractional_index = np.interp(
            np.log(np.fmax(distance_pc, min_distance)), np.log(self.distances), np.arange(last_index + 1)
        )
        lower_index = np.minimum(fractional_index.astype(int), last_index - 1)
        upper_weight = (fractional_index - lower_index)[:, None]
        columns = columns * distance_count + lower_index.repeat(np.diff(weights.indptr))
        samples = samples.mT.reshape(-1, samples.shape[1])
        lower, upper = (
            csr_array((weights.data, columns + offset, weights.indptr), (count, len(samples))) @ samples
            for offset in (0, 1)
        )
        # Interpolation must not make a map negative.
        reddening = np.maximum((1 - upper_weight) * lower + upper_weight * upper, samples.min(initial=0))
        return (
            reddening * np.where(distance_pc < 0, np.nan, np.minimum(distance_pc / min_distance, 1))[:, None]
        )

    def write(self, path: PathLike, force: bool = False) -> None:
        """Write FITS: a partial HEALPix table of percentiles 16, 50 and 84, the distances and the draws.

        The first data column, which ``healpy.read_map`` reads, is ``ebv``: the median at the last distance.

        Parameters
        ----------
        path
            The file to write.
        force
            Whether an existing output may be replaced.
        """
        from astropy.io import fits
        from astropy.table import Table

        percentiles: np.ndarray = np.percentile(self.samples, [15.8655, 50, 84.1345], axis=1).astype(
            np.float32
        )
        percentile_columns = dict(zip(("ebv_q16", "ebv_median", "ebv_q84"), percentiles, strict=True))
        columns = {"pixel": self.sightlines["healpix"], "ebv": percentiles[1, :, -1]}
        columns |= {name: values for name, values in self.sightlines.items() if name != "healpix"}
        table = fits.table_to_hdu(
            Table(
                columns | percentile_columns,
                units=_UNITS | dict.fromkeys(["ebv", *percentile_columns], "mag"),
            )
        )
        table.header.update(EXTNAME="SIGHTLINES", PIXTYPE="HEALPIX", ORDERING="NESTED", COORDSYS="G")
        table.header.update(NSIDE=self.nside, INDXSCHM="EXPLICIT", OBJECT="PARTIAL", INTERP=self.interpolated)
        images = (("DISTANCES", self.distances, "pc"), ("SAMPLES", self.samples.astype(np.float32), "mag"))
        image_hdus = [fits.ImageHDU(data, fits.Header({"BUNIT": unit}), name) for name, data, unit in images]
        with write_atomically(path, force) as temporary_path, open(temporary_path, "wb") as file:
            fits.HDUList([fits.PrimaryHDU(), table, *image_hdus]).writeto(file)

    @classmethod
    def _read_fits(cls, path: Path) -> SkyMap:
        from astropy.io import fits

        try:
            with fits.open(path, memmap=False) as file:
                table = file["SIGHTLINES"]
                columns = {
                    "healpix": table.data["pixel"].astype(int),
                    "stars": table.data["stars"].astype(int),
                }
                columns |= {name: table.data[name].astype(float) for name in _UNITS}
                columns["flag"] = np.strings.strip(np.array(table.data["flag"], dtype=str))
                distances = file["DISTANCES"].data.astype(float)
                samples = file["SAMPLES"].data.astype(np.float32)
                return cls(
                    int(table.header["NSIDE"]), distances, samples, columns, bool(table.header.get("INTERP"))
                )
        except OSError, LookupError, TypeError, ValueError:
            raise InputError(
                f"{path} is missing, or is not a map from astroinfer. Give the .nc file of a fit of "
                "extinction with nside, or its FITS export."
            ) from None

    def __repr__(self) -> str:
        pixel_size = math.degrees(math.sqrt(math.pi / 3) / self.nside)
        return (
            f"SkyMap of E(B-V): {len(self.samples):,} pixels of {pixel_size:.3g} deg (nside {self.nside}), "
            f"{self.distances[0]:.4g} to {self.distances[-1]:.4g} pc, {self.samples.shape[1]} draws"
        )


def _compute_kernel(offsets: np.ndarray) -> np.ndarray:
    """Return the kriging kernel at `offsets` in pixels, shape (..., 3). Its constant is an unknown mean."""
    return 1e3 + np.exp(-np.vecdot(offsets, offsets) / (2 * _KERNEL_WIDTH**2))


def _reduce_samples(samples: np.ndarray, mode: str, pct: Any) -> np.ndarray:
    """Reduce axis 1 of `samples`, which runs over draws, as `mode` specifies."""
    if mode == "percentile":
        percentiles = np.percentile(samples, pct, axis=1)
        return np.moveaxis(percentiles, 0, 1) if np.ndim(pct) else percentiles
    if mode == "random_sample":
        return samples[
            np.arange(len(samples)), np.random.default_rng().integers(samples.shape[1], size=len(samples))
        ]
    return samples if mode == "samples" else getattr(np, mode)(samples, axis=1)
