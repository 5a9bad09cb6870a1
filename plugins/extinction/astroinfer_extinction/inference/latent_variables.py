"""Conditional sampling of each star's true reddening and distance, given draws of the profile."""

from collections.abc import Callable, Sequence

import numpy as np

from astroinfer.sdk import Data, Objects, intervals, thread_map
from astroinfer_extinction.model.likelihood import (
    build_rows,
    compute_cell_posteriors,
    compute_normal_mass,
    compute_outlier_density,
)
from astroinfer_extinction.model.profiles import Cells
from astroinfer_extinction.model.stars import Stars, x_to_pc

_STARS_PER_BLOCK = 512

type CellSource = Callable[[slice, int], Sequence[tuple[Cells, np.ndarray, float]]]
"""Takes the stars' rows and a count; returns that many draws of cells, outlier parameters and zero point."""


def summarise_latent_variables(
    stars: Stars, edges: np.ndarray, draw_cells: CellSource, sample_count: int, rng: np.random.Generator
) -> Objects:
    """Summarise the posterior of each star's true values.

    Parameters
    ----------
    stars, edges
        The measurements, and the cell edges in pc.
    draw_cells
        The source of posterior draws.
    sample_count
        The number of samples of each star; fewer are taken of very many stars.
    rng
        Random number generator.

    Returns
    -------
    Objects
        Intervals of ``ebv_true`` (mag) and ``distance_true`` (pc), ``p_outlier`` and ``flag``.
    """
    sample_count = min(sample_count, max(128, 1_000_000 // len(stars)))
    draw_count, seed = int(np.clip(24_000 // len(stars), 6, sample_count // 8)), rng.integers(2**62)

    def summarise_block(start: int) -> dict[str, np.ndarray]:
        block, block_rng = slice(start, start + _STARS_PER_BLOCK), np.random.default_rng([seed, start])
        rows, draws = build_rows(stars[block], edges), draw_cells(block, draw_count)
        samples = [_sample_stars(*draw, rows, sample_count // draw_count, block_rng) for draw in draws]
        ebv, x, probability = map(np.hstack, zip(*samples, strict=True))
        distance = intervals("distance_true", x_to_pc(x, stars.parallax))
        return intervals("ebv_true", ebv) | distance | {"p_outlier": probability.mean(axis=1)}

    tables = thread_map(summarise_block, range(0, len(stars), _STARS_PER_BLOCK))
    columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    columns["flag"] = np.where(columns["p_outlier"] > 0.5, "outlier", "")
    return Objects(columns, units={"ebv_true": "mag", "distance_true": "pc"})


def _sample_stars(
    cells: Cells,
    outlier_params: np.ndarray,
    zero_point: float,
    rows: Data,
    count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return true E(B-V) and x, shape (stars, count), and the outlier probability, shape (stars, 1)."""
    from scipy.special import ndtr, ndtri

    inlier = compute_cell_posteriors(cells, rows)
    cells = Cells(*(np.broadcast_to(field.reshape(len(field), -1), inlier.density.shape) for field in cells))
    low, high = ((cells.centre + side * cells.width - rows["x"]) / rows["x_error"] for side in (-0.5, 0.5))
    outlier_density = compute_outlier_density(outlier_params, rows["ebv"]) + 1e-200
    outlier = outlier_density * cells.star_density * compute_normal_mass(low, high)
    weights = np.maximum(np.vstack([(1 - outlier_params[0]) * inlier.density, outlier]), 1e-300).T
    cumulative = np.cumsum(weights / weights.sum(axis=1, keepdims=True))
    star = np.arange(len(weights))[:, None]
    levels = (np.arange(count) + rng.uniform(1e-6, 1 - 1e-6, (len(weights), 1))) / count
    component = np.searchsorted(cumulative, star + levels) % weights.shape[1]
    is_inlier, index = component < len(low), component % len(low) * len(weights) + star
    offset, sd = inlier.offset.take(index) * is_inlier, np.where(is_inlier, inlier.offset_sd.take(index), 1)
    low, high = (low.take(index) - offset) / sd, (high.take(index) - offset) / sd
    sign = np.where(low > 0, -1, 1)  # the lower tail keeps its precision
    start, end = ndtr(sign * low), ndtr(sign * high)
    score = np.clip(sign * ndtri(start + rng.uniform(size=low.shape) * (end - start)), low, high)
    x_offset = (offset + sd * score) * rows["x_error"][star]
    x, variance = rows["x"][star] + x_offset, cells.variance.take(index)
    mean = cells.ebv.take(index) + cells.slope.take(index) * (x - cells.centre.take(index))
    shrinkage = is_inlier * variance / (variance + rows["noise_variance"][star])
    mean += shrinkage * (rows["ebv"][star] + rows["error_slope"][star] * x_offset - mean)
    ebv = mean - zero_point + np.sqrt(variance * (1 - shrinkage)) * rng.normal(size=mean.shape)
    return ebv, x, (weights[:, len(outlier) :].sum(axis=1) / weights.sum(axis=1))[:, None]
