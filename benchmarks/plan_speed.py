"""10,000 candidate times against 4,000 draws: `astroinfer plan` against nested Monte Carlo in NumPy.

    python benchmarks/plan_speed.py

Both get the same draws of HD 106252. Errors are root-mean-square, against plain quadrature over the 20,000
or more effective draws that those were thinned from, at 100 of the candidates. The nested estimate is given
the cheapest sample sizes that come within a tenth of the plan's error. Its cost is proportional to the
candidates, so it is timed on 200 of them and on none, and scaled.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import ASTROINFER, BENCHMARK_DIRECTORY, measure_command

import astroinfer
from astroinfer.runs.storage import save_run

sys.path.insert(0, str(BENCHMARK_DIRECTORY / "peers"))
from nested_numpy import estimate_nested_gain, predict_velocities

START_TIME, CANDIDATE_COUNT, TIMED_CANDIDATE_COUNT = 2_461_400, 10_000, 200
SAMPLE_SIZES = [
    (outer_count, inner_count)
    for outer_count in (1000, 2000, 4000, 8000, 16000, 32000, 64000)
    for inner_count in (125, 250, 500, 1000)
]


def extract_peer_inputs(run, best_candidate):
    names = {
        "period": "period[0]",
        "k": "k[0]",
        "ecc": "ecc[0]",
        "omega": "omega[0]",
        "phase": "mean_anomaly[0]",
    }
    names |= {name: f"{name}[{best_candidate['instrument']}]" for name in ("offset", "jitter")}
    return {key: run.draws[name] for key, name in names.items()} | {
        "epoch": run.details["epoch"],
        "error": best_candidate["rv_error"],
    }


def integrate_gain(draws, time):
    mean, sd = predict_velocities(draws, time)
    y = np.linspace((mean - 6 * sd).min(), (mean + 6 * sd).max(), 300)
    density = np.exp(-0.5 * ((y[:, None] - mean) / sd) ** 2) @ (1 / sd) / len(sd) / np.sqrt(2 * np.pi)
    return -(y[1] - y[0]) * density @ np.log2(density) - np.log2(sd * np.sqrt(2 * np.pi * np.e)).mean()


def main(directory):
    long_run = astroinfer.case.run("hd106252", seed=1, ess=20_000)
    # Thinning the long chains makes the plan's draws nearly independent.
    chain_length = long_run.stats["mode"].shape[1]
    thinned_indices = np.linspace(0, chain_length - 1, 4000 // len(long_run.stats["mode"])).astype(int)
    run = replace(
        long_run,
        posterior={k: v[:, thinned_indices] for k, v in long_run.posterior.items()},
        stats={"mode": long_run.stats["mode"][:, thinned_indices]},
    )
    path = save_run(run, directory / "run.nc").path
    command = (
        *ASTROINFER,
        "plan",
        path,
        "--start",
        START_TIME,
        "--end",
        START_TIME + CANDIDATE_COUNT - 1,
        "--step",
        1,
        "--json",
    )
    cold, warm = (measure_command(*command, cache=directory / "cache") for _ in range(2))

    plan, times = warm.json, START_TIME + np.arange(0, CANDIDATE_COUNT, 100.0)
    draws, all_draws = (
        extract_peer_inputs(run, plan["plan"][0]),
        extract_peer_inputs(long_run, plan["plan"][0]),
    )
    exact = np.array([integrate_gain(all_draws, time) for time in times])
    gain, stated_error = (
        np.array([candidate[key] for candidate in plan["candidates"][::100]])
        for key in ("gain_bits", "gain_error")
    )
    error = np.sqrt(np.mean((gain - exact) ** 2))
    print(
        f"plan, cold    {cold}\nplan, warm    {warm}   error {error:.4f} bit (stated "
        f"{np.sqrt(np.mean(stated_error**2)):.4f})"
    )

    rng = np.random.default_rng(0)
    for outer_count, inner_count in sorted(SAMPLE_SIZES, key=np.prod):
        nested_error = np.sqrt(
            np.mean(
                ([estimate_nested_gain(draws, time, outer_count, inner_count, rng) for time in times] - exact)
                ** 2
            )
        )
        if nested_error < 1.1 * error or outer_count * inner_count >= 4e6:
            break
    np.savez(directory / "draws.npz", **draws)
    peer_command = (
        sys.executable,
        BENCHMARK_DIRECTORY / "peers/nested_numpy.py",
        directory / "draws.npz",
        START_TIME,
        outer_count,
        inner_count,
    )
    startup, timed = (measure_command(*peer_command, count) for count in (0, TIMED_CANDIDATE_COUNT))
    cpu = startup.cpu + (timed.cpu - startup.cpu) * CANDIDATE_COUNT / TIMED_CANDIDATE_COUNT
    bound_note = (
        "" if nested_error < 1.1 * error else ", which is still larger, so the ratios are lower bounds"
    )
    print(
        f"nested NumPy  {cpu:7.2f} s CPU, scaled, with {outer_count} x {inner_count} samples   error "
        f"{nested_error:.4f} bit{bound_note}"
    )
    print(f"CPU ratio: {cpu / warm.cpu:.0f} warm, {cpu / cold.cpu:.0f} cold")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
