"""The model check of ``rv``: whitened residuals, and each instrument's jitter against its errors."""

from collections.abc import Mapping

import numpy as np

from astroinfer.sdk import (
    MAX_NOISE_RATIO,
    Data,
    Discrepancy,
    Problem,
    Run,
    check_residuals,
    check_upper_limit,
)
from astroinfer_rv.model.distributions import compute_inlier_weights
from astroinfer_rv.model.forward_model import compute_mean_velocity
from astroinfer_rv.model.instruments import label_rows, list_instruments
from astroinfer_rv.model.likelihood import build_likelihood
from astroinfer_rv.model.residuals import apply_whitening, group_by_base_name

_DRAW_COUNT = 9
_QUIET_STAR_JITTER = 2.0  # m/s; the default noise model expects oscillations and granulation


def check_model(problem: Problem, run: Run, rng: np.random.Generator) -> list[Discrepancy]:
    """Test the fitted orbits and noise against the velocities.

    Parameters
    ----------
    problem
        The data, and the options that the fit selected.
    run
        The finished fit.
    rng
        Random number generator.

    Returns
    -------
    list[Discrepancy]
        The tests of the residuals, and one of each free jitter.
    """
    likelihood, draws, columns = build_likelihood(problem), run.draws, problem.data.columns
    data = {**likelihood.rows, **likelihood.constants}
    residuals = [
        _compute_normal_scores(data, {name: values[i] for name, values in draws.items()})
        for i in rng.integers(run.stats["mode"].size, size=_DRAW_COUNT)
    ]
    is_white, is_auto = (problem.options["noise"] == name for name in ("white", "auto"))
    activity = "stellar activity (try noise=auto)" if is_white else "activity that the noise model misses"
    tests = check_residuals(
        np.array(residuals),
        "rv",
        "time",
        columns["time"],
        correlation_cause=f"probably {activity}, a further planet or a trend",
        outlier_advice="remove it" + ", or set outliers=true" * is_white,
        allows_outliers=is_auto or "dof" in draws,
    )
    for label in list_instruments(problem) if tests else ():
        jitter, error = (
            draws[f"jitter[{label}]"],
            np.median(columns["rv_error"][label_rows(problem) == label]),
        )
        if np.ptp(jitter) and error > 0:  # a fixed jitter is the user's statement of the noise
            failure = (
                f"The jitter of {label} is {np.median(jitter):.3g} m/s, {np.median(jitter) / error:.1f} "
                f"times the stated errors: probably {activity}, a further planet, or errors that are "
                "underestimated or in the wrong unit."
            )
            limit = MAX_NOISE_RATIO * np.hypot(error, _QUIET_STAR_JITTER * is_auto)
            tests.append(check_upper_limit(jitter, limit, failure))
    return tests


def _compute_normal_scores(data: Data, values: Mapping[str, float]) -> np.ndarray:
    """Return the residuals of one draw, transformed to independent standard normals; shape (n,)."""
    params = group_by_base_name(values)
    scores = apply_whitening(params, data, (data["rv"] - compute_mean_velocity(params, data))[None])[0]
    if "outlier_fraction" in params:
        return scores * np.sqrt(compute_inlier_weights(params, scores))
    if "dof" not in params:
        return scores
    dof = params["dof"]  # Wallace (1959, Ann. Math. Stat. 30, 1121) maps Student's t to a normal
    return np.sign(scores) * (8 * dof + 1) / (8 * dof + 3) * np.sqrt(dof * np.log1p(scores**2 / dof))
