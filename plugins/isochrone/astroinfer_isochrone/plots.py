"""Colour-magnitude and Kiel diagrams with posterior isochrones, and photometric residuals."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from astroinfer.sdk import COLOURS, Problem, Run, by_base, corner_plot, new_figure
from astroinfer_isochrone.model import cluster, cluster_sequence, grid_files
from astroinfer_isochrone.model.bands import BANDS, R_V
from astroinfer_isochrone.model.bands import COLOURS as INDICES
from astroinfer_isochrone.model.columns import list_channels
from astroinfer_isochrone.model.grid import Grid, compute_observables, to_fractional_index
from astroinfer_isochrone.model.priors import UNITS
from astroinfer_isochrone.predictions import draw_star_posteriors, predict_channels

_CURVE_COUNT, _MAX_STARS, _MAX_RESIDUAL_STARS = 24, 5000, 200
Columns = Mapping[str, np.ndarray]


def plot_stars(problem: Problem, run: Run) -> dict[str, Any]:
    """Plot one star with its posterior isochrones, or a catalogue with isochrones of a few ages."""
    assert run.objects
    grid, columns, table = (
        grid_files.load_grid(problem.options["grid"]),
        problem.data.columns,
        run.objects.columns,
    )
    fitted = np.flatnonzero(np.isfinite(table["mass_median"]))
    shown, names = fitted[:: -(-len(fitted) // _MAX_STARS)], list_channels(columns)
    is_single = len(fitted) == 1
    if is_single:
        feh, age = (run.draws[name][:_CURVE_COUNT] for name in ("feh", "age"))
    else:
        age = np.array([0.1, 1.0, 3.0, 10.0])
        feh = np.full(len(age), np.median(table["feh_median"][fitted]))
    indices = to_fractional_index(grid.feh, feh), to_fractional_index(grid.log_age, np.log10(age) + 9)
    styles: list[dict[str, Any]] = [
        {"color": COLOURS[0], "alpha": 0.3, "label": "posterior isochrones" * (not i)}
        if is_single
        else {"color": COLOURS[i], "label": f"{x:g} Gyr"}
        for i, x in enumerate(age)
    ]
    figure = new_figure(10, 4.8)
    left, right = figure.subplots(1, 2)
    x, y = (run.draws[n][:500] if is_single else table[f"{n}_median"][shown] for n in ("teff", "logg"))
    _plot_curves(
        left,
        10 ** grid.interpolate(grid.columns["log_teff"], *indices),
        grid.interpolate(grid.columns["logg"], *indices),
        styles,
    )
    left.plot(x, y, "k.", ms=3, alpha=0.5, label="posterior draws" if is_single else "posterior medians")
    if is_single and {"teff", "logg"} <= columns.keys():
        point = (columns[name][shown] for name in ("teff", "logg", "logg_error", "teff_error"))
        left.errorbar(*point, fmt="o", color=COLOURS[1], label="measured")
    left.set(
        xlabel="Teff (K)",
        ylabel="log g",
        xlim=_compute_axis_limits(x, 500)[::-1],
        ylim=_compute_axis_limits(y, 0.4)[::-1],
    )
    left.legend(frameon=False)
    _plot_absolute_magnitudes(right, grid, columns, table, shown, indices, styles)

    figures = {
        "diagrams": figure,
        "corner": corner_plot(run, [n for n in list(UNITS)[:5] if np.ptp(run.draws[n])]),
    }
    if bands := sorted((name for name in names if name in BANDS), key=lambda name: BANDS[name].microns):
        rows = fitted[:: -(-len(fitted) // _MAX_RESIDUAL_STARS)]
        mean, variance = predict_channels(problem, draw_star_posteriors(problem, rows, 100), bands)
        residuals = np.transpose([columns[name][rows] for name in bands]) - mean.mean(axis=1)
        errors = np.sqrt(
            np.transpose([columns[f"{name}_error"][rows] ** 2 for name in bands]) + variance.mean(axis=1)
        )
        figures["residuals"] = _plot_residuals(bands, residuals, errors)
    return figures


def plot_cluster(problem: Problem, run: Run) -> dict[str, Any]:
    """Plot a cluster's stars by class, with posterior isochrones that include the fitted model errors."""
    columns, count = problem.data.columns, len(problem.data)
    names, reference = list_channels(columns), cluster.get_initial_estimates(columns).reference
    data, curves = cluster.build_constants(problem, names, reference), []
    for i in np.linspace(0, len(run.draws["ebv"]) - 1, _CURVE_COUNT).astype(int):
        params = by_base({name: values[i] for name, values in run.draws.items()}, np.array)
        curves.append(cluster_sequence.compute_isochrones(params, data).channels[:, 0])
    model = dict(zip(names, np.stack(curves, axis=1), strict=True))
    table = run.objects.columns if run.objects else {}
    member, binary, straggler = (
        table.get(f"p_{n}", np.full(count, n == "member")) for n in ("member", "binary", "straggler")
    )
    kinds = np.select(
        [member < 0.5, straggler > 0.5, cluster.find_cool_stars(problem), binary > 0.7], [1, 2, 3, 4], 0
    )
    styles: list[dict[str, Any]] = [
        {"color": COLOURS[1], "alpha": 0.3, "label": "posterior isochrones" * (not i)}
        for i in range(_CURVE_COUNT)
    ]

    figure = new_figure(10, 5.5)
    left, right = figure.subplots(1, 2)
    label, compute_colour = _select_colour(columns, names) or (names[-1], lambda values: values[names[-1]])
    _plot_curves(left, compute_colour(model), model[reference], styles)
    marker_styles = (
        ("member", ".", "k"),
        ("field", "x", COLOURS[3]),
        ("straggler", "^", COLOURS[0]),
        ("too cool to count", ".", "0.6"),
        ("binary", ".", COLOURS[2]),
    )
    for kind, (name, marker, marker_colour) in enumerate(marker_styles):
        if (rows := kinds == kind).any():
            left.plot(
                compute_colour(columns)[rows],
                columns[reference][rows],
                marker,
                color=marker_colour,
                ms=3.5,
                label=name,
            )
    left.set(
        xlabel=label,
        ylabel=reference,
        xlim=_compute_axis_limits(compute_colour(columns), 0.15),
        ylim=_compute_axis_limits(columns[reference], 0.5)[::-1],
    )
    left.legend(frameon=False, fontsize=9)
    grid, draws = (
        grid_files.load_grid(problem.options["grid"]),
        {n: x[:_CURVE_COUNT] for n, x in run.draws.items()},
    )
    indices = (
        to_fractional_index(grid.feh, draws["feh"]),
        to_fractional_index(grid.log_age, draws["log_age"] + draws["age_shift"]),
    )
    teff, logg = (
        10 ** grid.interpolate(grid.columns["log_teff"], *indices),
        grid.interpolate(grid.columns["logg"], *indices),
    )
    _plot_curves(right, teff, logg, styles)
    if {"teff", "logg"} <= columns.keys():
        right.plot(columns["teff"], columns["logg"], "k.", ms=3)
    right.set(xlabel="Teff (K)", ylabel="log g", xlim=(1.1 * teff[:, :230].max(), 2800), ylim=(5.3, 0.5))

    figures = {
        "diagrams": figure,
        "corner": corner_plot(
            run, [n for n in ("log_age", "feh", "distance", "ebv") if np.ptp(run.draws[n])]
        ),
    }
    bands = sorted((name for name in names if name in BANDS), key=lambda name: BANDS[name].microns)
    if len(bands) > 2 and (kinds == 0).any():
        steps = np.arange(0, len(cluster_sequence.SEGMENT_NODES) - 1, 0.1)
        curve = np.array(
            [
                np.interp(steps, np.arange(len(cluster_sequence.SEGMENT_NODES)), model[n].mean(axis=0))
                for n in bands
            ]
        )
        rows = np.flatnonzero(kinds == 0)
        observed = np.transpose(
            [columns[name][rows[:: -(-len(rows) // _MAX_RESIDUAL_STARS)]] for name in bands]
        )
        residuals = observed[:, :, None] - curve
        nearest = np.nansum(np.abs(residuals), axis=1).argmin(axis=1)
        figures["residuals"] = _plot_residuals(
            bands, residuals[np.arange(len(residuals)), :, nearest], 0 * observed
        )
    return figures


def _plot_absolute_magnitudes(
    axes: Any,
    grid: Grid,
    columns: Columns,
    table: Columns,
    rows: np.ndarray,
    indices: tuple,
    styles: Sequence[dict],
) -> None:
    """Plot magnitudes corrected for distance and dust. Without a measured colour, predict Gaia's bands."""
    names = [name for name in list_channels(columns) if name in BANDS]
    has_colour = len(names) > 1
    names = names if has_colour else ["gaia_g", "gaia_bp", "gaia_rp"]
    models = grid.build_table(names)
    distance, ebv = table["distance_median"][rows], table["ebv_median"][rows]
    curves = grid.interpolate(models, *indices)
    # The extinction coefficients are those of the model of nearest temperature and gravity.
    nodes = curves.reshape(-1, curves.shape[-1])[::2]
    separations = np.abs(nodes[:, -3] - np.log10(table["teff_median"][rows, None])) * 20 + np.abs(
        nodes[:, -2] - table["logg_median"][rows, None]
    )
    nearest_models = nodes[separations.argmin(axis=1)]
    reddened = compute_observables(nearest_models, len(names), R_V * ebv)
    magnitude_offsets = reddened + 5 * np.log10(distance[:, None] / 10) - nearest_models[:, : len(names)]
    values = (
        np.transpose([columns[name][rows] for name in names]) - magnitude_offsets
        if has_colour
        else nearest_models[:, : len(names)]
    )
    model, points = (dict(zip(names, np.moveaxis(x, -1, 0), strict=False)) for x in (curves, values))
    label, compute_colour = _select_colour(points, names)
    _plot_curves(axes, compute_colour(model), model[names[0]], styles)
    axes.plot(compute_colour(points), points[names[0]], ".", color="k", ms=3 if len(rows) > 1 else 10)
    axes.set(xlabel=f"{label}, dereddened" + ", predicted" * (not has_colour), ylabel=f"absolute {names[0]}")
    axes.set(
        xlim=_compute_axis_limits(compute_colour(points), 0.3),
        ylim=_compute_axis_limits(points[names[0]], 1.5)[::-1],
    )


def _select_colour(columns: Columns, names: Sequence[str]) -> Any:
    """Return the label of the colour to plot, and a function that computes it from columns."""
    pairs = [pair for pair in (*INDICES.values(), ("gaia_dr2_bp", "gaia_dr2_rp")) if set(pair) <= set(names)]
    pairs.sort(key=lambda pair: "gaia" not in pair[0])
    bands = sorted((name for name in names if name in BANDS), key=lambda name: BANDS[name].microns)
    if pairs or len(bands) > 1:
        blue, red = pairs[0] if pairs else (bands[0], bands[-1])
        return f"{blue} − {red}", lambda values: values[blue] - values[red]
    return next(((name, lambda values, name=name: values[name]) for name in names if name in INDICES), None)


def _plot_curves(axes: Any, xs: np.ndarray, ys: np.ndarray, styles: Sequence[dict]) -> None:
    for x, y, style in zip(xs, ys, styles, strict=True):
        axes.plot(x, y, lw=0.8, **style)


def _compute_axis_limits(values: np.ndarray, margin: float) -> tuple[float, float]:
    values = values[np.isfinite(values)]
    return (values.min() - margin, values.max() + margin) if len(values) else (0, 1)


def _plot_residuals(bands: Sequence[str], residuals: np.ndarray, errors: np.ndarray) -> Any:
    figure = new_figure(max(5, 0.6 * len(bands) + 1.5), 4)
    axes, x = figure.subplots(), np.arange(len(bands))
    axes.axhline(0, color="0.6", lw=1)
    if len(residuals) == 1:
        axes.errorbar(x, residuals[0], errors[0], fmt="o", color=COLOURS[0])
    else:
        axes.plot(
            x + np.linspace(-0.25, 0.25, len(residuals))[:, None], residuals, ".", ms=2, color=COLOURS[0]
        )
        axes.plot(
            x,
            np.ma.median(np.ma.masked_invalid(residuals), axis=0),
            "_",
            ms=22,
            mew=2,
            color=COLOURS[1],
            label="median",
        )
        axes.set_ylim(np.array([-2.5, 2.5]) * np.nanpercentile(np.abs(residuals), 90))
        axes.legend(frameon=False)
    axes.set_xticks(x, bands, rotation=45, ha="right")
    axes.set_ylabel("measured − model (mag)")
    return figure
