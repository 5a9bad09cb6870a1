"""A repeated batch never gives a stale result, keeps edits, and records how to repeat each item."""

import html
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from astropy.table import Table

import astroinfer
from astroinfer.api import job_identity, setup
from astroinfer.model.definition import Model, Option
from astroinfer.runtime import sources
from astroinfer.runtime.purity import is_self_contained

SURVEY = "star,heads\n" + "a,1\na,0\nb,0\nb,0\n" * 5
BATCH = ("batch", "coin", "survey.csv", "--by", "star", "--workers", 1, "--ess", 100, "--json")
SHIFTED_MODEL = """import numpyro.distributions as dist
observed, priors = "x", {"mu": "Normal(0, 100)"}
SHIFT = float(open("shift.txt").read())
def measurement(mu):
    return dist.Normal(mu + SHIFT, 0.1)
"""


def test_edited_table_is_preserved(command):
    Path("survey.csv").write_text(SURVEY)
    assert command(*BATCH, "-o", "all.csv").json["fitted"] == 2
    edited = Path("all.csv").read_text() + "# checked\n"
    Path("all.csv").write_text(edited)
    result = command(*BATCH, "-o", "all.csv")
    assert result.status == 2 and "differs from what this batch wrote" in result.err
    assert Path("all.csv").read_text() == edited
    Path("all.csv").rename("edited.csv")
    assert command(*BATCH, "-o", "all.csv").json["reused"] == 2


def test_a_report_repeats_one_item_of_a_batch(command):
    Path("survey.csv").write_text(SURVEY)
    command(*BATCH, "-o", "all.csv", "--draws", "first")
    run = astroinfer.load(Path("first", Table.read("all.csv")["run"][1]))
    script = re.findall(r"(?s)<pre[^>]*>(.*?)</pre>", astroinfer.report(run, quick=True).html)[-1]
    assert command(*shlex.split(html.unescape(script).replace("\\\n", ""))[1:]).status == 0
    (repeated,) = Path("runs").iterdir()
    assert np.array_equal(astroinfer.load(repeated).draws["p"], run.draws["p"])


def test_a_model_that_reads_a_file_is_fitted_again(command):
    Path("model.py").write_text(SHIFTED_MODEL)
    Path("data.csv").write_text("x\n10.1\n9.9\n")
    for shift in (0, 5):
        Path("shift.txt").write_text(str(shift))
        arguments = ("model.py", "data.csv", "-o", "all.csv", "--sampler", "laplace", "--draws", "runs")
        assert command("batch", *arguments, "--json").json["reused"] == 0
        assert Table.read("all.csv")["mu_median"][0] == pytest.approx(10 - shift, abs=0.02)
    assert len(list(Path("runs").iterdir())) == 1


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import jax.numpy as jnp\nfrom numpyro import distributions\nx = jnp.ones(2)", True),
        ("import numpy as np\nx = np.loadtxt('a.txt')", False),
        ("from numpy import genfromtxt as get", False),
        ("from pathlib import Path\nx = Path('a').read_text()", False),
        ("import calibration", False),
        ("import os\nx = os.environ['A']", False),
        ("from scipy.io import netcdf_file", False),
    ],
)
def test_code_that_may_read_files_is_recognised(source, expected):
    assert is_self_contained(source.encode()) is expected


def test_the_identity_covers_a_plugins_files_and_an_options_files(tmp_path, monkeypatch):
    package = tmp_path / "resumed_plugin"
    package.mkdir()
    (package / "__init__.py").write_text("")
    (package / "table.dat").write_text("1")
    (grid := tmp_path / "grid.dat").write_text("1")
    monkeypatch.syspath_prepend(tmp_path)
    plugin = SimpleNamespace(implementation=__import__("resumed_plugin"), version="1", name="resumed")
    registry, model = (
        SimpleNamespace(get_provider=lambda _: plugin),
        Model("m", "", (), (Option("grid", str),)),
    )

    def identify(option):
        sources._hash_files.cache_clear()
        return job_identity.identify_job(
            registry, model, [], setup.load_settings(None, options={"grid": option}), None
        )

    assert "changed after this process started" in identify(str(grid))[1]
    monkeypatch.setattr(sources, "_START_TIME", np.inf)  # as in a later process
    first, unknown_dependency = identify(str(grid))
    assert not unknown_dependency and "Python object" in identify(lambda: 0)[1]
    grid.write_text("2")
    (package / "table.dat").write_text("2")
    second = identify(str(grid))[0]
    assert {name for name in first if first[name] != second[name]} == {"options' files", "software"}
