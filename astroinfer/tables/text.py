"""Read a text table with the reader of its layout."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from astroinfer.errors import InputError
from astroinfer.tables.delimited import find_data_lines, quote_numbered_labels, read_delimited
from astroinfer.tables.latex import read_latex
from astroinfer.tables.layout import detect_layout
from astroinfer.tables.memory import wrap_table
from astroinfer.tables.raw_table import NamePredicate, RawTable

_KEYWORD = re.compile(r"[#\\%]?[ \t]*+(\w[\w ]*+)\t*[=:](.*)")
_VIZIER_COLUMN = re.compile(r"\s++(\S++)\s++(?:\((.{0,80}?)\)\s+)?\([A-Za-z]\d*(?:\.\d+)?\)\s*(.*)")
_SEXAGESIMAL_PARTS = {"RA": ("RAh", "RAm", "RAs"), "DE": ("DE-", "DEd", "DEm", "DEs")}


def read_text(source: str, text: str, is_known: NamePredicate) -> RawTable:
    """Return the table in `text`, which messages call `source`. `is_known` identifies its header."""
    lines = text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "").split("\n")
    lines = quote_numbered_labels(lines)
    layout = detect_layout(lines, is_known)
    if layout.kind == "latex":
        return read_latex(source, lines)
    if layout.kind == "delimited":
        table = read_delimited(source, lines, layout)
        preamble = lines[: layout.data_start]
    else:
        try:
            astropy_table, row_numbers = (
                _read_vizier(lines) if layout.kind == "vizier" else _read_astropy(lines, layout.kind)
            )
        except Exception as error:  # astropy's parsers raise many exception types for a damaged file
            reason = str(error).partition("\n")[0]
            raise InputError(
                f"{source} looks like a table in the {layout.kind.upper()} layout, but cannot be read: "
                f"{reason}. Correct it, or save it as CSV."
            ) from error
        _join_sexagesimal_parts(astropy_table)
        table = wrap_table(source, astropy_table, row_numbers)
        preamble = lines[: row_numbers[0] - 1] if len(row_numbers) else []
        if layout.kind == "ipac":
            table = replace(table, comments=tuple(line for line in preamble if not line.startswith("|")))
    keywords = {
        match[1].strip().lower().replace(" ", "_"): match[2].strip().rstrip(" \t,;").strip("'\"")
        for line in preamble
        if (match := _KEYWORD.fullmatch(line))
    }
    # Where each column has a description, the free text may describe columns that are not read.
    if layout.kind != "ecsv" and any(header.description for header in table.headers):
        table = replace(table, comments=())
    return replace(table, keywords=keywords | table.keywords)


def _get_text_outputter() -> type:
    """Return an astropy outputter that keeps cells as text, so that labels keep their spelling."""
    from astropy.io import ascii

    class TextOutputter(ascii.TableOutputter):
        def _convert_vals(self, cols: list[Any]) -> None:
            for column in cols:
                column.data = np.array(column.str_vals, dtype=object)

    return TextOutputter


def _read_astropy(lines: list[str], kind: str) -> tuple[Any, np.ndarray]:
    """Read a format whose header astropy parses; return the table and each row's line number."""
    from astropy.io import ascii

    # Astropy rebuilds masks, times and coordinates from typed columns.
    is_serialized = kind == "ecsv" and any(
        "__serialized_columns__" in line for line in lines if line[:1] == "#"
    )
    options = {} if is_serialized else {"outputter_cls": _get_text_outputter()}
    content = [line for line in lines if line.strip() and (kind == "ecsv" or not line.startswith("#"))]
    table = ascii.read(content, format=kind, guess=False, fast_reader=False, **options)
    line_numbers = find_data_lines(lines, 0)
    if len(line_numbers) < len(table):
        raise ValueError("some rows have no values")
    return table, line_numbers[len(line_numbers) - len(table) :]


def _read_vizier(lines: list[str]) -> tuple[Any, np.ndarray]:
    """Read VizieR's plain text: a list of the columns, their names between two rules, then the rows."""
    from astropy.io import ascii

    rules = [i for i, line in enumerate(lines) if re.fullmatch(r"-++( -++)+ *", line)]
    list_starts = [i for i, line in enumerate(lines) if line.startswith("#---Details of Columns")]
    if len(list_starts) > 1:
        raise ValueError(f"it holds {len(list_starts)} tables, and a file should hold one")
    details = [match for line in lines[list_starts[0] : rules[0]] if (match := _VIZIER_COLUMN.match(line))]
    line_numbers = find_data_lines(lines[: rules[2]] if len(rules) > 2 else lines, rules[1] + 1)
    table = ascii.read(
        [lines[number - 1] for number in line_numbers],
        format="fixed_width_no_header",
        guess=False,
        col_starts=[dashes.start() for dashes in re.finditer("-+", lines[rules[1]])],
        names=[detail[1] for detail in details],
        outputter_cls=_get_text_outputter(),
    )
    for column, detail in zip(table.itercols(), details, strict=True):
        column.meta["unit"], column.description = detail[2] or "", detail[3]
    return table, line_numbers


def _join_sexagesimal_parts(table: Any) -> None:
    """Add the columns RA and DE to a CDS table that splits its positions into RAh, RAm, RAs and so on."""
    for name, parts in _SEXAGESIMAL_PARTS.items():
        if set(parts) <= set(table.colnames) and {name, f"{name}deg"}.isdisjoint(table.colnames):
            rows = zip(*(np.ma.filled(table[part].data, "").tolist() for part in parts), strict=True)
            cells = [
                "".join(map(str, row[:-3])) + ":".join(map(str, row[-3:])) if row[-3] != "" else ""
                for row in rows
            ]
            table[name] = np.array(cells, dtype=object)
