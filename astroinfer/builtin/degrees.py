"""A case study of polynomial degree: ten noisy points of sin 2πx, with each criterion and the test error."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.polynomial import polynomial

from astroinfer.runs.summary import format_text_table
from astroinfer.sdk import COLOURS, Case, Run, new_figure, resample_systematic

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GRID = np.linspace(0, 1, 201)
_TRUE_CURVE = np.sin(2 * np.pi * _GRID)
_CURVE_COUNT = 1000


@dataclass(frozen=True, repr=False)
class DegreeStudy:
    """The runs of degree 0 to 9, and their comparison."""

    runs: Sequence[Run]
    comparison: Any

    def compute_curves(self, degree: int, x: np.ndarray) -> np.ndarray:
        """Evaluate posterior draws of the polynomial of `degree` at `x`; shape (draws, len(x))."""
        draws = np.array([self.runs[degree].draws[f"c[{k}]"] for k in range(degree + 1)])
        return polynomial.polyval(x, draws[:, np.linspace(0, draws.shape[1] - 1, _CURVE_COUNT, dtype=int)])

    def compute_averaged_curves(self) -> np.ndarray:
        """Return curves from every degree, in proportion to its posterior probability."""
        probabilities = np.array([entry.probability for entry in self.comparison.runs])
        degrees = resample_systematic(probabilities, None, _CURVE_COUNT)
        return np.concatenate(
            [self.compute_curves(int(degree), _GRID)[degrees == degree] for degree in np.unique(degrees)]
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the comparison, with RMS errors on the data and on new points from the true curve."""
        x, y, noise = (self.runs[0].data.columns[role] for role in ("x", "y", "y_error"))

        def compute_test_error(curve: np.ndarray) -> float:
            return float(np.sqrt(np.mean((curve - _TRUE_CURVE) ** 2) + np.mean(noise**2)))

        errors = []
        for degree in range(len(self.runs)):
            least_squares = polynomial.Polynomial.fit(x, y, degree)
            errors.append(
                {
                    "least_squares_training": float(np.std(y - least_squares(x))),
                    "least_squares_test": compute_test_error(least_squares(_GRID)),
                    "posterior_training": float(
                        np.sqrt(np.mean((y - self.compute_curves(degree, x).mean(axis=0)) ** 2))
                    ),
                    "posterior_test": compute_test_error(self.compute_curves(degree, _GRID).mean(axis=0)),
                }
            )
        return self.comparison.to_dict() | {
            "errors": errors,
            "averaged_test": compute_test_error(self.compute_averaged_curves().mean(axis=0)),
        }

    def __repr__(self) -> str:
        result = self.to_dict()
        rows = [
            [f"degree {i}", *(f"{error:.3f}" for error in row.values())]
            for i, row in enumerate(result["errors"])
        ]
        header = ["rms error", *(name.replace("_", " ") for name in result["errors"][0])]
        averaged = f"Averaged over the degrees, the test error is {result['averaged_test']:.3f}."
        return "\n\n".join(
            [format_text_table([header, *rows], right=range(1, 5)), averaged, repr(self.comparison)]
        )

    def plot(self) -> dict[str, Figure]:
        """Plot the model-averaged prediction with the errors, and the comparison criteria."""
        figure, columns = new_figure(11, 4.2), self.runs[0].data.columns
        left, right = figure.subplots(1, 2)
        low, median, high = np.percentile(self.compute_averaged_curves(), [16, 50, 84], axis=0)
        left.fill_between(_GRID, low, high, color=COLOURS[5], alpha=0.4, linewidth=0)
        left.plot(_GRID, median, color=COLOURS[0], label="averaged over the degrees, with 68%")
        left.plot(_GRID, _TRUE_CURVE, "k--", linewidth=1, label="sin 2πx")
        left.errorbar(columns["x"], columns["y"], columns["y_error"], fmt="ko", markersize=4, elinewidth=0.8)
        left.set(xlabel="x", ylabel="y")
        errors = self.to_dict()["errors"]
        for i, name in enumerate(errors[0]):
            style = {"color": COLOURS[i // 2], "linestyle": "-" if i % 2 else ":", "marker": "os"[i // 2]}
            right.plot([row[name] for row in errors], label=name.replace("_", " "), markersize=4, **style)
        right.set(xlabel="Degree", ylabel="Root-mean-square error", ylim=(0, None), xticks=range(len(errors)))
        for axes in (left, right):
            axes.legend(frameon=False)
        return {"degrees": figure, "compare": self.comparison.plot()}


def run_study(case: Case, fit: Callable[..., Run], compare: Callable[..., Any], seed: int) -> DegreeStudy:
    """Fit degrees 0 to 9 to the data of `case`, and compare the runs."""
    runs = [
        fit(case.model, *case.files, config=case.settings, degree=degree, seed=seed) for degree in range(10)
    ]
    return DegreeStudy(runs, compare({f"degree {i}": run for i, run in enumerate(runs)}, cv="loo", wbic=True))


_CASE_DIRECTORY = Path(__file__).parent / "cases"
CASE = Case(
    "degrees",
    "polynomial",
    "Polynomials of degree 0 to 9 through ten noisy points, by every criterion",
    (_CASE_DIRECTORY / "degrees.csv",),
    _CASE_DIRECTORY / "degrees.toml",
    study=run_study,
)
