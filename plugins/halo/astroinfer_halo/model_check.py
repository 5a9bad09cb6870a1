"""The model check of ``halo``: counts in distance and on the sky, against a mock catalogue."""

import numpy as np

from astroinfer.sdk import Discrepancy, Problem, Run, check_counts, kpc_of, unit_vectors
from astroinfer_halo.simulation import SurveySimulator

_MIN_MOCK_STARS, _MAX_MOCK_STARS = 1000, 8000


def check_model(problem: Problem, run: Run, rng: np.random.Generator) -> list[Discrepancy]:
    """Compare the stars' counts with those of a mock catalogue of the best draw.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.
    run
        A finished halo fit.
    rng
        Random number generator.

    Returns
    -------
    list[Discrepancy]
        The tests in distance, on the sky, and in both together.
    """
    columns, best_index = problem.data.columns, run.likeliest
    params = {name: float(values[best_index]) for name, values in run.mode_draws().items()}
    mock_count = int(np.clip(2 * len(problem.data), _MIN_MOCK_STARS, _MAX_MOCK_STARS))
    rows = rng.integers(len(problem.data), size=mock_count)
    mock = SurveySimulator.from_problem(problem).sample_like(params, columns["distmod_error"], rows, rng)
    observed = np.column_stack([unit_vectors(columns["l"], columns["b"]), np.log(kpc_of(columns["distmod"]))])
    simulated = np.column_stack([mock.directions, np.log(mock.observed_distances)])
    # Give distance the same variance as direction, so that the joint cells divide both.
    scale = np.append(np.ones(3), simulated[:, :3].std(axis=0).max() / simulated[:, 3].std())
    causes = {
        "in distance": (
            slice(3, None),
            "probably the wrong radial profile (try density=broken), a wrong depth or completeness in "
            "fields, or tracers of unequal luminosity with no magnitudes",
        ),
        "on the sky": (
            slice(3),
            "probably substructure that needs masks, a wrong footprint in fields, or a triaxial halo",
        ),
        "in position and distance": (
            slice(None),
            "probably a stream or a satellite, or a depth or a flattening that varies",
        ),
    }
    return [
        test
        for coordinates, (axes, cause) in causes.items()
        for test in check_counts(
            (observed * scale)[:, axes], (simulated * scale)[:, axes], coordinates, cause
        )
    ]
