"""Expected information gain by nested Monte Carlo, as a careful NumPy user would write it.

python nested_numpy.py DRAWS.npz START OUTER INNER COUNT
"""

import sys

import numpy as np


def predict_velocities(draws, time):
    """Return each draw's velocity at `time`, and its noise."""
    ecc, omega = draws["ecc"], draws["omega"]
    mean_anomaly = draws["phase"] + 2 * np.pi * (time - draws["epoch"]) / draws["period"]
    eccentric_anomaly = mean_anomaly + ecc * np.sin(mean_anomaly)
    for _ in range(4):
        eccentric_anomaly -= (eccentric_anomaly - ecc * np.sin(eccentric_anomaly) - mean_anomaly) / (
            1 - ecc * np.cos(eccentric_anomaly)
        )
    true_anomaly = 2 * np.arctan(np.sqrt((1 + ecc) / (1 - ecc)) * np.tan(eccentric_anomaly / 2))
    return draws["k"] * (np.cos(true_anomaly + omega) + ecc * np.cos(omega)) + draws["offset"], np.hypot(
        draws["error"], draws["jitter"]
    )


def estimate_nested_gain(draws, time, outer_count, inner_count, rng):
    """Return the gain in bits. The sums use single precision, in blocks that fit the CPU cache."""
    mean, sd = (values.astype("f4") for values in predict_velocities(draws, time))
    outer_indices = np.resize(rng.permutation(len(mean)), outer_count)
    noise = rng.standard_normal(outer_count, "f4")
    outcomes, total = mean[outer_indices] + sd[outer_indices] * noise, 0.0
    for start in range(0, outer_count, 250):
        inner_indices = rng.integers(len(mean), size=inner_count)
        scaled = (outcomes[start : start + 250, None] - mean[inner_indices]) / sd[inner_indices]
        total += np.log(np.exp(-0.5 * scaled * scaled) @ (1 / sd[inner_indices]) / inner_count + 1e-30).sum(
            dtype=float
        )
    return (np.mean(-0.5 * noise**2 - np.log(sd[outer_indices]), dtype=float) - total / outer_count) / np.log(
        2
    )


if __name__ == "__main__":
    loaded_draws, generator = dict(np.load(sys.argv[1])), np.random.default_rng(0)
    start_time, *sample_sizes, candidate_count = map(int, sys.argv[2:])
    print(
        [
            estimate_nested_gain(loaded_draws, start_time + 50 * i, *sample_sizes, generator)
            for i in range(candidate_count)
        ]
    )
