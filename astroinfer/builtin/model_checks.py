"""The model checks of the built-in models.

Their replicates are drawn in NumPy, because compiling a simulator would take a large part of so short a fit.
Each function is a `Model.check`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from astroinfer.comparison.discrepancies import check_noise_scale
from astroinfer.comparison.replicate_tests import select_draws
from astroinfer.model.names import by_base
from astroinfer.sdk import Discrepancy, InputError, Problem, Run, check_replicates

_MAX_REJECTION_ROUNDS = 10_000


def check_gaussian(problem: Problem, run: Run, rng: np.random.Generator) -> list[Discrepancy]:
    """Test the measurements against a Gaussian population."""
    params = _select_params(run, rng)
    return _check_population(
        problem, rng.normal(params["mu"], params["sigma"], _get_shape(problem, params)), rng
    )


def check_beta(problem: Problem, run: Run, rng: np.random.Generator) -> list[Discrepancy]:
    """Test the measurements against a beta population, after any detection probability."""
    params = _select_params(run, rng)
    true_values = _sample_detected(
        problem, params, lambda i: rng.beta(params["a"][i, 0], params["b"][i, 0]), rng
    )
    return _check_population(problem, true_values, rng)


def check_histogram(problem: Problem, run: Run, rng: np.random.Generator) -> list[Discrepancy]:
    """Test the measurements against a histogram, after any detection probability."""
    params, edges = _select_params(run, rng), np.array(run.details["edges"])
    cumulative = np.cumsum(params["fraction"][:-1, :, 0], axis=0)

    def sample_population(indices: np.ndarray) -> np.ndarray:
        bins = np.count_nonzero(cumulative[:, indices] < rng.uniform(size=len(indices)), axis=0)
        return rng.uniform(edges[bins], edges[bins + 1])

    return _check_population(problem, _sample_detected(problem, params, sample_population, rng), rng)


def check_groups(problem: Problem, run: Run, rng: np.random.Generator) -> list[Discrepancy]:
    """Test the values, their deviations from their groups' means, and the scatter within the groups."""
    params, columns = _select_params(run, rng), problem.data.columns
    errors = columns.get("x_error", np.zeros(len(problem.data)))
    rows = np.flatnonzero(np.isfinite(columns["x"] + errors))
    _, owner, sizes = np.unique(columns["group"][rows], return_inverse=True, return_counts=True)
    scales = np.hypot(params["scatter"], errors[rows])
    means = rng.normal(params["mu"], params["sigma"], (len(scales), len(sizes)))
    values = np.vstack([columns["x"][rows], rng.normal(means[:, owner], scales)])
    group_means = np.array([np.bincount(owner, row) for row in values]) / sizes
    is_repeated = sizes[owner] > 1
    deviations = (values - group_means[:, owner])[:, is_repeated]
    tests = _check_rows(values[0], values[1:], "x", rows)
    tests += _check_rows(deviations[0], deviations[1:], "x within its group", rows[is_repeated])
    return tests and tests + check_noise_scale("x", scales, errors[rows])


def check_coin(problem: Problem, run: Run, rng: np.random.Generator) -> list[Discrepancy]:
    """Test the counts against one binomial probability."""
    heads = problem.data.columns["heads"]
    tosses = problem.data.columns.get("tosses", np.ones(len(heads))).astype(int)
    return _check_rows(
        heads, rng.binomial(tosses, _select_params(run, rng)["p"]), "heads", np.arange(len(heads))
    )


def check_polynomial(problem: Problem, run: Run, rng: np.random.Generator) -> list[Discrepancy]:
    """Test the residuals of the polynomial, and its scatter against the stated errors."""
    params, columns = _select_params(run, rng), problem.data.columns
    errors = columns.get("y_error", np.zeros(len(problem.data)))
    mean = np.polynomial.polynomial.polyval(columns["x"] - run.details["centre"], params["c"], tensor=False)
    scales = np.hypot(params["scatter"], errors)
    is_outlier = rng.uniform(size=scales.shape) < params.get("outlier_fraction", 0.0)
    replicates = rng.normal(mean, np.hypot(scales, is_outlier * params.get("outlier_scatter", 0.0)))
    cause = "the degree is probably too low, or the noise is correlated"
    tests = check_replicates(columns["y"], replicates, "y", {"x": columns["x"]}, correlation_cause=cause)
    return tests and tests + check_noise_scale("y", scales, errors)


def _select_params(run: Run, rng: np.random.Generator) -> dict[str, Any]:
    """Return draws by base name, shape (draws, 1), or (elements, draws, 1) for a vector."""
    draws = select_draws(run.draws, len(run.data), rng)
    return by_base({name: values[:, None] for name, values in draws.items()}, np.array)


def _get_shape(problem: Problem, params: Mapping[str, np.ndarray]) -> tuple[int, int]:
    return next(iter(params.values())).shape[-2], len(problem.data)


def _sample_detected(
    problem: Problem,
    params: Mapping[str, np.ndarray],
    sample_population: Callable[[np.ndarray], np.ndarray],
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw detected true values, shape (draws, rows). `sample_population` takes each value's draw index."""
    shape = _get_shape(problem, params)
    knots, probabilities = np.transpose(problem.options["detection"] or [[0.0, 1.0]])
    values = np.empty(shape[0] * shape[1])
    pending = np.arange(len(values))
    for _ in range(_MAX_REJECTION_ROUNDS):
        values[pending] = sample_population(pending // shape[1])
        acceptance = np.interp(values[pending], knots, probabilities / probabilities.max())
        if not len(pending := pending[rng.uniform(size=len(pending)) >= acceptance]):
            return values.reshape(shape)
    raise InputError("almost no simulated object is detected")


def _check_population(
    problem: Problem, true_values: np.ndarray, rng: np.random.Generator
) -> list[Discrepancy]:
    """Add the errors to `true_values`, shape (draws, rows), and test the measurements that are present."""
    x, errors = problem.data.columns["x"], problem.data.columns["x_error"]
    rows = np.flatnonzero(np.isfinite(x + errors))
    return _check_rows(x[rows], rng.normal(true_values[:, rows], errors[rows]), "x", rows)


def _check_rows(
    observed: np.ndarray, replicates: np.ndarray, name: str, rows: np.ndarray
) -> list[Discrepancy]:
    return check_replicates(observed, replicates, name, {}, locate=lambda index: f"row {rows[index] + 1}")
