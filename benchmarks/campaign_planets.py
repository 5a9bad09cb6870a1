"""Ten adaptive observations against twenty random or evenly spaced ones, with every parameter free.

    python benchmarks/campaign_planets.py [eccentric|circular] [PLANETS]

Each planet has P log-uniform in 20-300 d, e uniform in 0.5-0.8 (or 0), random angles and K = 10 σ, where σ =
3 m/s includes 1 m/s of jitter. Its star is at a random position south of the equator, seen from La Silla
under the default limits. It starts with ten observations on random nights of 2027, and the new ones are in
2028 and 2029. The period's prior is uniform over ±5%, randomly offset from the truth; all other priors are
the defaults.
"""

import sys
import time

import numpy as np
from harness import WHITE_NOISE

import astroinfer
from astroinfer.design.sites import find_site
from astroinfer.design.visibility import VisibilityConstraints

SITE, NEW_YEAR, ERROR = "La Silla", 2461406.5, np.sqrt(8)
REFIT_COUNT = 6


def simulate_planet(index, is_eccentric):
    """Return the initial data and the keyword arguments of one planet's campaign."""
    rng = np.random.default_rng([2004, index])
    period, ecc = np.exp(rng.uniform(np.log(20), np.log(300))), rng.uniform(0.5, 0.8) * is_eccentric
    target = (rng.uniform(0, 360), rng.uniform(-60, 0))
    times = NEW_YEAR + np.arange(0, 365, 1 / 24)
    times = np.sort(
        rng.choice(
            times[VisibilityConstraints(find_site(SITE)).check_visibility(times, target)[0]],
            10,
            replace=False,
        )
    )
    omega, phase = rng.uniform(0, 2 * np.pi, 2)
    min_period = period * (1 - rng.uniform(0.02, 0.08))
    data = {"time": times, "rv": rng.normal(0, 20, 10), "rv_error": np.full(10, ERROR)}
    truth = {
        "period": period,
        "k": 30,
        "ecc": ecc,
        "omega": omega,
        "mean_anomaly": phase,
        "offset": 0,
        "jitter": 1,
    }
    return data, {
        "truth": truth,
        "options": WHITE_NOISE,
        "priors": {"period": f"Uniform({min_period}, {min_period + period / 10})"},
        "site": SITE,
        "target": target,
        "start": "2028-01-01",
        "end": "2029-12-31",
        "step": "6h",
        "seed": index,
    }


def compare_with_refit(data, settings, result, strategy):
    """Return the ln volume of P, K and e in a campaign's last posterior, minus that of a full refit."""
    history, names = result.histories[strategy][0], ["period[0]", "k[0]", "ecc[0]"]
    time = np.append(data["time"], result.candidates["time"][history.rows])
    table = {
        "time": time,
        "rv": np.append(history.start, history.outcomes),
        "rv_error": np.full(len(time), ERROR),
    }
    run = astroinfer.fit("rv", table, options=WHITE_NOISE, priors=settings["priors"], seed=1, budget=0.2)
    indices = [result.parameters.index(name) for name in names]
    ratio = np.linalg.det(history.covariance[-1][np.ix_(indices, indices)]) / np.linalg.det(
        np.cov([run.draws[name] for name in names])
    )
    return np.log(ratio) / 2 if run.converged else np.nan


def main(kind="eccentric", planet_count="30"):
    start_time = time.process_time()
    log_volumes = {}
    ranks = []
    unconverged_fractions = []
    refit_differences = []
    for index in range(int(planet_count)):
        data, settings = simulate_planet(index, kind == "eccentric")
        settings |= {"steps": 10, "baseline_steps": 20, "seeds": 1}
        result = astroinfer.campaign("rv", data, **settings)
        if index < REFIT_COUNT:
            refit_differences.append(
                [compare_with_refit(data, settings, result, name) for name in ("adaptive", "even")]
            )
        results = dict.fromkeys(result.histories, result)
        if kind == "eccentric":
            results["adaptive, in order"] = astroinfer.campaign(
                "rv", data, strategies="adaptive", in_order=True, **settings
            )
        results["adaptive, about K"] = astroinfer.campaign(
            "rv", data, strategies="adaptive", about="k[0]", **settings
        )
        for name, campaign in results.items():
            history = campaign.histories[name.partition(",")[0]][0]
            k_index = campaign.parameters.index("k[0]")
            orbit_indices = [
                campaign.parameters.index(f"{p}[0]")
                for p in ("period", "k", "ecc")
                if f"{p}[0]" in campaign.parameters
            ]
            for n in {10, len(history.rows)}:
                covariance = history.covariance[n]
                blocks = (
                    covariance,
                    covariance[np.ix_(orbit_indices, orbit_indices)],
                    covariance[np.ix_([k_index], [k_index])],
                )
                volumes = [np.linalg.slogdet(block)[1] / 2 for block in blocks]
                log_volumes.setdefault(f"{n} {name}", []).append(
                    volumes if len(orbit_indices) == 3 else [np.nan, np.nan, volumes[2]]
                )
            ranks.append(history.ranks[k_index])
            unconverged_fractions.append(history.unsettled / len(history.covariance))
        print(
            index,
            {name: np.round(values[-1][0], 1).item() for name, values in log_volumes.items()},
            file=sys.stderr,
        )

    print(f"{planet_count} {kind} planets: mean ln volume minus that after 10 adaptive observations")
    print(f"{'':24}{'all seven':>16}{'P, K and e':>16}{'K alone':>16}   adaptive is smaller in")
    for name, values in log_volumes.items():
        differences = np.subtract(values, log_volumes["10 adaptive"])
        cells = (
            "" if np.isnan(m) else f"{m:+.2f} ± {e:.2f}"
            for m, e in zip(
                differences.mean(0), differences.std(0, ddof=1) / np.sqrt(len(differences)), strict=True
            )
        )
        print(f"{name:24}" + "".join(f"{cell:>16}" for cell in cells) + f"   {np.sum(differences[:, 0] > 0)}")
    coverage = np.mean(np.abs(np.array(ranks) - 0.5) < 0.3413)
    print(
        f"The true K is in {coverage:.0%} of the 68% intervals; {np.mean(unconverged_fractions):.0%} of the "
        "updates did not converge."
    )
    print("ln volume minus that of a new fit by NUTS (adaptive; even):", *np.round(refit_differences, 2).T)
    print(f"{time.process_time() - start_time:.0f} s CPU")


if __name__ == "__main__":
    main(*sys.argv[1:])
