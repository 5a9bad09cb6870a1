"""Construction of a plan's columns from runs and their candidates."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from astroinfer.design.decisions import EstimateLoss
from astroinfer.design.forecast import ModelMixturePredictive, PosteriorPredictive
from astroinfer.design.gain import estimate_gains
from astroinfer.design.planning_target import PlanningTarget, unwrap_circular_draws
from astroinfer.design.rollouts import ParticleRollouts, SelectedCandidate
from astroinfer.design.schedule import GreedySelector, select_observations
from astroinfer.design.simulation_model import CandidateSimulator
from astroinfer.design.utility_functions import (
    CustomUtility,
    LabelInformationGain,
    TotalInformationGain,
    Utility,
    build_marginal_utility,
)
from astroinfer.errors import InputError
from astroinfer.runtime.progress import Progress

Columns = dict[str, np.ndarray]
_MAX_STORED_VALUES = 40_000_000  # limit on draws times candidates in memory
_MIN_STORED_DRAWS = 200
_STOP_REASONS = {
    "full": "no candidate remains available",
    "cost": "the next is not worth its cost",
    "saturated": "the draws cannot rank more. Observe these, update the fit and plan again",
}
_METHOD_NOTES = {
    "neighbours": "Where the method is 'neighbours', a sum over the draws would saturate near the log of "
    "their number, so the gain is from a nearest-neighbour entropy estimate, which does not.",
    "gaussian": "Where the method is 'gaussian', the outcomes are approximated as jointly normal. The error "
    "includes an estimate of the approximation error.",
}


@dataclass(frozen=True)
class PlanRequest:
    """The objective of a plan, from the arguments of `astroinfer.plan`.

    If `probabilities` is set, the runs are competing models of the same data.
    """

    count: int = 1
    about: Sequence[str] = ()
    loss: str | None = None
    function: Callable[..., Any] | None = None
    probabilities: np.ndarray | None = None
    min_gain: float | None = None

    def build_utility(self, draws: Mapping[str, np.ndarray]) -> Utility:
        """Construct the requested utility for one model's draws.

        Parameters
        ----------
        draws
            Draws by parameter name, each of shape (draws,).
        """
        if self.function or self.loss:
            return CustomUtility(
                self.function or EstimateLoss.from_name(str(self.loss), self.about, draws).compute_utility,
                draws,
            )
        return build_marginal_utility(self.about, draws) if self.about else TotalInformationGain()


class PlanFields(NamedTuple):
    """The fields of a `Plan` that the planner computes."""

    chosen: Columns
    candidates: Columns
    utility: str
    units: dict[str, str]
    notes: list[str]
    stop: bool


def make_plan(
    targets: Sequence[PlanningTarget], request: PlanRequest, rng: np.random.Generator, progress: Progress
) -> PlanFields:
    """Estimate every candidate's gain, and select the observations.

    Parameters
    ----------
    targets
        The objects, or the competing models of one object.
    request
        The objective and the number of observations.
    rng
        Random number generator.
    progress
        Callback that takes a label and the completed fraction.

    Returns
    -------
    PlanFields
        The columns, units and notes of the plan.
    """
    observable_targets, notes = _filter_observable(targets if request.probabilities is None else targets[:1])
    max_draws = min(
        2000, _MAX_STORED_VALUES // sum(len(target.candidates.table) for target in observable_targets)
    )
    if max_draws < _MIN_STORED_DRAWS and request.count > 1:
        raise InputError(
            f"A schedule takes at most {_MAX_STORED_VALUES // _MIN_STORED_DRAWS:,} candidates. Use a larger "
            "--step."
        )
    gain_column, scale = ("gain", 1.0) if request.function or request.loss else ("gain_bits", 1 / math.log(2))
    durations = {target.window.exposure + target.window.overhead for target in observable_targets}
    selectors, tables = [], []
    for target in observable_targets:
        predictive, utility = _build_objective(target, targets, request)
        cost = target.cost
        if cost is None and len(durations) > 1:
            cost = np.full(len(predictive), max(24 * (target.window.exposure + target.window.overhead), 1e-6))
        individual_gains = estimate_gains(predictive, utility, rng, progress)
        costs = np.ones(len(predictive)) if cost is None else cost
        candidate_simulator, refit = CandidateSimulator(target.design, target.offer), None
        can_refit = target.design.refits and candidate_simulator.can_append
        if target.simulation_model and can_refit and request.probabilities is None and not target.run.average:
            refit = partial(
                ParticleRollouts,
                target.simulation_model,
                candidate_simulator,
                target.draws,
                request.build_utility,
                rng,
            )
        offer = target.offer
        selectors.append(
            GreedySelector(
                predictive,
                utility,
                individual_gains,
                costs,
                rng,
                offer.shared_noise,
                max_draws,
                refit,
                offer.clashes,
                not target.design.refits,
                offer.vector_moments if request.probabilities is None else None,
            )
        )
        table = _build_candidate_columns(target) | {
            gain_column: individual_gains.value * scale,
            "gain_error": individual_gains.error * scale,
        }
        if cost is not None:
            table |= {"cost": cost, "gain_per_cost": table[gain_column] / cost}
        tables.append(table | {"method": np.where(individual_gains.saturated, "neighbours", "direct")})

    slots = [target.candidates.slots for target in observable_targets if target.candidates.slots]
    min_gain = -math.inf if request.min_gain is None else request.min_gain / scale
    selections, stop_reason = select_observations(selectors, request.count, slots, min_gain, progress)
    candidates = {
        name: np.concatenate([target_table[name] for target_table in tables])
        for name in tables[0]
        if all(name in target_table for target_table in tables)
    }
    selected_columns = _build_selected_columns(
        candidates,
        np.cumsum([0, *(len(selector.predictive) for selector in selectors)]),
        selections,
        gain_column,
        scale,
    )

    if stop_reason:
        notes.append(
            f"{len(selections)} of the {request.count} observations asked for are planned: "
            f"{_STOP_REASONS[stop_reason]}."
        )
    notes += [
        text
        for method, text in _METHOD_NOTES.items()
        if method in {*selected_columns["method"], *candidates["method"]}
    ]
    if len(durations) > 1 and observable_targets[0].cost is None:
        notes.append("The cost is the exposure and overhead, in hours.")
    if request.probabilities is not None:
        probability_text = ", ".join(
            f"{target.name} {p:.3g}" for target, p in zip(targets, request.probabilities, strict=True)
        )
        notes.append(f"The models' probabilities are: {probability_text}.")
    notes += dict.fromkeys(note for target in observable_targets for note in _generate_notes(target))
    objective = (
        "which model is true"
        if request.probabilities is not None
        else ", ".join(request.about) or "all parameters"
    )
    units = {role.name: role.unit for role in observable_targets[0].design.roles} | {
        "gain_bits": "bit",
        "exposure": "min",
    }
    units |= dict.fromkeys(("altitude", "sun_altitude", "moon_distance"), "deg")
    units = {name: unit for name, unit in units.items() if unit and name in candidates}
    title = (
        "your utility"
        if request.function
        else f"less {request.loss} loss in {objective}"
        if request.loss
        else f"information about {objective}"
    )
    return PlanFields(selected_columns, candidates, title, units, notes, not selections)


def _filter_observable(targets: Sequence[PlanningTarget]) -> tuple[list[PlanningTarget], list[str]]:
    """Return the targets that have candidates, and a note for each other target."""
    notes = [
        f"{target.name} cannot be observed: {target.candidates.unavailable_reason}."
        for target in targets
        if target.candidates.unavailable_reason
    ]
    if len(notes) == len(targets):
        raise InputError(" ".join(notes))
    return [target for target in targets if not target.candidates.unavailable_reason], notes


def _build_objective(
    target: PlanningTarget, targets: Sequence[PlanningTarget], request: PlanRequest
) -> tuple[PosteriorPredictive, Utility]:
    """Return the predictive distribution and utility for one target."""
    if request.probabilities is None:
        return target.forecast, request.build_utility(
            unwrap_circular_draws(target.run, target.draws) | dict(target.offer.local)
        )
    if len({len(target.candidates.table) for target in targets}) > 1:
        raise InputError(
            "The runs record different positions or time offsets. Give --target and --time-offset."
        )
    mixture = ModelMixturePredictive(
        [target.forecast for target in targets], np.maximum(request.probabilities, 1e-30)
    )
    return mixture, LabelInformationGain(mixture.model_indices)


def _build_candidate_columns(target: PlanningTarget) -> Columns:
    candidates, count = target.candidates, len(target.candidates.table)
    columns = {"run": np.full(count, target.name)} if target.window.is_shared else {}
    columns |= {
        name: column for name, column in candidates.table.columns.items() if name == target.design.axis
    }
    columns |= {**candidates.extra_columns, **candidates.table.columns, **target.offer.filled}
    if target.window.exposure:
        columns["exposure"] = np.full(count, round(target.window.exposure * 1440, 6))
    return columns


def _build_selected_columns(
    candidates: Columns,
    row_offsets: np.ndarray,
    selections: Sequence[tuple[int, SelectedCandidate]],
    gain_column: str,
    scale: float,
) -> Columns:
    """Return the selected rows, with each gain conditional on the earlier selections."""
    rows = np.array([row_offsets[i] + selection.row for i, selection in selections], dtype=int)
    columns = {"rank": np.arange(1, len(rows) + 1)} | {
        name: column[rows] for name, column in candidates.items()
    }
    columns[gain_column] = scale * np.array([selection.value for _, selection in selections])
    columns["gain_error"] = scale * np.array([selection.error for _, selection in selections])
    columns["method"] = np.array([selection.method for _, selection in selections], dtype=str)
    if "cost" in columns:
        columns["gain_per_cost"] = columns[gain_column] / columns["cost"]
    return columns


def _generate_notes(target: PlanningTarget) -> Iterator[str]:
    prefix = f"{target.name}: " * target.window.is_shared
    window = target.window
    time_converter = target.time_converter
    if target.candidates.slots:
        yield (
            str(window.constraints)
            if window.constraints
            else "Visibility was not checked. Give --site and --target to check it."
        )
        system = time_converter.system + (
            f" - {time_converter.offset:.10g}"
            if time_converter.offset and time_converter.system in ("BJD", "HJD", "JD")
            else ""
        )
        system_label = f" ({system})" if system and not window.is_shared else ""
        yield f"Times are the data's own{system_label}, at the middle of the exposure."
        yield from (prefix + note for note in time_converter.notes)
    yield from target.candidates.table.notes
    yield from target.offer.notes
