"""Bayesian decisions: actions that minimise the posterior expected loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from astroinfer.errors import InputError, create_unknown_name_error

Draws = Mapping[str, np.ndarray]
Loss = Callable[[Any, Draws], np.ndarray]
"""Maps one action and the draws by name to the loss under each draw."""

_BATCH_COUNT = 20
_LOSS_FUNCTIONS: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "squared": lambda error, tolerance: error**2,
    "absolute": lambda error, tolerance: np.abs(error),
    "zero-one": lambda error, tolerance: (np.abs(error) > tolerance).astype(float),
}


@dataclass(frozen=True)
class EstimateLoss:
    """Loss of a point estimate of one parameter. Zero-one loss is 0 for an error within `tolerance`."""

    name: str
    parameter: str
    tolerance: float = 0.0

    @classmethod
    def from_name(
        cls, name: str, about: Sequence[str], draws: Draws, tolerance: float | None = None
    ) -> EstimateLoss:
        """Validate the arguments and construct a loss.

        Parameters
        ----------
        name
            ``squared``, ``absolute`` or ``zero-one``.
        about
            The name of exactly one parameter.
        draws
            Draws by parameter name, each of shape (draws,).
        tolerance
            Half-width of zero-one loss, in the parameter's unit. By default, the interquartile range times
            N^(-1/7) for N draws.
        """
        if name not in _LOSS_FUNCTIONS:
            raise create_unknown_name_error("loss", name, _LOSS_FUNCTIONS)
        if len(about) != 1:
            raise InputError(f"{name.capitalize()} loss is that of one parameter. Name it with --about.")
        if about[0] not in draws:
            raise create_unknown_name_error("parameter", about[0], draws)
        if tolerance is None:
            low, high = np.quantile(draws[about[0]], [0.25, 0.75])
            tolerance = (high - low) * len(draws[about[0]]) ** (-1 / 7)
        elif not (name == "zero-one" and 0 < tolerance < np.inf):
            raise InputError("--tolerance must be above 0, and is only for zero-one loss.")
        return cls(name, about[0], float(tolerance))

    def __call__(self, action: Any, draws: Draws) -> np.ndarray:
        return _LOSS_FUNCTIONS[self.name](draws[self.parameter] - action, self.tolerance)

    def get_quantile_estimates(self, draws: Draws, count: int) -> np.ndarray:
        """Return candidate estimates at evenly spaced posterior quantiles.

        Parameters
        ----------
        draws
            Draws by parameter name, each of shape (draws,).
        count
            Number of estimates.
        """
        return np.quantile(draws[self.parameter], (np.arange(count) + 0.5) / count)

    def compute_utility(self, draws: Draws, weights: np.ndarray) -> np.ndarray:
        """Compute the negative minimum expected loss, as a function for `CustomUtility`.

        Parameters
        ----------
        draws
            Draws by parameter name, each of shape (draws,).
        weights
            Weightings of the draws, shape (n, draws), with rows that sum to 1.

        Returns
        -------
        numpy.ndarray
            One utility for each weighting, shape (n,).
        """
        if self.name == "squared":
            centred = draws[self.parameter] - draws[self.parameter].mean()
            return (weights @ centred) ** 2 - weights @ centred**2
        return -(weights @ self(self.get_quantile_estimates(draws, 100)[:, None], draws).T).min(axis=1)


class ActionLosses(NamedTuple):
    """Expected losses of several actions. Arrays have shape (actions,).

    Attributes
    ----------
    expected, error
        Posterior expected loss and its Monte Carlo error.
    win_fraction
        Fraction of bootstrap resamples in which the action has the lowest loss.
    """

    actions: Sequence[Any]
    expected: np.ndarray
    error: np.ndarray
    win_fraction: np.ndarray


def compute_expected_losses(loss: Loss, actions: Sequence[Any], draws: Draws) -> ActionLosses:
    """Compute each action's expected loss. Errors use batch means, to allow for autocorrelation.

    Parameters
    ----------
    loss
        The loss function.
    actions
        The actions to evaluate.
    draws
        Draws by parameter name, each of shape (draws,).

    Returns
    -------
    ActionLosses
        The expected losses with their errors.
    """
    draw_count = len(next(iter(draws.values())))
    edges = np.linspace(0, draw_count, _BATCH_COUNT + 1).astype(int)
    sums = np.empty((len(actions), _BATCH_COUNT))
    for i, action in enumerate(actions):
        losses = np.asarray(loss(action, draws), dtype=float)
        if losses.shape not in ((), (draw_count,)) or not np.isfinite(losses).all():
            raise InputError(f"The loss of the action {action} must be a finite number for each draw.")
        sums[i] = np.add.reduceat(np.broadcast_to(losses, draw_count), edges[:-1])
    means = sums / np.diff(edges)
    bootstrap_counts = np.random.default_rng(0).multinomial(
        _BATCH_COUNT, np.full(_BATCH_COUNT, 1 / _BATCH_COUNT), 400
    )
    win_fraction = np.bincount((means @ bootstrap_counts.T).argmin(axis=0), minlength=len(actions)) / len(
        bootstrap_counts
    )
    return ActionLosses(
        actions,
        sums.sum(axis=1) / draw_count,
        means.std(axis=1, ddof=1) / np.sqrt(_BATCH_COUNT),
        win_fraction,
    )


def evaluate_point_estimates(loss: EstimateLoss, draws: Draws) -> ActionLosses:
    """Evaluate point estimates on a quantile grid that is refined around the minimum loss.

    Parameters
    ----------
    loss
        The loss function.
    draws
        Draws by parameter name, each of shape (draws,).

    Returns
    -------
    ActionLosses
        The estimates and their expected losses.
    """
    values = draws[loss.parameter]
    coarse = np.concatenate([[values.min()], loss.get_quantile_estimates(draws, 400), [values.max()]])
    best_index = int(compute_expected_losses(loss, coarse.tolist(), draws).expected.argmin())
    fine = np.linspace(coarse[max(best_index - 3, 0)], coarse[min(best_index + 3, len(coarse) - 1)], 200)
    return compute_expected_losses(loss, np.union1d(coarse, fine).tolist(), draws)
