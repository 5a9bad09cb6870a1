"""Each utility against a closed form or a brute-force sum, within three times its stated error."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from astroinfer.design.forecast import Forecast, ModelMixturePredictive
from astroinfer.design.gain import estimate_gains
from astroinfer.design.utility_functions import (
    CustomUtility,
    LabelInformationGain,
    MarginalInformationGain,
    TotalInformationGain,
)
from astroinfer.errors import InputError, ModelError


def estimate_with_fixed_seed(predictive, utility):
    return estimate_gains(predictive, utility, np.random.default_rng(0))


def assert_gains_match(gains, expected, max_error):
    """Assert agreement within three errors, and that a value 25% larger would be rejected."""
    assert np.all(np.abs(gains.value - expected) < 3 * gains.error)
    assert gains.error.max() < max_error
    assert np.any(np.abs(gains.value - 1.25 * np.asarray(expected)) > 3 * gains.error)


def compute_individual_gains(linear_model, error, target_indices=()):
    return [
        linear_model.compute_exact_information([i], np.eye(1) * error**2, target_indices)
        for i in range(len(linear_model.x))
    ]


def compute_entropy(probabilities, axis=None):
    return -np.sum(probabilities * np.log(probabilities + 1e-300), axis=axis)


@pytest.mark.parametrize("error", [10.0, 1.0, 0.05])
def test_total_information_gain(linear_model, error):
    gains = estimate_with_fixed_seed(linear_model.build_forecast(error), TotalInformationGain())
    assert_gains_match(gains, compute_individual_gains(linear_model, error), 0.04)


def test_reported_errors_match_the_scatter_of_repeats(linear_model):
    rng, root = np.random.default_rng(2), np.linalg.cholesky(linear_model.covariance)
    repeats = [
        estimate_with_fixed_seed(
            linear_model.build_forecast(values=rng.normal(size=(1000, 3)) @ root.T), TotalInformationGain()
        )
        for _ in range(60)
    ]
    z_scores = np.array(
        [(gains.value - compute_individual_gains(linear_model, 1.0)) / gains.error for gains in repeats]
    )
    assert 0.75 < z_scores.std() < 1.2
    assert abs(z_scores.mean()) < 0.3


def test_saturation_is_detected_and_preserves_the_ranking(linear_model):
    error = 1e-5 * np.linspace(1, 3, 9)
    expected = np.array(
        [linear_model.compute_exact_information([i], np.eye(1) * error[i] ** 2) for i in range(9)]
    )
    gains = estimate_with_fixed_seed(linear_model.build_forecast(error), TotalInformationGain())
    assert expected.min() > np.log(len(linear_model.draws)) + 2
    assert gains.saturated.all()
    assert np.all(np.abs(gains.value - expected) < 3 * gains.error)
    assert gains.value.argmax() == expected.argmax()
    assert not estimate_with_fixed_seed(
        linear_model.build_forecast(1.0), TotalInformationGain()
    ).saturated.any()


@pytest.mark.parametrize("target_indices", [[1], [0, 2]])
@pytest.mark.parametrize("error", [1.0, 0.01])
def test_marginal_information_gain(linear_model, target_indices, error):
    if error < 1 and len(target_indices) > 1:
        error = 0.1
    gains = estimate_with_fixed_seed(
        linear_model.build_forecast(error),
        MarginalInformationGain(linear_model.draws[None, :, target_indices]),
    )
    assert_gains_match(gains, compute_individual_gains(linear_model, error, target_indices), 0.1)


def test_candidate_specific_parameters():
    widths = np.array([[0.5], [1.0], [3.0]])
    age, dust = np.random.default_rng(3).normal(size=(2, 3, 4000))
    local = {"age": widths * age, "dust": dust}

    def outcome(params, data):
        return dist.Normal(params["age"] + params["dust"], data["error"])

    forecast = Forecast(outcome, {"shared": np.zeros(4000)}, {"error": np.ones(3)}, {}, 4000, local)
    assert_gains_match(
        estimate_with_fixed_seed(forecast, MarginalInformationGain(local["age"][..., None])),
        np.log1p(widths[:, 0] ** 2 / 2) / 2,
        0.03,
    )


def test_uncertain_jitter_counts_as_information():
    jitter = np.exp(np.random.default_rng(4).uniform(-1, 2, 4000))
    errors, y = np.array([0.1, 1.0, 3.0]), np.arange(-50, 50, 0.02)

    def outcome(params, data):
        return dist.Normal(0.0, (params["jitter"] ** 2 + data["error"] ** 2) ** 0.5)

    gains = estimate_with_fixed_seed(
        Forecast(outcome, {"jitter": jitter}, {"error": errors}, {}, 4000), TotalInformationGain()
    )
    tables = (
        0.02 * stats.norm.pdf(y, 0, np.hypot(np.exp(np.linspace(-1, 2, 400)), e)[:, None]) for e in errors
    )
    assert_gains_match(
        gains, [compute_entropy(p.mean(axis=0)) - compute_entropy(p, axis=1).mean() for p in tables], 0.01
    )


def poisson_outcome(params, data):
    return dist.Poisson(data["exposure"] * params["source"] + data["exposure"] * params["sky"])


def test_poisson_outcomes():
    exposure, rng = np.array([0.05, 1.0, 30.0, 1e7]), np.random.default_rng(5)
    source = rng.gamma(4, size=4000)
    gains = estimate_with_fixed_seed(
        Forecast(poisson_outcome, {"source": source, "sky": 0 * source}, {"exposure": exposure}, {}, 4000),
        TotalInformationGain(),
    )
    rates, n = stats.gamma(4).ppf((np.arange(500) + 0.5) / 500), np.arange(1000)
    expected = [
        compute_entropy(stats.nbinom.pmf(n, 4, 1 / (1 + t)))
        - compute_entropy(stats.poisson.pmf(n, t * rates[:, None]), axis=1).mean()
        for t in exposure[:3]
    ]
    limit = stats.gamma(4).entropy() - np.log(2 * np.pi * np.e * rates / exposure[3]).mean() / 2
    assert_gains_match(gains, [*expected, limit], 0.04)
    assert gains.saturated.tolist() == [False, False, False, True]


def test_counts_with_a_nuisance():
    exposure, rng = np.array([0.3, 3.0]), np.random.default_rng(6)
    params = {"source": rng.gamma(4, size=4000), "sky": rng.gamma(3, size=4000)}
    gains = estimate_with_fixed_seed(
        Forecast(poisson_outcome, params, {"exposure": exposure}, {}, 4000),
        MarginalInformationGain(params["source"][None, :, None]),
    )
    rates, n, expected = stats.gamma(4).ppf((np.arange(300) + 0.5) / 300), np.arange(150), []
    for t in exposure:
        sky = stats.nbinom.pmf(n, 3, 1 / (1 + t))
        table = np.array([np.convolve(stats.poisson.pmf(n, t * rate), sky) for rate in rates])
        expected.append(compute_entropy(table.mean(axis=0)) - compute_entropy(table, axis=1).mean())
    assert_gains_match(gains, expected, 0.04)


def test_heavy_tailed_noise(linear_model):
    def outcome(params, data):
        return dist.StudentT(4.0, data["basis"] @ params["c"], data["error"])

    y = np.arange(-150, 150, 0.05)
    widths = np.sqrt(
        np.einsum("ij,jk,ik->i", linear_model.basis, linear_model.covariance, linear_model.basis)
    )
    noise = 0.05 * stats.t.pdf(y, 4)
    expected = [
        compute_entropy(np.convolve(noise, 0.05 * stats.norm.pdf(y[2000:4000], 0, w)))
        - compute_entropy(noise)
        for w in widths
    ]
    assert_gains_match(
        estimate_with_fixed_seed(linear_model.build_forecast(outcome=outcome), TotalInformationGain()),
        expected,
        0.03,
    )


@pytest.mark.parametrize("error", [1.0, 0.003])
def test_vector_outcomes(linear_model, error):
    mixing, shape = np.array([[1.0, 0, 1], [0, 1, -1]]), np.array([[1, 0.6], [0.6, 1]])

    def outcome(params, data):
        mean = (data["basis"] + 3) * params["c"] @ mixing.T
        return dist.MultivariateNormal(mean, data["error"][:, None, None] ** 2 * shape)

    gains = estimate_with_fixed_seed(linear_model.build_forecast(error, outcome), TotalInformationGain())
    maps = [mixing * (row + 3) for row in linear_model.basis]
    expected = [
        np.log(
            np.linalg.det(np.eye(2) + np.linalg.solve(error**2 * shape, m @ linear_model.covariance @ m.T))
        )
        / 2
        for m in maps
    ]
    assert_gains_match(gains, expected, 0.1)
    assert gains.saturated.all() or error == 1


def test_information_about_the_model_index(linear_model):
    probabilities, y = np.array([0.8, 0.2]), np.arange(-40, 40, 0.02)[:, None]
    other_draws = 0.3 * np.random.default_rng(7).normal(size=(3000, 3)) + [1, 0, 1]
    mixture = ModelMixturePredictive(
        [linear_model.build_forecast(), linear_model.build_forecast(values=other_draws)], probabilities
    )
    first_density = stats.norm.pdf(
        y,
        0,
        np.sqrt(
            1 + np.einsum("ij,jk,ik->i", linear_model.basis, linear_model.covariance, linear_model.basis)
        ),
    )
    second_density = stats.norm.pdf(
        y, linear_model.basis @ [1, 0, 1], np.sqrt(1 + 0.09 * (linear_model.basis**2).sum(axis=1))
    )
    tables = 0.02 * np.array([first_density, second_density])
    expected = compute_entropy(
        np.tensordot(probabilities, tables, 1), axis=0
    ) - probabilities @ compute_entropy(tables, axis=1)
    assert_gains_match(
        estimate_with_fixed_seed(mixture, LabelInformationGain(mixture.model_indices)), expected, 0.01
    )


def test_custom_utility(linear_model):
    def compute_negative_variance(draws, weights):
        return (weights @ draws["slope"]) ** 2 - weights @ draws["slope"] ** 2

    gains = estimate_with_fixed_seed(
        linear_model.build_forecast(),
        CustomUtility(compute_negative_variance, {"slope": linear_model.draws[:, 1]}),
    )
    cross_covariance = linear_model.basis @ linear_model.covariance
    assert_gains_match(
        gains, cross_covariance[:, 1] ** 2 / (1 + (cross_covariance * linear_model.basis).sum(axis=1)), 0.03
    )
    with pytest.raises(InputError, match="one finite number for each row"):
        estimate_with_fixed_seed(linear_model.build_forecast(), CustomUtility(lambda draws, weights: 1.0, {}))


def test_utility_that_the_draws_cannot_resolve_is_refused(linear_model):
    def outcome(params, data):
        return dist.Normal(data["basis"] + params["c"], data["error"][:, None])

    with pytest.raises(InputError, match="larger --ess"):
        estimate_with_fixed_seed(
            linear_model.build_forecast(1e-3, outcome),
            MarginalInformationGain(linear_model.draws[None, :, :1]),
        )


def test_nan_draw_raises_model_error(linear_model):
    values = linear_model.draws.copy()
    values[7, 0] = np.nan
    with pytest.raises(ModelError, match="NaN"):
        estimate_with_fixed_seed(linear_model.build_forecast(values=values), TotalInformationGain())
