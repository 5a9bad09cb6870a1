"""The planet count, sparse data and detection limits."""

import itertools
from functools import partial

import numpy as np
import pytest
from scipy import special, stats

import astroinfer
from astroinfer.errors import InputError
from astroinfer.inference.smc.block_moves import compute_log_permanent
from astroinfer_rv.model.kepler import compute_true_anomaly
from astroinfer_rv.signals import format_unlocalised_planet_notes

fit_white_noise = partial(astroinfer.fit, "rv", noise="white", trend=0, stability=False)

NARROW_PRIORS = {"period": "LogUniform(2, 200)", "k": "ModifiedJeffreys(1, 30)", "ecc": "Uniform(0, 0.8)"}
NARROW_PRIORS |= {"offset": "Uniform(-10, 10)", "jitter": "Uniform(0, 3)"}


def simulate_velocities(rng, row_count, *sinusoids, baseline=300):
    time = np.sort(rng.uniform(0, baseline, row_count))
    rv = sum((k * np.sin(2 * np.pi * time / period) for period, k in sinusoids), rng.normal(size=row_count))
    return {"time": time, "rv": rv, "rv_error": np.ones(row_count)}


def sample_prior_reference(data, planet_count, rng, size=400_000):
    """Return ln L and the periods of prior draws, independently of the search, transforms and relabelling."""
    period = 2 * 100 ** rng.uniform(size=(size, planet_count, 1))
    k, ecc = 31 ** rng.uniform(size=period.shape) - 1, rng.uniform(0, 0.8, period.shape)
    if planet_count == 2:  # leave out crossing orbits
        axis = period[..., 0] ** (2 / 3)
        is_allowed = (axis * (1 - ecc[..., 0])).max(axis=1) > (axis * (1 + ecc[..., 0])).min(axis=1)
        period, k, ecc, size = period[is_allowed], k[is_allowed], ecc[is_allowed], is_allowed.sum()
    omega, phase = rng.uniform(0, 2 * np.pi, (2, *period.shape))
    cos, sin = compute_true_anomaly(phase + 2 * np.pi * data["time"] / period, ecc)
    mean = (k * ((cos + ecc) * np.cos(omega) - sin * np.sin(omega))).sum(axis=1)
    scale = np.hypot(data["rv_error"], rng.uniform(0, 3, (size, 1)))
    return stats.norm.logpdf(data["rv"], mean + rng.uniform(-10, 10, (size, 1)), scale).sum(axis=1), period


@pytest.fixture(scope="module")
def sparse_fit():
    data = {
        "time": np.array([0, 3.1, 11.7, 40.2]),
        "rv": np.array([9, -6, 4, -8.0]),
        "rv_error": np.full(4, 3.0),
    }
    return data, fit_white_noise(data, max_planets=2, priors=NARROW_PRIORS, stability=True, seed=1)


def test_four_epoch_fit_matches_prior_monte_carlo(sparse_fit):
    (data, run), rng = sparse_fit, np.random.default_rng(0)
    draws = [sample_prior_reference(data, n, rng) for n in range(3)]
    expected = np.array(
        [special.logsumexp(log_likelihoods) - np.log(len(log_likelihoods)) for log_likelihoods, _ in draws]
    )
    actual = [evidence["value"] for evidence in run.details["planet_evidence"].values()]
    assert run.converged
    assert actual == pytest.approx(expected, abs=0.06)  # a missing 2! would be 0.69
    expected_probabilities = special.softmax(expected - np.arange(3) * np.log(3))
    assert list(run.details["planet_count"].values()) == pytest.approx(expected_probabilities, abs=0.02)

    log_likelihoods, period = draws[1]
    edges = np.quantile(run.draws["period[0]"], [0.16, 0.5, 0.84])
    assert run.details["settled"] == {"planets": 1}
    assert special.softmax(log_likelihoods) @ (period[:, 0] < edges) == pytest.approx(
        [0.16, 0.5, 0.84], abs=0.03
    )


def test_stored_run_plans_with_all_planet_counts(sparse_fit, tmp_path):
    path = tmp_path / "run.nc"
    astroinfer.evidence(sparse_fit[1], output=path)
    run = astroinfer.load(path)
    assert run.log_evidence == sparse_fit[1].log_evidence
    counts = run.average.draws["planets"]
    assert [np.mean(counts == n) for n in range(3)] == pytest.approx(
        list(run.details["planet_count"].values()), abs=0.002
    )
    assert np.array_equal(sum(run.average.draws[f"k[{i}]"] > 0 for i in range(2)), counts)
    plan = astroinfer.plan(path, start=41, end=72, step=1, about="planets", count=2, seed=1).to_dict()
    assert (
        0.005
        < plan["plan"][0]["gain_bits"]
        < stats.entropy(list(run.details["planet_count"].values()), base=2)
    )


def test_required_planet_without_period_is_reported():
    uncertain_signals, secure_signals = (
        [{"probability": 1.0}, {"probability": probability}] for probability in (0.7, 0.97)
    )
    assert (
        "1 secure signal allow"
        in format_unlocalised_planet_notes(uncertain_signals, {1: 0.01, 2: 0.6, 3: 0.39})[0]
    )
    assert (
        format_unlocalised_planet_notes(secure_signals, {1: 0.01, 2: 0.6, 3: 0.39})
        == format_unlocalised_planet_notes(uncertain_signals, {1: 0.3, 2: 0.7})
        == []
    )


@pytest.mark.slow
def test_update_reselects_planet_count():
    data = simulate_velocities(np.random.default_rng(1), 64, (7.3, 8), (41, 1.5))
    initial_data, new_data = (
        {name: column[rows] for name, column in data.items()} for rows in (slice(0, 64, 4), slice(64))
    )
    new_data = {name: np.delete(column, slice(0, 64, 4)) for name, column in new_data.items()}
    initial_run = fit_white_noise(
        initial_data, stellar_mass=1, priors={"period": "LogUniform(2, 200)"}, seed=1, ess=200
    )
    run = astroinfer.update(initial_run, new_data, seed=1, ess=200)
    assert initial_run.details["settled"] == {"planets": 1} and run.details["settled"] == {"planets": 2}
    assert run.converged and run.details["planet_count"]["2"] > 0.8
    assert run.priors["period[1]"] == "LogUniform(2, 200)"
    secure_periods = [
        signal["period"]["median"] for signal in run.details["signals"] if signal["probability"] > 0.9
    ]
    assert secure_periods == pytest.approx([7.3, 41], rel=0.02)
    assert {"limits", "periods", "phases"} <= astroinfer.plot(run).keys()

    # Each amplitude of a sinusoid has the error σ √(2/N); the 99% radius in 2D is 3.03 errors.
    limits = run.details["detection_limits"]
    is_short_period = np.array(limits["period"]) < 5
    assert np.median(np.array(limits["k"])[is_short_period]) == pytest.approx(
        (1.18 + 3.03) * np.sqrt(2 / 53), rel=0.2
    )
    expected_msini = np.array(limits["k"]) / 0.08946 * np.cbrt(np.array(limits["period"]) / 365.25)
    assert np.array(limits["msini"])[is_short_period] == pytest.approx(
        expected_msini[is_short_period], rel=0.01
    )


def test_pure_noise_selects_zero_planets():
    run = fit_white_noise(simulate_velocities(np.random.default_rng(2), 64), seed=1, ess=200)
    assert run.converged and run.details["planet_count"]["0"] > 0.7
    assert "period[0]" not in run.draws


def test_aliases_are_labelled():
    rng = np.random.default_rng(6)
    time = np.sort(rng.choice(400, 60, replace=False)).astype(float)
    data = {
        "time": time,
        "rv": 10 * np.sin(0.6 * np.pi * time) + rng.normal(size=60),
        "rv_error": np.ones(60),
    }
    run = fit_white_noise(data, max_planets=1, priors={"period": "LogUniform(0.7, 100)"}, seed=1, ess=200)
    main_signal, *aliases = run.details["signals"]
    assert main_signal["period"]["median"] == pytest.approx(1 / 0.3, rel=1e-3) and not main_signal["labels"]
    assert len(aliases) == 2 and all("an alias of 3.33" in signal["labels"][0] for signal in aliases)


def test_binary_mass_function_from_eight_epochs():
    rng = np.random.default_rng(3)
    data = simulate_velocities(rng, 8, (12.3, 150), baseline=60)
    data = {**data, "rv": 1000 * data["rv"], "rv_error": np.full(8, 1000.0)}
    run = fit_white_noise(data, seed=1)
    summary = run.summary().parameters["mass_function[0]"]
    assert run.converged and summary["q2.5"] < 1.0361e-7 * 12.3 * 150**3 < summary["q97.5"] < 5


def test_offset_prior_excluding_best_fit_gives_truncated_normal():
    data, priors = simulate_velocities(np.random.default_rng(2), 64), {"offset": "Uniform(1, 5)", "jitter": 0}
    run = fit_white_noise(data, planets=0, priors=priors, sampler="annealed-smc", seed=1, ess=100)
    mean = data["rv"].mean()
    expected = stats.truncnorm((1 - mean) * 8, (5 - mean) * 8, mean, 1 / 8)
    assert run.draws["offset[table1]"].mean() == pytest.approx(expected.mean(), abs=0.004)


def test_planets_named_in_priors_are_assumed_to_exist():
    data = simulate_velocities(np.random.default_rng(2), 64)
    run = fit_white_noise(data, priors={"period": "Normal(5, 0.001)"}, seed=1, ess=100)
    assert run.details["planet_count"] == {"1": 1.0} and run.details["signals"][0]["probability"] < 0.5
    with pytest.raises(InputError, match="max_planets"):
        fit_white_noise(data, priors={"period[1]": 5}, max_planets=1)
    with pytest.raises(InputError, match="planets=1"):
        fit_white_noise(data, sampler="nuts")


def test_log_permanent_matches_sum_over_permutations():
    log_matrices = np.random.default_rng(0).normal(0, 5, (3, 4, 4))
    terms = [
        log_matrices[:, order, range(4)].sum(axis=1) for order in map(list, itertools.permutations(range(4)))
    ]
    assert compute_log_permanent(log_matrices) == pytest.approx(special.logsumexp(terms, axis=0))


@pytest.mark.slow
def test_resonant_pair_is_not_one_eccentric_orbit():
    data = simulate_velocities(np.random.default_rng(4), 50, (300, 24), (156, 10), baseline=1200)
    run = astroinfer.fit("rv", data, units={"rv": "m/s"}, seed=1, ess=200)
    periods = [signal["period"]["median"] for signal in run.details["signals"] if signal["probability"] > 0.9]
    assert periods == pytest.approx([300, 156], rel=0.02)
