"""The footprint, counts, profile and residuals, each compared with a large mock of the fitted halo."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from astroinfer.sdk import COLOURS, Problem, Run, kpc_of, new_figure, sky_angles, unit_vectors
from astroinfer_halo.model.likelihood import subsample_quadrature
from astroinfer_halo.model.sky_regions import FRAMES
from astroinfer_halo.simulation import SurveySimulator

_DRAW_COUNT, _MAX_PLOTTED_STARS = 200, 20_000
_AXIS_LABELS = {
    "icrs": ("Right ascension", "Declination"),
    "galactic": ("Galactic longitude", "Galactic latitude"),
}


@dataclass(frozen=True)
class _PlotData:
    """The stars and the mock as (directions, observed distances), and draws with the best fit first."""

    simulator: SurveySimulator
    stars: tuple[np.ndarray, np.ndarray]
    mock: tuple[np.ndarray, np.ndarray]
    draws: list[dict[str, float]]
    frame: str

    @property
    def mock_weight(self) -> float:
        """The number of real stars that each mock star represents."""
        return len(self.stars[1]) / len(self.mock[1])

    def to_angles(self, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return longitude and latitude in the survey's frame, wrapped at the footprint's widest gap."""
        lon, lat = sky_angles(directions @ FRAMES[self.frame])
        mock_lon = np.sort(sky_angles(self.mock[0][:5000] @ FRAMES[self.frame])[0])
        gaps = np.diff(mock_lon, append=mock_lon[0] + 360)
        wrap_lon = mock_lon[gaps.argmax()] + gaps.max() / 2 if gaps.max() > 10 else 180
        return (lon - wrap_lon) % 360 + wrap_lon - 360 * (wrap_lon >= 90), lat


def create_figures(problem: Problem, run: Run) -> Mapping[str, Any]:
    """Plot a fit against a mock catalogue of its best draw.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.
    run
        A finished halo fit.

    Returns
    -------
    Mapping[str, Any]
        Figures by name.
    """
    simulator = SurveySimulator.from_problem(problem)
    columns = problem.data.columns
    rng = np.random.default_rng(0)
    draws = run.mode_draws()
    draw_indices = [run.likeliest, *rng.integers(np.sum(run.stats["mode"] == 0), size=_DRAW_COUNT)]
    selected_draws = [{name: float(values[i]) for name, values in draws.items()} for i in draw_indices]
    rows = rng.integers(len(run.data), size=int(np.clip(30 * len(run.data), 5e4, 1e6)))
    mock = simulator.sample_like(selected_draws[0], columns["distmod_error"], rows, rng)
    first_field = problem.options["fields"][0]
    frame = next(
        (first_field[key]["frame"] for key in ("box", "cone", "stream") if key in first_field), "galactic"
    )
    stars = unit_vectors(columns["l"], columns["b"]), kpc_of(columns["distmod"])
    plot_data = _PlotData(simulator, stars, (mock.directions, mock.observed_distances), selected_draws, frame)
    return {
        "footprint": _plot_footprint(plot_data),
        "counts": _plot_counts(plot_data),
        "profile": _plot_profile(plot_data, problem),
        "residuals": _plot_residuals(plot_data),
    }


def _plot_footprint(plot_data: _PlotData) -> Any:
    """Plot the stars over the footprint, in a Mollweide projection."""
    figure = new_figure(8, 4.4)
    axes = figure.add_subplot(projection="mollweide")
    lon, lat = np.meshgrid(np.linspace(-180, 180, 721), np.linspace(-90, 90, 361))
    completeness = (
        plot_data.simulator.survey.compute_sky_completeness(unit_vectors(-lon, lat).reshape(-1, 3))
        .max(axis=0)
        .reshape(lon.shape)
    )
    axes.contourf(
        np.radians(lon),
        np.radians(lat),
        completeness,
        np.linspace(1e-6, 1.001, 11),
        cmap="Greys",
        vmin=-0.5,
        vmax=4,
    )
    plotted_indices = np.random.default_rng(0).permutation(len(plot_data.stars[1]))[:_MAX_PLOTTED_STARS]
    lon, lat = sky_angles(plot_data.stars[0][plotted_indices])
    marker_size = np.clip(3000 / len(plotted_indices), 0.3, 14)
    markers = axes.scatter(
        np.radians((180 - lon) % 360 - 180),
        np.radians(lat),
        s=marker_size,
        c=plot_data.stars[1][plotted_indices],
        norm="log",
        linewidths=0,
    )
    ticks = np.arange(-120, 121, 60)
    axes.set_xticks(np.radians(ticks), [f"{-tick % 360}°" for tick in ticks])
    axes.set(xlabel="Galactic longitude", ylabel="Galactic latitude")
    axes.set_title(f"The footprint, in grey, with {len(plotted_indices):,} of its stars", fontsize=10, pad=14)
    axes.grid(alpha=0.3)
    colour_bar = figure.colorbar(markers, label="Distance (kpc)", shrink=0.7)
    _format_log_axis(colour_bar.ax.yaxis)
    return figure


def _plot_counts(plot_data: _PlotData) -> Any:
    """Plot observed and expected counts in distance and latitude."""
    figure, bin_count = new_figure(10, 3.8), _choose_bin_count(plot_data)
    distances = plot_data.stars[1], plot_data.mock[1]
    latitudes = [sky_angles(sample[0])[1] for sample in (plot_data.stars, plot_data.mock)]
    panels: Any = (
        (
            *distances,
            np.geomspace(*_compute_range(*distances), bin_count + 1),
            "Distance from the Sun (kpc)",
            "log",
        ),
        (
            *latitudes,
            np.linspace(*_compute_range(*latitudes), bin_count + 1),
            "Galactic latitude (deg)",
            "linear",
        ),
    )
    for axes, (observed, mock, edges, label, scale) in zip(figure.subplots(1, 2), panels, strict=True):
        counts = np.histogram(observed, edges)[0]
        expected = np.histogram(mock, edges)[0] * plot_data.mock_weight
        count_sd = np.sqrt(expected * (1 + plot_data.mock_weight))
        band_style = {"color": COLOURS[5], "alpha": 0.4, "fill": True, "label": "its Poisson scatter"}
        axes.stairs(expected, edges, baseline=None, color=COLOURS[0], label="best fit")
        axes.stairs(expected + count_sd, edges, baseline=(expected - count_sd).clip(0), **band_style)
        axes.plot((edges[1:] + edges[:-1]) / 2, counts, "ko", markersize=4, label="observed")
        axes.set(xlabel=label, ylabel="Stars in each bin", xscale=scale, ylim=(0, None))
    _format_log_axis(figure.axes[0].xaxis)
    figure.axes[0].legend(frameon=False)
    return figure


def _plot_profile(plot_data: _PlotData, problem: Problem) -> Any:
    """Plot the fitted radial profile with the selection-corrected counts."""
    simulator, best_draw = plot_data.simulator, plot_data.draws[0]
    to_galactocentric = simulator.survey.frame.to_galactocentric
    density_law = simulator.density_law
    star_count = len(plot_data.stars[1])
    points, weights = subsample_quadrature(problem, best_draw, 4000)

    def compute_density(params: dict[str, float], radii: np.ndarray) -> np.ndarray:
        integral = np.exp(density_law.log_density(params, simulator.scales, points)) @ weights
        halo_count = star_count * (1 - params.get("contamination", 0.0))
        return halo_count / integral * np.exp(density_law.log_profile(params, simulator.scales, radii**2))

    observed, mock = (
        np.sqrt(density_law.compute_squared_radius(best_draw, to_galactocentric(*sample)))
        for sample in (plot_data.stars, plot_data.mock)
    )
    edges = np.geomspace(*_compute_range(observed, mock), _choose_bin_count(plot_data) + 1)
    grid, bin_centres = np.geomspace(edges[0], edges[-1], 200), np.sqrt(edges[1:] * edges[:-1])
    normalisations = np.random.default_rng(0).gamma(star_count, 1 / star_count, (len(plot_data.draws), 1))
    band = np.percentile(
        normalisations * [compute_density(draw, grid) for draw in plot_data.draws],
        [2.5, 16, 50, 84, 97.5],
        axis=0,
    )
    counts, expected = np.histogram(observed, edges)[0], np.histogram(mock, edges)[0] * plot_data.mock_weight
    is_populated = (counts > 0) & (expected > 0)
    density_per_star = compute_density(best_draw, bin_centres[is_populated]) / expected[is_populated]
    figure = new_figure(6, 4.4)
    axes = figure.subplots()
    for i in (0, 1):
        axes.fill_between(grid, band[i], band[4 - i], color=COLOURS[5], alpha=0.35, linewidth=0)
    axes.plot(grid, band[2], color=COLOURS[0], label="fit, with 68% and 95%")
    style: Any = {
        "fmt": "ko",
        "markersize": 4,
        "elinewidth": 0.8,
        "label": "counts, corrected for the selection",
    }
    axes.errorbar(
        bin_centres[is_populated],
        density_per_star * counts[is_populated],
        density_per_star * np.sqrt(counts[is_populated]),
        **style,
    )
    axes.set(xscale="log", yscale="log", xlabel="r, along the long axis (kpc)", ylabel="Stars per kpc³")
    _format_log_axis(axes.xaxis)
    axes.legend(frameon=False)
    return figure


def _plot_residuals(plot_data: _PlotData) -> Any:
    """Plot the signed root of the Poisson deviance, which is nearly normal even for small counts."""
    figure, cell_count = new_figure(9, 6.4), np.clip(len(plot_data.stars[1]) / 8, 12, 2000)
    observed, mock = (
        (*plot_data.to_angles(directions), distances)
        for directions, distances in (plot_data.stars, plot_data.mock)
    )
    lon, lat, distance = (_compute_range(*pair) for pair in zip(observed, mock, strict=True))
    sky_bin_count = int(np.clip(np.sqrt(cell_count * np.ptp(lon) / np.ptp(lat)), 2, min(cell_count / 2, 90)))
    distance_panel_bin_count = int(np.sqrt(2 * cell_count))
    panels = (
        (
            1,
            np.linspace(*lon, sky_bin_count + 1),
            np.linspace(*lat, max(int(cell_count / sky_bin_count), 2) + 1),
        ),
        (
            2,
            np.linspace(*lon, distance_panel_bin_count + 1),
            np.geomspace(*distance, distance_panel_bin_count // 2 + 2),
        ),
    )
    for axes, (axis_index, *edges) in zip(figure.subplots(2, 1, sharex=True), panels, strict=True):
        counts, mock_counts = (
            np.histogram2d(sample[0], sample[axis_index], edges)[0] for sample in (observed, mock)
        )
        expected = np.where(
            mock_counts + counts > 0, np.maximum(mock_counts, 0.5) * plot_data.mock_weight, np.nan
        )
        deviance = 2 * (counts * np.log(np.maximum(counts, 1e-300) / expected) - counts + expected)
        score = np.sign(counts - expected) * np.sqrt(deviance.clip(0) / (1 + plot_data.mock_weight))
        mesh = axes.pcolormesh(*edges, score.T, cmap="RdBu_r", vmin=-5, vmax=5)
        axes.set_facecolor("0.8")
    top, bottom = figure.axes
    top.set(ylabel=f"{_AXIS_LABELS[plot_data.frame][1]} (deg)", xlim=lon[::-1])
    bottom.set(
        xlabel=f"{_AXIS_LABELS[plot_data.frame][0]} (deg)", ylabel="Distance from the Sun (kpc)", yscale="log"
    )
    _format_log_axis(bottom.yaxis)
    figure.colorbar(
        mesh, ax=[top, bottom], label="Observed minus fitted (standard deviations)", extend="both"
    )
    return figure


def _choose_bin_count(plot_data: _PlotData) -> int:
    """Return the number of histogram bins for the catalogue's size."""
    return int(np.clip(np.sqrt(len(plot_data.stars[1])), 6, 40))


def _compute_range(observed: np.ndarray, mock: np.ndarray) -> tuple[float, float]:
    """Return limits that cover `observed` and the central 99.8% of `mock`."""
    return min(observed.min(), np.quantile(mock, 1e-3)), max(observed.max(), np.quantile(mock, 1 - 1e-3))


def _format_log_axis(axis: Any) -> None:
    """Label a logarithmic axis with plain numbers."""
    from matplotlib.ticker import LogLocator, NullFormatter

    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())
