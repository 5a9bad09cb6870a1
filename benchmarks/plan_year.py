"""A year of one site's nights, shared among 20 stars.

    python benchmarks/plan_year.py

The stars are simulated, each with one planet and 30 velocities. Candidates are every 20 minutes of 2027 at
La Silla.
"""

import tempfile
from pathlib import Path

import numpy as np
from harness import ASTROINFER, WHITE_NOISE, measure_command

import astroinfer


def fit_simulated_star(index, directory):
    rng = np.random.default_rng([20, index])
    time, period = np.sort(2_460_700 + rng.uniform(0, 700, 30)), np.exp(rng.uniform(np.log(5), np.log(300)))
    phase = 2 * np.pi * (time / period + rng.uniform())
    rv = rng.uniform(15, 40) * (
        np.cos(phase) + 0.15 * np.cos(2 * phase + rng.uniform(0, 6))
    ) + 3 * rng.normal(size=30)
    target, priors = (
        (18.0 * index, rng.uniform(-70, 10)),
        {"period": f"Uniform({0.9 * period}, {1.1 * period})"},
    )
    data = {"bjd": time, "rv": rv, "rv_error": np.full(30, 2.5)}
    return astroinfer.fit(
        "rv",
        data,
        options=WHITE_NOISE,
        target=target,
        priors=priors,
        seed=1,
        output=directory / f"star{index}.nc",
    ).path


def main(directory):
    runs = [fit_simulated_star(index, directory) for index in range(20)]
    command = (
        *ASTROINFER,
        "plan",
        *runs,
        "--site",
        "lasilla",
        "--start",
        "2027-01-01",
        "--end",
        "2028-01-01",
        "--json",
    )
    for cache_state, count in (("cold", 200), ("warm", 200), ("warm", 20_000)):
        measurement = measure_command(*command, "--count", count, cache=directory / "cache")
        plan = measurement.json
        print(
            f"{cache_state} {measurement}   {len(plan['plan']):,} planned of {len(plan['candidates']):,} "
            f"visible candidates"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
