"""Units, labels, blanks, the user's options, and what stops a run."""

import numpy as np
import pandas as pd
import pytest
from astropy import units as u
from astropy.table import QTable
from astropy.time import Time

from astroinfer.errors import InputError
from astroinfer.tables import limits
from astroinfer.tables.read import read_data
from astroinfer.tables.roles import Role

HEAD = "time,rv,err\n1.5,10,2\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEAD + "\n# remark\n2.5,abc,2\n", "a.txt, line 5, column 'rv': 'abc' is not a number"),
        (HEAD + "2.5,nan,2\n", "line 3, column 'rv': 'nan' is not a finite"),
        (HEAD + "inf,1,2\n", "line 3, column 'time': 'inf' is not a finite"),
        (HEAD + "#N/A,1,2\n", "line 3, column 'time': '#N/A'"),
        (HEAD + "2.5,1_0,2\n", "line 3, column 'rv': '1_0'"),
        (HEAD + "2.5,1,0\n", "line 3, column 'err': rv_error must be above zero"),
        (HEAD + "2.5,1,\n", "line 3, column 'err': the cell is blank"),
        (HEAD + ",1,2\n", "line 3, column 'time': the cell is blank"),
        (HEAD + "2.5,1,2,5\n3.5,1,2\n", "line 3: 4 cells separated by commas"),
        (HEAD + '2.5,"1,234",2\n', "line 3, column 'rv': '1,234' has, or may have, a separator of thousands"),
        (HEAD + '2.5,"1,2\n3.5,1,2\n4.5,1,2\n', "line 3: a quotation mark is never closed"),
        ("time;rv;err\n1,5;1.234;2,5\n", "line 2, column 'rv': .*may separate thousands"),
        ("time rv err\n1.5 1 2\n2.5 2\n3.5 1 2\n", "line 3: 2 cells separated by spaces"),
        ("time,rv,err\nx,y,z\n1.5,1,2\n", "line 2, column 'time': 'x'"),
        ("x 1 2\n2.5 1 2\n3.5 1 2\n", "line 1, column '1': 'x'"),
        ("1.5 x\n2.5 1 2\n3.5 1 2\n", "line 1: 2 cells"),
        ("1.5 1\n2.5 1\n", "no column for 'rv_error'"),
        ("time,rv\n1.5,1\n", "no column for 'rv_error' among time, rv.*--column rv_error=NAME"),
        ("# when flux rv\n1.5 1 2\n", "no column for 'time'"),
        ("time,rv,RV,err\n1.5,1,1,2\n", "'rv' is ambiguous.*--column rv=2"),
        ("time,rv (kg),err\n1.5,1,2\n", "its unit 'kg' does not convert to m/s"),
        ("time,rv,err\n1.5,1,0.01\n", "suggests km/s.*--unit rv=km/s"),
        ("time,rv,err\n1.5,,2\n", "no rows are left"),
        ("date,rv,err\n01/02/2024,1,2\n", "line 2, column 'date': '01/02/2024' is not an ISO date"),
        ("star,time,rv,err\nHD 1,1.5,1,2\nHD 2,2.5,1,2\nhd1,3.5,1,2\n", r"holds 2 stars \(.*HD 2"),
        ("time,rv,err\n", "no rows of data"),
        ("# only a remark\n", "no rows of data"),
        ("", "no rows of data"),
        (b"time,rv,err,tel\n1.5,1,2,\xe9\n", "line 2: this is not UTF-8"),
        (b"PK\x03\x04", "Save the table as CSV"),
        (b"\x1f\x8b\x08", "a.txt cannot be read"),
    ],
)
def test_bad_files_say_where_and_why(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"tme": "time"}}, "Did you mean 'time'"),
        ({"units": {"rvv": "m/s"}}, "Did you mean 'rv'"),
        ({"columns": {"rv_error": "errr"}}, "a.txt: Unknown column 'errr'. Did you mean 'err'"),
        ({"columns": {"rv": "9"}}, "from 1 to 3"),
        ({"columns": {"rv": "err", "rv_error": "err"}}, "would be both"),
        ({"units": {"rv": "kg"}}, "not a unit that converts to m/s"),
        ({"units": {"rv": "km/s"}}, "declares 'rv' in m/s, against --unit rv=km/s"),
    ],
)
def test_bad_options(read, options, message):
    with pytest.raises(InputError, match=message):
        read("time,rv (m/s),err\n1.5,10,2\n", **options)


def test_missing_and_repeated_files(tmp_path, roles):
    with pytest.raises(InputError, match=r"x\.csv: no such file"):
        read_data([tmp_path / "x.csv"], roles)
    with pytest.raises(InputError, match="given twice"):
        read_data([tmp_path / "x.csv", f"{tmp_path}/./x.csv"], roles)


def test_the_row_limit(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    assert len(read(HEAD + "2,1,2\n")) == 2
    for count in (2, 2000):
        with pytest.raises(InputError, match=r"rows or more in a.txt.*the limit is 2"):
            read(HEAD + "2,1,2\n" * count)


def test_rows_left_out_are_counted_and_named(read):
    data = read(HEAD + "2.5,,\n#3.5,1,2\nx,--,0\n4.5,20,3\n")
    assert data.columns["rv"].tolist() == [10, 20]
    assert "a.txt: 2 rows left out, where 'rv' is blank (lines 3, 5)." in data.notes
    assert "a.txt: rows marked as comments are left out (line 4)." in data.notes


def test_missing_values_can_be_kept(read):
    roles = [Role("distance", unit="pc", measured=True, blank="keep"), Role("age", required=False)]
    data = read("distance_kpc,e_distance\n1.5,0.1\nNA,-99\n2,\n", roles=roles)
    assert list(data.columns) == ["distance", "distance_error"]
    np.testing.assert_allclose(data.columns["distance"], [1500, np.nan, 2000])
    np.testing.assert_allclose(data.columns["distance_error"], [100, np.nan, np.nan])


@pytest.mark.parametrize("last", ["3,-99.0", "3,NA"])
def test_a_catalogue_number_for_missing(read, last):
    roles = [Role("mag", measured=True, blank="keep", missing=(-99,))]
    data = read(f"mag,sig_mag\n-99.000,-99\n2,0.5\n{last}\n", roles=roles)
    np.testing.assert_equal(data.columns, {"mag": [np.nan, 2, 3], "mag_error": [np.nan, 0.5, np.nan]})


def test_a_unit_option_applies_to_files_that_declare_none(read):
    data = read("time,rv,err\n1.5,1,0.01\n", "time,rv [m/s],err\n2.5,7,2\n", units={"rv": "km/s"})
    assert data.columns["rv"].tolist() == [1000, 7]
    assert data.columns["rv_error"].tolist() == [10, 2]


def test_an_assumed_or_doubtful_unit_gets_a_note(read):
    assert "No unit is declared for 'rv' in a.txt: m/s is assumed." in read(HEAD).notes
    data = read("time,rv,err\n2.5,1,0.01\n", HEAD, units={"rv": "km/s"})
    assert any("b.txt are 200 times those in a.txt" in note for note in data.notes)


def test_small_errors_stop_only_where_no_unit_is_stated(read):
    assert read("time,rv,err\n1.5,1,0.1\n", units={"rv": "m/s"}).columns["rv_error"].tolist() == [0.1]
    assert read("time,rv_ms,err\n1.5,1,0.1\n").columns["rv_error"].tolist() == [0.1]
    with pytest.raises(InputError, match=r"b\.txt declares no unit"):
        read(HEAD + "2.5,1,2\n", "time,rv,err\n1.5,1,0.1\n")


def test_columns_by_name_and_position(read):
    assert read("when,rv,mine,err\n1.5,1,5,2\n", columns={"time": "When", "rv": "mine"}).columns["rv"] == 5
    assert read("1.5 1 2 A\n", columns={"instrument": "4"}).columns["instrument"].tolist() == ["A"]
    assert read("2 1.5 7\n", columns={"time": "2", "rv": "3"}).columns["rv_error"] == 2
    with pytest.raises(InputError, match="Give the position of time, rv_error too"):
        read("1.5 9 9 1 2\n", columns={"rv": "4"})


def test_one_column_of_candidates(read, roles):
    expected = [roles[0], Role("rv_error", unit="m/s", required=False, positive=True)]
    for text in ("time\n1.5\n2.5\n", "1.5\n2.5\n", "# time\n1.5\n2.5"):
        assert {k: v.tolist() for k, v in read(text, roles=expected).columns.items()} == {"time": [1.5, 2.5]}
    assert read("time,e_RV (km/s)\n1.5,0.002\n", roles=expected).columns["rv_error"].tolist() == [2]
    with pytest.raises(InputError, match="decimal point"):
        read("time\n1,5\n2,5\n", roles=expected)


def test_each_file_has_its_own_label(tmp_path, roles):
    paths = [tmp_path / name for name in ("x/rv.csv", "y/rv.csv", "harps.csv", "harps.txt", "pfs.csv")]
    for index, path in enumerate(paths):
        path.parent.mkdir(exist_ok=True)
        path.write_text(HEAD.replace("1.5", str(index)))
    labels = read_data(paths, roles).columns["instrument"].tolist()
    assert labels == [str(paths[0]), str(paths[1]), "harps.csv", "harps.txt", "pfs"]


def test_labels_are_text(read):
    rows = ["Élodie", "E\u0301lodie", "=1+1", "a\\n", "nan", "élodie"]
    data = read("time,rv,err,tel\n" + "".join(f"{i},1,2,{label}\n" for i, label in enumerate(rows)))
    assert data.columns["instrument"].tolist() == ["Élodie", "Élodie", *rows[2:]]
    assert any("'Élodie', 'élodie' are kept apart" in note for note in data.notes)


def test_tables_in_memory(roles, tmp_path):
    table = QTable({"time": Time([55000.0], format="mjd"), "rv": [1.5] * u.km / u.s, "err": [2] * u.m / u.s})
    table.write(tmp_path / "saved.ecsv")
    table["err"] *= 2  # or the saved row would be a duplicate
    frame = pd.DataFrame({"date": pd.to_datetime(["2009-06-19"]), "vel": [3], "err": [2.0], "tel": [1]})
    mapping = {"jd": [2455002.5, 2455003.5], "rv": [4, None], "err": [2, 2]}
    data = read_data([table, frame, mapping, tmp_path / "saved.ecsv"], roles)
    assert data.columns["time"].tolist() == [2455000.5, 2455001.5, 2455002.5, 2455000.5]
    assert data.columns["rv"].tolist() == [1500, 3, 4, 1500]
    assert data.columns["instrument"].tolist() == ["table1", "1", "table3", "saved"]
    assert frame["vel"].tolist() == [3]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame({"t": [1, 2], "rv": [1, np.nan], "err": [1, 1]}), "table1, row 2, column 'rv'"),
        ({"t": [1, 2], "rv": [1], "err": [1, 1]}, r"column 'rv': its shape is \(1,\)"),
        (np.ones((3, 3)), "type ndarray"),
    ],
)
def test_bad_tables_in_memory(roles, table, message):
    with pytest.raises(InputError, match=message):
        read_data([table], roles)
