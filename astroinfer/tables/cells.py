"""Convert cells to numbers and labels, or report the invalid cell."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from astroinfer.tables.raw_table import TEXT, Column

_BLANKS = ("", "-", "--", "---", "...", "…", "\\nodata")
_NULL_WORDS = ("nan", "na", "n/a", "null", "none")
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_COMMA_NUMBER = re.compile(r"[-+−]?\d*,\d+([eE][-+]?\d+)?")
_GROUPED_NUMBER = re.compile(r"[-+−]?[1-9]\d{0,2}([.,'\s]\d{3})+([.,]\d+)?")
_AMBIGUOUS_NUMBER = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")  # the mark may separate thousands
_FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF0B, 0xFF1A)}
_LONG_LABEL = 200  # characters
_MAX_LABEL_CHARACTERS = 20_000_000  # rows times the longest label, for labels above _LONG_LABEL


def is_numeric(values: np.ndarray) -> bool:
    """Whether `values` has a numeric dtype."""
    return values.dtype.kind in "bfiu"


def resembles_number(cell: str) -> bool:
    """Whether the text `cell` is a number, with any decimal mark or thousands separators."""
    return any(
        pattern.fullmatch(cell.replace("−", "-")) for pattern in (_NUMBER, _COMMA_NUMBER, _GROUPED_NUMBER)
    )


def to_text(values: np.ndarray) -> np.ndarray:
    """Convert `values` to stripped text, empty where masked."""
    if values.dtype.kind == "T" and not np.ma.isMaskedArray(values):
        return values
    text = np.strings.strip(np.asarray(np.ma.getdata(values)).astype(TEXT))
    text[np.ma.getmaskarray(values)] = ""
    return text


def find_blanks(values: np.ndarray, include_nan: bool, missing_values: tuple[float, ...] = ()) -> np.ndarray:
    """Return the mask of cells that are blank or in `missing_values`; with `include_nan`, also NaN or NA."""
    if is_numeric(values):
        numbers = np.ma.getdata(values)
        is_missing = np.isin(
            numbers, np.array(missing_values, numbers.dtype if numbers.dtype.kind == "f" else float)
        )
        return np.ma.getmaskarray(values) | (include_nan & np.isnan(numbers)) | is_missing
    spellings = _BLANKS + _NULL_WORDS * include_nan
    is_blank = np.zeros(len(values), dtype=bool)
    (short,) = np.nonzero(np.strings.str_len(values) <= max(map(len, spellings)))
    is_blank[short] = [cell.lower() in spellings for cell in values[short].tolist()]
    if missing_values:
        is_blank[~is_blank] = np.isin(_parse_leniently(values[~is_blank]), missing_values)
    return is_blank


def has_decimal_commas(columns: Iterable[Column], delimiter: str) -> bool:
    """Whether the cells show that commas are decimal marks, which ``1,234`` alone does not."""
    return any(
        _COMMA_NUMBER.fullmatch(cell) and (delimiter == ";" or not _AMBIGUOUS_NUMBER.fullmatch(cell))
        for column in columns
        if not is_numeric(column.values)
        for cell in column.values[np.strings.find(column.values, ",") >= 0].tolist()
    )


def parse_numbers(
    column: Column, used: np.ndarray, decimal_commas: bool, tolerant: bool = False
) -> np.ndarray:
    """Parse the cells marked in `used` as finite float64 numbers; the other elements are NaN.

    Parameters
    ----------
    decimal_commas
        Whether the file's decimal mark is a comma.
    tolerant
        Whether an infinite or NaN cell gives NaN, and not a `CellError`.
    """
    values = np.full(len(used), np.nan)
    if is_numeric(column.values):
        values[used] = np.ma.getdata(column.values)[used]
    else:
        values = _parse_text(column, np.where(used, column.values, "nan"), decimal_commas)
    if tolerant:
        return np.where(np.isfinite(values), values, np.nan)
    column.reject_cells(
        used & ~np.isfinite(values), "{} is not a finite number. Correct it, or remove the row."
    )
    return values


def parse_labels(column: Column) -> np.ndarray:
    """Return the cells as a fixed-width string array, with accents and spaces in one Unicode form."""
    text = to_text(column.values)
    lengths = np.strings.str_len(text)
    if lengths.max(initial=0) * len(text) > _MAX_LABEL_CHARACTERS:
        column.reject_cells(
            lengths > _LONG_LABEL,
            f"{{}} starts a label of over {_LONG_LABEL} characters, the limit for a table of this length. "
            "Shorten it, or check the quotation marks.",
        )
    return np.array([cell if cell.isascii() else _normalize_label(cell) for cell in text.tolist()], dtype=str)


def _normalize_label(label: str) -> str:
    return unicodedata.normalize("NFC", re.sub("[\xa0\u2007\u2009\u202f]", " ", label))


def _parse_leniently(text: np.ndarray) -> np.ndarray:
    """Parse cells with either decimal mark; NaN where a cell is not a number."""
    with suppress(ValueError):
        return text.astype(float)
    cells = (cell.replace(",", ".").replace("−", "-") for cell in text.tolist())
    return np.array([float(cell) if _NUMBER.fullmatch(cell) else np.nan for cell in cells])


def _parse_text(column: Column, text: np.ndarray, decimal_commas: bool) -> np.ndarray:
    # Python's float() would read 1_0 as ten.
    if not decimal_commas and not (np.strings.find(text, "_") >= 0).any():
        with suppress(ValueError):
            return text.astype(float)
    cells = text.tolist()
    if (ungrouped := _remove_thousands_separators(cells, decimal_commas)) is not None:
        cells, decimal_commas = ungrouped, False
    if decimal_commas:
        is_ambiguous = np.array(["." in cell and bool(_AMBIGUOUS_NUMBER.fullmatch(cell)) for cell in cells])
        # A cell such as 1.25 shows that the column's points are decimal marks, unless it also has commas.
        if any("," in cell for cell in cells) or is_ambiguous.sum() == sum("." in cell for cell in cells):
            column.reject_cells(
                is_ambiguous,
                "{} is ambiguous among decimal commas: its point may separate thousands. Use one decimal "
                "mark.",
            )
    joined = "\0".join(cell.replace("\0", "") for cell in cells).replace("−", "-")
    joined = joined.replace(",", "." if decimal_commas else ",").translate(_FULL_WIDTH_TO_ASCII)
    normalized = re.sub(r"(?<=[\d.])[dD](?=[-+]?\d)", "e", joined).split("\0")  # Fortran exponents
    is_invalid = np.array([not (cell.isascii() and _NUMBER.fullmatch(cell)) for cell in normalized])
    if is_invalid.any() and _GROUPED_NUMBER.fullmatch(cells[is_invalid.argmax()]):
        column.reject_cells(
            is_invalid,
            "{} has, or may have, a separator of thousands. Write it with none, and a decimal point.",
        )
    column.reject_cells(is_invalid, "{} is not a number. Correct it, or remove the row.")
    return np.array([float(cell) for cell in normalized])


def _remove_thousands_separators(cells: list[str], decimal_commas: bool) -> list[str] | None:
    """Return the cells without separators, if a cell such as ``1,234.5`` identifies the two marks."""
    joined = "\0".join(cells)
    if not (match := re.search(r"\d([.,'\s])\d{3}[.,'\s]\d|\d(['\s])\d{3}", joined)):
        return None
    separator = match[1] or match[2]
    point = {",": ".", ".": ","}.get(separator, "," if decimal_commas or "." not in joined else ".")
    pattern = re.compile(rf"[-+−]?[1-9]\d{{0,2}}({re.escape(separator)}\d{{3}})+({re.escape(point)}\d*)?")
    if not all(pattern.fullmatch(cell) for cell in cells if separator in cell):
        return None
    return [cell.replace(separator, "").replace(point, ".") for cell in cells]
