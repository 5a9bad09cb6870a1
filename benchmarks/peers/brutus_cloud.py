"""One cloud by brutus's line-of-sight likelihood and dynesty, by default but with no bootstrap.

Usage: brutus_cloud.py FILE.csv, with the columns distmod and av, their errors and their correlation.
"""

import json
import sys

import dynesty
import numpy as np
from brutus.analysis.los_dust import los_clouds_loglike_samples, los_clouds_priortransform

table, rng = np.genfromtxt(sys.argv[1], delimiter=",", names=True), np.random.default_rng(0)
modulus_noise, independent_noise = rng.normal(size=(2, 25, len(table)))
rho = table["distmod_av_correlation"]
moduli = (table["distmod"] + table["distmod_error"] * modulus_noise).T
av = (
    table["av"] + table["av_error"] * (rho * modulus_noise + np.sqrt(1 - rho**2) * independent_noise)
).T.clip(0, 6)

sampler = dynesty.NestedSampler(
    los_clouds_loglike_samples, los_clouds_priortransform, 6, logl_args=(moduli, av), bootstrap=0, rstate=rng
)
sampler.run_nested(print_progress=False)
weights, draws = sampler.results.importance_weights(), sampler.results.samples_equal(rng)
distance = np.percentile(10 ** (draws[:, 4] / 5 + 1), [16, 50, 84])
print(json.dumps({"distance": distance.tolist(), "ess": 1 / np.sum(weights**2)}))
