"""``astroinfer summary``, and plots of a run."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from astroinfer.errors import InputError
from astroinfer.files import PathLike, check_output, protect_inputs, write_atomically
from astroinfer.reporting.latex import format_latex_table
from astroinfer.runs import storage
from astroinfer.runs.run import Run
from astroinfer.runtime.scope import numerical_scope
from astroinfer.tables.write import check_table_suffix, write_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def load(run: Run | PathLike) -> Run:
    """Read a run file.

    Parameters
    ----------
    run
        The file's path. A `Run` is returned unchanged.

    Returns
    -------
    Run
    """
    return run if isinstance(run, Run) else storage.load_run(run)


@protect_inputs
def summary(
    run: Run | PathLike,
    *,
    draws: PathLike | None = None,
    objects: PathLike | None = None,
    map: PathLike | None = None,
    latex: bool = False,
    force: bool = False,
) -> Any:
    """Summarise a run, and optionally export its tables. The run's plugin is not needed.

    Parameters
    ----------
    run
        A run, or the path of a run file.
    draws
        A table to write, with equally weighted draws and one column per parameter. Its suffix sets its
        format.
    objects
        A table to write, with one row per object: the quantiles of its true values, and a flag.
    map
        A FITS file to write, for a run that holds a 3D map.
    latex
        Return a LaTeX table for a paper, as text, in place of the `Summary`.
    force
        Whether an existing output may be replaced.

    Returns
    -------
    Summary or str

    Notes
    -----
    The tables of an unconverged run have the extra column ``converged``, which is false.
    """
    run = load(run)
    outputs = [check_output(path, force).resolve() for path in (draws, objects, map) if path]
    if len(set(outputs)) < len(outputs):
        raise InputError("--draws, --objects and --map name the same file. Give each its own.")
    if map:
        from astroinfer.runs.skymap import SkyMap

        if Path(map).suffix.lower() not in (".fits", ".fit"):
            raise InputError(f"--map is {map}, but must end in .fits.")
        SkyMap.read(run).write(map, force)
    tables: list[tuple] = []
    if draws:
        tables.append((draws, run.draws, {name: metadata.unit for name, metadata in run.quantities.items()}))
    if objects:
        if run.objects is None:
            raise InputError(f"This fit of {run.model} has no results for each object. Leave --objects out.")
        units = {name: run.objects.units.get(name.rpartition("_")[0], "") for name in run.objects.columns}
        tables.append((objects, run.objects.columns, units))
    for path, *_ in tables:
        check_table_suffix(check_output(path, force))
    for path, columns, units in tables:
        if not run.converged:
            columns = {**columns, "converged": np.zeros(len(next(iter(columns.values()))), dtype=bool)}
        with write_atomically(path, force) as temporary_path:
            write_table(columns, temporary_path, units, format_from=Path(path))
    return format_latex_table(run) if latex else run.summary()


@numerical_scope()
def plot(run: Run | PathLike, *, model: PathLike | None = None) -> dict[str, Figure]:
    """Plot a run: the corner plot, the shrinkage of its objects, and its plugin's figures.

    Parameters
    ----------
    run
        A run, or the path of a run file.
    model
        The user's model file. It is only verified, since its plots need only the run.

    Returns
    -------
    dict of Figure
        Matplotlib figures by name.
    """
    from astroinfer.api.setup import load_run_registry
    from astroinfer.inference.pipeline import rebuild_problem

    run, figures = load(run), {}
    if model or not run.sha256:
        registry = load_run_registry(run, model)
        figures = registry.create_plots(rebuild_problem(registry, run), run)
    return add_core_figures(run, figures)


def add_core_figures(run: Run, figures: dict[str, Figure]) -> dict[str, Figure]:
    """Add the figures that need only `run` to `figures`, and mark them all if the run is unconverged."""
    from astroinfer.reporting.corner_plot import corner_plot
    from astroinfer.reporting.shrinkage import plot_shrinkage

    if run.objects and run.objects.quantities and run.details.get("shrinkage", True):
        figures.setdefault("shrinkage", plot_shrinkage(run))
    has_sampled_parameter = any(isinstance(metadata.prior, str) for metadata in run.quantities.values())
    if "corner" not in figures and has_sampled_parameter and not run.point:
        figures["corner"] = corner_plot(run)
    if not run.converged:
        for figure in figures.values():
            figure.suptitle("NOT CONVERGED", color="red", fontweight="bold", x=0.02, ha="left")
    return figures
