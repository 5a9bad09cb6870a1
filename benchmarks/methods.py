"""Every method on the hierarchical Gaussian: CPU time once compiled, and error against the exact answer.

python benchmarks/methods.py N [SEEDS]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from hierarchy import compute_exact_moments, simulate_population

import astroinfer

METHODS = (
    "auto",
    "nuts",
    "hmc",
    "metropolis",
    "gibbs",
    "emcee",
    "smc",
    "laplace",
    "vi",
    "vi-meanfield",
    "subsample",
    "map",
    "anneal",
    "em",
)
PRIORS = {"mu": "Normal(0, 10)", "sigma": "HalfNormal(5)"}


def main(object_count, seed_count=3):
    with tempfile.TemporaryDirectory() as directory:
        x, error = simulate_population(Path(directory) / "data.csv", object_count, 0.1, 10)
    exact_moments = compute_exact_moments(x, error)
    for method in METHODS:
        cpu_seconds, mean_errors, converged_count = [], [], 0
        try:
            for seed in range(seed_count + 1):
                start = time.process_time()
                run = astroinfer.fit(
                    "gaussian", {"x": x, "x_error": error}, priors=PRIORS, sampler=method, seed=seed
                )
                cpu_seconds.append(time.process_time() - start)
                mean_errors += [
                    abs(run.draws[name].mean() - mean) / sd for name, (mean, sd) in exact_moments.items()
                ]
                converged_count += run.converged
        except astroinfer.InputError as input_error:
            print(f"{method:13} {input_error}")
            continue
        print(
            f"{method:13} {np.median(cpu_seconds[1:]):6.2f} s  max error of a mean {max(mean_errors):.2f} sd "
            f" {converged_count}/{seed_count + 1} converged",
            flush=True,
        )


if __name__ == "__main__":
    main(*(int(float(argument)) for argument in sys.argv[1:]))
