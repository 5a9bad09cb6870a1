"""The profile with its credible band, the stars before and after shrinkage, and slices of a map."""

from typing import Any

import numpy as np

from astroinfer.sdk import COLOURS, Run, SkyMap, corner_plot, new_figure, pixel_of
from astroinfer_extinction.model.priors import NUISANCE_PREFIXES
from astroinfer_extinction.model.stars import Stars, modulus_to_pc

_MAX_PLOTTED_STARS, _SHRINKAGE_STAR_COUNT, _SLICE_COUNT, _IMAGE_SIZE = 1500, 80, 4, 300
_EBV_LABEL = "E(B−V) (mag)"


def create_figures(run: Run) -> dict[str, Any]:
    """Plot a sightline or a map.

    Parameters
    ----------
    run
        A finished extinction fit.

    Returns
    -------
    dict[str, Any]
        Figures by name.
    """
    if "map" in run.details:
        return {"map": plot_map_slices(SkyMap.read(run))}
    stars = Stars.from_columns(run.data.columns)
    names = [
        name
        for name, quantity in run.quantities.items()
        if isinstance(quantity.prior, str) and not name.startswith(NUISANCE_PREFIXES)
    ]
    figures = {"profile": plot_profile(run, stars), "shrinkage": plot_shrinkage(run, stars)}
    return figures | ({"corner": corner_plot(run, names)} if names else {})


def plot_profile(run: Run, stars: Stars) -> Any:
    """Plot the measurements with the profile's bands, above each cloud's distance posterior.

    Parameters
    ----------
    run
        A finished extinction fit.
    stars
        The measurements.

    Returns
    -------
    matplotlib.figure.Figure
        The figure.
    """
    assert run.objects
    cloud_names = [
        name for name, values in run.draws.items() if name.startswith("cloud_distance[") and np.ptp(values)
    ]
    figure = new_figure(8, 5.5 if cloud_names else 4.5)
    axes, *cloud_panels = figure.subplots(
        1 + bool(cloud_names), sharex=True, squeeze=False, height_ratios=[4, 1][: 1 + bool(cloud_names)]
    )[:, 0]
    plotted_indices = np.arange(len(stars))[:: -(-len(stars) // _MAX_PLOTTED_STARS)]
    plotted_stars, is_outlier = stars[plotted_indices], run.objects.columns["flag"][plotted_indices] != ""
    near, distance, far = (
        modulus_to_pc(plotted_stars.estimate_modulus(sigma_offset)) for sigma_offset in (-1, 0, 1)
    )
    if len(plotted_stars) <= 400:
        axes.errorbar(
            distance,
            plotted_stars.ebv,
            plotted_stars.ebv_error,
            np.abs([distance - near, far - distance]),
            "none",
            ecolor="0.85",
            lw=0.6,
            zorder=0,
        )
    label = "stars" if len(plotted_stars) == len(stars) else f"{len(plotted_stars):,} of {len(stars):,} stars"
    axes.plot(
        distance[~is_outlier], plotted_stars.ebv[~is_outlier], ".", color="0.45", ms=3, label=label, zorder=1
    )
    if is_outlier.any():
        axes.plot(
            distance[is_outlier], plotted_stars.ebv[is_outlier], "x", color=COLOURS[1], ms=5, label="outliers"
        )
    band = _draw_band(axes, run)
    low, high = np.quantile(plotted_stars.ebv, [0.01, 0.99])
    high = max(high, np.interp(band["reliable"][1], band["distance"], band["q84"]))
    axes.set_ylim(min(low, 0) - 0.1 * (high - low), high + 0.25 * (high - low))
    axes.legend(frameon=False, loc="upper left", ncols=2)
    for panel in cloud_panels:
        for i, name in enumerate(cloud_names):
            bins = np.geomspace(band["distance"][0], band["distance"][-1], 240)
            counts = np.histogram(run.draws[name], bins)[0]
            panel.stairs(counts / counts.max(), bins, fill=True, color=COLOURS[i], alpha=0.7)
        panel.set(ylabel="clouds", yticks=[])
    _format_distance_axis((cloud_panels or [axes])[0], band)
    return figure


def plot_shrinkage(run: Run, stars: Stars) -> Any:
    """Plot the stars' measurements beside the posteriors of their true values.

    Parameters
    ----------
    run
        A finished extinction fit.
    stars
        The measurements.

    Returns
    -------
    matplotlib.figure.Figure
        The figure.
    """
    assert run.objects
    table, figure = run.objects.columns, new_figure(10, 4.2)
    left, right = figure.subplots(1, 2, sharey=True)
    inlier_indices = np.flatnonzero(table["flag"] == "")
    plotted_indices = inlier_indices[:: max(1, -(-len(inlier_indices) // _SHRINKAGE_STAR_COUNT))]
    plotted_stars = stars[plotted_indices]
    measured = (
        [modulus_to_pc(plotted_stars.estimate_modulus(k)) for k in (-1, 0, 1)],
        [plotted_stars.ebv + k * plotted_stars.ebv_error for k in (-1, 0, 1)],
    )
    posterior = [
        [table[f"{name}_true_{q}"][plotted_indices] for q in ("q16", "median", "q84")]
        for name in ("distance", "ebv")
    ]
    for axes, (x, y), title in ((left, measured, "each star alone"), (right, posterior, "among the others")):
        band = _draw_band(axes, run)
        errors = np.abs(np.diff(y, axis=0)), np.abs(np.diff(x, axis=0))
        axes.errorbar(x[1], y[1], *errors, "o", color="0.2", ecolor="0.65", ms=3, lw=0.7)
        axes.set_title(f"{len(plotted_indices)} stars: {title}" if axes is left else title)
        _format_distance_axis(axes, band)
    if len(plotted_indices):
        low, high = np.quantile(measured[1], [0.01, 0.99])
        left.set_ylim(low - 0.1 * (high - low), high + 0.1 * (high - low))
    right.set_ylabel("")
    return figure


def _draw_band(axes: Any, run: Run) -> dict[str, Any]:
    """Draw the profile's median and credible bands, and return their table."""
    band = run.details["profile"]
    for low, high in (("q2.5", "q97.5"), ("q16", "q84")):
        axes.fill_between(
            band["distance"], band[low], band[high], color=COLOURS[0], alpha=0.25, lw=0, zorder=2
        )
    axes.plot(
        band["distance"],
        band["median"],
        color=COLOURS[0],
        label="profile, 68% and 95%; grey where stars are few",
        zorder=3,
    )
    for limits in ((1e-3, band["reliable"][0]), (band["reliable"][1], 1e9)):
        axes.axvspan(*limits, color="0.95", zorder=-1)
    axes.set_ylabel(_EBV_LABEL)
    return band


def _format_distance_axis(axes: Any, band: dict[str, Any]) -> None:
    """Set a logarithmic distance axis about the reliable range."""
    from matplotlib.ticker import LogLocator, NullFormatter

    near, far = band["reliable"]
    limits = max(band["distance"][0], near / 2.5), min(band["distance"][-1], 3 * far)
    axes.set(xscale="log", xlim=limits, xlabel="Distance (pc)")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    axes.xaxis.set_major_formatter("{x:g}")


def plot_map_slices(sky_map: SkyMap) -> Any:
    """Plot the reddening and its error at several distances. Unreliable pixels are grey.

    Parameters
    ----------
    sky_map
        The fitted map.

    Returns
    -------
    matplotlib.figure.Figure
        The figure.
    """
    table, pixel_size = sky_map.sightlines, np.degrees(np.sqrt(np.pi / 3) / sky_map.nside)
    central_lon = np.angle(np.exp(1j * np.radians(table["l"])).mean(), deg=True) % 360
    unwrapped_lon = central_lon + (table["l"] - central_lon + 180) % 360 - 180
    cos_lat = max(np.cos(np.radians(np.median(table["b"]))), 0.1)
    lon = np.linspace(
        unwrapped_lon.min() - pixel_size / cos_lat, unwrapped_lon.max() + pixel_size / cos_lat, _IMAGE_SIZE
    )
    lat = np.linspace(table["b"].min() - pixel_size, table["b"].max() + pixel_size, _IMAGE_SIZE).clip(-90, 90)
    image_pixels = pixel_of(sky_map.nside, *np.meshgrid(lon, lat))
    row = np.minimum(np.searchsorted(table["healpix"], image_pixels), len(unwrapped_lon) - 1)
    distances = np.geomspace(np.median(table["near"]), np.median(table["far"]), _SLICE_COUNT + 2)[1:-1]
    percentiles, flags = sky_map.query_gal(
        table["l"], table["b"], distances[:, None] / 1000, "percentile", [16, 50, 84], True
    )
    figure = new_figure(12, 5.6)
    panels = figure.subplots(2, _SLICE_COUNT, sharex=True, sharey=True)
    layers = (
        (percentiles[..., 1], _EBV_LABEL, "cividis"),
        (np.ptp(percentiles, axis=-1) / 2, "its error (mag)", "Purples"),
    )
    for panel_row, (values, label, colour_map) in zip(panels, layers, strict=True):
        for axes, layer, flag in zip(panel_row, values, flags, strict=True):
            is_reliable = (table["healpix"][row] == image_pixels) & (
                flag["reliable_dist"] & flag["converged"]
            )[row]
            image = axes.pcolormesh(
                lon,
                lat,
                np.where(is_reliable, layer[row], np.nan),
                cmap=colour_map,
                vmin=0,
                vmax=values.max(),
                rasterized=True,
            )
            axes.set(xlim=lon[[-1, 0]], facecolor="0.85", aspect=1 / cos_lat)
        panel_row[0].set_ylabel("b (deg)")
        figure.colorbar(image, ax=panel_row, label=label, shrink=0.85)
    for top, bottom, distance in zip(*panels, distances, strict=True):
        top.set_title(f"to {distance:.0f} pc")
        bottom.set_xlabel("l (deg)")
    return figure
