"""Calibration of the default rv fit on simulated active stars, and its speed against an earlier release.

    python benchmarks/rv_activity.py calibrate DIRECTORY COUNT
    python benchmarks/rv_activity.py speed DIRECTORY COUNT --baseline CHECKOUT

DIRECTORY is that of rv_survey.py, whose stars of 40 to 110 rows give the cadences and the timed fits. The
activity differs from the fitted model: a quasi-periodic process and its derivative, and a sawtooth cycle.
"""

import argparse
import csv
import os
import tempfile
from pathlib import Path

import numpy as np
from harness import ASTROINFER, measure_command
from rv_survey import SECURE_PROBABILITY, build_table, read_by_star

import astroinfer


def simulate_star(table: dict[str, np.ndarray], rng: np.random.Generator) -> tuple[dict, float, float]:
    """Replace the velocities and S values. Return the table, and the period and K of a circular planet."""
    time, rotation = table["bjd"], np.exp(rng.uniform(np.log(8), np.log(45)))
    offset_times = np.concatenate([time - 0.05, time + 0.05])
    lag = offset_times[:, None] - offset_times
    kernel = np.exp(-((np.sin(np.pi * lag / rotation) / 0.5) ** 2 + (lag / (3 * rotation)) ** 2) / 2)
    before, after = rng.multivariate_normal(np.zeros(len(lag)), kernel, method="eigh").reshape(2, -1)
    phase = 2 * np.pi * time / rng.uniform(1500, 5000) + rng.uniform(0, 2 * np.pi)
    cycle, spots = np.sin(phase) + 0.3 * np.sin(2 * phase), (before + after) / 2
    activity = rng.uniform(1, 4) * (spots + (after - before) * rotation) + rng.uniform(0, 8) * cycle
    period, k = np.exp(rng.uniform(np.log([2, 3]), np.log([2000, 20])))
    k *= rng.uniform() < 0.7
    rv = activity + k * np.sin(2 * np.pi * time / period + rng.uniform(0, 2 * np.pi))
    s_index = 0.2 + 0.004 * spots + 0.01 * cycle + rng.normal(0, 0.002, len(time))
    columns = {
        "rv (m/s)": rng.normal(rv, np.hypot(table["rv_error"], 1)),
        "s_index": np.where(table["s_index"] > 0, s_index, np.nan),
    }
    return table | columns, period, k


def calibrate(stars: list[list[dict[str, str]]]) -> None:
    """Print how many secure signals are planets, and how often the intervals on K cover."""
    is_planet, coverage = [], []
    for seed, rows in enumerate(stars):
        table, period, k = simulate_star(build_table(rows), np.random.default_rng(seed))
        run = astroinfer.fit("rv", table, seed=seed, ess=200, progress=False)
        for signal in (s for s in run.details["signals"] if s["probability"] >= SECURE_PROBABILITY):
            is_planet.append(
                bool(k) and abs(1 / signal["period"]["median"] - 1 / period) * np.ptp(table["bjd"]) < 1
            )
            if is_planet[-1]:
                coverage.append(
                    [
                        signal["k"][low] < k < signal["k"][high]
                        for low, high in (("q16", "q84"), ("q2.5", "q97.5"))
                    ]
                )
        print(
            f"{seed + 1} stars: {sum(is_planet)} of {len(is_planet)} secure signals are planets; the 68% and "
            f"95% intervals on K cover {np.sum(coverage, axis=0)}",
            flush=True,
        )


def compare_speed(stars: list[list[dict[str, str]]], baseline: Path) -> None:
    """Fit each star with both releases, each with one cache that starts empty, and print the CPU ratios."""
    baseline_path = os.pathsep.join(map(str, (baseline, baseline / "plugins/rv")))
    commands, ratios = (ASTROINFER, ("env", f"PYTHONPATH={baseline_path}", *ASTROINFER)), []
    with tempfile.TemporaryDirectory() as directory:
        for rows in stars:
            with (path := Path(directory, "star.csv")).open("w", newline="") as file:
                csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
            current, earlier = (
                measure_command(*command, "fit", "rv", path, "--seed", 1, cache=Path(directory, str(i)))
                for i, command in enumerate(commands)
            )
            ratios.append(current.cpu / earlier.cpu)
            print(
                f"{len(rows)} rows: {current} against {earlier}; geometric mean "
                f"{np.exp(np.log(ratios).mean()):.2f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("calibrate", "speed"))
    parser.add_argument("directory", type=Path)
    parser.add_argument("count", type=int)
    parser.add_argument("--baseline", type=Path)
    arguments = parser.parse_args()
    stars = [
        rows
        for rows in read_by_star(arguments.directory / "velocities.csv.gz").values()
        if 40 <= len(rows) <= 110
    ]
    stars = [stars[i] for i in np.random.default_rng(0).permutation(len(stars))[: arguments.count]]
    if arguments.job == "calibrate":
        calibrate(stars)
    else:
        compare_speed(stars, arguments.baseline.resolve())


if __name__ == "__main__":
    main()
