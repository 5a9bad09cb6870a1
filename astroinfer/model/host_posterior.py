"""The posterior of a plain NumPy log-likelihood, which is evaluated outside compiled programs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from astroinfer.model.likelihood import Data, Likelihood, Params
from astroinfer.model.parameters import Parameter
from astroinfer.model.posterior import Evaluation, Posterior, PosteriorSpec
from astroinfer.model.space import Space
from astroinfer.model.whole_data import TERM_INDEX

_DIFFERENCE_STEP = 1e-6  # in the coordinates


@dataclass(frozen=True)
class HostPosterior(Posterior):
    """A posterior whose outcome has ``compute_terms(names, values)``, a generator in NumPy.

    Only the prior is compiled. The likelihood's gradient comes from central differences.
    """

    @classmethod
    def build(cls, parameters: Sequence[Parameter], likelihood: Likelihood) -> HostPosterior:
        """Build the posterior of resolved `parameters`."""
        space = Space.of(parameters)
        form = PosteriorSpec(space, likelihood.outcome, likelihood.observed)
        return cls(tuple(parameters), likelihood, form, space.numbers(parameters))

    def evaluate(self, z: np.ndarray, gradient: bool = True) -> Evaluation:
        """Evaluate the log density and the parameters at `z`, shape (n, d), and optionally the gradient."""
        prior = self._prior.evaluate(z)
        log_likelihood, total_gradient = self._compute_log_likelihood(prior.values), prior.gradient
        if gradient:
            steps = _DIFFERENCE_STEP * np.array([np.eye(self.size), -np.eye(self.size)])
            values = self._prior.evaluate((z[:, None, None] + steps).reshape(-1, self.size)).values
            forward, backward = self._compute_log_likelihood(values).reshape(len(z), 2, -1).transpose(1, 0, 2)
            with np.errstate(invalid="ignore"):
                slopes = (forward - backward) / (2 * _DIFFERENCE_STEP)
            total_gradient = total_gradient + np.where(np.isfinite(slopes), slopes, 0.0)
        return Evaluation(
            prior.log_density + log_likelihood,
            log_likelihood,
            total_gradient,
            prior.prior_terms,
            prior.values,
        )

    def values(self, z: np.ndarray) -> np.ndarray:
        """Map coordinates `z`, shape (..., d), to parameter values in the order of `Space.flat_names`."""
        return self._prior.evaluate(z.reshape(-1, self.size)).values.reshape(*z.shape[:-1], -1)

    def _compute_log_likelihood(self, values: np.ndarray) -> np.ndarray:
        likelihood: Any = self.likelihood
        all_terms = likelihood.outcome.compute_terms(self.space.flat_names, values)
        if likelihood.weights is None and likelihood.rows is likelihood.complete_rows:
            return np.array([terms.sum() for terms in all_terms])
        weights = likelihood.padded()["weight"]
        indices, weights = likelihood.rows[TERM_INDEX][weights > 0], weights[weights > 0]
        return np.array([terms.ravel()[indices] @ weights for terms in all_terms])

    @cached_property
    def _prior(self) -> Posterior:
        return Posterior.of(self.parameters, Likelihood(_FlatOutcome, "", {"": np.zeros(1)}, portable=True))


class _FlatOutcome:
    """An outcome whose log-likelihood is 0."""

    def __init__(self, params: Params, data: Data) -> None:
        pass

    def log_prob(self, value: Any) -> Any:
        return jnp.zeros(len(value))
