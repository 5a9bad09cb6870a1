"""Default and user-specified priors of a star, tabulated for compiled code."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from astroinfer.sdk import InputError, Parameter, Prior, Problem
from astroinfer_isochrone.model import galaxy
from astroinfer_isochrone.model.grid import Grid, to_fractional_index

UNIVERSE_AGE_GYR = 13.8
MAX_EBV = 4.0
PARAMETER_DESCRIPTIONS = (
    ("feh", "", "initial; that of the disc, thick disc, halo, bulge or Clouds, by position and velocity"),
    ("age", "Gyr", f"likewise, up to {UNIVERSE_AGE_GYR}"),
    ("mass", "Msun", "initial, of the primary; Kroupa's mass function"),
    ("distance", "pc", "the Galaxy and the Magellanic Clouds along (l, b)"),
    ("ebv", "mag", "a dust layer scaled to the all-sky map, with a tail for clouds"),
    ("radius", "Rsun", "derived"),
    ("teff", "K", "derived"),
    ("logg", "", "derived"),
    ("current_mass", "Msun", "derived"),
    ("luminosity", "Lsun", "derived"),
)
UNITS = {name: unit for name, unit, _ in PARAMETER_DESCRIPTIONS}
LABELS = {"feh": "[Fe/H]", "ebv": "E(B−V)", "teff": "Teff", "logg": "log g"}
_COORDINATE_TRANSFORMS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {  # forward, inverse
    "feh": (np.asarray, np.asarray),
    "age": (lambda x: np.log10(x) + 9, lambda x: 10 ** (x - 9)),
    "mass": (np.log, np.exp),
    "distance": (lambda x: 5 * np.log10(x) - 5, lambda x: 10 ** (x / 5 + 1)),
    "ebv": (np.asarray, np.asarray),
}
_BIN_COUNT, _TAIL_PROBABILITY, _FIXED_WIDTH = 2048, 1e-9, 2e-4
_MASS_RANGE = (0.05, 300.0)


@dataclass(frozen=True, eq=False)
class TabulatedDensity:
    """Normalised densities, as their logs at the centres of equal bins from `low` to `high`.

    `log_density` has shape (bins,), or (populations, bins).
    """

    low: float
    high: float
    log_density: np.ndarray

    @classmethod
    def from_masses(cls, low: float, high: float, masses: np.ndarray) -> TabulatedDensity:
        """Normalise the probability `masses` of the bins, which are on the last axis."""
        masses = np.maximum(masses / masses.sum(axis=-1, keepdims=True), 1e-20)
        return cls(low, high, np.log(masses * masses.shape[-1] / (high - low)))

    @property
    def limits(self) -> tuple[float, float]:
        return self.low, self.high

    @property
    def centres(self) -> np.ndarray:
        return _get_bin_centres(self.low, self.high, self.log_density.shape[-1])

    def cdf(self, x: np.ndarray) -> np.ndarray:
        """Return the distribution function at `x`, with a leading axis for any populations."""
        edges, cdfs = self._cdf_table
        return np.array([np.interp(x, edges, cdf) for cdf in cdfs]).reshape(
            self.log_density.shape[:-1] + np.shape(x)
        )

    def quantile(self, probability: Any, population: int = 0) -> np.ndarray:
        """Invert the distribution function of one `population`."""
        edges, cdfs = self._cdf_table
        return np.interp(probability, cdfs[population], edges)

    @cached_property
    def _cdf_table(self) -> tuple[np.ndarray, np.ndarray]:
        totals = np.pad(np.exp(np.atleast_2d(self.log_density)).cumsum(axis=1), ((0, 0), (1, 0)))
        return np.linspace(self.low, self.high, totals.shape[1]), totals / totals[:, -1:]


@dataclass(frozen=True, eq=False)
class StarPriors:
    """The priors common to all stars, in [Fe/H], log age, ln mass, modulus and E(B-V).

    Attributes
    ----------
    feh, age
        One density for each of `galaxy.POPULATIONS`.
    distance, ebv
        None where they follow from each star's own position or columns.
    living_fractions
        Each population's probability that a star of its ages and these masses is on the grid.
    overridden
        The names of the priors that the user gave.
    fixed
        Values that the user fixed. Their densities are very narrow.
    """

    feh: TabulatedDensity
    age: TabulatedDensity
    mass: TabulatedDensity
    distance: TabulatedDensity | None
    ebv: TabulatedDensity | None
    living_fractions: np.ndarray
    overridden: frozenset[str]
    fixed: Mapping[str, float]

    @property
    def modulus_limits(self) -> tuple[float, float]:
        return self.distance.limits if self.distance else (galaxy.MIN_MODULUS, galaxy.MAX_MODULUS)

    @property
    def moduli(self) -> np.ndarray:
        return self.distance.centres if self.distance else galaxy.MODULI

    @property
    def ebv_limits(self) -> tuple[float, float]:
        return self.ebv.limits if self.ebv else (0.0, MAX_EBV)


def declare_parameters(problem: Problem, grid: Grid) -> list[Parameter]:
    """Declare a star's parameters. Default priors are omitted, since they are not NumPyro distributions."""
    # Only a Uniform prior with an explicit negative limit allows ebv < 0, which extinction fits may need.
    allows_negative_ebv = str(problem.priors.get("ebv", "")).lstrip().startswith("Uniform")
    bounds = _get_parameter_ranges(grid) | {"ebv": (-1.0 * allows_negative_ebv, MAX_EBV)}
    return [
        Parameter(
            name,
            problem.priors.get(name) if name in bounds else None,
            unit,
            LABELS.get(name, ""),
            _round_bounds(*bounds.get(name, (-math.inf, math.inf))),
        )
        for name, unit in UNITS.items()
    ]


def build_star_priors(resolved: Sequence[Parameter], grid: Grid) -> StarPriors:
    """Tabulate the `resolved` priors on `grid`. Equal arguments give the same object, a cache key."""
    return _tabulate_priors(
        tuple((parameter.name, parameter.prior) for parameter in resolved if parameter.prior is not None),
        grid,
    )


def to_physical(name: str, values: np.ndarray) -> np.ndarray:
    """Convert `values` of the parameter `name` from its tabulated coordinate to its physical unit."""
    return _COORDINATE_TRANSFORMS[name][1](values)


def kroupa_cdf(mass: Any) -> Any:
    """Return the unnormalised number of stars below `mass` (Msun), for slopes 1.3 and 2.3 (Kroupa 2001)."""
    ratio = mass / 0.5
    slope = 0.3 + (ratio >= 1)
    return (1 - ratio**-slope) / slope


def _get_parameter_ranges(grid: Grid) -> dict[str, tuple[float, float]]:
    return {
        "feh": (grid.feh[0], grid.feh[-1]),
        "age": tuple(10 ** (grid.log_age[[0, -1]] - 9)),
        "mass": _MASS_RANGE,
        "distance": (0.01, 1e7),
    }


def _round_bounds(low: float, high: float) -> tuple[float, float]:
    """Round the bounds, and keep the interval non-empty for a grid of one isochrone."""
    low, high = float(f"{low:.6g}"), float(f"{high:.6g}")
    return (low, high) if high > low else (low - 1e-4, high + 1e-4)


@lru_cache(maxsize=4)
def _tabulate_priors(user_priors: tuple[tuple[str, Prior | float], ...], grid: Grid) -> StarPriors:
    defaults: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "feh": galaxy.compute_feh_density,
        "age": galaxy.compute_log_age_density,
        "mass": lambda x: np.gradient(kroupa_cdf(np.exp(x))),
    }
    ranges, overrides = _get_parameter_ranges(grid), dict(user_priors)
    overrides = {name: low for name, (low, high) in ranges.items() if low == high} | overrides
    ranges["age"] = (ranges["age"][0], min(ranges["age"][1], UNIVERSE_AGE_GYR))
    if "age" not in overrides and ranges["age"][0] >= UNIVERSE_AGE_GYR:
        raise InputError(f"The grid's ages are all above {UNIVERSE_AGE_GYR} Gyr. Give a prior for age.")
    densities: dict[str, Any] = {"distance": None, "ebv": None}
    for name, density in defaults.items():
        if name not in overrides:
            low, high = _COORDINATE_TRANSFORMS[name][0](np.array(ranges[name]))
            densities[name] = TabulatedDensity.from_masses(
                low, high, density(_get_bin_centres(low, high, _BIN_COUNT))
            )
    densities |= {name: _tabulate_prior(name, prior) for name, prior in overrides.items()}
    return StarPriors(
        **densities,
        living_fractions=_compute_living_fractions(grid, *(densities[name] for name in defaults)),
        overridden=frozenset(overrides),
        fixed={name: x for name, x in overrides.items() if not isinstance(x, Prior)},
    )


def _compute_living_fractions(
    grid: Grid, feh: TabulatedDensity, age: TabulatedDensity, mass: TabulatedDensity
) -> np.ndarray:
    edges = np.linspace(*feh.limits, 65), np.linspace(*age.limits, 257)
    centres = [(x[1:] + x[:-1]) / 2 for x in edges]
    indices = (
        to_fractional_index(grid.feh, centres[0])[:, None],
        to_fractional_index(grid.log_age, centres[1]),
    )
    living = np.diff(mass.cdf(np.log(grid.interpolate(grid.columns["mass"][..., [0, -1]], *indices))))[..., 0]
    fractions = (np.diff(feh.cdf(edges[0])) @ living * np.diff(age.cdf(edges[1]))).sum(axis=1)
    if not fractions.max() > 1e-12:
        raise InputError("No living star of the grid has the mass and age that the priors require.")
    return np.maximum(fractions, 1e-6 * fractions.max())


def _tabulate_prior(name: str, prior: Prior | float) -> TabulatedDensity:
    forward, inverse = _COORDINATE_TRANSFORMS[name]
    bin_count = galaxy.MODULUS_BIN_COUNT if name == "distance" else _BIN_COUNT
    if isinstance(prior, Prior):
        low, high = forward(prior.quantile(np.array([_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY])))
        masses = np.diff(prior.cdf(inverse(np.linspace(low, high, bin_count + 1))))
    else:
        (low, high), masses = (
            float(forward(prior)) + np.array([-_FIXED_WIDTH, _FIXED_WIDTH]),
            np.ones(bin_count),
        )
    is_by_population = name in ("feh", "age")
    return TabulatedDensity.from_masses(
        low, high, np.tile(masses, (len(galaxy.POPULATIONS), 1)) if is_by_population else masses
    )


def _get_bin_centres(low: float, high: float, count: int) -> np.ndarray:
    return low + (np.arange(count) + 0.5) * (high - low) / count
