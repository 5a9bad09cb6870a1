"""Detect the layout of a text table: its format, delimiter, header and first row."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from astroinfer.tables.raw_table import NamePredicate
from astroinfer.tables.units import is_stated, parse_unit

_DELIMITERS = ("\t", ";", "|", ",", " ")
_SAMPLE_ROWS = 200
_SAMPLE_LINE_LENGTH = 100_000
_VALUE = re.compile(r"[-+−－]?(\d+([.,．]\d+)*\.?|[.,]\d+)([eEdD][-+]?\d+)?|\d{4}-\d\d-\d\d([T ][\d:.+Z-]+)?")
_SEXAGESIMAL = re.compile(r"[-+−]?\d{1,3}([: ])\d\d\1\d\d(\.\d*)?")
_WORD = re.compile(r'"[^"]*"|\S+')
_BRACKETED = r"[(\[][^()\[\]]{0,80}[)\]]"
# One name in a header: "RV (km/s)" and "BJD - 2450000" are one each, but "Teff [Fe/H]" is two.
_NAME = re.compile(
    rf'"[^"]*"|(?:{_BRACKETED}| ?- ?\d{{5,7}}| (?!\[\w+/(?:H|Fe)\])(?=[(\[])|\S)+', re.IGNORECASE
)
_RULE = re.compile(r"[-=]+|\d*[NS]")  # below the names of an rdb file: dashes, or types


@dataclass(frozen=True)
class Layout:
    """The layout of a text table. Only a ``delimited`` one has more than its `kind`.

    Attributes
    ----------
    delimiter
        A space stands for any run of white space.
    column_count
        The usual number of cells in a row.
    names, units
        The cells of the header and of the row of units; empty if there is none.
    header_lines
        The indices of those two lines.
    data_start
        The index of the first line that may hold data.
    """

    kind: Literal["ecsv", "ipac", "cds", "vizier", "latex", "delimited"]
    delimiter: str = " "
    column_count: int = 0
    names: tuple[str, ...] = ()
    units: tuple[str, ...] = ()
    header_lines: tuple[int, ...] = ()
    data_start: int = 0


def detect_layout(lines: list[str], is_known: NamePredicate) -> Layout:
    """Detect the layout of the table in `lines`; `is_known` tells its header from titles and comments."""
    sample = _sample_lines(lines)
    texts = list(sample.values())
    if texts and texts[0].startswith("# %ECSV"):
        return Layout("ecsv")
    if any(text.startswith("Byte-by-byte Description") for text in texts):
        return Layout("cds")
    if any(text.startswith("#---Details of Columns") for text in texts):
        return Layout("vizier")
    if any(re.match(r"[^%#]*\\begin\{(tabular|deluxetable|longtable)", text) for text in texts):
        return Layout("latex")
    if sum(" & " in text and text.rstrip().endswith("\\\\") for text in texts) > len(texts) / 2:
        return Layout("latex")
    body = [text for text in texts if not text.startswith(("\\", "#"))]
    if body and body[0].startswith("|") and not body[-1].startswith("|"):
        return Layout("ipac")

    candidates = [_try_delimiter(sample, delimiter, is_known) for delimiter in _DELIMITERS]
    # Prefer a delimiter that splits the header as it does the rows; otherwise the one with most numbers.
    for layout, value_count in candidates:
        if value_count and len(layout.names) == layout.column_count > 1:
            return layout
    return max(candidates, key=lambda pair: (pair[1], pair[0].column_count > 1 or pair[0].delimiter == " "))[
        0
    ]


def split_line(line: str, delimiter: str) -> list[str]:
    """Split one line into stripped cells."""
    if delimiter == " ":
        line = _normalize_spaces(line)
        return [word.strip('"') for word in _WORD.findall(line)] if '"' in line else line.split()
    reader = csv.reader([line[:_SAMPLE_LINE_LENGTH]], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def is_comment(line: str) -> bool:
    """Whether `line` is a comment. A spreadsheet's ``#N/A`` or ``#REF!`` is an invalid cell instead."""
    return line.lstrip().startswith(("#", "% ", "```")) and not re.match(r"\s*#(N/A|[A-Z/0]+[!?])", line)


def is_value(cell: str) -> bool:
    """Whether `cell` is a number, an ISO date or a sexagesimal angle."""
    return bool(_VALUE.fullmatch(cell) or _SEXAGESIMAL.fullmatch(cell))


def _normalize_spaces(line: str) -> str:
    """Remove a trailing comment, and join each date to its time of day."""
    if "#" in line:
        line = re.sub(r"\s#\s.*", "", line)
    return re.sub(r"(?<=\d{4}-\d\d-\d\d)\s(?=\d\d:\d\d)", "T", line) if ":" in line else line


def _sample_lines(lines: list[str]) -> dict[int, str]:
    """Return the non-blank lines by index, up to the first `_SAMPLE_ROWS` that are not comments."""
    sample, row_count = {}, 0
    for index, line in enumerate(lines):
        if line.strip(" \t,;"):
            sample[index] = line[:_SAMPLE_LINE_LENGTH]
            row_count += not is_comment(line) and not line.startswith("\\")
            if row_count == _SAMPLE_ROWS:
                break
    return sample


def _count_values(cells: list[str]) -> int:
    """Digits grouped by no-break spaces count as several, or a split at those spaces would score higher."""
    return sum(is_value(part) for cell in cells if cell for part in cell.split("\xa0"))


def _split_header(line: str, delimiter: str, column_count: int) -> list[str]:
    """Split a line of names or units, which may be a comment."""
    line = re.sub(r"^\s*[#%]+ *(columns?: *)?", "", line, flags=re.IGNORECASE)
    if delimiter != " ":
        cells = split_line(line, delimiter) if line else []
        while len(cells) > column_count and not cells[-1]:
            cells.pop()
        return cells
    line = line.strip()
    if "\t" in line and "  " not in line:
        return [cell.strip() for cell in line.split("\t") if cell.strip()]
    words = line.split()
    pattern = (
        re.compile(rf"{_BRACKETED}|\S+") if line.startswith("(") or line[:1] + line[-1:] == "[]" else _NAME
    )
    names = [name.strip('" ') for name in pattern.findall(" ".join(words))]
    return words if len(names) != column_count == len(words) else names


def _try_delimiter(sample: dict[int, str], delimiter: str, is_known: NamePredicate) -> tuple[Layout, int]:
    """Return the best layout of `sample` with one delimiter, and the number of values that it yields."""
    rows = {i: split_line(line, delimiter) for i, line in sample.items() if not is_comment(line)}
    value_counts = {i: _count_values(cells) for i, cells in rows.items()}
    shapes = Counter((len(rows[i]), value_counts[i]) for i in reversed(rows) if value_counts[i])
    if not shapes:  # With no numbers at all, the first line can only be the header.
        index = min(rows, default=0)
        names = tuple(rows.get(index, ()))
        return Layout("delimited", delimiter, len(names), names, (), (index,), index + 1), 0
    column_count, usual_count = shapes.most_common(1)[0][0]
    first_row = min(i for i in rows if len(rows[i]) == column_count and value_counts[i] >= usual_count)
    preamble, total = {i: line for i, line in sample.items() if i < first_row}, sum(value_counts.values())

    header_index, names = _find_header(preamble, delimiter, column_count, is_known)
    if header_index is None:  # A line above the first complete row is a title, unless it resembles a row.
        malformed = (i for i in rows if 2 * value_counts[i] > len(rows[i]) or _count_values(rows[i][:1]))
        return Layout("delimited", delimiter, column_count, data_start=min([first_row, *malformed])), total
    below_header = {i: line for i, line in preamble.items() if i > header_index}
    start, units, unit_lines = _find_unit_row(below_header, delimiter, len(names))
    header_lines = (header_index, *unit_lines)
    return Layout(
        "delimited", delimiter, column_count, names, units, header_lines, start or header_index + 1
    ), total


def _find_header(
    lines: dict[int, str], delimiter: str, column_count: int, is_known: NamePredicate
) -> tuple[int | None, tuple[str, ...]]:
    """Return the index and cells of the plausible header with most known names."""
    header_index, best_score = None, (0, False)
    names: list[str] = []
    for index, line in lines.items():
        cells = _split_header(line, delimiter, column_count)
        if is_comment(line) and len(cells) == 1:
            cells = _split_header(line, " ", column_count)  # A commented header often uses spaces.
        known_count, has_row_length = (
            sum(is_known(cell) for cell in cells if cell),
            len(cells) == column_count,
        )
        if is_comment(line):
            is_keyword = re.match(r"\W*+(?!columns?:)\w++\s*[=:]", line, re.IGNORECASE)
            is_sentence = not {"in", "are", "is"}.isdisjoint(cells)
            is_plausible = not (is_keyword or is_sentence) and (
                (known_count > 0 and has_row_length) or 1 < known_count == len(cells) < column_count
            )
        else:
            is_text = not _count_values(cells) and 2 * sum(map(bool, cells)) > column_count  # not a title
            is_plausible = (
                known_count > 1
                or known_count == len(cells)
                or (has_row_length and (known_count > 0 or is_text))
            )
        if (
            is_plausible
            and (known_count, has_row_length) >= best_score
            and not (names and _is_unit_row(cells))
        ):
            header_index, names, best_score = index, cells, (known_count, has_row_length)
    if header_index is not None and is_comment(lines[header_index]):
        names += [""] * (column_count - len(names))
    return header_index, tuple(names)


def _find_unit_row(
    lines: dict[int, str], delimiter: str, column_count: int
) -> tuple[int, tuple[str, ...], tuple[int, ...]]:
    """Return the index after any leading rule and units (0 if none), the units, and their line's index."""
    start = 0
    units: list[str] = []
    unit_lines: tuple[int, ...] = ()
    rows = [_split_header(line, delimiter, column_count) for line in lines.values()]
    for position, (index, line) in enumerate(lines.items()):
        cells = rows[position]
        precedes_rule = any(map(_is_rule, rows[position + 1 : position + 2])) and not _count_values(cells)
        if _is_rule(cells):
            start = index + 1
        elif is_comment(line):
            cells = _split_header(line, " ", column_count) if len(cells) == 1 else cells
            if len(cells) == column_count and _is_unit_row(cells):
                units, unit_lines = cells, (index,)
        elif precedes_rule or _is_unit_row(cells):
            start, units, unit_lines = index + 1, cells, (index,)
        else:
            break
    return start, tuple(units), unit_lines


def _is_rule(cells: list[str]) -> bool:
    return all(_RULE.fullmatch(word) for cell in cells for word in cell.split())


def _is_unit_row(cells: list[str]) -> bool:
    stated = [cell for cell in cells if is_stated(cell)]
    unit_count = sum(cell[0] in "([" or parse_unit(cell) is not None for cell in stated)
    return not stated or (2 * unit_count > len(stated) and not _count_values(cells))
