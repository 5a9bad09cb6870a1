"""``astroinfer fit --update``."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from astroinfer.api import setup
from astroinfer.api.job_identity import format_prior
from astroinfer.api.results import load
from astroinfer.api.saving import save_finished_run
from astroinfer.api.update_data import read_update_data
from astroinfer.comparison.model_check import attach_model_check
from astroinfer.design.default_design import freeze_options
from astroinfer.design.incremental_update import ImportanceUpdate, concatenate_datasets
from astroinfer.errors import InputError
from astroinfer.files import PathLike, check_output, protect_inputs
from astroinfer.inference.generic_kernel import assemble_posterior
from astroinfer.inference.pipeline import rebuild_problem, run_inference
from astroinfer.inference.prior_diagnostics import diagnose_prior_dependence
from astroinfer.model.definition import Problem
from astroinfer.model.names import split_name
from astroinfer.runs.run import Run
from astroinfer.runtime.progress import progress_bar
from astroinfer.runtime.scope import numerical_scope


@numerical_scope()
@protect_inputs
def update(
    run: Run | PathLike,
    *new_data: Any,
    model: setup.ModelLike | None = None,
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
    output: PathLike | None = None,
    force: bool = False,
    progress: bool = True,
    **more_options: Any,
) -> Run:
    """Fit a run's data and `new_data` together, under the run's options and priors.

    The new data are read with the run's columns and units, unless they declare their own or the keywords do.
    A row that the run already has counts once. A different value at one of its epochs is an error.

    The run's draws are reweighted if that leaves an effective sample size of `ess`. Otherwise they locate the
    modes, and only the sampling is repeated. If the new data conflict with the draws or add parameters, the
    mode search is repeated too. A note states which applied. The keywords are those of `astroinfer.fit`.

    Parameters
    ----------
    run
        A run, or the path of a run file.
    new_data
        The additional tables, or their paths.
    model
        The user's model file, if the run used one. A registered model's name is checked against the run's.
    seed
        The random seed. By default a new one is drawn and recorded.
    force
        Whether an existing output may be replaced.
    progress
        Whether to show a progress bar.

    Returns
    -------
    Run
    """
    setup.validate_sampling_settings(sampler, ess, budget)
    if output:
        check_output(output, force)
    run, seed = load(run), setup.resolve_seed(seed)
    if model and not run.sha256 and str(model) != run.model:
        raise InputError(f"The run is of the model {run.model}, not {model}. An update keeps the model.")
    registry = setup.load_run_registry(run, model if run.sha256 else None)
    original_problem = freeze_options(rebuild_problem(registry, run), run.details)
    user_options = {**(options or {}), **more_options}
    user_settings = setup.load_settings(
        config, options=user_options, priors=priors, columns=columns, units=units, tables=tables
    )
    user_settings["tables"] = setup.get_stored_tables(run.data) | user_settings["tables"]
    # Options that the first fit selected, such as the number of planets, are selected again.
    reselected_options = {name: run.options[name] for name in run.details.get("settled", ())}
    settings = user_settings | {
        "options": {**original_problem.options, **reselected_options, **user_settings["options"]}
    }
    inputs, inherited_request = setup.flatten_inputs(new_data), {}
    if inputs and original_problem.model.roles and not any(map(setup.is_run, inputs)):
        new_rows, inherited_request = read_update_data(run, original_problem.model, inputs, settings)
        resolved_options = original_problem.model.resolve_options(settings["options"])
        new_problem = setup.prepare_problem(
            Problem(original_problem.model, new_rows, resolved_options, user_settings["priors"])
        )
    else:
        new_problem = setup.build_problem(registry, run.model, inputs, settings)
    data = concatenate_datasets(
        run.data, new_problem.data, new_problem.model.roles, new_problem.options.get("time_offset")
    )
    declared_names = {parameter.name for parameter in registry.get_priors(replace(new_problem, data=data))}
    inherited_priors = {
        n: p
        for n, p in run.priors.items()
        if n in declared_names and split_name(n)[0] not in user_settings["priors"]
    }
    if reselected_options:
        original_priors = run.details["given_priors"]
        inherited_priors = {
            n: p for n, p in original_priors.items() if split_name(n)[0] not in user_settings["priors"]
        }
    problem = replace(new_problem, data=data, priors=inherited_priors | dict(new_problem.priors))

    rng = np.random.default_rng([seed, 2])
    reweighted = updated_run = None
    # A model with a kernel of its own has no density to reweight by.
    if (
        run.converged
        and not run.point
        and run.sampler in registry.samplers
        and problem.options == original_problem.options
        and registry.find_likelihood(original_problem) is not None
    ):
        posterior, structure = assemble_posterior(registry, problem)
        reweighted = ImportanceUpdate.from_run(
            run, assemble_posterior(registry, original_problem)[0], posterior, rng
        )
        updated_run = (
            reweighted.resample_run(ess, rng) if reweighted and sampler in ("auto", run.sampler) else None
        )
    if updated_run:
        notes = (*structure.notes, *diagnose_prior_dependence(posterior.parameters, updated_run.draws))
        updated_run = replace(
            updated_run,
            data=data,
            options=problem.options,
            seed=seed,
            notes=notes,
            log_evidence=None,
            path=None,
        )
        method_note = "its draws were reweighted"
    else:
        search = reweighted.search_modes if reweighted else None
        with progress_bar(progress) as bar:
            updated_run = run_inference(
                registry,
                problem,
                seed=seed,
                sampler=sampler,
                ess=int(ess),
                budget=budget,
                progress=bar,
                search=search,
            )
        method_note = (
            "the sampling began from its draws"
            if search
            else "its draws no longer served, so the search was redone"
        )
    update_notes = [
        f"This takes a run from {len(run.data)} rows to {len(data)}, under its priors; {method_note}."
    ]
    for name, column in run.data.columns.items():
        if (
            column.dtype.kind == "U"
            and len(labels := np.setdiff1d(data.columns[name], column))
            and len(updated_run.priors) > len(inherited_priors)
        ):
            update_notes.append(
                f"The {name} {', '.join(labels)} is new, and has parameters of its own. If it is the same as "
                f"{' or '.join(dict.fromkeys(column))}, give the new data a column '{name}' that says so."
            )
    request = setup.describe_request(inputs, user_settings, updated_run.options) | inherited_request
    request |= {"sampler": sampler, "budget": budget, "update": str(run.path or "RUN.nc")}
    request["priors"] = {name: format_prior(prior) for name, prior in user_settings["priors"].items()}
    updated_run = replace(
        updated_run, notes=(*update_notes, *updated_run.notes, *registry.failures), given=request
    )
    updated_run = attach_model_check(registry, updated_run)
    return save_finished_run(updated_run, output, force) if output else updated_run
