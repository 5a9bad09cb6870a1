"""SMC updates of particles, against closed forms."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from astroinfer.inference.optimize.newton import search_from_prior
from astroinfer.inference.smc.posterior_update import ParticleSet
from astroinfer.inference.smc.rejuvenation import rejuvenate_particles
from astroinfer.model.likelihood import Likelihood
from astroinfer.model.parameters import Parameter, resolve
from astroinfer.model.posterior import Posterior


def outcome(params, data):
    return dist.Normal(params["a"] ** 2 * data["square"] + params["a"] * data["linear"], data["error"])


def build_posterior(*rows):
    columns = dict(zip(("y", "square", "linear", "error"), np.array(rows, dtype=float).T, strict=True))
    return Posterior.of(resolve([Parameter("a", "Normal(0, 3)")], {}), Likelihood(outcome, "y", columns))


@pytest.mark.parametrize(
    ("new_row", "expects_move"), [((1, 0, 1, 4), False), ((0.3, 0, 1, 0.8), True), ((3, 1, 0, 0.02), True)]
)
def test_two_modes_keep_their_weights(new_row, expects_move):
    rng, first_row, a = np.random.default_rng(0), (4, 1, 0, 1), np.linspace(-5, 5, 100_001)
    initial_posterior = build_posterior(first_row)
    particles = ParticleSet.from_modes(
        initial_posterior, search_from_prior(initial_posterior, rng).modes, 4096, rng
    )
    updated = particles.update_posterior(build_posterior(first_row, new_row), rng)

    def compute_ks_distance(*rows):
        log_densities = stats.norm.logpdf(a, 0, 3) + sum(
            stats.norm.logpdf(y, s * a**2 + c * a, e) for y, s, c, e in rows
        )
        cdf = np.exp(log_densities - log_densities.max()).cumsum()
        return stats.kstest(updated.draw_values(rng)["a"], lambda x: np.interp(x, a, cdf / cdf[-1])).statistic

    assert (updated.points is not particles.points) == expects_move
    assert compute_ks_distance(first_row, new_row) < 0.04 < compute_ks_distance(first_row)


def test_moves_preserve_and_converge_to_a_curved_funnel():
    def compute_log_density(z):
        return stats.norm.logpdf(z[:, 0]) + stats.norm.logpdf(
            z[:, 1], z[:, 0] ** 2, 0.3 * np.exp(-z[:, 0] / 2)
        )

    def compute_ks_p_value(points, move_count):
        for _ in range(move_count):
            points, _ = rejuvenate_particles(points, compute_log_density, np.zeros(2, dtype=bool), rng, 0.08)
        return stats.kstest(points[:, 0], "norm").pvalue

    rng = np.random.default_rng(1)
    x, noise = rng.normal(size=(2, 4096))
    assert compute_ks_p_value(np.column_stack([x, x**2 + 0.3 * np.exp(-x / 2) * noise]), 5) > 0.01
    narrow = 0.5 * rng.normal(size=(1024, 2))
    assert compute_ks_p_value(narrow, 24) > 0.01 > compute_ks_p_value(narrow, 0)
