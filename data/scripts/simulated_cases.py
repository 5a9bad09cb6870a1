"""Rebuild the simulated data of the core's cases, and of the radial-velocity plugin's `eccentricities`."""

from pathlib import Path

import numpy as np

import astroinfer

ROOT = Path(__file__).resolve().parents[2]
CORE_CASES_DIRECTORY, ECCENTRICITY_CASE_DIRECTORY = (
    ROOT / "astroinfer/builtin/cases",
    ROOT / "plugins/rv/astroinfer_rv/cases/eccentricities",
)


def write_csv(path: Path, columns: dict[str, np.ndarray]) -> None:
    cells = [
        column if column.dtype.kind == "U" else [f"{x:.5g}" for x in column] for column in columns.values()
    ]
    path.write_text("".join(",".join(row) + "\n" for row in [columns, *zip(*cells, strict=True)]))


def write_core_cases(rng: np.random.Generator) -> None:
    error = np.exp(rng.uniform(np.log(0.2), np.log(3), 100))
    template = {"x": np.zeros(100), "x_error": error}
    write_csv(
        CORE_CASES_DIRECTORY / "gaussian.csv",
        astroinfer.simulate("gaussian", template, priors={"mu": 5, "sigma": 1}, seed=1).columns,
    )
    template = {"group": np.repeat([f"g{i + 1}" for i in range(20)], rng.integers(2, 10, 20))}
    template["x"] = np.zeros(len(template["group"]))
    priors = {"mu": 10, "sigma": 1, "scatter": 2}
    write_csv(
        CORE_CASES_DIRECTORY / "groups.csv",
        astroinfer.simulate("groups", template, priors=priors, seed=1).columns,
    )
    write_csv(
        CORE_CASES_DIRECTORY / "coin.csv",
        astroinfer.simulate("coin", n=40, priors={"p": 0.7}, seed=1).columns,
    )
    template = {"x": np.linspace(-2, 4, 50), "y": np.zeros(50), "y_error": np.full(50, 0.3)}
    priors = {
        "c[0]": 1,
        "c[1]": 2,
        "c[2]": -0.5,
        "scatter": 0.2,
        "outlier_fraction": 0.1,
        "outlier_scatter": 5,
    }
    write_csv(
        CORE_CASES_DIRECTORY / "polynomial.csv",
        astroinfer.simulate("polynomial", template, degree=2, priors=priors, seed=1).columns,
    )
    true_values = np.concatenate([rng.normal(-3, 0.6, 75), rng.normal(0, 0.5, 100), rng.normal(3.5, 1, 75)])
    error = rng.uniform(0.2, 0.9, 250)
    write_csv(
        CORE_CASES_DIRECTORY / "mixture.csv",
        {"x": rng.normal(true_values, error), "x_error": error, "x_true": true_values},
    )


def write_eccentricity_case(rng: np.random.Generator) -> None:
    for i in range(50):
        template = {
            "time": np.sort(rng.uniform(0, 100, 14)).round(2),
            "rv": np.zeros(14),
            "rv_error": np.full(14, 2.0),
        }
        priors = {"ecc": "Beta(1, 8)", "k": "Uniform(6, 14)"}
        star = astroinfer.simulate(
            "rv", template, config=ECCENTRICITY_CASE_DIRECTORY.with_suffix(".toml"), priors=priors, seed=i
        )
        write_csv(
            ECCENTRICITY_CASE_DIRECTORY / f"star{i + 1:02}.csv",
            {role: star.columns[role] for role in template},
        )


if __name__ == "__main__":
    write_core_cases(np.random.default_rng(1))
    write_eccentricity_case(np.random.default_rng(2))
