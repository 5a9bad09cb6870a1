"""A plugin that wraps a user's model file. docs/own-model.md specifies the file's contents."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property, partial
from typing import Any

import numpy as np

from astroinfer.builtin.derived import DerivedQuantities
from astroinfer.builtin.row_checks import check_terms
from astroinfer.builtin.term_adapters import (
    LevelAdapter,
    ObjectSelectionAdapter,
    SelectionAdapter,
    diagnose_nan,
)
from astroinfer.builtin.terms import Term
from astroinfer.builtin.user_model import DEFINITION_NAMES, SETTING_NAMES, TERM_NAMES, UserModel
from astroinfer.errors import InputError, ModelError, create_unknown_name_error
from astroinfer.model.hierarchical.interim_priors import INTERIM_PRIOR_COLUMN
from astroinfer.model.names import by_base, split_name
from astroinfer.model.parameters import complete_values, resolve
from astroinfer.runs.objects import IDENTIFIER
from astroinfer.sdk import (
    Levels,
    Likelihood,
    Model,
    Parameter,
    Problem,
    Role,
    Selection,
    Structure,
    hierarchy,
    hookimpl,
)

_IDENTIFIER_ALIASES = ("name", "source_id", "designation", "object", "star", "target")
_RESERVED_NAMES = ("weight", "seen", "row", "sample", "object", "chain", "draw")


class ModelFilePlugin:
    """The hook implementations of a `user_model` whose functions describe one object."""

    def __init__(self, user_model: UserModel) -> None:
        self.user_model, namespace = user_model, user_model.namespace
        self.priors, self.bounds, self.units = map(user_model.read_mapping, ("priors", "bounds", "units"))
        self.observed, self.group = (
            self._parse_names(namespace.get("observed", ())),
            str(namespace.get("group", "")),
        )
        self.traceable = bool(namespace.get("traceable", True))
        self.limits: Any = namespace.get("limits")  # validated by `_build_selection`
        self.total = "".join(self._parse_names(namespace.get("total", ()))[:1])
        self._check_spelling(namespace)
        if self.total and not self.limits:
            raise self._create_error("total is the number of objects before selection, so it needs limits.")
        if "measurement" not in namespace and not self.observed:  # a population alone, to fit to runs
            self.observed = tuple(f"{name}_measured" for name in self._parse_names(namespace.get("true", ())))
        if not (self.priors and self.observed and ("measurement" in namespace or "population" in namespace)):
            raise self._create_error(
                'it must set priors = {...} and observed = "COLUMN", and define measurement(); or define '
                "numpyro_model(), or log_likelihood()."
            )
        default_latent_names = [f"{item}_true" for item in self.observed] if "population" in namespace else ()
        self.true = self._parse_names(namespace.get("true", default_latent_names))
        self.terms = {key: self._create_term(key, namespace[key]) for key in TERM_NAMES if key in namespace}
        declared_names = {*self.true, *self.observed, *(split_name(item)[0] for item in self.priors)}
        argument_names = [item for term in self.terms.values() for item in term.arguments]
        self.columns = [item for item in dict.fromkeys(argument_names) if item not in declared_names]
        self._check_names(argument_names)

    @hookimpl
    def astroinfer_models(self) -> list[Model]:
        error_columns = {f"{name}_error" for name in self.observed} & set(self.columns)
        roles = [
            Role(name, unit=self.units.get(name, ""), measured=f"{name}_error" in error_columns, blank="keep")
            for name in self.observed
        ]
        roles += [
            Role(name, unit=self.units.get(name, "")) for name in self.columns if name not in error_columns
        ]
        roles += [Role(self.group, kind="label")] if self.group else []
        parameter_rows = tuple((p.name, p.unit, str(p.prior)) for p in self.astroinfer_priors())
        taken = {role.name.lower() for role in roles}
        if self.true and not self.group and IDENTIFIER not in taken:
            aliases = tuple(alias for alias in _IDENTIFIER_ALIASES if alias not in taken)
            roles.append(Role(IDENTIFIER, aliases, kind="label", required=False, blank="keep"))
        selection = self._build_selection(self.terms)
        measured_limits = (
            zip(self.observed, selection.limits, strict=True)
            if selection and selection.kind == "measured"
            else ()
        )
        model_fields: dict[str, Any] = {"sha256": self.user_model.sha256, "true": self.true}
        model_fields["placeholders"] = tuple(
            (name, (low + high) / 2) for name, (low, high) in measured_limits
        )
        roles = roles if "measurement" in self.terms else []
        return [
            Model(
                self.user_model.name,
                self.user_model.summary,
                tuple(roles),
                parameters=parameter_rows,
                **model_fields,
            )
        ]

    @hookimpl
    def astroinfer_priors(self) -> list[Parameter]:
        def create_parameter(name: str, prior: Any) -> Parameter:
            base = split_name(name)[0]
            bounds = self.bounds.get(base, (-math.inf, math.inf))
            return Parameter(name, prior, self.units.get(base, ""), bounds=tuple(bounds))

        derived = [Parameter(self.total)] if self.total else []
        derived += self._derived.parameters if self._derived else []
        return [create_parameter(name, prior) for name, prior in self.priors.items()] + derived

    @hookimpl
    def astroinfer_structure(self) -> Structure:
        return Structure(derive=self._derived)

    @cached_property
    def _derived(self) -> DerivedQuantities | None:
        has_function = callable(self.user_model.namespace.get("derived"))
        return DerivedQuantities(self.user_model, list(self.priors)) if has_function else None

    @hookimpl
    def astroinfer_likelihood(self, problem: Problem) -> Likelihood:
        columns, group = problem.data.columns, self.group
        if INTERIM_PRIOR_COLUMN in columns:  # stored draws replace the measurements
            for name in set(self.columns).intersection(self.terms["population"].arguments):
                raise self._create_error(f"population() takes the column '{name}', which runs do not have.")
            columns, group = dict.fromkeys(self.observed, np.zeros(len(problem.data))) | columns, ""
        resolved = [
            p
            for p in resolve(self.astroinfer_priors(), problem.priors, allow_dependent=True)
            if p.prior is not None
        ]
        params = by_base(
            complete_values(resolved, {p.name: p.prior.spread[0] for p in resolved if p.free}), np.array
        )
        example = {name: column[0] for name, column in columns.items() if column.dtype.kind != "U"} | params
        example |= {
            name: example[observed_name]
            for name, observed_name in zip(self.true, self.observed, strict=False)
        }
        terms = {key: replace(term, example=example) for key, term in self.terms.items()}
        level_functions: dict[str, Any] = {
            key: LevelAdapter(term, self.traceable, self.true, self.observed)
            for key, term in terms.items()
            if key not in ("selection", "detection", "selection_limits")
        }
        if not self.true:
            level_functions = {"marginal": level_functions["measurement"]}
        levels = Levels(
            self.observed,
            self.true,
            selection=self._build_selection(terms),
            units=tuple(self.units.get(name, "") for name in self.true),
            bounds=tuple(tuple(self.bounds.get(name, (-math.inf, math.inf))) for name in self.true),
            **level_functions,
        )
        likelihood = hierarchy(
            levels,
            columns,
            group=group,
            traceable=self.traceable,
            explain=partial(diagnose_nan, levels),
            total=self.total,
            is_self_contained=self.user_model.is_self_contained,
        )
        for name in set(self.columns).intersection(
            terms["population"].arguments if group and self.true else ()
        ):
            if np.ptp(likelihood.rows[name], axis=1).any():
                raise InputError(
                    f"population() takes '{name}', so the rows of each {self.group} must agree on it."
                )
        if INTERIM_PRIOR_COLUMN not in columns:
            # Not the medians, which are often 0, and would remove a faulty term from the density.
            probabilities = np.linspace(0.58, 0.72, len(resolved))
            test_values = {
                p.name: p.prior.quantile([probability])[0]
                for p, probability in zip(resolved, probabilities, strict=True)
                if p.free
            }
            check_terms(terms, by_base(complete_values(resolved, test_values), np.array), likelihood)
        return likelihood

    def _build_selection(self, terms: Mapping[str, Term]) -> Selection | None:
        """Validate ``limits`` and the selection term, and return the `Selection`; None if there is
        neither.
        """
        term = terms.get("detection") or terms.get("selection")
        limits_term = terms.get("selection_limits")
        if term is None and limits_term is None and self.limits is None:
            return None
        try:
            names, limits = tuple(self.limits), tuple((float(a), float(b)) for a, b in self.limits.values())
        except TypeError, ValueError, AttributeError:
            names = limits = ()
        other_values = {*self.true, *self.observed} - set(names)
        if (
            names not in (self.true, self.observed)
            or not names
            or (term and other_values & set(term.arguments))
        ):
            choices = " or ".join(
                str(dict.fromkeys(candidates, (0, 1)))
                for candidates in (self.observed, self.true)
                if candidates
            )
            raise self._create_error(
                f"a selection needs limits = {choices}, and selection() may take no other measured or true "
                "values than those."
            )
        if limits_term and {*self.true, *self.observed} & set(limits_term.arguments):
            raise self._create_error("selection_limits() may take only parameters and other columns.")
        if "detection" in terms and ("selection" in terms or names != self.true):
            raise self._create_error("detection() takes the true values, and stands in place of selection().")
        fields: dict[str, Any] = {}
        if term and set(term.arguments) <= set(names):
            fields["probability"] = SelectionAdapter(replace(term, variables=names), self.traceable)
        elif term:
            fields["object_probability"] = ObjectSelectionAdapter(
                replace(term, variables=names)
            ).compute_probability
        if limits_term:
            fields["object_limits"] = ObjectSelectionAdapter(
                replace(limits_term, variables=names)
            ).compute_limits
        if fields.keys() - {"probability"} and not self.traceable:
            raise self._create_error("a selection that takes parameters or columns must be written in JAX.")
        kind = "detection" if "detection" in terms else "measured" if names == self.observed else "true"
        return Selection(limits, kind=kind, **fields)

    def _create_term(self, key: str, function: Any) -> Term:
        if not inspect.isfunction(inspect.unwrap(function)):
            raise self._create_error(f"{key} must be a function.")
        variables = {"measurement": self.observed, "marginal": self.observed, "population": self.true}.get(
            key, ()
        )
        variables = self.true if key == "conditional" else variables
        return Term(
            key, function, variables, file_sha256=self.user_model.sha256 * self.user_model.is_self_contained
        )

    def _check_names(self, argument_names: list[str]) -> None:
        """Raise ModelError for unused, reserved, duplicated or inconsistent names."""
        parameters = {split_name(item)[0] for item in self.priors}
        if bool(self.true) != ("population" in self.terms):
            raise self._create_error("true values and population() go together.")
        for name in (name for name in parameters if name not in argument_names):
            suggestion = "".join(
                f" Is '{item}' meant for it?" for item in get_close_matches(name, self.columns, n=1)
            )
            raise self._create_error(f"no function takes the parameter '{name}'.{suggestion}")
        measurement = self.terms.get("measurement")
        if self.true and measurement and set(self.true).isdisjoint(measurement.arguments):
            raise self._create_error(
                f'measurement() must take {", ".join(self.true)}. To name it otherwise, set true = "NAME".'
            )
        for key in ("marginal", "conditional"):
            if key in self.terms and not (self.true and set(self.true).isdisjoint(self.terms[key].arguments)):
                raise self._create_error(
                    f"{key}() goes with a population(), and cannot take the true values."
                )
        names = [
            *parameters,
            *self.true,
            *self.observed,
            *self.columns,
            *filter(None, [self.group, self.total]),
        ]
        for name in (name for name in names if name in _RESERVED_NAMES or names.count(name) > 1):
            raise self._create_error(
                f"the name '{name}' is {'reserved' if name in _RESERVED_NAMES else 'used twice'}. Choose "
                "another."
            )
        derived_names = [split_name(p.name)[0] for p in self._derived.parameters] if self._derived else []
        for name in (name for name in (*self.bounds, *self.units) if name not in (*names, *derived_names)):
            raise self._create_error(str(create_unknown_name_error("name", name, names)))
        for name, bounds in self.bounds.items():
            if np.shape(bounds) != (2,) or not all(isinstance(bound, int | float) for bound in bounds):
                raise self._create_error(f"the bounds of {name} must be two numbers.")

    def _check_spelling(self, namespace: Mapping[str, Any]) -> None:
        """Reject near-misses of known names: a misspelt `selection` would be ignored and bias the result."""
        absent = [name for name in (*TERM_NAMES[:-1], *SETTING_NAMES) if name not in namespace]
        code_objects = [value.__code__ for value in namespace.values() if inspect.isfunction(value)]
        used = {*DEFINITION_NAMES, *(name for code in code_objects for name in code.co_names)}
        for name in namespace.keys() - used:
            for suggestion in get_close_matches(name.lower(), absent, n=1, cutoff=0.85):
                raise self._create_error(f"nothing uses '{name}'. Did you mean '{suggestion}'?")

    def _parse_names(self, value: Any) -> tuple[str, ...]:
        names = tuple(value) if isinstance(value, list | tuple) else (value,)
        if not all(isinstance(name, str) and name.isidentifier() for name in names):
            raise self._create_error(
                f"{value!r} must be a name, or a list of names, that a function could take."
            )
        return names

    def _create_error(self, message: str) -> ModelError:
        return self.user_model.create_error(message)
