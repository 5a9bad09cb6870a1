"""The HTML report and the LaTeX table."""

import base64
import re
import shlex
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import astroinfer
from astroinfer.api import provenance, results, setup
from astroinfer.model.hierarchical.interim_priors import INTERIM_PRIOR_COLUMN
from astroinfer.model.priors import parse_prior
from astroinfer.reporting import latex, methods
from astroinfer.reporting.prior_panels import compute_bin_probabilities
from astroinfer.runs.run import Run
from astroinfer.runs.storage import save_run

SECTIONS = [
    "results",
    "plots",
    "priors-and-posteriors",
    "checks",
    "comparison",
    "plan",
    "methods",
    "repeating-it",
]


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.blocks = [], "", []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.tags and self.tags[-1][0] == "pre" and data.strip():
            self.blocks.append(data)
        self.text += data + " "

    def get_attribute_values(self, name, key):
        return [attributes[key] for tag, attributes in self.tags if tag == name]


@pytest.fixture(scope="module")
def run():
    return astroinfer.case.run("coin", seed=1, ess=200, sampler="laplace", progress=False)


@pytest.mark.slow
def test_report_of_competing_runs_is_complete_and_self_contained(run, command):
    case = astroinfer.case.find("coin")
    name = next(iter(run.quantities))
    other = astroinfer.fit(
        "coin", *case.files, priors={name: "Beta(20, 20)"}, seed=1, ess=200, sampler="laplace"
    )
    save_run(run, "wide.nc"), save_run(other, "fair.nc")
    result = command("report", "wide.nc", "fair.nc", "-o", "page.html", "--json")
    assert (result.status, result.json) == (0, {"report": "page.html", "converged": True, "missing": []})

    page = ParsedPage(Path("page.html").read_text(encoding="utf-8"))
    assert page.get_attribute_values("section", "id") == SECTIONS
    assert all(
        base64.b64decode(src.partition(",")[2]).startswith(b"\x89PNG")
        for src in page.get_attribute_values("img", "src")
    )
    assert all(link.startswith(("#", "data:")) for link in page.get_attribute_values("a", "href"))
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    best = astroinfer.compare("wide.nc", "fair.nc").best
    assert f"{best.log_evidence['value']:.2f} ±" in page.text
    assert re.search(rf"{Path(best.name).stem}\s+has the highest evidence", page.text)

    cited = {key for keys in re.findall(r"\\citep\{(.*?)\}", page.text) for key in keys.split(",")}
    assert cited == set(re.findall(r"(?m)^ ?@\w+\{(\w+),", page.text.replace(" @", "\n@")))
    assert {"vehtari2024", "meng1996", "lindley1956"} <= cited and "hoffman2014" not in cited


@pytest.mark.parametrize(("second_probability", "planned_count"), [(0.4, 2), (1e-9, 1)])
def test_a_model_that_is_ruled_out_is_not_planned_for(run, monkeypatch, second_probability, planned_count):
    from astroinfer.api import planning, reports

    draft, plan_calls = reports.ReportBuilder({"a": run, "b": replace(run, seed=2)}), []
    monkeypatch.setattr(
        planning, "plan", lambda *runs, **kwargs: plan_calls.append((runs, kwargs["probabilities"]))
    )
    monkeypatch.setattr(reports.sections, "render_plan", lambda plan, assumed: assumed)
    assumption_text = draft._render_plan({}, {"a": 1 - second_probability, "b": second_probability})
    assert [planned_run.seed for planned_run in plan_calls[0][0]] == [1, 2][:planned_count]
    assert plan_calls[0][1] == [0.6, 0.4] * (planned_count - 1) and (
        "most probable: a." in assumption_text
    ) == (planned_count == 1)


def test_the_command_in_a_report_repeats_the_run(run, command):
    script = ParsedPage(astroinfer.report(run, quick=True).html).blocks[-1]
    for line in script.replace("\\\n", " ").splitlines():
        assert command(*shlex.split(line)[1:]).status == 0
    repeated_run = astroinfer.load("coin.nc")
    assert all(np.array_equal(repeated_run.draws[name], draws) for name, draws in run.draws.items())


def test_nested_options_are_written_to_a_settings_file(run, tmp_path):
    from astroinfer.reporting.reproduction import format_fit_command

    options = {"fields": [{"box": {"lon": [-5.5, 9], "frame": 'É"'}, "all_sky": False, "far": [0, np.inf]}]}
    text = format_fit_command(replace(run, options=options, given={}), {})
    (tmp_path / "a.toml").write_text(text.partition("\n")[2].partition("END")[0], encoding="utf-8")
    assert setup.load_settings(tmp_path / "a.toml")["options"] == options and "-c repeat.toml" in text


def test_plan_for_a_population_of_runs_raises_input_error(run):
    stored = replace(
        run.data, columns=run.data.columns | {INTERIM_PRIOR_COLUMN: np.zeros((len(run.data), 2))}
    )
    with pytest.raises(astroinfer.InputError, match="Plan from those runs"):
        astroinfer.plan(replace(run, data=stored))


def test_bundled_case_is_identified_by_values_not_file_name():
    plugins, case = setup.load_registry(), astroinfer.case.find("gaussian")
    data = setup.build_problem(plugins, "gaussian", case.files, setup.load_settings(None)).data
    stub = Run("gaussian", data, {}, {}, {}, {}, "nuts", 1, 100)
    assert provenance.find_bundled_case(plugins, stub) == case
    other = replace(data, columns=data.columns | {"x": data.columns["x"] + 0.123456})
    assert provenance.find_bundled_case(plugins, replace(stub, data=other)) is None


def test_case_run_ends_with_a_report_and_saves_both_formats(command):
    result = command("case", "run", "coin", "--seed", 1, "--ess", 200, "--sampler", "laplace", "--plots", "p")
    assert result.status == 0 and "Report: coin.html" in result.err
    page = ParsedPage(Path("coin.html").read_text(encoding="utf-8"))
    assert page.blocks[-1] == "astroinfer case run coin --sampler laplace --ess 200 --seed 1"
    assert (
        base64.b64decode(page.get_attribute_values("img", "src")[0].partition(",")[2])
        == Path("p/corner.png").read_bytes()
    )
    pdf = Path("p/corner.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf


def test_unconverged_run_is_marked_and_omits_checks_and_plan(run, command):
    save_run(replace(run, doubt="Not converged: the chains disagree."), "bad.nc")
    result = command("report", "bad.nc", "--json")
    assert result.status == 3 and [omission["section"] for omission in result.json["missing"]] == [
        "Checks",
        "Plan",
    ]
    assert all("chains disagree" in omission["reason"] for omission in result.json["missing"])
    text = ParsedPage(Path("bad.html").read_text(encoding="utf-8")).text
    assert text.index("NOT CONVERGED") < text.index("median") and "information gain" not in text
    table = command("summary", "bad.nc", "--latex")
    assert table.status == 3 and "NOT CONVERGED" in table.out


def test_missing_or_failing_plugin_omits_only_its_sections(run, monkeypatch):
    result = astroinfer.report(replace(run, model="transit"))
    assert [omission["section"] for omission in result.missing] == ["Plots", "Checks", "Plan"]
    assert all("transit" in omission["reason"] for omission in result.missing)
    assert (
        len(ParsedPage(result.html).get_attribute_values("img", "src")) == 1
    )  # the corner plot needs no plugin

    monkeypatch.setattr(results, "plot", lambda run: 1 / 0)
    result = astroinfer.report(run, quick=True)
    assert len(result.missing) == 1 and "ZeroDivisionError" in ParsedPage(result.html).text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.nc", "-o", "a.nc", "--force"], "must end in .html"),
        (["a.nc", "-o", "old.html"], "already exists"),
        (["a.nc", "a.nc"], "given twice"),
        (["b.nc"], "no file b.nc"),
        (["a.nc", "--quick", "--count", 2], "has no plan"),
        (["a.nc", "--model", "m.py"], "Leave --model out"),
        ([f"{i}.nc" for i in range(31)], "at most 30"),
    ],
)
def test_bad_input_gets_one_message(run, command, arguments, message):
    save_run(run, "a.nc"), Path("old.html").write_text("mine")
    result = command("report", *arguments)
    assert result.status == 2 and message in result.err and Path("old.html").read_text() == "mine"


def test_prior_bin_probabilities_match_the_cdf():
    edges = np.linspace(0.1, 2, 8)
    result = compute_bin_probabilities(
        parse_prior("Normal(1, 2, low=0)").within(-np.inf, np.inf), edges, False
    )
    assert np.allclose(result, np.diff(stats.truncnorm(-0.5, np.inf, 1, 2).cdf(edges)))
    assert not np.allclose(result, np.diff(stats.norm(1, 2).cdf(edges)), rtol=0.1)
    circular_prior, edges_around_zero = (
        parse_prior("Uniform(0, 2 * pi)").within(-np.inf, np.inf),
        np.linspace(-1, 1, 5),
    )
    assert (
        np.allclose(compute_bin_probabilities(circular_prior, edges_around_zero, True), 0.5 / (2 * np.pi))
        and compute_bin_probabilities(circular_prior, edges_around_zero, False)[0] == 0
    )


@pytest.mark.parametrize(
    ("median", "lower_error", "upper_error", "expected"),
    [
        (75.73214, 0.0421, 0.0468, "75.732^{+0.047}_{-0.042}"),
        (2456934.6, 723, 848, "2456930^{+850}_{-720}"),
        (1.23456, 0.0998, 0.0999, r"1.23 \pm 0.10"),
        (-0.0004, 0.21, 0.21, r"0.00 \pm 0.21"),
        (3.21e-7, 4.4e-9, 4.4e-9, r"(3.210 \pm 0.044) \times 10^{-7}"),
        (20.885258, 0, 0, "20.885258"),
    ],
)
def test_values_are_rounded_to_their_errors(median, lower_error, upper_error, expected):
    assert (
        latex.format_value({"median": median, "q16": median - lower_error, "q84": median + upper_error})
        == f"${expected}$"
    )


def test_every_key_that_is_cited_has_an_entry():
    root = Path(__file__).parents[2]
    core_entries = methods.read_bibliography([methods.BIBLIOGRAPHY])
    for source in [root / "astroinfer/reporting/methods.py", *root.glob("plugins/*/*/methods.py")]:
        local_entries = methods.read_bibliography([source.with_name("references.bib")])
        cited = set(re.findall(r"@([a-z]+\d{4})", source.read_text(encoding="utf-8")))
        assert set(local_entries) <= cited <= local_entries.keys() | core_entries.keys(), source
        assert all(
            f"year = {{{key[-4:]}}}" in text and text.count("{") == text.count("}")
            for key, text in local_entries.items()
        )


def test_a_study_ends_with_a_report_of_every_fit(command, monkeypatch):
    def study(case, fit, compare, seed):
        fit(case.model, *case.files, seed=seed, ess=200, sampler="laplace")
        return SimpleNamespace(plot=dict, verdict="<fair>")

    case = replace(astroinfer.case.find("coin"), study=study)
    monkeypatch.setattr(astroinfer.case, "find", lambda name: case)
    assert command("case", "run", "coin").status == 0
    page = ParsedPage(Path("coin.html").read_text(encoding="utf-8"))
    seed = page.blocks[-1].removeprefix("astroinfer case run coin --seed ")
    assert "<fair>" in page.blocks[0] and f"laplace, seed {seed}." in page.text
