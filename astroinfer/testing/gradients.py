"""A check of the posterior's gradient against finite differences."""

import numpy as np

from astroinfer.model.names import format_named_values
from astroinfer.testing.trial import CheckFailedError, NotApplicableError, Trial

TOLERANCE = 1e-3
_POINT_COUNT, _PRIOR_DRAWS = 4, 64
# In posterior standard deviations. Large steps tolerate rounding, and small ones a non-smooth density.
_STEPS = np.array([1e-1, 1e-2, 1e-3, 1e-5])
_STENCIL, _WEIGHTS = np.array([-2, -1, 1, 2]), np.array([1, -8, 8, -1]) / 12


def check_gradients(trial: Trial) -> str:
    """Compare the gradient with finite differences at posterior draws, and check it is finite at prior
    draws.
    """
    posterior, rng = trial.posterior, trial.rng()
    if not posterior.likelihood.traceable:
        raise NotApplicableError("the model is plain NumPy, and takes only gradient-free methods")
    prior_evaluation = posterior.check(posterior.evaluate(posterior.sample_prior(rng, _PRIOR_DRAWS)))
    for i in np.flatnonzero(
        np.isfinite(prior_evaluation.log_density) & ~np.isfinite(prior_evaluation.gradient).all(axis=1)
    )[:1]:
        raise CheckFailedError(
            "the gradient is not finite at "
            f"{format_named_values(posterior.named(prior_evaluation.values[i]))}. Look for "
            "a jnp.where whose unused branch is NaN"
        )
    points, widths = rng.choice(trial.points, _POINT_COUNT, replace=False), trial.widths
    shifts = _STEPS[:, None, None, None] * _STENCIL[:, None] * np.diag(widths)[:, None]
    stencil_points = points[:, None, None, None] + shifts  # (points, steps, coordinates, stencil, d)
    log_densities = posterior.evaluate(stencil_points.reshape(-1, posterior.size)).log_density.reshape(
        stencil_points.shape[:-1]
    )
    numerical, analytic = (
        log_densities @ _WEIGHTS / _STEPS[:, None],
        posterior.evaluate(points).gradient * widths,
    )
    differences = np.nan_to_num(np.abs(numerical - analytic[:, None]), nan=np.inf).min(axis=1)
    errors = np.nan_to_num(differences / np.maximum(np.abs(analytic), 1), nan=np.inf)
    i, j = np.unravel_index(errors.argmax(), errors.shape)
    if errors[i, j] > TOLERANCE:
        has_fixed_nodes = getattr(posterior.likelihood.outcome, "rule", None) is not None
        raise CheckFailedError(
            f"along {posterior.space.coordinates[j]}, the gradient is {analytic[i, j] / widths[j]:.6g}, but "
            f"differences give {numerical[i, 1, j] / widths[j]:.6g}. Look at any custom_jvp or stop_gradient"
            + ", or set Levels.exact_gradient, as the quadrature's nodes are otherwise constant"
            * has_fixed_nodes
        )
    return f"within {errors.max():.0e} of finite differences, and finite across the prior"
