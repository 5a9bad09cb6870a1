"""The evidence's error calibration and speed.

Usage: evidence.py coverage   50 seeds on four problems with known answers, about two minutes
       evidence.py speed [SEEDS [DEGREE...]]   against dynesty and nautilus, on 5 and 15 parameters
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import ASTROINFER, BENCHMARK_DIRECTORY, RV_CASES_DIRECTORY, get_peer_python, measure_command
from scipy import integrate, special, stats

import astroinfer

SQUARE_MODEL_SOURCE = """
import numpyro.distributions as dist
priors = {"a": "Normal(0.5, 2)"}
observed = "y"
def measurement(a, y_error):
    return dist.Normal(a**2, y_error)
"""


def simulate_regression(degree, row_count=50):
    """Return data, and the exact ln Z for Normal(0, 2) coefficients and a HalfNormal(1) scatter."""
    rng = np.random.default_rng(degree)
    x, error = rng.uniform(-1, 1, row_count), rng.uniform(0.2, 0.5, row_count)
    design = np.vander(x, degree + 1, increasing=True)
    y = rng.normal(design @ rng.normal(0, 2, degree + 1), np.hypot(error, 0.3))

    def evaluate_integrand(scatter):
        marginal = stats.multivariate_normal(cov=4 * design @ design.T + np.diag(error**2 + scatter**2))
        return marginal.pdf(y) * stats.halfnorm.pdf(scatter)

    return {"x": x, "y": y, "y_error": error}, np.log(integrate.quad(evaluate_integrand, 0, 3, epsabs=0)[0])


def generate_problems(directory):
    yield (
        "coin",
        "coin",
        {"heads": np.arange(30) < 4},
        {"priors": {"p": "Beta(2, 3)"}},
        (special.betaln(6, 29) - special.betaln(2, 3)),
    )
    data, true_log_evidence = simulate_regression(3)
    priors = {"c": "Normal(0, 2)", "scatter": "HalfNormal(1)"}
    yield (
        "regression",
        "polynomial",
        data,
        {"priors": priors, "degree": 3, "outliers": False},
        true_log_evidence,
    )

    rng = np.random.default_rng(0)
    error = rng.uniform(0.5, 2, 25)
    x = rng.normal(1, np.hypot(1, error))

    def evaluate_integrand(sigma):
        return stats.multivariate_normal(cov=9 + np.diag(sigma**2 + error**2)).pdf(x) * stats.halfnorm.pdf(
            sigma, 0, 2
        )

    priors, true_log_evidence = (
        {"mu": "Normal(0, 3)", "sigma": "HalfNormal(2)"},
        integrate.quad(evaluate_integrand, 0, 10, epsabs=0)[0],
    )
    yield "gaussian", "gaussian", {"x": x, "x_error": error}, {"priors": priors}, np.log(true_log_evidence)

    (model := directory / "square.py").write_text(SQUARE_MODEL_SOURCE)
    a = np.linspace(-4, 4, 40001)
    density = stats.norm.pdf(a, 0.5, 2) * stats.norm.pdf(4.1, a**2, 0.3) * stats.norm.pdf(3.8, a**2, 0.3)
    yield "two modes", model, {"y": [4.1, 3.8], "y_error": [0.3, 0.3]}, {}, np.log(np.trapezoid(density, a))


def measure_coverage(directory):
    for name, model, data, settings, true_log_evidence in generate_problems(directory):
        runs = [astroinfer.fit(model, data, seed=seed, evidence=True, **settings) for seed in range(50)]
        residuals, errors = np.transpose(
            [(run.log_evidence["value"] - true_log_evidence, run.log_evidence["error"]) for run in runs]
        )
        print(
            f"{name:10} max error {np.abs(residuals).max():.4f}, rms {np.sqrt(np.mean(residuals**2)):.4f}, "
            f"stated {errors.mean():.4f}, covers on {np.sum(np.abs(residuals) < errors)} of 50 seeds",
            flush=True,
        )


def measure_speed(directory, seed_count=2, *degrees):
    base_command = (
        *ASTROINFER,
        "fit",
        "rv",
        RV_CASES_DIRECTORY / "164922_fixed.txt",
        "-c",
        RV_CASES_DIRECTORY / "hd164922.toml",
        "--seed",
        1,
    )
    measure_command(*base_command, "--evidence")
    base_seconds, evidence_seconds = (
        min(measure_command(*base_command, *flags).cpu for _ in range(3)) for flags in ((), ("--evidence",))
    )
    print(f"HD 164922: {base_seconds:.2f} s, and {evidence_seconds:.2f} s with the evidence")
    python = get_peer_python("nested", "dynesty", "nautilus-sampler")
    for degree in map(int, degrees or (3, 13)):
        (data, true_log_evidence), path = simulate_regression(degree), directory / f"{degree}.csv"
        np.savetxt(path, np.column_stack([*data.values()]), delimiter=",", header=",".join(data), comments="")
        command = (
            *ASTROINFER,
            "fit",
            "polynomial",
            path,
            "--set",
            f"degree={degree}",
            "--set",
            "outliers=false",
        )
        command += ("--prior", "c=Normal(0, 2)", "--prior", "scatter=HalfNormal(1)", "--evidence", "--json")
        command += ("--ess", 4000, "--seed")
        cache, label = directory / f"cache{degree}", f"{degree + 2} parameters"
        print_results(f"{label}, ours, cold", [measure_command(*command, 0, cache=cache)], true_log_evidence)
        print_results(
            f"{label}, ours, warm",
            [measure_command(*command, seed, cache=cache) for seed in range(8)],
            true_log_evidence,
        )
        for name in ("dynesty", "nautilus"):
            peer_command = (python, BENCHMARK_DIRECTORY / "peers/nested_sampling.py", name, path, degree)
            print_results(
                f"{label}, {name}",
                [measure_command(*peer_command, seed) for seed in range(int(seed_count))],
                true_log_evidence,
            )


def print_results(label, measurements, true_log_evidence):
    error = np.sqrt(
        np.mean(
            [
                (measurement.json["log_evidence"]["value"] - true_log_evidence) ** 2
                for measurement in measurements
            ]
        )
    )
    median_measurement = sorted(measurements, key=lambda measurement: measurement.cpu)[
        (len(measurements) - 1) // 2
    ]
    print(f"{label:26} {median_measurement}  rms error {error:.3f} over {len(measurements)}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        {"coverage": measure_coverage, "speed": measure_speed}[sys.argv[1]](
            Path(temporary_directory), *sys.argv[2:]
        )
