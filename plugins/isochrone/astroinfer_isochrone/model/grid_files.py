"""Readers for isochrone files in the download formats of MIST, PARSEC, BaSTI and Dartmouth."""

import glob
import gzip
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from astroinfer.sdk import InputError
from astroinfer_isochrone.model import phases
from astroinfer_isochrone.model.bands import BANDS
from astroinfer_isochrone.model.grid import Grid, load_bundled_grid

Rows = dict[str, np.ndarray]
MAX_BYTES, MAX_ISOCHRONES = 2**30, 5000
_COLUMN_ALIASES = {
    "mass": ("initial_mass", "Mini", "M/Mo(ini)", "M/Mo"),
    "log_teff": ("log_Teff", "logTe", "LogTeff"),
    "log_l": ("log_L", "logL", "log(L/Lo)", "LogL/Lo"),
    "logg": ("log_g", "logg", "LogG"),
}
_BASTI_LINES = (419, 1289, 1299, 1949, 2099)  # of the same stages as `phases.PRIMARY_EEPS`
_DARTMOUTH_TURN_OFF = 150
_COARSE_AGE_STEP, _COARSE_FEH_STEP = 0.15, 0.55


def parse_grid_option(value: Any) -> str | list[str]:
    """Parse the option ``grid``: ``mist``, or files, directories and patterns, as absolute paths."""
    if str(value).strip().lower() == "mist":
        return "mist"
    if not isinstance(value, list | tuple):
        value = [value] if Path(str(value)).expanduser().exists() else str(value).split(",")
    paths = []
    for pattern in (Path(str(pattern).strip()).expanduser() for pattern in value):
        matches = [pattern] if pattern.exists() else [Path(name) for name in sorted(glob.glob(str(pattern)))]
        file_groups = (sorted(path.iterdir()) if path.is_dir() else [path] for path in matches)
        files = [
            file
            for group in file_groups
            for file in group
            if file.is_file() and not file.name.startswith(".")
        ]
        if not files:
            raise ValueError(f"mist, or files of isochrones; there is none at {pattern}")
        paths += [str(file.resolve()) for file in files]
    return list(dict.fromkeys(paths))


def load_grid(option: str | list[str]) -> Grid:
    """Load the grid that the parsed `option` names. Grids are cached by path and modification time."""
    if option == "mist":
        return load_bundled_grid()
    return _read_grid_files(tuple((path, Path(path).stat().st_mtime_ns) for path in option))


@lru_cache(maxsize=2)
def _read_grid_files(files: tuple[tuple[str, int], ...]) -> Grid:
    isochrones: dict[tuple[float, float], Rows] = {}
    families = set()
    for path in (Path(name) for name, _ in files):
        try:
            for family, feh, log_age, rows in _read_isochrones(path):
                if not (all(np.isfinite(x).all() for x in rows.values()) and 4 < log_age < 11):
                    raise ValueError("it has non-finite values, or a log age outside 4 to 11")
                if isochrones.setdefault((round(feh, 3), round(log_age, 8)), rows) is not rows:
                    raise ValueError(f"[Fe/H] {feh:g} at log age {log_age:.3f} is given twice")
                if len(isochrones) > MAX_ISOCHRONES:
                    raise ValueError(f"a grid has at most {MAX_ISOCHRONES:,} isochrones")
                families.add(family)
        except (OSError, EOFError, ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"{path.name} cannot be read as isochrones: {error}. Give whole files of MIST, PARSEC, "
                "BaSTI or Dartmouth, as downloaded."
            ) from None
    if len(families) != 1:
        raise InputError(
            f"The grid must be of one kind of model, not {' and '.join(sorted(families)) or 'none'}."
        )
    return _assemble_grid(families.pop(), isochrones)


def _assemble_grid(family: str, isochrones: dict[tuple[float, float], Rows]) -> Grid:
    fehs = sorted({feh for feh, _ in isochrones})
    ages = sorted({age for _, age in isochrones if all((feh, age) in isochrones for feh in fehs)})
    if not ages:
        raise InputError("The grid's metallicities have no age in common. Download the same ages for each.")
    names = [
        name for name in next(iter(isochrones.values())) if all(name in rows for rows in isochrones.values())
    ]
    file_bands = [name for name in names if name in BANDS]
    notes = [
        f"The grid is {family}, with [Fe/H] {fehs[0]:g} to {fehs[-1]:g} and log age {ages[0]:g} to "
        f"{ages[-1]:g}; the priors are truncated to that range. Its own bands are "
        f"{', '.join(file_bands) or 'none'}; others, and extinction, use MIST's bolometric corrections."
    ]
    for name, nodes, coarse_step in (("log age", ages, _COARSE_AGE_STEP), ("[Fe/H]", fehs, _COARSE_FEH_STEP)):
        if (step := np.diff(nodes).max(initial=0)) > coarse_step:
            notes.append(
                f"The grid has a step of {step:.2f} in {name}, across which interpolation is inaccurate."
            )
    fehs, ages = (nodes * 2 if len(nodes) == 1 else nodes for nodes in (fehs, ages))
    columns = {
        name: np.array([[isochrones[feh, age][name] for age in ages] for feh in fehs]) for name in names
    }
    return Grid(family, np.array(fehs), np.array(ages), columns, tuple(notes))


def _read_isochrones(path: Path) -> Iterator[tuple[str, float, float, Rows]]:
    """Yield each isochrone's model family, [Fe/H], log age, and columns at the common phases."""
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError("it is over 1 GiB")
    text, header = data.decode("utf-8-sig", "replace"), ""
    for comments, body in re.findall(r"((?:^[ \t]*#.*\n\s*)+)((?:^[^#\n]*\n?)*?)(?=^[ \t]*#|\Z)", text, re.M):
        if not body.strip():
            continue
        header, table = header or comments, np.loadtxt(body.splitlines(), ndmin=2)
        lines = [line.strip(" \t#").split() for line in comments.splitlines()]
        names = next((line for line in reversed(lines) if set(line) & set(_COLUMN_ALIASES["mass"])), None)
        if names is None or len(names) != table.shape[1]:
            raise ValueError("no line names its columns")
        yield from _parse_block(header, comments, dict(zip(names, table.T, strict=True)))
    if not header:
        raise ValueError("it has no table")


def _parse_block(header: str, comments: str, raw: Rows) -> Iterator[tuple[str, float, float, Rows]]:
    rows = {
        canonical: raw[name] for canonical, names in _COLUMN_ALIASES.items() for name in names if name in raw
    }
    av_match = re.search(r"\bAv\s*=\s*([\d.]+)", header)
    if not (av_match and float(av_match[1].rstrip("."))):  # ignore magnitudes that already include extinction
        rows |= {band: raw[name] for name in raw if (band := _identify_band(name, header))}
    if "initial_mass" in raw:
        rows |= {name: raw[key] for name, key in (("eep", "EEP"), ("surface_feh", "[Fe/H]")) if key in raw}
        age = (
            raw["log10_isochrone_age_yr"]
            if "log10_isochrone_age_yr" in raw
            else np.log10(raw["isochrone_age_yr"])
        )
        yield (
            "MIST",
            _parse_header_table(header, "[Fe/H]"),
            age[0],
            phases.resample_by_eep(_select_rows(rows, raw["EEP"] <= 808), raw["EEP"][raw["EEP"] <= 808]),
        )
    elif "Mini" in raw:
        age = raw["logAge"] if "logAge" in raw else np.log10(raw["Age"])
        feh = raw["MH"] if "MH" in raw else np.log10(raw["Zini"] / 0.0152)
        for pair in np.unique([feh, age], axis=1).T:
            is_selected = (feh == pair[0]) & (age == pair[1]) & (raw["label"] <= 7)
            primary_rows = [np.flatnonzero(raw["label"][is_selected] <= label)[-1] for label in (1, 3, 6, 7)]
            yield (
                "PARSEC",
                pair[0],
                pair[1],
                phases.resample_by_primary_eeps(
                    _select_rows(rows, is_selected),
                    [*primary_rows[:2], primary_rows[1] + 1, *primary_rows[2:]],
                ),
            )
    elif "M/Mo(ini)" in raw:
        rows["logg"] = 4.438 + np.log10(raw["M/Mo(fin)"]) - rows["log_l"] + 4 * (rows["log_teff"] - 3.7613)
        metallicity, myr = (_parse_assignment(comments, name) for name in ("[M/H]", "Age (Myr)"))
        if len(rows["mass"]) != _parse_assignment(comments, "Np"):
            raise ValueError("it has fewer rows than its header says")
        yield (
            "BaSTI",
            metallicity,
            float(np.log10(myr)) + 6,
            phases.resample_by_primary_eeps(rows, _BASTI_LINES),
        )
    else:
        primary_rows = [int(np.searchsorted(raw["EEP"], _DARTMOUTH_TURN_OFF)), *[len(raw["EEP"])] * 4]
        if len(rows["mass"]) != _parse_assignment(comments, "EEPS"):
            raise ValueError("it has fewer rows than its header says")
        yield (
            "Dartmouth",
            _parse_header_table(header, "[Fe/H]"),
            np.log10(_parse_assignment(comments, "AGE")) + 9,
            phases.resample_by_primary_eeps(rows, primary_rows),
        )


def _select_rows(rows: Rows, mask: np.ndarray) -> Rows:
    return {name: column[mask] for name, column in rows.items()}


def _parse_assignment(comments: str, name: str) -> float:
    if not (match := re.search(re.escape(name) + r" ?=\s*([-+.\d]+)", comments)):
        raise ValueError(f"its header gives no {name}")
    return float(match[1])


def _parse_header_table(header: str, name: str) -> float:
    """Return the number on the line below `name` in `header`."""
    lines = [line.strip(" \t#").split() for line in header.splitlines()]
    for line, next_line in pairwise(lines):
        if name in line and len(line) == len(next_line):
            return float(next_line[line.index(name)])
    raise ValueError(f"its header gives no {name}")


def _identify_band(column: str, header: str) -> str | None:
    """Return the band in `column`, or None. A bare letter requires `header` to name its system."""
    if exact_matches := [name for name, band in BANDS.items() if band.mist == column]:
        return exact_matches[0]
    letter, system = column.removesuffix("mag").removeprefix("Gaia_").removeprefix("G_"), header.lower()
    gaia = "gaia" if "dr3" in system else "gaia_dr2" if "dr2" in system else ""
    for survey, letters, is_in_header in (
        (gaia, ("G", "BP", "RP"), "gaia" in system),
        ("2mass", ("J", "H", "Ks"), "2mass" in system),
        ("bessell", ("U", "B", "V", "R", "I"), "ubv" in system or "johnson" in system),
        ("sdss", ("u", "g", "r", "i", "z"), "sdss" in system or "sloan" in system),
        ("ps1", ("gP1", "rP1", "iP1", "zP1", "yP1"), True),
        ("wise", ("W1", "W2", "W3", "W4"), "wise" in system),
    ):
        if survey and is_in_header and letter in letters:
            return f"{survey}_{letter.removesuffix('P1').lower()}"
    return None
