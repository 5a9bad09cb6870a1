"""Files as people and spreadsheets save them give the clean file's result, for every model."""

import csv
import io
import re

import numpy as np
import pytest

from astroinfer.api import setup
from astroinfer.api.batch_items import BatchReader
from astroinfer.errors import InputError
from astroinfer.tables.roles import Role

CLEAN = {
    "rv": "time,rv,rv_error,instrument|2456001.51,1203.25,1.5,ÉLODIE 2|2456012.6,-3.12,1.4,=1+1",
    "extinction": "name,parallax,parallax_error,ebv,ebv_error|a,-0.25,0.5,0.12,0.02|b,2.5,0.1,0.3,0.04",
    "halo": "name,l,b,distance (pc)|a,321.7,47.3,12250.5|b,60.5,-55.9,9800.5",
    "isochrone": "name,teff,teff_error,feh,feh_error|HD 1,5772.5,80,-0.1,0.05|Ré 2,4890.5,90,0.2,0.05",
    "cluster": "id,gaia_g,gaia_g_error,gaia_bp,gaia_bp_error|007,9.5,0.01,9.9,0.01|008,11.2,0.01,11.8,0.02",
    "groups": "group,x|été 1,-1250.5|b,3.25",
    "polynomial": "x,y,y_error|-2.5,1500.25,0.3|1.5,2.75,0.3",
}


def to_csv(rows, delimiter=",", **more):
    csv.writer(text := io.StringIO(), delimiter=delimiter, **more).writerows(rows)
    return text.getvalue()


def map_numbers(rows, change):
    return [[change(cell) if re.fullmatch(r"-?\d+\.\d+", cell) else cell for cell in row] for row in rows]


def group_thousands(cell, marks):
    return f"{float(cell):,}".translate(str.maketrans(",.", marks))


SAVE_STYLES = {
    "byte-order mark and quotes": lambda rows: "\ufeff" + to_csv(rows, quoting=csv.QUOTE_ALL),
    "old line ends": lambda rows: to_csv(rows, lineterminator="\r"),
    "decimal commas": lambda rows: to_csv(map_numbers(rows, lambda x: x.replace(".", ",")), ";"),
    "thousands commas": lambda rows: to_csv(map_numbers(rows, lambda x: group_thousands(x, ",."))),
    "thousands points": lambda rows: to_csv(map_numbers(rows, lambda x: group_thousands(x, ".,")), ";"),
    "thousands spaces": lambda rows: to_csv(map_numbers(rows, lambda x: group_thousands(x, "\xa0,")), "\t"),
    "full-width digits": lambda rows: to_csv(
        map_numbers(rows, lambda x: "".join(chr(ord(c) + 0xFEE0) for c in x))
    ),
    "capitals and spaces": lambda rows: to_csv([[f" {name.upper()} " for name in rows[0]], *rows[1:]]),
    "title and blank rows": lambda rows: to_csv([["My stars"], [], rows[0], rows[1], [""] * 3, rows[2]]),
    "totals": lambda rows: to_csv(
        [*rows, *([word, *["9.5"] * (len(rows[0]) - 1)] for word in ("Total", "Mean"))]
    ),
    "pasted labels": lambda rows: (
        to_csv(rows[:1]) + to_csv(rows[1:]).replace(" ", "\xa0").replace("é", "e\u0301")
    ),
}


@pytest.mark.parametrize("name", CLEAN)
def test_every_style_gives_the_clean_result(read, models, name):
    if name not in models:
        pytest.skip(f"{name} is not installed")
    rows, roles = [line.split(",") for line in CLEAN[name].split("|")], models[name].roles
    clean = read(to_csv(rows), roles=roles)
    assert len(clean) == 2 and len(clean.columns) >= len(rows[0]) - 1
    for style, save in SAVE_STYLES.items():
        np.testing.assert_equal(read(save(rows), roles=roles).columns, clean.columns, err_msg=style)


@pytest.mark.parametrize(
    "dates",
    [
        "2 Jan 2024 22:15|14 Jan 2024",
        "January 2, 2024 10:15 PM|January 14, 2024 12:00 AM",
        "2024-Jan-02 22:15:00.000|2024-Jan-14 00:00",
        "02-JAN-2024 23:15+01:00|14-JAN-2024",
        "02.01.2024 22:15|14.01.2024 0:00",
        "02/01/2024 22:15|14/01/2024",
        "1/2/2024 10:15:00 PM|1/14/2024",
        "2024/1/2 22:15|2024-01-14",
    ],
)
def test_dates_that_can_be_read_one_way(read, dates):
    data = read(to_csv([["date", "rv", "err"], *([item, 1.5, 2] for item in dates.split("|"))]))
    assert data.columns["time"] == pytest.approx([2460311.5 + 22.25 / 24, 2460323.5], abs=1e-8)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("01/01/2024|03/02/2024", "line 3.*could be either way"),
        ("13/01/2024|01/14/2024", "line 3.*written as the others"),
        ("13/01/24|14/01/24", "line 2.*four digits"),
        ("2024 Jan 2.5|2024 Jan 3.5", "line 2.*is not a date"),
        ("1,234.5|12,34", "separator of thousands"),
        ("1,234|2,345", "separator of thousands"),
        ("1 234|2,345|3.5", "separator of thousands"),
        ("12 34 567|1.5", "is not a number"),
    ],
)
def test_what_is_ambiguous_is_refused(read, cells, message):
    with pytest.raises(InputError, match=message):
        read(to_csv([["date", "rv", "err"], *([item, 1.5, 2] for item in cells.split("|"))]))


def test_totals_are_noted_and_a_group_of_that_name_is_kept(read):
    roles = (Role("group", kind="label"), Role("x"))
    assert (
        "totals below the table are left out (line 4)"
        in read("group,x\na,1\nb,2\nSum,3", roles=roles).notes[0]
    )
    data = read("group,x\nTotal,1\ntotal,2\nTotal,3\n", roles=roles)
    assert len(data) == 3 and "'Total', 'total' are kept apart" in data.notes[0]


def test_batch_by_keeps_a_star_in_one_piece(tmp_path, models):
    def items(text):
        (path := tmp_path / "all.csv").write_text(f"Star ;x\n{text}", encoding="utf-8-sig")
        source = BatchReader(
            models["groups"], [path], setup.load_settings(None, columns={"group": "star"}), "star"
        )
        return {
            item.name: item.data.columns["x"].tolist() for item in source.iterate_items(lambda name: False)
        }

    assert items("HD 1;1,5\n007;2,5\nHD\xa01;3,5\nTotal;7,5") == {"HD 1": [1.5, 3.5], "007": [2.5]}
    with pytest.raises(InputError, match="'HD 1' and 'hd1' differ only in case or spaces"):
        items("HD 1;1,5\nhd1;2,5")


def test_a_space_between_thousands_makes_no_new_column(read):
    data = read("50\xa0002,5\t52,9\t4,1\n50\xa0003,5\t45,8\t4,8\n")
    assert data.columns["time"].tolist() == [50002.5, 50003.5]
