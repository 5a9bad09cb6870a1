"""The provenance sections of a report: methods, data credits and the commands that reproduce the runs."""

from collections.abc import Mapping, Sequence

import numpy as np
from markupsafe import Markup

from astroinfer.api import setup
from astroinfer.errors import InputError
from astroinfer.model.definition import Case, Methods
from astroinfer.registry.discovery import Registry
from astroinfer.reporting import methods, reproduction
from astroinfer.reporting.rendering import render_fragment
from astroinfer.runs.run import Run


def build_methods_paragraphs(runs: Mapping[str, Run], extra_sentences: Sequence[str]) -> methods.Paragraphs:
    """Build one methods paragraph per run, omitting sentences that an earlier paragraph has.

    Parameters
    ----------
    runs
        The runs by name.
    extra_sentences
        Sentences to append at the end.

    Returns
    -------
    Paragraphs
        The text, with its bibliography.
    """
    registry, bibliography_paths = setup.load_registry(), [methods.BIBLIOGRAPHY]
    texts: list[list[str]] = []
    for name, run in runs.items():
        model_methods, credit = Methods(), ""
        if _is_model_installed(registry, run):
            model_methods = (
                describe(run) if (describe := registry.models[run.model].methods) else model_methods
            )
            case = find_bundled_case(registry, run)
            credit = model_methods.credits.get(case.name, "") if case else ""
        bibliography_paths += [model_methods.bibliography] if model_methods.bibliography else []
        first_sentence, *other_sentences = methods.describe_fit(
            run, f"{credit} {model_methods.text}".strip(), model_methods.sampler
        )
        new_sentences = [
            sentence
            for sentence in (first_sentence, *other_sentences)
            if not any(sentence in text for text in texts)
        ]
        texts.append([f"{name}:"] * (len(runs) > 1) + new_sentences if new_sentences else [])
    closing_sentences = [
        sentence for sentence in dict.fromkeys(extra_sentences) if not any(sentence in text for text in texts)
    ]
    texts = [*texts, closing_sentences] if len(runs) > 1 else [texts[0] + closing_sentences]
    return methods.Paragraphs(
        tuple(" ".join(text) for text in texts if text), methods.read_bibliography(bibliography_paths)
    )


def render_reproduction(runs: Mapping[str, Run], command: str = "") -> Markup:
    """Render the commands that reproduce `runs` (or `command`, if given) and the software versions."""
    registry = setup.load_registry()
    fragments = (
        [render_fragment("code", command)]
        if command
        else [_render_commands(registry, run) for run in runs.values()]
    )
    versions = {
        f"{name} {version}": None
        for run in runs.values()
        for name, version in run.versions.items()
        if version
    }
    remark = (
        f"On the same machine and versions, a seed gives the same draws. These were {', '.join(versions)}."
    )
    return Markup().join([*fragments, render_fragment("remark", remark)])


def find_bundled_case(registry: Registry, run: Run) -> Case | None:
    """Return the case whose data `run` fitted, or None. Both the file names and the values must match."""
    model = registry.models[run.model]
    for case in registry.cases.values():
        if case.model != run.model or {file.name for file in case.files} != set(run.data.sources):
            continue
        try:
            case_columns = setup.build_problem(
                registry, case.model, case.files, setup.load_settings(case.settings)
            ).data.columns
        except InputError:
            continue
        common_roles = [
            role for role in model.roles if role.name in case_columns and role.name in run.data.columns
        ]
        compared_roles = [role for role in common_roles if role.measured] or [
            role for role in common_roles if role.kind != "label"
        ]
        column_pairs = [(run.data.columns[role.name], case_columns[role.name]) for role in compared_roles]
        if column_pairs and all(
            np.isin(run_column[np.isfinite(run_column)], case_column).all()
            for run_column, case_column in column_pairs
        ):
            return case
    return None


def _is_model_installed(registry: Registry, run: Run) -> bool:
    return not run.sha256 and run.model in registry.models


def _render_commands(registry: Registry, run: Run) -> Markup:
    """Render the commands that reproduce one run."""
    is_installed = _is_model_installed(registry, run)
    case = find_bundled_case(registry, run) if is_installed and "update" not in run.given else None
    defaults = (
        {option.name: option.default for option in registry.models[run.model].options} if is_installed else {}
    )
    text = reproduction.format_fit_command(run, defaults, run.data.sources if case else ())
    remark = f"{run.model} had the SHA-256 hash {run.sha256}. " * bool(run.sha256)
    if case:
        text = f"{reproduction.format_command(['case', 'copy', case.name, '.'], [])}\n{text}"
    elif "files" not in run.given:
        remark += "The run does not record its files' directories, nor any --column or --unit: add those."
    elif not all(run.given["files"]):
        remark += "Some of the data were given in Python. Save them, and name the file in place of TABLE.csv."
    return render_fragment("code", text, remark)
