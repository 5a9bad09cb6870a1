"""Parse units as people write them: alone, or inside a name or a sentence."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from astropy import units as u

from astroinfer.errors import InputError

# Astropy would read "M/S" as mega per siemens, and "ms-1" as per millisecond.
_VELOCITY = re.compile(r"(k|c|m|kilo|centi|)m(?:et(?:er|re)s?)?(?:/|p|per|)s(?:ec|econd)?(?:-1)?")
_VELOCITY_IN_TEXT = (
    r"(?:[kcm]|kilo|centi)?m(?:et(?:er|re)s?)?"
    r"(?: ?/ ?s(?:ec|econd)?|[ _]per[ _]s(?:ec|econd)?|[ _.*·]?s(?:ec)? ?(?:\^|\*\*)?-1|ps)|km[_ ]?s"
)
_UNIT_IN_TEXT = re.compile(
    rf"(?<![^\W\d_])(?<!/)(?:(?:{_VELOCITY_IN_TEXT})|[^\W\d_]{{1,20}})(?![^\W_]| ?/ ?[a-z]|[ .]yr|\^?-1)",
    re.IGNORECASE,
)
_SPELLINGS = {
    "d": ("d", "day", "days", "jd", "bjd", "hjd", "mjd"),
    "h": ("h", "hr", "hrs", "hour", "hours"),
    "min": ("minutes",),
    "s": ("sec", "seconds"),
    "yr": ("yr", "yrs", "year", "years", "decimalyear", "decimalyears"),
    "deg": ("deg", "degree", "degrees"),
    "rad": ("rad", "radians"),
    "arcsec": ("arcsec", "arcseconds", "arcsecs", '"', "''"),
    "mas": ("mas", "milliarcsec", "milliarcseconds"),
    "uas": ("uas", "μas", "microarcsec", "microarcseconds"),
    "pc": ("pc", "parsec", "parsecs"),
    "kpc": ("kpc", "kiloparsec", "kiloparsecs"),
    "lyr": ("ly", "lightyears"),
    "mag": ("mag", "mags"),
    "mmag": ("mmag",),
}
_UNIT_OF_WORD = {word: unit for unit, words in _SPELLINGS.items() for word in words}
_ASTROPY_SYNTAX = ("e", "E", "sqrt", "ln", "exp", "log", "mag", "dex", "dB")
_PLACEHOLDERS = ("", "-", "--", "---", "none", "null")
_MAX_UNIT_LENGTH = 40


class UnitMention(NamedTuple):
    """A unit inside a text, with the text between it and the previous unit."""

    unit: u.UnitBase
    preceding_text: str


def is_stated(text: str) -> bool:
    """Whether `text` is more than a placeholder for no unit."""
    return text.strip().lower() not in _PLACEHOLDERS


def strip_latex(text: str) -> str:
    r"""Convert LaTeX to plain text: ``$\mathrm{km\,s^{-1}}$`` becomes ``km s^-1``."""
    if not re.search(r"[\\${]", text):
        return text
    text = re.sub(
        r"\\(?:phantom|tablenotemark|tablefootmark|footnotemark|label)[\[{][^\]{}]{0,80}[\]}]", "", text
    )
    text = re.sub(r"\\(?:(?:math|text)[a-z]*|rm|it|bf|sc|emph|mbox|hbox|d?colhead|ph[ndsm])\b ?", "", text)
    text = re.sub(r"\\(k?m)p?s\b", r"\1/s", text)
    text = re.sub(r"\\[,;:! ]|~", " ", text)
    return " ".join(re.sub(r"[\\${}]", "", text).split())


@lru_cache(maxsize=1024)
def parse_unit(text: str, like: str = "") -> u.UnitBase | None:
    """Return the unit that `text` spells, or None. With `like`, the unit must convert to that one."""
    text = _normalize(text).strip(" ()[]").removeprefix("in ")
    if not is_stated(text) or not re.search(r"[^\W\d]|\"|''", text) or len(text) > _MAX_UNIT_LENGTH:
        return None
    compact = re.sub(r"[\s_.*^·]", "", text.lower())
    velocity = _VELOCITY.fullmatch(compact)
    velocity_unit = velocity and f"{velocity[1][:1]}m/s"
    for spelling in (velocity_unit, _UNIT_OF_WORD.get(compact), text, text.lower()):
        if not spelling or _has_unknown_word(spelling):
            continue
        if like == "deg" and spelling == "h":
            return u.hourangle
        unit = u.Unit(spelling, parse_strict="silent")  # ty: ignore[unknown-argument]
        is_valid = not isinstance(unit, u.UnrecognizedUnit | u.StructuredUnit)
        if is_valid and (not like or unit.is_equivalent(like)):
            return unit
    return None


def find_units(text: str, like: str) -> Iterator[UnitMention]:
    """Find the units in free text that convert to `like`.

    Only velocities and the spelled-out words of `_SPELLINGS` count, since astropy reads many ordinary words
    and single letters as units.
    """
    text, start = _normalize(text), 0
    for match in _UNIT_IN_TEXT.finditer(text):
        word = match[0].lower()
        if word in _UNIT_OF_WORD:
            is_unit = len(word) > 1 and not word.endswith("jd")
        else:
            is_unit = re.fullmatch(_VELOCITY_IN_TEXT, word) is not None
        if is_unit:
            if unit := parse_unit(word, like):
                yield UnitMention(unit, text[start : match.start()])
            start = match.end()


def resembles_unit(text: str) -> bool:
    """Whether an annotation that could not be parsed seems to state a unit or a scale factor."""
    pattern = r"(?<![a-z])(km|[kc]?m ?/)|/ ?(s|sec|hr?|yr)\b|\bper\b|\^ ?-\d|[x×*] ?10|10 ?(\^|\*\*)|\b1e-?\d"
    return re.search(pattern, _normalize(text).lower()) is not None


def parse_unit_option(role: str, text: str, role_unit: str) -> u.UnitBase:
    """Parse the option ``--unit ROLE=TEXT``, for a role whose values are converted to `role_unit`."""
    if not role_unit:
        raise InputError(f"--unit {role}={text}: '{role}' has no unit. Leave the option out.")
    unit = parse_unit(text, role_unit)
    if unit is None:
        raise InputError(
            f"--unit {role}={text}: '{text}' is not a unit that converts to {role_unit}. Name one."
        )
    return unit


def format_unit(unit: u.UnitBase) -> str:
    """Format `unit` as it is typed in an option."""
    return str(unit).replace(" / ", "/")


def _normalize(text: str) -> str:
    return strip_latex(unicodedata.normalize("NFKC", text).replace("−", "-"))


def _has_unknown_word(text: str) -> bool:
    """Astropy spends 30 ms on each unknown word to suggest a name, and most column names are not units."""
    registry = u.get_current_unit_registry().registry
    words = re.findall("[A-Za-z_]+", text)
    return any(word not in registry and word not in _ASTROPY_SYNTAX for word in words)
