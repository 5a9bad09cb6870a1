"""Plots of the time series, phase-folded orbits, periodograms, periods and detection limits."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from astroinfer.sdk import COLOURS, Draws, Params, Problem, Run, by_base, corner_plot, literal, new_figure
from astroinfer_rv.detection_limits import compute_detection_limits
from astroinfer_rv.model.forward_model import (
    compute_mean_and_variance,
    compute_planet_velocity,
    compute_star_velocity,
)
from astroinfer_rv.model.instruments import list_instruments
from astroinfer_rv.model.likelihood import build_likelihood
from astroinfer_rv.model.noise import compute_white_variance
from astroinfer_rv.model.periodogram import WeightedResiduals
from astroinfer_rv.model.priors import SHORTEST_PERIOD
from astroinfer_rv.model.residuals import apply_precision, inflate_outlier_errors

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARKERS = "os^Dv<>P"
_CURVE_COUNT = 40


def create_figures(problem: Problem, run: Run) -> dict[str, Figure]:
    """Plot a fit. The model curve is the most probable draw of the main mode.

    Parameters
    ----------
    problem
        The data, options and user priors.
    run
        The finished fit.

    Returns
    -------
    dict[str, Figure]
        The figures by name.
    """
    plotter = _FitPlotter(problem, run)
    figures = {"velocities": plotter.plot_time_series(), "periodogram": plotter.plot_periodograms()}
    if plotter.planet_count:
        figures["phases"] = plotter.plot_phase_curves()
    if limits := compute_detection_limits(problem, plotter.data, plotter.best_values, period_count=1500):
        figures["limits"] = _plot_detection_limits(limits, plotter.draws, plotter.planet_count)
    if "planet_count" in run.details or "modes" in run.details:
        figures["periods"] = _plot_periods(run)
    sampled_names = [name for name, quantity in run.quantities.items() if quantity.is_free]
    orbit_names = [name for name in sampled_names if name.startswith(("period[", "k[", "ecc[", "omega["))]
    return figures | {"corner": corner_plot(run, orbit_names if len(orbit_names) > 2 else sampled_names)}


def _plot_detection_limits(limits: Mapping[str, Any], draws: Draws, planet_count: int) -> Figure:
    """Plot the excluded region and the fitted planets."""
    figure, name = new_figure(8, 4.5), "msini" if "msini" in limits else "k"
    axes, period, limit = figure.subplots(), limits["period"], np.array(limits[name])
    y_max = 3 * max(
        [np.quantile(limit, 0.98), *(np.quantile(draws[f"{name}[{i}]"], 0.9) for i in range(planet_count))]
    )
    label = f"Further circular orbits excluded at {limits['confidence']:.0%}"
    axes.fill_between(period, limit, y_max, color=COLOURS[0], alpha=0.3, linewidth=0, label=label)
    for i in range(planet_count):
        x, y = (np.quantile(draws[f"{base_name}[{i}]"], [0.5, 0.16, 0.84]) for base_name in ("period", name))
        errors = {"xerr": np.abs(x[1:, None] - x[0]), "yerr": np.abs(y[1:, None] - y[0])}
        axes.errorbar(x[0], y[0], **errors, fmt="o", color=COLOURS[1], label=None if i else "Fitted planets")
    axes.set(xscale="log", yscale="log", xlabel="Period (d)", xmargin=0, ylim=(None, y_max))
    axes.set_ylabel("m sin i (Earth masses)" if name == "msini" else "K (m/s); stellar_mass gives m sin i")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def _plot_periods(run: Run) -> Figure:
    """Plot K against period for the draws of all planet counts, and the counts' probabilities."""
    figure, count_probabilities = new_figure(10, 4), run.details.get("planet_count")
    widths = (3, 1) if count_probabilities else (1,)
    axes, *count_axes = figure.subplots(1, len(widths), squeeze=False, width_ratios=widths)[0]
    draws = run.averaged().draws
    for name in (name for name in draws if name.startswith("period[")):
        period, k = draws[name][::2], draws[name.replace("period", "k")][::2]
        axes.plot(period[k > 0], k[k > 0], ".", color=COLOURS[0], markersize=2, alpha=0.25)
    for signal in (signal for signal in run.details.get("signals", ()) if (signal["probability"] or 0) > 0.1):
        position = signal["period"]["median"], signal["k"]["q97.5"]
        text = f"{position[0]:.4g} d\n{signal['probability']:.0%}"
        axes.annotate(text, position, ha="center", va="bottom", fontsize=8)
    axes.set(xscale="log", yscale="log", xlabel="Period (d)", ylabel="K (m/s)", ymargin=0.15)
    for bar_axes in count_axes:
        bar_axes.bar(
            list(count_probabilities or ()), list((count_probabilities or {}).values()), color=COLOURS[0]
        )
        bar_axes.set(xlabel="Planets", ylabel="Probability", ylim=(0, 1))
    return figure


class _FitPlotter:
    """The data, best draw and residuals that the velocity plots share."""

    def __init__(self, problem: Problem, run: Run) -> None:
        likelihood = build_likelihood(problem)
        self.data = {**likelihood.rows, **likelihood.constants}
        self.instruments = list_instruments(problem)
        self.planet_count, self.time_system = problem.options["planets"], problem.data.time_system
        self.draws = run.mode_draws()
        self.best_index = run.likeliest
        self.best_params = self._get_draw(self.best_index)
        self.sampled_params = [
            self._get_draw(i)
            for i in np.linspace(0, (run.stats["mode"] == 0).sum() - 1, _CURVE_COUNT, dtype=int)
        ]
        mean, variance = compute_mean_and_variance(self.best_params, self.data)
        self.best_values = {name: values[self.best_index] for name, values in self.draws.items()}
        # Subtract the Gaussian process's conditional mean; with white noise this is the plain residual.
        robust_data = inflate_outlier_errors(self.best_params, self.data)
        weighted_residual = apply_precision(self.best_params, robust_data, self.data["rv"] - mean)
        self.residual = compute_white_variance(self.best_params, robust_data) * weighted_residual
        self.error = np.sqrt(variance)
        self.label_suffix = " and activity" if {"gp_period", "activity"} & {*self.best_params} else ""

    def plot_time_series(self) -> Figure:
        """Plot the velocities and residuals against time."""
        figure = new_figure(10, 5.5)
        top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1))
        time = self.data["time"]
        origin = 1000 * (time.min() // 1000) if time.min() > 1e5 else 0
        cycle_count = np.ptp(time) / min(self.best_params.get("period", [np.inf]))
        grid = np.linspace(time.min(), time.max(), int(np.clip(200 * cycle_count, 2000, 100_000)))
        curve = compute_star_velocity(self.best_params, self.data | {"time": grid})
        for params in self.sampled_params if cycle_count < 30 else ():
            shift = (params["offset"] - self.best_params["offset"]).mean()
            sampled_curve = compute_star_velocity(params, self.data | {"time": grid}) + shift
            top.plot(
                grid - origin, sampled_curve, color="0.45", alpha=0.15, linewidth=0.5, zorder=0, scaley=False
            )
        top.plot(grid - origin, curve, color="0.45" if cycle_count < 200 else "0.85", linewidth=0.6, zorder=0)
        self._plot_measurements(
            top, time - origin, compute_star_velocity(self.best_params, self.data) + self.residual
        )
        self._plot_measurements(bottom, time - origin, self.residual)
        bottom.axhline(0, color="0.45", linewidth=0.6)
        top.set_ylabel(f"Velocity minus offset{self.label_suffix} (m/s)")
        bottom.set_ylabel("Residual (m/s)")
        bottom.set_xlabel((self.time_system or "Time") + (f" − {origin:.0f}" if origin else "") + " (d)")
        self._add_legend(figure, top)
        return figure

    def plot_phase_curves(self) -> Figure:
        """Plot each planet's velocities folded on its period."""
        figure = new_figure(8, 0.6 + 3 * self.planet_count)
        panels = figure.subplots(self.planet_count, squeeze=False, sharex=True)[:, 0]
        grid, epoch = np.linspace(-0.5, 0.5, 1500), self.data["epoch"]
        for i, axes in enumerate(panels):
            period, conjunction = self.best_params["period"][i], self.best_params["t_conj"][i]
            active_mask = np.arange(self.planet_count) == i
            for params in self.sampled_params:
                curve = compute_planet_velocity(params, active_mask, conjunction - epoch + grid * period)
                axes.plot(grid, curve, color="0.2", alpha=0.12, linewidth=0.7, zorder=3)
            planet_velocity = (
                compute_planet_velocity(self.best_params, active_mask, self.data["time"] - epoch)
                + self.residual
            )
            self._plot_measurements(
                axes, ((self.data["time"] - conjunction) / period + 0.5) % 1 - 0.5, planet_velocity
            )
            p, k, e = (np.median(self.draws[f"{name}[{i}]"]) for name in ("period", "k", "ecc"))
            axes.set_title(f"Planet {i}: P = {p:.6g} d, K = {k:.3g} m/s, e = {e:.2f}", fontsize=10)
            axes.set(ylabel="Velocity (m/s)", xlim=(-0.5, 0.5))
        panels[-1].set_xlabel("Phase from conjunction")
        self._add_legend(figure, panels[0])
        return figure

    def plot_periodograms(self) -> Figure:
        """Plot the data's periodogram, and again after subtracting each planet in order of decreasing K."""
        figure = new_figure(9, 1 + 1.8 * (self.planet_count + 1))
        panels = figure.subplots(self.planet_count + 1, squeeze=False, sharex=True)[:, 0]
        periods = self.best_params.get("period", [])
        order = np.argsort(-self.best_params.get("k", np.zeros(0)))
        min_period = min([2.5 * SHORTEST_PERIOD, *np.multiply(periods, 0.8)])
        max_period = 3 * np.ptp(self.data["time"])
        for removed_count, axes in enumerate(panels):
            removed = order[:removed_count]
            residuals = WeightedResiduals.from_params(
                self.best_params, self.data | {"active": np.isin(range(self.planet_count), removed)}
            )
            frequency, delta_chi_square = residuals.compute_periodogram(
                1 / max([max_period, 1, *np.multiply(periods, 1.5)]), 1 / min_period
            )
            axes.plot(1 / frequency, delta_chi_square / residuals.chi_square, color=COLOURS[0], linewidth=0.6)
            for i in order[removed_count : removed_count + 1]:
                axes.axvline(periods[i], color=COLOURS[1], alpha=0.35, linewidth=4, zorder=0)
            title_suffix = f", minus planet {', '.join(map(str, removed))}" if removed_count else ""
            axes.set_title(f"Data{title_suffix}", fontsize=10, loc="left")
            axes.set(xscale="log", ylim=(0, None), xmargin=0)
        panels[-1].set_xlabel("Period (d)")
        figure.supylabel("Fraction of χ² explained by a sinusoid", fontsize=10)
        return figure

    def _get_draw(self, index: int) -> Params:
        return by_base({name: values[index] for name, values in self.draws.items()}, np.array)

    def _plot_measurements(self, axes: Any, x: np.ndarray, y: np.ndarray) -> None:
        for j, (label, mask) in enumerate(zip(self.instruments, self.data["instrument"].T > 0, strict=True)):
            style = {"fmt": _MARKERS[j % len(_MARKERS)], "color": COLOURS[j % len(COLOURS)], "markersize": 3}
            axes.errorbar(x[mask], y[mask], self.error[mask], elinewidth=0.5, label=literal(label), **style)

    def _add_legend(self, figure: Figure, axes: Any) -> None:
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=4, frameon=False)
