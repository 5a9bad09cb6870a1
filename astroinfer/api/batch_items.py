"""The items of a batch: reading them in the client process, and fitting them on a worker."""

import hashlib
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from astroinfer.api import setup
from astroinfer.comparison.model_check import attach_model_check
from astroinfer.errors import CellError, InputError
from astroinfer.inference.pipeline import run_inference
from astroinfer.model.definition import Model, Problem
from astroinfer.model.names import split_name
from astroinfer.registry.discovery import Registry
from astroinfer.runs.model_check import NOT_RECORDED, ModelCheck
from astroinfer.runs.run import Run
from astroinfer.runtime.workspace import hash_record
from astroinfer.tables import partition
from astroinfer.tables.file_labels import get_stem
from astroinfer.tables.load import is_path, load_table, open_input
from astroinfer.tables.matching import build_specs, create_name_predicate
from astroinfer.tables.memory import wrap_table
from astroinfer.tables.raw_table import RawTable
from astroinfer.tables.read import name_inputs
from astroinfer.tables.roles import Dataset

Columns = dict[str, np.ndarray]
CHUNK_ROWS = 2000  # rows of a catalogue in one item
_QUANTILE_NAMES = ("q16", "median", "q84")


@dataclass(frozen=True)
class BatchItem:
    """The data of one fit in a batch.

    Attributes
    ----------
    data
        The data, or the error message if they cannot be read.
    rows
        For a chunk of a catalogue, its 1-based row numbers.
    """

    name: str
    data: Dataset | str
    rows: range | None = None


@dataclass(frozen=True)
class BatchReader:
    """Reads the inputs of a batch, and splits them into items."""

    model: Model
    inputs: Sequence[Any]
    settings: setup.Settings
    by: str | None

    @property
    def is_chunked(self) -> bool:
        """Whether the inputs are catalogues, which are fitted in chunks of rows."""
        return self.model.catalogue and not self.by

    @cached_property
    def names(self) -> list[str]:
        """A distinct name for each input."""
        return name_inputs(self.inputs)

    def hash_inputs(self) -> list[tuple[str, str]]:
        """Return the name and the content hash of each input."""
        return [(name, _hash_input(table_input, name)) for table_input, name in self._iterate_named_inputs()]

    def iterate_items(self, is_done: Callable[[str], bool]) -> Iterator[BatchItem]:
        """Yield the unfinished items in order. `is_done` is called with the name of every item."""
        if self.is_chunked:
            for table_input, source in self._iterate_named_inputs():
                first_row = 1
                for table in partition.read_chunks(table_input, source, self._is_known_column, CHUNK_ROWS):
                    yield from self._split_chunk(
                        table, range(first_row, first_row := first_row + len(table)), is_done
                    )
            return
        tables_by_item: dict[str, list[Any]] = defaultdict(list)
        for table_input, source in self._iterate_named_inputs():
            if not self.by:
                tables_by_item[source].append(table_input)
                continue
            for name, table in partition.group_rows(
                load_table(table_input, source, self._is_known_column), self.by
            ):
                tables_by_item[name].append(table)
        for name, inputs in tables_by_item.items():
            if not is_done(name):
                try:
                    yield BatchItem(name, setup.read_dataset(self.model, inputs, self.settings))
                except InputError as error:
                    yield BatchItem(name, str(error))

    def _split_chunk(
        self, table: RawTable, rows: range, is_done: Callable[[str], bool]
    ) -> Iterator[BatchItem]:
        """Yield a chunk's items, bisecting it to isolate rows with bad cells. Other errors propagate."""
        name = f"{table.source} rows {rows[0]}-{rows[-1]}"
        data: Dataset | str
        try:
            data = setup.read_dataset(self.model, [table], self.settings)
            if len(data) != len(rows):
                raise CellError(" ".join(data.notes))
        except CellError as error:
            data = str(error)
            if len(rows) > 1:
                for half in (slice(len(rows) // 2), slice(len(rows) // 2, None)):
                    yield from self._split_chunk(table.select_rows(half), rows[half], is_done)
                return
        if not is_done(name):
            yield BatchItem(name, data, rows)

    def _iterate_named_inputs(self) -> Iterator[tuple[Any, str]]:
        return zip(self.inputs, self.names, strict=True)

    @cached_property
    def _is_known_column(self) -> Callable[[str], bool]:
        columns = {role: str(name) for role, name in self.settings["columns"].items()}
        return create_name_predicate(build_specs(self.model.roles), [*columns.values(), self.by or ""])


@dataclass(frozen=True)
class ItemFitter:
    """Fits items on any worker. A user's model file is sent as its content, `model_source`."""

    model: setup.ModelLike
    model_source: bytes | None
    settings: setup.Settings
    sampling_settings: Mapping[str, Any]
    seed: int
    evidence: bool
    keep_run: bool

    def __call__(self, item: BatchItem) -> tuple[dict[str, Any], Run | None]:
        """Return the item's record (table rows, units and notes), and its run if `keep_run` is set."""
        if isinstance(item.data, str):
            return build_failure_record(item, item.data), None
        # A catalogue's model seeds each row itself, so that how the rows are chunked does not matter.
        seed = self.seed if item.rows else int(hash_record((self.seed, item.name))[:7], 16)
        try:
            model = setup.get_model(self._registry, self.model)
            options = model.resolve_options(self.settings["options"])
            problem = setup.prepare_problem(Problem(model, item.data, options, self.settings["priors"]))
            run = run_inference(self._registry, problem, seed=seed, **self.sampling_settings)
            run = attach_model_check(self._registry, run)
            if self.evidence:
                from astroinfer.api.fitting import try_add_evidence

                run = try_add_evidence(run, self._registry)
            record = (_tabulate_objects if item.rows else _tabulate_parameters)(item, run) | {
                "notes": " ".join(run.data.notes)
            }
            return record, replace(
                run, given={**run.given, "evidence": self.evidence}
            ) if self.keep_run else None
        except Exception as error:  # one item must not stop the rest, whatever is wrong with it
            error_prefix = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            return build_failure_record(item, f"{error_prefix}{error}"), None

    @cached_property
    def _registry(self) -> Registry:
        if self.model_source is None:
            return setup.load_registry(self.model, self.settings["priors"])
        with tempfile.TemporaryDirectory() as directory:
            (path := Path(directory, self.model)).write_bytes(self.model_source)
            return setup.load_registry(path, self.settings["priors"])


def build_failure_record(item: BatchItem, reason: str) -> dict[str, Any]:
    """Return the record of an item that has no result, with the status ``failed`` and `reason`."""
    notes = "" if isinstance(item.data, str) else " ".join(item.data.notes)
    return {"columns": _build_status_columns(item, "failed", reason), "units": {}, "notes": notes}


def _build_status_columns(
    item: BatchItem, status: Any, reason: Any, model_check: Any = NOT_RECORDED.status
) -> Columns:
    """Return the columns that identify the item, and give its status and the result of its model check."""
    row_count = len(item.rows) if item.rows else 1
    key_columns = {"item": np.array([item.name])}
    if item.rows:
        key_columns = {
            "item": np.full(row_count, item.name.rpartition(" rows ")[0]),
            "row": np.array(item.rows),
        }
    values = {"status": status, "reason": reason, "model_check": model_check}
    return key_columns | {name: np.full(row_count, value) for name, value in values.items()}


def _tabulate_parameters(item: BatchItem, run: Run) -> dict[str, Any]:
    """Return the record of a run: one row of parameter quantiles."""
    values: dict[str, Any] = {"n_data": len(run.data), "seed": run.seed, **run.details.get("settled", {})}
    if run.log_evidence:
        values |= {"log_evidence": run.log_evidence["value"], "log_evidence_error": run.log_evidence["error"]}
    values["mode_weight"], units = np.mean(run.stats["mode"] == 0), dict[str, str]()
    file_labels = {*map(get_stem, run.data.sources), *run.data.file_labels.values()}
    for name, row in run.summary().parameters.items():
        base, label = split_name(name)
        if len(run.data.sources) == 1 and label and label in file_labels and not label.isdecimal():
            name = base  # an instrument named after its file would make new columns for every file
        values |= {
            f"{name}_{level}": np.nan if row[level] is None else row[level] for level in _QUANTILE_NAMES
        }
        units |= {f"{name}_{level}": row["unit"] for level in _QUANTILE_NAMES}
    status_columns = _build_status_columns(
        item, "ok" if run.converged else "unconverged", run.doubt, run.model_check.status
    )
    return {
        "columns": status_columns | {name: np.array([value]) for name, value in values.items()},
        "units": units,
    }


def _tabulate_objects(item: BatchItem, run: Run) -> dict[str, Any]:
    """Return the record of a catalogue chunk: one row per object."""
    assert run.objects
    columns, status = dict(run.objects.columns), np.full(len(run.data), "ok", dtype="U11")
    for flags, name in ((("few_draws",), "unconverged"), (("no_data", "failed"), "failed")):
        status[np.any([np.strings.find(columns["flag"], flag) >= 0 for flag in flags], axis=0)] = name
    # Each row has its own result, so that the division into chunks does not matter.
    model_check = np.full(len(run.data), NOT_RECORDED.status)
    if "p_value" in columns:
        model_check[status == "ok"] = ModelCheck(True).status
        model_check[np.strings.find(columns["flag"], "poor_fit") >= 0] = ModelCheck(False).status
    status_columns = _build_status_columns(
        item, status, np.where(status == "ok", "", columns["flag"]), model_check
    )
    units = {name: run.objects.units.get(name.rpartition("_")[0], "") for name in columns}
    return {"columns": status_columns | columns, "units": units}


def _hash_input(table_input: Any, name: str) -> str:
    """Return the content hash of a file or an in-memory table."""
    if not is_path(table_input):
        table = wrap_table(name, table_input)
        arrays = table.read_values(range(len(table.headers)))
        contents = [
            json.dumps(values.tolist()) if values.dtype.kind == "T" else np.ma.filled(values)
            for values in arrays
        ]
        return hash_record((repr(table.headers), contents))
    try:
        with open(os.path.expanduser(table_input), "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        with open_input(table_input, name):  # raises an InputError that names the cause
            raise
