"""A cluster's sequences of single members, binaries and blue stragglers, as linear segments.

The functions take NumPy or JAX arrays. Channels are on the first axis.
"""

import math
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from astroinfer.sdk import Data, Params
from astroinfer_isochrone.model.bands import R_V
from astroinfer_isochrone.model.binaries import combine_binary
from astroinfer_isochrone.model.grid import Grid, apply_extinction, compute_extinction_curvature
from astroinfer_isochrone.model.interpolation import get_namespace
from astroinfer_isochrone.model.priors import kroupa_cdf

TEFF_KNOTS = (3.62, 3.68, 3.74, 3.81, 3.90, 4.10)
"""The values of log Teff at which the model temperatures are shifted by ``teff_shift[i]``."""
SEGMENT_NODES = np.r_[0:120:3, 120:240:4, 240:296:7, 296, 322:398:6, 398, 415, 432]
"""The phase nodes of the grid at which segments end."""
MASS_RATIOS, MASS_RATIO_WEIGHTS = (0.58, 0.77, 0.93), (0.24, 0.17, 0.14)
"""Mass ratios are uniform. Below 0.45, a companion adds negligible flux."""
BINARY_SEGMENT_COUNT = 66
"""The segments up to the end of the main sequence. A giant outshines any companion."""
STRAGGLER_AGE_OFFSETS = (0.35, 0.8)
"""Blue stragglers follow isochrones that are younger by these offsets, in dex."""
KERNEL_WIDTH = 0.25
"""The width in magnitudes over which luminosity functions are compared."""
_NODE_COUNT, _BINARY_NODES = len(SEGMENT_NODES), np.arange(0, BINARY_SEGMENT_COUNT + 1, 2)
_DWARF_NODES = slice(26, BINARY_SEGMENT_COUNT + 1)


def _list_segments() -> tuple[np.ndarray, ...]:
    """Return each segment's first and last point, class, and weight among the mass ratios.

    The points are the nodes of the three isochrones, followed by `_BINARY_NODES` for each mass ratio.
    """
    curves = [(np.arange(_NODE_COUNT), 0, 0.0)]
    for i, weight in enumerate(MASS_RATIO_WEIGHTS):
        curves.append((3 * _NODE_COUNT + i * len(_BINARY_NODES) + np.arange(len(_BINARY_NODES)), 1, weight))
    curves += [(i * _NODE_COUNT + np.arange(_NODE_COUNT)[_DWARF_NODES][::4], 2, 0.0) for i in (1, 2)]
    rows = [(a, b, kind, weight) for points, kind, weight in curves for a, b in pairwise(points)]
    return tuple(np.array(column) for column in zip(*rows, strict=True))


_FIRST_POINTS, _LAST_POINTS, _CLASSES, _RATIO_WEIGHTS = _list_segments()
SEGMENT_COUNT = len(_CLASSES)


class Isochrones(NamedTuple):
    """The members' isochrone and the stragglers', as observed.

    Attributes
    ----------
    channels, reddening
        The observables, and their derivatives with respect to E(B-V); shape (channels, 3, nodes).
    mass, log_teff
        Shape (3, nodes). The mass is the initial one, in Msun.
    """

    channels: Any
    reddening: Any
    mass: Any
    log_teff: Any


class Segments(NamedTuple):
    """Linear segments of the sequences of single members, binaries and stragglers.

    Attributes
    ----------
    midpoint, half_length
        The channels at the midpoint, and half their change along the segment, shape (channels, segments).
    mass
        The same two quantities for the mass, shape (2, segments).
    weights
        Each segment's fraction of the single members, binaries and stragglers, shape (segments, 3).
    reddening
        The typical derivative of each channel with respect to E(B-V).
    """

    midpoint: Any
    half_length: Any
    mass: Any
    weights: Any
    reddening: Any


@lru_cache(maxsize=2)
def build_segment_table(grid: Grid, channels: tuple[str, ...]) -> np.ndarray:
    """Tabulate the rows of `Grid.get_channel`, then log Teff and mass; shape (feh, age, columns, nodes)."""
    thinned = grid.select_phases(SEGMENT_NODES)
    columns = [thinned.get_channel(name)[i] for i in range(4) for name in channels]
    return np.stack([*columns, thinned.columns["log_teff"], thinned.columns["mass"]], axis=2)


def interpolate_ramps(x: Any, nodes: Any, values: Any) -> Any:
    """Interpolate the last axis of `values` linearly at `x`, as a sum of ramps, which compiles quickly."""
    xp, steps = get_namespace(x, nodes), nodes[1:] - nodes[:-1] + 1e-13
    ramps = xp.minimum(xp.maximum((x - nodes[:-1, None]) / steps[:, None], 0), 1)
    return values[..., :1] + (values[..., 1:] - values[..., :-1]) @ ramps


def compute_isochrones(params: Params, data: Data) -> Isochrones:
    """Compute the isochrones for the cluster's `params`, given the result of `build_constants`."""
    xp, table = get_namespace(data["table"], params["ebv"]), data["table"]
    ages = params["log_age"] + params["age_shift"] - np.array([0, *STRAGGLER_AGE_OFFSETS])
    axes = []
    for x, nodes in ((params["feh"] + np.zeros(1), data["feh_nodes"]), (ages, data["age_nodes"])):
        index = interpolate_ramps(x, nodes, np.arange(len(nodes), dtype=float))
        corners = xp.minimum(index.astype(int), len(nodes) - 2) + np.array([[0], [1]])
        axes.append((corners, xp.asarray([corners[1] - index, index - corners[0]])))
    (feh_corners, feh_weights), (age_corners, age_weights) = axes
    flat_index = feh_corners[:, None] * table.shape[1] + age_corners
    corners = table.reshape(-1, *table.shape[2:]).take(flat_index.reshape(4, 3), axis=0, mode="clip")
    rows = (corners * (feh_weights[:, None] * age_weights).reshape(4, 3, 1, 1)).sum(axis=0).transpose(1, 0, 2)
    (value, k1, k2, slope), log_teff = rows[:-2].reshape(4, -1, *rows.shape[1:]), rows[-2]
    shift = interpolate_ramps(log_teff.ravel(), np.array(TEFF_KNOTS), params["teff_shift"]).reshape(
        log_teff.shape
    )
    av = R_V * (params["ebv"] + params.get("ebv_shift", 0.0))
    modulus = 5 * xp.log10(params["distance"]) - 5 + params["luminosity_shift"]
    offsets = (modulus * data["is_magnitude"] + params["offset"])[:, None, None]
    reddening = R_V * (k1 + k2 * 2 * compute_extinction_curvature(av))
    return Isochrones(
        apply_extinction(value + shift * slope, k1, k2, av) + offsets, reddening, rows[-1], log_teff
    )


def add_companions(primary: Any, companion_mass: Any, isochrones: Isochrones, data: Data) -> Any:
    """Add the light of members of `companion_mass`, which is 0 for none, to the channels `primary`."""
    secondary = interpolate_ramps(companion_mass, isochrones.mass[0], isochrones.channels[:, 0])
    flux_ratio = get_namespace(secondary).exp(0.4 * math.log(10) * data["reference"] @ (primary - secondary))
    return combine_binary(
        primary, secondary, flux_ratio * (companion_mass > 0), data["is_magnitude"], data["is_colour"]
    )


def build_segments(params: Params, data: Data) -> Segments:
    """Build the segments for `params`, weighted to match the table's luminosity function."""
    isochrones, nodes = compute_isochrones(params, data), np.tile(_BINARY_NODES, len(MASS_RATIOS))
    xp, channel_count = get_namespace(isochrones.mass), len(isochrones.channels)
    singles = xp.concatenate([isochrones.channels, isochrones.mass[None]]).reshape(channel_count + 1, -1)
    primaries, ratios = singles.take(nodes, axis=1, mode="clip"), np.repeat(MASS_RATIOS, len(_BINARY_NODES))
    pairs = add_companions(primaries[:-1], ratios * primaries[-1], isochrones, data)
    points = xp.concatenate([singles, xp.concatenate([pairs, primaries[-1:]])], axis=1)
    first, last = (points.take(index, axis=1, mode="clip") for index in (_FIRST_POINTS, _LAST_POINTS))
    midpoint, half_length = (last + first) / 2, (last - first) / 2

    has_binaries = np.arange(SEGMENT_COUNT) < BINARY_SEGMENT_COUNT
    fractions = (_CLASSES == 0) + params["binary_fraction"] * (
        _RATIO_WEIGHTS - sum(MASS_RATIO_WEIGHTS) * has_binaries
    )
    above_turn_off = (1 + xp.tanh((last[-1] / isochrones.mass[0, BINARY_SEGMENT_COUNT] - 1) / 0.1)) / 2
    star_count = kroupa_cdf(last[-1]) - kroupa_cdf(first[-1])
    inverse_sd = 1 / xp.sqrt(KERNEL_WIDTH**2 + (data["reference"] @ half_length[:-1]) ** 2)
    residuals = (data["magnitudes"][:, None] - data["reference"] @ midpoint[:-1]) * inverse_sd
    kernel, histogram = xp.exp(-(residuals**2) / 2) * inverse_sd, data["magnitude_histogram"]
    members, stragglers = (
        star_count * fractions,
        star_count * above_turn_off * (_CLASSES == 2) * (histogram @ kernel),
    )
    weights = members * ((histogram / (kernel @ members + 1e-10)) @ kernel) + stragglers / (
        stragglers.sum() + 1e-10
    )
    return Segments(
        midpoint[:-1],
        half_length[:-1],
        xp.asarray([midpoint[-1], half_length[-1]]),
        weights[:, None] * (_CLASSES[:, None] == np.arange(3)),
        isochrones.reddening[:, 0, _DWARF_NODES].mean(axis=1),
    )
