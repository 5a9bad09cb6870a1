"""Progress reporting, which runs in Python between calls of compiled programs."""

import sys
from collections.abc import Callable, Generator
from contextlib import contextmanager

Progress = Callable[[str, float], None]
"""A callback that takes the name of the current stage, and its completed fraction."""


def ignore_progress(stage: str, fraction: float) -> None:
    """Discard a progress report."""


@contextmanager
def progress_bar(show: bool = True) -> Generator[Progress]:
    """Yield a `Progress` callback. It draws a bar if `show` is set, in a terminal or a notebook."""
    if not (show and (sys.stderr.isatty() or "ipykernel" in sys.modules)):
        yield ignore_progress
        return
    from rich import console, progress

    columns = ("{task.description}", progress.BarColumn(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Starting", total=1.0)
        yield lambda stage, fraction: bar.update(task, description=stage, completed=min(fraction, 0.99))
