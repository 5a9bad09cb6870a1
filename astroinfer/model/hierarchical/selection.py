"""Selection: each object's density is divided by its normaliser, ∫ p S.

Every likelihood under a selection has an `Integral`, which supplies quadrature nodes at each level of
refinement. The core refines them, reports their error, and derives the total count. `hierarchy` builds the
`Integral` of a `Selection`; a `Normalised` outcome supplies its own, for a geometry such as a footprint.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.runtime.compilation import bucket, pad

Values = Mapping[str, Any]
_MAX_NODE_FRACTION = 0.35


@dataclass(frozen=True)
class Selection:
    """A selection function S. Each object's likelihood is divided by the selection probability, ∫ p S.

    Attributes
    ----------
    limits
        The lower and upper limit of each selected quantity. S is 0 outside them.
    probability
        S between the limits, for one object; None if it is 1. It may be discontinuous.
    kind
        ``true``: S acts on the true value. ``measured``: S acts on the measurement, as a flux limit does.
        ``detection``: the data were cut, and S is the probability that they pass, given the true value; it
        then enters only the normaliser (Mandel, Farr & Gair 2019).
    cells
        The number of equal intervals between the limits, at whose edges the population may be
        discontinuous.
    object_probability
        Optional: ``(value, params, row)`` to a further factor of S, which may depend on the parameters and
        on the object's columns. It is evaluated at each object's nodes, so it should be smooth in `value`.
    object_limits
        Optional: ``(params, row)`` to one object's lower and upper limit of each quantity, which may be
        infinite. S is 0 outside them. Use this for a step that depends on columns or parameters.
    """

    limits: tuple[tuple[float, float], ...]
    probability: Callable[[Any], Any] | None = None
    kind: Literal["true", "measured", "detection"] = "true"
    cells: int = 1
    object_probability: Callable[[Any, Values, Values], Any] | None = None
    object_limits: Callable[[Values, Values], Sequence[tuple[Any, Any]]] | None = None

    @property
    def is_shared(self) -> bool:
        """Whether S is the same for all objects and parameter values."""
        return not (self.object_probability or self.object_limits)

    def compute_limits(self, params: Values, row: Values) -> Sequence[tuple[Any, Any]]:
        """Compute the lower and upper limit of each quantity for the object `row`."""
        if not self.object_limits:
            return self.limits
        return [
            (jnp.clip(low, *shared), jnp.clip(jnp.maximum(low, high), *shared))
            for (low, high), shared in zip(self.object_limits(params, row), self.limits, strict=True)
        ]

    def compute_interior_probability(self, value: Any, params: Values, row: Values) -> Any:
        """Compute S for the object `row` at `value`, a scalar or shape (d,), without testing the limits."""
        probability = self.probability(value) if self.probability else 1.0
        if self.object_probability:
            return probability * self.object_probability(value, params, row)
        return probability

    def compute_probability(self, value: Any, params: Values, row: Values) -> Any:
        """Compute S for the object `row` at `value`, a scalar or shape (d,); 0 outside the limits."""
        low, high = jnp.array(self.compute_limits(params, row)).T
        is_inside = ((value >= low) & (value <= high)).all()
        return jnp.where(is_inside, self.compute_interior_probability(value, params, row), 0.0)

    def compute_log_normaliser(self, log_density: Callable[[Any], Any], params: Values, row: Values) -> Any:
        """Compute ln ∫ p S for the object `row`, on the nodes that it holds.

        Parameters
        ----------
        log_density
            ln p at one point of shape (d,).
        params, row
            The parameters; and the object's columns with the likelihood's constants.

        Returns
        -------
        array
            A scalar; +∞, which rejects the parameters, if the nodes do not resolve p.
        """
        points, weights = row["selection_nodes"], row["selection_weights"]
        shared_low, shared_high = np.array(self.limits).T

        def evaluate_at_nodes(function: Callable[..., Any]) -> Any:
            values = jnp.clip(points, shared_low, shared_high)  # an extended rule has nodes beyond the limits
            values = values[:, 0] if len(self.limits) == 1 else values
            return jax.vmap(lambda value: function(value, params, row))(values)

        if self.object_limits:  # the nodes move, so the weights hold no part of S
            low, high = jnp.array(self.compute_limits(params, row)).T
            scale = (high - low) / (shared_high - shared_low)
            points = low + (points - shared_low) * scale
            weights = weights * scale.prod() * evaluate_at_nodes(self.compute_interior_probability)
        elif self.object_probability:
            weights = weights * evaluate_at_nodes(self.object_probability)
        log_densities = jax.vmap(log_density)(points)
        shift = jax.lax.stop_gradient(log_densities.max())
        terms = jnp.exp(log_densities - shift) * weights
        total = terms.sum()
        is_unresolved = (terms.max() > _MAX_NODE_FRACTION * total) | (total <= 0) | (shift == -jnp.inf)
        return jnp.where(is_unresolved, jnp.inf, shift + jnp.log(jnp.where(is_unresolved, 1.0, total)))


def compute_log_limit_probability(mean: Any, variance: Any, limit: Any, softness: Any) -> Any:
    """Compute ln ∫ p S in closed form, for a normal quantity under a soft upper limit.

    S(m) = Φ((limit − m) / softness), as for a magnitude limit. The arguments broadcast.

    Parameters
    ----------
    mean, variance
        Of the normal density p. With a variance of 0, the result is ln S(mean).
    limit
        The value at which S is one half, in the unit of `mean`.
    softness
        The width of the decline of S, in that unit. It or `variance` must be positive.

    Returns
    -------
    array
        The log probability of selection.
    """
    return jax.scipy.special.log_ndtr((limit - mean) / jnp.sqrt(variance + softness**2))


class Drawn(NamedTuple):
    """A weighted sample of selected objects.

    Attributes
    ----------
    points
        Their true values, shape (d, n), as `Selected.log_density` takes them.
    weights
        Shape (n,). 1 for exact draws; above 1 where the rejection sampler's bound was exceeded, which
        keeps means unbiased.
    """

    points: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Integral:
    """The specification of a likelihood's normalising integral. Its functions run in NumPy, at set-up.

    Attributes
    ----------
    constants
        Takes a level, from 0 to `finest`, and gives that level's constants; `nodes` makes the needed ones.
    identity
        Text that differs between selections, or a function that returns it. Only runs that share it can be
        compared.
    replicate
        Takes parameters and a generator, and gives new values of what is observed. None if the outcome has
        a ``sample`` method.
    source
        Takes parameters and a generator, and gives a function that draws n objects selected as for the
        first normaliser. None unless the likelihood goes as the −N power of the normalisers' common scale.
    finest, level
        The highest refinement level, and the level in use.
    strict_level_count
        At levels below this, the mean error in ln L must be negligible, as well as its variation. At the
        others it is only added to the evidence's error.
    extended_constants
        Optional: like `constants`, over a wider domain, which must not change the integral.
    """

    constants: Callable[[int], Values]
    finest: int
    identity: str | Callable[[], str]
    replicate: Callable[[Values, np.random.Generator], np.ndarray] | None = None
    source: Callable[[Values, np.random.Generator], Callable[[int], Drawn]] | None = None
    level: int = 0
    strict_level_count: int = 2
    extended_constants: Callable[[int], Values] | None = None


class Selected(Protocol):
    """The pure JAX functions of a model under a selection. Implementations are frozen dataclasses."""

    def log_density(self, params: Values, data: Values, points: Any) -> Any:
        """Compute ln ρ, up to a constant, at `points` of shape (d, ...)."""

    def log_normalisers(self, params: Values, data: Values, log_integrals: Any) -> Any:
        """Compute each row's log normaliser from `log_integrals`, ln ∫ρS on each set of nodes."""

    def terms(self, params: Values, data: Values, observed: Any, log_normalisers: Any) -> Any:
        """Compute the log-likelihood of each row of `observed`."""


@dataclass(frozen=True)
class Normalised:
    """The `Likelihood.outcome` of a density under a selection.

    Attributes
    ----------
    model
        Supplies ``log_density``, ``log_normalisers`` and ``terms``.
    """

    model: Selected

    def __call__(self, params: Values, data: Values) -> _SelectedDistribution:
        return _SelectedDistribution(self, params, data)

    def width(self, data: Values) -> int:
        """Return the number of density evaluations per row of `data`, including the quadrature nodes."""
        return 1 + np.size(data["selection_weights"]) // int(data["selection_rows"])

    def log_integrals(self, params: Values, data: Values) -> Any:
        """Compute ln ∫ρS on each set of nodes in `data`; shape (sets,)."""
        log_densities = self.model.log_density(params, data, data["selection_nodes"])
        shift = jax.lax.stop_gradient(log_densities.max())
        return shift + jnp.log(
            jnp.einsum("km,km->k", jnp.exp(log_densities - shift), data["selection_weights"])
        )

    def log_normalisers(self, params: Values, data: Values) -> Any:
        """Compute the log normaliser of each row of `data`."""
        return self.model.log_normalisers(params, data, self.log_integrals(params, data))


@dataclass(frozen=True)
class _SelectedDistribution:
    outcome: Normalised
    params: Values
    data: Values = field(repr=False)

    def log_prob(self, value: Any) -> Any:
        normalisers = self.outcome.log_normalisers(self.params, self.data)
        return self.outcome.model.terms(self.params, self.data, value, normalisers)


def nodes(sets: list[tuple[np.ndarray, np.ndarray]], rows: int) -> dict[str, np.ndarray]:
    """Pack quadrature rules into the constants that `Normalised` reads.

    Parameters
    ----------
    sets
        For each integral, its points, shape (d, n), and weights, shape (n,).
    rows
        The number of data rows.

    Returns
    -------
    dict
        ``selection_nodes``, ``selection_weights`` and ``selection_rows``.
    """
    max_count = max(len(weights) for _, weights in sets)
    # Pad to one of a few lengths, which limits recompilation.
    length = max(4096, 1 << (max_count - 1).bit_length()) if max_count <= 8192 else bucket(max_count)
    return {
        "selection_nodes": np.stack([pad(points.T, length).T for points, _ in sets], axis=1),
        "selection_weights": np.array([np.pad(weights, (0, length - len(weights))) for _, weights in sets]),
        "selection_rows": np.array(float(rows)),
    }
