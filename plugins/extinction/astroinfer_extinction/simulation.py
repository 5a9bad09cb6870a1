"""Simulation of stars from the model: true distances, true reddenings, then both measurements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from astroinfer.sdk import InputError, Parameter, Problem, by_base
from astroinfer_extinction.model.likelihood import OUTLIER_DOF, apply_outliers, build_problem_constants
from astroinfer_extinction.model.magnitude_limit import fit_selection
from astroinfer_extinction.model.priors import derive_parameters, sample_cloud_distances
from astroinfer_extinction.model.profiles import Cells, Profile
from astroinfer_extinction.model.stars import Stars, modulus_to_pc, pc_to_x, x_to_pc


def simulate_sightline(
    problem: Problem, parameters: Sequence[Parameter], rng: np.random.Generator
) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """Draw parameters from their priors, and measurements with the errors of the problem's data.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.
    parameters
        The resolved parameters, with their priors.
    rng
        Random number generator.

    Returns
    -------
    values : dict
        True parameter values by name.
    columns : dict
        Measurements, ``ebv_true`` (mag) and ``distance_true`` (pc), shape (stars,).
    """
    if problem.options["nside"]:
        raise InputError("A simulation is of one sightline. Omit the option nside.")
    columns = problem.data.columns
    stars, values = Stars.from_columns(columns), _sample_priors(parameters, rng)
    params, profile = by_base(values, np.array), Profile(problem.options["profile"], stars.parallax)
    grid = profile.build_grid(params, build_problem_constants(problem))

    fractions = grid.cells.star_density * grid.cells.width
    cells = Cells(
        *np.array(grid.cells)[:, rng.choice(len(fractions), len(stars), p=fractions / fractions.sum())]
    )
    offset = rng.uniform(-0.5, 0.5, len(stars)) * cells.width
    x, shifted_ebv = cells.centre + offset, rng.normal(cells.ebv + cells.slope * offset, cells.variance**0.5)
    true_ebv, distances_pc = shifted_ebv - params.get("zero_point", 0.0), x_to_pc(x, stars.parallax)
    distance_noise, ebv_noise = rng.normal(size=(2, len(stars)))
    ebv_noise = stars.correlation * distance_noise + np.sqrt(1 - stars.correlation**2) * ebv_noise
    outlier_variates = rng.uniform(size=len(stars)), rng.standard_t(OUTLIER_DOF, len(stars))
    measurements = {
        "ebv": apply_outliers(
            grid.outlier_params, shifted_ebv + stars.ebv_error * ebv_noise, *outlier_variates
        )
    }
    if selection := fit_selection(problem):
        moduli = pc_to_x(distances_pc, False) + selection.band_ratio * shifted_ebv
        measurements["magnitude"] = selection.sample_magnitudes(params["luminosity"], moduli, rng)
    measured_x = x + stars.x_error * distance_noise
    if "distance" in columns:
        distance = modulus_to_pc(measured_x) / 1000
        measurements |= {
            "distance": distance,
            "distance_error": columns["distance_error"] / columns["distance"] * distance,
        }
    else:
        measurements |= {"parallax": -measured_x} if stars.parallax else {"distmod": measured_x}
    values |= derive_parameters(problem, parameters, values)
    true_columns = {"ebv_true": true_ebv, "distance_true": distances_pc}
    return {
        parameter.name: float(values[parameter.name]) for parameter in parameters
    }, measurements | true_columns


def _sample_priors(parameters: Sequence[Parameter], rng: np.random.Generator) -> dict[str, Any]:
    """Draw one value of each parameter, with the cloud distances ordered."""
    values = {parameter.name: parameter.prior for parameter in parameters if parameter.prior is not None}
    values |= {
        parameter.name: parameter.prior.sample(rng, 1)[0] for parameter in parameters if parameter.free
    }
    if "cloud_distance[1]" in values:
        cloud_distances = sample_cloud_distances(parameters, rng, 20_000)[0][0]
        values |= {f"cloud_distance[{i}]": distance for i, distance in enumerate(cloud_distances)}
    return values
