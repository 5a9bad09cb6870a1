"""The forward model of a single or binary star, which the fit, the simulator and the planner share.

The functions take NumPy or JAX arrays. Points are on the last axis, and channels on the first.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from astroinfer.sdk import Parameter, Problem, resolve
from astroinfer_isochrone.model import binaries, grid_files, sightlines
from astroinfer_isochrone.model.bands import BANDS, COLOURS, R_V
from astroinfer_isochrone.model.columns import list_channels
from astroinfer_isochrone.model.gaia import correct_parallax
from astroinfer_isochrone.model.grid import AUXILIARY_COLUMNS, Grid, apply_extinction, to_fractional_index
from astroinfer_isochrone.model.interpolation import get_namespace, interpolate_bins, interpolate_table
from astroinfer_isochrone.model.noise import TEFF_FLOOR_FACTOR, compute_error_floors
from astroinfer_isochrone.model.observables import TEFF_SLOPES, read_measurement
from astroinfer_isochrone.model.phases import MAIN_SEQUENCE_END
from astroinfer_isochrone.model.priors import StarPriors, build_star_priors, declare_parameters

Arrays = Mapping[str, Any]
_COMPANION_NODE_COUNT, _MIN_COMPANION_MASS = 128, 0.01
_SUBSTELLAR_SLOPE = 6.0  # mag per unit of ln mass, by which a companion below the grid's masses fades


@dataclass(frozen=True, eq=False)
class StarModel:
    """What the stars of one table share.

    Attributes
    ----------
    channels
        The observables other than the parallax: bands first, then colours, then the others.
    floor, has_binaries, use_dust_map
        From the options ``floor``, ``binaries`` and ``dust``.
    """

    grid: Grid
    priors: StarPriors
    channels: tuple[str, ...]
    floor: float
    has_binaries: bool
    use_dust_map: bool

    @cached_property
    def tables(self) -> dict[str, np.ndarray]:
        """The arrays that the functions of this module take, in single precision."""
        grid, priors, floors = self.grid, self.priors, compute_error_floors(self.channels, self.floor)
        tables = floors._asdict() | {
            "nodes": grid.build_table(self.channels),
            "is_colour": [name in COLOURS for name in self.channels],
            "teff_floor": TEFF_FLOOR_FACTOR * self.floor,
            "mass_prior": priors.mass.log_density,
            "mass_limits": priors.mass.limits,
            "modulus_limits": priors.modulus_limits,
            "ebv_limits": priors.ebv_limits,
            "living_fractions": priors.living_fractions,
        }
        for name, nodes, prior in (("feh", grid.feh, priors.feh), ("log_age", grid.log_age, priors.age)):
            tables[f"{name}_prior"] = [to_fractional_index(nodes, prior.centres), *np.exp(prior.log_density)]
            tables[f"{name}_limits"] = prior.limits
        if priors.ebv:
            tables["ebv_prior"] = priors.ebv.log_density
        photometry = [name for name in self.channels if name in BANDS or name in COLOURS]
        if self.has_binaries and photometry:
            tables["companions"] = _tabulate_companions(grid, photometry)
        return {name: np.asarray(values, np.float32) for name, values in tables.items()}

    def pack_stars(self, columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return each star's measurements and priors, in single precision, with stars on the first axis.

        ``value``, ``variance`` and ``is_observed`` have one column for each channel, and the variance
        includes the floor. A missing ``parallax`` has a ``parallax_weight`` of zero. ``binary_odds``
        multiplies the prior odds of a companion, and ``sightline`` is from `sightlines.tabulate_sightlines`.
        """
        count, tables = len(next(iter(columns.values()))), self.tables
        measurements = np.reshape([read_measurement(columns, name) for name in self.channels], (-1, 2, count))
        value, error = measurements.transpose(1, 2, 0)
        is_observed, (parallax, parallax_error) = np.isfinite(value), correct_parallax(columns)
        has_distance_data = (is_observed @ tables["is_magnitude"] > 0) | np.isfinite(parallax)
        stars = {
            "value": np.where(is_observed, value, 0),
            "variance": np.where(is_observed, np.clip(error**2, 1e-8, 1e12) + tables["base_variance"], 1),
            "is_observed": is_observed,
            "parallax": np.nan_to_num(parallax),
            # The smallest error is set by the resolution of single precision.
            "parallax_weight": np.nan_to_num(np.maximum(parallax_error, 1e-4 * np.abs(parallax)) ** -2),
            "binary_odds": binaries.compute_ruwe_odds(columns) * self.has_binaries,
            "sightline": sightlines.tabulate_sightlines(
                columns, self.priors, has_distance_data, self.use_dust_map
            ),
        }
        return {name: np.ascontiguousarray(values, np.float32) for name, values in stars.items()}


_get_cached_model = lru_cache(maxsize=2)(StarModel)


def get_star_model(
    problem: Problem, parameters: Sequence[Parameter] = (), channels: Sequence[str] | None = None
) -> StarModel:
    """Return the model of `problem`. It is cached, so that the chunks of a survey share its tables.

    Parameters
    ----------
    problem
        The data, options and prior overrides.
    parameters
        The resolved priors; by default those of `problem`.
    channels
        By default those of the data.
    """
    options, grid = problem.options, grid_files.load_grid(problem.options["grid"])
    return _get_cached_model(
        grid,
        build_star_priors(parameters or resolve(declare_parameters(problem, grid), problem.priors), grid),
        list_channels(problem.data.columns) if channels is None else tuple(channels),
        options["floor"],
        options["binaries"],
        options["dust"] != "none",
    )


def interpolate_stars(tables: Arrays, feh: Any, log_age: Any, phase: Any) -> dict[str, Any]:
    """Interpolate the grid at an initial metallicity, log10 of the age in years, and a phase index.

    Returns
    -------
    dict
        The `AUXILIARY_COLUMNS` and the grid ``indices``; ``coefficients`` as in `Grid.get_channel`, shape
        (4, channels, points); and each population's prior ``density`` in metallicity and log age.
    """
    feh_rows = interpolate_bins(tables["feh_prior"], feh, tables["feh_limits"])
    age_rows = interpolate_bins(tables["log_age_prior"], log_age, tables["log_age_limits"])
    rows, count = (
        interpolate_table(tables["nodes"], (feh_rows[0], age_rows[0], phase)),
        len(AUXILIARY_COLUMNS),
    )
    return dict(zip(AUXILIARY_COLUMNS, rows[-count:], strict=True)) | {
        "indices": (feh_rows[0], age_rows[0]),
        "coefficients": rows[:-count].reshape(4, len(tables["is_magnitude"]), len(phase)),
        "density": feh_rows[1:] * age_rows[1:],
    }


def compute_channels(tables: Arrays, stars: Arrays, mass_ratio: Any, teff_deviate: Any, ebv: Any) -> Any:
    """Compute the observables of stars at 10 pc.

    Parameters
    ----------
    tables, stars
        `StarModel.tables`, and the result of `interpolate_stars`.
    mass_ratio
        Of the companion, which has the same age and metallicity; 0 for a single star.
    teff_deviate
        The error of the model's temperature, in standard deviations.
    ebv
        E(B-V) in mag.

    Returns
    -------
    array
        Shape (channels, points).
    """
    xp, (value, k1, k2, teff_slope) = get_namespace(stars["mass"]), stars["coefficients"]
    shifted = value + teff_slope * (teff_deviate * tables["teff_floor"] * stars["teff_scale"])
    channels = apply_extinction(shifted, k1, k2, R_V * ebv)
    if "companions" not in tables:
        return channels
    log_mass = xp.log(xp.maximum(mass_ratio * stars["mass"] / _MIN_COMPANION_MASS, 1))
    index = (log_mass / xp.log(stars["turn_off_mass"] / _MIN_COMPANION_MASS)) ** 2 * (
        _COMPANION_NODE_COUNT - 1
    )
    rows = interpolate_table(tables["companions"], (*stars["indices"], index))
    count, flux_ratio = len(rows) // 3, xp.exp(math.log(10) * (rows[-1] - stars["log_l"])) * (mass_ratio > 0)
    secondary = apply_extinction(*rows[:-1].reshape(3, count, -1), R_V * ebv)
    masks = tables["is_magnitude"][:count], tables["is_colour"][:count]
    return xp.concatenate(
        [binaries.combine_binary(channels[:count], secondary, flux_ratio, *masks), channels[count:]]
    )


def compute_surface(tables: Arrays, stars: Arrays, teff_deviate: Any) -> dict[str, Any]:
    """Return the primary's ``log_teff``, ``logg`` and ``log_l``, with the model's temperature error."""
    shift = teff_deviate * tables["teff_floor"] * stars["teff_scale"]
    logg = stars["logg"] + TEFF_SLOPES["logg"] * shift
    return {"log_teff": stars["log_teff"] + shift, "logg": logg, "log_l": stars["log_l"]}


def compute_cool_variance(tables: Arrays, stars: Arrays) -> Any:
    """Return the model variance beyond that of a star like the Sun; shape (channels, points)."""
    return tables["cool_variance"][:, None] * (stars["error_scale"] ** 2 - 1)


def _tabulate_companions(grid: Grid, channels: Sequence[str]) -> np.ndarray:
    """Tabulate `channels`, their k1 and k2, and log L against mass, up to the end of the main sequence."""
    log_mass = np.log(grid.columns["mass"][..., : MAIN_SEQUENCE_END + 1] / _MIN_COMPANION_MASS)
    nodes = log_mass[..., -1:] * np.sqrt(np.linspace(0, 1, _COMPANION_NODE_COUNT))
    phase = np.array([to_fractional_index(log_mass[i], nodes[i]) for i in np.ndindex(grid.shape[:2])])
    lower, fraction = np.divmod(phase.reshape(nodes.shape), 1)
    coefficients = [grid.get_channel(name)[i] for i in range(3) for name in channels]
    table = np.stack(
        [
            sum(
                np.take_along_axis(values, lower.astype(int) + i, 2) * w
                for i, w in enumerate((1 - fraction, fraction))
            )
            for values in (*coefficients, grid.columns["log_l"])
        ],
        axis=-1,
    )
    fading = _SUBSTELLAR_SLOPE * np.maximum(log_mass[..., :1] - nodes, 0)
    table[..., [i for i, name in enumerate(channels) if name in BANDS]] += fading[..., None]
    table[..., -1] -= 0.4 * fading
    return table
