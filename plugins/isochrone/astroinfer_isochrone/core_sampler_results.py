"""The result of a core sampler on one star, in the form of the default's."""

from dataclasses import replace

import numpy as np

from astroinfer.sdk import InferenceResult, Objects, Problem, compare_marginals
from astroinfer_isochrone import catalogue_summaries as summaries
from astroinfer_isochrone.inference.catalogue_fit import REFERENCE_ESS, sample_reference
from astroinfer_isochrone.model.priors import UNITS
from astroinfer_isochrone.model.star_likelihood import evaluate_coordinates
from astroinfer_isochrone.model.star_model import get_star_model

_STORED_DRAW_COUNT = 512


def convert_result(problem: Problem, result: InferenceResult, rng: np.random.Generator) -> InferenceResult:
    """Convert a core sampler's `result` to the model's parameters, and check it by importance sampling.

    The result has the same table of objects as the default's. It is unconverged if the two methods disagree,
    as when the chains miss an evolutionary stage.
    """
    model, columns, shape = get_star_model(problem), problem.data.columns, result.draws["feh"].shape
    reference, statistics, stars = sample_reference(problem, rng)
    raw = evaluate_coordinates(model.tables, {name: x[0] for name, x in stars.items()}, result.draws, rng)
    draws, reference = (summaries.convert_draws(model, columns, x) for x in (raw, reference))
    diagnostics = min(result.diagnostics.values(), key=lambda entry: entry.ess_bulk or np.inf)
    ess, order = diagnostics.ess_bulk or float(np.prod(shape)), rng.permutation(np.prod(shape))
    shuffled = {name: values[:, order] for name, values in draws.items()}
    table = summaries.summarise_stars(
        model, columns, stars, shuffled, statistics | {"ess": np.array([ess])}, 0
    )
    stored = {name: np.float32(shuffled[name][:, :_STORED_DRAW_COUNT]) for name in summaries.STORED_DRAWS}
    assembled = summaries.assemble_result(
        model, columns, Objects(table, stored, UNITS), {n: draws[n] for n in UNITS}, 0
    )
    sizes = min(ess, REFERENCE_ESS), min(statistics["ess"][0], REFERENCE_ESS)
    return replace(
        assembled,
        sampler=result.sampler,
        draws={name: values.reshape(shape) for name, values in assembled.draws.items()},
        diagnostics=dict.fromkeys(UNITS, diagnostics),
        stats={name: values for name, values in result.stats.items() if name != "lp"},
        failure_reason=result.failure_reason
        or compare_marginals(draws, {n: reference[n] for n in UNITS}, sizes),
        notes=(
            *assembled.notes,
            *result.notes,
            "Importance sampling initialised the sampler, checked its draws, and gave the evidence.",
        ),
        log_evidence={"value": float(table["log_evidence"][0]), "error": float(statistics["ess"][0] ** -0.5)},
    )
