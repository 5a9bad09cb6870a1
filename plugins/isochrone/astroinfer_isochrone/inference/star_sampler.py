"""The posterior of each star, by importance sampling from the cells that fit it."""

from collections.abc import Callable, Mapping

import numpy as np

from astroinfer.sdk import InputError, WeightedDraws, make_object_rng, resample_systematic, select_systematic
from astroinfer_isochrone.inference.cell_lattice import REFERENCE_FRACTIONS, build_lattice
from astroinfer_isochrone.inference.star_proposal import draw_from_cells, fit_cells
from astroinfer_isochrone.model import star_likelihood
from astroinfer_isochrone.model.bands import R_V
from astroinfer_isochrone.model.interpolation import interpolate_bins
from astroinfer_isochrone.model.sightlines import CENTRE_ROW, LOG_WEIGHT_ROWS, POPULATION_ROWS, SCALE_ROWS
from astroinfer_isochrone.model.star_likelihood import DRAW_ROWS
from astroinfer_isochrone.model.star_model import Arrays, StarModel

Columns = dict[str, np.ndarray]
_DRAWS_PER_ESS, _MAX_DRAWS_PER_ESS, _MAX_FIRST_BATCH = 2, 40, 4096
_DEFAULT_LEVEL, _MIN_EFFICIENCY = 2, 0.05  # below it, the next level of cells is tried
# By level: a cell is certain to be refined if its mass exceeds 1 / (this × the target ESS).
_SELECTION_FACTORS = (50, 3, 3)
_DEFENSIVE_FRACTION = 0.06
_MAX_AV_STEP = 0.4  # mag; a larger mean step in extinction needs another linearisation
_MISFIT_CHI2, _MISFIT_DRAWS = 30.0, 8192  # per measurement; above it no model fits, and the draws are limited
_LOCAL_STEPS = (np.arange(96, dtype=np.float32) + 0.5) / 96
_CHI2_ROW = DRAW_ROWS.index("chi2")


@np.errstate(all="ignore")  # an impossible draw has a weight of zero or NaN
def sample_stars(
    model: StarModel,
    columns: Mapping[str, np.ndarray],
    seed: int,
    draw_count: int,
    target_ess: int,
    budget: float = 1.0,
) -> tuple[Columns, Columns, Columns]:
    """Sample each star of `columns` until it has `target_ess`, or `budget` times the draw limit.

    Returns
    -------
    draws
        By `DRAW_ROWS` name, equally weighted and in random order; shape (stars, draw_count), or NaN.
    diagnostics
        ``n_data``, ``ess`` and ``log_evidence``, shape (stars,).
    stars
        The result of `StarModel.pack_stars`.
    """
    if "mass" in model.priors.fixed:
        raise InputError("A star's mass cannot be fixed. Give it a narrow prior, such as Normal(1, 0.01).")
    stars = model.pack_stars(columns)
    data_counts = stars["is_observed"].sum(axis=1).astype(int) + (stars["parallax_weight"] > 0)
    rows = np.full((len(DRAW_ROWS), len(data_counts), draw_count), np.nan, np.float32)
    diagnostics = {"n_data": data_counts, "ess": 0.0 * data_counts, "log_evidence": np.nan * data_counts}
    for i in np.flatnonzero(data_counts).tolist():
        star = _approximate_priors(model.tables, {name: values[i] for name, values in stars.items()})
        rng = make_object_rng(seed, np.append(star["value"][star["is_observed"] > 0], star["parallax"]))
        if (draws := _sample_star(model, star, data_counts[i], rng, target_ess, budget)).ess:
            rows[:, i] = draws.draw_rows(rng, draw_count)
            diagnostics["ess"][i], diagnostics["log_evidence"][i] = draws.ess, draws.log_evidence
    return dict(zip(DRAW_ROWS, rows, strict=True)), diagnostics, stars


def _sample_star(
    model: StarModel, star: Arrays, data_count: int, rng: np.random.Generator, target_ess: int, budget: float
) -> WeightedDraws:
    def start(bad_bands: np.ndarray, level: int) -> tuple[WeightedDraws, Callable[[int], np.ndarray]]:
        draw_batch = _build_proposal(model, star, bad_bands, level, rng, max(target_ess, 500))
        return WeightedDraws.from_rows(
            draw_batch(min(int(_DRAWS_PER_ESS * target_ess), _MAX_FIRST_BATCH))
        ), draw_batch

    bad_bands, max_draws = (
        np.array([star_likelihood.NO_BAD_BAND]),
        budget * _MAX_DRAWS_PER_ESS * max(target_ess, 500),
    )
    draws, draw_batch = start(bad_bands, _DEFAULT_LEVEL)
    # If chi² is as expected, no band's removal can make up for the low prior probability of a bad band.
    is_good_fit = (
        draws.ess and draws.compute_mean(draws.rows[_CHI2_ROW]) < data_count + (2 * data_count) ** 0.5
    )
    if not is_good_fit and len(bad_bands := star_likelihood.list_bad_bands(model.tables, star)) > 1:
        draws, draw_batch = start(bad_bands, _DEFAULT_LEVEL)
    if draws.ess and draws.compute_mean(draws.rows[_CHI2_ROW]) > _MISFIT_CHI2 * data_count:
        max_draws = min(max_draws, budget * _MISFIT_DRAWS)
    elif draws.efficiency < _MIN_EFFICIENCY:
        finer = start(bad_bands, _DEFAULT_LEVEL + 1)
        draws, draw_batch = finer if finer[0].ess > draws.ess / 2 else (draws, draw_batch)
    return draws.extend(draw_batch, target_ess, max_draws)


def _build_proposal(
    model: StarModel,
    star: Arrays,
    bad_band: np.ndarray,
    last_level: int,
    rng: np.random.Generator,
    target_ess: int,
) -> Callable[[int], np.ndarray]:
    """Descend the lattices to `last_level` for each of `bad_band`, and return a function that draws."""
    tables, indices = model.tables, np.zeros(len(bad_band), dtype=int)
    av, log_factor = np.full(len(bad_band), star["av"], np.float32), np.zeros(len(bad_band), np.float32)
    log_band_prior = np.log(star_likelihood.compute_bad_band_prior(tables, star), dtype=np.float32)
    for level in range(last_level + 1):
        lattice = build_lattice(model, level)
        cells, child_count = lattice.cells.take(indices, axis=1), lattice.cells.shape[2]
        indices = (indices[:, None] * child_count + np.arange(child_count)).ravel()
        av, log_factor, bad_band = (values.repeat(child_count) for values in (av, log_factor, bad_band))
        for _ in range(4):
            fits = fit_cells(tables, star, cells.reshape(len(cells), -1), av, bad_band)
            log_mass = fits.log_mass + (log_factor + log_band_prior[bad_band])
            masses = np.exp(np.fmax(log_mass - np.fmax.reduce(log_mass, axis=None), -50))
            cell_masses, av = masses.sum(axis=0) / masses.sum(), fits.best_av
            if cell_masses @ np.abs(av - fits.av) < _MAX_AV_STEP:
                break
        if level < last_level:  # keep each minor cell with a probability, and divide its mass by that
            inclusion = np.minimum(cell_masses * (_SELECTION_FACTORS[level] * target_ess), 1)
            kept_cells = select_systematic(inclusion, rng.random())
            indices, av, bad_band = indices[kept_cells], av[kept_cells], bad_band[kept_cells]
            log_factor = log_factor[kept_cells] - np.log(inclusion[kept_cells])
    # Some of the draws go by the square root of the mass, in case a cell's is underestimated.
    roots = np.sqrt(masses.ravel())
    probabilities = (
        (1 - _DEFENSIVE_FRACTION) / (roots @ roots) * roots + _DEFENSIVE_FRACTION / roots.sum()
    ) * roots

    def draw_batch(size: int) -> np.ndarray:
        selected = resample_systematic(probabilities, rng, size)
        component, cell = np.divmod(selected, len(indices))
        cells = {
            "av_mean": fits.av_mean.take(selected),
            "av_sd": fits.av_sd.take(selected),
            "av": fits.av[cell],
        }
        cells |= {"cholesky": fits.cholesky[:, :5].take(cell, axis=2), "bad_band": bad_band[cell]}
        cells |= {"geometry": lattice.geometry.take(indices[cell], axis=1), "component": component}
        cells["log_probability"] = np.log(probabilities[selected]) - log_factor[cell]
        return draw_from_cells(tables, star, lattice, cells, rng)

    return draw_batch


def _approximate_priors(tables: Arrays, star: Arrays) -> Arrays:
    """Add Gaussian approximations of the modulus and A_V given the parallax, and the cells' sightline."""
    limits, parallaxes = (
        tables["modulus_limits"],
        star["parallax"] + np.float32([7, -7]) / star["parallax_weight"] ** 0.5,
    )
    low, high = np.maximum(np.fmin(10 - 5 * np.log10(parallaxes), limits[1]), limits[0])
    low, high = (low, high) if low < high else limits
    moduli = low + (high - low) * _LOCAL_STEPS
    rows, chi2 = (
        interpolate_bins(star["sightline"], moduli, limits),
        star_likelihood.compute_parallax_chi2(star, moduli),
    )
    weights = rows[POPULATION_ROWS].sum(axis=0) * np.exp((chi2.min() - chi2) / 2)
    weights /= weights.sum()
    modulus, average = weights @ moduli, rows @ weights
    variance = 1.2 * weights @ (moduli - modulus) ** 2 + ((high - low) / len(moduli)) ** 2
    average[SCALE_ROWS] = np.sqrt(
        (rows[SCALE_ROWS] ** 2 + (rows[CENTRE_ROW] - average[CENTRE_ROW]) ** 2) @ weights
    )
    average[POPULATION_ROWS] = rows[POPULATION_ROWS] / rows[POPULATION_ROWS].sum(axis=0) @ weights
    # Without a magnitude, no cell prefers one distance to another.
    sightline = (
        star["sightline"].copy() if star["is_observed"] @ tables["is_magnitude"] else average[:, None].copy()
    )
    sightline[POPULATION_ROWS] /= (tables["living_fractions"] * REFERENCE_FRACTIONS)[:, None]
    return {
        **star,
        "modulus": modulus,
        "modulus_variance": variance,
        "av": R_V * min(average[CENTRE_ROW] + min(average[SCALE_ROWS][0], 0.3) / 2, tables["ebv_limits"][1]),
        "av_variance": R_V**2 * np.exp(average[LOG_WEIGHT_ROWS]) @ average[SCALE_ROWS] ** 2,
        "cell_sightline": sightline,
    }
