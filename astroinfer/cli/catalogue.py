"""``models`` and ``plugins``."""

import shlex
import sys
from pathlib import Path
from typing import Any

import click

import astroinfer
from astroinfer.cli import options
from astroinfer.cli.output import print_message, print_result

NONCONFORMING = 1


@click.command()
@click.argument("model", required=False)
@options.as_json
def models(model: str | None, as_json: bool) -> None:
    """List the models, or describe one."""
    print_result(astroinfer.models(model), as_json)


@click.group()
def plugins() -> None:
    """List, install, remove, start and check plugins."""


@plugins.command("list")
@options.as_json
def list_plugins(as_json: bool) -> None:
    """List the plugins, and any that failed to load."""
    print_result(astroinfer.plugins.list(), as_json)


@plugins.command()
@click.argument("specs", metavar="SPEC...", nargs=-1, required=True)
@click.option("--from", "source", metavar="SOURCE", help="A clone, a git URL or a directory of wheels.")
@click.option("-e", "--editable", is_flag=True, help="Install a directory in editable mode.")
def install(specs: tuple[str, ...], source: str | None, editable: bool) -> None:
    """Install first-party plugins by name (or all), and others as pip would."""
    astroinfer.plugins.install(*specs, source=source, editable=editable)


@plugins.command()
@click.argument("name")
def uninstall(name: str) -> None:
    """Remove a plugin."""
    astroinfer.plugins.uninstall(name)


@plugins.command()
@click.argument("name")
@click.option("-o", "--output", type=options.PATH, metavar="DIR", help="By default astroinfer-NAME.")
def new(name: str, output: Path | None) -> None:
    """Write a small working plugin, to start your own from."""
    directory = astroinfer.plugins.new(name, output)
    quoted_path = shlex.quote(str(directory) if directory.is_absolute() else f"./{directory}")
    print_message(
        f"Wrote {directory}. Next:\n  astroinfer plugins install -e {quoted_path}\n  astroinfer plugins "
        f"check {name}"
    )


@plugins.command()
@click.argument("name")
@click.option("--case", "cases", multiple=True, help="A case to fit, or all. By default each model's first.")
@click.option("--only", multiple=True, metavar="CHECK", help="Make this check alone; repeatable.")
@click.option("--candidates", type=options.PATH, metavar="FILE", help="Observations for the design to offer.")
@click.option("--seed", type=int, default=0, show_default=True, help="Of the fits and the checks.")
@options.as_json
def check(name: str, as_json: bool, **settings: Any) -> None:
    """Test a plugin's priors, gradients, simulator, design and run file. The status is 1 unless it passes."""
    result = astroinfer.plugins.check(name, **settings)
    print_result(result, as_json)
    if not result.passed:
        sys.exit(NONCONFORMING)


COMMANDS = (models, plugins)
