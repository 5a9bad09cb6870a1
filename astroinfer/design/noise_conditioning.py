"""Predictive distribution of candidates under `Correlated` noise, conditioned on the observed data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.model.likelihood import Data, Likelihood, Params
from astroinfer.runtime.compilation import compiled, pad

STATE_KEY = "past state"
_BLOCK_SIZE, _DRAW_COUNT = 128, 32


@dataclass(frozen=True)
class ConditionedOutcome:
    """Outcome function conditioned on the observed data, which `get_past_constants` supplies as constants."""

    outcome: Callable[[Params, Data], Any]
    observed: str
    columns: tuple[str, ...]

    def get_past_constants(self, likelihood: Likelihood) -> dict[str, np.ndarray]:
        """Return the observed columns, with keys prefixed by ``past``.

        Parameters
        ----------
        likelihood
            Likelihood of the observed data.
        """
        data = likelihood.padded()
        return {f"past {name}": data[name] for name in (*self.columns, self.observed, "weight")}

    def compute_joint_moments(self, params: Params, data: Data) -> tuple[Any, Any]:
        """Condition the candidates' joint normal distribution on the observed data.

        Parameters
        ----------
        params
            One draw of the parameters.
        data
            The candidates' rows and constants.

        Returns
        -------
        tuple[Any, Any]
            The mean, shape (rows,), and covariance, shape (rows, rows).
        """
        joint_rows = {
            name: jnp.concatenate([data[f"past {name}"], data[name]]) for name in (*self.columns, "weight")
        }
        distribution, past_weights = self.outcome(params, {**data, **joint_rows}), data["past weight"]
        n, mean = len(past_weights), jnp.broadcast_to(distribution.mean, joint_rows["weight"].shape)
        cholesky = jnp.linalg.cholesky(
            jnp.where(jnp.outer(past_weights, past_weights) > 0, distribution.covariance[:n, :n], jnp.eye(n))
        )
        right_hand_sides = jnp.column_stack(
            [data[f"past {self.observed}"] - mean[:n], distribution.covariance[:n, n:]]
        )
        solved = jax.scipy.linalg.solve_triangular(
            cholesky, right_hand_sides * past_weights[:, None], lower=True
        )
        correction = solved[:, 1:].T @ solved
        return mean[n:] + correction[:, 0], distribution.covariance[n:, n:] - correction[:, 1:]

    def __call__(self, params: Params, data: Data) -> Any:
        from numpyro.distributions import Normal

        mean, covariance = self.compute_joint_moments(params, data)
        return Normal(mean, jnp.sqrt(covariance.diagonal()), validate_args=False)


@dataclass(frozen=True)
class SequentialOutcome:
    """Outcome function of candidates that follow all the data in `Likelihood.sequence`.

    The data then act through a small state, which `compute_past_states` adds to each draw's parameters.
    """

    outcome: Callable[[Params, Data], Any]

    def compute_past_states(
        self, likelihood: Likelihood, params: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Filter the data at each draw of `params`, and return the results with a leading axis of draws."""
        data, count, batches = jax.device_put(likelihood.padded()), len(next(iter(params.values()))), []
        for start in range(0, count, _BLOCK_SIZE):
            batch = {
                name: pad(values[start : start + _BLOCK_SIZE], _BLOCK_SIZE) for name, values in params.items()
            }
            static = (self.outcome, likelihood.observed)
            batches.append(
                np.asarray(
                    compiled(_compute_states, static, batch, data, portable=likelihood.portable)(batch, data)
                )
            )
        return {STATE_KEY: np.concatenate(batches)[:count]}

    def compute_joint_moments(self, params: Params, data: Data) -> tuple[Any, Any]:
        """As `ConditionedOutcome.compute_joint_moments`."""
        return self.outcome(params, data).forecast(params[STATE_KEY], is_joint=True)

    def __call__(self, params: Params, data: Data) -> Any:
        from numpyro.distributions import Normal

        mean, variance = self.outcome(params, data).forecast(params[STATE_KEY], is_joint=False)
        return Normal(mean, jnp.sqrt(variance), validate_args=False)


@dataclass(frozen=True)
class NoiseCorrelation:
    """Noise correlation between one candidate and all candidates, averaged over a subsample of draws."""

    outcome: ConditionedOutcome | SequentialOutcome
    params: Mapping[str, np.ndarray]
    rows: Mapping[str, np.ndarray]
    constants: Mapping[str, Any]

    def __call__(self, row: int) -> np.ndarray:
        subsample = {
            name: values[np.linspace(0, len(values) - 1, _DRAW_COUNT).astype(int)]
            for name, values in self.params.items()
        }
        count, correlations = len(next(iter(self.rows.values()))), []
        for start in range(0, count, _BLOCK_SIZE):
            block = np.append(row, pad(np.arange(start, min(start + _BLOCK_SIZE, count)), _BLOCK_SIZE))
            data = {name: column[block] for name, column in self.rows.items()}
            data |= {**self.constants, "weight": np.ones(len(block))}
            correlations.append(
                compiled(_compute_correlation, self.outcome, subsample, data)(subsample, data)
            )
        return np.concatenate(correlations)[:count]


def _compute_states(static: tuple[Callable[[Params, Data], Any], str], params: Params, data: Data) -> Any:
    outcome, observed = static
    return jax.vmap(lambda draw: outcome(draw, data).compute_final_state(data[observed]))(params)


def _compute_correlation(outcome: ConditionedOutcome | SequentialOutcome, params: Params, data: Data) -> Any:
    covariance = jax.lax.map(lambda draw: outcome.compute_joint_moments(draw, data)[1], params).mean(axis=0)
    return (covariance[0] / jnp.sqrt(covariance[0, 0] * covariance.diagonal()))[1:]
