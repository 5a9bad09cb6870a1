"""Planning, updating and campaign simulation through the public interfaces."""

import json
from dataclasses import replace

import numpy as np
import pytest
from astropy import units as u
from astropy.coordinates import AltAz, EarthLocation, SkyCoord, get_sun
from astropy.table import Table
from astropy.time import Time
from astropy.utils import iers
from click.testing import CliRunner

import astroinfer
from astroinfer.api.updating import update
from astroinfer.cli import cli
from astroinfer.design.sites import find_site
from astroinfer.design.visibility import VisibilityConstraints
from astroinfer.errors import InputError
from astroinfer.runs.storage import save_run

TARGET = (100.0, -30.0)
GRID = {"start": 740, "end": 2190, "step": 50}


@pytest.fixture(scope="module")
def run():
    return astroinfer.case.run("loredo", seed=1)


@pytest.fixture(scope="module")
def dated_run(run):
    """The same run with times in BJD − 2460000, so that day 1500 is in 2027."""
    data = replace(run.data, time_system="BJD", time_offset=2460000.0)
    return replace(run, data=data, options={**run.options, "target": list(TARGET)})


def test_command_prints_json_and_writes_files(dated_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_run(dated_run, "a;b,$c$.nc")
    (tmp_path / "nights.txt").write_text("2027-01-10\n2027-01-11\n2027-12-01\n")
    arguments = "--site lasilla --nights nights.txt --count 4 --json -o plan.ecsv -o plan.ics --plots plots"
    result = CliRunner().invoke(cli, ["plan", "a;b,$c$.nc", *arguments.split()])
    plan = json.loads(result.stdout)["plan"]
    assert {row["utc"][:10] for row in plan} <= {"2027-01-11", "2027-01-12", "2027-12-02"}
    assert all(row["altitude"] > 30 and row["sun_altitude"] < -12 for row in plan)
    assert np.diff(sorted(row["time"] for row in plan)).min() > 1.99 / 24
    assert list(Table.read("plan.ecsv")["utc"]) == sorted(row["utc"] for row in plan)
    calendar = (tmp_path / "plan.ics").read_bytes()
    assert calendar.count(b"BEGIN:VEVENT") == calendar.count(rb"SUMMARY:Observe a\;b\,$c$") == 4
    assert max(map(len, calendar.split(b"\r\n"))) <= 75
    assert (tmp_path / "plots/plan.png").exists()
    with pytest.raises(InputError, match="already exists"):
        astroinfer.plan(dated_run, output="plan.ics", **GRID)


def test_candidate_times_are_converted_to_run_time_system(dated_run):
    tables = [{"time": [1500.25]}, {"bjd": [2461500.25]}, {"BJD-2450000": [11500.25]}]
    plans = [astroinfer.plan(dated_run, candidates=table)["plan"][0] for table in tables]
    assert [row["time"] for row in plans] == [1500.25] * 3
    by_date = astroinfer.plan(dated_run, candidates={"date": [plans[0]["utc"]]})["plan"][0]
    assert by_date["time"] == pytest.approx(1500.25, abs=1e-5)
    assert plans[0]["utc"] != "2027-04-04T18:00:00"


def test_gain_depends_on_error_jitter_and_instrument(run):
    table = {"time": [1900.0] * 3, "rv_error": [8.0, 10.0, 8.0], "instrument": ["loredo", "loredo", "new"]}
    base_gain, large_error_gain, new_instrument_gain = astroinfer.plan(run, candidates=table).candidates[
        "gain_bits"
    ]
    high_jitter_run = replace(
        run, posterior={**run.posterior, "jitter[loredo]": run.posterior["jitter[loredo]"] + 6}
    )
    assert astroinfer.plan(high_jitter_run, candidates=table).candidates["gain_bits"][0] == pytest.approx(
        large_error_gain, abs=1e-3
    )
    assert base_gain > large_error_gain + 0.1
    assert new_instrument_gain < 0.001
    times = np.arange(740.0, 2190, 50)
    pair_plan = astroinfer.plan(run, candidates={"time": times, "instrument": ["new"] * len(times)}, count=2)
    assert pair_plan.chosen["gain_bits"][0] < 0.001 < 0.5 < pair_plan.chosen["gain_bits"][1]


def test_multiple_targets_are_scheduled_without_overlap(dated_run):
    second_run = replace(
        dated_run,
        data=replace(
            dated_run.data, columns=dated_run.data.columns | {"rv": dated_run.data.columns["rv"] + 0.01}
        ),
    )
    third_run = replace(
        second_run,
        data=replace(
            second_run.data, columns=second_run.data.columns | {"rv": dated_run.data.columns["rv"] + 0.02}
        ),
    )
    targets, nights = [TARGET, (130, -10), (10, 85)], {"night": ["2027-01-10", "2027-01-11"]}
    plan = astroinfer.plan(
        dated_run,
        second_run,
        third_run,
        site="paranal",
        target=targets,
        nights=nights,
        exposure=[30, 50, 10],
        count=99,
        gap=0,
    )
    order = np.argsort(plan.chosen["utc"])
    midpoints = plan.chosen["utc"][order].astype("datetime64[s]").astype(float) / 60
    exposure, names = plan.chosen["exposure"][order], plan.chosen["run"][order]
    assert np.all(np.diff(midpoints) >= 5 + (exposure[1:] + exposure[:-1]) / 2 - 0.02)
    assert len(set(names)) == 2
    assert np.sum(exposure + 5) > 9 * 60
    for name, target in (("loredo", TARGET), ("loredo (2)", targets[1])):
        assert (
            VisibilityConstraints(find_site("paranal"))
            .check_visibility(midpoints[names == name] / 1440 + 2440587.5, target)[0]
            .all()
        )
    assert any("never rises" in note for note in plan.notes)
    assert plan.plot().axes


def test_plan_discriminates_models_of_one_data_set(run):
    high_amplitude_run = replace(
        run, posterior={**run.posterior, "k[0]": run.posterior["k[0]"] * 3}, log_evidence=None
    )
    with pytest.raises(InputError, match="--evidence"):
        astroinfer.plan(run, high_amplitude_run, **GRID)
    runs_with_evidence = [
        replace(base_run, log_evidence={"value": value, "error": 0.0})
        for base_run, value in ((run, -50), (high_amplitude_run, -50))
    ]
    plan = astroinfer.plan(*runs_with_evidence, count=2, **GRID)
    assert 0.9 < plan["total_gain_bits"] < 1.05
    assert astroinfer.plan(run, run, probabilities=[1, 1], **GRID)["total_gain_bits"] < 0.01


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "--start, --end and --step"),
        ({"start": 9, "end": 1}, "before --start"),
        ({**GRID, "step": 0}, "above 0"),
        ({**GRID, "step": 1e-9}, "limit is 1,000,000"),
        ({**GRID, "about": "perod[0]"}, "Did you mean 'period"),
        ({**GRID, "about": "omega"}, "is fixed"),
        ({**GRID, "about": "model"}, "same data"),
        ({**GRID, "count": 0}, "--count"),
        ({**GRID, "site": "keck", "target": TARGET}, "time_offset"),
        ({**GRID, "site": "keck", "time_offset": 2460000}, "--target"),
        ({**GRID, "site": "keck", "time_offset": 2460000, "target": "0,-80"}, "never rises"),
        ({**GRID, "min_altitude": 20}, "needs --site"),
        ({"start": "2027-01-01", "end": "2027-02-01"}, "time_offset"),
        ({"start": 61000, "end": 61010}, "over a century"),
        ({**GRID, "candidates": {"time": [1.0]}}, "not both"),
        ({"candidates": {"time": [1.0], "rv_error": [0.0]}}, "rv_error"),
    ],
)
def test_invalid_plan_requests_raise_input_error(run, settings, message):
    with pytest.raises(InputError, match=message):
        astroinfer.plan(run, **settings)


def test_unconverged_run_is_rejected(run):
    with pytest.raises(InputError, match="chains disagree"):
        astroinfer.plan(replace(run, doubt="Not converged: the chains disagree."), **GRID)


def test_update_matches_full_refit(run):
    new_data = {"time": [1900.0], "rv": [30.0], "rv_error": [8.0], "instrument": ["loredo"]}
    all_data = {role: np.append(column, new_data[role]) for role, column in run.data.columns.items()}
    updated = update(run, all_data, seed=2)
    refitted = astroinfer.fit("rv", all_data, priors=run.priors, options=run.options, seed=3)
    assert len(updated.data) == 11
    assert updated.details["epoch"] == run.details["epoch"]
    for name in ("period[0]", "k[0]", "ecc[0]"):
        assert (
            abs(updated.draws[name].mean() - refitted.draws[name].mean()) < 0.15 * refitted.draws[name].std()
        )
    assert updated.draws["period[0]"].std() < 0.7 * run.draws["period[0]"].std()
    with pytest.raises(InputError, match="already has every row"):
        update(updated, new_data)


def test_update_preserves_time_system_and_reports_new_instrument(dated_run):
    run = update(
        dated_run,
        {"bjd": [2461900.0], "rv": [30.0], "rv_error": [8.0]},
        priors={"jitter": 0},
        seed=2,
        ess=100,
    )
    assert (run.data.columns["time"][-1], run.data.time_offset) == (1900, 2460000)
    assert "instrument table1 is new" in run.notes[1]
    with pytest.raises(InputError, match="time_offset"):
        update(dated_run, {"time": [1900.0], "rv": [30.0], "rv_error": [8.0]})


@pytest.mark.slow
def test_adaptive_strategy_outperforms_random():
    strategies = astroinfer.campaign("rv", seeds=12, seed=1, baseline_steps=3)["strategies"]
    assert strategies["adaptive"]["shrinkage"][3] > 25 > 12 > strategies["random"]["shrinkage"][3]
    assert 0.5 < strategies["adaptive"]["coverage_68"] < 0.9
    ordered = astroinfer.campaign("rv", seeds=2, seed=1, strategies="adaptive", in_order=True)
    assert all(np.all(np.diff(history.rows) > 0) for history in ordered.histories["adaptive"])


@pytest.mark.parametrize(
    ("site", "target"), [("keck", (344.37, 20.77)), ("lasilla", (217.43, -62.68)), ("ohp", (37.95, 89.26))]
)
@pytest.mark.filterwarnings("ignore")  # astropy warns of dates beyond its bundled tables
def test_planned_times_match_astropy(dated_run, site, target):
    plan = astroinfer.plan(
        dated_run, site=site, target=target, start="2027-01-01", end="2028-01-01", step="37h", count=2
    )
    _, latitude, longitude, height = find_site(site)
    location = EarthLocation(lat=latitude, lon=longitude, height=height)
    with iers.conf.set_temp("auto_download", False), iers.conf.set_temp("auto_max_age", None):
        times, star = Time(plan.candidates["utc"], location=location), SkyCoord(*target, unit="deg")
        for exposure_limits in (times - 7.5 * u.min, times + 7.5 * u.min):
            frame = AltAz(obstime=exposure_limits, location=location)
            assert star.transform_to(frame).alt.deg.min() > 30
            assert get_sun(exposure_limits).transform_to(frame).alt.deg.max() < -12
        barycentric = (times.tdb + times.light_travel_time(star)).jd - 2460000
    assert np.abs(barycentric - plan.candidates["time"]).max() * 86400 < 0.6
    assert set(plan.chosen["utc"]) < set(plan.candidates["utc"])
