"""Results go to standard output, and everything else to standard error."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

BAD_INPUT, UNCONVERGED = 2, 3


def print_result(result: Any, as_json: bool) -> None:
    """Print a result as text, or as one JSON document."""
    click.echo(json.dumps(_replace_non_finite(result.to_dict()), indent=1) if as_json else repr(result))


def print_message(text: str) -> None:
    """Print `text` to standard error."""
    click.echo(text, err=True)


def save_plots(figures: Mapping[str, Any], directory: Path, force: bool, as_pdf: bool = True) -> None:
    """Save figures in `directory` as PNG and, if `as_pdf`, as PDF. Print their paths."""
    from astroinfer.reporting.figures import save_figures

    paths = save_figures(figures, directory, force, ("png", "pdf") if as_pdf else ("png",))
    png_paths = ", ".join(str(path) for path in paths if path.suffix == ".png")
    print_message(
        f"Plots: {png_paths}" + "; and each as .pdf" * as_pdf if paths else "This run has no plots."
    )


def _replace_non_finite(value: Any) -> Any:
    """Replace infinity and NaN, which JSON lacks, with None."""
    if isinstance(value, Mapping):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
