"""Shrinkage plot: each object's estimate without and with partial pooling."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from astroinfer.reporting.figures import COLOURS, literal, new_figure
from astroinfer.runs.objects import intervals
from astroinfer.runs.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_OBJECTS, MAX_PANELS = 60, 4


def plot_shrinkage(run: Run) -> Figure:
    """Plot measurements and posteriors with 68% intervals, for objects evenly spaced in rank.

    Parameters
    ----------
    run
        The fitted run.
    """
    assert run.objects
    table, names = run.objects.columns, run.objects.quantities[:MAX_PANELS]
    figure = new_figure(8, 0.6 + 3 * len(names))
    for axes, name in zip(figure.subplots(len(names), squeeze=False)[:, 0], names, strict=True):
        low, median, high = (table[f"{name}_{level}"] for level in ("q16", "median", "q84"))
        measured = _get_unpooled_estimates(run, name)
        order = np.argsort(median if measured is None else measured[0])
        indices = order[np.linspace(0, len(order) - 1, min(len(order), MAX_OBJECTS)).astype(int)]
        x = np.arange(len(indices))
        if measured is not None:
            axes.errorbar(
                x - 0.15,
                *(values[..., indices] for values in measured),
                fmt="o",
                ms=3,
                lw=1,
                c="0.6",
                label="alone",
            )
        errors = np.array([median - low, high - median])[:, indices]
        axes.errorbar(
            x + 0.15, median[indices], errors, fmt="o", ms=3, c=COLOURS[0], label="within the population"
        )
        unit = run.objects.units.get(name)
        axes.set(ylabel=literal(name + (f" ({unit})" if unit else "")), xticks=[])
        axes.set_xlabel(f"{len(indices)} of {len(order):,} objects, in order")
        axes.legend(frameon=False, loc="upper left")
    return figure


def _get_unpooled_estimates(run: Run, name: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Return each object's unpooled estimate and error, or None unless the quantity is measured directly."""
    assert run.objects
    data, role = run.data.columns, name.removesuffix("_true")
    if f"{name}_draws" in data:
        low, median, high = intervals(name, data[f"{name}_draws"]).values()
        return median, np.array([median - low, high - median])
    if f"{role}_error" in data and len(data[role]) == len(run.objects.columns["flag"]):
        return data[role], data[f"{role}_error"]
    if name == "group_mean" and {"group", "x"} <= data.keys():
        labels, group_index = np.unique(data["group"], return_inverse=True)
        is_finite, indices = np.isfinite(data["x"]), np.searchsorted(labels, run.objects.columns["group"])
        x, group_index = data["x"][is_finite], group_index[is_finite]
        counts = np.bincount(group_index, minlength=len(labels))
        counts = np.where(counts > 0, counts, np.nan)
        means = np.bincount(group_index, x, len(labels)) / counts
        within_variance = np.sum((x - means[group_index]) ** 2) / max(len(x) - len(labels), 1)
        return means[indices], np.sqrt(within_variance / counts)[indices]
    return None
