"""``astroinfer fit``."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from astroinfer.api import setup
from astroinfer.api.job_identity import identify_job
from astroinfer.api.saving import save_finished_run
from astroinfer.comparison.model_check import attach_model_check
from astroinfer.errors import InputError
from astroinfer.files import PathLike, check_output, protect_inputs
from astroinfer.inference.pipeline import run_inference
from astroinfer.registry.discovery import Registry
from astroinfer.runs.run import Run
from astroinfer.runtime.checkpoints import enable_checkpoints
from astroinfer.runtime.progress import progress_bar
from astroinfer.runtime.scope import numerical_scope


@numerical_scope()
@protect_inputs
def fit(
    model: setup.ModelLike,
    *data: Any,
    options: Mapping[str, Any] | None = None,
    priors: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    units: Mapping[str, str] | None = None,
    tables: Mapping[str, Any] | None = None,
    config: PathLike | None = None,
    sampler: str = "auto",
    seed: int | None = None,
    ess: int = 1000,
    budget: float = 1.0,
    evidence: bool = False,
    update: Run | PathLike | None = None,
    output: PathLike | None = None,
    force: bool = False,
    progress: bool = True,
    **more_options: Any,
) -> Run:
    """Fit a model to data.

    Parameters
    ----------
    model
        A registered name (`astroinfer.models` lists them), or your own model: the path of a ``.py``
        file, a module, a NumPyro model, or a log-likelihood function whose parameters have `priors`.
    data
        Paths, astropy Tables, DataFrames or dicts of columns; or runs, as in `astroinfer.population`.
    options, more_options
        The model's options, as a dict or as keywords: ``planets=2``.
    priors
        By parameter: text such as ``"Uniform(1, 100)"``, a NumPyro distribution, or a number to fix it.
    columns, units
        Column names and units by role, where the data do not declare them.
    tables
        Further tables for your own model, or their paths, by the name of its argument.
    config
        A TOML file with the tables options, priors, columns and units. Arguments override it.
    sampler
        The inference method; ``auto`` selects one.
    seed
        The random seed. By default a new one is drawn and recorded.
    ess
        The target effective sample size of every parameter.
    budget
        Multiplies the work allowed before the run is marked unconverged.
    evidence
        Whether to compute ln Z too.
    update
        An earlier run, whose data these add to. See `astroinfer.update`.
    output
        The run file to write. If None, nothing is written. A fit that lasts over 30 seconds stores
        checkpoints beside it, and a repeated call resumes from them.
    force
        Whether an existing output may be replaced.
    progress
        Whether to show a progress bar.

    Returns
    -------
    Run
        Check its `converged` and its `model_check`.

    Raises
    ------
    InputError
        For bad input. If the fit finished but `output` could not be written, the error's ``result`` is the
        run, saved under another name if that was possible.
    """
    sampling_settings = setup.validate_sampling_settings(sampler, ess, budget)
    if output:
        check_output(output, force)
    options = {**(options or {}), **more_options}
    settings_tables: dict[str, Any] = {
        "options": options,
        "priors": priors,
        "columns": columns,
        "units": units,
        "tables": tables,
    }
    settings = setup.load_settings(config, **settings_tables)
    with ExitStack() as stack:
        if update is not None:
            from astroinfer.api import updating

            update_arguments: dict[str, Any] = {
                "model": model,
                "config": config,
                "progress": progress,
                "seed": seed,
            }
            run = updating.update(update, *data, **update_arguments, **settings_tables, **sampling_settings)
            registry = setup.load_run_registry(run, model if run.sha256 else None)
        else:
            registry = setup.load_registry(model, settings["priors"])
            problem = setup.build_problem(registry, model, data, settings)
            if output:
                path, model_source = check_output(output, force), setup.read_model_source(registry, model)
                job, unknown_dependency = identify_job(
                    registry,
                    problem.model,
                    problem.data.columns | problem.data.arrays,
                    settings | sampling_settings,
                    model_source,
                )
                if not unknown_dependency:  # otherwise a checkpoint might be of another model
                    workspace, seed = setup.open_workspace(
                        path.with_name(f"{path.name}.work"), job, seed, force, path
                    )
                    stack.enter_context(enable_checkpoints(workspace, seed))
            with progress_bar(progress) as bar:
                run = run_inference(
                    registry, problem, seed=setup.resolve_seed(seed), progress=bar, **sampling_settings
                )
            request = {
                **run.given,
                **setup.describe_request(setup.flatten_inputs(data), settings, run.options),
                "evidence": evidence,
            }
            run = replace(run, notes=(*run.notes, *registry.failures), given=request)
            run = attach_model_check(registry, run)
        run = try_add_evidence(run, registry) if evidence else run
        return save_finished_run(run, output, force) if output else run


def try_add_evidence(run: Run, registry: Registry) -> Run:
    """Return `run` with its log evidence or, so that the fit is not lost, with a note of why that failed."""
    from astroinfer.comparison.evidence import attach_evidence
    from astroinfer.comparison.fitted_model import FittedModel

    try:
        return attach_evidence(
            FittedModel.from_run("the run", run, registry), np.random.default_rng([run.seed, 3])
        )
    except InputError as error:
        return replace(run, notes=(*run.notes, f"There is no evidence: {error}"))
