"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Any], Any]


class _UserPath(click.Path):
    """A path whose ``~USER`` prefix, if it has one, can be expanded."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            Path(value).expanduser()
        except RuntimeError:
            self.fail(f"'{value}' names an unknown user's home. Write the full path.", param, ctx)
        return super().convert(value, param, ctx)


PATH = _UserPath(path_type=Path)


def combine_options(*options: Decorator) -> Decorator:
    """Combine several option decorators into one."""

    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def create_key_value_option(flag: str, name: str, metavar: str, help_text: str) -> Decorator:
    """Create a repeatable KEY=VALUE option `flag`, whose values are passed as the dict `name`."""

    def parse_pairs(
        context: click.Context, parameter: click.Parameter, items: tuple[str, ...]
    ) -> dict[str, str]:
        values = {}
        for item in items:
            # An index is the user's own text, and may itself hold an equals sign.
            has_index = "[" in item.partition("=")[0]
            key, bracket, value = item.rpartition("]") if has_index else ("", "", item)
            key_suffix, equals, value = value.partition("=")
            if not (equals and value.strip()):
                raise click.BadParameter(f"'{item}' is not of the form {metavar}.")
            values[(key + bracket + key_suffix).strip()] = value.strip()
        return values

    return click.option(flag, name, multiple=True, metavar=metavar, callback=parse_pairs, help=help_text)


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
force = click.option("--force", is_flag=True, help="Replace files that exist.")
seed = click.option("--seed", type=int, help="Repeats a run. By default a new one is drawn, and recorded.")
plots = click.option("--plots", type=PATH, metavar="DIR", help="Save the plots in this directory.")
config = click.option("-c", "--config", type=PATH, metavar="FILE.toml", help="Settings; flags override it.")
model_file = click.option("--model", type=PATH, metavar="FILE.py", help="Your own model that the run used.")


def _connect_scheduler(context: click.Context, parameter: click.Parameter, address: str | None) -> None:
    """Connect to the Dask scheduler at `address` for the duration of the command."""
    if address:
        from astroinfer.runtime.executor import cluster

        context.with_resource(cluster(address))


scheduler = click.option(
    "--scheduler",
    metavar="ADDRESS",
    callback=_connect_scheduler,
    expose_value=False,
    help="Run the many fits on Dask.",
)
model_settings = combine_options(
    create_key_value_option("--set", "options", "KEY=VALUE", "A model option."),
    create_key_value_option(
        "--prior", "priors", "NAME=PRIOR", "Such as 'period[0]=Uniform(1, 100)'; a number fixes it."
    ),
)
table_settings = combine_options(
    create_key_value_option(
        "--column", "columns", "ROLE=NAME", "The column for a role, by name or position."
    ),
    create_key_value_option(
        "--unit", "units", "ROLE=UNIT", "The unit of a column and its errors, such as rv=km/s."
    ),
)
further_tables = create_key_value_option(
    "--table", "tables", "NAME=FILE", "A further table, for your model's argument NAME."
)
sampling = combine_options(
    click.option("--sampler", default="auto", show_default=True, help="The method; see the manual."),
    seed,
    click.option("--ess", type=int, default=1000, show_default=True, help="Target effective sample size."),
    click.option("--budget", type=float, default=1.0, help="Multiplies the work allowed to converge."),
)
