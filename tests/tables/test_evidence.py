"""What a file says about its units, instruments and times is used, or stops the run."""

import numpy as np
import pytest

from astroinfer.design.visibility import read_nights
from astroinfer.errors import InputError

RNG = np.random.default_rng(0)
TIME = 2459000 + np.sort(RNG.uniform(0, 400, 45)).round(4)
SIGNAL = (12 * np.sin(2 * np.pi * TIME / 17.3) + RNG.normal(0, 1.5, 45)).round(2)
INTERLEAVED, CONSECUTIVE = np.arange(45) % 3, np.arange(45) // 15
OFFSETS = np.array([0, 50, -40])
ROWS = "2455005.5,-16.5,3\n2455007.9,34.5,3\n2455012.4,-5.5,3\n"


def to_csv(header, *columns, delimiter=","):
    rows = zip(*np.broadcast_arrays(*columns), strict=True)
    return header + "\n" * bool(header) + "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("header", "value_scale", "error_scale"),
    [
        ('bjd,"RV (km/s, helio)",err', 1e3, 1e3),
        ("bjd,RV (in km/s),err", 1e3, 1e3),
        (r"bjd,RV (\kms),err", 1e3, 1e3),
        (r"bjd,RV [km s$^{-1}$],err (m/s)", 1e3, 1),
        ("bjd,RV (barycentric; kilometres per second),err", 1e3, 1e3),
        ("bjd,RV (10^3 m/s),err", 1e3, 1e3),
        ("bjd,RV (helio),err", 1, 1),
        ("# RV in km/s\nbjd,rv,err", 1e3, 1e3),
        ("# Radial velocities and their errors are given in km s^-1\nbjd,rv,err", 1e3, 1e3),
        ("# velocities in km/s, errors in m/s\nbjd,rv,err", 1e3, 1),
        ("# RVs of HD 1234 from HARPS (km/s)\nbjd,rv,err", 1e3, 1e3),
        ("# column 2: RV [km/s]\nbjd,rv,err", 1e3, 1e3),
        ("# Units: days, km/s, km/s\nbjd,rv,err", 1e3, 1e3),
        ("Velocities in km/s\n\nbjd,rv,err", 1e3, 1e3),
        ("bjd,rv,err\n# (days) (km/s) (km/s)", 1e3, 1e3),
        ("bjd,rv,err\n# (days) (km/s) (m/s)", 1e3, 1),
        ("# all in km/s", 1e3, 1e3),
        ("# RVs converted from km/s to m/s\nbjd,rv,err", 1, 1),
        ("# gamma = -16.3 km/s was subtracted; vsini 3 km/s\nbjd,rv,err", 1, 1),
        ("# systemic velocity in km/s: -16\n# exposure time in seconds\nbjd,rv,err", 1, 1),
        ("# FWHM in km/s\nbjd,rv,err,fwhm", 1, 1),
    ],
)
def test_unit_annotations(read_rv, header, value_scale, error_scale):
    columns = read_rv(f"{header}\n{ROWS}").columns
    assert columns["time"][0] == 2455005.5
    assert (columns["rv"][0], columns["rv_error"][0]) == pytest.approx((-16.5 * value_scale, 3 * error_scale))


@pytest.mark.parametrize(
    "header",
    [
        "bjd,RV (km/sek),err",
        "bjd,RV (m/s x 1000),err",
        "# Geschwindigkeit in km/s\nbjd,rv,err",
        "# RV in km/s\nbjd,rv (m/s),err",
        "# Units: d, km/s, m/s\nbjd,rv,err",
    ],
)
def test_an_unresolved_unit_stops_until_the_user_gives_one(read_rv, header):
    with pytest.raises(InputError, match="--unit rv=UNIT"):
        read_rv(f"{header}\n{ROWS}")
    assert read_rv(f"{header}\n{ROWS}", units={"rv": "km/s"}).columns["rv"][0] == -16500


@pytest.mark.parametrize("systemic", [-58, 340])
def test_a_systemic_velocity_suggests_kms(read_rv, systemic):
    text = to_csv("bjd,vrad,vrad_err", TIME, systemic + 2 * SIGNAL, 0.4)
    with pytest.raises(InputError, match="suggests km/s"):
        read_rv(text)
    assert read_rv(text, units={"rv": "m/s"}).columns["rv_error"][0] == 0.4
    assert len(read_rv(to_csv("bjd,vrad,vrad_err", TIME, 1000 * systemic + SIGNAL, 1.5))) == 45


@pytest.mark.parametrize(
    ("name", "labels", "offsets"),
    [
        ("Dataset", ["A", "B", "C"], 0),
        ("ins_name", ["A", "B", "C"], 0),
        ("instrument_name", ["A", "B", "C"], 0),
        ("offset", [0, 1, 2], 0),
        ("origin", ["A", "B", "C"], OFFSETS),
        ("grp", [7, 8, 9], OFFSETS),
    ],
)
def test_an_unused_column_is_an_instrument(read_rv, name, labels, offsets):
    labels = np.array(labels)[INTERLEAVED]
    velocities = SIGNAL + np.broadcast_to(offsets, 3)[INTERLEAVED]
    text = to_csv(f"bjd,rv,err,{name}", TIME, velocities, 1.5, labels)
    assert read_rv(text).columns["instrument"].tolist() == labels.astype(str).tolist()
    assert set(read_rv(text, columns={"instrument": "none"}).columns["instrument"]) == {"a"}


def test_a_fourth_column_of_names_is_an_instrument(read_rv):
    labels = np.array(["ALPHA", "BETA", "GAMMA"])[CONSECUTIVE]
    data = read_rv(to_csv("", TIME, SIGNAL, 1.5, labels, delimiter=" "))
    assert data.columns["instrument"].tolist() == labels.tolist()


def test_offsets_are_found_beneath_a_larger_signal(read_rv):
    velocities = SIGNAL + 300 * np.sin(2 * np.pi * TIME / 17.3) + OFFSETS[INTERLEAVED]
    assert (
        len(set(read_rv(to_csv("bjd,rv,err,grp", TIME, velocities, 1.5, INTERLEAVED)).columns["instrument"]))
        == 3
    )


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("bjd,rv,err,run", (SIGNAL + 200 * OFFSETS[CONSECUTIVE], 1.5, CONSECUTIVE)),
        ("bjd,rv,err,flag", (SIGNAL + OFFSETS[INTERLEAVED], 1.5, INTERLEAVED)),
        ("bjd,rv,err,tel,fibre", (SIGNAL + OFFSETS[INTERLEAVED], 1.5, "Keck", INTERLEAVED)),
    ],
)
def test_offsets_of_an_uncertain_column_stop_by_name(read_rv, header, columns):
    with pytest.raises(InputError, match=f"column '{header.rpartition(',')[2]}' is not used"):
        read_rv(to_csv(header, TIME, *columns))


@pytest.mark.parametrize("period", [17.3, 380, 900, 5000])
def test_an_orbit_is_not_taken_for_offsets(read_rv, period):
    velocities = SIGNAL + 200 * np.sin(2 * np.pi * (TIME - TIME.mean()) / period)
    data = read_rv(to_csv("bjd,rv,err,run,observer", TIME, velocities, 1.5, CONSECUTIVE, INTERLEAVED))
    assert set(data.columns["instrument"]) == {"a"}


@pytest.mark.parametrize("name", ["APOGEE_ID", "source_id", "TIC ID", "ID"])
def test_several_stars_stop(read_rv, name):
    with pytest.raises(InputError, match="holds 3 stars"):
        read_rv(to_csv(f"{name},bjd,rv,err", 1000 + INTERLEAVED, TIME, SIGNAL, 1.5))


def test_the_corrected_velocity_is_taken_and_the_others_are_named(read_rv):
    data = read_rv(
        "BJD,RVC,E_RVC,AVC,E_AVC,DRIFT,E_DRIFT,RV,E_RV\n2459027.6,-4.6,1.1,-3.3,1.2,2.8,0.3,-1.7,1.0\n"
    )
    assert (data.columns["rv"][0], data.columns["rv_error"][0]) == (-3.3, 1.2)
    assert "'rv' is the column 'AVC', not 'RVC', 'RV'" in data.notes[0]
    assert any("look like measurements" in note and "DRIFT" in note for note in data.notes)


@pytest.mark.parametrize(
    ("sentinel", "zero_point"), [(-999999, 0), (-999, 0), (9999.99, 0), (-99.9, 0), (1e20, 0), (0, 27000)]
)
def test_a_sentinel_is_left_out(read_rv, sentinel, zero_point):
    velocities = np.where(np.arange(45) == 7, sentinel, SIGNAL + zero_point)
    data = read_rv(to_csv("bjd,rv (m/s),err", TIME, velocities, 1.5))
    np.testing.assert_array_equal(data.columns["rv"], np.delete(velocities, 7))
    assert "marks a missing value (line 9)" in data.notes[0]


def test_nines_within_the_range_are_data(read_rv):
    assert len(read_rv(to_csv("bjd,rv (m/s),err", TIME, np.append(8 * SIGNAL[1:], -99.9), 1.5))) == 45


def test_duplicates_count_once(read_rv):
    text = to_csv("bjd,rv (m/s),err", TIME, SIGNAL, 1.5)
    for data in (read_rv(text + text.partition("\n")[2]), read_rv(text, text)):
        np.testing.assert_array_equal(data.columns["rv"], SIGNAL)
        assert "45 duplicate rows" in data.notes[0]


@pytest.mark.parametrize(
    ("name", "value", "julian_date"),
    [
        ("BTJD", 1850.25, 2458850.25),
        ("BKJD", 1850.25, 2456683.25),
        ("BMJD", 55000.25, 2455000.75),
        ("MJD-OBS", 55000.25, 2455000.75),
        ("FCJD", 2455000.25, 2455000.25),
        ("DATE-OBS", "2020-01-01T03:00:00", 2458849.625),
        ("date", "20200101", 2458849.5),
        ("date", "20200101.125", 2458849.625),
        ("date", "20200101030000", 2458849.625),
        ("date (HST)", "2019-12-31 17:00", 2458849.625),
        ("date_hst", "31 Dec 2019 17:00", 2458849.625),
        ("date (UTC+5:30)", "2020-01-01 08:30", 2458849.625),
        ("date (America/Santiago)", "2020-01-01 00:00", 2458849.625),
        ("# all times are in CET\ndate", "2020-01-01 04:00", 2458849.625),
        ("# RVs of an HST target\ndate", "2020-01-01 03:00", 2458849.625),
        ("date", "2019-12-31 17:00 HST", 2458849.625),
        ("date,UT", "2020-01-01,3:00", 2458849.625),
    ],
)
def test_time_columns(read_rv, name, value, julian_date):
    data = read_rv(f"{name},rv,err\n{value},1,2\n")
    assert data.columns["time"][0] + data.time_offset == pytest.approx(julian_date, abs=1e-8, rel=0)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("time", (2009.47, 2009.9), "decimal years or days"),
        ("time", (1700000000, 1700000900), "do not look like days"),
        ("date", (240101, 240102), "do not look like days"),
        ("BJD-55000", (10.5, 11.5), "cannot be parsed"),
        ("# BJD-2450000\n# BJD-2457000\nbjd", (10.5, 11.5), "both 2450000 and 2457000"),
        ("date (local time)", ("2020-01-01 03:00",), "time zone"),
        ("date (CST)", ("2020-01-01 03:00",), "time zone"),
        ("date (Chile)", ("2020-01-01 03:00",), "time zone"),
    ],
)
def test_ambiguous_times_stop(read_rv, name, values, message):
    with pytest.raises(InputError, match=message):
        read_rv(to_csv(f"{name},rv,err", values, 1, 2))


def test_decimal_years_with_their_unit(read_rv):
    data = read_rv("time,rv,err\n2009.5,1,2\n2010.5,2,2\n", units={"time": "yr"})
    assert np.diff(data.columns["time"]) == pytest.approx(365.25)


def test_a_modified_date_that_holds_julian_dates_is_never_shifted_silently(read_rv):
    labelled, neighbour = "MJD,rv,err\n2452480.4239,1,2\n", "HJD,rv,err\n2452480.9239,5,2\n"
    assert read_rv(labelled).columns["time"].tolist() == [2452480.4239]
    with pytest.raises(InputError, match="half a day"):
        read_rv(labelled, neighbour)
    assert read_rv(labelled, neighbour, time_offset=0.5).columns["time"] == pytest.approx(
        2452480.9239, abs=1e-8
    )


@pytest.mark.parametrize(
    "header", ["start (HST),end (HST)", "start (UTC-10),end", "# timezone: HST\nstart,end"]
)
def test_nights_in_a_time_zone(tmp_path, header):
    (path := tmp_path / "nights.csv").write_text(f"{header}\n2027-06-02 04:00,2027-06-02 09:00\n")
    assert (read_nights(path, None)[0] - 2461558.5) * 24 == pytest.approx([14, 19])


def test_an_eccentric_orbit_is_not_taken_for_offsets_between_programmes(read_rv):
    time = np.sort(np.random.default_rng(1).uniform(0, 5000, 200))
    # A sawtooth with smooth drops, like an orbit of e = 0.6, which two harmonics do not describe.
    velocities = sum(200 * 0.7**n * np.sin(2 * np.pi * n * time / 2090) for n in range(1, 20))
    data = read_rv(
        to_csv("bjd,rv (m/s),err,programme", 2453000 + time, velocities, 1.5, (time // 420).astype(int))
    )
    assert set(data.columns["instrument"]) == {"a"}
