"""The size limits of one input table."""

from astroinfer.errors import InputError, create_limit_error

MAX_ROWS = 20_000_000
MAX_COLUMNS = 20_000
MAX_BYTES = 4 * 2**30
_BYTES_PER_ROW = 500


def check_row_count(source: str, row_count: int) -> None:
    """Raise `InputError` if the input `source` has more than `MAX_ROWS` rows."""
    if row_count > MAX_ROWS:
        remedy = "Use a part of it, or for a catalogue, astroinfer batch."
        raise create_limit_error(f"rows or more in {source}", row_count, MAX_ROWS, _BYTES_PER_ROW, remedy)


def check_column_count(source: str, column_count: int) -> None:
    """Raise `InputError` if the input `source` has more than `MAX_COLUMNS` columns."""
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"{source} has {column_count:,} columns or more, and the limit is {MAX_COLUMNS:,}. Remove unused "
            "ones."
        )


def check_byte_count(source: str, byte_count: int) -> None:
    """Raise `InputError` if the input `source` is larger than `MAX_BYTES` once decompressed."""
    if byte_count > MAX_BYTES:
        raise InputError(f"{source} is over the limit of {MAX_BYTES >> 30} GiB. Use a part of it.")
