"""kima's evidence and planet count, with 4 particles. Usage: kima_count.py FILE MAX_PLANETS STEPS SEED."""

import contextlib
import json
import sys

import kima
import numpy as np

path, (max_planet_count, step_count, seed) = sys.argv[1], map(int, sys.argv[2:])
has_instrument_column = path.endswith(".txt")
table = np.loadtxt(path, skiprows=int(has_instrument_column), usecols=(0, 1, 2))
labels = (
    np.loadtxt(path, skiprows=1, usecols=3, dtype=str)
    if has_instrument_column
    else np.full(len(table), "one")
)
files = [f"{label}.rv" for label in np.unique(labels)]
for label, file in zip(np.unique(labels), files, strict=True):
    np.savetxt(file, table[labels == label])
model = kima.RVmodel(
    fix=False, npmax=max_planet_count, data=kima.RVData(files if has_instrument_column else files[0])
)
kima.run(model, steps=step_count, num_particles=4, seed=seed, print_thin=10**6)
with contextlib.redirect_stdout(sys.stderr):
    results = kima.load_results(model)
count_probabilities = np.bincount(results.Np.astype(int), minlength=max_planet_count + 1) / len(results.Np)
print(
    "\n"
    + json.dumps(
        {"log_evidence": float(results.evidence), "planet_count": count_probabilities.round(3).tolist()}
    )
)
