"""Variants, proposals and kernels through the hooks, against closed forms."""

import re
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from astroinfer import InputError, sdk
from astroinfer.api import setup
from astroinfer.inference.pipeline import run_inference
from astroinfer.registry.discovery import Plugin, Registry

DOCS = Path(__file__).parents[2] / "docs"


def extract_blocks(page):
    return re.findall(r"```python3?\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


def create_registry(implementation):
    return Registry((Plugin.from_implementation("test", implementation), *setup.load_registry().plugins))


def compute_linear_log_evidence(design, prior_sds, residuals, error):
    covariance = (design * prior_sds**2) @ design.T + error**2 * np.eye(len(residuals))
    return stats.multivariate_normal.logpdf(
        residuals, cov=stats.Covariance.from_cholesky(np.linalg.cholesky(covariance))
    )


def test_second_tutorial_matches_quadrature(tmp_path, monkeypatch):
    source, example = extract_blocks("plugin-variants.md")
    assert len(source.splitlines()) < 40
    (package := tmp_path / "astroinfer_transit").mkdir()
    for name, text in (("__init__", ""), ("plugin", extract_blocks("plugins.md")[0]), ("ttv", source)):
        (package / f"{name}.py").write_text(text, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    ttv: ModuleType = __import__("astroinfer_transit.ttv").ttv
    registry = create_registry(ttv)
    monkeypatch.setattr(setup, "load_registry", lambda *_: registry)
    try:
        exec(example, namespace := {})
    finally:
        for name in [name for name in sys.modules if name.startswith("astroinfer_transit")]:
            del sys.modules[name]
    run, number, time = namespace["run"], namespace["number"], namespace["table"]["bjd"]

    period, t0 = np.polyfit(number, time, 1)
    residuals, ephemeris = time - round(t0, 4) - round(period, 6) * number, [np.ones(30), number]
    prior_sds = np.array([0.1, 0.001, 0.002, 0.002])
    log_evidences = [
        compute_linear_log_evidence(
            np.column_stack([*ephemeris, np.sin(phase), np.cos(phase)]), prior_sds, residuals, 4e-4
        )
        for phase in 2 * np.pi * np.outer(np.linspace(0.005, 0.5, 6000), number)
    ]
    expected = {
        "no": compute_linear_log_evidence(np.column_stack(ephemeris), prior_sds[:2], residuals, 4e-4),
        "yes": np.logaddexp.reduce(log_evidences) - np.log(6000),
    }
    assert {
        label: entry["value"] for label, entry in run.details["variant_evidences"].items()
    } == pytest.approx(expected, abs=0.1)
    assert run.converged and run.details["variant_probabilities"]["yes"] > 0.999
    assert np.median(run.draws["frequency"]) == pytest.approx(0.137, abs=5e-4)


class ExactKernel(sdk.IncrementalKernel):
    """Independent draws of a normal mean, with a known evidence."""

    name = "exact"

    def __init__(self, problem, parameters, log_evidence_error, offset):
        self.parameters, self.draws, self.offset = parameters, np.zeros((4, 0)), offset
        self.evidence = sdk.Evidence(np.log(2) * problem.options["shifted"], log_evidence_error)

    def advance(self, criteria, report):
        self.draws = np.hstack(
            [self.draws, self.rng.normal(5, 1, (4, 100)) + self.offset * np.arange(4)[:, None]]
        )
        return self.draws.shape[1] < 2000

    def collect_draws(self):
        return {parameter.name: self.draws for parameter in self.parameters}

    def estimate_evidence(self):
        return self.evidence


def fit_exact(log_evidence_error=0.01, offset=0.0, **settings):
    model = sdk.Model("exact", "", (sdk.Role("x"),), (sdk.Option("shifted", sdk.yes_or_no, True, ""),))
    variants = [sdk.Variant("0", {"shifted": False}, 6), sdk.Variant("1", {"shifted": True}, 1)]
    hooks = {
        "models": lambda: [model],
        "priors": lambda problem: [
            sdk.Parameter(name, "Normal(5, 1)")
            for name in ("mean", "shift")[: 1 + problem.options["shifted"]]
        ],
        "variants": lambda: sdk.Variants(variants, null_values={"shift": 0}),
        "kernel": lambda problem, parameters: ExactKernel(problem, parameters, log_evidence_error, offset),
    }
    implementation = SimpleNamespace(
        **{f"astroinfer_{name}": sdk.hookimpl(hook) for name, hook in hooks.items()}
    )
    problem = sdk.Problem(model, sdk.Dataset({"x": np.zeros(1)}), {"shifted": True})
    return run_inference(create_registry(implementation), problem, seed=1, **settings)


def test_probabilities_and_averaged_draws_follow_the_prior_weights():
    run = fit_exact()
    assert run.details["variant_probabilities"] == pytest.approx({"0": 0.75, "1": 0.25})
    assert run.converged and run.details["settled"] == {"shifted": False} and list(run.posterior) == ["mean"]
    assert min(run.quantities["mean"].ess_bulk, run.quantities["mean"].ess_tail) >= 1000
    assert run.average.options == {"shifted": True}
    assert np.mean(run.average.draws["shift"] == 0) == pytest.approx(0.75, abs=0.002)


def test_an_uncertain_evidence_or_disagreeing_chains_are_not_converged():
    assert "is uncertain by 0.4" in fit_exact(log_evidence_error=0.4).doubt
    assert "the chains disagree on mean" in fit_exact(offset=0.5).doubt


def test_a_point_estimate_cannot_select_a_variant():
    with pytest.raises(InputError, match="gives no evidence"):
        fit_exact(sampler="map")


@pytest.mark.parametrize(
    ("diagnostics", "changes", "expected"),
    [
        ((1000, 1000, 1.01), {}, ""),
        ((1000, 1000, 1.011), {}, "R-hat 1.011"),
        ((999, 1000, 1.0), {}, "999 effective draws of the 1000"),
        ((1000, 400, 1.0), {}, "400 effective draws of the 1000"),
        ((1000, 400, 1.0), {"tail_ess_fraction": 0.4}, ""),
        ((100, 100, 1.05), {"nuisance_prefixes": ("cell",)}, ""),
        ((99, 100, 1.05), {"nuisance_prefixes": ("cell",)}, "99 effective draws of the 100 "),
    ],
)
def test_thresholds(diagnostics, changes, expected):
    thresholds = replace(sdk.ConvergenceThresholds(), **changes)
    reason = sdk.check_convergence({"cell[0]": sdk.ConvergenceDiagnostics(*diagnostics)}, 1000, thresholds)
    assert expected in reason and bool(reason) == bool(expected)
