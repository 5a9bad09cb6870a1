"""Simulated campaigns, as numbers, text and a plot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from astroinfer.design.campaign import CampaignHistory
from astroinfer.reporting.figures import COLOURS, literal, new_figure
from astroinfer.runs.summary import format_bullet_list, format_text_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class Campaign:
    """Posterior shrinkage under each strategy. Index it, or call `to_dict`, for the fields of its JSON.

    Attributes
    ----------
    model
        The model's name.
    parameters
        Names of the tracked parameters.
    histories
        By strategy, one history for each seed. Their `rows` index `candidates`.
    candidates
        The candidates' columns.
    cost
        Cost of one observation, in the unit of the loss.
    """

    model: str
    parameters: Sequence[str]
    histories: Mapping[str, Sequence[CampaignHistory]]
    seed: int
    candidates: Mapping[str, np.ndarray]
    cost: float | None = None
    notes: Sequence[str] = ()

    def log_shrinkage(self, strategy: str, parameters: Sequence[str] = ()) -> np.ndarray:
        """Compute the log ratio of the initial posterior volume to that after 0, 1, ... observations.

        The volume is √det of the posterior covariance.

        Parameters
        ----------
        strategy
            A key of `histories`.
        parameters
            Names of the parameters. By default, all that are tracked.

        Returns
        -------
        numpy.ndarray
            Shape (seeds, steps + 1).
        """
        indices = [list(self.parameters).index(name) for name in parameters or self.parameters]
        covariances = np.array([history.covariance for history in self.histories[strategy]])
        log_volumes = np.linalg.slogdet(covariances[..., indices, :][..., indices])[1] / 2
        return log_volumes[:, :1] - log_volumes

    def to_dict(self) -> dict[str, Any]:
        strategies = {name: self._summarise_strategy(name) for name in self.histories}
        notes = list(self.notes)
        for name, summary in strategies.items():
            if summary["unsettled"] > 0.05:
                notes.append(
                    f"The draws of {summary['unsettled']:.0%} of the {name} posteriors moved too slowly to "
                    f"become independent. Check that more --draws give the same result."
                )
            if summary.get("best_count") == len(summary["shrinkage"]) - 1:
                notes.append(f"The last {name} observation was still worth its cost, so simulate more steps.")
        seed_count = len(next(iter(self.histories.values())))
        header = {
            "model": self.model,
            "parameters": list(self.parameters),
            "seeds": seed_count,
            "seed": self.seed,
        }
        return header | {"strategies": strategies, "notes": notes}

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __repr__(self) -> str:
        fields = self.to_dict()
        strategies = fields["strategies"]
        rows = [["observations", *strategies]]
        for n in range(1, max(len(summary["shrinkage"]) for summary in strategies.values())):
            pairs = ((summary["shrinkage"], summary["shrinkage_error"]) for summary in strategies.values())
            rows.append(
                [
                    str(n),
                    *(f"{value[n]:.3g} ± {error[n]:.2g}" if n < len(value) else "" for value, error in pairs),
                ]
            )
        rows.append(
            ["truth in 68% interval", *(f"{summary['coverage_68']:.0%}" for summary in strategies.values())]
        )
        if self.cost is not None:
            rows.append(
                ["worth their cost", *(str(summary["best_count"]) for summary in strategies.values())]
            )
        heading = (
            f"{self.model}: {fields['seeds']} campaigns, seed {self.seed}\n"
            f"Median shrinkage of the posterior volume of {', '.join(self.parameters)}"
        )
        blocks = (
            heading,
            format_text_table(rows, right=range(len(rows[0]))),
            format_bullet_list("Notes", fields["notes"]),
        )
        return "\n\n".join(block for block in blocks if block)

    def plot(self) -> Figure:
        """Plot the posterior volume by observation count: the median and central 68% of seeds."""
        figure = new_figure(7, 4.5)
        axes = figure.subplots()
        for name, colour in zip(self.histories, COLOURS, strict=False):
            low, median, high = np.exp(-np.quantile(self.log_shrinkage(name), [0.16, 0.5, 0.84], axis=0))
            axes.plot(median, "o-", color=colour, ms=4, label=name)
            axes.fill_between(range(len(median)), low, high, color=colour, alpha=0.18, lw=0)
        axes.set(yscale="log", xlabel="new observations", ylabel="posterior volume, relative to the start")
        axes.set_title(literal(f"{self.model}: {', '.join(self.parameters)}"), wrap=True)
        axes.xaxis.get_major_locator().set_params(integer=True)  # ty: ignore[unknown-argument]
        axes.legend(title="median, and 68% of seeds")
        return figure

    def _summarise_strategy(self, strategy: str) -> dict[str, Any]:
        histories, log_shrinkage = self.histories[strategy], self.log_shrinkage(strategy)
        seed_count = len(log_shrinkage)

        def compute_standard_error(values: np.ndarray) -> np.ndarray:
            return (
                values.std(axis=0, ddof=1) / np.sqrt(seed_count)
                if seed_count > 1
                else np.full(values.shape[1], np.nan)
            )

        bootstrap_indices = np.random.default_rng(0).integers(seed_count, size=(200, seed_count))
        medians = np.exp([np.median(log_shrinkage[rows], axis=0) for rows in bootstrap_indices])
        summary = {
            "shrinkage": np.exp(np.median(log_shrinkage, axis=0)),
            "shrinkage_error": medians.std(axis=0)
            if seed_count > 1
            else compute_standard_error(log_shrinkage),
            "mean_log_shrinkage": log_shrinkage.mean(axis=0),
            "mean_log_shrinkage_error": compute_standard_error(log_shrinkage),
            "coverage_68": np.mean([np.abs(history.ranks - 0.5) < 0.3413 for history in histories]),
            "unsettled": np.mean([history.unsettled for history in histories]) / log_shrinkage.shape[1],
        }
        losses = np.array([history.loss for history in histories])
        if not np.isnan(losses).any():
            summary |= {
                "expected_loss": losses.mean(axis=0),
                "expected_loss_error": compute_standard_error(losses),
            }
        if self.cost is not None:
            summary["best_count"] = np.argmin(losses.mean(axis=0) + self.cost * np.arange(losses.shape[1]))
        return {name: value.tolist() for name, value in summary.items()}
