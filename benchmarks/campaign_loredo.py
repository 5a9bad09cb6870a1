"""Campaigns on the case after Loredo (2004), with each seed's posteriors checked against an exact grid.

python benchmarks/campaign_loredo.py [SEEDS]
"""

import sys
import time

import numpy as np

import astroinfer

INITIAL_TIMES = np.linspace(0, 730, 10).round(2)
NOISE = 8.0
PERIOD, ECC = (grid.ravel() for grid in np.meshgrid(np.arange(500.5, 1300), np.arange(0.005, 0.8, 0.01)))
K = np.arange(0.25, 200, 0.5)


def compute_unit_velocities(times):
    """Return the velocity for K = 1 at every P and e, from an independent Kepler solver."""
    mean_anomaly, ecc = 2 * np.pi * (times[:, None] - 300) / PERIOD, ECC
    anomaly = mean_anomaly + ecc * np.sin(mean_anomaly)
    for _ in range(8):
        anomaly -= (anomaly - ecc * np.sin(anomaly) - mean_anomaly) / (1 - ecc * np.cos(anomaly))
    true_anomaly = 2 * np.arctan(np.sqrt((1 + ecc) / (1 - ecc)) * np.tan(anomaly / 2))
    return np.cos(true_anomaly + 1) + ecc * np.cos(1)


def compute_log_volume(unit_velocities, velocities):
    projection = velocities @ unit_velocities / NOISE**2
    precision = (unit_velocities**2).sum(axis=0) / NOISE**2
    max_log_likelihood = np.maximum(projection, 0) ** 2 / precision / 2
    indices = np.flatnonzero(max_log_likelihood > max_log_likelihood.max() - 16)
    weights = np.exp(
        np.outer(projection[indices], K) - np.outer(precision[indices], K**2) / 2 - max_log_likelihood.max()
    )
    cell, k = np.nonzero(weights > 1e-8)
    covariance = np.cov(
        [PERIOD[indices[cell]], ECC[indices[cell]], K[k]], aweights=weights[cell, k], bias=True
    )
    return np.linalg.slogdet(covariance)[1] / 2


def main(seed_count):
    start_time = time.process_time()
    result = astroinfer.campaign("rv", steps=3, baseline_steps=13, seeds=seed_count, seed=1)
    print(result, f"\n\n{time.process_time() - start_time:.0f} s CPU\n")
    initial_basis = compute_unit_velocities(INITIAL_TIMES)
    candidate_basis = compute_unit_velocities(result.candidates["time"])
    for name, observation_count in (("adaptive", 3), ("random", 9)):
        exact = []
        for history in result.histories[name]:
            basis = np.vstack([initial_basis, candidate_basis[history.rows[:observation_count]]])
            velocities = np.append(history.start, history.outcomes[:observation_count])
            exact.append(
                compute_log_volume(initial_basis, history.start) - compute_log_volume(basis, velocities)
            )
        difference = result.log_shrinkage(name)[:, observation_count] - exact
        print(
            f"{name}, after {observation_count}: the grid gives {np.exp(np.median(exact)):.1f} for the same "
            f"data; ln shrinkage minus the grid's is {difference.mean():+.3f} ± "
            f"{difference.std() / np.sqrt(seed_count):.3f}, with a scatter of {difference.std():.3f}"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
