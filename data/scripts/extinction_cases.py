"""Rebuild the extinction plugin's simulated sightline, and its part of the Kepler stars.

Usage: extinction_cases.py [tgas_combined_obs.txt], the file that the isoclassify package carries.
"""

import sys
from pathlib import Path

import numpy as np
from astropy.table import Table

CASES_DIRECTORY = Path(__file__).resolve().parents[2] / "plugins/extinction/astroinfer_extinction/cases"
KEPLER_COLUMNS = {"teff": "teff", "logg": "logg", "feh": "feh", "plx": "parallax"}
KEPLER_COLUMNS |= {f"{band}mag": f"sdss_{band}" for band in "griz"}
KEPLER_COLUMNS |= {"jmag": "2mass_j", "hmag": "2mass_h", "kmag": "2mass_ks"}


def write_simulated_sightline() -> None:
    """Simulate E = 0.5 (1 − exp(−s / 0.8 kpc)), with a scatter of 0.03 mag, well below the errors."""
    rng = np.random.default_rng(8)
    distance, error = rng.uniform(0.1, 3.0, 150), rng.uniform(0.03, 0.12, 150)
    true_ebv = rng.normal(0.5 * -np.expm1(-distance / 0.8), 0.03)
    measured = distance * np.exp(rng.normal(0, 0.05, 150))
    columns = {"distance_kpc": measured, "distance_error": 0.05 * measured}
    columns |= {"ebv": rng.normal(true_ebv, error), "ebv_error": error, "ebv_true": true_ebv}
    Table({name: column.round(4) for name, column in columns.items()}).write(
        CASES_DIRECTORY / "shrinkage.csv", overwrite=True
    )


def write_kepler_field(path: str) -> None:
    source = Table.read(path, format="ascii.basic", fill_values=[])
    table = Table({"kic": source["KIC"], "ra": source["ra"].round(4), "dec": source["dec"].round(4)})
    for source_name, role_name in KEPLER_COLUMNS.items():
        for name, column in (
            (role_name, source[source_name]),
            (f"{role_name}_error", source[f"sig_{source_name}"]),
        ):
            table[name] = np.ma.masked_where(source[source_name] == -99, column.round(3))
    table.write(CASES_DIRECTORY / "kepler_field.csv", overwrite=True)


if __name__ == "__main__":
    write_simulated_sightline()
    for source_path in sys.argv[1:]:
        write_kepler_field(source_path)
