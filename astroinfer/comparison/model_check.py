"""The model check that follows every fit: a quick posterior predictive check. See docs/comparison.md."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from astroinfer.comparison.discrepancies import check_noise_scale
from astroinfer.comparison.replicate_tests import check_replicates, impute_limits, select_draws
from astroinfer.errors import InputError
from astroinfer.inference.pipeline import rebuild_problem
from astroinfer.model.definition import Problem
from astroinfer.model.discrepancy import Discrepancy
from astroinfer.model.hierarchical.interim_priors import INTERIM_PRIOR_COLUMN
from astroinfer.model.likelihood import Likelihood
from astroinfer.model.predictive import simulate_with_noise_scales
from astroinfer.registry.discovery import Registry
from astroinfer.runs.model_check import ModelCheck
from astroinfer.runs.run import Run

FALSE_ALARM_PROBABILITY = 0.005  # divided equally among a model's tests
_REJECTION_COST = 20  # the typical number of proposals for each selected object
_MAX_COVARIATES = 4


def attach_model_check(registry: Registry, run: Run) -> Run:
    """Test a run's model against its data. The run's seed repeats the result.

    Parameters
    ----------
    registry
        The loaded plugins.
    run
        A finished fit.

    Returns
    -------
    Run
        `run` with its `model_check`. If no check applies, `passed` is None and `reason` says why.
    """
    try:
        model_check = combine_discrepancies(_compute_discrepancies(registry, run))
    except InputError as error:
        model_check = ModelCheck(reason=str(error).rstrip("."))
    except Exception as error:  # a fault in a plugin's check must not lose the fit
        model_check = ModelCheck(reason=f"the check raised {type(error).__name__}: {error}".rstrip("."))
    if model_check.passed and not run.converged:
        model_check = ModelCheck(reason="the fit did not converge")
    return replace(run, model_check=model_check)


def combine_discrepancies(discrepancies: Sequence[Discrepancy]) -> ModelCheck:
    """Return the result of the tests `discrepancies`, under Bonferroni's correction."""
    if not discrepancies:
        return ModelCheck(reason="there are too few data to test the model")
    threshold = FALSE_ALARM_PROBABILITY / len(discrepancies)
    failures = tuple(test.failure for test in discrepancies if test.p_value < threshold)
    if not failures and not all(np.isfinite(test.p_value) for test in discrepancies):
        return ModelCheck(reason="a test's p-value is not finite")
    return ModelCheck(not failures, failures)


def _compute_discrepancies(registry: Registry, run: Run) -> Sequence[Discrepancy]:
    if run.point:
        raise InputError("a point estimate has no posterior draws")
    if INTERIM_PRIOR_COLUMN in run.data.columns:
        raise InputError("the model was fitted to stored runs, so there are no measurements to replicate")
    problem, rng = rebuild_problem(registry, run), np.random.default_rng([run.seed, 4])
    if problem.model.check:
        return problem.model.check(problem, run, rng)
    if (likelihood := registry.find_likelihood(problem)) is None:
        raise InputError("the model has neither a likelihood nor a check of its own")
    return _check_likelihood(problem, likelihood, run, rng)


def _check_likelihood(
    problem: Problem, likelihood: Likelihood, run: Run, rng: np.random.Generator
) -> list[Discrepancy]:
    """Test each observed column against replicates that are simulated from `likelihood`."""
    observed = np.asarray(likelihood.rows[likelihood.observed], dtype=float)
    uses_rejection = likelihood.integral is not None
    draws = select_draws(run.draws, observed.size * (_REJECTION_COST if uses_rejection else 1), rng)
    replicates, noise_scales = simulate_with_noise_scales(likelihood, draws, rng)
    names, tests = likelihood.observed.split(","), []
    columns = np.arange(observed.size).reshape(-1, len(names)).T
    observed, replicates = observed.ravel(), replicates.reshape(len(replicates), -1)
    is_limit = np.isinf(noise_scales)
    observed = impute_limits(observed, replicates, np.where(is_limit, np.sign(noise_scales), 0.0)[0].ravel())
    noise_scales = np.where(is_limit, np.nan, noise_scales)
    covariates = _get_covariates(problem, likelihood)
    if is_limit.any():  # the column that flags limits is correlated with the residuals by construction
        covariates = {name: column for name, column in covariates.items() if len(np.unique(column)) > 2}
    for name, elements in zip(names, columns, strict=True):
        is_present = np.isfinite(observed[elements]) & np.isfinite(replicates[:, elements]).all(axis=0)
        present, row_width = elements[is_present], observed.size // len(likelihood)

        def locate_element(index: int, rows: np.ndarray = present // row_width) -> str:
            labels = likelihood.labels
            return f"fitted row {rows[index] + 1}" if labels is None else f"'{labels[rows[index]]}'"

        tests += check_replicates(
            observed[present],
            replicates[:, present],
            name,
            {axis: x[is_present] for axis, x in covariates.items() if x.size == len(elements)},
            locate=locate_element,
        )
        errors = np.ravel(likelihood.rows.get(f"{name}_error", ()))
        if tests and errors.size == len(elements):
            scales = noise_scales.reshape(len(replicates), -1)[:, present]
            tests += check_noise_scale(name, scales, errors[is_present])
    return tests


def _get_covariates(problem: Problem, likelihood: Likelihood) -> Mapping[str, Any]:
    """Return the first few required columns that are neither measurements nor errors, flattened."""
    names = [
        role.name
        for role in problem.model.roles
        if role.required
        and not role.measured
        and not role.name.endswith("_error")
        and role.name in likelihood.rows.keys() - likelihood.observed.split(",")
    ]
    return {name: np.ravel(likelihood.rows[name]) for name in names[:_MAX_COVARIATES]}
