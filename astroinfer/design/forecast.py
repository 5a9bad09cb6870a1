"""Posterior predictive distributions of candidate observations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property, partial
from itertools import repeat
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.design.noise_conditioning import (
    STATE_KEY,
    ConditionedOutcome,
    NoiseCorrelation,
    SequentialOutcome,
)
from astroinfer.errors import ModelError
from astroinfer.model.correlated import Correlated
from astroinfer.model.design import Offer
from astroinfer.model.likelihood import Data, Params
from astroinfer.model.names import by_base
from astroinfer.model.posterior import Posterior
from astroinfer.runtime.compilation import compiled, pad

BLOCK_SIZE, DRAWS_PER_BATCH, NODES_PER_BATCH = (
    32,
    1024,
    64,
)  # fixed shapes let other runs and candidates reuse the compiled programs
_UNKNOWN, _CORRELATED = -1, -2  # codes that a compiled program may return instead of an `OutcomeKind`
Outcome = Callable[[Params, Data], Any]


class OutcomeKind(IntEnum):
    """Type of an outcome, which determines the integration method."""

    NORMAL, CONTINUOUS, COUNT, VECTOR = range(4)


@dataclass(frozen=True)
class Forecast:
    """Posterior predictive distribution of candidates under one model, from equally weighted draws.

    Attributes
    ----------
    outcome
        Maps parameters and rows to the outcome's distribution.
    params
        Parameters as `outcome` takes them, with a leading axis of draws.
    rows, constants
        The candidates' data.
    ess
        Effective sample size of the draws.
    local
        Parameters specific to each candidate, shape (candidates, draws).
    portable
        Whether the compiled programs may be cached across processes.
    """

    outcome: Outcome
    params: Mapping[str, np.ndarray]
    rows: Mapping[str, np.ndarray]
    constants: Mapping[str, Any]
    ess: float
    local: Mapping[str, np.ndarray] = field(default_factory=dict)
    portable: bool = False

    @classmethod
    def from_posterior(
        cls,
        posterior: Posterior,
        offer: Offer,
        draws: Mapping[str, np.ndarray],
        ess: float,
        outcome: Outcome | None = None,
    ) -> Forecast:
        """Construct a forecast, conditioned on the observed data if the noise is `Correlated`.

        Parameters
        ----------
        posterior
            The posterior density.
        offer
            The candidates' rows and constants.
        draws
            Draws by parameter name, each of shape (draws,).
        ess
            Effective sample size of `draws`.
        outcome
            The outcome function. By default, the likelihood's.
        """
        likelihood, outcome = posterior.likelihood, offer.outcome or outcome
        params = by_base({name: draws[name] for name in posterior.space.names}, partial(np.stack, axis=-1))
        constants = {k: np.asarray(v) for k, v in {**likelihood.constants, **offer.constants}.items()}
        portable = likelihood.portable and "<" not in getattr(
            outcome or likelihood.outcome, "__qualname__", "<"
        )
        forecast = cls(
            outcome or likelihood.outcome, params, offer.rows, constants, ess, offer.local, portable
        )
        if (
            (axis := likelihood.sequence)
            and not outcome
            and offer.rows[axis].min() >= likelihood.rows[axis].max()
        ):
            sequential = SequentialOutcome(likelihood.outcome)
            return replace(
                forecast,
                outcome=sequential,
                params=params | sequential.compute_past_states(likelihood, params),
            )
        if forecast._declared_kind != _CORRELATED:
            return forecast
        conditioned = ConditionedOutcome(
            forecast.outcome, likelihood.observed, tuple(n for n in offer.rows if n in likelihood.rows)
        )
        return replace(
            forecast, outcome=conditioned, constants=constants | conditioned.get_past_constants(likelihood)
        )

    @property
    def correlation(self) -> NoiseCorrelation | None:
        """Noise correlation between candidates, or None unless the likelihood is `Correlated`."""
        if not isinstance(self.outcome, ConditionedOutcome | SequentialOutcome):
            return None
        return NoiseCorrelation(self.outcome, self.params, self.rows, self.constants)

    def __len__(self) -> int:
        return len(next(iter(self.rows.values())))

    @property
    def size(self) -> int:
        """The number of draws."""
        return len(next(iter(self.params.values())))

    @property
    def dimension(self) -> int:
        """The number of parameters that vary between draws."""
        shared_count = sum(
            int(np.sum(np.ptp(values, axis=0) > 0))
            for name, values in self.params.items()
            if name != STATE_KEY
        )
        return shared_count + len(self.local) * len(self)

    @property
    def weights(self) -> np.ndarray:
        return np.full(self.size, 1 / self.size)

    @property
    def chain_positions(self) -> np.ndarray:
        """Fractional position of each draw in the chains, from 0 to 1. Distant draws are independent."""
        return np.arange(self.size) / self.size

    @cached_property
    def kind(self) -> OutcomeKind:
        if self.has_known_support:
            return OutcomeKind(self._declared_kind)
        values = self.simulate(0, np.random.default_rng(0))[0]
        return (
            OutcomeKind.VECTOR
            if values.ndim > 1
            else OutcomeKind.CONTINUOUS
            if np.any(values % 1)
            else OutcomeKind.COUNT
        )

    @property
    def has_known_support(self) -> bool:
        """Whether `log_density` accepts outcomes outside the support."""
        return self._declared_kind >= 0

    @cached_property
    def _declared_kind(self) -> int:
        return int(next(self._run_batches(_compute_moments, np.zeros(1, int), BLOCK_SIZE))[2])

    def compute_moments(self, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the outcome's mean and standard deviation under each draw.

        Parameters
        ----------
        block
            Indices of at most `BLOCK_SIZE` candidates.

        Returns
        -------
        tuple[numpy.ndarray, numpy.ndarray]
            Two arrays of shape (len(block), draws).
        """
        means, deviations, _ = zip(*self._run_batches(_compute_moments, block, BLOCK_SIZE), strict=True)
        mean, deviation = (
            np.concatenate(batches, axis=1)[: len(block), : self.size] for batches in (means, deviations)
        )
        if self.kind == OutcomeKind.NORMAL and not (
            np.isfinite(mean.sum() + deviation.sum()) and deviation.min() > 0
        ):
            row = block[np.argmin((np.isfinite(mean + deviation) & (deviation > 0)).all(axis=1))]
            raise ModelError(f"The model's outcome is NaN, or has no noise, at candidate {row + 1}.")
        return mean, deviation

    def simulate(self, row: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Simulate one outcome of a candidate for each draw.

        Parameters
        ----------
        row
            Index of the candidate.
        rng
            Random number generator.

        Returns
        -------
        tuple[numpy.ndarray, numpy.ndarray]
            The outcomes, with a leading axis of draws, and the log density of each given its draw.
        """
        keys = (
            rng.integers(2**32, size=(DRAWS_PER_BATCH, 2), dtype=np.uint32)
            for _ in range(0, self.size, DRAWS_PER_BATCH)
        )
        values, log_densities = zip(
            *self._run_batches(_simulate_outcomes, np.array([row]), 1, keys), strict=True
        )
        return np.concatenate(values)[: self.size], np.concatenate(log_densities)[: self.size]

    def log_density(self, row: int, outcomes: np.ndarray) -> np.ndarray:
        """Evaluate the log density of outcomes under each draw.

        Parameters
        ----------
        row
            Index of the candidate.
        outcomes
            Possible outcomes of the candidate, along the first axis.

        Returns
        -------
        numpy.ndarray
            Shape (outcomes, draws).
        """
        groups = (
            pad(outcomes[start : start + NODES_PER_BATCH], NODES_PER_BATCH)
            for start in range(0, len(outcomes), NODES_PER_BATCH)
        )
        tiles = [
            list(self._run_batches(_compute_log_density, np.array([row]), 1, repeat(group)))
            for group in groups
        ]
        log_densities = np.block(tiles)[: len(outcomes), : self.size]
        if np.isnan(log_densities).any():
            raise ModelError(f"The model's outcome is NaN at candidate {row + 1}.")
        return log_densities

    @cached_property
    def _batches(self) -> list[dict[str, Any]]:
        return [
            jax.device_put(
                {
                    name: pad(values[start : start + DRAWS_PER_BATCH], DRAWS_PER_BATCH)
                    for name, values in self.params.items()
                }
            )
            for start in range(0, self.size, DRAWS_PER_BATCH)
        ]

    def _run_batches(
        self, function: Callable[..., Any], block: np.ndarray, length: int, extra: Iterator[Any] | None = None
    ) -> Iterator[Any]:
        """Yield the result of the compiled `function` for each batch of draws."""
        block, program = pad(block, length), None
        data = {**{name: column[block] for name, column in self.rows.items()}, **self.constants}
        data["weight"] = np.ones(length)
        for i, params in enumerate(self._batches):
            draw_slice = slice(i * DRAWS_PER_BATCH, (i + 1) * DRAWS_PER_BATCH)
            local = {
                name: pad(values[block, draw_slice].T, DRAWS_PER_BATCH) for name, values in self.local.items()
            }
            arguments = (params | local, data, *([next(extra)] if extra else []))
            program = program or compiled(
                function, (self.outcome, length), *arguments, portable=self.portable
            )
            yield jax.tree.map(np.asarray, program(*arguments))


@dataclass(frozen=True)
class ModelMixturePredictive:
    """Mixture of several models' forecasts of the same candidates, weighted by model probability.

    It has the interface of `Forecast`, with the models' draws concatenated.
    """

    forecasts: Sequence[Forecast]
    probabilities: np.ndarray

    def __len__(self) -> int:
        return len(self.forecasts[0])

    @property
    def size(self) -> int:
        return sum(forecast.size for forecast in self.forecasts)

    @property
    def ess(self) -> float:
        return min(forecast.ess for forecast in self.forecasts)

    @property
    def dimension(self) -> int:
        return sum(forecast.dimension + 1 for forecast in self.forecasts)

    @property
    def correlation(self) -> NoiseCorrelation | None:
        return next((forecast.correlation for forecast in self.forecasts if forecast.correlation), None)

    @property
    def model_indices(self) -> np.ndarray:
        """The model index of each draw."""
        return np.repeat(np.arange(len(self.forecasts)), [forecast.size for forecast in self.forecasts])

    @property
    def weights(self) -> np.ndarray:
        return (
            np.concatenate([forecast.weights for forecast in self.forecasts])
            * self.probabilities[self.model_indices]
        )

    @property
    def chain_positions(self) -> np.ndarray:
        return np.concatenate([forecast.chain_positions for forecast in self.forecasts])

    @property
    def kind(self) -> OutcomeKind:
        kinds = {forecast.kind for forecast in self.forecasts}
        if len(kinds) > 1 and max(kinds) > OutcomeKind.CONTINUOUS:
            raise ModelError("The models' outcomes are of different kinds, so they cannot be compared.")
        return max(kinds)

    @property
    def has_known_support(self) -> bool:
        return all(forecast.has_known_support for forecast in self.forecasts)

    def compute_moments(self, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means, deviations = zip(
            *(forecast.compute_moments(block) for forecast in self.forecasts), strict=True
        )
        return np.hstack(means), np.hstack(deviations)

    def simulate(self, row: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        values, densities = zip(*(forecast.simulate(row, rng) for forecast in self.forecasts), strict=True)
        return np.concatenate(values), np.concatenate(densities)

    def log_density(self, row: int, outcomes: np.ndarray) -> np.ndarray:
        return np.hstack([forecast.log_density(row, outcomes) for forecast in self.forecasts])


PosteriorPredictive = Forecast | ModelMixturePredictive


def iterate_blocks(count: int) -> Iterator[np.ndarray]:
    """Yield candidate indices in blocks of the size that `Forecast.compute_moments` accepts.

    Parameters
    ----------
    count
        Number of candidates.
    """
    return (np.arange(start, min(start + BLOCK_SIZE, count)) for start in range(0, count, BLOCK_SIZE))


def _build_distribution(static: tuple[Outcome, int], params: Params, data: Data) -> Any:
    """Return a NumPyro distribution batched over rows. A hierarchy's has only `log_prob` and `sample`."""
    outcome, length = static
    distribution = outcome(params, data)
    if not hasattr(distribution, "expand"):
        return distribution
    if len(distribution.batch_shape) > 1:  # independent components of one row
        distribution = distribution.to_event(len(distribution.batch_shape) - 1)
    return distribution if distribution.batch_shape == (length,) else distribution.expand((length,))


def _map_draws(outcome: Outcome, function: Callable[..., Any], *draws: Any) -> Any:
    """Map `function` over draws: vectorised, or sequentially if each needs a covariance matrix."""
    if isinstance(outcome, ConditionedOutcome):
        return jax.lax.map(lambda draw: function(*draw), draws)
    return jax.vmap(function)(*draws)


def _compute_moments(static: tuple[Outcome, int], params: Params, data: Data) -> tuple[Any, Any, Any]:
    from numpyro.distributions import Normal

    def evaluate_draw(draw: Params) -> tuple[Any, Any, Any]:
        distribution, nans = _build_distribution(static, draw, data), jnp.full(static[1], jnp.nan)
        if isinstance(distribution, Correlated):
            return nans, nans, _CORRELATED
        if not hasattr(distribution, "support"):
            if hasattr(distribution, "moments"):
                mean, deviation = distribution.moments()
                return mean, deviation, _UNKNOWN
            return _compute_marginal_moments(static[0], draw, data) or (nans, nans, _UNKNOWN)
        if distribution.event_shape:
            return nans, nans, int(OutcomeKind.VECTOR)
        is_normal = isinstance(static[0](draw, data), Normal)
        kind = int(
            OutcomeKind.NORMAL
            if is_normal
            else OutcomeKind.COUNT
            if distribution.support.is_discrete
            else OutcomeKind.CONTINUOUS
        )
        try:
            return 1.0 * distribution.mean, jnp.sqrt(distribution.variance), kind
        except NotImplementedError:
            return nans, nans, kind

    mean, deviation, kind = _map_draws(static[0], evaluate_draw, params)
    return mean.T, deviation.T, kind[0]


def _compute_marginal_moments(outcome: Any, params: Params, data: Data) -> tuple[Any, Any, int] | None:
    """Return the moments of a hierarchy that declares the marginal of its single measurement, or None."""
    from numpyro.distributions import Normal

    levels, is_normal = getattr(outcome, "levels", None), []
    if not (levels and levels.marginal) or levels.selection or data[levels.key].ndim > 1:
        return None

    def evaluate_row(row: Data) -> tuple[Any, Any]:
        distribution = levels.marginal(params, row)
        is_normal.append(isinstance(distribution, Normal))
        return 1.0 * distribution.mean, jnp.sqrt(distribution.variance)

    try:
        mean, deviation = outcome.map_objects(evaluate_row, data)
    except AttributeError, NotImplementedError:
        return None
    return mean, deviation, int(OutcomeKind.NORMAL) if is_normal[0] else _UNKNOWN


def _simulate_outcomes(static: tuple[Outcome, int], params: Params, data: Data, keys: Any) -> tuple[Any, Any]:
    from numpyro.distributions import Poisson

    def evaluate_draw(draw: Params, key: Any) -> tuple[Any, Any]:
        distribution = _build_distribution(static, draw, data)
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
        value = distribution.sample(key)
        if isinstance(
            distribution, Poisson
        ):  # JAX draws these in single precision, which fails for large rates
            normal = jnp.rint(
                distribution.rate + jnp.sqrt(distribution.rate) * jax.random.normal(key, value.shape)
            )
            value = jnp.where(distribution.rate > 1e5, normal.astype(value.dtype), value)
        return value[0], distribution.log_prob(value)[0]

    return _map_draws(static[0], evaluate_draw, params, keys)


def _compute_log_density(static: tuple[Outcome, int], params: Params, data: Data, outcomes: Any) -> Any:
    def evaluate_draw(draw: Params) -> Any:
        distribution, values = _build_distribution(static, draw, data), outcomes[:, None]
        if not hasattr(distribution, "support"):
            return jax.vmap(distribution.log_prob)(values)[:, 0]
        # The barrier prevents XLA from recomputing the forward model for every outcome.
        distribution = jax.lax.optimization_barrier(distribution)
        return jnp.where(distribution.support(values), distribution.log_prob(values), -jnp.inf)[:, 0]

    return _map_draws(static[0], evaluate_draw, params).T
