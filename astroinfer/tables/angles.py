"""Convert a column of sexagesimal angles to degrees."""

import re
import warnings
from typing import Any

import numpy as np

from astroinfer.tables.cells import is_numeric
from astroinfer.tables.raw_table import Column

_SEXAGESIMAL = re.compile(r"[-+−]?\d{1,3}(?:[:hd°] ?| +)\d\d?(?:[:m'′] ?| +|$)")
_MAX_ANGLE_LENGTH = 40


def has_sexagesimal(column: Column, used: np.ndarray) -> bool:
    """Whether the first cell marked in `used` is an angle such as ``13:46:26.8`` or ``-51 22 27``."""
    return (
        not is_numeric(column.values)
        and bool(used.any())
        and bool(_SEXAGESIMAL.match(column.values[used.argmax()]))
    )


def parse_sexagesimal(column: Column, used: np.ndarray, unit: Any) -> np.ndarray:
    """Return the cells marked in `used` in degrees, and NaN elsewhere.

    Parameters
    ----------
    unit
        That of the first field, in cells that do not state it as ``13h46m`` does.
    """
    from astropy.coordinates import Angle

    degrees = np.full(len(used), np.nan)
    with warnings.catch_warnings(action="ignore"):  # Astropy carries a rounded 60.0 seconds, and warns.
        for index in np.flatnonzero(used):
            cell = column.values[index]
            try:
                if len(cell) > _MAX_ANGLE_LENGTH or not _SEXAGESIMAL.match(cell):
                    raise ValueError(cell)
                degrees[index] = Angle(cell, unit=unit).degree
            except ValueError:
                break
    column.reject_cells(
        used & (np.cumsum(used & np.isnan(degrees)) == 1),
        "{} is not a sexagesimal angle like the column's first, such as 13:46:26.8 (hours, for ra) or "
        "-51:22:27. Correct it, or give decimal degrees throughout.",
    )
    return degrees
