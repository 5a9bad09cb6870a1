"""A plan, as text, JSON, tables and a calendar."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from astroinfer.errors import InputError
from astroinfer.files import PathLike, check_output, write_atomically
from astroinfer.runs.summary import format_bullet_list, format_text_table
from astroinfer.runtime.scope import numerical_scope

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Columns = Mapping[str, np.ndarray]
_MAX_PRINTED_ROWS = 60
_FORMATS = {"time": ".4f", "altitude": ".1f", "sun_altitude": ".1f", "moon_distance": ".0f"}


@dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """The planned observations. Index it, or call `to_dict`, for the fields of its JSON.

    Attributes
    ----------
    chosen
        Columns of the selected observations, in selection order. Each gain is conditional on the earlier
        selections.
    candidates
        Columns of all feasible observations, with their individual gains.
    utility
        Description of the objective.
    units
        Units by column name.
    stop
        Whether the stopping rule applies, because no observation's gain justifies its cost.
    """

    chosen: Columns
    candidates: Columns
    utility: str
    seed: int
    units: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    stop: bool = False
    title: str = ""
    draw: Callable[[Plan], Figure] | None = None

    @property
    def gain(self) -> str:
        """The name of the gain's column: ``gain_bits``, or ``gain`` for a user's utility."""
        return "gain_bits" if "gain_bits" in self.candidates else "gain"

    def to_dict(self) -> dict[str, Any]:
        return {
            "plan": _to_records(self.chosen),
            "candidates": _to_records(self.candidates),
            f"total_{self.gain}": float(self.chosen[self.gain].sum()),
            **{name: getattr(self, name) for name in ("utility", "stop", "seed")},
            "units": dict(self.units),
            "notes": list(self.notes),
        }

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    @numerical_scope()
    def plot(self) -> Figure:
        """Plot the predictions, the gain and the visibility."""
        assert self.draw
        return self.draw(self)

    def write(self, path: PathLike, force: bool = False) -> Path:
        """Save the selected observations.

        Parameters
        ----------
        path
            Output file. The suffix selects a table format, or iCalendar for ``.ics``.
        force
            Whether to overwrite an existing file.

        Returns
        -------
        Path
            The path written.
        """
        from astroinfer.tables.write import write_table

        path = check_plan_output(path, force)
        with write_atomically(path, force) as temporary_path:
            if path.suffix.lower() == ".ics":
                temporary_path.write_bytes(self._render_calendar())
            else:
                write_table(self._sort_by_time(), temporary_path, self.units, format_from=path)
        return path

    @property
    def heading(self) -> str:
        """One line with the numbers of observations and candidates, the objective and the seed."""
        count, candidate_count = len(self.chosen[self.gain]), len(self.candidates[self.gain])
        return f"{count} of {candidate_count:,} candidates, for {self.utility}; seed {self.seed}"

    @property
    def total(self) -> str:
        """Text with the total expected gain, and the number of rows that `format_rows` omits."""
        gains, unit = self.chosen[self.gain], " bits" if self.gain == "gain_bits" else ""
        truncation_note = (
            f"... and {len(gains) - _MAX_PRINTED_ROWS:,} more; save them all with plan -o FILE.ecsv\n\n"
        )
        return (
            "Stop: no observation is worth its cost.\n\n" * (not len(gains))
            + truncation_note * (len(gains) > _MAX_PRINTED_ROWS)
            + f"Expected gain: {gains.sum():.3g}{unit}. "
            f"The median candidate alone gives {np.median(self.candidates[self.gain]):.3g}{unit}."
        )

    def format_rows(self) -> tuple[list[list[str]], list[int]]:
        """Return the table of the first observations, header first, and its numeric column indices."""
        names = [name for name in self.chosen if name != "rank" or len(self.chosen[self.gain]) > 1]
        rows = [
            [_format_cell(name, record[name]) for name in names]
            for record in _to_records(self._sort_by_time())[:_MAX_PRINTED_ROWS]
        ]
        return [names, *rows], [i for i, name in enumerate(names) if self.chosen[name].dtype.kind != "U"]

    def __repr__(self) -> str:
        rows, numeric = self.format_rows()
        table = format_text_table(rows, right=numeric) if rows[1:] else ""
        blocks = (self.heading, table, self.total, format_bullet_list("Notes", self.notes))
        return "\n\n".join(block for block in blocks if block)

    def _sort_by_time(self) -> Columns:
        order = np.argsort(
            self.chosen.get("utc", self.chosen.get("time", self.chosen["rank"])), kind="stable"
        )
        return {name: column[order] for name, column in self.chosen.items()}

    def _render_calendar(self) -> bytes:
        """Return an iCalendar file (RFC 5545) with one event spanning each exposure."""
        if "utc" not in self.chosen:
            raise InputError("A calendar needs dates: candidates that are times, and the data's time_offset.")
        from icalendar import Calendar, Event

        calendar = Calendar()
        calendar.add("version", "2.0")
        calendar.add("prodid", "-//astroinfer//plan//EN")
        for record in _to_records(self._sort_by_time()):
            midpoint = datetime.fromisoformat(record["utc"]).replace(tzinfo=UTC)
            half_exposure = timedelta(minutes=record.get("exposure", 0) / 2)
            name, event = _format_cell("run", record.get("run", self.title)), Event()
            event.add("uid", str(uuid.uuid5(uuid.NAMESPACE_OID, f"{name} {midpoint:%F %T} {record['rank']}")))
            event.add("dtstamp", datetime.now(UTC))
            event.add("dtstart", midpoint - half_exposure)
            if half_exposure:
                event.add("dtend", midpoint + half_exposure)
            event.add("summary", f"Observe {name}")
            event.add(
                "description",
                "\n".join(f"{key}: {_format_cell(key, value)}" for key, value in record.items()),
            )
            calendar.add_component(event)
        return calendar.to_ical()


def check_plan_output(path: PathLike, force: bool) -> Path:
    """Validate a plan's output path, and return it.

    Parameters
    ----------
    path
        A table or ``.ics`` file.
    force
        Whether to overwrite an existing file.
    """
    from astroinfer.tables.write import check_table_suffix

    path = check_output(path, force)
    if path.suffix.lower() != ".ics":
        try:
            check_table_suffix(path)
        except InputError as error:
            raise InputError(f"{error} For a calendar, use .ics.") from None
    return path


def _to_records(columns: Columns) -> list[dict[str, Any]]:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _format_cell(name: str, value: Any) -> str:
    if not isinstance(value, float):
        return "".join(c if c.isprintable() else " " for c in str(value))
    return format(
        value, _FORMATS.get(name, ".2g" if name == "gain_error" else ".3g" if "gain" in name else ".6g")
    )
