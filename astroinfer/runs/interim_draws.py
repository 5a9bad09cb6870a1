"""Stored runs as data: each object's draws, with the log density of its interim prior."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np

from astroinfer.errors import InputError, create_unknown_name_error
from astroinfer.model.definition import Model
from astroinfer.model.dependent_priors import parse_dependent_prior
from astroinfer.model.hierarchical.interim_priors import INTERIM_PRIOR_COLUMN
from astroinfer.model.names import split_name
from astroinfer.model.priors import Density, parse_prior
from astroinfer.runs.objects import LOG_PRIOR
from astroinfer.runs.run import Run
from astroinfer.tables.roles import Dataset

MAX_DRAWS, MAX_TOTAL_DRAWS = 4000, 10_000_000


class _ObjectDraws(NamedTuple):
    """The stored draws of n objects in d quantities."""

    labels: np.ndarray  # (n,)
    draws: np.ndarray  # (n, draws, d)
    log_prior: np.ndarray  # (n, draws)
    ess: np.ndarray  # (n,)
    active_bounds: np.ndarray  # (n, d, 2): prior bounds with draws close to them, else ±infinity


def build_dataset_from_runs(model: Model, runs: Sequence[Run], names: Sequence[str] = ()) -> Dataset:
    """Collect the objects of stored runs as the data of a population model.

    Each element of an indexed parameter, such as each planet's ``ecc[i]``, is an object. The model's measured
    columns are filled with each object's mean and standard deviation, which set the scale of its default
    priors.

    Parameters
    ----------
    model
        The population model.
    runs
        Converged runs of distinct data.
    names
        The runs' name for each of the model's true values; by default the model's names.

    Returns
    -------
    Dataset
        One row per object. ``NAME_draws`` and the interim log prior have shape (objects, draws).
    """
    if not model.true or len(names or model.true) != len(model.true):
        reason = (
            f"needs {len(model.true)} names in --parameter"
            if model.true
            else "has no population to fit to runs"
        )
        raise InputError(f"The model {model.name} {reason}. Use gaussian, beta, histogram or your own file.")
    sources = [str(run.path or f"run {i + 1}") for i, run in enumerate(runs)]
    _validate_runs(runs, sources)
    groups = [
        group
        for run, source in zip(runs, sources, strict=True)
        for group in _extract_object_draws(run, source, names, model)
    ]
    object_count = sum(len(group.labels) for group in groups)
    draw_count = min(MAX_DRAWS, MAX_TOTAL_DRAWS // object_count, *(group.draws.shape[1] for group in groups))
    if draw_count < 20:
        raise InputError(
            f"There would be {draw_count} draws for each of {object_count:,} objects, and 20 are needed. "
            "Refit with a larger --ess, or fit the population to the measurements themselves."
        )
    thinning_indices = [np.linspace(0, group.draws.shape[1] - 1, draw_count).astype(int) for group in groups]
    thinned = (
        group._replace(draws=group.draws[:, indices], log_prior=group.log_prior[:, indices])
        for group, indices in zip(groups, thinning_indices, strict=True)
    )
    combined = _ObjectDraws(*map(np.concatenate, zip(*thinned, strict=True)))
    columns = {
        "source": combined.labels,
        INTERIM_PRIOR_COLUMN: combined.log_prior,
        "efficiency": np.minimum(combined.ess / draw_count, 1),
    }
    measured_roles = [role.name for role in model.roles if role.measured]
    for j, name in enumerate(model.true):
        draws, (low, high) = combined.draws[..., j], combined.active_bounds[:, j].T
        columns |= {f"{name}_draws": draws, f"{name}_low": low, f"{name}_high": high}
        for role in measured_roles[j : j + 1]:
            columns |= {role: draws.mean(axis=1), f"{role}_error": draws.std(axis=1)}
    quantity_names = ", ".join(names or model.true)
    note = f"The data are {draw_count} stored draws of {quantity_names} for each of {object_count} objects."
    return Dataset(columns, tuple(sources), (note,))


def _validate_runs(runs: Sequence[Run], sources: Sequence[str]) -> None:
    """Reject unconverged runs, point estimates, and two runs of the same data."""
    source_by_hash: dict[bytes, str] = {}
    for run, source in zip(runs, sources, strict=True):
        if not run.converged or run.point:
            raise InputError(
                f"{source} {'is a point estimate' if run.converged else 'did not converge'}. Refit it."
            )
        data_hash = hashlib.sha256(
            b"".join(column.tobytes() for _, column in sorted(run.data.columns.items()))
        ).digest()
        if data_hash in source_by_hash:
            raise InputError(
                f"{source_by_hash[data_hash]} and {source} are fits of the same data, which would count "
                "twice."
            )
        source_by_hash[data_hash] = source


def _extract_object_draws(
    run: Run, source: str, names: Sequence[str], model: Model
) -> Iterator[_ObjectDraws]:
    """Yield the draws of the objects in one run."""
    object_draws = dict(run.objects.draws) if run.objects else {}
    log_prior = object_draws.pop(LOG_PRIOR, None)
    available_names = [
        *object_draws,
        *dict.fromkeys(spelling for name in run.quantities for spelling in (split_name(name)[0], name)),
    ]
    names = names or [name if name in available_names else name.removesuffix("_true") for name in model.true]
    for name in (name for name in names if name not in available_names):
        raise InputError(
            f"{source}: {create_unknown_name_error('parameter', name, available_names)} Name it with "
            "--parameter."
        )
    if log_prior is not None and set(names) & object_draws.keys():
        if set(names) != object_draws.keys():
            raise InputError(
                f"{source} has one prior for {', '.join(object_draws)} together, so the population needs "
                "them all."
            )
        object_count, draw_count = log_prior.shape
        labels = np.strings.add(f"{source}:", np.arange(1, object_count + 1).astype(str))
        active_bounds = np.broadcast_to([-np.inf, np.inf], (object_count, len(names), 2))
        yield _ObjectDraws(
            labels,
            np.stack([object_draws[name] for name in names], -1),
            log_prior,
            np.full(object_count, draw_count),
            active_bounds,
        )
        return
    for suffix in (
        name.removeprefix(names[0]) for name in run.quantities if names[0] in (name, split_name(name)[0])
    ):
        extracted = [
            _extract_parameter(run, source, name if name in run.quantities else name + suffix)
            for name in names
        ]
        draws, log_priors, ess_values, active_bounds = map(np.array, zip(*extracted, strict=True))
        yield _ObjectDraws(
            np.array([source + suffix]),
            draws.T[None],
            log_priors.sum(axis=0)[None],
            ess_values.min()[None],
            active_bounds[None],
        )


def _extract_parameter(run: Run, source: str, name: str) -> tuple:
    """Return a parameter's draws, their log prior density, its ESS and its active bounds."""
    metadata = run.quantities.get(name)
    if metadata is None or not isinstance(metadata.prior, str) or parse_dependent_prior(metadata.prior):
        raise InputError(
            f"{source}: {name} was not sampled under a prior of its own, so it cannot be reweighted."
        )
    prior, log_density = _parse_prior(metadata.prior)
    draws = run.draws[name]
    if metadata.circular:
        draws = prior.low + (draws - prior.low) % (2 * np.pi) if np.isfinite(prior.low) else draws
    margin = 0.2 * draws.std()
    low = prior.low if np.mean(draws < prior.low + margin) > 0.005 else -np.inf
    high = prior.high if np.mean(draws > prior.high - margin) > 0.005 else np.inf
    return draws, log_density(draws), metadata.ess_bulk or len(draws), (low, high)


@lru_cache(maxsize=256)
def _parse_prior(text: str) -> tuple[Any, Any]:
    """Return the prior that `text` describes, and its log density as a NumPy function."""
    prior: Any = parse_prior(text)
    prior = prior.within(-np.inf, np.inf)
    prior_parameters = prior.numbers()

    def compute_log_density(x: np.ndarray) -> np.ndarray:
        padded = np.resize(x, 1 << len(x).bit_length())
        return np.asarray(_compute_log_density_in_support(prior.family, prior_parameters, padded))[: len(x)]

    return prior, compute_log_density


@jax.jit(static_argnums=0)
def _compute_log_density_in_support(family: Any, prior_parameters: Any, x: Any) -> Any:
    return Density(family, prior_parameters).inside(x)
