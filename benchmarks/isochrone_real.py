"""The accuracy of `isochrone` on stars whose properties are known by other means.

python benchmarks/isochrone_real.py DIRECTORY [binaries offset halo radii eclipsing seismic dwarfs]

DIRECTORY, or any directory below it, holds the tables that are named here. They are not distributed.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import astroinfer

M5_DISTANCE, M5_FEH = 7480.0, -1.29  # pc and dex


def read_table(name):
    path = next(Path(sys.argv[1]).rglob(name))
    return pd.read_csv(path, sep="," if path.suffix == ".csv" else r"\s+", dtype={"source_id": str})


def fit_stars(table, **settings):
    run = astroinfer.fit("isochrone", table, seed=1, progress=False, **settings)
    print("  flags:", {name: count for name, count in run.details["flags"].items() if count})
    return pd.DataFrame(run.objects.columns, index=table.index)


def report_accuracy(title, objects, name, truth, truth_error=0.0):
    """The coverage is of the 68% interval, widened in quadrature by the error of the truth."""
    median, low, high = (objects[f"{name}_{level}"] for level in ("median", "q16", "q84"))
    truth, truth_error = truth.loc[objects.index], (truth_error + 0 * truth).loc[objects.index]
    q16, bias, q84 = np.nanpercentile(median / truth - 1, [16, 50, 84])
    is_covered = np.abs(median - truth) < np.hypot(np.where(truth < median, low, high) - median, truth_error)
    print(
        f"{title:28}{len(objects):5} stars, {name}: bias {bias:+.1%}, scatter {(q84 - q16) / 2:.1%}, "
        f"error {np.nanmedian((high - low) / median) / 2:.1%}, coverage {is_covered.mean():.1%}"
    )


def measure_binaries():
    table = read_table("binaries.csv")
    objects, ratio = fit_stars(table), table["true_mass_ratio"]
    for title, rows in (("single", ratio == 0), ("binary", ratio > 0), ("mass ratio above 0.7", ratio > 0.7)):
        report_accuracy(title, objects[rows], "age", table["true_age"])
        print(
            f"  under 100 Myr {(objects[rows]['age_median'] < 0.1).mean():.1%}, p_binary "
            f"{objects[rows]['p_binary'].mean():.2f}"
        )


def measure_offset():
    table = read_table("parallax_offset.csv")
    for name, offset in (("giant", 0), ("giant_zp", -0.025), ("giant_zp", "auto")):
        objects = fit_stars(table[table["set"] == name], parallax_offset=offset)
        report_accuracy(f"{name}, offset {offset}", objects, "distance", table["true_distance"])


def measure_halo_stars():
    names = [
        "mass_median",
        "age_q16",
        "age_median",
        "feh_median",
        "p_halo",
        "p_binary",
        "alternative_probability",
        "flag",
    ]
    for file in ("metal_poor4.csv", "mu_cas.csv"):
        print(fit_stars(read_table(file)).set_index("id")[names].round(2).to_string())
    table = read_table("m5_giants.csv")
    objects = fit_stars(table)
    report_accuracy("M5", objects, "distance", pd.Series(M5_DISTANCE, table.index))
    print(objects[names[:-1]].median().round(2).to_dict())
    objects = fit_stars(table[::3].assign(feh=M5_FEH, feh_error=0.1, alpha_fe=0.3))
    report_accuracy("M5, with abundances", objects, "distance", pd.Series(M5_DISTANCE, table.index))


def measure_radii():
    table = read_table("benchmark_stars.csv")
    for title, names in (("benchmark stars", []), ("without spectra", ["teff", "feh"])):
        objects = fit_stars(table.drop(columns=names))
        report_accuracy(title, objects, "radius", table["true_radius"], table["true_radius_error"])
        report_accuracy("  with an exact truth", objects, "radius", table["true_radius"])
    report_accuracy(
        "  G < 4", objects[table["phot_g_mean_mag"] < 4], "teff", table["teff"], table["teff_error"]
    )


def measure_eclipsing_binaries():
    table = read_table("debcat.csv")
    objects, is_giant, has_feh = fit_stars(table), table["logg"] < 3.3, table["feh"].notna()
    groups = {"all": table["teff"] > 0, "giants": is_giant, "with [Fe/H]": has_feh & ~is_giant}
    for low, high in ((0, 4500), (4500, 6500), (6500, 10_000), (10_000, 50_000)):
        groups[f"{low} to {high} K"] = ~is_giant & table["teff"].between(low, high)
    for title, rows in groups.items():
        report_accuracy(title, objects[rows], "current_mass", table["Mdyn"], table["eMdyn"])


def measure_seismic_giants():
    reference = read_table("apokasc3_600.csv").set_index("KIC")
    table = read_table("tgas_combined_obs.txt").set_index("KIC", drop=False)
    table = table[table.index.isin(reference.index)]
    spectra = reference.drop(columns=["Radius", "S_Radius"]).rename(
        columns={"Logg_Seis": "logg", "S_Logg_Seis": "logg_error"}
    )
    fits = {
        "seismic, every column": table,
        "seismic and spectrum": table[[p + n for n in ("numax", "dnu", "teff", "feh") for p in ("", "sig_")]],
        "log g and spectrum": spectra[::6],
    }
    for title, stars in fits.items():
        objects = fit_stars(stars)
        for state in ("RGB", "RC"):
            rows = reference["Evol_State"].loc[stars.index] == state
            report_accuracy(
                f"{title}, {state}", objects[rows], "current_mass", reference["Mass"], reference["S_Mass"]
            )


def measure_seismic_dwarfs():
    table = read_table("kepler_seismic_dwarfs.csv")
    classical = table.drop(columns=["numax", "dnu", "clump"]).assign(sig_logg=0.1)
    for title, stars in (("with seismology", table), ("log g ± 0.1", classical)):
        objects = fit_stars(stars)
        for name, column in (("mass", "seis_mass"), ("age", "seis_age_gyr")):
            report_accuracy(title, objects, name, table[column])


if __name__ == "__main__":
    benchmarks = {
        "binaries": measure_binaries,
        "offset": measure_offset,
        "halo": measure_halo_stars,
        "radii": measure_radii,
        "eclipsing": measure_eclipsing_binaries,
        "seismic": measure_seismic_giants,
        "dwarfs": measure_seismic_dwarfs,
    }
    for name in sys.argv[2:] or benchmarks:
        benchmarks[name]()
