"""The model check's false alarms on data simulated from each model, and its fraction of the fit's CPU time.

    python benchmarks/model_check.py [--count 100] [MODEL ...]

Parameters are drawn from the priors, except that jitters and scatters stay near the stated errors: the check
is meant to fail when they are far beyond them.
"""

import argparse
import time
import tomllib

import astroinfer
from astroinfer.api.setup import load_registry
from astroinfer.comparison.model_check import attach_model_check
from astroinfer.runtime.scope import numerical_scope

RV_PRIORS = {"jitter": "Uniform(0, 2)", "k": "Uniform(5, 50)", "period": "LogUniform(3, 100)"}
# By name: the model, the case whose data are the template, the options, and the simulation's own settings.
TRIALS = {
    "gaussian": ("gaussian", None, {}, {"n": 60}),
    "groups": ("groups", "groups", {}, {"priors": {"scatter": "Uniform(0.01, 0.2)"}}),
    "coin": ("coin", "coin", {}, {}),
    "polynomial": ("polynomial", "polynomial", {"degree": 2}, {"priors": {"scatter": "Uniform(0, 0.3)"}}),
    "beta": ("beta", None, {}, {"n": 60, "error": 0.05}),
    "histogram": ("histogram", None, {}, {"n": 60, "error": 0.05}),
    "mixture": ("mixture", "mixture", {}, {}),
    "rv": ("rv", "k2-24", {"planets": 1, "noise": "white", "trend": 0}, {"priors": RV_PRIORS}),
    "rv-gp": ("rv", "k2-24", {"planets": 1, "noise": "sho", "trend": 0}, {"priors": RV_PRIORS}),
    "isochrone": ("isochrone", None, {}, {"n": 30}),
    "cluster": ("cluster", None, {}, {"n": 100}),
    "extinction": ("extinction", None, {"profile": "saturating"}, {"n": 200}),
    "halo": ("halo", "two-cones", {}, {}),
}


def measure_trial(name, count):
    """Fit `count` simulated data sets, and print the results of their checks."""
    model, case_name, options, settings = TRIALS[name]
    case = astroinfer.case.find(case_name) if case_name else None
    if model == "halo":
        options = tomllib.loads(case.settings.read_text())["options"]
    registry, units = load_registry(), {"rv": "m/s"} if model == "rv" else None
    statuses, fit_seconds, check_seconds = [], 0.0, 0.0
    for seed in range(count):
        data = astroinfer.simulate(model, case and case.files[0], options=options, seed=seed, **settings)
        start = time.process_time()
        try:
            run = astroinfer.fit(model, data.columns, options=options, units=units, seed=seed, progress=False)
        except astroinfer.InputError as error:
            print(f"  seed {seed} was refused: {error}")
            continue
        fitted = time.process_time()
        with numerical_scope():
            attach_model_check(registry, run)
        if seed:  # the first fit compiles
            fit_seconds += fitted - start
            check_seconds += time.process_time() - fitted
        statuses.append(run.model_check.status)
        if not run.model_check.passed:
            print(f"  seed {seed}:", *run.model_check.failures, run.model_check.reason, flush=True)
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "not checked"))
    print(f"{name}: {counts}; {check_seconds:.2f} of {fit_seconds:.2f} s CPU", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", choices=list(TRIALS), metavar="MODEL")
    parser.add_argument("--count", type=int, default=100)
    arguments = parser.parse_args()
    for trial_name in arguments.names or TRIALS:
        measure_trial(trial_name, arguments.count)
