"""Importance reweighting of each object's stored draws to a population (Hogg, Myers & Bovy 2010).

An object's likelihood is the mean over its draws of p(x | θ) / interim prior, up to a constant.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from astroinfer.errors import InputError
from astroinfer.model.hierarchical.latent_conditional import LatentConditional
from astroinfer.model.hierarchical.marginal_likelihood import MarginalLikelihood
from astroinfer.model.likelihood import Data, Likelihood, Params

INTERIM_PRIOR_COLUMN = "interim_log_prior"
"""The column, shape (objects, draws), that marks data as stored draws. ``NAME_draws`` holds those."""


@dataclass(frozen=True)
class InterimPriorLikelihood(MarginalLikelihood):
    """A hierarchical likelihood whose measurement level is each object's stored posterior draws."""

    def width(self, data: Data) -> int:
        return data[INTERIM_PRIOR_COLUMN].shape[-1]

    def log_weights(self, params: Params, row: Data) -> Any:
        """Compute ln (p(x | θ) S(x) / interim prior) at each draw of the object `row`; shape (draws,)."""
        latent = LatentConditional(self.levels, params, row)
        draws = jnp.stack([row[f"{name}_draws"] for name in self.levels.true], axis=-1)
        return (
            jax.vmap(
                lambda x: latent.compute_log_value_density(x) + latent.compute_log_selection_probability(x)
            )(draws)
            - row[INTERIM_PRIOR_COLUMN]
        )

    def compute_log_marginal(self, params: Params, row: Data) -> Any:
        return jax.nn.logsumexp(self.log_weights(params, row)) - jnp.log(len(row[INTERIM_PRIOR_COLUMN]))

    def sample_object(self, params: Params, row: Data, key: Any) -> tuple[Any, Any]:
        raise InputError(
            "A population fitted to runs has no measurements to simulate. Check each run instead."
        )


def build_interim_prior_likelihood(likelihood: Likelihood) -> Likelihood:
    """Return a copy of the hierarchical `likelihood` that uses the stored draws in its rows as
    measurements.
    """
    levels = replace(likelihood.levels, measurement=None, marginal=None, conditional=None, classes=None)
    if levels.selection and levels.selection.kind == "measured":
        raise InputError(
            "Runs do not say how their data were selected. Give the selection against the true values, "
            "as detection()."
        )
    return replace(likelihood, outcome=InterimPriorLikelihood(levels, tuple(likelihood.rows)))
