"""The SMC loop and the pooling of its rounds, against Gaussian evidences."""

import numpy as np
import pytest

from astroinfer.inference.smc.round_pool import SMCResult, SMCRoundPool
from astroinfer.inference.smc.tempering import run_tempering

PRECISION = 2500.0
EXACT_LOG_EVIDENCE = -np.log1p(PRECISION)  # of exp(-PRECISION |x|² / 2) under a 2-d standard normal


def temper_gaussian(rng, has_exact_kernel=True, **options):
    """Return the result, and the inverse temperatures at which the kernel was called."""
    points, betas = rng.normal(size=(400, 2)), []

    def move_particles(indices, beta):
        nonlocal points
        points = rng.normal(size=(len(indices), 2)) / np.sqrt(1 + has_exact_kernel * beta * PRECISION)
        betas.append(beta)

    result = run_tempering(
        lambda: -PRECISION / 2 * (points**2).sum(axis=1), move_particles, 200, rng, **options
    )
    return result, betas


def test_evidence_and_its_error_match_closed_form():
    rng = np.random.default_rng(0)
    results = [temper_gaussian(rng)[0] for _ in range(100)]
    values, errors = np.transpose([result[:2] for result in results])
    assert values.mean() == pytest.approx(EXACT_LOG_EVIDENCE, abs=0.06)
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(values.std(), rel=0.3)
    assert abs(temper_gaussian(rng, has_exact_kernel=False)[0].log_evidence - EXACT_LOG_EVIDENCE) > 1


@pytest.mark.parametrize(("max_steps", "expects_failure"), [(150, False), (2, True)])
def test_schedule_ends_at_one_and_reports_step_limit(max_steps, expects_failure):
    result, betas = temper_gaussian(np.random.default_rng(0), max_steps=max_steps)
    assert betas[-1] == 1 and np.all(np.diff(betas) > 0) and len(betas) == result.step_count
    assert bool(result.failure_reason) == expects_failure


@pytest.mark.parametrize("excluded_log_ratio", [-np.inf, np.nan, -1e100, -1e300])
def test_particles_outside_support_get_zero_weight(excluded_log_ratio):
    selected = []
    result = run_tempering(
        lambda: np.array([excluded_log_ratio, 0, excluded_log_ratio, 0]),
        lambda indices, _: selected.extend(indices),
        4,
        np.random.default_rng(0),
        initial_weights=np.array([0.3, 0.1, 0.4, 0.2]),
    )
    assert set(selected) == {1, 3} and result.log_evidence == pytest.approx(np.log(0.3))


@pytest.mark.parametrize("log_ratio", [-np.inf, np.inf])
def test_degenerate_density_fails(log_ratio):
    result = run_tempering(lambda: np.full(4, log_ratio), lambda *_: None, 4, np.random.default_rng(0))
    assert result.failure_reason and result.log_evidence == log_ratio


def test_pool_averages_rounds_and_restarts_at_new_mode():
    def build_round(log_evidence, error=0.04):
        return SMCResult(np.zeros((1, 1)), np.zeros((1, 1)), log_evidence, error, 1)

    pool = SMCRoundPool(build_round(0))
    pool.add_round(build_round(0.02))
    assert not pool.has_steady_evidence
    pool.add_round(build_round(-0.02))
    assert pool.has_steady_evidence
    assert pool.log_evidence == pytest.approx((np.log(np.cosh(0.02)), 0.04 / np.sqrt(2)))
    pool.add_round(build_round(0.2), is_exploratory=True)
    pool.add_round(build_round(0.2, error=0.5))
    assert len(pool.result_rounds) == 2 and not pool.has_steady_evidence
    pool.add_round(build_round(3))
    assert pool.log_evidence == pytest.approx((3, 0.04)) and not pool.has_steady_evidence
