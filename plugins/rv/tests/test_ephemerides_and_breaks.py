"""Known ephemerides, instrument upgrades, and the wording of a fixed planet count."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import integrate

import astroinfer
from astroinfer.api import setup
from astroinfer.errors import InputError
from astroinfer.inference.pipeline import rebuild_problem
from astroinfer_rv.model.instruments import label_rows, list_instruments

RNG = np.random.default_rng(1)
TIME = np.sort(RNG.uniform(57000, 57400, 40))
SHAPE = -np.sin(2 * np.pi * (TIME - 57100.5) / 6.1234)
TABLE = {"rjd": TIME, "rv": 0.8 * SHAPE + RNG.normal(0, 2, 40), "rv_error": np.full(40, 2.0)}
PRIORS = {"period": 6.1234, "t_conj": 2457100.5, "ecc": 0, "omega": "pi / 2", "offset": 0, "jitter": 0}
OPTIONS = {"planets": 1, "noise": "white", "trend": 0}


def build_problem(table=TABLE, priors=None, **options):
    settings = setup.load_settings(None, options=options, priors=priors)
    return setup.build_problem(setup.load_registry(), "rv", [table], settings)


def compute_likelihood_ratio(k):
    return np.exp((2 * k * TABLE["rv"] @ SHAPE - k**2 * SHAPE @ SHAPE) / 8)


@pytest.fixture(scope="module")
def weak_planet_run():
    return astroinfer.fit("rv", TABLE, priors=PRIORS, options=OPTIONS, stellar_mass=1, seed=1)


def test_detection_probability_and_upper_limit_match_quadrature(weak_planet_run):
    def integrate_posterior(limit):
        return integrate.quad(lambda k: compute_likelihood_ratio(k) / (1 + k) / np.log(1001), 0, limit)[0]

    (signal,), bayes_factor = weak_planet_run.details["signals"], integrate_posterior(20)
    assert signal["probability"] == pytest.approx(bayes_factor / (1 + bayes_factor), abs=0.005)
    assert integrate_posterior(signal["upper_limits"]["k"]) / bayes_factor == pytest.approx(0.95, abs=0.02)
    assert "is not detected" in weak_planet_run.notes[0] and "m sin i under" in weak_planet_run.notes[0]


def test_signed_amplitude_is_the_least_squares_one(weak_planet_run):
    run = astroinfer.fit("rv", TABLE, priors=PRIORS, options=OPTIONS, signed_k=True, stellar_mass=1, seed=1)
    k, error = run.draws["k[0]"], 2 / np.sqrt(SHAPE @ SHAPE)
    assert [k.mean(), k.std()] == pytest.approx(
        [TABLE["rv"] @ SHAPE / (SHAPE @ SHAPE), error], abs=0.1 * error
    )
    assert np.array_equal(np.sign(run.draws["msini[0]"]), np.sign(k)) and k.min() < 0
    expected = weak_planet_run.details["signals"][0]["probability"]
    assert run.details["signals"][0]["probability"] == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        ("Normal(2457100.5, 0.001)", "Normal(57100.5, 0.001)"),
        ("Normal(scale=0.001, loc=2457100.5)", "Normal(scale=0.001, loc=57100.5)"),
        ("Uniform(2457100, 2457101)", "Uniform(57100, 57101)"),
        ("Normal(57100.5, 0.001)", "Normal(57100.5, 0.001)"),
    ],
)
def test_full_julian_dates_are_converted_to_the_data_offset(prior, expected):
    assert build_problem(priors={"t_peri[0]": prior}).priors["t_peri[0]"] == expected


@pytest.mark.parametrize(
    ("column", "shift", "prior"), [("time", -57000, 2457100.5), ("bjd", 2400000, 7100.5)]
)
def test_ephemeris_in_an_unknown_offset_stops(column, shift, prior):
    table = {column: TIME + shift, "rv": TABLE["rv"], "rv_error": TABLE["rv_error"]}
    with pytest.raises(InputError, match="different offsets"):
        build_problem(table, priors={"t_conj": prior})


@pytest.mark.parametrize(
    ("label", "breaks", "expected"),
    [
        ("HARPS", "auto", ["HARPS", "HARPS_2015"]),
        ("HD1_harps", "auto", ["HD1_harps", "HD1_harps_2015"]),
        ("HARPS-N", "auto", ["HARPS-N"]),
        ("HARPS", "none", ["HARPS"]),
        ("PFS", "57100, pfs:2457300", ["PFS", "PFS_2", "PFS_3"]),
        ("PFS", "2015-09-01", ["PFS", "PFS_2015"]),
        ("PFS", "56000", ["PFS"]),
    ],
)
def test_breaks_split_an_instrument(label, breaks, expected):
    problem = build_problem(TABLE | {"instrument": np.full(40, label)}, instrument_breaks=breaks)
    assert list_instruments(problem) == expected
    assert label_rows(problem, np.array([label]), np.array([58000.0])).tolist() == expected[-1:]


def test_break_of_an_unknown_instrument_stops():
    with pytest.raises(InputError, match="names HIRES"):
        list_instruments(build_problem(instrument_breaks="HIRES:57100"))


def test_stored_run_without_the_options_keeps_its_model(weak_planet_run):
    new_names = ("stability", "signed_k", "instrument_breaks")
    options = {name: value for name, value in weak_planet_run.options.items() if name not in new_names}
    problem = rebuild_problem(setup.load_registry(), replace(weak_planet_run, options=options))
    assert [problem.options[name] for name in new_names] == [False, False, "none"]
