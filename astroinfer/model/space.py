"""The unconstrained coordinates that samplers use, and the prior density over them."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.model.dependent_priors import Tie, compute_log_coupling
from astroinfer.model.families import Family
from astroinfer.model.names import by_base, split_name
from astroinfer.model.parameters import Parameter
from astroinfer.model.priors import Density

Values = Mapping[str, Any]
_NULL_WIDTH = 1.25  # of the half-normal coordinate of a zero; the density is then nearly continuous


class Chart(Protocol):
    """A reparameterisation that replaces the default transform of some free parameters.

    Implementations are frozen dataclasses. One that neither owns nor gives a parameter is a joint constraint:
    its log prior is −∞ where the constraint fails, and elsewhere minus the log of its prior probability.
    """

    @property
    def owns(self) -> tuple[str, ...]:
        """The names of the free parameters that it transforms; it has one coordinate for each."""

    @property
    def gives(self) -> tuple[str, ...]:
        """The names of derived parameters that it also computes for the likelihood."""

    @property
    def angles(self) -> tuple[bool, ...]:
        """For each coordinate, whether the density has period 2π."""

    def forward(
        self, z: Any, values: Values, priors: Mapping[str, Density], data: Values
    ) -> tuple[Values, Any]:
        """Map coordinates to parameter values, in JAX.

        Parameters
        ----------
        z
            Coordinates, shape (len(owns),).
        values
            The fixed parameters and those of earlier transforms, by full name.
        priors
            The prior density of each parameter in `owns`.
        data
            The likelihood's rows and constants.

        Returns
        -------
        values
            The parameters in `owns` and `gives`, by name.
        log_prior
            The log prior density of `z`, including the Jacobian.
        """

    def inverse(self, values: Values, priors: Mapping[str, Density], data: Values) -> Sequence[Any]:
        """Map parameter `values` to a sequence of coordinates, in NumPy; the arguments are as in
        `forward`.
        """


@dataclass(frozen=True)
class IntervalTransform:
    """The default transform, from the real line onto the support of consecutive priors of one family."""

    owns: tuple[str, ...]
    bounded: tuple[bool, bool]
    gives: tuple[str, ...] = ()

    @property
    def angles(self) -> tuple[bool, ...]:
        return (False,) * len(self.owns)

    def constrain_coordinates(self, z: Any, prior: Density) -> tuple[Any, Any]:
        """Return the parameter values at `z`, and the log prior density of each coordinate."""
        if all(self.bounded):
            x = prior.low + (prior.high - prior.low) * jax.nn.sigmoid(z)
            log_jacobian = jnp.log(prior.high - prior.low) + z - 2 * jax.nn.softplus(z)
        elif any(self.bounded):
            x, log_jacobian = prior.low + jnp.exp(z) if self.bounded[0] else prior.high - jnp.exp(z), z
        else:
            x, log_jacobian = prior.median + prior.width * z, jnp.log(prior.width)
        return x, prior.inside(x) + log_jacobian

    def inverse(self, values: Values, priors: Mapping[str, Density], data: Values) -> list[Any]:
        def unconstrain_value(x: Any, prior: Density) -> Any:
            above, below = (
                np.log(np.maximum(distance, 1e-300)) for distance in (x - prior.low, prior.high - x)
            )
            if any(self.bounded):
                return above - below if all(self.bounded) else above if self.bounded[0] else below
            return (x - prior.median) / prior.width

        return [unconstrain_value(values[name], priors[name]) for name in self.owns]


@dataclass(frozen=True)
class ZeroInflatedTransform(IntervalTransform):
    """The default transform of zero-inflated priors: negative coordinates map to 0, the rest to the slab."""

    def constrain_coordinates(self, z: Any, prior: Density) -> tuple[Any, Any]:
        """Return the parameter values at `z`, and the log prior density of each coordinate."""
        scale, positive = prior.median - prior.low, jnp.clip(z, 1e-12, 30)
        excess, log_jacobian = scale * jnp.sinh(positive), jnp.log(scale * jnp.cosh(positive))
        if self.bounded[1]:
            ratio = excess / (prior.high - prior.low)
            excess = (prior.high - prior.low) * jnp.tanh(ratio)
            log_jacobian += 2 * (np.log(2) - ratio - jax.nn.softplus(-2 * ratio))
        null_density = jnp.log(prior.arguments[-1] * np.sqrt(2 / np.pi) / _NULL_WIDTH)
        return jnp.where(z > 0, prior.low + excess, 0.0), jnp.where(
            z > 0,
            prior.inside(prior.low + excess) + log_jacobian,
            null_density - (z / _NULL_WIDTH) ** 2 / 2,
        )

    def inverse(self, values: Values, priors: Mapping[str, Density], data: Values) -> list[Any]:
        """Map values to coordinates; that of a zero is a seeded draw from its conditional distribution."""

        def unconstrain_value(name: str) -> Any:
            x, prior = values[name], priors[name]
            excess, extent = np.maximum(x - prior.low, 0), prior.high - prior.low
            if self.bounded[1]:
                excess = extent * np.arctanh(np.minimum(excess / extent, 1 - 1e-15))
            normal = np.random.default_rng(zlib.crc32(name.encode())).normal(size=np.shape(x))
            return np.where(
                x == 0, -_NULL_WIDTH * np.abs(normal), np.arcsinh(excess / (prior.median - prior.low))
            )

        return [unconstrain_value(name) for name in self.owns]


@dataclass(frozen=True)
class Space:
    """The layout of a model's coordinates. It holds no numbers, so it can key a compiled program.

    Attributes
    ----------
    names
        Every parameter that the likelihood receives, in declaration order.
    fixed
        The names of the fixed parameters.
    families
        Each free parameter's name and the family of its prior, in the order of the coordinates.
    intervals, charts
        The default transforms and the model's reparameterisations, in the order of the coordinates.
    ties
        The name of each tied parameter, and that of the free parameter that it equals.
    joints
        The names of the members of each joint prior.
    """

    names: tuple[str, ...]
    fixed: tuple[str, ...]
    families: tuple[tuple[str, Family], ...]
    intervals: tuple[IntervalTransform, ...]
    charts: tuple[Chart, ...]
    ties: tuple[tuple[str, str], ...] = ()
    joints: tuple[tuple[str, ...], ...] = ()

    @classmethod
    def of(cls, parameters: Sequence[Parameter], charts: Sequence[Chart] = ()) -> Space:
        """Build the space of resolved `parameters`: default transforms first, then the model's `charts`."""
        chart_inputs = {name for chart in charts for name in chart.owns}
        chart_outputs = {name for chart in charts for name in chart.gives}
        priors = {parameter.name: parameter.prior for parameter in parameters if parameter.prior is not None}

        def get_group_key(name: str) -> tuple:
            prior = priors[name]
            return split_name(name)[0], prior.family, (math.isfinite(prior.low), math.isfinite(prior.high))

        default_names = [
            parameter.name
            for parameter in parameters
            if parameter.free and parameter.name not in chart_inputs
        ]
        intervals = tuple(
            (ZeroInflatedTransform if family.is_zero_inflated else IntervalTransform)(tuple(names), bounded)
            for (_, family, bounded), names in groupby(default_names, get_group_key)
        )
        order = [*default_names, *(name for chart in charts for name in chart.owns)]
        return cls(
            names=tuple(
                parameter.name
                for parameter in parameters
                if parameter.name in priors or parameter.name in chart_outputs
            ),
            fixed=tuple(name for name, prior in priors.items() if isinstance(prior, float)),
            families=tuple((name, priors[name].family) for name in order),
            intervals=intervals,
            charts=tuple(charts),
            ties=tuple((name, prior.source) for name, prior in priors.items() if isinstance(prior, Tie)),
            joints=tuple(dict.fromkeys(p.joint.names for p in parameters if p.joint)),
        )

    @property
    def coordinates(self) -> tuple[str, ...]:
        """The name of the parameter that corresponds to each coordinate."""
        return tuple(name for name, _ in self.families)

    @property
    def has_constraint(self) -> bool:
        """Whether a chart is a joint constraint."""
        return any(not (chart.owns or chart.gives) for chart in self.charts)

    @property
    def angles(self) -> np.ndarray:
        """A boolean mask of the coordinates with period 2π, shape (d,)."""
        transforms: list[IntervalTransform | Chart] = [*self.intervals, *self.charts]
        return np.array([angle for chart in transforms for angle in chart.angles], dtype=bool)

    def numbers(self, parameters: Sequence[Parameter]) -> dict[str, Any]:
        """Pack resolved `parameters` into ``priors``, with one column per coordinate, ``fixed`` values and
        any ``joints``.
        """
        priors = {parameter.name: parameter.prior for parameter in parameters}
        columns = [priors[name].numbers() for name in self.coordinates]
        table = np.zeros((max(map(len, columns), default=0), len(columns)))
        for i, column in enumerate(columns):
            table[: len(column), i] = column
        numbers = {"priors": table, "fixed": np.array([priors[name] for name in self.fixed], dtype=float)}
        joints = dict.fromkeys(parameter.joint for parameter in parameters if parameter.joint)
        return numbers | ({"joints": [joint.pack_numbers() for joint in joints]} if joints else {})

    def forward(self, z: Any, numbers: Values, data: Values) -> tuple[dict[str, Any], Any]:
        """Map coordinates to parameters, in JAX.

        Parameters
        ----------
        z
            Unconstrained coordinates, shape (d,).
        numbers
            The output of `numbers`.
        data
            The likelihood's rows and constants.

        Returns
        -------
        params
            Values by base name, as the likelihood takes them.
        prior_terms
            Shape (d,); they sum to the log prior density of `z`.
        """
        values = {name: numbers["fixed"][i] for i, name in enumerate(self.fixed)}
        terms, start, constraint_term = [], 0, 0.0
        for interval in self.intervals:
            indices = slice(start, start := start + len(interval.owns))
            x, term = interval.constrain_coordinates(
                z[indices], self._build_density(numbers, indices.start, indices)
            )
            values |= dict(zip(interval.owns, x, strict=True))
            terms.append(term)
        values = self._add_tied_values(values)
        for chart in self.charts:
            indices = slice(start, start := start + len(chart.owns))
            chart_values, term = chart.forward(
                z[indices], values, self._build_densities(numbers, chart.owns), data
            )
            values = self._add_tied_values(values | dict(chart_values))
            if chart.owns:
                terms.append(jnp.full(len(chart.owns), term / len(chart.owns)))
            else:
                constraint_term += term
        prior_terms = jnp.concatenate([jnp.zeros(0), *terms])
        if self.has_constraint:
            prior_terms += constraint_term / max(len(prior_terms), 1)
        prior_terms = self.add_joint_terms(prior_terms, values, numbers)
        return by_base({name: values[name] for name in self.names}, jnp.stack), prior_terms

    def add_joint_terms(self, prior_terms: Any, values: Values, numbers: Values) -> Any:
        """Add each joint prior's coupling at `values`, by full name, to its members' `prior_terms` (d,)."""
        for names, joint_numbers in zip(self.joints, numbers.get("joints", ()), strict=True):
            coupling = compute_log_coupling(joint_numbers, jnp.stack([values[name] for name in names]))
            prior_terms += jnp.where(np.isin(self.coordinates, names), coupling / len(names), 0.0)
        return prior_terms

    def inverse(self, values: Values, numbers: Values, data: Values) -> np.ndarray:
        """Map parameter `values`, by full name, to coordinates of shape (..., d), in NumPy."""
        values = self._add_tied_values(dict(zip(self.fixed, numbers["fixed"], strict=True)) | dict(values))
        transforms: list[IntervalTransform | Chart] = [*self.intervals, *self.charts]
        blocks = [
            chart.inverse(values, self._build_densities(numbers, chart.owns), data) for chart in transforms
        ]
        return np.stack(np.broadcast_arrays(*(z for block in blocks for z in block)), axis=-1)

    def flatten(self, params: Values) -> Any:
        """Concatenate `params` into one vector, in the order of `flat_names`."""
        return jnp.concatenate([jnp.atleast_1d(value) for value in params.values()])

    @property
    def flat_names(self) -> list[str]:
        """`names`, reordered so that the elements of each vector are contiguous."""
        groups = by_base({name: name for name in self.names}, list).values()
        return [name for group in groups for name in ([group] if isinstance(group, str) else group)]

    def _add_tied_values(self, values: dict[str, Any]) -> dict[str, Any]:
        return values | {name: values[source] for name, source in self.ties if source in values}

    def _build_density(self, numbers: Values, first_index: int, columns: int | slice) -> Density:
        family = self.families[first_index][1]
        return Density(family, [numbers["priors"][row, columns] for row in range(5 + len(family.keywords))])

    def _build_densities(self, numbers: Values, names: Sequence[str]) -> dict[str, Density]:
        indices = {name: i for i, name in enumerate(self.coordinates)}
        return {name: self._build_density(numbers, indices[name], indices[name]) for name in names}
