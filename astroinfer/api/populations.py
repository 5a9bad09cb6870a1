"""``astroinfer population``."""

from typing import Any

from astroinfer.api.fitting import fit
from astroinfer.api.results import load
from astroinfer.api.setup import flatten_inputs
from astroinfer.errors import InputError
from astroinfer.files import PathLike, protect_inputs
from astroinfer.runs.run import Run


@protect_inputs
def population(model: PathLike, *runs: Any, parameter: str | None = None, **settings: Any) -> Run:
    """Fit a population to the stored posteriors of its objects, without refitting their data.

    Parameters
    ----------
    model
        ``gaussian``, ``beta``, ``histogram``, or your own file.
    runs
        Runs, or their files. Their own priors are divided out.
    parameter
        The runs' name for the quantity, such as ``ecc``; several, joined by commas. By default, the name
        of the model's true value.
    settings
        The keywords of `astroinfer.fit`.

    Returns
    -------
    Run
    """
    if not (runs := tuple(flatten_inputs(runs))):
        raise InputError("No runs were given. Name the .nc files that `astroinfer fit` wrote.")
    settings |= {"parameter": parameter} if parameter else {}
    return fit(model, *map(load, runs), **settings)
