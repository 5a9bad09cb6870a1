"""brutus on a table of stars. Its own grid needs a download, so it is given MIST as astroinfer bundles it.

python brutus_fit.py GRID.npz STARS.npz
"""

import json
import sys
import time

import h5py
import numpy as np
from brutus.analysis import BruteForce
from brutus.core import StarGrid

grid, stars = np.load(sys.argv[1]), np.load(sys.argv[2])
fitter = BruteForce(
    StarGrid(grid["models"], grid["labels"], grid["params"], list(grid["bands"]), False), False
)
flux = 10 ** (-0.4 * stars["magnitudes"])
errors = flux * stars["errors"] * 0.4 * np.log(10)


def fit_stars(rows, output_name):
    fitter.fit(
        flux[rows],
        errors[rows],
        np.ones(flux[rows].shape, dtype=bool),
        np.arange(len(flux))[rows],
        output_name,
        parallax=stars["parallax"][rows],
        parallax_err=stars["parallax_error"][rows],
        data_coords=stars["position"][rows],
        lnprior=grid["log_prior"],
        rv_gauss=(3.1, 0.01),
        apply_agewt=False,
        apply_grad=False,
        verbose=False,
    )


fit_stars(slice(1), "compiling")
start = time.process_time()
fit_stars(slice(None), "all")
seconds = time.process_time() - start
with h5py.File("all.h5") as file:
    distance = 1000 * np.median(file["samps_dist"][:], axis=1)
print(json.dumps({"seconds_per_star": seconds / len(flux), "distance": distance.tolist()}))
