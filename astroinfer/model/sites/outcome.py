"""The observed sites of a NumPyro model, as one distribution over a likelihood's rows.

A row is one term: an independent element of an observed site, with its value flattened and padded with NaN.
If the only observed site is a multivariate normal, each of its elements is a row.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from astroinfer.errors import ModelError
from astroinfer.model.correlated import Correlated
from astroinfer.model.hierarchical.censoring import get_limit_side
from astroinfer.model.likelihood import Data, Params
from astroinfer.model.sites.program import ObservedSite, SiteProgram, Trace, compute_site_terms
from astroinfer.model.sites.transforms import remove_independence, unwrap_distribution
from astroinfer.model.whole_data import TERM_INDEX


class SiteDraws(NamedTuple):
    """A simulated site. Each array has its shape.

    Attributes
    ----------
    values
        A list of the draws alone, or of the distribution's deferred arguments.
    mask, sides
        Whether each element counts; and −1 or 1 where it is an upper or a lower limit, or else 0.
    scales
        The scale of a symmetric distribution; otherwise NaN.
    """

    values: list[Any]
    mask: Any
    sides: Any
    scales: Any


@dataclass(frozen=True)
class SiteOutcome:
    """The `Likelihood.outcome` of a NumPyro model."""

    program: SiteProgram

    @property
    def is_correlated(self) -> bool:
        """Whether the rows are the elements of one multivariate normal."""
        sites = self.program.observed
        return len(sites) == 1 and sites[0].is_multivariate_normal and not self.program.discrete

    @property
    def is_single_term(self) -> bool:
        """Whether the sum over the discrete sites couples the data, which then form one row."""
        return bool(self.program.discrete) and not self.program.has_row_classes

    def __call__(self, params: Params, data: Data) -> Any:
        if not self.is_correlated:
            return SiteDistribution(self, params, data)
        trace = self.program.trace_sites(self.program.substitute_params(params), data)
        normal, indices = trace[self.program.observed[0].name]["fn"], data[TERM_INDEX]
        return Correlated(normal.mean[indices], normal.covariance_matrix[indices][:, indices])

    def stack_values(self, values: Mapping[str, Any], xp: Any = jnp) -> Any:
        """Arrange `values`, by site name, as rows. A site that is absent from `values` has NaN."""
        sites = self.program.observed
        if self.is_single_term:
            return xp.full(1, np.nan)
        if self.is_correlated:
            return values[sites[0].name]
        width, blocks = max(math.prod(site.event_shape) for site in sites), []
        for site in sites:
            block = xp.broadcast_to(values.get(site.name, np.nan), site.shape).reshape(site.term_count, -1)
            padding = xp.full((site.term_count, width - block.shape[1]), np.nan)
            blocks.append(xp.concatenate([block.astype(float), padding], axis=1))
        return xp.concatenate(blocks)[:, 0] if width == 1 else xp.concatenate(blocks)

    def collect_values(self, params: Params, data: Data) -> dict[str, Any]:
        """Return the value of each site that holds data, by name. They do not depend on `params`."""
        trace = self.program.trace_sites(self.program.substitute_params(params), data, jax.random.key(0))
        return {
            site.name: jnp.asarray(trace[site.name]["value"])
            for site in self.program.observed
            if site.is_data
        }

    def simulate_sites(
        self, params: Params, data: Data, key: Any, deferred: Mapping[str, Sequence[str]] | None = None
    ) -> dict[str, SiteDraws]:
        """Draw the discrete sites from their priors, and then each observed site given the actual data.

        `deferred` names, by family, the arguments to return in place of draws, which the caller then makes.
        """
        for site in (site for site in self.program.observed if not site.is_data):
            raise ModelError(
                f"The site '{site.name}' adds a term to the log density but has no data to draw. To simulate "
                "or check the model, write it as numpyro.sample(NAME, DISTRIBUTION, obs=COLUMN)."
            )
        keys = jax.random.split(key, 1 + len(self.program.observed))
        substitute = self.program.substitute_params(params)
        trace = self.program.trace_sites(substitute, data, keys[0] if self.program.discrete else None)
        return {
            site.name: _simulate_site(
                site, trace[site.name]["fn"], site_key, (deferred or {}).get(site.family)
            )
            for site, site_key in zip(self.program.observed, keys[1:], strict=True)
        }


@dataclass(frozen=True)
class SiteDistribution:
    """The distribution of the rows that `data` selects, given `params`."""

    outcome: SiteOutcome
    params: Params
    data: Data

    def log_prob(self, value: Any) -> Any:
        """Compute the log-likelihood of each row of `value`; shape (rows,)."""
        program, indices = self.outcome.program, self.data[TERM_INDEX]
        substitute = program.substitute_params(self.params)
        if not program.discrete:
            trace = program.trace_sites(substitute, self.data)
        else:
            log_joint, trace = program.enumerate_sites(substitute, self.data)
            if self.outcome.is_single_term:
                return (log_joint - compute_marginal_log_prior(program, substitute, self.data, trace))[None]
        own_values = {site.name: trace[site.name]["value"] for site in program.observed if site.is_data}
        rows = self.outcome.stack_values(own_values).at[indices].set(value)
        rows, terms, start = rows.reshape(len(rows), -1), [], 0
        for site in program.observed:
            block = rows[start : (start := start + site.term_count), : math.prod(site.event_shape)]
            site_value = block.reshape(site.shape).astype(jnp.result_type(trace[site.name]["value"]))
            terms.append(compute_site_terms(trace[site.name], site_value if site.is_data else None))
        if not program.discrete:
            return jnp.concatenate([jnp.ravel(site_terms) for site_terms in terms])[indices]
        joint_terms = terms[0] + sum(compute_site_terms(trace[name]) for name in program.discrete)
        return jax.nn.logsumexp(joint_terms.reshape(-1, len(rows)), axis=0)[indices]

    def sample(self, key: Any) -> Any:
        """Draw each row's value; NaN for one that is masked or censored."""
        if self.outcome.is_single_term:
            raise ModelError(
                "The sum over the discrete sites couples the data, so they cannot be checked one at a time. "
                "The summary has the model check."
            )
        results = self.outcome.simulate_sites(self.params, self.data, key)
        values = {
            name: jnp.where(x.mask & (x.sides == 0), x.values[0], jnp.nan) for name, x in results.items()
        }
        return self.outcome.stack_values(values)[self.data[TERM_INDEX]]


def compute_marginal_log_prior(program: SiteProgram, substitute: Any, data: Data, trace: Trace) -> Any:
    """Compute the log prior density of the continuous sites in `trace`, summed over any discrete parents."""
    if program.has_discrete_parents:
        return program.enumerate_sites(substitute, data, hide_observed=True)[0]
    return sum(jnp.sum(compute_site_terms(trace[site.name])) for site in program.latent)


def _simulate_site(
    site: ObservedSite, distribution: Any, key: Any, argument_names: Sequence[str] | None
) -> SiteDraws:
    base, elementwise = unwrap_distribution(distribution), remove_independence(distribution)
    if isinstance(base, dist.IntervalCensoredDistribution):
        raise ModelError(f"The site '{site.name}' holds intervals, which the model does not say how to draw.")
    mask, wrapper = True, elementwise
    while wrapper is not base:
        if isinstance(wrapper, dist.MaskedDistribution):
            mask &= jnp.reshape(wrapper._mask, jnp.shape(wrapper._mask) + (1,) * wrapper.event_dim).astype(
                bool
            )
        wrapper = wrapper.base_dist
    sides = get_limit_side(base) * base.censored if site.is_censored else 0
    scale = base.scale if type(base) in (dist.Normal, dist.StudentT, dist.Laplace, dist.Cauchy) else np.nan
    if argument_names:
        values = [getattr(base.base_dist if site.is_censored else base, name) for name in argument_names]
    else:
        values = [elementwise.expand(site.batch_shape).sample(key)]
    values = [jnp.broadcast_to(array, site.shape).astype(float) for array in values]
    return SiteDraws(values, *(jnp.broadcast_to(array, site.shape) for array in (mask, sides, scale)))
