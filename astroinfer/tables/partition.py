"""Partition one table: by the labels of a column, or into chunks of rows."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from astroinfer.errors import InputError, create_unknown_name_error
from astroinfer.tables import binary
from astroinfer.tables.cells import parse_labels
from astroinfer.tables.delimited import quote_numbered_labels
from astroinfer.tables.layout import detect_layout, is_comment
from astroinfer.tables.load import (
    FITS_SIGNATURE,
    PARQUET_SIGNATURE,
    decode_text,
    is_path,
    load_table,
    open_input,
)
from astroinfer.tables.matching import find_column
from astroinfer.tables.raw_table import NamePredicate, RawTable
from astroinfer.tables.roles import Role
from astroinfer.tables.text import read_text

_HEAD_LINES = 5000  # within which the header of a streamed table must end


def group_rows(table: RawTable, column_name: str) -> Iterator[tuple[str, RawTable]]:
    """Yield each label of the column `column_name` with its rows, in order of first appearance."""
    index = find_column(table, column_name, Role("by", kind="label"))
    if index is None:
        raise InputError(f"{table.source}: {create_unknown_name_error('column', column_name, table.names)}")
    table = table.cache_columns()
    (column,) = table.read_columns([index])
    labels = parse_labels(column)
    column.reject_cells(
        labels == "", "the cell is blank, so its row belongs to no item. Fill it in, or remove the row."
    )
    names, first_rows, group_indices = np.unique(labels, return_index=True, return_inverse=True)
    spellings: dict[str, str] = {}
    for name in names.tolist():
        if (other := spellings.setdefault("".join(name.split()).casefold(), name)) != name:
            raise InputError(
                f"{column.location}: '{other}' and '{name}' differ only in case or spaces. "
                "Spell them alike if they are one item, and less alike if they are two."
            )
    rows = np.split(np.argsort(group_indices, kind="stable"), np.bincount(group_indices).cumsum()[:-1])
    return ((str(names[i]), table.select_rows(rows[i])) for i in np.argsort(first_rows))


def read_chunks(
    path_or_table: Any, source: str, is_known: NamePredicate, row_count: int
) -> Iterator[RawTable]:
    """Yield tables of about `row_count` rows. Parquet, FITS, ECSV and delimited text are never read whole."""
    if is_path(path_or_table):
        with open_input(path_or_table, source) as stream:
            signature = stream.peek(16)
            if signature.startswith(PARQUET_SIGNATURE):
                yield from _number_rows(binary.stream_parquet(stream, source, row_count))
                return
            if signature.startswith(FITS_SIGNATURE) and isinstance(stream, io.BufferedReader):
                yield from _number_rows(binary.stream_fits(path_or_table, source, row_count))
                return
            is_binary = signature.startswith((FITS_SIGNATURE, b"ARROW1", b"PK\x03\x04"))
            head = [] if is_binary else list(islice(stream, _HEAD_LINES))
            if (header_length := _count_header_lines(head, source, is_known)) is not None:
                rows = chain(head[header_length:], stream)
                yield from _stream_text(head[:header_length], rows, source, is_known, row_count)
                return
    table = load_table(path_or_table, source, is_known).cache_columns()
    yield from (
        table.select_rows(slice(start, start + row_count)) for start in range(0, len(table), row_count)
    )


def _shift_row_numbers(table: RawTable, offset: int) -> RawTable:
    return replace(table, row_numbers=table.row_numbers + offset).cache_columns()


def _number_rows(chunks: Iterator[RawTable]) -> Iterator[RawTable]:
    offset = 0
    for chunk in chunks:
        yield _shift_row_numbers(chunk, offset)
        offset += len(chunk)


def _count_header_lines(head: Sequence[bytes], source: str, is_known: NamePredicate) -> int | None:
    """Count the lines above the rows; None for a short file, or a layout that must be read whole."""
    if len(head) < _HEAD_LINES or head[0].lstrip().startswith((b"<", b"{", b"[")):
        return None
    lines = quote_numbered_labels(decode_text(b"".join(head), source).replace("\r", "").split("\n"))
    layout = detect_layout(lines, is_known)
    if layout.kind == "ecsv":
        return next((index + 1 for index, line in enumerate(lines) if not is_comment(line)), None)
    return layout.data_start if layout.kind == "delimited" else None


def _stream_text(
    header_lines: Sequence[bytes],
    lines: Iterator[bytes],
    source: str,
    is_known: NamePredicate,
    row_count: int,
) -> Iterator[RawTable]:
    header, offset = decode_text(b"".join(header_lines), source), 0
    while rows := list(islice(lines, row_count)):
        is_in_quotes = sum(row.count(b'"') for row in rows) % 2
        while is_in_quotes and len(rows) < 2 * row_count and (row := next(lines, b"")):
            rows.append(row)
            is_in_quotes ^= row.count(b'"') % 2
        text = header + decode_text(b"".join(rows), source, len(header_lines) + offset)
        body = quote_numbered_labels(text.split("\n"))[len(header_lines) :]
        if any(line.strip(" \t,;\r") and not is_comment(line) for line in body):
            yield _shift_row_numbers(read_text(source, text, is_known), offset)
        offset += len(rows)
