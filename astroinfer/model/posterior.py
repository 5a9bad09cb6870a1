"""The posterior density over unconstrained coordinates, composed of the priors and the likelihood."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.errors import InputError, ModelError
from astroinfer.model.likelihood import Data, Likelihood, Params
from astroinfer.model.names import by_base, format_named_values
from astroinfer.model.parameters import Parameter, create_dependent_prior_error, sample_free_parameters
from astroinfer.model.priors import Prior
from astroinfer.model.space import Chart, Space
from astroinfer.runtime.compilation import compiled, pad

_BATCH_SIZE = 64
_MAX_REJECTION_BATCHES = 200
_MAX_NAMED_VALUES = 30
_EXPENSIVE_COST = 20_000  # evaluations of a row


@dataclass(frozen=True)
class PosteriorSpec:
    """The static, hashable part of a posterior, which keys its compiled programs.

    Numerical values are passed separately, as `Posterior.arguments`.

    Attributes
    ----------
    space
        The layout of the coordinates.
    outcome, observed
        As in `Likelihood`.
    """

    space: Space
    outcome: Callable[[Params, Data], Any]
    observed: str

    def compute_log_likelihood_terms(self, params: Params, data: Data) -> Any:
        """Compute the log-likelihood of each row of `data`; shape (rows,)."""
        return self.outcome(params, data).log_prob(data[self.observed])

    def compute_density_terms(self, z: Any, arguments: Mapping[str, Any]) -> tuple[Params, Any, Any]:
        """Return the parameters, log prior terms (d,) and weighted log-likelihood at `z`, shape (d,)."""
        data = arguments["data"]
        params, prior_terms = self.space.forward(z, arguments["numbers"], data)
        terms = self.compute_log_likelihood_terms(params, data)
        if hasattr(self.outcome, "levels"):  # its terms may be −∞, and zero times that is NaN
            terms = jnp.where(data["weight"] > 0, terms, 0.0)
        return params, prior_terms, terms @ data["weight"]

    def log_density(self, z: Any, arguments: Mapping[str, Any]) -> Any:
        """Compute the unnormalised log posterior density at `z`, shape (d,)."""
        _, prior_terms, log_likelihood = self.compute_density_terms(z, arguments)
        return prior_terms.sum() + log_likelihood


class Evaluation(NamedTuple):
    """The posterior at n points in d coordinates."""

    log_density: np.ndarray  # (n,)
    log_likelihood: np.ndarray  # (n,)
    gradient: np.ndarray  # (n, d), of `log_density`
    prior_terms: np.ndarray  # (n, d)
    values: np.ndarray  # (n, parameters), in the order of `Space.flat_names`


@dataclass(frozen=True)
class Posterior:
    """A model with its data and resolved priors: the input of every inference method.

    Attributes
    ----------
    parameters, likelihood
        The resolved parameters, and the likelihood.
    form
        The static part, which keys compiled programs.
    numbers
        The numerical values of the priors and of the fixed parameters.
    """

    parameters: tuple[Parameter, ...]
    likelihood: Likelihood
    form: PosteriorSpec
    numbers: Mapping[str, Any]

    @classmethod
    def of(
        cls, parameters: Sequence[Parameter], likelihood: Likelihood, charts: Sequence[Chart] = ()
    ) -> Posterior:
        """Build a posterior.

        Parameters
        ----------
        parameters
            The output of `resolve`; at least one must be free.
        likelihood
            The model's likelihood.
        charts
            Optional reparameterisations.
        """
        if not any(parameter.free for parameter in parameters):
            raise InputError("Every parameter is fixed, so there is nothing to fit. Give one a prior.")
        if likelihood.build_posterior:
            if names := [parameter.name for parameter in parameters if parameter.is_dependent]:
                raise create_dependent_prior_error(names, "this model")
            return likelihood.build_posterior(parameters, likelihood)
        space = Space.of(parameters, charts)
        form = PosteriorSpec(space, likelihood.outcome, likelihood.observed)
        return cls(tuple(parameters), likelihood, form, space.numbers(parameters))

    @property
    def space(self) -> Space:
        """The layout of the unconstrained coordinates."""
        return self.form.space

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return len(self.space.families)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The numerical arguments of `form`, as device arrays."""
        return jax.device_put({"numbers": dict(self.numbers), "data": self.likelihood.padded()})

    def with_constants(self, **constants: Any) -> Posterior:
        """Return a copy with some of the likelihood's `constants` replaced, which needs no recompilation."""
        return self.with_likelihood(constants={**self.likelihood.constants, **constants})

    def weighted(self, weights: np.ndarray) -> Posterior:
        """Return a copy in which each row's log-likelihood is multiplied by `weights`, shape (rows,)."""
        return self.with_likelihood(weights=np.asarray(weights, dtype=float))

    def of_rows(self, chosen: np.ndarray | slice) -> Posterior:
        """Return an unweighted copy restricted to the rows that `chosen` indexes."""
        rows = {name: column[chosen] for name, column in self.likelihood.rows.items()}
        return self.with_likelihood(rows=rows, weights=None, owner=None, labels=None)

    def with_likelihood(self, **changes: Any) -> Posterior:
        """Return a copy with the `Likelihood` fields in `changes` replaced."""
        likelihood = replace(self.likelihood, **changes)
        return replace(self, likelihood=likelihood, form=replace(self.form, outcome=likelihood.outcome))

    def program(
        self, function: Callable[..., Any], *example: Any, static: Hashable = None
    ) -> Callable[..., Any]:
        """Compile ``function(form, arguments, *arrays)`` and bind it to this posterior.

        Parameters
        ----------
        function
            A traceable function.
        *example
            Arrays with the shapes and dtypes of `arrays`.
        static
            If not None, the first argument of `function` is ``(form, static)``.

        Returns
        -------
        callable
            A function of `arrays` alone.
        """
        cache_key = self.form if static is None else (self.form, static)
        program = compiled(
            function, cache_key, self.arguments, *example, portable=self.likelihood.portability
        )
        return partial(program, self.arguments)  # holding `self` would keep each variant alive in a cycle

    def evaluate(self, z: np.ndarray, gradient: bool = True) -> Evaluation:
        """Evaluate the log density, its gradient and the parameters.

        Parameters
        ----------
        z
            Unconstrained coordinates, shape (n, d).
        gradient
            If false, the gradient is left at zero for likelihoods expensive enough to justify a second
            program.

        Returns
        -------
        Evaluation
            Arrays with one row per point.
        """
        likelihood = self.likelihood
        is_expensive = not likelihood.traceable or likelihood.cost >= _EXPENSIVE_COST
        if getattr(likelihood.outcome, "rule", None):
            is_expensive = (
                is_expensive
                or likelihood.levels.exact_gradient
                or getattr(likelihood.outcome, "search", None) is not None
            )
        batches, program = (
            [],
            self._density_program if is_expensive and not gradient else self._gradient_program,
        )
        for start in range(0, len(z), _BATCH_SIZE):
            batch, count = np.zeros((_BATCH_SIZE, self.size)), min(_BATCH_SIZE, len(z) - start)
            batch[:count] = z[start : start + count]
            batches.append(np.asarray(program(batch, np.int64(count)))[:count])
        table, d = np.concatenate(batches), self.size
        return Evaluation(
            table[:, 0], table[:, 1], table[:, 2 : 2 + d], table[:, 2 + d : 2 + 2 * d], table[:, 2 + 2 * d :]
        )

    def values(self, z: np.ndarray) -> np.ndarray:
        """Map coordinates `z`, shape (..., d), to parameter values in the order of `Space.flat_names`."""
        flat = z.reshape(-1, self.size)
        batches = [self._values_program(pad(flat[i : i + 1024], 1024)) for i in range(0, len(flat), 1024)]
        return np.concatenate(batches)[: len(flat)].reshape(*z.shape[:-1], -1)

    def check(self, found: Evaluation) -> Evaluation:
        """Return the evaluation `found`; raise ModelError if its likelihood is NaN within the prior's
        support.
        """
        if self.likelihood.tolerates_nan:
            return found
        is_in_support = np.isfinite(found.prior_terms).all(axis=1) & np.isfinite(found.values).all(axis=1)
        for row in np.flatnonzero(np.isnan(found.log_likelihood) & is_in_support)[:1]:
            raise ModelError(self._describe_nan(self.named(found.values[row])))
        return found

    def _describe_nan(self, values: Mapping[str, Any]) -> str:
        """Build the error message for a NaN likelihood at the parameter `values`."""
        likelihood, params = self.likelihood, by_base(values, np.array)
        terms = np.asarray(jax.jit(self.form.compute_log_likelihood_terms)(params, self.arguments["data"]))
        index = int(np.isnan(terms).argmax())
        row = {name: column[index] for name, column in likelihood.rows.items()} | dict(likelihood.constants)
        row_label = f"row {index + 1}" if likelihood.labels is None else f"'{likelihood.labels[index]}'"
        value_text = format_named_values(dict(list(values.items())[:_MAX_NAMED_VALUES]))
        message = f"The likelihood of '{self.form.observed}' is NaN for {row_label} at {value_text}."
        return f"{message} {likelihood.explain(params, row)}".strip() if likelihood.explain else message

    def named(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Split `values`, shape (..., parameters), into a dict by parameter name."""
        return dict(zip(self.space.flat_names, np.moveaxis(values, -1, 0), strict=True))

    def coordinates(self, values: Mapping[str, Any]) -> np.ndarray:
        """Map parameter `values`, by full name, to unconstrained coordinates of shape (..., d)."""
        return self.space.inverse(values, self.numbers, {**self.likelihood.rows, **self.likelihood.constants})

    def sample_prior(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Draw unconstrained coordinates from the prior; shape (size, d)."""

        def sample_unconstrained(count: int) -> np.ndarray:
            return self.coordinates(sample_free_parameters(self.parameters, rng, count))

        if not self.space.has_constraint:
            return sample_unconstrained(size)
        accepted = np.zeros((0, self.size))
        for _ in range(_MAX_REJECTION_BATCHES):
            points = sample_unconstrained(max(size, 1024))
            is_allowed = np.isfinite(self.evaluate(points, gradient=False).prior_terms).all(axis=1)
            if len(accepted := np.vstack([accepted, points[is_allowed]])) >= size:
                return accepted[:size]
        raise InputError("Too few draws of the priors meet the model's joint constraint. Narrow the priors.")

    def draw_starts(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Draw the coordinates from which a search starts; shape (size, d)."""
        return self.sample_prior(rng, size)

    def evaluate_densities(self, z: np.ndarray) -> Evaluation:
        """Evaluate at `z`, shape (n, d), without finite differences, and without a second program."""
        return self.evaluate(z, gradient=self.likelihood.traceable)

    @property
    def is_centring_adaptive(self) -> np.ndarray:
        """Whether each coordinate's prior has a location or a scale that depends on other parameters."""
        return np.zeros(self.size, bool)

    @property
    def improper_names(self) -> list[str]:
        """The names of the parameters that have an improper prior."""
        return []

    def require_proper_prior(self, subject: str) -> None:
        """Raise InputError if a prior is improper. `subject` is what needs a proper one."""
        if names := self.improper_names:
            raise InputError(
                f"{subject} needs proper priors, and that of {', '.join(names)} is improper. Give one in the "
                f"model, or as in --prior '{names[0]}=Normal(0, 10)'."
            )

    def get_separable_prior(self, name: str) -> Prior | None:
        """Return the prior of the free parameter `name`; None unless the joint prior has it as a factor."""
        return next(None if p.joint else p.prior for p in self.parameters if p.name == name)

    @cached_property
    def _gradient_program(self) -> Callable[..., Any]:
        return self.program(_evaluate_batch, np.zeros((_BATCH_SIZE, self.size)), np.int64(0), static=True)

    @cached_property
    def _density_program(self) -> Callable[..., Any]:
        return self.program(_evaluate_batch, np.zeros((_BATCH_SIZE, self.size)), np.int64(0), static=False)

    @cached_property
    def _values_program(self) -> Callable[..., Any]:
        return self.program(_compute_values, np.zeros((1024, self.size)))


def _compute_values(spec: PosteriorSpec, arguments: Mapping[str, Any], points: Any) -> Any:
    """Map each row of `points` to the flattened parameter values."""
    space = spec.space
    return jax.vmap(lambda z: space.flatten(space.forward(z, arguments["numbers"], arguments["data"])[0]))(
        points
    )


def _evaluate_batch(
    static: tuple[PosteriorSpec, bool], arguments: Mapping[str, Any], points: Any, count: Any
) -> Any:
    """Evaluate the first `count` of `points`, packing the fields of `Evaluation` into one table."""
    spec, with_gradient = static

    def compute_log_density(z: Any) -> tuple[Any, tuple]:
        params, prior_terms, log_likelihood = spec.compute_density_terms(z, arguments)
        return prior_terms.sum() + log_likelihood, (log_likelihood, prior_terms, spec.space.flatten(params))

    def fill_row(i: Any, table: Any) -> Any:
        z = points[i]
        result = (
            jax.value_and_grad(compute_log_density, has_aux=True)(z)
            if with_gradient
            else (compute_log_density(z), 0 * z)
        )
        (log_density, (log_likelihood, *other_outputs)), gradient = result
        row = jnp.concatenate([jnp.stack([log_density, log_likelihood]), gradient, *other_outputs])
        return jax.lax.dynamic_update_index_in_dim(table, row, i, 0)

    column_count = 2 + 2 * points.shape[1] + len(spec.space.names)
    return jax.lax.fori_loop(0, count, fill_row, jnp.zeros((len(points), column_count)))
