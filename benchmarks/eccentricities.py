"""The `eccentricities` case: the distribution by two steps, jointly, and from point estimates.

The joint posterior comes from a grid over every star's K, e and omega, with an independent Kepler solver.
"""

import numpy as np
from scipy import stats

import astroinfer
from astroinfer_rv.eccentricity_case import ECCENTRICITY_CASE

EDGES = np.linspace(0, 0.99**0.5, 121) ** 2
ECC = (EDGES[1:] + EDGES[:-1]) / 2


def compute_marginal_likelihood(file):
    """Return a star's likelihood at each of `ECC`, averaged over the priors of K and omega."""
    time, rv, error = np.loadtxt(file, delimiter=",", skiprows=1, unpack=True)
    e, omega = ECC[:, None, None], np.linspace(0, 2 * np.pi, 120, endpoint=False)[:, None]
    transit_anomaly = 2 * np.arctan(np.sqrt((1 - e) / (1 + e)) * np.tan((np.pi / 2 - omega) / 2))
    mean_anomaly = (2 * np.pi * time / 10 + transit_anomaly - e * np.sin(transit_anomaly)) % (2 * np.pi)
    anomaly = np.full(mean_anomaly.shape, np.pi)
    for _ in range(20):
        anomaly -= (anomaly - e * np.sin(anomaly) - mean_anomaly) / (1 - e * np.cos(anomaly))
    unit_velocity = (
        np.cos(2 * np.arctan(np.sqrt((1 + e) / (1 - e)) * np.tan(anomaly / 2)) + omega) + e * np.cos(omega)
    ) / error
    k_error = 1 / np.sqrt((unit_velocity**2).sum(axis=-1))
    best_k = unit_velocity @ (rv / error) * k_error**2
    likelihoods = np.exp((best_k / k_error) ** 2 / 2 - ((rv / error) ** 2).sum() / 2) * k_error
    return (likelihoods * (stats.norm.cdf(30, best_k, k_error) - stats.norm.cdf(0, best_k, k_error))).mean(
        axis=1
    )


def main():
    runs = [
        astroinfer.fit("rv", file, config=ECCENTRICITY_CASE.settings, seed=i)
        for i, file in enumerate(ECCENTRICITY_CASE.files)
    ]
    beta = astroinfer.population("beta", runs, parameter="ecc", seed=1)
    histogram = astroinfer.population("histogram", runs, parameter="ecc", bins=16, high=0.8, seed=1)
    a, b = (grid.ravel() for grid in np.meshgrid(*[np.geomspace(0.2, 100, 200)] * 2))
    masses = np.diff(stats.beta.cdf(EDGES, a[:, None], b[:, None]))
    log_likelihoods = np.log(
        masses @ np.array([compute_marginal_likelihood(file) for file in ECCENTRICITY_CASE.files]).T + 1e-300
    ).sum(axis=1)
    weights = np.exp(log_likelihoods - np.logaddexp.reduce(log_likelihoods))
    print("converged:", beta.converged, histogram.converged, beta.details)
    for name, function in {
        "ln a": lambda a, b: np.log(a),
        "ln b": lambda a, b: np.log(b),
        "mean e": lambda a, b: a / (a + b),
        "e < 0.05": lambda a, b: stats.beta.cdf(0.05, a, b),
    }.items():
        exact, two_step = function(a, b), function(beta.draws["a"], beta.draws["b"])
        mean, sd = weights @ exact, np.sqrt(weights @ (exact - weights @ exact) ** 2)
        print(
            f"{name:9} truth {function(1, 8):.3f}  joint {mean:.3f} ± {sd:.3f}  "
            f"two steps {two_step.mean():.3f} ± {two_step.std():.3f}"
        )
    first_bin = histogram.draws["fraction[0]"]
    print(f"histogram, e < 0.05: {first_bin.mean():.3f} ± {first_bin.std():.3f}")
    for estimate in (np.mean, np.median):
        points = np.array([estimate(run.draws["ecc[0]"]) for run in runs])
        print(f"{estimate.__name__}s: mean e {points.mean():.3f}, e < 0.05: {np.mean(points < 0.05):.2f}")


if __name__ == "__main__":
    main()
