"""Expectation-maximisation (Dempster, Laird & Rubin 1977), accelerated by SQUAREM (Varadhan & Roland 2008).

The E-step computes quadrature nodes and weights for each object's true value. The M-step maximises the
expected log density with those nodes and weights fixed.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.inference.convergence import StoppingCriteria
from astroinfer.inference.optimize.lbfgs import maximise_lbfgs
from astroinfer.inference.optimize.map_estimate import (
    JacobianFreeSpec,
    build_point_result,
    remove_jacobian,
)
from astroinfer.inference.sampler import SamplerResult
from astroinfer.inference.target import Target
from astroinfer.model.hierarchical.latent_conditional import LatentConditional

_MAX_CYCLES = 200


def run_em(target: Target, criteria: StoppingCriteria, rng: np.random.Generator) -> SamplerResult:
    """Iterate EM from the target's mode until the gradient of the marginal density vanishes.

    Parameters
    ----------
    target
        The density to sample: the posterior restricted to one mode.
    criteria
        The target ESS and the budget.
    rng
        The random generator.

    Returns
    -------
    SamplerResult
        The point estimate.
    """
    posterior, z, scale = remove_jacobian(target.posterior), target.mode.position, target.mode.scale
    expected_log_density = posterior.program(_compute_expected_log_density, z, z)

    def run_em_step(current_z: np.ndarray) -> np.ndarray:
        return maximise_lbfgs(lambda trial_z: expected_log_density(current_z, trial_z), current_z, scale)[0]

    for cycle in range(1, int(_MAX_CYCLES * criteria.budget) + 2):
        first = run_em_step(z)
        second = run_em_step(first)
        first_difference, second_difference = first - z, second - 2 * first + z
        norms = np.linalg.norm(
            np.linalg.solve(scale, np.column_stack([first_difference, second_difference])), axis=0
        )
        # Plain EM is slow where errors far exceed the spread, so the best of five extrapolations is taken.
        step_lengths = np.maximum(1, norms[0] / (norms[1] + 1e-300) * np.array([0, 0.03, 0.1, 0.3, 1]))[
            :, None
        ]
        candidates = z + 2 * step_lengths * first_difference + step_lengths**2 * second_difference
        evaluation = posterior.evaluate(candidates)
        best_index = np.nan_to_num(evaluation.log_density, nan=-np.inf).argmax()
        z, cycle_count = candidates[best_index], cycle
        if np.linalg.norm(evaluation.gradient[best_index] @ scale) < 1e-5:
            break
    return build_point_result("em", target, z, em_steps=2 * cycle_count)


def _compute_expected_log_density(
    spec: JacobianFreeSpec, arguments: Mapping[str, Any], current_z: Any, trial_z: Any
) -> tuple[Any, Any]:
    marginal: Any = spec.outcome
    data, current_params = arguments["data"], spec.compute_prior_terms(current_z, arguments)[0]

    def compute_total(z: Any) -> Any:
        params, prior_terms = spec.compute_prior_terms(z, arguments)

        def compute_object_term(row: Mapping[str, Any]) -> Any:
            points, log_weights = marginal.compute_nodes(current_params, row)
            log_densities = jax.vmap(LatentConditional(marginal.levels, params, row).log_joint)(points)
            weights = jax.nn.softmax(log_weights)
            return weights @ jnp.where(weights > 0, log_densities, 0.0) - marginal.log_normaliser(params, row)

        return (
            prior_terms.sum()
            + marginal.map_objects(compute_object_term, data, width=max(5, marginal.width(data)))
            @ data["weight"]
        )

    return jax.value_and_grad(compute_total)(trial_z)
