"""The Joker's rejection sampling from 2²⁰ draws of its prior, which all the stars share.

Usage: joker_fit.py FILE...; each has times, and velocities and errors in km/s. Prints one line of JSON.
"""

import json
import sys
import time

import astropy.units as u
import numpy as np
import thejoker

rng = np.random.default_rng(1)
prior = thejoker.JokerPrior.default(
    P_min=2 * u.day, P_max=1000 * u.day, sigma_K0=30 * u.km / u.s, sigma_v=100 * u.km / u.s
)
prior_draws, sampler, accepted_counts = (
    prior.sample(size=2**20, rng=rng),
    thejoker.TheJoker(prior, rng=rng),
    [],
)
start = time.process_time()
for path in sys.argv[1:]:
    times, rv, error = np.loadtxt(path).T
    data = thejoker.RVData(times + 50_000, rv * u.km / u.s, error * u.km / u.s)
    accepted_counts.append(
        len(sampler.rejection_sample(data, prior_draws, max_posterior_samples=1000, in_memory=True))
    )
print(
    json.dumps(
        {"accepted": accepted_counts, "cpu_per_star": (time.process_time() - start) / len(accepted_counts)}
    )
)
