"""The selection normaliser: refinement of its nodes, its error, and the total count that it implies."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.errors import ModelError
from astroinfer.model.definition import Draws, Structure
from astroinfer.model.hierarchical.likelihood_builder import check_selectable
from astroinfer.model.names import by_base
from astroinfer.model.posterior import Posterior, PosteriorSpec
from astroinfer.runtime.compilation import pad

MAX_DRIFT, MAX_OFFSET = 0.03, 0.1
_CHECK_POINT_COUNT, _BLOCK_SIZE = 12, 256


def refine_normaliser(posterior: Posterior, points: np.ndarray) -> tuple[Posterior, str]:
    """Refine the normaliser's nodes by one level if its error at `points` is too large.

    Only the variation of the error over the posterior, the drift, shifts the parameters. Its mean is added
    to the evidence's error.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    points
        Coordinates that represent the posterior, shape (n, d).

    Returns
    -------
    posterior : Posterior
        The refined posterior, or the same object if it is not refined.
    failure_reason : str
        Empty unless the finest level is insufficient.
    """
    likelihood = posterior.likelihood
    integral: Any = likelihood.integral
    coarse = posterior.evaluate(points).log_likelihood
    max_offset = MAX_OFFSET if integral.level < integral.strict_level_count else np.inf

    def agrees_with(other: Posterior) -> bool:
        offset, drift = _compare_log_likelihoods(coarse, other.evaluate(points).log_likelihood)
        return drift < MAX_DRIFT and offset < max_offset

    finer, is_finest = _set_level(posterior, integral.level + 1), integral.level + 1 >= integral.finest
    is_converged = agrees_with(finer)
    has_components = getattr(likelihood.outcome, "is_multimodal", False)
    if is_converged and has_components and likelihood.levels.selection.kind != "measured":
        # A narrow component of the population can lie between the nodes of two consecutive levels.
        is_converged = agrees_with(_set_level(posterior, integral.finest))
    if (
        integral.extended_constants
        and (is_converged or is_finest)
        and not agrees_with(posterior.with_constants(**integral.extended_constants(integral.level)))
    ):
        raise ModelError("The limits of a detection probability must cover the whole population. Widen them.")
    if is_converged or not is_finest:
        return posterior if is_converged else finer, ""
    if likelihood.levels:  # its fallback sampler, gibbs, uses the same normaliser
        raise ModelError(
            "The selection's integral does not settle: the population may be far narrower than the limits, "
            "or have an edge inside them. Bring the limits in, or keep its width from zero with a prior."
            + ("" if likelihood.levels.selection.is_shared else " State an object's own step as its limit.")
        )
    drift = _compare_log_likelihoods(coarse, finer.evaluate(points).log_likelihood)[1]
    return posterior, f"the selection's integral does not settle, and its error in ln L varies by {drift:.2g}"


def check_object_selection(posterior: Posterior) -> None:
    """Raise InputError if an object's own selection excludes its measurement at every draw from the prior.

    Parameters
    ----------
    posterior
        The posterior of a hierarchy.
    """
    likelihood, selection = posterior.likelihood, posterior.likelihood.levels.selection
    if selection and selection.kind == "measured" and not selection.is_shared:
        points = posterior.sample_prior(np.random.default_rng(0), _BLOCK_SIZE)
        probabilities = np.asarray(posterior.program(_compute_max_probabilities, points)(points))
        check_selectable(likelihood.levels, likelihood.rows, probabilities[: len(likelihood)])


def _compute_max_probabilities(spec: PosteriorSpec, arguments: Mapping[str, Any], points: Any) -> Any:
    """Return the maximum over `points` of S at each object's measurement; shape (rows,)."""
    marginal: Any = spec.outcome
    data, levels = arguments["data"], marginal.levels

    def update_maxima(maxima: Any, z: Any) -> tuple[Any, None]:
        params = spec.space.forward(z, arguments["numbers"], data)[0]
        probabilities = marginal.map_objects(
            lambda row: levels.selection.compute_probability(row[levels.key], params, row), data
        )
        return jnp.fmax(maxima, probabilities), None

    return jax.lax.scan(update_maxima, jnp.zeros(len(data["weight"])), points)[0]


def _compare_log_likelihoods(coarse: np.ndarray, fine: np.ndarray) -> tuple[float, float]:
    """Return the absolute mean (offset) and the standard deviation (drift) of the change in ln L."""
    is_finite = np.isfinite(coarse) | np.isfinite(fine)
    differences = coarse[is_finite] - fine[is_finite]
    if not len(differences) or not np.isfinite(differences).all():
        return np.inf, np.inf
    return float(abs(differences.mean())), float(differences.std())


def describe_normaliser(posterior: Posterior, draws: np.ndarray) -> tuple[dict[str, Any], list[str]]:
    """Describe the accuracy of the selection normaliser.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    draws
        Posterior draws in coordinates, shape (..., d).

    Returns
    -------
    details : dict
        Entries for `Run.details`; empty without a selection.
    notes : list of str
        Sentences for the summary; empty without a selection.
    """
    likelihood = posterior.likelihood
    if not likelihood.integral:
        return {}, []
    draws = draws.reshape(-1, posterior.size)
    points = draws[np.linspace(0, len(draws) - 1, _CHECK_POINT_COUNT, dtype=int)]
    finer = _set_level(posterior, likelihood.integral.level + 1)
    offset, drift = _compare_log_likelihoods(
        posterior.evaluate(points).log_likelihood, finer.evaluate(points).log_likelihood
    )
    node_count = int(np.count_nonzero(likelihood.constants["selection_weights"]))
    note = (
        f"The selection's integral has {node_count:,} nodes. Finer ones change ln L by {offset:.1g}, which "
        "the evidence's error includes, and would move the parameters by about "
        f"{drift:.1g} standard deviations."
    )
    return {"selection_integral": {"nodes": node_count, "log_likelihood_error": offset, "drift": drift}}, [
        note
    ]


def get_log_likelihood_error(details: Mapping[str, Any]) -> float:
    """Return the error in ln L that is due to the selection normaliser.

    Parameters
    ----------
    details
        A run's details.

    Returns
    -------
    float
        The error; 0 without a selection.
    """
    return details.get("selection_integral", {}).get("log_likelihood_error", 0.0)


def add_total_count(posterior: Posterior, structure: Structure) -> Structure:
    """Derive the normalisation A too, if the likelihood is that of a Poisson process.

    Under the scale-free prior 1/A, the other parameters have their posterior conditional on N, and A ∫ρS
    is Gamma(N) independently of them (Loredo 2004). So A is drawn exactly, after sampling.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    structure
        The model's structure.

    Returns
    -------
    Structure
        `structure`, with `derive` extended if the likelihood names a total.
    """
    if not posterior.likelihood.total:
        return structure
    return replace(structure, derive=partial(_derive_total_count, posterior, structure.derive))


def _derive_total_count(posterior: Posterior, derive: Any, draws: Draws, rng: np.random.Generator) -> Draws:
    values = np.stack([draws[name] for name in posterior.space.names], axis=-1)
    unique_values, inverse_indices = np.unique(
        values.reshape(-1, values.shape[-1]), axis=0, return_inverse=True
    )
    program = posterior.program(
        _compute_reciprocal_normalisers, pad(unique_values[:_BLOCK_SIZE], _BLOCK_SIZE)
    )
    blocks = [
        program(pad(unique_values[i : i + _BLOCK_SIZE], _BLOCK_SIZE))
        for i in range(0, len(unique_values), _BLOCK_SIZE)
    ]
    scale = np.concatenate(blocks)[inverse_indices].reshape(values.shape[:-1])
    total = scale * rng.gamma(len(posterior.likelihood), size=scale.shape)
    return {**(derive(draws, rng) if derive else {}), posterior.likelihood.total: total}


def _compute_reciprocal_normalisers(spec: PosteriorSpec, arguments: Mapping[str, Any], values: Any) -> Any:
    """Return the mean of 1 / ∫ρS over rows: with unequal errors, each row has its own inverse probability."""
    outcome: Any = spec.outcome
    data = arguments["data"]

    def compute_mean_reciprocal(row: Any) -> Any:
        params = by_base(dict(zip(spec.space.names, row, strict=True)), jnp.stack)
        log_normalisers = outcome.log_normalisers(params, data)
        return (jnp.exp(-log_normalisers) * data["weight"]).sum() / data["weight"].sum()

    return jax.lax.map(compute_mean_reciprocal, values)


def _set_level(posterior: Posterior, level: int) -> Posterior:
    """Return `posterior` with the normaliser's nodes at refinement `level`."""
    likelihood = posterior.likelihood
    assert likelihood.integral
    return posterior.with_likelihood(
        integral=replace(likelihood.integral, level=level),
        constants={**likelihood.constants, **likelihood.integral.constants(level)},
    )
