"""The bundled dust map, against clouds and windows at known Galactic coordinates."""

import numpy as np
import pytest

from astroinfer.sdk import InputError, query_total_reddening

CLOUDS = {"Ophiuchus": (353.2, 16.8), "Orion A": (209.0, -19.4), "Perseus": (160.4, -17.9)}


@pytest.mark.parametrize("name", CLOUDS)
def test_cloud_is_at_its_position_and_not_at_its_mirror_images(name):
    longitude, latitude = CLOUDS[name]
    ebv, error = query_total_reddening([longitude, longitude, -longitude], [latitude, -latitude, -latitude])
    assert ebv[0] > 1 and ebv[0] > 3 * ebv[1:].max()
    assert error[0] > 0.2 * ebv[0]


def test_globular_clusters_have_their_catalogued_reddening():
    # M5, M13, M92, M15, NGC 6397 and M4 (Harris 1996, 2010 edition)
    longitude, latitude = (
        [3.86, 59.01, 68.34, 65.01, 338.17, 350.97],
        [46.8, 40.91, 34.86, -27.31, -11.96, 15.97],
    )
    ebv, error = query_total_reddening(longitude, latitude)
    assert np.all(np.abs(ebv - [0.03, 0.02, 0.02, 0.10, 0.18, 0.35]) < 2 * error)
    assert np.all(error[:3] < 0.01)


def test_shapes_poles_and_missing_positions():
    ebv, error = query_total_reddening([[0.0], [720.0]], [90.0, -90.0, np.nan])
    assert ebv.shape == error.shape == (2, 3)
    assert np.all(ebv[:, :2] < 0.02) and np.isnan(ebv[:, 2]).all()
    assert query_total_reddening(10.0, 20.0)[0] == query_total_reddening(-350.0, 20.0)[0]
    with pytest.raises(InputError, match="latitude"):
        query_total_reddening(0.0, 91.0)
