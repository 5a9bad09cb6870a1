"""A check that the data drawn by ``simulate`` follow the likelihood used by ``fit``."""

from dataclasses import replace

import numpy as np

from astroinfer.inference.simulation import simulate_dataset
from astroinfer.model.predictive import compute_pointwise_log_likelihood
from astroinfer.testing.trial import (
    MAX_Z_SCORE,
    CheckFailedError,
    NotApplicableError,
    Trial,
    compute_z_score,
    replace_measurements,
)

_TARGET_ROW_COUNT, _MIN_DATASETS, _MAX_DATASETS = 4000, 24, 200
_STEP = 0.5  # posterior widths


def check_simulator(trial: Trial) -> str:
    """Check that the mean of p(y | θ') / p(y | θ) is one for rows drawn at θ, as holds for any θ'.

    With θ' one step to either side of θ, the ratios' difference detects a bias, and their sum a wrong
    scatter.
    """
    if reason := trial.posterior.likelihood.inexact:
        raise NotApplicableError(
            f"the model says that its likelihood is not its simulator's density: {reason}"
        )
    posterior, rng, centre = trial.posterior, trial.rng(), trial.points[0]
    steps, names = _STEP * np.diag(trial.widths), posterior.space.coordinates
    draws = posterior.named(posterior.evaluate(np.vstack([centre, centre + steps, centre - steps])).values)
    fixed = {name: float(draws[name][0]) for name in names}
    problem = replace(trial.problem, priors={**trial.problem.priors, **fixed})
    dataset_count, ratios = (
        int(np.clip(_TARGET_ROW_COUNT // len(posterior.likelihood), _MIN_DATASETS, _MAX_DATASETS)),
        [],
    )
    for _ in range(dataset_count):
        simulated_problem = replace_measurements(
            trial.problem, simulate_dataset(trial.registry, problem, rng)[1]
        )
        likelihood = trial.registry.get_likelihood(simulated_problem)
        if likelihood.levels:  # the quadrature stays as the fit refined it
            likelihood = replace(posterior.likelihood, rows=likelihood.rows)
        terms = compute_pointwise_log_likelihood(replace(posterior, likelihood=likelihood), draws)
        if not np.isfinite(terms[0]).all():
            raise CheckFailedError(
                "the likelihood calls simulated data impossible at the parameters that made them"
            )
        ratios.append(np.expm1(np.minimum(terms[1:] - terms[0], 50)))
    forward, backward = np.split(np.hstack(ratios), 2)
    bias, scatter = compute_z_score(forward - backward), compute_z_score(forward + backward)
    if not np.abs(bias).max() < MAX_Z_SCORE:
        j = np.abs(bias).argmax()
        raise CheckFailedError(
            f"the likelihood of simulated data leans to {'higher' if bias[j] > 0 else 'lower'} {names[j]} "
            f"than made them, by {abs((forward - backward)[j].sum()) / (2 * _STEP * dataset_count):.2g} of "
            f"its error with the others held fixed ({abs(bias[j]):.0f} standard errors)"
        )
    if not np.abs(scatter).max() < MAX_Z_SCORE:
        j = np.abs(scatter).argmax()
        raise CheckFailedError(
            f"simulated data scatter {'more' if scatter[j] > 0 else 'less'} than the likelihood expects, as "
            f"seen in {names[j]} ({abs(scatter[j]):.0f} standard errors)"
        )
    max_z_score = max(np.abs(bias).max(), np.abs(scatter).max())
    return f"{dataset_count} data sets follow the likelihood (at worst {max_z_score:.1f} standard errors)"
