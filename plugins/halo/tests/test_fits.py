"""End-to-end fits, and the commands that use them."""

import numpy as np
import pytest
from astropy.table import Table
from halo_reference import CONES, make_power_law, simulate_mock
from scipy import stats
from scipy.integrate import quad
from scipy.special import logsumexp

import astroinfer
from astroinfer.api import setup
from astroinfer.inference.generic_kernel import assemble_posterior
from astroinfer.model.predictive import compute_pointwise_log_likelihood
from astroinfer.sdk import unit_vectors
from astroinfer_halo.case_studies import CASES
from astroinfer_halo.model.galactocentric_frame import GalactocentricFrame

CLUSTERS_PATH = next(case.files[0] for case in CASES if case.name == "globular-clusters")
SHELL = {"all_sky": True, "galactocentric": ["3 kpc", "40 kpc"]}
SPHERICAL_SETTINGS = {"priors": {"q": 1}, "r_sun": "8 kpc", "distance_error": 0, "seed": 1, "progress": False}


def build_posterior(stars, priors, **options):
    plugins, settings = setup.load_registry(), setup.load_settings(None, options=options, priors=priors)
    return assemble_posterior(plugins, setup.build_problem(plugins, "halo", [stars], settings))[0]


@pytest.fixture(scope="module")
def polar_caps_run():
    return astroinfer.fit(
        "halo", CLUSTERS_PATH, fields=SHELL | {"min_abs_b": 30}, process="poisson", **SPHERICAL_SETTINGS
    )


def test_globular_cluster_case_matches_reference(command):
    summary = command("case", "run", "globular-clusters", "--seed", 1, "--json", "--plots", "plots").json
    assert summary["converged"] and summary["n_data"] == 102
    assert summary["parameters"]["slope"]["median"] == pytest.approx(3.31, abs=0.065)
    assert summary["parameters"]["q"]["median"] == pytest.approx(0.71, abs=0.035)
    assert summary["details"]["selection_integral"]["drift"] < 0.03
    assert any("59 of the 161 stars are left out" in note for note in summary["notes"])


def test_ignoring_the_selection_flattens_the_slope(polar_caps_run):
    assert len(polar_caps_run.data) == 27 and np.median(polar_caps_run.draws["slope"]) == pytest.approx(
        3.10, abs=0.165
    )
    stars = {name: polar_caps_run.data.columns[name] for name in ("l", "b", "distmod")}
    unselected_run = astroinfer.fit(
        "halo", stars, fields=SHELL, process="poisson", **SPHERICAL_SETTINGS, evidence=True
    )
    assert np.median(unselected_run.draws["slope"]) == pytest.approx(2.45, abs=0.1)
    with pytest.raises(astroinfer.InputError, match="selections differ"):
        astroinfer.compare(polar_caps_run, unselected_run)

    # Over the whole sky, the evidence and the normalisation have closed forms.
    radii = GalactocentricFrame(8.0).compute_radius(
        unit_vectors(stars["l"], stars["b"]), 10 ** (stars["distmod"] / 5 - 2)
    )

    def compute_integral(slope):
        return 4 * np.pi * 8**slope * (40 ** (3 - slope) - 3 ** (3 - slope)) / (3 - slope)

    def compute_log_likelihood(slope):
        return np.log((radii / 8) ** -slope / compute_integral(slope)).sum()

    exact = np.log(
        quad(lambda slope: np.exp(compute_log_likelihood(slope) - compute_log_likelihood(2.4)), 0, 10)[0] / 10
    ) + compute_log_likelihood(2.4)
    assert unselected_run.log_evidence["value"] == pytest.approx(
        exact, abs=4 * unselected_run.log_evidence["error"]
    )
    expected = unselected_run.draws["rho_sun"] * compute_integral(unselected_run.draws["slope"])
    assert (expected.mean(), expected.std()) == pytest.approx((27, 27**0.5), abs=0.5)


@pytest.mark.slow
def test_both_stochastic_chains_match_quadrature(polar_caps_run):
    stars = {name: polar_caps_run.data.columns[name] for name in ("l", "b", "distmod")}
    reference_draws = polar_caps_run.draws["slope"]
    for sampler in ("pseudo-marginal", "noisy"):
        run = astroinfer.fit(
            "halo",
            stars,
            fields=polar_caps_run.options["fields"],
            sampler=sampler,
            ess=300,
            **SPHERICAL_SETTINGS,
        )
        assert run.converged and run.details.get("approximate", False) == (sampler == "noisy")
        assert run.draws["slope"].mean() == pytest.approx(
            reference_draws.mean(), abs=0.25 * reference_draws.std()
        )
        assert run.draws["slope"].std() == pytest.approx(reference_draws.std(), rel=0.15)


def test_an_update_adds_stars(polar_caps_run):
    simulated = astroinfer.simulate(
        "halo", n=5, options=polar_caps_run.options, priors={"slope": 3, "q": 1}, seed=1
    )
    run = astroinfer.fit("halo", simulated.columns, update=polar_caps_run, seed=1, progress=False)
    assert run.converged and len(run.data) == 32


@pytest.mark.slow
def test_plans_prefer_depth_for_the_slope(polar_caps_run):
    table = Table({"l": [0.0, 180, 180], "b": [90.0, 0, 0], "depth": [30.0, 4, 30], "radius": [25.0] * 3})
    plan = astroinfer.plan(polar_caps_run, candidates=table, count=3, progress=False).to_dict()
    candidates = plan["candidates"]
    assert sum(entry["l"] == 180 for entry in plan["plan"]) == 1  # a field is not selected at two depths
    covered, shallow, deep = (candidate["gain_bits"] for candidate in candidates)
    assert covered < 1e-3 and shallow < deep / 3

    # Fisher information: each new star adds the square of its ln r minus the survey's mean.
    rng, slope = np.random.default_rng(0), polar_caps_run.draws["slope"]

    def sample_volume(lon, lat, min_cosine, far):
        directions = rng.normal(size=(200_000, 3))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        distance = rng.uniform(0, 48, len(directions))
        r = GalactocentricFrame(8.0).compute_radius(directions, distance)
        inside = (
            np.abs(directions[:, 2]) > 0.5 if lat else directions @ unit_vectors(lon, lat) > min_cosine
        ) & (distance < far)
        return np.log(r), inside * (r > 3) * (r < 40) * distance**2 * r ** -slope.mean()

    (survey_log_radii, survey_weights) = sample_volume(0, 90, 0, 48)
    (field_log_radii, field_weights) = sample_volume(180, 0, np.cos(np.radians(25)), 30)
    information = (
        27
        * field_weights
        @ (field_log_radii - np.average(survey_log_radii, weights=survey_weights)) ** 2
        / survey_weights.sum()
    )
    assert deep == pytest.approx(np.log2(1 + information * slope.var()) / 2, rel=0.3)


def test_unequal_errors_and_contaminant_match_direct_integration():
    """On a pencil beam at the pole, with the Sun in the plane, r² is d² + r_sun²."""
    distance, error = np.array([5.5, 12, 30, 58]), np.array([0.02, 0.2, 0.1, 0.15])
    stars = {"l": 0 * error, "b": 0 * error + 90, "distance": distance, "distance_error": error * distance}
    field = {"cone": {"frame": "galactic", "lon": 0, "lat": 90, "radius": 0.01}, "distance": [5, 60]}
    posterior = build_posterior(stars, {"q": 1, "contamination": 0.2}, fields=field, contaminant=True)
    log_terms = compute_pointwise_log_likelihood(
        posterior, {"slope": np.array([3.5]), "q": np.ones(1), "contamination": np.array([0.2])}
    )

    s = np.linspace(0, 6, 20_001)
    counts = np.exp(3 * s) * (np.exp(2 * s) + 8.122**2) ** -1.75
    star_densities = stats.norm.pdf(np.log(distance)[:, None], s, error[:, None]) @ counts
    normalisers = (
        np.diff(stats.norm.cdf(np.log([5, 60])[:, None, None], s, error[:, None]), axis=0)[0] @ counts
    )
    exact = np.log(
        (0.8 * star_densities / normalisers + 0.2 / np.log(12))
        / (np.pi * np.radians(0.01) ** 2 * distance**3)
    )
    assert np.abs(log_terms[0] - exact[posterior.likelihood.labels - 1]).max() < 3e-4
    assert np.abs(np.log(star_densities / normalisers) - np.log(star_densities / normalisers[0])).max() > 3e-3


def test_the_simulator_matches_independent_mocks():
    reference = simulate_mock(np.random.default_rng(0), 6000, make_power_law(3.0), 0.6, error=0.15)

    def compute_p_value(slope):
        priors = {"slope": slope, "q": 0.6}
        simulated = astroinfer.simulate(
            "halo", n=6000, fields=CONES, priors=priors, distance_error=0.15, seed=1
        ).columns
        south_test = stats.binomtest(int(np.sum(simulated["b"] < 0)), 6000, south_fraction)
        return min(
            stats.ks_2samp(10 ** (simulated["distmod"] / 5 - 2), reference["distance"]).pvalue,
            south_test.pvalue**0.5,
        )

    south_fraction = np.mean((reference["ra"] > 300) | (reference["ra"] < 60))
    assert compute_p_value(3.0) > 0.01 > compute_p_value(3.2)


def test_broken_law_on_unbroken_data_matches_grid_posterior():
    """On a pencil beam at the pole, r² is d² + r_sun². The slopes' posterior is a funnel in `r_break`."""
    rng, s = np.random.default_rng(3), np.linspace(np.log(5), np.log(60), 2001)
    radii = np.hypot(np.exp(s), 8.122)
    counts = np.exp(3 * s) * radii**-3.0
    distance = np.exp(np.interp(rng.uniform(size=600), counts.cumsum() / counts.sum(), s))
    field = {"cone": {"frame": "galactic", "lon": 0, "lat": 90, "radius": 0.01}, "distance": [5, 60]}
    stars = {"l": 0 * distance, "b": 0 * distance + 90, "distance": distance}
    settings = {"fields": field, "z_sun": 0, "seed": 1, "progress": False, "ess": 2000}
    priors = {"q": 1, "r_break": "LogUniform(9.6, 60)"}
    run = astroinfer.fit("halo", stars, density="broken", priors=priors, **settings)
    assert run.converged and run.sampler == "importance"
    assert "profile" in astroinfer.plot(run)

    slopes, breaks = np.arange(0.02, 10, 0.04), 9.6 * (60 / 9.6) ** ((np.arange(100) + 0.5) / 100)
    log_likelihoods, weights = [], np.exp(3 * s) * np.gradient(s) * np.r_[0.5, np.ones(1999), 0.5]
    for r_break in breaks:
        x, star_log_radii = np.log(radii / r_break), np.log(np.hypot(distance, 8.122) / r_break)
        inner, outer = (np.exp(-np.outer(slopes, x[side])) @ weights[side] for side in (x < 0, x >= 0))
        total = (
            -slopes[:, None] * star_log_radii[star_log_radii < 0].sum()
            - slopes * star_log_radii[star_log_radii >= 0].sum()
        )
        log_likelihoods.append(total - 600 * np.log(np.pi * np.radians(0.01) ** 2 * (inner[:, None] + outer)))
    exact = logsumexp(log_likelihoods) - np.log(np.size(log_likelihoods))
    assert run.log_evidence["value"] == pytest.approx(exact, abs=0.08)
    cumulative = np.exp(logsumexp(log_likelihoods, axis=(1, 2)) - logsumexp(log_likelihoods)).cumsum()
    upper_edges = breaks * (60 / 9.6) ** 0.005
    assert np.abs((run.draws["r_break"][:, None] < upper_edges).mean(axis=0) - cumulative).max() < 0.04
    assert np.abs(cumulative - np.arange(1, 101) / 100).max() > 0.1  # the prior would not pass
