"""Residuals of one posterior draw, and whitening, under any of the noise models; all in NumPy."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from astroinfer.sdk import Data, Params, by_base
from astroinfer_rv.model.distributions import compute_inlier_weights
from astroinfer_rv.model.forward_model import compute_mean_and_variance
from astroinfer_rv.model.noise import build_process, compute_covariance, compute_white_variance, select_rows
from astroinfer_rv.model.periodogram import WeightedResiduals
from astroinfer_rv.model.priors import ELEMENT_NAMES, SHORTEST_PERIOD
from astroinfer_rv.model.semiseparable import smooth, whiten

_FILTER_FREQUENCY_COUNT = 256


def group_by_base_name(values: Mapping[str, Any], excluded_planet: int | None = None) -> dict[str, Any]:
    """Convert one draw to the forward model's parameter arrays.

    Parameters
    ----------
    values
        Parameter values by full name, such as ``period[0]``.
    excluded_planet
        Index of a planet to omit, if any.

    Returns
    -------
    dict[str, Any]
        Values by base name.
    """
    excluded_names = {f"{name}[{excluded_planet}]" for name in ELEMENT_NAMES}
    return by_base({name: value for name, value in values.items() if name not in excluded_names}, np.array)


def compute_residuals(
    data: Data, values: Mapping[str, Any], excluded_planet: int | None = None, filters_activity: bool = True
) -> WeightedResiduals:
    """Compute one draw's residuals for a periodogram, downweighting outliers and filtering activity.

    Parameters
    ----------
    data
        The likelihood's row arrays, each with n rows, and its constants.
    values
        Parameter values by full name, such as ``period[0]``.
    excluded_planet
        Index of a planet to omit from the model, if any.
    filters_activity
        If false, the Gaussian process and the terms of ``noise=auto`` and ``trend=auto`` are left in the
        residuals, since they may have absorbed a planet.

    Returns
    -------
    WeightedResiduals
        The residuals.
    """
    params = group_by_base_name(values, excluded_planet)
    data = {**data, "active": np.ones(len(params.get("period", ())))}
    if not filters_activity:
        params = {name: value for name, value in params.items() if name not in ("annual", "coupling")}
        residual, masks = data["rv"] - compute_mean_and_variance(params, data)[0], data["instrument"].T > 0
        jitter = np.maximum([residual[mask].std() for mask in masks], residual.std() / 2)
        data["rv_error"] = data["rv_error"] + (1 - data.get("gain_mask", 1.0)) * 10 * jitter.max()
        return WeightedResiduals.from_params(params | {"jitter": jitter}, data, refit_planets=True)
    data = inflate_outlier_errors(params, data)
    if "gp_amplitude" not in params:
        return WeightedResiduals.from_params(params, data, refit_planets=True)
    mean, variance = compute_mean_and_variance(params, data)
    weighted_residual = apply_precision(params, data, data["rv"] - mean)
    residuals = WeightedResiduals.from_params(params, {**data, "rv": mean + variance * weighted_residual})
    # The filter also attenuates a planet's signal, by a factor that varies slowly with frequency.
    frequency = np.geomspace(0.1 / residuals.baseline, 1 / SHORTEST_PERIOD, _FILTER_FREQUENCY_COUNT)
    transmitted_power = apply_whitening(params, data, build_sinusoid_basis(frequency, residuals.time)) ** 2
    transmitted_power = transmitted_power.reshape(2, len(frequency), -1).sum(axis=(0, 2))
    return replace(
        residuals,
        min_variance_ratio=1.0,
        filter_correction=(frequency, np.sum(1 / variance) / transmitted_power),
    )


def inflate_outlier_errors(params: Params, data: Data) -> Data:
    """Inflate the errors of outliers, so that the noise may then be treated as Gaussian.

    Parameters
    ----------
    params
        Parameter values by base name; per-planet and per-instrument values are 1D arrays.
    data
        The likelihood's row arrays, each with n rows, and its constants.

    Returns
    -------
    Data
        `data` with ``rv_error`` replaced; unchanged if the model has no outliers.
    """
    if not {"dof", "outlier_fraction"} & params.keys():
        return data
    mean, variance = compute_mean_and_variance(params, data)
    weights = compute_inlier_weights(params, apply_whitening(params, data, (data["rv"] - mean)[None])[0])
    errors = np.sqrt(data["rv_error"] ** 2 + variance * (1 / weights - 1).clip(0))
    return {name: x for name, x in data.items() if name != "gain_mask"} | {"rv_error": errors}


def build_sinusoid_basis(frequency: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Evaluate a cosine and a sine at each frequency.

    Parameters
    ----------
    frequency
        Per day, shape (m,).
    time
        In days, shape (n,).

    Returns
    -------
    ndarray
        Shape (2 m, n): all the cosines, then all the sines.
    """
    angle = 2 * np.pi * np.outer(frequency, time)
    return np.vstack([np.cos(angle), np.sin(angle)])


def apply_whitening(params: Params, data: Data, columns: np.ndarray) -> np.ndarray:
    """Multiply `columns` by the inverse Cholesky factor of the noise covariance, taken in time order.

    Parameters
    ----------
    params
        Parameter values by base name; per-planet and per-instrument values are 1D arrays.
    data
        The likelihood's row arrays, each with n rows, and its constants.
    columns
        Shape (p, n), in the row order of `data`.

    Returns
    -------
    ndarray
        Shape (p, n), in the same order.
    """
    if "gp_amplitude" not in params:
        return columns / compute_white_variance(params, data) ** 0.5
    order = np.argsort(data["time"], kind="stable")
    rows = select_rows(data, order)
    if "gp_quality" in params:
        whitened = whiten(*build_process(params, rows), columns.T[order], rows.get("gain_mask"))[0]
    else:
        whitened = np.linalg.solve(np.linalg.cholesky(compute_covariance(params, rows)), columns.T[order])
    return whitened[np.argsort(order)].T


def apply_precision(params: Params, data: Data, residual: np.ndarray) -> np.ndarray:
    """Multiply `residual`, shape (n,), by the inverse noise covariance; as for `apply_whitening`."""
    if "gp_amplitude" not in params:
        return residual / compute_white_variance(params, data)
    if "gp_quality" not in params:
        return np.linalg.solve(compute_covariance(params, data), residual)
    order = np.argsort(data["time"], kind="stable")
    term, variance = build_process(params, select_rows(data, order))
    process_mean = smooth(term, variance, residual[order], [term])[0][:, 0]
    return ((residual[order] - process_mean) / variance)[np.argsort(order)]
