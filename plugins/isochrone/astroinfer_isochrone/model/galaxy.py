"""The Galaxy as a prior: where each stellar population lies, and its ages, metallicities and velocities.

The discs, bulge and halo have round numbers near those reviewed by Bland-Hawthorn & Gerhard (2016).
"""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from astroinfer.sdk import ICRS_TO_GALACTIC, unit_vectors


class Population(NamedTuple):
    """One component of the Galaxy.

    Attributes
    ----------
    feh
        The mean and standard deviation of the scaled-solar metallicity.
    age
        The ages in Gyr at which star formation is half on and half off, each with the width of that edge.
    dispersion, lag
        Near the Sun, in km/s: the radial, azimuthal and vertical dispersions, and the lag behind circular
        orbits.
    """

    feh: tuple[float, float]
    age: tuple[float, float, float, float]
    dispersion: tuple[float, float, float]
    lag: float


POPULATIONS = {
    "young_disc": Population((0.0, 0.17), (-1, 0.1, 0.5, 0.08), (17, 11, 5.5), 5),
    "intermediate_disc": Population((-0.03, 0.2), (0.5, 0.08, 2, 0.5), (25, 16, 11), 8),
    "old_disc": Population((-0.1, 0.25), (2, 0.5, 10.5, 1.5), (38, 26, 21), 15),
    "thick_disc": Population((-0.5, 0.3), (8, 1.5, 13, 1), (65, 48, 42), 50),
    "halo": Population((-1.4, 0.55), (10.5, 1, 14, 1), (150, 95, 85), 225),
    "bulge": Population((-0.05, 0.45), (7, 2, 13, 1), (115, 110, 100), 170),
    "magellanic_clouds": Population((-0.6, 0.35), (-1, 0.1, 7, 5), (60, 60, 60), 0),
}
HALO_INDEX, _DISC_COUNT = list(POPULATIONS).index("halo"), 4
MIN_MODULUS, MAX_MODULUS, MODULUS_BIN_COUNT = -5.0, 23.0, 280
"""The range of distance moduli, 1 pc to 400 kpc, and its number of bins."""
MODULI = MIN_MODULUS + (np.arange(MODULUS_BIN_COUNT) + 0.5) * (MAX_MODULUS - MIN_MODULUS) / MODULUS_BIN_COUNT
# This fraction of each population has an unusual metallicity, or any age, as the products of mergers seem to.
# Ages below 1 Gyr, which no merger of old stars imitates, have a tenth of that rate, for runaway stars.
_TAIL_FRACTION = 0.005
_METAL_WEAK_THICK_DISC = (-1.3, 0.5, 0.05)  # mean, standard deviation and fraction
_SUN_R, _SUN_Z, _LOCAL_DENSITY = 8.2, 0.02, 4e7  # kpc, and solar masses in a cubic kpc
# Each disc's local density, scale height and scale length in kpc, and the inverse length over which it
# flares. The two youngest have no scale height: they are isothermal in the vertical potential (Kuijken &
# Gilmore 1989).
_DISCS = ((0.14, 0, 3.5, 0.25), (0.21, 0, 3, 0.15), (0.65, 0.32, 2.6, 0.08), (0.04, 0.9, 2, 0))
_POTENTIAL = (1500.0, 0.18, 270.0)  # K in (km/s)²/kpc, D in kpc and F in (km/s/kpc)²
_MAGELLANIC_CLOUDS = (  # l, b, solar masses, angular scale length, modulus, depth
    (280.47, -32.89, 2.7e9, 1.7, 18.48, 0.1),
    (302.80, -44.30, 3e8, 0.8, 18.96, 0.15),
)
_CLOUD_VELOCITIES = np.array([[-57, -226, 221], [19, -153, 153]])  # km/s, in Galactic axes
_CIRCULAR_SPEED, _SOLAR_VELOCITY = 233.0, np.array([11.1, 245.2, 7.3])  # km/s
_KM_S_PER_MAS_YR_KPC, _VELOCITY_DOF = 4.74047, 6
KINEMATIC_ERRORS = {"pmra": 0.5, "pmdec": 0.5, "radial_velocity": 5.0}
"""The kinematic columns, and the error of each if the table has none; in mas/yr and km/s."""


def compute_feh_density(feh: np.ndarray) -> np.ndarray:
    """Return each population's unnormalised density at `feh`; shape (populations, values)."""
    mean, sd = np.array([population.feh for population in POPULATIONS.values()]).T[..., None]
    core, tail = (np.exp(-(((feh - mean) / width) ** 2) / 2) / width for width in (sd, 0.7))
    density = core + _TAIL_FRACTION * tail
    weak_mean, weak_sd, weak_fraction = _METAL_WEAK_THICK_DISC
    density[_DISC_COUNT - 1] += weak_fraction * np.exp(-(((feh - weak_mean) / weak_sd) ** 2) / 2) / weak_sd
    return density


def compute_log_age_density(log_age: np.ndarray) -> np.ndarray:
    """Return each population's unnormalised density in log10 of years; shape (populations, values)."""
    from scipy.special import ndtr

    start, rise, end, fall = np.array([population.age for population in POPULATIONS.values()]).T[..., None]
    age = 10 ** (log_age - 9)
    rate = ndtr((age - start) / rise) * ndtr((end - age) / fall) / (end - np.maximum(start, 0))
    return age * (rate + _TAIL_FRACTION / 13.8 * (0.1 + 0.9 * ndtr((age - 1) / 0.2)))


def compute_star_counts(longitude: np.ndarray, latitude: np.ndarray, moduli: np.ndarray) -> np.ndarray:
    """Compute the relative number of stars per magnitude of distance modulus.

    Parameters
    ----------
    longitude, latitude
        Galactic, in degrees, shape (stars,). NaN selects the all-sky average.
    moduli
        Shape (moduli,).

    Returns
    -------
    numpy.ndarray
        Shape (stars, populations, moduli).
    """
    counts = _compute_mass_per_modulus(np.nan_to_num(longitude), np.nan_to_num(latitude), moduli)
    if (has_no_position := np.isnan(longitude + latitude)).any():
        counts[has_no_position] = _compute_all_sky_counts(tuple(moduli))
    return counts


@cache
def get_local_fractions() -> np.ndarray:
    """Return each population's fraction of the stars within a few hundred parsecs."""
    counts = _compute_all_sky_counts((6.5,))[:, 0] + 1e-20
    return counts / counts.sum()


def compute_velocity_likelihood(columns: Mapping[str, np.ndarray], moduli: np.ndarray) -> np.ndarray:
    """Compute the likelihood of the proper motions and radial velocities, up to a factor for each star.

    Each population's velocities are a Student t distribution aligned with cylindrical coordinates.

    Parameters
    ----------
    columns
        ``l`` and ``b`` in degrees, and any of `KINEMATIC_ERRORS` with their errors. NaN is missing.
    moduli
        Distance moduli, shape (moduli,).

    Returns
    -------
    numpy.ndarray
        Shape (stars, populations, moduli).
    """
    radial, kpc = unit_vectors(columns["l"], columns["b"]), 10 ** (moduli / 5 - 2)
    east = np.cross(ICRS_TO_GALACTIC[:, 2], radial) + 1e-12
    east /= np.linalg.norm(east, axis=1, keepdims=True)
    x, y = radial[:, :1] * kpc - _SUN_R, radial[:, 1:2] * kpc
    radius = np.hypot(x, y) + 1e-6
    is_disc = (np.arange(len(POPULATIONS)) < _DISC_COUNT)[:, None]
    heating = np.where(is_disc, np.exp(np.clip((_SUN_R - radius[:, None]) / 4, -0.7, 1.6)), 1)
    variances = np.array([population.dispersion for population in POPULATIONS.values()], float) ** 2
    rotation = _CIRCULAR_SPEED - np.array([[population.lag] for population in POPULATIONS.values()]) * heating
    rotation = np.maximum(rotation, 0) * np.tanh(radius[:, None] / 1.5)
    cloud_directions = unit_vectors(*np.array(_MAGELLANIC_CLOUDS)[:, :2].T)
    cloud_velocity = _CLOUD_VELOCITIES[(radial @ cloud_directions.T).argmax(axis=1)]

    # A Cholesky factorisation, one observed velocity at a time.
    projections, factors, residuals = [], [], []
    log_likelihood, chi2, dimension = 0.0, 0.0, 0
    for axis, (name, default_error) in zip(
        (east, np.cross(radial, east), radial), KINEMATIC_ERRORS.items(), strict=True
    ):
        value = columns.get(name, np.full(len(radial), np.nan))[:, None, None]
        is_observed = np.isfinite(value + radial[:, :1, None])
        error = np.nan_to_num(columns.get(f"{name}_error", np.nan) + 0 * x[:, 0], nan=default_error)
        scale = np.ones_like(kpc) if name == "radial_velocity" else _KM_S_PER_MAS_YR_KPC * kpc
        along_x, along_y, along_z = axis.T[..., None]
        projection = np.stack(
            [(along_x * x + along_y * y) / radius, (along_x * y - along_y * x) / radius, along_z + 0 * x], 1
        )
        mean = rotation * projection[:, 1:2]
        mean[:, -1] = (cloud_velocity * axis).sum(axis=1, keepdims=True)
        residual = np.nan_to_num(value) * scale + (axis @ _SOLAR_VELOCITY)[:, None, None] - mean
        row = []
        for earlier, factor, earlier_residual in zip(projections, factors, residuals, strict=True):
            covariance = heating * (variances @ (projection * earlier))
            row.append((covariance - sum(a * b for a, b in zip(row, factor, strict=False))) * factor[-1])
            residual = residual - row[-1] * earlier_residual
        variance = heating * (variances @ projection**2) + (error[:, None, None] * scale) ** 2
        inverse_sd = is_observed / np.sqrt(variance - sum(entry**2 for entry in row))
        projections.append(projection)
        factors.append([*row, inverse_sd])
        residuals.append(residual * inverse_sd)
        log_likelihood = log_likelihood + np.log(np.where(is_observed, inverse_sd * scale, 1))
        chi2, dimension = chi2 + residuals[-1] ** 2, dimension + is_observed
    # The scale matrix is smaller than the covariance by the factor (dof - 2) / dof.
    log_likelihood = log_likelihood - (_VELOCITY_DOF + dimension) / 2 * np.log1p(chi2 / (_VELOCITY_DOF - 2))
    return np.nan_to_num(np.exp(log_likelihood - log_likelihood.max(axis=(1, 2), keepdims=True)), nan=1.0)


def _compute_mass_per_modulus(longitude: np.ndarray, latitude: np.ndarray, moduli: np.ndarray) -> np.ndarray:
    """Return the stellar mass in Msun per steradian and per magnitude; shape (stars, populations, moduli)."""
    kpc, direction = 10 ** (moduli / 5 - 2), unit_vectors(longitude, latitude)
    x, y, z = direction.T[..., None] * kpc
    r, z = np.sqrt((x - _SUN_R) ** 2 + y**2), np.abs(z + _SUN_Z)
    densities, (sheet_force, sheet_height, halo_stiffness) = [], _POTENTIAL
    for (local, height, length, flare), population in zip(_DISCS, POPULATIONS.values(), strict=False):
        log_thickness = flare * np.maximum(r - _SUN_R, 0)
        depth = z * np.exp(-log_thickness)
        if height:
            depth /= height
        else:
            potential = (
                sheet_force * (np.sqrt(depth**2 + sheet_height**2) - sheet_height) + halo_stiffness * depth**2
            )
            depth = potential / population.dispersion[2] ** 2
        densities.append(local * np.exp((_SUN_R - r) / length - log_thickness - np.minimum(depth, 100)))
    halo = np.log((r**2 + (z / 0.7) ** 2 + 1) / 25**2) / 2
    densities.append(0.003 * (_SUN_R / 25) ** 2.5 * np.exp(-np.maximum(2.5 * halo, 4.2 * halo)))
    densities.append(300 * np.exp(-np.sqrt(r**2 + (z / 0.5) ** 2) / 0.6))
    clouds = np.zeros_like(r)
    for cloud_l, cloud_b, mass, scale, modulus, depth in _MAGELLANIC_CLOUDS:
        angle, width = (
            np.arccos(np.clip(direction @ unit_vectors(cloud_l, cloud_b), -1, 1)),
            np.radians(scale),
        )
        surface = mass * np.exp(-angle / width) / (2 * np.pi * width**2)
        profile = np.exp(-np.minimum(((moduli - modulus) / depth) ** 2 / 2, 100)) / (
            depth * np.sqrt(2 * np.pi)
        )
        clouds += surface[:, None] * profile
    volume = _LOCAL_DENSITY * kpc**3 * np.log(10) / 5
    return np.stack([*(density * volume for density in densities), clouds], axis=1)


@cache
def _compute_all_sky_counts(moduli: tuple[float, ...]) -> np.ndarray:
    """Average the sightlines of a Fibonacci lattice, each normalised over the whole Galaxy."""
    steps = np.arange(300) + 0.5
    position = steps * 137.50776, np.degrees(np.arcsin(steps / 150 - 1))
    totals = _compute_mass_per_modulus(*position, MODULI[::4]).sum(axis=(1, 2), keepdims=True)
    return (_compute_mass_per_modulus(*position, np.array(moduli)) / totals).mean(axis=0)
