"""Wrap tables that are in memory: astropy Tables, DataFrames, record arrays and mappings of arrays."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from astropy import units as u

from astroinfer.errors import InputError
from astroinfer.tables.cells import is_numeric, to_text
from astroinfer.tables.raw_table import ColumnHeader, RawTable


def wrap_table(source: str, table: Any, line_numbers: np.ndarray | None = None) -> RawTable:
    """Wrap `table` as a `RawTable`. `line_numbers` gives each row's line, if it came from a text file."""
    columns = [(name, _stack_quantities(source, name, column)) for name, column in _list_columns(table)]
    items = list(_expand_coordinates(columns))
    headers = tuple(_describe_column(name, column) for name, column in items)
    row_count = max((_count_rows(column) for _, column in items), default=0)

    def read_values(indices: Sequence[int]) -> list[np.ndarray]:
        arrays = [_to_array(items[index][1]) for index in indices]
        for index, values in zip(indices, arrays, strict=True):
            if values.shape != (row_count,):
                raise InputError(
                    f"{source}, column '{headers[index].name}': its shape is {values.shape}. "
                    f"Give one value for each of the {row_count} rows."
                )
        return [values if is_numeric(values) else to_text(values) for values in arrays]

    meta = table.meta if hasattr(table, "colnames") else {}
    comments = meta.get("comments", ())
    return RawTable(
        source,
        headers,
        read_values,
        np.arange(1, row_count + 1) if line_numbers is None else line_numbers,
        "row" if line_numbers is None else "line",
        keywords={
            str(key).lower(): str(value)
            for key, value in meta.items()
            if isinstance(value, str | int | float)
        },
        comments=tuple(map(str, comments)) if isinstance(comments, list | tuple) else (str(comments),),
    )


def _stack_quantities(source: str, name: str, column: Any) -> Any:
    """Convert a sequence of scalar Quantities to one Quantity, in the first one's unit."""
    is_sequence = isinstance(column, list | tuple) or getattr(column, "dtype", None) == "O"
    if not (is_sequence and any(isinstance(cell, u.Quantity) for cell in column)):
        return column
    try:
        return u.Quantity(list(column))
    except TypeError, ValueError:
        raise InputError(
            f"{source}, column '{name}': its values have incompatible units. Use one kind."
        ) from None


def _list_columns(table: Any) -> list[tuple[str, Any]]:
    if hasattr(table, "colnames"):
        items = list(table.columns.items())
    elif hasattr(table, "items"):
        items = list(table.items())
        if getattr(getattr(table, "index", None), "name", None) not in (None, *table.keys()):
            items.append((table.index.name, table.index))
    elif getattr(getattr(table, "dtype", None), "names", None):
        items = [(name, table[name]) for name in table.dtype.names]
    else:
        raise InputError(
            f"Data of type {type(table).__name__} cannot be read. "
            "Give a path, an astropy Table, a DataFrame, or a mapping of names to arrays."
        )
    return [(str(name).strip(), column) for name, column in items]


def _expand_coordinates(items: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Replace a SkyCoord column with ra, dec and any distance, unless the table has those names."""
    names = {name.lower() for name, _ in items}
    for name, column in items:
        if not hasattr(type(column), "transform_to"):
            yield name, column
            continue
        position = column.transform_to("icrs").spherical
        components = {
            "ra": position.lon.to("deg"),
            "dec": position.lat.to("deg"),
            "distance": position.distance,
        }
        for component, values in components.items():
            if component not in names and values.unit != "":
                names.add(component)
                yield component, values


def _count_rows(column: Any) -> int:
    return len(column) if getattr(column, "shape", isinstance(column, list | tuple | range)) else 0


def _is_time(column: Any) -> bool:
    """Whether `column` is an astropy Time, without the slow import of that class."""
    return hasattr(type(column), "jd1")


def _describe_column(name: str, column: Any) -> ColumnHeader:
    if _is_time(column):  # Its values are read as full Julian dates, whatever its name says.
        return ColumnHeader(name, "d", "astropy Time")
    if not isinstance(column, np.ndarray):
        return ColumnHeader(name)
    unit = getattr(column, "unit", None) or (getattr(column, "meta", None) or {}).get("unit", "")
    description = getattr(getattr(column, "info", None), "description", None)
    return ColumnHeader(name, str(unit), description or "")


def _to_array(column: Any) -> np.ndarray:
    """Return the values, masked where missing. NaN is not masked, since it is as often a fault."""
    if _is_time(column):
        column = column.jd
    mask = getattr(column, "mask", False)
    is_text_list = isinstance(column, list | tuple) and any(isinstance(cell, str) for cell in column[:1])
    values = np.asarray(getattr(column, "unmasked", column), dtype=object if is_text_list else None)
    if callable(mask):  # a pandas column, in which NaN is the only blank that text can have
        mask = np.asarray(column.isna()) if column.dtype != float else False
    elif values.dtype.kind == "O":
        mask = mask | np.array([cell is None for cell in values.flat], dtype=bool).reshape(values.shape)
    if values.dtype.kind == "S":
        values = np.strings.decode(values, "utf-8", "replace")
    return np.ma.array(values.astype(str) if values.dtype.kind in "Mm" else values, mask=mask)
