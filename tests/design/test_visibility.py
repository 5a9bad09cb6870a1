"""Visibility and time conversion, against astropy."""

import warnings

import numpy as np
import pytest
from astropy import units as u
from astropy.coordinates import AltAz, EarthLocation, SkyCoord, get_body
from astropy.time import Time
from astropy.utils import iers

from astroinfer.design.sites import find_site
from astroinfer.design.time_conversion import TimeConverter, format_iso
from astroinfer.design.visibility import VisibilityConstraints, is_allocated, read_nights
from astroinfer.errors import InputError
from astroinfer.model.design import Design


@pytest.fixture(autouse=True)
def disable_iers_downloads():
    with (
        iers.conf.set_temp("auto_download", False),
        iers.conf.set_temp("auto_max_age", None),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


def to_julian_date(text):
    return Time(text).jd


@pytest.mark.parametrize(
    ("name", "target", "year"),
    [
        ("keck", (344.37, 20.77), "2027"),
        ("La Silla", (217.43, -62.68), "1996"),
        ("ohp", (37.95, 89.26), "2060"),
        ("-89.9,139,2835", (95.99, -52.7), "2027"),
    ],
)
def test_visible_times_are_those_that_astropy_allows(name, target, year):
    site, utc = (
        find_site(name),
        to_julian_date(f"{year}-01-01") + np.sort(np.random.default_rng(0).uniform(0, 365, 400)),
    )
    location = EarthLocation(lat=site.latitude, lon=site.longitude, height=site.height)
    times = Time(utc, format="jd", location=location)
    frame = AltAz(obstime=times, location=location)
    star, sun, moon = (
        coordinates.transform_to(frame)
        for coordinates in (SkyCoord(*target, unit="deg"), get_body("sun", times), get_body("moon", times))
    )
    angles, (visible, _) = (
        VisibilityConstraints(site).compute_angles(utc, target),
        VisibilityConstraints(site).check_visibility(utc, target),
    )
    assert np.abs(angles["altitude"] - star.alt.deg).max() < 0.012
    assert np.abs(angles["sun_altitude"] - sun.alt.deg).max() < 0.012
    assert np.abs(angles["moon_distance"] - star.separation(moon).deg).max() < 0.04
    margin = np.min([star.alt.deg - 30, -12 - sun.alt.deg, star.separation(moon).deg - 30], axis=0)
    assert visible.sum() > 30
    assert np.all(margin[visible] > 0)
    assert np.all(visible[margin > 0.1])
    mirrored = VisibilityConstraints(site._replace(longitude=-site.longitude)).compute_angles(utc, target)
    assert np.abs(mirrored["altitude"] - star.alt.deg).max() > 0.05


def test_limits_hold_throughout_an_exposure():
    sky, target = VisibilityConstraints(find_site("paranal")), (120.0, -40.0)
    utc = to_julian_date("2027-01-10") + np.arange(0, 1, 0.002)
    visible_times = utc[sky.check_visibility(utc, target, exposure=2 / 24)[0]]
    assert 0 < len(visible_times) < sky.check_visibility(utc, target)[0].sum() - 30
    assert all(sky.check_visibility(visible_times + shift / 24, target)[0].all() for shift in (-1, 1))


@pytest.mark.parametrize(
    ("target", "hours", "expected_message"),
    [
        ((10, -70), 24, "never rises at Lick"),
        ((10, -30), 24, "never rises above 22.7"),
        ((100, 30), 2, "is dark"),
        ((280, -10), 24, "below 30"),
    ],
)
def test_an_unobservable_target_is_explained(target, hours, expected_message):
    visible, reason = VisibilityConstraints(find_site("lick")).check_visibility(
        to_julian_date("2027-01-05T19:00") + np.arange(0, hours) / 24, target
    )
    assert not visible.any()
    assert expected_message in reason


@pytest.mark.parametrize("system", ["BJD", "HJD"])
def test_light_travel_time(system):
    target, utc = (250.0, -15.0), to_julian_date("2005-01-01") + np.linspace(0, 12_000, 60)
    times = Time(utc, format="jd", location=EarthLocation.from_geocentric(0, 0, 0, u.m))
    kind, scale = ("barycentric", times.tdb) if system == "BJD" else ("heliocentric", times.utc)
    expected = (scale + times.light_travel_time(SkyCoord(*target, unit="deg"), kind)).jd - 2450000
    time_converter = TimeConverter(system, 2450000.0, target)
    assert np.abs(time_converter.from_utc(utc) - expected).max() * 86400 < 0.02
    assert np.abs(time_converter.to_utc(expected) - utc).max() * 86400 < 0.02
    assert np.abs(TimeConverter("JD", 2450000.0).from_utc(utc) - expected).max() * 86400 > 400


def test_dates_and_offsets():
    time_converter = TimeConverter("JD", 2450000.0)
    assert (
        time_converter.parse_time("2000-01-01T14:00+02:00", "--start")
        == time_converter.parse_time(2451545, "--start")
        == time_converter.parse_time("1545", "--start")
    )
    assert format_iso(time_converter.to_utc(np.array([1545.25]))).tolist() == ["2000-01-01T18:00:00"]
    assert TimeConverter("", None).parse_time("1545", "--start") == 1545
    for value in ("2000-01-01", 2451545):
        with pytest.raises(InputError, match="time_offset"):
            TimeConverter("", None).parse_time(value, "--start")
    for value in ("1/2/2027", "nan", ""):
        with pytest.raises(InputError, match="--start is"):
            time_converter.parse_time(value, "--start")


@pytest.mark.parametrize(
    "text",
    [
        "355.4646,-0.98583",
        "23:41:51.5,-00:59:09",
        "23h41m51.5s −00d59m09s",
        "23 41 51.5 -00 59 09",
        "355d27m52.5s,-0d59m09s",
    ],
)
def test_positions(text):
    assert Design.position(text) == pytest.approx([355.4646, -0.98583], abs=1e-4)


@pytest.mark.parametrize(
    "text", ["", "Vega", "10", "360,0", "10,91", "25:00:00,0", "1:61:00,0", "nan,0", "1,2,3", "-0:30:00,1"]
)
def test_bad_positions(text):
    with pytest.raises(ValueError, match="RA,DEC"):
        Design.position(text)


def test_sites():
    assert find_site("Mauna Kea") == find_site("KECK") == find_site("Keck Observatory")
    assert find_site((19.8, -155.5, 4000))[1:] == (19.8, -155.5, 4000)
    with pytest.raises(InputError, match="Did you mean 'Paranal'"):
        find_site("parnal")
    for text in ("-155,19,4000", "1,2,3,4", "a,b", "nan,0,0"):
        with pytest.raises(InputError, match="LAT,LON,HEIGHT"):
            find_site(text)


@pytest.mark.parametrize(
    "text",
    ["night\n2027-03-01\n2027-03-02\n", "2027-03-02\n2027-03-01\n", "start,end\n2027-03-01,2027-03-02\n"],
)
@pytest.mark.parametrize(("site", "noon"), [("keck", "2027-03-01T22:2"), ("aat", "2027-03-01T02:0")])
def test_a_night_is_named_by_its_local_evening(tmp_path, text, site, noon):
    (path := tmp_path / "nights.txt").write_text(text)
    nights = read_nights(path, find_site(site))
    assert nights.shape == (1, 2)
    assert format_iso(nights[0])[0].startswith(noon)
    assert np.ptp(nights) == pytest.approx(2)


def test_partial_nights(tmp_path):
    (path := tmp_path / "nights.csv").write_text(
        "start,end\n2027-03-02T00:00,2027-03-02T06:00\n2027-03-01T00:00,2027-03-01T03:00\n"
    )
    start = to_julian_date("2027-03-01") + np.array([-1, 1, 2.5, 12, 24, 40]) / 24
    assert is_allocated(read_nights(path, None), start, start + 1 / 24).tolist() == [
        False,
        True,
        False,
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("start,end\n2027-03-01T22:00,2027-03-01T04:00\n", "row 1: the end is not after"),
        ("start\n2027-03-01T22:00\n", "two columns"),
        ("night\n01/03/2027\n", "not an ISO date"),
        ("night\n12\n", "ISO dates"),
    ],
)
def test_bad_nights(tmp_path, text, expected_message):
    (path := tmp_path / "nights.csv").write_text(text)
    with pytest.raises(InputError, match=expected_message):
        read_nights(path, find_site("keck"))
