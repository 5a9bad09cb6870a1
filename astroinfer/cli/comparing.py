"""``evidence``, ``compare`` and ``check``."""

from pathlib import Path
from typing import Any

import click

import astroinfer
from astroinfer.cli import options
from astroinfer.cli.output import print_message, print_result, save_plots

_seed_option = click.option("--seed", type=int, help="By default, the run's own.")
_model_option = click.option(
    "--model", type=options.PATH, metavar="FILE.py", help="For a run of your own model."
)


@click.command()
@click.argument("run", type=options.PATH)
@click.option("--method", default="bridge", show_default=True, help="Or smc: slower, and independent.")
@click.option("-o", "--output", type=options.PATH, metavar="FILE.nc", help="Save the run with its evidence.")
@options.combine_options(_model_option, _seed_option, options.force, options.as_json)
def evidence(run: Path, as_json: bool, **settings: Any) -> None:
    """Compute the evidence of a stored RUN."""
    result = astroinfer.evidence(run, **settings)
    if as_json:
        print_result(result.summary(), as_json)
    else:
        click.echo("ln Z = {value:.3f} ± {error:.3f}".format(**result.log_evidence))
    if settings["output"]:
        print_message(f"Run: {result.path}")


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=options.PATH)
@click.option(
    "--cv", metavar="SCHEME", help="Cross-validate by refitting: loo, 10-fold, holdout-20, leave-3-out."
)
@click.option("--wbic", is_flag=True, help="Add WBIC, which takes a refit of each run.")
@options.create_key_value_option(
    "--nested", "nested", "NAME=VALUE", "Test this value by the Savage-Dickey ratio."
)
@click.option(
    "--model", type=options.PATH, multiple=True, metavar="FILE.py", help="For runs of your own models."
)
@options.combine_options(_seed_option, options.plots, options.force, options.as_json, options.scheduler)
def compare(runs: tuple[Path, ...], plots: Path | None, force: bool, as_json: bool, **settings: Any) -> None:
    """Compare models fitted to the same data."""
    result = astroinfer.compare(*runs, **settings)
    print_result(result, as_json)
    if plots:
        save_plots({"compare": result.plot()}, plots, force)


@click.command()
@click.argument("run", type=options.PATH)
@click.option("--calibrate", type=int, metavar="N", help="Also fit N data sets simulated from the priors.")
@click.option(
    "--true-errors", type=float, default=1.0, help="Simulate those with errors this many times as large."
)
@options.combine_options(
    _model_option, _seed_option, options.plots, options.force, options.as_json, options.scheduler
)
def check(run: Path, plots: Path | None, force: bool, as_json: bool, **settings: Any) -> None:
    """Test whether a RUN's model fits its data."""
    result = astroinfer.check(run, **settings)
    print_result(result, as_json)
    if plots:
        save_plots(result.plot(), plots, force)


COMMANDS = (evidence, compare, check)
