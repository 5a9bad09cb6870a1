"""The extinction plugin beside brutus with dynesty, and beside another version of itself.

Usage: extinction_speed.py [--baseline DIRECTORY] [cloud] [FILE.csv] [stars=N ...] [map=N ...]. By default:
cloud, 1,000, 3,000 and 100,000 stars, and a map of 200 sightlines. The file has the columns that
peers/brutus_cloud.py takes; without one, `cloud` simulates 304 stars. DIRECTORY is a source tree, such as
that of release 0.1.0, which takes over an hour on the default list.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from astropy.table import Table
from extinction_accuracy import simulate_field, simulate_sightline
from harness import ASTROINFER, BENCHMARK_DIRECTORY, get_peer_python, measure_command

ESS = 1600
API_SCRIPT = "import astroinfer, sys; astroinfer.fit('extinction', sys.argv[1], clouds=1, ess={}, seed=1)"


def write_table(table, directory):
    Table(table).write(path := Path(directory, "stars.csv"), overwrite=True)
    return path


def measure_fit(path, cache, *settings):
    return measure_command(*ASTROINFER, "fit", "extinction", path, "--json", *settings, cache=cache)


def benchmark_cloud(directory, path=None):
    if path is None:
        table = simulate_sightline(
            lambda distances_pc: 0.04 + 0.1 * (distances_pc > 420), 304, np.random.default_rng(0), 0.3, 0.05
        )[0]
        table |= {"av": 3.1 * table.pop("ebv"), "av_error": 3.1 * table.pop("ebv_error")}
        table = {name: column for name, column in table.items() if not name.startswith("ebv")}
        path = write_table(table | {"distmod_av_correlation": np.zeros(304)}, directory)
    python = get_peer_python("brutus_los", "astro-brutus==1.2.0", "dynesty")
    peer_cost = measure_command(python, BENCHMARK_DIRECTORY / "peers/brutus_cloud.py", path)
    print(
        f"brutus with dynesty: {peer_cost}  ESS {peer_cost.json['ess']:.0f}, "
        f"{np.round(peer_cost.json['distance'])} pc"
    )
    cold, *warm = (
        measure_fit(path, directory, "--set", "clouds=1", "--ess", ESS, "--seed", seed) for seed in range(4)
    )
    for label, cost in (("cold", cold), ("warm", sorted(warm, key=lambda measurement: measurement.cpu)[1])):
        quantiles = [cost.json["parameters"]["cloud_distance[0]"][q] for q in ("q16", "median", "q84")]
        print(f"  command, {label}: {cost} {peer_cost.cpu / cost.cpu:5.1f}x, {np.round(quantiles)} pc")
    cost = measure_command(sys.executable, "-c", API_SCRIPT.format(ESS), path, cache=directory)
    print(f"  Python, warm:  {cost} {peer_cost.cpu / cost.cpu:5.1f}x")


def compare_trees(label, path, directory, baseline, *settings):
    """Time the default fit in this tree and in `baseline`, with an empty compile cache and then with it."""
    costs = {}
    for tree in filter(None, (BENCHMARK_DIRECTORY.parent, baseline)):
        search_path = os.pathsep.join(map(str, [tree, *tree.glob("plugins/*")]))
        command = ("env", f"PYTHONPATH={search_path}", *ASTROINFER, "fit", "extinction", path, "--json")
        for state in ("cold", "warm"):
            cost = measure_command(*command, "--seed", 1, *settings, cache=Path(directory, tree.name))
            ratio = f"{cost.cpu / costs[state].cpu:.1f}x slower" if state in costs else ""
            print(
                f"{label}, {tree.name}, {state}: {cost} converged: {cost.json['converged']} {ratio}",
                flush=True,
            )
            costs[state] = cost


def benchmark_sightline(directory, baseline, star_count):
    def compute_true_ebv(distances_pc):
        return 0.03 + 0.2 * (distances_pc > 400) + 0.25 * (distances_pc > 1200)

    table = simulate_sightline(compute_true_ebv, star_count, np.random.default_rng(1), outlier_fraction=0.02)[
        0
    ]
    compare_trees(f"{star_count:,} stars", write_table(table, directory), directory, baseline)


def benchmark_map(directory, baseline, pixel_count):
    path = write_table(simulate_field(pixel_count, 300, np.random.default_rng(1))[0], directory)
    compare_trees(f"{pixel_count} sightlines of 300 stars", path, directory, baseline, "--set", "nside=64")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--baseline", type=lambda text: Path(text).resolve())
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    files = [Path(name).resolve() for name in arguments.names if name.endswith(".csv")]
    names = [name for name in arguments.names if not name.endswith(".csv")]
    for name in names or ("cloud", "stars=1000", "stars=3000", "stars=100000", "map=200"):
        kind, _, count = name.partition("=")
        with tempfile.TemporaryDirectory() as scratch:
            if kind == "cloud":
                benchmark_cloud(scratch, *files)
            else:
                {"stars": benchmark_sightline, "map": benchmark_map}[kind](
                    scratch, arguments.baseline, int(count)
                )
