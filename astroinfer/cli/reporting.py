"""``report``."""

import sys
from pathlib import Path
from typing import Any

import click

import astroinfer
from astroinfer.cli import options
from astroinfer.cli.output import UNCONVERGED, print_result
from astroinfer.cli.planning import window_options
from astroinfer.files import find_unused_path


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=options.PATH)
@click.option("-o", "--output", type=options.PATH, metavar="FILE.html", help="By default a new name.")
@click.option(
    "--model", type=options.PATH, multiple=True, metavar="FILE.py", help="For runs of your own models."
)
@click.option("--quick", is_flag=True, help="Leave out the checks, the comparison and the plan.")
@window_options
@click.option("--count", type=int, help="How many observations to plan.  [default: 1]")
@options.force
@options.as_json
def report(runs: tuple[Path, ...], output: Path | None, as_json: bool, **settings: Any) -> None:
    """Write one self-contained HTML page of the RUNs: results, plots, checks, a plan and methods."""
    output = output or find_unused_path(f"{runs[0].stem or 'report'}.html")
    explicit_settings = {key: value for key, value in settings.items() if value not in (None, ())}
    result = astroinfer.report(*runs, output=output, **explicit_settings)
    print_result(result, as_json)
    sys.exit(0 if result.converged else UNCONVERGED)


COMMANDS = (report,)
