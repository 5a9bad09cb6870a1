"""Read the table of a LaTeX ``tabular`` or ``longtable``, or an AASTeX ``deluxetable``."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from astroinfer.errors import InputError
from astroinfer.tables.layout import is_value
from astroinfer.tables.raw_table import TEXT, ColumnHeader, RawTable
from astroinfer.tables.units import is_stated, strip_latex

_ARGUMENT = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]{0,999}\}){0,999}+\}){0,999}+\}"  # nested to depth three
_BEGIN = re.compile(
    rf"\\begin\{{(?:tabular|deluxetable|longtable)[*x]?\}}(?:\s*+(?:\[\w*\]|{_ARGUMENT})){{1,3}}"
)
_END = re.compile(r"\\enddata|\\end\{(?:tabular|deluxetable|longtable)")
_ROW_END = re.compile(r"\\\\\*?(?:\[[^\]]{0,20}\])?|\\tabularnewline|\\startdata")
_CAPTION = re.compile(rf"\\(?:caption|tablecaption|tablecomments|tablefoot)\s*+({_ARGUMENT})")
_SECTION = re.compile(rf"\\(?:cutinhead|sidehead)\s*+({_ARGUMENT})")
_FORMATTING = re.compile(
    r"\\(?:hline|(?:top|mid|bottom)rule|tableline|tablehead|centering|end(?:first)?head|end(?:last)?foot|"
    rf"(?:cline|cmidrule(?:\(\w*\))?|noalign|tablewidth|tabletypesize|tablecolumns|tablenum|label){_ARGUMENT})"
)
_MULTICOLUMN = re.compile(rf"\\multicolumn\{{(\d\d?)\}}{_ARGUMENT}")
_BLANKS = ("nodata", "ldots", "dots", "cdots")


def read_latex(source: str, lines: list[str]) -> RawTable:
    r"""Return the table in `lines`.

    A column of ``value \pm error`` becomes two. Section headings between rows become a column ``section``.
    """
    lines = [re.sub(r"(?<!\\)%.*", "", line) for line in lines]
    text = "\n".join(lines)
    begins = list(_BEGIN.finditer(text))
    if len(begins) > 1:
        raise InputError(f"{source} holds {len(begins)} LaTeX tables. Give a file that holds one.")
    start = begins[0].end() if begins else 0
    stop = match.start() if (match := _END.search(text, start)) else len(text)
    line_starts = [0, *accumulate(len(line) + 1 for line in lines)]

    header_rows, rows, sections, row_numbers, section = [], [], [], [], ""
    for offset, row_text in _split_rows(text, start, stop):
        if match := _SECTION.search(row_text):
            section = strip_latex(match[1])
        cells = _split_cells(_FORMATTING.sub("", _CAPTION.sub("", _SECTION.sub("", row_text))))
        if not any(cells) or cells in header_rows:
            continue
        if sum(map(bool, cells)) == 1 and "\\multicolumn" in row_text:
            section = next(filter(None, cells))
        elif rows or _has_data(cells):
            rows.append(cells)
            sections.append(section)
            row_numbers.append(bisect_right(line_starts, offset + len(row_text.rstrip()) - 1))
        elif len(header_rows) < 5:
            header_rows.append(cells)
    if not rows:
        raise InputError(f"{source} has no rows of data in its LaTeX table. Check that it is the right file.")
    column_count = len(header_rows[0] if header_rows else rows[0])
    for cells, number in zip(rows, row_numbers, strict=True):
        if len(cells) != column_count:
            raise InputError(
                f"{source}, line {number}: {len(cells)} cells separated by &, but the table has "
                f"{column_count} columns. Correct the line, or the header."
            )
    headers, columns = _build_columns(header_rows, rows)
    if len(set(sections)) > 1:
        headers.append(ColumnHeader("section"))
        columns.append(np.array(sections, TEXT))
    return RawTable(
        source,
        tuple(headers),
        lambda indices: [columns[index] for index in indices],
        np.array(row_numbers),
        has_header=bool(header_rows),
        comments=tuple(strip_latex(caption) for caption in _CAPTION.findall(text)),
    )


def _split_rows(text: str, start: int, stop: int) -> Iterator[tuple[int, str]]:
    """Yield the offset and the text of each row between `start` and `stop`."""
    for match in _ROW_END.finditer(text, start, stop):
        yield start, text[start : match.start()]
        start = match.end()
    yield start, text[start:stop]


def _split_cells(row_text: str) -> list[str]:
    """Split a row into plain-text cells, with a multicolumn followed by empty ones."""
    cells = []
    for cell in re.split(r"(?<!\\)&", row_text):
        span = int(match[1]) if (match := _MULTICOLUMN.search(cell)) else 1
        cell = re.sub(r"\$\^(\{[a-z*,]{1,5}\}|[a-z*])\$", "", _MULTICOLUMN.sub("", cell))  # footnote marks
        cell = " ".join(strip_latex(cell.replace("\\pm", "±")).split())
        cell = re.sub(r"^(?:--|[-−]) ?(?=[\d.])", "-", cell)
        cells += ["" if cell in _BLANKS else cell] + [""] * (span - 1)
    return cells


def _has_data(cells: list[str]) -> bool:
    """Whether a row has a number other than a time offset such as -2450000, which belongs to the header."""
    values = (cell.partition("±")[0].strip() for cell in cells)
    return any(
        is_value(value) and not re.fullmatch(r"[-+]2,?4\d\d,?\d{3}(\.[05])?", value) for value in values
    )


def _build_columns(
    header_rows: list[list[str]], rows: list[list[str]]
) -> tuple[list[ColumnHeader], list[np.ndarray]]:
    """Return the headers and the cells by column. The first header row has names, and the others units."""
    headers, columns = [], []
    for index, cells in enumerate(zip(*rows, strict=True)):
        name, *annotations = [row[index] if index < len(row) else "" for row in header_rows] or [
            str(index + 1)
        ]
        annotations = [
            text for text in annotations if is_stated(text) and not re.fullmatch(r"\(\d\d?\)", text)
        ]
        name, unit = name.partition("±")[0].strip() or name.lstrip("± "), " ".join(annotations)
        headers.append(ColumnHeader(name, unit))
        columns.append(np.array([cell.partition("±")[0].strip() for cell in cells], TEXT))
        if any("±" in cell for cell in cells):
            headers.append(ColumnHeader(f"e_{name}", unit))
            columns.append(np.array([cell.partition("±")[2].strip() for cell in cells], TEXT))
    return headers, columns
