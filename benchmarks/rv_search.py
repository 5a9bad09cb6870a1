"""Measure how often the search misses the best mode, on simulated planets at real cadences.

A miss is an optimisation from the true orbit that ends in a mode with more mass than any that the search
found. It is silent if the search reported no failure. Usage: rv_search.py [STARS].
"""

import sys
import time

import numpy as np
from harness import RV_CASES_DIRECTORY, WHITE_NOISE

from astroinfer.api import setup
from astroinfer.inference.generic_kernel import assemble_posterior
from astroinfer.inference.optimize.newton import find_mode
from astroinfer_rv.model.kepler import compute_velocity

CADENCES = [
    np.loadtxt(RV_CASES_DIRECTORY / "51Peg.rv")[:, 0],
    np.loadtxt(RV_CASES_DIRECTORY / "164922_fixed.txt", skiprows=1, usecols=0),
]
SCENARIOS = {"e < 0.6": (1, 0, 0.6), "e 0.6-0.95": (1, 0.6, 0.95), "three planets": (3, 0, 0.4)}


def run_trial(plugins, planet_count, min_ecc, max_ecc, rng):
    times = np.sort(
        rng.choice(CADENCES[rng.integers(2)], rng.integers(25 + 10 * planet_count, 65), replace=False)
    )
    period = np.sort(np.exp(rng.uniform(np.log(2 if min_ecc else 0.3), np.log(np.ptp(times)), planet_count)))
    k = np.exp(rng.uniform(np.log(4), np.log(100), planet_count))
    ecc = rng.uniform(min_ecc, max_ecc, planet_count)
    orbit = {"period": period, "k": k, "ecc": ecc}
    orbit |= {name: rng.uniform(0, 2 * np.pi, planet_count) for name in ("omega", "mean_anomaly")}
    rv = compute_velocity(times - times.mean(), *orbit.values()) + rng.normal(0, 1.2, len(times))
    data = {"time": times, "rv": rv, "rv_error": np.ones(len(times))}
    settings = setup.load_settings(
        None, options={"planets": planet_count, "epoch": times.mean(), **WHITE_NOISE}
    )
    posterior, structure = assemble_posterior(plugins, setup.build_problem(plugins, "rv", [data], settings))
    search = structure.search(posterior, rng)
    truth = {f"{name}[{i}]": value for name, values in orbit.items() for i, value in enumerate(values)}
    true_mode = find_mode(
        posterior, posterior.coordinates(truth | {"offset[table1]": 0.0, "jitter[table1]": 0.7})
    )
    log_mass_difference = true_mode.log_mass - search.modes[0].log_mass
    if log_mass_difference > 2 and not search.failure_reason:
        print(
            f"  missed by {log_mass_difference:.0f}: n {len(times)}, P {period.round(2)}, K {k.round()}, e "
            f"{ecc.round(2)}"
        )
    return log_mass_difference > 2, bool(search.failure_reason)


if __name__ == "__main__":
    star_count, plugins = int(sys.argv[1]) if sys.argv[1:] else 100, setup.load_registry()
    for name, scenario in SCENARIOS.items():
        start = time.process_time()
        missed, flagged = np.transpose(
            [run_trial(plugins, *scenario, np.random.default_rng(i)) for i in range(star_count)]
        )
        print(
            f"{name}: {star_count} stars, {missed.sum()} missed, {(missed & ~flagged).sum()} of them "
            f"silently; {flagged.sum()} flagged; {(time.process_time() - start) / star_count:.2f} s each"
        )
