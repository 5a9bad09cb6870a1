"""A plugin that wraps a user's NumPyro model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from astroinfer.builtin import numpyro_design, numpyro_simulation
from astroinfer.builtin.arguments import Arguments, find_accepted_types, get_argument_name
from astroinfer.builtin.user_function import FunctionError
from astroinfer.builtin.user_model import UserModel
from astroinfer.builtin.whole_data_plugin import WholeDataPlugin
from astroinfer.errors import InputError, ModelError, create_unknown_name_error
from astroinfer.model.names import get_prior_override, split_name
from astroinfer.model.sites.inspection import inspect_sites
from astroinfer.model.sites.outcome import SiteOutcome
from astroinfer.model.sites.posterior import SitePosterior
from astroinfer.model.sites.prior import SitePrior
from astroinfer.model.sites.program import SiteProgram
from astroinfer.model.whole_data import WholeDataLikelihood
from astroinfer.sdk import Design, Discrepancy, Model, Parameter, Problem, Run, Structure, hookimpl

_NOT_POINTWISE = "state the data as an observed site inside a plate, or give numpyro.factor a vector of terms"


class _Analysis(NamedTuple):
    program: SiteProgram
    closed_program: Any


class NumPyroPlugin(WholeDataPlugin[_Analysis]):
    """The hook implementations of a `user_model` that defines ``numpyro_model``."""

    def __init__(self, user_model: UserModel) -> None:
        super().__init__(user_model, "numpyro_model")
        self.priors = user_model.read_mapping("priors")

    @hookimpl
    def astroinfer_models(self) -> list[Model]:
        return [self.declare_model(check=self._check_fit, prepare_simulation=self._add_observed_columns)]

    @hookimpl
    def astroinfer_priors(self, problem: Problem) -> list[Parameter]:
        program = self.bind_problem(problem)[1]
        parameters = []
        for site in program.reported:
            texts = getattr(site, "prior_texts", [None] * len(site.element_names))
            for name, text in zip(site.element_names, texts, strict=True):
                prior = get_prior_override(self.priors, name) if text else None
                prior = SitePrior(text) if text and prior is None else prior
                parameters.append(Parameter(name, prior, self.units.get(site.label, "")))
        names = {item for p in parameters if p.prior is not None for item in (p.name, split_name(p.name)[0])}
        for name in self.priors.keys() - names:
            raise self.user_model.create_error(f"priors: {create_unknown_name_error('site', name, names)}")
        derived = self._get_site_derived(program)
        return parameters + (derived.parameters if derived else [])

    @hookimpl
    def astroinfer_likelihood(self, problem: Problem) -> WholeDataLikelihood:
        arguments, program = self.bind_problem(problem)
        outcome, values = SiteOutcome(program), numpyro_simulation.get_observed_values(program, arguments)
        rows = outcome.stack_values(values, np)
        return WholeDataLikelihood.from_values(
            outcome,
            ",".join(site.name for site in program.observed),
            rows,
            constants=arguments.constants,
            operation_count=program.operation_count,
            not_pointwise=_NOT_POINTWISE if len(rows) == 1 else "",
            is_self_contained=bool(program.source_key),
            build_posterior=SitePosterior.build,
            explain=partial(_explain_nan, arguments),
        )

    @hookimpl
    def astroinfer_structure(self, problem: Problem, parameters: Sequence[Parameter]) -> Structure:
        arguments, program = self.bind_problem(problem)
        notes = [
            f"The discrete site{'s' * (len(program.discrete) > 1)} {', '.join(program.discrete)}: summed "
            "over."
        ]
        derive = self._get_site_derived(program)

        def simulate(rng: np.random.Generator) -> tuple[dict[str, float], dict[str, np.ndarray]]:
            posterior = SitePosterior.build(parameters, self.astroinfer_likelihood(problem))
            draws = posterior.named(posterior.sample_prior_values(rng, 1))
            columns = numpyro_simulation.simulate_columns(self.bind_problem, problem, draws, rng)
            draws |= derive(draws, rng) if derive else {}
            return {name: float(values[0]) for name, values in draws.items()}, columns

        return self.build_structure(
            arguments, parameters, notes * bool(program.discrete), derive=derive, simulate=simulate
        )

    @hookimpl
    def astroinfer_design(self, problem: Problem) -> Design:
        return numpyro_design.build_design(self.bind_problem, problem)

    def bind_problem(self, problem: Problem) -> tuple[Arguments, SiteProgram]:
        """Return the model's arguments for `problem`, and its sites."""
        arguments, analysis = self.analyse_problem(problem)
        return arguments, analysis.program

    def analyse_arguments(self, arguments: Arguments, problem: Problem) -> tuple[Arguments, _Analysis]:
        """Find the model's sites, and refuse a model that would ignore its data."""
        for name in self._find_missing_observations(arguments, len(problem.data)):
            raise InputError(
                f"The model observes its argument '{name}', but the data have no such column. Add one, or "
                f"name it with --column {name}=NAME."
            )
        arguments, analysis = find_accepted_types(arguments, self._inspect)
        if not analysis.program.observed:
            raise self.user_model.create_error(
                "the model has no observed site. Give one obs=COLUMN; or, if the function is a "
                "log-likelihood, give priors for its parameters."
            )
        if not analysis.program.latent:
            raise self.user_model.create_error("the model has no continuous latent site, so nothing to fit.")
        program = replace(analysis.program, source_key=self.create_source_key(arguments))
        return arguments, analysis._replace(program=program)

    def check_arguments(self, arguments: Arguments, analysis: _Analysis) -> None:
        """Raise InputError for an index that is out of bounds."""
        arguments.check_indices(analysis.closed_program, self.user_model.location)

    def _inspect(self, arguments: Arguments) -> _Analysis:
        try:
            return _Analysis(
                *inspect_sites(
                    lambda data: self.function(arguments.bind(data)), arguments.constants, arguments.arrays
                )
            )
        except FunctionError:
            raise
        except ModelError as error:
            raise self.user_model.create_error(str(error)) from None
        except (TypeError, ValueError, IndexError, AssertionError, NotImplementedError) as error:
            raise self.function.convert_error(error) from error  # from a site's log density

    def _find_missing_observations(self, arguments: Arguments, row_count: int) -> list[str]:
        """Return the absent arguments with a default of None that the model would observe."""
        present = {key.partition(".")[0] for key in (*arguments.arrays, *arguments.scalars)}
        missing = []
        for name in (n for n in self.data_names if n not in present and self.function.defaults[n] is None):
            trial = replace(arguments, arrays={**arguments.arrays, name: np.ones(row_count)})
            try:
                sites = find_accepted_types(trial, self._inspect)[1].program.observed
            except ModelError:
                continue
            missing += [name] * any(get_argument_name(site.source) == name for site in sites)
        return missing

    def _add_observed_columns(self, problem: Problem) -> Problem:
        """Return `problem` with a placeholder for each observed column that its data lack."""
        names = self._find_missing_observations(
            Arguments.from_problem(problem, self.data_names), len(problem.data)
        )
        columns = problem.data.columns | {name: np.ones(len(problem.data)) for name in names}
        return replace(problem, data=replace(problem.data, columns=columns))

    def _get_site_derived(self, program: SiteProgram) -> Any:
        names = [name for site in program.reported for name in site.element_names]
        return self.get_derived(names, {site.label: site.shape for site in program.reported})

    def _check_fit(self, problem: Problem, run: Run, rng: np.random.Generator) -> list[Discrepancy]:
        return numpyro_simulation.check_sites(*self.bind_problem(problem), problem, run, rng)


def _explain_nan(arguments: Arguments, params: Mapping[str, Any], row: Mapping[str, Any]) -> str:
    names = [key for key, array in arguments.arrays.items() if not np.isfinite(array).all()]
    if names:
        return f"The data have blanks in {', '.join(names)}: remove those rows, or mask them in the model."
    return (
        "Check that the data lie in the support of their distributions, and that the priors keep "
        "every distribution's arguments valid."
    )
