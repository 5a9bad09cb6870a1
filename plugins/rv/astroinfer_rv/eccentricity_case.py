"""The population case study: the eccentricity distribution of simulated planets."""

from pathlib import Path

from astroinfer.sdk import Case

_CASE_DIRECTORY = Path(__file__).parent / "cases"
ECCENTRICITY_CASE = Case(
    "eccentricities",
    "rv",
    "The eccentricity distribution of 50 simulated planets, from Beta(1, 8), in two steps",
    tuple(sorted((_CASE_DIRECTORY / "eccentricities").glob("*.csv"))),
    _CASE_DIRECTORY / "eccentricities.toml",
    population=("beta", "ecc"),
)
