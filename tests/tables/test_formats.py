"""Files that other programs write: astropy, LaTeX, Excel and compressors."""

import bz2
import io
import lzma
from datetime import datetime

import numpy as np
import openpyxl
import pyarrow.feather
import pytest
from astropy import units as u
from astropy.coordinates import SkyCoord
from astropy.table import MaskedColumn, Table
from astropy.time import Time

from astroinfer.errors import InputError
from astroinfer.tables.load import load_table
from astroinfer.tables.partition import group_rows, read_chunks
from astroinfer.tables.positions import POSITION
from astroinfer.tables.read import read_data

CSV = b"bjd,rv (km/s),err\n2455000.25,-1.5,0.003\n2455001.75,0.25,0.004\n"
TABULAR = r"""\begin{table}
\caption{Velocities} % of one star
\begin{tabular}{c r@{ }c}
\hline\hline
BJD & RV & $\sigma_{\rm RV}$ \\
 & $\mathrm{km\,s^{-1}}$ & (m\,s$^{-1}$) \\ \hline
2455000.25 & $-$1.5 & 3 \\
2455001.00 & \ldots & \ldots \\
2455001.75 & \phantom{0}0.25 & 4 \\[2pt]
\hline
\end{tabular}
\end{table}
"""
DELUXETABLE = r"""\begin{deluxetable*}{lc}
\tablecaption{Radial velocities\label{tab:rv}}
\tablehead{\colhead{BJD$_{\rm TDB}$} & \colhead{RV\tablenotemark{a}} \\
\colhead{} & \colhead{(\kms)}}
\startdata
2455000.25 & $-1.5 \pm 0.003$ \\
2455001.00 & \nodata \\
2455001.75 & $0.25\pm0.004$
\enddata
\end{deluxetable*}
"""


def assert_clean(data):
    np.testing.assert_allclose(data.columns["time"], [2455000.25, 2455001.75], rtol=0, atol=1e-8)
    np.testing.assert_allclose([data.columns["rv"], data.columns["rv_error"]], [[-1500, 250], [3, 4]])


def write_workbook(**worksheets):
    workbook = openpyxl.Workbook(write_only=True)
    for title, rows in worksheets.items():
        worksheet = workbook.create_sheet(title)
        for row in rows:
            worksheet.append(row)
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content", [TABULAR, DELUXETABLE, bz2.compress(CSV), lzma.compress(CSV)], ids=range(4)
)
def test_text_formats(read_rv, content):
    assert_clean(read_rv(content))


@pytest.mark.parametrize("name", ["latex", "aastex"])
def test_latex_that_astropy_writes(read_rv, name):
    table = Table(
        {"bjd": [2455000.25, 2455001.75], "rv": [-1.5, 0.25] * u.km / u.s, "rv_err": [3, 4] * u.m / u.s}
    )
    table.write(text := io.StringIO(), format=f"ascii.{name}")
    assert_clean(read_rv(text.getvalue()))


def test_a_latex_cell_is_located(read_rv):
    with pytest.raises(InputError, match="line 9, column 'RV'"):
        read_rv(TABULAR.replace("0.25 &", "0.2x &").replace("2455000.2x", "2455000.25"))


def test_workbooks(read_rv):
    rows = [["My star"], [], ["Date", "RV (km/s)", "err"]]
    rows += [[datetime(2009, 6, 17, 18), -1.5, 0.003], [datetime(2009, 6, 19, 6), "0.25", 0.004]]
    assert_clean(read_rv(write_workbook(Notes=[["Observed in June"]], Data=rows)))
    with pytest.raises(InputError, match="2 worksheets"):
        read_rv(write_workbook(First=rows, Second=rows))


def test_feather(read_rv):
    columns = {"bjd": [2455000.25, 2455001.75], "rv": [-1500, 250], "err": [3, 4]}
    pyarrow.feather.write_feather(pyarrow.table(columns), buffer := io.BytesIO())
    assert_clean(read_rv(buffer.getvalue()))


@pytest.mark.parametrize(("content", "name"), [(b'[{"bjd": 1}]', "JSON"), (b"\x89HDF\r\n", "HDF5")])
def test_an_unsupported_format_is_named(read_rv, content, name):
    with pytest.raises(InputError, match=f"is (an )?{name}"):
        read_rv(content)


@pytest.mark.parametrize("suffix", ["ecsv", "fits", "parquet"])
def test_astropy_masks_times_and_units(tmp_path, roles, suffix):
    velocities = MaskedColumn([-1.5, 999, 0.25], mask=[False, True, False], unit="km/s")
    velocities.info.serialize_method[suffix] = "data_mask"
    times = Time([54999.75, 55000.5, 55001.25], format="mjd")
    Table({"time": times, "rv": velocities, "err": [3, 1, 4] * u.m / u.s}).write(
        path := tmp_path / f"t.{suffix}"
    )
    assert_clean(read_data([path], roles))
    assert_clean(read_data(list(read_chunks(path, "t", lambda name: True, 10)), roles))


def test_a_damaged_parquet_page_stops(tmp_path, roles):
    Table({"time": np.arange(99.0), "rv": np.arange(99.0), "err": np.ones(99)}).write(
        path := tmp_path / "t.parquet"
    )
    path.write_bytes(b"PAR1" + b"\xff" * 60 + path.read_bytes()[64:])
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        read_data([path], roles)


@pytest.mark.parametrize(
    "text",
    [
        "ra,dec\n13:46:26.8,-00:44:31\n",
        "ra dec\n13:46:26.8 -00:44:31\n",
        "RA (h:m:s),Dec (d:m:s)\n13 46 26.8,−00 44 31\n",
        "ra,dec\n13h46m26.8s,-0d44m31s\n",
        "ra (deg),dec\n206:36:42,-00:44:31\n",
    ],
)
def test_sexagesimal_positions(read, text):
    columns = read(text, roles=POSITION).columns
    assert (columns["ra"][0], columns["dec"][0]) == pytest.approx((206.611667, -0.741944), abs=1e-6)


def test_an_invalid_angle_is_located(read):
    with pytest.raises(InputError, match="line 3, column 'ra'"):
        read("ra,dec\n13:46:26,1\n25:46:26,1\n", roles=POSITION)


def test_a_skycoord_column(tmp_path):
    Table({"position": SkyCoord([0], [0], unit="deg", frame="galactic")}).write(path := tmp_path / "t.ecsv")
    columns = read_data([path], POSITION).columns
    assert (columns["ra"][0], columns["dec"][0]) == pytest.approx((266.405, -28.936), abs=1e-3)


def test_a_label_may_start_with_a_number_sign(tmp_path):
    (path := tmp_path / "t.csv").write_text("# 1 is heads\nstar,heads\na,0\n#1,0\n#1,1\n# b,0\nb,1\n")
    groups = group_rows(load_table(path, "t", {"star", "heads"}.__contains__), "star")
    assert {label: len(table) for label, table in groups} == {"a": 1, "#1": 2, "b": 1}
