"""The records that a plugin registers and that its hooks receive."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from astroinfer.errors import InputError, create_unknown_name_error
from astroinfer.model.discrepancy import Discrepancy, Replicates
from astroinfer.model.modes import ModeSearchResult
from astroinfer.model.names import get_prior_override
from astroinfer.model.posterior import Posterior
from astroinfer.model.space import Chart
from astroinfer.tables.roles import ColumnSelector, Dataset, Role

Draws = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Option:
    """A configuration option of a model.

    Attributes
    ----------
    parse
        Converts user input (text, or a TOML or Python value) to a JSON-serialisable value. It must accept
        its own output, and raise ValueError with a description of the expected input.
    name
        The name used in ``--set NAME=VALUE`` and as a keyword.
    default
        The value if the option is not set.
    description
        The help text shown by ``astroinfer models``.
    value_before_added
        For an option whose default changes the model of an earlier release: the value that selects that
        model. It is the value of a stored run that lacks the option.
    """

    name: str
    parse: Callable[[Any], Any]
    default: Any = None
    description: str = ""
    value_before_added: Any = None


def whole_number(low: int, high: int) -> Callable[[Any], int]:
    """Create an `Option` parser for non-negative integers.

    Parameters
    ----------
    low, high
        The inclusive range of valid values.

    Returns
    -------
    callable
        Converts its argument to an int, or raises ValueError.
    """

    def parse(value: Any) -> int:
        if not (str(value).strip().isdecimal() and low <= int(value) <= high):
            raise ValueError(f"a whole number from {low} to {high}")
        return int(value)

    return parse


def real_number(given: Any) -> float:
    """Parse an `Option` value as a finite float.

    Parameters
    ----------
    given
        Text or a number.

    Returns
    -------
    float
        The parsed value. ValueError is raised if it is not a finite number.
    """
    try:
        if math.isfinite(float(given)):
            return float(given)
    except TypeError, ValueError:
        pass
    raise ValueError("a number")


def yes_or_no(given: Any) -> bool:
    """Parse an `Option` value as a boolean.

    Parameters
    ----------
    given
        One of true, yes, on, 1, false, no, off and 0, case-insensitive.

    Returns
    -------
    bool
        The parsed value. ValueError is raised for any other input.
    """
    boolean_by_text = {
        "true": True,
        "yes": True,
        "on": True,
        "1": True,
        "false": False,
        "no": False,
        "off": False,
        "0": False,
    }
    if str(given).strip().lower() not in boolean_by_text:
        raise ValueError("true or false")
    return boolean_by_text[str(given).strip().lower()]


@dataclass(frozen=True)
class Model:
    """The declaration of a model: its name, input columns, options and optional callbacks.

    Attributes
    ----------
    parameters
        For ``astroinfer models``: each parameter's name, unit, and default prior or description.
    conventions
        Statements of sign, frame and angle conventions, printed with every result.
    sha256
        The hash of a user's model file, which is recorded in runs.
    candidates
        The columns of a table of candidate observations, for ``astroinfer models``.
    true
        The names of each object's true values, in a model whose population can be fitted to stored runs.
    placeholders
        Valid values of measured columns, to simulate from, where a number from 0 to 1 would be refused.
    catalogue
        Whether each row is an independently fitted object, with a row in the run's `Objects` and a seed
        that does not depend on the other rows. `batch` then processes a table in chunks.
    alternatives
        Groups of equivalent roles. If the user maps one of a group, the others are not read.
    prepare
        Maps the `Problem` as read to the one to fit and store. It may drop rows, convert columns and
        resolve options that depend on the data.
    from_runs
        Makes the data from other models' runs. It takes the runs and ``refit(run, priors=, options=)``,
        which fits a run's own data again with some settings replaced; a prior of None is the default.
    simulate
        For a model that simulates entire rows, such as a survey: takes the `Problem`, the parameter values
        and a random generator, and returns the new columns.
    methods
        Takes a `Run` and returns the `Methods` text and citations for its report.
    select_columns
        Takes a table's column names, and returns by role those that no list of aliases can identify.
    validate
        Takes the `Problem` just before it is fitted, and raises `InputError` if the data cannot constrain
        it.
    check
        Takes the `Problem`, the `Run` and a random generator, and returns the tests of the model check. It
        replaces the default tests on replicates from the likelihood. If no test applies, it raises
        `InputError` with the reason.
    read
        Replaces the reader of tables. It takes the inputs, the settings tables, and default units by role.
    prepare_simulation
        Maps the `Problem` to the one whose measurements ``simulate`` draws anew.
    replicate
        For ``astroinfer check`` of a run without a likelihood: takes the `Problem`, the `Run`, a count and a
        random generator, and returns that many `Replicates`.
    supports_dependent_priors
        Whether the model's own kernel, charts, search and simulator implement ties and joint priors. A
        model that has none of these supports them anyway.
    name, summary
        The registered name, and a one-line description.
    roles, options
        The input columns, and the configuration options.
    """

    name: str
    summary: str
    roles: tuple[Role, ...]
    options: tuple[Option, ...] = ()
    parameters: tuple[tuple[str, str, str], ...] = ()
    conventions: tuple[str, ...] = ()
    sha256: str = ""
    candidates: tuple[Role, ...] = ()
    true: tuple[str, ...] = ()
    placeholders: tuple[tuple[str, float], ...] = ()
    catalogue: bool = False
    alternatives: tuple[tuple[str, ...], ...] = ()
    prepare: Callable[[Problem], Problem] | None = None
    from_runs: Callable[[Sequence[Any], Callable[..., Any]], Dataset] | None = None
    simulate: Callable[[Problem, Mapping[str, float], np.random.Generator], dict] | None = None
    methods: Callable[[Any], Methods] | None = None
    select_columns: ColumnSelector | None = None
    validate: Callable[[Problem], None] | None = None
    check: Callable[[Problem, Any, np.random.Generator], Sequence[Discrepancy]] | None = None
    read: Callable[..., Dataset] | None = None
    prepare_simulation: Callable[[Problem], Problem] | None = None
    replicate: Callable[[Problem, Any, int, np.random.Generator], Replicates] | None = None
    supports_dependent_priors: bool = False

    def resolve_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Parse the user's options, and fill in the defaults.

        Parameters
        ----------
        given
            Unparsed values by option name.

        Returns
        -------
        dict
            The value of every option.

        Raises
        ------
        InputError
            If a name is unknown or a value is invalid.
        """
        options = {option.name: option for option in self.options}
        resolved = {option.name: option.default for option in self.options}
        for name, value in given.items():
            if name not in options:
                raise create_unknown_name_error(f"{self.name} option", name, options)
            try:
                resolved[name] = None if value is None else options[name].parse(value)
            except InputError:
                raise
            except ValueError as error:
                raise InputError(f"The option {name} is '{value}', but must be {error}.") from None
        return resolved


@dataclass(frozen=True)
class Problem:
    """A model together with one data set and the user's settings.

    Attributes
    ----------
    model, data
        The model's declaration, and the validated columns by role.
    options
        The resolved value of every option.
    priors
        The user's prior overrides, by parameter name.
    """

    model: Model
    data: Dataset
    options: Mapping[str, Any]
    priors: Mapping[str, Any] = field(default_factory=dict)

    def has_prior(self, name: str) -> bool:
        """Return whether the user set a prior for `name`, for models with alternative parameterisations."""
        return get_prior_override(self.priors, name) is not None


@dataclass(frozen=True)
class Structure:
    """Optional information about a model's posterior.

    Attributes
    ----------
    charts
        Reparameterisations that replace the default transform of each parameter.
    search
        Finds the separate modes. The default optimises from prior draws.
    derive
        A NumPy function that takes draws by name and returns the draws of derived or relabelled
        parameters.
    details
        Values for the summary, such as a reference epoch.
    funnel
        The name of a parameter, such as the location of a possibly absent break, conditional on which the
        posterior is smooth and unimodal. If it is poorly constrained, ``auto`` stratifies over its prior.
    notes
        Sentences printed with the result.
    proposal
        Takes a generator, and returns candidate values of some parameters by name, each of shape
        (candidates,). The default search also optimises from the best of them.
    simulate
        Takes a generator, and returns parameter values drawn from the priors and the columns of a data
        set, for a model whose likelihood cannot be sampled directly.
    """

    charts: Sequence[Chart] = ()
    search: Callable[[Posterior, np.random.Generator], ModeSearchResult] | None = None
    derive: Callable[[Draws, np.random.Generator], Draws] | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    funnel: str = ""
    proposal: Callable[[np.random.Generator], Draws] | None = None
    simulate: Callable[[np.random.Generator], tuple[dict[str, float], dict[str, np.ndarray]]] | None = None


@dataclass(frozen=True)
class Methods:
    """A model's text for the methods paragraph of a report. Citations are ``[@key]`` or ``[@key; @key]``.

    Attributes
    ----------
    text
        Sentences on the model, as this run used it.
    bibliography
        A BibTeX file with the keys cited, a field a line and each author as ``Surname, Initials``.
    sampler
        For a run by the model's own kernel, the words after "Posterior draws were made with".
    credits
        The data attribution by case name. It is used for any run with data identical to that case's.
    """

    text: str = ""
    bibliography: Path | None = None
    sampler: str = ""
    credits: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    """A worked example: data files, and a TOML file of settings, inside the plugin's package.

    Attributes
    ----------
    population
        A model, and the parameter that it describes. Each file is then fitted alone, and the model is
        fitted to those runs.
    study
        For a case of several fits: takes the case, and ``fit``, ``compare`` and ``seed`` as keywords, and
        returns a result that has ``to_dict()`` and ``plot()``.
    model_file
        The model's file, if `model` is its name and not that of a registered model.
    """

    name: str
    model: str
    summary: str
    files: tuple[Path, ...]
    settings: Path
    population: tuple[str, str] | None = None
    study: Callable[..., Any] | None = None
    model_file: Path | None = None
