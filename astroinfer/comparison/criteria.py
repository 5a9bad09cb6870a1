"""Information criteria, on the deviance scale (Gelman, Hwang & Vehtari 2014; Vehtari, Gelman & Gabry 2017).

A term is one row of the log-likelihood: a datum conditional on all others or, for a hierarchy, a new object
with its latent values marginalised and the selection normaliser included.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from astroinfer.comparison.fitted_model import FittedModel
from astroinfer.inference.importance.psis import smooth_log_weights
from astroinfer.inference.optimize.newton import find_mode
from astroinfer.model.likelihood import Data, Params
from astroinfer.model.posterior import Posterior
from astroinfer.model.predictive import compute_pointwise_log_likelihood

MAX_DRAWS = 4000
_MAX_BLOCK_ELEMENTS = 20_000_000  # draws times rows in memory at once
_LIKELIHOOD_EXPONENT = 1e4  # likelihood exponent at which the priors no longer shift the maximum


@dataclass(frozen=True)
class Criterion:
    """An information criterion's value, its effective number of parameters, and its pointwise terms."""

    value: float
    penalty: float | None = None
    terms: np.ndarray | None = None

    @classmethod
    def from_terms(cls, log_predictive: np.ndarray, penalty: float | None = None) -> Criterion:
        """Construct a criterion on the deviance scale.

        Parameters
        ----------
        log_predictive
            Log predictive density of each row, shape (rows,).
        penalty
            Effective number of parameters.
        """
        return cls(float(-2 * log_predictive.sum()), penalty, -2 * log_predictive)


@dataclass(frozen=True)
class _LeaveOneOutOutcome:
    """Outcome function whose terms are conditional on all other rows. Independent rows are unchanged."""

    outcome: Any

    def __call__(self, params: Params, data: Data) -> Any:
        distribution = self.outcome(params, data)
        if hasattr(distribution, "given_the_rest"):
            distribution.log_prob = lambda observed: distribution.given_the_rest(observed, data["weight"] > 0)
        return distribution

    def width(self, data: Data) -> int:
        return self.outcome.width(data) if hasattr(self.outcome, "width") else 1


def iterate_term_blocks(posterior: Posterior, draws: Mapping[str, np.ndarray]) -> Iterator[np.ndarray]:
    """Yield each row's log-likelihood conditional on the others, in blocks of shape (draws, rows).

    Parameters
    ----------
    posterior
        The posterior density.
    draws
        Draws by parameter name, each of shape (draws,).
    """
    row_count = len(posterior.likelihood)  # only a hierarchy's rows are guaranteed to be independent
    block_size = (
        _MAX_BLOCK_ELEMENTS // len(next(iter(draws.values()))) if posterior.likelihood.levels else row_count
    )
    for start in range(0, row_count, block_size):
        block = posterior.of_rows(slice(start, start + block_size))
        yield compute_pointwise_log_likelihood(
            block.with_likelihood(outcome=_LeaveOneOutOutcome(block.likelihood.outcome)), draws
        )


def log_mean_exp(log_values: np.ndarray) -> np.ndarray:
    """Compute ``log(mean(exp(log_values)))`` along the first axis, without overflow.

    Parameters
    ----------
    log_values
        An array of logarithms.
    """
    maximum = log_values.max(axis=0)
    return maximum + np.log(np.exp(log_values - maximum).mean(axis=0))


def compute_loo_weights(terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute Pareto-smoothed leave-one-out importance weights.

    Parameters
    ----------
    terms
        Pointwise log-likelihood, shape (draws, rows).

    Returns
    -------
    tuple[numpy.ndarray, numpy.ndarray]
        Normalised log weights, shape (draws, rows), and Pareto k, shape (rows,).
    """
    smoothed = [
        smooth_log_weights(-column) if np.ptp(column) > 1e-9 else (column * 0 - np.log(len(column)), 0.0)
        for column in terms.T
    ]
    return np.transpose([weights for weights, _ in smoothed]), np.array([k for _, k in smoothed])


def compute_predictive_criteria(fitted: FittedModel) -> tuple[dict[str, Criterion], np.ndarray]:
    """Compute PSIS-LOO, WAIC1 and WAIC2.

    Parameters
    ----------
    fitted
        The run and its model.

    Returns
    -------
    tuple[dict[str, Criterion], numpy.ndarray]
        The criteria by name, and Pareto k, shape (rows,).
    """
    block_results = []
    for terms in iterate_term_blocks(fitted.posterior, fitted.get_draws_within_budget(MAX_DRAWS)):
        log_weights, k = compute_loo_weights(terms)
        loo_terms = log_mean_exp(terms + log_weights) + np.log(len(terms))
        block_results.append(
            [log_mean_exp(terms), terms.mean(axis=0), terms.var(axis=0, ddof=1), loo_terms, k]
        )
    lppd, mean, variance, loo_terms, k = np.concatenate(block_results, axis=1)
    penalties = {"waic1": 2 * (lppd - mean), "waic2": variance, "loo": lppd - loo_terms}
    return {name: Criterion.from_terms(lppd - p, float(p.sum())) for name, p in penalties.items()}, k


def compute_plug_in_criteria(fitted: FittedModel) -> dict[str, Criterion]:
    """Compute AIC and BIC at the maximum likelihood within the priors, and DIC at the posterior mean.

    Parameters
    ----------
    fitted
        The run and its model.

    Returns
    -------
    dict[str, Criterion]
        The criteria by name.
    """
    posterior, row_count, d = fitted.posterior, len(fitted.posterior.likelihood), fitted.posterior.size
    points = posterior.coordinates(fitted.get_draws_within_budget(MAX_DRAWS))
    log_likelihoods = posterior.evaluate(points, False).log_likelihood
    annealed = posterior.weighted(np.full(row_count, _LIKELIHOOD_EXPONENT))
    starts = points[np.argsort(-log_likelihoods)[: 1 if fitted.is_expensive else 3]]
    maxima = [find_mode(annealed, z, steps=200, gain=1e-3 * _LIKELIHOOD_EXPONENT).position for z in starts]
    max_log_likelihood = max(log_likelihoods.max(), posterior.evaluate(np.array(maxima)).log_likelihood.max())

    # For a model's custom transforms, average the coordinates, which are better behaved than the angles.
    centre = posterior.coordinates({name: x.mean() for name, x in fitted.run.mode_draws().items()})
    interval_count = sum(len(interval.owns) for interval in posterior.space.intervals)
    centre[interval_count:] = fitted.modes[0].position[interval_count:]
    log_likelihood_at_mean = float(posterior.evaluate(centre[None]).log_likelihood[0])
    penalties = {
        "dic1": 2 * (log_likelihood_at_mean - float(log_likelihoods.mean())),
        "dic2": 2 * float(log_likelihoods.var(ddof=1)),
    }
    return {
        "aic": Criterion(float(-2 * max_log_likelihood + 2 * d), d),
        "bic": Criterion(float(-2 * max_log_likelihood + d * np.log(row_count)), d),
        **{name: Criterion(-2 * log_likelihood_at_mean + 2 * p, p) for name, p in penalties.items()},
    }
