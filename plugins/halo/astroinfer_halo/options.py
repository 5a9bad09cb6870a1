"""Parsers that validate the survey's options and convert them to plain values that a run can store."""

import hashlib
import math
import re
import tomllib
from collections.abc import Callable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from astroinfer.sdk import InputError, real_number, unit_vectors, yes_or_no
from astroinfer_halo.model.queried_completeness import query_completeness

MAX_REGIONS = 500
MAX_DISTANCE_KPC = 2000
_KPC_PER_UNIT = {"pc": 1e-3, "kpc": 1.0, "mpc": 1e3, "": 1.0}
_FRAMES = {"icrs": "icrs", "equatorial": "icrs", "fk5": "icrs", "galactic": "galactic"}
_REGISTERED_FUNCTIONS: dict[str, Any] = {}
Parser = Callable[[Any], Any]


def parse_length(value: Any) -> float:
    """Parse a non-negative length.

    Parameters
    ----------
    value
        A number of kpc, text such as ``8 kpc``, or a Quantity.

    Returns
    -------
    float
        The length in kpc.
    """
    match = re.fullmatch(r"(.*?)\s*([km]?pc)?", str(value).strip().lower(), re.DOTALL)
    assert match is not None  # the pattern matches any text
    number_text, unit = match.groups("")
    try:
        if (length_kpc := real_number(number_text) * _KPC_PER_UNIT[unit]) >= 0:
            return length_kpc
    except ValueError:
        pass
    raise ValueError('a length such as "8 kpc"')


def make_number_parser(low: float, high: float, unit: str = "") -> Parser:
    """Make a parser for a number within limits.

    Parameters
    ----------
    low
        Minimum value.
    high
        Maximum value.
    unit
        A suffix that the text may have.

    Returns
    -------
    Parser
        A function that returns a float or raises ValueError.
    """

    def parse(value: Any) -> float:
        try:
            if low <= (number := real_number(str(value).strip().removesuffix(unit))) <= high:
                return number
        except ValueError:
            pass
        raise ValueError(f"a number from {low:g} to {high:g} {unit}".strip())

    return parse


def make_choice_parser(*choices: str) -> Parser:
    """Make a case-insensitive parser for one of several strings.

    Parameters
    ----------
    choices
        The allowed strings, in lower case.

    Returns
    -------
    Parser
        A function that returns one of `choices` or raises ValueError.
    """

    def parse(value: Any) -> str:
        if str(value).strip().lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return str(value).strip().lower()

    return parse


def parse_fields(value: Any) -> list[dict[str, Any]]:
    """Parse the option ``fields``.

    Parameters
    ----------
    value
        A mapping, a list of mappings, or their TOML text.

    Returns
    -------
    list[dict[str, Any]]
        One validated mapping per field.
    """
    return _parse_regions("Field", value, _FIELD_PARSERS)


def parse_masks(value: Any) -> list[dict[str, Any]]:
    """Parse the option ``masks``.

    Parameters
    ----------
    value
        A mapping, a list of mappings, or their TOML text.

    Returns
    -------
    list[dict[str, Any]]
        One validated mapping per mask.
    """
    return _parse_regions(
        "Mask", value, {key: _FIELD_PARSERS[key] for key in ("name", "box", "cone", "stream")}
    )


def parse_substructure(value: Any) -> str | list[dict[str, Any]]:
    """Parse the option ``substructure``: ``auto``, ``none``, or the masks that an earlier fit found."""
    text = str(value).strip().lower()
    if isinstance(value, list | tuple) or text.startswith("["):
        return parse_masks(value)
    return make_choice_parser("auto", "none")({"true": "auto", "false": "none"}.get(text, text))


def parse_dust(value: Any) -> str | dict[str, str]:
    """Parse the option ``dust``: ``auto``, ``none``, a map's path, or a table with its path and frame."""
    text = str(value).strip().lower()
    if text in ("auto", "true", "none", "false"):
        return "auto" if text in ("auto", "true") else "none"
    return _parse_map(_load_toml(value, '{file = "ebv.fits", frame = "icrs"}') if text[:1] == "{" else value)


def parse_luminosity_function(value: Any) -> dict[str, Any]:
    """Parse the option ``luminosity_function``: a mean and sd, or values against absolute magnitude."""
    value = _load_toml(value, "{mean = 0.6, sd = 1}")
    if isinstance(value, Mapping) and value.keys() & {"mean", "sd"}:
        parsers = {"mean": make_number_parser(-15, 20, "mag"), "sd": make_number_parser(0, 3, "mag")}
        return _parse_table("luminosity_function", value, parsers, True)
    curve = _parse_curve("luminosity_function", value, 1e30)
    if not any(curve["value"]):
        raise ValueError("above zero somewhere")
    return curve


def register(function: Any) -> dict[str, str]:
    """Register a completeness function, so that a run which was fitted with it can be used again.

    A run stores no code: only the function's name and a hash of its values at fixed probe positions.

    Parameters
    ----------
    function
        Maps arrays of Galactic l and b in degrees, and distance in kpc, to probabilities. Or a
        GaiaUnlimited selection function, or a list of them to multiply.

    Returns
    -------
    dict[str, str]
        The keys ``hash``, and ``function`` or ``query`` for the name.
    """
    probes = np.random.default_rng(0).uniform([0, -90, 0], [360, 90, 5], (4096, 3)).T
    if _is_queried(function):
        function = tuple(function) if isinstance(function, list | tuple) else (function,)
        directions, fractions = unit_vectors(*probes[:2, :512]), probes[2, :1024].reshape(2, -1) / 5
        values = query_completeness(function, directions, 10 + 12 * fractions[0], 1.5 * fractions[1])
        descriptor = {"query": ", ".join(type(factor).__name__ for factor in function)}
    else:
        values = evaluate_completeness_function(function, probes[0], probes[1], np.exp(probes[2]))
        descriptor = {"function": getattr(function, "__name__", "function")}
    digest = hashlib.sha256(values.round(9).tobytes()).hexdigest()[:16]
    _REGISTERED_FUNCTIONS[digest] = function
    return descriptor | {"hash": digest}


def _is_queried(value: Any) -> bool:
    """Return whether `value` has GaiaUnlimited's ``query`` method, or is a list of such objects."""
    factors = value if isinstance(value, list | tuple) and value else [value]
    return all(callable(getattr(factor, "query", None)) for factor in factors)


def get_registered_function(descriptor: Mapping[str, str]) -> Any:
    """Look up a completeness function; raise an InputError if it is not registered.

    Parameters
    ----------
    descriptor
        The result of `register`, as stored in a run.

    Returns
    -------
    Any
        The function, or a tuple of objects to query.
    """
    if descriptor["hash"] not in _REGISTERED_FUNCTIONS:
        name = descriptor.get("function") or descriptor["query"]
        raise InputError(
            f"The completeness was the Python function {name}, which a run does not store. "
            f"In Python, call astroinfer_halo.register({name}) first."
        )
    return _REGISTERED_FUNCTIONS[descriptor["hash"]]


def evaluate_completeness_function(
    function: Callable[..., Any], lon: np.ndarray, lat: np.ndarray, distance: np.ndarray
) -> np.ndarray:
    """Call a user's completeness function and validate its result.

    Parameters
    ----------
    function
        The user's function.
    lon
        Galactic longitudes in degrees, shape (n,).
    lat
        Galactic latitudes in degrees, shape (n,).
    distance
        Distances in kpc, shape (n,).

    Returns
    -------
    np.ndarray
        Probabilities, shape (n,).
    """
    try:
        completeness = np.broadcast_to(np.asarray(function(lon, lat, distance), dtype=float), distance.shape)
    except Exception as error:  # user code may raise anything
        raise InputError(
            f"The completeness function must take arrays (l, b, distance), and return that shape: {error!r}"
        ) from error
    for i in np.flatnonzero(~((completeness >= 0) & (completeness <= 1)))[:1]:
        raise InputError(
            f"The completeness function gives {completeness[i]:g} at l = {lon[i]:.1f}, b = {lat[i]:.1f} and "
            f"{distance[i]:.1f} kpc, but must give a probability, from 0 to 1."
        )
    return completeness


def _load_toml(value: Any, example: str) -> Any:
    """Parse `value` as TOML if it is text; `example` is for the error message."""
    try:
        return tomllib.loads(f"value = {value}")["value"] if isinstance(value, str) else value
    except ValueError:
        raise ValueError(f"TOML, such as {example}") from None


def _parse_regions(label: str, value: Any, parsers: Mapping[str, Parser]) -> list[dict[str, Any]]:
    """Parse a list of regions, each of one shape; `label` names them in messages."""
    value = _load_toml(value, '{all_sky = true, distance = ["0 kpc", "100 kpc"]}')
    value = list(value) if isinstance(value, list | tuple) else [value]
    if len(value) > MAX_REGIONS:
        raise InputError(
            f"There are more than {MAX_REGIONS} {label.lower()}s. Give them as one HEALPix map or MOC."
        )
    regions = [_parse_table(f"{label} {i}", entry, parsers) for i, entry in enumerate(value, 1)]
    for i, region in enumerate(regions, 1):
        shape_keys = [key for key in ("box", "cone", "stream", "all_sky") if region.get(key)]
        if len(shape_keys) > 1 or not (shape_keys or "map" in region):
            allowed_keys = [key for key in ("box", "cone", "stream", "all_sky", "map") if key in parsers]
            raise InputError(f"{label} {i} must have exactly one of {', '.join(allowed_keys)}.")
    return regions


def _parse_table(
    label: str, table: Any, parsers: Mapping[str, Parser], require_all_keys: bool = False
) -> dict[str, Any]:
    """Parse each key of `table` with its parser; `label` names the table in messages."""
    if not isinstance(table, Mapping) or (
        require_all_keys and len(table) < len(parsers) and table.keys() <= parsers.keys()
    ):
        raise InputError(f"{label} must be a table with {', '.join(parsers)}.")
    parsed = {}
    for key, value in table.items():
        if key not in parsers:
            suggestion = "".join(
                f" Did you mean '{match}'?" for match in get_close_matches(str(key), parsers, n=1)
            )
            raise InputError(
                f"{label} has the unknown key '{key}'.{suggestion} It takes {', '.join(parsers)}."
            )
        try:
            parsed[key] = parsers[key](value)
        except InputError as error:
            raise InputError(f"{label}: {error}") from None
        except ValueError as error:
            raise InputError(f"{label}: {key} is {value!r}, but must be {error}.") from None
    return parsed


def _make_list_parser(*parsers: Parser, increasing: bool = False) -> Parser:
    """Return a parser for a pair or, given one element parser, for 2 to 200 values."""

    def parse(value: Any) -> list[Any]:
        count = len(value) if np.iterable(value) and not isinstance(value, str | Mapping) else 0
        if not 2 <= count <= (2 if len(parsers) > 1 else 200):
            raise ValueError("two values in brackets" if len(parsers) > 1 else "a list of 2 to 200 values")
        values = [parsers[i % len(parsers)](item) for i, item in enumerate(value)]
        if increasing and not np.all(np.diff([math.inf if item is None else item for item in values]) > 0):
            raise ValueError("increasing")
        return values

    return parse


def _parse_far_limit(value: Any) -> float | None:
    """Parse a length, or return None for no limit."""
    return None if value is None or str(value).startswith("inf") else parse_length(value)


def _parse_frame(value: Any) -> str:
    """Parse a frame name to ``icrs`` or ``galactic``."""
    return _FRAMES[make_choice_parser(*_FRAMES)(value)]


def _parse_longitudes(value: Any) -> list[float]:
    """Parse two distinct longitudes in degrees."""
    longitudes = _make_list_parser(_parse_longitude, _parse_longitude)(value)
    if not 0 < abs(longitudes[1] - longitudes[0]) <= 360:
        raise ValueError("two different longitudes, at most 360 degrees apart")
    return longitudes


def _parse_completeness(value: Any) -> Any:
    """Parse a completeness: a number, a curve, a colour-magnitude table, a function or its descriptor."""
    if callable(value) or _is_queried(value):
        return register(value)
    if not isinstance(value, Mapping):
        return make_number_parser(1e-9, 1)(value)
    if "hash" in value:
        parsers = {"query" if "query" in value else "function": str, "hash": str}
        return _parse_table("completeness", value, parsers, True)
    if "colour" not in value:
        return _parse_curve("completeness", value, 1)
    parse_edges = _make_list_parser(_parse_magnitude, increasing=True)
    table = _parse_table(
        "completeness",
        value,
        {"magnitude": parse_edges, "colour": parse_edges, "value": lambda rows: rows},
        True,
    )
    shape = (len(table["colour"]) - 1, len(table["magnitude"]) - 1)
    with suppress(ValueError, TypeError):
        values = np.array(table["value"], dtype=float)
        if values.shape == shape and np.all((values >= 0) & (values <= 1)):
            return table | {"value": values.tolist()}
    raise InputError(
        f"completeness needs a value from 0 to 1 in each bin: {shape[0]} rows, one for each colour bin, of "
        f"{shape[1]} magnitude bins."
    )


def _parse_curve(label: str, value: Any, max_value: float) -> dict[str, Any]:
    """Parse values from 0 to `max_value` against increasing magnitudes."""
    parsers = {
        "magnitude": _make_list_parser(_parse_magnitude, increasing=True),
        "value": _make_list_parser(make_number_parser(0, max_value)),
    }
    curve = _parse_table(label, value, parsers, True)
    if len(curve["magnitude"]) != len(curve["value"]):
        raise ValueError("as many values as magnitudes")
    return curve


def _parse_map(value: Any) -> dict[str, str]:
    """Parse a map's path and frame, and record or verify the file's SHA-256."""
    value = value if isinstance(value, Mapping) else {"file": value}
    parsed = _parse_table("map", value, {"file": str, "frame": _parse_frame, "sha256": str})
    path = Path(parsed.get("file", "")).expanduser().resolve()
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"the map {path} cannot be read: {error.strerror}.") from None
    if parsed.get("sha256", digest) != digest:
        raise InputError(f"the map {path} has changed since the fit. Restore it, or fit again.")
    return parsed | {"file": str(path), "sha256": digest}


def _make_shape_parser(name: str, **parsers: Parser) -> Parser:
    """Return a parser for a region that requires ``frame`` and every key of `parsers`."""
    return lambda value: _parse_table(name, value, {"frame": _parse_frame, **parsers}, True)


_parse_longitude = make_number_parser(-360, 360, "deg")
_parse_latitude = make_number_parser(-90, 90, "deg")
_parse_angular_size = make_number_parser(1e-3, 180, "deg")
_parse_magnitude = make_number_parser(-30, 40, "mag")
_FIELD_PARSERS: dict[str, Parser] = {
    "name": str,
    "box": _make_shape_parser(
        "box", lon=_parse_longitudes, lat=_make_list_parser(_parse_latitude, _parse_latitude, increasing=True)
    ),
    "cone": _make_shape_parser("cone", lon=_parse_longitude, lat=_parse_latitude, radius=_parse_angular_size),
    "stream": _make_shape_parser(
        "stream",
        start=_make_list_parser(_parse_longitude, _parse_latitude),
        end=_make_list_parser(_parse_longitude, _parse_latitude),
        width=_parse_angular_size,
    ),
    "all_sky": yes_or_no,
    "map": _parse_map,
    "min_abs_b": make_number_parser(0, 89.9, "deg"),
    "distance": _make_list_parser(parse_length, _parse_far_limit, increasing=True),
    "galactocentric": _make_list_parser(parse_length, _parse_far_limit, increasing=True),
    "magnitude": _make_list_parser(_parse_magnitude, _parse_magnitude, increasing=True),
    "colour": _make_list_parser(_parse_magnitude, _parse_magnitude, increasing=True),
    "completeness": _parse_completeness,
}
