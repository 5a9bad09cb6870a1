"""Criteria that require refitting: cross-validation and WBIC. Refits start from the run's modes."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from astroinfer.comparison.criteria import Criterion, log_mean_exp
from astroinfer.comparison.fitted_model import FittedModel
from astroinfer.errors import InputError
from astroinfer.model.predictive import compute_pointwise_log_likelihood
from astroinfer.runtime.executor import seeded_map

MAX_REFITS = 500
_SAMPLED_SETS = 20
_ESS = 400
_SCHEMES = "loo, K-fold (such as 10-fold), holdout-PERCENT (holdout-20) or leave-P-out (leave-3-out)"


class RefitError(Exception):
    """A refit did not converge."""


def generate_test_sets(scheme: str, row_count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Generate the test sets of a cross-validation scheme.

    Parameters
    ----------
    scheme
        ``loo``, ``K-fold``, ``holdout-PERCENT`` or ``leave-P-out``.
    row_count
        Number of rows in the likelihood.
    rng
        Random number generator.

    Returns
    -------
    list[numpy.ndarray]
        The held-out row indices of each refit.
    """
    match = re.fullmatch(r"(loo)|(\d+)-fold|hold-?out(?:-(\d+)%?)?|leave-(\d+)-out", scheme.strip().lower())
    if not match:
        raise InputError(f"--cv is '{scheme}', but must be {_SCHEMES}.")
    loo, folds, percent, left_out = match.groups()
    fold_count = row_count if loo or left_out == "1" else int(folds or 0)
    if fold_count > MAX_REFITS:
        raise InputError(
            f"--cv {scheme} needs {fold_count} refits, and the limit is {MAX_REFITS}. Use 10-fold."
        )
    if fold_count or folds:
        test_sets = np.array_split(rng.permutation(row_count), max(fold_count, 1))
    elif left_out:
        test_sets = [rng.permutation(row_count)[: int(left_out)] for _ in range(_SAMPLED_SETS)]
    else:
        test_sets = [rng.permutation(row_count)[: round(row_count * int(percent or 20) / 100)]]
    if not all(0 < len(test_rows) < row_count for test_rows in test_sets):
        raise InputError(f"--cv {scheme} does not split {row_count} rows into some to fit and some to test.")
    return test_sets


def cross_validate(
    fitted: FittedModel,
    test_sets: Sequence[np.ndarray],
    rng: np.random.Generator,
    on_progress: Callable[[float], None],
) -> Criterion:
    """Cross-validate by refitting. Raise `RefitError` if a refit does not converge.

    Parameters
    ----------
    fitted
        The run and its model.
    test_sets
        The held-out row indices of each refit.
    rng
        Random number generator.
    on_progress
        Callback that takes the completed fraction.

    Returns
    -------
    Criterion
        The deviance of the held-out rows, scaled to the size of the data set.
    """
    row_count = len(fitted.posterior.likelihood)

    def compute_log_predictive(test_rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # With the test rows last, correlated terms are conditional on the training rows, never the reverse.
        order = np.concatenate([np.setdiff1d(np.arange(row_count), test_rows), test_rows])
        reordered = fitted.posterior.of_rows(order)
        sample = fitted.sample_variant(
            reordered.weighted(np.arange(row_count) < row_count - len(test_rows)), _ESS, rng
        )
        if sample.failure_reason:
            raise RefitError(sample.failure_reason)
        values = sample.values.reshape(-1, sample.values.shape[-1])
        draws = reordered.named(values[:: -(-len(values) * row_count // 50_000_000)])
        return log_mean_exp(compute_pointwise_log_likelihood(reordered, draws)[:, -len(test_rows) :])

    all_test_rows = np.concatenate(test_sets)
    totals = np.bincount(
        all_test_rows, np.concatenate(seeded_map(compute_log_predictive, test_sets, rng, on_progress))
    )
    unique_test_rows = np.unique(all_test_rows)
    return Criterion.from_terms(
        totals[unique_test_rows]
        / np.bincount(all_test_rows)[unique_test_rows]
        * row_count
        / len(unique_test_rows)
    )


def compute_wbic(fitted: FittedModel, rng: np.random.Generator) -> Criterion:
    """Compute WBIC (Watanabe 2013): the mean deviance with the likelihood raised to the power 1 / ln n.

    Parameters
    ----------
    fitted
        The run and its model.
    rng
        Random number generator.

    Returns
    -------
    Criterion
        The criterion, without pointwise terms.
    """
    posterior, row_count = fitted.posterior, len(fitted.posterior.likelihood)
    if row_count < 3:
        raise InputError("WBIC needs at least three rows.")
    sample = fitted.sample_variant(posterior.weighted(np.full(row_count, 1 / np.log(row_count))), 1000, rng)
    if sample.failure_reason:
        raise RefitError(sample.failure_reason)
    return Criterion(
        -2 * float(posterior.evaluate(sample.points.reshape(-1, posterior.size)).log_likelihood.mean())
    )
