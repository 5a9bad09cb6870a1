"""``astroinfer check``."""

import numpy as np

from astroinfer.api import setup
from astroinfer.api.comparing import create_rng, load_fitted_model
from astroinfer.api.results import load
from astroinfer.comparison import calibration
from astroinfer.comparison.predictive_checks import (
    compare_replicates,
    compute_influence,
    run_predictive_check,
)
from astroinfer.errors import InputError
from astroinfer.files import PathLike
from astroinfer.inference.pipeline import rebuild_problem
from astroinfer.reporting.checks import Check
from astroinfer.runs.run import Run
from astroinfer.runtime.progress import progress_bar
from astroinfer.runtime.scope import numerical_scope

_REPLICATE_COUNT = 1000


@numerical_scope()
def check(
    run: Run | PathLike,
    *,
    calibrate: int | None = None,
    true_errors: float = 1.0,
    model: PathLike | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Check:
    """Test whether a run's model fits its data, and find the influential rows.

    Parameters
    ----------
    run
        A run, or the path of a run file.
    calibrate
        Also fit this many data sets simulated from the priors, and test that the intervals cover the truths.
    true_errors
        The ratio of the simulated errors to the stated ones, to measure the effect of misstated errors on
        coverage.
    model
        The user's model file, if the run used one.
    seed
        The random seed; by default the run's.
    progress
        Whether to show a progress bar.

    Returns
    -------
    Check
    """
    if calibrate is None and true_errors != 1:
        raise InputError("--true-errors applies to the simulated fits. Add --calibrate 200.")
    run = load(run)
    registry = setup.load_run_registry(run, model)
    problem = rebuild_problem(registry, run)
    if (replicate := problem.model.replicate) and calibrate is None and not registry.find_likelihood(problem):
        name, seed = str(run.path or run.model), run.seed if seed is None else setup.resolve_seed(seed)
        if not run.converged:
            raise InputError(f"{name} cannot be used. {run.doubt}")
        rng = np.random.default_rng([seed, 3])
        axis, x, observed, values, _ = replicate(problem, run, _REPLICATE_COUNT, rng)
        comparison = compare_replicates(axis, x, observed, values[::2], values[1::2], rng, {})
        return Check(name, comparison, np.zeros(0), [], None, seed)
    fitted, calibration_result = load_fitted_model(run, model), None
    seed, rng = create_rng(fitted, seed)
    with progress_bar(progress) as bar:
        bar("Simulating", 0.0)
        predictive_checks = run_predictive_check(fitted, rng)
        if calibrate is not None:
            calibration_result = calibration.run_calibration(
                fitted, calibrate, true_errors, rng, lambda fraction: bar("Calibrating", fraction)
            )
        return Check(fitted.name, predictive_checks, *compute_influence(fitted), calibration_result, seed)
