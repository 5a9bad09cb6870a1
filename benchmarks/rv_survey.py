"""The default rv fit against the verdicts of the California Legacy Survey (Rosenthal et al. 2021).

    python benchmarks/rv_survey.py DIRECTORY RESULTS.jsonl [--stars NAME ...]

DIRECTORY holds velocities.csv.gz (star, bjd, rv (m/s), rv_error, instrument, s_index) and signals.csv (star,
status, period). By default every star with a known planet or a false positive is fitted, the smallest first.
Stars that RESULTS already has are skipped, and the score is that of all of RESULTS.
"""

import argparse
import csv
import gzip
import json
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import astroinfer

FALSE_POSITIVE_STATUSES = ("A", "R", "N")  # activity cycle, rotation, annual or instrumental
SECURE_PROBABILITY = 0.9


def read_by_star(path: Path) -> dict[str, list[dict[str, str]]]:
    """Return the rows of a CSV file by star."""
    rows = defaultdict(list)
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        for row in csv.DictReader(file):
            rows[row.pop("star")].append(row)
    return rows


def build_table(rows: list[dict[str, str]]) -> dict[str, np.ndarray]:
    """Convert one star's rows to columns."""
    return {
        name: np.array([row[name] if name == "instrument" else float(row[name] or "nan") for row in rows])
        for name in rows[0]
    }


def fit_star(star: str, rows: list[dict[str, str]], catalogue: list[dict[str, str]]) -> dict:
    """Fit one star with no options, and return the probability at each of the catalogue's periods."""
    start = time.process_time()
    run = astroinfer.fit("rv", build_table(rows), seed=1, progress=False)
    baseline = float(np.ptp(run.data.columns["time"]))
    signals = [(signal["period"]["median"], signal["probability"]) for signal in run.details["signals"]]
    verdicts = []
    for entry in catalogue:
        period = float(entry["period"])
        tolerance = period * max(0.01, period / (2 * baseline))
        probability = max((p for other, p in signals if abs(other - period) < tolerance), default=0.0)
        verdicts.append({"status": entry["status"], "period": period, "probability": probability})
    return {
        "star": star,
        "row_count": len(rows),
        "baseline": baseline,
        "cpu_seconds": round(time.process_time() - start, 1),
        "doubt": run.doubt,
        "verdicts": verdicts,
        "signals": [signal for signal in signals if signal[1] > 0.1],
    }


def print_score(results: list[dict]) -> None:
    """Print how many planets and false positives reach `SECURE_PROBABILITY`."""
    verdicts = [(verdict, result["baseline"]) for result in results for verdict in result["verdicts"]]
    groups = {
        "known planets inside the baseline": [
            v for v, span in verdicts if v["status"] == "K" and v["period"] < span
        ],
        "false positives": [v for v, _ in verdicts if v["status"] in FALSE_POSITIVE_STATUSES],
    }
    for name, group in groups.items():
        count = sum(verdict["probability"] >= SECURE_PROBABILITY for verdict in group)
        print(f"{name}: {count} of {len(group)} reach {SECURE_PROBABILITY}")
    print(f"unconverged: {sum(bool(result['doubt']) for result in results)} of {len(results)} stars")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--stars", nargs="*")
    arguments = parser.parse_args()
    velocities, catalogue = (
        read_by_star(arguments.directory / name) for name in ("velocities.csv.gz", "signals.csv")
    )
    arguments.results.touch()
    results = [json.loads(line) for line in arguments.results.read_text().splitlines()]
    stars = arguments.stars
    if stars is None:
        statuses = {"K", *FALSE_POSITIVE_STATUSES}
        stars = [
            star for star, entries in catalogue.items() if statuses & {entry["status"] for entry in entries}
        ]
        stars.sort(key=lambda star: len(velocities[star]))
    for star in (star for star in stars if star not in {result["star"] for result in results}):
        results.append(fit_star(star, velocities[star], catalogue[star]))
        with arguments.results.open("a") as file:
            print(json.dumps(results[-1]), file=file)
    print_score(results)


if __name__ == "__main__":
    main()
