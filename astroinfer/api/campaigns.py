"""``astroinfer campaign``."""

import math
import tomllib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from astroinfer.api import setup
from astroinfer.api.planning import as_list, build_window, parse_targets
from astroinfer.design.campaign import STRATEGIES, CampaignHistory, CampaignSimulator
from astroinfer.design.candidates import build_candidates
from astroinfer.design.decisions import EstimateLoss
from astroinfer.design.default_design import resolve_design
from astroinfer.design.simulation_model import CandidateSimulator, SimulationModel
from astroinfer.design.time_conversion import TimeConverter
from astroinfer.design.utility_functions import expand_parameter_names
from astroinfer.errors import InputError, create_unknown_name_error
from astroinfer.files import PathLike
from astroinfer.inference.generic_kernel import assemble_posterior
from astroinfer.model.definition import Case
from astroinfer.registry.discovery import Registry
from astroinfer.reporting.campaigns import Campaign
from astroinfer.runtime.executor import seeded_map
from astroinfer.runtime.progress import progress_bar
from astroinfer.runtime.scope import numerical_scope

MAX_STEPS, MAX_SEEDS = 1000, 100_000


@numerical_scope()
def campaign(
    model: PathLike,
    *data: Any,
    truth: Mapping[str, Any] | None = None,
    steps: int = 3,
    baseline_steps: int | None = None,
    seeds: int = 20,
    strategies: Sequence[str] = STRATEGIES,
    in_order: bool = False,
    about: str | Sequence[str] = (),
    loss: str | None = None,
    cost: float | None = None,
    candidates: Any = None,
    start: Any = None,
    end: Any = None,
    step: Any = None,
    site: Any = None,
    target: Any = None,
    nights: Any = None,
    min_altitude: float | None = None,
    max_sun_altitude: float | None = None,
    min_moon_distance: float | None = None,
    options: Mapping[str, Any] | None = None,
    priors: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    units: Mapping[str, str] | None = None,
    config: PathLike | None = None,
    draws: int = 1024,
    seed: int | None = None,
    progress: bool = True,
) -> Campaign:
    """Simulate adaptive observing campaigns, and compare them with random and evenly spaced schedules.

    The keywords for the candidates are those of `astroinfer.plan`, and for the model, of `astroinfer.fit`.

    Parameters
    ----------
    model
        A registered name, or the path of a model file.
    data
        The initial observations. If there are none, the plugin's example is simulated.
    truth
        True values of the free parameters; omitted ones are drawn from their priors. The initial observations
        are then simulated again for each seed. If None, they are retained, and each seed's true values are a
        draw from their posterior.
    steps, baseline_steps
        The number of adaptive observations, and the number for the other strategies (by default three
        times `steps`).
    seeds
        The number of campaigns to simulate.
    strategies
        A subset of ``adaptive``, ``random`` and ``even``.
    in_order
        Whether adaptive observations must advance in time. Otherwise any unobserved candidate may be
        selected.
    about
        The parameters to choose observations for, and whose volume is reported. By default, all the free
        ones.
    loss, cost
        ``squared``, ``absolute`` or ``zero-one`` loss in the single parameter of `about`, and the cost of an
        observation in the same unit. The result then gives the optimal number of observations.
    draws
        The number of draws that represent each posterior.
    seed
        The random seed. By default a new one is drawn and recorded.
    progress
        Whether to show a progress bar.

    Returns
    -------
    Campaign
    """
    baseline_steps = 3 * steps if baseline_steps is None else baseline_steps
    limits = (("steps", steps, 1, MAX_STEPS), ("baseline-steps", baseline_steps, 1, 3 * MAX_STEPS))
    for flag, value, low, high in (*limits, ("seeds", seeds, 1, MAX_SEEDS), ("draws", draws, 500, 100_000)):
        if not low <= value <= high:
            raise InputError(f"--{flag} is {value}, but must be from {low} to {high:,}.")
    for name in (name for name in as_list(strategies) if name not in STRATEGIES):
        raise create_unknown_name_error("strategy", name, STRATEGIES)
    if cost is not None and not (loss and 0 <= cost < math.inf):
        raise InputError("--cost must be 0 or more, and needs --loss to define its unit.")
    registry, notes = setup.load_registry(model), []
    if not data:
        case, example = _find_example_campaign(registry, setup.get_model(registry, model).name)
        data = case.files
        config = config or case.settings
        truth = _merge_truths(example["truth"], truth or {})
        if candidates is None:
            grid_arguments = {"start": start, "end": end, "step": step}
            start, end, step = (
                example.get(name) if value is None else value for name, value in grid_arguments.items()
            )
        notes.append(f"No data were given, so this is the case {case.name}. {case.summary}.")
    settings = setup.load_settings(config, options=options, priors=priors, columns=columns, units=units)
    problem = setup.build_problem(registry, model, data, settings)
    simulation_model = SimulationModel(*assemble_posterior(registry, problem), size=draws)
    design = resolve_design(registry, problem, simulation_model.structure.details)
    step_counts = {
        name: steps if name == "adaptive" else baseline_steps for name in as_list(strategies) or STRATEGIES
    }

    sky_limits = {
        "min_altitude": min_altitude,
        "max_sun_altitude": max_sun_altitude,
        "min_moon_distance": min_moon_distance,
    }
    window = build_window(
        candidates, start, end, step, site, nights, sky_limits, count=max(step_counts.values())
    )
    position = parse_targets(target)[0] if target else design.target
    candidate_set = build_candidates(
        design,
        problem.data,
        TimeConverter(problem.data.time_system, problem.data.time_offset, position),
        window,
    )
    if candidate_set.unavailable_reason:
        raise InputError(f"The target cannot be observed: {candidate_set.unavailable_reason}.")
    if in_order and not candidate_set.slots:
        raise InputError("--in-order needs candidates that are times.")
    seed = setup.resolve_seed(seed)
    rng = np.random.default_rng(seed)
    initial_particles = simulation_model.initialise_particles(
        simulation_model.simulate_posterior(simulation_model.draw_truth(truth, rng), rng)
        if truth
        else simulation_model.posterior,
        rng,
    )
    initial_draws = initial_particles.draw_values(rng)
    reported_draws = simulation_model.derive_reported_draws(initial_draws, rng)
    offer = design.offer(candidate_set.table, initial_draws)
    tracked_names = expand_parameter_names(as_list(about), reported_draws) or simulation_model.free
    observer = CampaignSimulator(
        simulation_model,
        CandidateSimulator(design, offer),
        candidate_set.table.columns.get(
            "cost", np.ones(len(candidate_set.table)) if offer.cost is None else offer.cost
        ),
        candidate_set.slots,
        tracked_names,
        as_list(about),
        EstimateLoss.from_name(loss, tracked_names, reported_draws) if loss else None,
        in_order,
    )

    def simulate_campaign(i: int, _: np.random.Generator) -> dict[str, CampaignHistory]:
        rng = np.random.default_rng([seed, i])
        if truth:
            true_values = simulation_model.draw_truth(truth, rng)
            particles = simulation_model.initialise_particles(
                simulation_model.simulate_posterior(true_values, rng), rng
            )
        else:
            index = rng.integers(draws, size=1)
            true_values = {name: samples[index] for name, samples in initial_draws.items()}
            particles = initial_particles
        strategy_rngs = {
            name: np.random.default_rng([seed, i, 1 + STRATEGIES.index(name)]) for name in step_counts
        }
        return {
            name: observer.run_campaign(name, count, particles, true_values, strategy_rngs[name])
            for name, count in step_counts.items()
        }

    with progress_bar(progress) as bar:
        seed_histories = seeded_map(simulate_campaign, range(seeds), rng, partial(bar, "Simulating"))
    histories = {name: [history[name] for history in seed_histories] for name in step_counts}
    if candidate_set.slots and not in_order and "adaptive" in step_counts:
        notes.append(
            "An adaptive observation may be earlier than those before it. --in-order enforces time order."
        )
    notes += [str(window.constraints)] if window.constraints else []
    return Campaign(
        problem.model.name,
        tracked_names,
        histories,
        seed,
        candidate_set.table.columns,
        cost,
        (*notes, *offer.notes),
    )


def _find_example_campaign(registry: Registry, model: str) -> tuple[Case, dict[str, Any]]:
    """Return the model's first case that has a ``NAME.campaign.toml`` file, and that file's content."""
    for case in registry.get_provider(model).cases.values():
        path = case.settings.with_suffix(".campaign.toml")
        if case.model == model and path.exists():
            return case, tomllib.loads(path.read_text(encoding="utf-8"))
    raise InputError(f"Give the starting observations: astroinfer campaign {model} FILE")


def _merge_truths(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `overrides` into `defaults`. A name without an index overrides all its elements."""
    return {
        name: value for name, value in defaults.items() if name.partition("[")[0] not in overrides
    } | dict(overrides)
