"""The inference pipeline, from a problem to a run: build the variants, sample, select, and assemble."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np

from astroinfer.errors import InputError, create_unknown_name_error
from astroinfer.inference.convergence import StoppingCriteria
from astroinfer.inference.generic_kernel import GenericKernel
from astroinfer.inference.kernel import Kernel
from astroinfer.inference.model_selection import ModelSelection, Variant, select_variant
from astroinfer.inference.prior_diagnostics import diagnose_prior_dependence
from astroinfer.inference.results import InferenceResult
from astroinfer.inference.sampler import Finder
from astroinfer.model.definition import Problem
from astroinfer.model.dependent_priors import format_prior
from astroinfer.model.parameters import Parameter, applicable
from astroinfer.model.priors import parse_prior
from astroinfer.registry.discovery import Registry
from astroinfer.runs.diagnostics import ConvergenceDiagnostics
from astroinfer.runs.run import ParameterMetadata, Run
from astroinfer.runtime.progress import Progress, ignore_progress

_PACKAGES = ("astroinfer", "jax", "numpy", "numpyro", "blackjax", "emcee", "astropy")


def rebuild_problem(registry: Registry, run: Run) -> Problem:
    """Rebuild the problem that a run solved, with the options that the fit selected.

    Parameters
    ----------
    registry
        The loaded plugins.
    run
        The completed run.

    Returns
    -------
    Problem
        The model, data, options and priors.
    """
    model = registry.get_provider(run.model).models[run.model]
    migrated = {
        option.name: option.value_before_added
        for option in model.options
        if option.value_before_added is not None
    }
    options = model.resolve_options({**migrated, **run.options, **run.details.get("settled", {})})
    return Problem(model, run.data, options, run.priors)


def run_inference(
    registry: Registry,
    problem: Problem,
    *,
    seed: int,
    sampler: str = "auto",
    ess: int = 1000,
    budget: float = 1.0,
    progress: Progress = ignore_progress,
    search: Finder | None = None,
) -> Run:
    """Fit a problem.

    Parameters
    ----------
    registry
        The loaded plugins.
    problem
        The model, data, options and priors.
    seed
        The random seed.
    sampler
        The name of a registered sampler, or of the model's kernel.
    ess
        The target effective sample size of every parameter.
    budget
        Multiplies the sampler's work limit.
    progress
        Called with the name of the current stage and its completed fraction.
    search
        Replaces the model's mode search.

    Returns
    -------
    Run
        The result, converged or not.
    """
    parameters = registry.resolve_priors(problem)
    kernel = registry.find_kernel(problem, parameters)
    _check_sampler(registry, problem, sampler, kernel)
    if problem.model.validate:
        problem.model.validate(problem)

    def create_kernel(variant: Variant) -> Kernel:
        variant_problem = _apply_options(registry, problem, variant.options)
        if kernel and sampler in ("auto", kernel.name):
            return registry.find_kernel(variant_problem, registry.resolve_priors(variant_problem)) or kernel
        return GenericKernel(registry, variant_problem, registry.samplers[sampler], seed, search)

    criteria, rng = StoppingCriteria(ess, lambda values: {}, budget, progress), np.random.default_rng(seed)
    if variants := registry.find_variants(problem, parameters):
        if sampler in registry.samplers and registry.samplers[sampler].point:
            raise InputError(
                f"The sampler {sampler} gives no evidence, so it cannot select the {variants.subject}. "
                f"Set {', '.join(variants.alternatives[0].options)}, or use auto."
            )
        result, selection = select_variant(variants, create_kernel, criteria, rng)
        parameters = registry.resolve_priors(_apply_options(registry, problem, result.selected_options))
    else:
        result = None
        if kernel is None or sampler not in ("auto", kernel.name):
            kernel = GenericKernel(registry, problem, registry.samplers[sampler], seed, search)
        elif sampler == "auto" and kernel.is_fallback:
            first_choice = GenericKernel(registry, problem, registry.samplers[sampler], seed, search)
            first_choice.start(criteria, np.random.default_rng(seed), None)
            if result := first_choice.try_sampling(criteria):
                kernel = first_choice
        if result is None:
            kernel.start(criteria, rng, None)
            result = kernel.sample(criteria)
        selection = ModelSelection({"": Variant("", {})}, {"": kernel})
    result = registry.complete_result(problem, result, selection, rng)
    run = _build_run(registry, problem, parameters, result, seed, ess)
    return replace(
        run, given={"sampler": sampler, "budget": budget, "priors": _format_priors(problem.priors)}
    )


def _check_sampler(registry: Registry, problem: Problem, sampler: str, kernel: Kernel | None) -> None:
    if sampler not in (names := {*registry.samplers, *([kernel.name] if kernel else [])}):
        raise create_unknown_name_error("sampler", sampler, names)
    if kernel and kernel.exclusive_reason and sampler not in ("auto", kernel.name):
        likelihood = registry.find_sampling_likelihood(problem)
        # An optimum in the likelihood's own coordinates is not one in the model's parameters.
        if likelihood is None or not likelihood.coordinates or registry.samplers[sampler].point:
            raise InputError(
                f"The sampler {sampler} does not suit {problem.model.name}: {kernel.exclusive_reason}. "
                f"Use {kernel.name}."
            )


def _apply_options(registry: Registry, problem: Problem, options: Mapping[str, Any]) -> Problem:
    """Return the variant of `problem` with `options`, without the priors of parameters that it lacks."""
    problem = replace(problem, options={**problem.options, **options})
    return replace(problem, priors=applicable(problem.priors, registry.get_priors(problem)))


def _build_run(
    registry: Registry,
    problem: Problem,
    parameters: Sequence[Parameter],
    result: InferenceResult,
    seed: int,
    ess: int,
) -> Run:
    name = problem.model.name
    details = dict(result.details)
    if result.selected_options:
        prior_texts = {key: format_prior(prior) for key, prior in problem.priors.items()}
        details |= {"settled": dict(result.selected_options), "given_priors": prior_texts}
    plugin = registry.get_provider(name)
    dominant_draws = {name: draws[result.stats["mode"] == 0] for name, draws in result.draws.items()}
    shown = [p for p in parameters if p.name.partition("[")[0] not in details.get("folded", ())]
    prior_notes = diagnose_prior_dependence(shown, dominant_draws) if result.stats["mode"].size > 1 else []
    return Run(
        model=name,
        data=problem.data,
        options=problem.options,
        quantities={
            parameter.name: _describe_parameter(
                parameter, result.diagnostics.get(parameter.name, ConvergenceDiagnostics())
            )
            for parameter in parameters
        },
        posterior=result.draws,
        stats=result.stats,
        sampler=result.sampler,
        seed=seed,
        ess=ess,
        doubt=f"Not converged: {result.failure_reason}." if result.failure_reason else "",
        log_evidence=result.log_evidence,
        details=details,
        average=result.average,
        notes=(*result.notes, *prior_notes),
        objects=result.objects,
        pixels=result.pixels,
        sha256=problem.model.sha256,
        conventions=problem.model.conventions,
        versions={name: version(name) for name in _PACKAGES} | {f"plugin {plugin.name}": plugin.version},
    )


def _format_priors(priors: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: str(parse_prior(prior) if hasattr(prior, "log_prob") else prior)
        for name, prior in priors.items()
    }


def _describe_parameter(parameter: Parameter, diagnostics: ConvergenceDiagnostics) -> ParameterMetadata:
    prior = (
        str(parameter.joint or parameter.prior)
        if parameter.free or parameter.is_dependent
        else parameter.prior
    )
    return ParameterMetadata(parameter.unit, parameter.label, parameter.circular, prior, *diagnostics)
