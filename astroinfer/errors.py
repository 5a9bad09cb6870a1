"""Errors that are reported as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class InputError(ValueError):
    """Bad input. The message says where it is and what to do; the command exits with status 2."""


class CellError(InputError):
    """Bad input in some rows of a table, whose other rows may be good."""


class ModelError(InputError):
    """A model returned NaN or a wrong shape, or raised an exception."""


class OutputError(InputError):
    """A finished result could not be written to the requested file.

    Attributes
    ----------
    result
        The result. Its ``path`` is the file that it was saved to instead, or None if no write succeeded.
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


def create_limit_error(
    item_name: str, count: float, limit: int, item_bytes: float, remedy: str
) -> InputError:
    """Create the error for a count that exceeds its limit, with the memory that it would need.

    Parameters
    ----------
    item_name
        The plural noun for what is counted.
    count, limit
        The requested number, and the maximum.
    item_bytes
        The memory per item, in bytes.
    remedy
        A sentence that tells the user what to change.

    Returns
    -------
    InputError
    """
    if count > 1e18:  # an integer may be too large for a float
        return InputError(f"More than 1e18 {item_name} were requested, and the limit is {limit:,}. {remedy}")
    return InputError(
        f"{count:,.0f} {item_name} would need about {count * item_bytes / 1e9:,.1f} GB of memory, and the "
        f"limit is {limit:,}. {remedy}"
    )


def create_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> InputError:
    """Create the error for an unknown name, with the closest valid name as a suggestion.

    Parameters
    ----------
    kind
        What the name refers to, such as ``"model"``.
    name
        The unknown name.
    valid_names
        The names that exist.

    Returns
    -------
    InputError
    """
    names = {str(valid_name).lower(): str(valid_name) for valid_name in valid_names}
    matches = get_close_matches(name.lower(), names, n=1)
    suggestion = f" Did you mean '{names[matches[0]]}'?" if matches else ""
    choices = f"Choose from: {', '.join(names.values())}." if names else "There are none."
    return InputError(f"Unknown {kind} '{name}'.{suggestion} {choices}")
