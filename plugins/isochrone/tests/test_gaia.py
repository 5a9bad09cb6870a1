"""Gaia's parallax zero point, its error inflation and its saturation, and which tables get them."""

import numpy as np
import pytest

import astroinfer
from astroinfer import InputError
from astroinfer.api import setup
from astroinfer_isochrone.model import gaia

ROW = {"ra": 120.0, "dec": 20.0, "parallax": 0.5, "parallax_error": 0.02, "phot_g_mean_mag": 14.0}


def prepare_row(row, columns=None, **options):
    table = {name: [value] for name, value in row.items() if value is not None}
    settings = setup.load_settings(None, options=options, columns=columns)
    return setup.build_problem(setup.load_registry(), "isochrone", [table], settings).data.columns


def test_zero_point_matches_the_published_code():
    # From gaiadr3-zeropoint 0.1.0, for five-parameter and then six-parameter solutions.
    magnitude, latitude = np.array([7.0, 12.0, 15.0, 19.5, 11.0, 18.0]), np.array([-60, 10, 45, 80, -20, 30])
    nu_eff = np.array([1.8, 1.5, 1.15, 1.4, np.nan, np.nan])
    pseudocolour = np.array([np.nan] * 4 + [1.3, 1.65])
    actual = gaia.compute_dr3_zero_point(magnitude, nu_eff, pseudocolour, np.sin(np.radians(latitude)))
    np.testing.assert_allclose(
        actual, [-0.012528, -0.030197, -0.069549, -0.023334, -0.031129, -0.008566], atol=1e-6
    )


@pytest.mark.parametrize(
    ("changes", "offset"),
    [
        ({}, -0.017),
        ({"nu_eff_used_in_astrometry": 1.48}, -0.043),
        ({"bp_rp": 1.15}, -0.043),
        ({"designation": "Gaia DR2 1"}, -0.029),
        ({"designation": "Gaia DR4 1", "tentative_parallax_bias": -0.05}, -0.05),
        ({"designation": "Gaia DR4 1", "nu_eff_used_in_astrometry": 1.48}, 0),
        ({"phot_g_mean_mag": None, "vmag": 14.0}, 0),
        ({"parallax": None, "plx_hip": 0.5}, 0),
        ({"parallax": None, "parallax_corrected": 0.5}, 0),
        ({"parallax_over_error": 25.0}, -0.017),
        ({"parallax_over_error": 23.5}, 0),
    ],
)
def test_offset_by_kind_of_table(changes, offset):
    assert gaia.correct_parallax(prepare_row(ROW | changes))[0][0] == pytest.approx(0.5 - offset, abs=0.001)


def test_errors_are_inflated_once():
    columns = prepare_row(ROW | {"phot_g_mean_mag": 12.65, "nu_eff_used_in_astrometry": 1.5})
    parallax, error = gaia.correct_parallax(columns)
    assert error[0] == pytest.approx(np.hypot(1.302 * 0.02, 0.01), rel=1e-3)
    prepared_again = prepare_row({name: values[0] for name, values in columns.items()})
    np.testing.assert_allclose(gaia.correct_parallax(prepared_again), (parallax, error))
    assert gaia.correct_parallax(prepare_row(ROW | {"ruwe": 3.0}))[1][0] > 0.08


def test_a_number_replaces_the_automatic_offset():
    for offset in (0, -0.025):
        parallax, error = gaia.correct_parallax(prepare_row(ROW | {"bp_rp": 1.0}, parallax_offset=offset))
        assert (parallax[0], error[0]) == (0.5 - offset, 0.02)
    columns = prepare_row(ROW | {"plx_zpcorr": 0.53}, columns={"parallax": "plx_zpcorr"})
    assert gaia.correct_parallax(columns)[0][0] == 0.53
    with pytest.raises(InputError, match="in mas"):
        prepare_row(ROW, parallax_offset=-17)


def test_the_offset_moves_the_fitted_distance():
    table = {"parallax": [0.275], "parallax_error": [0.002]}
    run = astroinfer.fit("isochrone", table, parallax_offset=-0.025, seed=1, ess=300)
    assert np.median(run.draws["distance"]) == pytest.approx(1000 / 0.3, rel=0.002)


def test_only_bright_catalogue_magnitudes_are_corrected_for_saturation():
    bright = prepare_row(ROW | {"parallax": 50.0, "phot_g_mean_mag": 3.0, "phot_bp_mean_mag": 3.6})
    assert bright["gaia_bp"][0] == pytest.approx(3.6 - 0.193, abs=0.001) and bright["gaia_bp_error"][0] > 0.1
    assert prepare_row(ROW)["gaia_g"][0] == 14.0
    assert prepare_row({"gaia_g": 3.0, "gaia_bp": 3.6})["gaia_bp"][0] == 3.6
