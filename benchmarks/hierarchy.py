"""A population of N objects to 1,000 effective draws, whole process, against NumPyro's default NUTS.

    python benchmarks/hierarchy.py N [--no-peer]

Errors run from 0.5 to 2 times the population sd. Each result is compared with the exact posterior, on a grid.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import ASTROINFER, BENCHMARK_DIRECTORY, get_peer_python, measure_command

PRIORS = ("--prior", "mu=Normal(0, 10)", "--prior", "sigma=HalfNormal(5)")


def simulate_population(path, object_count, low=0.5, high=2.0):
    rng = np.random.default_rng(1)
    error = np.exp(rng.uniform(np.log(low), np.log(high), object_count)).round(5)
    x = rng.normal(rng.normal(1, 1, object_count), error).round(5)
    np.savetxt(path, np.column_stack([x, error]), "%.5f", ",", header="x,x_error", comments="")
    return x, error


def compute_exact_moments(x, error):
    """Return the posterior's mean and standard deviation, by name."""
    half_range = 8 * (1 + np.median(error) ** 2) / np.sqrt(len(x))
    mu, sigma = (
        (1 + half_range * np.linspace(-1, 1, 400))[:, None],
        np.linspace(max(1 - half_range, 1e-3), 1 + half_range, 200),
    )
    precisions = (1 / (sigma_value**2 + error**2) for sigma_value in sigma)
    log_precision_sums, s0, s1, s2 = np.array(
        [[np.log(w).sum(), w.sum(), w @ x, w @ x**2] for w in precisions]
    ).T
    log_posterior = (
        log_precision_sums - s2 + 2 * mu * s1 - mu**2 * s0 - (mu / 10) ** 2 - (sigma / 5) ** 2
    ) / 2
    weights = np.exp(log_posterior - np.logaddexp.reduce(log_posterior, axis=None))
    means = {name: (axis, (weights * axis).sum()) for name, axis in (("mu", mu), ("sigma", sigma))}
    return {
        name: (mean, np.sqrt((weights * (axis - mean) ** 2).sum())) for name, (axis, mean) in means.items()
    }


def print_result(label, measurement, exact_moments):
    parameters = measurement.json["parameters"]
    max_error = max(abs(parameters[name]["mean"] - mean) / sd for name, (mean, sd) in exact_moments.items())
    ess = min(statistics["ess_bulk"] or 0 for statistics in parameters.values())
    status_text = "" if measurement.status == 0 else "  NOT CONVERGED"
    print(f"{label:34} {measurement}  ESS {ess:5.0f}  error {max_error:.2f} sd{status_text}", flush=True)
    return measurement.cpu


def main(object_count, with_peer=True):
    with tempfile.TemporaryDirectory() as directory:
        data, cache = Path(directory) / "data.csv", Path(directory) / "cache"
        exact_moments, cpu_seconds = compute_exact_moments(*simulate_population(data, object_count)), {}
        for label, model in (
            ("no marginal", BENCHMARK_DIRECTORY / "models/population.py"),
            ("marginal declared", "gaussian"),
        ):
            for state in ("cold", "warm"):
                command = (*ASTROINFER, "fit", model, data, *PRIORS, "--seed", 1, "--json")
                name = f"{label}, {state}"
                cpu_seconds[name] = print_result(
                    name, measure_command(*command, cache=cache / label), exact_moments
                )
        if with_peer:
            python = get_peer_python("numpyro", "numpyro==0.23.0")
            peer_seconds = print_result(
                "NumPyro",
                measure_command(python, BENCHMARK_DIRECTORY / "peers/numpyro_population.py", data),
                exact_moments,
            )
            print(
                "; ".join(
                    f"{name}: {peer_seconds / seconds:.1f}x less CPU" for name, seconds in cpu_seconds.items()
                )
            )


if __name__ == "__main__":
    main(int(float(sys.argv[1])), "--no-peer" not in sys.argv)
