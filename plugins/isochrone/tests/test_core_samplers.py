"""One star through the likelihood hook and a core sampler, against the default importance sampler."""

import numpy as np
import pytest

import astroinfer
from astroinfer.errors import InputError
from astroinfer.sdk import compare_marginals
from astroinfer_isochrone.plugin import CASES

PARAMETER_NAMES = ("feh", "age", "mass", "distance", "ebv", "radius", "teff", "logg")
DWARF = {
    "gaia_g": 11.9,
    "gaia_bp": 12.3,
    "gaia_rp": 11.35,
    "2mass_j": 10.7,
    "2mass_ks": 10.3,
    "parallax": 4.0,
}
DWARF_TABLE = {"l": [90.0], "b": [20.0]} | {
    name + suffix: [0.03 if suffix else value] for name, value in DWARF.items() for suffix in ("", "_error")
}


def fit_star(table, **settings):
    return astroinfer.fit("isochrone", table, seed=1, progress=False, **settings)


@pytest.mark.slow
def test_core_sampler_agrees_with_default():
    table, priors, sampler = CASES / "sun.csv", {"ebv": 0}, "nuts"
    default = fit_star(table, priors=priors, ess=4000)
    run = fit_star(table, priors=priors, sampler=sampler, ess=200)
    assert run.converged and run.sampler == sampler and run.priors == default.priors
    for name in PARAMETER_NAMES:
        expected = default.draws[name]
        assert run.draws[name].mean() == pytest.approx(expected.mean(), abs=0.15 * expected.std())
        assert run.draws[name].std() == pytest.approx(expected.std(), rel=0.15)
    assert run.objects.columns.keys() == default.objects.columns.keys()
    assert astroinfer.plan(run, about="age", progress=False).to_dict()["plan"]
    with pytest.raises(InputError, match="p_value"):
        astroinfer.check(run, progress=False)


def test_shifted_draws_are_reported():
    rng = np.random.default_rng(0)
    draws, reference = ({name: rng.normal(size=(1, 2000)) for name in PARAMETER_NAMES} for _ in range(2))
    assert not compare_marginals(draws, reference, (2000, 2000))
    assert "age" in compare_marginals(draws | {"age": draws["age"] + 0.4}, reference, (2000, 2000))


@pytest.mark.parametrize(("star_count", "sampler"), [(2, "nuts"), (1, "map")])
def test_catalogues_and_point_estimates_are_refused(star_count, sampler):
    with pytest.raises(InputError, match="each star has a posterior of its own"):
        fit_star({name: values * star_count for name, values in DWARF_TABLE.items()}, sampler=sampler)
