"""One planet under the EPRV3 Evidence Challenge's model, by dynesty's random walk with 500 live points.

Usage: dynesty_eprv3.py FILE SEED. The covariance is diagonalised once, so that each call is cheap.
"""

import json
import sys

import dynesty
import numpy as np

time, rv, error = np.loadtxt(sys.argv[1]).T
lag = time[:, None] - time
kernel = 3 * np.exp(-(np.sin(np.pi * lag / 20) ** 2 / 0.25 + (lag / 50) ** 2) / 2)
eigenvalues, eigenvectors = np.linalg.eigh(kernel + np.diag(error**2))


def transform_prior(u):
    ecc = 0.2 * np.sqrt(-2 * np.log1p(u[2] * np.expm1(-12.5)))
    angles = 2 * np.pi * u[3:5]
    return np.array(
        [1.25 * 8000 ** u[0], 1000 ** u[1] - 1, ecc, *angles, 100 ** u[5] - 1, 2000 * u[6] - 1000]
    )


def log_likelihood(theta):
    period, k, ecc, omega, phase, jitter, offset = theta
    mean_anomaly = (phase + 2 * np.pi * time / period) % (2 * np.pi)
    eccentric_anomaly, step = mean_anomaly + 0.85 * ecc * np.sign(np.pi - mean_anomaly), 1.0
    while np.abs(step).max() > 1e-6:
        step = (eccentric_anomaly - ecc * np.sin(eccentric_anomaly) - mean_anomaly) / (
            1 - ecc * np.cos(eccentric_anomaly)
        )
        eccentric_anomaly -= step
    true_anomaly = 2 * np.arctan(np.sqrt((1 + ecc) / (1 - ecc)) * np.tan(eccentric_anomaly / 2))
    residual = (rv - offset - k * (np.cos(true_anomaly + omega) + ecc * np.cos(omega))) @ eigenvectors
    variance = eigenvalues + jitter**2
    return -(residual**2 / variance + np.log(2 * np.pi * variance)).sum() / 2


rng = np.random.default_rng(int(sys.argv[2]))
sampler = dynesty.NestedSampler(log_likelihood, transform_prior, 7, nlive=500, sample="rwalk", rstate=rng)
sampler.run_nested(print_progress=False)
print(json.dumps({"log_evidence": {"value": sampler.results.logz[-1], "error": sampler.results.logzerr[-1]}}))
