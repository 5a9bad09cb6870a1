"""The domain's results of a fit: signals, modes, noise models, stability, limits and averaged draws."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from astroinfer.sdk import Data, Draws, InferenceResult, ModelSelection, Parameter, Prior, Problem, statistics
from astroinfer_rv.detection import compute_detection_probability
from astroinfer_rv.detection_limits import compute_detection_limits
from astroinfer_rv.inference.period_search import format_residual_notes
from astroinfer_rv.inference.planet_kernel import PlanetKernel
from astroinfer_rv.model.instruments import format_break_notes
from astroinfer_rv.model.likelihood import build_likelihood
from astroinfer_rv.model.residuals import compute_residuals
from astroinfer_rv.model.settings import count_known_planets, format_epoch_note, get_epoch
from astroinfer_rv.model.stability import assess_stability
from astroinfer_rv.model.variants import set_planet_count
from astroinfer_rv.model_averaging import average_over_counts
from astroinfer_rv.noise_summary import format_probability, summarise_noise
from astroinfer_rv.signals import (
    SECURE_PROBABILITY,
    format_signal_notes,
    format_unlocalised_planet_notes,
    label_modes,
    summarise_signals,
)

UPPER_LIMIT_PROBABILITY = 0.95


def complete_result(problem: Problem, result: InferenceResult, selection: ModelSelection) -> InferenceResult:
    """Add the domain's details and notes to a fit by any sampler.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.
    result
        The fit of the most probable planet count.
    selection
        The counts that were fitted.
    """
    if result.stats["mode"].size == 1:  # a point estimate
        return result
    planet_count = {**problem.options, **result.selected_options}["planets"]
    best_problem, parameters = set_planet_count(problem, planet_count)
    likelihood, kernel = build_likelihood(best_problem), selection.kernels[selection.best_label]
    data = {**likelihood.rows, **likelihood.constants}
    probabilities = {int(label or planet_count): p for label, p in selection.probabilities.items()}
    draws_by_count = {
        int(label or planet_count): x for label, x in selection.collect_draws(result.draws).items()
    }
    assumed_count = min(probabilities)
    baseline = kernel.smc.model.phase_baseline if isinstance(kernel, PlanetKernel) else np.ptp(data["time"])
    signals = summarise_signals(problem.data, draws_by_count, probabilities, baseline, assumed_count)
    for planet in range(assumed_count):
        signals = _add_detection(signals, data, result.draws, planet, parameters)
    details, notes = summarise_noise(problem, draws_by_count, probabilities)
    details["signals"] = signals
    if isinstance(kernel, PlanetKernel):
        result = _add_smc_results(best_problem, result, kernel, draws_by_count, probabilities, signals)
        notes += [*format_break_notes(problem), format_epoch_note(problem)]
    else:  # the mode search has described the periods
        signals = [signal for signal in signals if signal["probability"] is not None]
    if problem.options["stellar_mass"] and planet_count > 1:
        main_mode = {name: values[result.stats["mode"] == 0] for name, values in result.draws.items()}
        details["stability"] = assess_stability(main_mode, planet_count, problem.options["stellar_mass"][0])
        notes += [
            f"Planets {pair['planets'][0]} and {pair['planets'][1]}, if coplanar and edge-on, are Hill "
            f"stable with probability {format_probability(pair['hill'])} and AMD stable with "
            f"{format_probability(pair['amd'])}. A resonance can protect a pair that is neither."
            for pair in details["stability"]
        ]
    return replace(
        result,
        notes=(*format_signal_notes(signals), *result.notes, *notes),
        details={**result.details, **details},
    )


def _add_detection(
    signals: list[dict[str, Any]], data: Data, draws: Draws, planet: int, parameters: Sequence[Parameter]
) -> list[dict[str, Any]]:
    """If the prior gives `planet` one period peak, replace its signal by one with a detection probability."""
    priors = {parameter.name: parameter.prior for parameter in parameters}
    period, period_draws = priors[f"period[{planet}]"], draws[f"period[{planet}]"]
    median, width = period.spread if isinstance(period, Prior) else (period, 0.0)
    if not isinstance(priors[f"k[{planet}]"], Prior) or width > median * min(
        0.05, median / np.ptp(data["time"])
    ):
        return signals
    low, high = np.quantile(period_draws, [0.001, 0.999])
    matches = [s for s in signals if s["probability"] is None and low <= s["period"]["median"] <= high]
    signal = {
        "probability": compute_detection_probability(data, draws, planet, parameters),
        "weight": 1.0,
        "period": statistics(period_draws.ravel()),
        "k": statistics(draws[f"k[{planet}]"].ravel()),
        "labels": matches[0]["labels"] if matches else [],
        "planet": planet,
    }
    if signal["probability"] < SECURE_PROBABILITY:
        signal["upper_limits"] = {"confidence": UPPER_LIMIT_PROBABILITY} | {
            name: float(np.quantile(draws[f"{name}[{planet}]"], UPPER_LIMIT_PROBABILITY))
            for name in ("k", "msini")
            if f"{name}[{planet}]" in draws
        }
    index = signals.index(matches[0]) if matches else 0
    return [*signals[:index], signal, *(other for other in signals[index:] if other not in matches)]


def _add_smc_results(
    problem: Problem,
    result: InferenceResult,
    kernel: PlanetKernel,
    draws_by_count: Mapping[int, Draws],
    probabilities: Mapping[int, float],
    signals: Sequence[Mapping[str, Any]],
) -> InferenceResult:
    """Add the period modes, the detection limits and the draws averaged over counts."""
    model, draws, notes = kernel.smc.model, result.draws, list(result.notes)
    labels, modes = label_modes(draws, model.planet_count, model.phase_baseline)
    row = kernel.get_evaluations()[..., 1][labels == 0].argmax()
    best_values = {name: values[labels == 0][row] for name, values in draws.items()}
    details: dict[str, Any] = {
        "epoch": get_epoch(problem),
        "detection_limits": compute_detection_limits(problem, model.data, best_values),
    }
    if not result.selected_options:
        notes += format_residual_notes(compute_residuals(model.data, best_values)) * (
            "gp_amplitude" not in draws
        )
    elif "gp_amplitude" not in draws:
        notes += format_unlocalised_planet_notes(signals, probabilities)
    if modes:
        details["modes"] = modes
        notes.append(
            f"The periods have {len(modes)} separate modes. The parameters shown are those of the main mode, "
            f"with {modes[0]['weight']:.1%} of the probability; the draws cover them all."
        )
    if len(draws_by_count) > 1:
        average = average_over_counts(
            draws_by_count, probabilities, best_values, count_known_planets(problem)
        )
        result = replace(result, average=average)
    return replace(
        result,
        stats={**result.stats, "mode": labels},
        notes=tuple(notes),
        details={**result.details, **details},
    )
