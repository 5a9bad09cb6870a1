"""Read FITS, VOTable, Parquet, Feather and Excel files through their libraries."""

import csv
import io
import os
import warnings
import zipfile
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date, time
from typing import Any

from astroinfer.errors import InputError
from astroinfer.tables.limits import check_byte_count, check_row_count
from astroinfer.tables.memory import wrap_table
from astroinfer.tables.raw_table import NamePredicate, RawTable
from astroinfer.tables.text import read_text


def read_fits(source: str, content: bytes) -> RawTable:
    """Return the only table in the FITS file `content`."""
    from astropy.io import fits

    with _report_damage(source, "FITS"), fits.open(io.BytesIO(content)) as hdus:
        table = _decode_fits(source, hdus[_find_table_hdu(source, hdus)])
        instrument = hdus[0].header.get("INSTRUME")  # the standard puts it in the primary header
        return (
            replace(table, keywords={"instrume": str(instrument)} | table.keywords) if instrument else table
        )


def stream_fits(path: str | os.PathLike[str], source: str, row_count: int) -> Iterator[RawTable]:
    """Yield the only table of a FITS file in chunks of `row_count` rows."""
    from astropy.io import fits

    with _report_damage(source, "FITS"), fits.open(os.path.expanduser(path)) as hdus:
        index = _find_table_hdu(source, hdus)
        total = hdus[index].header["NAXIS2"]
    for start in range(0, total, row_count):
        # A new memory map for each chunk releases the pages that were read before.
        with _report_damage(source, "FITS"), fits.open(os.path.expanduser(path), memmap=True) as hdus:
            hdu = hdus[index]
            chunk = _decode_fits(source, type(hdu)(hdu.data[start : start + row_count].copy(), hdu.header))
        yield chunk


def read_votable(source: str, content: bytes) -> RawTable:
    """Return the only table in the VOTable file `content`."""
    from astropy.table import Table

    with _report_damage(source, "VOTable"):
        return wrap_table(source, Table.read(io.BytesIO(content), format="votable", use_names_over_ids=True))


def read_parquet(source: str, content: bytes) -> RawTable:
    """Return the table in the Parquet file `content`."""
    import pyarrow.parquet

    with _report_damage(source, "Parquet"):
        file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
        check_row_count(source, file.metadata.num_rows)
        return _decode_arrow(source, file.read(), file.metadata.metadata)


def stream_parquet(stream: Any, source: str, row_count: int) -> Iterator[RawTable]:
    """Yield the table of an open Parquet file in chunks of `row_count` rows."""
    import pyarrow.parquet

    with _report_damage(source, "Parquet"):
        file = pyarrow.parquet.ParquetFile(stream)
        for batch in file.iter_batches(row_count):
            yield _decode_arrow(source, pyarrow.table(batch), file.metadata.metadata)


def read_feather(source: str, content: bytes) -> RawTable:
    """Return the table in the Feather (Arrow IPC) file `content`."""
    import pyarrow.ipc

    with _report_damage(source, "Feather"):
        table = pyarrow.ipc.open_file(content).read_all()
        return _decode_arrow(source, table, table.schema.metadata)


def read_workbook(source: str, content: bytes, is_known: NamePredicate) -> RawTable:
    """Return the table in an Excel workbook: its only worksheet, or the only one with known column names."""
    import openpyxl

    with _report_damage(source, "an Excel workbook", "Save the table as CSV or .xlsx."):
        check_byte_count(
            source, sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(content)).filelist)
        )
        with warnings.catch_warnings(action="ignore"):  # They concern styles and extensions.
            workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            texts = {
                worksheet.title: _worksheet_to_csv(source, worksheet) for worksheet in workbook.worksheets
            }
    texts = {title: text for title, text in texts.items() if text.strip(",\r\n")}
    if len(texts) > 1:
        titles = [title for title, text in texts.items() if _has_known_columns(text, is_known)]
        if len(titles) != 1:
            raise InputError(
                f"{source} has {len(titles or texts)} worksheets with tables ({', '.join(titles or texts)}). "
                "Save each one that is needed as a file of its own."
            )
        texts = {titles[0]: texts[titles[0]]}
    return replace(read_text(source, "".join(texts.values()), is_known), row_label="row")


@contextmanager
def _report_damage(
    source: str, format_name: str, remedy: str = "Give a whole file that holds one table."
) -> Generator[None]:
    """Convert the many exception types that these libraries raise for a damaged file to `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = "it holds several tables" if "multiple tables" in str(error).lower() else str(error)
        raise InputError(
            f"{source} cannot be read as {format_name}: {reason.strip().partition('\n')[0]}. {remedy}"
        ) from error


def _find_table_hdu(source: str, hdus: Any) -> int:
    from astropy.io import fits

    indices = [index for index, hdu in enumerate(hdus) if isinstance(hdu, fits.BinTableHDU | fits.TableHDU)]
    if len(indices) != 1:
        raise InputError(
            f"{source} cannot be read as FITS: it holds {len(indices)} tables. Give a whole file that holds "
            "one."
        )
    return indices[0]


def _decode_fits(source: str, hdu: Any) -> RawTable:
    from astropy.table import Table

    # Astropy writes a Time as two doubles. With astropy_native it would also reinterpret any column TIME.
    has_time = "JDREF" in hdu.header and any(str(column.format) == "2D" for column in hdu.columns)
    return wrap_table(source, Table.read(hdu, unit_parse_strict="silent", astropy_native=has_time))


def _decode_arrow(source: str, table: Any, metadata: dict[bytes, bytes] | None) -> RawTable:
    """Wrap an Arrow table. Units are those of each field, or of the header that astropy writes."""
    import pyarrow.parquet
    from astropy.table import MaskedColumn, Table, meta

    header_text = (metadata or {}).get(b"table_meta_yaml", b"").decode()
    if "__serialized_columns__" in header_text:  # masks, times and coordinates, which astropy rebuilds
        pyarrow.parquet.write_table(table.replace_schema_metadata(metadata), buffer := io.BytesIO())
        return wrap_table(source, Table.read(buffer, format="parquet"))
    header = meta.get_header_from_yaml(header_text.split("\n")) if header_text else {"datatype": ()}
    descriptions, columns = {entry["name"]: entry for entry in header["datatype"]}, {}
    for field, column in zip(table.schema, table.columns, strict=True):
        entry = descriptions.get(field.name, {})
        unit = (field.metadata or {}).get(b"unit", b"").decode() or entry.get("unit", "")
        mask = column.is_null().to_numpy(zero_copy_only=False)
        filled = column.fill_null(0) if pyarrow.types.is_integer(field.type) else column  # keeps the dtype
        columns[field.name] = MaskedColumn(
            filled.to_numpy(zero_copy_only=False),
            mask=mask,
            meta={"unit": unit},
            description=entry.get("description"),
        )
    return wrap_table(source, columns)


def _worksheet_to_csv(source: str, worksheet: Any) -> str:
    """Convert a worksheet to CSV with one line for each row, so that its layout is detected as text is."""
    worksheet.reset_dimensions()  # The stored dimensions may be wrong, or cover a million empty cells.
    rows = []
    for row in worksheet.iter_rows(values_only=True):
        cells = [
            ""
            if cell is None
            else cell.isoformat()
            if isinstance(cell, date | time)
            else " ".join(str(cell).split())
            for cell in row
        ]
        while cells and not cells[-1]:
            cells.pop()
        rows.append(cells)
        check_row_count(source, len(rows))
    column_count = min(max(map(len, rows), default=0), 1000)
    csv.writer(text := io.StringIO()).writerows(
        row + [""] * (column_count - len(row)) * bool(row) for row in rows
    )
    return text.getvalue()


def _has_known_columns(text: str, is_known: NamePredicate) -> bool:
    try:
        table = read_text("", text, is_known)
    except InputError:
        return False
    return table.has_header and sum(map(is_known, table.names)) >= min(2, len(table.names))
