"""Selection functions with GaiaUnlimited's interface, ``query(coords, ...)``, reduced to a few curves.

Queries can be slow, so a function is tabulated once over the field. Its pixels are then clustered by the
shape of their completeness in magnitude and colour, and each keeps its own amplitude.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from astroinfer.sdk import InputError, sky_angles
from astroinfer_halo.model.photometry import BRIGHTEST_MAGNITUDE, PhotometricSelection
from astroinfer_halo.model.sky_regions import FRAMES, MAX_ORDER, CompletenessMap

_MAGNITUDE_FACTORS = ("g", "phot_g_mean_mag_", "phot_g_mean_mag")
_COLOUR_FACTORS = ("c", "g_rp_", "bp_rp_", "g_rp", "bp_rp")
_DEFAULT_LIMITS, _MAGNITUDE_STEP = (3.0, 22.0), 0.2
_COLOURS = np.arange(-0.45, 3, 0.1)
_MIN_PIXEL_COUNT, _SAMPLE_COUNT, _CLUSTER_COUNT = 1000, 100_000, 8


def get_factors(function: Any) -> list[str]:
    """Return the keywords that ``function.query`` needs; empty if it takes only the G magnitude."""
    names: Any = (
        function.hds[-1]["logitp"].dims if hasattr(function, "hds") else getattr(function, "factors", ())
    )
    factors = sorted(str(name) for name in names if name != "ipix")
    unknown_factors = set(factors) - {*_MAGNITUDE_FACTORS, *_COLOUR_FACTORS}
    if unknown_factors or len(set(factors) & set(_COLOUR_FACTORS)) > 1:
        raise InputError(
            f"The selection function depends on {', '.join(factors)}, but may depend only on the position, "
            "the G magnitude and one colour."
        )
    return factors


def query_completeness(
    functions: Sequence[Any], directions: np.ndarray, magnitudes: np.ndarray, colours: np.ndarray
) -> np.ndarray:
    """Evaluate the product of selection functions. NaN, which marks a bin with no sources, counts as 0.

    Parameters
    ----------
    functions
        Objects with a ``query`` method.
    directions
        Galactic unit vectors, shape (n, 3).
    magnitudes, colours
        In mag, shape (n,).

    Returns
    -------
    np.ndarray
        Probabilities, shape (n,).
    """
    from astropy.coordinates import SkyCoord

    coordinates = SkyCoord(*sky_angles(directions @ FRAMES["icrs"]), unit="deg")
    product = np.ones(len(directions))
    for function in functions:
        name = type(function).__name__
        keywords = {key: colours if key in _COLOUR_FACTORS else magnitudes for key in get_factors(function)}
        try:
            result = function.query(coordinates, *([] if keywords else [magnitudes]), **keywords)
            values = np.broadcast_to(np.asarray(result, dtype=float), product.shape)
        except Exception as error:  # user code may raise anything
            raise InputError(
                f"{name}.query must return one probability for each position: {error!r}"
            ) from error
        for value in values[(values < 0) | (values > 1 + 1e-9)][:1]:
            raise InputError(f"{name}.query gives {value:g}, but must give a probability, from 0 to 1.")
        product *= np.nan_to_num(values)
    return product


def tabulate_completeness(
    functions: Sequence[Any], region: Any, limits: PhotometricSelection | None
) -> list[tuple[CompletenessMap, PhotometricSelection]]:
    """Approximate a product of selection functions over a region.

    Parameters
    ----------
    functions
        Objects with a ``query`` method.
    region
        A `SphericalBox` or `CompletenessMap`.
    limits
        The field's limits in magnitude and colour, if any.

    Returns
    -------
    list of tuple
        For each cluster of pixels, their amplitudes and their common completeness.
    """
    from astropy import units as u
    from astropy_healpix import lonlat_to_healpix

    limits = limits or PhotometricSelection()
    bright = (
        limits.bright if limits.bright > BRIGHTEST_MAGNITUDE else min(_DEFAULT_LIMITS[0], limits.faint - 1)
    )
    faint = limits.faint if math.isfinite(limits.faint) else _DEFAULT_LIMITS[1]
    magnitudes = np.linspace(bright, faint, 1 + math.ceil((faint - bright) / _MAGNITUDE_STEP))
    has_colour = any(set(get_factors(function)) & set(_COLOUR_FACTORS) for function in functions)
    colours = _COLOURS if has_colour else np.zeros(1)
    order = max(math.ceil(math.log(_MIN_PIXEL_COUNT * np.pi / 3 / region.area, 4)), 0)
    directions = region.sample(np.random.default_rng(0), _SAMPLE_COUNT)
    lon, lat = sky_angles(directions @ FRAMES["icrs"])
    pixels, first_rows = np.unique(
        lonlat_to_healpix(lon * u.deg, lat * u.deg, 2**order, order="nested"), return_index=True
    )
    grid_directions = np.repeat(directions[first_rows], len(magnitudes), axis=0)
    grid_magnitudes = np.tile(magnitudes, len(pixels))
    curves = np.hstack(
        [
            query_completeness(
                functions, grid_directions, grid_magnitudes, np.full(len(grid_magnitudes), colour)
            ).reshape(len(pixels), -1)
            for colour in colours
        ]
    )
    is_covered = curves.any(axis=1)
    if not is_covered.any():
        raise InputError("The selection function is zero over the whole field. Check the field's limits.")
    pixels, curves = pixels[is_covered], curves[is_covered]
    amplitudes = curves.mean(axis=1)
    labels, size = _cluster_curves(curves / amplitudes[:, None], amplitudes), 4 ** (MAX_ORDER - order)
    colour_edges = (-math.inf, *((colours[1:] + colours[:-1]) / 2).round(6).tolist(), math.inf)
    clusters = []
    for in_cluster in (labels == label for label in np.unique(labels)):
        scaled = amplitudes[in_cluster] / amplitudes[in_cluster].max()
        values = (curves[in_cluster].sum(axis=0) / scaled.sum()).clip(0, 1).reshape(len(colours), -1)
        selection = replace(
            limits,
            bright=bright,
            faint=faint,
            magnitudes=tuple(magnitudes.tolist()),
            values=tuple(map(tuple, values.tolist())),
            colour_edges=colour_edges,
        )
        cells = CompletenessMap("icrs", pixels[in_cluster] * size, np.full(len(scaled), size), scaled)
        clusters.append((cells, selection))
    return clusters


def _cluster_curves(curves: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Label the rows of `curves` by weighted k-means, initialised by farthest-point traversal."""
    centres = np.average(curves, axis=0, weights=weights)[None]
    norms = (curves**2).sum(axis=1, keepdims=True)

    def compute_distances(centres: np.ndarray) -> np.ndarray:
        return norms - 2 * curves @ centres.T + (centres**2).sum(axis=1)

    while len(centres) < _CLUSTER_COUNT:
        losses = compute_distances(centres).min(axis=1) * weights
        if losses.max() < 1e-9 * curves.shape[1]:
            break
        centres = np.vstack([centres, curves[losses.argmax()]])
    for _ in range(20):
        labels = compute_distances(centres).argmin(axis=1)
        membership = (labels == np.unique(labels)[:, None]) * weights
        centres = membership @ curves / membership.sum(axis=1, keepdims=True)
    return labels
