"""The unconstrained coordinates of a NumPyro model, with the user's priors in place of some of its own."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from astroinfer.errors import InputError
from astroinfer.model.likelihood import Data, Params
from astroinfer.model.parameters import Parameter
from astroinfer.model.sites.outcome import compute_marginal_log_prior
from astroinfer.model.sites.prior import SitePrior
from astroinfer.model.sites.program import (
    LatentSite,
    SiteProgram,
    Trace,
    compute_site_terms,
    select_scan_step,
)
from astroinfer.model.sites.transforms import SiteTransform
from astroinfer.model.space import Space


class SiteDensity(NamedTuple):
    """The model at one point. `log_prior` is a density of the coordinates, and includes `log_jacobian`."""

    values: Any
    log_prior: Any
    log_jacobian: Any
    log_likelihood: Any


@dataclass(frozen=True)
class _Block:
    """A latent site, the indices of its elements that have the user's priors, and its first coordinate."""

    site: LatentSite
    overridden: tuple[int, ...]
    start: int

    @property
    def is_replaced(self) -> bool:
        return len(self.overridden) == sum(text is not None for text in self.site.prior_texts)

    @property
    def indices(self) -> np.ndarray:
        """The indices of its coordinates among those of the site."""
        count = 0 if self.is_replaced else math.prod(self.site.coordinate_shape)
        return np.setdiff1d(np.arange(count), self.overridden)

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.indices))

    @property
    def is_native(self) -> np.ndarray | None:
        """The mask of the elements that keep the model's prior; None if all do."""
        mask = ~np.isin(np.arange(math.prod(self.site.shape)), self.overridden)
        return mask.reshape(self.site.shape) if self.overridden else None

    def extract_coordinates(self, vector: Any) -> Any:
        """Return the site's part of `vector`, shape (d,), with 0 for an overridden element."""
        shape = self.site.coordinate_shape
        if not self.overridden:
            return vector[self.span].reshape(shape)
        return jnp.zeros(math.prod(shape)).at[self.indices].set(vector[self.span]).reshape(shape)

    def expand_overrides(self, overrides: Params) -> Any:
        """Return an array of the site's shape with the overridden elements; None if there are none."""
        if not self.overridden:
            return None
        values = jnp.zeros(math.prod(self.site.shape))
        return values.at[np.array(self.overridden)].set(overrides[self.site.label]).reshape(self.site.shape)


@dataclass(frozen=True)
class SiteSpace:
    """The layout of a NumPyro model's coordinates, with the interface of `Space`.

    Attributes
    ----------
    program
        The model.
    overrides
        The space of the parameters that have the user's priors. Its coordinates come first.
    blocks
        The latent sites, in the order of their coordinates.
    """

    program: SiteProgram
    overrides: Space
    blocks: tuple[_Block, ...]
    intervals = charts = ()

    @classmethod
    def of(cls, program: SiteProgram, parameters: Sequence[Parameter]) -> SiteSpace:
        """Build the space of `program` under its resolved `parameters`."""
        overridden = {p.name: p for p in parameters if not isinstance(p.prior, SitePrior | None)}
        overrides = Space.of(list(overridden.values()))
        blocks, start = [], len(overrides.families)
        for site in program.latent:
            indices = tuple(i for i, name in enumerate(site.element_names) if name in overridden)
            blocks.append(block := _Block(site, indices, start))
            start = block.span.stop
            if indices:
                _check_override(program, block, [overridden[site.element_names[i]] for i in indices])
        return cls(program, overrides, tuple(blocks))

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The name of every element of the latent and the deterministic sites."""
        return tuple(name for site in self.program.reported for name in site.element_names)

    @property
    def flat_names(self) -> list[str]:
        return list(self.names)

    @cached_property
    def coordinates(self) -> tuple[str, ...]:
        """The name of the parameter that corresponds most closely to each coordinate."""
        names = list(self.overrides.coordinates)
        for block in self.blocks:
            pairs = zip(block.site.element_names, block.site.prior_texts, strict=True)
            free_names = [name for name, text in pairs if text]
            names += [free_names[index] for index in block.indices]
        return tuple(names)

    @property
    def angles(self) -> np.ndarray:
        return np.zeros(len(self.coordinates), bool)

    def collect_site_attribute(self, name: str, default: Any) -> np.ndarray:
        """Return the attribute `name` of each coordinate's `LatentSite`; `default` for the user's priors."""
        values = [default] * len(self.overrides.families)
        for block in self.blocks:
            values += [getattr(block.site, name)] * len(block.indices)
        return np.array(values)

    def flatten(self, params: Params) -> Any:
        """Concatenate `params` into one vector, in the order of `names`."""
        return jnp.concatenate([jnp.ravel(params[site.label]) for site in self.program.reported])

    def unflatten(self, values: Any) -> dict[str, Any]:
        """Split `values`, shape (names,), into scalars and flat vectors by label."""
        params, start = {}, 0
        for site in self.program.reported:
            elements = values[start : (start := start + math.prod(site.shape))]
            params[site.label] = elements if site.shape else elements[0]
        return params

    def forward(self, z: Any, numbers: Mapping[str, Any], data: Data) -> tuple[dict[str, Any], Any]:
        """Map the coordinates `z` to the parameters, and to terms that sum to the log prior density."""
        density = self.evaluate_sites(z, numbers, data)
        return self.unflatten(density.values), jnp.full(len(z), density.log_prior / len(z))

    def evaluate_sites(self, z: Any, numbers: Mapping[str, Any], data: Data) -> SiteDensity:
        """Run the model at the coordinates `z`, shape (d,)."""
        program, blocks = self.program, {block.site.name: block for block in self.blocks}
        overrides, override_terms = self.overrides.forward(z[: len(self.overrides.families)], numbers, data)
        inputs = {
            name: (
                None if block.is_replaced else block.extract_coordinates(z),
                block.extract_coordinates(numbers["centring"]) if block.site.is_adaptive else None,
                block.is_native,
                block.expand_overrides(overrides),
            )
            for name, block in blocks.items()
        }

        def compute_value(site: Mapping[str, Any]) -> Any:
            if site["type"] != "sample" or site["name"] not in blocks:
                return None
            coordinates, centring, is_native, override = select_scan_step(site, inputs[site["name"]])
            if coordinates is None:
                return override
            transform = SiteTransform(site["fn"], blocks[site["name"]].site.is_standardised)
            value = transform.bijection(transform.compute_unconstrained(coordinates, centring))
            return value if override is None else jnp.where(is_native, value, override)

        if program.discrete:
            log_joint, trace = program.enumerate_sites(compute_value, data)
            log_prior = compute_marginal_log_prior(program, compute_value, data, trace)
            log_likelihood = log_joint - log_prior
            log_prior -= sum(_sum_terms(trace, block, False) for block in self.blocks if block.overridden)
        else:
            trace = program.trace_sites(compute_value, data)
            log_prior = sum(_sum_terms(trace, block, True) for block in self.blocks)
            log_likelihood = sum(jnp.sum(compute_site_terms(trace[site.name])) for site in program.observed)
        log_jacobian = sum(
            SiteTransform(trace[name]["fn"], block.site.is_standardised).compute_log_jacobians(
                *inputs[name][:3]
            )
            for name, block in blocks.items()
            if not block.is_replaced
        )
        return SiteDensity(
            self.collect_values(trace),
            log_prior + log_jacobian + override_terms.sum(),
            log_jacobian,
            log_likelihood,
        )

    def collect_values(self, trace: Trace) -> Any:
        """Concatenate the reported sites of `trace`, in the order of `names`."""
        return jnp.concatenate(
            [jnp.ravel(trace[site.name]["value"]).astype(float) for site in self.program.reported]
        )

    def standardise_values(self, values: Any, data: Data, key: Any) -> Any:
        """Return u, m and ln s of `SiteTransform`, shape (3, the sites' coordinates), at `values`."""
        substitute = self.program.substitute_params(self.unflatten(values))
        trace = self.program.trace_sites(substitute, data, key if self.program.discrete else None)
        columns = [jnp.zeros((3, 0))]
        for block in (block for block in self.blocks if not block.is_replaced):
            site = trace[block.site.name]
            arrays = SiteTransform(site["fn"], block.site.is_standardised).standardise_value(site["value"])
            columns.append(jnp.stack(arrays).reshape(3, -1)[:, block.indices])
        return jnp.concatenate(columns, axis=1)

    def sample_values(self, z: Any, numbers: Mapping[str, Any], data: Data, key: Any) -> Any:
        """Draw the values of `names` from the prior, given the coordinates `z` of the user's priors."""
        overrides = self.overrides.forward(z, numbers, data)[0]
        blocks = {block.site.name: block for block in self.blocks if block.overridden}
        inputs = {
            name: (block.is_native, block.expand_overrides(overrides)) for name, block in blocks.items()
        }

        def apply_override(site: Mapping[str, Any]) -> Any:
            if site["type"] != "sample" or site["name"] not in blocks:
                return None
            is_native, override = select_scan_step(site, inputs[site["name"]])
            if blocks[site["name"]].is_replaced:
                return override
            return jnp.where(is_native, site["fn"](**site["kwargs"]), override)

        return self.collect_values(self.program.trace_sites(apply_override, data, key))


def _sum_terms(trace: Trace, block: _Block, is_native: bool) -> Any:
    """Sum the model's log prior over the site's native elements, or else over its overridden ones."""
    if block.is_replaced and is_native:
        return 0.0
    terms = compute_site_terms(trace[block.site.name])
    if block.is_replaced or block.is_native is None or not block.site.is_proper:
        return jnp.sum(terms)
    return jnp.where(block.is_native == is_native, terms, 0.0).sum()


def _check_override(program: SiteProgram, block: _Block, parameters: Sequence[Parameter]) -> None:
    site = block.site
    if not site.is_standardised:
        raise InputError(f"The prior of {site.label} depends on a discrete site. Change it in the model.")
    if site.is_elementwise:
        return
    has_constraint = site.coordinate_shape != site.shape
    if (
        not block.is_replaced
        or None in site.prior_texts
        or (has_constraint and any(p.free for p in parameters))
    ):
        raise InputError(
            f"The elements of {site.label} have a joint prior, which cannot be replaced by these separate "
            "priors. Change it in the model."
        )
