"""The label, such as an instrument's name, that all rows of one file share."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from astroinfer.errors import InputError
from astroinfer.tables.load import COMPRESSION_SUFFIXES
from astroinfer.tables.matching import BRACKETS, normalize_name
from astroinfer.tables.raw_table import RawTable
from astroinfer.tables.roles import Dataset, Role

_WORD = re.compile(r"[^\W_]+(?:[.+-][^\W_]+)*")
_GENERIC_WORDS = frozenset(("the", "echelle", "échelle", "spectrograph", "spectrometer", "instrument"))
_NO_SINGLE_NAME = re.compile(
    r"\W*(n/?a|none|null|nan|unknown|undefined)\W*$|.*([,;&]|\b(and|various|multiple|several|mixed)\b)",
    re.IGNORECASE,
)
_MAX_WORDS, _MAX_LENGTH = 2, 24


def get_stem(source: str) -> str:
    """Return a file's name without its format and compression suffixes."""
    path = Path(source)
    return Path(path.stem).stem if path.suffix.lower() in COMPRESSION_SUFFIXES else path.stem


def find_header_label(table: RawTable, role: Role) -> str:
    """Return the short label for `role` that the keywords or columns of `table` imply, or ""."""
    for keyword in role.header_keywords:
        if label := _shorten_label(table.keywords.get(keyword, "")[:200]):
            return label
    names = {normalize_name(BRACKETS.sub("", name)) for name in table.names}
    return next((label for name, label in role.implied_labels if normalize_name(name) in names), "")


def qualify_label(label: str, source: str) -> str:
    """Append the stem of the file `source` to a header's `label` that another input has too."""
    return f"{label}_{'_'.join(_WORD.findall(get_stem(source)))[-_MAX_LENGTH:].strip('_')}"


def match_file_labels(old: Dataset, new: Dataset, role: str) -> Dataset:
    """Relabel the files of an update: one that the run has read continues its label, and another does not.

    Parameters
    ----------
    old, new
        The run's data, and the additional data.
    role
        The name of the per-file role.

    Returns
    -------
    Dataset
        `new`, with its labels replaced.
    """
    old_labels, replacements = set(old.columns[role].tolist()), {}
    for source in new.sources:
        stem = get_stem(source)
        label = new.file_labels.get(source, stem)
        name = label.removesuffix(qualify_label("", source)) if source in new.file_labels else ""
        earlier = {
            other_label
            for other, other_label in old.file_labels.items()
            if get_stem(other) == stem and (not name or other_label in (name, qualify_label(name, other)))
        }
        if stem in old_labels and stem not in old.file_labels.values():  # the run was read without the header
            replacements[label] = stem
        elif len(earlier) == 1:
            replacements[label] = earlier.pop()
        elif name and label in old_labels:
            replacements[label] = qualify_label(label, source)
    labels = np.array([replacements.get(label, label) for label in new.columns[role].tolist()])
    file_labels = {source: replacements.get(label, label) for source, label in new.file_labels.items()}
    outdated = describe_file_labels(role, new.file_labels)
    return replace(
        new,
        columns=new.columns | {role: labels},
        file_labels=file_labels,
        notes=(
            *(note for note in new.notes if note not in outdated),
            *describe_file_labels(role, file_labels),
        ),
    )


def describe_file_labels(role: str, file_labels: Mapping[str, str]) -> list[str]:
    """Return a note for each label in `file_labels`, by source, that is not the file's stem."""
    return [
        f"{source}: its '{role}' is {label}, from its header."
        for source, label in file_labels.items()
        if label != get_stem(source)
    ]


def check_prior_labels(names: Iterable[str], data: Dataset, roles: Iterable[Role]) -> None:
    """Raise `InputError` if one of the parameter `names` is indexed by a stem that a header has replaced."""
    for role in (role.name for role in roles if role.per_file and data.file_labels):
        labels = set(data.columns[role].tolist())
        for name in names:
            for source, label in data.file_labels.items():
                if (stem := get_stem(source)) not in labels and name.endswith(f"[{stem}]"):
                    listing = ", ".join(f"{other} is {text}" for other, text in data.file_labels.items())
                    raise InputError(
                        f"Unknown parameter '{name}': the files' headers name the {role} ({listing}). Write "
                        f"{name.removesuffix(f'[{stem}]')}[{label}], or add --column {role}=none to use the "
                        "files' names."
                    )


def _shorten_label(text: str) -> str:
    """Reduce a keyword's value to a name; "" if it is prose, or names no instrument or several."""
    acronyms = re.findall(r"\(([A-Z][A-Z\d-]+)\)", text)
    text = re.sub(r"\(.*?\)|^\w:", " ", text)  # remarks, and a survey's one-letter code
    text = re.sub(r"[ _](N|North|South)\b", r"-\1", text)  # part of the name, as in HARPS North
    if _NO_SINGLE_NAME.match(text):
        return ""
    words = [word for word in _WORD.findall(text) if word.lower() not in _GENERIC_WORDS]
    if len(words) > 1 and acronyms and not any(word.isupper() and len(word) > 2 for word in words):
        words = acronyms[:1]  # of a name that is spelled out
    elif len(words) > _MAX_WORDS:
        proper_names = re.findall(r"([A-Z]\w+) (?i:(?:echelle )?spectrograph)", text)
        words = [word for word in words if word[:3].isupper() and len(word) > 2][:2] or proper_names[:1]
    label = "_".join(words)
    return label if len(label) <= _MAX_LENGTH and any(map(str.isalpha, label)) else ""
