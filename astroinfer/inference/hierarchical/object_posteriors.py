"""Each object's posterior, from the draws of the population parameters.

The objects are independent given θ, so they are drawn and summarised one block at a time. Memory holds one
block and a bounded sample, for any sampler and any number of objects.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.inference.convergence import StoppingCriteria
from astroinfer.inference.hierarchical.latent_updates import resample_peaks, update_latent
from astroinfer.inference.sampler import draw_key_data
from astroinfer.model import small_linalg
from astroinfer.model.hierarchical.censoring import CensoredGaussian
from astroinfer.model.hierarchical.latent_conditional import LatentConditional
from astroinfer.model.names import by_base
from astroinfer.model.posterior import Posterior, PosteriorSpec
from astroinfer.runs.objects import IDENTIFIER, LOG_PRIOR, Objects, intervals
from astroinfer.runtime.compilation import bucket, pad
from astroinfer.runtime.splitmix import wrap_splitmix_key
from astroinfer.runtime.threads import thread_map

STORED_DRAWS_PER_ESS = 1000  # summed over all the objects
_BLOCK_SIZE = 512
_BURN_IN = 8
_MIN_SEARCH_COUNT = 100
_MIN_MOVE_RATE = 0.2


def summarise_objects(
    posterior: Posterior,
    values: np.ndarray,
    criteria: StoppingCriteria,
    rng: np.random.Generator,
    identifiers: np.ndarray | None = None,
) -> Objects | None:
    """Draw and summarise each object's true values and class probabilities.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    values
        Posterior draws, as `Evaluation.values`, with any leading shape.
    criteria
        The target ESS, which sets the number of draws, and the progress callback.
    rng
        The random generator.
    identifiers
        The objects' names; by default their row numbers.

    Returns
    -------
    Objects or None
        The objects' table and stored draws; None if the model has no objects.
    """
    likelihood, levels = posterior.likelihood, posterior.likelihood.levels
    if levels is None or not (levels.true or levels.classes):
        return None
    object_count, d = len(likelihood), len(levels.true)
    draw_count = (
        min(criteria.ess, 10_000) if object_count <= 2048 else 256 if object_count <= 200_000 else 128
    )
    stored_count = int(np.clip(STORED_DRAWS_PER_ESS * criteria.ess // object_count, 2, draw_count))
    block_size = min(_BLOCK_SIZE, bucket(object_count))
    values = values.reshape(-1, values.shape[-1])
    # A peak search is the main cost of a draw, so several draws share one value of the parameters.
    has_search = getattr(likelihood.outcome, "search", None) is not None
    repeat_count = max(draw_count // _MIN_SEARCH_COUNT, 1) if has_search else 1
    indices = np.resize(rng.permutation(len(values)), -(-draw_count // repeat_count))
    values = values[np.resize(indices, draw_count)]
    noise = _draw_stratified_normals(rng, min(bucket(object_count), 4 * _BLOCK_SIZE), draw_count, d)
    # Without its rows, so that the program is the same for any number of objects.
    single_row_posterior = posterior.of_rows(slice(1))

    def build_job(start: int, key: np.ndarray) -> tuple:
        rows = {
            name: pad(column[start : start + block_size], block_size)
            for name, column in likelihood.rows.items()
        }
        return rows, values, pad(noise[start % len(noise) :][:block_size], block_size), key

    starts = [(start, draw_key_data(rng)) for start in range(0, object_count, block_size)]
    program = single_row_posterior.program(
        _sample_block, *build_job(*starts[0]), static=(stored_count, repeat_count)
    )

    def summarise_block(start: tuple) -> tuple[dict, dict]:
        criteria.progress("Objects", start[0] / object_count)
        outputs = jax.device_get(program(*build_job(*start)))
        columns: dict[str, Any] = {}
        sample: dict[str, Any] = {}
        for j, name in enumerate(levels.true):
            draws = outputs["x"][..., j]
            columns |= intervals(name, draws) | {
                f"{name}_mean": draws.mean(axis=1),
                f"{name}_sd": draws.std(axis=1),
            }
            sample |= {name: outputs["x"][:, :stored_count, j].copy(), LOG_PRIOR: outputs[LOG_PRIOR]}
        is_stuck = outputs.get("moved", np.ones(block_size)) < _MIN_MOVE_RATE
        return columns | outputs["classes"] | {"flag": is_stuck}, sample

    columns, sample = (
        {
            name: np.concatenate([block_result[name] for block_result in block_results])[:object_count]
            for name in block_results[0]
        }
        for block_results in zip(*thread_map(summarise_block, starts), strict=True)
    )
    has_no_data = ~likelihood.rows.get("seen", np.ones(object_count, bool)).reshape(object_count, -1).any(
        axis=1
    )
    flags = ["", "no data", "stuck"][: 3 if columns["flag"].any() else 2 if has_no_data.any() else 1]
    columns["flag"] = np.array(flags)[np.where(columns["flag"], 2, has_no_data)]
    if likelihood.labels is not None:
        labels = {IDENTIFIER: likelihood.labels, "group": likelihood.labels}
    else:
        labels = {IDENTIFIER: np.arange(1, object_count + 1) if identifiers is None else identifiers}
    return Objects(labels | columns, sample, dict(zip(levels.true, levels.units, strict=False)))


def _draw_stratified_normals(
    rng: np.random.Generator, object_count: int, draw_count: int, d: int
) -> np.ndarray:
    """Draw one normal deviate from each probability stratum, which reduces the variance of quantiles."""
    from scipy.special import ndtri

    strata = rng.permuted(
        np.broadcast_to(np.arange(draw_count)[:, None], (object_count, draw_count, d)), axis=1
    )
    return ndtri((strata + rng.uniform(size=strata.shape)) / draw_count)


def _sample_block(
    static: tuple[PosteriorSpec, tuple[int, int]],
    arguments: Any,
    rows: Any,
    values: Any,
    noise: Any,
    key: Any,
) -> dict:
    spec, (stored_count, repeat_count) = static
    marginal: Any = spec.outcome
    levels = marginal.levels

    def unflatten_params(vector: Any) -> dict[str, Any]:
        return by_base(dict(zip(spec.space.flat_names, vector, strict=True)), jnp.stack)

    def sample_object(row: Mapping[str, Any], noise: Any, key: Any) -> dict[str, Any]:
        def build_conditional(vector: Any) -> LatentConditional:
            return LatentConditional(levels, unflatten_params(vector), row)

        def draw_conjugate(vector: Any, normal: Any) -> Any:
            _, mean, cholesky = build_conditional(vector).compute_conjugate_posterior()
            return mean + small_linalg.matvec(cholesky, normal)

        def run_step(offset: Any, inputs: tuple) -> tuple:
            latent = build_conditional(inputs[0])
            frame = latent.approximate_posterior()
            u = update_latent(latent, frame, frame.transform_offsets(offset), inputs[1])
            return frame.standardise_points(u), (
                latent.constrain_value(u),
                small_linalg.squared_norm(frame.standardise_points(u) - offset) > 1e-8,
            )

        def draw_from_peaks(inputs: tuple) -> tuple[Any, Any]:
            latent = build_conditional(inputs[0])
            u = jax.vmap(lambda key: resample_peaks(latent, marginal.search, None, key))(inputs[1])
            return jax.vmap(latent.constrain_value)(u), jnp.isfinite(jax.vmap(latent.log_joint)(u))

        def draw_censored(vector: Any, normal: Any, key: Any) -> Any:
            return CensoredGaussian(build_conditional(vector), marginal.censored_index).draw_value(
                normal, key
            )

        outputs: dict[str, Any] = {"classes": {}}
        if levels.classes:
            outputs["classes"] = jax.tree.map(
                jnp.mean, jax.vmap(lambda vector: levels.classes(unflatten_params(vector), row))(values)
            )
        if not levels.true:
            return outputs
        if build_conditional(values[0]).is_linear_gaussian:
            outputs["x"] = jax.vmap(draw_conjugate)(values, noise)
        elif marginal.censored_index is not None:
            outputs["x"] = jax.vmap(draw_censored)(values, noise, jax.random.split(key, len(values)))
        elif marginal.search or build_conditional(values[0]).component_count > 1:
            search_count = -(-len(values) // repeat_count)
            keys = jax.random.split(key, (search_count, repeat_count))
            x, is_valid = jax.lax.map(draw_from_peaks, (values[:search_count], keys))
            outputs["x"] = x.swapaxes(0, 1).reshape(-1, len(levels.true))[: len(values)]
            outputs["moved"] = is_valid.all().astype(float)
        else:
            inputs = (jnp.vstack([values[-_BURN_IN:], values]), jax.random.split(key, _BURN_IN + len(values)))
            trace: tuple = jax.lax.scan(run_step, jnp.zeros(len(levels.true)), inputs)[1]
            outputs |= {"x": trace[0][_BURN_IN:], "moved": trace[1].mean()}
        return outputs | {
            LOG_PRIOR: jax.vmap(lambda vector, x: build_conditional(vector).log_prior(x))(
                values[:stored_count], outputs["x"][:stored_count]
            )
        }

    return marginal.map_objects(
        sample_object,
        {**arguments["data"], **rows},
        noise,
        jax.random.split(wrap_splitmix_key(key), len(noise)),
    )
