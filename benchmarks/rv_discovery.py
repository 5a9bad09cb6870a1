"""Recovery, repeatability and calibration of planets=auto.

Usage: rv_discovery.py noise | calibration | eprv3 DIRECTORY | stars DIRECTORY [NAME...] | scatter

DIRECTORY holds files that are not distributed with astroinfer: the NASA Exoplanet Archive's tables of HD
80606, 55 Cnc and HD 73526, and in eprv3/ the Evidence Challenge's sets with their model.toml.
"""

import sys
from pathlib import Path

import numpy as np
from harness import RV_CASES_DIRECTORY, WHITE_NOISE
from scipy import stats

import astroinfer
from astroinfer_rv.model.kepler import compute_true_anomaly

SEEDS = range(1, 6)
CADENCES = [
    np.loadtxt(RV_CASES_DIRECTORY / "51Peg.rv")[:, 0],
    np.loadtxt(RV_CASES_DIRECTORY / "164922_fixed.txt", skiprows=1, usecols=0),
    np.loadtxt(RV_CASES_DIRECTORY / "corot7.txt", skiprows=2, usecols=0),
]


def fit_velocities(*data, **settings):
    return astroinfer.fit("rv", *data, progress=False, **WHITE_NOISE | settings)


def collect_log_evidences(runs):
    return np.array(
        [[evidence["value"] for evidence in run.details["planet_evidence"].values()] for run in runs]
    )


def fit_real_stars(directory, *names):
    files = {"51Peg": [RV_CASES_DIRECTORY / "51Peg.rv"]}
    files |= {name: sorted(Path(directory).glob(f"{name}_*.tbl")) for name in ("55Cnc", "HD73526", "HD80606")}
    for name in names or files:
        paths = files[name]
        for seed in SEEDS:
            run = fit_velocities(*paths, seed=seed, planets=1 if name == "HD73526" else "auto")
            summary, counts = run.summary().parameters, run.details.get("planet_count", {})
            orbits = [
                f"{row['median']:.5g} d (e {summary[key.replace('period', 'ecc')]['median']:.2f})"
                for key, row in summary.items()
                if key.startswith("period")
            ]
            probabilities = {n: round(p, 2) for n, p in counts.items() if p > 0.005}
            weights = [round(mode["weight"], 3) for mode in run.details.get("modes", [])[:3]]
            print(name, seed, run.doubt or "converged", probabilities, orbits, "modes", weights, flush=True)


def measure_evidence_scatter():
    for file, max_planets in (("51Peg.rv", 1), ("164922_fixed.txt", 4)):
        runs = [
            fit_velocities(RV_CASES_DIRECTORY / file, max_planets=max_planets, seed=seed) for seed in SEEDS
        ]
        log_evidences = collect_log_evidences(runs)
        print(
            file,
            "ln Z",
            log_evidences.mean(axis=0).round(2),
            "sd",
            log_evidences.std(axis=0, ddof=1).round(3),
        )
        print(
            "  range",
            np.ptp(log_evidences, axis=0).round(2),
            "converged",
            [run.converged for run in runs],
            flush=True,
        )


def measure_eprv3_evidences(directory):
    directory = Path(directory, "eprv3")
    for path in sorted(directory.glob("rvs_*.txt")):
        runs = [
            fit_velocities(
                path, config=directory / "model.toml", noise="quasiperiodic", max_planets=3, seed=seed
            )
            for seed in SEEDS
        ]
        log_evidences = collect_log_evidences(runs) / np.log(10)
        print(
            path.name,
            "log10 Z",
            log_evidences.mean(axis=0).round(3),
            "sd",
            log_evidences.std(axis=0, ddof=1).round(3),
            flush=True,
        )


def measure_false_positives(series_count=100):
    results = []
    for seed in range(int(series_count)):
        rng = np.random.default_rng(seed)
        time = np.sort(rng.choice(CADENCES[seed % 3], rng.choice([32, 64, 128]), replace=False))
        error = rng.uniform(0.8, 3, len(time))
        rv = rng.normal(0, np.hypot(error, rng.uniform(0, 4)))
        run = fit_velocities({"time": time, "rv": rv, "rv_error": error}, seed=seed)
        results.append((1 - run.details["planet_count"]["0"], run.converged))
    probability, converged = np.transpose(results)
    print(f"{len(probability)} series of noise, {converged.sum():.0f} converged. A planet's probability is")
    print(
        f"  over 0.9 in {sum(probability > 0.9)}, over 0.5 in {sum(probability > 0.5)}, at most "
        f"{max(probability):.2f}"
    )


def measure_calibration(trial_count=100):
    priors = {"period": "LogUniform(1, 2000)", "k": "ModifiedJeffreys(1, 100)", "ecc": "Beta(0.867, 3.03)"}
    priors |= {"offset": "Uniform(-50, 50)", "jitter": "ModifiedJeffreys(1, 10)"}
    for epoch_count in (5, 50):
        ranks, mode_results, converged_count = [], [], 0
        for seed in range(int(trial_count)):
            rng = np.random.default_rng([epoch_count, seed])
            time = np.sort(rng.choice(CADENCES[0], epoch_count, replace=False))
            period, k, ecc = 2000 ** rng.uniform(), 101 ** rng.uniform() - 1, rng.beta(0.867, 3.03)
            omega, phase, jitter = *rng.uniform(0, 2 * np.pi, 2), 11 ** rng.uniform() - 1
            cos, sin = compute_true_anomaly(phase + 2 * np.pi * time / period, ecc)
            mean = k * ((cos + ecc) * np.cos(omega) - sin * np.sin(omega)) + rng.uniform(-50, 50)
            data = {
                "time": time,
                "rv": rng.normal(mean, np.hypot(1, jitter)),
                "rv_error": np.ones(epoch_count),
            }
            run = fit_velocities(data, planets=1, priors=priors, seed=seed)
            truth = {"period[0]": period, "k[0]": k, "ecc[0]": ecc, "jitter[table1]": jitter}
            ranks.append([np.mean(run.draws[name] < value) for name, value in truth.items()])
            nearest = np.abs(1 / run.draws["period[0]"] - 1 / period).argmin()
            modes, converged_count = run.stats["mode"].ravel(), converged_count + run.converged
            mode_results.append((np.mean(modes == 0), modes[nearest] == 0))
        ranks, (weight, contains_truth) = np.array(ranks), np.transpose(mode_results)
        print(f"{epoch_count} epochs, {converged_count} of {len(ranks)} converged; period, K, e, jitter:")
        for level in (0.683, 0.95):
            print(f"  {level:.0%} intervals cover", (np.abs(ranks - 0.5) < level / 2).mean(axis=0))
        print("  uniform ranks, p =", stats.kstest(ranks, "uniform").pvalue.round(3))
        expected_count = f"{weight.sum():.1f} ± {np.sqrt(weight @ (1 - weight)):.1f}"
        print(
            f"  the main mode contained the truth {contains_truth.sum():.0f} times; expected "
            f"{expected_count}",
            flush=True,
        )


if __name__ == "__main__":
    benchmarks = {
        "stars": fit_real_stars,
        "scatter": measure_evidence_scatter,
        "eprv3": measure_eprv3_evidences,
        "noise": measure_false_positives,
        "calibration": measure_calibration,
    }
    benchmarks[sys.argv[1]](*sys.argv[2:])
