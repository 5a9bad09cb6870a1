"""Match a table's columns to a model's roles."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache

from astroinfer.errors import InputError
from astroinfer.tables.raw_table import NamePredicate, RawTable, format_list
from astroinfer.tables.roles import Role
from astroinfer.tables.time_zones import strip_zone_suffix
from astroinfer.tables.units import parse_unit, strip_latex

ERROR_WORDS = ("error", "err", "e", "sigma", "sig", "uncertainty", "unc")
BRACKETS = re.compile(r"[(\[]([^()\[\]]*)[)\]]")
_TIME_ANNOTATIONS = re.compile(
    r"[\s_−–+-]*2[,\s]?4\d\d[,\s]?\d{3}(\.\d*)?\+?|\s*[_−–+-]\s*\d[\d,]{3,}(\.\d*)?|[\s_-]*(tdb|utc?|tt)\b",
    re.IGNORECASE,
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+")
_ERROR_MARK = re.compile(r"[(\[](err|error|unc|uncertainty|sigma|snr|s/n)\.?[)\]]", re.IGNORECASE)
_MAX_NAME_LENGTH = 200  # characters of a name that are matched


@lru_cache(maxsize=2**16)
def normalize_name(name: str) -> str:
    """Return `name` without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold().replace("σ", "sigma"))


def split_words(name: str) -> list[str]:
    """Split a name at punctuation, digits and changes of case, into lower-case words."""
    return [word.casefold() for word in _WORD.findall(name[:_MAX_NAME_LENGTH])]


def list_error_spellings(name: str) -> list[str]:
    """Return the normalized names that the error of the column `name` usually has."""
    base, words = normalize_name(name), split_words(name)
    spellings = [spelling for word in ERROR_WORDS for spelling in (base + word, word + base)]
    # psfMagErr_g beside psfMag_g
    spellings += [
        "".join((*words[:i], word, *words[i:])) for i in range(1, len(words)) for word in ("err", "error")
    ]
    return spellings


@dataclass(frozen=True)
class ColumnSpec:
    """A column to read: a role, or the error of the measured role `parent`."""

    role: Role
    parent: Role | None = None

    @cached_property
    def spellings(self) -> list[str]:
        """The normalized names of the column, in order of preference."""
        role = self.role
        names = [normalize_name(name) for name in (*role.preferred_aliases, role.name, *role.aliases)]
        if role.name.endswith("_error"):
            bases = (role.name.removesuffix("_error"), *(self.parent.aliases if self.parent else ()))
            names[1:1] = [spelling for base in bases for spelling in list_error_spellings(base)]
        return names


def build_specs(roles: Sequence[Role]) -> dict[str, ColumnSpec]:
    """Return a `ColumnSpec` for each role by name, with each measured role followed by its error."""
    specs = {}
    for role in roles:
        specs[role.name] = ColumnSpec(role)
        if role.measured:
            name = f"{role.name}_error"
            error = replace(
                role,
                name=name,
                aliases=role.error_aliases,
                preferred_aliases=(),
                measured=False,
                positive=True,
            )
            specs[name] = ColumnSpec(error, role)
    return specs


@lru_cache(maxsize=2**16)
def parse_name(name: str, kind: str, unit: str) -> dict[str, str]:
    """Return the normalized forms of a column's name, each with the unit that the remainder states.

    For a role of this `kind` and `unit`, ``RV (km/s)`` and ``rv_kms`` both have the form ``rv``, in km/s.
    """
    name = strip_latex(name[:_MAX_NAME_LENGTH])
    forms = {normalize_name(name): ""}
    if kind == "time":
        name = strip_zone_suffix(_TIME_ANNOTATIONS.sub("", name))
    bare_name = BRACKETS.sub("", name).strip()
    forms[normalize_name(bare_name)] = ""
    if unit:
        for separator in re.finditer(r"[\s_,/]+(?:in[\s_])?", bare_name):
            if parse_unit(suffix := bare_name[separator.end() :], unit):
                forms.setdefault(normalize_name(bare_name[: separator.start()]), suffix)
                break
    forms.pop("", None)
    return forms


def create_name_predicate(specs: Mapping[str, ColumnSpec], user_names: Iterable[str] = ()) -> NamePredicate:
    """Return a test of whether a name is a spelling of one of `specs`, or one of `user_names`."""
    explicit = {normalize_name(name) for name in user_names if name and not name.isdecimal()}
    spellings: dict[tuple[str, str], set[str]] = defaultdict(set)
    for spec in specs.values():
        spellings[spec.role.kind, spec.role.unit].update(spec.spellings)

    @cache
    def is_known(name: str) -> bool:
        if name.strip() in ("NA", "N/A", "n/a"):  # a blank cell, not sodium
            return False
        return normalize_name(name) in explicit or any(
            not names.isdisjoint(parse_name(name, *key)) for key, names in spellings.items()
        )

    return is_known


def find_column(table: RawTable, name: str, role: Role) -> int | None:
    """Return the index of the column that the user calls `name`, or None."""
    names = table.names if table.has_header else []
    indices = [i for i, other in enumerate(names) if other == name.strip()] or [
        i for i, other in enumerate(names) if normalize_name(name) in parse_name(other, role.kind, role.unit)
    ]
    return _require_single(table, role.name, indices) if indices else None


def match_columns(
    table: RawTable, specs: Mapping[str, ColumnSpec], user_indices: Mapping[str, int]
) -> tuple[dict[str, int], list[str]]:
    """Return the index of each role's column, and notes on the choices made.

    Parameters
    ----------
    user_indices
        By role, the columns that are already chosen.
    """
    indices, notes = (_match_by_name if table.has_header else _match_by_position)(table, specs, user_indices)
    role_of_index: dict[int, str] = {}
    for name, spec in specs.items():
        if name in indices:
            if (other := role_of_index.setdefault(indices[name], name)) != name:
                raise InputError(
                    f"{table.source}: column '{table.headers[indices[name]].name}' would be both '{other}' "
                    f"and '{name}'. Give each its own with --column ROLE=NAME."
                )
        elif (
            spec.parent.name in indices and not spec.role.error_optional
            if spec.parent
            else spec.role.required
        ):
            raise InputError(
                f"{table.source}: no column for '{name}' among {format_list(table.names, 30)}. "
                f"Add one, or name it with --column {name}=NAME."
            )
    return indices, notes


def list_unused_measurements(
    table: RawTable, specs: Mapping[str, ColumnSpec], used: Iterable[int]
) -> list[str]:
    """Return the names of unused columns that have an error column, or a name built on a measured role's."""
    names = {
        i: BRACKETS.sub("", name[:_MAX_NAME_LENGTH]).strip() or name for i, name in enumerate(table.names)
    }
    for index in set(used):
        del names[index]
    normalized = {normalize_name(name) for name in names.values()}
    measured = {
        word for spec in specs.values() if spec.role.measured for word in spec.spellings if len(word) > 1
    }
    error_spellings = {
        i: normalized.intersection(list_error_spellings(name)) for i, name in names.items() if name
    }
    errors = set().union(*error_spellings.values())
    return [
        table.headers[index].name
        for index, spellings in error_spellings.items()
        if normalize_name(names[index]) not in errors
        and set(ERROR_WORDS).isdisjoint(words := re.split(r"[\W_]+", names[index].casefold()))
        and (spellings or not measured.isdisjoint(words))
        and "true" not in words
    ]


def _match_by_name(
    table: RawTable, specs: Mapping[str, ColumnSpec], user_indices: Mapping[str, int]
) -> tuple[dict[str, int], list[str]]:
    indices, notes, names = dict(user_indices), [], table.names

    @cache
    def index_forms(kind: str, unit: str) -> dict[str, list[int]]:
        columns = defaultdict(list)
        for index in sorted(set(range(len(names))) - set(user_indices.values())):
            for form in parse_name(names[index], kind, unit):
                columns[form].append(index)
        return columns

    for name, spec in specs.items():
        if name in indices or (spec.parent and spec.parent.name not in indices):
            continue
        spellings = spec.spellings
        if spec.parent:  # The error that is named after the column in use ranks first.
            value_name = names[indices[spec.parent.name]]
            bases = [
                *parse_name(value_name, spec.parent.kind, spec.parent.unit),
                BRACKETS.sub("", value_name),
            ]
            spellings = [spelling for base in bases for spelling in list_error_spellings(base)] + spellings
            spellings += [f"s{base}" for base in bases if len(base) > 2 and base != "value"]  # S_Teff
        ranks: dict[int, int] = {}
        for rank, spelling in enumerate(spellings):
            for index in index_forms(spec.role.kind, spec.role.unit).get(spelling, ()):
                is_marked = (
                    spec.role.tolerant and not name.endswith("_error") and _ERROR_MARK.search(names[index])
                )
                if not (is_marked or (spec.parent and _is_colour_excess(names[index]))):
                    ranks.setdefault(index, rank)
        if not ranks:
            continue
        best_rank = min(ranks.values())
        indices[name] = _require_single(
            table, name, [index for index, rank in ranks.items() if rank == best_rank]
        )
        if others := [f"'{names[index]}'" for index in sorted(ranks) if index != indices[name]]:
            notes.append(
                f"{table.source}: '{name}' is the column '{names[indices[name]]}', not "
                f"{format_list(others)}; --column {name}=NAME chooses another."
            )
    return indices, notes


def _is_colour_excess(name: str) -> bool:
    """E(B-V) and E(BP-RP) normalize to the same names as the errors of those colours."""
    return re.fullmatch(r"E\(\w+-\w+\).*|(?i:ebv)|E_BV", name) is not None


def _match_by_position(
    table: RawTable, specs: Mapping[str, ColumnSpec], user_indices: Mapping[str, int]
) -> tuple[dict[str, int], list[str]]:
    required = [name for name, spec in specs.items() if spec.role.required]
    unassigned = [name for name in required if name not in user_indices]
    free_indices = [index for index in range(len(table.headers)) if index not in user_indices.values()]
    if len(free_indices) < len(unassigned):
        raise InputError(
            f"{table.source}: no column for '{unassigned[len(free_indices)]}'. A file with no header needs "
            f"the columns {format_list(required)}, in that order."
        )
    indices = dict(zip(unassigned, free_indices, strict=False)) | dict(user_indices)
    has_extra_columns = len(free_indices) > len(unassigned)
    if unassigned and has_extra_columns and any(indices[name] != i for i, name in enumerate(required)):
        raise InputError(
            f"{table.source} has no header, and its columns are not in the usual order. "
            f"Give the position of {format_list(unassigned)} too, with --column {unassigned[0]}=N."
        )
    if not unassigned:
        return indices, []
    order = format_list(sorted(indices, key=indices.__getitem__))
    suffix = "; --column ROLE=N reads one of the others" if has_extra_columns else ""
    return indices, [f"{table.source} has no header: its columns are taken as {order}{suffix}."]


def _require_single(table: RawTable, role: str, indices: list[int]) -> int:
    if len(indices) > 1:
        names = format_list([f"'{table.headers[index].name}' (column {index + 1})" for index in indices])
        raise InputError(
            f"{table.source}: '{role}' is ambiguous: it could be {names}. "
            f"Choose by name or position, as in --column {role}={indices[0] + 1}."
        )
    return indices[0]
