"""A NumPyro model whose sites are known, and its execution under effect handlers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from astroinfer.model.likelihood import Data, Params
from astroinfer.model.sites.transforms import remove_independence

type Trace = Mapping[str, Any]
type Substitution = Callable[[Mapping[str, Any]], Any]


@dataclass(frozen=True)
class ReportedSite:
    """A site whose elements are reported as parameters.

    Attributes
    ----------
    name, label
        The site's name in the model, and the base name of its parameters.
    shape
        The shape of its value.
    """

    name: str
    label: str
    shape: tuple[int, ...]

    @property
    def element_names(self) -> list[str]:
        """The parameter names, such as ``beta[0]`` or ``matrix[0,1]``, in row-major order."""
        if not self.shape:
            return [self.label]
        return [f"{self.label}[{','.join(map(str, index))}]" for index in np.ndindex(self.shape)]


@dataclass(frozen=True)
class LatentSite(ReportedSite):
    """A continuous latent site.

    Attributes
    ----------
    coordinate_shape
        The shape of its unconstrained value.
    parents
        The names of the latent sites that its prior may depend on.
    prior_texts
        A description of each element's prior; None for an element that the support makes constant.
    unit_step
        The change in a coordinate that changes the unconstrained value by at most 1.
    is_elementwise
        Whether its elements are independent given the parents.
    is_standardised, is_adaptive
        Whether its coordinates use the prior's location and scale, and whether those depend on parents.
    is_proper
        Whether its prior integrates to 1.
    """

    coordinate_shape: tuple[int, ...]
    parents: frozenset[str]
    prior_texts: tuple[str | None, ...]
    unit_step: float
    is_elementwise: bool
    is_standardised: bool
    is_adaptive: bool
    is_proper: bool


@dataclass(frozen=True)
class ObservedSite:
    """An observed site, or a factor.

    Attributes
    ----------
    name
        The site's name.
    batch_shape, event_shape
        The shape of its terms, and of the value that one term describes.
    is_data
        False for a factor, and for a value that depends on latent sites.
    source
        The argument from which its value comes; empty if that is not exactly one.
    is_argument
        Whether its value is that argument, unchanged.
    family
        The class name of its distribution, without any wrapper or censoring.
    is_censored, is_multivariate_normal
        Whether its distribution is censored, or is a single multivariate normal.
    """

    name: str
    batch_shape: tuple[int, ...]
    event_shape: tuple[int, ...]
    is_data: bool
    source: str
    is_argument: bool
    family: str
    is_censored: bool
    is_multivariate_normal: bool

    @property
    def term_count(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch_shape + self.event_shape


@dataclass(frozen=True, eq=False)
class SiteProgram:
    """A NumPyro model and its sites. It is hashed by identity.

    Attributes
    ----------
    call
        Runs the model, on the arguments that it takes from a likelihood's data.
    latent, deterministic, observed
        The sites of each kind.
    discrete
        The names of the discrete latent sites, which are summed over.
    plate_depth
        The number of dimensions that plates use.
    has_row_classes
        Whether every discrete site has one element for each term of the only observed site.
    operation_count
        The estimated cost of the log density.
    source_key
        Text that determines `call`, for the keys of stored traces; empty if there is none.
    """

    call: Callable[[Data], Any]
    latent: tuple[LatentSite, ...]
    deterministic: tuple[ReportedSite, ...]
    observed: tuple[ObservedSite, ...]
    discrete: tuple[str, ...]
    plate_depth: int
    has_row_classes: bool
    operation_count: float
    source_key: str = ""

    @property
    def reported(self) -> tuple[ReportedSite, ...]:
        return (*self.latent, *self.deterministic)

    @cached_property
    def has_discrete_parents(self) -> bool:
        """Whether the prior of a continuous site depends on a discrete one."""
        return any(site.parents.intersection(self.discrete) for site in self.latent)

    def trace_sites(self, substitute: Substitution, data: Data, key: Any = None) -> Trace:
        """Run the model. Latent sites take the values from `substitute`, or else are drawn with `key`."""
        model = handlers.substitute(self.call, substitute_fn=substitute)
        return handlers.trace(model if key is None else handlers.seed(model, key)).get_trace(data)

    def enumerate_sites(
        self, substitute: Substitution, data: Data, hide_observed: bool = False
    ) -> tuple[Any, Trace]:
        """Return the joint log density, summed over the discrete sites, and the enumerated trace."""
        from numpyro.contrib import funsor

        model: Any = handlers.substitute(self.call, substitute_fn=substitute)
        if hide_observed:
            model = handlers.block(model, hide_fn=lambda site: site.get("is_observed", False))
        model = funsor.enum(funsor.config_enumerate(model), first_available_dim=-self.plate_depth - 1)
        return funsor.log_density(model, (data,), {}, {})

    def substitute_params(self, params: Params) -> Substitution:
        """Return the substitution of `params`, whose values are flattened and keyed by label."""
        values = {site.name: jnp.reshape(params[site.label], site.shape) for site in self.latent}
        return lambda site: values.get(site["name"]) if site["type"] == "sample" else None


def compute_site_terms(site: Mapping[str, Any], value: Any = None) -> Any:
    """Compute the log density of each independent element of a traced `site`, by default at its own value."""
    terms = remove_independence(site["fn"]).log_prob(site["value"] if value is None else value)
    if site["scale"] is None:
        return terms
    event_rank = site["fn"].event_dim - remove_independence(site["fn"]).event_dim
    return terms * jnp.reshape(site["scale"], jnp.shape(site["scale"]) + (1,) * event_rank)


def select_scan_step(site: Mapping[str, Any], arrays: Any) -> Any:
    """Return the slices of `arrays`, a tuple, for the current step of a scan; outside a scan, `arrays`."""
    step = site["infer"].get("_scan_current_index")
    if step is None:
        return arrays
    return tuple(None if array is None else jnp.asarray(array)[step] for array in arrays)
