"""No output replaces an input, no finished work is lost, and no bad input gives a traceback."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from astropy import units as u
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table

import astroinfer
from astroinfer.api import fitting, planning, saving
from astroinfer.errors import InputError, OutputError
from astroinfer.runs.storage import save_run
from astroinfer.tables.write import write_table

COIN_TABLE = "heads\n" + "1\n0\n0\n" * 10
MODEL = """import numpyro.distributions as dist
observed, priors = "heads", {"mu": "Normal(0, 1)"}
CALIBRATION = open("calibration.csv").read()
def measurement(mu):
    return dist.Normal(mu, 1)
"""


@pytest.fixture(scope="module")
def run():
    return astroinfer.fit("coin", {"heads": np.arange(30) < 9}, seed=1, ess=100)


def relabel_parameter(run, name):
    return replace(run, posterior={name: run.posterior["p"]}, quantities={name: run.quantities["p"]})


@pytest.mark.parametrize(
    "arguments",
    [
        "fit coin in.csv -o in.csv",
        "fit coin in.csv -o symbolic.csv",
        "fit coin symbolic.csv -o in.csv",
        "fit coin in.csv -o hard.csv",
        "fit coin in.csv -c settings.toml -o settings.toml",
        "fit model.py in.csv -o model.py",
        "fit model.py in.csv -o calibration.csv",
        "fit coin in.csv --update run.nc -o run.nc",
        "batch coin in.csv -o ./in.csv",
        "simulate coin --like in.csv -o in.csv",
        "evidence run.nc -o run.nc",
        "population gaussian run.nc -o run.nc",
        "plan run.nc --candidates in.csv -o in.csv",
        "summary run.nc --draws run_link.csv",
        "report run.nc -o run_link.html",
    ],
)
def test_an_output_never_replaces_an_input(command, run, arguments):
    files = {"in.csv": COIN_TABLE, "settings.toml": "[options]\n", "model.py": MODEL, "calibration.csv": "1"}
    for name, content in files.items():
        Path(name).write_text(content)
    save_run(run, "run.nc")
    os.symlink("in.csv", "symbolic.csv")
    os.link("in.csv", "hard.csv")
    os.symlink("run.nc", "run_link.csv")
    os.link("run.nc", "run_link.html")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = command(*arguments.split(), "--force")
    assert result.status == 2 and "An input is never replaced" in result.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(("output", "expected_status"), [((), 0), (("-o", "in.nc"), 2)])
def test_both_fits_survive_a_name_collision(command, monkeypatch, run, output, expected_status):
    def finish_other_fit_first(*args, **kwargs):
        save_run(run, "in.nc")
        return replace(run, seed=2)

    Path("in.csv").write_text(COIN_TABLE)
    monkeypatch.setattr(fitting, "run_inference", finish_other_fit_first)
    result = command("fit", "coin", "in.csv", *output)
    assert result.status == expected_status and "saved as in-2.nc" in result.err
    assert [astroinfer.load(name).seed for name in ("in.nc", "in-2.nc")] == [1, 2]


def test_a_fit_survives_a_failed_write(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OutputError, match=r"saved as run\.nc") as raised:
        saving.save_finished_run(run, tmp_path / "removed" / "run.nc", force=False)
    assert np.array_equal(astroinfer.load(raised.value.result.path).draws["p"], run.draws["p"])


def test_the_draws_of_an_unconverged_run_are_marked(run, tmp_path):
    astroinfer.summary(replace(run, doubt="Not converged."), draws=tmp_path / "bad.ecsv")
    astroinfer.summary(run, draws=tmp_path / "good.ecsv")
    assert not Table.read(tmp_path / "bad.ecsv")["converged"].any()
    assert Table.read(tmp_path / "good.ecsv").colnames == ["p"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"fit coin in.csv --ess {'9' * 400}", "Lower --ess"),
        ("fit coin in.csv -c deep.toml", "levels deep"),
        ("fit coin in.csv -c long.toml", "64 bits"),
        (f"fit coin in.csv -o {'x' * 300}.nc", "too long"),
        ("plan run.nc --site keck --target 10,20 --exposure 1e9", "--exposure"),
        ("summary ~no_such_user/run.nc", "unknown user"),
        ("fit ~no_such_user/model.py in.csv", "unknown user"),
        ("plan run.nc --overhead 1e300", "--overhead"),
        ("summary newline.nc --draws d.fits", "line break"),
        ("summary long.nc --draws d.fits", "68 characters"),
        ("summary run.nc --draws d.csv --objects ./d.csv", "same file"),
    ],
    ids=lambda text: text[:30],
)
def test_extreme_inputs_stop_with_a_message(command, run, arguments, message):
    Path("in.csv").write_text(COIN_TABLE)
    Path("deep.toml").write_text(f"[options]\nplanets={'[' * 5000}{']' * 5000}\n")
    Path("long.toml").write_text(f"[priors]\np={'9' * 400}\n")
    save_run(run, "run.nc")
    save_run(relabel_parameter(run, "p[HARPS\npost]"), "newline.nc")
    save_run(relabel_parameter(run, f"p[{'x' * 70}]"), "long.nc")
    result = command(*arguments.split())
    assert result.status == 2 and message in result.err


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".ecsv", ".fits", ".vot", ".parquet"])
def test_a_line_break_in_a_cell_leaves_a_readable_table(tmp_path, suffix):
    write_table({"label": np.array(["a\nb", "c\td"]), "x": np.arange(2.0)}, path := tmp_path / f"t{suffix}")
    assert list(Table.read(path, **({"format": "ascii.tab"} if suffix == ".tsv" else {}))["x"]) == [0, 1]


def test_standard_output_may_be_full_or_lack_greek(run, tmp_path):
    path = save_run(relabel_parameter(run, "p[α]"), tmp_path / "run.nc").path
    command = [sys.executable, "-m", "astroinfer", "summary", path]
    assert rb"p[\u03b1]" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    if os.path.exists("/dev/full"):
        with open("/dev/full", "w") as full_device:
            process = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, text=True)
        assert process.returncode == 2 and process.stderr.count("\n") == 1 and "No space" in process.stderr


@pytest.mark.parametrize(
    "target",
    [
        [150 * u.deg, -30 * u.deg],
        [10 * u.hourangle, -1800 * u.arcmin],
        [150, -30] * u.deg,
        SkyCoord(150, -30, unit="deg"),
    ],
)
def test_a_target_may_be_quantities(target):
    np.testing.assert_allclose(planning.parse_targets(target), [[150, -30]])


def test_a_target_that_is_no_angle_is_refused():
    with pytest.raises(InputError, match="--target"):
        planning.parse_targets([150 * u.m, -30 * u.m])


def test_the_first_data_column_of_an_exported_map_is_the_reddening(tmp_path):
    sightlines = {name: np.array([1.0, 2.0]) for name in ("l", "b", "near", "far")}
    sightlines = {
        "healpix": np.array([3, 7]),
        **sightlines,
        "stars": np.array([9, 9]),
        "flag": np.array(["", ""]),
    }
    samples = np.array([[[0.1, 0.25]] * 3, [[0.2, 0.5]] * 3])
    astroinfer.SkyMap(1, np.array([100.0, 200.0]), samples, sightlines).write(tmp_path / "map.fits")
    table = fits.getdata(tmp_path / "map.fits", 1)  # healpy.read_map takes the pixels, then one column
    assert [table.field(0).tolist(), table.field(1).tolist()] == [[3, 7], [0.25, 0.5]]
