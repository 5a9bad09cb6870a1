"""The command line and Python API on the 51 Peg data."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from astropy.table import Table

import astroinfer
from astroinfer_rv.plugin import CASE_DIRECTORY

fit_white_noise = partial(astroinfer.fit, "rv", noise="white", trend=0, stability=False)

PEG_PATH = CASE_DIRECTORY / "51Peg.rv"
FIT_ARGUMENTS = (
    "fit",
    "rv",
    PEG_PATH,
    "--set",
    "planets=1",
    "--set",
    "noise=white",
    "--set",
    "trend=0",
    "--seed",
    "1",
)


def test_summary_and_plots_match_fit(command):
    result = command(*FIT_ARGUMENTS, "--json")
    assert result.status == 0
    assert result.json.items() >= {"model": "rv", "n_data": 256, "converged": True, "seed": 1}.items()
    period = result.json["parameters"]["period[0]"]
    assert period["unit"] == "d" and period["r_hat"] <= 1.01 and period["ess_bulk"] >= 1000
    assert any("m/s is assumed" in note for note in result.json["notes"])
    assert command("summary", "51Peg.nc", "--json", "--draws", "d.csv", "--plots", "p").json == result.json
    assert np.median(Table.read("d.csv")["period[0]"]) == period["median"]
    assert {path.stem for path in Path("p").iterdir()} == {
        "velocities",
        "limits",
        "phases",
        "periodogram",
        "corner",
    }


def test_seed_reproduces_run_from_file_or_dataframe(command):
    command(*FIT_ARGUMENTS)
    frame = pd.DataFrame(np.loadtxt(PEG_PATH), columns=["Time", "RV", "RV_err"])
    same_seed_draws, other_seed_draws = (
        fit_white_noise(frame, planets=1, seed=seed).draws["k[0]"] for seed in (1, 2)
    )
    np.testing.assert_array_equal(astroinfer.load("51Peg.nc").draws["k[0]"], same_seed_draws)
    assert other_seed_draws[0] != same_seed_draws[0]


def test_overwriting_output_requires_force(command):
    Path("51Peg.nc").write_text("existing content")
    result = command(*FIT_ARGUMENTS, "-o", "51Peg.nc")
    assert result.status == 2 and "--force" in result.err
    assert "51Peg-2.nc" in command(*FIT_ARGUMENTS).err
    assert Path("51Peg.nc").read_text() == "existing content"
    assert "not an astroinfer run" in command("summary", "51Peg.nc").err
    assert command(*FIT_ARGUMENTS, "-o", "51Peg.nc", "--force").status == 0


def test_flags_override_settings_file_and_prior_bound_is_reported(command):
    Path("s.toml").write_text('[options]\nplanets = 2\n[priors]\n"k[0]" = 3\nperiod = "LogUniform(1, 10)"\n')
    summary = command(*FIT_ARGUMENTS, "-c", "s.toml", "--prior", "k=ModifiedJeffreys(1, 55)", "--json").json
    assert summary["parameters"]["period[0]"]["prior"] == "LogUniform(1, 10)"
    assert 54 < summary["parameters"]["k[0]"]["median"] < 55
    assert any("k[0] presses on its prior's upper bound" in note for note in summary["notes"])


def test_exhausted_budget_saves_unconverged_run_that_plan_rejects(command):
    result = command(*FIT_ARGUMENTS, "--budget", "1e-6", "--ess", "5000", "--sampler", "nuts")
    assert result.status == 3
    assert "NOT CONVERGED" in result.out and "--budget" in result.err
    assert not astroinfer.load("51Peg.nc").converged
    assert command("plan", "51Peg.nc", "--start", "53000", "--end", "53010", "--step", "1").status == 2


def test_arviz_opens_run_with_special_characters_in_labels(tmp_path):
    import arviz

    time, rv, error = np.loadtxt(PEG_PATH).T
    data = {"time": time, "rv": rv, "rv_error": error, "instrument": np.full(256, "HET/HRS [é] $=1")}
    run = fit_white_noise(data, planets=1, seed=1, output=tmp_path / "run.nc")
    inference_data = arviz.from_netcdf(tmp_path / "run.nc")
    stored_offsets = inference_data.posterior["offset"].sel(offset_index="HET/HRS [é] $=1")
    np.testing.assert_array_equal(stored_offsets, run.posterior["offset[HET/HRS [é] $=1]"])
    arviz_ess = float(arviz.ess(inference_data, var_names=["k"])["k"][0])
    assert arviz_ess == pytest.approx(run.quantities["k[0]"].ess_bulk, rel=0.02)
    assert astroinfer.load(tmp_path / "run.nc").summary() == run.summary()


@pytest.mark.parametrize(
    ("text", "extra_arguments", "expected"),
    [
        (None, (), ["d.csv"]),
        ("time,speed,error\n1,2,3\n", (), ["d.csv", "--column"]),
        ("time,rv,error\n1,2,3\n2,cloudy,3\n", (), ["d.csv", "line 3", "cloudy"]),
        ("time,rv,error\n1,2,3\n2,NaN,3\n", (), ["d.csv", "line 3", "rv"]),
        ("time,rv,error\n1,2,3\n2,1,0\n", (), ["d.csv", "line 3", "error"]),
        ("time,rv,error\n2450001,2,3\n", (PEG_PATH,), ["51Peg.rv", "time_offset"]),
        ("time,rv,error\n1,2,3\n", ("--set", "planet=1"), ["Did you mean 'planets'"]),
        ("time,rv,error\n1,2,3\n", ("--set", "planets=-1"), ["planets", "whole number"]),
        (
            "time,rv,error\n1,2,3\n2,-4,3\n",
            ("--set", "planets=1", "--prior", "perod=3"),
            ["Did you mean 'period'"],
        ),
        ("time,rv,error\n1,2,3\n2,-4,3\n", ("--prior", "t_conj=1", "--prior", "t_peri=2"), ["Keep one"]),
        ("time,rv,error\n1,2,3\n2,-4,3\n", ("--sampler", "nust"), ["Did you mean 'nuts'"]),
    ],
)
def test_invalid_input_gives_one_error_message(command, text, extra_arguments, expected):
    if text:
        Path("d.csv").write_text(text)
    result = command("fit", "rv", "d.csv", *extra_arguments)
    assert (result.status, result.out, result.err.count("Error")) == (2, "", 1)
    assert [fragment for fragment in expected if fragment not in result.err] == []
    assert list(Path().glob("*.nc")) == []


def test_run_without_log_densities_is_plotted_at_central_draw():
    """Runs from emcee, from smc and from an update by reweighting store no log densities."""
    run = fit_white_noise(PEG_PATH, planets=1, seed=1, progress=False)
    stripped_run = replace(run, stats={"mode": run.stats["mode"]})
    k = stripped_run.mode_draws()["k[0]"]
    assert abs(k[stripped_run.likeliest] - np.median(k)) < k.std()
    assert "phases" in astroinfer.plot(stripped_run)


def test_printed_command_fits_copied_case(command):
    tokens = command("case", "copy", "51peg", "mine").out.split()
    summary = command(*tokens[tokens.index("fit") :], "--json").json
    assert summary["parameters"]["period[0]"]["median"] == pytest.approx(4.23073, abs=1e-4)


def test_new_data_set_reuses_compiled_programs(command):
    command(*FIT_ARGUMENTS)
    Path("other.txt").write_text("".join(PEG_PATH.read_text().splitlines(keepends=True)[:200]))
    script = "import sys, astroinfer; run = astroinfer.fit('rv', 'other.txt', "
    script += "planets=1, noise='white', trend=0, seed=1); "
    script += "print(run.converged, 'offset[other]' in run.draws, 'numpyro' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [
        "True",
        "True",
        "False",
    ]


def test_cli_imports_no_numerical_libraries():
    script = "import sys, astroinfer.cli; print({'numpy', 'jax', 'astropy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
