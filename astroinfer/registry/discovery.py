"""Plugin discovery through entry points."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import reload
from importlib.metadata import entry_points
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import pluggy

from astroinfer.errors import InputError, ModelError, create_unknown_name_error
from astroinfer.model.definition import Case, Model, Problem, Structure
from astroinfer.model.dependent_priors import parse_dependent_prior
from astroinfer.model.design import Design
from astroinfer.model.likelihood import Likelihood
from astroinfer.model.parameters import Parameter, create_dependent_prior_error, resolve
from astroinfer.registry import hookspecs
from astroinfer.registry.install import FIRST_PARTY
from astroinfer.runtime.compilation import discard_reloaded_programs
from astroinfer.runtime.scope import numerical_scope
from astroinfer.runtime.sources import get_loaded_modules

if TYPE_CHECKING:
    import numpy as np

    from astroinfer.inference.kernel import Kernel
    from astroinfer.inference.model_selection import ModelSelection, Variants
    from astroinfer.inference.results import InferenceResult

_FLOAT64_PACKAGES = {"astroinfer", "__main__"}  # those that are not to be checked for float32 constants


@dataclass(frozen=True)
class Plugin:
    """A plugin's models, cases and samplers, or the `error` that disabled it."""

    name: str
    version: str = ""
    error: str = ""
    models: Mapping[str, Model] = field(default_factory=dict)
    cases: Mapping[str, Case] = field(default_factory=dict)
    samplers: Mapping[str, Any] = field(default_factory=dict)
    hooks: Any = None
    implementation: object = None

    @classmethod
    def from_implementation(cls, name: str, implementation: object, version: str = "") -> Plugin:
        """Validate a plugin's hooks, and collect what they register.

        Each plugin has a separate pluggy manager, so a fault in one cannot affect another.

        Parameters
        ----------
        name, version
            The plugin's name and version.
        implementation
            The module or object that has the hook implementations.

        Returns
        -------
        Plugin
        """
        if isinstance(implementation, ModuleType):
            package = implementation.__name__.partition(".")[0]
            _restore_float64_constants(package)
            discard_reloaded_programs([package])
        manager = pluggy.PluginManager("astroinfer")
        manager.add_hookspecs(hookspecs)
        manager.register(implementation, name)
        manager.check_pending()
        hooks = manager.hook
        hook_results = (hooks.astroinfer_models(), hooks.astroinfer_cases(), hooks.astroinfer_samplers())
        models, cases, samplers = (
            {item.name: item for items in results for item in items} for results in hook_results
        )
        return cls(name, version, "", models, cases, samplers, hooks, implementation)

    def __reduce__(self) -> tuple:
        """Pickle the plugin so that a worker registers it again."""
        if self.error:
            return Plugin, (self.name, self.version, self.error)
        return Plugin.from_implementation, (self.name, self.implementation, self.version)


@dataclass(frozen=True)
class Registry:
    """The plugins in use."""

    plugins: tuple[Plugin, ...]

    @classmethod
    @numerical_scope()  # a plugin may create arrays when it is imported
    def discover(cls, first: Iterable[Plugin] = ()) -> Registry:
        """Return a registry of `first`, then every installed plugin. A failure disables only its plugin."""
        plugins = list(first)
        for entry_point in sorted(entry_points(group="astroinfer"), key=lambda entry_point: entry_point.name):
            version = entry_point.dist.version if entry_point.dist else ""
            try:
                if (package := entry_point.module.partition(".")[0]) not in sys.modules:
                    _FLOAT64_PACKAGES.add(package)
                plugin = Plugin.from_implementation(entry_point.name, entry_point.load(), version)
                _check_name_conflicts(plugin, plugins)
            except (Exception, SystemExit) as error:
                plugin = Plugin(entry_point.name, version, f"{type(error).__name__}: {error}")
            plugins.append(plugin)
        return cls(tuple(plugins))

    @property
    def failures(self) -> list[str]:
        """An error message for each disabled plugin."""
        return [
            f"The plugin {plugin.name} failed to load and is disabled: {plugin.error}."
            for plugin in self.plugins
            if plugin.error
        ]

    @property
    def models(self) -> dict[str, Model]:
        return {name: model for plugin in self.plugins for name, model in plugin.models.items()}

    @property
    def cases(self) -> dict[str, Case]:
        return {name: case for plugin in self.plugins for name, case in plugin.cases.items()}

    @property
    def samplers(self) -> dict[str, Any]:
        return {name: sampler for plugin in self.plugins for name, sampler in plugin.samplers.items()}

    def get_provider(self, model: str) -> Plugin:
        """Return the plugin that has `model`, or raise an `InputError` that says how to install it."""
        for plugin in self.plugins:
            if model in plugin.models:
                return plugin
        for name, models in FIRST_PARTY.items():
            if model in models and all(plugin.name != name for plugin in self.plugins):
                raise InputError(
                    f"The model {model} is not installed. Run: astroinfer plugins install {name}"
                )
        raise InputError(
            " ".join([str(create_unknown_name_error("model", model, self.models)), *self.failures])
        )

    def get_priors(self, problem: Problem) -> Sequence[Parameter]:
        """Return the parameters that the model declares, with their default priors."""
        return _require(self._get_hooks(problem).astroinfer_priors(problem=problem), problem, "priors")

    def resolve_priors(self, problem: Problem) -> Sequence[Parameter]:
        """Return the model's parameters, with the user's priors applied."""
        parameters = resolve(self.get_priors(problem), problem.priors, allow_dependent=True)
        names = [p.name for p in parameters if p.is_dependent]
        if names and not problem.model.supports_dependent_priors and any(map(problem.has_prior, names)):
            plain = replace(
                problem,
                priors={k: prior for k, prior in problem.priors.items() if not parse_dependent_prior(prior)},
            )
            if self._has_own_inference(plain):
                raise create_dependent_prior_error(names, f"the sampler of {problem.model.name}")
        return parameters

    def _has_own_inference(self, problem: Problem) -> bool:
        """Return whether any code of the model's own samples, transforms or searches its parameters."""
        parameters = self.resolve_priors(problem)
        if self.find_kernel(problem, parameters):
            return True
        structure = self.get_structure(problem, parameters)
        return bool(structure.charts or structure.search or structure.simulate)

    def find_likelihood(self, problem: Problem) -> Likelihood | None:
        """Return the model's likelihood, or None if it has only a kernel."""
        likelihood = self.find_sampling_likelihood(problem)
        return None if likelihood is None or likelihood.coordinates else likelihood

    def find_sampling_likelihood(self, problem: Problem) -> Likelihood | None:
        """Return the likelihood for the core's samplers, which may have its own `coordinates`, or None."""
        return self._get_hooks(problem).astroinfer_likelihood(problem=problem)

    def get_likelihood(self, problem: Problem) -> Likelihood:
        """Return the model's likelihood, or raise `ModelError`."""
        return _require(self.find_likelihood(problem), problem, "likelihood")

    def get_structure(self, problem: Problem, parameters: Sequence[Parameter]) -> Structure:
        """Return the model's structure for the resolved `parameters`; an empty one by default."""
        return (
            self._get_hooks(problem).astroinfer_structure(problem=problem, parameters=parameters)
            or Structure()
        )

    def find_kernel(self, problem: Problem, parameters: Sequence[Parameter]) -> Kernel | None:
        """Return the model's own sampler for the resolved `parameters`, or None."""
        return self._get_hooks(problem).astroinfer_kernel(problem=problem, parameters=parameters)

    def find_variants(self, problem: Problem, parameters: Sequence[Parameter]) -> Variants | None:
        """Return the alternative models to select among, or None if the options determine one."""
        return self._get_hooks(problem).astroinfer_variants(problem=problem, parameters=parameters)

    def complete_result(
        self, problem: Problem, result: InferenceResult, selection: ModelSelection, rng: np.random.Generator
    ) -> InferenceResult:
        """Return `result` with the model's own notes, details and table of objects."""
        hook = self._get_hooks(problem).astroinfer_results
        return hook(problem=problem, result=result, selection=selection, rng=rng) or result

    def find_design(self, problem: Problem) -> Design | None:
        """Return the model's design, or None if the default applies."""
        return self._get_hooks(problem).astroinfer_design(problem=problem)

    def create_plots(self, problem: Problem, run: Any) -> dict[str, Any]:
        """Return the model's own Matplotlib figures of the `Run`, by name."""
        return dict(self._get_hooks(problem).astroinfer_plots(problem=problem, run=run) or {})

    def _get_hooks(self, problem: Problem) -> Any:
        return self.get_provider(problem.model.name).hooks


def _require[T](result: T | None, problem: Problem, hook: str) -> T:
    if result is None:
        raise ModelError(f"The model {problem.model.name} does not provide astroinfer_{hook}.")
    return result


@numerical_scope()
def _restore_float64_constants(package: str) -> None:
    """Reload a plugin that the host imported in JAX's 32-bit mode, if it then created float32 constants."""
    if package in _FLOAT64_PACKAGES:
        return
    _FLOAT64_PACKAGES.add(package)
    modules = [module for module in get_loaded_modules(package) if module.__spec__]
    constants = (value for module in modules for name, value in vars(module).items() if name[:2] != "__")
    if any(map(_holds_float32_array, constants)):
        for module in modules:
            reload(module)


def _holds_float32_array(value: Any, depth: int = 3) -> bool:
    if isinstance(value, jax.Array):
        return value.dtype == "float32"
    if not (depth and isinstance(value, dict | list | tuple)):
        return False
    items = value.values() if isinstance(value, dict) else value
    return any(_holds_float32_array(item, depth - 1) for item in items)


def _check_name_conflicts(plugin: Plugin, earlier: Iterable[Plugin]) -> None:
    """Raise `ValueError` if `plugin` reuses a model, case or sampler name of an `earlier` plugin."""
    for other in earlier:
        for kind in ("models", "cases", "samplers"):
            for name in getattr(plugin, kind).keys() & getattr(other, kind).keys():
                raise ValueError(f"the plugin {other.name} already has '{name}' among its {kind}")
