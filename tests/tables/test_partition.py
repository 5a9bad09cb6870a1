import gzip

import numpy as np
import pytest
from astropy.table import Table

from astroinfer.errors import InputError
from astroinfer.tables import partition
from astroinfer.tables.read import read_data
from astroinfer.tables.roles import Role
from astroinfer.tables.write import write_blocks

ROLES = (Role("x", unit="m"), Role("name", kind="label"))
X, NAMES = np.arange(12_000) / 8, np.array([f"{i:05}" for i in range(12_000)])


def read(path, size=5000):
    return [
        read_data([table], ROLES).columns
        for table in partition.read_chunks(path, path.name, {"x", "name"}.__contains__, size)
    ]


@pytest.mark.parametrize("ending", ["parquet", "fits", "ecsv", "csv", "vot"])
def test_blocks_written_are_read_back_in_chunks(ending, tmp_path):
    blocks = ({"x": X[rows], "name": NAMES[rows]} for rows in (slice(7000), slice(7000, None)))
    write_blocks(blocks, path := tmp_path / f"t.{ending}", {"x": "km"}, None)
    assert ending == "csv" or Table.read(path)["x"].unit == "km"
    actual, scale = read(path), 1 if ending == "csv" else 1000
    assert [len(item["x"]) for item in actual] == [5000, 5000, 2000]
    assert np.array_equal(np.concatenate([item["x"] for item in actual]), scale * X)
    assert np.array_equal(np.concatenate([item["name"] for item in actual]), NAMES)


def test_astropys_parquet_keeps_its_units_and_blanks(tmp_path):
    Table({"x": np.ma.array([1, 2], mask=[0, 0]), "name": ["a", "b"]}, units={"x": "km"}).write(
        tmp_path / "t.parquet"
    )
    assert list(read_data([tmp_path / "t.parquet"], ROLES).columns["x"]) == [1000, 2000]


def test_a_streamed_file_keeps_its_line_numbers_and_quoted_breaks(tmp_path):
    lines = [f"{x},{name}\r\n" for x, name in zip(X, NAMES, strict=True)]
    lines[4999] = '1,"two\r\nlines"\r\n'
    (path := tmp_path / "t.csv.gz").write_bytes(
        gzip.compress(("A title\r\nx,name\r\n" + "".join(lines)).encode())
    )
    assert sum(len(item["x"]) for item in read(path)) == 12_000
    lines[11_000] = "oops,a\r\n"
    path.write_bytes(gzip.compress(("A title\r\nx,name\r\n" + "".join(lines)).encode()))
    with pytest.raises(InputError, match="line 11004"):
        read(path)
