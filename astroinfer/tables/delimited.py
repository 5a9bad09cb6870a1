"""Read a delimited text table, in time and memory linear in its size."""

import csv
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched
from typing import Any

import numpy as np

from astroinfer.errors import InputError
from astroinfer.tables.layout import Layout, is_comment, is_value, split_line
from astroinfer.tables.raw_table import TEXT, ColumnHeader, RawTable, format_row_numbers

_VIZIER_TSV_COLUMN = re.compile(r"#Column\t(\S+)\t\S+\t(.*)")
_TOTAL_LABEL = re.compile(r"(grand |sub)?totals?|sum|mean|average|median", re.IGNORECASE)
_NUMBERED_LABEL = re.compile(r"#\d+[A-Za-z]?(?=[,;|\s])")
_DELIMITER_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
_MAX_TOTAL_ROWS = 10
_BLOCK_CELLS = 200_000  # held as Python strings at one time


def read_delimited(source: str, lines: list[str], layout: Layout) -> RawTable:
    """Return the table in `lines`, which have the delimited `layout`. All cells are read as text."""
    preamble = lines[: layout.data_start]
    descriptions = {match[1]: match[2] for line in preamble if (match := _VIZIER_TSV_COLUMN.match(line))}
    names = layout.names or tuple(str(i + 1) for i in range(layout.column_count))
    units = layout.units + ("",) * len(names)
    headers = tuple(
        ColumnHeader(name, unit, descriptions.get(name, "")) for name, unit in zip(names, units, strict=False)
    )
    line_numbers = find_data_lines(lines, layout.data_start)
    if not len(line_numbers):
        raise InputError(
            f"{source} has no rows of data. Check that it is the right file, and was saved whole."
        )
    is_skipped = np.ones(len(lines), dtype=bool)
    is_skipped[line_numbers - 1] = is_skipped[list(layout.header_lines)] = False
    skipped = {index: lines[index] for index in np.flatnonzero(is_skipped).tolist() if lines[index].strip()}
    notes = _describe_skipped_lines(source, skipped, layout)
    if count := _count_total_rows(lines, line_numbers, layout.delimiter):
        notes.append(
            f"{source}: the totals below the table are left out "
            f"({format_row_numbers(line_numbers[-count:])})."
        )
        line_numbers = line_numbers[:-count]
    body = [lines[number - 1] for number in line_numbers.tolist()]
    row_numbers, cell_counts = _index_records(source, body, line_numbers, layout.delimiter, len(names))
    if (is_short := cell_counts < min(len(names), cell_counts.max())).any():
        notes.append(
            f"{source}: some rows are short ({format_row_numbers(row_numbers[is_short])}). "
            "The cells missing are taken to be the last."
        )
    return RawTable(
        source,
        headers,
        partial(_read_values, body, layout.delimiter, len(names)),
        row_numbers,
        has_header=bool(layout.names),
        comments=tuple(skipped.values()),
        delimiter=layout.delimiter,
        notes=tuple(notes),
    )


def find_data_lines(lines: list[str], start: int) -> np.ndarray:
    """Return the numbers, from 1, of the lines from index `start` on that are neither blank nor comments."""
    numbers = [
        number
        for number, line in enumerate(lines[start:], start + 1)
        if line[:1].isdigit() or (line.strip(' \t\xa0,;"') and not is_comment(line))
    ]
    return np.array(numbers, dtype=int)


def quote_numbered_labels(lines: list[str]) -> list[str]:
    """Quote first cells such as ``#1`` in a column of text, so that their rows are not read as comments."""
    indices = [i for i, line in enumerate(lines) if line[:1] == "#" and _NUMBERED_LABEL.match(line)]
    if not indices:
        return lines
    data_lines = find_data_lines(lines, 0).tolist()
    first_cells = [re.split(r"[,;|\s]", lines[number - 1].strip(), maxsplit=1)[0] for number in data_lines]
    if not data_lines or 2 * sum(map(is_value, first_cells)) > len(first_cells[1:]):
        return lines  # The column is numeric, so these rows were commented out.
    lines = list(lines)
    for index in indices:
        if index >= data_lines[0]:
            lines[index] = _NUMBERED_LABEL.sub(r'"\g<0>"', lines[index], count=1)
    return lines


def _count_total_rows(lines: list[str], line_numbers: np.ndarray, delimiter: str) -> int:
    """Count the trailing ``Total`` or ``Mean`` rows of a spreadsheet. A label that other rows use is data."""

    def get_label(number: int) -> str:
        return next(filter(None, split_line(lines[number - 1][:1000], delimiter)), "").rstrip(":")

    count = 0
    while count < min(len(line_numbers) - 1, _MAX_TOTAL_ROWS):
        label = get_label(line_numbers[-1 - count])
        if not _TOTAL_LABEL.fullmatch(label):
            break
        if any(label in lines[n - 1] and get_label(n) == label for n in line_numbers[: -1 - count].tolist()):
            break
        count += 1
    return count


def _describe_skipped_lines(source: str, skipped: dict[int, str], layout: Layout) -> list[str]:
    """Return notes on the skipped lines that might have been meant as data."""
    notes = []
    titles = [
        index + 1
        for index, line in skipped.items()
        if index < layout.data_start
        and not layout.names
        and line.strip(' \t\xa0,;"')
        and not is_comment(line)
    ]
    if titles:
        notes.append(
            f"{source}: the text above the numbers is taken as a title ({format_row_numbers(titles)})."
        )
    commented = [
        index + 1 for index, line in skipped.items() if index >= layout.data_start and re.search(r"\d", line)
    ]
    if commented:
        notes.append(f"{source}: rows marked as comments are left out ({format_row_numbers(commented)}).")
    return notes


def _split_records(body: list[str], delimiter: str) -> Iterator[list[str]]:
    """Yield the cells of each record. A quoted cell may span lines."""
    if delimiter == " ":
        return (split_line(line, " ") for line in body)
    return _create_reader(body, delimiter)


def _create_reader(lines: list[str], delimiter: str) -> Any:
    return csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)


def _index_records(
    source: str, body: list[str], line_numbers: np.ndarray, delimiter: str, column_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first line number and the cell count of each record, and reject malformed records."""
    if delimiter == " ":
        cell_counts = np.array([len(cells) for cells in _split_records(body, " ")])
        is_malformed = cell_counts != column_count
    elif not any('"' in line for line in body) and max(map(len, body)) < csv.field_size_limit():
        cell_counts = np.array([line.count(delimiter) + 1 for line in body])
        is_malformed = cell_counts > column_count
        for index in np.flatnonzero(is_malformed):  # Extra cells are allowed if they are empty.
            is_malformed[index] = bool(
                body[index].split(delimiter, column_count)[-1].strip(f"{delimiter} \t")
            )
    else:
        starts, cell_counts, is_malformed = _index_quoted_records(
            source, body, line_numbers, delimiter, column_count
        )
        line_numbers = line_numbers[starts]
    if is_malformed.any():
        index = is_malformed.argmax()
        remedy = {
            " ": "Put text with spaces in quotes, and -- in an empty cell.",
            ",": "Write numbers with a decimal point, and put text with commas in quotes.",
        }.get(delimiter, "Correct the line, or the header.")
        raise InputError(
            f"{source}, line {line_numbers[index]}: {cell_counts[index]} cells separated by "
            f"{_DELIMITER_NAMES[delimiter]}, but the table has {column_count} columns. {remedy}"
        )
    if column_count * len(cell_counts) > 20 * cell_counts.sum() + _BLOCK_CELLS:
        raise InputError(
            f"{source}: the header has {column_count:,} names, and the rows have far fewer cells. "
            "Correct the header."
        )
    return line_numbers, cell_counts


def _index_quoted_records(
    source: str, body: list[str], line_numbers: np.ndarray, delimiter: str, column_count: int
) -> tuple[list[int], np.ndarray, np.ndarray]:
    """Return each record's index in `body`, its cell count, and whether it has extra non-empty cells."""
    reader = _create_reader([*body, "end"], delimiter)  # An unclosed quotation consumes the extra line.
    starts, cell_counts, is_malformed = [0], [], []
    try:
        for cells in reader:
            starts.append(reader.line_num)
            cell_counts.append(len(cells))
            is_malformed.append(any(cell.strip() for cell in cells[column_count:]))
    except csv.Error:
        raise InputError(
            f"{source}, line {line_numbers[starts[-1]]}: a cell is over the limit of "
            f"{csv.field_size_limit():,} characters. Shorten it, or close its quotation mark."
        ) from None
    if starts[-2] != len(body):
        raise InputError(
            f"{source}, line {line_numbers[starts[-2]]}: a quotation mark is never closed. Close or remove "
            "it."
        )
    return starts[:-2], np.array(cell_counts[:-1]), np.array(is_malformed[:-1])


def _read_values(
    body: list[str], delimiter: str, column_count: int, indices: Sequence[int]
) -> list[np.ndarray]:
    blocks: list[list[np.ndarray]] = [[] for _ in indices]
    for rows in batched(_split_records(body, delimiter), 1 + _BLOCK_CELLS // column_count, strict=False):
        for arrays, index in zip(blocks, indices, strict=True):
            arrays.append(np.array([row[index].strip() if index < len(row) else "" for row in rows], TEXT))
    return [np.concatenate(arrays) for arrays in blocks]
