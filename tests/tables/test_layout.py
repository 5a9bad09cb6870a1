"""Every layout of one small table gives the same values."""

import gzip
from pathlib import Path

import numpy as np
import pytest
from astropy.table import MaskedColumn, Table

from astroinfer.errors import InputError
from astroinfer.tables.read import read_data

ROOT = Path(__file__).parents[2]
CSV = "time,rv,rv_error,inst\n2455000.25,-1500,2.5,01\n2455001.75,250,4,1\n"
KMS = "2455000.25 -1.5 0.0025 01\n2455001.75 0.25 0.004 1\n"
RULE = "-" * 80
CDS = f"""Title: Velocities
{"=" * 80}
Byte-by-byte Description of file: table1.txt
{RULE}
   Bytes Format Units   Label  Explanations
{RULE}
   1- 10 F10.2  d       BJD    Barycentric Julian Date
  12- 16 F5.2   km/s    RVel   ? Radial velocity
  18- 23 F6.4   km/s  e_RVel   Uncertainty in RVel
  25- 26 I2     ---     Inst   Instrument
  28- 30 F3.1   ---     S      ? Activity
{RULE}
2455000.25 -1.50 0.0025 01 bad
2455001.00              01
2455001.75  0.25 0.0040  1
"""
IPAC = """\\STAR_ID = "Vega"
|        JD | Radial_Velocity | Radial_Velocity_Uncertainty | inst |
|    double |          double |                      double |  int |
|      days |          km / s |                         m/s |      |
|      null |            null |                        null | null |
 2455000.25              -1.5                           2.5     01
 2455001.00              null                          null     01
 2455001.75              0.25                           4.0      1
"""
VIZIER = """#Title: Velocities
#---Details of Columns:
    BJD (d)     (F10.2) Barycentric Julian date [ucd=time.epoch]
    RV (km/s)   (F5.2)  Radial velocity
    e_RV (km/s) (F6.4)  Its error
    Inst        (I2)    [1,2] Instrument (1: A, 2: B)
---------- ----- ------ --
           RV    e_RV   In
BJD (d)    (km/s (km/s) st
---------- ----- ------ --
2455000.25 -1.50 0.0025 01
2455001.00              01
2455001.75  0.25 0.0040  1"""
ECSV = """# %ECSV 1.0
# ---
# datatype:
# - {name: time, unit: d, datatype: float64}
# - {name: rv, unit: km / s, datatype: float64}
# - {name: rv_error, unit: km / s, datatype: float64}
# - {name: inst, datatype: string}
time rv rv_error inst
"""
LAYOUTS = {
    "csv": CSV,
    "tsv": CSV.replace(",", "\t"),
    "spaces": CSV.replace(",", "   "),
    "bars": CSV.replace(",", "|"),
    "decimal commas": CSV.replace(",", ";").replace(".", ","),
    "decimal commas and spaces": CSV.replace(",", " ").replace(".", ","),
    "mark and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "case and spaces": CSV.upper().replace(",", " , "),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CSV.splitlines()),
    "title": "RV of HD 1234, 2024\n\nExported,2024-01-01,,\n" + CSV,
    "blank rows": CSV.replace("\n", "\n\n,,,\n  \n"),
    "trailing separators": CSV.replace("1\n", "1,\n"),
    "typographic minus": CSV.replace("-", "−"),
    "Fortran": CSV.replace("-1500", "-1.5D+03"),
    "unused columns": 'note,time,rv,rv_error,inst,note\n"a,\nb",2455000.25,-1500,2.5,01,nan\n'
    "é,2455001.75,250,4,1,\n",
    "gzip": gzip.compress(CSV.encode()),
    "commented header": "# RV data\n# time\trv\trv_error\tinst\n# reduced twice\n"
    + CSV.split("\n", 1)[1].replace(",", "  "),
    "remarks": "time rv err inst\n2455000.25 -1500 2.5 01 # cloudy night\n2455001.75 250 4 1\n",
    "units in names": "BJD (d)  RV (km/s)  e_RV [km s-1]  Tel\n" + KMS,
    "unit suffixes": "bjd_tdb rv_kms rv_err_kms tel\n" + KMS,
    "unit keyword": "# value_units = KM/S\ntime rv err tel\n" + KMS,
    "unit row": "time rv err tel\n(d) (km/s) (km/s) -\n" + KMS,
    "commented unit row": "# time rv err tel\n# d km/s km/s -\n" + KMS,
    "rdb": CSV.replace("inst\n", "inst\n----,--,---,--\n").replace(",", "\t"),
    "typed rdb": CSV.replace("inst\n", "inst\nN,N,10N,S\n").replace(",", "\t"),
    "ISO dates": "date,rv,err,tel\n2009-06-17T18:00:00Z,-1500,2.5,01\n2009-06-19 08:00+02:00,250,4,1\n",
    "spaced dates": "date rv err tel\n2009-06-17 18:00:00 -1500 2.5 01\n2009-06-19 06:00:00 250 4 1\n",
    "ecsv": ECSV + KMS,
    "ipac": IPAC,
    "cds": CDS,
    "vizier": VIZIER,
    "vizier tsv": "#Column\tBJD\t(F10.2)\tDate\n\nBJD\tRV\te_RV\tInst\nd\tkm/s\tkm/s\t \n---\t--\t--\t--\n"
    + KMS.replace(" ", "\t"),
}


def assert_clean(data):
    np.testing.assert_allclose(data.columns["time"], [2455000.25, 2455001.75], rtol=0, atol=1e-8)
    np.testing.assert_allclose(data.columns["rv"], [-1500, 250])
    np.testing.assert_allclose(data.columns["rv_error"], [2.5, 4])
    assert data.columns["instrument"].tolist() == ["01", "1"]


@pytest.mark.parametrize("name", LAYOUTS)
def test_text_layouts(read, name):
    assert_clean(read(LAYOUTS[name]))


@pytest.mark.parametrize(("name", "line"), [("cds", 15), ("ipac", 8), ("vizier", 13), ("ecsv", 10)])
def test_described_layouts_name_the_line_of_a_bad_cell(read, name, line):
    with pytest.raises(InputError, match=f"line {line}, column .*'0.2x' is not a number"):
        read(LAYOUTS[name].replace(" 0.25", " 0.2x"))


@pytest.mark.parametrize("kind", ["fits", "votable"])
def test_binary_formats(tmp_path, roles, kind):
    rv = MaskedColumn([-1.5, 0, 0.25], mask=[False, True, False], unit="km/s")
    table = Table(
        {
            "BJD": [2455000.25, 2455001, 2455001.75],
            "RV": rv,
            "e_RV": [0.0025, 1, 0.004],
            "tel": ["01", "", "1"],
        }
    )
    table.write(tmp_path / "table", format=kind)
    assert_clean(read_data([tmp_path / "table"], roles))
    (tmp_path / "cut").write_bytes((tmp_path / "table").read_bytes()[:500])
    with pytest.raises(InputError, match="cut cannot be read"):
        read_data([tmp_path / "cut"], roles)


@pytest.mark.parametrize("above", ["", "# instrument = HIRES\n", "Velocities of HD 1234\n\n", "Report\t\t\n"])
def test_a_file_without_a_header_keeps_its_first_row(read, above):
    data = read(above + "54775.819 32.5 2.2\n54776.758\t29.25  2.8\n")
    assert data.columns["time"].tolist() == [54775.819, 54776.758]
    assert "a.txt has no header: its columns are taken as time, rv, rv_error." in data.notes


@pytest.mark.parametrize(
    ("pattern", "count", "first", "last"),
    [
        ("164922*", 401, (2450275.9700771, 10.865898802, 1.14224851131), (2457292.6796628, -4.29948418414)),
        ("51Peg.rv", 256, (50002.665695, -52.9, 4.1), (52189.707882, -46.2)),
        ("*ELODIE.txt", 40, (2450509.5887, 15673, 9), (2452752.4298, 15487)),
        ("*HET.txt", 43, (2453351.0001, -86.7, 10.2), (2454191.69138, -124.3)),
        ("*HJS.txt", 12, (2452116.61921, 46.4, 11.5), (2453861.78041, -35.8)),
        ("*Lick.txt", 15, (2450831.983877, 38, 16), (2452295.022224, 62)),
        ("epic*.csv", 32, (2364.81958, 6.95906630745, 1.59372460842), (2465.71074, 4.87312072291)),
        ("Kepler16.rdb", 140, (57578.42404, -22756.7, 12.6), (59388.44241, -20477.9)),
        ("corot7.txt", 177, (54775.819119, 32.55, 2.2), (55964.7036, 18.71)),
        ("k2-131.txt", 70, (2457782.65615, -6682.78, 3.71), (2457848.81068, 10.63)),
    ],
)
def test_bundled_files(roles, pattern, count, first, last):
    paths = [
        p
        for directory in ("data/rv", "plugins/rv/astroinfer_rv/cases")
        for p in (ROOT / directory).glob(pattern)
    ]
    data = read_data(paths[:1], roles, units={"rv": "km/s"} if pattern == "Kepler16.rdb" else None)
    assert len(data) == count
    np.testing.assert_allclose([data.columns[name][0] for name in ("time", "rv", "rv_error")], first, 1e-14)
    np.testing.assert_allclose([data.columns[name][-1] for name in ("time", "rv")], last, 1e-14)
