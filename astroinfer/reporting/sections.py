"""HTML renderers for the sections of a report."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from astroinfer.reporting.checks import Check
from astroinfer.reporting.comparisons import TITLES, Comparison, format_difference
from astroinfer.reporting.figures import render_png
from astroinfer.reporting.latex import format_latex_table
from astroinfer.reporting.methods import Paragraphs, describe_convergence
from astroinfer.reporting.object_rows import get_first_rows, is_pooled_catalogue
from astroinfer.reporting.plans import Plan
from astroinfer.reporting.rendering import encode_data_url, render_fragment
from astroinfer.runs.run import Run
from astroinfer.runs.summary import abbreviate_prior, format_estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_OBJECTS = 10


def render_verdict(name: str, run: Run) -> Markup:
    """Render the run's convergence status.

    Parameters
    ----------
    name
        Display name of the run.
    run
        The fitted run.
    """
    if not run.converged:
        return render_fragment(
            "verdict", False, f"{name}: NOT CONVERGED. Do not use these numbers.", run.doubt
        )
    facts = (
        f"{run.model}, {len(run.data):,} data, {run.sampler}, seed {run.seed}. {describe_convergence(run)}"
    )
    qualifier = ", to a point with no uncertainty" if run.point and run.quantities else ""
    return render_fragment("verdict", True, f"{name}: converged{qualifier}.", facts)


def render_model_check(name: str, run: Run) -> Markup:
    """Render the result of the run's model check.

    Parameters
    ----------
    name
        Display name of the run.
    run
        The fitted run.
    """
    check = run.model_check
    if check.passed is None:
        return render_fragment("paragraph", f"{name}: the model was not checked: {check.reason}.")
    headline = f"{name}: the model check passed." if check.passed else f"{name}: MODEL CHECK FAILED."
    return render_fragment("verdict", check.passed, headline, " ".join(check.failures))


def render_results(run: Run) -> Markup:
    """Render the parameters, with their units, notes and conventions."""
    summary = run.summary()
    header, *rows = summary.rows()
    conventions = list(summary.conventions)
    if summary.time_system:
        conventions.append(f"Times are {summary.time_system}.")
    if summary.time_offset:
        conventions.append(f"Add {summary.time_offset:.10g} to a time to get its Julian date.")
    return render_fragment(
        "results",
        run=run,
        summary=summary,
        is_pooled=is_pooled_catalogue(run),
        parameter_rows=[header, *([*row[:-1], abbreviate_prior(row[-1])] for row in rows)],
        objects=_render_objects(run) if run.objects and run.objects.quantities else "",
        conventions=conventions,
        latex=format_latex_table(run),
    )


def render_figures(figures: Mapping[str, Figure]) -> Markup:
    """Render figures as images that are embedded in the page."""
    images = [
        {
            "name": name,
            "url": encode_data_url(render_png(figure), "image/png"),
            "width": round(figure.get_figwidth() * 96),
        }
        for name, figure in figures.items()
    ]
    return render_fragment("images", images)


def render_checks(check: Check) -> Markup:
    """Render the posterior predictive tests, and the influential rows."""
    tests = check["predictive"]
    failures = "; ".join(test["meaning"] for test in tests.values() if test["meaning"])
    rows = [[name, f"{test['p_value']:.3f}", test["meaning"] or "ok"] for name, test in tests.items()]
    return render_fragment(
        "checks",
        passed=check.passed,
        failures=failures and f"{failures}.",
        test_rows=[["posterior predictive test", "p", "verdict"], *rows],
        influence_rows=check.format_influence_rows(),
        figures=render_figures(check.plot()),
    )


def render_counts(run: Run) -> Markup:
    """Render the probabilities of any count that the fit selected, such as that of planets."""
    tables = (
        [[key.replace("_", " "), "probability"], *([count, f"{p:.3g}"] for count, p in probabilities.items())]
        for key, probabilities in run.details.items()
        if key.endswith("_count") and isinstance(probabilities, Mapping)
    )
    return Markup().join(render_fragment("table", rows, [0, 1]) for rows in tables)


def render_comparison(comparison: Comparison) -> Markup:
    """Render the evidences and criteria of runs of the same data."""
    entries = comparison.runs
    criteria = [name for name in TITLES if any(name in entry.criteria for entry in entries)]
    evidence_rows = [["run", "ln Z", "ln B", "P", "evidence against"]]
    criterion_rows = [["run", *(f"Δ{TITLES[name]}" for name in criteria)]]
    for entry in entries:
        log_cells = (
            "{value:.2f} ± {error:.2f}".format(**x) for x in (entry.log_evidence, entry.log_bayes_factor)
        )
        evidence_rows.append([entry.name, *log_cells, f"{entry.probability:.3g}", entry.against or "(best)"])
        criterion_rows.append(
            [entry.name, *(format_difference(entry.criteria.get(name)) for name in criteria)]
        )
    legend = "P assumes equal prior odds. Criteria are on the deviance scale, above the lowest."
    return render_fragment(
        "comparison",
        best_name=comparison.best.name,
        evidence_rows=evidence_rows,
        criterion_rows=criterion_rows,
        sensitivity_notes=comparison.describe_prior_sensitivity(),
        notes=[legend, *comparison["notes"]],
        figures=render_figures({"comparison": comparison.plot()}),
    )


def render_plan(plan: Plan, assumption: str) -> Markup:
    """Render the planned observations. `assumption` describes the candidates, if the user gave none."""
    return render_fragment("plan", plan, assumption, render_figures({"plan": plan.plot()}))


def render_methods(paragraphs: Paragraphs) -> Markup:
    """Render the methods as text and as LaTeX, with their BibTeX."""
    bibtex = paragraphs.format_bibtex()
    return render_fragment("methods", paragraphs, bibtex, encode_data_url(bibtex.encode(), "text/plain"))


def _render_objects(run: Run) -> Markup:
    assert run.objects
    names, units, flags = run.objects.quantities, run.objects.units, run.objects.columns["flag"].tolist()

    def render_interval(row: Mapping[str, Any]) -> Markup:
        return render_fragment(
            "interval", *(format_estimate(row) if math.isfinite(row["median"]) else ("-", "", ""))
        )

    rows = [
        [label, *map(render_interval, values), flag]
        for label, values, flag in get_first_rows(run.objects, _MAX_OBJECTS)
    ]
    header = ["object", *(name + (f" ({units[name]})" if units.get(name) else "") for name in names), "flag"]
    flag_counts = ", ".join(f"{count:,} {flag}" for flag, count in Counter(flags).most_common() if flag)
    caption = f"Flagged: {flag_counts}." if flag_counts else "None is flagged."
    if len(rows) < len(flags):
        caption = (
            f"The first {len(rows)} of {len(flags):,}; summary --objects FILE writes them all. {caption}"
        )
    return render_fragment("object_table", [header, *rows], caption)
