"""Resolving a user's arguments into a registry, settings and a `Problem`."""

import secrets
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from astroinfer.api.job_identity import list_string_literals
from astroinfer.builtin import plugin
from astroinfer.builtin.user_model import find_module_file, has_hash, is_python_object, load_user_model
from astroinfer.errors import InputError, create_limit_error, create_unknown_name_error
from astroinfer.files import PathLike, check_output, register_inputs
from astroinfer.model.definition import Model, Problem
from astroinfer.model.dependent_priors import expand_joint_priors
from astroinfer.registry.discovery import Plugin, Registry
from astroinfer.runs.run import Run
from astroinfer.runtime.scope import numerical_scope
from astroinfer.runtime.workspace import Workspace
from astroinfer.tables.roles import Dataset

Settings = dict[str, dict[str, Any]]
type ModelLike = PathLike | Any
"""A registered name; or the user's model, as a path, a module, its name, or a function."""
MIN_ESS, MAX_ESS = 100, 1_000_000
_BYTES_PER_DRAW = 3000  # for each effective draw of a dozen parameters
_MAX_DEPTH = 16
_SETTINGS_TABLES = ("options", "priors", "columns", "units", "tables")
_USER_PLUGIN = "file"


@numerical_scope()  # a model file may create arrays when it is executed
def load_registry(model: ModelLike = "", priors: Mapping[str, Any] | None = None) -> Registry:
    """Return a registry of the core, the installed plugins and, if `model` is the user's own, that model.

    `priors` are the user's. They declare the parameters of a log-likelihood function.
    """
    core = Plugin.from_implementation("core", plugin)
    if not _is_model_file(model) and not is_python_object(model):
        registry = Registry.discover([core])
        if not model or model in registry.models or not (path := find_module_file(str(model))):
            return registry
        model = path
    return Registry.discover([core, _load_user_plugin(model, priors or {})])


@numerical_scope()
def load_run_registry(run: Run, model_file: ModelLike | None = None) -> Registry:
    """Return a registry that has the model of `run`.

    A user's model file is executed only if `model_file` names it, and its hash is the run's.
    """
    if not run.sha256:
        if model_file:
            raise InputError(f"This run's model is {run.model}, not a file of yours. Leave --model out.")
        return load_registry()
    if not model_file and run.model.endswith("()"):
        raise InputError(f"This run used your own model from Python. Pass it again: model={run.model[:-2]}")
    if not model_file:
        raise InputError(f"This run used your own model. Name its file: --model {run.model}")
    user_plugin = _load_user_plugin(_resolve_module_name(model_file), run.priors, run.model, run.sha256)
    return Registry.discover([Plugin.from_implementation("core", plugin), user_plugin])


def find_run_model(run: Run, models: Sequence[ModelLike]) -> ModelLike | None:
    """Return the one of `models` that `run` used, matched by hash or else by name; or None."""
    models = [_resolve_module_name(model) for model in models if run.sha256]
    matches = [model for model in models if has_hash(model, run.sha256, run.priors)]
    for model in models:
        name = f"{getattr(model, '__name__', 'model')}()" if is_python_object(model) else Path(model).name
        matches += [model] * (name == run.model)
    return next(iter(matches), None)


def _load_user_plugin(
    model: ModelLike, priors: Mapping[str, Any], name: str = "", sha256: str = ""
) -> Plugin:
    if not is_python_object(model):
        model = _expand_model_path(model)
    user_model = load_user_model(model, priors, name, sha256)
    if isinstance(model, Path):
        _register_model_inputs(model)
    names = user_model.namespace.keys()
    # A per-object model's `log_likelihood` is one of its helper functions.
    is_per_object = "observed" in names and names & {"measurement", "population"}
    if is_per_object or not names & {"numpyro_model", "log_likelihood"}:
        from astroinfer.builtin.model_file import ModelFilePlugin

        return Plugin.from_implementation(_USER_PLUGIN, ModelFilePlugin(user_model))
    if "numpyro_model" in names:
        from astroinfer.builtin.numpyro_plugin import NumPyroPlugin

        return Plugin.from_implementation(_USER_PLUGIN, NumPyroPlugin(user_model))
    from astroinfer.builtin.likelihood_plugin import LikelihoodPlugin

    return Plugin.from_implementation(_USER_PLUGIN, LikelihoodPlugin(user_model, priors))


def _resolve_module_name(model: ModelLike) -> ModelLike:
    """Return the file of the module that `model` names, if it names one; otherwise `model`."""
    if is_python_object(model) or _is_model_file(model) or Path(model).is_file():
        return model
    return find_module_file(str(model)) or model


def load_settings(config: PathLike | None, **overrides: Mapping[str, Any] | None) -> Settings:
    """Read a settings file, and apply overrides.

    Parameters
    ----------
    config
        The path of a TOML file, or None.
    overrides
        Entries that replace the file's, by table name.

    Returns
    -------
    dict
        The tables ``options``, ``priors``, ``columns``, ``units`` and ``tables``.
    """
    merged: Settings = {name: {} for name in _SETTINGS_TABLES} | (
        _read_settings(Path(config)) if config else {}
    )
    merged["priors"] = expand_joint_priors(merged["priors"])
    overrides["priors"] = expand_joint_priors(overrides.get("priors") or {})
    for table, override in overrides.items():
        # A flag on `period` also overrides the file's `period[0]`.
        retained = {k: v for k, v in merged[table].items() if k.partition("[")[0] not in (override or {})}
        merged[table] = retained | dict(override or {})
    register_inputs([config, merged["options"], merged["tables"]])
    return merged


def build_problem(registry: Registry, model: ModelLike, data: Sequence[Any], settings: Settings) -> Problem:
    """Read and validate the data and the options.

    Parameters
    ----------
    registry
        The plugin registry.
    model
        A registered name, or the path of a model file.
    data
        Tables or runs, or their paths.
    settings
        The tables ``options``, ``priors``, ``columns`` and ``units``.

    Returns
    -------
    Problem
        After the model's ``prepare`` step.
    """
    return prepare_problem(_read_problem(registry, model, data, settings))


def prepare_problem(problem: Problem) -> Problem:
    """Apply the model's ``prepare`` step to `problem`, if it has one."""
    if problem.data.file_labels:
        from astroinfer.tables.file_labels import check_prior_labels

        check_prior_labels(problem.priors, problem.data, problem.model.roles)
    return problem.model.prepare(problem) if problem.model.prepare else problem


def _read_problem(registry: Registry, model: ModelLike, data: Sequence[Any], settings: Settings) -> Problem:
    """Return the problem before the model's ``prepare`` step."""
    definition = get_model(registry, model)
    inputs = flatten_inputs(data)
    if not inputs:
        raise InputError(
            f"No data were given. Name a file after the model: astroinfer fit {definition.name} FILE"
        )
    if any(map(is_run, inputs)):
        return _read_population_problem(registry, definition, inputs, settings)
    options = definition.resolve_options(settings["options"])
    register_inputs(options)  # a directory or a pattern resolves to files
    if not definition.roles and not definition.read:
        raise InputError(
            f"{definition.name} has no measurement(), so it fits runs and not tables. Define one."
        )
    return Problem(definition, read_dataset(definition, inputs, settings), options, settings["priors"])


def read_dataset(
    model: Model, inputs: Sequence[Any], settings: Settings, default_units: Mapping[str, str] | None = None
) -> Dataset:
    """Read a model's columns from tables.

    Parameters
    ----------
    model
        The model, whose roles select the columns.
    inputs
        Tables, or their paths.
    settings
        The tables ``options``, ``priors``, ``columns`` and ``units``.
    default_units
        Units by role, for columns that declare none.

    Returns
    -------
    Dataset
    """
    from astroinfer.tables.read import read_data

    if model.read:
        return model.read(inputs, settings, default_units)
    if settings.get("tables"):
        raise InputError(
            f"{model.name} takes no --table. Further tables go to numpyro_model or log_likelihood."
        )

    columns, units = (
        {role: str(text) for role, text in settings[name].items()} for name in ("columns", "units")
    )
    named_roles = {role.removesuffix("_error") for role in (*columns, *units)}
    excluded_roles = {
        role for group in model.alternatives if named_roles & set(group) for role in group
    } - named_roles
    roles = [role for role in model.roles if role.name not in excluded_roles]
    time_offset = model.resolve_options(settings["options"]).get("time_offset")
    return read_data(
        inputs,
        roles,
        columns=columns,
        units=units,
        default_units=default_units,
        time_offset=time_offset,
        select_columns=model.select_columns,
    )


def validate_sampling_settings(sampler: str, ess: int, budget: float) -> dict[str, Any]:
    """Validate `ess` and `budget`, and return the three arguments as keywords for the inference."""
    for flag, value in (("--ess", ess), ("--budget", budget)):
        if not isinstance(value, Real):
            raise InputError(f"{flag} is {value!r}, but must be a number.")
    if ess > MAX_ESS:
        raise create_limit_error("effective draws", ess, MAX_ESS, _BYTES_PER_DRAW, "Lower --ess.")
    if not ess >= MIN_ESS:
        raise InputError(f"--ess is {ess}, but must be from {MIN_ESS} to {MAX_ESS:,}.")
    if not 0 < budget <= 1000:
        raise InputError(f"--budget is {budget}, but must be above 0 and at most 1000.")
    return {"sampler": sampler, "ess": int(ess), "budget": float(budget)}


def open_workspace(
    directory: Path, job: Mapping[str, Any], seed: int | None, force: bool, output: Path
) -> tuple[Workspace, int]:
    """Open the workspace of a resumable job.

    Parameters
    ----------
    directory
        The workspace's directory.
    job
        The identity from `identify_job`.
    seed
        The user's seed. If None, the seed of the earlier attempt is used, or else a new one.
    force
        Whether to discard earlier work.
    output
        The job's output file.

    Returns
    -------
    tuple
        The workspace and the seed.
    """
    manifest = {} if force else Workspace.read_manifest(directory)
    check_output(output, force or bool(manifest))
    seed = resolve_seed(manifest.get("seed") if seed is None else seed)
    return Workspace(directory, {**job, "--seed": seed}, force), seed


def read_model_source(registry: Registry, model: ModelLike) -> bytes | None:
    """Return the content of the user's model file; None if `model` is a name or a Python object."""
    if is_python_object(model) or not get_model(registry, model).sha256:
        return None
    return Path(_resolve_module_name(model)).expanduser().read_bytes()


def get_stored_tables(data: Dataset) -> dict[str, dict[str, Any]]:
    """Return the further tables in `data`, each a mapping of its columns."""
    tables: dict[str, dict[str, Any]] = {}
    for (table, dot, column), values in ((key.partition("."), values) for key, values in data.arrays.items()):
        if dot:
            tables.setdefault(table, {})[column] = values
    return tables


def describe_request(inputs: Sequence[Any], settings: Settings, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of a run's `given` for its files and settings. `options` are the resolved ones.

    A table in memory has the empty name.
    """
    paths = (item.path if isinstance(item, Run) else item for item in inputs)
    tables = {
        name: {role: str(text) for role, text in settings[name].items()} for name in ("columns", "units")
    }
    if settings.get("tables"):
        tables["tables"] = {
            name: str(table) if isinstance(table, str | Path) else "TABLE.csv"
            for name, table in settings["tables"].items()
        }
    return tables | {
        "files": [str(path) if isinstance(path, str | Path) else "" for path in paths],
        "options": {
            name: value if isinstance(value, str | int | float) else options.get(name)
            for name, value in settings["options"].items()
        },
    }


def flatten_inputs(data: Sequence[Any]) -> list[Any]:
    """Flatten one level of lists and tuples in `data`."""
    return [element for item in data for element in (item if isinstance(item, list | tuple) else [item])]


def get_model(registry: Registry, model: ModelLike) -> Model:
    """Return the user's model if `registry` has one, or else the model named `model`."""
    for user_plugin in (item for item in registry.plugins[:2] if item.name == _USER_PLUGIN):
        return next(iter(user_plugin.models.values()))
    return registry.get_provider(str(model)).models[str(model)]


def resolve_seed(seed: int | None) -> int:
    """Validate and return `seed`; if it is None, draw a new one."""
    if seed is None:
        return secrets.randbelow(2**31)
    if not (isinstance(seed, int) or hasattr(seed, "__index__")) or seed < 0:
        raise InputError(f"The seed is {seed}, but must be a whole number, 0 or more.")
    return int(seed)


def is_run(value: Any) -> bool:
    """Return whether an input is a run or a run file, and not a table."""
    return isinstance(value, Run) or (isinstance(value, str | Path) and str(value).lower().endswith(".nc"))


def _read_population_problem(
    registry: Registry, model: Model, inputs: Sequence[Any], settings: Settings
) -> Problem:
    """Return the problem of a population model whose data are stored runs."""
    from astroinfer.runs import interim_draws, storage

    if not all(map(is_run, inputs)):
        raise InputError("The data mix runs and tables. Give only one kind.")
    raw_options = dict(settings["options"])
    parameter_names = [
        name.strip() for name in str(raw_options.pop("parameter", "")).split(",") if name.strip()
    ]
    options = model.resolve_options(raw_options)
    runs = [item if isinstance(item, Run) else storage.load_run(item) for item in inputs]
    if not model.from_runs:
        return Problem(
            model,
            interim_draws.build_dataset_from_runs(model, runs, parameter_names),
            options,
            settings["priors"],
        )
    return Problem(model, model.from_runs(runs, partial(_refit_run, registry)), options, settings["priors"])


def _refit_run(
    registry: Registry,
    run: Run,
    priors: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Run:
    """Refit `run` with changed priors or options. A prior of None restores the default."""
    from astroinfer.inference.pipeline import rebuild_problem, run_inference

    original_problem = rebuild_problem(registry, run)
    merged_priors = {
        name: prior
        for name, prior in {**original_problem.priors, **(priors or {})}.items()
        if prior is not None
    }
    new_problem = replace(
        original_problem, priors=merged_priors, options={**original_problem.options, **(options or {})}
    )
    return run_inference(registry, new_problem, seed=run.seed, ess=run.ess)


def _is_model_file(model: ModelLike) -> bool:
    return not is_python_object(model) and str(model).lower().endswith(".py")


def _expand_model_path(model: PathLike) -> Path:
    try:
        return Path(model).expanduser()
    except RuntimeError:
        raise InputError(f"{model} names an unknown user's home. Write the full path.") from None


def _register_model_inputs(path: Path) -> None:
    """Protect the files that a model file names, in the working directory or beside it."""
    names = list_string_literals(path.expanduser().read_bytes())
    register_inputs([path, *names, *(path.parent / name for name in names)])


def _check_setting(value: Any, path: Path, depth: int = 0) -> None:
    if depth > _MAX_DEPTH:
        raise RecursionError
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise InputError(f"{path} has an integer beyond TOML's 64 bits. Write it as a float, such as 1e30.")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_setting(item, path, depth + 1)


def _read_settings(path: Path) -> Settings:
    try:
        tables = tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig"))
        _check_setting(tables, path)
    except InputError:
        raise
    except RecursionError:
        raise InputError(
            f"{path} nests arrays or tables more than {_MAX_DEPTH} levels deep. Remove the extra brackets."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except ValueError as error:
        hint = 'Put priors in quotes, and names with an index too: "period[0]" = "Uniform(1, 100)".'
        raise InputError(f"{path} is not valid UTF-8 TOML: {error}. {hint}") from None
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise InputError(f"{path}: {name} must stand under one of [{'], ['.join(_SETTINGS_TABLES)}].")
        if name not in _SETTINGS_TABLES:
            raise InputError(f"{path}: {create_unknown_name_error('table', name, _SETTINGS_TABLES)}")
    if "tables" in tables:  # their paths are relative to the settings file
        tables["tables"] = {k: path.parent / Path(str(v)).expanduser() for k, v in tables["tables"].items()}
    return tables
