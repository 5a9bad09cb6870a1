"""The progress of a batch: its finished items, and the output table that they form."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from astroinfer.api.batch_items import Columns, build_failure_record
from astroinfer.errors import InputError
from astroinfer.files import check_output, find_unused_path, hash_file, write_atomically
from astroinfer.runs.run import Run
from astroinfer.runs.storage import load_run, save_run
from astroinfer.runtime.executor import LostResult
from astroinfer.runtime.workspace import Workspace, hash_record
from astroinfer.tables.write import escape_control_characters, write_blocks

_MAX_MESSAGES = 5
_BLOCK_ROWS = 20_000  # joined before they are written
_TABLE_HASHES = "table.sha256"  # in the workspace: the hashes of the output tables that the batch wrote


class BatchState:
    """The items in input order, and the union of their rows' columns.

    Parameters
    ----------
    run_directory
        Where each item's run is saved, if anywhere.
    can_reuse
        Whether the items of an earlier attempt count as finished.
    """

    def __init__(
        self, workspace: Workspace, run_directory: Path | None, force: bool, can_reuse: bool
    ) -> None:
        self.workspace, self.run_directory = workspace, run_directory
        self.force, self.can_reuse = force, can_reuse
        self.headers: dict[str, tuple] = {}
        self.distinct_headers: dict[tuple, tuple] = {}
        self.units: dict[str, str] = {}
        self.counts: Counter[str] = Counter()
        self.reasons: list[str] = []
        self.notes: list[str] = []
        self.fitted_count = self.reused_count = 0

    def is_done(self, name: str) -> bool:
        """Register the item `name`, and return whether an earlier attempt finished it."""
        self.headers[name] = ()
        record = self.workspace.read_record(name) if self.can_reuse else None
        if not record or record.get("again"):
            return False
        if self.run_directory and "run" in record["columns"]:
            run_path = self.run_directory / str(record["columns"]["run"][0])
            if hash_file(run_path) != record["run_hash"]:
                return False
        self.reused_count += 1
        self._count_item(name, record)
        return True

    def record_result(self, item: Any, result: Any) -> None:
        """Store what a worker returned for `item`."""
        if isinstance(result, LostResult):
            failure: dict[str, Any] = build_failure_record(
                item, "Its worker died, perhaps for lack of memory."
            ) | {"again": True}
            result = failure, None
        record, run = result
        if run is not None:
            path = self._save_run(item.name, run)
            record["columns"]["run"] = np.full(len(record["columns"]["item"]), path.name)
            record["run_hash"] = hash_file(path)
        self.workspace.write_record(item.name, record)
        self.fitted_count += 1
        self._count_item(item.name, record)

    def check_table(self, path: Path) -> None:
        """Refuse to replace a table, unless this batch wrote it and it is unchanged, or `force` is set."""
        check_output(path, force=True)
        hashes_path = self.workspace.directory / _TABLE_HASHES
        written_hashes = hashes_path.read_text("ascii", "replace").split() if hashes_path.exists() else []
        if not self.force and path.exists() and hash_file(path) not in written_hashes:
            raise InputError(
                f"{path} already exists, and differs from what this batch wrote. Rename it and repeat the "
                "command to keep the finished items, or add --force to replace it and start afresh."
            )

    def write_table(self, path: Path) -> None:
        """Write the table, and record its hash, so that a later attempt can tell whether it was edited."""
        with write_atomically(path, force=True) as temporary_path:
            write_blocks(self.iterate_blocks(), temporary_path, self.units, format_from=path)
            self.check_table(path)
            # Both hashes are valid, in case the process is killed before the old table is replaced.
            with write_atomically(
                self.workspace.directory / _TABLE_HASHES, force=True
            ) as temporary_hashes_path:
                temporary_hashes_path.write_text(f"{hash_file(path)}\n{hash_file(temporary_path)}\n", "ascii")

    def iterate_blocks(self) -> Iterator[Columns]:
        """Yield the table in blocks of rows, with a blank where an item lacks a column."""
        if not self.headers:
            raise InputError("The data have no rows.")
        fill_values, item_columns, row_count = self._get_fill_values(), list[Columns](), 0
        for position, name in enumerate(self.headers, 1):
            if not (record := self.workspace.read_record(name)):
                raise InputError(f"The result of {name} was damaged on the disk. Run the same command again.")
            item_row_count = len(record["columns"]["item"])
            notes = np.array([record["notes"], *[""] * (item_row_count - 1)])
            item_columns.append(record["columns"] | {"notes": notes})
            row_count += item_row_count
            if row_count >= _BLOCK_ROWS or position == len(self.headers):
                yield {
                    escape_control_characters(column): _join_column(item_columns, column, fill_value)
                    for column, fill_value in fill_values.items()
                }
                item_columns, row_count = [], 0

    def _get_fill_values(self) -> dict[str, Any]:
        kinds: dict[str, set[str]] = {}
        for header in sorted(dict.fromkeys(self.headers.values()), key=len, reverse=True):
            for column, kind in header:
                kinds.setdefault(column, set()).add(kind)
        incomplete = set().union(*(kinds.keys() - dict(header).keys() for header in self.distinct_headers))
        return {
            column: "" if "U" in kind else np.nan if column in incomplete or "f" in kind else 0
            for column, kind in kinds.items()
        } | {"notes": ""}

    def _count_item(self, name: str, record: Mapping[str, Any]) -> None:
        columns = record["columns"]
        header = tuple((column, values.dtype.kind) for column, values in columns.items())
        self.headers[name] = self.distinct_headers.setdefault(header, header)  # one copy of each
        self.units |= record["units"]
        self.counts.update(columns["status"].tolist())
        if record["notes"] and len(self.notes) < _MAX_MESSAGES:
            self.notes.append(f"{name}: {record['notes']}")
        for row in np.flatnonzero(columns["status"] != "ok")[: _MAX_MESSAGES - len(self.reasons)]:
            location = f"{columns['item'][row]}, row {columns['row'][row]}" if "row" in columns else name
            self.reasons.append(f"{location}: {columns['reason'][row]}")

    def _save_run(self, name: str, run: Run) -> Path:
        """Save an item's run. A file that this batch did not write is kept, unless `force` is set."""
        assert self.run_directory
        stem = re.sub(r"[^A-Za-z0-9]+", "_", name)[:80].strip("_")
        path = self.run_directory / f"{stem}-{hash_record(name)[:8]}.nc"  # unique on any file system
        earlier_hash = (self.workspace.read_record(name) or {}).get("run_hash")
        can_replace = self.force or hash_file(path) == earlier_hash or _is_same_run(path, run)
        path = path if can_replace else find_unused_path(path)
        save_run(run, path, can_replace)
        return path


def _join_column(item_columns: list[Columns], name: str, fill_value: Any) -> np.ndarray:
    arrays = (columns.get(name, np.full(len(columns["item"]), fill_value)) for columns in item_columns)
    return np.concatenate([np.full(0, fill_value), *arrays])


def _is_same_run(path: Path, run: Run) -> bool:
    """Return whether a file holds `run`, left by an attempt that was stopped before it could record it."""
    try:
        return hash_record(load_run(path).posterior) == hash_record(run.posterior)
    except InputError:
        return False
