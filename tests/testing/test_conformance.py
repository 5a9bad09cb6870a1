"""The plugin template passes, and each injected defect is detected by the corresponding check."""

import importlib.util
import re
import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import Normal

import astroinfer
from astroinfer import sdk
from astroinfer.api import setup
from astroinfer.inference.pipeline import run_inference
from astroinfer.registry.discovery import Plugin, Registry
from astroinfer.testing import CHECKS, Conformance, Trial, examine


@pytest.fixture(scope="module")
def fade(tmp_path_factory):
    directory = astroinfer.plugins.new("fade", tmp_path_factory.mktemp("plugin"))
    spec = importlib.util.spec_from_file_location("astroinfer_fade", directory / "astroinfer_fade/plugin.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    yield module
    del sys.modules[spec.name]


@pytest.fixture(scope="module")
def run(fade):
    registry = Registry((Plugin.from_implementation("fade", fade), *setup.load_registry().plugins))
    problem = setup.build_problem(registry, "fade", [fade.CASES / "example.csv"], setup.load_settings(None))
    return run_inference(registry, problem, seed=0)


def override_hooks(fade, **hooks):
    original_hooks = {name: item for name, item in vars(fade).items() if name.startswith("astroinfer_")}
    return SimpleNamespace(
        **original_hooks | {f"astroinfer_{name}": sdk.hookimpl(f) for name, f in hooks.items()}
    )


@pytest.fixture
def run_check(fade, run):
    """Return a function that runs one check with some hooks replaced, reusing the unmodified fit."""

    def run_check(check, run=run, **hooks):
        registry = Registry(
            (
                Plugin.from_implementation("fade", override_hooks(fade, **hooks)),
                *setup.load_registry().plugins,
            )
        )
        (result,) = examine("fade", "", lambda: Trial(registry, run), [check])
        return f"{result.status}: {result.detail}"

    return run_check


def test_the_template_passes_every_check(fade):
    result = astroinfer.plugins.check(fade, progress=False)
    assert result.passed, result
    assert {item.check: item.status for item in result.findings} == dict.fromkeys(CHECKS, "passed")


@dataclass(frozen=True)
class LogTransform:
    jacobian: float
    owns = ("timescale",)
    gives = ()
    angles = (False,)

    def forward(self, z, values, priors, data):
        return {"timescale": jnp.exp(z[0])}, priors["timescale"](jnp.exp(z[0])) + self.jacobian * z[0]

    def inverse(self, values, priors, data):
        return [np.log(values["timescale"])]


@pytest.mark.parametrize(("jacobian", "expected"), [(1, "passed"), (0, "failed: the density of the charts")])
def test_missing_jacobian_is_detected(run_check, fade, jacobian, expected):
    result = run_check(
        "priors",
        likelihood=lambda problem: replace(fade.astroinfer_likelihood(problem), portable=False),
        structure=lambda: sdk.Structure([LogTransform(jacobian)]),
    )
    assert result.startswith(expected)


@pytest.mark.parametrize(
    ("timescale", "expected"),
    [
        (lambda x: 0.99 * x + jax.lax.stop_gradient(0.01 * x), "failed: along timescale"),
        (lambda x: jnp.where(x > 1, jnp.sqrt(x - 1) ** 2 + 1, x), "failed: the gradient is not finite"),
    ],
)
def test_wrong_gradient_is_detected(run_check, fade, timescale, expected):
    def outcome(params, data):
        return fade.outcome(params | {"timescale": timescale(params["timescale"])}, data)

    result = run_check(
        "gradients", likelihood=lambda problem: sdk.Likelihood(outcome, "flux", problem.data.columns)
    )
    assert result.startswith(expected)


@pytest.mark.parametrize(
    ("scale", "noise", "expected"),
    [(1, 1, "follow the likelihood"), (1.01, 1, "higher amplitude"), (1, 1.2, "more"), (1, 0.8, "less")],
)
def test_inconsistent_simulator_is_detected(run_check, fade, scale, noise, expected):
    def simulate(problem, values, rng):
        data = problem.data.columns
        mean = scale * values["amplitude"] * np.exp(-data["age"] / values["timescale"])
        return {"flux": rng.normal(mean, noise * data["flux_error"])}

    result = run_check("simulator", models=lambda: [replace(fade.MODEL, simulate=simulate)])
    assert expected in result and result.startswith("passed" if scale == noise else "failed")


def test_a_tempered_likelihood_must_still_recover_the_truth(run_check, fade):
    def simulate(problem, values, rng):
        return {"flux": 2 * problem.data.columns["flux"]}

    hooks = {
        "models": lambda: [replace(fade.MODEL, simulate=simulate)],
        "likelihood": lambda problem: replace(fade.astroinfer_likelihood(problem), inexact="it is tempered"),
    }
    assert re.fullmatch("not applicable: .*it is tempered", run_check("simulator", **hooks))
    assert run_check("recovery", **hooks).startswith("failed: data simulated with amplitude")


def wrap_design(fade, modify_offer):
    def design(problem):
        original = fade.astroinfer_design(problem)
        return replace(original, offer=lambda table, draws: modify_offer(original.offer(table, draws)))

    return design


@pytest.mark.parametrize(
    ("check", "modify_offer", "expected"),
    [
        (
            "forecast",
            lambda offer: replace(offer, rows=offer.rows | {"age": offer.rows["age"] * 24}),
            "something other",
        ),
        (
            "design",
            lambda offer: replace(offer, rows=offer.rows | {"flux_error": np.ones(3)}),
            "has the shape (3,)",
        ),
        ("design", lambda offer: replace(offer, cost=0 * offer.rows["age"]), "costs"),
        ("design", lambda offer: offer.rows["time"], "KeyError: 'time'"),
    ],
)
def test_invalid_offer_is_detected(run_check, fade, check, modify_offer, expected):
    result = run_check(check, design=wrap_design(fade, modify_offer))
    assert result.startswith("failed") and expected in result


@pytest.mark.parametrize(("shape", "width"), [((), 1), ((), 1.5), ((3,), 1), ((3,), 3)])
def test_sampler_density_mismatch_is_detected(run_check, fade, shape, width):
    def outcome(params, data):
        mean = jnp.full((len(data["age"]), *shape), params["amplitude"])
        declared, sampled = (Normal(mean, 0.3 * item).to_event(len(shape)) for item in (1, width))
        return SimpleNamespace(log_prob=declared.log_prob, sample=sampled.sample)

    result = run_check(
        "design", design=lambda problem: replace(fade.astroinfer_design(problem), outcome=outcome)
    )
    assert result.startswith("passed") if width == 1 else "do not follow its density" in result


def test_round_trip_differences_are_detected(run_check, fade, run):
    model = replace(fade.MODEL, options=(sdk.Option("tilt", np.radians),))
    result = run_check("run-file", replace(run, options={"tilt": 0.5}), models=lambda: [model])
    assert result.startswith("failed: options['tilt'] changes when it is parsed again")
    assert "must be plain" in run_check("run-file", replace(run, details={"grid": np.zeros(2)}))
    assert "run.details['bins'] changes" in run_check("run-file", replace(run, details={"bins": {1: 2}}))


def test_inapplicable_checks_do_not_pass(run_check, fade, run):
    assert (
        run_check("design", design=lambda: None) == "not applicable: the model has no astroinfer_design hook"
    )
    assert run_check("gradients", likelihood=lambda: None).startswith("not applicable: the model has its own")
    registry = Registry((Plugin.from_implementation("fade", override_hooks(fade, design=lambda: None)),))
    result = Conformance("fade", tuple(examine("fade", "", lambda: Trial(registry, run), ["design"])))
    assert not result.passed and "was not checked: 1 not applicable" in repr(result)
    assert run_check("fit", replace(run, doubt="Not converged.")) == "failed: Not converged"


def test_fit_exception_fails_and_skips_other_checks(fade):
    result = astroinfer.plugins.check(override_hooks(fade, priors=lambda: 1 / 0), progress=False)
    assert not result.passed and "ZeroDivisionError" in result.findings[0].detail
    assert [item.status for item in result.findings] == ["failed", *["not run"] * (len(CHECKS) - 1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["new", "My Plugin"], "cannot name a plugin"),
        (["new", "../up"], "cannot name a plugin"),
        (["new", "gaussian"], "is taken"),
        (["new", "cluster"], "is taken"),
        (["new", "fade", "-o", ".."], "already exists"),
        (["check", "nothing"], "Unknown plugin"),
        (["check", "core", "--only", "gradient"], "Did you mean 'gradients'"),
        (["check", "core", "--case", "sun"], "Unknown case"),
    ],
)
def test_invalid_commands_exit_with_status_2(command, arguments, message):
    result = command("plugins", *arguments)
    assert result.status == 2 and message in result.err


@pytest.mark.parametrize(
    ("shift", "width", "expected"), [(0, 1, "rank evenly"), (0.5, 1, "biased"), (0, 0.5, "too narrow")]
)
def test_kernel_only_catalogue_uses_rank_check(run_check, run, shift, width, expected):
    def create_kernel(problem):
        class ExactKernel(sdk.Kernel):
            name = "exact"

            def sample(self, criteria):  # a unit normal prior and unit errors give N(flux / 2, 1 / 2)
                mean = problem.data.columns["flux"][:, None] / 2 + shift
                objects = sdk.Objects({}, {"flux": self.rng.normal(mean, width * 0.5**0.5, (len(mean), 100))})
                return sdk.InferenceResult("exact", {}, {}, {"mode": np.zeros((1, 1))}, objects=objects)

        return ExactKernel()

    def build_structure(problem):
        def simulate(rng):
            true = rng.normal(size=len(problem.data))
            return {}, {"flux_true": true, "flux": rng.normal(true)}

        return sdk.Structure(simulate=simulate)

    run = replace(run, quantities={}, objects=sdk.Objects({}, {"flux": np.zeros((16, 1))}))
    hooks = {"kernel": create_kernel, "structure": build_structure}
    result = run_check("recovery", run, priors=lambda: [], likelihood=lambda: None, **hooks)
    assert expected in result and result.startswith("passed" if (shift, width) == (0, 1) else "failed")
