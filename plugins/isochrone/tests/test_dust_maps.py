"""A dust prior is cumulative E(B-V), whatever quantity the map returns."""

from functools import partial

import numpy as np
import pytest
from astropy import units as u

import astroinfer
from astroinfer.errors import InputError
from astroinfer_isochrone.model.dust import MAP_MODULI
from astroinfer_isochrone.model.dust_maps import read_dust_map

POSITION = np.array([30.0]), np.array([10.0])
DISTANCES_KPC = 10 ** (MAP_MODULI / 5 - 2)


def make_query(class_name, function, module="dustmaps.mock"):
    """Return an object with the class name and the methods of one of the dustmaps package's queries."""
    methods = dict.fromkeys(("__call__", "query"), lambda self, coords: function(coords))
    return type(class_name, (), methods | {"__module__": module})()


def get_unit_column(coords):
    return np.ones(len(coords))


@pytest.mark.parametrize(
    ("dust", "total"), [(get_unit_column, 1), (make_query("SFDQuery", get_unit_column), 0.86)]
)
def test_a_map_without_distances_is_a_total_column(dust, total):
    columns, notes = read_dust_map(dust, *POSITION)
    ebv, error = columns["ebv_map"][0], columns["ebv_map_error"][0]
    assert (ebv + error)[DISTANCES_KPC < 0.06].max() < 0.02
    assert ebv[-1] == pytest.approx(total) and error[-1] == pytest.approx(0.2 * total, rel=0.01)
    midpoint = np.argmin(np.abs(ebv - total / 2))  # the star may be in front of all the dust, or behind it
    assert error[midpoint] > total / 2 and "total column" in notes[-1]


def test_a_nearby_solar_twin_is_not_reddened_by_a_total_column():
    magnitudes = {"gaia_g": 4.67, "gaia_bp": 4.99, "gaia_rp": 4.17, "2mass_j": 3.67, "2mass_ks": 3.27}
    star = {name: [value + 5 * np.log10(5)] for name, value in magnitudes.items()}
    star |= {f"{name}_error": [0.02] for name in magnitudes}
    star |= {"parallax": [20.0], "parallax_error": [0.03], "l": [30.0], "b": [10.0]}
    run = astroinfer.fit("isochrone", star, dust=make_query("SFDQuery", get_unit_column), seed=1)
    assert run.objects.columns["teff_median"][0] == pytest.approx(5772, abs=150)


def test_bayestar_is_converted():
    query = make_query("BayestarQuery", lambda coords: np.minimum(coords.distance.kpc, 1))
    columns, _ = read_dust_map(query, *POSITION)
    np.testing.assert_allclose(columns["ebv_map"][0], 0.884 * np.minimum(DISTANCES_KPC, 1), rtol=1e-6)


@pytest.mark.parametrize(
    "class_name",
    [
        "Edenhofer2023Query",
        "Leike2020Query",
        "LeikeEnsslin2019Query",
        "MarshallQuery",
        "IPHASQuery",
        "NewQuery",
        "PlanckQuery",
    ],
)
def test_other_quantities_are_refused(class_name):
    query = make_query(class_name, get_unit_column)
    for dust in (query, query.query, partial(query)):
        with pytest.raises(InputError, match=class_name):
            read_dust_map(dust, *POSITION)


def test_a_density_or_another_unit_is_refused_from_any_function():
    with pytest.raises(InputError, match="fall with distance"):
        read_dust_map(lambda coords: 1e-4 * np.exp(-coords.distance.kpc), *POSITION)
    with pytest.raises(InputError, match="values in K"):
        read_dust_map(lambda coords: get_unit_column(coords) * u.K, *POSITION)
