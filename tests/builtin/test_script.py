"""User model files: error messages, plain NumPy models, and the commands that accept them."""

import json

import numpy as np
import pytest
from astropy.table import Table
from click.testing import CliRunner

import astroinfer
from astroinfer.api import setup
from astroinfer.cli import cli

MODEL = """
observed = "x"
priors = {"mu": "Normal(0, 5)", "sigma": "HalfNormal(2)"}
def population(mu, sigma):
    return dist.Normal(mu, sigma)
def measurement(x_true, x_error):
    return dist.Normal(x_true, x_error)
"""
NUMPY = """
import numpy as np
from scipy import stats
traceable, observed = False, "x"
priors = {"mu": "Normal(0, 5)", "sigma": "HalfNormal(2)"}
def population(x_true, mu, sigma):
    return -0.5 * ((x_true - mu) / sigma) ** 2 - np.log(float(sigma))
def measurement(x, x_true, x_error):
    return -0.5 * np.asarray((x - x_true) / x_error) ** 2
"""
DATA = {"x": np.random.default_rng(0).normal(1, 1.3, 50), "x_error": np.full(50, 0.5)}
MEASUREMENT = "dist.Normal(x_true, x_error)"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            MEASUREMENT,
            "dist.Normal(jnp.sqrt(x_true), x_error)",
            r"row \d+ at mu = .*line 9: measurement\(x_true = -.*x_error = 0.5\) makes NaN",
        ),
        (
            "Normal(mu, sigma)",
            "Normal(mu, sigma - 1)",
            r"line 7: population\(mu = .*, sigma = 0.*\) .*(scale|NaN)",
        ),
        (
            MEASUREMENT,
            "dist.Normal(jnp.ones(3) * x_true, x_error)",
            r"line 9: measurement\(x_true = 1.16.*\) has shape \(3,\), but x needs \(\)",
        ),
        (MEASUREMENT, "dist.Normal(x_true, {}['k'])", r"line 9: measurement\(x_true = .*\) raised KeyError"),
        (
            MEASUREMENT,
            "dist.Normal(x_true if x_true > 0 else 0, 1)",
            "line 9: measurement.*traceable = False",
        ),
        (MEASUREMENT, "x_true", "line 9: measurement.*not a NumPyro distribution"),
        ("Normal(mu, sigma)", "Poisson(sigma + mu**2)", "must be continuous"),
        ('"x"\n', '"x" +\n', "model.py, line 4: SyntaxError"),
        (
            "population(mu, sigma)",
            "population(mu, sigmaa)",
            "no function takes the parameter 'sigma'. Is 'sigmaa'",
        ),
        ("def pop", "def selecton(x):\n    return 1\ndef pop", "Did you mean 'selection'"),
        ("def pop", "limits = {'x': (0, 9)}\ndef pop", "could not have been selected, such as row"),
        (
            "def pop",
            "def marginal(mu, sigma):\n    return dist.Normal(mu, 2 * sigma)\ndef pop",
            "line 7: marginal gives object",
        ),
    ],
)
def test_errors_cite_term_values_and_line(write_model, old, new, message):
    with pytest.raises(astroinfer.InputError, match=message):
        astroinfer.fit(write_model(MODEL.replace(old, new)), DATA, seed=1, sampler="laplace")


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ("np.ones(3) + 0 * x[0]", r"has shape \(3,\)"),
        ("1 // 0", "raised ZeroDivisionError"),
        ("np.log(-x_error)", "gives x a log density of NaN"),
    ],
)
def test_numpy_errors_cite_term_and_line(write_model, new, message):
    with pytest.raises(astroinfer.InputError, match=rf"line 11: measurement\(x = .*\) {message}"):
        astroinfer.fit(
            write_model(NUMPY.replace("-0.5 * np.asarray((x - x_true) / x_error) ** 2", new)), DATA, seed=1
        )


@pytest.mark.slow
def test_plain_numpy_agrees_with_jax(write_model):
    exact = astroinfer.fit("gaussian", DATA, priors={"mu": "Normal(0, 5)", "sigma": "HalfNormal(2)"}, seed=1)
    run = astroinfer.fit(write_model(NUMPY), DATA, seed=1)
    assert run.converged
    for name, draws in exact.draws.items():
        assert abs(run.draws[name].mean() - draws.mean()) < 0.15 * draws.std()
    assert np.abs(run.objects.columns["x_true_median"] - exact.objects.columns["x_true_median"]).max() < 0.1
    with pytest.raises(astroinfer.InputError, match="needs gradients"):
        astroinfer.fit(write_model(NUMPY), DATA, sampler="nuts")


def test_simulate_fit_and_summarise_from_the_command_line(write_model, tmp_path):
    model, data, run, table = (
        str(path) for path in (write_model(MODEL), *(tmp_path / n for n in ("d.csv", "r.nc", "o.csv")))
    )

    def run_command(*arguments):
        result = CliRunner().invoke(cli, [*arguments, "--json"], catch_exceptions=False)
        assert result.exit_code == 0
        return json.loads(result.stdout)

    run_command(
        "simulate", model, "-n", "2000", "--prior", "mu=3", "--prior", "sigma=2", "--seed", "1", "-o", data
    )
    result = run_command("fit", model, data, "-o", run, "--seed", "1")["parameters"]
    assert abs(result["mu"]["mean"] - 3) < 0.2 and abs(result["sigma"]["mean"] - 2) < 0.15
    run_command("summary", run, "--objects", table)
    truth, objects = Table.read(data)["x_true"], Table.read(table)
    assert np.mean((objects["x_true_q16"] < truth) & (truth < objects["x_true_q84"])) == pytest.approx(
        0.683, abs=0.035
    )

    stored = astroinfer.load(run)
    assert "model.py" in setup.load_run_registry(stored, model).models
    with pytest.raises(astroinfer.InputError, match=r"--model model\.py"):
        setup.load_run_registry(stored)
    with pytest.raises(astroinfer.InputError, match="not the file that this run"):
        setup.load_run_registry(stored, write_model("raise SystemExit('executed')"))


@pytest.mark.parametrize(
    "model", ["gaussian", "groups", "coin", "polynomial", "mixture", "beta", "histogram"]
)
def test_simulation_is_reproducible_for_every_model(model):
    first, repeated, other = (astroinfer.simulate(model, n=30, seed=seed) for seed in (1, 1, 2))
    assert first.parameters == repeated.parameters != other.parameters
    for name, column in first.columns.items():
        np.testing.assert_array_equal(column, repeated.columns[name])
        assert len(column) == 30 and (column.dtype.kind == "U" or np.isfinite(column).all())
