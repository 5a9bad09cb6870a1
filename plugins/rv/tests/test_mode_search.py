"""Mode search on simulated stars. Each has at most 64 velocities, so most share a compiled program."""

from functools import partial

import numpy as np
import pytest

import astroinfer
from astroinfer_rv.model.kepler import compute_true_anomaly, compute_velocity
from astroinfer_rv.model.periodogram import WeightedResiduals

fit_white_noise = partial(astroinfer.fit, "rv", noise="white", trend=0, stability=False)


def simulate_velocities(time, planets, rng, error=1.0):
    """Simulate a data set; each row of `planets` is P, K, e, ω and the time of periastron."""
    period, k, ecc, omega, t_peri = np.reshape(planets, (-1, 5)).T
    signal = compute_velocity(time, period, k, ecc, omega, -2 * np.pi * t_peri / period)
    return {"time": time, "rv": signal + 300 + rng.normal(0, error, len(time)), "rv_error": error + 0 * time}


def fit_velocities(data, **settings):
    """Fit `data` with the unit declared, since an offset of 300 could also be in km/s."""
    return fit_white_noise(data, units={"rv": "m/s"}, **settings)


def is_consistent(run, name, truth, sigmas=4):
    row = run.summary().parameters[name]
    return abs(row["median"] - truth) < sigmas * row["sd"]


@pytest.mark.parametrize(
    "planet",
    [(0.2317, 20, 0.0, 1, 0), (37.3, 60, 0.9, 4, 11), (2.7, 8, 0.3, 2, 1), (900.0, 100, 0.3, 2, 250)],
    ids=["5 hours", "eccentric", "weak", "beyond the baseline"],
)
def test_single_planet_is_recovered(planet):
    rng = np.random.default_rng(2)
    run = fit_velocities(
        simulate_velocities(np.sort(rng.uniform(0, 700, 60)), planet, rng), planets=1, seed=1, ess=300
    )
    assert run.converged
    assert all(
        is_consistent(run, f"{name}[0]", x) for name, x in zip(("period", "k", "ecc"), planet, strict=False)
    )


@pytest.mark.slow
def test_eccentricity_0_98_is_recovered():
    rng = np.random.default_rng(3)
    time = np.sort(np.concatenate([rng.uniform(0, 900, 44), 310 + rng.uniform(-0.4, 0.4, 16)]))
    run = fit_velocities(simulate_velocities(time, (100, 500, 0.98, 5, 10), rng), planets=1, seed=1, ess=300)
    assert run.converged
    assert is_consistent(run, "period[0]", 100) and is_consistent(run, "ecc[0]", 0.98)


@pytest.mark.slow
def test_three_planets_with_trend_are_sorted_by_period():
    rng = np.random.default_rng(4)
    planets = [(3.3, 6, 0.0, 1, 0), (19.1, 30, 0.4, 3, 5), (140.0, 12, 0.2, 5, 70)]
    data = simulate_velocities(np.sort(rng.uniform(0, 800, 64)), planets, rng)
    data["rv"] += 0.05 * data["time"]
    run = fit_velocities(data, planets=3, trend=1, seed=1, ess=300)
    assert run.converged
    assert all(
        is_consistent(run, f"period[{i}]", planet[0]) and is_consistent(run, f"k[{i}]", planet[1])
        for i, planet in enumerate(planets)
    )
    assert is_consistent(run, "slope", 0.05)
    assert not any("residuals contain" in note for note in run.notes)


def test_unmodelled_planet_is_reported():
    rng = np.random.default_rng(4)
    data = simulate_velocities(
        np.sort(rng.uniform(0, 800, 64)), [(3.3, 6, 0, 1, 0), (19.1, 30, 0.4, 3, 5)], rng
    )
    assert "signal at 3.3" in fit_velocities(data, planets=1, seed=1, ess=100).notes[0].replace("3.29", "3.3")


@pytest.mark.slow
def test_half_orbit_uses_smc_and_matches_importance_sampling():
    """The reference weights prior draws of P, e and the phase, with the linear terms marginalised."""
    rng = np.random.default_rng(9)
    data = simulate_velocities(np.sort(rng.uniform(0, 700, 40)), (1300, 100, 0.2, 2, 1000), rng)
    priors = {
        "period": "LogUniform(500, 3000)",
        "ecc": "Uniform(0, 0.6)",
        "k": "Uniform(0, 1e4)",
        "jitter": 0,
    }
    run = fit_velocities(data, planets=1, priors=priors, seed=1)

    def compute_log_weights(unit_points):
        period, ecc = 500 * 6 ** unit_points[:, 0], 0.6 * unit_points[:, 1]
        mean_anomaly = 2 * np.pi * ((data["time"] - 350) / period[:, None] + unit_points[:, 2:])
        design = np.stack(
            [*compute_true_anomaly(mean_anomaly, ecc[:, None]), np.ones_like(mean_anomaly)], axis=1
        )
        precision, projection = design @ design.swapaxes(1, 2), design @ data["rv"]
        coefficients = np.linalg.solve(precision, projection[..., None])[..., 0]
        k = np.hypot(coefficients[:, 0], coefficients[:, 1])
        return (
            period,
            ecc,
            k,
            ((coefficients * projection).sum(axis=1) - np.linalg.slogdet(precision)[1]) / 2 - np.log(k),
        )

    unit_points = rng.uniform(size=(60_000, 3))
    log_weights = compute_log_weights(unit_points)[3]
    cells = np.unique(
        np.floor(16 * unit_points[log_weights > log_weights.max() - 15]), axis=0
    )  # cells with non-negligible probability
    period, ecc, k, log_weights = compute_log_weights(
        (rng.choice(cells, 100_000) + rng.uniform(size=(100_000, 3))) / 16
    )
    weights = np.exp(log_weights - np.logaddexp.reduce(log_weights))
    assert run.converged and run.sampler == "annealed-smc" and 1 / (weights @ weights) > 1000
    for name, values in (("period[0]", period), ("ecc[0]", ecc), ("k[0]", k)):
        cdf = [weights @ (values < edge) for edge in np.quantile(run.draws[name], [0.16, 0.5, 0.84])]
        assert cdf == pytest.approx([0.16, 0.5, 0.84], abs=0.05)


@pytest.mark.slow
def test_pure_noise_leaves_period_unconstrained():
    rng = np.random.default_rng(5)
    data = simulate_velocities(rng.uniform(0, 700, 60), [], rng)
    run = fit_velocities(data, planets=1, seed=1, ess=100)
    low, high = np.quantile(run.draws["period[0]"], [0.16, 0.84])
    assert run.converged and high > 100 * low
    run = fit_velocities(data, planets=1, sampler="nuts", seed=1, ess=100, budget=0.1)
    assert "do not constrain the period of planet 0" in run.doubt


def test_exact_aliases_are_weighted_by_prior():
    """At integer times, frequencies 0.3, 0.7 and 1.3 fit equally well; the prior weights each by 1/f."""
    rng = np.random.default_rng(6)
    data = simulate_velocities(
        np.sort(rng.choice(400, 50, replace=False)).astype(float), (1 / 0.3, 10, 0, 0, 0), rng
    )
    run = fit_velocities(data, planets=1, priors={"period": "LogUniform(0.7, 100)"}, seed=1)
    periods = 1 / np.array([0.3, 0.7, 1.3])
    assert run.converged
    modes = run.details["modes"]
    assert [mode["parameters"]["period[0]"]["median"] for mode in modes] == pytest.approx(periods, rel=1e-3)
    assert [mode["weight"] for mode in modes] == pytest.approx(periods / periods.sum(), abs=0.03)
    assert np.mean(run.draws["period[0]"] > 3) == pytest.approx(modes[0]["weight"], abs=0.005)
    assert run.summary().parameters["period[0]"]["sd"] < 0.01


def test_single_early_transit_gives_discrete_periods():
    rng = np.random.default_rng(7)
    data = simulate_velocities(np.sort(rng.uniform(3000, 3100, 40)), (10, 10, 0, np.pi / 2, 0), rng)
    priors = {"t_conj": "Normal(0, 0.01)", "ecc": 0, "omega": "pi / 2", "period": "Uniform(5, 20)"}
    run = fit_velocities(data, planets=1, priors=priors, seed=1, ess=300)
    cycle_counts = 3050 / run.draws["period[0]"]
    assert run.converged
    assert np.abs(cycle_counts - np.rint(cycle_counts)).max() < 0.05
    assert 305 in np.rint(cycle_counts) and len(set(np.rint(cycle_counts))) > 1


def test_periodogram_matches_least_squares_with_instrument_offsets():
    rng = np.random.default_rng(8)
    data = simulate_velocities(rng.uniform(0, 300, 50), (7, 2, 0, 0, 0), rng)
    one_hot = np.eye(2)[rng.integers(2, size=50)]
    data |= {"instrument": one_hot, "epoch": 0.0, "centre": 150.0, "rv_error": rng.uniform(1, 2, 50)}
    frequency, delta_chi_square = WeightedResiduals.from_params(
        {"offset": np.zeros(2), "jitter": np.zeros(2)}, data
    ).compute_periodogram(0.01, 3)

    def compute_chi_square(*columns):
        design = np.column_stack([one_hot, *columns]) / data["rv_error"][:, None]
        return np.linalg.lstsq(design, data["rv"] / data["rv_error"])[1][0]

    angles = 2 * np.pi * np.outer(frequency[::97], data["time"])
    expected = [compute_chi_square() - compute_chi_square(np.cos(angle), np.sin(angle)) for angle in angles]
    np.testing.assert_allclose(delta_chi_square[::97], expected, rtol=2e-3, atol=1e-3)
    assert 1 / frequency[delta_chi_square.argmax()] == pytest.approx(7, rel=0.01)
