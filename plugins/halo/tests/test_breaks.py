"""The quadrature corrections at a density break, against closed forms and a dense rule."""

import jax
import numpy as np
import pytest
from halo_reference import CONES, make_broken_power_law, simulate_mock
from scipy import stats

from astroinfer.api import setup
from astroinfer.inference.hierarchical.selection_normaliser import MAX_DRIFT
from astroinfer_halo.model.likelihood import build_likelihood

PARAMS = {"slope_inner": 2.5, "slope_outer": 4.2, "r_break": 25.0, "q": 0.7}


def build_level_data(stars, levels, **options):
    """Return the outcome, and the likelihood's data at each of `levels`."""
    settings = setup.load_settings(None, options={"fields": CONES, "density": "broken", **options})
    likelihood = build_likelihood(setup.build_problem(setup.load_registry(), "halo", [stars], settings))
    constants = {name: value for name, value in likelihood.constants.items() if name != "break_half_width"}
    return likelihood.outcome, [
        {**likelihood.rows, **constants, **likelihood.integral.constants(level)} for level in levels
    ]


def remove_corrections(data):
    return {name: value for name, value in data.items() if name != "break_half_width"}


@pytest.mark.parametrize(
    ("options", "params"),
    [
        ({}, PARAMS),
        (
            {"density": "double", "flattening": "varying"},
            PARAMS | {"slope_middle": 5.5, "break_ratio": 1.6, "q_outer": 0.9, "r_q": 20.0},
        ),
    ],
)
def test_error_integral_matches_dense_rule(options, params):
    stars = simulate_mock(np.random.default_rng(0), 300, make_broken_power_law(2.5, 4.2, 25), 0.7, error=0.1)
    outcome, (data,) = build_level_data(stars, [1], **options)
    scores = np.linspace(-7, 7, 2001)
    factors = np.exp(data["error"][:, None] * scores)
    points = data["offset"].T[..., None] * factors + data["sun"][:, None, None]
    densities = np.exp(outcome.model.density_law.log_density(params, data, points))
    expected = np.log(np.trapezoid(densities * factors**3 * stats.norm.pdf(scores), scores))
    compute_terms = jax.jit(lambda d: outcome.model.terms(params, d, d["offset"], 0.0) - d["log_selection"])
    assert np.abs(compute_terms(data) - expected).max() < 1e-3
    assert np.abs(compute_terms(remove_corrections(data)) - expected).max() > 5e-3


def test_normaliser_error_is_independent_of_break_radius():
    """A spherical halo in a shell has a closed form. The error counts once for each of 10⁵ stars."""
    stars = {"l": np.zeros(20), "b": np.full(20, 60.0), "distance": np.linspace(10, 30, 20)}
    outcome, (data,) = build_level_data(
        stars, [1], fields=[{"all_sky": True, "galactocentric": [3, 40]}], r_sun=8
    )
    radii = np.linspace(24.5, 25.5, 21)
    radial_integrals = (radii**0.5 - 3**0.5) / 0.5 + radii**1.7 * (radii**-1.2 - 40**-1.2) / 1.2
    expected = np.log(4 * np.pi * 8**2.5 * radial_integrals)
    compute_log_integrals = jax.jit(
        jax.vmap(lambda r, d: outcome.log_integrals(PARAMS | {"r_break": r, "q": 1.0}, d)[0], (0, None))
    )
    errors = compute_log_integrals(radii, data) - expected
    assert np.abs(errors).max() < 1e-5 and 1e5 * errors.std() < MAX_DRIFT
    assert 1e5 * np.std(compute_log_integrals(radii, remove_corrections(data)) - expected) > 3 * MAX_DRIFT


@pytest.mark.slow
def test_large_catalogue_with_mixed_errors_meets_drift_limit():
    rng, profile = np.random.default_rng(1), make_broken_power_law(2.5, 4.2, 25)
    stars = simulate_mock(rng, 100_000, profile, 0.7, error=(0.02, 0.25), radius_range=(2, 200))
    outcome, level_data = build_level_data(stars, [2, 3])
    posterior_sd = np.array([0.017, 0.022, 0.3, 0.004])
    points = np.array(list(PARAMS.values())) + posterior_sd * rng.normal(size=(12, 4))
    compute_total = jax.jit(
        lambda point, d: outcome(dict(zip(PARAMS, point, strict=True)), d).log_prob(d["offset"]).sum()
    )
    coarse, fine = (np.array([compute_total(point, data) for point in points]) for data in level_data)
    assert np.std(coarse - fine) < MAX_DRIFT
