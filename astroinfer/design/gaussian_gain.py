"""Sequential information gains under a joint normal approximation of the outcomes.

Conditioning a normal distribution is one step of a Cholesky factorisation, independent of the observed
value. The estimate therefore does not saturate, and supports noise shared between candidates. The normal
distribution has maximum entropy for its covariance, so gains are overestimated for strongly nonlinear
models.
"""

from collections.abc import Callable

import numpy as np

from astroinfer.design.forecast import PosteriorPredictive, iterate_blocks
from astroinfer.design.utility_functions import MarginalInformationGain, Utility
from astroinfer.model.design import VectorMoments

Covariance = Callable[[int], np.ndarray]
_MAX_VECTOR_VALUES = 200_000  # candidates times draws


class _ConditionalVariances:
    """Variance of each outcome conditional on the selected candidates, by Cholesky updates."""

    def __init__(self, variance: np.ndarray, covariance: Covariance, initial_factor: np.ndarray) -> None:
        self.covariance, self.factor, self.count = covariance, initial_factor, len(initial_factor)
        self.variance = variance - (initial_factor**2).sum(axis=0)

    def condition_on(self, row: int) -> None:
        if self.count == len(self.factor):
            self.factor = np.pad(self.factor, ((0, 16 + self.count // 2), (0, 0)))
        factor = self.factor[: self.count]
        self.factor[self.count] = (self.covariance(row) - factor[:, row] @ factor) / np.sqrt(
            self.variance[row]
        )
        self.variance = np.maximum(self.variance - self.factor[self.count] ** 2, 1e-15 * self.variance)
        self.count += 1


class GaussianGains:
    """Gains as half the log ratio of each outcome's variance to its variance given the target parameters."""

    def __init__(
        self,
        predictive: PosteriorPredictive,
        utility: Utility,
        max_draws: int,
        shared_noise: Covariance | None,
    ) -> None:
        """Compute the outcomes' moments.

        Parameters
        ----------
        predictive
            Posterior predictive distribution of the candidates.
        utility
            The utility function.
        max_draws
            Maximum number of draws to store. Memory scales with this times the number of candidates.
        shared_noise
            As in `Offer`.
        """
        draw_indices = np.linspace(0, predictive.size - 1, min(max_draws, predictive.size)).astype(int)
        weights = predictive.weights[draw_indices] / predictive.weights[draw_indices].sum()
        centred_means = np.empty((len(predictive), len(draw_indices)))
        noise_variance = np.empty(len(predictive))
        for block in iterate_blocks(len(predictive)):
            mean, deviation = (moment[:, draw_indices] for moment in predictive.compute_moments(block))
            centred_means[block] = (mean - (mean @ weights)[:, None]) * np.sqrt(weights)
            noise_variance[block] = deviation**2 @ weights
        self.centred_means, self.ess = centred_means, min(predictive.ess, len(draw_indices))

        def get_noise_covariance(row: int) -> np.ndarray:
            if predictive.correlation:
                return predictive.correlation(row) * np.sqrt(noise_variance * noise_variance[row])
            return shared_noise(row) if shared_noise else np.zeros(len(noise_variance))

        def get_covariance(row: int) -> np.ndarray:
            return centred_means @ centred_means[row] + get_noise_covariance(row)

        total_variance = noise_variance + np.einsum("cn,cn->c", centred_means, centred_means)
        empty_factor = np.zeros((0, len(noise_variance)))
        self.marginal = _ConditionalVariances(total_variance, get_covariance, empty_factor)
        if isinstance(utility, MarginalInformationGain):
            self.conditional = _ConditionalVariances(
                total_variance, get_covariance, _project_on_targets(utility, centred_means, draw_indices)
            )
        else:
            self.conditional = _ConditionalVariances(noise_variance, get_noise_covariance, empty_factor)
        self.has_white_noise = not (
            shared_noise or predictive.correlation or isinstance(utility, MarginalInformationGain)
        )
        self.individual_gains = self.value
        self.nonlinear_variance = _compute_nonlinear_variance(centred_means, predictive.dimension)

    @property
    def value(self) -> np.ndarray:
        """Each candidate's gain in nats, given those selected. NaN if the outcome's moments are undefined."""
        return np.maximum(0.5 * np.log(self.marginal.variance / self.conditional.variance), 0)

    @property
    def nonlinearity_error(self) -> np.ndarray:
        """The part of `value` that may result from treating nonlinear variation as additional dimensions."""
        return 0.5 * np.log1p(self.nonlinear_variance / self.conditional.variance)

    def compute_error(self, row: int) -> float:
        """Return the Monte Carlo error of one `value` in nats, as for a correlation coefficient.

        Parameters
        ----------
        row
            Index of the candidate.
        """
        squares = self.centred_means[row] ** 2
        relative = squares.std() / max(squares.mean(), 1e-300) / np.sqrt(self.ess)
        return float(
            relative * np.sqrt(max(1 - self.conditional.variance[row] / self.marginal.variance[row], 0) / 2)
        )

    def condition_on(self, row: int) -> None:
        """Condition on a selected candidate.

        Parameters
        ----------
        row
            Index of the candidate.
        """
        self.marginal.condition_on(row)
        if not self.has_white_noise:
            self.conditional.condition_on(row)


class VectorGaussianGains:
    """`GaussianGains` for vector outcomes, with means that are linear in a few standard normal variables.

    The variables are the leading principal components of the means over the draws, and the noise that all
    candidates share. Each selection adds its Fisher information to their precision matrix.

    Parameters
    ----------
    predictive
        Posterior predictive distribution of the candidates.
    utility
        The utility function.
    vector_moments
        As in `Offer`.
    """

    def __init__(
        self, predictive: PosteriorPredictive, utility: Utility, vector_moments: VectorMoments
    ) -> None:
        draw_count = min(predictive.size, int(np.clip(_MAX_VECTOR_VALUES // len(predictive), 100, 1000)))
        draw_indices = np.linspace(0, predictive.size - 1, draw_count).astype(int)
        means, deviations, shared_deviations = vector_moments(draw_indices)
        deviations = np.maximum(deviations, 1e-150)[..., None]
        centred = (means - means.mean(axis=-1, keepdims=True)) / deviations / np.sqrt(draw_count)
        stacked = centred.reshape(-1, draw_count)
        basis = np.linalg.svd(stacked[:: 1 + len(stacked) // 500], full_matrices=False)[2][
            : predictive.dimension
        ].T
        jacobians = np.concatenate([centred @ basis, shared_deviations[..., None] / deviations], axis=-1)
        self._information, self._precision = jacobians.mT @ jacobians, np.eye(jacobians.shape[-1])
        self._loadings = None
        if isinstance(utility, MarginalInformationGain):
            targets = np.linalg.qr(
                np.column_stack([np.ones(draw_count), utility.get_values(0)[draw_indices]])
            )[0]
            self._loadings = np.pad(basis.T @ targets[:, 1:], ((0, 1), (0, 0)))
        self._ess, self.individual_gains = min(predictive.ess, draw_count), self.value
        nonlinear_variance = (centred**2).sum(axis=(1, 2)) - (jacobians[..., :-1] ** 2).sum(axis=(1, 2))
        self.nonlinearity_error = 0.5 * np.log1p(np.maximum(nonlinear_variance, 0))

    @property
    def value(self) -> np.ndarray:
        """Each candidate's gain in nats, given those selected."""
        before, after = (self._compute_entropy(self._precision + added) for added in (0, self._information))
        return np.maximum(before - after, 0)

    def compute_error(self, row: int) -> float:
        """Return the Monte Carlo error in nats of the candidate `row`, as for a correlation coefficient."""
        return float(np.sqrt(-np.expm1(-2 * self.value[row]) / self._ess))

    def condition_on(self, row: int) -> None:
        """Condition on the selected candidate `row`."""
        self._precision = self._precision + self._information[row]

    def _compute_entropy(self, precision: np.ndarray) -> np.ndarray:
        """Return the entropy of the parameters of interest, less its current posterior value."""
        covariance, loadings = np.linalg.inv(precision), self._loadings
        if loadings is None:
            return 0.5 * np.linalg.slogdet(covariance[..., :-1, :-1])[1]
        explained = loadings.T @ (np.eye(len(loadings)) - covariance) @ loadings
        return 0.5 * np.linalg.slogdet(np.eye(loadings.shape[1]) - explained)[1]


def _project_on_targets(
    utility: MarginalInformationGain, centred_means: np.ndarray, draw_indices: np.ndarray
) -> np.ndarray:
    """Project `centred_means` on the parameters of interest, giving shape (quantities, candidates)."""
    if len(utility.values) > 1:  # the parameters differ between candidates, so no joint projection exists
        return np.full((1, len(centred_means)), np.nan)
    return (
        centred_means
        @ np.linalg.qr(np.column_stack([np.ones(len(draw_indices)), utility.get_values(0)[draw_indices]]))[0][
            :, 1:
        ]
    ).T


def _compute_nonlinear_variance(centred_means: np.ndarray, rank: int) -> np.ndarray:
    """Return each outcome's variance outside the leading `rank` directions, which a linear model spans."""
    sample = np.nan_to_num(
        centred_means[
            np.argsort(np.einsum("cn,cn->c", centred_means, centred_means))[:: -1 - len(centred_means) // 200]
        ]
    )
    directions = np.linalg.svd(sample, full_matrices=False)[2][:rank]
    return np.maximum(
        np.einsum("cn,cn->c", centred_means, centred_means)
        - ((centred_means @ directions.T) ** 2).sum(axis=1),
        0,
    )
