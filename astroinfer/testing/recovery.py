"""Checks that fits of simulated data recover the true values. They also test a model's kernel and search."""

from dataclasses import replace

import numpy as np

from astroinfer.inference.pipeline import run_inference
from astroinfer.inference.simulation import simulate_dataset
from astroinfer.testing.trial import (
    MAX_Z_SCORE,
    CheckFailedError,
    NotApplicableError,
    Trial,
    compute_z_score,
    replace_measurements,
)

_OBJECT_COUNT = 300
_MAX_EXCESS = 2.0  # standard deviations past the last draw, which is itself three or more from the mean


def check_recovery(trial: Trial) -> str:
    """Fit a data set simulated at the run's most central draw, or a catalogue of simulated objects."""
    run, rng = trial.run, trial.rng()
    if not trial.has_likelihood and run.objects and run.objects.draws:
        return _check_rank_uniformity(trial)
    free = {name: x for name, x in run.mode_draws().items() if run.quantities[name].is_free}
    if not free:
        raise NotApplicableError("no parameter has a prior that the core can fix")
    central_index = np.argmin(sum(((x - np.median(x)) / (x.std() or 1)) ** 2 for x in free.values()))
    truth = {name: float(run.draws[name][run.stats["mode"].ravel() == 0][central_index]) for name in free}
    fixed = replace(trial.problem, priors={**trial.problem.priors, **truth})
    simulated_problem = replace_measurements(trial.problem, simulate_dataset(trial.registry, fixed, rng)[1])
    refit, z_scores = run_inference(trial.registry, simulated_problem, seed=run.seed, ess=run.ess), []
    for name, true_value in truth.items():
        residuals = refit.draws[name] - true_value
        residuals = (residuals + np.pi) % (2 * np.pi) - np.pi if run.quantities[name].circular else residuals
        if not max(residuals.min(), -residuals.max()) < _MAX_EXCESS * residuals.std():
            raise CheckFailedError(
                f"data simulated with {name} = {true_value:.8g} give {true_value + residuals.mean():.8g} ± "
                f"{residuals.std():.2g}"
            )
        z_scores.append((abs(residuals.mean()) / residuals.std(), name))
    return "a fit of simulated data finds the truth (at worst {:.1f} standard deviations, in {})".format(
        *max(z_scores)
    )


def _check_rank_uniformity(trial: Trial) -> str:
    """Check that true values drawn from the priors have uniform posterior ranks (Talts et al. 2018)."""
    problem, rng = trial.problem, trial.rng()
    rows = np.resize(rng.permutation(len(problem.data)), _OBJECT_COUNT)
    columns = {name: column[rows] for name, column in problem.data.columns.items()}
    problem = replace(problem, data=replace(problem.data, columns=columns))
    simulated_columns = simulate_dataset(trial.registry, problem, rng)[1]
    objects = run_inference(
        trial.registry,
        replace_measurements(problem, simulated_columns),
        seed=trial.run.seed,
        ess=trial.run.ess,
    ).objects
    draws, compared = objects.draws if objects else {}, []
    for name in (name for name in draws if f"{name}_true" in simulated_columns):
        varies = np.ptp(draws[name], axis=1) > 0
        if varies.sum() < _OBJECT_COUNT / 2:
            continue
        ranks = (draws[name] < simulated_columns[f"{name}_true"][:, None]).mean(axis=1)[varies]
        for defect, terms in (
            ("biased", ranks - 0.5),
            ("too narrow or too wide", np.abs(ranks - 0.5) - 0.25),
        ):
            if not abs(z_score := compute_z_score(terms)) < MAX_Z_SCORE:
                raise CheckFailedError(
                    f"simulated objects' posteriors of {name} are {defect} ({abs(z_score):.0f} standard "
                    "errors)"
                )
        compared.append(name)
    if not compared:
        raise NotApplicableError(
            "there is no likelihood, and the simulator gives no NAME_true for the objects' draws"
        )
    return (
        f"the true {', '.join(compared)} of {_OBJECT_COUNT} simulated objects rank evenly in their posteriors"
    )
