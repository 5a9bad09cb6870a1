"""No-U-Turn transitions (Hoffman & Gelman 2014), with multinomial sampling (Betancourt 2017).

The tree is built iteratively (Phan, Pradhan & Jankowiak 2019). The program holds one copy of the model, and
takes its normal deviates from NumPy, so it compiles in a fraction of the time of a general-purpose kernel.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.inference.mcmc.metric import Metric
from astroinfer.inference.target import compute_log_partition
from astroinfer.model.posterior import PosteriorSpec
from astroinfer.runtime.splitmix import compute_uniform

MAX_DEPTH = 10
STAT_NAMES = ("lp", "energy", "acceptance_rate", "n_steps", "diverging", "step_size")
_MAX_ENERGY_ERROR = 1000.0


class ChunkInputs(NamedTuple):
    """The inputs of one chain for up to k transitions.

    Attributes
    ----------
    start
        The position, the target's gradient there and its log density, concatenated; shape (2 d + 1,).
    momenta
        Standard normal deviates, shape (k, d).
    seeds
        A random uint64 for each transition, shape (k,).
    step_factors
        For each transition, shape (k, 2): the jitter of the step size, and the gain of its adaptation.
    settings
        The number of transitions, the initial step size, the target acceptance rate and the maximum depth.
    """

    start: Any
    momenta: Any
    seeds: Any
    step_factors: Any
    settings: Any


class _Leaf(NamedTuple):
    """A point of a trajectory. `force` is the whitened gradient."""

    position: Any
    momentum: Any
    force: Any


class _Tree(NamedTuple):
    """A trajectory. `selected` is a draw from it: position, gradient, log density and energy."""

    tip: _Leaf
    selected: Any
    log_weight: Any
    momentum_sum: Any
    acceptance_sum: Any
    step_count: Any
    is_finished: Any
    is_divergent: Any


def run_chunk(
    static: tuple[PosteriorSpec, bool],
    arguments: Mapping[str, Any],
    region: Any,
    metric: Metric,
    inputs: ChunkInputs,
) -> Any:
    """Run one chain. `static` is the posterior's specification, and whether the partition is not 1.

    Returns
    -------
    array
        For each transition, the position, the gradient and `STAT_NAMES`; shape (k, 2 d + 6).
    """
    (spec, has_partition), d = static, inputs.momenta.shape[1]
    count, initial_step_size, target_acceptance, max_depth = inputs.settings

    @jax.value_and_grad
    def evaluate_target(z: Any) -> Any:
        return spec.log_density(z, arguments) + (compute_log_partition(z, region) if has_partition else 0.0)

    def run_transition(i: Any, state: tuple) -> tuple:
        point, step_size, trace = state
        momentum, seed, (jitter, gain) = (_get_row(array, i) for array in inputs[1:4])
        tree = _build_tree(evaluate_target, metric, point, momentum, seed, jitter * step_size, max_depth)
        acceptance = tree.acceptance_sum / tree.step_count
        row = jnp.concatenate(
            [tree.selected, jnp.stack([acceptance, tree.step_count, tree.is_divergent, step_size])]
        )
        step_size *= jnp.exp(
            jnp.maximum(gain * (acceptance - target_acceptance) / (1 - target_acceptance), -1.0)
        )
        return tree.selected[:-1], step_size, jax.lax.dynamic_update_index_in_dim(trace, row, i, 0)

    state = (inputs.start, initial_step_size, jnp.zeros((len(inputs.seeds), 2 * d + len(STAT_NAMES))))
    return jax.lax.fori_loop(np.uint32(0), count.astype(np.uint32), run_transition, state)[2]


def _get_row(array: Any, index: Any) -> Any:
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False)


def _build_tree(
    evaluate_target: Callable[[Any], Any],
    metric: Metric,
    point: Any,
    momentum: Any,
    seed: Any,
    step_size: Any,
    max_depth: Any,
) -> _Tree:
    """Double a trajectory from `point` until it turns, diverges or reaches `max_depth`."""
    d = len(momentum)
    initial_energy = momentum @ momentum / 2 - point[-1]
    root = _Leaf(point[:d], momentum, metric.whiten(point[d:-1]))

    def add_leaf(step: Any, offset: Any, state: tuple[_Tree, Any]) -> tuple[_Tree, Any]:
        """Extend a subtree by one leapfrog step. `checkpoints` are the first leaves of its open subtrees."""
        subtree, checkpoints = state
        half_momentum = subtree.tip.momentum + step / 2 * subtree.tip.force
        position = subtree.tip.position + step * metric.transform(half_momentum)
        log_density, gradient = evaluate_target(position)
        force = metric.whiten(gradient)
        momentum = half_momentum + step / 2 * force
        energy = momentum @ momentum / 2 - log_density
        has_failed = ~(jnp.abs(energy - initial_energy) < _MAX_ENERGY_ERROR)
        log_weight = jnp.where(has_failed, -_MAX_ENERGY_ERROR, initial_energy - energy)
        # Leaving the support with a typical momentum ends a trajectory without bias, so it is not counted.
        has_left_support = (log_density == -jnp.inf) & (half_momentum @ half_momentum < 4 * d + 40)
        index, total = subtree.step_count, jnp.logaddexp(subtree.log_weight, log_weight)
        is_selected = compute_uniform(seed, offset + index) < jnp.exp(log_weight - total)
        selected = jnp.concatenate([position, gradient, jnp.stack([log_density, energy])])

        # An even leaf starts subtrees. An odd one ends as many as its index has trailing ones.
        level, momentum_sum = jax.lax.population_count(index >> 1), subtree.momentum_sum + momentum
        checkpoint = jnp.stack([momentum, subtree.momentum_sum + momentum / 2])
        slot = jnp.where(index & 1 == 0, level, np.uint32(MAX_DEPTH))
        checkpoints = jax.lax.dynamic_update_index_in_dim(checkpoints, checkpoint, slot, 0)

        def check_subtree(k: Any, is_turning: Any) -> Any:
            first_momentum, preceding_sum = _get_row(checkpoints, level - k)
            return is_turning | _is_turning(
                first_momentum, momentum, momentum_sum - momentum / 2 - preceding_sum
            )

        ended_count = jax.lax.population_count(index & ~(index + 1))
        return _Tree(
            _Leaf(position, momentum, force),
            jnp.where(is_selected, selected, subtree.selected),
            total,
            momentum_sum,
            subtree.acceptance_sum + jnp.exp(jnp.minimum(log_weight, 0.0)),
            index + 1,
            jax.lax.fori_loop(np.uint32(0), ended_count, check_subtree, has_failed),
            has_failed & ~has_left_support,
        ), checkpoints

    def double_tree(state: tuple) -> tuple:
        tree, tail, was_forward, depth = state
        is_forward = compute_uniform(seed, depth) < 0.5
        tip, tail = (
            jax.tree.map(lambda a, b: jnp.where(is_forward == was_forward, a, b), *pair)
            for pair in ((tree.tip, tail), (tail, tree.tip))
        )
        step, offset = jnp.where(is_forward, step_size, -step_size), 2 * MAX_DEPTH + tree.step_count
        empty = tree._replace(tip=tip, log_weight=-1e300, momentum_sum=jnp.zeros(d), step_count=np.uint32(0))
        subtree, _ = jax.lax.while_loop(
            lambda state: ~state[0].is_finished & (state[0].step_count <= tree.step_count),
            lambda state: add_leaf(step, offset, state),
            (empty, jnp.zeros((MAX_DEPTH + 1, 2, d))),
        )
        is_selected = compute_uniform(seed, MAX_DEPTH + depth) < jnp.exp(subtree.log_weight - tree.log_weight)
        momentum_sum, ends = tree.momentum_sum + subtree.momentum_sum, (subtree.tip.momentum, tail.momentum)
        merged = subtree._replace(
            selected=jnp.where(is_selected & ~subtree.is_finished, subtree.selected, tree.selected),
            log_weight=jnp.logaddexp(tree.log_weight, subtree.log_weight),
            momentum_sum=momentum_sum,
            step_count=tree.step_count + subtree.step_count,
            is_finished=subtree.is_finished | _is_turning(*ends, momentum_sum - (ends[0] + ends[1]) / 2),
        )
        return merged, tail, is_forward, depth + 1

    tree = _Tree(root, jnp.append(point, initial_energy), 0.0, momentum, 0.0, np.uint32(0), False, False)
    return jax.lax.while_loop(
        lambda state: ~state[0].is_finished & (state[3] < max_depth),
        double_tree,
        (tree, root, True, np.uint32(0)),
    )[0]


def _is_turning(first_momentum: Any, last_momentum: Any, displacement: Any) -> Any:
    return (first_momentum @ displacement <= 0) | (last_momentum @ displacement <= 0)
