import numpy as np
import pytest

from astroinfer.errors import InputError
from astroinfer.tables.distances import DISTANCE_ROLES, distance_column, kpc_of, modulus_of
from astroinfer.tables.read import read_data


def test_a_distance_needs_a_unit_from_somewhere():
    table = {"dist": [100.0, 250.0], "dist_err": [5.0, 9.0]}
    with pytest.raises(InputError, match="--unit distance="):
        read_data([table], DISTANCE_ROLES)
    given = read_data([table], DISTANCE_ROLES, units={"distance": "pc"})
    named = read_data([{"dist_pc": table["dist"], "dist_err": table["dist_err"]}], DISTANCE_ROLES)
    for data in (given, named):
        np.testing.assert_allclose(data.columns["distance"], [0.1, 0.25])
        np.testing.assert_allclose(data.columns["distance_error"], [0.005, 0.009])


def test_the_fullest_column_is_chosen_and_negative_parallaxes_stay():
    table = {"Plx": [-0.2, np.nan], "e_Plx": [0.3, 0.3], "DM": [9.0, 10.0], "e_DM": [0.1, 0.1]}
    data = read_data([table], DISTANCE_ROLES)
    assert data.columns["parallax"][0] == -0.2
    name, notes = distance_column(data)
    assert name == "distmod" and "parallax" in notes[0]
    assert modulus_of(0.01) == pytest.approx(0) and kpc_of(15) == pytest.approx(10)
