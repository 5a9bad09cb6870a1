"""The probabilities of the noise components and of a drift, averaged over planet counts."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np

from astroinfer.sdk import Draws, Problem, statistics
from astroinfer_rv.model.derived import AU, DAY, GM_JUPITER
from astroinfer_rv.model.indicators import collect_indicator_series
from astroinfer_rv.model.noise import COMPONENT_AMPLITUDES

_MIN_DRIFT_PROBABILITY = 0.9


def summarise_noise(
    problem: Problem, draws_by_count: Mapping[int, Draws], count_probabilities: Mapping[int, float]
) -> tuple[dict[str, Any], list[str]]:
    """Summarise what ``noise=auto`` and ``trend=auto`` found.

    Parameters
    ----------
    problem
        The data, options and user priors.
    draws_by_count
        Posterior draws for each planet count, shape (chains, draws) per parameter.
    count_probabilities
        Posterior probability of each planet count.

    Returns
    -------
    details
        ``noise_probabilities`` of each combination of components, ``noise_components`` with each one's
        probability, the ``indicators`` used, and ``drift``.
    notes
        Sentences on those.
    """
    details: dict[str, Any] = {}
    notes, total = [], sum(count_probabilities[count] for count in draws_by_count)
    weights = {count: count_probabilities[count] / total for count in draws_by_count}
    best_draws = draws_by_count[max(weights, key=weights.__getitem__)]
    if problem.options["noise"] == "auto":
        amplitudes = {name: key for name, key in COMPONENT_AMPLITUDES.items() if key in best_draws}
        models: dict[tuple[str, ...], float] = defaultdict(float)
        for count, draws in draws_by_count.items():
            patterns = list(
                zip(*((draws[key].ravel() > 0).tolist() for key in amplitudes.values()), strict=True)
            )
            for pattern, size in Counter(patterns).items():
                models[tuple(compress(amplitudes, pattern))] += weights[count] * size / len(patterns)
        ranked = sorted(models.items(), key=lambda item: -item[1])
        details["noise_probabilities"] = {"+".join(names) or "white": p for names, p in ranked}
        components = {
            name: min(sum(p for key, p in models.items() if name in key), 1.0) for name in amplitudes
        }
        details["noise_components"] = components
        notes.append(
            "The results are averaged over noise models. Each component has prior probability 0.5 by "
            "default, "
            f"and now has: {', '.join(f'{name} {format_probability(p)}' for name, p in components.items())}."
        )
        if series := collect_indicator_series(problem.data):
            details["indicators"] = list(series.names)
            notes.append(
                f"The rotation and the cycle are shared with the indicators {', '.join(series.names)}."
            )
    if problem.options["trend"] == "auto":
        probability = sum(
            w * float(np.mean(draws_by_count[n]["drift_amplitude"] > 0)) for n, w in weights.items()
        )
        drift: dict[str, Any] = {"probability": min(probability, 1.0)}
        details["drift"] = drift
        slope = best_draws["slope"][best_draws["drift_amplitude"] > 0]
        if probability >= _MIN_DRIFT_PROBABILITY and len(slope):
            # A companion of mass m at distance r accelerates the star by at most G m / r².
            min_mass = float(np.quantile(np.abs(slope), 0.05) / DAY * AU**2 / GM_JUPITER)
            drift |= {"slope": statistics(slope), "min_mass_at_1_au": min_mass}
            notes.append(
                f"The velocities drift by {np.median(slope) * 365.25:.3g} ± {slope.std() * 365.25:.2g} m/s a "
                "year "
                f"(probability {format_probability(probability)}). No orbit is measured. A companion would "
                f"need a period beyond about {np.ptp(problem.data.columns['time']):.3g} d and at least "
                f"{min_mass:.2g} "
                "Jupiter masses times the square of its distance in au. Secular acceleration, a long "
                "magnetic cycle and the instrument can also cause a drift."
            )
    return details, notes


def format_probability(probability: float) -> str:
    """Format a probability to two decimals, without rounding it to certainty."""
    return "over 0.99" if probability > 0.99 else f"{probability:.2f}"
