"""The result of ``compare``, as text and as a plot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from astroinfer.comparison.savage_dickey import SavageDickeyRatio
from astroinfer.comparison.table import ComparisonEntry
from astroinfer.reporting.figures import COLOURS, literal, new_figure
from astroinfer.runs.summary import format_bullet_list, format_text_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TITLES = {
    "loo": "LOO",
    "waic2": "WAIC2",
    "waic1": "WAIC1",
    "cv": "CV",
    "aic": "AIC",
    "dic1": "DIC1",
    "dic2": "DIC2",
}
TITLES |= {"bic": "BIC", "wbic": "WBIC"}
INTERPRETATION_NOTE = (
    "To ask which model is true, use ln B (BIC and WBIC approximate it); to ask which predicts new data "
    "best, use LOO or CV (WAIC, AIC and DIC approximate it)."
)


@dataclass(frozen=True, repr=False)
class Comparison:
    """Comparison of runs of the same data. Index it, or call `to_dict`, for the fields of its JSON.

    Attributes
    ----------
    runs
        One entry for each run, in input order.
    nested
        The Savage-Dickey ratios, if requested.
    """

    runs: Sequence[ComparisonEntry]
    nested: Sequence[SavageDickeyRatio]
    notes: Sequence[str]
    seed: int

    @property
    def best(self) -> ComparisonEntry:
        """The run of highest evidence."""
        return max(self.runs, key=lambda entry: entry.probability)

    def to_dict(self) -> dict[str, Any]:
        return {
            "best": self.best.name,
            "runs": [entry.to_dict() for entry in self.runs],
            "savage_dickey": [ratio.to_dict() for ratio in self.nested],
            "notes": [*self.notes, INTERPRETATION_NOTE],
            "seed": self.seed,
        }

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __repr__(self) -> str:
        names = [name for name in TITLES if any(name in entry.criteria for entry in self.runs)]
        rows = [
            [
                "run",
                "k",
                "ln Z",
                "ln B",
                "P",
                *(f"Δ{TITLES[name]}" for name in names),
                "max k̂",
                "evidence against",
            ]
        ]
        for entry in self.runs:
            evidence = [
                "{value:.3f} ± {error:.3f}".format(**x) for x in (entry.log_evidence, entry.log_bayes_factor)
            ]
            cells = [format_difference(entry.criteria.get(name)) for name in names]
            pareto_k = f"{entry.pareto_k['max']:.2f}" if entry.pareto_k else ""
            leading_cells = [entry.name, str(entry.n_parameters), *evidence, f"{entry.probability:.3g}"]
            rows.append([*leading_cells, *cells, pareto_k, entry.against or "(best)"])
        minima = [
            f"{TITLES[n]} "
            f"{min(other.criteria[n]['value'] or 0 for other in self.runs if n in other.criteria):.1f}"
            for n in names
        ]
        legend = "P assumes equal prior odds. Criteria are on the deviance scale, above the lowest: "
        blocks = [
            format_text_table(rows, right=range(1, len(rows[0]) - 1)),
            "\n".join(map(repr, self.nested)),
            format_bullet_list(
                "If the added parameters' priors were wider", self.describe_prior_sensitivity()
            ),
            format_bullet_list(
                "Notes",
                [*self.notes, *([legend + ", ".join(minima) + "."] if names else []), INTERPRETATION_NOTE],
            ),
        ]
        return "\n\n".join(block for block in blocks if block)

    def describe_prior_sensitivity(self) -> list[str]:
        """Describe the prior sensitivity of each run that has additional parameters."""
        return [*filter(None, map(_describe_sensitivity, self.runs))]

    def plot(self) -> Figure:
        """Plot each run's probability, and its difference from the best run in every criterion."""
        figure = new_figure(11, 4.2)
        probability_axes, criterion_axes = figure.subplots(1, 2, width_ratios=(2, 3))
        positions = np.arange(len(self.runs))
        probability_axes.bar(positions, [entry.probability for entry in self.runs], color=COLOURS[0])
        probability_axes.set(ylabel="Probability, from the evidence", ylim=(0, 1))
        criterion_axes.plot(
            positions, [-2 * entry.log_bayes_factor["value"] for entry in self.runs], "ko-", label="−2 ln B"
        )
        for i, (name, title) in enumerate(TITLES.items()):
            differences = [entry.criteria.get(name, {}).get("difference") for entry in self.runs]
            if any(value is not None for value in differences):
                style = {
                    "color": COLOURS[i % 6],
                    "marker": "s^Dv<>P*X"[i],
                    "linestyle": "--" if i > 5 else "-",
                }
                criterion_axes.plot(
                    positions,
                    np.array(differences, dtype=float),
                    label=title,
                    markersize=4,
                    linewidth=1,
                    **style,
                )
        criterion_axes.set_yscale("symlog", linthresh=10)
        ticks = [
            tick
            for tick in (0, 2, 6, 10, 30, 100, 1000, 10_000)
            if tick <= max(criterion_axes.get_ylim()[1], 10)
        ]
        criterion_axes.set_yticks(ticks, map(str, ticks))
        criterion_axes.set(ylabel="Above the best (deviance)", ylim=(-0.5, None))
        criterion_axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        for axes in (probability_axes, criterion_axes):
            axes.set_xticks(positions, [literal(entry.name) for entry in self.runs], rotation=35, ha="right")
        return figure


def format_difference(criterion: Mapping[str, float | None] | None) -> str:
    """Format a criterion's difference from the best run, with its error.

    Parameters
    ----------
    criterion
        A value of `ComparisonEntry.criteria`, or None if it was not computed.
    """
    if criterion is None:
        return "-"
    return f"{criterion['difference']:.1f}" + (f" ± {criterion['error']:.1f}" if criterion["error"] else "")


def _describe_sensitivity(entry: ComparisonEntry) -> str:
    sensitivity = entry.prior_sensitivity
    if not sensitivity:
        return ""
    changes = ", ".join(
        f"{change:+.2f} at {factor} times" for factor, change in sensitivity["change"].items()
    )
    caveat = (
        " These are lower limits, since the posterior reaches its priors' edges." * sensitivity["at_least"]
    )
    return f"{entry.name} ({', '.join(sensitivity['parameters'])}): its ln Z would move by {changes}.{caveat}"
