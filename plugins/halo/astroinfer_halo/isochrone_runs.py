"""Distances from the runs of a model that fits each star, such as ``isochrone``."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from astroinfer.sdk import Dataset, InputError, Run, fit_log_prior_quadratic, modulus_of
from astroinfer_halo.model.catalogue import LOG_DISTANCE_PER_MAGNITUDE, MAX_LOG_DISTANCE_ERROR

_UNUSABLE_FLAGS = ("poor_fit", "no_data", "failed")
_MAX_EXCLUDED_FRACTION = 0.2


def build_dataset(runs: Sequence[Run], refit: Callable[..., Any]) -> Dataset:
    """Convert runs to a catalogue, with each star's likelihood approximated as Gaussian in the modulus.

    Parameters
    ----------
    runs
        Converged runs with per-star distance draws and positions.
    refit
        Unused; required by the core's interface.

    Returns
    -------
    Dataset
        The columns ``l``, ``b``, ``distmod`` and ``distmod_error``.
    """
    names = tuple(run.path.name if run.path else f"run {i}" for i, run in enumerate(runs, 1))
    if len(set(names)) < len(names) and len({run.path for run in runs}) < len(runs):
        raise InputError("A run is given twice, so its stars would count twice. Give it once.")
    run_columns, notes = zip(
        *(_extract_columns(run, name) for run, name in zip(runs, names, strict=True)), strict=True
    )
    columns = {key: np.concatenate([table[key] for table in run_columns]) for key in run_columns[0]}
    return Dataset(columns, names, notes)


def _extract_columns(run: Run, name: str) -> tuple[dict[str, np.ndarray], str]:
    """Return the catalogue columns of one run, and a note on the conversion."""
    if not (run.objects and {"distance", "log_prior_distance"} <= run.objects.draws.keys()):
        raise InputError(
            f"{name} is a run of {run.model}, with no distance for each star. Give an isochrone run."
        )
    if not run.converged:
        raise InputError(f"{name} cannot be used. {run.doubt}")
    table, draws = run.objects.columns, run.objects.draws
    if "l" not in table:
        raise InputError(f"{name} has no positions. Fit the stars again with ra and dec, or l and b.")
    if not np.nanmax(table["distmod_sd"]) > 1e-6:
        raise InputError(f"{name} has its distance fixed. Fit the stars again with it free.")
    distances = draws["distance"].astype(float)
    moduli, errors = remove_interim_prior(
        modulus_of(distances / 1000),
        draws["log_prior_distance"] + np.log(distances),
        table["distmod_mean"],
        table["distmod_sd"],
    )
    is_flagged = run.objects.has_any_flag(_UNUSABLE_FLAGS)
    is_excluded = is_flagged | ~(errors * LOG_DISTANCE_PER_MAGNITUDE <= MAX_LOG_DISTANCE_ERROR)
    count_text = f"{is_excluded.sum():,} of the {len(is_excluded):,} stars"
    reason = f"fit poorly or have distances worse than {MAX_LOG_DISTANCE_ERROR:.0%}"
    if is_excluded.mean() > _MAX_EXCLUDED_FRACTION:
        raise InputError(
            f"In {name}, {count_text} {reason}. Leaving so many out would be a selection that the fields do "
            "not describe. Fit them again with more data, such as logg."
        )
    note = f"{name}: each prior on distance is divided out, and the rest taken as Gaussian in the modulus."
    note += f" {count_text} {reason}, and have no distance." * bool(is_excluded.any())
    return {
        "l": table["l"],
        "b": table["b"],
        "distmod": np.where(is_excluded, np.nan, moduli),
        "distmod_error": errors,
    }, note


def remove_interim_prior(
    draws: np.ndarray, log_prior: np.ndarray, mean: np.ndarray, sd: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Divide the interim prior out of each star's posterior.

    Parameters
    ----------
    draws
        Posterior draws of the modulus in mag, shape (stars, draws).
    log_prior
        Log prior density at each draw, shape (stars, draws).
    mean
        Posterior means in mag, shape (stars,).
    sd
        Posterior standard deviations in mag, shape (stars,).

    Returns
    -------
    mean, sd : ndarray
        Moments of each likelihood in mag; NaN where it provides under 10% of the posterior's precision.
    """
    with np.errstate(all="ignore"):
        standardised = (draws - mean[:, None]) / sd[:, None]
        is_finite = np.isfinite(standardised + log_prior).all(axis=1)
        gradient, prior_precision = fit_log_prior_quadratic(
            *(np.where(is_finite[:, None], values, 0.0) for values in (standardised, log_prior))
        )
        precision = np.where(is_finite & (1 - prior_precision > 0.1), 1 - prior_precision, np.nan)
        return mean - sd * gradient / precision, sd / np.sqrt(precision)
