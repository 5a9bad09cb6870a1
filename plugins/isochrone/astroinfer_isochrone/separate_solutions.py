"""What a star's quantiles hide: a second solution, and quantities that only repeat their priors."""

from collections.abc import Mapping

import numpy as np

from astroinfer_isochrone.model import sightlines
from astroinfer_isochrone.model.star_model import StarModel

Columns = Mapping[str, np.ndarray]
ALTERNATIVE_QUANTITIES = ("age", "mass", "distance", "radius")
_SLICE_COUNT = 40  # of equal probability; a solution needs two of them
_MIN_VALLEY_DEPTH = 6.0  # the density of the lower peak over that between the peaks
_MIN_VALLEY_WIDTH = 0.03  # in the natural logarithm of the quantity
# A posterior repeats its prior if its central 68% holds this much of the prior, and its median is this near.
_MIN_PRIOR_PROBABILITY, _MAX_MEDIAN_SHIFT = 0.56, 0.15


def find_alternatives(draws: Columns, ordered: Columns) -> dict[str, np.ndarray]:
    """Split each star's posterior at the deepest valley of any marginal density.

    Parameters
    ----------
    draws, ordered
        The `ALTERNATIVE_QUANTITIES`, shape (stars, draws); and the same, sorted.

    Returns
    -------
    dict
        ``alternative_probability`` of the less probable side, and its median ``alternative_NAME`` of each
        quantity; shape (stars,). They are 0 and NaN if the star has one solution.
    """
    star_count, draw_count = draws["age"].shape
    ranks = np.arange(1, _SLICE_COUNT) * draw_count // _SLICE_COUNT
    quantiles = np.array([ordered[name][:, ranks] for name in ALTERNATIVE_QUANTITIES]).transpose(1, 0, 2)
    widths = np.diff(np.log(quantiles))
    left, right = (np.minimum.accumulate(x, axis=2) for x in (widths, widths[..., ::-1]))
    depths = widths / (np.maximum(left, right[..., ::-1]) + 1e-9) * (widths > _MIN_VALLEY_WIDTH)
    table = {f"alternative_{name}": np.full(star_count, np.nan) for name in ALTERNATIVE_QUANTITIES}
    probabilities = np.where(np.isnan(draws["age"][:, 0]), np.nan, 0.0)
    for star in np.flatnonzero(depths.max(axis=(1, 2)) > _MIN_VALLEY_DEPTH):
        quantity, index = np.unravel_index(depths[star].argmax(), depths.shape[1:])
        is_below = draws[ALTERNATIVE_QUANTITIES[quantity]][star] < np.sqrt(
            quantiles[star, quantity, index : index + 2].prod()
        )
        is_alternative = is_below if is_below.mean() < 0.5 else ~is_below
        probabilities[star] = is_alternative.mean()
        for name in ALTERNATIVE_QUANTITIES:
            table[f"alternative_{name}"][star] = np.median(draws[name][star, is_alternative])
    return {"alternative_probability": probabilities} | table


def find_prior_dominated(model: StarModel, stars: Columns, quantiles: Columns) -> dict[str, np.ndarray]:
    """Find the parameters whose posterior is hardly different from their prior.

    Parameters
    ----------
    model, stars
        The model, and the result of its `pack_stars`.
    quantiles
        The 16th, 50th and 84th percentiles of ``feh`` (the grid's), ``age``, ``mass``, ``distance`` and
        ``ebv``; shape (stars, 3).

    Returns
    -------
    dict
        A mask of shape (stars,) for each free parameter. The priors are those at the star's median distance.
    """
    from scipy.special import ndtr

    priors, tables, moduli = model.priors, stars["sightline"], 5 * np.log10(quantiles["distance"]) - 5
    (low, high), bin_count = priors.modulus_limits, tables.shape[2]
    bins = np.clip(np.nan_to_num((moduli - low) / (high - low) * bin_count).astype(int), 0, bin_count - 1)
    rows = tables[np.arange(len(tables)), :, bins[:, 1]].T[..., None]
    fractions = rows[sightlines.POPULATION_ROWS] / rows[sightlines.POPULATION_ROWS].sum(axis=0)
    modulus_cdf = tables[:, sightlines.POPULATION_ROWS].sum(axis=1).cumsum(axis=1)
    below, below_limit = (
        ndtr((x - rows[sightlines.CENTRE_ROW]) / rows[sightlines.SCALE_ROWS]) for x in (quantiles["ebv"], 0)
    )
    ebv_cdf = (np.exp(rows[sightlines.LOG_WEIGHT_ROWS]) * (below - below_limit)).sum(axis=0)
    lowest_mass = priors.mass.cdf(np.log(model.grid.columns["mass"][..., 0].min()))
    cdfs = {
        "feh": (fractions * priors.feh.cdf(quantiles["feh"])).sum(axis=0),
        "age": (fractions * priors.age.cdf(np.log10(quantiles["age"]) + 9)).sum(axis=0),
        "mass": (priors.mass.cdf(np.log(quantiles["mass"])) - lowest_mass) / (1 - lowest_mass),
        "distance": np.take_along_axis(modulus_cdf, bins, axis=1) / modulus_cdf[:, -1:],
        "ebv": priors.ebv.cdf(quantiles["ebv"]) if priors.ebv else ebv_cdf,
    }
    return {
        name: (cdf[:, 2] - cdf[:, 0] > _MIN_PRIOR_PROBABILITY) & (np.abs(cdf[:, 1] - 0.5) < _MAX_MEDIAN_SHIFT)
        for name, cdf in cdfs.items()
        if name not in priors.fixed
    }
