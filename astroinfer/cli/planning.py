"""``plan``, ``campaign`` and ``decide``."""

from pathlib import Path
from typing import Any

import click

import astroinfer
from astroinfer.cli import options
from astroinfer.cli.output import print_message, print_result, save_plots
from astroinfer.files import make_directory

window_options = options.combine_options(
    click.option("--candidates", type=options.PATH, metavar="FILE", help="A table of possible observations."),
    click.option(
        "--start", metavar="TIME", help="The first candidate: the data's time, a Julian or ISO date."
    ),
    click.option("--end", metavar="TIME", help="The last candidate."),
    click.option("--step", metavar="DAYS", help="Between candidates; also 20min or 2h."),
    click.option("--about", multiple=True, metavar="PARAMETER", help="Learn about this only. Repeatable."),
    click.option(
        "--loss", metavar="NAME", help="squared, absolute or zero-one, in the parameter of --about."
    ),
    click.option("--site", metavar="NAME|LAT,LON,HEIGHT", help="Require visibility from this observatory."),
    click.option(
        "--target", multiple=True, metavar="RA,DEC", help="Degrees or sexagesimal; one for each object."
    ),
    click.option(
        "--nights", type=options.PATH, metavar="FILE", help="The nights allotted: dates, or start and end."
    ),
    click.option("--min-altitude", type=float, metavar="DEG", help="Of the target.  [default: 30]"),
    click.option("--max-sun-altitude", type=float, metavar="DEG", help="[default: -12]"),
    click.option("--min-moon-distance", type=float, metavar="DEG", help="[default: 30]"),
)


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=options.PATH)
@window_options
@click.option("--count", type=int, default=1, show_default=True, help="How many to choose, jointly.")
@click.option(
    "--min-gain", type=float, metavar="BITS", help="Stop where the gain for a unit of cost is less."
)
@click.option(
    "--probability", "probabilities", type=float, multiple=True, help="Of each run's model, in order."
)
@click.option(
    "--exposure", multiple=True, metavar="MIN", help="For all, or for each object.  [with a site: 15]"
)
@click.option("--overhead", metavar="MIN", help="Before each exposure.  [with a site: 5]")
@click.option("--gap", metavar="MIN", help="Minimum time between visits to one object.  [with a site: 2h]")
@click.option("--time-offset", type=float, help="Added to the data's times to get Julian dates.")
@click.option(
    "--model", type=options.PATH, multiple=True, metavar="FILE.py", help="For a run of your own model."
)
@click.option("--seed", type=int, default=0, show_default=True, help="Of the simulated outcomes.")
@click.option(
    "-o", "--output", type=options.PATH, multiple=True, help="Save it: .ecsv, .csv, .fits, or .ics."
)
@options.plots
@options.force
@options.as_json
def plan(runs: tuple[Path, ...], plots: Path | None, as_json: bool, **settings: Any) -> None:
    """Choose the next observations, by their expected information gain.

    Several runs of the same data are planned to tell their models apart. Runs of several objects share the
    time.
    """
    plot_directory = make_directory(plots) if plots else None
    result = astroinfer.plan(*runs, **settings | {"target": settings["target"] or None})
    print_result(result, as_json)
    if settings["output"]:
        print_message("Plan: " + ", ".join(map(str, settings["output"])))
    if plot_directory:
        save_plots({"plan": result.plot()}, plot_directory, settings["force"])


@click.command()
@click.argument("model")
@click.argument("data", nargs=-1, type=options.PATH)
@options.create_key_value_option(
    "--truth", "truth", "NAME=VALUE", "A true value. Without any, truths come from the posterior."
)
@click.option("--steps", type=int, default=3, show_default=True, help="Adaptive observations.")
@click.option("--baseline-steps", type=int, help="Random and even ones.  [default: 3 times as many]")
@click.option("--seeds", type=int, default=20, show_default=True, help="Campaigns to simulate.")
@click.option("--strategy", "strategies", multiple=True, help="Only this: adaptive, random or even.")
@click.option("--in-order", is_flag=True, help="Adaptive observations only go forward in time.")
@click.option("--cost", type=float, help="Of an observation, in the loss's unit: how many are worth it?")
@click.option("--draws", type=int, default=1024, show_default=True, help="For each posterior.")
@window_options
@options.model_settings
@options.table_settings
@options.config
@options.seed
@options.plots
@options.scheduler
@options.force
@options.as_json
def campaign(
    model: str, data: tuple[Path, ...], plots: Path | None, force: bool, as_json: bool, **settings: Any
) -> None:
    """Simulate cycles of observe, infer and design, starting from DATA or the plugin's example."""
    plot_directory = make_directory(plots) if plots else None
    result = astroinfer.campaign(model, *data, **settings)
    print_result(result, as_json)
    if plot_directory:
        save_plots({"campaign": result.plot()}, plot_directory, force)


@click.command()
@click.argument("run", type=options.PATH)
@click.option("--about", required=True, metavar="PARAMETER", help="The parameter to estimate.")
@click.option("--loss", default="squared", show_default=True, help="squared, absolute or zero-one.")
@click.option("--tolerance", type=float, help="The largest error for which zero-one loss is 0.")
@options.as_json
def decide(run: Path, as_json: bool, **settings: Any) -> None:
    """Find the estimate of least expected loss."""
    from astroinfer.api import decisions

    print_result(decisions.decide(run, **settings), as_json)


COMMANDS = (plan, campaign, decide)
