import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from astroinfer.errors import InputError
from astroinfer.model.parameters import Parameter, resolve
from astroinfer.model.priors import Density, Prior, parse_prior


def resolve_prior(prior, bounds=(-np.inf, np.inf)):
    return resolve([Parameter("x", 0.5, bounds=bounds)], {"x": prior})[0].prior


@pytest.mark.parametrize(
    ("text", "bounds", "reference"),
    [
        ("Uniform(-1, high=5)", (0, np.inf), stats.uniform(-1, 6)),
        ("LogUniform(0.2, 1e4)", (0, np.inf), stats.loguniform(0.2, 1e4)),
        ("Normal(2456779, 0.001)", (-np.inf, np.inf), stats.norm(2456779, 0.001)),
        ("TruncatedNormal(1, 2, 0, 3)", (-np.inf, np.inf), stats.truncnorm(-0.5, 1, 1, 2)),
        ("Rayleigh(0.7)", (0, 1), stats.rayleigh(scale=0.7)),
        ("Beta(0.867, 3.03)", (0, 0.5), stats.beta(0.867, 3.03)),
        ("ModifiedJeffreys(1, 999)", (0, np.inf), stats.loguniform(1, 1000, loc=-1)),
        ("VonMises(1, 4)", (-np.inf, np.inf), None),
    ],
)
def test_priors_are_truncated_and_renormalised(text, bounds, reference):
    prior, probabilities = resolve_prior(text, bounds), np.array([0.01, 0.3, 0.5, 0.99])
    x = prior.quantile(probabilities)
    if reference is None:
        density, cdf = (
            stats.vonmises.logpdf(x, 4, 1),
            stats.vonmises.cdf(x, 4, 1) - stats.vonmises.cdf(-np.pi, 4, 1),
        )
    else:
        start, end = reference.cdf(bounds)
        density, cdf = reference.logpdf(x) - np.log(end - start), (reference.cdf(x) - start) / (end - start)
    np.testing.assert_allclose(cdf, probabilities, atol=1e-4)
    np.testing.assert_allclose(Density(prior.family, prior.numbers())(x), density, atol=1e-6)
    assert resolve_prior(str(prior)) == prior


def test_outside_the_support_the_density_is_zero():
    prior = resolve_prior("Uniform(0, 1)")
    assert np.all(Density(prior.family, prior.numbers())(np.array([-0.1, 1.1])) == -np.inf)


def test_numpyro_distributions_are_priors():
    assert resolve_prior(dist.LogNormal(0.5, 2)) == resolve_prior("LogNormal(0.5, 2)")
    assert resolve_prior(dist.TruncatedNormal(1.0, 2.0, low=0.0)) == resolve_prior("Normal(1, 2, low=0)")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Unifrom(0, 1)", "Did you mean 'Uniform'"),
        ("Uniform(3, 1)", "do not make a Uniform"),
        ("Uniform(3)", r"Uniform\(low, high\)"),
        ("Normal(0, -1)", "do not make a Normal"),
        ("Normal(0, 1, 2)", r"Normal\(loc, scale\)"),
        ("LogUniform(0, 1)", "do not make a LogUniform"),
        ("Uniform(2, 3)", "no probability"),
        ("1.5", "between 0 and 1"),
        ("nan", "neither a number"),
        ("__import__('os').getcwd()", "neither a number"),
        ("Uniform(0, len('ab'))", "neither a number"),
    ],
)
def test_invalid_prior_error_names_parameter_and_cause(text, message):
    with pytest.raises(InputError, match=f"The prior of x.*{message}"):
        resolve_prior(text, (0, 1))


def test_indexed_prior_overrides_base_name_prior():
    declared = [Parameter(f"k[{i}]", "Uniform(0, 1)") for i in range(2)] + [Parameter("mass")]
    assert [parameter.prior for parameter in resolve(declared, {"k[1]": "pi / 2", "k": 3})] == [
        3,
        np.pi / 2,
        None,
    ]
    with pytest.raises(InputError, match=r"Unknown parameter 'k\[2\]'"):
        resolve(declared, {"k[2]": 1})
    with pytest.raises(InputError, match="mass is derived"):
        resolve(declared, {"mass": 1})


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.text(max_size=30) | st.from_regex(r"[A-Za-z]{1,8}\([-0-9e.,=a-z*/ ]{0,20}\)", fullmatch=True))
def test_arbitrary_text_parses_or_raises_input_error(text):
    try:
        assert isinstance(parse_prior(text), Prior | float)
    except InputError as error:
        assert str(error)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.floats(allow_nan=False, allow_infinity=False), st.floats(allow_nan=False, allow_infinity=False))
def test_numbers_are_read_exactly(a, b):
    assert parse_prior(f" Normal( {a!r},{b!r} ) ").arguments == (a, b)
    assert parse_prior(repr(a)) == a
