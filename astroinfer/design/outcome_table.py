"""Discretised outcomes of a candidate, which reduce an expected utility to a sum."""

from dataclasses import dataclass

import numpy as np

from astroinfer.design.forecast import NODES_PER_BATCH, OutcomeKind, PosteriorPredictive

_SAMPLE_COUNT = 512


@dataclass(frozen=True)
class OutcomeTable:
    """Probability of each outcome given each draw.

    Attributes
    ----------
    probability
        Shape (outcomes, draws).
    sampled
        Whether the outcomes are vectors sampled from the predictive distribution instead of quadrature
        nodes.
    resolved
        Whether the node spacing resolves the noise. If not, the table describes a coarser measurement.
    """

    probability: np.ndarray
    sampled: bool = False
    resolved: bool = True

    def compute_marginal(self, weights: np.ndarray) -> np.ndarray:
        """Marginalise the outcome probabilities over the draws.

        Parameters
        ----------
        weights
            Weightings of the draws, shape (n, draws), with rows that sum to 1.

        Returns
        -------
        numpy.ndarray
            Shape (n, outcomes).
        """
        return np.maximum(weights @ self.probability.T, 1e-300)


def tabulate_outcomes(
    predictive: PosteriorPredictive, row: int, rng: np.random.Generator, max_nodes: int
) -> OutcomeTable:
    """Tabulate one candidate's outcomes. For a scalar, double the nodes until they resolve the noise.

    Parameters
    ----------
    predictive
        Posterior predictive distribution of the candidates.
    row
        Index of the candidate.
    rng
        Random number generator.
    max_nodes
        Maximum number of quadrature nodes.

    Returns
    -------
    OutcomeTable
        The outcome probabilities.
    """
    simulated = predictive.simulate(row, rng)[0]
    if predictive.kind == OutcomeKind.VECTOR:
        probability = _exponentiate_scaled(
            predictive.log_density(
                row, simulated[rng.choice(predictive.size, _SAMPLE_COUNT, p=predictive.weights)]
            ),
            1,
        )
        return OutcomeTable(
            probability / (_SAMPLE_COUNT * probability @ predictive.weights)[:, None], sampled=True
        )
    node_count = NODES_PER_BATCH
    while True:
        nodes, widths = _build_nodes(simulated, node_count, predictive.kind == OutcomeKind.COUNT)
        if not predictive.has_known_support:
            is_in_range = (simulated.min() <= nodes) & (nodes <= simulated.max())
            nodes, widths = nodes[is_in_range], widths[is_in_range]
        log_probability = predictive.log_density(row, nodes) + np.log(widths)[:, None]
        probability = _exponentiate_scaled(log_probability, 0)
        total = probability.sum(axis=0)
        resolved = np.abs(total * np.exp(log_probability.max(axis=0)) - 1) @ predictive.weights < 0.005
        if resolved or node_count >= max_nodes:
            return OutcomeTable(probability / total, resolved=resolved)
        node_count *= 2


def _exponentiate_scaled(log_values: np.ndarray, axis: int) -> np.ndarray:
    """Exponentiate `log_values` relative to their maximum along `axis`."""
    # The lower bound excludes subnormal numbers, which are slow, and zeros, whose logarithms are needed.
    return np.exp(np.maximum(log_values - np.maximum(log_values.max(axis=axis, keepdims=True), -1e300), -200))


def _build_nodes(simulated: np.ndarray, count: int, is_discrete: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return midpoint-rule nodes and widths that are uniform in asinh(outcome), to cover heavy tails."""
    low, centre, high = np.quantile(simulated, [0.05, 0.5, 0.95])
    scale = max(high - low, 2.0 * is_discrete) / 2
    limits = np.arcsinh((np.array([simulated.min(), simulated.max()]) - centre) / scale) + np.array(
        [-0.3, 0.3]
    )
    edges = centre + scale * np.sinh(np.linspace(limits[0], limits[1], count + 1))
    if is_discrete:
        edges = (
            np.unique(np.concatenate([np.floor(edges), np.ceil(edges[[-1]]), np.floor(edges[[0]]) - 1])) + 0.5
        )
    midpoints = (edges[1:] + edges[:-1]) / 2
    return (np.rint(midpoints).astype(simulated.dtype) if is_discrete else midpoints), np.diff(edges)
