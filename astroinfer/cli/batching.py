"""``batch``."""

import sys
from pathlib import Path
from typing import Any

import click

import astroinfer
from astroinfer.cli import options
from astroinfer.cli.output import BAD_INPUT, UNCONVERGED, print_result


@click.command()
@click.argument("model")
@click.argument("data", nargs=-1, required=True, type=options.PATH)
@click.option("--by", metavar="COLUMN", help="Fit the rows of each label in this column.")
@click.option("--only", metavar="ITEM", help="Fit only this item, with its seed in the whole batch.")
@click.option(
    "-o", "--output", type=options.PATH, metavar="FILE", help="The table: .parquet, .ecsv, .fits, .csv."
)
@click.option("--draws", type=options.PATH, metavar="DIR", help="Save each item's run in this directory.")
@click.option("--workers", type=int, help="Local processes.  [default: one for each core]")
@options.scheduler
@options.model_settings
@options.table_settings
@options.further_tables
@options.config
@options.sampling
@click.option("--evidence", is_flag=True, help="Compute each ln Z too.")
@click.option("--force", is_flag=True, help="Discard earlier work on this output.")
@options.as_json
def batch(model: str, data: tuple[Path, ...], output: Path | None, as_json: bool, **settings: Any) -> None:
    """Fit MODEL to each file, each group of rows, or each star of a catalogue. Run it again to resume."""
    from astroinfer.files import find_unused_path

    default_output = Path(f"{data[0].name.partition('.')[0]}-batch.ecsv")
    is_unfinished = Path(f"{default_output}.work").exists() and not default_output.exists()
    result = astroinfer.batch(
        model,
        *data,
        output=output or (default_output if is_unfinished else find_unused_path(default_output)),
        **settings,
    )
    print_result(result, as_json)
    if not result.counts["ok"]:
        sys.exit(UNCONVERGED if result.counts["unconverged"] else BAD_INPUT)


COMMANDS = (batch,)
