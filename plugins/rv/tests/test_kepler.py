"""The Kepler solver, velocities and derived masses against independent references."""

import jax
import numpy as np
import pytest
from scipy.optimize import brentq

from astroinfer_rv.model.derived import AU, DAY, GM_EARTH, GM_SUN, compute_mass_and_axis, parse_stellar_mass
from astroinfer_rv.model.forward_model import compute_event_time
from astroinfer_rv.model.kepler import compute_velocity, solve_kepler


@pytest.mark.parametrize("solve", [solve_kepler, jax.jit(solve_kepler)], ids=["numpy", "jax"])
def test_kepler_residual_is_below_1e_12(solve):
    edge_cases = np.concatenate([np.geomspace(1e-300, 1, 500), np.pi - np.geomspace(1e-16, 1, 200)])
    mean_anomaly = np.concatenate([np.linspace(-np.pi, np.pi, 4001), edge_cases, -edge_cases])[None]
    ecc = np.linspace(0, 0.99, 100)[:, None]
    eccentric_anomaly = 2 * np.arctan(np.asarray(solve(mean_anomaly, ecc)))
    residual = (eccentric_anomaly - ecc * np.sin(eccentric_anomaly) - mean_anomaly + np.pi) % (
        2 * np.pi
    ) - np.pi
    assert np.abs(residual).max() < 1e-12


def compute_reference_velocity(time, period, k, ecc, omega, phase):
    mean_anomaly = (phase + 2 * np.pi * time / period) % (2 * np.pi)
    eccentric_anomaly = brentq(lambda x: x - ecc * np.sin(x) - mean_anomaly, 0, 2 * np.pi, xtol=1e-15)
    true_anomaly = 2 * np.arctan2(
        np.sqrt(1 + ecc) * np.sin(eccentric_anomaly / 2), np.sqrt(1 - ecc) * np.cos(eccentric_anomaly / 2)
    )
    return k * (np.cos(true_anomaly + omega) + ecc * np.cos(omega))


def test_velocities_and_gradients_match_reference_solver():
    times = np.array([-40.0, 0.3, 1.0, 17.0, 333.3])
    planets = np.array([[21.0, 13, 0.02, 0.7, 5.9], [111.0, 470, 0.93, 5.2, 6.2], [3.0, 2, 0.5, 2.0, 3.1]])

    def sum_reference_velocities(times, planets):
        return np.array(
            [sum(compute_reference_velocity(time, *planet) for planet in planets) for time in times]
        )

    compute_jitted_velocity = jax.jit(lambda times, planets: compute_velocity(times, *planets.T))
    np.testing.assert_allclose(
        compute_jitted_velocity(times, planets), sum_reference_velocities(times, planets), atol=1e-8
    )
    np.testing.assert_allclose(
        compute_velocity(times, *planets.T), sum_reference_velocities(times, planets), atol=1e-8
    )
    time_jacobian, element_jacobian = jax.jit(jax.jacrev(compute_jitted_velocity, argnums=(0, 1)))(
        times, planets
    )
    steps = 1e-7 * np.eye(planets.size).reshape(-1, *planets.shape)
    expected = (
        np.array(
            [
                sum_reference_velocities(times, planets + step)
                - sum_reference_velocities(times, planets - step)
                for step in steps
            ]
        )
        / 2e-7
    )
    np.testing.assert_allclose(
        np.reshape(element_jacobian, (len(times), -1)), expected.T, rtol=1e-5, atol=1e-4
    )
    expected = (
        sum_reference_velocities(times + 1e-6, planets) - sum_reference_velocities(times - 1e-6, planets)
    ) / 2e-6
    np.testing.assert_allclose(np.diag(time_jacobian), expected, rtol=1e-5)


# RadVel 1.6.9: kepler.rv_drive and orbit.timeperi_to_timetrans, with P = 21, t_peri = 2.5, e = 0.6, K = 13.
@pytest.mark.parametrize(
    ("omega", "velocities", "t_conj"),
    [
        (0.7, [9.354556262, 6.59758228, -6.926364693, -4.43180832, 5.659549689], 3.142601881),
        (4.0, [-10.424573114, -3.674052353, 7.368677473, 3.938051284, -6.846159835], -1.802848643),
    ],
)
def test_omega_convention_matches_radvel(omega, velocities, t_conj):
    elements = {"period": 21.0, "k": 13.0, "ecc": 0.6, "omega": omega, "mean_anomaly": -2 * np.pi * 2.5 / 21}
    actual = compute_velocity(np.array([0, 3.1, 7.7, 12.4, 19.9]), *np.array([*elements.values()])[:, None])
    np.testing.assert_allclose(actual, velocities, atol=1e-7)
    values = {f"{name}[0]": value for name, value in elements.items()}
    assert compute_event_time("t_conj", values, 0, 0.0, t_conj + 3) == pytest.approx(t_conj)
    assert compute_event_time("t_peri", values, 0, 0.0, 30.0) == pytest.approx(23.5)


@pytest.mark.parametrize("companion_mass", [3e-6, 1e-3, 0.3, 3.0, 100.0])
def test_mass_and_axis_are_exact_at_any_mass_ratio(companion_mass):
    stellar_mass, axis, ecc = 0.8, 0.4, 0.3
    period = 2 * np.pi * np.sqrt((axis * AU) ** 3 / (GM_SUN * (stellar_mass + companion_mass)))
    k = (
        2
        * np.pi
        * axis
        * AU
        * companion_mass
        / (stellar_mass + companion_mass)
        / period
        / np.sqrt(1 - ecc**2)
    )
    assert compute_mass_and_axis(period / DAY, k, ecc, stellar_mass) == pytest.approx(
        (companion_mass * GM_SUN / GM_EARTH, axis)
    )


def test_earth_orbit_and_stellar_mass_formats():
    assert compute_mass_and_axis(365.256, 0.0895, 0.0167, 1.0) == pytest.approx((1, 1), rel=2e-3)
    assert (
        parse_stellar_mass("0.87 ± 0.01")
        == parse_stellar_mass("0.87+-0.01")
        == parse_stellar_mass([0.87, 0.01])
        == [0.87, 0.01]
    )
    with pytest.raises(ValueError, match="solar masses"):
        parse_stellar_mass("-1")
