"""Files combine only when their times are on one axis."""

import pytest

from astroinfer.errors import InputError


def table(name, *times):
    return f"{name},rv,err\n" + "".join(f"{time},{len(name)},2\n" for time in times)


@pytest.mark.parametrize(
    ("text", "system", "offset"),
    [
        (table("BJD_TDB", 2455000.5), "BJD", 0),
        (table("time", 2455000.5), "", 0),
        (table("mjd", 55000), "MJD", 2400000.5),
        (table("mjd", 2455000.5), "JD", None),
        (table("mjd", 5000), "", None),
        (table("rjd", 55000), "BJD", 2400000),
        (table("Time [MJD-40000]", 19000), "JD", 2440000.5),
        (table("MJD-50000", 8850), "JD", 2450000.5),
        (table("mjd - 50000", 8850), "JD", 2450000.5),
        (table("HJD (2450000+)", 5000), "HJD", 2450000),
        (table("BJD (-2400000)", 55000), "BJD", 2400000),
        ("# time is MJD - 50000\n" + table("time", 8850), "", 2450000.5),
        ("# times are BTJD\n" + table("time", 1850), "", 2457000),
        ("# add 2450000 to the times\n" + table("time", 5000), "", 2450000),
        (table("date", 20090618), "JD", 0),
        (table("HJD - 2450000", 5000), "HJD", 2450000),
        (table("bjd_2457000", 1500), "BJD", 2457000),
        (table("Time (BJD-2454833)", 1500), "BJD", 2454833),
        (table("Time [MJD]", 55000), "MJD", 2400000.5),
        ("# Times are BJD_TDB - 2,450,000\n" + table("bjd", 5000), "BJD", 2450000),
        (table("bjd", 55000), "BJD", None),
        (table("date", "2009-06-18"), "JD", 0),
    ],
)
def test_what_a_file_declares(read, text, system, offset):
    data = read(text)
    assert (data.time_system, data.time_offset) == (system, offset)


def test_a_shared_offset_keeps_the_numbers(read):
    data = read(table("JD-2400000", 50000), table("BJD-2400000", 59000))
    assert (data.columns["time"].tolist(), data.time_offset) == ([50000, 59000], 2400000)
    assert any("BJD and JD are combined" in note for note in data.notes)


def test_differing_offsets_become_julian_dates(read):
    data = read(
        table("mjd", 55000), table("rjd", 55002), table("jd", 2455003), table("t", 5004), time_offset=2450000
    )
    assert data.columns["time"].tolist() == [2455000.5, 2455002, 2455003, 2455004]
    assert data.time_offset == 0
    assert any("converted to full Julian dates" in note for note in data.notes)


@pytest.mark.parametrize("later", [(7000, 9000), (9300, 9400)])
def test_near_undeclared_times_combine_with_a_note(read, later):
    data = read(table("jd", 7400, 7500), table("jd", *later))
    assert (data.columns["time"].tolist(), data.time_offset) == ([7400, 7500, *later], None)
    assert any("taken to share one" in note for note in data.notes)


@pytest.mark.parametrize(
    ("first", "second", "given"),
    [
        (table("t", 50002), table("t", 2450002), None),
        (table("t", 55002), table("mjd", 55002), None),
        (table("t", 55002), table("t", 5002), None),
        (table("t", 15002), table("t", 5002), None),
        (table("t", 2400), table("t", 7233), None),
        (table("t", 55002), table("t", 5002), 2400000),
        (table("t", 55002), table("t", 2455002), 2450000),
    ],
)
def test_undeclared_differences_stop(read, first, second, given):
    with pytest.raises(InputError, match="time_offset"):
        read(first, second, time_offset=given)


def test_the_user_can_vouch_for_a_long_gap(read):
    data = read(table("t", 1000), table("t", 9000), time_offset=0)
    assert (data.columns["time"].tolist(), data.time_offset) == ([1000, 9000], None)


def test_two_offsets_in_one_file_stop(read):
    with pytest.raises(InputError, match="line 3, column 'jd'"):
        read(table("jd", 2455000, 55001, 2455002))


def test_doubtful_dates_get_a_note(read):
    assert any("no time of day" in note for note in read(table("date", "2024-01-02")).notes)
    assert any("2415018.5" in note for note in read(table("date", 45293.5)).notes)
    assert read(table("date", 45293.5), time_offset=2415018.5).time_offset + 45293.5 == 2460312


def test_duplicate_epochs_are_reported(read):
    data = read(table("jd", 2455000.5, 2455001.5, 2455009), table("mjd", 55000.00001, 55001, 55005))
    assert len(data) == 6
    assert any("a.txt and b.txt share 2 epochs, the first at 2455000.50000" in note for note in data.notes)
