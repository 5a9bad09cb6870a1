"""Normalisation of star catalogue columns to a value and an error for each channel, or NaN."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from astroinfer.sdk import POSITION, InputError, Problem, Role, galactic
from astroinfer_isochrone.model import catalogue_conventions as conventions
from astroinfer_isochrone.model import gaia
from astroinfer_isochrone.model.bands import BANDS, COLOURS, SPECTROSCOPIC_CHANNELS
from astroinfer_isochrone.model.observables import LOGARITHMIC_CHANNELS

Columns = dict[str, np.ndarray]
CHANNELS = (*BANDS, *COLOURS, *SPECTROSCOPIC_CHANNELS, *LOGARITHMIC_CHANNELS, "evolutionary_state")
DEFAULT_MAGNITUDE_ERROR = 0.03
_SATURATED_2MASS_MAGNITUDE, _SATURATED_2MASS_ERROR = 4.0, 0.25
_MISSING_VALUES = (
    -9.99,
    -9.999,
    -99.0,
    -99.9,
    -99.99,
    -99.999,
    -999.0,
    -999.9,
    -9999.0,
    -9999.9,
    -9999.99,
    9999.0,
)
_MISSING_MAGNITUDES = (*_MISSING_VALUES, 0.0, 9.999, 99.0, 99.9, 99.99, 99.999, 999.0)
_SPECTROSCOPIC_SOURCES = ("spec", "adopted", "apogee", "aspcap", "galah", "lamost")
_AMBIGUOUS_BANDS = ("u", "g", "r", "i", "z")
_VALID_RANGES = {"teff": (1000, 5e5), "logg": (-2, 10), "feh": (-8, 2), "parallax": (-1e3, 1e5)}
_VALID_RANGES |= dict.fromkeys(BANDS, (-30, 40)) | dict.fromkeys(COLOURS, (-5, 10))
_VALID_RANGES |= dict.fromkeys(LOGARITHMIC_CHANNELS, (0, 1e8))


def _make_measured_role(
    name: str, aliases: tuple[str, ...], missing_values: tuple[float, ...] = _MISSING_VALUES, **keywords: Any
) -> Role:
    keywords |= {"required": False, "blank": "keep", "error_optional": True, "tolerant": True}
    return Role(name, aliases, measured=True, missing=missing_values, **keywords)


def _make_optional_role(name: str, aliases: tuple[str, ...] = (), **keywords: Any) -> Role:
    return Role(name, aliases, required=False, blank="keep", missing=_MISSING_VALUES, **keywords)


def _list_error_aliases(name: str) -> tuple[str, ...]:
    survey, _, band = name.partition("_")
    if survey == "2mass":
        return tuple(
            f"{prefix}_{kind}" for kind in ("msigcom", "msig_2mass", "cmsig") for prefix in (band, band[0])
        )
    return (f"{band}sigmpro",) if survey == "wise" else ()


def _qualify_names(names: tuple[str, ...], sources: tuple[str, ...]) -> tuple[str, ...]:
    """Return `names` without the first, and all of them with each source as a suffix or prefix."""
    qualified = (
        form.format(name, source) for source in sources for name in names for form in ("{0}_{1}", "{1}_{0}")
    )
    return (*names[1:], *qualified)


ROLES = (
    _make_optional_role(
        "id", ("source_id", "dr3_source_id", "name", "star", "kic", "tic", "hip"), kind="label"
    ),
    _make_measured_role(
        "teff", _qualify_names(("teff", "t_eff"), _SPECTROSCOPIC_SOURCES), (*_MISSING_VALUES, 0.0), unit="K"
    ),
    _make_measured_role("logg", _qualify_names(("logg", "log_g"), ("seis", *_SPECTROSCOPIC_SOURCES))),
    _make_measured_role(
        "feh",
        _qualify_names(("feh", "fe_h", "f_h", "m_h", "metallicity"), _SPECTROSCOPIC_SOURCES),
        description="compared with the surface value; a column named as [M/H] gets no α correction",
    ),
    _make_measured_role(
        "parallax",
        _qualify_names(
            ("parallax", "plx", "varpi"),
            ("gaia", "gaiadr3", "gaiaedr3", "dr3", "edr3", "hip", "corr", "corrected"),
        ),
        unit="mas",
        description="as measured; it may be negative",
    ),
    *(
        _make_measured_role(n, b.aliases, _MISSING_MAGNITUDES, error_aliases=_list_error_aliases(n))
        for n, b in BANDS.items()
    ),
    *(
        _make_measured_role(
            f"{band}mag",
            (band,) * (band == "g"),
            _MISSING_MAGNITUDES,
            description="its survey follows from the others",
        )
        for band in _AMBIGUOUS_BANDS
    ),
    _make_measured_role("ymag", (), _MISSING_MAGNITUDES, description="Pan-STARRS y"),
    *(_make_measured_role(name, ("j_k",) * (name == "j_ks")) for name in COLOURS),
    *(
        _make_optional_role(
            f"gaia_{band}_flux_over_error", (f"phot_{band}_mean_flux_over_error", f"rf{band}")
        )
        for band in ("g", "bp", "rp")
    ),
    _make_optional_role(
        "designation", ("dr2name",), kind="label", description="'Gaia DR2 ...' selects DR2's passbands"
    ),
    _make_optional_role(
        "2mass_quality",
        ("ph_qual", "tmass_ph_qual", "ph_qual_2mass", "qflg"),
        kind="label",
        description="U marks an upper limit, which is left out",
    ),
    _make_measured_role(
        "parallax_offset",
        ("tentative_parallax_bias", "parallax_zero_point"),
        unit="mas",
        description="measured less true; its error adds to the parallax's",
    ),
    _make_optional_role(
        "parallax_over_error", ("rplx",), description="shows whether the parallax was corrected"
    ),
    _make_optional_role("nu_eff", ("nu_eff_used_in_astrometry",), description="for Gaia's zero point"),
    _make_optional_role("pseudocolour", ("pseudocolor", "pscol"), description="likewise"),
    _make_optional_role("ruwe", ("gaia_ruwe", "ruwe_gaia"), description="evidence of a companion"),
    *POSITION,
)
STAR_ROLES = (
    *ROLES,
    _make_measured_role(
        "alpha_fe", ("alp_fe", "a_fe", "alpha_m", "α_fe"), description="converts [Fe/H] to [M/H]"
    ),
    _make_measured_role("numax", ("nmax", "νmax"), unit="uHz"),
    _make_measured_role("delta_nu", ("dnu", "Δν"), unit="uHz"),
    _make_optional_role(
        "evolutionary_state",
        ("evol_state", "ev_state", "evol_stage", "phase"),
        kind="label",
        description="dwarf, subgiant, rgb, agb or clump; or 1 for rgb and 2 for clump",
    ),
    _make_optional_role("clump", description="1 for a clump star, and 0 for any other"),
    _make_measured_role("radius", (), unit="solRad"),
    _make_measured_role("luminosity", (), unit="solLum"),
    _make_measured_role("density", ("rho_star", "stellar_density"), unit="g/cm3"),
    _make_measured_role("pmra", ("pm_ra_cosdec", "pmra_cosdec"), unit="mas/yr", description="times cos(dec)"),
    _make_measured_role("pmdec", ("pmde",), unit="mas/yr"),
    _make_measured_role(
        "radial_velocity",
        ("rv", "vrad", "vlos", "vhelio", "vhelio_avg"),
        unit="km/s",
        description="heliocentric",
    ),
    _make_measured_role("ebv_prior", (), description="the centre of this star's prior on E(B-V)"),
    _make_optional_role("distance_true", unit="pc", description="for simulate only: kept as the truth"),
    _make_optional_role("ebv_true", description="likewise"),
)


def parse_channel_list(value: Any) -> list[str]:
    """Parse the option ``use``: channel names, as a list or separated by commas or spaces."""
    names = value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()
    names = [str(name).lower() for name in names]
    if not names or not set(names) <= {*CHANNELS, "parallax"}:
        raise ValueError(f"a list from: parallax, {', '.join(CHANNELS)}")
    return names


def list_channels(columns: Mapping[str, np.ndarray]) -> tuple[str, ...]:
    """Return the names of the observables in prepared `columns`, except the parallax."""
    return tuple(name for name in CHANNELS if name in columns)


def prepare_columns(problem: Problem) -> Problem:
    """Return `problem` with canonical band names, their errors, NaN for invalid values, and l and b."""
    columns, notes = dict(problem.data.columns), list(problem.data.notes)
    source, requested = ", ".join(problem.data.sources) or "The table", problem.options["use"]
    _resolve_ambiguous_bands(columns, source, notes)
    _add_gaia_errors(columns)
    notes += conventions.blank_upper_limits(columns)
    _convert_colours_to_bands(columns, source)
    notes += conventions.drop_gaia_parameters(columns) if not requested else []
    notes += conventions.drop_derived_columns(columns) if not requested else []
    notes += conventions.read_evolutionary_states(columns, source)
    notes += conventions.select_abundances(columns, problem.data.column_names)
    for name in (name for name in requested or () if name not in columns):
        raise InputError(f"{source} has no column for '{name}', which the option use names.")
    default_error_names, dropped = [], []
    for name in (name for name in (*CHANNELS, "parallax") if name in columns):
        value, error = columns.pop(name), columns.pop(f"{name}_error", None)
        if name == "evolutionary_state":
            columns |= {name: value} if not requested or name in requested else {}
            continue
        # Keep empty columns, or a star's draws would depend on the other rows of its catalogue chunk.
        drop_if_empty = problem.model.name == "cluster" or (error is None and name not in (*BANDS, *COLOURS))
        if (requested and name not in requested) or (drop_if_empty and np.isnan(value).all()):
            continue
        if error is None:
            if name not in BANDS and name not in COLOURS:
                raise InputError(
                    f"{source}: no column for '{name}_error'. Add one, name it with --column "
                    f"{name}_error=NAME, or list the measurements to fit with --set use=NAME,NAME."
                )
            is_saturated = name.startswith("2mass") & (value < _SATURATED_2MASS_MAGNITUDE)
            error = np.where(is_saturated, _SATURATED_2MASS_ERROR, DEFAULT_MAGNITUDE_ERROR)
            default_error_names.append(name)
        low, high = _VALID_RANGES[name]
        is_valid = (value > low) & (value < high) & (error < (5 if name in BANDS else np.inf))
        if count := int((np.isfinite(value) & ~is_valid).sum()):
            dropped.append(f"{count:,} of {name}")
        columns[name], columns[f"{name}_error"] = (
            np.where(is_valid, array, np.nan) for array in (value, error)
        )
    release = conventions.identify_gaia_release(columns, problem.data.column_names, source)
    notes += conventions.apply_gaia_release(columns, release)
    if "parallax" in columns and "parallax" not in problem.data.units:
        conventions.check_parallax_unit(columns, source)
    used = [
        name
        for name in (*list_channels(columns), "parallax")
        if name in columns and _has_values(columns[name])
    ]
    if not used:
        raise InputError(
            f"{source} has no measurement of a star that is recognised. `astroinfer models "
            f"{problem.model.name}` lists the spellings; name others with --column ROLE=NAME."
        )
    notes.append(f"The measurements used are {', '.join(used)}.")
    if default_error_names:
        notes.append(
            f"No errors are given for {', '.join(default_error_names)}: {DEFAULT_MAGNITUDE_ERROR} mag is "
            "assumed."
        )
    if dropped:
        notes.append(f"Values with no usable error, or impossible ones, are left out: {', '.join(dropped)}.")
    if (position := galactic(columns)) is not None:
        columns["l"], columns["b"] = position
    notes += conventions.select_kinematics(columns, is_used=not requested)
    # A user who sets a cluster's zero point has taken charge of it.
    offset = problem.options["parallax_offset"]
    offset = 0.0 if offset == "auto" and problem.has_prior("parallax_zero") else offset
    notes += gaia.add_parallax_offset(columns, problem.data.column_names, release, offset)
    notes += gaia.correct_saturation(columns, problem.data.column_names, release)
    return replace(problem, data=replace(problem.data, columns=columns, notes=tuple(dict.fromkeys(notes))))


def _has_values(column: np.ndarray) -> bool:
    return bool((column != "" if column.dtype.kind in "UT" else np.isfinite(column)).any())


def _rename_column(columns: Columns, old: str, new: str) -> None:
    """Rename a column and its error. If `new` exists, drop `old`, so that the band is not counted twice."""
    moved = {new + suffix: columns.pop(old + suffix) for suffix in ("", "_error") if old + suffix in columns}
    if new not in columns:
        columns |= moved


def _resolve_ambiguous_bands(columns: Columns, source: str, notes: list[str]) -> None:
    """``gmag`` is Gaia's G in some catalogues and Sloan's g in others, and ``rmag`` may be Cousins's R."""
    _rename_column(columns, "ymag", "ps1_y")
    ambiguous = [band for band in _AMBIGUOUS_BANDS if f"{band}mag" in columns]
    has_gaia_colour = "gaia_g" not in columns and not {
        "gaia_bp",
        "gaia_rp",
        "bp_rp",
        "bp_g",
        "g_rp",
    }.isdisjoint(columns)
    has_sloan_band, other_bands = (
        bool({"r", "i", "z"} & set(ambiguous)),
        [band for band in ambiguous if band != "g"],
    )
    if "g" in ambiguous and has_gaia_colour and not has_sloan_band:
        _rename_column(columns, "gmag", "gaia_g")
        ambiguous = other_bands
    if not ambiguous:
        return
    if "z" in ambiguous or ("g" in ambiguous and has_sloan_band):
        survey = "ps1" if "ps1_y" in columns else "sdss"
    else:
        survey = "bessell" if "g" not in ambiguous and "bessell_v" in columns else ""
    if not survey or (
        "g" in ambiguous and ((has_gaia_colour and "z" not in ambiguous) or conventions.is_gaia_like(columns))
    ):
        band = "g" if "g" in ambiguous else ambiguous[0]
        choices = [
            name
            for name in (f"gaia_{band}", f"sdss_{band}", f"ps1_{band}", f"bessell_{band}")
            if name in BANDS
        ]
        raise InputError(
            f"{source}: the survey of '{band}mag' is ambiguous. Specify it with "
            f"{' or '.join(f'--column {name}=NAME' for name in choices)}."
        )
    names = {f"{band}mag": f"{survey}_{band}".replace("ps1_u", "sdss_u") for band in ambiguous}
    for old, new in names.items():
        _rename_column(columns, old, new)
    notes.append(
        f"{', '.join(names)}: taken as {', '.join(names.values())}. --column ROLE=NAME chooses others."
    )


def _add_gaia_errors(columns: Columns) -> None:
    errors = {}
    for band in ("gaia_g", "gaia_bp", "gaia_rp"):
        if (ratio := columns.pop(f"{band}_flux_over_error", None)) is not None:
            errors[band] = 2.5 / np.log(10) / np.where(ratio > 0, ratio, np.nan)
            columns.setdefault(f"{band}_error", errors[band])
    for name, (first, second) in COLOURS.items():
        if name in columns and first in errors and second in errors:
            columns.setdefault(f"{name}_error", np.hypot(errors[first], errors[second]))


def _convert_colours_to_bands(columns: Columns, source: str) -> None:
    """Replace a colour by its second band if one band is present, so that no measurement counts twice."""
    if "g_rp" in columns and np.nanmin(columns["g_rp"], initial=np.inf) > 3 and "gaia_rp" not in columns:
        raise InputError(
            f"{source}: g_rp has a minimum above 3, too large for a colour. If it is the RP magnitude, add "
            "--column gaia_rp=NAME."
        )
    for name in [name for name in COLOURS if name in columns] * 2:
        first, second = COLOURS[name]
        if name not in columns or (first not in columns and second not in columns):
            continue
        colour, error = columns.pop(name), columns.pop(f"{name}_error", None)
        for known, new, sign in ((first, second, -1), (second, first, 1)):
            if new not in columns:
                columns[new] = columns[known] + sign * colour
                if error is not None:
                    columns.setdefault(f"{new}_error", error)
    if {"bp_rp", "bp_g", "g_rp"} <= columns.keys():
        del columns["bp_rp"]
    for name in [f"{name}_error" for name in CHANNELS if name not in columns]:
        columns.pop(name, None)
