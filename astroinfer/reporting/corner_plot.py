"""Corner plot of the posterior."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from astroinfer.reporting.figures import COLOURS, literal
from astroinfer.runs.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PARAMETERS = 10


def corner_plot(run: Run, names: Sequence[str] | None = None) -> Figure:
    """Plot the one- and two-dimensional marginals of the dominant mode.

    Parameters
    ----------
    run
        The fitted run.
    names
        Parameters to plot, of which the first ten are used. By default, the sampled parameters.

    Returns
    -------
    Figure
        The corner plot.
    """
    import corner
    from matplotlib.figure import Figure

    sampled = [name for name, quantity in run.quantities.items() if quantity.is_free]
    names, draws = (sampled if names is None else names)[:MAX_PARAMETERS], run.mode_draws()
    columns, labels = [], []
    for name in names:
        values, quantity = draws[name], run.quantities[name]
        # Tick labels of a precise value would overlap, so move its leading digits to the axis label.
        decimals = -int(np.floor(np.log10(values.std() + 1e-300))) - 1
        origin = (
            round(float(np.median(values)), decimals) if abs(np.median(values)) > 300 * values.std() else 0
        )
        columns.append(values - origin)
        label = (quantity.label or literal(name)) + (f" − {origin:.12g}" if origin else "")
        labels.append(label + (f" ({literal(quantity.unit)})" if quantity.unit else ""))
    figure_size = 2.0 + 1.7 * len(names)
    font_size = 9 + 0.7 * len(names)  # points; legible when the figure is scaled to a page
    figure = corner.corner(
        np.column_stack(columns),
        fig=Figure(figsize=(figure_size, figure_size)),
        labels=labels,
        color=COLOURS[0],
        quantiles=[0.16, 0.5, 0.84],
        levels=(0.68, 0.95),
        smooth=0.8,
        plot_datapoints=False,
        max_n_ticks=3,
        quiet=True,
        label_kwargs={"fontsize": font_size},
        labelpad=0.01 * len(names),
    )
    for axes in figure.axes:
        axes.tick_params(labelsize=font_size - 1)
    return figure
