"""The result type of the commands that list models, cases and plugins."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from astroinfer.runs.summary import format_text_table


@dataclass(frozen=True, repr=False)
class Listing:
    """Named tables, each a list of rows. Index it by a table's name."""

    tables: Mapping[str, Sequence[Mapping[str, Any]]]

    def __getitem__(self, name: str) -> Sequence[Mapping[str, Any]]:
        return self.tables[name]

    def to_dict(self) -> dict[str, Any]:
        """Return the tables by name, as in the JSON output."""
        return dict(self.tables)

    def __repr__(self) -> str:
        blocks = []
        for title, rows in self.tables.items():
            cells = [["" if cell is None else str(cell) for cell in row.values()] for row in rows]
            if rows:
                blocks.append(format_text_table([[title.upper(), *list(rows[0])[1:]], *cells]))
        return "\n\n".join(blocks) or "None yet. Run: astroinfer plugins install all"
