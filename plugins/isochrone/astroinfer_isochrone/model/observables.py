"""Observables other than photometry: their model values, and the scales on which they are compared."""

from collections.abc import Mapping

import numpy as np

from astroinfer_isochrone.model import phases

Columns = Mapping[str, np.ndarray]
SOLAR_TEFF, SOLAR_LOGG = 5772.0, 4.438
_SOLAR_NUMAX, _SOLAR_DELTA_NU = 3090.0, 135.1  # µHz (Huber et al. 2011)
_SOLAR_DENSITY = 1.410  # g/cm³
LOGARITHMIC_CHANNELS = ("numax", "delta_nu", "radius", "luminosity", "density")
"""These are compared as their decimal logarithms."""
STATE_VALUES = {"dwarf": 0.0, "subgiant": 0.5, "rgb": 1.0, "clump": 2.0, "not_clump": 0.5}
"""The evolutionary states as numbers. Seismology does not tell the asymptotic branch from ``rgb``."""
_STATE_ERROR = 0.3  # the odds of mistaking the clump for the branch are then 1 in 260
TEFF_SLOPES = {"logg": 4.0, "numax": 3.5, "delta_nu": 3.0, "radius": -2.0, "density": 6.0}
"""The derivatives with respect to log Teff, at fixed mass and luminosity."""
# The rate at which iron sinks out of the envelope in MIST v1.2: Teff in K, and dex per Gyr.
_SETTLING_RATES = ((3950, 4200, 4700, 5400, 5800, 6050, 6250, 6400, 6500), (0, 4, 7, 10, 13, 16, 20, 25, 31))
_PROTOSOLAR_EXCESS = 0.044  # dex; MIST's initial [Fe/H] is relative to the Sun's before settling


def compute_radius(log_l: np.ndarray, log_teff: np.ndarray) -> np.ndarray:
    """Return the radius in solar radii, from log10 of the luminosity in Lsun and of Teff in K."""
    return 10 ** (log_l / 2 - 2 * (log_teff - float(np.log10(SOLAR_TEFF))))


def compute_model_values(name: str, columns: Columns) -> np.ndarray:
    """Compute an observable at every node of a grid, on the scale on which it is compared.

    Parameters
    ----------
    name
        ``teff``, ``logg``, ``evolutionary_state``, or one of `LOGARITHMIC_CHANNELS`.
    columns
        ``log_teff``, ``logg``, ``log_l`` and the ``phase`` index, which broadcast together.
    """
    teff, log_radius = (
        10 ** columns["log_teff"],
        np.log10(compute_radius(columns["log_l"], columns["log_teff"])),
    )
    log_gravity = columns["logg"] - SOLAR_LOGG
    state = np.interp(columns["phase"], *phases.STATE_BY_NODE) + 0 * teff
    match name:
        case "teff":
            return teff
        case "radius":
            return log_radius
        case "luminosity":
            return columns["log_l"]
        case "density":
            return np.log10(_SOLAR_DENSITY) + log_gravity - log_radius
        case "numax":
            return np.log10(_SOLAR_NUMAX) + log_gravity - np.log10(teff / SOLAR_TEFF) / 2
        case "delta_nu":
            correction = compute_delta_nu_correction(teff, np.maximum(state - 1, 0))
            return np.log10(_SOLAR_DELTA_NU * correction) + (log_gravity - log_radius) / 2
        case "evolutionary_state":
            return state
    return columns[name]


def compute_delta_nu_correction(teff: np.ndarray, is_clump: np.ndarray) -> np.ndarray:
    """Return Δν over its scaling with the square root of the density, for `teff` in K.

    It is the fit of White et al. (2011), limited to its value at 4,450 K and to the Sun's. A clump star's Δν
    is 2.7% above that of a star on the branch (Miglio et al. 2012).
    """
    x = np.clip(teff, 4450, 6700) / 1e4
    return np.minimum((-4.29 * x**2 + 4.84 * x - 0.35) * (1 + 0.027 * is_clump), 1.0)


def compute_surface_feh_change(log_teff: np.ndarray, log_age: np.ndarray, phase: np.ndarray) -> np.ndarray:
    """Approximate MIST's surface [Fe/H] less its initial [Fe/H], in dex.

    Iron settles fastest where the convective envelope is thin, and dredge-up returns most of it.
    """
    rate = np.interp(10**log_teff, *_SETTLING_RATES) / 1000
    settled_fraction = np.interp(phase - phases.MAIN_SEQUENCE_END, (4, 11), (1.0, 0.3))
    return _PROTOSOLAR_EXCESS - rate * 10 ** (log_age - 9) * settled_fraction


def compute_alpha_offset(columns: Columns) -> np.ndarray:
    """Return [M/H] − [Fe/H] for each row's ``alpha_fe`` (Salaris et al. 1993); zero where there is none."""
    alpha = columns.get("alpha_fe", np.zeros(len(next(iter(columns.values())))))
    return np.log10(0.638 * 10 ** np.nan_to_num(alpha) + 0.362)


def read_measurement(columns: Columns, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and errors of the channel `name` on its scale of comparison; NaN if missing."""
    if name == "evolutionary_state":
        value = np.array([STATE_VALUES.get(label, np.nan) for label in columns[name].tolist()])
        return value, _STATE_ERROR * np.where(columns[name] == "not_clump", 1.5, 1)
    value, error = columns[name], columns[f"{name}_error"]
    if name in LOGARITHMIC_CHANNELS:
        return np.log10(value), error / value / np.log(10)
    if name == "feh" and "alpha_fe" in columns:
        alpha_error = np.nan_to_num(columns.get("alpha_fe_error", 0.0))
        return value + compute_alpha_offset(columns), np.hypot(error, 0.75 * alpha_error)
    return value, error


def write_measurement(template: Columns, name: str, value: np.ndarray) -> dict[str, np.ndarray]:
    """Invert `read_measurement` for simulated values. Relative errors and blanks are the `template`'s."""
    if name == "evolutionary_state":
        nearest = np.abs(value[:, None] - list(STATE_VALUES.values())).argmin(axis=1)
        return {name: np.where(template[name] == "", "", np.array(list(STATE_VALUES))[nearest])}
    if name in LOGARITHMIC_CHANNELS:
        ratio = 10**value / template[name]
        return {name + suffix: ratio * template[name + suffix] for suffix in ("", "_error")}
    return {name: value + 0 * template[name] - (compute_alpha_offset(template) if name == "feh" else 0)}
