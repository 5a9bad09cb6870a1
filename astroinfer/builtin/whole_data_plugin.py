"""What the plugins of a NumPyro model and of a log-likelihood function have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from astroinfer.builtin.argument_reader import read_arguments
from astroinfer.builtin.arguments import Arguments
from astroinfer.builtin.derived import DerivedQuantities
from astroinfer.builtin.user_function import UserFunction
from astroinfer.builtin.user_model import UserModel
from astroinfer.model.definition import real_number, whole_number, yes_or_no
from astroinfer.model.names import by_base
from astroinfer.sdk import Model, Option, Parameter, Problem, Role, Structure

_MAX_CACHED_PROBLEMS = 8
_MAX_DISPLAYED_ELEMENTS = 20
_OPTION_PARSERS = {bool: yes_or_no, int: whole_number(0, 2**31), float: real_number, str: str}


class WholeDataPlugin[T](ABC):
    """The base of a plugin whose model is one function of the whole data set. T is its analysis.

    Parameters
    ----------
    user_model
        The model's definitions.
    function_name
        The name of the function in it.
    parameter_names
        The function's arguments that are not data.
    """

    def __init__(
        self, user_model: UserModel, function_name: str, parameter_names: Sequence[str] = ()
    ) -> None:
        self.user_model, self.units = user_model, user_model.read_mapping("units")
        self.function = UserFunction(function_name, user_model.location, user_model.namespace[function_name])
        self.data_names = [name for name in self.function.defaults if name not in parameter_names]
        self._by_problem: list[tuple[Problem, Arguments, T]] = []
        self._by_signature: dict[tuple, tuple[Arguments, T]] = {}
        self._derived: dict[tuple[str, ...], DerivedQuantities] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Omit the caches, which hold traced programs."""
        return vars(self) | {"_by_problem": [], "_by_signature": {}, "_derived": {}}

    @abstractmethod
    def analyse_arguments(self, arguments: Arguments, problem: Problem) -> tuple[Arguments, T]:
        """Return `arguments` in the types that the function accepts, and the function's analysis."""

    @abstractmethod
    def check_arguments(self, arguments: Arguments, analysis: T) -> None:
        """Raise InputError if these values do not suit the analysed function."""

    def analyse_problem(self, problem: Problem) -> tuple[Arguments, T]:
        """Return the arguments and the analysis of `problem`. Data of the same shapes share an analysis."""
        for other, arguments, analysis in self._by_problem:
            if other.data is problem.data and other.options == problem.options:
                return arguments, analysis
        arguments = Arguments.from_problem(problem, self.data_names)
        key = (arguments.signature, repr(problem.options))
        if key in self._by_signature:
            example, analysis = self._by_signature[key]
            arguments = arguments.convert_types({k: array.dtype for k, array in example.arrays.items()}, True)
        else:
            arguments, analysis = self.analyse_arguments(arguments, problem)
            if arguments.is_traced:
                self._by_signature = dict([*self._by_signature.items()][-256:]) | {key: (arguments, analysis)}
        self.check_arguments(arguments, analysis)
        self._by_problem = [*self._by_problem[-_MAX_CACHED_PROBLEMS:], (problem, arguments, analysis)]
        return arguments, analysis

    def create_source_key(self, arguments: Arguments) -> str:
        """Return the key of the function's stored traces; empty if they must not be stored."""
        return (
            f"{self.user_model.sha256} {arguments.compute_hash()}"
            if self.user_model.is_self_contained
            else ""
        )

    def declare_model(self, options: Sequence[Option] = (), **fields: Any) -> Model:
        """Return the `Model`. An argument whose default is a number, a boolean or text is also an option."""
        required = self.function.required
        roles = tuple(
            Role(name, unit=self.units.get(name, ""), required=name in required, blank="keep")
            for name in self.data_names
        )
        defaults = {name: self.function.defaults[name] for name in self.data_names}
        default_options = [
            Option(
                name,
                _OPTION_PARSERS[type(default)],
                None,
                f"An argument of the model; {default!r} if not set",
            )
            for name, default in defaults.items()
            if type(default) in _OPTION_PARSERS
        ]
        return Model(
            self.user_model.name,
            self.user_model.summary,
            roles,
            (*default_options, *options),
            sha256=self.user_model.sha256,
            read=partial(read_arguments, roles),
            **fields,
        )

    def get_derived(
        self, names: Sequence[str], shapes: Mapping[str, tuple[int, ...]] | None = None
    ) -> DerivedQuantities | None:
        """Return the derived quantities of the parameters `names`; None if the model defines none."""
        if "derived" not in self.user_model.namespace:
            return None
        if (key := tuple(names)) not in self._derived:
            self._derived[key] = DerivedQuantities(self.user_model, names, shapes)
        return self._derived[key]

    def build_structure(
        self, arguments: Arguments, parameters: Sequence[Parameter], notes: Sequence[str] = (), **fields: Any
    ) -> Structure:
        """Return a `Structure` that names the groups' labels, and folds long vectors in the summary."""
        labels, label_notes = arguments.describe_labels()
        sizes = by_base({parameter.name: 1 for parameter in parameters}, len)
        folded = [base for base, size in sizes.items() if size > _MAX_DISPLAYED_ELEMENTS]
        details = {"labels": labels, "folded": folded if len(folded) < len(sizes) else []}
        return Structure(
            details={k: v for k, v in details.items() if v}, notes=(*label_notes, *notes), **fields
        )
