"""Time planet counting against kima and dynesty, sparse data against The Joker, and SHO kernel scaling.

Usage: rv_discovery_speed.py 51peg | hd164922 | sho | eprv3 DIRECTORY | sparse DIRECTORY

DIRECTORY is that of rv_discovery.py, with the TRES and APOGEE velocities of 2M05215658 (Thompson et al.
2019).
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import (
    ASTROINFER,
    BENCHMARK_DIRECTORY,
    RV_CASES_DIRECTORY,
    WHITE_NOISE_FLAGS,
    get_peer_python,
    measure_command,
)


def compare_with_peer(peer_cost, *arguments):
    with tempfile.TemporaryDirectory() as cache:
        for seed, label in enumerate(("cold", "warm"), 1):
            cost = measure_command(
                *ASTROINFER,
                "fit",
                "rv",
                *arguments,
                "--set",
                "trend=0",
                "--set",
                "stability=false",
                "--json",
                "--seed",
                seed,
                cache=cache,
            )
            summary = cost.json
            ess = min(row["ess_bulk"] or np.inf for row in summary["parameters"].values())
            diagnostics = (
                f"ESS {ess:.0f}, ln Z {summary['log_evidence']['value']:.2f}, "
                f"converged {summary['converged']}"
            )
            print(f"  {label}: {cost} {peer_cost.cpu / cost.cpu:5.1f}x  {diagnostics}", flush=True)


def compare_with_kima(file, max_planets, step_count):
    peer_cost = measure_command(
        get_peer_python("kima", "kima==6.4.1"),
        BENCHMARK_DIRECTORY / "peers/kima_count.py",
        RV_CASES_DIRECTORY / file,
        max_planets,
        step_count,
        1,
    )
    print(f"{file}, kima, {step_count} steps: {peer_cost} {peer_cost.json}")
    compare_with_peer(
        peer_cost, RV_CASES_DIRECTORY / file, "--set", f"max_planets={max_planets}", *WHITE_NOISE_FLAGS
    )


def compare_with_dynesty(directory):
    path = Path(directory, "eprv3/rvs_0001.txt").resolve()
    peer_cost = measure_command(
        get_peer_python("nested", "dynesty", "nautilus-sampler"),
        BENCHMARK_DIRECTORY / "peers/dynesty_eprv3.py",
        path,
        1,
    )
    print(f"EPRV3 set 1, dynesty: {peer_cost} {peer_cost.json}")
    compare_with_peer(peer_cost, path, "-c", path.with_name("model.toml"), "--set", "planets=1")


def compare_with_joker(directory):
    tres, apogee = (np.loadtxt(Path(directory, f"2M05215658_{name}.txt")) for name in ("TRES", "APOGEE"))
    with tempfile.TemporaryDirectory() as temporary_directory:
        for rows in (apogee, tres[:6], tres):
            np.savetxt(path := Path(temporary_directory, "star.txt"), rows)
            peer_cost = measure_command(
                get_peer_python("joker", "thejoker"), BENCHMARK_DIRECTORY / "peers/joker_fit.py", path
            )
            print(f"{len(rows)} epochs, The Joker: {peer_cost} {peer_cost.json}")
            compare_with_peer(peer_cost, path, "--unit", "rv=km/s", "--set", "planets=1", *WHITE_NOISE_FLAGS)


def measure_sho_scaling():
    for row_count in (1000, 3000, 10_000):
        rng = np.random.default_rng(row_count)
        time = np.sort(rng.uniform(0, 2000, row_count))
        phases = rng.normal(1 / 25, 0.004, (50, 1)) * time + rng.uniform(size=(50, 1))
        rv = 4 * np.sin(time) + 0.6 * np.cos(2 * np.pi * phases).sum(axis=0) + rng.normal(size=row_count)
        with tempfile.TemporaryDirectory() as temporary_directory:
            np.savetxt(
                path := Path(temporary_directory, "star.txt"), np.column_stack([time, rv, np.ones(row_count)])
            )
            cost = measure_command(
                *ASTROINFER,
                "fit",
                "rv",
                path,
                "--set",
                "planets=1",
                "--set",
                "noise=sho",
                "--set",
                "trend=0",
                "--json",
            )
        medians = {name: round(cost.json["parameters"][name]["median"], 3) for name in ("period[0]", "k[0]")}
        print(f"{row_count:6} epochs: {cost} status {cost.status} {medians}", flush=True)


if __name__ == "__main__":
    benchmarks = {"eprv3": compare_with_dynesty, "sparse": compare_with_joker, "sho": measure_sho_scaling}
    benchmarks |= {
        "51peg": lambda: compare_with_kima("51Peg.rv", 1, 20_000),
        "hd164922": lambda: compare_with_kima("164922_fixed.txt", 4, 100_000),
    }
    benchmarks[sys.argv[1]](*sys.argv[2:])
