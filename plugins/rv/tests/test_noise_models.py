"""The default noise model, against dense covariances that are written out from the manual's formulas."""

import jax
import numpy as np
import pytest
from scipy import linalg, special, stats

import astroinfer
from astroinfer.api import setup
from astroinfer_rv.model import semiseparable
from astroinfer_rv.model.kepler import compute_velocity
from astroinfer_rv.model.latent_activity import infer_latent_activity
from astroinfer_rv.model.likelihood import build_likelihood
from astroinfer_rv.model.residuals import apply_precision, group_by_base_name
from astroinfer_rv.model.whitened_posterior import WhitenedPosterior


def build_problem(table, **options):
    settings = setup.load_settings(None, options=options, units={"rv": "m/s"})
    return setup.build_problem(setup.load_registry(), "rv", [table], settings)


def compute_oscillator_kernel(lag, period, quality, harmonic=1):
    damping = np.pi / (period * quality)
    frequency = harmonic * np.sqrt((2 * np.pi / period) ** 2 - damping**2)
    return np.exp(-damping * lag) * (np.cos(frequency * lag) + damping / frequency * np.sin(frequency * lag))


def compute_reference_moments(values, data):
    """Return the mean and covariance of the velocities; the observations lie within 0.2 d of midnight."""
    time, lag = data["time"], np.abs(data["time"][:, None] - data["time"])
    jitter = data["instrument"] @ [x for name, x in values.items() if name.startswith("jitter")]
    rotation = sum(
        fraction * compute_oscillator_kernel(lag, values["gp_period"], values["gp_quality"], harmonic)
        for harmonic, fraction in ((1, 1 - values["gp_harmonic"]), (2, values["gp_harmonic"]))
    )
    rotation_scale, cycle_scale = data["latent_scale"].T
    covariance = values["gp_amplitude"] ** 2 * np.outer(rotation_scale, rotation_scale) * rotation
    cycle = compute_oscillator_kernel(lag, values["cycle_period"], 2)
    covariance += values["cycle_amplitude"] ** 2 * np.outer(cycle_scale, cycle_scale) * cycle
    covariance += values["red_amplitude"] ** 2 * np.exp(-lag / values["red_timescale"])
    covariance += values["night_fraction"] * np.outer(jitter, jitter) * (lag < 0.5)
    covariance += np.diag(data["rv_error"] ** 2 + (1 - values["night_fraction"]) * jitter**2)

    elements = (np.array([values[f"{name}[0]"]]) for name in ("period", "k", "ecc", "omega", "mean_anomaly"))
    mean = compute_velocity(time - data["epoch"], *elements)
    mean += data["instrument"] @ [x for name, x in values.items() if name.startswith("offset")]
    x, angle = (time - data["epoch"]) / data["trend_span"], 2 * np.pi * (time - data["epoch"]) / 365.25
    mean += values["drift_amplitude"] * (
        values["drift[linear]"] * x + 0.3 * values["drift[quadratic]"] * x**2
    )
    waves = {
        "cos": np.cos(angle),
        "sin": np.sin(angle),
        "cos2": 0.6 * np.cos(2 * angle),
        "sin2": 0.6 * np.sin(2 * angle),
    }
    mean += values["annual_amplitude"] * sum(values[f"annual[{name}]"] * wave for name, wave in waves.items())
    amplitudes = {"rotation": "gp_amplitude", "derivative": "gp_amplitude", "cycle": "cycle_amplitude"}
    return mean + data["latent"] @ [
        values[f"coupling[{k}]"] * values[v] for k, v in amplitudes.items()
    ], covariance


def compute_reference_log_likelihood(values, data):
    order, (mean, covariance) = np.argsort(data["time"]), compute_reference_moments(values, data)
    factor, fraction = np.linalg.cholesky(covariance[order][:, order]), values["outlier_fraction"]
    scores = linalg.solve_triangular(factor, (data["rv"] - mean)[order], lower=True)
    densities = [stats.norm.logpdf(scores), stats.t.logpdf(scores, 2, scale=3)]
    return (
        special.logsumexp(densities, axis=0, b=[[1 - fraction], [fraction]]).sum()
        - np.log(factor.diagonal()).sum()
    )


def simulate_nights(rng, night_count, exposure_count, baseline):
    nights = np.sort(rng.choice(baseline, night_count, replace=False)).repeat(exposure_count)
    return nights + np.tile(0.01 * np.arange(exposure_count), night_count) + 0.1 * np.sin(nights)


@pytest.fixture(scope="module")
def active_star():
    """Unsorted rows of two instruments with an indicator, and draws of the prior."""
    rng = np.random.default_rng(1)
    time = rng.permutation(simulate_nights(rng, 20, 2, 900))
    table = {"time": time, "rv": rng.uniform(-5, 5, 40), "rv_error": rng.uniform(1, 2, 40)}
    table |= {
        "instrument": np.where(np.arange(40) % 3, "a", "b"),
        "fwhm": 7 + np.sin(time / 200) + rng.normal(0, 0.2, 40),
    }
    problem = build_problem(table, planets=1)
    model = WhitenedPosterior(problem, setup.load_registry().resolve_priors(problem))
    coordinates = model.compute_coordinates(model.sample_prior(rng, 12))
    evaluations = model.evaluate_points(np.hstack([coordinates, rng.normal(size=(12, model.linear_size))]))
    return build_likelihood(problem), [model.unpack_parameters(row) for row in evaluations], evaluations[:, 1]


def test_sampler_likelihood_matches_dense_reference(active_star):
    likelihood, draws, actual = active_star
    data = {**likelihood.rows, **likelihood.constants}
    assert 0 < sum(values["outlier_fraction"] > 0 for values in draws) < len(draws)
    assert actual == pytest.approx(
        [compute_reference_log_likelihood(values, data) for values in draws], rel=1e-7
    )


def test_distribution_matches_dense_reference(active_star):
    likelihood, draws, log_likelihoods = active_star
    data, padded = {**likelihood.rows, **likelihood.constants}, likelihood.padded()
    later = {name: column[:3] for name, column in likelihood.rows.items()}
    later["time"] = data["time"].max() + np.array([30.0, 0.01, 2.0])

    @jax.jit
    def evaluate(params, padded, later):
        distribution = likelihood.outcome(params, padded)
        state = distribution.compute_final_state(padded["rv"])
        future = likelihood.outcome(params, {**likelihood.constants, **later, "weight": np.ones(3)})
        return (
            distribution.log_prob(padded["rv"]) @ padded["weight"],
            distribution.given_the_rest(padded["rv"], padded["weight"] > 0)[:40],
            *future.forecast(state, is_joint=True),
            future.forecast(state, is_joint=False)[1],
        )

    for values, expected in zip(draws, log_likelihoods, strict=True):
        log_likelihood, left_out, forecast_mean, forecast_covariance, variance = evaluate(
            group_by_base_name(values), padded, later
        )
        assert log_likelihood == pytest.approx(expected, rel=1e-7)
        joint_rows = {name: np.concatenate([data[name], column]) for name, column in later.items()}
        mean, covariance = compute_reference_moments(values, data | joint_rows)
        precision, residual = np.linalg.inv(covariance[:40, :40]), data["rv"] - mean[:40]
        gain = covariance[40:, :40] @ precision
        expected_covariance = covariance[40:, 40:] - gain @ covariance[:40, 40:]
        np.testing.assert_allclose(forecast_mean, mean[40:] + gain @ residual, rtol=1e-6)
        np.testing.assert_allclose(forecast_covariance, expected_covariance, rtol=1e-6, atol=1e-6)
        np.testing.assert_allclose(variance, expected_covariance.diagonal(), rtol=1e-6)
        weighted = apply_precision(group_by_base_name(values), data, residual)
        np.testing.assert_allclose(weighted, precision @ residual, rtol=1e-5, atol=1e-9)
        if not values["outlier_fraction"]:
            scale = precision.diagonal() ** -0.5
            np.testing.assert_allclose(left_out, stats.norm.logpdf(weighted * scale**2, 0, scale), rtol=1e-5)


def test_derivative_is_conditioned_like_a_finite_difference():
    rng, step = np.random.default_rng(2), 1e-4
    time, values = np.sort(rng.uniform(0, 30, 15)), rng.normal(size=15)
    oscillators = semiseparable.create_oscillators(
        *([x] for x in semiseparable.compute_oscillator_rates(np.float64(9), 3))
    )
    term = semiseparable.build_damped_cosines(
        oscillators, time[:, None], np.diff(time, prepend=time[0])[:, None]
    )
    derivative = semiseparable.differentiate_oscillators(term, oscillators)
    mean, covariance = semiseparable.smooth(term, np.full(15, 0.1), values, [derivative])

    after, at, before = (
        compute_oscillator_kernel(np.abs(time[:, None] + s - time), 9, 3) for s in (step, 0, -step)
    )
    cross = (after - before) / (2 * step) / (2 * np.pi / 9)
    gain = cross @ np.linalg.inv(at + 0.1 * np.eye(15))
    np.testing.assert_allclose(mean[:, 0], gain @ values, atol=1e-5)
    np.testing.assert_allclose(covariance[:, 0, 0], 1 - (gain * cross).sum(axis=1), atol=1e-5)
    coloured = semiseparable.colour(term, np.full(15, 0.1), np.eye(15))
    np.testing.assert_allclose(coloured @ coloured.T, at + 0.1 * np.eye(15), atol=1e-9)


def test_latent_cycle_is_recovered_across_instruments_units_and_blanks():
    rng = np.random.default_rng(3)
    time = simulate_nights(rng, 90, 1, 5000)
    cycle, is_first = np.sin(2 * np.pi * time / 2100), np.arange(90) % 2 == 0
    table = {
        "time": time,
        "rv": rng.normal(size=90),
        "rv_error": np.ones(90),
        "instrument": np.where(is_first, "a", "b"),
    }
    table["s_index"] = np.where(is_first, 0.2 + 0.01 * cycle, 3 + 0.5 * cycle) + np.where(
        is_first, 0.004, 0.2
    ) * rng.normal(size=90)
    table["s_index"][:20:3], table["s_index"][50] = 0, 40
    table["contrast"] = np.where(np.arange(90) % 5, 40 - cycle + rng.normal(0, 0.5, 90), np.nan)
    mean, scale = infer_latent_activity(build_problem(table)).evaluate(np.append(time, 20_000))
    assert abs(np.corrcoef(mean[:-1, 2], cycle)[0, 1]) > 0.97
    assert np.median(scale[:, 1]) < 0.4 and scale[-1, 1] > 0.9


def get_max_probability(run):
    return max((signal["probability"] for signal in run.details["signals"]), default=0)


@pytest.mark.slow
def test_noise_probabilities_and_evidence_match_prior_monte_carlo():
    """With the terms of a drift marginalised, each draw of the priors has a Gaussian likelihood."""
    rng, size = np.random.default_rng(4), 40_000
    time = simulate_nights(rng, 5, 2, 60)
    table = {
        "time": time,
        "rv": 0.2 * time + np.repeat([3, -4, 1, 5, -2], 2) + rng.normal(size=10),
        "rv_error": np.ones(10),
    }
    priors = {"offset": "Normal(0, 10)", "jitter": "Uniform(0, 5)", "outlier_fraction": 0}
    run = astroinfer.fit("rv", table, planets=0, priors=priors, units={"rv": "m/s"}, seed=1, ess=2000)

    def sample(distribution, null=0.0):
        return distribution.rvs((size, 1, 1), rng) * (rng.uniform(size=(size, 1, 1)) >= null)

    lag, x = np.abs(time[:, None] - time), (time - run.details["epoch"]) / (np.ptp(time) / 2)
    period, quality, harmonic = map(
        sample, (stats.loguniform(2, 100), stats.loguniform(0.51, 30), stats.uniform())
    )
    rotation, red, night = (
        sample(d, 0.5) for d in (stats.halfcauchy(0, 3), stats.halfcauchy(0, 2), stats.uniform())
    )
    drift = sample(stats.loguniform(1, 1001, loc=-1), 0.5)
    covariance = (
        100 + np.eye(10) + sample(stats.uniform(0, 5)) ** 2 * (night * (lag < 0.5) + (1 - night) * np.eye(10))
    )
    for multiple, fraction in ((1, 1 - harmonic), (2, harmonic)):
        covariance += rotation**2 * fraction * compute_oscillator_kernel(lag, period, quality, multiple)
    covariance += red**2 * np.exp(-lag / sample(stats.loguniform(3, 1000)))
    covariance += drift**2 * (np.outer(x, x) + 0.09 * np.outer(x**2, x**2))
    chi_square = np.linalg.solve(covariance, table["rv"]) @ table["rv"]
    log_likelihood = -(chi_square + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2

    assert run.log_evidence["value"] == pytest.approx(
        special.logsumexp(log_likelihood) - np.log(size), abs=0.1
    )
    actual = [
        *(run.details["noise_components"][name] for name in ("rotation", "red", "night")),
        run.details["drift"]["probability"],
    ]
    expected = [
        special.softmax(log_likelihood) @ (amplitude.ravel() > 0)
        for amplitude in (rotation, red, night, drift)
    ]
    assert actual == pytest.approx(expected, abs=0.04)
    assert sum(run.details["noise_probabilities"].values()) == pytest.approx(1)


@pytest.mark.slow
def test_nightly_noise_a_drift_and_an_outlier_are_not_planets():
    rng = np.random.default_rng(5)
    time = simulate_nights(rng, 24, 3, 190)
    rv = rng.normal(0, 3, 24).repeat(3) + rng.normal(size=72) + 0.3 * time + 200 * (np.arange(72) == 31)
    table = {"time": time, "rv": rv, "rv_error": np.ones(72)}
    run = astroinfer.fit("rv", table, units={"rv": "m/s"}, seed=1, ess=200)
    assert run.converged and get_max_probability(run) < 0.5
    assert run.details["noise_components"]["outliers"] > 0.99
    slope = run.details["drift"]["slope"]
    assert slope["q2.5"] < 0.3 < slope["q97.5"] and any("drift by" in note for note in run.notes)
    # G m / r² of Jupiter at 1 au is 0.489 m/s a day.
    assert run.details["drift"]["min_mass_at_1_au"] == pytest.approx(0.3 / 0.489, rel=0.3)


@pytest.mark.slow
def test_cycle_in_the_indicator_is_not_a_planet_but_another_signal_is():
    rng = np.random.default_rng(6)
    time = simulate_nights(rng, 60, 1, 5000)
    cycle = np.sin(2 * np.pi * time / 1500)
    rv = 8 * cycle + 7 * np.sin(2 * np.pi * time / 130) + rng.normal(0, 1.5, 60)
    table = {
        "time": time,
        "rv": rv,
        "rv_error": np.ones(60),
        "s_index": 0.2 + 0.01 * cycle + rng.normal(0, 0.002, 60),
    }
    run = astroinfer.fit("rv", table, units={"rv": "m/s"}, seed=1, ess=200)
    planet, *others = run.details["signals"]
    assert planet["probability"] > 0.99 and planet["period"]["median"] == pytest.approx(130, rel=0.01)
    assert planet["k"]["q2.5"] < 7 < planet["k"]["q97.5"]
    assert (
        all(signal["probability"] < 0.5 for signal in others)
        and run.details["noise_components"]["cycle"] > 0.9
    )
    plan = astroinfer.plan(run, start=5001, end=5130, step=2, count=2, seed=1).to_dict()["plan"]
    assert len(plan) == 2 and all(0 < visit["gain_bits"] < 2 for visit in plan)
