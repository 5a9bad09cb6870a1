"""NumPyro models through the commands, against closed forms and quadrature."""

import json

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from astropy.table import Table
from click.testing import CliRunner
from numpyro.contrib.control_flow import scan
from scipy import stats
from scipy.special import logsumexp

import astroinfer
from astroinfer.api import setup
from astroinfer.cli import cli
from astroinfer.inference.generic_kernel import assemble_posterior

RNG = np.random.default_rng(0)
X = RNG.normal(size=30)
LINE = {"x": X, "y": 1 + 2 * X + 0.5 * RNG.normal(size=30), "y_error": np.full(30, 0.5)}
DESIGN = np.column_stack([np.ones(30), X])
COVARIANCE = np.linalg.inv(DESIGN.T @ DESIGN / 0.25 + np.eye(2) / 25)
MEAN = COVARIANCE @ DESIGN.T @ LINE["y"] / 0.25


def line(x, y_error, y=None):
    a = numpyro.sample("a", dist.Normal(0, 5))
    b = numpyro.sample("b", dist.Normal(0, 5))
    numpyro.deterministic("total", a + b)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(a + b * x, y_error), obs=y)


def compute_log_evidence(design):
    return stats.multivariate_normal(np.zeros(30), 25 * design @ design.T + 0.25 * np.eye(30)).logpdf(
        LINE["y"]
    )


def assert_moments(draws, mean, deviation):
    assert abs(draws.mean() - mean) < 0.1 * deviation
    assert draws.std() == pytest.approx(deviation, rel=0.1)


def build_posterior(model, data, **settings):
    settings = setup.load_settings(None, **settings)
    registry = setup.load_registry(model, settings["priors"])
    return assemble_posterior(registry, setup.build_problem(registry, model, [data], settings))[0]


@pytest.fixture(scope="module")
def line_run():
    return astroinfer.fit(line, LINE, seed=1, evidence=True)


def test_regression_matches_closed_form(line_run):
    assert line_run.converged and line_run.model_check.passed
    for i, name in enumerate("ab"):
        assert_moments(line_run.draws[name], MEAN[i], COVARIANCE[i, i] ** 0.5)
    np.testing.assert_allclose(line_run.draws["total"], line_run.draws["a"] + line_run.draws["b"])
    assert line_run.log_evidence["value"] == pytest.approx(compute_log_evidence(DESIGN), abs=0.01)


def test_plan_gains_match_closed_form(line_run):
    x, errors = np.array([-3.0, 0.0, 1.0, 8.0]), np.array([0.5, 0.1, 0.2, 0.5])
    plan = astroinfer.plan(line_run, model=line, candidates={"x": x, "y_error": errors}, seed=1)
    design = np.column_stack([np.ones(4), x])
    expected = np.log2(1 + np.einsum("ni,ij,nj->n", design, COVARIANCE, design) / errors**2) / 2
    np.testing.assert_allclose(plan.candidates["gain_bits"], expected, rtol=0.06)


def test_later_commands_verify_the_function(line_run):
    def other_line(x, y_error, y=None):
        line(2 * x, y_error, y)

    with pytest.raises(astroinfer.InputError, match="Pass it again: model=line"):
        astroinfer.check(line_run)
    with pytest.raises(astroinfer.InputError, match="is not the model that this run was fitted with"):
        astroinfer.check(line_run, model=other_line)


@pytest.mark.slow
def test_prior_override_compare_check_and_report(line_run, tmp_path):
    fixed = astroinfer.fit(line, LINE, priors={"a": 0}, seed=1)
    assert np.ptp(fixed.draws["a"]) == 0
    comparison = astroinfer.compare(line_run, fixed, model=line, cv="2-fold").to_dict()["runs"]
    assert comparison[1]["log_evidence"]["value"] == pytest.approx(compute_log_evidence(X[:, None]), abs=0.02)
    assert comparison[0]["criteria"]["loo"]["penalty"] == pytest.approx(2, abs=0.8)
    assert comparison[0]["criteria"]["cv"]["value"] < comparison[1]["criteria"]["cv"]["value"]
    ratio = astroinfer.savage_dickey(line_run, {"b": 1.9}, model=line).log_bayes_factor
    expected = stats.norm(MEAN[1], COVARIANCE[1, 1] ** 0.5).logpdf(1.9) - stats.norm(0, 5).logpdf(1.9)
    assert ratio == pytest.approx(expected, abs=0.05)
    assert astroinfer.check(line_run, model=line, calibrate=20).to_dict()["calibration"]["passed"]
    astroinfer.report(line_run, model=line, output=tmp_path / "report.html")
    assert "Traceback" not in (tmp_path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("error", [10.0, 0.1])
def test_centred_hierarchy_matches_quadrature(error):
    def hierarchy(y, y_error):
        mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfNormal(5))
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal(mu, tau)), y_error), obs=y)

    errors = error * np.linspace(0.5, 1.5, 12)
    y = np.random.default_rng(1).normal(2, np.hypot(2, errors))
    run = astroinfer.fit(hierarchy, {"y": y, "y_error": errors}, seed=1, evidence=True)
    mu, tau = np.meshgrid(np.linspace(-20, 20, 400), (np.arange(400) + 0.5) / 16)
    log_joint = stats.norm(mu[..., None], np.hypot(tau[..., None], errors)).logpdf(y).sum(axis=-1)
    log_joint += stats.norm(0, 5).logpdf(mu) + stats.halfnorm(0, 5).logpdf(tau)
    weights = np.exp(log_joint - logsumexp(log_joint))
    assert run.converged
    for name, grid in (("mu", mu), ("tau", tau)):
        mean = (weights * grid).sum()
        assert_moments(run.draws[name], mean, np.sqrt((weights * (grid - mean) ** 2).sum()))
    assert run.log_evidence["value"] == pytest.approx(logsumexp(log_joint) + np.log(40 / 399 / 16), abs=0.06)
    assert run.stats["n_steps"].mean() < 20  # the wrong centring needs several times as many


def test_coordinates_of_constrained_sites_have_the_right_density():
    def model(y):
        weights = numpyro.sample("weights", dist.Dirichlet(np.array([1.0, 2.0, 3.0])))
        scale = numpyro.sample("scale", dist.LogUniform(0.1, 10))
        limit = numpyro.sample("limit", dist.Uniform(0, scale))
        factor = numpyro.sample("factor", dist.LKJCholesky(2))
        vector = numpyro.sample("vector", dist.MultivariateNormal(limit, scale_tril=scale * factor))
        numpyro.sample("y", dist.Normal(vector[0] * weights[0], 1), obs=y)

    posterior = build_posterior(model, {"y": [0.3, 0.5]}).with_centring(np.linspace(0, 1, 7))
    z = np.random.default_rng(0).normal(size=7) + np.vstack([np.zeros(7), 1e-6 * np.eye(7)])
    evaluation = posterior.evaluate(z)
    x = posterior.named(evaluation.values)
    np.testing.assert_allclose(posterior.coordinates(x), z, atol=1e-9)
    names = ["weights[0]", "weights[1]", "scale", "limit", "factor[1,0]", "vector[0]", "vector[1]"]
    jacobian = np.array([(x[name][1:] - x[name][0]) / 1e-6 for name in names])
    x = {name: values[0] for name, values in x.items()}
    covariance = x["scale"] ** 2 * np.array([[1, x["factor[1,0]"]], [x["factor[1,0]"], 1]])
    expected = (
        stats.dirichlet([1, 2, 3]).logpdf([x[f"weights[{i}]"] for i in range(3)])
        + stats.loguniform(0.1, 10).logpdf(x["scale"])
        - np.log(2 * x["scale"])
        + stats.multivariate_normal([x["limit"]] * 2, covariance).logpdf([x["vector[0]"], x["vector[1]"]])
    )
    assert evaluation.prior_terms[0].sum() == pytest.approx(
        expected + np.linalg.slogdet(jacobian)[1], abs=1e-4
    )


@pytest.mark.slow
def test_discrete_sites_are_summed_over():
    def mixture(y):
        fraction = numpyro.sample("fraction", dist.Beta(1, 1))
        with numpyro.plate("rows", len(y)):
            is_outlier = numpyro.sample("is_outlier", dist.Bernoulli(fraction))
            numpyro.sample("y", dist.Normal(0, jnp.where(is_outlier, 5.0, 1.0)), obs=y)

    def markov_chain(y):
        fraction = numpyro.sample("fraction", dist.Beta(1, 1))

        def step(previous, value):
            state = numpyro.sample("state", dist.Bernoulli(jnp.where(previous, 0.5, fraction)))
            numpyro.sample("y", dist.Normal(0, jnp.where(state, 5.0, 1.0)), obs=value)
            return state, None

        scan(step, 0, y)

    y = np.random.default_rng(0).normal(size=24) * np.repeat([1, 5, 1], 8)
    densities = stats.norm(0, [1, 5]).pdf(y[:, None])
    posterior = build_posterior(mixture, {"y": y})
    assert posterior.evaluate(np.zeros((1, 1))).log_likelihood[0] == pytest.approx(
        np.log(densities.mean(axis=1)).sum()
    )
    subset = posterior.of_rows(slice(3)).evaluate(np.zeros((1, 1)))
    assert subset.log_likelihood[0] == pytest.approx(np.log(densities[:3].mean(axis=1)).sum())
    forward = np.array([1.0, 0.0])
    for row in densities:
        forward = forward @ np.array([[0.75, 0.25], [0.5, 0.5]]) * row
    evaluation = build_posterior(markov_chain, {"y": y}).evaluate(np.log([[1 / 3]]))
    assert evaluation.log_likelihood[0] == pytest.approx(np.log(forward.sum()))
    assert astroinfer.fit(mixture, {"y": y}, seed=1).model_check.passed


def test_autoregression_is_simulated_from_its_own_past():
    def autoregression(y):
        phi = numpyro.sample("phi", dist.Uniform(-1, 1))
        numpyro.sample("y", dist.Normal(phi * y[:-1], 1), obs=y[1:])

    y = astroinfer.simulate(autoregression, n=2000, priors={"phi": 0.8}, seed=1).columns["y"]
    assert y[1:] @ y[:-1] / (y[:-1] @ y[:-1]) == pytest.approx(0.8, abs=0.04)
    table = astroinfer.simulate(line, n=400, priors={"a": 3, "b": 0}, error=0.1, seed=1).columns
    assert (table["y"].mean(), table["y"].std()) == pytest.approx((3, 0.1), abs=0.02)


LADDER = """
import numpyro
def numpyro_model(host, m, hosts):
    zero_point = numpyro.sample("zero_point", dist.Normal(0, 100))
    mu = numpyro.sample("mu", dist.Normal(0, 100).expand([len(hosts["mu"])]))
    numpyro.sample("distance", dist.Normal(mu, hosts["mu_error"]), obs=hosts["mu"])
    numpyro.sample("m", dist.Normal(mu[host] + zero_point, 0.01), obs=m)
def derived(mu):
    return {"difference": mu[1] - mu[0]}
"""


def test_further_table_numbers_the_text_column(write_model, tmp_path):
    paths = [str(tmp_path / name) for name in ("stars.csv", "hosts.csv", "run.nc")]
    Table({"host": ["B", "A", "C"] * 4, "m": [26.0, 24.0, 29.0] * 4}).write(paths[0])
    Table({"name": ["A", "B", "C"], "mu": [30.0, 32.0, 35.0], "mu_error": [0.1] * 3}).write(paths[1])
    arguments = ["fit", str(write_model(LADDER)), paths[0], "--table", f"hosts={paths[1]}", "-o", paths[2]]
    result = CliRunner().invoke(cli, [*arguments, "--seed", "1", "--json"], catch_exceptions=False)
    parameters = json.loads(result.stdout)["parameters"]
    assert parameters["zero_point"]["mean"] == pytest.approx(-6, abs=0.01)
    assert parameters["zero_point"]["sd"] == pytest.approx(0.1 / 3**0.5, rel=0.1)
    assert parameters["difference"]["mean"] == pytest.approx(2, abs=0.01)
    run = astroinfer.load(paths[2])
    assert run.details["labels"] == {"host": ["A", "B", "C"]}
    assert run.data.arrays["hosts.mu"].tolist() == [30, 32, 35]
    with pytest.raises(astroinfer.InputError, match=r"has 'D', which hosts\.name lacks"):
        astroinfer.fit(arguments[1], {"host": ["A", "B", "D"], "m": [1, 2, 3]}, tables={"hosts": paths[1]})


def indexed(group, y):
    means = numpyro.sample("means", dist.Normal(0, 1).expand([3]))
    numpyro.sample("y", dist.Normal(means[group], 1), obs=y)


def broadcast(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()) + 0 * y[:, None], 1), obs=y)


def failing(y):
    numpyro.sample("mu", dist.Normal({}["key"]))


@pytest.mark.parametrize(
    ("model", "data", "priors", "message"),
    [
        (line, {"x": X, "y_error": X**2}, {}, "observes its argument 'y', but the data have no such column"),
        (
            line,
            LINE | {"y": np.where(X > 1, np.nan, X)},
            {},
            "blanks in y",
        ),
        (line, LINE, {"total": 1}, "total is derived"),
        (indexed, {"group": [1, 2, 3], "y": [0.1, 0.2, 0.3]}, {}, "index 3, from group, is beyond"),
        (broadcast, LINE, {}, "each datum would count 30 times"),
        (failing, LINE, {}, r"test_numpyro_models.py, line \d+: numpyro_model raised KeyError"),
    ],
)
def test_faults_stop_the_fit(model, data, priors, message):
    with pytest.raises(astroinfer.InputError, match=message):
        astroinfer.fit(model, data, priors=priors, seed=1)


@pytest.mark.slow
def test_commands_refuse_what_the_model_does_not_define():
    def centred_line(x, y):
        slope = numpyro.sample("slope", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.sample("y", dist.Normal(1e4 + slope * (x - x.mean()), 500), obs=y)

    run = astroinfer.fit(centred_line, {"x": X, "y": 1e4 + 1e3 * LINE["y"] - 1e3}, seed=1, evidence=True)
    assert_moments(
        run.draws["slope"], 1e3 * np.polyfit(X, LINE["y"], 1)[0], 500 / np.linalg.norm(X - X.mean())
    )
    assert run.log_evidence is None and "that of slope is improper" in run.notes[-1]
    with pytest.raises(astroinfer.InputError, match="changes the likelihood of the others"):
        astroinfer.plan(run, model=centred_line, candidates={"x": [5.0]})


@pytest.mark.slow
def test_covariance_matrix_conditions_the_plan():
    def process(x, y):
        covariance = jnp.exp(-jnp.abs(x[:, None] - x)) + 0.01 * jnp.eye(len(x))
        numpyro.sample(
            "y", dist.MultivariateNormal(numpyro.sample("mu", dist.Normal(0, 5)) + 0 * x, covariance), obs=y
        )

    x = np.append(np.linspace(0, 2, 10), 30)
    covariance = np.exp(-np.abs(x[:, None] - x)) + 0.01 * np.eye(11)
    y = np.random.default_rng(0).multivariate_normal(np.ones(10), covariance[:10, :10])
    run = astroinfer.fit(process, {"x": x[:10], "y": y}, seed=1)
    before, after = (np.linalg.inv(covariance[:n, :n]).sum() + 1 / 25 for n in (10, 11))
    assert run.draws["mu"].std() == pytest.approx(before**-0.5, rel=0.05)
    gains = astroinfer.plan(run, model=process, candidates={"x": [1.0, 30.0]}, seed=1).candidates["gain_bits"]
    assert gains[0] < 0.01 and gains[1] == pytest.approx(np.log2(after / before) / 2, rel=0.06)


@pytest.mark.slow
def test_batch_takes_a_function():
    table = {name: np.tile(column, 2) for name, column in LINE.items()} | {"star": np.repeat(["a", "b"], 30)}
    table["y"] = table["y"] + np.repeat([0, 10], 30)
    result = astroinfer.batch(line, table, by="star", workers=1, seed=1).table
    np.testing.assert_allclose(result["a_median"], MEAN[0] + np.array([0, 10]), atol=0.03)
