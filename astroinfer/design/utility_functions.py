"""Utility functions of an observation's outcome. Information is in nats.

Each utility scores an `OutcomeTable` under several weightings of the draws at once: jackknife weights, or
the importance weights of rollouts.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from astroinfer.design.outcome_table import OutcomeTable
from astroinfer.errors import InputError, create_unknown_name_error
from astroinfer.model.names import split_name

Draws = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class TotalInformationGain:
    """Information about all the parameters (Lindley 1956)."""

    def compute_scores(self, table: OutcomeTable, weights: np.ndarray) -> np.ndarray:
        """Compute the Kullback-Leibler divergence of the posterior after each outcome.

        Parameters
        ----------
        table
            Outcome probabilities of one candidate.
        weights
            Weightings of the draws, shape (n, draws), with rows that sum to 1.

        Returns
        -------
        numpy.ndarray
            Shape (n, outcomes), in nats.
        """
        marginal = table.compute_marginal(weights)
        return weights @ (table.probability * np.log(table.probability)).T / marginal - np.log(marginal)


@dataclass(frozen=True)
class LabelInformationGain:
    """Information about a discrete label of the draws, such as the model index."""

    labels: np.ndarray

    def compute_scores(self, table: OutcomeTable, weights: np.ndarray) -> np.ndarray:
        """Compute the Kullback-Leibler divergence of the label's distribution after each outcome.

        Parameters
        ----------
        table
            Outcome probabilities of one candidate.
        weights
            Weightings of the draws, shape (n, draws), with rows that sum to 1.

        Returns
        -------
        numpy.ndarray
            Shape (n, outcomes), in nats.
        """
        marginal = table.compute_marginal(weights)
        total = np.zeros_like(marginal)
        for in_group in (self.labels == label for label in np.unique(self.labels)):
            prior = np.maximum(weights[:, in_group].sum(axis=1, keepdims=True), 1e-300)
            posterior = np.maximum(weights[:, in_group] @ table.probability[:, in_group].T / marginal, 1e-300)
            total += posterior * np.log(posterior / prior)
        return total


@dataclass(frozen=True)
class MarginalInformationGain:
    """Information about the parameters of interest, marginalised over the nuisance parameters.

    Attributes
    ----------
    values
        Their draws, shape (candidates, draws, quantities). The first length is 1 if all candidates share
        them.
    """

    values: np.ndarray

    def get_values(self, row: int) -> np.ndarray:
        """Return the draws for one candidate, shape (draws, quantities).

        Parameters
        ----------
        row
            Index of the candidate.
        """
        return self.values[row % len(self.values)]

    def partition_draws(self, row: int, depth: int) -> np.ndarray:
        """Partition the draws into equal cells by median splits on each quantity in turn.

        Parameters
        ----------
        row
            Index of the candidate.
        depth
            Number of splits.

        Returns
        -------
        numpy.ndarray
            Draw indices, shape (2**depth, cell size). Remainder draws are omitted.
        """
        values = self.get_values(row)
        cells = np.arange(len(values) >> depth << depth)[None]
        for level in range(depth):
            order = np.argsort(values[cells, level % values.shape[1]], axis=1, kind="stable")
            cells = np.take_along_axis(cells, order, axis=1).reshape(2 * len(cells), -1)
        return np.sort(cells, axis=1)

    def build_cell_utility(self, row: int, depth: int) -> LabelInformationGain:
        """Return the utility of the cell label, which converges to this utility as `depth` increases.

        Parameters
        ----------
        row
            Index of the candidate.
        depth
            Number of splits.
        """
        cells = self.partition_draws(row, depth)
        labels = np.zeros(self.values.shape[1], dtype=int)
        labels[cells] = np.arange(len(cells))[:, None]
        return LabelInformationGain(labels)


@dataclass(frozen=True)
class CustomUtility:
    """A user-defined function of the posterior. The gain is its expected increase.

    Attributes
    ----------
    function
        Maps the draws by name, and weights of shape (n, draws) whose rows sum to 1, to n utilities. For
        the negative variance of ``k``: ``(weights @ k)**2 - weights @ k**2``.
    """

    function: Callable[[Draws, np.ndarray], np.ndarray]
    draws: Draws

    def compute_scores(self, table: OutcomeTable, weights: np.ndarray) -> np.ndarray:
        """Compute the increase of `function` after each outcome.

        Parameters
        ----------
        table
            Outcome probabilities of one candidate.
        weights
            Weightings of the draws, shape (n, draws), with rows that sum to 1.

        Returns
        -------
        numpy.ndarray
            Shape (n, outcomes).
        """
        increases = []
        for prior, marginal in zip(weights, table.compute_marginal(weights), strict=True):
            posteriors = np.vstack([prior, prior * table.probability / marginal[:, None]])
            utilities = np.asarray(self.function(self.draws, posteriors), dtype=float)
            if utilities.shape != (len(posteriors),) or not np.isfinite(utilities).all():
                raise InputError("The utility must return one finite number for each row of the weights.")
            increases.append(utilities[1:] - utilities[0])
        return np.array(increases)


TabulatedUtility = TotalInformationGain | LabelInformationGain | CustomUtility
Utility = TabulatedUtility | MarginalInformationGain


def compute_expected_utility(
    utility: TabulatedUtility, table: OutcomeTable, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Average a utility over the outcomes.

    Parameters
    ----------
    utility
        The utility function.
    table
        Outcome probabilities of one candidate.
    weights
        Weightings of the draws, shape (n, draws), with rows that sum to 1.

    Returns
    -------
    tuple[numpy.ndarray, numpy.ndarray]
        The mean and the variance over outcomes, each of shape (n,).
    """
    probabilities, scores = table.compute_marginal(weights), utility.compute_scores(table, weights)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    mean = (probabilities * scores).sum(axis=1)
    return mean, (probabilities * (scores - mean[:, None]) ** 2).sum(axis=1)


def expand_parameter_names(about: Sequence[str], draws: Draws) -> list[str]:
    """Expand names to those of free parameters. A name without an index matches all its elements.

    Parameters
    ----------
    about
        Names of the parameters of interest.
    draws
        Draws by parameter name, each of shape (draws,).

    Returns
    -------
    list[str]
        Full parameter names, without duplicates.
    """
    names: dict[str, None] = {}
    for requested in about:
        matches = [name for name in draws if requested in (name, split_name(name)[0])]
        if not matches:
            raise create_unknown_name_error("parameter", requested, draws)
        if not (free_names := [name for name in matches if np.ptp(draws[name]) > 0]):
            raise InputError(f"{requested} is fixed, so its information gain is zero.")
        names |= dict.fromkeys(free_names)
    return list(names)


def build_marginal_utility(about: Sequence[str], draws: Draws) -> MarginalInformationGain:
    """Construct the utility for information about the named parameters.

    Parameters
    ----------
    about
        Names of the parameters of interest.
    draws
        Draws by name, each of shape (draws,) or (candidates, draws).
    """
    values = np.stack(
        np.broadcast_arrays(*(np.atleast_2d(draws[name]) for name in expand_parameter_names(about, draws))),
        axis=-1,
    )
    values = values[:1] if (values == values[:1]).all() else values  # candidates of one object
    return MarginalInformationGain(values - values.mean(axis=1, keepdims=True))
