"""Bayesian inference and observation planning for astronomers.

Each command is the function of the same name. They load on first use, so importing this is instant.
"""

from importlib import import_module
from typing import Any

_EXPORT_MODULES = {
    "fit": "api.fitting",
    "batch": "api.batching",
    "cluster": "runtime.executor",
    "summary": "api.results",
    "load": "api.results",
    "plot": "api.results",
    "report": "api.reports",
    "models": "api.catalogue",
    "plan": "api.planning",
    "campaign": "api.campaigns",
    "update": "api.updating",
    "decide": "api.decisions",
    "risk": "api.decisions",
    "evidence": "api.comparing",
    "compare": "api.comparing",
    "savage_dickey": "api.comparing",
    "check": "api.checking",
    "simulate": "api.simulation",
    "population": "api.populations",
    "SkyMap": "runs.skymap",
    "InputError": "errors",
}
_COMMAND_GROUPS = ("case", "plugins")
__all__ = [*_EXPORT_MODULES, *_COMMAND_GROUPS]


def __getattr__(name: str) -> Any:
    if name in _COMMAND_GROUPS:
        return import_module(f"astroinfer.api.{name}")
    if name in _EXPORT_MODULES:
        return getattr(import_module(f"astroinfer.{_EXPORT_MODULES[name]}"), name)
    if name == "__version__":
        return import_module("importlib.metadata").version("astroinfer")
    raise AttributeError(f"module 'astroinfer' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
