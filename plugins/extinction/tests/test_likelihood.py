"""The likelihood against quadrature, the reported curves, and interim prior removal."""

import jax
import numpy as np
import pytest
from scipy import stats

from astroinfer_extinction.isochrone_runs import fit_gaussian_likelihoods
from astroinfer_extinction.model.likelihood import (
    ReddeningOutcome,
    build_mixture,
    build_rows,
    compute_cell_posteriors,
)
from astroinfer_extinction.model.profiles import Profile, build_constants
from astroinfer_extinction.model.stars import Stars, pc_to_x, x_to_pc

EDGES = np.geomspace(100, 3000, 33)
COMMON_PARAMS = {"sigma_e": 0.04, "outlier_fraction": 0.05, "outlier_centre": 0.2, "outlier_width": 0.4}
COMMON_PARAMS["crowding"] = np.linspace(-1, 1, 9) ** 2
PROFILE_PARAMS = {
    "saturating": {"alpha": 0.6, "e_max": 0.5},
    "clouds": {  # the first two share a cell
        "ebv_0": 0.03,
        "cloud_distance": np.array([405.0, 420.0, 1100.0]),
        "cloud_ebv": np.array([0.1, 0.15, 0.2]),
        "cloud_sigma": np.array([0.03, 0.05, 0.02]),
        "cloud_separation": 0.0,
        "zero_point": -0.02,
    },
}
MONOTONE_PARAMS = {
    "ebv_far": 0.5,
    "sigma_ratio": 0.1,
    "dust": np.sin(np.arange(28.0)),
    "beyond": np.zeros(5),
    "dust_trend": np.cos(np.arange(8.0)),
    "step_distance": np.array([1100.0, 405.0]),
    "step_ratio": np.array([0.5, 1.2]),
    "step_depth": np.array([0.4, 0.01]),
}


def convert_to_arrays(params):
    return {name: np.asarray(value) for name, value in params.items()}


def integrate_reference(name, params, stars, correlation):
    """Sum the bivariate Gaussian of each star's two measurements over 32,000 true distances."""
    x = pc_to_x(EDGES, stars.parallax)
    x = (x[:-1, None] + np.diff(x)[:, None] * (np.arange(1000) + 0.5) / 1000).ravel()
    distances_pc, constants = x_to_pc(x, stars.parallax), build_constants(EDGES)
    star_fractions = np.exp(constants["log_widths"] + constants["hat_basis"] @ params["crowding"])
    if name == "saturating":
        mean = params["e_max"] * (1 - np.exp(-distances_pc / 1000 / params["alpha"]))
        variance = params["sigma_e"] ** 2
    else:
        is_behind = distances_pc[:, None] > params["cloud_distance"]
        mean = params["zero_point"] + params["ebv_0"] + is_behind @ params["cloud_ebv"]
        variance = params["sigma_e"] ** 2 + is_behind @ params["cloud_sigma"] ** 2
    u, residual = (stars.x[:, None] - x) / stars.x_error[:, None], stars.ebv[:, None] - mean
    ebv_variance = stars.ebv_error[:, None] ** 2 + variance
    covariance = (correlation * stars.ebv_error)[:, None]
    determinant = ebv_variance - covariance**2
    inlier_density = np.exp(
        -(u**2 * ebv_variance - 2 * covariance * u * residual + residual**2) / determinant / 2
    ) / (2 * np.pi * np.sqrt(determinant))
    outlier_density = stats.norm.pdf(u) * stats.t.pdf(stars.ebv, 4, 0.2, 0.4)[:, None]
    return np.log(
        (0.95 * inlier_density + 0.05 * outlier_density)
        @ np.repeat(star_fractions / star_fractions.sum() / 1000, 1000)
        / stars.x_error
    )


@pytest.mark.parametrize(("name", "parallax"), [("saturating", False), ("clouds", True)])
def test_log_terms_match_quadrature(name, parallax):
    rng, params = np.random.default_rng(0), COMMON_PARAMS | PROFILE_PARAMS[name]
    distances_pc = np.geomspace(150, 2500, 40)
    error = rng.choice([0.03, 0.2, 0.9], 40)
    x = pc_to_x(distances_pc, parallax) + error * np.linspace(-1, 1.5, 40)
    x[-1], error[-1] = (0.4, 0.6) if parallax else (x[-1], error[-1])  # a negative parallax
    ebv = rng.normal(0.5 * (1 - np.exp(-distances_pc / 600)), 0.1)
    stars = Stars(x, error, ebv, np.full(40, 0.06), rng.uniform(-0.7, 0.7, 40), parallax)
    outcome, data = (
        ReddeningOutcome(Profile(name, parallax), True),
        build_rows(stars, EDGES) | build_constants(EDGES),
    )
    log_terms = jax.jit(lambda p, d: outcome(p, d).log_prob(d["ebv"]))(params, data)
    absolute_errors = np.abs(log_terms - integrate_reference(name, params, stars, stars.correlation))
    assert absolute_errors.max() < 0.01 and np.median(absolute_errors) < 1e-3
    assert np.abs(log_terms - integrate_reference(name, params, stars, -stars.correlation)).max() > 0.3

    # The mixture that predicts measurements has the moments of the exact density.
    cells, grid = outcome.profile.build_grid(convert_to_arrays(params), data).cells, np.linspace(-1, 2, 301)
    densities = np.array(
        [compute_cell_posteriors(cells, data | {"ebv": ebv}).density.sum(axis=0) for ebv in grid]
    )
    mean, second_moment = (grid**power @ densities / densities.sum(axis=0) for power in (1, 2))
    np.testing.assert_allclose(
        build_mixture(cells, data).compute_moments(), [mean, second_moment - mean**2], atol=1e-4
    )


@pytest.mark.parametrize(("name", "params"), [*PROFILE_PARAMS.items(), ("monotone", MONOTONE_PARAMS)])
def test_reported_curve_matches_likelihood_cells(name, params):
    params, profile = convert_to_arrays(COMMON_PARAMS | params), Profile(name, True)
    cells = profile.build_grid(params, build_constants(EDGES)).cells
    draws = {
        f"{base}[{i}]" if np.ndim(values) else base: np.full(2, value)
        for base, values in params.items()
        for i, value in enumerate(np.atleast_1d(values))
    }
    curves = profile.compute_curves(draws, EDGES, x_to_pc(cells.centre + 0.3 * cells.width, True))
    expected = cells.ebv + 0.3 * cells.width * cells.slope - params.get("zero_point", 0)
    np.testing.assert_allclose(curves[1], expected, atol=1e-4)
    assert cells.star_density @ cells.width == pytest.approx(1)


def test_monotone_profile_is_non_decreasing_and_uncertain_beyond_last_edge():
    rng = np.random.default_rng(0)
    draws = {f"dust[{i}]": np.full(500, log_weight) for i, log_weight in enumerate(rng.normal(0, 3, 28))}
    draws |= {f"beyond[{i}]": np.full(500, -4.0) for i in range(5)} | {"ebv_far": np.full(500, 0.3)}
    curves = Profile("monotone", False).compute_curves(draws, EDGES, np.geomspace(10, 6000, 300))
    assert np.diff(curves).min() >= -1e-12
    assert curves[:, 200].std() < 1e-9 and curves[:, -1].std() > 0.1


def test_interim_priors_are_divided_out():
    """Use draws from a known Gaussian likelihood, centred on a negative E(B-V), times a distance prior."""
    rng, likelihood_mean, errors = np.random.default_rng(0), np.array([9.0, -0.05]), np.array([0.4, 0.1])
    precision = np.linalg.inv(np.outer(errors, errors) * [[1, 0.5], [0.5, 1]])
    prior = np.diag([1 / 0.8**2, 0])
    covariance = np.linalg.inv(precision + prior)
    draws = rng.multivariate_normal(
        covariance @ (precision @ likelihood_mean + prior @ [10.5, 0]), covariance, (1, 40_000)
    )
    log_prior = stats.norm.logpdf(draws[..., 0], 10.5, 0.8)
    estimates = np.ravel(fit_gaussian_likelihoods(draws[..., 0], draws[..., 1], log_prior, 0.1, 0.2))
    np.testing.assert_allclose(estimates, [9.0, 0.4, -0.05, 0.1, 0.5], atol=0.015)
    assert fit_gaussian_likelihoods(draws[..., 0], draws[..., 1], 0 * log_prior, 0.1, 0.2)[0][0] > 9.2
