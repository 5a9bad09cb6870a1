"""Saving a finished fit, so that it survives a name collision or a failed write."""

import os
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from astroinfer.errors import InputError, OutputError
from astroinfer.files import PathLike, find_unused_path
from astroinfer.runs.run import Run
from astroinfer.runs.storage import save_run

_MAX_ATTEMPTS = 3  # in each directory, since another process may take a free name first


def save_finished_run(run: Run, output: PathLike, force: bool) -> Run:
    """Save `run` to `output`, and return it with its `path`.

    Raises
    ------
    OutputError
        If `output` cannot be written. The run is then saved under a free name in the same directory, the
        working directory or the temporary directory, if possible; the error's ``result`` is the run.
    """
    try:
        return save_run(run, output, force)
    except InputError as error:
        cause = str(error)
    path = Path(os.path.expanduser(output))
    if os.path.lexists(path) and not force:
        cause = f"Another process created {path} during the fit."
    directories = [path.parent, Path()]
    with suppress(OSError):
        directories.append(Path(tempfile.gettempdir()))
    for directory in dict.fromkeys(directories):
        for _ in range(_MAX_ATTEMPTS):
            try:
                saved_run = save_run(run, find_unused_path(directory / path.name))
            except InputError:
                continue
            raise OutputError(f"{cause} The run was saved as {saved_run.path} instead.", saved_run)
    raise OutputError(
        f"{cause} No other directory could be written either. Free some space, and repeat the fit with "
        f"--seed {run.seed}.",
        replace(run, path=None),
    )
