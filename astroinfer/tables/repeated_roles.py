"""Roles for which the user may name any number of columns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from astroinfer.errors import InputError
from astroinfer.tables.matching import (
    ERROR_WORDS,
    build_specs,
    list_error_spellings,
    normalize_name,
    split_words,
)
from astroinfer.tables.raw_table import RawTable
from astroinfer.tables.roles import Role

_SIGNAL_TO_NOISE = re.compile(r"(?<![a-z])(snr|s[/_2]?n(?![a-z])|signal.?to.?noise)", re.IGNORECASE)


def expand_repeated_roles(
    roles: Sequence[Role], columns: Mapping[str, str]
) -> tuple[list[Role], dict[str, str], list[str]]:
    """Give each column that the user lists for a repeatable role a role of its own.

    Parameters
    ----------
    roles
        The model's roles.
    columns
        The user's choices by role; for a repeatable role, names or positions separated by commas.

    Returns
    -------
    roles, columns
        With a role for each listed column: the model's own if the name is a spelling of one like the
        repeatable role, and otherwise a copy under the column's name in snake case.
    selected
        The names of the roles that were chosen through a repeatable role.
    """
    expanded, columns, selected = list(roles), dict(columns), []
    for role in (role for role in roles if role.repeatable and role.name in columns):
        names = [name.strip() for name in re.split(r",(?![^(\[]*[)\]])", columns[role.name]) if name.strip()]
        if len(names) < 2:
            selected.append(role.name)
            continue
        del columns[role.name]
        siblings = {
            spelling: name
            for name, spec in build_specs(roles).items()
            if spec.role.description == role.description
            for spelling in spec.spellings
        }
        for name in dict.fromkeys(names):
            key = siblings.get(normalize_name(name), "")
            if not key or key in columns:
                key = re.sub(r"[\W_]+", "_", name.casefold()).strip("_")
                while not key[:1].isalpha() or key in build_specs(expanded):
                    key = f"{role.name}_{key}"
                expanded.append(replace(role, name=key, aliases=(), repeatable=False))
            columns[key] = name
            selected.append(key)
    return expanded, columns, selected


def check_measurement_column(table: RawTable, index: int) -> None:
    """Raise `InputError` if the column at `index` holds errors or signal-to-noise ratios."""
    name = table.names[index]
    errors = {spelling for other in table.names if other for spelling in list_error_spellings(other)}
    is_error = normalize_name(name) in errors or not set(ERROR_WORDS).isdisjoint(split_words(name))
    if table.has_header and (is_error or _SIGNAL_TO_NOISE.search(name)):
        raise InputError(
            f"{table.source}, column '{name}': it holds "
            f"{'errors' if is_error else 'signal-to-noise ratios'}, "
            "not measurements. Leave it out of --column, or rename it."
        )
