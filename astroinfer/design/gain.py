"""Expected utility of each individual candidate, with its Monte Carlo error."""

import math
from typing import NamedTuple

import numpy as np

from astroinfer.design.entropy import (
    MAX_BIAS,
    Information,
    estimate_knn_information,
    estimate_normal_information,
)
from astroinfer.design.forecast import OutcomeKind, PosteriorPredictive, iterate_blocks
from astroinfer.design.outcome_table import OutcomeTable, tabulate_outcomes
from astroinfer.design.utility_functions import (
    CustomUtility,
    MarginalInformationGain,
    TabulatedUtility,
    TotalInformationGain,
    Utility,
    compute_expected_utility,
)
from astroinfer.errors import InputError
from astroinfer.runtime.progress import Progress, ignore_progress

ERROR_FLOOR = 1e-4  # nats; the quadrature error
_FOLD_COUNT = 20
_MIN_CELL_SIZE = 150  # minimum number of draws that represent the nuisance parameters in one cell


class Gains(NamedTuple):
    """Expected utilities. Each field has shape (candidates,).

    Attributes
    ----------
    value, error
        The estimate and its Monte Carlo error.
    saturated
        Whether the nearest-neighbour estimator was used, because a sum over N draws would saturate near ln
        N.
    """

    value: np.ndarray
    error: np.ndarray
    saturated: np.ndarray


def estimate_gains(
    predictive: PosteriorPredictive,
    utility: Utility,
    rng: np.random.Generator,
    progress: Progress = ignore_progress,
) -> Gains:
    """Estimate the expected utility of each candidate.

    Parameters
    ----------
    predictive
        Posterior predictive distribution of the candidates.
    utility
        The utility function.
    rng
        Random number generator.
    progress
        Callback that takes a label and the completed fraction.

    Returns
    -------
    Gains
        The estimates. Information is in nats.
    """
    # Freeing a block of this size raises glibc's mmap threshold. Otherwise each temporary array is
    # returned to the system, and the page faults double the run time.
    np.empty(30_000_000, dtype=np.uint8)
    block_results = []
    for block in iterate_blocks(len(predictive)):
        progress("Evaluating candidates", block[0] / len(predictive))
        if predictive.kind == OutcomeKind.NORMAL and isinstance(
            utility, TotalInformationGain | MarginalInformationGain
        ):
            block_results.append(_estimate_normal_gains(predictive, utility, block, rng))
        else:
            block_results.append(
                np.transpose([_estimate_tabulated_gain(predictive, utility, row, rng) for row in block])
            )
    value, error, saturated = np.hstack(block_results)
    if isinstance(utility, CustomUtility):
        return Gains(value, error, saturated > 0)
    return Gains(np.maximum(value, 0), np.hypot(error, ERROR_FLOOR), saturated > 0)


def get_max_nodes(utility: Utility) -> int:
    """Return the maximum number of quadrature nodes.

    Total information requires nodes that resolve the noise. For other utilities, more nodes add mostly
    bias.

    Parameters
    ----------
    utility
        The utility function.
    """
    return 1024 if isinstance(utility, TotalInformationGain) else 256


def _estimate_normal_gains(
    predictive: PosteriorPredictive,
    utility: TotalInformationGain | MarginalInformationGain,
    block: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the value, error and saturation flag of normal outcomes, shape (3, len(block))."""
    mean, deviation = predictive.compute_moments(block)
    information = estimate_normal_information(mean, deviation, rng)
    if isinstance(utility, MarginalInformationGain):
        # Chain rule: I(y; targets) = I(y; all) − I(y; nuisances | targets).
        depth = max(1, int(math.log2(predictive.ess / _MIN_CELL_SIZE)))
        fine, coarse = (
            _estimate_conditional_information(utility, block, mean, deviation, d, rng)
            for d in (depth, depth - 1)
        )
        bias_magnitude = np.hypot(information.bias_magnitude, fine.bias_magnitude) + np.abs(
            fine.value - coarse.value
        )
        terms = information.terms[:, : fine.terms.shape[1]] - fine.terms
        information = Information(
            information.value - fine.value, terms, bias_magnitude, information.saturated | fine.saturated
        )
    error = np.hypot(information.terms.std(axis=1) / math.sqrt(predictive.ess), information.bias_magnitude)
    return np.array([information.value, error, information.saturated])


def _estimate_conditional_information(
    utility: MarginalInformationGain,
    block: np.ndarray,
    mean: np.ndarray,
    deviation: np.ndarray,
    depth: int,
    rng: np.random.Generator,
) -> Information:
    """Estimate the information about the nuisance parameters, conditional on the parameters of interest.

    After removing the linear trend with the parameters of interest, a cell's draws represent the nuisance
    parameters at its centre. This is exact for a linear-Gaussian model at any cell width.
    """
    value_rows = block if len(utility.values) > 1 else block[:1]
    cells = np.array([utility.partition_draws(row, depth) for row in value_rows])
    values = np.array(
        [utility.get_values(row)[indices] for row, indices in zip(value_rows, cells, strict=True)]
    )
    basis = np.linalg.qr(np.concatenate([np.ones((*cells.shape, 1)), values], axis=-1))[0][..., 1:]
    cell_size, rows = cells.shape[-1], np.arange(len(block))[:, None, None]

    def detrend(table: np.ndarray) -> np.ndarray:
        cell_values = table[rows, cells]
        centre = cell_values.mean(axis=-1, keepdims=True)
        residual = (
            cell_values - centre - (cell_values[..., None, :] @ basis @ basis.swapaxes(-1, -2))[..., 0, :]
        )
        return (centre + residual * math.sqrt((cell_size - 1) / (cell_size - 1 - basis.shape[-1]))).reshape(
            -1, cell_size
        )

    information = estimate_normal_information(detrend(mean), np.exp(detrend(np.log(deviation))), rng)
    value, bias_magnitude, saturated = (
        field.reshape(len(block), -1)
        for field in (information.value, information.bias_magnitude, information.saturated)
    )
    terms = np.empty((len(block), cells[0].size))
    terms[rows, cells] = information.terms.reshape(len(block), -1, cell_size)
    return Information(value.mean(axis=1), terms, bias_magnitude.mean(axis=1) / 2, saturated.max(axis=1))


def _estimate_tabulated_gain(
    predictive: PosteriorPredictive, utility: Utility, row: int, rng: np.random.Generator
) -> tuple[float, float, bool]:
    """Return the value, error and saturation flag of one candidate, from a table of its outcomes."""
    table = tabulate_outcomes(predictive, row, rng, get_max_nodes(utility))
    if isinstance(utility, MarginalInformationGain):
        depth = max(2, int(math.log2(predictive.ess / 50)))
        (value, error, bias), (coarse, _, _) = (
            _compute_jackknife(predictive, utility.build_cell_utility(row, d), table)
            for d in (depth, depth - 1)
        )
        # Extrapolate: halving the cells recovers about half of the discretisation loss, until the outcome
        # resolves individual cells.
        correction = value - coarse
        value, error, bias = value + correction, error + abs(correction), max(bias, correction / 2)
    else:
        value, error, bias = _compute_jackknife(predictive, utility, table)
    if isinstance(utility, TotalInformationGain) and (bias > MAX_BIAS or not table.resolved):
        outcomes, log_density = predictive.simulate(row, rng)
        outcomes = outcomes + (not np.any(outcomes % 1)) * rng.uniform(size=outcomes.shape)
        information, terms, bias_magnitude = estimate_knn_information(
            outcomes.reshape(1, predictive.size, -1), -log_density[None]
        )
        return information[0], math.hypot(terms.std() / math.sqrt(predictive.ess), bias_magnitude[0]), True
    # An outcome that resolves individual draws biases every utility upwards.
    if isinstance(utility, CustomUtility) or table.sampled:
        bias = _compute_jackknife(predictive, TotalInformationGain(), table)[2]
    if bias > 4 * MAX_BIAS:
        raise InputError(
            f"Candidate {row + 1} would resolve the run's {predictive.ess:,.0f} effective draws, so "
            f"this utility cannot be estimated from them. Fit again with a larger --ess, or plan for all "
            f"parameters."
        )
    return value, error, False


def _compute_jackknife(
    predictive: PosteriorPredictive, utility: TabulatedUtility, table: OutcomeTable
) -> tuple[float, float, float]:
    """Return the bias-corrected expected utility, its error and the absolute bias, by block jackknife."""
    weights = predictive.weights * (
        (predictive.chain_positions * _FOLD_COUNT).astype(int) != np.arange(-1, _FOLD_COUNT)[:, None]
    )
    values, variances = compute_expected_utility(utility, table, weights / weights.sum(axis=1, keepdims=True))
    bias = (_FOLD_COUNT - 1) * (values[1:].mean() - values[0])
    variance = (_FOLD_COUNT - 1) * values[1:].var() + table.sampled * variances[0] / len(table.probability)
    return values[0] - bias, math.sqrt(variance + bias**2), abs(bias)
