"""The kernel of ``isochrone``, and the start of a core sampler on one star."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from astroinfer.sdk import (
    InferenceResult,
    InputError,
    Kernel,
    Mode,
    ModeSearchResult,
    Parameter,
    Posterior,
    Problem,
    StoppingCriteria,
    fit_objects,
)
from astroinfer_isochrone import catalogue_summaries as summaries
from astroinfer_isochrone.inference.star_sampler import Columns, sample_stars
from astroinfer_isochrone.model.priors import UNITS
from astroinfer_isochrone.model.star_likelihood import COORDINATES
from astroinfer_isochrone.model.star_model import get_star_model

REFERENCE_ESS, _REFERENCE_DRAW_COUNT = 2000, 4000


class CatalogueKernel(Kernel):
    """Importance sampling of each star of `problem`, under the resolved `parameters`."""

    name = "importance"
    exclusive_reason = "each star has a posterior of its own, and its own p_value in `summary --objects`"
    thresholds = summaries.THRESHOLDS

    def __init__(self, problem: Problem, parameters: Sequence[Parameter]) -> None:
        self.problem, self.parameters = problem, parameters

    def sample(self, criteria: StoppingCriteria) -> InferenceResult:
        """Fit every star."""
        model, data = get_star_model(self.problem, self.parameters), self.problem.data
        settings = replace(
            self.problem, data=replace(data, columns={n: x[:0] for n, x in data.columns.items()})
        )
        fit_block = partial(_fit_block, settings, self.parameters, criteria.ess, criteria.budget)
        objects, pooled = fit_objects(
            fit_block, data.columns, summaries.STORED_DRAWS, UNITS, criteria, self.rng
        )
        return summaries.assemble_result(model, data.columns, objects, pooled, criteria.ess)


def search_modes(problem: Problem, posterior: Posterior, rng: np.random.Generator) -> ModeSearchResult:
    """Return one Gaussian with the moments of the star's importance draws, to initialise a core sampler.

    An optimiser would stop at the interpolation's nodes.
    """
    draws = sample_reference(problem, rng)[0]
    points = posterior.coordinates({name: draws[name][0].astype(float) for name in COORDINATES}).clip(-15, 15)
    # A fixed parameter is uniform on a narrow interval, so its coordinate is a standard logistic variate.
    fixed = get_star_model(problem).priors.fixed
    for axis in (i for i, name in enumerate(list(UNITS)[:5]) if name in fixed):
        points[:, axis] = rng.logistic(size=len(points))
    scale = np.linalg.cholesky(np.cov(points.T) + 1e-14 * np.eye(len(COORDINATES)))
    return ModeSearchResult((Mode(points.mean(axis=0), scale, 0.0),))


def _fit_block(
    problem: Problem,
    parameters: Sequence[Parameter],
    ess: int,
    budget: float,
    columns: Columns,
    seed: int,
    draw_count: int,
) -> tuple[Columns, Columns]:
    model = get_star_model(problem, parameters)
    raw, diagnostics, stars = sample_stars(model, columns, seed, draw_count, ess, budget)
    draws = summaries.convert_draws(model, columns, raw, diagnostics["ess"])
    return summaries.summarise_stars(model, columns, stars, draws, diagnostics, ess), draws


def sample_reference(problem: Problem, rng: np.random.Generator) -> tuple[Columns, Columns, Columns]:
    """Return the result of `sample_stars` for a table of one star, to start and check a core sampler."""
    seed = int(rng.integers(2**63))
    result = sample_stars(
        get_star_model(problem), problem.data.columns, seed, _REFERENCE_DRAW_COUNT, REFERENCE_ESS
    )
    if not result[1]["ess"][0] > 0:
        raise InputError("The star has no measurements, or the priors rule them out. Check the units.")
    return result
