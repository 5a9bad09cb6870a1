"""The posterior of a NumPyro model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.errors import InputError
from astroinfer.model.likelihood import Likelihood, Params
from astroinfer.model.parameters import Parameter
from astroinfer.model.posterior import Posterior, PosteriorSpec
from astroinfer.model.priors import Density, Prior, parse_prior
from astroinfer.model.sites.centring import compute_coordinates
from astroinfer.model.sites.outcome import SiteOutcome
from astroinfer.model.sites.prior import SitePrior
from astroinfer.model.sites.space import SiteDensity, SiteSpace
from astroinfer.model.whole_data import has_all_terms
from astroinfer.runtime.compilation import pad

_BATCH_SIZE = 256
_MAX_UNCONSTRAINED = 700.0  # stands for a value on the boundary of its support


@dataclass(frozen=True)
class SiteSpec(PosteriorSpec):
    """The static part of a NumPyro model's posterior.

    Attributes
    ----------
    has_jacobian
        Whether the prior is a density of the coordinates, and not of the named parameters.
    """

    space: Any
    has_jacobian: bool = True

    def compute_density_terms(self, z: Any, arguments: Mapping[str, Any]) -> tuple[Params, Any, Any]:
        """Return the parameters, log prior terms (d,) and weighted log-likelihood at `z`, shape (d,)."""
        data, numbers, space = arguments["data"], arguments["numbers"], self.space
        density = _evaluate_sites(space, z, numbers, data)
        params, log_prior, log_likelihood = (
            space.unflatten(density.values),
            density.log_prior,
            density.log_likelihood,
        )
        if not has_all_terms(data):
            terms = self.compute_log_likelihood_terms(params, data)
            log_likelihood = jnp.where(data["weight"] > 0, terms, 0.0) @ data["weight"]
        if not self.has_jacobian:
            families = space.overrides.families
            log_prior -= (
                density.log_jacobian + space.overrides.forward(z[: len(families)], numbers, data)[1].sum()
            )
            for i, (name, family) in enumerate(families):
                prior = Density(family, numbers["priors"][: 5 + len(family.keywords), i])
                log_prior += prior.inside(density.values[space.names.index(name)])
        return params, jnp.zeros(len(z)).at[0].set(log_prior), log_likelihood

    def log_density(self, z: Any, arguments: Mapping[str, Any]) -> Any:
        """Compute the unnormalised log posterior density at `z`, shape (d,)."""
        _, prior_terms, log_likelihood = self.compute_density_terms(z, arguments)
        return prior_terms[0] + log_likelihood


@partial(jax.jit, static_argnums=0)  # so that every program shares one trace of the model and its gradient
def _evaluate_sites(space: SiteSpace, z: Any, numbers: Any, data: Any) -> SiteDensity:
    return space.evaluate_sites(z, numbers, data)


@dataclass(frozen=True)
class SitePosterior(Posterior):
    """A NumPyro model with its data. ``numbers["centring"]`` has the c of `SiteTransform`, shape (d,)."""

    @classmethod
    def build(cls, parameters: Sequence[Parameter], likelihood: Likelihood) -> SitePosterior:
        """Build the posterior of resolved `parameters`, in non-centred coordinates."""
        assert isinstance(likelihood.outcome, SiteOutcome)
        space = SiteSpace.of(likelihood.outcome.program, parameters)
        numbers = space.overrides.numbers(parameters) | {"centring": np.zeros(len(space.coordinates))}
        return cls(
            tuple(parameters), likelihood, SiteSpec(space, likelihood.outcome, likelihood.observed), numbers
        )

    @property
    def space(self) -> Any:
        """The `SiteSpace`."""
        return self.form.space

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return len(self.space.coordinates)

    @property
    def improper_names(self) -> list[str]:
        """The names of the sites that have an improper prior."""
        return [
            block.site.label for block in self.space.blocks if not (block.site.is_proper or block.is_replaced)
        ]

    @property
    def is_centring_adaptive(self) -> np.ndarray:
        """Whether each coordinate's prior has a location or a scale that depends on other sites."""
        return self.space.collect_site_attribute("is_adaptive", False)

    def with_centring(self, centring: np.ndarray) -> SitePosterior:
        """Return a copy with another `centring`, shape (d,), which needs no recompilation."""
        return replace(self, numbers={**self.numbers, "centring": centring})

    def get_separable_prior(self, name: str) -> Prior | None:
        """Return the prior of the free parameter `name`; None unless the joint prior has it as a factor."""
        program = self.space.program
        site = next(site for site in program.latent if name in site.element_names)
        if program.discrete or any(site.name in other.parents for other in program.latent):
            return None
        prior = next(parameter.prior for parameter in self.parameters if parameter.name == name)
        try:
            prior = parse_prior(prior.text) if isinstance(prior, SitePrior) else prior
            return prior.within(-np.inf, np.inf) if isinstance(prior, Prior) else None
        except InputError:
            return None

    def values(self, z: np.ndarray) -> np.ndarray:
        """Map coordinates `z`, shape (..., d), to parameter values in the order of `SiteSpace.names`."""
        return self.evaluate(z.reshape(-1, self.size)).values.reshape(*z.shape[:-1], -1)

    def standardise_values(self, values: np.ndarray) -> np.ndarray:
        """Return u, m and ln s of `SiteTransform`, shape (3, n, d), for `values` of shape (n, names)."""
        overrides = self.space.overrides
        program = self.program(_standardise_batch, np.zeros((_BATCH_SIZE, values.shape[1])))
        batches = [
            program(pad(values[i : i + _BATCH_SIZE], _BATCH_SIZE)) for i in range(0, len(values), _BATCH_SIZE)
        ]
        arrays = np.moveaxis(np.concatenate(batches)[: len(values)], 1, 0)
        arrays = np.nan_to_num(arrays, nan=np.nan, posinf=_MAX_UNCONSTRAINED, neginf=-_MAX_UNCONSTRAINED)
        leading = np.zeros((3, len(values), len(overrides.families)))
        if overrides.families:
            leading[0] = overrides.inverse(self.named(values), self.numbers, {})
        return np.concatenate([leading, arrays], axis=2)

    def coordinates(self, values: Mapping[str, Any]) -> np.ndarray:
        """Map parameter `values`, by full name, to unconstrained coordinates of shape (..., d)."""
        table = np.stack(np.broadcast_arrays(*(values[name] for name in self.space.names)), axis=-1)
        standardised = self.standardise_values(table.reshape(-1, table.shape[-1]).astype(float))
        return compute_coordinates(standardised, self.numbers["centring"]).reshape(*table.shape[:-1], -1)

    def sample_prior_values(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Draw parameter values from the prior; shape (size, names)."""
        self.require_proper_prior("Drawing from the prior")
        overrides, z = self.space.overrides, np.zeros((size, 0))
        if overrides.families:
            draws = {p.name: p.prior.sample(rng, size) for p in self.parameters if isinstance(p.prior, Prior)}
            z = overrides.inverse(draws, self.numbers, {})
        keys = rng.integers(2**32, size=(size, 2), dtype=np.uint32)
        program = self.program(_sample_values, z[0], keys[0])
        return np.array([program(point, key) for point, key in zip(z, keys, strict=True)])

    def sample_prior(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Draw unconstrained coordinates from the prior; shape (size, d)."""
        return self.coordinates(self.named(self.sample_prior_values(rng, size)))

    def draw_starts(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Draw starts for a search, shape (size, d): on the priors' scales, and nearer to their centres."""
        unit_steps = self.space.collect_site_attribute("unit_step", 1.0)
        prior_steps = np.where(self.space.collect_site_attribute("is_proper", True), 1.0, 30 * unit_steps)
        scales = np.array([prior_steps, prior_steps, unit_steps, unit_steps / 8])
        return rng.uniform(-2, 2, (size, self.size)) * scales[np.arange(size) % len(scales)]


def _standardise_batch(spec: SiteSpec, arguments: Mapping[str, Any], values: Any) -> Any:
    return jax.lax.map(
        lambda row: spec.space.standardise_values(row, arguments["data"], jax.random.key(0)), values
    )


def _sample_values(spec: SiteSpec, arguments: Mapping[str, Any], z: Any, key: Any) -> Any:
    key = jax.random.wrap_key_data(key, impl="threefry2x32")
    return spec.space.sample_values(z, arguments["numbers"], arguments["data"], key)
