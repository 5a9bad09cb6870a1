"""``astroinfer case``: worked examples that plugins bundle."""

from __future__ import annotations

import builtins
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from astroinfer.api.fitting import fit
from astroinfer.api.listing import Listing
from astroinfer.api.setup import load_registry, load_settings, resolve_seed
from astroinfer.errors import InputError, create_unknown_name_error
from astroinfer.files import (
    PathLike,
    check_output,
    make_directory,
    protect_inputs,
    register_inputs,
    track_inputs,
    write_atomically,
)
from astroinfer.model.definition import Case
from astroinfer.runs.run import Run
from astroinfer.runtime.progress import progress_bar
from astroinfer.runtime.scope import numerical_scope

if TYPE_CHECKING:
    from astroinfer.reporting.page import Report


def list() -> Listing:
    """List the cases of every installed plugin.

    Returns
    -------
    Listing
        The table ``cases``, with ``name``, ``model`` and ``summary``.
    """
    cases = load_registry().cases.values()
    return Listing(
        {"cases": [{"name": case.name, "model": case.model, "summary": case.summary} for case in cases]}
    )


def find(name: str) -> Case:
    """Return the case called `name`, ignoring letter case."""
    cases = {key.lower(): case for key, case in load_registry().cases.items()}
    if name.lower() not in cases:
        raise InputError(
            f"{create_unknown_name_error('case', name, cases)} Plugins bring more: astroinfer plugins "
            "install all"
        )
    return cases[name.lower()]


@numerical_scope()
@protect_inputs
def run(name: str, **settings: Any) -> Any:
    """Fit a case.

    Parameters
    ----------
    name
        The case's name.
    settings
        The keywords of `astroinfer.fit`.

    Returns
    -------
    Run
        Or, for a study of several fits, the study's result.
    """
    case = find(name)
    if case.study:
        return study(case, **settings)[0]
    if case.population is None:
        return fit(case.model_file or case.model, *case.files, config=case.settings, **settings)
    if settings.get("output"):
        check_output(settings["output"], settings.get("force", False))
    seed, (model, parameter) = resolve_seed(settings.pop("seed", None)), case.population
    runs = []
    with progress_bar(settings.get("progress", True)) as bar:
        for i, file in enumerate(case.files):
            bar("Fitting each object", i / len(case.files))
            object_run = fit(case.model, file, config=case.settings, seed=seed + i, progress=False)
            runs.append(replace(object_run, path=Path(file.name)))
    return fit(model, *runs, parameter=parameter, seed=seed, **settings)


@numerical_scope()
def study(case: Case, **settings: Any) -> tuple[Any, builtins.list[Run]]:
    """Run a study of several fits. Return its result, and the list of its runs."""
    from astroinfer.api.comparing import compare

    assert case.study
    defaults, runs = {"sampler": "auto", "ess": 1000, "budget": 1.0}, []
    for key in settings.keys() - {"seed", "force", "progress"}:
        if settings[key] and settings[key] != defaults.get(key):
            raise InputError(f"{case.name} is a study of several fits. It takes a seed, but no {key}.")

    def fit_and_record(*data: Any, **fit_arguments: Any) -> Run:
        runs.append(fit(*data, **fit_arguments))
        return runs[-1]

    return case.study(
        case, fit=fit_and_record, compare=compare, seed=resolve_seed(settings.get("seed"))
    ), runs


@numerical_scope()
def report(
    case: Case,
    result: Any,
    runs: Sequence[Run],
    figures: Mapping[str, Any],
    settings: Mapping[str, Any],
    output: PathLike,
) -> Report:
    """Write the report of ``case run`` from existing figures, without evaluating the model.

    Parameters
    ----------
    case
        The case that was run.
    result, runs
        Its run or the study's result, and the runs of all its fits.
    figures
        Matplotlib figures by name.
    settings
        The command's settings, from which the report's command line is built.
    output
        The HTML file to write.

    Returns
    -------
    Report
    """
    from astroinfer.api.reports import ReportBuilder
    from astroinfer.reporting import reproduction, sections
    from astroinfer.reporting.rendering import render_fragment

    if case.study:
        builder = ReportBuilder({f"fit {i}": run for i, run in enumerate(runs, 1)})
        builder.page.add("The study", lambda: render_fragment("preformatted", repr(result)))
        builder.page.add("The study", lambda: sections.render_figures(figures))
        builder.add_for_each_run("Results", sections.render_results)
    else:
        builder = ReportBuilder({case.name: result})
        builder.add_results(figures)
        builder.add_skipped_notice()
    command = reproduction.format_command(["case", "run", case.name], reproduction.format_flags(settings))
    return builder.finish(output, settings.get("force", False), case.summary, command)


@track_inputs()
def copy(name: str, folder: PathLike, *, force: bool = False) -> builtins.list[Path]:
    """Copy a case's data files and settings file into a directory.

    Parameters
    ----------
    name
        The case's name.
    folder
        The destination directory, which is created if necessary.
    force
        Whether an existing output may be replaced.

    Returns
    -------
    list of Path
        The copies: the data files, any model file and further tables, then the settings file.
    """
    case, folder = find(name), make_directory(folder)
    model_files = (
        [case.model_file, *load_settings(case.settings)["tables"].values()] if case.model_file else []
    )
    register_inputs(sources := (*case.files, *model_files, case.settings))
    copies = {source: check_output(folder / source.name, force) for source in sources}
    for source, target in copies.items():
        with write_atomically(target, force) as temporary_path:
            shutil.copyfile(source, temporary_path)
    return [*copies.values()]
