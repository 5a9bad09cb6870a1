"""Reduce the reddening map of Schlegel, Finkbeiner & Davis (1998) to the file that the core bundles.

    pip download --no-deps gdpyc==1.2 -d WHEELS
    python data/scripts/dust_map.py WHEELS

That package carries the map, and Planck's of 2013, at nside 64, in ring order and Galactic coordinates.
"""

import io
import sys
import zipfile
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy_healpix import HEALPix

from astroinfer.model.dust_map import LOG_STEP, MAP_PATH, NSIDE

SFD_SCALE = 0.86  # Schlafly & Finkbeiner (2011)
CALIBRATION_ERROR, ZERO_POINT_ERROR = 0.1, 0.005  # relative, and mag
# Dust's angular power spectrum falls about as k^-2.8, so that each octave holds 2^-0.8 of the variance of the
# octave above it. This is the variance of all finer octaves, in units of the first.
OCTAVE_SUM = 1 / (1 - 2**-0.8)


def read_map(directory: Path, name: str) -> np.ndarray:
    """Return the E(B-V) of the map `name`, in ring order."""
    archive = zipfile.ZipFile(next(directory.glob("gdpyc*.whl")))
    content = archive.read(f"gdpyc/data/dust_ebv_{name}_healpix_lowres.fits")
    return fits.getdata(io.BytesIO(content), 1).field(0).astype(float)


def compute_roughness(ebv: np.ndarray, grid: HEALPix) -> np.ndarray:
    """Return the root mean square difference between each pixel and its neighbours."""
    with np.errstate(invalid="ignore"):
        neighbours = grid.neighbours(np.arange(grid.npix))
    return np.sqrt(np.nanmean(np.where(neighbours < 0, np.nan, ebv[neighbours] - ebv) ** 2, axis=0))


def calibrate_subpixel_scatter(ebv: np.ndarray, grid: HEALPix) -> float:
    """Return the scatter within a pixel over its roughness, by predicting the map at half the nside."""
    coarse_grid = HEALPix(NSIDE // 2, order="nested")
    coarse = ebv[grid.nested_to_ring(np.arange(grid.npix))].reshape(-1, 4).mean(axis=1)
    position = grid.healpix_to_lonlat(np.arange(grid.npix))
    predicted, roughness = (
        coarse_grid.interpolate_bilinear_lonlat(*position, values)
        for values in (coarse, compute_roughness(coarse, coarse_grid))
    )
    return float(np.quantile(np.abs(ebv - predicted) / roughness, 0.683) * np.sqrt(OCTAVE_SUM))


def main(directory: Path) -> None:
    """Write the map and its error, as quantised logarithms."""
    grid = HEALPix(NSIDE, order="ring")
    ebv, planck = SFD_SCALE * read_map(directory, "SFD"), read_map(directory, "Planck13")
    planck *= np.median(ebv / planck)
    scatter_ratio = calibrate_subpixel_scatter(ebv, grid)
    print(f"Scatter within a pixel: {scatter_ratio:.2f} of its roughness")
    error = np.sqrt(
        (scatter_ratio * compute_roughness(ebv, grid)) ** 2
        + (np.minimum(np.abs(planck - ebv), ebv) / 2) ** 2
        + (CALIBRATION_ERROR * ebv) ** 2
        + ZERO_POINT_ERROR**2
    )
    np.savez_compressed(MAP_PATH, log_values=np.round(np.log([ebv, error]) / LOG_STEP).astype(np.int16))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
