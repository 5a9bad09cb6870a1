"""``astroinfer evidence`` and ``astroinfer compare``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from astroinfer.api import setup
from astroinfer.api.results import load
from astroinfer.api.saving import save_finished_run
from astroinfer.comparison import savage_dickey as nesting
from astroinfer.comparison.evidence import attach_evidence
from astroinfer.comparison.fitted_model import FittedModel
from astroinfer.comparison.table import compare_by_evidence, compare_runs
from astroinfer.errors import InputError
from astroinfer.files import PathLike, check_output, protect_inputs
from astroinfer.model.priors import parse_prior
from astroinfer.reporting.comparisons import Comparison
from astroinfer.runs.run import Run
from astroinfer.runtime.progress import progress_bar
from astroinfer.runtime.scope import numerical_scope


@numerical_scope()
@protect_inputs
def evidence(
    run: Run | PathLike,
    *,
    method: str = "bridge",
    model: setup.ModelLike | None = None,
    seed: int | None = None,
    output: PathLike | None = None,
    force: bool = False,
) -> Run:
    """Compute the log evidence of a run.

    Parameters
    ----------
    run
        A run, or the path of a run file.
    method
        ``bridge``, from the run's draws; or ``smc``, from the prior, which is slower and independent of them.
    model
        The user's model file, if the run used one.
    seed
        The random seed; by default the run's.
    output
        A file to save the updated run to.
    force
        Whether an existing output may be replaced.

    Returns
    -------
    Run
        The run with its `log_evidence`.
    """
    if output:
        check_output(output, force)
    fitted = load_fitted_model(run, model)
    updated_run = attach_evidence(fitted, create_rng(fitted, seed)[1], method)
    return save_finished_run(updated_run, output, force) if output else updated_run


@numerical_scope()
def savage_dickey(
    run: Run | PathLike,
    values: Mapping[str, Any],
    *,
    model: setup.ModelLike | None = None,
    seed: int | None = None,
) -> nesting.SavageDickeyRatio:
    """Compute the Bayes factor of a nested model by the Savage-Dickey density ratio.

    Parameters
    ----------
    run
        A run, or the path of a run file.
    values
        The values, by parameter, that the nested model fixes.
    model
        The user's model file, if the run used one.
    seed
        The random seed; by default the run's.
    """
    fitted = load_fitted_model(run, model)
    return nesting.estimate_savage_dickey_ratio(
        fitted, _parse_nested_values(values), create_rng(fitted, seed)[1]
    )


@numerical_scope()
def compare(
    *runs: Any,
    cv: str | None = None,
    wbic: bool = False,
    nested: Mapping[str, Any] | None = None,
    model: setup.ModelLike | Sequence[setup.ModelLike] | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Comparison:
    """Compare runs of the same data, by their evidence and by information criteria.

    Parameters
    ----------
    runs
        Runs or their paths, or one dict of them by name.
    cv
        Also cross-validate by refitting: ``loo``, ``10-fold``, ``holdout-20`` or ``leave-3-out``.
    wbic
        Also give WBIC, which takes one refit of each run.
    nested
        Values by parameter, to test by the Savage-Dickey ratio. One run is then enough.
    model
        The user's model files, for the runs that used one.
    seed
        The random seed; by default the first run's.
    progress
        Whether to show a progress bar.

    Returns
    -------
    Comparison
    """
    inputs = [run for item in runs for run in (item if isinstance(item, list | tuple) else [item])]
    named_runs = (
        list(inputs[0].items())
        if len(inputs) == 1 and isinstance(inputs[0], Mapping)
        else _load_named_runs(inputs)
    )
    if len(named_runs) < (1 if nested else 2):
        raise InputError("Give two runs or more; or one, with --nested NAME=VALUE.")
    named_runs = [(name, load(run)) for name, run in named_runs]
    if all("evidence_of" in run.details for _, run in named_runs) and not (cv or wbic or nested):
        note = "Only the evidences are compared, each the product of its objects'."
        return Comparison(compare_by_evidence(named_runs), [], [note], named_runs[0][1].seed)
    model_files = list(model) if isinstance(model, list | tuple) else [model] if model else []
    fitted_models = [
        load_fitted_model(run, setup.find_run_model(run, model_files), name) for name, run in named_runs
    ]
    seed, rng = create_rng(fitted_models[0], seed)
    ratios = _compute_density_ratios(fitted_models, _parse_nested_values(nested), rng) if nested else []
    with progress_bar(progress) as bar:
        rows, notes = compare_runs(fitted_models, rng, cv=cv, with_wbic=wbic, progress=bar)
    return Comparison(rows, ratios, notes, seed)


def load_fitted_model(run: Run | PathLike, model: setup.ModelLike | None, name: str = "") -> FittedModel:
    """Load a run and rebuild its model. `model` is the user's model file, if the run used one."""
    run = load(run)
    return FittedModel.from_run(
        name or _load_named_runs([run])[0][0], run, setup.load_run_registry(run, model)
    )


def create_rng(fitted: FittedModel, seed: int | None) -> tuple[int, np.random.Generator]:
    """Return the seed and its generator. The default seed is the run's, so a command is reproducible."""
    seed = fitted.run.seed if seed is None else setup.resolve_seed(seed)
    return seed, np.random.default_rng([seed, 3])


def _load_named_runs(runs: Sequence[Any]) -> list[tuple[str, Run]]:
    """Load runs, and name each by its path or else by its model."""
    loaded_runs = [load(run) for run in runs]
    paths = [str(run.path) for run in loaded_runs if run.path]
    if len(set(paths)) < len(paths):
        raise InputError(f"{max(paths, key=paths.count)} is given twice. Give each run once.")
    needs_number = len(loaded_runs) > 1
    return [
        (str(run.path or f"{run.model}{f' {i}' * needs_number}"), run) for i, run in enumerate(loaded_runs, 1)
    ]


def _parse_nested_values(values: Mapping[str, Any]) -> dict[str, float]:
    """Parse the values of ``--nested`` as numbers."""
    parsed = {name: parse_prior(value) for name, value in values.items()}
    numbers = {name: value for name, value in parsed.items() if isinstance(value, float)}
    if not numbers or len(numbers) < len(parsed):
        raise InputError("--nested takes a number for each parameter, such as 'c[2]=0'.")
    return numbers


def _compute_density_ratios(
    runs: Sequence[FittedModel], values: Mapping[str, float], rng: np.random.Generator
) -> list:
    """Compute the ratio for each run with these parameters free, checking it against any nested run."""
    free_names = [
        {parameter.name for parameter in run.posterior.parameters if parameter.free} for run in runs
    ]
    encompassing_indices = [i for i, names in enumerate(free_names) if names >= values.keys()] or [
        len(runs) - 1
    ]
    for i in encompassing_indices:
        for other, names in zip(runs, free_names, strict=True):
            if names == free_names[i] - values.keys() and other is not runs[i]:
                nesting.check_nesting(runs[i], other, values)
    return [nesting.estimate_savage_dickey_ratio(runs[i], values, rng) for i in encompassing_indices]
