"""Gaia's known systematic errors: the parallax zero point, underestimated errors, and saturation."""

import re
from collections.abc import Mapping

import numpy as np

from astroinfer.sdk import unit_vectors
from astroinfer_isochrone.model.binaries import get_usable_ruwe

type Columns = dict[str, np.ndarray]

# By release, the global zero point and its scatter from star to star, in mas (Lindegren et al. 2018, 2021).
_GLOBAL_ZERO_POINTS = {2: (-0.029, 0.04), 3: (-0.017, 0.02)}
_UNKNOWN_ZERO_POINT, _RESIDUAL_ZERO_POINT_ERROR = (0.0, 0.02), 0.01
_ECLIPTIC_POLE = unit_vectors(96.384, 29.811)  # Galactic
# Lindegren et al. (2021), tables 9 and 10, in µas. Each row is a term in colour and one in ecliptic latitude.
_MAGNITUDE_KNOTS = (6.0, 10.8, 11.2, 11.8, 12.2, 12.9, 13.1, 15.9, 16.1, 17.5, 19.0, 20.0, 21.0)
_FIVE_PARAMETER_TERMS = {
    (0, 0): (-26.98, -27.23, -30.33, -33.54, -13.65, -19.53, -37.99, -38.33,
             -31.05, -29.18, -18.4, -12.65, -18.22),
    (0, 1): (-9.62, -3.07, -9.23, -10.08, -0.07, -1.64, 2.63, 5.61, 2.83, -0.09, 5.98, -4.57, -15.24),
    (0, 2): (27.4, 23.04, 9.08, 13.28, 9.35, 15.86, 16.14, 15.42, 8.59, 2.41, -6.46, -7.46, -18.54),
    (1, 0): (-25.1, 35.3, -88.4, -126.7, -111.4, -66.8, -5.7, 0, 0, 0, 0, 0, 0),
    (1, 1): (0, 15.7, -11.8, 11.6, 40.6, 20.6, 14, 18.7, 15.5, 24.5, 5.5, 97.9, 128.2),
    (2, 0): (-1257, -1257, -1257, -1257, -1257, -1257, -1257, -1189, -1404, -1165, 0, 0, 0),
    (3, 0): (0, 0, 0, 0, 0, 0, 107.9, 243.8, 105.5, 189.7, 0, 0, 0),
    (4, 0): (0, 0, 0, 0, 0, 0, 104.3, 155.2, 170.7, 325, 276.6, 0, 0),
}  # fmt: skip
_SIX_PARAMETER_TERMS = {
    (0, 0): (-27.85, -28.91, -26.72, -29.04, -12.39, -18.99, -38.29, -36.83,
             -28.37, -24.68, -15.32, -13.73, -29.53),
    (0, 1): (-7.78, -3.57, -8.74, -9.69, -2.16, -1.93, 2.59, 4.2, 1.99, -1.37, 4.01, -10.92, -20.34),
    (0, 2): (27.47, 22.92, 9.36, 13.63, 10.23, 15.9, 16.2, 15.76, 9.28, 3.52, -6.03, -8.3, -18.74),
    (1, 0): (-32.1, 7.7, -30.3, -49.4, -92.6, -57.2, -10.5, 22.3, 50.4, 86.8, 29.2, -74.4, -39.5),
    (1, 1): (14.4, 12.6, 5.6, 36.3, 19.8, -8, 1.4, 11.1, 17.2, 19.8, 14.1, 196.4, 326.8),
    (1, 2): (9.5, 1.6, 17.2, 17.7, 27.6, 19.9, 0.4, 10, 13.7, 21.3, 0.4, -42, -262.3),
    (2, 0): (-67, -572, -1104, -1129, -365, -554, -960, -1367, -1351, -1380, -563, 536, 1598),
}  # fmt: skip
# Riello et al. (2021), appendix C: the band that measures saturation, its limit, and the correction's
# polynomial.
_SATURATION = {
    "gaia_g": ("gaia_g", 8.0, (-0.09892, 0.059, -0.009775, 0.0004934)),
    "gaia_bp": ("gaia_g", 3.94, (-0.9921, -0.02598, 0.1833, -0.02862)),
    "gaia_rp": ("gaia_rp", 3.45, (-14.94, 14.41, -4.657, 0.503)),
}
_BRIGHTEST_CORRECTED = 2.0
_SATURATION_ERRORS = (
    (2.0, 4.0, 6.0),
    (0.15, 0.03, 0.0),
)  # G, and the further error of all three bands in mag
_CORRECTED_NAME, _OTHER_MISSION_NAME = "corr|zp|zero|debias", "hip|tyc|tgas|hst|vlb|dr1"


def compute_dr3_zero_point(
    magnitude: np.ndarray, nu_eff: np.ndarray, pseudocolour: np.ndarray, sin_latitude: np.ndarray
) -> np.ndarray:
    """Compute the parallax bias of Gaia DR3 (Lindegren et al. 2021).

    Parameters
    ----------
    magnitude
        G. Outside 6 to 21, the bias is that at the limit.
    nu_eff, pseudocolour
        Effective wavenumbers in 1/µm. A source with only a pseudocolour has a six-parameter solution.
    sin_latitude
        The sine of the ecliptic latitude.

    Returns
    -------
    numpy.ndarray
        Measured less true, in mas; NaN where an input is missing.
    """
    latitude_terms, solutions = (1, sin_latitude, sin_latitude**2 - 1 / 3), []
    for terms, nu in (
        (_FIVE_PARAMETER_TERMS, np.clip(nu_eff, 1.1, 1.9)),
        (_SIX_PARAMETER_TERMS, pseudocolour),
    ):
        colour_terms = (1, np.clip(nu - 1.48, -0.24, 0.24), np.clip(1.48 - nu, 0, 0.24) ** 3)
        colour_terms += (np.minimum(nu - 1.24, 0), np.maximum(nu - 1.72, 0))
        solutions.append(
            sum(
                np.interp(magnitude, _MAGNITUDE_KNOTS, values) * colour_terms[j] * latitude_terms[k]
                for (j, k), values in terms.items()
            )
        )
    return np.where(np.isfinite(nu_eff), *solutions) / 1000


def compute_error_inflation(magnitude: np.ndarray) -> np.ndarray:
    """Return true over formal DR3 parallax errors at `magnitude` G (El-Badry et al. 2021, eq. 16)."""
    g = np.clip(np.nan_to_num(magnitude, nan=15.0), 7, 21)
    return np.maximum(0.21 * np.exp(-(((g - 12.65) / 0.9) ** 2)) + 1.141 + 0.004 * g - 0.00062 * g**2, 1)


def correct_parallax(columns: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's parallax less its offset, and the total error, in mas; NaN where it has none."""
    missing = np.full(len(next(iter(columns.values()))), np.nan)
    offset, offset_error = (np.nan_to_num(columns.get(f"parallax_offset{s}", 0.0)) for s in ("", "_error"))
    return columns.get("parallax", missing) - offset, np.hypot(
        columns.get("parallax_error", missing), offset_error
    )


def add_parallax_offset(
    columns: Columns, column_names: Mapping[str, str], release: int, option: str | float
) -> list[str]:
    """Set the columns ``parallax_offset`` and its error, which `correct_parallax` applies; return a note.

    Parameters
    ----------
    columns
        The table, with ``l`` and ``b`` if it has positions. The parallaxes stay as they were read.
    column_names
        By role, the name that each column had in the input.
    release
        Of Gaia.
    option
        ``auto``, or the offset of every row in mas.
    """
    missing = np.full(len(next(iter(columns.values()))), np.nan)
    offset, offset_error = (columns.pop(f"parallax_offset{suffix}", None) for suffix in ("", "_error"))
    has_gaia_column = not columns.keys().isdisjoint(("nu_eff", "pseudocolour", "ruwe")) or release > 3
    ratio, nu_eff, pseudocolour = (
        columns.pop(n, missing) for n in ("parallax_over_error", "nu_eff", "pseudocolour")
    )
    if "parallax" not in columns or option == 0:
        return []
    if option != "auto":
        columns["parallax_offset"] = np.full(len(missing), option)
        return [f"An offset of {option:g} mas is subtracted from every parallax."]
    name, error = column_names.get("parallax", "").lower(), columns["parallax_error"]
    is_corrected = re.search(_CORRECTED_NAME, name) is not None
    if offset is not None and offset_error is not None and not is_corrected:
        columns |= {"parallax_offset": offset, "parallax_offset_error": offset_error}
        return ["The table's parallax_offset is subtracted from each parallax, and its error is added."]
    magnitude = columns.get("gaia_dr2_g" if release == 2 else "gaia_g", missing)
    is_gaia = (
        np.isfinite(magnitude)
        | (has_gaia_column and magnitude is missing)
        | bool(re.search("gaia|dr[234]", name))
    )
    is_gaia &= release > 1 and not re.search(_OTHER_MISSION_NAME, name)
    if offset is None and not is_gaia.any():
        return [
            "The parallaxes are not known to be Gaia's, so they get no zero point. parallax_offset gives one."
        ]

    global_offset, uncertainty = _GLOBAL_ZERO_POINTS.get(release, _UNKNOWN_ZERO_POINT)
    description = f"the table's {column_names.get('parallax_offset', 'parallax_offset')}"
    if offset is None:
        offset, description = missing, "that of Lindegren et al. (2021)"
        if release == 3 and "l" in columns:
            if _is_catalogue_photometry(column_names):
                colour = columns.get(
                    "bp_rp", columns.get("gaia_bp", missing) - columns.get("gaia_rp", missing)
                )
                from_colour = 1.76 - 1.61 / np.pi * np.arctan(0.531 * colour)
                nu_eff = np.where(np.isnan(nu_eff) & np.isnan(pseudocolour), from_colour, nu_eff)
            sin_latitude = unit_vectors(columns["l"], columns["b"]) @ _ECLIPTIC_POLE
            offset = np.where(
                is_gaia, compute_dr3_zero_point(magnitude, nu_eff, pseudocolour, sin_latitude), np.nan
            )
    # A parallax that no longer agrees with the catalogue's parallax_over_error has been corrected.
    is_corrected = is_corrected | (np.abs(columns["parallax"] - ratio * error) > 0.003 + 1e-4 * np.abs(ratio))
    is_specific = np.isfinite(offset) & ~is_corrected
    is_global = is_gaia & ~is_specific & ~is_corrected
    inflation = compute_error_inflation(magnitude) if release <= 3 else 1.0
    inflation = np.fmax(inflation, np.minimum(3 * get_usable_ruwe(columns) - 2.6, 4))
    if re.search(f"{_CORRECTED_NAME}|infl", column_names.get("parallax_error", "").lower()):
        inflation = 1.0
    variance = (inflation**2 - 1) * error**2 + np.where(
        is_global, uncertainty, _RESIDUAL_ZERO_POINT_ERROR
    ) ** 2
    columns["parallax_offset"] = np.select([is_specific, is_global], [offset, global_offset], 0.0)
    columns["parallax_offset_error"] = np.where(is_gaia, np.sqrt(variance), np.nan)
    has_parallax = np.isfinite(columns["parallax"])
    cases = {
        description: is_specific,
        f"{global_offset:g} ± {uncertainty:g} mas": is_global,
        "none, as they are already corrected": is_corrected,
    }
    summary = "; ".join(text for text, rows in cases.items() if (rows & has_parallax).any())
    return [
        f"The parallaxes are taken as Gaia DR{release}'s, and their errors are inflated. The zero point that "
        f"is subtracted: {summary}. parallax_offset=0 uses them as given."
    ] * bool(summary)


def correct_saturation(columns: Columns, column_names: Mapping[str, str], release: int) -> list[str]:
    """Correct the catalogue magnitudes of DR3's bright stars, and widen their errors; return a note."""
    if not (release == 3 and "gaia_g" in columns and _is_catalogue_photometry(column_names)):
        return []
    if not (is_bright := columns["gaia_g"] < _SATURATION["gaia_g"][1]).any():
        return []
    original = dict(columns)
    for band, (reference, limit, coefficients) in _SATURATION.items():
        if band in columns:
            magnitude = np.maximum(original[reference], _BRIGHTEST_CORRECTED)
            correction = np.polynomial.polynomial.polyval(magnitude, coefficients)
            correction = np.where(is_bright & (magnitude < limit), correction, 0)
            further_error = np.hypot(
                np.nan_to_num(np.interp(original["gaia_g"], *_SATURATION_ERRORS)), correction / 2
            )
            columns[band] = original[band] + correction
            columns[f"{band}_error"] = np.hypot(original[f"{band}_error"], further_error)
    return ["Gaia's magnitudes brighter than G = 8 are corrected for saturation (Riello et al. 2021)."]


def _is_catalogue_photometry(column_names: Mapping[str, str]) -> bool:
    """Whether G has a catalogue's name. Under the role's name it may be simulated, or corrected."""
    name = column_names.get("gaia_g", column_names.get("gmag", "gaia_g")).lower()
    return name != "gaia_g" and not re.search(_CORRECTED_NAME, name)
