"""Model files that would reduce over one row or count a datum twice, and similar files that are right."""

import numpy as np
import pytest
from scipy import stats

import astroinfer
from astroinfer.api import setup
from astroinfer.inference.generic_kernel import assemble_posterior
from astroinfer.model.predictive import compute_pointwise_log_likelihood

RNG = np.random.default_rng(0)
DATA = {"x": RNG.uniform(0.5, 2, 30), "y": RNG.normal(1, 1, 30)}
PARAMS = {"a": np.array([0.4]), "b": np.array([1.5])}
TEMPLATE = """import numpy as np; from scipy import stats; from astroinfer.sdk import Correlated
observed = "y"; priors = {{"a": "Normal(0, 5)", "b": "Normal(1, 5)"}}; {settings}
def measurement({arguments}):
    value = {value}
    return {result}
"""
HOSTS = """
observed, true, group = ["m", "modulus"], "mu", "host"
priors = {"zero_point": "Normal(-6, 2)"}
def population():
    return dist.Normal(30.0, 10.0)
def measurement(mu, zero_point):
    return [dist.Normal(mu + zero_point, 0.2), dist.Normal(mu, 0.1)]
"""


def format_model(value, result="dist.Normal(a + b * value, 1.0)", settings="", arguments="a, b, x"):
    return TEMPLATE.format(value=value, result=result, settings=settings, arguments=arguments)


def build_posterior(model, data):
    plugins = setup.load_registry(model)
    return assemble_posterior(
        plugins, setup.build_problem(plugins, model, [data], setup.load_settings(None))
    )[0]


def create_host_table():
    rng, hosts = np.random.default_rng(1), np.arange(8).repeat(25)
    moduli = rng.normal(30, 1, 8)
    return {
        "host": np.strings.add("N", hosts.astype(str)),
        "m": rng.normal(moduli[hosts] - 6, 0.2),
        "modulus": rng.normal(moduli, 0.1)[hosts],
    }


@pytest.mark.parametrize(
    "value",
    [
        *(f"x - jnp.{name}(x)" for name in ("mean", "median", "max", "min", "nanmean", "average", "ptp")),
        *(f"jnp.{name}(x)" for name in ("std", "var", "sum")),
        "jnp.cumsum(x)[-1]",
        "x - jnp.percentile(x, 30)",
        "x - np.mean(x)",
        "x - x.mean()",
        "x - jnp.mean(jnp.log(b**2 * x))",
        "jnp.sum((x - x.mean()) ** jnp.arange(3))",
    ],
)
def test_reduction_over_one_row_is_refused(write_model, value):
    with pytest.raises(astroinfer.InputError, match=r"line 6: measurement\(\) reduces over a column"):
        astroinfer.fit(write_model(format_model(value)), DATA)


@pytest.mark.parametrize("value", ["len(x)", "x - x[0]", "jnp.diff(x)", "x.shape[0]"])
def test_vector_operation_on_one_row_is_refused(write_model, value):
    with pytest.raises(astroinfer.InputError, match=r"line 6: measurement.*one row at a time"):
        astroinfer.fit(write_model(format_model(value)), DATA)


@pytest.mark.parametrize(
    "value",
    ["x - np.mean(x)", "x / x.std()", "x - np.median(x)", "x / x.max()", "np.cumsum(x)", "x / len(x)",
     "x - x[0]", "np.diff(x, prepend=0)"],
)  # fmt: skip
def test_numpy_reduction_is_refused(write_model, value):
    model = write_model(format_model(value, "stats.norm(a + b * value, 1)", "traceable = False"))
    with pytest.raises(astroinfer.InputError, match=r"line 6: measurement\(\) .* depends on the other rows"):
        astroinfer.fit(model, DATA)


def test_reduction_in_the_population_is_refused(write_model):
    model = write_model("""
        observed, priors = "y", {"a": "Normal(0, 5)"}
        def population(a, x):
            return dist.Normal(a * (x - x.mean()), 1.0)
        def measurement(y_true):
            return dist.Normal(y_true, 1.0)
    """)
    with pytest.raises(astroinfer.InputError, match=r"line 6: population\(\) reduces"):
        astroinfer.fit(model, DATA)


@pytest.mark.parametrize(
    ("result", "arguments"),
    [
        ("Correlated(value, np.eye(30) + 0.5)", "a, b"),
        ("dist.MultivariateNormal(value, np.eye(30) + 0.5)", "a, b"),
        ("dist.Normal(value, 1.0).to_event(1)", "a, b"),
        ("Correlated(value, np.eye(30) + 0.5).log_prob(y).sum()", "a, b, y"),
        ("-0.5 * jnp.sum((y - value) ** 2)", "a, b, y"),
    ],
)
def test_vector_distribution_for_one_row_is_refused(write_model, result, arguments):
    model = write_model(format_model("(a + b) * jnp.ones(30)", result, arguments=arguments))
    with pytest.raises(astroinfer.InputError, match=r"line 7: measurement.*would count.*set group"):
        astroinfer.fit(model, DATA)


def test_correlated_rows_of_one_group_count_once(write_model):
    model = write_model(format_model("(a + b * x)", "Correlated(value, np.eye(30) + 0.5)", "group = 'label'"))
    terms = compute_pointwise_log_likelihood(
        build_posterior(model, DATA | {"label": np.full(30, "all")}), PARAMS
    )
    expected = stats.multivariate_normal.logpdf(DATA["y"], 0.4 + 1.5 * DATA["x"], np.eye(30) + 0.5)
    assert terms.sum() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("value", "result"),
    [
        ("jnp.sum(jnp.array([a, b]) * x ** jnp.arange(2))", "dist.Normal(value, 1.0).log_prob(y)"),
        ("jnp.max(jnp.array([a + b * x, -x]))", "dist.Normal(value, 1.0).log_prob(y)"),
        ("a + b * x", "jnp.sum(dist.Normal(value, x).log_prob(value + (y - value) * x)) + jnp.log(x).sum()"),
    ],
)
def test_harmless_reductions_are_accepted(write_model, value, result):
    posterior = build_posterior(write_model(format_model(value, result, arguments="a, b, x, y")), DATA)
    expected = stats.norm.logpdf(DATA["y"], 0.4 + 1.5 * DATA["x"])
    np.testing.assert_allclose(compute_pointwise_log_likelihood(posterior, PARAMS)[0], expected)


@pytest.mark.parametrize(("name", "sizes"), [("mean", [10, 10, 10]), ("max", [5, 10, 15])])
def test_reduction_over_a_group_is_accepted(write_model, name, sizes):
    labels = np.repeat(["p", "q", "r"], sizes)
    model = write_model(format_model(f"x - x.{name}()", settings="group = 'label'"))
    terms = compute_pointwise_log_likelihood(build_posterior(model, DATA | {"label": labels}), PARAMS)[0]
    for term, label in zip(terms, "pqr", strict=True):
        x, y = DATA["x"][labels == label], DATA["y"][labels == label]
        assert term == pytest.approx(stats.norm.logpdf(y, 0.4 + 1.5 * (x - getattr(x, name)())).sum())


def test_reduction_over_padded_rows_is_refused(write_model):
    model = write_model(format_model("x - x.mean()", settings="group = 'label'"))
    with pytest.raises(astroinfer.InputError, match=r"line 6: measurement\(\) .* padded"):
        astroinfer.fit(model, DATA | {"label": np.repeat(["p", "q", "r"], [1, 10, 19])})


@pytest.mark.parametrize("scale", [0, 1000])
def test_measurement_repeated_in_a_group_is_refused(write_model, scale):
    data = create_host_table()
    data["modulus"] = np.round(scale * data["modulus"]) if scale else data["modulus"]
    with pytest.raises(astroinfer.InputError, match=r"line 9: measurement .*'modulus'.* up to 25 times"):
        astroinfer.fit(write_model(HOSTS), data)


def test_measurement_kept_in_one_row_counts_once(write_model):
    data = create_host_table()
    data["modulus"][np.arange(200) % 25 > 0] = np.nan
    run = astroinfer.fit(write_model(HOSTS), data, seed=1, sampler="laplace")
    assert run.draws["zero_point"].std() == pytest.approx(np.sqrt((0.1**2 + 0.2**2 / 25) / 8), rel=0.08)


def test_counts_that_tie_by_coincidence_are_accepted(write_model):
    model = write_model(format_model("jnp.exp(a + 0 * b * x)", "dist.Poisson(value)", "group = 'label'"))
    data = {"x": np.ones(6), "y": np.array([0.0, 0, 2, 2, 0, 0]), "label": np.repeat(["p", "q", "r"], 2)}
    terms = compute_pointwise_log_likelihood(build_posterior(model, data), PARAMS)
    assert terms.sum() == pytest.approx(stats.poisson.logpmf(data["y"], np.exp(0.4)).sum())
