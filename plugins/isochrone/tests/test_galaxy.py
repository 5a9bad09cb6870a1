"""The velocity model of the Galactic prior, against astropy's transformations."""

import numpy as np
from astropy import units as u
from astropy.coordinates import SkyCoord
from scipy.stats import multivariate_t

from astroinfer_isochrone.model import galaxy


def compute_log_density(star, distance, population):
    """Return the density of the proper motions and radial velocity, at `distance` in kpc."""
    coords = SkyCoord(
        ra=star["ra"] * u.deg,
        dec=star["dec"] * u.deg,
        distance=distance * u.kpc,
        pm_ra_cosdec=star["pmra"] * u.mas / u.yr,
        pm_dec=star["pmdec"] * u.mas / u.yr,
        radial_velocity=star["radial_velocity"] * u.km / u.s,
    ).galactic
    x, y, _ = coords.cartesian.xyz.value - [8.2, 0, 0]
    vx, vy, vz = coords.velocity.d_xyz.value + np.array([11.1, 245.2, 7.3])
    radius = np.hypot(x, y)
    velocity = [(x * vx + y * vy) / radius, (y * vx - x * vy) / radius, vz]
    heating = np.exp((8.2 - radius) / 4) if "disc" in population else 1
    _, _, dispersion, lag = galaxy.POPULATIONS[population]
    mean = [0, (233 - lag * heating) * np.tanh(radius / 1.5), 0]
    shape = np.diag(np.square(dispersion)) * heating * 4 / 6
    return multivariate_t(mean, shape, 6).logpdf(velocity) + 2 * np.log(distance)


def test_velocity_likelihood_matches_a_transformed_student_t():
    star = {"ra": 250.0, "dec": 25.0, "pmra": -12.0, "pmdec": 7.0, "radial_velocity": -60.0}
    position, distances = SkyCoord(star["ra"], star["dec"], unit="deg").galactic, np.array([0.5, 1.0, 3.0])
    columns = {name: np.array([x]) for name, x in (star | {"l": position.l.deg, "b": position.b.deg}).items()}
    columns |= {f"{name}_error": np.full(1, 1e-3) for name in galaxy.KINEMATIC_ERRORS}
    actual = np.log(galaxy.compute_velocity_likelihood(columns, 5 * np.log10(distances) + 10)[0, 2:5])
    expected = [
        [compute_log_density(star, d, name) for d in distances] for name in list(galaxy.POPULATIONS)[2:5]
    ]
    assert np.ptp(actual - expected) < 0.01 and np.ptp(actual) > 3


def test_missing_velocities_and_positions_change_nothing():
    columns = {"l": np.array([30, np.nan]), "b": np.array([10, np.nan]), "pmra": np.array([np.nan, 5])}
    np.testing.assert_allclose(galaxy.compute_velocity_likelihood(columns, galaxy.MODULI), 1)
