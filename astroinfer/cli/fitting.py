"""``fit``, ``summary`` and ``case``."""

import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click

import astroinfer
from astroinfer.cli import options
from astroinfer.cli.output import UNCONVERGED, print_message, print_result, save_plots
from astroinfer.errors import InputError, OutputError
from astroinfer.files import find_unused_path, make_directory, register_inputs

result_options = options.combine_options(
    click.option("--evidence", is_flag=True, help="Compute ln Z too."),
    click.option(
        "-o", "--output", type=options.PATH, metavar="FILE.nc", help="The run file; by default a new name."
    ),
    options.plots,
    options.force,
    options.as_json,
)


@click.command()
@click.argument("model")
@click.argument("data", nargs=-1, required=True, type=options.PATH)
@options.model_settings
@options.table_settings
@options.further_tables
@options.config
@options.sampling
@click.option("--update", type=options.PATH, metavar="RUN", help="Add the DATA to this earlier run's.")
@options.scheduler
@result_options
def fit(
    model: str,
    data: tuple[Path, ...],
    output: Path | None,
    plots: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Fit MODEL (a name, or your own FILE.py) to the DATA files, and save the run."""
    plot_directory = make_directory(plots) if plots else None
    default_name = f"{data[0].name.partition('.')[0] or 'run'}.nc"
    run = fit_and_save(partial(astroinfer.fit, model, *data, **settings), output, default_name, as_json)
    print_run_and_exit(run, plot_directory, settings["force"], as_json)


@click.command()
@click.argument("run", type=options.PATH)
@click.option(
    "--draws", type=options.PATH, metavar="FILE", help="Write the draws: .csv, .tsv, .ecsv, .fits, .vot."
)
@click.option("--objects", type=options.PATH, metavar="FILE", help="Write each object's results, likewise.")
@click.option("--map", type=options.PATH, metavar="FILE.fits", help="Write the run's 3D map.")
@click.option("--latex", is_flag=True, help="Print a table for a paper, rounded to the errors.")
@options.model_file
@options.plots
@options.force
@options.as_json
def summary(
    run: Path, model: Path | None, plots: Path | None, latex: bool, as_json: bool, **settings: Any
) -> None:
    """Print the results in a RUN file."""
    if latex and as_json:
        raise InputError("Standard output takes one document. Give --latex or --json, but not both.")
    register_inputs(model)
    loaded_run = astroinfer.load(run)
    run_summary = astroinfer.summary(loaded_run, latex=latex, **settings)
    if plots:
        save_plots(astroinfer.plot(loaded_run, model=model), plots, settings["force"])
    if latex:
        click.echo(run_summary)
    else:
        print_result(run_summary, as_json)
    sys.exit(0 if loaded_run.converged else UNCONVERGED)


@click.group()
def case() -> None:
    """Worked examples on bundled data."""


@case.command("list")
@options.as_json
def list_cases(as_json: bool) -> None:
    """List the cases."""
    print_result(astroinfer.case.list(), as_json)


@dataclass(frozen=True, repr=False)
class _CheckedStudy:
    """The result of a study, printed with the model checks of its fits."""

    result: Any
    runs: Sequence[Any]

    def list_failures(self) -> list[str]:
        return [f"Fit {i}: {text}" for i, run in enumerate(self.runs, 1) for text in run.model_check.failures]

    def to_dict(self) -> dict[str, Any]:
        from astroinfer.runs.model_check import ModelCheck

        failures = tuple(self.list_failures())
        check = ModelCheck(not failures, failures)
        if not failures and not all(run.model_check.passed for run in self.runs):
            check = ModelCheck(reason="not every fit of the study was checked")
        return self.result.to_dict() | {"model_check": check.to_dict()}

    def __repr__(self) -> str:
        from astroinfer.runs.summary import format_bullet_list

        return (
            f"{self.result!r}\n\n{format_bullet_list('Failed model checks', self.list_failures())}".rstrip()
        )


@case.command("run")
@click.argument("name")
@options.model_settings
@options.sampling
@result_options
def run_case(name: str, output: Path | None, plots: Path | None, as_json: bool, **settings: Any) -> None:
    """Fit a case, and save its run, its plots and a report."""
    from astroinfer.api.setup import resolve_seed

    definition, force = astroinfer.case.find(name), settings["force"]
    if definition.study:
        settings["seed"] = resolve_seed(settings["seed"])
        result, runs = astroinfer.case.study(definition, output=output, **settings)
        print_result(_CheckedStudy(result, runs), as_json)
        figures, output = result.plot(), Path(definition.name + ".nc")
    else:
        fit_case = partial(astroinfer.case.run, name, **settings)
        result = fit_and_save(fit_case, output, f"{definition.name}.nc", as_json)
        output = result.path
        print_result(result.summary(), as_json)
        print_message(f"Run: {result.path}")
        figures, runs, settings["seed"] = astroinfer.plot(result), [result], result.seed
    # Drawing each plot again as PDF would add seconds, so that is done only when plots are asked for.
    save_plots(figures, plots or output.with_name(f"{output.stem}-plots"), force, as_pdf=bool(plots))
    report_path = output.expanduser().with_name(f"{output.stem}.html")
    report_path = report_path if force and report_path != output else find_unused_path(report_path)
    print_message(
        f"Report: {astroinfer.case.report(definition, result, runs, figures, settings, report_path).path}"
    )
    for run in (run for run in runs if not run.converged):
        print_message(run.doubt)
        sys.exit(UNCONVERGED)


@case.command("copy")
@click.argument("name")
@click.argument("directory", metavar="DIR", type=options.PATH)
@options.force
def copy_case(name: str, directory: Path, force: bool) -> None:
    """Copy a case's data and settings into DIR."""
    *data, settings = map(str, astroinfer.case.copy(name, directory, force=force))
    definition = astroinfer.case.find(name)
    model = str(directory / definition.model) if definition.model_file else definition.model
    command = shlex.join(["astroinfer", "fit", model, *data[: len(definition.files)], "-c", settings])
    if definition.population:
        files = f"{shlex.quote(str(directory))}/*{definition.files[0].suffix}"
        command = (
            f'for f in {files}; do astroinfer fit {definition.model} "$f" '
            f'-c {shlex.quote(settings)} -o "$f.nc"; done\n'
            f"  astroinfer population {definition.population[0]} {files}.nc --parameter "
            f"{definition.population[1]}"
        )
    click.echo(f"Copied. Fit it with:\n  {command}")


def fit_and_save(
    fit_function: Callable[..., Any], output: Path | None, default_name: str, as_json: bool
) -> Any:
    """Call ``fit_function(output=...)``. Without `output`, the run file may take any unused name."""
    try:
        return fit_function(output=output or find_unused_path(default_name))
    except OutputError as error:
        if output is None and error.result.path:
            print_message(str(error))
            return error.result
        with suppress(OSError):
            print_result(error.result.summary(), as_json)
        raise


def print_run_and_exit(run: Any, plots: Path | None, force: bool, as_json: bool) -> None:
    """Print a new run, save its plots, and exit with its status."""
    print_result(run.summary(), as_json)
    print_message(f"Run: {run.path}")
    if plots:
        save_plots(astroinfer.plot(run), plots, force)
    if not run.converged:
        print_message(run.doubt)
        sys.exit(UNCONVERGED)


COMMANDS = (fit, summary, case)
