import numpy as np
import pytest
from astropy.coordinates import SkyCoord

from astroinfer.errors import InputError
from astroinfer.tables.positions import POSITION, galactic
from astroinfer.tables.read import read_data

RA, DEC = np.random.default_rng(0).uniform([0, -90], [360, 90], (50, 2)).T
TRUE = SkyCoord(RA, DEC, unit="deg").galactic


@pytest.mark.parametrize(
    "table",
    [
        {"RAJ2000": RA, "DEJ2000": DEC},
        {"RAdeg": RA, "DEdeg": DEC},
        {"ra": RA - 360, "dec": DEC, "B": np.full(50, 120.0)},
        {"GLON": TRUE.l.deg, "GLAT": TRUE.b.deg},
        {"ra": np.where(DEC > 0, np.nan, RA), "dec": DEC, "l": TRUE.l.deg, "b": TRUE.b.deg},
    ],
)
def test_either_pair_gives_astropys_galactic_coordinates(table):
    actual = SkyCoord(*galactic(read_data([table], POSITION).columns), unit="deg", frame="galactic")
    assert actual.separation(TRUE).arcsec.max() < 0.05


def test_half_a_pair_is_no_position():
    assert galactic({"ra": RA, "b": DEC}) is None


def test_impossible_and_conflicting_positions_are_refused():
    with pytest.raises(InputError, match="from -90 to 90"):
        galactic({"ra": DEC, "dec": RA})
    with pytest.raises(InputError, match="hours"):
        galactic({"ra": RA / 15, "dec": DEC, "l": TRUE.l.deg, "b": TRUE.b.deg})
