"""Column names and conventions of published catalogues."""

import numpy as np
import pytest

from astroinfer import InputError
from astroinfer.api import setup


@pytest.fixture
def read_columns(tmp_path):
    def read_text(text, model="isochrone", **settings):
        (tmp_path / "stars.csv").write_text(text)
        return setup.build_problem(
            setup.load_registry(), model, [tmp_path / "stars.csv"], setup.load_settings(None, **settings)
        ).data.columns

    return read_text


def test_gaia_archive_names_with_no_measurement_counted_twice(read_columns):
    columns = read_columns(
        "source_id,ra,dec,parallax,parallax_error,phot_g_mean_mag,phot_g_mean_flux_over_error,bp_rp,bp_g,g_rp\n"
        "4184143881214538113,266.405,-28.936,-0.2,0.3,15,500,1.5,0.7,0.8\n"
    )
    assert columns["id"][0] == "4184143881214538113" and columns["parallax"][0] == -0.2
    assert columns["gaia_g_error"][0] == pytest.approx(1.0857 / 500, rel=1e-3)
    assert (columns["gaia_bp"][0], columns["gaia_rp"][0]) == pytest.approx((15.7, 14.2))
    assert "bp_rp" not in columns and abs(columns["b"][0]) < 0.01


def test_missing_values_and_invalid_errors_mask_one_cell(read_columns):
    cells = ["-99,0.02", "0,0.02", "99.999,9.999", ",", "nan,0.02", "9,", "9,0", "9,-1", "inf,0.1", "9,0.02"]
    columns = read_columns("Jmag,e_Jmag,feh,e_feh\n" + "".join(f"{cell},0,0.1\n" for cell in cells))
    assert np.isfinite(columns["2mass_j"]).tolist() == [False] * 9 + [True]
    assert (columns["feh"] == 0).all()


@pytest.mark.parametrize(
    ("header", "band"),
    [
        ("gmag,rmag,imag", "sdss_g"),
        ("Gmag,BPmag,RPmag", "gaia_g"),
        ("gmag,rmag,ymag", "ps1_g"),
        ("Rmag,Vmag,Bmag", "bessell_r"),
    ],
)
def test_ambiguous_band_is_resolved_from_other_columns(read_columns, header, band):
    assert read_columns(f"{header}\n11,12,13\n")[band][0] == 11


@pytest.mark.parametrize(
    ("text", "model", "message"),
    [
        ("gmag,Jmag\n11,10\n", "isochrone", "survey of 'gmag'"),
        ("teff,Jmag\n5000,10\n", "isochrone", "teff_error"),
        ("ra,dec\n1,2\n", "isochrone", "no measurement"),
        ("Jmag\n" + "10\n" * 9, "cluster", "a colour"),
        ("Jmag,Kmag\n10,9\n", "cluster", "5 to"),
    ],
)
def test_unusable_table_raises_input_error(read_columns, text, model, message):
    with pytest.raises(InputError, match=message):
        read_columns(text, model)


def test_empty_band_column_is_retained(read_columns):
    assert list(read_columns("Jmag,Hmag\n10,\n")) == list(read_columns("Jmag,Hmag\n10,9\n"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "TEFF,ERROR_TEFF,JMAG_TMASS,ERROR_JMAG_TMASS,PARALLAX_GAIA,ERROR_PARALLAX_GAIA\n4600,80,9.2,0.02,1,0.04",
            {"2mass_j": 9.2, "2mass_j_error": 0.02, "parallax_error": 0.04},
        ),
        (
            "u,g,r,i,z,err_u,err_g,bp_rp\n17,16,15,14,13,0.05,0.01,0.9",
            {"sdss_u": 17, "sdss_g": 16, "sdss_z": 13, "sdss_u_error": 0.05, "gaia_g": None},
        ),
        (
            "Gmag,Bmag,Vmag,Rmag,Imag\n9.8,10.7,10,9.6,9.3",
            {"gaia_g": 9.8, "bessell_r": 9.6, "bessell_i": 9.3, "sdss_g": None},
        ),
        ("Bmag,Vmag,gmag,rmag,imag\n10.7,10,10.3,9.8,9.7", {"sdss_g": 10.3, "bessell_v": 10}),
        ("Gmag,gmag,rmag,imag\n9.8,10.3,9.8,9.7", {"gaia_g": 9.8, "sdss_g": 10.3}),
        ("j_m,j_cmsig,h_m,h_cmsig,ph_qual\n16,,15,0.1,UBA", {"2mass_j": np.nan, "2mass_h_error": 0.1}),
        ("j_m,h_m,ph_qual\n16,15,UAA", {"2mass_j": np.nan, "2mass_h": 15}),
        (
            "designation,phot_g_mean_mag,bp_rp\nGaia DR2 123,10,0.8",
            {"gaia_dr2_g": 10, "dr2_bp_rp": 0.8, "gaia_g": None},
        ),
        ("designation,phot_g_mean_mag\nGaia DR3 123,10", {"gaia_g": 10}),
        (
            "Plx,e_Plx,Gmag,BP-RP,E(BP-RP),Teff,logg,[Fe/H]\n5,0.02,11,0.9,0.2,5700,4.4,0.1",
            {"gaia_g": 11, "bp_rp_error": 0.03, "teff": None},
        ),
        (
            "psfMag_g,psfMagErr_g,rMeanPSFMag,rMeanPSFMagErr,j_m_2mass,j_msig_2mass\n16,0.01,15,0.02,14,0.04",
            {"sdss_g_error": 0.01, "ps1_r_error": 0.02, "2mass_j_error": 0.04},
        ),
        ("name Teff e_Teff [Fe/H] e_[Fe/H]\nA 5777 50 -0.5 0.1", {"teff_error": 50, "feh": -0.5}),
    ],
)
def test_catalogue_conventions(read_columns, text, expected):
    columns = read_columns(text + "\n")
    np.testing.assert_equal(
        {name: columns[name][0] if name in columns else None for name in expected}, expected
    )


@pytest.mark.parametrize("row", ["4.8,0.1,0.002", "12,0.1,0.00005"])
def test_a_parallax_in_arcseconds_stops_until_its_unit_is_given(read_columns, row):
    text = f"Vmag,parallax,parallax_error\n{row}\n"
    with pytest.raises(InputError, match="--unit parallax=arcsec"):
        read_columns(text)
    assert read_columns(text, units={"parallax": "arcsec"})["parallax"][0] == pytest.approx(100)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "NUMAX,ERROR_NUMAX,DNU,ERROR_DNU,PHASE\n37,1,4.3,0.03,RC",
            {"delta_nu": 4.3, "evolutionary_state": "clump"},
        ),
        (
            "numax,sig_numax,logg,sig_logg,clump\n37,1,2.5,0.01,0",
            {"logg": np.nan, "evolutionary_state": "not_clump"},
        ),
        (
            "numax,sig_numax,logg,sig_logg,evol_state\n37,1,2.5,0.1,1",
            {"logg": 2.5, "evolutionary_state": "rgb"},
        ),
        ("Jmag,radius,luminosity,e_luminosity\n9,1.2,2,0.1", {"radius": None, "luminosity": 2}),
        ("[Fe/H],S_[Fe/H],[Alp/Fe]\n-1,0.1,0.3", {"alpha_fe": 0.3}),
        ("M_H,M_H_ERR,ALPHA_M\n-1,0.1,0.3", {"feh": -1, "alpha_fe": None}),
        ("Jmag,ra,dec,pmRA,pmDE,RV\n9,10,20,3,4,9999.9", {"pmdec": 4, "radial_velocity": np.nan}),
        ("Jmag,pmra\n9,3", {"pmra": None}),
    ],
)
def test_further_observables(read_columns, text, expected):
    columns = read_columns(text + "\n")
    np.testing.assert_equal(
        {name: columns[name][0] if name in columns else None for name in expected}, expected
    )


def test_evolutionary_states_of_zero_and_one_are_ambiguous(read_columns):
    with pytest.raises(InputError, match="--column clump"):
        read_columns("Jmag,evol_state\n9,0\n10,1\n")
