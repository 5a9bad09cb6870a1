"""A plugin that wraps a user's ``log_likelihood`` of the whole data set, in JAX or in NumPy."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.builtin.arguments import Arguments, find_accepted_types
from astroinfer.builtin.user_function import FunctionError, UserFunction
from astroinfer.builtin.user_model import UserModel
from astroinfer.builtin.whole_data_plugin import WholeDataPlugin
from astroinfer.errors import InputError, ModelError
from astroinfer.model import program_analysis
from astroinfer.model.definition import yes_or_no
from astroinfer.model.host_posterior import HostPosterior
from astroinfer.model.names import by_base, format_named_values, split_name
from astroinfer.model.parameters import complete_values, resolve
from astroinfer.model.whole_data import TERM_INDEX, WholeDataLikelihood, has_all_terms
from astroinfer.sdk import Data, Model, Option, Parameter, Params, Problem, Structure, hookimpl

_NUMPY_CALL_OPERATIONS = 10_000  # the overhead of a call, in elementwise operations
_NO_DISTRIBUTION = (
    "log_likelihood gives the density of these data, but not the distribution of new data. To simulate, "
    "check or plan, write the model as numpyro_model, or as measurement()."
)
_NOT_POINTWISE = "return a vector from log_likelihood, with a term for each datum"


@dataclass(frozen=True, eq=False)
class FunctionOutcome:
    """The `Likelihood.outcome` of a log-likelihood function. It is hashed by identity.

    Attributes
    ----------
    function, arguments
        The function, and its data.
    term_count
        The number of terms that it returns.
    closed_program
        Its jaxpr; None for plain NumPy.
    source_key
        Text that determines the traced function, for the keys of stored traces; empty if there is none.
    """

    function: UserFunction
    arguments: Arguments
    term_count: int
    closed_program: Any = None
    source_key: str = ""

    def __call__(self, params: Params, data: Data) -> _Terms:
        if self.closed_program:
            terms = jnp.ravel(self.function({**params, **self.arguments.bind(data)}))
        else:
            names = [f"{k}[{i}]" if jnp.ndim(v) else k for k, v in params.items() for i in range(jnp.size(v))]
            terms = jax.pure_callback(
                partial(self._compute_table, names),
                jax.ShapeDtypeStruct((self.term_count,), float),
                jax.lax.stop_gradient(jnp.concatenate([jnp.ravel(value) for value in params.values()])),
                vmap_method="expand_dims",
            )
        return _Terms(terms if has_all_terms(data) else terms[data[TERM_INDEX]])

    def compute_terms(self, names: Sequence[str], values: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the terms, in NumPy, for each row of `values`, shape (n, names)."""
        indices = by_base({name: i for i, name in enumerate(names)}, np.array).items()
        keywords = self.arguments.bind({})
        with np.errstate(all="ignore"):
            for row in values:
                params = {name: row[index] for name, index in indices}
                try:
                    terms = np.asarray(self.function(keywords | params), float)
                except FunctionError as error:
                    if not isinstance(error.__cause__, ArithmeticError | np.linalg.LinAlgError):
                        raise ModelError(
                            f"{error} It was called with {format_named_values(params)}."
                        ) from None
                    terms = np.array(np.nan)
                # An early `return -np.inf` stands for every term.
                yield terms if terms.size == self.term_count else np.full(self.term_count, terms)

    def _compute_table(self, names: Sequence[str], values: Any) -> np.ndarray:
        values = np.asarray(values)
        try:
            table = np.array(list(self.compute_terms(names, values.reshape(-1, len(names)))))
        except ModelError:  # the caller evaluates a point that gives NaN again, outside the program
            return np.full((*values.shape[:-1], self.term_count), np.nan)
        return table.reshape(*values.shape[:-1], self.term_count)


@dataclass(frozen=True)
class _Terms:
    terms: Any

    def log_prob(self, value: Any) -> Any:
        return self.terms

    def sample(self, key: Any) -> NoReturn:
        raise ModelError(_NO_DISTRIBUTION)


class LikelihoodPlugin(WholeDataPlugin[FunctionOutcome]):
    """The hook implementations of a model that defines ``log_likelihood``.

    Parameters
    ----------
    user_model
        The model's definitions.
    priors
        The user's priors. They may declare parameters that the model's own ``priors`` lack.
    """

    def __init__(self, user_model: UserModel, priors: Mapping[str, Any]) -> None:
        own_priors = user_model.read_mapping("priors")
        own_bases = {split_name(name)[0] for name in own_priors}
        function = UserFunction("log_likelihood", user_model.location, user_model.namespace["log_likelihood"])
        added_bases = function.defaults.keys() - own_bases
        self.priors = own_priors | {
            k: prior for k, prior in priors.items() if split_name(k)[0] in added_bases
        }
        self.bounds = user_model.read_mapping("bounds")
        bases = [split_name(name)[0] for name in self.priors]
        if not bases:
            raise user_model.create_error('log_likelihood needs priors, such as {"slope": "Normal(0, 10)"}.')
        for name in (name for name in bases if name not in function.defaults):
            raise user_model.create_error(f"log_likelihood does not take the parameter '{name}'.")
        for name, limits in self.bounds.items():
            if name not in bases or np.shape(limits) != (2,):
                raise user_model.create_error(f"the bounds of {name} must be two numbers, for a parameter.")
        super().__init__(user_model, "log_likelihood", bases)

    @hookimpl
    def astroinfer_models(self) -> list[Model]:
        option = Option("traceable", yes_or_no, None, "Whether the function is JAX; by default it is tested")
        rows = tuple((p.name, p.unit, str(p.prior)) for p in self._declare_parameters())
        return [self.declare_model([option], parameters=rows, check=_refuse, prepare_simulation=_refuse)]

    @hookimpl
    def astroinfer_priors(self) -> list[Parameter]:
        derived = self.get_derived(list(self.priors))
        return self._declare_parameters() + (derived.parameters if derived else [])

    @hookimpl
    def astroinfer_likelihood(self, problem: Problem) -> WholeDataLikelihood:
        arguments, outcome = self.analyse_problem(problem)
        data_size = sum(array.size for array in arguments.arrays.values())
        return WholeDataLikelihood.from_values(
            outcome,
            "log_likelihood",
            np.full(outcome.term_count, np.nan),
            constants=arguments.constants,
            traceable=bool(outcome.closed_program),
            operation_count=program_analysis.count_operations(outcome.closed_program.jaxpr)
            if outcome.closed_program
            else _NUMPY_CALL_OPERATIONS + 3 * data_size,
            not_pointwise=_NOT_POINTWISE if outcome.term_count == 1 else "",
            is_self_contained=bool(outcome.source_key),
            build_posterior=None if outcome.closed_program else HostPosterior.build,
        )

    @hookimpl
    def astroinfer_structure(self, problem: Problem, parameters: Sequence[Parameter]) -> Structure:
        arguments = self.analyse_problem(problem)[0]
        return self.build_structure(arguments, parameters, derive=self.get_derived(list(self.priors)))

    @hookimpl
    def astroinfer_design(self) -> NoReturn:
        _refuse()

    def analyse_arguments(self, arguments: Arguments, problem: Problem) -> tuple[Arguments, FunctionOutcome]:
        """Trace the function unless it is declared not traceable; if that fails, call it in NumPy."""
        traceable = problem.options["traceable"]
        traceable = self.user_model.namespace.get("traceable") if traceable is None else traceable
        parameters = [
            p
            for p in resolve(self.astroinfer_priors(), problem.priors, allow_dependent=True)
            if p.prior is not None
        ]
        if traceable or traceable is None:
            params = by_base({parameter.name: 0.5 for parameter in parameters}, np.array)
            try:
                return find_accepted_types(arguments, partial(self._trace_function, params))
            except FunctionError as error:
                if traceable:
                    raise ModelError(f"{error} For plain NumPy, set traceable = False.") from None
        levels = np.random.default_rng(0).uniform(0.05, 0.95, (len(parameters), 16))
        quantiles = {p.name: p.prior.quantile(q) for p, q in zip(parameters, levels, strict=True) if p.free}
        points = [np.broadcast_to(x, 16) for x in complete_values(parameters, quantiles).values()]
        attempt = partial(
            self._call_function, [parameter.name for parameter in parameters], np.transpose(points)
        )
        return find_accepted_types(arguments, attempt, may_trace=False)

    def check_arguments(self, arguments: Arguments, analysis: FunctionOutcome) -> None:
        """Raise InputError for an index that is out of bounds."""
        if analysis.closed_program:
            arguments.check_indices(analysis.closed_program, self.user_model.location)

    def _declare_parameters(self) -> list[Parameter]:
        return [
            Parameter(
                name,
                prior,
                self.units.get(base, ""),
                bounds=tuple(self.bounds.get(base, (-math.inf, math.inf))),
            )
            for name, prior in self.priors.items()
            for base in split_name(name)[:1]
        ]

    def _trace_function(self, params: Params, arguments: Arguments) -> FunctionOutcome:
        def compute_terms(params: Params, arrays: list[Any]) -> Any:
            data = dict(zip(arguments.constants, arrays, strict=True))
            return self._validate_terms(self.function({**params, **arguments.bind(data)}))

        program, terms = jax.make_jaxpr(compute_terms, return_shape=True)(
            params, [*arguments.constants.values()]
        )
        return FunctionOutcome(
            self.function, arguments, terms.size, program, self.create_source_key(arguments)
        )

    def _call_function(
        self, names: Sequence[str], points: np.ndarray, arguments: Arguments
    ) -> FunctionOutcome:
        sizes, errors = [], []
        for point in points:
            params = by_base(dict(zip(names, point, strict=True)), np.array)
            try:
                with np.errstate(all="ignore"):
                    terms = self._validate_terms(self.function(params | arguments.bind({})))
            except FunctionError as error:
                if not isinstance(error.__cause__, ArithmeticError | np.linalg.LinAlgError):
                    raise
                errors.append(error)
                continue
            sizes.append(np.size(terms))
            if np.isfinite(terms).all():
                break
        if not sizes:
            raise errors[0]
        return FunctionOutcome(self.function, arguments, max(sizes))

    def _validate_terms(self, terms: Any) -> Any:
        is_numeric = isinstance(terms, int | float) or getattr(terms, "dtype", np.dtype("O")).kind in "fi"
        if not is_numeric or np.ndim(terms) > 1 or not np.size(terms):
            description = f"shape {np.shape(terms)}" if is_numeric else f"a {type(terms).__name__}"
            raise self.user_model.create_error(
                f"log_likelihood returned {description}, but must return ln L, or a vector of its terms."
            )
        return terms


def _refuse(*_: Any) -> NoReturn:
    raise InputError(_NO_DISTRIBUTION)
