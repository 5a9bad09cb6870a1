"""``astroinfer report``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from markupsafe import Markup

from astroinfer.api import provenance, results, setup
from astroinfer.errors import InputError, create_unknown_name_error
from astroinfer.files import PathLike, check_output, protect_inputs, write_atomically
from astroinfer.reporting import methods, sections
from astroinfer.reporting.page import Page, Report
from astroinfer.reporting.prior_panels import render_prior_panels
from astroinfer.reporting.rendering import render_fragment
from astroinfer.runs.run import Run
from astroinfer.runtime.progress import progress_bar
from astroinfer.runtime.scope import numerical_scope

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_RUNS = 30
_DAYS_PER_YEAR, _MIN_MODEL_PROBABILITY = 365, 1e-3
_WINDOW_KEYWORDS = ("candidates", "start", "end", "nights")


@numerical_scope()
@protect_inputs
def report(
    *runs: Any,
    output: PathLike | None = None,
    model: PathLike | Sequence[PathLike] = (),
    quick: bool = False,
    force: bool = False,
    progress: bool = True,
    **planning: Any,
) -> Report:
    """Create a self-contained HTML report of one run or several.

    A section that cannot be built, as for an unconverged run or a missing plugin, states the reason.

    Parameters
    ----------
    runs
        Runs or their paths, or one dict of them by name. Those of the same data are compared.
    output
        The ``.html`` file to write. Without it, nothing is written.
    model
        The user's model files, for the runs that used one.
    quick
        Leave out the checks, the comparison and the plan, which evaluate the model again.
    force
        Whether an existing output may be replaced.
    progress
        Whether to show a progress bar.
    planning
        Keywords of `astroinfer.plan`, such as `start`, `end` and `site`. By default the candidates are the
        year after the data, or for a model without times, the range that the data cover.

    Returns
    -------
    Report
    """
    output = output and check_report_output(output, force)
    named_runs = _load_named_runs(runs)
    model_files = setup.flatten_inputs([model or ()])
    if model_files and not any(run.sha256 for run in named_runs.values()):
        raise InputError("None of these runs used a file of yours. Leave --model out.")
    if planning:
        from astroinfer.api.planning import plan

        plan_keywords = [name for name in signature(plan).parameters if name != "runs"]
        for key in planning.keys() - set(plan_keywords):
            raise create_unknown_name_error("setting of a plan", key, plan_keywords)
        if quick:
            raise InputError("A quick report has no plan. Leave out --quick, or the plan's settings.")
    builder = ReportBuilder(named_runs, model_files)
    with progress_bar(progress) as bar:
        bar("Plotting", 0.0)
        builder.add_results()
        if quick:
            builder.add_skipped_notice()
        else:
            bar("Checking, comparing and planning", 0.5)
            builder.add_analyses(planning)
        return builder.finish(output, force)


def check_report_output(path: PathLike, force: bool) -> Path:
    """Return `path` if a report can be written to it; otherwise raise `InputError`."""
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is to go to {path}, but its name must end in .html.")
    return check_output(path, force)


@dataclass
class ReportBuilder:
    """Accumulates the sections of a report.

    Attributes
    ----------
    method_sentences
        Sentences for the methods section, on the analyses that followed the fits.
    """

    runs: Mapping[str, Run]
    model_files: Sequence[setup.ModelLike] = ()
    page: Page = field(default_factory=Page)
    method_sentences: list[str] = field(default_factory=list)

    def add_for_each_run(self, section: str, render: Any) -> bool:
        """Add ``render(run)`` to `section` for each run, and return whether any succeeded."""
        has_several_runs = len(self.runs) > 1
        return any(
            [
                self.page.add(section, partial(render, run), name * has_several_runs)
                for name, run in self.runs.items()
            ]
        )

    def add_results(self, figures: Mapping[str, Figure] | None = None) -> None:
        """Add the results, the plots and the priors. `figures` are the plots, if they already exist."""
        self.add_for_each_run("Results", sections.render_results)
        for name, run in self.runs.items():
            heading = name * (len(self.runs) > 1)
            if not self.page.add("Plots", partial(_render_all_figures, run, figures), heading):
                self.page.add("Plots", partial(_render_core_figures, run), heading)
        self.add_for_each_run("Priors and posteriors", render_prior_panels)

    def add_skipped_notice(self) -> None:
        """Add the model counts, and the command for the sections that a quick report omits."""
        from astroinfer.reporting.reproduction import format_command

        for name, run in self.runs.items():
            if counts_html := sections.render_counts(run):
                self.page.add("Comparison", partial(Markup, counts_html), name * (len(self.runs) > 1))
        paths = [str(run.path or "RUN.nc") for run in self.runs.values()]
        self.page.sections["Checks and plan"] = [
            render_fragment("paragraph", "They were left out for speed. This gives a report with them:"),
            render_fragment("code", format_command(["report", *paths], [])),
        ]

    def add_analyses(self, planning: Mapping[str, Any]) -> None:
        """Add the checks, the comparisons and the plan."""
        from astroinfer.api.checking import check

        if self.add_for_each_run(
            "Checks",
            lambda run: sections.render_checks(check(run, model=self._find_model_file(run), progress=False)),
        ):
            self.method_sentences.append(methods.CHECK_SENTENCE)
        model_probabilities = self._add_comparisons()
        if self.page.add("Plan", partial(self._render_plan, planning, model_probabilities)) and not {
            "loss",
            "utility",
        } & {*planning}:
            self.method_sentences.append(methods.PLAN_SENTENCE)

    def finish(self, output: PathLike | None, force: bool, title: str = "", command: str = "") -> Report:
        """Add the methods and the commands, and save the page. `command` replaces the runs' commands."""
        self.page.add(
            "Methods",
            lambda: sections.render_methods(
                provenance.build_methods_paragraphs(self.runs, self.method_sentences)
            ),
        )
        self.page.add("Repeating it", partial(provenance.render_reproduction, self.runs, command))
        title = title or ", ".join(list(self.runs)[:3]) + f" and {len(self.runs) - 3} more" * (
            len(self.runs) > 3
        )
        failed_checks, verdicts = [], []
        for name, run in self.runs.items():
            verdicts.append(sections.render_verdict(name, run))
            (failed_checks if run.model_check.failures else verdicts).append(
                sections.render_model_check(name, run)
            )
        html = self.page.render_html(title, failed_checks + verdicts)
        result = Report(html, all(run.converged for run in self.runs.values()), self.page.missing)
        if not output:
            return result
        with write_atomically(output, force) as temporary_path:
            temporary_path.write_text(html, encoding="utf-8", errors="replace")
        return replace(result, path=Path(output).expanduser())

    def _find_model_file(self, run: Run) -> setup.ModelLike | None:
        return setup.find_run_model(run, self.model_files)

    def _add_comparisons(self) -> dict[str, float]:
        """Compare the usable runs of each data set. If that is all runs, return their probabilities."""
        from astroinfer.api.comparing import compare

        groups: dict[tuple, dict[str, Run]] = {}
        for name, run in self.runs.items():
            if counts_html := sections.render_counts(run):
                self.page.add("Comparison", partial(Markup, counts_html), name * (len(self.runs) > 1))
            if run.converged and not run.point:
                groups.setdefault(_get_data_key(run), {})[name] = run
        comparable_groups = [group for group in groups.values() if len(group) > 1]
        model_probabilities: dict[str, float] = {}

        def compare_group(group: dict[str, Run]) -> Markup:
            comparison = compare(group, model=self.model_files, progress=False)
            if len(group) == len(self.runs):
                model_probabilities.update({row.name: row.probability for row in comparison.runs})
            self.method_sentences += [methods.COMPARISON_SENTENCE] + [methods.BRIDGE_SENTENCE] * any(
                not run.log_evidence for run in group.values()
            )
            return sections.render_comparison(comparison)

        for group in comparable_groups:
            self.page.add("Comparison", partial(compare_group, group))
        if not comparable_groups and len(self.runs) > 1:
            self.page.add("Comparison", _raise_nothing_to_compare)
        elif "Comparison" not in self.page.sections:
            message = "There is one run. Give several runs of the same data to compare their models."
            self.page.sections["Comparison"] = [render_fragment("paragraph", message)]
        return model_probabilities

    def _render_plan(self, planning: Mapping[str, Any], model_probabilities: Mapping[str, float]) -> Markup:
        from astroinfer.api.planning import as_list, load_converged_run, plan

        # Improbable models need no further discrimination, and --about refers to one model's parameters.
        selected_names = [
            name for name in self.runs if model_probabilities.get(name, 1) > _MIN_MODEL_PROBABILITY
        ]
        if model_probabilities and set(as_list(planning.get("about"))) - {"model"}:
            selected_names = [max(model_probabilities, key=model_probabilities.__getitem__)]
        runs = [load_converged_run(self.runs[name]) for name in selected_names]
        window: dict[str, Any] = {}
        assumption_note = ""
        if not any(key in planning for key in _WINDOW_KEYWORDS):
            if len(runs) > 1 and not model_probabilities:
                raise InputError(
                    "These runs are not rival models of one data set. Report on each alone for its plan; or "
                    "to share time among objects, give --start and --end."
                )
            window, assumption_note = _build_default_window(runs[0], self._find_model_file(runs[0]))
        if len(selected_names) < len(self.runs):
            assumption_note = f"This is for the most probable: {', '.join(selected_names)}. {assumption_note}"
        model_files = [self._find_model_file(run) for run in runs if run.sha256]
        probabilities = (
            [model_probabilities[name] for name in selected_names]
            if model_probabilities and len(selected_names) > 1
            else []
        )
        settings: dict[str, Any] = {
            "probabilities": probabilities,
            **window,
            **planning,
            "model": model_files,
            "progress": False,
        }
        if "site" in planning and "step" not in planning:
            settings["step"] = None  # a grid of whole days would sample every night at the same hour
        return sections.render_plan(plan(*runs, **settings), assumption_note)


def _load_named_runs(runs: Sequence[Any]) -> dict[str, Run]:
    """Load the runs, and give each a unique name."""
    inputs = setup.flatten_inputs(runs)
    by_name = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], Mapping) else None
    run_count = len(inputs if by_name is None else by_name)
    if not run_count:
        raise InputError("Give a run to report on: the .nc file that `astroinfer fit` wrote.")
    if run_count > MAX_RUNS:
        raise InputError(
            f"A report holds at most {MAX_RUNS} runs, not {run_count:,}. For a table of many, use batch."
        )
    if by_name:
        return {str(name): results.load(run) for name, run in by_name.items()}
    named_runs: dict[str, Run] = {}
    for i, run in enumerate(map(results.load, inputs), 1):
        if run.path and any(run.path == other.path for other in named_runs.values()):
            raise InputError(f"{run.path} is given twice. Give each run once.")
        name = run.path.stem if run.path else run.model
        named_runs[f"{name} ({i})" if name in named_runs else name] = run
    return named_runs


def _render_all_figures(run: Run, figures: Mapping[str, Figure] | None) -> Markup:
    return sections.render_figures(results.plot(run) if figures is None else figures)


def _render_core_figures(run: Run) -> Markup:
    return sections.render_figures(results.add_core_figures(run, {}))


def _raise_nothing_to_compare() -> Markup:
    raise InputError("No two converged runs are of the same data, so there is nothing to compare.")


def _get_data_key(run: Run) -> tuple:
    """Return a key that is equal for runs of the same numeric data."""
    numeric_columns = {role: column for role, column in run.data.columns.items() if column.dtype.kind == "f"}
    return tuple((role, numeric_columns[role].tobytes()) for role in sorted(numeric_columns))


def _build_default_window(run: Run, model_file: setup.ModelLike | None) -> tuple[dict[str, Any], str]:
    """Return the default candidate grid, and a sentence that describes it."""
    from astroinfer.design.default_design import resolve_design
    from astroinfer.inference.pipeline import rebuild_problem

    registry = setup.load_run_registry(run, model_file)
    design = resolve_design(registry, rebuild_problem(registry, run), run.details)
    role = next((other_role for other_role in design.roles if other_role.name == design.axis), None)
    if (
        role is None
        or design.menu
        or any(other_role.required for other_role in design.roles if other_role is not role)
    ):
        return {}, ""
    if run.objects and run.objects.units.get(f"{role.name}_true") == role.unit:
        axis_values = np.nanquantile(run.objects.columns[f"{role.name}_true_median"], [0.02, 0.98])
    elif role.required and role.name in run.data.columns:
        axis_values = run.data.columns[role.name]
    else:
        return {}, ""
    low, high = float(np.nanmin(axis_values)), float(np.nanmax(axis_values))
    note = "No candidates were given, so they are {}. --start and --end, or --candidates, choose others."
    if role.kind == "time":
        window = {"start": np.ceil(high), "end": np.ceil(high) + _DAYS_PER_YEAR, "step": 1}
        return window, note.format("one a day for the year after the last observation")
    window = {"start": low, "end": high, "step": (high - low) / 100 or 1}
    return window, note.format(f"spread over the data's range of {role.name}")
