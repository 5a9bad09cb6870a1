"""``astroinfer plugins check``: selecting the data on which the conformance suite tests each model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from astroinfer.api import setup
from astroinfer.errors import InputError, create_unknown_name_error
from astroinfer.inference.pipeline import run_inference
from astroinfer.inference.simulation import create_template_dataset, simulate_dataset
from astroinfer.model.definition import Case, Model, Problem
from astroinfer.registry.discovery import Plugin, Registry
from astroinfer.registry.install import FIRST_PARTY
from astroinfer.runtime.progress import Progress, progress_bar
from astroinfer.runtime.scope import numerical_scope
from astroinfer.testing import CHECKS, Conformance, Finding, Trial, examine
from astroinfer.testing.suite import FAILED, INAPPLICABLE

_SIMULATED_ROW_COUNT = 50  # for a model with no case


@numerical_scope()
def check_conformance(
    plugin_spec: Any, cases: Sequence[str], only: Sequence[str], candidates: Any, seed: int, progress: bool
) -> Conformance:
    """See `astroinfer.plugins.check`."""
    for name in (name for name in only if name not in CHECKS):
        raise create_unknown_name_error("check", name, CHECKS)
    seed, (registry, plugin) = setup.resolve_seed(seed), _resolve_plugin(plugin_spec)
    if plugin.error or not plugin.models:
        verdict = (FAILED, plugin.error) if plugin.error else (INAPPLICABLE, "the plugin has no models")
        return Conformance(plugin.name, (Finding(plugin.name, "", "load", *verdict),))
    findings: list[Finding] = []
    with progress_bar(progress) as bar:
        for model, case in _select_test_cases(plugin, cases):
            fit = partial(_fit_test_case, registry, model, case, candidates, seed, bar)
            for finding in examine(model.name, case.name if case else "simulated data", fit, only):
                findings.append(finding)
                bar(f"Checking {model.name}", len(findings) % len(only or CHECKS) / len(only or CHECKS))
    return Conformance(plugin.name, tuple(findings))


def _resolve_plugin(plugin_spec: Any) -> tuple[Registry, Plugin]:
    """Return a registry, and the plugin that a name or a module specifies."""
    registry = setup.load_registry()
    if not isinstance(plugin_spec, str):  # first in the registry, it overrides any installed copy
        plugin = Plugin.from_implementation(
            getattr(plugin_spec, "__name__", type(plugin_spec).__name__), plugin_spec
        )
        return Registry((plugin, *registry.plugins)), plugin
    installed = {plugin.name: plugin for plugin in registry.plugins}
    name = plugin_spec.removeprefix("astroinfer-")
    if name in installed:
        return registry, installed[name]
    if name in FIRST_PARTY:
        raise InputError(f"The plugin {name} is not installed. Run: astroinfer plugins install {name}")
    raise InputError(
        f"{create_unknown_name_error('plugin', plugin_spec, installed)} Install yours with: astroinfer "
        "plugins install -e DIR"
    )


def _select_test_cases(plugin: Plugin, names: Sequence[str]) -> list[tuple[Model, Case | None]]:
    """Return the (model, case) pairs to test. Cases of several fits have no single problem to test."""
    cases = {
        name: case
        for name, case in plugin.cases.items()
        if case.model in plugin.models and not (case.study or case.population)
    }
    for name in (name for name in names if name not in {*cases, "all"}):
        raise create_unknown_name_error("case of one fit", name, cases)
    if names and "all" not in names:
        return [(plugin.models[cases[name].model], cases[name]) for name in names]
    trials: list[tuple[Model, Case | None]] = []
    for model in plugin.models.values():
        model_cases = [case for case in cases.values() if case.model == model.name]
        trials += [(model, case) for case in model_cases[: None if names else 1]] or [(model, None)]
    return trials


def _fit_test_case(
    registry: Registry, model: Model, case: Case | None, candidates: Any, seed: int, bar: Progress
) -> Trial:
    """Fit `case`, or simulated data if it is None."""
    if case:
        problem = setup.build_problem(registry, model.name, case.files, setup.load_settings(case.settings))
    else:
        rng = np.random.default_rng(seed)
        problem = setup.prepare_problem(
            Problem(
                model, create_template_dataset(model, _SIMULATED_ROW_COUNT, rng), model.resolve_options({})
            )
        )
        columns, simulated_columns = problem.data.columns, simulate_dataset(registry, problem, rng)[1]
        columns = {name: simulated_columns.get(name, column) for name, column in columns.items()}
        problem = replace(problem, data=replace(problem.data, columns=columns))
    return Trial(registry, run_inference(registry, problem, seed=seed, progress=bar), candidates)
