"""The bundled cases."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from astroinfer.sdk import Case, Run
from astroinfer_extinction.isochrone_runs import FLAT_EBV_PRIOR
from astroinfer_extinction.plots import create_figures

CASES_DIRECTORY = Path(__file__).parent / "cases"


@dataclass(frozen=True, repr=False)
class TwoStageResult:
    """The two runs of a fit from photometry.

    Attributes
    ----------
    stars
        The isochrone fit of every star.
    profile
        The extinction fit to that run.
    """

    stars: Run
    profile: Run

    def to_dict(self) -> dict[str, Any]:
        """Return the summary of the extinction fit."""
        return self.profile.summary().to_dict()

    def plot(self) -> dict[str, Any]:
        """Return the figures of the extinction fit by name."""
        return create_figures(self.profile)

    def __repr__(self) -> str:
        return f"isochrone: {len(self.stars.data):,} stars, and then\n{self.profile!r}"


def fit_from_photometry(case: Case, fit: Callable[..., Run], compare: Any, seed: int) -> TwoStageResult:
    """Fit each star's photometry, and then the profile.

    Parameters
    ----------
    case
        The case's files and settings.
    fit
        The core's fit function.
    compare
        The core's comparison function; unused.
    seed
        Seed of both fits.

    Returns
    -------
    TwoStageResult
        Both runs.
    """
    isochrone_run = fit("isochrone", *case.files, priors={"ebv": FLAT_EBV_PRIOR}, seed=seed)
    return TwoStageResult(isochrone_run, fit("extinction", isochrone_run, config=case.settings, seed=seed))


def list_cases() -> list[Case]:
    """List the bundled cases.

    Returns
    -------
    list[Case]
        The cases, with ``kepler-field`` only if the isochrone plugin is installed.
    """

    def make_case(name: str, file_name: str, summary: str, **extra_fields: Any) -> Case:
        return Case(
            name,
            "extinction",
            summary,
            (CASES_DIRECTORY / file_name,),
            CASES_DIRECTORY / f"{name}.toml",
            **extra_fields,
        )

    cases = [
        make_case(
            "shrinkage",
            "shrinkage.csv",
            "A simulated sightline, whose noisy reddenings shrink towards the profile",
        ),
        make_case(
            "ophiuchus", "ophiuchus.ecsv", "The distance of the Ophiuchus cloud, from 144 Hipparcos stars"
        ),
        make_case(
            "south-pole", "south_pole.ecsv", "A control with no cloud: 283 stars at the south Galactic pole"
        ),
    ]
    if find_spec("astroinfer_isochrone"):
        summary = "The Kepler field's reddening, from the photometry of 2,236 stars through isochrone"
        cases.append(make_case("kepler-field", "kepler_field.csv", summary, study=fit_from_photometry))
    return cases
