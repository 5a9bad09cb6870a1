"""The constraint that orbits do not cross, and the Hill and AMD stability of a fitted system."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from typing import Any

import jax.numpy as jnp
import numpy as np

from astroinfer.sdk import Data, Density, Draws, InputError, Parameter, Params, Prior
from astroinfer_rv.model.derived import GM_EARTH, GM_SUN

_PRIOR_DRAW_COUNT, _QUANTILE_COUNT = 50_000, 256


@dataclass(frozen=True)
class NonCrossingConstraint:
    """The core's joint constraint: no prior weight where two orbits' radial ranges overlap.

    Attributes
    ----------
    planet_count
        Number of planets.
    """

    planet_count: int
    owns = gives = angles = ()

    def forward(
        self, z: Any, values: Params, priors: Mapping[str, Density], data: Data
    ) -> tuple[Params, Any]:
        period, k, ecc = (
            jnp.stack([values[f"{name}[{i}]"] for i in range(self.planet_count)])
            for name in ("period", "k", "ecc")
        )
        is_forbidden = find_crossing_orbits(period, ecc, k != 0) & (data["forbids_crossing"] > 0)
        return {}, jnp.where(is_forbidden, -jnp.inf, -data["log_allowed_fraction"])

    def inverse(self, values: Params, priors: Mapping[str, Density], data: Data) -> list[Any]:
        return []


def find_crossing_orbits(period: Any, ecc: Any, is_present: Any = None) -> Any:
    """Test whether one orbit's apastron lies beyond the periastron of a wider one, in NumPy or JAX.

    Parameters
    ----------
    period, ecc
        Shape (planets, ...). The planets' masses are neglected.
    is_present
        Mask of the planets to consider, of the same shape; by default all.

    Returns
    -------
    array
        Booleans, shape (...).
    """
    # The cubes of the distances, since a³ is proportional to P².
    inner, outer = period**2 * (1 - ecc) ** 3, period**2 * (1 + ecc) ** 3
    is_crossing = period[0] < 0
    for i, j in combinations(range(len(period)), 2):
        overlaps = (inner[i] <= outer[j]) & (inner[j] <= outer[i])
        is_crossing |= overlaps if is_present is None else overlaps & is_present[i] & is_present[j]
    return is_crossing


def compute_log_allowed_fraction(parameters: Sequence[Parameter]) -> float:
    """Estimate the log of the prior probability that no orbits cross, to about 0.01.

    Parameters
    ----------
    parameters
        The parameters, with resolved priors.

    Returns
    -------
    float
        Subtracting it from the log prior normalises the constrained prior.
    """
    periods, eccentricities = (
        [p.prior for p in parameters if p.name.startswith(prefix)] for prefix in ("period[", "ecc[")
    )
    return _estimate_log_allowed_fraction(tuple(zip(periods, eccentricities, strict=True)))


def assess_stability(draws: Draws, planet_count: int, stellar_mass: float) -> list[dict[str, Any]]:
    """Compute the probability that each pair of neighbours is Hill stable and AMD stable.

    The orbits are taken to be coplanar and edge-on. The criteria are those of Petit, Laskar & Boué (2018),
    with the pair's angular momentum deficit, and of Laskar & Petit (2017), with the whole system's.

    Parameters
    ----------
    draws
        Draws of ``a``, ``ecc`` and ``msini`` by full name, shape (draws,).
    planet_count
        Number of planets.
    stellar_mass
        In solar masses.

    Returns
    -------
    list[dict[str, Any]]
        From the innermost pair: ``planets``, the two indices, and the probabilities ``hill`` and ``amd``.
    """
    axis, ecc, mass = (
        np.abs([draws[f"{name}[{i}]"] for i in range(planet_count)]) for name in ("a", "ecc", "msini")
    )
    mass = mass * GM_EARTH / GM_SUN / stellar_mass
    momentum = mass * np.sqrt(axis)
    deficit, order, pairs = momentum * (1 - np.sqrt(1 - ecc**2)), np.argsort(np.median(axis, axis=1)), []
    for i, j in zip(order[:-1].tolist(), order[1:].tolist(), strict=True):
        alpha, gamma, epsilon = np.minimum(axis[i] / axis[j], 1), mass[i] / mass[j], mass[i] + mass[j]
        hill_term = 1 + 3 ** (4 / 3) * epsilon ** (2 / 3) * gamma / (1 + gamma) ** 2
        hill_limit = (
            gamma * np.sqrt(alpha) + 1 - (1 + gamma) ** 1.5 * np.sqrt(alpha / (gamma + alpha) * hill_term)
        )
        # The least deficit at which the orbits touch, over the inner eccentricity.
        inner = np.linspace(0, 1, 200)[:, None] * np.minimum(1, 1 / alpha - 1)
        outer = 1 - alpha * (1 + inner)
        touching = gamma * np.sqrt(alpha) * (1 - np.sqrt(1 - inner**2)) + 1 - np.sqrt(1 - outer**2)
        pairs.append(
            {
                "planets": [i, j],
                "hill": float(np.mean((deficit[i] + deficit[j]) / momentum[j] < hill_limit)),
                "amd": float(np.mean(deficit.sum(axis=0) / momentum[j] < touching.min(axis=0))),
            }
        )
    return pairs


@lru_cache(maxsize=64)
def _estimate_log_allowed_fraction(priors: tuple[tuple[Prior | float, Prior | float], ...]) -> float:
    """Add the planets one at a time, and replace the systems that cross by copies of the others."""
    rng, levels = np.random.default_rng(0), (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT

    def sample_element(prior: Prior | float) -> np.ndarray:
        quantiles = prior.quantile(levels) if isinstance(prior, Prior) else np.full(len(levels), prior)
        return np.interp(rng.uniform(size=_PRIOR_DRAW_COUNT), levels, quantiles)

    systems, log_fraction = np.zeros((2, 0, _PRIOR_DRAW_COUNT)), 0.0
    for planet_priors in priors:
        systems = np.concatenate([systems, [[sample_element(prior)] for prior in planet_priors]], axis=1)
        allowed = np.flatnonzero(~find_crossing_orbits(*systems))
        if not len(allowed):
            raise InputError("The priors allow only crossing orbits. Change them, or set stability=false.")
        log_fraction += np.log(len(allowed) / _PRIOR_DRAW_COUNT)
        systems = systems[..., np.resize(allowed, _PRIOR_DRAW_COUNT)]
    return float(log_fraction)
