import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

from astroinfer.design.incremental_update import concatenate_datasets
from astroinfer.errors import InputError
from astroinfer.tables.file_labels import check_prior_labels, match_file_labels
from astroinfer.tables.read import read_data


def create_text(instrument, start=0):
    rows = "".join(f"{2455000 + start + i} {i - 1} 2\n" for i in range(3))
    return f"# instrument = {instrument}\nbjd rv rv_error\n{rows}"


def list_labels(data):
    return list(dict.fromkeys(data.columns["instrument"].tolist()))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("HIRES", "HIRES"),
        ('"Hamilton echelle spectrograph"', "Hamilton"),
        ("High Resolution Echelle Spectrometer (HIRES)", "HIRES"),
        ("HARPS-N (TNG)", "HARPS-N"),
        ("Keck/HIRES [new]", "HIRES"),
        ("HARPS North at La Palma", "HARPS-North"),
        ("x: The Hamilton Spectrograph with the second dewar", "Hamilton"),
        ("HIRES, HARPS", "a"),
        ("N/A", "a"),
        ("see the notes of this table", "a"),
    ],
)
def test_header_names_the_instrument(read_rv, value, expected):
    assert list_labels(read_rv(create_text(value))) == [expected]


def test_fits_ecsv_and_pipeline_columns_name_the_instrument(tmp_path, models, read_rv):
    table = Table({"bjd": 2455000 + np.arange(3.0), "rv": [-1.0, 0, 2], "rv_error": [2.0] * 3})
    primary = fits.PrimaryHDU(header=fits.Header({"INSTRUME": "ESPRESSO"}))
    fits.HDUList([primary, fits.table_to_hdu(table)]).writeto(tmp_path / "a.fits")
    table.meta["INSTRUMENT"] = "NEID"
    table.write(tmp_path / "b.ecsv")
    for name, expected in {"a.fits": "ESPRESSO", "b.ecsv": "NEID"}.items():
        assert list_labels(read_data([tmp_path / name], models["rv"].roles)) == [expected]
    assert list_labels(read_rv("BJD,RV_mlc_nzp,e_RV_mlc_nzp\n2455000,1,2\n2455001,-1,2\n")) == ["HARPS"]


def test_files_of_one_instrument_stay_apart(read_rv, models):
    texts = create_text("HIRES"), create_text("HIRES", 10), create_text("HRS", 20)
    data = read_rv(*texts)
    assert list_labels(data) == ["HIRES_a", "HIRES_b", "HRS"]
    assert list_labels(read_rv(*texts, columns={"instrument": "none"})) == ["a", "b", "c"]
    with pytest.raises(InputError, match=r"Write jitter\[HRS\]"):
        check_prior_labels(["jitter[c]"], data, models["rv"].roles)


def test_update_continues_the_labels_of_known_files(read_rv):
    hires = create_text("HIRES")
    both, single = read_rv(hires, create_text("HIRES", 10)), read_rv(hires)
    by_stem = read_rv(hires, columns={"instrument": "none"})
    for old, expected in ((both, "HIRES_a"), (single, "HIRES"), (by_stem, "a")):
        assert list_labels(match_file_labels(old, single, "instrument")) == [expected]
    assert list_labels(match_file_labels(single, both, "instrument")) == ["HIRES", "HIRES_b"]
    other = read_rv(create_text("HRS"), create_text("HIRES", 10))
    assert list_labels(match_file_labels(single, other, "instrument")) == ["HRS", "HIRES_b"]


INDICATORS = "bjd,rv,e_rv,CRX,e_CRX,dLW,FWHM (err),SNREF,TiO 7050,width\n" + "".join(
    f"{2455000 + i},{np.sin(i):.3f},2,{np.cos(2 * i):.3f},1,{np.cos(3 * i):.3f},1,90,"
    f"{np.cos(5 * i):.3f},{np.cos(7 * i):.3f}\n"
    for i in range(12)
)


def test_any_number_of_indicators_are_read_under_their_own_names(read_rv, models):
    from astroinfer_rv.model.indicators import collect_indicator_series

    plain = read_rv(INDICATORS)
    assert collect_indicator_series(plain).names == ("crx", "dlw")
    data = read_rv(INDICATORS, columns={"indicator": "crx,TiO 7050,width"})
    assert collect_indicator_series(data).names == ("crx", "dlw", "tio_7050", "width")
    assert "indicator" in read_rv(INDICATORS, columns={"indicator": "width"}).columns
    later = read_rv(INDICATORS + "2455020,1,2,1,1,1,1,90,1,0.5\n", columns={"indicator": "crx,width"})
    merged = concatenate_datasets(plain, later, models["rv"].roles, None)
    np.testing.assert_array_equal(merged.columns["width"], [np.nan] * 12 + [0.5])


@pytest.mark.parametrize("name", ["e_CRX", "SNREF", "width,FWHM (err)"])
def test_errors_and_signal_to_noise_are_not_indicators(read_rv, name):
    with pytest.raises(InputError, match="not measurements"):
        read_rv(INDICATORS, columns={"indicator": name})
