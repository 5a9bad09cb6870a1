"""Diagnostics of reweighting interim draws to a population, and each object's posterior under it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.inference.sampler import draw_key_data, wrap_key_data
from astroinfer.model.hierarchical.latent_conditional import LatentConditional
from astroinfer.model.posterior import Posterior, PosteriorSpec
from astroinfer.runs.objects import Objects, intervals

MAX_VARIANCE = 1.0  # of ln L (Talbot & Golomb 2023)
MIN_ESS = 10
MAX_OUTSIDE_FRACTION = 0.05
_CHECK_POINT_COUNT = 100


class ReweightingResult(NamedTuple):
    """The objects' reweighted summaries, the weights' diagnostics, and any failure reason."""

    objects: Objects
    details: dict[str, float]
    failure_reason: str


def diagnose_reweighting(
    posterior: Posterior, labels: np.ndarray, points: np.ndarray, rng: np.random.Generator
) -> ReweightingResult:
    """Check the importance weights of the interim draws across the population's posterior.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    labels
        The objects' names, shape (objects,).
    points
        Population draws in coordinates, shape (..., d), of which at most 100 are used.
    rng
        The random generator.

    Returns
    -------
    ReweightingResult
        The objects' table and the diagnostics.
    """
    rows = posterior.likelihood.rows
    levels = posterior.likelihood.levels
    object_count = len(posterior.likelihood)
    points = rng.permutation(points.reshape(-1, posterior.size))[:_CHECK_POINT_COUNT]
    program = posterior.program(_compute_weights, points[0], draw_key_data(rng))
    mean_weights, squared_weight_sums, mean_outside = 0.0, [], np.zeros(object_count)
    for z in points:
        weights, outside_fraction = (
            np.asarray(array)[:object_count] for array in program(z, draw_key_data(rng))
        )
        mean_weights = mean_weights + weights / len(points)
        mean_outside = mean_outside + outside_fraction / len(points)
        squared_weight_sums.append((weights**2).sum(axis=1))
    # `efficiency`, the ESS per draw, accounts for the autocorrelation of the interim draws.
    variances = (np.array(squared_weight_sums) - 1 / weights.shape[1]) / rows["efficiency"]
    variance = float(np.quantile(variances.sum(axis=1), 0.9))
    ess = np.median(rows["efficiency"] / np.array(squared_weight_sums), axis=0)
    has_low_ess, is_truncated = ess < MIN_ESS, mean_outside > MAX_OUTSIDE_FRACTION
    failure_reason, advice = "", "with a larger --ess, or with priors nearer the population"
    if is_truncated.any():
        failure_reason = (
            f"the population reaches past the interim prior of {labels[is_truncated.argmax()]}, "
            "where its draws are cut off. Refit the objects with wider priors"
        )
    elif has_low_ess.any():
        failure_reason = f"{labels[ess.argmin()]} keeps {ess.min():.1f} effective draws. Refit it {advice}"
    elif not variance < MAX_VARIANCE:
        failure_reason = (
            f"the variance of ln L is {variance:.1f}, above {MAX_VARIANCE:g}. Refit the objects {advice}"
        )
    columns = {"source": labels}
    for name in levels.true:
        columns |= intervals(name, rows[f"{name}_draws"], np.asarray(mean_weights))
    columns |= {
        "effective_draws": ess,
        "flag": np.where(is_truncated, "cut off", np.where(has_low_ess, "few draws", "")),
    }
    details = {"log_likelihood_variance": variance, "least_effective_draws": float(ess.min())}
    return ReweightingResult(Objects(columns), details, failure_reason)


def _compute_weights(spec: PosteriorSpec, arguments: Mapping[str, Any], z: Any, key: Any) -> tuple[Any, Any]:
    marginal: Any = spec.outcome
    data, names = arguments["data"], marginal.levels.true
    params = spec.space.forward(z, arguments["numbers"], data)[0]

    def compute_object_weights(row: Mapping[str, Any], key: Any) -> tuple[Any, Any]:
        weights, outside_fraction = jax.nn.softmax(marginal.log_weights(params, row)), jnp.zeros(())
        population = LatentConditional(marginal.levels, params, row).population
        if not any(getattr(member, "returns_log_density", False) for member in population.members):
            population_draws = jax.vmap(population.sample)(jax.random.split(key, 16)).reshape(16, -1)
            low, high = (jnp.stack([row[f"{name}_{bound}"] for name in names]) for bound in ("low", "high"))
            outside_fraction = (
                ((population_draws < low) | (population_draws > high)).any(axis=1).mean(dtype=float)
            )
        return weights, outside_fraction

    return marginal.map_objects(
        compute_object_weights, data, jax.random.split(wrap_key_data(key), len(data["weight"]))
    )
