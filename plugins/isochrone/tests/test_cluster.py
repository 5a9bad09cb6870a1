"""The cluster likelihood, and the recovery of a simulated cluster."""

import numpy as np
import pytest
from scipy.stats import multivariate_t

import astroinfer
from astroinfer.api import setup
from astroinfer.sdk import by_base, resolve
from astroinfer_isochrone.model import cluster, cluster_likelihood
from astroinfer_isochrone.model.cluster_sequence import Segments

TRUTH = {"log_age": 9.3, "feh": -0.1, "distance": 900, "ebv": 0.15, "field_fraction": 0.15}


@pytest.fixture(scope="module")
def stars():
    return astroinfer.simulate("cluster", n=250, priors=TRUTH, seed=2).columns


def test_segment_density_matches_student_t(stars):
    stars = stars | {"gaia_bp": np.append(np.nan, stars["gaia_bp"][1:])}
    problem = setup.build_problem(setup.load_registry(), "cluster", [stars], setup.load_settings(None))
    data = cluster.build_likelihood(problem, include_all=True).padded()
    declared = resolve(
        cluster.declare_parameters(problem),
        dict.fromkeys((p.name for p in cluster.declare_parameters(problem)), 0.1)
        | TRUTH
        | {"differential_reddening": 1.0},
    )
    model = cluster_likelihood.ClusterStarDistribution(
        by_base({p.name: p.prior for p in declared}, np.array), data
    )
    midpoint, half_length = data["measurements"][0, :3] + [0.1, 0.2, 0.05], np.array([0.2, 0.3, 0.15])
    reddening = np.array([2.7, 3.4, 1.9])
    segments = Segments(midpoint[:, None], half_length[:, None], None, None, reddening)
    kernels, norm = model.compute_segment_densities(segments, data["measurements"])

    def compute_expected_density(half_length, ebv_sd):
        shape = np.diag(model.variances[0]) + np.outer(half_length, half_length)
        shape += ebv_sd**2 * np.outer(reddening, reddening) + model.common_variance
        fraction, variance = cluster_likelihood.OUTLIER_FRACTION, cluster_likelihood.OUTLIER_SD**2
        return sum(
            weight
            * multivariate_t(midpoint[::2], shape[::2, ::2] + extra, 8).pdf(data["measurements"][0, :3:2])
            for weight, extra in ((1 - fraction, 0), (fraction, variance))
        )

    assert kernels[0, 0] * norm[0] == pytest.approx(compute_expected_density(half_length, 0.15), rel=1e-6)
    for wrong in (compute_expected_density(0 * half_length, 0.15), compute_expected_density(half_length, 0)):
        assert kernels[0, 0] * norm[0] != pytest.approx(wrong, rel=1e-2)


def test_a_sample_of_a_rich_cluster_has_the_likelihood_of_all_its_stars():
    simulation = astroinfer.simulate("cluster", n=2000, priors=TRUTH, seed=3)
    problem = setup.build_problem(
        setup.load_registry(),
        "cluster",
        [simulation.columns],
        setup.load_settings(None, options={"cool_stars": True}),
    )
    changes = []
    for include_all, count in ((True, 2000), (False, 255)):
        likelihood = cluster.build_likelihood(problem, include_all)
        assert len(likelihood) == count
        data, log_likelihoods = {**likelihood.rows, **likelihood.constants}, []
        for shift in (0, 0.03, -0.03):
            params = by_base(simulation.parameters | {"ebv": TRUTH["ebv"] + shift}, np.array)
            log_likelihoods.append(likelihood.outcome(params, data).log_prob(data["measurements"]).sum())
        changes.append(np.array(log_likelihoods[1:]) - log_likelihoods[0])
    # Parabolas through the three points give the peak and the width of each likelihood in E(B-V).
    above, below = np.transpose(changes)
    peaks, widths = 0.03 * (below - above) / (2 * (above + below)), 0.03 / np.sqrt(-above - below)
    assert widths[1] == pytest.approx(widths[0], rel=0.1) and abs(peaks[1] - peaks[0]) < 0.3 * widths[0]


@pytest.mark.slow
def test_fit_recovers_simulated_cluster_and_members(stars):
    run = astroinfer.fit("cluster", stars, seed=1, ess=200)
    assert run.converged and not run.details["flags"]
    for name, (min_sd, max_sd) in {
        "log_age": (0.03, 0.1),
        "feh": (0.03, 0.2),
        "distance": (10, 30),
        "ebv": (0.01, 0.05),
    }.items():
        assert min_sd < run.draws[name].std() < max_sd
        assert abs(np.median(run.draws[name]) - TRUTH[name]) < 3 * run.draws[name].std()
    objects, is_field = run.objects.columns, stars["kind_true"] == "field"
    assert objects["p_member"][is_field].mean() < 0.4 and objects["p_member"][~is_field].mean() > 0.9
    assert np.median(np.abs(objects["mass_median"] / stars["mass_true"] - 1)[~is_field]) < 0.05


@pytest.mark.slow
def test_nuts_agrees_with_the_default():
    stars = astroinfer.simulate("cluster", n=60, priors=TRUTH, seed=2).columns
    default, nuts = (
        astroinfer.fit("cluster", stars, sampler=sampler, ess=200, seed=1, progress=False)
        for sampler in ("auto", "nuts")
    )
    assert default.converged and nuts.converged and nuts.sampler == "nuts"
    np.testing.assert_allclose(
        nuts.objects.columns["p_member"], default.objects.columns["p_member"], atol=0.15
    )
    for name in ("log_age", "feh", "distance", "ebv"):
        expected, actual = (np.percentile(run.draws[name], [16, 50, 84]) for run in (default, nuts))
        np.testing.assert_allclose(actual, expected, atol=0.2 * np.ptp(expected), err_msg=name)
