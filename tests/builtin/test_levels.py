"""Hierarchical likelihoods tested against independent SciPy integrals."""

import numpy as np
import pytest
from scipy import integrate, stats

import astroinfer
from astroinfer.api import setup
from astroinfer.inference.generic_kernel import assemble_posterior
from astroinfer.model.hierarchical import selection_quadrature
from astroinfer.model.predictive import compute_pointwise_log_likelihood, simulate_replicates
from astroinfer.sdk import Selection

NORMAL = """
observed = "x"
priors = {"mu": "Normal(0, 5)", "sigma": "LogNormal(0, 0.5)"}
def population(mu, sigma):
    return dist.Normal(mu, sigma)
def measurement(x_true, x_error):
    return dist.Normal(x_true, x_error)
"""
PARAMETERS = {"mu": np.array([0.7]), "sigma": np.array([1.2])}


def simulate_data(n=40, seed=0):
    rng = np.random.default_rng(seed)
    error = rng.uniform(0.2, 1.5, n)
    return {"x": rng.normal(rng.normal(1, 1, n), error), "x_error": error}


def build_posterior(model, data, **options):
    plugins = setup.load_registry(model)
    return assemble_posterior(
        plugins, setup.build_problem(plugins, model, [data], setup.load_settings(None, options=options))
    )[0]


def compute_log_integral(function, low=-12, high=12, points=None):
    return np.log(integrate.quad_vec(function, low, high, points=points, epsrel=1e-9)[0])


def test_linear_gaussian_model_uses_closed_form(write_model):
    data = simulate_data()
    data["x"][3] = np.nan
    posterior = build_posterior(
        write_model(
            NORMAL.replace("(x_true, x_error)\n", "(2 * x_true - mu, x_error)\n").replace(
                "measurement(", "measurement(mu, "
            )
        ),
        data,
    )
    exact = np.nan_to_num(stats.norm.logpdf(data["x"], 0.7, np.hypot(2.4, data["x_error"])))
    assert posterior.likelihood.outcome.rule is None
    np.testing.assert_allclose(compute_pointwise_log_likelihood(posterior, PARAMETERS)[0], exact, atol=1e-10)


@pytest.mark.parametrize(
    ("text", "density"),
    [
        ("dist.StudentT(2, x_true, x_error)", lambda y, x, e: stats.t.pdf(y, 2, x, e)),
        (
            "dist.Normal(jnp.where(x_true > 3, 3.0, x_true), x_error)",
            lambda y, x, e: stats.norm.pdf(y, min(x, 3), e),
        ),
    ],
)
def test_quadrature_matches_scipy(write_model, text, density):
    data = simulate_data()
    data["x"][0] = 6 if "Student" in text else 3
    posterior = build_posterior(write_model(NORMAL.replace("dist.Normal(x_true, x_error)", text)), data)
    exact = compute_log_integral(
        lambda x: stats.norm.pdf(x, 0.7, 1.2) * density(data["x"], x, data["x_error"])
    )
    actual = compute_pointwise_log_likelihood(posterior, PARAMETERS)[0]
    assert np.abs(actual - exact).sum() < 0.15
    assert np.abs(stats.norm.logpdf(data["x"], 0.7, np.hypot(1.2, data["x_error"])) - exact).sum() > 0.3


@pytest.mark.slow
def test_gamma_poisson_matches_negative_binomial(write_model):
    model = write_model("""
        observed, true = "counts", "rate"
        priors = {"mu": "LogNormal(0, 1)", "sigma": "LogNormal(0, 1)"}
        def population(mu, sigma):
            return dist.Gamma(mu, sigma)
        def measurement(rate, exposure):
            return dist.Poisson(rate * exposure)
    """)
    rng = np.random.default_rng(1)
    exposure = np.exp(rng.uniform(0, 6, 60))
    counts = rng.poisson(rng.gamma(0.7, 1 / 1.2, 60) * exposure).astype(float)
    data = {"counts": counts, "exposure": exposure}
    exact = stats.nbinom.logpmf(counts, 0.7, 1.2 / (1.2 + exposure))
    assert (
        np.abs(compute_pointwise_log_likelihood(build_posterior(model, data), PARAMETERS)[0] - exact).sum()
        < 0.1
    )
    run = astroinfer.fit(model, data, seed=1)
    rng = np.random.default_rng(2)
    rates = rng.gamma(run.draws["mu"] + counts[:, None], 1 / (run.draws["sigma"] + exposure[:, None]))
    for level, name in ((0.16, "rate_q16"), (0.5, "rate_median"), (0.84, "rate_q84")):
        ranks = (rates < run.objects.columns[name][:, None]).mean(axis=1)
        assert abs(ranks.mean() - level) < 0.012 and np.abs(ranks - level).max() < 0.09


def test_vector_measurements_with_missing_values(write_model):
    model = write_model("""
        observed = ["x", "y"]
        priors = {"mu": "Normal(0, 5)", "sigma": "LogNormal(0, 0.5)"}
        def population(mu, sigma):
            return dist.MultivariateNormal(jnp.array([mu, 0.0]), sigma**2 * jnp.array([[1, 0.6], [0.6, 2]]))
        def measurement(x_true, y_true, x_error):
            return [dist.Normal(x_true, x_error), dist.Normal(y_true + x_true, 0.5)]
    """)
    data = simulate_data() | {"y": simulate_data(seed=1)["x"]}
    data["y"][2] = np.nan
    design_matrix, actual = (
        np.array([[1, 0], [1, 1]]),
        compute_pointwise_log_likelihood(build_posterior(model, data), PARAMETERS)[0],
    )
    for i, (x, error, y) in enumerate(zip(*data.values(), strict=True)):
        covariance = design_matrix @ (1.44 * np.array([[1, 0.6], [0.6, 2]])) @ design_matrix.T + np.diag(
            [error**2, 0.25]
        )
        exact = stats.multivariate_normal.logpdf([x, y], [0.7, 0.7], covariance)
        assert actual[i] == pytest.approx(
            stats.norm.logpdf(x, 0.7, covariance[0, 0] ** 0.5) if i == 2 else exact
        )


@pytest.mark.slow
def test_high_latent_dimension_selects_gibbs(write_model):
    """The logarithm of a log-normal is normal, so the marginal is known, though the program hides that."""
    model = write_model("""
        observed, true = "x", ["a", "b", "c", "d"]
        priors = {"mu": "Normal(0, 5)", "sigma": "LogNormal(0, 0.5)"}
        def population(mu, sigma):
            return [dist.LogNormal(mu / 4, sigma / 2)] * 4
        def measurement(a, b, c, d, x_error):
            return dist.Normal(jnp.log(a * b * c * d), x_error)
    """)
    run, exact = (
        astroinfer.fit(model, simulate_data(), seed=1, ess=400),
        astroinfer.fit(
            "gaussian", simulate_data(), priors={"mu": "Normal(0, 5)", "sigma": "LogNormal(0, 0.5)"}, seed=1
        ),
    )
    assert run.converged and run.sampler == "gibbs"
    for name, draws in exact.draws.items():
        assert abs(run.draws[name].mean() - draws.mean()) < 0.15 * draws.std()
    with pytest.raises(astroinfer.InputError, match=r"4 true values.*Use gibbs"):
        astroinfer.fit(model, simulate_data(), sampler="nuts")


def test_grouped_likelihood_matches_multivariate_normal():
    rng = np.random.default_rng(0)
    labels = rng.choice(["b", "a", "01", "1"], 30)
    data = {"group": labels, "x": rng.normal(size=30), "x_error": rng.uniform(0.1, 1, 30)}
    actual = compute_pointwise_log_likelihood(
        build_posterior("groups", data), PARAMETERS | {"scatter": np.array([0.4])}
    )[0]
    for term, label in zip(actual, dict.fromkeys(labels), strict=True):
        is_member = labels == label
        covariance = 1.44 + np.diag(0.16 + data["x_error"][is_member] ** 2)
        assert term == pytest.approx(
            stats.multivariate_normal.logpdf(data["x"][is_member] - 0.7, cov=covariance)
        )


@pytest.mark.parametrize("kind", ["measured", "true", "detection"])
def test_selection_matches_quadrature(write_model, kind):
    name, function = (
        "x" if kind == "measured" else "x_true",
        "detection" if kind == "detection" else "selection",
    )
    shape = "jnp.where(x > 1.234, 0.4, 1.0)" if kind == "measured" else "1 / (1 + x_true**2)"
    data = {key: values[simulate_data()["x"] > 0.5] for key, values in simulate_data().items()}
    low = -9 if kind == "detection" else 0.5
    text = f"limits = {{'{name}': ({low}, 9)}}\ndef {function}({name}):\n    return {shape}\n"
    posterior = build_posterior(write_model(NORMAL + text), data)
    y, error = data["x"], data["x_error"]
    unselected = stats.norm(0.7, np.hypot(1.2, error))
    if kind == "measured":
        selected_fraction = (
            unselected.cdf(1.234) - unselected.cdf(0.5) + 0.4 * (unselected.cdf(9) - unselected.cdf(1.234))
        )
        exact = unselected.logpdf(y) + np.log(np.where(y > 1.234, 0.4, 1) / selected_fraction)
    else:
        exact = unselected.logpdf(y)
        if kind == "true":
            exact = compute_log_integral(
                lambda x: stats.norm.pdf(x, 0.7, 1.2) / (1 + x**2) * stats.norm.pdf(y, x, error), 0.5, 9
            )
        exact -= compute_log_integral(lambda x: stats.norm.pdf(x, 0.7, 1.2) / (1 + x**2), low, 9)
    assert np.abs(compute_pointwise_log_likelihood(posterior, PARAMETERS)[0] - exact).sum() < (
        0.1 if kind == "true" else 1e-4 * len(y)
    )
    assert np.abs(unselected.logpdf(y) - exact).mean() > 0.2
    if kind == "measured":
        replicas = simulate_replicates(
            posterior,
            {key: np.repeat(values, 200) for key, values in PARAMETERS.items()},
            np.random.default_rng(0),
        )
        assert replicas.min() > 0.5
        assert np.mean(replicas < 1.234) == pytest.approx(
            np.mean((unselected.cdf(1.234) - unselected.cdf(0.5)) / selected_fraction), abs=0.03
        )


def test_stored_object_posteriors_match_analytic_shrinkage(tmp_path):
    data = simulate_data(3000)
    data["x"][5] = np.nan
    astroinfer.fit("gaussian", data, seed=1, output=tmp_path / "run.nc")
    run = astroinfer.load(tmp_path / "run.nc")
    mu, sigma, table = run.draws["mu"].mean(), run.draws["sigma"].mean(), run.objects.columns
    shrinkage = np.where(np.isnan(data["x"]), 0, sigma**2 / (sigma**2 + data["x_error"] ** 2))
    width = sigma * np.sqrt(1 - shrinkage)
    assert (
        np.abs((table["x_true_median"] - mu - shrinkage * np.nan_to_num(data["x"] - mu)) / width).max() < 0.06
    )
    np.testing.assert_allclose((table["x_true_q84"] - table["x_true_q16"]) / 2, width, rtol=0.05)
    assert np.flatnonzero(table["flag"] == "no data").tolist() == [5]
    assert run.objects.draws["x_true"].shape == (3000, 256)
    assert list(astroinfer.plot(run)) == ["shrinkage", "corner"]


@pytest.mark.slow
def test_outliers_are_identified_and_do_not_bias_slope():
    rng = np.random.default_rng(0)
    x = np.linspace(0, 10, 40)
    y = rng.normal(1 + 0.5 * x, 0.2) + 8 * np.isin(np.arange(40), (35, 38))
    run = astroinfer.fit("polynomial", {"x": x, "y": y, "y_error": np.full(40, 0.2)}, seed=1)
    assert np.flatnonzero(run.objects.columns["outlier_probability"] > 0.5).tolist() == [35, 38]
    assert abs(run.draws["c[1]"].mean() - 0.5) < 0.04 < abs(np.polyfit(x, y, 1)[0] - 0.5)


def test_detection_normaliser_with_singular_density():
    data = {"x": np.random.default_rng(0).beta(0.4, 2, 30), "x_error": np.full(30, 0.01)}
    parameters = {"step[0]": np.log([0.6]), "step[1]": np.log([1.5])}
    unselected, selected = (
        compute_pointwise_log_likelihood(build_posterior("histogram", data, bins=3, **options), parameters)
        for options in ({}, {"detection": "0:1,1:0.2"})
    )
    np.testing.assert_allclose(
        unselected - selected, np.log(1 - 0.8 * np.dot([0.4, 0.24, 0.36], [1 / 6, 1 / 2, 5 / 6])), rtol=1e-6
    )
    rule = selection_quadrature.compute_quadrature_constants(
        Selection(((0, 1),), lambda x: 1 - 0.8 * x, "detection"), 8
    )
    actual = stats.beta.pdf(rule["selection_nodes"][:, 0], 0.4, 2) @ rule["selection_weights"]
    assert actual == pytest.approx(1 - 0.8 * 0.4 / 2.4, abs=2e-4)
