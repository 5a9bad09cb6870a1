"""``astroinfer plan``."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from astroinfer.api import setup
from astroinfer.api.results import load
from astroinfer.design.candidates import ObservingWindow, parse_duration
from astroinfer.design.planner import PlanRequest, make_plan
from astroinfer.design.planning_target import PlanningTarget
from astroinfer.design.sites import find_site
from astroinfer.design.visibility import VisibilityConstraints, read_nights
from astroinfer.errors import InputError
from astroinfer.files import PathLike, protect_inputs
from astroinfer.model.design import Design
from astroinfer.registry.discovery import Registry
from astroinfer.reporting.plan_plot import plot_plan
from astroinfer.reporting.plans import Plan, check_plan_output
from astroinfer.runs.run import Run
from astroinfer.runtime.progress import progress_bar
from astroinfer.runtime.scope import numerical_scope

MAX_COUNT = 20_000
MAX_DRAWS = 20_000


@numerical_scope()
@protect_inputs
def plan(
    *runs: Run | PathLike,
    candidates: Any = None,
    start: Any = None,
    end: Any = None,
    step: Any = None,
    count: int = 1,
    about: str | Sequence[str] = (),
    loss: str | None = None,
    utility: Callable[..., Any] | None = None,
    probabilities: Sequence[float] = (),
    min_gain: float | None = None,
    site: Any = None,
    target: Any = None,
    nights: Any = None,
    min_altitude: float | None = None,
    max_sun_altitude: float | None = None,
    min_moon_distance: float | None = None,
    exposure: Any = None,
    overhead: Any = None,
    gap: Any = None,
    time_offset: float | None = None,
    model: PathLike | Sequence[PathLike] = (),
    seed: int = 0,
    output: PathLike | Sequence[PathLike] = (),
    force: bool = False,
    progress: bool = True,
) -> Plan:
    """Select the next observations.

    Parameters
    ----------
    runs
        One run; several runs of the same data, to discriminate between their models; or runs of several
        objects, which share the observing time.
    candidates, start, end, step
        A table of candidates, or a grid. Times are the data's own, full Julian dates or ISO dates.
    count
        The number of observations to select jointly.
    about
        The parameters to learn about, the rest being nuisances; or ``"model"``. By default, all of them.
    loss
        Minimise the expected ``squared``, ``absolute`` or ``zero-one`` loss in the one parameter of `about`.
    utility
        A custom utility: ``utility(draws, weights)`` takes draws by name and weights of shape (n, draws), and
        returns the utility of each of the n weighted posteriors.
    probabilities
        The probabilities of the runs' models. By default they follow from the runs' evidences.
    min_gain
        The stopping rule: plan no observation that gains less than this for each unit of its cost.
    site, target
        An observatory's name or ``LAT,LON,HEIGHT``; and ``RA,DEC``, one for each run if there are several
        objects.
    nights
        A table of the nights allotted: dates, or ``start`` and ``end`` in UTC.
    min_altitude, max_sun_altitude, min_moon_distance
        In degrees; 30, −12 and 30 by default.
    exposure, overhead, gap
        Minutes, or text such as ``"2h"``: of each exposure (one, or one for each run), of the time before
        it, and between two visits to one object. With a site or several objects they default to 15, 5 and
        120.
    time_offset
        What to add to the data's times to get Julian dates, if the run does not know.
    model
        The user's model file, or one file for each run that used one.
    seed
        The random seed of the simulated outcomes.
    output
        Files for the selected observations: tables, in the format of their suffix, or an ``.ics`` calendar.
    force
        Whether an existing output may be replaced.
    progress
        Whether to show a progress bar.

    Returns
    -------
    Plan
    """
    outputs = [check_plan_output(path, force) for path in as_list(output)]
    if not (isinstance(count, int | np.integer) and 1 <= count <= MAX_COUNT):
        raise InputError(f"--count is {count}, but must be a whole number from 1 to {MAX_COUNT:,}.")
    if min_gain is not None and not 0 <= min_gain < math.inf:
        raise InputError(f"--min-gain is {min_gain}, but must be 0 or more.")
    named_runs, about = _load_named_runs([run for item in runs for run in as_list(item)]), as_list(about)
    is_model_comparison = _is_model_comparison(named_runs, about, loss, utility, probabilities)
    object_count = 1 if is_model_comparison else len(named_runs)
    sky_limits = {
        "min_altitude": min_altitude,
        "max_sun_altitude": max_sun_altitude,
        "min_moon_distance": min_moon_distance,
    }
    window = build_window(
        candidates, start, end, step, site, nights, sky_limits, overhead, gap, object_count > 1, count
    )
    default_exposure = 15 if window.constraints or window.is_shared else 0
    exposures = _broadcast_argument(
        "--exposure", as_list(exposure) or [default_exposure], object_count, allow_single=True
    )
    targets = (
        _broadcast_argument("--target", parse_targets(target), object_count)
        if target is not None
        else [None] * object_count
    )
    registries = _load_registries(list(named_runs.values()), as_list(model))
    max_draws = (
        MAX_DRAWS if len(named_runs) == 1 and not (utility or loss) else 4000 if object_count == 1 else 2048
    )
    planning_targets = [
        PlanningTarget.from_run(
            registries[i],
            name,
            run.averaged(),
            replace(
                window,
                exposure=_parse_visit_duration(exposures[i % object_count], "--exposure", window.constraints),
            ),
            max_draws,
            targets[i % object_count],
            time_offset if object_count == 1 or run.data.time_offset is None else None,
            about,
        )
        for i, (name, run) in enumerate(named_runs.items())
    ]
    model_probabilities = (
        _resolve_model_probabilities(named_runs, probabilities) if is_model_comparison else None
    )
    request = PlanRequest(
        int(count), () if is_model_comparison else about, loss, utility, model_probabilities, min_gain
    )
    seed = setup.resolve_seed(seed)
    with progress_bar(progress) as bar:
        schedule = make_plan(planning_targets, request, np.random.default_rng(seed), bar)
    result = Plan(
        **schedule._asdict(),
        seed=seed,
        title=planning_targets[0].name,
        draw=partial(plot_plan, planning_targets),
    )
    for path in sorted(
        outputs, key=lambda path: path.suffix.lower() != ".ics"
    ):  # only a calendar can be refused
        result.write(path, force)
    return result


def as_list(value: Any) -> list[Any]:
    """Return a list or tuple as a list, None as an empty list, and any other value as a list of one."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def parse_targets(target: Any) -> list[list[float]]:
    """Parse one sky position or several into a list of [RA, Dec], in degrees."""
    is_single_pair = isinstance(target, list | tuple) and all(
        isinstance(component, Real) or (hasattr(component, "unit") and not np.ndim(component))
        for component in target
    )
    coordinates = []
    for position in [target] if is_single_pair else as_list(target):
        try:
            coordinates.append(Design.position(position))
        except ValueError as error:
            raise InputError(f"--target is '{position}', but must be {error}.") from None
    return coordinates


def build_window(
    candidates: Any,
    start: Any,
    end: Any,
    step: Any,
    site: Any,
    nights: Any,
    limits: dict[str, float | None],
    overhead: Any = None,
    gap: Any = None,
    shared: bool = False,
    count: int = 1,
) -> ObservingWindow:
    """Validate the arguments of `plan` that define the candidates, and return them as one object.

    `limits` holds the altitude and Moon limits, in degrees, with None for a default. `shared` is whether
    several objects share the observing time.
    """
    explicit_limits = {name: value for name, value in limits.items() if value is not None}
    if explicit_limits and site is None:
        raise InputError(f"--{next(iter(explicit_limits)).replace('_', '-')} needs --site.")
    sky = None if site is None else VisibilityConstraints(find_site(site), **explicit_limits)
    has_scheduling_defaults = sky is not None or shared
    return ObservingWindow(
        candidates,
        start,
        end,
        step,
        sky,
        None if nights is None else read_nights(nights, sky.site if sky else None),
        overhead=_parse_visit_duration(
            5 * has_scheduling_defaults if overhead is None else overhead, "--overhead", sky
        ),
        gap=parse_duration(120 * has_scheduling_defaults if gap is None else gap, "--gap", "min"),
        is_shared=shared,
        count=count,
    )


def _parse_visit_duration(duration: Any, flag: str, sky: VisibilityConstraints | None) -> float:
    """Return an exposure or an overhead in days. At a site, visibility is tested throughout an exposure."""
    value, limit = parse_duration(duration, flag, "min"), 1 if sky else 365
    if value > limit:
        maximum = "1d at a site" if sky else f"{limit}d"
        raise InputError(f"{flag} is {duration}, but must be at most {maximum}. A bare number is in minutes.")
    return value


def load_converged_run(run: Run | PathLike) -> Run:
    """Load a run, and raise `InputError` if it is unconverged or a point estimate."""
    run = load(run)
    if not run.converged:
        raise InputError(f"{run.path or 'The run'} cannot be used. {run.doubt}")
    if run.point:
        raise InputError(
            f"{run.path or 'The run'} is a point estimate, with no uncertainty. Fit with --sampler auto."
        )
    return run


def _load_named_runs(runs: Sequence[Run | PathLike]) -> dict[str, Run]:
    """Load converged runs, and give each a unique name."""
    if not runs:
        raise InputError("Give a run to plan from: the .nc file that `astroinfer fit` wrote.")
    named_runs: dict[str, Run] = {}
    for i, run in enumerate(map(load_converged_run, runs), 1):
        name = run.path.stem if run.path else (*run.data.sources, run.model)[0].partition(".")[0]
        named_runs[f"{name} ({i})" if name in named_runs else name] = run
    return named_runs


def _load_registries(runs: Sequence[Run], files: list[PathLike]) -> list[Registry]:
    """Return the registry of each run. `files` are the user's model files, in the order of the runs."""
    user_model_count = sum(bool(run.sha256) for run in runs)
    if not user_model_count:
        return [setup.load_run_registry(runs[0], *files[:1])] * len(runs)
    model_files = iter(_broadcast_argument("--model", files or [None], user_model_count, allow_single=True))
    return [setup.load_run_registry(run, next(model_files) if run.sha256 else None) for run in runs]


def _is_model_comparison(
    runs: dict[str, Run], about: Sequence[str], loss: str | None, utility: Any, probabilities: Sequence[float]
) -> bool:
    """Return whether the runs are models of one data set, rather than fits of different objects."""

    def get_data_key(run: Run) -> tuple:
        numeric_columns = {
            role: np.sort(column) for role, column in run.data.columns.items() if column.dtype.kind == "f"
        }
        return tuple((role, numeric_columns[role].tobytes()) for role in sorted(numeric_columns))

    if (about or loss) and utility:
        raise InputError("Give either about and loss, or a utility of your own, but not both.")
    dataset_count = len({get_data_key(run) for run in runs.values()})
    is_comparison = dataset_count == 1 < len(runs)
    if not is_comparison and ("model" in about or len(probabilities)):
        raise InputError("To tell models apart, give two or more runs of the very same data.")
    if is_comparison and (utility or loss or set(about) - {"model"}):
        raise InputError(
            "Runs of the same data are planned to tell their models apart. For parameters, give one run."
        )
    if 1 < dataset_count < len(runs):
        raise InputError(
            "Some of the runs are of the same data, and some are not. Give one run for each object."
        )
    return is_comparison


def _resolve_model_probabilities(runs: dict[str, Run], probabilities: Sequence[float]) -> np.ndarray:
    """Return the normalised model probabilities: those specified, or else those of the evidences."""
    if len(probabilities):
        weights = np.array(probabilities, dtype=float)
        if len(weights) != len(runs) or not np.all((weights > 0) & np.isfinite(weights)):
            raise InputError(f"Give --probability once for each of the {len(runs)} runs, each above 0.")
        return weights / weights.sum()
    log_evidences = []
    for name, run in runs.items():
        if not run.log_evidence:
            raise InputError(
                f"Telling models apart needs their probabilities, and {name} has no evidence. "
                "Fit each with --evidence, or give --probability once for each run."
            )
        log_evidences.append(run.log_evidence["value"])
    return np.exp(np.array(log_evidences) - np.logaddexp.reduce(log_evidences))


def _broadcast_argument(flag: str, values: list[Any], count: int, allow_single: bool = False) -> list[Any]:
    """Return `count` values of `flag`, repeating a single value if `allow_single` is set."""
    if len(values) == count or (allow_single and len(values) == 1):
        return values * (count // len(values))
    raise InputError(
        f"{flag} is given {len(values)} times for {count} runs. Give one for each, in the runs' order."
    )
