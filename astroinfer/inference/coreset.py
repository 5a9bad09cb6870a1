"""A coreset: a few weighted rows whose log-likelihood follows that of all the rows over the posterior.

Rows are sampled in proportion to how much their terms vary. The inverse-probability weights are then
calibrated by ridge regression on exact evaluations, which removes most of the sampling error.
"""

import numpy as np

from astroinfer.inference.block_density import BlockDensity

_INFLUENCE_POINT_COUNT = 16
# The tolerated misfit in ln L: at the posterior's typical density, and per unit of log density below it.
_MIN_MISFIT, _MISFIT_PER_DEFICIT = 0.15, 0.03


def build_coreset(
    density: BlockDensity, points: np.ndarray, log_densities: np.ndarray, size: int, rng: np.random.Generator
) -> BlockDensity:
    """Select and weight rows.

    Parameters
    ----------
    density
        The exact density. Similar rows should be adjacent, since the sample is systematic.
    points, log_densities
        Points that cover the posterior, shape (n, d), with the most typical last; and `density` at them.
    size
        The number of rows to select, below that of `density`.
    rng
        The random generator.

    Returns
    -------
    BlockDensity
        An approximation to `density`, up to a constant. A weight may be negative.
    """
    points, log_densities = (array[np.isfinite(log_densities)] for array in (points, log_densities))
    recent_indices = len(points) - 1 - np.arange(0, len(points), 4)[:_INFLUENCE_POINT_COUNT]
    influence = density.compute_terms(points[recent_indices]).std(axis=0).astype(float)
    influence += influence.mean() / 2 + 1e-12
    probabilities = np.minimum(influence * size / influence.sum(), 1)
    for _ in range(20):
        probabilities = np.minimum(probabilities * size / probabilities.sum(), 1)
    positions = (np.arange(size) + rng.uniform()) * probabilities.sum() / size
    indices = np.unique(np.minimum(np.searchsorted(probabilities.cumsum(), positions), len(density) - 1))
    weights = 1 / probabilities[indices]

    coreset = density.select_rows(indices, weights)
    weight_sd = np.hypot(weights - 1, 0.3)
    deficits = np.maximum(np.quantile(log_densities, 0.7) - log_densities, 0)
    precisions = (_MIN_MISFIT + _MISFIT_PER_DEFICIT * deficits) ** -2
    table = np.column_stack(
        [log_densities - coreset.log_density(points), coreset.compute_terms(points) * weight_sd]
    )
    table = (table - np.average(table, axis=0, weights=precisions)) * np.sqrt(precisions)[:, None]
    gram = table.T @ table
    corrections = np.linalg.solve(gram[1:, 1:] + np.eye(len(indices)), gram[1:, 0])
    return density.select_rows(indices, weights + weight_sd * corrections)
