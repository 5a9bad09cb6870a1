"""Priors as plain data: the name of a NumPyro family and its numerical arguments.

The arguments are inputs of compiled programs, so a new prior of the same family needs no compilation.
"""

import ast
import inspect
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np

from astroinfer.errors import InputError
from astroinfer.model.families import NULL_KEYWORD, Family
from astroinfer.runtime.compilation import bucket, compiled, pad

_BATCH_SIZE = 256
_POSITIONAL_LIMITS = {
    "Uniform": ("low", "high"),
    "LogUniform": ("low", "high"),
    "ModifiedJeffreys": ("knee", "high"),
}
_CONSTANTS = {"pi": math.pi, "inf": math.inf}
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


@dataclass(frozen=True)
class Prior:
    """A distribution of one real number, truncated to [`low`, `high`] and renormalised.

    With the keyword ``null`` it is zero-inflated (a spike and a slab): the value is exactly 0 with that
    probability. One fit then averages over the models with and without the term that the value scales.

    Attributes
    ----------
    family, arguments
        The distribution family and its arguments, in the parameter's unit.
    low, high
        The truncation limits.
    """

    family: Family
    arguments: tuple[float, ...]
    low: float = -math.inf
    high: float = math.inf

    def __str__(self) -> str:
        low, high, _ = _compute_support_and_cdf(replace(self, low=-math.inf, high=math.inf), np.zeros(1))
        prefixes = [f"{keyword}=" if keyword else "" for keyword in self.family.keywords]
        argument_texts = [
            prefix + _format_number(value) for prefix, value in zip(prefixes, self.arguments, strict=True)
        ]
        argument_texts += [f"low={_format_number(self.low)}"] if self.low > low else []
        argument_texts += [f"high={_format_number(self.high)}"] if self.high < high else []
        return f"{self.family.name}({', '.join(argument_texts)})"

    def within(self, low: float, high: float) -> Prior:
        """Truncate the prior to a range.

        Parameters
        ----------
        low, high
            The limits of the range.

        Returns
        -------
        Prior
            A prior whose `low` and `high` are the exact bounds of its support.

        Raises
        ------
        InputError
            If the range has negligible probability.
        """
        support_low, support_high, _ = _compute_support_and_cdf(self, np.zeros(1))
        truncated = replace(
            self, low=max(support_low, low, self.low), high=min(support_high, high, self.high)
        )
        if not (truncated.low < truncated.high and truncated.mass > 1e-9):
            raise InputError(f"it has no probability between {max(low, self.low):g} and {truncated.high:g}")
        if self.family.is_zero_inflated and not (0 < self.null_probability < 1 and low <= 0 <= truncated.low):
            raise InputError(
                "null must lie between 0 and 1, and needs a parameter that can be 0 and a distribution "
                "without negative values"
            )
        return truncated

    @property
    def null_probability(self) -> float:
        """The probability of exactly 0."""
        return self.arguments[-1] if self.family.is_zero_inflated else 0.0

    @property
    def slab(self) -> Prior:
        """The prior of the nonzero values."""
        if not self.family.is_zero_inflated:
            return self
        family = replace(self.family, keywords=self.family.keywords[:-1])
        return replace(self, family=family, arguments=self.arguments[:-1])

    @property
    def mass(self) -> float:
        """The probability of the untruncated distribution between `low` and `high`."""
        return float(np.diff(_compute_support_and_cdf(self, np.array([self.low, self.high]))[2])[0])

    def cdf(self, x: Any) -> np.ndarray:
        """Compute the cumulative probability at `x`, of any shape."""
        if null := self.null_probability:
            return null * (np.asarray(x) >= 0) + (1 - null) * self.slab.cdf(x)
        x = np.clip(x, self.low, self.high)
        untruncated = _compute_support_and_cdf(self, np.concatenate([[self.low, self.high], np.ravel(x)]))[2]
        return ((untruncated[2:] - untruncated[0]) / (untruncated[1] - untruncated[0])).reshape(np.shape(x))

    def log_density(self, x: np.ndarray) -> np.ndarray:
        """Compute the log density at `x`, shape (n,), which must lie inside the support."""
        if null := self.null_probability:
            slab_values = np.where(x == 0, self.spread[0], x)
            return np.where(x == 0, math.log(null), math.log1p(-null) + self.slab.log_density(slab_values))
        numbers, padded = self.numbers(), pad(x, bucket(len(x)))
        program = compiled(_compute_log_density, self.family, numbers, padded, portable=True)
        return np.asarray(program(numbers, padded))[: len(x)]

    def quantile(self, probability: Any) -> np.ndarray:
        """Invert `cdf` at `probability`, of any shape, by bisection: several NumPyro families have no
        icdf.
        """
        probabilities = np.asarray(probability, dtype=float)
        if null := self.null_probability:
            slab_quantiles = self.slab.quantile(np.maximum(probabilities - null, 0) / (1 - null))
            return np.where(probabilities <= null, 0.0, slab_quantiles)
        quantiles = (
            _compute_cached_quantiles(self, probabilities.tobytes())
            if probabilities.size <= _BATCH_SIZE
            else _bisect_quantiles(self, probabilities.ravel())
        )
        return quantiles.reshape(probabilities.shape).copy()

    def sample(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Draw `size` independent values with the generator `rng`."""
        return self.quantile(rng.uniform(size=size))

    @property
    def spread(self) -> tuple[float, float]:
        """The median, and half the width of the central 68%, of the `slab`."""
        low, median, high = self.slab.quantile([0.158655, 0.5, 0.841345]).tolist()
        return median, (high - low) / 2

    def numbers(self) -> np.ndarray:
        """Return the vector that `Density` takes: `low`, `high`, ln `mass`, `spread` and `arguments`."""
        return np.array([self.low, self.high, math.log(self.mass), *self.spread, *self.arguments])


class Density:
    """A traceable prior density, or a vector of priors of one family.

    Parameters
    ----------
    family
        The distribution family.
    numbers
        The output of `Prior.numbers`; for a vector of priors, one column per prior.
    """

    def __init__(self, family: Family, numbers: Any) -> None:
        self.family = family
        self.low, self.high, self.log_mass, self.median, self.width, *self.arguments = numbers

    def inside(self, x: Any) -> Any:
        """Compute the log density at `x`, which must lie inside the support."""
        log_density = self.family.build(self.arguments).log_prob(x) - self.log_mass
        return log_density + jnp.log1p(-self.arguments[-1]) if self.family.is_zero_inflated else log_density

    def __call__(self, x: Any) -> Any:
        """Compute the log density at `x`; −∞ outside the support."""
        is_in_support = (x >= self.low) & (x < self.high)
        return jnp.where(is_in_support, self.inside(jnp.where(is_in_support, x, self.median)), -jnp.inf)


def parse_prior(specification: Any) -> Prior | float:
    """Parse a prior specification.

    Parameters
    ----------
    specification
        Text such as ``Uniform(1, 100)``, a NumPyro distribution, a `Prior` or a number.

    Returns
    -------
    Prior or float
        The prior, or the value at which the parameter is fixed.

    Raises
    ------
    InputError
        If the specification cannot be parsed.
    """
    if isinstance(specification, Prior):
        return specification
    if hasattr(specification, "log_prob"):
        specification = _format_numpyro_distribution(specification)
    try:
        node = ast.parse(str(specification).strip().replace("−", "-"), mode="eval").body
        if not isinstance(node, ast.Call):
            return _require_finite(evaluate_number(node))
        if not isinstance(node.func, ast.Name):
            raise ValueError(specification)
        arguments = [evaluate_number(argument) for argument in node.args]
        keywords = {str(keyword.arg): evaluate_number(keyword.value) for keyword in node.keywords}
    except SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError:
        raise InputError(
            f"'{specification}' is neither a number nor a distribution of numbers, such as Uniform(1, 100)"
        ) from None
    name = node.func.id
    if name in ("TruncatedNormal", "TruncatedCauchy"):
        keywords |= dict(zip(("low", "high"), arguments[2:], strict=False))
        name, arguments = name.removeprefix("Truncated"), arguments[:2] + arguments[4:]
    for keyword in _POSITIONAL_LIMITS.get(name, ())[len(arguments) :]:
        if keyword not in keywords:
            raise InputError(f"write it as {name}({', '.join(_POSITIONAL_LIMITS[name])})")
        arguments.append(keywords.pop(keyword))
    limits = {limit: keywords.pop(limit) for limit in ("low", "high") if limit in keywords}
    if NULL_KEYWORD in keywords:
        keywords[NULL_KEYWORD] = keywords.pop(NULL_KEYWORD)  # it becomes the last argument
    family = Family(name, ("",) * len(arguments) + tuple(keywords))
    return Prior(family, (*arguments, *keywords.values()), **limits)


def _format_number(value: float) -> str:
    """Return the shortest text that parses to exactly `value`."""
    return repr(float(value)).removesuffix(".0")


def evaluate_number(node: ast.expr) -> float:
    """Evaluate a numerical expression of literals, pi, inf, signs, products and quotients."""
    if (
        isinstance(node, ast.Constant)
        and isinstance(node.value, int | float)
        and type(node.value) is not bool
    ):
        return float(node.value)
    if isinstance(node, ast.Name) and node.id in _CONSTANTS:
        return _CONSTANTS[node.id]
    if isinstance(node, ast.UnaryOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](evaluate_number(node.operand))
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](evaluate_number(node.left), evaluate_number(node.right))
    raise ValueError(node)


def _require_finite(value: float) -> float:
    if not math.isfinite(value):
        raise ValueError(value)
    return value


def _format_numpyro_distribution(distribution: Any) -> str:
    """Convert a scalar NumPyro distribution to prior text."""
    if distribution.batch_shape or distribution.event_shape:
        raise InputError("a prior is a distribution of one number")
    name = type(distribution).__name__
    if name.endswith("TruncatedDistribution"):
        limits = [
            f", {limit}={float(value)!r}"
            for limit, value in vars(distribution).items()
            if limit in ("low", "high")
        ]
        return f"{_format_numpyro_distribution(distribution.base_dist)[:-1]}{''.join(limits)})"
    names = [
        argument
        for argument in inspect.signature(type(distribution)).parameters
        if argument != "validate_args"
    ]
    try:
        return f"{name}({', '.join(repr(float(getattr(distribution, argument))) for argument in names)})"
    except AttributeError, TypeError:
        raise InputError(f"NumPyro's {name} cannot be stored as a name and numbers") from None


def _compute_support_and_cdf(prior: Prior, x: np.ndarray) -> tuple[float, float, np.ndarray]:
    """Return the bounds of the untruncated distribution's support, and its cdf at `x`."""
    arguments, program = np.array(prior.slab.arguments), _compile_cdf(prior.slab.family)
    batches = [
        program(arguments, pad(x[i : i + _BATCH_SIZE], _BATCH_SIZE)) for i in range(0, len(x), _BATCH_SIZE)
    ]
    batches = [np.asarray(batch) for batch in batches]
    is_valid, low, high = batches[0][:3]
    if not (is_valid and low < high and np.isfinite(arguments).all()):
        raise InputError(f"those numbers do not make a {prior.family.name} distribution")
    return float(low), float(high), np.concatenate([batch[3:] for batch in batches])[: len(x)]


@lru_cache(maxsize=128)
def _compile_cdf(family: Family) -> Callable[..., Any]:
    return compiled(
        Family.measure, family, np.zeros(len(family.keywords)), np.zeros(_BATCH_SIZE), portable=True
    )


def _compute_log_density(family: Family, numbers: Any, x: Any) -> Any:
    return Density(family, numbers).inside(x)


def _compute_bracket(prior: Prior) -> np.ndarray:
    """Return the initial bisection bracket, in asinh units."""
    return np.arcsinh(np.clip([prior.low, prior.high], -1e100, 1e100))


def _bisect_quantiles(prior: Prior, probabilities: np.ndarray) -> np.ndarray:
    low, high = (np.full(len(probabilities), limit) for limit in _compute_bracket(prior))
    for _ in range(54):
        middle = (low + high) / 2
        is_below = prior.cdf(np.sinh(middle)) < probabilities
        low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
    return np.clip(np.sinh((low + high) / 2), prior.low, prior.high)


@lru_cache(maxsize=1024)
def _compute_cached_quantiles(prior: Prior, probabilities: bytes) -> np.ndarray:
    return _bisect_quantiles(prior, np.frombuffer(probabilities))
