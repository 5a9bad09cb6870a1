"""Writing a table in the format that its file's suffix specifies."""

import io
import warnings
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from astroinfer.errors import InputError

_FORMATS = {
    ".csv": "ascii.csv",
    ".tsv": "ascii.tab",
    ".ecsv": "ascii.ecsv",
    ".fits": "fits",
    ".vot": "votable",
    ".parquet": "parquet",
}
_CONTROL_ESCAPES = {code: ascii(chr(code))[1:-1] for code in (*range(32), 127)}
_MAX_FITS_NAME = 68  # characters in one header card's value


def check_table_suffix(path: Path) -> None:
    """Raise `InputError` unless `write_table` supports the suffix of `path`."""
    if Path(path).suffix.lower() not in _FORMATS:
        raise InputError(f"{path}: the suffix names no table format. End it in one of {', '.join(_FORMATS)}.")


def write_table(
    columns: Mapping[str, np.ndarray],
    path: Path,
    units: Mapping[str, str] | None = None,
    format_from: Path | None = None,
) -> None:
    """Write a table to `path`, replacing any existing file.

    Parameters
    ----------
    columns
        Arrays of shape (rows,), by name.
    path
        The file to write.
    units
        Units by column. CSV and TSV cannot store them.
    format_from
        The path whose suffix sets the format, if `path` is a temporary name.
    """
    write_blocks(iter([columns]), path, units or {}, format_from)


def write_blocks(
    blocks: Iterator[Mapping[str, np.ndarray]], path: Path, units: Mapping[str, str], format_from: Path | None
) -> None:
    """Write blocks of rows as one table; see `write_table`. Only FITS and VOTable hold them all in memory."""
    from astropy.utils.exceptions import AstropyWarning

    check_table_suffix(format_from or path)
    suffix = Path(format_from or path).suffix.lower()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AstropyWarning)  # Names such as k[0] are legal, though discouraged.
        if suffix == ".parquet":
            _write_parquet(blocks, path, units)
        elif suffix in (".fits", ".vot"):
            all_blocks = list(blocks)
            columns = {name: np.concatenate([block[name] for block in all_blocks]) for name in all_blocks[0]}
            table = _build_table(columns if len(all_blocks) > 1 else all_blocks[0], units, suffix)
            if suffix == ".fits":
                _write_fits(table, path)
            else:
                table.write(str(path), format="votable", overwrite=True)
        else:
            _write_text((_build_table(block, units, suffix) for block in blocks), path, suffix)


def escape_control_characters(text: str) -> str:
    """Return `text` with each control character as a Python escape, such as ``\\n``."""
    return text.translate(_CONTROL_ESCAPES)


def _build_table(columns: Mapping[str, np.ndarray], units: Mapping[str, str], suffix: str) -> Any:
    """Return an astropy Table whose names and text are escaped for the format of `suffix`."""
    from astropy import units as u
    from astropy.table import Table

    table = Table()
    for name, column in columns.items():
        values = np.asanyarray(column)
        safe_name = str(_escape_text(np.array([name]), suffix)[0])
        _check_column_name(name, safe_name, suffix)
        table[safe_name] = _escape_text(values.astype(str), suffix) if values.dtype.kind in "OUT" else values
        if unit := units.get(name):
            table[safe_name].unit = u.Unit(unit, parse_strict="silent")  # ty: ignore[unknown-argument]
    return table


def _check_column_name(name: str, safe_name: str, suffix: str) -> None:
    if suffix in (".fits", ".vot", ".ecsv") and escape_control_characters(name) != name:
        raise InputError(
            f"The column {name!r} has a line break or another control character, which {suffix} cannot hold "
            "in a name. Write .parquet or .csv, or correct the label in the data."
        )
    if suffix == ".fits" and len(safe_name.replace("'", "''")) > _MAX_FITS_NAME:
        raise InputError(
            f"The column {name[:80]!r} has a name longer than FITS's {_MAX_FITS_NAME} characters. Write "
            ".parquet, .ecsv or .csv."
        )


def _write_text(tables: Iterator[Any], path: Path, suffix: str) -> None:
    # The C writer takes only ASCII, and astropy would open the file in the locale's encoding.
    with open(path, "w", encoding="utf-8", newline="") as file:
        for i, table in enumerate(tables):
            use_fast_writer = all(name.isascii() and table[name].dtype.kind != "U" for name in table.colnames)
            header, text = io.StringIO(newline=""), io.StringIO(newline="")
            for rows, stream in ((table[:0], header), (table, text))[not i :]:
                rows.write(stream, format=_FORMATS[suffix], fast_writer=use_fast_writer and suffix != ".ecsv")
            file.write(text.getvalue().removeprefix(header.getvalue()))


def _write_parquet(blocks: Iterator[Mapping[str, np.ndarray]], path: Path, units: Mapping[str, str]) -> None:
    """Write Parquet, with units and string lengths in the metadata that astropy reads."""
    import pyarrow
    import pyarrow.parquet
    from astropy.table import meta

    first_block, string_lengths = next(blocks), dict[str, int]()
    schema = pyarrow.table(dict(first_block)).schema
    header = meta.get_yaml_from_table(
        _build_table({name: column[:0] for name, column in first_block.items()}, units, "")
    )
    with pyarrow.parquet.ParquetWriter(path, schema, store_schema=False) as writer:
        for block in chain([first_block], blocks):
            writer.write_table(pyarrow.table(dict(block)).cast(schema))
            for name in (name for name, column in block.items() if column.dtype.kind == "U"):
                string_lengths[name] = max(string_lengths.get(name, 1), block[name].itemsize // 4)
        length_metadata = {f"table::len::{name}": str(size) for name, size in string_lengths.items()}
        writer.add_key_value_metadata(length_metadata | {"table_meta_yaml": "\n".join(header)})


def _write_fits(table: Any, path: Path) -> None:
    """Write FITS. Units outside the FITS standard, which astropy rejects, are written as plain names."""
    from astropy.io import fits

    if len(table.columns) > 999:
        raise InputError(f"FITS holds 999 columns, and this table has {len(table.columns):,}. Use Parquet.")
    nonstandard_units = {}
    for name, column in table.columns.items():
        try:
            if column.unit is not None:
                column.unit.to_string("fits")
        except ValueError:
            nonstandard_units[name], column.unit = str(column.unit), None
    hdu = fits.table_to_hdu(table)
    for name, unit in nonstandard_units.items():
        hdu.columns[name].unit = unit
    hdu.writeto(path, overwrite=True)


def _escape_text(text: np.ndarray, suffix: str) -> np.ndarray:
    """Escape `text` for a format: spreadsheet formulas in CSV and TSV, and non-ASCII characters in FITS."""
    if suffix in (".csv", ".tsv"):
        is_formula = np.isin(np.strings.lstrip(text).astype("U1"), ("=", "+", "-", "@"))
        return np.where(is_formula, np.strings.add("'", text), text)
    if suffix == ".fits":
        text = np.array([escape_control_characters(cell) for cell in text.tolist()], dtype=str)
        return np.strings.encode(text, "ascii", "backslashreplace").astype(str)
    return text
