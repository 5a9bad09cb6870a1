"""``astroinfer batch``."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from astroinfer.api import setup
from astroinfer.api.batch_items import BatchItem, BatchReader, Columns, ItemFitter
from astroinfer.api.batch_state import BatchState
from astroinfer.api.job_identity import identify_job
from astroinfer.errors import InputError
from astroinfer.files import PathLike, check_output, make_directory, protect_inputs, register_inputs
from astroinfer.runs.summary import format_bullet_list
from astroinfer.runtime.executor import LostResult, cluster, map_unordered
from astroinfer.runtime.progress import progress_bar
from astroinfer.runtime.scope import numerical_scope
from astroinfer.tables.write import check_table_suffix

MAX_WORKERS = 1024


@dataclass(frozen=True, repr=False)
class Batch:
    """The result of `astroinfer.batch`.

    Attributes
    ----------
    counts
        The number of table rows with each status.
    fitted, reused
        The numbers of items fitted by this call, and reused from an earlier attempt.
    reasons
        The reasons of the first few rows whose status is not ``ok``.
    notes
        The first few notes of the items (the table has them all), and why no item was reusable.
    """

    table: Any
    output: Path | None
    seed: int
    counts: Mapping[str, int]
    fitted: int
    reused: int
    reasons: Sequence[str]
    notes: Sequence[str] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of the JSON output."""
        fields = {
            name: getattr(self, name) for name in ("seed", "counts", "fitted", "reused", "reasons", "notes")
        }
        return {"output": self.output and str(self.output)} | fields

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {status}" for status, count in self.counts.items())
        headline = f"{counts}. Seed {self.seed}." + f" {self.reused:,} items were done before." * bool(
            self.reused
        )
        blocks = (
            headline,
            format_bullet_list("Not ok", self.reasons),
            format_bullet_list("Notes", self.notes),
            f"Table: {self.output}" if self.output else "",
        )
        return "\n\n".join(filter(None, blocks))


@numerical_scope()
@protect_inputs
def batch(
    model: setup.ModelLike,
    *data: Any,
    by: str | None = None,
    only: str | None = None,
    output: PathLike | None = None,
    draws: PathLike | None = None,
    scheduler: Any = None,
    workers: int | None = None,
    options: Mapping[str, Any] | None = None,
    priors: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    units: Mapping[str, str] | None = None,
    tables: Mapping[str, Any] | None = None,
    config: PathLike | None = None,
    sampler: str = "auto",
    seed: int | None = None,
    ess: int = 1000,
    budget: float = 1.0,
    evidence: bool = False,
    force: bool = False,
    progress: bool = True,
    **more_options: Any,
) -> Batch:
    """Fit a model to each of many files, to each group of a table's rows, or to a catalogue in chunks.

    The other keywords are those of `astroinfer.fit`.

    Parameters
    ----------
    model, data
        As in `astroinfer.fit`.
    by
        The column whose labels name the items.
    only
        Fit only the item of this name, with the seed that it has in the whole batch.
    output
        The output table, with one row per item. Finished items are stored in ``OUTPUT.work``, so a repeated
        call fits only the missing ones. If None, the result's `table` holds the rows.
    draws
        A directory for the run file of each item, which `plan` and `population` accept.
    scheduler
        A Dask scheduler's address, or a Client. By default, local processes are used.
    workers
        The number of local processes; by default one per core.
    seed
        The random seed. By default a new one is drawn and recorded.
    force
        Whether to discard earlier work on `output`.
    progress
        Whether to show a progress bar.

    Returns
    -------
    Batch
        The counts by status, with the table or its path.
    """
    sampling_settings = setup.validate_sampling_settings(sampler, ess, budget)
    inputs = setup.flatten_inputs(data)
    if not inputs:
        raise InputError(f"No data were given. Name files after the model: astroinfer batch {model} FILE...")
    if workers is not None and not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"--workers is {workers}, but must be from 1 to {MAX_WORKERS:,}.")
    options = {**(options or {}), **more_options}
    settings = setup.load_settings(
        config, options=options, priors=priors, columns=columns, units=units, tables=tables
    )
    registry = setup.load_registry(model, settings["priors"])
    definition = setup.get_model(registry, model)
    resolved_options = definition.resolve_options(settings["options"])
    register_inputs(resolved_options)
    reader, model_source = (
        BatchReader(definition, inputs, settings, by),
        setup.read_model_source(registry, model),
    )
    with ExitStack() as stack:
        output_path = check_output(
            output or Path(stack.enter_context(TemporaryDirectory()), "all.ecsv"), True
        )
        check_table_suffix(output_path)
        job_settings = settings | sampling_settings | {"by": by, "evidence": evidence, "draws": bool(draws)}
        job_settings |= {} if only is None else {"only": only}
        job, unknown_dependency = identify_job(
            registry, definition, reader.hash_inputs(), job_settings, model_source
        )
        work_directory = output_path.with_name(f"{output_path.name}.work")
        if force and work_directory.is_dir():  # --force would remove the work of a running batch
            with _lock_workspace(work_directory, output_path):
                pass
        workspace, seed = setup.open_workspace(work_directory, job, seed, force, output_path)
        stack.enter_context(cluster(scheduler))
        workspace.initialise(seed=seed)
        stack.enter_context(_lock_workspace(work_directory, output_path))
        fitter = ItemFitter(
            model if definition.sha256 and model_source is None else definition.name,
            model_source,
            settings,
            sampling_settings,
            seed,
            evidence,
            keep_run=bool(draws),
        )
        state = BatchState(workspace, make_directory(draws) if draws else None, force, not unknown_dependency)
        state.check_table(output_path)
        request = setup.describe_request(inputs, settings, resolved_options)
        items = reader.iterate_items(lambda name: only not in (None, name) or state.is_done(name))
        with progress_bar(progress) as bar, closing(map_unordered(fitter, items, workers)) as results:
            for item, result in results:
                state.record_result(item, _attach_request(result, item, reader, request, seed))
                done_count = state.fitted_count + state.reused_count
                bar(f"{done_count:,} items", state.fitted_count / (state.fitted_count + 50))
        if only is not None and not state.headers:
            workspace.remove()
            raise InputError(
                f"--only is '{only}', but no item has that name. Give a value of the column item."
            )
        if output:
            state.write_table(output_path)
        table = None if output else _concatenate_blocks(list(state.iterate_blocks()), state.units)
    counts = {status: state.counts[status] for status in ("ok", "unconverged", "failed")}
    notes = state.notes
    if unknown_dependency and output:
        notes = [f"A repeat of this batch fits every item again, because {unknown_dependency}.", *notes]
    return Batch(
        table,
        output_path if output else None,
        seed,
        counts,
        state.fitted_count,
        state.reused_count,
        state.reasons,
        notes,
    )


def _lock_workspace(directory: Path, output: Path) -> AbstractContextManager:
    try:
        return FileLock(directory / "lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another batch is writing {output}. Wait for it, or stop it.") from None


def _attach_request(
    result: Any, item: BatchItem, reader: BatchReader, request: Mapping[str, Any], seed: int
) -> Any:
    """Record in an item's run what repeats it: a fit of its file, or the batch restricted to the item."""
    if isinstance(result, LostResult) or result[1] is None:
        return result
    record, run = result
    if reader.by or item.rows:
        origin = {"batch": {"by": reader.by, "item": item.name, "seed": seed}}
    else:
        origin = {"files": [request["files"][reader.names.index(item.name)]]}
    return record, replace(run, given={**run.given, **request, **origin})


def _concatenate_blocks(blocks: Sequence[Columns], units: Mapping[str, str]) -> Any:
    """Concatenate blocks of rows into an astropy Table."""
    from astropy.table import Table
    from astropy.units import Unit

    columns = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    parsed_units = {
        name: Unit(unit, parse_strict="silent")  # ty: ignore[unknown-argument]
        for name, unit in units.items()
        if unit
    }
    return Table(columns, units=parsed_units)
