"""Determine the unit that a file declares for a column: in its metadata, its name, a keyword or a comment."""

import re
from collections.abc import Mapping
from typing import Literal

from astropy import units as u

from astroinfer.errors import InputError
from astroinfer.tables.matching import BRACKETS, ERROR_WORDS, ColumnSpec, normalize_name, parse_name
from astroinfer.tables.raw_table import ColumnHeader, RawTable
from astroinfer.tables.units import find_units, format_unit, is_stated, parse_unit, resembles_unit

# Words that do not say which column a unit belongs to.
_FILLERS = re.compile(
    "all|are|as|both|col(umn)?s?|converted|d|data|expressed|file|given|here|in|is|listed|measured|measurements|"
    r"of|reported|table|the|to|(\w+_)?units?|values?"
)
_CONJUNCTIONS = frozenset(("and", "&", ",", "their", "its", "with"))
_ERROR_NOUNS = frozenset((*ERROR_WORDS, "errors", "errs", "uncertainties", "sigmas")) - {"e"}
# Words that turn a role's name into that of another quantity, as in "exposure time" or "systemic velocity".
_OTHER_QUANTITIES = re.compile(
    "berv|corrections?|drift|earth|exp|exposure|integration|jitter|m[ai]croturbulent|offsets?|precision|"
    "readout|rms|rotation(al)?|semi-amplitude|systemic|tangential"
)
_SUBJECT_LENGTH = 200  # characters before a unit that are examined

type _Subject = Literal["this", "other", "none", "unknown"]


class _UnresolvedUnitError(InputError):
    """A file's statement of a unit that cannot be applied. The option ``--unit`` takes its place."""


def find_declared_unit(
    table: RawTable, header: ColumnHeader, spec: ColumnSpec, specs: Mapping[str, ColumnSpec], has_option: bool
) -> u.UnitBase | None:
    """Return the unit that `table` declares for one column, or None if it declares none.

    Parameters
    ----------
    specs
        All the columns that are read from `table`.
    has_option
        Whether the user gave a unit, which then replaces a declaration that is invalid or ambiguous.
    """
    role = spec.role
    if not role.unit or role.kind == "label":
        return None
    try:
        if unit := _parse_annotation(header.unit, spec, is_unit_field=True):
            return unit
        unit = _find_unit_in_name(header.name, spec) or _find_unit_in_keywords(table, header, spec, specs)
        return _find_unit_in_comments(table, header, spec, specs, unit)
    except _UnresolvedUnitError as error:
        if has_option:
            return None
        name = role.name
        raise InputError(
            f"{table.source}, column '{header.name}': {error}. Give its unit with --unit {name}=UNIT, or "
            f"read another with --column {name}=NAME."
        ) from None


def _parse_annotation(text: str, spec: ColumnSpec, is_unit_field: bool) -> u.UnitBase | None:
    """Parse a unit field, or the content of brackets, which may also be a remark such as ``helio``."""
    role = spec.role
    if not is_stated(text) or re.fullmatch(r"\W*([hd]+\W?m+\W?s[s.]*|sexagesimal)\W*", text, re.IGNORECASE):
        return None
    if unit := parse_unit(text, role.unit):
        return unit
    units = {mention.unit for mention in find_units(text, role.unit)}
    has_factor = re.search(r"[x×*/] ?10|10 ?(\^|\*\*)|\d ?[x×]|\b10+ ?k?m|\b1e-?\d", text)
    if len(units) == 1 and not has_factor:
        return units.pop()
    # The unit field of a time often holds its system instead: "BJD-2450000", "UTC".
    is_remark = role.kind == "time" or not is_unit_field
    if (
        units
        or not is_remark
        or (parse_unit(text) and not re.fullmatch(r"\W*[A-Z]+\W*", text))
        or resembles_unit(text)
    ):
        raise _UnresolvedUnitError(f"its unit '{text}' does not convert to {role.unit}")
    return None


def _find_unit_in_name(name: str, spec: ColumnSpec) -> u.UnitBase | None:
    role = spec.role
    annotations = BRACKETS.findall(name)
    # A usual spelling is all name: the "d" of a role called "helio_d" is not days.
    if not annotations and normalize_name(name) in spec.spellings:
        return None
    annotations.sort(key=lambda text: parse_unit(text, role.unit) is None)
    for text in (*annotations, *parse_name(name, role.kind, role.unit).values()):
        if unit := _parse_annotation(text, spec, is_unit_field=False):
            return unit
    mentions = (mention.unit for mention in find_units(name, role.unit) if mention.preceding_text)
    return next(mentions, None)


def _find_unit_in_keywords(
    table: RawTable, header: ColumnHeader, spec: ColumnSpec, specs: Mapping[str, ColumnSpec]
) -> u.UnitBase | None:
    """Read a keyword such as ``value_units = km/s``."""
    role, subjects = spec.role, [header.name, spec.role.name]
    if role.kind == "time":
        subjects.append("date")
    elif role.measured and sum(other.role.measured for other in specs.values()) == 1:
        subjects += ["value", *role.aliases]
    keywords = {normalize_name(name): value for name, value in table.keywords.items()}
    for subject in subjects:
        for suffix in ("unit", "units"):
            if is_stated(text := keywords.get(normalize_name(subject) + suffix, "")):
                return _parse_annotation(text, spec, is_unit_field=True)
    return parse_unit(keywords.get("units", keywords.get("unit", "")), role.unit) if role.measured else None


def _find_unit_in_comments(
    table: RawTable,
    header: ColumnHeader,
    spec: ColumnSpec,
    specs: Mapping[str, ColumnSpec],
    declared: u.UnitBase | None,
) -> u.UnitBase | None:
    """Read sentences such as ``RV in km/s``, which must agree with the unit `declared` so far."""
    role = spec.role
    column_names = {normalize_name(BRACKETS.sub("", name[:_SUBJECT_LENGTH])) for name in table.names}
    dimension = u.Unit(role.unit)
    is_only_of_dimension = not spec.parent and all(
        other is spec or other.parent or not other.role.unit or not dimension.is_equivalent(other.role.unit)
        for other in specs.values()
    )
    statements: dict[_Subject, dict[u.UnitBase, str]] = {"this": {}, "other": {}, "none": {}, "unknown": {}}
    description = f"{header.name} {header.description}" if header.description else ""
    for comment in (description, *table.comments):
        previous_text = ""
        for unit, text in find_units(comment, role.unit):
            text = f"{previous_text} {text}"[-_SUBJECT_LENGTH:]
            previous_text = ""
            if re.search(r"\b(from|not|instead of|rather than|originally in) ?\(?$", text):
                previous_text = re.sub(r"\b(converted )?\w+ ?\(?$", "", text)
            elif not re.search(r"\d\)? ?$", text):  # After a number, it is the unit of that number.
                statements[_classify_subject(text, header, spec, column_names)].setdefault(unit, comment)
    units = statements["this"]
    if not units and declared is None and is_only_of_dimension and role.kind != "time":
        units = statements["none"]
        if role.suspect:
            for unit, comment in statements["unknown"].items():
                if unit not in (units or [dimension]):
                    raise _UnresolvedUnitError(
                        f"the comment '{comment.strip()[:80]}' names {format_unit(unit)}, which may be its "
                        "unit"
                    )
    if len(candidates := {unit for unit in (*units, declared) if unit is not None}) > 1:
        raise _UnresolvedUnitError(
            f"the file gives its unit as both {' and '.join(sorted(map(format_unit, candidates)))}"
        )
    return candidates.pop() if candidates else None


def _classify_subject(text: str, header: ColumnHeader, spec: ColumnSpec, column_names: set[str]) -> _Subject:
    """Decide which column the `text` before a unit refers to."""
    tokens = re.findall(r"[^\W\d][\w-]*|[,&]", re.split(r"[;.] ", text.casefold())[-1])
    tokens = [token for token in tokens if not _FILLERS.fullmatch(token)]
    while tokens and tokens[0] in _CONJUNCTIONS:
        del tokens[0]
    while tokens and tokens[-1] in _CONJUNCTIONS:
        del tokens[-1]
    if not tokens:
        return "none"
    value_spec = ColumnSpec(spec.parent) if spec.parent else spec
    own_name = normalize_name(BRACKETS.sub("", header.name))
    value_names = {*value_spec.spellings, *[own_name] * (not spec.parent)}
    words = [normalize_name(re.sub("ies$", "y", token)) for token in tokens]
    value_indices = [
        i for i, word in enumerate(words) if len(word) > 1 and {word, word.removesuffix("s")} & value_names
    ]
    error_indices = [i for i, token in enumerate(tokens) if token in _ERROR_NOUNS]
    is_listed = any(tokens[i + 1] in _CONJUNCTIONS for i in value_indices if i + 1 < len(tokens))
    if spec.parent:
        is_error = bool(error_indices) and (bool(value_indices) or len(tokens) == len(error_indices))
        return "this" if is_error or words[-1] == own_name else "other"
    if error_indices and not any(tokens[i - 1] in _CONJUNCTIONS for i in error_indices if i):
        return "other"
    if not is_listed and (
        any(map(_OTHER_QUANTITIES.fullmatch, tokens))
        or (words[-1] in column_names and words[-1] not in value_names)
    ):
        return "other"
    return "this" if value_indices else "unknown"
