"""Detection limits: the additional circular orbits that the data exclude."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from astroinfer.sdk import Data, Problem
from astroinfer_rv.model.derived import compute_mass_and_axis
from astroinfer_rv.model.forward_model import (
    TREND_NAMES,
    build_scaled_basis,
    compute_mean_velocity,
    compute_planet_velocity,
)
from astroinfer_rv.model.priors import ELEMENT_NAMES
from astroinfer_rv.model.residuals import (
    apply_whitening,
    build_sinusoid_basis,
    group_by_base_name,
    inflate_outlier_errors,
)

CONFIDENCE = 0.99
_PERIOD_COUNT, _MIN_PERIOD = 120, 0.5


def compute_detection_limits(
    problem: Problem, data: Data, values: Mapping[str, Any], period_count: int = _PERIOD_COUNT
) -> dict[str, Any]:
    """Compute the K and m sin i above which a circular orbit is excluded at any phase.

    A sinusoid is fitted to one draw's residuals under that draw's noise, jointly with the offsets, the trend
    and the linearised known orbits. The limit is the largest amplitude in its confidence ellipse.

    Parameters
    ----------
    problem
        The data, options and user priors.
    data
        The likelihood's row arrays, each with n rows, and its constants.
    values
        Parameter values by full name, such as ``period[0]``.
    period_count
        Number of log-spaced periods, from 0.5 d to three baselines.

    Returns
    -------
    dict[str, Any]
        ``confidence``, and lists of ``period`` (days), ``k`` (m/s) and, given ``stellar_mass``, ``msini``
        (Earth masses). Empty if there are too few rows.
    """
    params = group_by_base_name(values)
    data = inflate_outlier_errors(params, data)
    period = np.geomspace(_MIN_PERIOD, max(3 * np.ptp(data["time"]), 2 * _MIN_PERIOD), period_count)
    residual, jacobian = data["rv"] - compute_mean_velocity(params, data), _compute_jacobian(params, data)
    if len(residual) < len(jacobian) + 3:
        return {}
    sinusoids = build_sinusoid_basis(1 / period, data["time"] - data["centre"])
    whitened = apply_whitening(params, data, np.vstack([jacobian, residual, sinusoids]))
    basis = np.linalg.qr(whitened[: len(jacobian)].T)[0]
    projected = whitened[len(jacobian) :] - whitened[len(jacobian) :] @ basis @ basis.T
    pairs = projected[1:].reshape(2, period_count, -1).swapaxes(0, 1)
    covariance = np.linalg.inv(
        pairs @ pairs.swapaxes(1, 2) + 1e-12 * (whitened[-1] @ whitened[-1]) * np.eye(2)
    )
    amplitudes = covariance @ (pairs @ projected[0])[..., None]
    # The maximum-likelihood noise is biased low by the degrees of freedom of the fitted terms.
    inflation = max(1.0, projected[0] @ projected[0] / (len(residual) - len(jacobian)))
    angle = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    circle = np.sqrt(-2 * inflation * np.log(1 - CONFIDENCE)) * np.array([np.cos(angle), np.sin(angle)])
    k = np.linalg.norm(amplitudes + np.linalg.cholesky(covariance) @ circle, axis=1).max(axis=1)
    columns = {"period": period, "k": k}
    if mass := problem.options["stellar_mass"]:
        columns["msini"] = compute_mass_and_axis(period, k, 0, mass[0])[0]
    return {"confidence": CONFIDENCE} | {
        name: [float(f"{x:.4g}") for x in column] for name, column in columns.items()
    }


def _compute_jacobian(params: Mapping[str, Any], data: Data) -> np.ndarray:
    """Return unnormalised derivatives of the velocities by each linear term and orbital element."""
    elapsed = data["time"] - data["epoch"]
    columns = [*data["instrument"].T, *(data["indicators"].T if "activity" in params else ())]
    if "drift" not in params:
        columns += [elapsed**power for power, name in enumerate(TREND_NAMES, 1) if name in params]
    for base in (base for base in ("drift", "annual") if params.get(f"{base}_amplitude")):
        columns += build_scaled_basis(data, base)
    for i in range(len(params.get("period", ()))):
        orbit = {name: params[name][i : i + 1] for name in ELEMENT_NAMES[:5]} | {"k": np.ones(1)}
        columns.append(unit_velocity := compute_planet_velocity(orbit, 1.0, elapsed))
        for name in ("period", "ecc", "omega", "mean_anomaly"):
            step = 1e-4 * (orbit[name] ** 2 / max(np.ptp(elapsed), orbit[name][0]) if name == "period" else 1)
            columns.append(
                compute_planet_velocity(orbit | {name: orbit[name] + step}, 1.0, elapsed) - unit_velocity
            )
    return np.array(columns)
