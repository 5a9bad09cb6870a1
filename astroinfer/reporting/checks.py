"""The result of ``check``, as text and as plots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from astroinfer.comparison.calibration import Calibration
from astroinfer.comparison.predictive_checks import SIGNIFICANCE_LEVEL, PredictiveCheck
from astroinfer.inference.importance.psis import MAX_PARETO_K
from astroinfer.reporting.figures import COLOURS, literal, new_figure
from astroinfer.runs.summary import format_text_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FAILURE_MESSAGES = {  # of a p-value near 0, and near 1
    "deviance": (
        "the data scatter more than the model allows",
        "the data scatter less than the model expects",
    ),
    "worst point": ("there is an outlier", ""),
    "skewness": ("the residuals are positively skewed", "the residuals are negatively skewed"),
    "heavy tails": ("large residuals are too common", ""),
    "serial correlation": ("neighbouring residuals are alike: a signal is missing", ""),
}
_MAX_POINTS = 3000


@dataclass(frozen=True, repr=False)
class Check:
    """Result of the model checks. Index it, or call `to_dict`, for the fields of its JSON.

    Attributes
    ----------
    replicas
        The posterior predictive tests and intervals.
    pareto_k
        Leave-one-out Pareto k, shape (rows,); empty for a model without a likelihood.
    influential
        A record of each influential row.
    calibration
        The simulation-based calibration, if requested.
    """

    name: str
    replicas: PredictiveCheck
    pareto_k: np.ndarray
    influential: Sequence[Mapping[str, Any]]
    calibration: Calibration | None
    seed: int

    @property
    def passed(self) -> bool:
        return self["passed"]

    def to_dict(self) -> dict[str, Any]:
        tests: dict[str, dict[str, Any]] = {}
        for name, p in self.replicas.tests.items():
            failure = _FAILURE_MESSAGES[name][p > 0.5] if min(p, 1 - p) < SIGNIFICANCE_LEVEL else ""
            tests[name] = {"p_value": p, "passed": not failure, "meaning": failure}
        calibration = self.calibration.to_dict() if self.calibration else None
        return {
            "run": self.name,
            "passed": all(result["passed"] for result in [*tests.values(), *filter(None, [calibration])]),
            "predictive": tests,
            "influential": list(self.influential),
            "calibration": calibration,
            "seed": self.seed,
        }

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __repr__(self) -> str:
        fields = self.to_dict()
        tests = [[n, f"{t['p_value']:.3f}", t["meaning"] or "ok"] for n, t in fields["predictive"].items()]
        blocks = [
            f"{self.name}: " + ("no check failed" if fields["passed"] else "FAILED a check"),
            format_text_table([["posterior predictive test", "p", ""], *tests], right=[1]),
        ]
        rows = self.format_influence_rows()
        if len(self.pareto_k):
            blocks.append(
                format_text_table(rows, right=[1, 2]) if rows[1:] else "No single row is influential."
            )
        if result := fields["calibration"]:
            rows = [
                [
                    name,
                    f"{statistics['coverage_68']:.0%}",
                    f"{statistics['coverage_95']:.0%}",
                    f"{statistics['p_value']:.3f}",
                ]
                for name, statistics in result["parameters"].items()
            ]
            verdict = "passed" if result["passed"] else "FAILED"
            title = (
                f"Calibration {verdict}, on the {result['converged']} of {result['fits']} fits that converged"
            )
            blocks.append(
                f"{title}\n"
                + format_text_table([["", "68% covers", "95% covers", "p"], *rows], right=[1, 2, 3])
            )
        return "\n\n".join(blocks)

    def format_influence_rows(self) -> list[list[str]]:
        """Return the table of influential rows, header first."""
        rows = [["influential row", self.replicas.axis, "Pareto k", "moves"]]
        for record in self.influential:
            shift = f"{record['moves']} by {record['by_sd']:+.1f} sd"
            rows.append([record["row"], f"{record['at']:.10g}", f"{record['pareto_k']:.2f}", shift])
        return rows

    def plot(self) -> dict[str, Figure]:
        """Plot the posterior predictive check and any calibration.

        Returns
        -------
        dict[str, Figure]
            Figures named ``check`` and ``calibration``.
        """
        return {"check": self._plot_predictive_check()} | (
            {"calibration": _plot_ranks(self.calibration)} if self.calibration else {}
        )

    def _plot_predictive_check(self) -> Figure:
        figure, check = new_figure(11, 7), self.replicas
        axes = figure.subplot_mosaic([["data", "data", "pit"], ["residual", "residual", "k"]])
        thinning = slice(None, None, -(-len(check.x) // _MAX_POINTS))
        origin = np.floor(check.x.min() / 1000) * 1000 if check.x.min() > 1e6 else 0.0
        x, band = check.x[thinning] - origin, check.band[:, thinning]
        x_label = literal(check.axis) + (f" − {origin:.0f}" if origin else "")
        axes["data"].vlines(x, band[0], band[4], color=COLOURS[5], linewidth=1, label="95% of replicates")
        axes["data"].vlines(x, band[1], band[3], color=COLOURS[0], linewidth=1.5, label="68%")
        axes["data"].plot(x, check.observed[thinning], "k.", markersize=4, label="data")
        axes["data"].legend(ncols=3, frameon=False, loc="lower left", bbox_to_anchor=(0, 1))
        axes["data"].set(ylabel="Measurement", xlabel=x_label)
        axes["residual"].axhspan(-2, 2, color="0.92")
        axes["residual"].plot(x, check.residual[thinning], "k.", markersize=4)
        axes["residual"].set(ylabel="Residual (predictive sd)", xlabel=x_label)
        axes["pit"].hist(check.pit, 10, range=(0, 1), color=COLOURS[0], density=True)
        axes["pit"].axhline(1, color="k", linestyle="--")
        axes["pit"].set(xlabel="Fraction of replicates below a datum", ylabel="Density")
        axes["k"].plot(np.arange(1, len(self.pareto_k) + 1), np.minimum(self.pareto_k, 2), "k.", markersize=4)
        axes["k"].axhline(MAX_PARETO_K, color=COLOURS[1], linestyle="--")
        axes["k"].set(xlabel="Row", ylabel="Pareto k", visible=bool(len(self.pareto_k)))
        return figure


def _plot_ranks(calibration: Calibration) -> Figure:
    """Plot each parameter's empirical rank CDF minus the uniform CDF, with a pointwise 95% band."""
    count, grid = len(calibration.ranks), np.linspace(0, 1, 101)
    column_count = min(count, 4)
    figure = new_figure(3 * column_count + 0.5, 2.4 * -(-count // column_count) + 0.4)
    for i, (name, ranks) in enumerate(calibration.ranks.items(), 1):
        axes = figure.add_subplot(-(-count // column_count), column_count, i)
        band = 2 * np.sqrt(grid * (1 - grid) / len(ranks))
        axes.fill_between(grid, -band, band, color="0.88")
        axes.plot(grid, (ranks[:, None] <= grid).mean(axis=0) - grid, color=COLOURS[0])
        axes.set_title(literal(name), fontsize=10)
    figure.supxlabel("Rank of the truth in its posterior", fontsize=10)
    figure.supylabel("Empirical CDF minus uniform", fontsize=10)
    return figure
