"""Shell commands that reproduce a run."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from astroinfer.runs.run import Run

_FLAGS = {
    "options": "--set",
    "priors": "--prior",
    "columns": "--column",
    "units": "--unit",
    "tables": "--table",
}
_DEFAULTS = {"sampler": "auto", "ess": 1000, "budget": 1.0}


def format_flags(settings: Mapping[str, Any]) -> list[str]:
    """Format settings as shell flags, omitting defaults.

    Parameters
    ----------
    settings
        Keyword arguments of `astroinfer.fit`, including ``seed``.
    """
    arguments = [
        f"{flag} {shlex.quote(f'{key}={value}')}"
        for table, flag in _FLAGS.items()
        for key, value in (settings.get(table) or {}).items()
    ]
    arguments += [
        f"--{key} {settings[key]}"
        for key, default in _DEFAULTS.items()
        if settings.get(key, default) != default
    ]
    return arguments + ["--evidence"] * bool(settings.get("evidence")) + [f"--seed {settings['seed']}"]


def format_command(arguments: Sequence[str], quoted_flags: Sequence[str]) -> str:
    """Format a shell command, with one flag per line if it is long.

    Parameters
    ----------
    arguments
        Arguments after ``astroinfer``, not yet quoted.
    quoted_flags
        Flags that are already quoted for the shell.
    """
    segments = [shlex.join(["astroinfer", *arguments]), *quoted_flags]
    return (" " if sum(map(len, segments)) < 90 else " \\\n    ").join(segments)


def format_fit_command(run: Run, defaults: Mapping[str, Any], files: Sequence[str] = ()) -> str:
    """Format the command that reproduces a fit, preceded by a settings file for any nested options.

    Parameters
    ----------
    run
        The fitted run.
    defaults
        The model's default options, which are omitted.
    files
        Data files to name instead of those that the run records.
    """
    options = run.given.get("options", run.options)
    options = {
        key: value for key, value in options.items() if value is not None and value != defaults.get(key)
    }
    nested_options = {
        key: value for key, value in options.items() if isinstance(value, list | tuple | Mapping)
    }
    settings = {
        "priors": run.details.get("given_priors", run.priors),
        **run.given,
        "seed": run.seed,
        "ess": run.ess,
    }
    batch = run.given.get("batch")
    if batch:  # an item's seed comes from the batch's seed and the item's name
        settings["seed"] = batch["seed"]
    quoted_flags = format_flags(
        settings | {"options": {key: value for key, value in options.items() if key not in nested_options}}
    )
    names = files or run.given.get("files") or run.data.sources or [""]
    arguments = ["batch" if batch else "fit", run.model, *(name or "TABLE.csv" for name in names)]
    if batch:
        arguments += ["--by", batch["by"]] * bool(batch["by"]) + ["--only", batch["item"], "--draws", "runs"]
    if "update" in run.given:
        arguments += ["--update", run.given["update"]]
    if not nested_options:
        return format_command(arguments, quoted_flags)
    lines = [
        "cat > repeat.toml <<'END'",
        "[options]",
        *(f"{k} = {_format_toml(v)}" for k, v in nested_options.items()),
        "END",
    ]
    return "\n".join([*lines, format_command(arguments, ["-c repeat.toml", *quoted_flags])])


def _format_toml(value: Any) -> str:
    if isinstance(value, Mapping):
        pairs = (
            f"{_format_toml(str(key))} = {_format_toml(value)}"
            for key, value in value.items()
            if value is not None
        )
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_format_toml, value)) + "]"
    return repr(float(value)) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
