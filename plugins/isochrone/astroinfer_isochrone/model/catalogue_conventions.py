"""Conventions of star catalogues that decide what a column means: letter case, flags and data releases."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from astroinfer.sdk import InputError
from astroinfer_isochrone.model.bands import BANDS, SPECTROSCOPIC_CHANNELS
from astroinfer_isochrone.model.galaxy import KINEMATIC_ERRORS
from astroinfer_isochrone.model.observables import LOGARITHMIC_CHANNELS

type Columns = dict[str, np.ndarray]

_DR2_NAMES = {f"gaia_{band}": f"gaia_dr2_{band}" for band in ("g", "bp", "rp")} | {
    colour: f"dr2_{colour}" for colour in ("bp_rp", "bp_g", "g_rp")
}
# The brightest absolute magnitudes, with a margin. A parallax in arcseconds, read as mas, subtracts 15.
_BRIGHTEST_STAR, _BRIGHTEST_COOL_DWARF = -10.0, -3.0
_MAX_SEISMIC_LOGG_ERROR, _MAX_ALPHA, _MAX_RADIAL_VELOCITY = 0.04, 1.0, 1500.0
_STATE_BY_LABEL = {
    label: state
    for state, labels in {
        "dwarf": "dwarf ms mainsequence",
        "subgiant": "subgiant sg sgb",
        "not_clump": "notclump",
        "rgb": "rgb agb rgbagb redgiantbranch 1",
        "clump": "clump rc redclump heb cheb hb 2cl rc2 rc2cl secondaryclump 2",
    }.items()
    for label in labels.split()
}


def select_bands(names: Sequence[str]) -> dict[str, str]:
    """Return, by role, the columns whose passband follows from their case or from the other `names`."""
    present, selected = set(names), {}
    lower_case = {name.lower(): name for name in names}
    # Alone, r or z may be a distance and i an inclination. Together they are Sloan's or Pan-STARRS's bands.
    if {"g", "r", "i"} <= lower_case.keys() and ({"g", "r", "i"} <= present or "z" in lower_case):
        survey = "ps1" if "y" in lower_case and "u" not in lower_case else "sdss"
        bands = [band for band in "ugrizy" if band in lower_case and f"{survey}_{band}" in BANDS]
        selected |= {f"{survey}_{band}": band if band in present else lower_case[band] for band in bands}
    # VizieR writes Johnson-Cousins bands and Gaia's G in upper case, and Sloan's in lower case.
    for suffix in ("mag", ""):
        has_johnson = {f"B{suffix}", f"V{suffix}"} <= present and f"Z{suffix}" not in present
        has_sloan = not present.isdisjoint(f"{band}{suffix}" for band in "gri")
        if has_johnson:
            selected |= {
                f"bessell_{band.lower()}": band + suffix for band in "UBVRI" if band + suffix in present
            }
        is_title_case = not has_johnson and not present.isdisjoint(f"{band}{suffix}" for band in "RIZ")
        if f"G{suffix}" in present and (suffix or has_johnson or has_sloan) and not is_title_case:
            selected["gaia_g"] = f"G{suffix}"
    return selected


def is_gaia_like(columns: Columns) -> bool:
    """Whether ``gmag`` is brighter than V in red stars, as Gaia's G is and Sloan's g cannot be."""
    if not {"gmag", "bessell_b", "bessell_v"} <= columns.keys():
        return False
    differences = (columns["gmag"] - columns["bessell_v"])[columns["bessell_b"] - columns["bessell_v"] > 0.5]
    return bool((differences < 0).sum() > np.isfinite(differences).sum() / 2)


def blank_upper_limits(columns: Columns) -> list[str]:
    """Blank the 2MASS magnitudes that the quality flag marks as upper limits on the flux; return a note."""
    if (flags := columns.pop("2mass_quality", None)) is None:
        return []
    counts = []
    for band_names in (("2mass_j", "2mass_h", "2mass_ks"), tuple(f"wise_w{i}" for i in range(1, 5))):
        for index, band in enumerate(band_names):  # WISE's flag has the same name, and four letters.
            is_limit = (np.strings.str_len(flags) == len(band_names)) & np.isin(
                np.strings.slice(flags, index, index + 1), ("U", "X")
            )
            if band in columns and (count := int(np.isfinite(columns[band][is_limit]).sum())):
                columns[band] = np.where(is_limit, np.nan, columns[band])
                counts.append(f"{count:,} of {band}")
    return [
        f"Magnitudes flagged as upper limits are not detections, and are left out: {', '.join(counts)}."
    ] * bool(counts)


def drop_gaia_parameters(columns: Columns) -> list[str]:
    """Drop Teff, log g and [Fe/H] that have no errors from a Gaia table; return a note.

    Gaia derives them from the photometry and the parallax, which are fitted themselves.
    """
    names = [name for name in SPECTROSCOPIC_CHANNELS if name in columns and f"{name}_error" not in columns]
    if not (names and {"gaia_g", "parallax_error"} <= columns.keys()):
        return []
    for name in names:
        del columns[name]
    return [
        f"{', '.join(names)}: no errors are given, so not fitted. --column {names[0]}_error=NAME names them."
    ]


def drop_derived_columns(columns: Columns) -> list[str]:
    """Drop the further observables that have no errors, and a log g derived from νmax; return notes."""
    names = [name for name in LOGARITHMIC_CHANNELS if name in columns and f"{name}_error" not in columns]
    for name in names:
        del columns[name]
    notes = [
        f"{name} has no errors, so it is not fitted. --column {name}_error=NAME names them." for name in names
    ]
    if {"numax", "logg", "logg_error"} <= columns.keys():
        has_numax = (columns["numax"] > 0) & np.isfinite(columns["numax_error"])
        if (is_seismic := has_numax & (columns["logg_error"] < _MAX_SEISMIC_LOGG_ERROR)).any():
            columns["logg"] = np.where(is_seismic, np.nan, columns["logg"])
            notes.append(
                f"A log g more precise than {_MAX_SEISMIC_LOGG_ERROR} comes from numax, so only numax is "
                "fitted."
            )
    return notes


def read_evolutionary_states(columns: Columns, source: str) -> list[str]:
    """Convert ``evolutionary_state`` or ``clump`` to a key of `observables.STATE_VALUES`; return a note."""
    if (is_clump := columns.pop("clump", None)) is not None:
        columns.setdefault(
            "evolutionary_state", np.select([is_clump == 1, is_clump == 0], ["clump", "not_clump"], "")
        )
    if "evolutionary_state" not in columns:
        return []
    labels, inverse = np.unique(columns["evolutionary_state"], return_inverse=True)
    keys = [re.sub(r"\.0*$|[\s_/-](?!\d)", "", label.lower()) for label in labels.tolist()]
    if {"0", "1"} <= set(keys) and "2" not in keys:
        raise InputError(
            f"{source}: evolutionary_state is 0 or 1, and 1 would mean the red-giant branch. If it means the "
            "clump, give --column clump=NAME --column evolutionary_state=none."
        )
    states = [_STATE_BY_LABEL.get(key, "") for key in keys]
    columns["evolutionary_state"] = np.array(states)[inverse]
    unknown = [
        f"'{label}'" for label, state in zip(labels.tolist(), states, strict=True) if label and not state
    ]
    return [f"These evolutionary states count as unknown: {', '.join(unknown[:6])}."] * bool(unknown)


def select_abundances(columns: Columns, column_names: Mapping[str, str]) -> list[str]:
    """Keep ``alpha_fe`` only beside an [Fe/H], since [M/H] already includes the α elements; return a note."""
    if "alpha_fe" not in columns:
        return []
    name = column_names.get("feh", "")
    if "feh" in columns and not re.search(r"(?<![a-z])m[\W_]?h(?![a-z])", name.lower()):
        alpha = columns["alpha_fe"]
        columns["alpha_fe"] = np.where(np.abs(alpha) < _MAX_ALPHA, alpha, np.nan)
        return ["[Fe/H] and [α/Fe] are combined into the models' scaled-solar [M/H] (Salaris et al. 1993)."]
    del columns["alpha_fe"]
    columns.pop("alpha_fe_error", None)
    return [f"'{name}' is taken as [M/H], which includes the α elements, so [α/Fe] is not used."] * bool(name)


def select_kinematics(columns: Columns, is_used: bool) -> list[str]:
    """Keep the proper motions and radial velocities if `is_used` and there are positions; return a note."""
    names = [name for name in KINEMATIC_ERRORS if name in columns]
    if "radial_velocity" in columns:
        velocity = columns["radial_velocity"]
        columns["radial_velocity"] = np.where(np.abs(velocity) < _MAX_RADIAL_VELOCITY, velocity, np.nan)
    if names and is_used and "l" in columns:
        return [f"{', '.join(names)}: used to weigh the Galaxy's populations, and the distance."]
    for name in names:
        del columns[name]
        columns.pop(f"{name}_error", None)
    return [f"{', '.join(names)}: not used, for want of positions."] * bool(names and is_used)


def identify_gaia_release(columns: Columns, column_names: Mapping[str, str], source: str) -> int:
    """Return the release of the table's Gaia data, from ``designation`` or the column names; by default 3."""
    designations = columns.pop("designation", np.array([])).tolist()
    releases = {
        int(match[1])
        for text in designations
        if (match := re.match(r"Gaia[ _]?E?DR(\d)", text, re.IGNORECASE))
    }
    if not releases.isdisjoint((1, 2)) and releases != {2} and not columns.keys().isdisjoint(_DR2_NAMES):
        raise InputError(
            f"{source}: the designations are of Gaia "
            f"{' and '.join(f'DR{release}' for release in sorted(releases))}, "
            "whose passbands differ. Give DR2 and DR3 rows in separate fits; DR1's passband is not supported."
        )
    if {3, 4} <= releases:
        raise InputError(
            f"{source}: the designations are of Gaia DR3 and DR4, whose parallaxes have different zero "
            "points. Give them in separate fits."
        )
    if "bias" in column_names.get("parallax_offset", "").lower():
        releases = releases or {4}
    return max(releases, default=2 if "gaia_dr2_g" in columns and "gaia_g" not in columns else 3)


def apply_gaia_release(columns: Columns, release: int) -> list[str]:
    """Rename Gaia's bands to those of DR2 if `release` is 2; return a note."""
    names = [name for name in _DR2_NAMES if name in columns]
    if names and release > 3:
        return [f"The table is of Gaia DR{release}. Its magnitudes are compared with DR3's passbands."]
    if not (names and release == 2):
        return []
    for name in names:
        for suffix in ("", "_error"):
            columns.setdefault(_DR2_NAMES[name] + suffix, columns.pop(name + suffix))
    return ["The designations are of Gaia DR2, so its passbands are used."]


def check_parallax_unit(columns: Columns, source: str) -> None:
    """Raise `InputError` if parallaxes of no declared unit would, in mas, make most stars too luminous."""
    parallax, error = columns["parallax"], columns["parallax_error"]
    is_measured = parallax > 3 * error
    if not is_measured.any() or parallax[is_measured].max() >= 1:  # No star is within a parsec.
        return
    magnitudes = np.fmax.reduce(
        [np.full(len(parallax), np.nan), *(columns[band] for band in BANDS if band in columns)]
    )
    absolute = (magnitudes + 5 * np.log10(np.where(is_measured, parallax, np.nan) / 100))[is_measured]
    is_cool_dwarf = np.broadcast_to(
        (columns.get("logg", 0) > 3.8) & (columns.get("teff", 0) < 8000), parallax.shape
    )
    is_impossible = absolute < np.where(is_cool_dwarf[is_measured], _BRIGHTEST_COOL_DWARF, _BRIGHTEST_STAR)
    if is_impossible.mean() > 0.5 or np.median(error[is_measured]) < 0.001:
        raise InputError(
            f"{source} declares no unit for 'parallax', and the values, their errors and the magnitudes "
            "suggest "
            "arcseconds rather than mas. Say which, with --unit parallax=arcsec or --unit parallax=mas."
        )
