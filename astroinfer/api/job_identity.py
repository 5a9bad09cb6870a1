"""The identity of a resumable job: everything, apart from its seed, that its stored work depends on."""

import ast
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from astroinfer.files import find_named_files, hash_file
from astroinfer.model.definition import Model
from astroinfer.model.priors import parse_prior
from astroinfer.registry.discovery import Plugin, Registry
from astroinfer.registry.install import FIRST_PARTY
from astroinfer.runtime.purity import is_self_contained
from astroinfer.runtime.sources import hash_loaded_package, list_package_files

# These read only their own package's files, and those that an option names.
_FIRST_PARTY_PACKAGES = {"astroinfer", *(f"astroinfer_{name}" for name in FIRST_PARTY)}
_NUMERICAL_LIBRARIES = ("jax", "jaxlib", "numpy", "numpyro", "blackjax", "scipy")


def identify_job(
    registry: Registry, model: Model, data: Any, settings: Mapping[str, Any], model_source: bytes | None
) -> tuple[dict[str, Any], str]:
    """Describe what a job's results depend on.

    Parameters
    ----------
    registry
        The plugin registry.
    model
        The model to fit.
    data
        The data's columns, or hashes of the data files.
    settings
        The four settings tables, with any other settings.
    model_source
        The content of the user's model file, if there is one.

    Returns
    -------
    identity
        The argument `job` of `Workspace`.
    unknown_dependency
        Why stored work must not be reused; empty if `identity` is complete.
    """
    plugin, options = registry.get_provider(model.name), settings["options"]
    resolved_options = {key: value for key, value in options.items() if key != "parameter"}
    resolved_options = model.resolve_options(resolved_options)
    opaque_options = [name for name, value in options.items() if not _is_plain(value)]
    option_files = sorted(set(find_named_files([options, resolved_options])))
    code_hashes, unknown_dependency = _identify_code(plugin, model_source)
    further_tables = sorted(settings.get("tables", {}).items())
    if model.sha256 and model_source is None:
        unknown_dependency = "the model is a Python object, which may change"
    if not all(isinstance(table, str | Path) for _, table in further_tables):
        unknown_dependency = "a further table is a Python object, which may change"
    if opaque_options:
        unknown_dependency = f"the option {opaque_options[0]} is a Python object, which may change"
    tables = {name: sorted(settings[name].items()) for name in ("columns", "units")}
    tables["options"] = sorted((key, None if key in opaque_options else options[key]) for key in options)
    tables["tables"] = [
        (name, list(map(hash_file, find_named_files(table)))) for name, table in further_tables
    ]
    priors = {name: format_prior(prior) for name, prior in sorted(settings["priors"].items())}
    identity = {
        "model": (model.name, model.sha256),
        "data": data,
        "settings": {**settings, **tables, "priors": priors},
        # An option's parser may read a file, whose content is then in the resolved value.
        "options' files": (
            [hash_file(path) for path in option_files],
            {name: value for name, value in resolved_options.items() if _is_plain(value)},
        ),
        "software": (plugin.version, code_hashes, [version(name) for name in _NUMERICAL_LIBRARIES]),
        "dependencies": bool(unknown_dependency),
    }
    return identity, unknown_dependency


def format_prior(prior: Any) -> str:
    """Return a prior as text, whether it was given as text, a number or a distribution."""
    return str(parse_prior(prior) if hasattr(prior, "log_prob") else prior)


def list_string_literals(source: bytes) -> list[str]:
    """Return the string literals in Python `source`, among which are the names of files that it reads."""
    constants = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
    return [value for value in constants if isinstance(value, str)]


def _identify_code(plugin: Plugin, model_source: bytes | None) -> tuple[list[str | None], str]:
    """Return the hashes of the core and the plugin, and why they are not enough, if they are not."""
    implementation = plugin.implementation
    module = (
        implementation.__name__ if isinstance(implementation, ModuleType) else type(implementation).__module__
    )
    package = module.partition(".")[0]
    hashes = [hash_loaded_package(name, include_data=True) for name in sorted({"astroinfer", package})]
    if None in hashes:
        return hashes, "the code's files changed after this process started"
    if model_source is not None and not is_self_contained(model_source):
        return hashes, "the model file may read other files"
    if package not in _FIRST_PARTY_PACKAGES:
        sources = (path.read_bytes() for path in list_package_files(package))
        if not all(is_self_contained(source, package) for source in sources):
            return hashes, f"the plugin {plugin.name} may read files outside its package"
    return hashes, ""


def _is_plain(value: Any) -> bool:
    """Return whether a workspace's fingerprint covers all of `value`."""
    if isinstance(value, Mapping):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if type(value) is np.ndarray:
        return value.dtype.kind != "O"
    return isinstance(value, str | int | float | np.number | np.bool | Path | None)
