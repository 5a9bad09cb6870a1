"""Posterior predictive checks and influence diagnostics."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from astroinfer.comparison.criteria import compute_loo_weights, iterate_term_blocks
from astroinfer.comparison.fitted_model import FittedModel
from astroinfer.errors import InputError
from astroinfer.inference.importance.psis import MAX_PARETO_K
from astroinfer.model.hierarchical.interim_priors import INTERIM_PRIOR_COLUMN
from astroinfer.model.predictive import simulate_replicates

SIGNIFICANCE_LEVEL = 0.005  # in either tail of any test
_MAX_ELEMENTS = 20_000_000
_MAX_INFLUENTIAL_ROWS = 10


@dataclass(frozen=True)
class PredictiveCheck:
    """The data and their posterior predictive replicates. Arrays are sorted by `x`.

    Attributes
    ----------
    axis, x
        Name and values of the independent variable.
    tests
        Posterior predictive p-value of each discrepancy statistic.
    band
        The replicates' 2.5, 16, 50, 84 and 97.5 percentiles, shape (5, measurements).
    residual
        The residuals, in predictive standard deviations.
    pit
        Probability integral transform, the fraction of replicates below each measurement.
    """

    axis: str
    x: np.ndarray
    observed: np.ndarray
    band: np.ndarray
    residual: np.ndarray
    pit: np.ndarray
    tests: Mapping[str, float]


def _standardise(values: np.ndarray) -> np.ndarray:
    centred = values - values.mean(axis=-1, keepdims=True)
    return centred / (centred.std(axis=-1, keepdims=True) + 1e-300)


_RESIDUAL_STATISTICS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "worst point": lambda r: np.abs(r).max(axis=-1),
    "skewness": lambda r: (_standardise(r) ** 3).mean(axis=-1),
    "heavy tails": lambda r: (_standardise(r) ** 4).mean(axis=-1),
}


def _compute_rank_autocorrelation(residuals: np.ndarray) -> np.ndarray:
    """Compute the lag-1 rank autocorrelation (unnormalised), which is robust to outliers."""
    ranks = _standardise(np.argsort(np.argsort(residuals)))
    return (ranks[:, 1:] * ranks[:, :-1]).sum(axis=-1)


def run_predictive_check(fitted: FittedModel, rng: np.random.Generator) -> PredictiveCheck:
    """Simulate replicates of the data at posterior draws, and compare discrepancy statistics.

    Parameters
    ----------
    fitted
        The run and its model.
    rng
        Random number generator.

    Returns
    -------
    PredictiveCheck
        The p-values, residuals and predictive intervals.
    """
    posterior, likelihood = fitted.posterior, fitted.posterior.likelihood
    if INTERIM_PRIOR_COLUMN in fitted.run.data.columns:
        raise InputError(
            f"{fitted.name} was fitted to other runs, so it has no data to simulate. Check those."
        )
    observed = likelihood.rows[likelihood.observed]
    # The selection rejects most simulated objects.
    cost = max(observed.size, likelihood.cost) * (10 if likelihood.survey_integral else 1)
    draws = fitted.get_thinned_draws(int(np.clip(_MAX_ELEMENTS // cost, 250, 1000)))
    replicates, reference = (simulate_replicates(posterior, draws, rng).astype(float) for _ in range(2))

    def compute_log_likelihood(z: np.ndarray, values: np.ndarray) -> float:
        rows = {**likelihood.rows, likelihood.observed: np.where(np.isnan(values), observed, values)}
        return float(posterior.with_likelihood(rows=rows).evaluate(z[None], False).log_likelihood[0])

    points = posterior.coordinates(draws)
    log_likelihoods = np.array(
        [compute_log_likelihood(z, values) for z, values in zip(points, replicates, strict=True)]
    )
    tests = {
        "deviance": _compute_p_value(-log_likelihoods, -posterior.evaluate(points, False).log_likelihood)
    }

    return compare_replicates(*_get_independent_variable(fitted), observed, replicates, reference, rng, tests)


def compare_replicates(
    axis: str,
    x: np.ndarray,
    observed: np.ndarray,
    replicates: np.ndarray,
    reference: np.ndarray,
    rng: np.random.Generator,
    tests: Mapping[str, float],
) -> PredictiveCheck:
    """Compare the statistics of the data's residuals with those of replicates.

    Parameters
    ----------
    axis, x
        Name and values of the independent variable, shape (rows,).
    observed
        Shape (rows, ...).
    replicates, reference
        Two data sets for each posterior draw, each of shape (draws, rows, ...).
    rng
        Random number generator.
    tests
        The p-values of other tests, by name.
    """
    tests = dict(tests)
    x = np.broadcast_to(x.reshape(-1, *[1] * (observed.ndim - 1)), observed.shape).ravel()
    order = np.argsort(x, kind="stable")
    order = order[np.isfinite(replicates[0]).ravel()[order]]
    data, replicates, reference = (
        observed.ravel()[order],
        *(values.reshape(len(values), -1)[:, order] for values in (replicates, reference)),
    )
    # Standardise by an independent set: a replicate scaled by its own set could not be as extreme as the
    # data.
    mean, deviation = reference.mean(axis=0), reference.std(axis=0)
    # A rare count may have zero variance.
    deviation = np.where(deviation > 0, deviation, deviation.mean() or 1.0)
    for name, statistic in _RESIDUAL_STATISTICS.items():
        tests[name] = _compute_p_value(
            statistic((replicates - mean) / deviation), statistic((data - mean)[None] / deviation)
        )
    # A replicate contains its draw's deviation from the mean, which resembles serial correlation, so
    # replicates may always exceed well-fitted data. Subtracting a second replicate of the same draw
    # removes that from both sides but loses power, so the paired test is used only for too little
    # correlation.
    unpaired, paired = (
        _compute_p_value(
            _compute_rank_autocorrelation((replicates - origin) / deviation),
            _compute_rank_autocorrelation(np.atleast_2d(data - origin) / deviation),
        )
        for origin in (mean, reference)
    )
    tests["serial correlation"] = unpaired if unpaired < 0.5 else max(min(unpaired, paired), 0.5)
    pit = (replicates < data).mean(axis=0) + rng.uniform(size=len(data)) * (replicates == data).mean(axis=0)
    band = np.percentile(replicates, [2.5, 16, 50, 84, 97.5], axis=0)
    return PredictiveCheck(axis, x[order], data, band, (data - mean) / deviation, pit, tests)


def compute_influence(fitted: FittedModel) -> tuple[np.ndarray, list[dict]]:
    """Estimate each row's influence on the posterior by leave-one-out importance sampling.

    Parameters
    ----------
    fitted
        The run and its model.

    Returns
    -------
    tuple[numpy.ndarray, list[dict]]
        Pareto k, shape (rows,), and a record of each influential row with the parameter that it shifts
        most.
    """
    draws, likelihood = fitted.get_draws_within_budget(2000), fitted.posterior.likelihood
    names = [
        parameter.name
        for parameter in fitted.posterior.parameters
        if parameter.free and not parameter.circular
    ]
    scores = _standardise(np.array([draws[name] for name in names]))
    block_results = [
        (k, -scores @ np.exp(w))
        for w, k in map(compute_loo_weights, iterate_term_blocks(fitted.posterior, draws))
    ]
    k, shifts = (np.concatenate(arrays, axis=-1) for arrays in zip(*block_results, strict=True))
    max_shift = np.abs(shifts).max(axis=0)
    records, x = [], _get_independent_variable(fitted)[1]
    for row in [i for i in np.argsort(-max_shift) if k[i] > MAX_PARETO_K or max_shift[i] > 0.5][
        :_MAX_INFLUENTIAL_ROWS
    ]:
        parameter_index = int(np.abs(shifts[:, row]).argmax())
        label = str(row + 1) if likelihood.labels is None else str(likelihood.labels[row])
        records.append(
            {
                "row": label,
                "at": float(x[row]),
                "pareto_k": float(k[row]),
                "moves": names[parameter_index],
                "by_sd": float(shifts[parameter_index, row]),
            }
        )
    return k, records


def _compute_p_value(replicated: np.ndarray, observed: np.ndarray) -> float:
    """Return the fraction of `replicated` above `observed`, counting ties as half."""
    return float(np.mean(replicated > observed) + np.mean(replicated == observed) / 2)


def _get_independent_variable(fitted: FittedModel) -> tuple[str, np.ndarray]:
    """Return the first required column that is neither measured nor an error, or else the row numbers."""
    likelihood = fitted.posterior.likelihood
    for role in fitted.problem.model.roles:
        is_covariate = role.required and not role.measured and role.name not in likelihood.observed.split(",")
        if (
            is_covariate
            and np.ndim(likelihood.rows.get(role.name, 0)) == 1
            and not role.name.endswith("_error")
        ):
            return role.name, likelihood.rows[role.name]
    return "row", np.arange(1.0, len(likelihood) + 1)
