import csv
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table

from astroinfer.errors import InputError
from astroinfer.tables.write import check_table_suffix, write_table

FORMATS = {"csv": "ascii.csv", "TSV": "ascii.tab", "ecsv": "ascii.ecsv", "fits": "fits", "vot": "votable"}


@pytest.mark.parametrize("suffix", FORMATS)
def test_values_round_trip(tmp_path, suffix):
    columns = {"k[HET/HRS]": np.array([2455000.123456789, -1 / 3]), "flag": np.array(["ok", "a, b"])}
    units = {"k[HET/HRS]": "m/s", "flag": ""}
    write_table(columns, tmp_path / "partial", units, format_from=Path(f"out.{suffix}"))
    options = {"use_names_over_ids": True} if suffix == "vot" else {}
    table = Table.read(tmp_path / "partial", format=FORMATS[suffix], **options)
    assert {name: list(table[name]) for name in table.colnames} == {k: v.tolist() for k, v in columns.items()}
    assert table["k[HET/HRS]"].unit == (None if suffix in ("csv", "TSV") else "m/s")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", FORMATS)
def test_any_label_and_unit_can_be_written(tmp_path, suffix):
    columns = {"offset[Élodie]": np.ones(1), "msini[0]": np.ones(1), "instrument": np.array(["Élodie"])}
    write_table(columns, tmp_path / f"out.{suffix}", {"msini[0]": "earthMass"})
    if suffix in ("ecsv", "fits"):
        assert b"earthMass" in (tmp_path / f"out.{suffix}").read_bytes()
    assert (b"\\xc9lodie" if suffix == "fits" else "Élodie".encode()) in (
        tmp_path / f"out.{suffix}"
    ).read_bytes()


def test_spreadsheet_formulas_are_escaped(tmp_path):
    write_table({"=a": np.array(["=1+1", "@x", "ok"]), "x": np.array([-1.0, 2, 3])}, tmp_path / "out.csv")
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert rows == [["'=a", "x"], ["'=1+1", "-1.0"], ["'@x", "2.0"], ["ok", "3.0"]]


def test_unknown_suffix_is_rejected():
    with pytest.raises(InputError, match=r"out\.xlsx.*\.csv"):
        check_table_suffix(Path("out.xlsx"))
