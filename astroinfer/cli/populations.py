"""``population`` and ``simulate``."""

from functools import partial
from pathlib import Path
from typing import Any

import click

import astroinfer
from astroinfer.cli import options
from astroinfer.cli.fitting import fit_and_save, print_run_and_exit, result_options
from astroinfer.cli.output import print_message, print_result
from astroinfer.files import find_unused_path, make_directory


@click.command()
@click.argument("model")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=options.PATH)
@click.option("--parameter", metavar="NAME", help="The runs' name for the quantity, such as ecc.")
@options.model_settings
@options.config
@options.sampling
@result_options
def population(
    model: str,
    runs: tuple[Path, ...],
    output: Path | None,
    plots: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Fit the population MODEL to the objects' posteriors in the RUN files."""
    plot_directory = make_directory(plots) if plots else None
    run = fit_and_save(
        partial(astroinfer.population, model, *runs, **settings), output, "population.nc", as_json
    )
    print_run_and_exit(run, plot_directory, settings["force"], as_json)


@click.command()
@click.argument("model")
@click.option(
    "--like", type=options.PATH, multiple=True, metavar="FILE", help="Keep these data's other columns."
)
@click.option("-n", type=int, help="The number of rows; by default 100, or those of --like.")
@click.option("--error", type=float, help="Every measurement's error; by default 1, or those of --like.")
@options.model_settings
@options.table_settings
@options.further_tables
@options.config
@options.seed
@click.option("-o", "--output", type=options.PATH, metavar="FILE", help="The table; by default a new name.")
@options.force
@options.as_json
def simulate(model: str, output: Path | None, as_json: bool, **settings: Any) -> None:
    """Draw parameters from MODEL's priors, and then data. A number as a --prior fixes one."""
    simulation = astroinfer.simulate(model, output=output or find_unused_path("simulated.csv"), **settings)
    print_result(simulation, as_json)
    print_message(f"Data: {simulation.path}")


COMMANDS = (population, simulate)
