"""A batch's overhead, its gain from a second worker, its memory, and its throughput beside The Joker's.

Usage: batch.py workers [STARS] | binaries [STARS [PEER_STARS]] | catalogue [STARS [ESS]] | items CASE...
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from harness import (
    ASTROINFER,
    BENCHMARK_DIRECTORY,
    WHITE_NOISE,
    WHITE_NOISE_FLAGS,
    get_peer_python,
    measure_command,
)

import astroinfer
from astroinfer.runtime.threads import IN_PARALLEL_TASK
from astroinfer_rv.model.kepler import compute_velocity

# Near The Joker's defaults, which have no jitter.
PRIORS = {"period": "LogUniform(2, 1000)", "ecc": "Beta(0.867, 3.03)", "jitter": 0}
FLAGS = (
    "--set",
    "planets=1",
    *WHITE_NOISE_FLAGS,
    "--seed",
    1,
    *(x for pair in PRIORS.items() for x in ("--prior", "{}={}".format(*pair))),
)


def simulate_binary(i):
    rng = np.random.default_rng(i)
    days = np.sort(rng.uniform(0, 1000, 8))
    orbit = [
        2 * 500 ** rng.uniform(),
        1000 * 50 ** rng.uniform(),
        rng.beta(0.867, 3.03),
        *rng.uniform(0, 2 * np.pi, 2),
    ]
    rv = compute_velocity(days, *np.array(orbit)[:, None]) + rng.normal(0, 2e4) + rng.normal(0, 500, 8)
    return {"star": np.full(8, f"s{i}"), "time": days, "rv": rv, "rv_error": np.full(8, 500.0)}, orbit[0]


def build_survey_command(directory, star_count):
    tables = [pyarrow.table(simulate_binary(i)[0]) for i in range(star_count)]
    pyarrow.parquet.write_table(
        pyarrow.concat_tables(tables), path := directory / f"survey{star_count}.parquet"
    )
    return (*ASTROINFER, "batch", "rv", path, "--by", "star", *FLAGS, "--json", "--force")


def measure_workers(directory, star_count=60):
    command, star_count = build_survey_command(directory, int(star_count)), int(star_count)
    measure_command(*build_survey_command(directory, 1), "-o", directory / "warm.parquet")
    serial, parallel = (
        measure_command(*command, "-o", directory / f"{n}.parquet", "--workers", n) for n in (1, 2)
    )
    print(f"one worker {serial}\ntwo workers {parallel}: {serial.wall / parallel.wall:.2f}x the throughput")
    seeds = pyarrow.parquet.read_table(directory / "1.parquet")["seed"].to_pylist()
    IN_PARALLEL_TASK.set(True)
    for count in (1, star_count):  # the first loads the programs
        start = time.process_time()
        for i in range(count):
            astroinfer.fit(
                "rv",
                simulate_binary(i)[0],
                planets=1,
                **WHITE_NOISE,
                priors=PRIORS,
                seed=seeds[i],
                progress=False,
            )
    bare_fit_seconds = time.process_time() - start
    print(
        f"bare fits {bare_fit_seconds:.1f} s CPU; with start-up, {serial.cpu / bare_fit_seconds:.2f} and "
        f"{parallel.cpu / bare_fit_seconds:.2f} of that"
    )


def measure_binaries(directory, star_count=1000, peer_star_count=3):
    star_count, output = int(star_count), directory / "all.parquet"
    measurement = measure_command(*build_survey_command(directory, star_count), "-o", output)
    table = pyarrow.parquet.read_table(output).to_pydict()
    period_q16, period_q84, mode_weights = (
        np.array(table[n]) for n in ("period[0]_q16", "period[0]_q84", "mode_weight")
    )
    true_periods, is_unimodal = (
        np.array([simulate_binary(i)[1] for i in range(star_count)]),
        mode_weights > 0.99,
    )
    print(f"{star_count} binaries: {measurement} {measurement.json['counts']}")
    is_covered = (period_q16 < true_periods) & (true_periods < period_q84)
    print(
        f"  of {is_unimodal.sum()} with one mode, the period's 68% interval covers "
        f"{is_covered[is_unimodal].mean():.0%}"
    )
    for i in range(int(peer_star_count)):
        np.savetxt(
            directory / f"{i}.txt",
            np.column_stack([simulate_binary(i)[0][n] for n in ("time", "rv", "rv_error")]) / [1, 1e3, 1e3],
        )
    if int(peer_star_count):
        peer_result = measure_command(
            get_peer_python("joker", "thejoker"),
            BENCHMARK_DIRECTORY / "peers/joker_fit.py",
            *directory.glob("*.txt"),
        ).json
        print(
            f"  The Joker: {peer_result}; {peer_result['cpu_per_star'] * star_count / measurement.cpu:.1f}x "
            "its throughput in stars"
        )


def measure_catalogue(directory, star_count=1_000_000, ess=1000):
    """Fit copies of 2,000 simulated stars. The peak memory is that of the largest process."""
    astroinfer.simulate("isochrone", n=2000, seed=1, output=directory / "base.parquet")
    base_table = pyarrow.parquet.read_table(directory / "base.parquet")
    for count in (min(int(star_count) // 10, 10_000), int(star_count)):
        with pyarrow.parquet.ParquetWriter(
            path := directory / f"{count}.parquet", base_table.schema
        ) as writer:
            for _ in range(count // 2000):
                writer.write_table(base_table)
        command = (*ASTROINFER, "batch", "isochrone", path, "--ess", ess, "--seed", 1, "--json")
        measurement = measure_command(*command, "-o", directory / f"out{count}.parquet")
        print(f"{count} stars: {measurement} {measurement.json['counts']}", flush=True)


def measure_items(directory, *cases):
    """Measure the cost of one more item for each plugin, once its programs are loaded."""
    IN_PARALLEL_TASK.set(True)
    for name in cases:
        for _ in range(2):
            start = time.process_time()
            run = astroinfer.case.run(name, seed=1, progress=False)
        print(f"{name}: {len(run.data)} rows, {time.process_time() - start:.2f} s CPU", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark = {
            "workers": measure_workers,
            "binaries": measure_binaries,
            "catalogue": measure_catalogue,
            "items": measure_items,
        }[sys.argv[1]]
        benchmark(Path(temporary_directory), *sys.argv[2:])
