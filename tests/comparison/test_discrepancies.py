"""The statistics of the model check, on many cheap data sets."""

import jax
import numpy as np
import pytest
from scipy import stats

from astroinfer.comparison.discrepancies import check_counts, check_residuals, compute_outlier_tail
from astroinfer.comparison.model_check import combine_discrepancies
from astroinfer.comparison.replicate_tests import check_replicates, estimate_tail_probability
from astroinfer.model.discrepancy import Discrepancy
from astroinfer.runtime.splitmix import wrap_splitmix_key

NOISE_SAMPLERS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "cauchy": lambda rng, shape: rng.standard_cauchy(shape),
    "skewed": lambda rng, shape: rng.lognormal(size=shape),
    "tosses": lambda rng, shape: rng.binomial(1, 0.5, shape),
    "rare counts": lambda rng, shape: rng.poisson(0.05, shape),
}
MISFITS = {
    "times the noise": lambda noise: 2 * noise,
    "is an outlier": lambda noise: noise + 12 * (np.arange(len(noise)) == 7),
    "are correlated": lambda noise: 0.5 * noise + np.sin(np.arange(len(noise)) / 5),
}


def run_residual_tests(values, rng):
    return combine_discrepancies(check_residuals(values[None], "y", "x", np.arange(len(values))))


def run_replicate_tests(values, rng, noise="normal", replicate_count=256):
    replicates = NOISE_SAMPLERS[noise](rng, (replicate_count, len(values)))
    return combine_discrepancies(check_replicates(values, replicates, "y", {"x": np.arange(len(values))}))


@pytest.mark.parametrize("row_count", [6, 30, 300])
def test_normal_residuals_rarely_fail(row_count):
    rng = np.random.default_rng(row_count)
    assert sum(not run_residual_tests(rng.normal(size=row_count), rng).passed for _ in range(500)) <= 7


@pytest.mark.parametrize("replicate_count", [32, 256])
@pytest.mark.parametrize("noise", NOISE_SAMPLERS)
def test_data_from_the_replicates_distribution_rarely_fail(noise, replicate_count):
    rng = np.random.default_rng(1)
    checks = [
        run_replicate_tests(NOISE_SAMPLERS[noise](rng, 40), rng, noise, replicate_count) for _ in range(200)
    ]
    assert sum(not check.passed for check in checks) <= 4


@pytest.mark.parametrize("run_tests", [run_residual_tests, run_replicate_tests])
@pytest.mark.parametrize("phrase", MISFITS)
def test_each_misfit_is_named(run_tests, phrase):
    rng = np.random.default_rng(2)
    for _ in range(5):
        check = run_tests(MISFITS[phrase](rng.normal(size=100)), rng)
        assert check.passed is False
        assert [phrase in failure for failure in check.failures] == [True]


@pytest.mark.parametrize("run_tests", [run_residual_tests, run_replicate_tests])
def test_outliers_are_not_masked_by_the_scale_that_they_inflate(run_tests):
    rng = np.random.default_rng(3)
    values = rng.normal(size=30)
    values[[3, 11, 20]] = 30, -28, 25
    assert "is an outlier" in " ".join(run_tests(values / values.std(), rng).failures)


def test_two_populations_fail_the_histogram_test():
    rng = np.random.default_rng(4)
    (failure,) = run_replicate_tests(rng.normal(rng.choice([-1, 1], 100), 0.2), rng).failures
    assert "wrong shape" in failure


@pytest.mark.parametrize(("row_count", "ratio"), [(5, 8.0), (12, 7.0), (101, 5.5)])
def test_outlier_tail_matches_simulation(row_count, ratio):
    magnitudes = np.sort(np.abs(np.random.default_rng(5).normal(size=(40_000, row_count))))
    expected = np.mean(magnitudes[:, -1] > ratio * magnitudes[:, row_count // 2])
    assert compute_outlier_tail(ratio, row_count) == pytest.approx(
        expected, abs=4 * (expected / 40_000) ** 0.5
    )


def test_extrapolated_tail_is_calibrated_for_exponential_statistics():
    p_values = [
        estimate_tail_probability(row) for row in np.random.default_rng(6).exponential(size=(8000, 33))
    ]
    assert np.mean(np.less(p_values, 0.005)) == pytest.approx(0.005, abs=0.003)


def test_counts_rarely_fail_but_reveal_a_clump():
    rng = np.random.default_rng(7)

    def check_catalogue(points):
        return combine_discrepancies(
            check_counts(points, rng.normal(size=(600, 2)), "on the sky", "a stream")
        )

    assert sum(not check_catalogue(rng.normal(size=(200, 2))).passed for _ in range(300)) <= 5
    (failure,) = check_catalogue(
        np.vstack([rng.normal(size=(170, 2)), rng.normal(1, 0.02, (30, 2))])
    ).failures
    assert failure.startswith("The counts on the sky") and failure.endswith("a stream.")


@pytest.mark.parametrize("tests", [[], [Discrepancy(np.nan, "")]])
def test_no_valid_test_is_not_a_pass(tests):
    assert combine_discrepancies(tests).passed is None


def test_splitmix_matches_the_reference_sequence_and_splits_independently():
    @jax.jit
    def sample(key_data):
        key = wrap_splitmix_key(key_data)
        keys = jax.vmap(jax.random.fold_in, (0, None))(jax.random.split(key, 4000), 1)
        return jax.random.bits(key, (2,), np.uint64), jax.vmap(lambda key: jax.random.uniform(key, (2,)))(
            keys
        )

    bits, uniforms = map(np.asarray, sample(np.array([1234567], np.uint64).view(np.uint32)))
    assert bits.tolist() == [6457827717110365317, 3203168211198807973]
    assert stats.kstest(uniforms.ravel(), "uniform").pvalue > 0.01
    assert abs(np.corrcoef(uniforms[1:, 0], uniforms[:-1, 1])[0, 1]) < 0.05
