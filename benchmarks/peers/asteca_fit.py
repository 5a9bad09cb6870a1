"""ASteCA's likelihood under emcee, started at the truth, for a fixed number of steps.

python asteca_fit.py ISOCHRONE_DIRECTORY STARS.csv STEPS LOG_AGE MODULUS A_V
"""

import json
import sys
import time

import asteca
import emcee
import numpy as np
import pandas as pd

isochrone_directory, table, step_count, truth = (
    sys.argv[1],
    pd.read_csv(sys.argv[2]),
    int(sys.argv[3]),
    map(float, sys.argv[4:]),
)
table["colour"] = table["gaia_bp"] - table["gaia_rp"]
table["colour_error"] = np.hypot(table["gaia_bp_error"], table["gaia_rp_error"])
cluster = asteca.cluster(
    table, magnitude="gaia_g", e_mag="gaia_g_error", color="colour", e_color="colour_error"
)
isochrones = asteca.isochrones(
    "PARSEC",
    isochrone_directory,
    "Gmag",
    ("G_BPmag", "G_RPmag"),
    magnitude_effl=6390.7,
    color_effl=(5182.6, 7825.1),
)
synthetic = asteca.synthetic(isochrones, seed=1)
synthetic.calibrate(cluster, {"alpha": 0.09, "beta": 0.94, "Rv": 3.1, "DR": 0.0})
likelihood = asteca.likelihood(cluster)
centre = np.array([0.0152, *truth])
half_width = np.array([0.006, 0.29, 0.5, min(0.3, centre[3])])


def log_posterior(x):
    if (np.abs(x - centre) >= half_width).any():
        return -np.inf
    synthetic_cluster = synthetic.generate(dict(zip(("met", "loga", "dm", "Av"), x, strict=True)))
    return likelihood.get(synthetic_cluster)


sampler = emcee.EnsembleSampler(16, 4, log_posterior)
start = time.process_time()
sampler.run_mcmc(centre + 0.05 * half_width * np.random.default_rng(1).normal(size=(16, 4)), step_count)
seconds, retained_step_count = time.process_time() - start, step_count - step_count // 4
max_autocorr_time = float(sampler.get_autocorr_time(discard=step_count // 4, tol=0).max())
print(
    json.dumps(
        {
            "seconds": seconds,
            "ess": 16 * retained_step_count / max_autocorr_time,
            "steps_per_time": retained_step_count / max_autocorr_time,
        }
    )
)
