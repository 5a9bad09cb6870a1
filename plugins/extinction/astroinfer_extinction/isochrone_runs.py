"""Isochrone runs as data: each star's distance and reddening, with the interim priors removed.

Importance weights cannot remove a reddening prior. It is truncated at zero, unlike the likelihood of a
nearby star, and a narrow prior leaves no draws where the likelihood is high. So the stars are refitted
with a flat prior, at a few milliseconds each. The distance prior is broad, and is divided out.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from astroinfer.sdk import Dataset, InputError, Run, fit_log_prior_quadratic, modulus_of
from astroinfer_extinction.model.stars import MODULUS_PER_LOG_DISTANCE

FLAT_EBV_PRIOR = "Uniform(-0.6, 4)"
_UNUSABLE_FLAGS = ("no_data", "failed", "poor_fit")
# Lower limit on the fraction of a posterior's precision that is attributed to the star's data.
_MIN_DATA_PRECISION_FRACTION = 0.05
_BLOCK_SIZE = 4096
# Extinction over E(B-V), roughly, at R_V = 3.1. The first band that most stars have is the limiting one.
_BAND_RATIOS = {
    "gaia_g": 2.7,
    "gaia_dr2_g": 2.7,
    "bessell_v": 3.1,
    "sdss_r": 2.6,
    "ps1_r": 2.6,
    "2mass_j": 0.85,
    "2mass_h": 0.55,
    "2mass_ks": 0.35,
}


def build_dataset(runs: Sequence[Run], refit: Callable[..., Run]) -> Dataset:
    """Convert one or more ``isochrone`` runs to measurements.

    Parameters
    ----------
    runs
        The runs, which must have different stars.
    refit
        Repeats a run with other priors.

    Returns
    -------
    Dataset
        Moduli and E(B-V) with their errors and correlation, NaN for poorly fitted stars; and a magnitude.
    """
    sources = [run.path.name if run.path else f"run {i + 1}" for i, run in enumerate(runs)]
    run_columns, data_keys = [], set()
    for run, source in zip(runs, sources, strict=True):
        if run.model != "isochrone":
            raise InputError(
                f"{source} is a fit of {run.model}. extinction takes tables, or runs of isochrone."
            )
        if (key := b"".join(column.tobytes() for _, column in sorted(run.data.columns.items()))) in data_keys:
            raise InputError(
                f"{source} has the same stars as another of the runs, so they would count twice."
            )
        data_keys.add(key)
        if run.priors.get("ebv") != FLAT_EBV_PRIOR or "distance" in run.priors:
            run = refit(run, priors={"ebv": FLAT_EBV_PRIOR, "distance": None})
        run_columns.append(_extract_measurements(run))
    columns = {
        name: np.concatenate([table[name] for table in run_columns])
        for name in run_columns[0]
        if all(name in table for table in run_columns)
    }
    if np.ptp(columns.get("band_ratio", 0)):  # the runs are limited in different bands
        del columns["magnitude"], columns["band_ratio"]
    note = (
        f"The data are the distances and reddenings of an isochrone fit with ebv ~ {FLAT_EBV_PRIOR}, made "
        "again if its prior was another, and with the distance prior divided out. Stars that it fits "
        "poorly are left out."
    )
    return Dataset(columns, tuple(sources), (note,))


def _extract_measurements(run: Run) -> dict[str, np.ndarray]:
    """Return the measurement columns of one run."""
    assert run.objects
    table, draws = run.objects.columns, run.objects.draws
    is_usable = ~run.objects.has_any_flag(_UNUSABLE_FLAGS)
    if not is_usable.any():
        raise InputError("The isochrone fit has no star that it fits well. Check its bands and their errors.")
    low, centre, high = np.quantile(table["ebv_median"][is_usable], [0.16, 0.5, 0.84])
    measurements = np.full((5, len(is_usable)), np.nan)
    for rows in np.array_split(np.flatnonzero(is_usable), 1 + is_usable.sum() // _BLOCK_SIZE):
        distances_pc, ebv, log_prior = (
            draws[name][rows].astype(float) for name in ("distance", "ebv", "log_prior_distance")
        )
        log_prior = log_prior + np.log(distances_pc / MODULUS_PER_LOG_DISTANCE)
        measurements[:, rows] = fit_gaussian_likelihoods(
            modulus_of(distances_pc / 1000), ebv, log_prior, centre, max(high - low, 0.15)
        )
    names = ("distmod", "distmod_error", "ebv", "ebv_error", "correlation")
    columns = dict(zip(names, measurements, strict=True)) | {
        name: table[name] for name in ("l", "b") if name in table
    }
    for band, ratio in _BAND_RATIOS.items():
        if np.isfinite(magnitudes := run.data.columns.get(band, np.full(1, np.nan))).mean() > 0.5:
            return columns | {"magnitude": magnitudes, "band_ratio": np.full(len(magnitudes), ratio)}
    return columns


def fit_gaussian_likelihoods(
    modulus: Any, ebv: Any, log_prior: Any, population_mean: float, population_sd: float
) -> tuple[np.ndarray, ...]:
    """Approximate each star's likelihood by a bivariate Gaussian.

    A likelihood may have a tail or a second mode far from any star of the field. So, as in expectation
    propagation, moments are matched under a broad Gaussian population, which is then divided out together
    with the distance prior.

    Parameters
    ----------
    modulus
        Draws of the distance modulus in mag, shape (stars, draws).
    ebv
        Draws of E(B-V) in mag under a flat prior, shape (stars, draws).
    log_prior
        Log prior density of each modulus, shape (stars, draws).
    population_mean
        Mean E(B-V) of the population, in mag.
    population_sd
        Its standard deviation, in mag.

    Returns
    -------
    tuple[np.ndarray, ...]
        Modulus, its error, E(B-V), its error, and their correlation, each of shape (stars,).
    """
    log_weights = -0.5 * ((ebv - population_mean) / population_sd) ** 2
    weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    # If the population weights leave an ESS below 10% of the draws, match the unweighted draws.
    has_low_ess = 1 / (weights**2).sum(axis=1) < 0.1 * ebv.shape[1]
    weights[has_low_ess] = 1 / ebv.shape[1]
    points = np.stack([modulus, ebv], axis=-1)
    mean = np.einsum("sd,sdi->si", weights, points)
    offsets = points - mean[:, None]
    covariance = np.einsum("sd,sdi,sdj->sij", weights, offsets, offsets) + 1e-10 * np.eye(2)
    covariance /= 1 - (weights**2).sum(axis=1)[:, None, None]

    modulus_sd = np.sqrt(covariance[:, 0, 0])
    gradient, precision = fit_log_prior_quadratic(offsets[..., 0] / modulus_sd[:, None], log_prior, weights)
    prior_gradient = np.column_stack(
        [gradient / modulus_sd, ~has_low_ess * (population_mean - mean[:, 1]) / population_sd**2]
    )
    prior_precisions = np.column_stack([precision / modulus_sd**2, ~has_low_ess / population_sd**2])
    prior_precision = prior_precisions[:, None] * np.eye(2)

    root = np.linalg.cholesky(covariance)
    data_precision_fractions, eigenvectors = np.linalg.eigh(np.eye(2) - root.mT @ prior_precision @ root)
    root = (
        root
        @ eigenvectors
        / np.sqrt(np.maximum(data_precision_fractions, _MIN_DATA_PRECISION_FRACTION))[:, None]
    )
    covariance = root @ root.mT
    mean -= (covariance @ prior_gradient[..., None])[..., 0]
    errors = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
    return mean[:, 0], errors[:, 0], mean[:, 1], errors[:, 1], covariance[:, 0, 1] / errors.prod(axis=1)
