"""Catalogues and options in the forms that users supply."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from halo_reference import CONES, make_power_law, simulate_mock

import astroinfer
from astroinfer.api import setup
from astroinfer.sdk import Objects, Run
from astroinfer_halo.isochrone_runs import remove_interim_prior
from astroinfer_halo.methods import describe_methods
from astroinfer_halo.model.density import PROFILES
from astroinfer_halo.model.selection_function import Survey
from astroinfer_halo.options import _REGISTERED_FUNCTIONS, register
from astroinfer_halo.plugin import MODEL

STARS = simulate_mock(np.random.default_rng(0), 60, make_power_law(3), error=0.05)
PLUGINS = setup.load_registry()
CONE = CONES[0]["cone"]


def read_catalogue(stars=STARS, units=None, **options):
    settings = setup.load_settings(None, options={"fields": CONES} | options, units=units)
    return setup.build_problem(PLUGINS, "halo", [stars], settings).data


def test_parsecs_and_moduli_give_the_same_stars():
    positions = {"RAJ2000": STARS["ra"], "DEJ2000": STARS["dec"]}
    parsecs = positions | {"dist": 1000 * STARS["distance"], "e_dist": 1000 * STARS["distance_error"]}
    moduli = positions | {"DM": 5 * np.log10(STARS["distance"]) + 10, "e_DM": np.full(60, 0.25 / np.log(10))}
    for other in (read_catalogue(parsecs, {"distance": "pc"}), read_catalogue(moduli)):
        assert all(
            np.allclose(other.columns[name], column) for name, column in read_catalogue().columns.items()
        )
    with pytest.raises(astroinfer.InputError, match="--unit distance=pc"):
        read_catalogue(parsecs)


def test_catalogue_mostly_outside_selection_requires_subset_option():
    with pytest.raises(astroinfer.InputError, match="frame"):
        read_catalogue(fields=CONES[1])
    assert 0 < len(read_catalogue(fields=CONES[1], subset=True)) < 30


def test_ra_in_hours_is_rejected_without_unit():
    stripe = {"box": {"frame": "icrs", "lon": [-50, 59], "lat": [-2, 2]}, "distance": [5, 60]}
    stars = STARS | {"ra": np.linspace(-49, 58, 60) % 360 / 15, "dec": np.zeros(60)}
    with pytest.raises(astroinfer.InputError, match="hourangle"):
        read_catalogue(stars, fields=stripe)
    assert len(read_catalogue(stars, {"ra": "hourangle"}, fields=stripe)) == 60


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (None, "needs the survey's selection"),
        ({"distance": [1, 50]}, "exactly one of"),
        ({"cone": CONE}, "far limit"),
        ({"cone": CONE, "distanse": [1, 50]}, "Did you mean 'distance'"),
        ({"cone": {"lon": 0, "lat": 90, "radius": 5}, "distance": [1, 50]}, "frame"),
        ({"cone": CONE, "distance": [50, 1]}, "increasing"),
        ({"cone": CONE, "distance": ["1 mag", 50]}, "a length"),
        ({"cone": CONE, "magnitude": [14, 20]}, "absolute_magnitude"),
        ({"cone": CONE, "distance": [1, 50], "completeness": 80}, "to 1"),
        ({"cone": CONE, "distance": [1, 50], "completeness": lambda lon, lat, d: d}, "probability"),
        ({"map": "absent.fits", "distance": [1, 50]}, "cannot be read"),
        ("all the sky", "TOML"),
    ],
)
def test_invalid_fields_raise_specific_error(fields, message):
    with pytest.raises(astroinfer.InputError, match=message):
        read_catalogue(fields=fields)


def test_a_stored_function_must_be_registered_again():
    def compute_completeness(lon, lat, distance):
        return np.exp(-distance / 77)

    options = MODEL.resolve_options({"fields": CONES[0] | {"completeness": compute_completeness}})
    assert MODEL.resolve_options(options) == options
    del _REGISTERED_FUNCTIONS[options["fields"][0]["completeness"]["hash"]]
    with pytest.raises(astroinfer.InputError, match=r"register\(compute_completeness\)"):
        Survey.from_options(options)
    register(compute_completeness)
    assert Survey.from_options(options).compute_selection(
        np.array([[0, 0, 1.0]]), np.array([20.0])
    ) == np.exp(-20 / 77)


def test_an_interim_prior_is_divided_out():
    """A likelihood N(15, 0.3) under the prior N(13, 1)."""
    sd = np.array([(1 + 0.3**-2) ** -0.5])
    mean = (13 + 15 / 0.09) * sd**2
    draws = np.random.default_rng(0).normal(mean, sd, (1, 32))
    assert np.ravel(remove_interim_prior(draws, -((draws - 13) ** 2) / 2, mean, sd)) == pytest.approx(
        [15, 0.3]
    )


def test_isochrone_run_is_converted_to_catalogue():
    """Use likelihoods of width 0.2 mag, under a prior that is uniform in volume."""
    moduli, rng = read_catalogue().columns["distmod"], np.random.default_rng(0)
    mean = moduli + 0.6 * np.log(10) * 0.2**2
    parsecs = 10 ** (rng.normal(mean[:, None], 0.2, (60, 32)) / 5 + 1)
    table = read_catalogue().columns | {"distmod_mean": mean, "distmod_sd": np.full(60, 0.2)}
    table["flag"] = np.where(np.arange(60) == 3, "grid_edge|poor_fit", "")
    objects = Objects(table, {"distance": parsecs, "log_prior_distance": 2 * np.log(parsecs)})
    run = Run("isochrone", read_catalogue(), {}, {}, {}, {}, "", 0, 0, objects=objects)
    columns = read_catalogue(run).columns
    assert np.allclose(columns["distmod"], np.delete(moduli, 3)) and np.allclose(
        columns["distmod_error"], 0.2
    )
    with pytest.raises(astroinfer.InputError, match="no distance for each star"):
        read_catalogue(replace(run, objects=None))


def test_methods_text_is_distinct_for_every_density():
    runs = [SimpleNamespace(options={"density": name}, data=SimpleNamespace(columns={})) for name in PROFILES]
    assert len({describe_methods(run).text for run in runs}) == len(PROFILES)
