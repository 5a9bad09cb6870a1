"""Time the radial-velocity fit and the Kepler kernel against RadVel and kima.

Usage: rv_speed.py [kernel] [k2-24] [hd164922] [start-up]; by default all, in about ten minutes.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
from harness import (
    ASTROINFER,
    BENCHMARK_DIRECTORY,
    RV_CASES_DIRECTORY,
    WHITE_NOISE_FLAGS,
    get_peer_python,
    measure_command,
)

ESS = 1250
FILES = {"hd164922": "164922_fixed.txt", "k2-24": "epic203771098.csv"}


def compare_kernels():
    pythons = {
        "astroinfer": sys.executable,
        "kima": get_peer_python("kima", "kima==6.4.1"),
        "radvel": get_radvel_python(),
    }
    results = {
        name: measure_command(python, BENCHMARK_DIRECTORY / "peers/kepler_kernel.py", name).json
        for name, python in pythons.items()
    }
    astroinfer_result = results["astroinfer"]
    for name, result in results.items():
        difference = np.abs(np.subtract(result["velocities"], astroinfer_result["velocities"])).max()
        print(
            f"kernel {name:10} {result['ns']:6.1f} ns  {result['ns'] / astroinfer_result['ns']:4.1f}x  gap "
            f"{difference:.0e} m/s"
        )


def get_radvel_python():
    return get_peer_python("radvel", "radvel==1.6.9")


def compare_fits(case):
    """Time RadVel with its defaults, and astroinfer to an ESS of 1,250 and to RadVel's ESS."""
    # Two ensembles, of the default eight, stop sooner on K2-24.
    for ensemble_count in (8, 2) if case == "k2-24" else (8,):
        peer_cost = measure_command(
            get_radvel_python(),
            BENCHMARK_DIRECTORY / "peers/radvel_fit.py",
            case,
            RV_CASES_DIRECTORY / FILES[case],
            ensemble_count,
        )
        reference = peer_cost.json["parameters"]
        ess = int(min(row["ess_bulk"] for row in reference.values()))
        print(f"{case} RadVel, {ensemble_count} ensembles: {peer_cost}  ESS {ess}")
        for target_ess in (ESS, ess):
            command = (
                *ASTROINFER,
                "fit",
                "rv",
                RV_CASES_DIRECTORY / FILES[case],
                "-c",
                RV_CASES_DIRECTORY / f"{case}.toml",
                "--json",
            )
            with tempfile.TemporaryDirectory() as cache:
                cold, *warm = (
                    measure_command(*command, "--ess", target_ess, "--seed", seed, cache=cache)
                    for seed in range(6)
                )
            for label, cost in (("cold", cold), ("warm", sorted(warm, key=lambda cost: cost.cpu)[2])):
                summary = cost.json["parameters"]
                shift = max(
                    abs(summary[name]["median"] - row["median"]) / summary[name]["sd"]
                    for name, row in reference.items()
                )
                print(
                    f"  ESS {target_ess}, {label}: {cost} {peer_cost.cpu / cost.cpu:5.1f}x, shift "
                    f"{shift:.2f} sd"
                )


def measure_start_up():
    print(f"--help: {median(measure_command(*ASTROINFER, '--help').wall for _ in range(9)):.3f} s")
    with tempfile.TemporaryDirectory() as cache:
        print(
            "51 Peg, cold:",
            measure_command(
                *ASTROINFER,
                "fit",
                "rv",
                RV_CASES_DIRECTORY / "51Peg.rv",
                "--set",
                "planets=1",
                *WHITE_NOISE_FLAGS,
                cache=cache,
            ),
        )
        cached_file_count = len(list(Path(cache).glob("*/*")))
        rng, other_path = np.random.default_rng(0), Path(cache, "other.txt")
        time = np.sort(rng.uniform(0, 900, 150))
        np.savetxt(
            other_path, np.column_stack([time, rng.normal(25 * np.sin(time / 5), 3), np.full(150, 2.5)])
        )
        print(
            "another star:",
            measure_command(
                *ASTROINFER, "fit", "rv", other_path, "--set", "planets=1", *WHITE_NOISE_FLAGS, cache=cache
            ),
        )
        print("  new files in the cache:", len(list(Path(cache).glob("*/*"))) - cached_file_count)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("kernel", "start-up", *FILES):
        {"kernel": compare_kernels, "start-up": measure_start_up}.get(
            name, lambda name=name: compare_fits(name)
        )()
