"""The calibration of `isochrone` on mock stars from its own priors.

python benchmarks/isochrone_accuracy.py [STAR_COUNT]     # by default 1,000 in each of three sets
"""

import sys

import numpy as np

import astroinfer

ERRORS = {"gaia_g": 0.003, "gaia_bp": 0.005, "gaia_rp": 0.005, "2mass_j": 0.025, "2mass_h": 0.025}
ERRORS |= {"2mass_ks": 0.025, "parallax": 0.03}


def simulate_stars(count, errors, seed, **settings):
    rng = np.random.default_rng(seed)
    template = {"l": rng.uniform(0, 360, count), "b": np.degrees(np.arcsin(rng.uniform(-1, 1, count)))}
    for name, error in errors.items():
        template |= {
            name: np.full(count, 5e3 if name == "teff" else 1.0),
            f"{name}_error": np.full(count, error),
        }
    return dict(astroinfer.simulate("isochrone", template, seed=seed, **settings).columns)


def measure_coverage(count):
    bright = {"mass": "LogUniform(0.8, 3)", "distance": "LogUniform(200, 5000)"}
    spectra = ERRORS | {"teff": 60, "logg": 0.02, "feh": 0.05}
    sets = {
        "default priors": (ERRORS, {}),
        "bright": (ERRORS, {"priors": bright}),
        "bright, with spectra and no floor": (spectra, {"priors": bright, "floor": 0}),
    }
    for title, (errors, settings) in sets.items():
        stars = simulate_stars(count, errors, 1, **settings)
        run = astroinfer.fit("isochrone", stars, seed=1, progress=False, **settings)
        table = run.objects.columns
        print(title, {name: flag_count for name, flag_count in run.details["flags"].items() if flag_count})
        for name in run.quantities:
            truth = stars[f"{name}_true"]
            print(
                f"  {name:13}{np.mean((table[f'{name}_q16'] < truth) & (truth < table[f'{name}_q84'])):.1%}"
            )
        is_binary = stars["mass_ratio_true"] > 0
        for low, high in ((0, 0.3), (0.3, 0.6), (0.6, 1)):
            if (rows := (table["p_binary"] > low) & (table["p_binary"] <= high)).any():
                print(
                    f"  p_binary {table['p_binary'][rows].mean():.2f}: {is_binary[rows].mean():.2f} of "
                    f"{rows.sum()}"
                )


if __name__ == "__main__":
    measure_coverage(int(sys.argv[1]) if sys.argv[1:] else 1000)
