"""Instrument names are escaped in every output format."""

import csv
import html
import re
import shutil
import subprocess
from functools import partial

import numpy as np
import pytest
from matplotlib.text import Text

import astroinfer
from astroinfer.reporting.figures import render_png

fit_white_noise = partial(astroinfer.fit, "rv", noise="white", trend=0, stability=False)

NAMES = ["<b>_&%", "=1+1", r"_$\x$;a,b"]


@pytest.fixture(scope="module")
def run():
    rng = np.random.default_rng(1)
    data = {
        "time": 2460000 + np.sort(rng.uniform(0, 60, 45)),
        "rv": rng.normal(0, 3, 45),
        "rv_error": np.ones(45),
        "instrument": np.tile(NAMES, 15),
    }
    return fit_white_noise(data, planets=0, priors={"jitter": 3}, sampler="laplace", seed=1, ess=200)


@pytest.fixture(scope="module")
def plan(run):
    candidates = {"time": 2460100.0 + np.arange(3), "instrument": np.array(NAMES)}
    return astroinfer.plan(run, candidates=candidates, count=3, progress=False)


def test_labels_are_escaped_in_html(run, plan):
    from astroinfer.reporting import sections

    report = astroinfer.report({NAMES[0]: run}, quick=True)
    page = report.html + str(sections.render_plan(plan, ""))
    assert not report.missing and "<b>_" not in page
    text = html.unescape(re.sub("<[^>]*>", " ", page))
    assert all(f"offset[{name}]" in text for name in NAMES)


def test_labels_are_escaped_in_latex(run, tmp_path):
    table = astroinfer.summary(run, latex=True)
    assert r"offset \textless{}b\textgreater{}\_\&\%" in table and "offset =1+1" in table
    assert r"\_\$\textbackslash{}x\$;a,b" in table
    assert {len(re.findall(r"(?<!\\)&", line)) for line in table.splitlines() if line.endswith(r"\\")} == {3}
    if shutil.which("pdflatex"):
        (tmp_path / "t.tex").write_text(
            rf"\documentclass{{article}}\begin{{document}}{table}\end{{document}}"
        )
        subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, check=True, capture_output=True)


def test_labels_are_escaped_in_plots(run):
    figures = astroinfer.plot(run)
    for name in ("velocities", "corner"):
        render_png(figures[name])  # \x would raise if parsed as mathtext
        texts = [artist.get_text().replace(r"\$", "$") for artist in figures[name].findobj(Text)]
        assert all(any(label in text for text in texts) for label in NAMES)


def test_labels_are_escaped_in_calendar_and_csv(plan, tmp_path):
    calendar = plan.write(tmp_path / "p.ics").read_bytes().decode().replace("\r\n ", "")
    assert all(f"instrument: {name}\\n" in calendar for name in (*NAMES[:2], r"_$\\x$\;a\,b"))
    with plan.write(tmp_path / "p.csv").open(encoding="utf-8") as file:
        assert [row["instrument"] for row in csv.DictReader(file)] == [NAMES[0], "'=1+1", NAMES[2]]
