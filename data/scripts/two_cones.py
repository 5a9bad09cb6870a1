"""Rebuild the halo plugin's simulated survey."""

from pathlib import Path

import numpy as np

import astroinfer
from astroinfer_halo.case_studies import TRUE_PARAMETERS

CASES_DIRECTORY = Path(__file__).resolve().parents[2] / "plugins/halo/astroinfer_halo/cases"
COLUMN_NAMES = ("l", "b", "distmod", "distmod_error")

stars = astroinfer.simulate(
    "halo",
    n=500,
    config=CASES_DIRECTORY / "two-cones.toml",
    priors=TRUE_PARAMETERS,
    distance_error=0.05,
    seed=1,
)
table = np.column_stack([stars.columns[name] for name in COLUMN_NAMES])
header = "l (deg),b (deg),distmod (mag),distmod_error (mag)"
np.savetxt(CASES_DIRECTORY / "two-cones.csv", table, "%.5f", ",", header=header, comments="")
