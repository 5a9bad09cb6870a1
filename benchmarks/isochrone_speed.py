"""The isochrone plugin against brutus and ASteCA, as whole processes.

python benchmarks/isochrone_speed.py [star] [catalogue] [brutus] [cluster] [asteca] [stream]
                                     [--baseline DIRECTORY] [--stars COUNT] [--cluster-table FILE]

Without names, all but `stream` (100,000 stars) are run. The peers are timed on a subset, and scaled.
With a baseline, a source tree of another release, `star`, `catalogue` and `cluster` also time that release.
"""

import argparse
import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from harness import ASTROINFER, BENCHMARK_DIRECTORY, get_peer_python, measure_command

import astroinfer
from astroinfer_isochrone.model.grid import (
    AUXILIARY_COLUMNS,
    compute_extinction_curvature,
    load_bundled_grid,
    to_fractional_index,
)
from astroinfer_isochrone.model.priors import kroupa_cdf

ERRORS = {"gaia_g": 0.003, "gaia_bp": 0.005, "gaia_rp": 0.005, "2mass_j": 0.025, "2mass_h": 0.025}
ERRORS |= {"2mass_ks": 0.025}
TRUTH = {"log_age": 9.2, "feh": 0.0, "distance": 800, "ebv": 0.1, "field_fraction": 0.02}
WORK_DIRECTORY = Path(tempfile.mkdtemp())


def simulate_catalogue(count):
    """Bright dwarfs and giants over the whole sky, with six bands and a parallax."""
    path, rng = WORK_DIRECTORY / f"stars{count}.csv", np.random.default_rng(1)
    template = {"l": rng.uniform(0, 360, count), "b": np.degrees(np.arcsin(rng.uniform(-1, 1, count)))}
    for name, error in (ERRORS | {"parallax": 0.03}).items():
        template |= {name: np.ones(count), f"{name}_error": np.full(count, error)}
    priors = {"mass": "LogUniform(0.6, 3)", "distance": "LogUniform(100, 4000)"}
    return path, astroinfer.simulate(
        "isochrone", template, priors=priors, seed=1, output=path, force=True
    ).columns


def simulate_cluster_file():
    astroinfer.simulate(
        "cluster", n=1000, priors=TRUTH, seed=1, output=WORK_DIRECTORY / "cluster.csv", force=True
    )
    return WORK_DIRECTORY / "cluster.csv"


def measure_fits(title, model, path, count=None):
    """Print the cost of a cold and a warm fit, by this tree and by any baseline."""
    trees = {"this tree": None} | ({"baseline": ARGUMENTS.baseline.resolve()} if ARGUMENTS.baseline else {})
    for name, tree in trees.items():
        cache = Path(tempfile.mkdtemp(dir=WORK_DIRECTORY))
        environment = (
            {"PYTHONPATH": os.pathsep.join(map(str, (tree, *tree.glob("plugins/*"))))} if tree else {}
        )
        with patch.dict(os.environ, environment):
            for state in ("cold", "warm"):
                # A catalogue's cold fit only fills the cache, so one star serves.
                table = simulate_catalogue(1)[0] if count and state == "cold" else path
                cost = measure_command(*ASTROINFER, "fit", model, table, "--seed", 1, "--json", cache=cache)
                if not count or state == "warm":
                    print(
                        f"{title}, {name}, {state}: {cost}",
                        f"{1000 * cost.cpu / count:.2f} ms a star" if count else "",
                    )


def benchmark_star():
    measure_fits("one star", "isochrone", simulate_catalogue(1)[0])


def benchmark_catalogue(count=None):
    count = count or ARGUMENTS.stars
    measure_fits(f"{count:,} stars", "isochrone", simulate_catalogue(count)[0], count)


def benchmark_stream():
    benchmark_catalogue(100_000)


def benchmark_brutus(count=12):
    """On 580,000 models, a grid of the size of brutus's own; it keeps its default of 250 draws."""
    grid, (path, stars) = load_bundled_grid(), simulate_catalogue(count)
    feh, log_age, phase = np.linspace(-3, 0.5, 50), np.linspace(7.5, 10.14, 54), np.arange(1.0, 431, 2)
    indices = np.meshgrid(
        to_fractional_index(grid.feh, feh), to_fractional_index(grid.log_age, log_age), phase, indexing="ij"
    )
    rows = grid.interpolate(grid.build_table(tuple(ERRORS)), *indices).reshape(
        -1, 24 + len(AUXILIARY_COLUMNS)
    )
    models = np.stack(
        [rows[:, :6], rows[:, 6:12] + compute_extinction_curvature(0.5) * rows[:, 12:18], 0 * rows[:, :6]],
        axis=-1,
    )
    models[..., 0] += 10  # at 1 kpc
    feh, log_age, phase = (x.ravel() for x in np.meshgrid(feh, log_age, phase, indexing="ij"))
    mass, step = (rows[:, 24 + AUXILIARY_COLUMNS.index(name)] for name in ("mass", "mass_step"))
    np.savez(
        WORK_DIRECTORY / "grid.npz",
        models=np.float32(models),
        labels=np.rec.fromarrays([mass, phase, feh], names="mini,eep,feh"),
        params=np.rec.fromarrays([log_age], names="loga"),
        bands=list(ERRORS),
        log_prior=np.log(kroupa_cdf(mass + step) - kroupa_cdf(mass) + 1e-30) + log_age * np.log(10),
    )
    np.savez(
        WORK_DIRECTORY / "stars.npz",
        magnitudes=np.transpose([stars[name] for name in ERRORS]),
        errors=np.hypot(0.02, np.transpose([stars[f"{name}_error"] for name in ERRORS])),
        position=np.transpose([stars["l"], stars["b"]]),
        **{name: stars[name] for name in ("parallax", "parallax_error")},
    )
    python = get_peer_python("brutus_iso", "astro-brutus==1.2.0")
    result = measure_command(
        python,
        BENCHMARK_DIRECTORY / "peers/brutus_fit.py",
        WORK_DIRECTORY / "grid.npz",
        WORK_DIRECTORY / "stars.npz",
    ).json
    our_distances = astroinfer.fit("isochrone", path, seed=1).objects.columns["distance_median"]
    errors = [np.median(np.abs(x / stars["distance_true"] - 1)) for x in (result["distance"], our_distances)]
    print(f"brutus, {count} stars: {1000 * result['seconds_per_star']:.0f} ms a star, without start-up")
    print("  median error in distance: brutus {:.2%}, astroinfer {:.2%}".format(*errors))


def benchmark_cluster():
    table = ARGUMENTS.cluster_table
    measure_fits("cluster", "cluster", table.resolve() if table else simulate_cluster_file())


def benchmark_asteca(steps=1000):
    """ASteCA gets the same MIST models, in PARSEC's layout, and only those near the truth."""
    grid, directory = load_bundled_grid(), WORK_DIRECTORY / "isochrones"
    directory.mkdir(exist_ok=True)
    table = grid.build_table(("gaia_g", "gaia_bp", "gaia_rp"))
    lines = ["# Zini MH logAge Mini label Gmag G_BPmag G_RPmag"]
    for feh in (-0.25, 0.0, 0.25):
        for age in np.arange(8.9, 9.51, 0.05):
            rows = grid.interpolate(
                table, to_fractional_index(grid.feh, feh), to_fractional_index(grid.log_age, age)
            )
            masses = grid.interpolate(
                grid.columns["mass"],
                to_fractional_index(grid.feh, feh),
                to_fractional_index(grid.log_age, age),
            )
            start = f"{0.0152 * 10**feh:.5f} {feh} {age:.2f}"
            lines += [
                f"{start} {m:.12f} 1 {r[0]:.4f} {r[1]:.4f} {r[2]:.4f}"
                for m, r in zip(masses, rows, strict=True)
            ]
    (directory / "mist.dat").write_text("\n".join(lines) + "\n")
    truth = TRUTH["log_age"], 5 * np.log10(TRUTH["distance"] / 10), 3.1 * TRUTH["ebv"]
    python = get_peer_python("asteca", "asteca==0.5.8", "emcee")
    result = measure_command(
        python, BENCHMARK_DIRECTORY / "peers/asteca_fit.py", directory, simulate_cluster_file(), steps, *truth
    ).json
    print(f"ASteCA with emcee: ESS {result['ess']:.0f} in {result['seconds']:.0f} s CPU,", end=" ")
    print(f"so {1000 * result['seconds'] / result['ess']:.0f} s for 1,000, without start-up", end=" ")
    print(
        f"(a chain of {result['steps_per_time']:.0f} autocorrelation times; under 50, the ESS is overstated)"
    )


if __name__ == "__main__":
    benchmarks = {
        "star": benchmark_star,
        "catalogue": benchmark_catalogue,
        "brutus": benchmark_brutus,
        "cluster": benchmark_cluster,
        "asteca": benchmark_asteca,
        "stream": benchmark_stream,
    }
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", choices=list(benchmarks))
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--stars", type=int, default=10_000)
    parser.add_argument("--cluster-table", type=Path)
    ARGUMENTS = parser.parse_args()
    for name in ARGUMENTS.names or ("star", "catalogue", "brutus", "cluster", "asteca"):
        benchmarks[name]()
