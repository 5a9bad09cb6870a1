"""One star's importance proposal: a Gaussian fit in each cell, and weighted draws from those fits."""

from typing import NamedTuple

import numpy as np

from astroinfer.sdk import (
    LOGISTIC_SCALE,
    draw_logistic,
    draw_truncated_logistic,
    factor_gram_matrices,
    solve_transposed,
)
from astroinfer_isochrone.inference.cell_lattice import CellLattice, locate_companion
from astroinfer_isochrone.model import binaries, star_likelihood
from astroinfer_isochrone.model.bands import R_V
from astroinfer_isochrone.model.grid import apply_extinction, compute_extinction_curvature
from astroinfer_isochrone.model.interpolation import interpolate_bins
from astroinfer_isochrone.model.sightlines import CENTRE_ROW, LOG_WEIGHT_ROWS, POPULATION_ROWS, SCALE_ROWS
from astroinfer_isochrone.model.star_model import Arrays, interpolate_stars

_LATENT_COUNT = 5  # three grid coordinates, the companion and the temperature error; each a unit normal
_EXTINCTION, _RESIDUAL = 5, 6


class CellFits(NamedTuple):
    """A star's posterior in some cells, with the modulus integrated out. Cells are on the last axis.

    Attributes
    ----------
    log_mass, av_mean, av_sd
        For each component of the prior on reddening: its posterior mass, and A_V before truncation.
    cholesky
        The factor of the Gram matrix of the latent variables, extinction and the residual, at the extinction
        `av`.
    best_av
        A better extinction about which to linearise.
    """

    log_mass: np.ndarray
    av_mean: np.ndarray
    av_sd: np.ndarray
    cholesky: np.ndarray
    av: np.ndarray
    best_av: np.ndarray


def fit_cells(
    tables: Arrays, star: Arrays, cells: np.ndarray, av: np.ndarray, bad_band: np.ndarray
) -> CellFits:
    """Integrate the likelihood of `star` over `cells`, each with its own `av` (mag) and `bad_band` index."""
    count, band_count, size = len(star["value"]), int(tables["is_magnitude"].sum()), cells.shape[1]
    blocks, (common_variance, log_prior, single, binary) = (
        cells[: 9 * count].reshape(9, count, size),
        cells[9 * count :][:4],
    )
    k1, mean, k2, variance = blocks[5:]
    design, weights = np.empty((7, count + 1, size), np.float32), np.empty((count + 1, size), np.float32)
    curvature = compute_extinction_curvature(av)
    design[:_LATENT_COUNT, :count] = blocks[:_LATENT_COUNT]
    design[_EXTINCTION, :count] = k1 + k2 * (curvature * (2 - curvature / 12))
    design[_RESIDUAL, :count] = star["value"][:, None] - apply_extinction(mean, k1, k2, av)
    variance = variance + star["variance"][:, None] + (0.004 * av * k1) ** 2
    if bad_band.max() >= 0:
        variance += star_likelihood.compute_bad_band_variance(count, bad_band)
    np.divide(star["is_observed"][:, None], variance, out=weights[:count])
    # Subtracting the bands' weighted mean makes the modulus one more measurement, and limits rounding error.
    total_weight = weights[:band_count].sum(axis=0) + 1e-12
    design[:, count] = np.einsum("ajn,jn->an", design[:, :band_count], weights[:band_count]) / total_weight
    design[:, :band_count] -= design[:, count:]
    design[_RESIDUAL, count] -= star["modulus"]
    shrinkage = 1 + total_weight * (common_variance + (star["modulus_variance"] + tables["common_variance"]))
    weights[count], modulus_row = total_weight / shrinkage, design[:, count].copy()
    design *= np.sqrt(weights)
    cholesky = factor_gram_matrices(design, _LATENT_COUNT)
    precision, information = (
        np.maximum(cholesky[_EXTINCTION, _EXTINCTION], 0),
        cholesky[_RESIDUAL, _EXTINCTION],
    )

    # The priors on distance and reddening are evaluated at the cell's best-fitting modulus.
    (low, high), limits = R_V * tables["ebv_limits"], tables["modulus_limits"]
    shift = (information + (star["av"] - av) / star["av_variance"]) / (precision + 1 / star["av_variance"])
    shift = np.fmin(np.fmax(av + shift, low), high) - av
    for i in range(_LATENT_COUNT):  # eliminate the latent variables from the modulus's row
        modulus_row[i + 1 :] -= cholesky[i + 1 :, i] * (modulus_row[i] / cholesky[i, i])
    slope, intercept = modulus_row[_EXTINCTION:] * (weights[count] * star["modulus_variance"])
    modulus = np.fmax(star["modulus"] + intercept - slope * shift, limits[0])
    bins = (modulus - limits[0]) * (star["cell_sightline"].shape[1] / (limits[1] - limits[0]))
    sightline = star["cell_sightline"].take(bins.astype(np.intp), axis=1, mode="clip")
    density = np.einsum("cn,cn->n", sightline[POPULATION_ROWS], cells[9 * count + 4 :])
    log_prior = (
        log_prior
        + np.log(density)
        + np.log((single + star["binary_odds"] * binary) / _get_determinant(cholesky))
    )
    log_prior -= (star["is_observed"] @ np.log(variance) + np.log(shrinkage)) / 2

    prior_precision, offset = 1 / (R_V * sightline[SCALE_ROWS]) ** 2, R_V * sightline[CENTRE_ROW] - av
    av_variance = 1 / (precision + prior_precision)
    step, sd = (information + prior_precision * offset) * av_variance, np.sqrt(av_variance)
    chi2 = np.maximum(cholesky[_RESIDUAL, _RESIDUAL] + step * (precision * step - 2 * information), 0)
    distance = np.minimum(av + step - low, high - av - step) / sd
    tail = 0.8 / (np.abs(distance) + np.sqrt(distance**2 + 2.546))  # Mills's ratio, to 6%
    inside = np.where(distance < 0, tail, 1 - tail * np.exp(np.maximum(distance**2 / -2, -20)))
    chi2 += prior_precision * (step - offset) ** 2 + np.minimum(distance, 0) ** 2
    deviation = intercept - slope * step  # the true parallax likelihood replaces the modulus's Gaussian
    chi2 += (
        star_likelihood.compute_parallax_chi2(star, star["modulus"] + deviation)
        - deviation**2 / star["modulus_variance"]
    )
    log_mass = (
        log_prior + sightline[LOG_WEIGHT_ROWS] + np.log(inside * sd * np.sqrt(prior_precision)) - chi2 / 2
    )
    return CellFits(log_mass, av + step, sd, cholesky, av, av + shift)


def draw_from_cells(
    tables: Arrays, star: Arrays, lattice: CellLattice, cells: Arrays, rng: np.random.Generator
) -> np.ndarray:
    """Draw one weighted sample from each of `cells`.

    Parameters
    ----------
    cells
        For each draw: the cell's ``geometry``, ``cholesky`` and ``av``; its ``bad_band``; the ``component``
        of the prior on reddening, with its ``av_mean`` and ``av_sd``; and the ``log_probability`` of
        selecting them.

    Returns
    -------
    numpy.ndarray
        The `DRAW_ROWS`, with the log importance weight in place of the log density.
    """
    cholesky, size, av_mean, av_sd = cells["cholesky"], len(cells["av"]), cells["av_mean"], cells["av_sd"]
    noise, log_noise_density = draw_logistic(rng, (_LATENT_COUNT + 1, size))
    if not star["is_observed"] @ (tables["is_magnitude"] + tables["is_colour"]):  # A_V has its prior
        modulus = star["modulus"] + np.sqrt(star["modulus_variance"]) * noise[-1]
        sightline = R_V * interpolate_bins(star["sightline"], modulus, tables["modulus_limits"])
        av_mean, av_sd = sightline[CENTRE_ROW], np.choose(cells["component"], sightline[SCALE_ROWS])
    av, log_av_density = draw_truncated_logistic(rng, av_mean, av_sd, R_V * tables["ebv_limits"])
    projection = cholesky[_RESIDUAL, :_LATENT_COUNT] - cholesky[_EXTINCTION, :_LATENT_COUNT] * (
        av - cells["av"]
    )
    z = solve_transposed(cholesky, projection + noise[:_LATENT_COUNT])
    position, log_kernel = lattice.kernels.locate_points(cells["geometry"], z)
    axes = [
        interpolate_bins(axis, x, (0, n))
        for axis, x, n in zip(lattice.axes, position, lattice.kernels.shape, strict=True)
    ]
    point = {name: axis[0] for name, axis in zip(("feh", "log_age", "phase"), axes, strict=True)}
    stars = interpolate_stars(tables, **point)

    probability = binaries.compute_binary_probability(stars["mass"], star["binary_odds"])
    fraction = 1 / (1 + np.exp(z[3] / -LOGISTIC_SCALE))
    quantile, width = locate_companion(cells["geometry"], probability, fraction)
    point |= {
        "companion_quantile": quantile,
        "mass_ratio": binaries.compute_mass_ratio(quantile, probability),
    }
    point |= {"teff_deviate": z[4], "ebv": av / R_V, "bad_band": cells["bad_band"]}
    fit = star_likelihood.fit_modulus(tables, star, stars, point)
    variance = 1 / (fit.precision + 1 / star["modulus_variance"])
    point["distmod"] = (
        star["modulus"]
        + (fit.mean - star["modulus"]) * fit.precision * variance
        + np.sqrt(variance) * noise[-1]
    )
    result = star_likelihood.evaluate_posterior(tables, star, stars, point, fit)
    jacobian = (
        width
        * fraction
        * (1 - fraction)
        * np.sqrt(variance)
        / (LOGISTIC_SCALE * R_V * _get_determinant(cholesky))
    )
    log_weight = (
        np.log(jacobian) + log_kernel + sum(axis[1] for axis in axes) - log_av_density - log_noise_density
    )
    log_weight += result["reddening_terms"][cells["component"], np.arange(size)] - cells["log_probability"]
    result["log_density"] += log_weight
    return np.array([result[name] for name in star_likelihood.DRAW_ROWS], np.float32)


def _get_determinant(cholesky: np.ndarray) -> np.ndarray:
    return np.einsum("iin->in", cholesky[:_LATENT_COUNT, :_LATENT_COUNT]).prod(axis=0)
