"""Maximum a posteriori estimates, with a hierarchy's true values marginalised.

The maximum is that of the density of the named parameters, not of the unconstrained coordinates, so under
flat priors it is the maximum-likelihood estimate.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from astroinfer.inference.convergence import StoppingCriteria
from astroinfer.inference.optimize.lbfgs import maximise_lbfgs
from astroinfer.inference.sampler import SamplerResult
from astroinfer.inference.target import Target
from astroinfer.model.likelihood import Params
from astroinfer.model.posterior import Posterior, PosteriorSpec
from astroinfer.model.priors import Density
from astroinfer.model.space import Space

_MAX_GRADIENT_NORM = 0.02  # of the log density, per standard deviation
_POINT_ESTIMATE_NOTE = (
    "This is a point estimate, the posterior's peak. It has no uncertainty; --sampler auto gives one."
)


@dataclass(frozen=True)
class JacobianFreeSpec(PosteriorSpec):
    """A posterior specification whose prior terms omit the Jacobian of the coordinate transform."""

    def compute_prior_terms(self, z: Any, arguments: Mapping[str, Any]) -> tuple[Params, Any]:
        """Return the parameters at `z`, and the log prior density of each free one."""
        space, table = self.space, arguments["numbers"]["priors"]
        params = space.forward(z, arguments["numbers"], arguments["data"])[0]
        values = dict(zip(space.flat_names, space.flatten(params), strict=True))
        terms = [
            Density(family, table[: 5 + len(family.keywords), i]).inside(values[name])
            for i, (name, family) in enumerate(space.families)
        ]
        return params, space.add_joint_terms(jnp.stack(terms), values, arguments["numbers"])

    def compute_density_terms(self, z: Any, arguments: Mapping[str, Any]) -> tuple[Params, Any, Any]:
        return *self.compute_prior_terms(z, arguments), super().compute_density_terms(z, arguments)[2]


def remove_jacobian(posterior: Posterior) -> Posterior:
    """Remove the Jacobian of the coordinate transform from a posterior's density.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.

    Returns
    -------
    Posterior
        A posterior whose `evaluate` gives the density of the named parameters.
    """
    if not isinstance(posterior.space, Space):  # a NumPyro model's
        return replace(posterior, form=replace(posterior.form, has_jacobian=False))
    return replace(posterior, form=JacobianFreeSpec(**vars(posterior.form)))


def build_point_result(name: str, target: Target, z: np.ndarray, **details: Any) -> SamplerResult:
    """Build the result of a point estimate, which is converged if the gradient there is negligible.

    Parameters
    ----------
    name
        The sampler name to record.
    target
        The density to sample: the posterior restricted to one mode.
    z
        The estimate's coordinates, shape (d,).
    details
        Further entries for `Run.details`.

    Returns
    -------
    SamplerResult
        One chain of one draw.
    """
    posterior = remove_jacobian(target.posterior)
    evaluation = posterior.check(posterior.evaluate(z[None]))
    multiply = np.multiply if target.mode.scale.ndim == 1 else np.matmul
    gradient_norm = np.linalg.norm(multiply(evaluation.gradient[0], target.mode.scale))
    failure_reason = (
        ""
        if gradient_norm < _MAX_GRADIENT_NORM
        else "the density still rises, and may have no peak. Try --sampler auto"
    )
    details |= {"estimate": "point", "log_likelihood": float(evaluation.log_likelihood[0])}
    return SamplerResult(
        name,
        z[None, None],
        evaluation.values[None],
        {},
        {"lp": evaluation.log_density[None]},
        failure_reason,
        (_POINT_ESTIMATE_NOTE,),
        details,
    )


def find_map_estimate(
    target: Target, criteria: StoppingCriteria, rng: np.random.Generator, name: str = "map"
) -> SamplerResult:
    """Maximise the posterior density by L-BFGS, starting at the target's mode.

    Parameters
    ----------
    target
        The density to sample: the posterior restricted to one mode.
    criteria
        The target ESS and the budget.
    rng
        The random generator.
    name
        The sampler name to record.

    Returns
    -------
    SamplerResult
        The point estimate.
    """
    posterior = remove_jacobian(target.posterior)

    def compute_value_and_gradient(z: np.ndarray) -> tuple[Any, Any]:
        evaluation = posterior.check(posterior.evaluate(z[None]))
        return evaluation.log_density[0], evaluation.gradient[0]

    return build_point_result(
        name, target, maximise_lbfgs(compute_value_and_gradient, target.mode.position, target.mode.scale)[0]
    )
