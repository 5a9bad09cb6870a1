"""Write the data of the case `degrees`: ten points of sin 2πx with noise of 0.3, after Bishop (2006)."""

from pathlib import Path

import numpy as np

x = np.linspace(0, 1, 10)
y = np.sin(2 * np.pi * x) + np.random.default_rng(0).normal(0, 0.3, 10)
path = Path(__file__).parents[2] / "astroinfer/builtin/cases/degrees.csv"
np.savetxt(path, np.column_stack([x, y, np.full(10, 0.3)]), "%.4f", ",", header="x,y,y_error", comments="")
