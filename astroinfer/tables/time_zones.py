"""Find the time zone that a column's header, a comment or a cell names."""

import re
from collections.abc import Iterable
from datetime import UTC, timedelta, timezone, tzinfo
from functools import cache

from astroinfer.errors import InputError

# Hours ahead of UTC. Abbreviations with several meanings, such as CST, IST and BST, are refused.
_UTC_OFFSETS = {
    **dict.fromkeys(("UT", "UTC", "GMT", "WET"), 0),
    **{"HST": -10, "AKST": -9, "AKDT": -8, "PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "CDT": -5, "EST": -5},
    **{"EDT": -4, "CLT": -4, "CLST": -3, "BRT": -3, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "SAST": 2},
    **{"MSK": 3, "AWST": 8, "JST": 9, "KST": 9, "ACST": 9.5, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13},
}
_AMBIGUOUS = ("CST", "IST", "BST", "AST", "LT", "LST", "LOCAL")
_TIME_SCALES = ("TT", "TDT", "TAI", "TDB", "TCB", "UT1")
_ABBREVIATION = "|".join([*_UTC_OFFSETS, *_AMBIGUOUS])
_NUMERIC_OFFSET = re.compile(r"(?<![a-z])(?:UTC?|GMT) ?([-+−]) ?(\d\d?)(?::?(\d\d))?(?![\d.])", re.IGNORECASE)
_ZONE_COMMENT = re.compile(
    r"\b(?:times?|dates?|nights?|hours|zone|timezone|tz)\b"
    r"(?: [a-z ]{0,40}?\b(?:in|are|is)\b| ?[:=(\[]| (?=[A-Z]{2}))(.{0,60})"
    r"|\b(local time)",
    re.IGNORECASE,
)


def strip_zone_suffix(name: str) -> str:
    """Return a column name without a trailing zone, as in ``start_hst`` or ``start UTC-10``."""
    return re.sub(rf"(?<=\w)[ _]({_ABBREVIATION})( ?[-+−] ?[\d:]+|[ _]time)?$", "", name, flags=re.IGNORECASE)


def split_zone_suffix(cell: str) -> tuple[str, tzinfo | None]:
    """Split a date that ends in a zone's abbreviation, such as ``2027-06-02 04:00 HST``."""
    date, _, suffix = cell.rpartition(" ")
    return (date, timezone(timedelta(hours=_UTC_OFFSETS[suffix]))) if suffix in _UTC_OFFSETS else (cell, None)


def parse_zone(text: str, location: str, search_places: bool = False) -> tzinfo | None:
    """Return the zone that `text` names, or None if it names none.

    Parameters
    ----------
    location
        The start of the error message for a zone that cannot be determined.
    search_places
        Whether a city or a country, or an unknown abbreviation in brackets, counts as such a zone.
    """
    if (match := _NUMERIC_OFFSET.search(text)) and int(match[2]) <= 14:
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(offset if match[1] == "+" else -offset)
    for name in re.findall(r"\b[A-Z][a-zA-Z]+/[A-Z][\w/-]+", text):
        if name in _list_iana_zones():
            from zoneinfo import ZoneInfo

            return ZoneInfo(name)
    words = re.findall("[A-Z]+", text.upper())
    offsets = {_UTC_OFFSETS[word] for word in words if word in _UTC_OFFSETS}
    if len(offsets) == 1:
        hours = offsets.pop()
        return timezone(timedelta(hours=hours)) if hours else UTC
    is_unresolved = bool(offsets) or not set(_AMBIGUOUS).isdisjoint(words)
    if search_places and not is_unresolved and (annotations := re.findall(r"[(\[]([^)\]]{2,40})", text)):
        places = {part.upper() for name in _list_iana_zones() for part in name.split("/") if len(part) > 3}
        is_unresolved = any(
            not places.isdisjoint(annotation.upper().split())
            or (re.fullmatch("[A-Z]{1,4}T", annotation) and annotation not in (*_TIME_SCALES, "START"))
            for annotation in annotations
        )
    if is_unresolved:
        raise InputError(
            f"{location}: the time zone in '{text.strip()[:80]}' cannot be determined. Write it as an "
            "offset, such as (UTC-4), or as a name, such as (America/Santiago)."
        )
    return None


def find_zone_in_comments(comments: Iterable[str], source: str) -> tzinfo | None:
    """Return the zone of a comment such as ``times are in HST`` or ``timezone = UTC-4``, or None."""
    matches = (_ZONE_COMMENT.search(comment.replace("time_zone", "zone")) for comment in comments)
    zones = {parse_zone(match[1] or match[2] or "", source) for match in matches if match} - {None}
    if len(zones) > 1:
        raise InputError(
            f"{source}: the comments name several time zones. Put the zone in the column's name."
        )
    return zones.pop() if zones else None


@cache
def _list_iana_zones() -> set[str]:
    from zoneinfo import available_timezones

    return available_timezones()
