"""Open one input, and dispatch on the format that its content shows."""

import os
import re
from collections.abc import Generator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from astroinfer.errors import InputError
from astroinfer.tables import binary
from astroinfer.tables.limits import check_byte_count, check_row_count
from astroinfer.tables.memory import wrap_table
from astroinfer.tables.raw_table import NamePredicate, RawTable
from astroinfer.tables.text import read_text

FITS_SIGNATURE, PARQUET_SIGNATURE = b"SIMPLE  =", b"PAR1"
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
_DECOMPRESSORS = {
    rb"\x1f\x8b": "gzip",
    rb"BZh[1-9]": "bz2",
    rb"\xfd7zXZ\x00": "lzma",
    rb"\x28\xb5\x2f\xfd": "compression.zstd",
}
_UNSUPPORTED_FORMATS = {
    rb"\xd0\xcf\x11\xe0": "an Excel 97 (.xls) or other Office file",
    rb"\x89HDF|CDF[\x01\x02]": "an HDF5 or NetCDF file",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"%PDF": "a PDF document",
    rb"SQLite format": "an SQLite database",
    rb"FEA1": "a Feather version 1 file",
    rb"(?s:.{257})ustar": "a tar archive",
    rb'(\xef\xbb\xbf)?\s*(\{\s*"|\[\s*[\[{])': "JSON",
    rb"(?i:(\xef\xbb\xbf)?\s*<(!doctype html|html|table))": "HTML",
}


def is_path(value: Any) -> bool:
    """Whether an input is a path, and not a table in memory."""
    return isinstance(value, str | os.PathLike)


def load_table(path_or_table: Any, source: str, is_known: NamePredicate) -> RawTable:
    """Return the table in a file or in memory.

    Parameters
    ----------
    source
        The input's name in messages.
    is_known
        Identifies the header of a text table or a worksheet.
    """
    if not is_path(path_or_table):
        return wrap_table(source, path_or_table)
    content = _read_bytes(path_or_table, source)
    if content.startswith(FITS_SIGNATURE):
        return binary.read_fits(source, content)
    if content[:100].lstrip(b"\xef\xbb\xbf \r\n").startswith(b"<") and b"<VOTABLE" in content[:10_000]:
        return binary.read_votable(source, content)
    if content.startswith(PARQUET_SIGNATURE):
        return binary.read_parquet(source, content)
    if content.startswith(b"ARROW1"):
        return binary.read_feather(source, content)
    if content.startswith(b"PK\x03\x04"):
        return binary.read_workbook(source, content, is_known)
    for signature, format_name in _UNSUPPORTED_FORMATS.items():
        if re.match(signature, content[:1000]):
            raise InputError(f"{source} is {format_name}, which is not read. Save the table as CSV.")
    return read_text(source, decode_text(content, source), is_known)


def decode_text(content: bytes, source: str, line_offset: int = 0) -> str:
    """Decode UTF-8. `line_offset` is the number of lines of the input `source` before `content`."""
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = line_offset + content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error


@contextmanager
def open_input(path: str | os.PathLike[str], source: str) -> Generator[Any]:
    """Open a file as a decompressed binary stream. Errors in reading it become `InputError`."""
    import lzma
    import zlib
    from compression import zstd

    try:
        with open(os.path.expanduser(path), "rb") as file:
            modules = [
                name for signature, name in _DECOMPRESSORS.items() if re.match(signature, file.peek(8))
            ]
            yield import_module(modules[0]).open(file) if modules else file
    except FileNotFoundError as error:
        raise InputError(f"{os.fspath(path)}: no such file. Check the path.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{source} cannot be read: {reason}. Give a whole, readable table file.") from error


def _read_bytes(path: str | os.PathLike[str], source: str) -> bytes:
    """Read in blocks, so that an input over the limits is refused before it fills the memory."""
    blocks: list[bytes] = []
    line_count = byte_count = 0
    with open_input(path, source) as stream:
        while block := stream.read(2**24):
            blocks.append(block)
            line_count, byte_count = line_count + block.count(b"\n"), byte_count + len(block)
            check_row_count(source, line_count - 1000)  # allows for a header; rows are counted exactly later
            check_byte_count(source, byte_count)
    return b"".join(blocks)
