"""Integrals over true values with several peaks, against closed forms and dense NumPy grids."""

import numpy as np
import pytest
from scipy import special, stats

import astroinfer
from astroinfer.api import setup
from astroinfer.inference.generic_kernel import assemble_posterior
from astroinfer.model.predictive import compute_pointwise_log_likelihood

HEADER = """import jax.numpy as jnp, numpy as np, numpyro.distributions as dist
from scipy import stats
priors = {"mu": "Normal(0, 2)", "sigma": "HalfNormal(1)"}
weights = dist.Categorical(jnp.array([0.6, 0.4]))
"""
ALIAS = """observed = "x"
def population(mu, sigma): return dist.Normal(mu, sigma)
def measurement({arguments}): return {result}
"""
SPELLINGS = {
    "general": "dist.MixtureGeneral(weights, "
    "[dist.Normal(x_true, x_error), dist.Normal(x_true - 0.3, x_error)])",
    "same_family": "dist.MixtureSameFamily(weights, dist.Normal(x_true - jnp.array([0, 0.3]), x_error))",
    "log_density": "jnp.logaddexp(np.log(0.6) + dist.Normal(x_true, x_error).log_prob(x), "
    "np.log(0.4) + dist.Normal(x_true - 0.3, x_error).log_prob(x))",
    "underflowing": "jnp.log(0.6 * jnp.exp(dist.Normal(x_true, x_error).log_prob(x)) "
    "+ 0.4 * jnp.exp(dist.Normal(x_true - 0.3, x_error).log_prob(x)))",
}
KINEMATIC = """observed, true = "v", "d"
priors = {"mu": "Normal(1.8, 1)", "sigma": "HalfNormal(1)"}
def population(mu, sigma): return dist.LogNormal(mu, sigma)
def measurement(d, l, v_error):
    radius = jnp.sqrt(8.2**2 + d**2 - 2 * 8.2 * d * jnp.cos(l))
    return dist.Normal(230 * jnp.sin(l) * (8.2 / radius - 1), v_error)
"""
PARAMS = {"mu": np.array([-0.28]), "sigma": np.array([0.16])}


@pytest.fixture
def write_model(tmp_path):
    def write_file(text):
        (tmp_path / "model.py").write_text(HEADER + text)
        return tmp_path / "model.py"

    return write_file


def format_alias_model(spelling):
    result = SPELLINGS[spelling]
    return ALIAS.format(arguments="x_true, x_error" + ", x" * ("log_prob" in result), result=result)


def create_alias_data(count=60, error=1e-4):
    rng = np.random.default_rng(0)
    x = rng.normal(-0.3, 0.15, count) - 0.3 * (rng.uniform(size=count) < 0.4)
    return {"x": rng.normal(x, error), "x_error": np.full(count, error)}


def compute_alias_terms(data, mu, sigma):
    """The log of each component's term for each object, with the components on the first axis."""
    scale = np.hypot(sigma, data["x_error"])
    return np.array(
        [np.log(w) + stats.norm.logpdf(data["x"] + s, mu, scale) for w, s in ((0.6, 0), (0.4, 0.3))]
    )


def build_posterior(model, data):
    plugins = setup.load_registry(model)
    return assemble_posterior(
        plugins, setup.build_problem(plugins, model, [data], setup.load_settings(None))
    )[0]


def assert_terms_match(model, data, expected):
    posterior = build_posterior(model, data)
    assert not posterior.likelihood.doubt
    assert np.abs(compute_pointwise_log_likelihood(posterior, PARAMS)[0] - expected).sum() < 0.1
    return posterior


def assert_run_matches_grid(run, model, mu, sigma, log_likelihoods, mu_prior):
    """`log_likelihoods` has shape (mu, sigma). Returns the grid's posterior weights."""
    logs = log_likelihoods + mu_prior.logpdf(mu)[:, None] + stats.halfnorm.logpdf(sigma)
    weights = special.softmax(logs)
    assert run.converged
    for name, axis, marginal in (("mu", mu, weights.sum(axis=1)), ("sigma", sigma, weights.sum(axis=0))):
        mean = marginal @ axis
        width = np.sqrt(marginal @ (axis - mean) ** 2)
        assert abs(run.draws[name].mean() - mean) < 0.1 * width
        assert abs(run.draws[name].std() - width) < 0.1 * width
    expected = special.logsumexp(logs) + np.log((mu[1] - mu[0]) * (sigma[1] - sigma[0]))
    assert astroinfer.evidence(run, model=model, seed=1).log_evidence["value"] == pytest.approx(
        expected, abs=0.1
    )
    return weights


@pytest.mark.parametrize("spelling", ["same_family", pytest.param("log_density", marks=pytest.mark.slow)])
def test_measurement_mixture_matches_closed_form(write_model, spelling):
    data = create_alias_data()
    data["x"][3] = np.nan
    terms = compute_alias_terms(data, -0.28, 0.16)
    assert np.nansum(special.logsumexp(terms, axis=0) - terms[0]) > 10  # one peak alone is far off
    assert_terms_match(
        write_model(format_alias_model(spelling)), data, np.nan_to_num(special.logsumexp(terms, axis=0))
    )


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["auto", "gibbs"])
def test_aliased_periods_match_grid(write_model, sampler):
    data, model = create_alias_data(200), write_model(format_alias_model("general"))
    run = astroinfer.fit(model, data, seed=1, sampler=sampler)
    mu, sigma = np.linspace(-0.45, -0.15, 61), np.linspace(0.08, 0.26, 61)
    terms = compute_alias_terms(data, mu[:, None, None], sigma[:, None])
    weights = assert_run_matches_grid(
        run, model, mu, sigma, special.logsumexp(terms, axis=0).sum(axis=-1), stats.norm(0, 2)
    )
    expected = np.tensordot(weights, special.softmax(terms, axis=0)[1], 2)
    fractions = (run.objects.draws["x_true"] > data["x"][:, None] + 0.15).mean(axis=1)
    assert np.abs(fractions - expected).max() < 0.07


@pytest.mark.slow
def test_kinematic_distances_match_grid(write_model):
    def compute_velocity(distance, longitude):
        radius = np.sqrt(8.2**2 + distance**2 - 2 * 8.2 * distance * np.cos(longitude))
        return 230 * np.sin(longitude) * (8.2 / radius - 1)

    rng, model = np.random.default_rng(0), write_model(KINEMATIC)
    longitudes = rng.uniform(0.3, 0.9, 60)
    velocities = rng.normal(compute_velocity(rng.lognormal(1.8, 0.35, 60), longitudes), 3)
    run = astroinfer.fit(model, {"v": velocities, "v_error": np.full(60, 3.0), "l": longitudes}, seed=1)
    mu, sigma = np.linspace(1.2, 2.3, 56), np.linspace(0.15, 0.8, 53)
    u, step = np.linspace(-2, 5, 3501, retstep=True)
    measured = stats.norm.pdf(velocities, compute_velocity(np.exp(u)[:, None], longitudes), 3)
    population = stats.norm.pdf(u, mu[:, None, None], sigma[:, None])
    integrals = population @ measured * step
    weights = assert_run_matches_grid(
        run, model, mu, sigma, np.log(integrals).sum(axis=-1), stats.norm(1.8, 1)
    )
    is_far = np.exp(u)[:, None] > 8.2 * np.cos(longitudes)
    expected = np.tensordot(weights, population @ (measured * is_far) * step / integrals, 2)
    fractions = (run.objects.draws["d"] > 8.2 * np.cos(longitudes)[:, None]).mean(axis=1)
    assert np.abs(fractions - expected).max() < 0.07


@pytest.mark.slow
@pytest.mark.parametrize(
    "population",
    [
        "(mu, sigma): return dist.MixtureSameFamily(weights, "
        "dist.Normal(mu + jnp.array([0, 5]), sigma / 100))",
        "(x_true, mu, sigma): return jnp.logaddexp("
        "np.log(0.6) + dist.Normal(mu, sigma / 100).log_prob(x_true),"
        " np.log(0.4) + dist.Normal(mu + 5, sigma / 100).log_prob(x_true))",
    ],
    ids=["declared", "log_density"],
)
def test_population_mixture_matches_closed_form(write_model, population):
    model = write_model(
        f"observed = 'x'\ndef population{population}\n"
        "def measurement(x_true): return dist.Normal(x_true, 2.0)"
    )
    x = np.random.default_rng(0).normal(2, 3, 50)
    expected = np.log(0.6 * stats.norm.pdf(x, -0.28, 2) + 0.4 * stats.norm.pdf(x, 4.72, 2))
    assert_terms_match(model, {"x": x}, expected)


@pytest.mark.slow
def test_mixture_covers_the_support_of_every_component(write_model):
    model = write_model("""observed = "x"
def population(): return dist.MixtureGeneral(weights, [dist.Uniform(0, 1), dist.Uniform(2, 3)])
def measurement(x_true, mu, sigma): return dist.Normal(x_true + mu / 100, 0.01 + sigma / 100)
""")
    assert_terms_match(model, {"x": np.array([0.3, 0.5, 2.4, 2.6])}, np.log([0.6, 0.6, 0.4, 0.4]))


@pytest.mark.slow
@pytest.mark.parametrize("dimension", [2, 3])
def test_sign_ambiguity_in_several_true_values(write_model, dimension):
    names = ["x", "y", "z"][:dimension]
    others = "".join(f", dist.Normal({name}_true, 0.1)" for name in names[1:])
    model = write_model(f"""observed = {names}
def population(mu, sigma): return [dist.Normal(mu, 3 * sigma)] + [dist.Normal(mu, sigma)] * {dimension - 1}
def measurement({", ".join(f"{name}_true" for name in names)}):
    return [dist.Normal(jnp.abs(x_true), 0.001){others}]
""")
    rng = np.random.default_rng(0)
    data = {name: rng.normal(-0.3, 0.2, 30) for name in names} | {"x": rng.uniform(0.1, 0.9, 30)}
    expected = np.log(stats.norm.pdf(data["x"], -0.28, 0.48) + stats.norm.pdf(-data["x"], -0.28, 0.48))
    expected += sum(stats.norm.logpdf(data[name], -0.28, np.hypot(0.16, 0.1)) for name in names[1:])
    assert_terms_match(model, data, expected)


@pytest.mark.slow
def test_grouped_mixture_matches_grid(write_model):
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(20), [2, 3] * 10)
    x = rng.normal(rng.normal(-0.3, 0.15, 20)[labels] - 0.3 * (rng.uniform(size=50) < 0.4), 1e-3)
    u, step = np.linspace(-1.5, 1, 20001, retstep=True)
    rows = 0.6 * stats.norm.pdf(x[:, None], u, 1e-3) + 0.4 * stats.norm.pdf(x[:, None], u - 0.3, 1e-3)
    integrands = np.array([rows[labels == label].prod(axis=0) for label in range(20)])
    assert_terms_match(
        write_model(format_alias_model("general") + "group = 'star'"),
        {"x": x, "x_error": np.full(50, 1e-3), "star": labels.astype(str)},
        np.log(integrands @ stats.norm.pdf(u, -0.28, 0.16) * step),
    )


@pytest.mark.slow
def test_declared_marginal_is_accepted_and_objects_cover_both_peaks(write_model):
    data = create_alias_data()
    marginal = "dist.MixtureSameFamily(weights, dist.Normal(mu - jnp.array([0, 0.3]), sigma))"
    model = write_model(format_alias_model("log_density") + f"def marginal(mu, sigma): return {marginal}")
    run = astroinfer.fit(model, data, seed=1, sampler="laplace")
    terms = compute_alias_terms(data, run.draws["mu"][:, None], run.draws["sigma"][:, None])
    fractions = (run.objects.draws["x_true"] > data["x"][:, None] + 0.15).mean(axis=1)
    assert run.converged
    assert np.abs(fractions - special.softmax(terms, axis=0)[1].mean(axis=0)).max() < 0.07


@pytest.mark.slow
def test_peaks_that_cannot_be_verified_are_not_converged(write_model):
    run = astroinfer.fit(write_model(format_alias_model("underflowing")), create_alias_data(20, 1e-7), seed=1)
    assert not run.converged
    assert "peaks" in run.doubt


def test_single_peak_needs_no_search(write_model):
    model = write_model(ALIAS.format(arguments="x_true, x_error", result="dist.StudentT(4, x_true, x_error)"))
    data = create_alias_data(error=0.05)
    data["x"][0] = 1.0
    assert not build_posterior(model, data).likelihood.outcome.is_multimodal


@pytest.mark.slow
def test_beta_gradient_is_the_derivative_of_its_density():
    rng = np.random.default_rng(0)
    posterior = build_posterior("beta", {"x": rng.normal(rng.beta(2, 5, 50), 1), "x_error": np.ones(50)})
    points = posterior.coordinates({"a": rng.uniform(1, 10, 8), "b": rng.uniform(1, 10, 8)})
    differences = [
        (posterior.evaluate(points + step).log_density - posterior.evaluate(points - step).log_density) / 2e-6
        for step in 1e-6 * np.eye(2)
    ]
    np.testing.assert_allclose(posterior.evaluate(points).gradient.T, differences, atol=1e-5)
