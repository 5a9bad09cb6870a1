"""The bundled cases. One fits a simulated survey by each method, and with its selection ignored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from astroinfer.sdk import COLOURS, Case, Run, new_figure

TRUE_PARAMETERS = {"slope": 3.0, "q": 0.7}
_CASES_DIRECTORY = Path(__file__).parent / "cases"
_SAMPLERS = {"quadrature": "auto", "pseudo-marginal": "pseudo-marginal", "noisy": "noisy"}
_ALL_SKY_FIELDS = [{"all_sky": True, "distance": [0, 300]}]


@dataclass(frozen=True, repr=False)
class MethodComparison:
    """Fits of one catalogue by several methods.

    Attributes
    ----------
    runs
        The runs by method name.
    """

    runs: Mapping[str, Run]

    def to_dict(self) -> dict[str, Any]:
        """Return the true parameters and the summary of each run."""
        return {
            "truth": TRUE_PARAMETERS,
            "runs": {name: run.summary().to_dict() for name, run in self.runs.items()},
        }

    def __repr__(self) -> str:
        lines = [f"{'':20}{'slope':16}q", f"{'truth':20}{TRUE_PARAMETERS['slope']:<16}{TRUE_PARAMETERS['q']}"]
        for name, run in self.runs.items():
            cells = (f"{run.draws[key].mean():.3f} ± {run.draws[key].std():.3f}" for key in TRUE_PARAMETERS)
            lines.append(f"{name:20}{'   '.join(cells)}{'' if run.converged else '   NOT CONVERGED'}")
        notes = [note for run in self.runs.values() for note in run.notes if "draws" in note]
        return "\n".join([*lines, "", *notes])

    def plot(self) -> dict[str, Any]:
        """Plot each method's posterior with the true values, and return the figures by name."""
        figure = new_figure(9, 3.6)
        for axes, (key, true_value) in zip(figure.subplots(1, 2), TRUE_PARAMETERS.items(), strict=True):
            for colour, (name, run) in zip(COLOURS, self.runs.items(), strict=False):
                axes.stairs(*np.histogram(run.draws[key], 24, density=True), color=colour, label=name)
            axes.axvline(true_value, color="k", linestyle="--", linewidth=1, label="truth")
            axes.set(xlabel=key, ylabel="Posterior density")
        figure.axes[0].legend(frameon=False)
        return {"methods": figure}


def compare_methods(
    case: Case, fit: Callable[..., Run], compare: Callable[..., Any], seed: int
) -> MethodComparison:
    """Fit by the three methods, and once more with the selection ignored.

    Parameters
    ----------
    case
        The case's files and settings.
    fit
        The core's fit function.
    compare
        The core's comparison function; unused.
    seed
        Seed of every fit.

    Returns
    -------
    MethodComparison
        The four runs.
    """
    fit_settings = {"config": case.settings, "seed": seed}
    runs = {
        name: fit(case.model, *case.files, sampler=sampler, **fit_settings)
        for name, sampler in _SAMPLERS.items()
    }
    return MethodComparison(
        runs
        | {
            "selection ignored": fit(
                case.model, *case.files, fields=_ALL_SKY_FIELDS, substructure="none", **fit_settings
            )
        }
    )


def _make_case(name: str, summary: str, file_name: str, settings_name: str = "", **extra_fields: Any) -> Case:
    """Return a case whose files are in the cases directory."""
    return Case(
        name,
        "halo",
        summary,
        (_CASES_DIRECTORY / file_name,),
        _CASES_DIRECTORY / f"{settings_name or name}.toml",
        **extra_fields,
    )


CASES = [
    _make_case("two-cones", "500 simulated halo stars in an SDSS-like survey of two cones", "two-cones.csv"),
    _make_case(
        "globular-clusters", "The Milky Way's globular clusters, from 3 to 40 kpc", "globular_clusters.ecsv"
    ),
    _make_case(
        "halo-methods",
        "The two cones by quadrature, pseudo-marginal and noisy, and with the selection ignored",
        "two-cones.csv",
        "two-cones",
        study=compare_methods,
    ),
]
