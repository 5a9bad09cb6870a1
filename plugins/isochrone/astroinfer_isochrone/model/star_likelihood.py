"""The posterior density of one star, with NumPy or JAX, and its form for the core's samplers."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from astroinfer.sdk import Data, Likelihood, Parameter, Params, Problem, resolve
from astroinfer_isochrone.model import binaries, sightlines
from astroinfer_isochrone.model.galaxy import HALO_INDEX
from astroinfer_isochrone.model.interpolation import get_namespace, interpolate_bins
from astroinfer_isochrone.model.star_model import (
    Arrays,
    compute_channels,
    compute_cool_variance,
    compute_surface,
    get_star_model,
    interpolate_stars,
)

COORDINATES = ("feh", "log_age", "phase", "distmod", "ebv", "companion_quantile", "teff_deviate")
"""The phase replaces the mass, in which the evolved stages are too narrow to sample."""
DRAW_ROWS = (
    *("log_density", *COORDINATES, "mass_ratio", "bad_band", "chi2", "p_halo", "is_pre_main_sequence"),
    *("mass", "log_teff", "logg", "log_l", "log_prior", "log_prior_distance", "log_prior_ebv"),
)
"""The results of `evaluate_posterior`. The priors are densities in [Fe/H], log age, ln mass and modulus."""
BAD_BAND_PROBABILITY, BAD_BAND_VARIANCE, NO_BAD_BAND = 0.005, 1.0, -1
"""At most one band, each with this probability, has this further variance in mag²."""
_MIN_BANDS = 3  # for one of them to be recognised as bad
_LOG_ROOT_TAU = math.log(2 * math.pi) / 2
_MIN_LOG_DENSITY = -1e10  # finite, because padded rows multiply it by zero
_MAX_TEFF_DEVIATE = 7.0


class ModulusFit(NamedTuple):
    """The likelihood of a star's channels for given models, as a Gaussian in the distance modulus."""

    mean: Any
    precision: Any
    min_chi2: Any
    log_normalisation: Any


def compute_bad_band_prior(tables: Arrays, star: Arrays) -> Any:
    """Return the prior probability that each channel is bad and, last, that none is."""
    is_band = star["is_observed"] * tables["is_magnitude"]
    probabilities = BAD_BAND_PROBABILITY * is_band * (is_band.sum() >= _MIN_BANDS)
    return get_namespace(probabilities).append(probabilities, 1 - probabilities.sum())


def compute_bad_band_variance(channel_count: int, bad_band: Any) -> Any:
    """Return the further variance of each channel, given `bad_band` indices; shape (channels, points)."""
    return (np.arange(channel_count)[:, None] == bad_band) * np.float32(BAD_BAND_VARIANCE)


def compute_parallax_chi2(star: Arrays, modulus: Any) -> Any:
    """Return the chi² of the star's parallax at the distance `modulus`."""
    parallax = 100 * get_namespace(modulus).exp(-0.2 * math.log(10) * modulus)
    return star["parallax_weight"] * (star["parallax"] - parallax) ** 2


def fit_modulus(tables: Arrays, star: Arrays, stars: Arrays, point: Arrays) -> ModulusFit:
    """Compare one star's measurements with models. The error common to its bands is integrated out.

    Parameters
    ----------
    tables, star
        `StarModel.tables`, and one row of `StarModel.pack_stars`.
    stars
        The models, from `interpolate_stars`.
    point
        Their ``mass_ratio``, ``teff_deviate``, ``ebv`` and ``bad_band`` index.
    """
    channels = compute_channels(tables, stars, point["mass_ratio"], point["teff_deviate"], point["ebv"])
    xp, is_observed = get_namespace(channels), star["is_observed"]
    variance = star["variance"][:, None] + compute_cool_variance(tables, stars)
    weights = 1 / (variance + compute_bad_band_variance(len(channels), point["bad_band"]))
    is_band, residuals = is_observed * tables["is_magnitude"], star["value"][:, None] - channels
    total_weight = is_band @ weights + 1e-12
    mean, shrinkage = (
        is_band @ (weights * residuals) / total_weight,
        1 + total_weight * tables["common_variance"],
    )
    chi2 = is_observed @ (weights * (residuals - is_band[:, None] * mean) ** 2)
    log_weights = is_observed @ xp.log(weights) - xp.log(shrinkage)
    return ModulusFit(
        mean, total_weight / shrinkage, chi2, log_weights / 2 - _LOG_ROOT_TAU * is_observed.sum()
    )


def evaluate_posterior(
    tables: Arrays, star: Arrays, stars: Arrays, point: Arrays, fit: ModulusFit
) -> dict[str, Any]:
    """Evaluate the prior times the likelihood, as a density in `COORDINATES` and the bad band.

    The arguments are those of `fit_modulus` with its result, and `point` also has all the `COORDINATES`.

    Returns
    -------
    dict
        The `DRAW_ROWS`, and ``reddening_terms``, the log density of each component of the dust prior.
    """
    xp, modulus = get_namespace(fit.mean), point["distmod"]
    sightline = interpolate_bins(star["sightline"], modulus, tables["modulus_limits"])
    modulus_density = sightline[sightlines.POPULATION_ROWS]
    densities = modulus_density * stars["density"] / tables["living_fractions"][:, None]
    density, log_mass = densities.sum(axis=0), xp.log(stars["mass"])
    terms = sightlines.compute_reddening_terms(sightline, point["ebv"])
    largest = terms.max(axis=0)
    log_mixture = largest + xp.log(xp.exp(terms - largest).sum(axis=0))
    log_prior_ebv = log_mixture
    if "ebv_prior" in tables:
        log_prior_ebv = interpolate_bins(tables["ebv_prior"], point["ebv"], tables["ebv_limits"])
    log_prior = xp.log(density) + log_prior_ebv
    log_prior += interpolate_bins(tables["mass_prior"], log_mass, tables["mass_limits"])

    chi2 = fit.min_chi2 + fit.precision * (fit.mean - modulus) ** 2 + compute_parallax_chi2(star, modulus)
    log_density = log_prior + fit.log_normalisation - (chi2 + point["teff_deviate"] ** 2) / 2
    log_density += (
        xp.log(stars["mass_step"] * compute_bad_band_prior(tables, star)[point["bad_band"]]) - log_mass
    )
    parallax_weight = xp.where(star["parallax_weight"] > 0, star["parallax_weight"] / (2 * math.pi), 1)
    is_inside = (log_mass >= tables["mass_limits"][0]) & (log_mass <= tables["mass_limits"][1])
    is_inside &= (modulus >= tables["modulus_limits"][0]) & (modulus <= tables["modulus_limits"][1])
    return {
        **point,
        **compute_surface(tables, stars, point["teff_deviate"]),
        "log_density": xp.where(
            is_inside, log_density + (xp.log(parallax_weight) / 2 - _LOG_ROOT_TAU), -np.inf
        ),
        "chi2": chi2,
        "p_halo": densities[HALO_INDEX] / density,
        "is_pre_main_sequence": stars["is_pre_main_sequence"],
        "mass": stars["mass"],
        "log_prior": log_prior,
        "log_prior_distance": xp.log(modulus_density.sum(axis=0)),
        "log_prior_ebv": log_prior_ebv,
        "reddening_terms": terms - log_mixture,
    }


def evaluate_points(tables: Arrays, star: Arrays, point: Arrays) -> dict[str, Any]:
    """Return `evaluate_posterior` at `point`, which has the `COORDINATES` and ``bad_band``."""
    stars = interpolate_stars(tables, point["feh"], point["log_age"], point["phase"])
    probability = binaries.compute_binary_probability(stars["mass"], star["binary_odds"])
    point = {**point, "mass_ratio": binaries.compute_mass_ratio(point["companion_quantile"], probability)}
    return evaluate_posterior(tables, star, stars, point, fit_modulus(tables, star, stars, point))


def list_bad_bands(tables: Arrays, star: Arrays) -> np.ndarray:
    """Return `NO_BAD_BAND`, and the index of each channel that may be bad."""
    return np.append(NO_BAD_BAND, np.flatnonzero(compute_bad_band_prior(tables, star)[:-1]))


def evaluate_coordinates(
    tables: Arrays, star: Arrays, coordinates: Arrays, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return the `DRAW_ROWS`, shape (1, draws), at draws of the `COORDINATES`, each with a drawn bad band."""
    point = {name: np.float32(coordinates[name].ravel()) for name in COORDINATES}
    results = [
        evaluate_points(tables, star, point | {"bad_band": np.full(len(point["feh"]), bad_band)})
        for bad_band in list_bad_bands(tables, star)
    ]
    rows = np.array([[result[name] for name in DRAW_ROWS] for result in results])
    selected = (rows[:, :1] + rng.gumbel(size=rows[:, :1].shape)).argmax(axis=0, keepdims=True)
    return dict(zip(DRAW_ROWS, np.take_along_axis(rows, selected, 0).transpose(1, 0, 2), strict=True))


@dataclass(frozen=True)
class StarDensity:
    """The outcome: the joint density of a star's measurements and coordinates, summed over the bad band."""

    params: Params
    data: Data

    def log_prob(self, observed: Any) -> Any:
        """Return the log density for each row of `observed`, shape (rows, channels)."""
        import jax

        bad_band = self.data["bad_bands"]
        point = {name: self.params[name] + 0.0 * bad_band for name in COORDINATES} | {"bad_band": bad_band}
        star = {**self.data, "value": observed[0]}
        log_densities = evaluate_points(self.data, star, point)["log_density"]
        return jax.numpy.full(len(observed), jax.nn.logsumexp(log_densities.clip(min=_MIN_LOG_DENSITY)))


def build_outcome(params: Params, data: Data) -> StarDensity:
    """Return the density of the measurements in `data`, at the coordinates `params`."""
    return StarDensity(params, data)


def build_likelihood(problem: Problem) -> Likelihood:
    """Build the likelihood of a table of one star, for the core's samplers.

    The priors depend on one another, so the `COORDINATES` are declared uniform, and the likelihood includes
    the prior densities as factors.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.
    """
    model = get_star_model(problem)
    star = {name: values[0].astype(float) for name, values in model.pack_stars(problem.data.columns).items()}
    priors, deviates = model.priors, (-_MAX_TEFF_DEVIATE, _MAX_TEFF_DEVIATE)
    limits = (priors.feh.limits, priors.age.limits, (0, model.grid.shape[2] - 1), priors.modulus_limits)
    coordinates = [
        Parameter(name, f"Uniform({float(low)!r}, {float(high)!r})")
        for name, (low, high) in zip(COORDINATES, (*limits, priors.ebv_limits, (0, 1), deviates), strict=True)
    ]
    return Likelihood(
        build_outcome,
        "measurements",
        {"measurements": star.pop("value")[None]},
        model.tables | star | {"bad_bands": list_bad_bands(model.tables, star)},
        portable=True,
        coordinates=resolve(coordinates, {}),
    )
