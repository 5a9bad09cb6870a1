"""The prior over stellar models as nested lattices of overlapping cells, in which the model is linear.

Gaussian kernels form a partition of unity over the cells. A cell stores its part of the prior as a Gaussian,
and a regression of each observable on it, so a star's likelihood has a closed-form integral over the cell.
The cells are only a proposal: importance weights from the forward model make the draws exact.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from astroinfer.sdk import LOGISTIC_SCALE, KernelLattice, contract_axes
from astroinfer_isochrone.model import binaries
from astroinfer_isochrone.model.grid import to_fractional_index
from astroinfer_isochrone.model.interpolation import interpolate_bins
from astroinfer_isochrone.model.star_model import (
    StarModel,
    compute_channels,
    compute_cool_variance,
    interpolate_stars,
)

SHAPES = ((5, 7, 18, 1), (5, 14, 36, 1), (10, 28, 72, 3), (10, 56, 144, 3))
"""At each level, the number of cells along [Fe/H], age, phase and mass ratio."""
REFERENCE_FRACTIONS = np.float32([0.05, 0.15, 0.5, 0.15, 0.1, 0.03, 0.02])
"""The mixture of populations whose moments the cells have."""
_QUADRATURE_SHAPES = ((20, 56, 216), (20, 56, 216), (20, 56, 216), (20, 112, 432))
_AXIS_BIN_COUNT, _COMPANION_NODE_COUNT = 4096, 9
_RESIDUAL_INFLATION = 1.5
# Phase nodes, and the fraction of cells below each. Cells are densest where isochrones curve.
_PHASE_CELL_CDF = ((0, 120, 221, 239, 296, 322, 398, 432), (0, 0.26, 0.54, 0.66, 0.79, 0.82, 0.94, 1))
_MASS_RATIO_EDGES = {1: np.array([1, 0], np.float32), 3: np.array([1, 0.62, 0.29, 0], np.float32)}


class CellLattice(NamedTuple):
    """One level of cells.

    Attributes
    ----------
    kernels
        The partition of unity.
    axes
        For [Fe/H], log age and phase: the value and its log derivative against the lattice's coordinate, at
        equal steps; shape (3, 2, bins).
    cells
        Shape (features, cells of the level above, their children). Nine blocks have a row for each channel:
        slopes along three whitened coordinates, the companion and the temperature error; then k1, the mean,
        k2 and the variance. The remaining rows are the variance common to all bands, the log prior mass, the
        probabilities of being single and binary in this cell, and each population's fraction.
    geometry
        Shape (15, cells): the cell's three indices, the mean and the Cholesky factor of its part of the
        prior, and the first and last fraction of binaries above it in mass ratio, with 1 if it holds the
        single stars.
    """

    kernels: KernelLattice
    axes: np.ndarray
    cells: np.ndarray
    geometry: np.ndarray


def locate_companion(geometry: np.ndarray, probability: np.ndarray, position: np.ndarray | float) -> tuple:
    """Return the mass ratio's quantile at `position`, from 0 to 1, in a cell; and the cell's prior mass."""
    first, last, has_singles = geometry[12:]
    width = probability * (first - last) + has_singles * (1 - probability)
    return 1 - probability * last - width * (1 - position), width


@lru_cache(maxsize=8)
def build_lattice(model: StarModel, level: int) -> CellLattice:
    """Integrate the priors and the channels of `model` over every cell of one `level`."""
    shapes = [(*shape[:3], shape[3] if "companions" in model.tables else 1) for shape in SHAPES[: level + 1]]
    tables, shape, is_band = model.tables, shapes[-1], model.tables["is_magnitude"][:, None]
    weights, values = _tabulate_quadrature(model, _QUADRATURE_SHAPES[level])
    kernels = KernelLattice(shape[:3], weights.sum(axis=0))
    edges = _map_axes(model, [np.linspace(0, 1, _AXIS_BIN_COUNT + 1)] * 3)
    axes = [
        ((x[1:] + x[:-1]) / 2, np.log(np.diff(x) * _AXIS_BIN_COUNT / n))
        for x, n in zip(edges, shape, strict=False)
    ]
    axes, indices = np.asarray(axes, dtype="f4"), np.indices(shape[:3]).reshape(3, -1)
    centres = zip(axes, (indices + 0.5 + kernels.centre).astype(np.float32), shape, strict=False)
    stars = interpolate_stars(tables, *(interpolate_bins(axis[0], x, (0, n)) for axis, x, n in centres))
    # The regression residual is mostly common to all bands, and then acts as an error in the distance.
    band_mean = np.tensordot(is_band[:, 0] / max(is_band.sum(), 1), values, 1)
    common = kernels.fit_regression(band_mean)
    fits = np.reshape(
        [kernels.fit_regression(x - c * band_mean) for x, c in zip(values, is_band, strict=True)],
        (-1, *common.shape),
    )
    mean, *slopes = fits.transpose(1, 0, 2)[:4] + common[:4, None] * is_band
    _, k1, k2, teff_slope = stars["coefficients"]
    fractions = np.array([kernels.sum_cells(weight) for weight in weights]) / kernels.total

    cells, geometries = [], []
    probability = binaries.compute_binary_probability(stars["mass"], model.has_binaries)
    positions = (np.arange(_COMPANION_NODE_COUNT // shape[3]) + 0.5) * shape[3] / _COMPANION_NODE_COUNT
    deviates, ones = LOGISTIC_SCALE * np.log(positions / (1 - positions)), np.ones_like(probability)
    for i in range(shape[3]):
        bounds = np.outer([*_MASS_RATIO_EDGES[shape[3]][i : i + 2], i == 0], ones)
        geometries.append(np.vstack([indices, kernels.centre, kernels.cholesky, bounds], dtype=np.float32))
        quantiles = (locate_companion(geometries[-1], probability, x)[0] for x in positions.tolist())
        ratios = (binaries.compute_mass_ratio(quantile, probability) for quantile in quantiles)
        excess = (
            np.array([compute_channels(tables, stars, q, 0.0, 0.0) for q in ratios])
            - stars["coefficients"][0]
        )
        companion_slope = np.tensordot(deviates / (deviates @ deviates), excess, 1)
        residuals = excess - excess.mean(axis=0) - deviates[:, None, None] * companion_slope
        shared = (residuals * is_band).sum(axis=1, keepdims=True) / max(is_band.sum(), 1)
        variance = _RESIDUAL_INFLATION * (fits[:, 4] + ((residuals - shared * is_band) ** 2).mean(axis=0))
        features = [*slopes, companion_slope, teff_slope * tables["teff_floor"] * stars["teff_scale"], k1]
        features += [mean + excess.mean(axis=0), k2, variance + compute_cool_variance(tables, stars)]
        features += [_RESIDUAL_INFLATION * (common[4] + (shared**2).mean(axis=0)), np.log(kernels.total)]
        features += [bounds[2] * (1 - probability), (bounds[0] - bounds[1]) * probability, fractions + 1e-12]
        cells.append(np.vstack(features, dtype=np.float32))
    order = KernelLattice.order_by_parent(shapes)
    cells, geometry = (
        np.stack(arrays, axis=-1).reshape(len(arrays[0]), -1) for arrays in (cells, geometries)
    )
    return CellLattice(kernels, axes, cells.take(order, axis=1), geometry.take(order.ravel(), axis=1))


def _map_axes(model: StarModel, fractions: list[np.ndarray]) -> list[np.ndarray]:
    """Map `fractions` of each axis to [Fe/H], log age and phase. Cells widen towards low age and [Fe/H]."""
    priors = zip((model.priors.feh, model.priors.age), fractions, strict=False)
    values = [prior.high - (prior.high - prior.low) * (1 - x) * (1 - 0.55 * x) for prior, x in priors]
    return [*values, np.interp(fractions[2], *_PHASE_CELL_CDF[::-1])]


@lru_cache(maxsize=1)
def _tabulate_quadrature(model: StarModel, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return each population's prior mass, and each channel's value, on a regular grid of `shape`."""
    grid, priors = model.grid, model.priors
    edges = _map_axes(model, [np.linspace(0, 1, count + 1) for count in shape])
    feh, log_age, phase = ((x[1:] + x[:-1]) / 2 for x in edges)
    indices = to_fractional_index(grid.feh, feh), to_fractional_index(grid.log_age, log_age)

    def resample(values: np.ndarray, phase: np.ndarray) -> np.ndarray:
        pairs = zip((*indices, phase), values.shape, strict=True)
        return contract_axes(values, [np.maximum(1 - np.abs(x[:, None] - np.arange(n)), 0) for x, n in pairs])

    weights = np.diff(priors.mass.cdf(np.log(resample(grid.columns["mass"], edges[2])))).clip(0)
    feh_mass, age_mass = np.diff(priors.feh.cdf(edges[0])), np.diff(priors.age.cdf(edges[1]))
    weights = (feh_mass[:, :, None] * age_mass[:, None])[..., None] * weights + 1e-200
    values = [resample(grid.get_channel(name)[0], phase) for name in model.channels]
    return weights * REFERENCE_FRACTIONS[:, None, None, None], np.reshape(values, (-1, *shape))
