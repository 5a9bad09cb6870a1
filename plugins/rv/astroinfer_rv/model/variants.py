"""The planet counts that ``planets=auto`` compares, and their prior weights."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from astroinfer.sdk import (
    InputError,
    ModelSelection,
    Parameter,
    Prior,
    Problem,
    Variant,
    Variants,
)
from astroinfer_rv.inference.period_search import get_frequency_range
from astroinfer_rv.model.priors import ELEMENT_NAMES, NUISANCE_PREFIXES, resolve_parameters
from astroinfer_rv.model.settings import count_known_planets

_DEFAULT_MAX_PLANETS = 8
_MIN_BAYES_FACTOR = 150  # Kass and Raftery's "very strong"; by default a smaller one ends the search


def list_planet_counts(problem: Problem, parameters: Sequence[Parameter]) -> Variants | None:
    """Return a variant for each planet count, or None if the option ``planets`` fixes the count.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.
    parameters
        The resolved parameters.
    """
    options = problem.options
    if options["planets"] != "auto":
        return None
    min_count, max_count = _get_count_range(problem, parameters)
    return Variants(
        [
            Variant(str(n), {"planets": n}, options["planet_odds"] ** n)
            for n in range(min_count, max_count + 1)
        ],
        "planet count",
        min_log_bayes_factor=np.log(_MIN_BAYES_FACTOR) if options["max_planets"] is None else -np.inf,
        probability_key="planet_count",
        evidence_key="planet_evidence",
        describe=partial(_describe_counts, options["planet_odds"]),
    )


def _get_count_range(problem: Problem, parameters: Sequence[Parameter]) -> tuple[int, int]:
    """Return the minimum and maximum planet counts to compare."""
    max_count = problem.options["max_planets"]
    known_count = count_known_planets(problem)
    if max_count is not None and max_count < known_count:
        raise InputError(
            f"The priors name {_format_planet_count(known_count)}, but max_planets is {max_count}. Raise it."
        )
    extended_parameters = set_planet_count(problem, known_count + 1)[1]
    period = next(
        parameter.prior for parameter in extended_parameters if parameter.name == f"period[{known_count}]"
    )
    baseline = np.ptp(problem.data.columns["time"])
    if not isinstance(period, Prior) or (
        period.spread[1] < 0.05 * period.spread[0] and np.ptp(get_frequency_range(period)) * baseline < 10
    ):
        return max(known_count, 1), max(known_count, 1)  # a shared narrow period prior means one known planet
    # The terms of noise=auto and trend=auto have proper, narrow priors, so they use up no rows.
    optional_prefixes = NUISANCE_PREFIXES if problem.options["noise"] == "auto" else ("drift",)
    nuisance_count = sum(
        parameter.free
        for parameter in parameters
        if parameter.name.partition("[")[0] not in ELEMENT_NAMES
        and not parameter.name.startswith(optional_prefixes)
    )
    supported_count = int(np.clip((len(problem.data) - nuisance_count) // 5, 1, _DEFAULT_MAX_PLANETS))
    return known_count, max_count or max(supported_count, known_count)


def set_planet_count(problem: Problem, planet_count: int) -> tuple[Problem, Sequence[Parameter]]:
    """Return `problem` with `planet_count` planets, and its resolved parameters."""
    problem = replace(problem, options={**problem.options, "planets": planet_count})
    return problem, resolve_parameters(problem)


def _format_planet_count(n: int) -> str:
    return f"{n} planet{'s' * (n != 1)}"


def _describe_counts(planet_odds: float, selection: ModelSelection) -> list[str]:
    """Return notes on the probabilities of the planet counts, and on the limits of the search."""
    counts, best_count = [int(label) for label in selection.variants], int(selection.best_label)
    best_log_evidence = selection.evidences[selection.best_label].value
    listing = "; ".join(
        f"{label}: {probability:.3f} ({selection.evidences[label].value - best_log_evidence:+.1f})"
        for label, probability in selection.probabilities.items()
    )
    notes = []
    if len(counts) > 1:
        notes.append(
            f"The parameters and ln Z are those of {_format_planet_count(best_count)}. The probability of "
            f"each number (and its ln Z difference) is {listing}. Each further planet has prior odds of "
            f"{planet_odds:.3g}. A count includes planets too light or distant to detect."
        )
    if counts[0]:
        notes.append(f"The priors name {_format_planet_count(counts[0])}, assumed to exist.")
    if len(counts) > 1 and best_count == counts[-1]:
        notes.append(
            f"No more than {_format_planet_count(best_count)} were tried. There may be more: see max_planets."
        )
    return notes
