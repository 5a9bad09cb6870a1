"""The bundled grid against its source, and against a file from MIST's web interpolator.

python benchmarks/isochrone_grid.py WHEELS [FILE.iso.cmd]      # WHEELS as for data/scripts/mist_grid.py
"""

import runpy
import sys
from pathlib import Path

import numpy as np
from scipy.interpolate import PchipInterpolator, RegularGridInterpolator

from astroinfer_isochrone.model.bands import BANDS
from astroinfer_isochrone.model.grid import apply_extinction, load_bundled_grid, to_fractional_index

SCRIPT = runpy.run_path(str(Path(__file__).parent.parent / "data/scripts/mist_grid.py"))
GRID = load_bundled_grid()


def find_grid_indices(feh, log_age, eep, mass):
    """Dwarfs are matched by mass, and evolved stars by EEP."""
    indices = (
        to_fractional_index(GRID.feh, np.array(feh)),
        to_fractional_index(GRID.log_age, np.array(log_age)),
    )
    by_mass, by_eep = (
        to_fractional_index(GRID.interpolate(GRID.columns[n], *indices), x)
        for n, x in (("mass", mass), ("eep", eep))
    )
    return np.array(np.broadcast_arrays(*indices, np.where(eep < 353, by_mass, by_eep)))


def print_percentiles(name, errors):
    print(f"{name:34}" + "".join(f"{x:10.4f}" for x in np.percentile(np.abs(errors), [50, 95, 99, 100])))


def compare_with_source(directory):
    isochrones = list(SCRIPT["read_isochrones"](directory))
    rows = {
        name: np.concatenate([isochrone[name] for *_, isochrone in isochrones])[::7]
        for name in isochrones[0][2]
    }
    indices = np.hstack(
        [
            find_grid_indices(feh, age, isochrone["eep"], isochrone["mass"])
            for feh, age, isochrone in isochrones
        ]
    )[:, ::7]
    print_percentiles(
        "Teff (K)", GRID.interpolate(GRID.get_channel("teff")[0], *indices) - 10 ** rows["log_teff"]
    )
    print_percentiles("log g", GRID.interpolate(GRID.columns["logg"], *indices) - rows["logg"])
    errors = {}
    for band, (feh, log_teff, logg, av), table in SCRIPT["read_bolometric_corrections"](directory):
        fine = np.union1d(log_teff, np.linspace(log_teff[0], 4.8, 500))
        table = PchipInterpolator(log_teff, table[..., np.isin(av, (0, 1, 4))], axis=1)(fine)
        points = np.transpose(
            [feh[indices[0].astype(int)], np.maximum(rows["log_teff"], fine[0]), rows["logg"]]
        )
        expected = 4.74 - 2.5 * rows["log_l"] - RegularGridInterpolator((feh, fine, logg), table)(points).T
        coefficients = [GRID.interpolate(coefficient, *indices) for coefficient in GRID.get_channel(band)[:3]]
        errors[band] = [
            apply_extinction(*coefficients, a) - reference
            for a, reference in zip((0, 1, 4), expected, strict=True)
        ]
    for i, av in enumerate((0, 1, 4)):
        print_percentiles(f"all bands, A_V = {av}", [band_errors[i] for band_errors in errors.values()])
        worst = max(errors, key=lambda band: np.percentile(np.abs(errors[band][i]), 95))
        print_percentiles(f"  the worst, {worst}", errors[worst][i])


def compare_with_web_isochrone(path):
    names = next(line for line in path.read_text().splitlines() if line.startswith("# EEP"))[1:].split()
    rows = dict(zip(names, np.loadtxt(path).T, strict=True))
    rows = {name: column[rows["EEP"] <= 808] for name, column in rows.items()}
    age = np.log10(rows["isochrone_age_yr"][0])
    indices = find_grid_indices(rows["[Fe/H]_init"][0], age, rows["EEP"], rows["initial_mass"])
    for name, band in BANDS.items():
        if band.mist in rows:
            print_percentiles(
                f"{path.name[:8]}, {name}",
                GRID.interpolate(GRID.get_channel(name)[0], *indices) - rows[band.mist],
            )


if __name__ == "__main__":
    print(f"{'absolute error':34}{'median':>10}{'95%':>10}{'99%':>10}{'max':>10}")
    compare_with_source(Path(sys.argv[1]))
    for filename in sys.argv[2:]:
        compare_with_web_isochrone(Path(filename))
