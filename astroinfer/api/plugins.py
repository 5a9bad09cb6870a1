"""``astroinfer plugins``."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from astroinfer.api.listing import Listing
from astroinfer.errors import InputError
from astroinfer.files import PathLike
from astroinfer.registry import install as installer
from astroinfer.registry import scaffold

if TYPE_CHECKING:
    from astroinfer.testing import Conformance


def list() -> Listing:
    """List the plugins: installed, disabled by an error, or first-party and not installed.

    Returns
    -------
    Listing
        The table ``plugins``, with ``name``, ``version``, ``models`` and ``status``.
    """
    from astroinfer.registry.discovery import Registry

    installed = Registry.discover().plugins
    rows = [
        {
            "name": plugin.name,
            "version": plugin.version,
            "models": ", ".join(plugin.models),
            "status": f"failed to load: {plugin.error}" if plugin.error else "ok",
        }
        for plugin in installed
    ]
    for name, models in installer.FIRST_PARTY.items():
        if all(plugin.name != name for plugin in installed):
            status = f"not installed; run: astroinfer plugins install {name}"
            rows.append({"name": name, "version": "", "models": ", ".join(models), "status": status})
    return Listing({"plugins": rows})


def install(*specs: str, source: str | None = None, editable: bool = False) -> None:
    """Install plugins.

    First-party plugins come from the core's installation source, or from `source`.

    Parameters
    ----------
    specs
        First-party names, ``all``, or anything that pip accepts.
    source
        A clone, a git URL or a directory of wheels.
    editable
        Whether to install a plugin's directory in editable mode.
    """
    installer.install(specs, source, editable)


def uninstall(name: str) -> None:
    """Uninstall the plugin whose name, or whose distribution's name, is `name`."""
    installer.uninstall(name)


def new(name: str, folder: PathLike | None = None) -> Path:
    """Write a small working plugin as a template.

    Parameters
    ----------
    name
        The name of the plugin, its model and its case.
    folder
        A new or empty directory; by default ``astroinfer-NAME``.

    Returns
    -------
    Path
        The directory.
    """
    from astroinfer.api.setup import load_registry

    installed = load_registry()
    first_party = [
        reserved_name
        for plugin, models in installer.FIRST_PARTY.items()
        for reserved_name in (plugin, *models)
    ]
    if name in {
        "all",
        *first_party,
        *installed.models,
        *installed.cases,
        *(p.name for p in installed.plugins),
    }:
        raise InputError(f"The name {name} is taken by a plugin, a model or a case. Choose another.")
    return scaffold.write_plugin_template(name, folder)


def check(
    plugin: Any,
    *,
    cases: str | Sequence[str] = (),
    only: str | Sequence[str] = (),
    candidates: Any = None,
    seed: int = 0,
    progress: bool = True,
) -> Conformance:
    """Run the conformance suite on each of a plugin's models.

    Parameters
    ----------
    plugin
        An installed plugin's name; or the module that has the hooks, which need not be installed.
    cases
        The cases to fit, or ``"all"``. By default each model's first; a model with none gets simulated data.
    only
        A subset of `astroinfer.testing.CHECKS`.
    candidates
        A table of candidate observations, if the design's columns are not among the data's.
    seed
        The random seed of the fits and the checks.
    progress
        Whether to show a progress bar.

    Returns
    -------
    Conformance
        Assert its `passed`.
    """
    from astroinfer.api.conformance import check_conformance

    cases, only = ([argument] if isinstance(argument, str) else argument for argument in (cases, only))
    return check_conformance(plugin, cases, only, candidates, seed, progress)
