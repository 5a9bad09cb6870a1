"""Plots of a plan: predictions, expected gain and visibility."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from astroinfer.design.forecast import OutcomeKind, iterate_blocks
from astroinfer.design.planning_target import PlanningTarget
from astroinfer.reporting.figures import COLOURS, literal, new_figure
from astroinfer.reporting.plans import Plan

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CURVE_COUNT = 30
_MAX_POINTS = 6000


def plot_plan(targets: Sequence[PlanningTarget], plan: Plan) -> Figure:
    """Plot one object's predictions, gain and visibility, or the shared schedule of several objects.

    Parameters
    ----------
    targets
        The objects or competing models.
    plan
        Their plan.
    """
    if targets[0].window.is_shared:
        return _plot_shared_schedule(plan)
    target, axis = targets[0], targets[0].design.axis
    has_axis = axis in plan.candidates
    x, selected_x = (columns[axis if has_axis else "row"] for columns in (plan.candidates, plan.chosen))
    has_predictions = has_axis and target.forecast.kind != OutcomeKind.VECTOR
    height_ratios = [3] * has_predictions + [2] + [1] * ("altitude" in plan.candidates)
    figure = new_figure(10, 1.2 + sum(height_ratios))
    panels = list(
        figure.subplots(len(height_ratios), sharex=True, height_ratios=height_ratios, squeeze=False)[:, 0]
    )
    origin = np.floor(x.min() / 1000) * 1000 if x.min() > 1e6 else 0.0
    if has_predictions:
        _plot_predictions(panels[0], targets, origin)

    axes, order = panels[has_predictions], np.argsort(x)
    value, error = plan.candidates[plan.gain][order], plan.candidates["gain_error"][order]
    if has_axis and target.window.table is None and len(x) == len(target.candidates.unfiltered_table):
        axes.plot(x[order] - origin, value, color=COLOURS[0], lw=1)
        axes.fill_between(x[order] - origin, value - error, value + error, color=COLOURS[0], alpha=0.3, lw=0)
    else:
        axes.errorbar(
            x[order] - origin, value, error if len(x) < 300 else None, fmt=".", ms=3, color=COLOURS[0]
        )
    axes.plot(
        selected_x - origin,
        plan.chosen[plan.gain],
        "o",
        color=COLOURS[1],
        label="planned, given earlier selections",
    )
    axes.set_ylabel(_get_gain_label(plan))
    axes.legend(loc="best", fontsize="small")
    if "altitude" in plan.candidates:
        panels[-1].plot(x - origin, plan.candidates["altitude"], ".", ms=2, color=COLOURS[2])
        panels[-1].set(ylabel="altitude when\nobservable (°)", ylim=(0, 90), yticks=[0, 30, 60, 90])
    for axes in panels:
        for position in selected_x[:50]:
            axes.axvline(position - origin, color=COLOURS[1], lw=0.7, alpha=0.6, zorder=0)
    label = (axis if has_axis else "candidate's row") + (f" − {origin:.0f}" if origin else "")
    dates = (
        f",  {min(plan.candidates['utc'])[:10]} to {max(plan.candidates['utc'])[:10]}"
        if "utc" in plan.candidates
        else ""
    )
    panels[-1].set_xlabel(literal(label + (f" ({plan.units[axis]})" if axis in plan.units else "") + dates))
    panels[0].set_title(literal(f"{plan.title}: {plan.utility}"))
    return figure


def _plot_predictions(axes: Any, targets: Sequence[PlanningTarget], origin: float) -> None:
    for target, colour in zip(targets, COLOURS * len(targets), strict=False):
        table, axis = target.candidates.unfiltered_table, target.design.axis
        order = np.argsort(table.columns[axis])[:: 1 + len(table) // _MAX_POINTS]
        table = replace(table, columns={name: column[order] for name, column in table.columns.items()})
        forecast = target.build_subsampled_forecast(table, _CURVE_COUNT)
        mean = np.vstack([forecast.compute_moments(block)[0] for block in iterate_blocks(len(table))])
        style = "-" if target.window.table is None else "."
        lines = axes.plot(table.columns[axis] - origin, mean, style, color=colour, alpha=0.25, lw=0.7, ms=3)
        lines[0].set_label(literal(target.name))
    observed = (
        simulation_model.posterior.likelihood.observed
        if (simulation_model := targets[0].simulation_model)
        else "outcome"
    )
    unit = next((role.unit for role in targets[0].roles if role.name == observed), "")
    axes.set_ylabel(literal(f"predicted {observed}" + (f" ({unit})" if unit else "")))
    if len(targets) > 1:
        for handle in axes.legend().legend_handles:
            handle.set_alpha(1)


def _plot_shared_schedule(plan: Plan) -> Figure:
    names = list(dict.fromkeys(plan.candidates["run"].tolist()))
    figure = new_figure(11, 2.5 + 0.25 * len(names))
    axes, total_axes = figure.subplots(1, 2, sharey=True, width_ratios=[5, 1])
    dates, rows = ([], [])
    for columns in (plan.candidates, plan.chosen):
        dates.append(columns["utc"].astype("datetime64[s]"))
        rows.append(np.array([names.index(name) for name in columns["run"].tolist()], dtype=int))
    order = np.argsort(plan.candidates[plan.gain])
    markers = axes.scatter(
        dates[0][order], rows[0][order], 90, plan.candidates[plan.gain][order], marker="|", vmin=0
    )
    axes.plot(dates[1], rows[1], "o", ms=3.5, color=COLOURS[1], mec="white", mew=0.4)
    axes.set_yticks(range(len(names)), [literal(name) for name in names])
    axes.set(
        ylim=(len(names) - 0.5, -0.5),
        xlabel="UTC. Bars: observable. Dots: planned.",
        title=literal(plan.utility),
    )
    axes.tick_params(axis="x", labelrotation=30)
    figure.colorbar(markers, ax=axes, label=_get_gain_label(plan) + ", alone", pad=0.01)
    bars = total_axes.barh(
        range(len(names)), np.bincount(rows[1], plan.chosen[plan.gain], len(names)), color=COLOURS[1]
    )
    total_axes.bar_label(bars, np.bincount(rows[1], minlength=len(names)), fontsize="small", padding=2)
    total_axes.set(xlabel="total gain, and visits", xmargin=0.25)
    return figure


def _get_gain_label(plan: Plan) -> str:
    return "expected gain (bits)" if plan.gain == "gain_bits" else "expected increase in utility"
