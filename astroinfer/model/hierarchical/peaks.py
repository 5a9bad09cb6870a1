"""The separate peaks of one object's integrand p(u | θ) p(y | u), inside a compiled program.

A declared mixture is summed component by component. Within a component, Newton's method starts from nodes
that span the population, and a partition of unity assigns each resulting peak its part of the integral.
The search holds no state, so it also serves simulated measurements and any value of θ.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.model import small_linalg
from astroinfer.model.hierarchical.latent_conditional import GaussianApproximation, LatentConditional

_NEGLIGIBLE_LOG_RATIO = 40.0
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class PeakSearch:
    """The size of the search for each component's peaks.

    Attributes
    ----------
    start_count
        The number of Newton starts, besides the measured values and the population's centre.
    peak_count
        The number of peaks retained, in order of mass.
    node_count
        For one true value, the size of the grid whose local maxima are the starts.
    """

    start_count: int
    peak_count: int
    node_count: int = 0


class Peaks(NamedTuple):
    """K Gaussians: `frames` with a leading axis, and their Laplace `log_masses`, −∞ in unused slots."""

    frames: GaussianApproximation
    log_masses: Any

    def compute_log_kernels(self, u: Any) -> Any:
        """The log of each Gaussian times its mass at `u`, shape (..., d), as shape (..., K)."""
        distances = small_linalg.squared_norm(self.frames.standardise_points(u[..., None, :]))
        return self.log_masses - distances / 2 - small_linalg.log_det(self.frames.scale)


def get_peak_searches(dimension: int) -> tuple[PeakSearch, ...]:
    """The searches for `dimension` true values, in order of cost. The last only verifies the others."""
    if dimension == 1:
        return PeakSearch(3, 3, 64), PeakSearch(8, 6, 384), PeakSearch(20, 16, 3072), PeakSearch(32, 24, 8191)
    return PeakSearch(12, 4), PeakSearch(48, 10), PeakSearch(160, 16)


def create_lattice(count: int, dimension: int) -> np.ndarray:
    """`count` evenly spread points of the unit cube, shape (count, dimension), sorted on the first axis."""
    root = _GOLDEN_RATIO  # converges to the root of x^d = x + 1, whose powers give a Kronecker lattice
    for _ in range(40):
        root = (1 + root) ** (1 / max(dimension, 2))
    steps = np.append(1 / count, root ** -np.arange(1.0, dimension))
    return (np.arange(count)[:, None] + 0.5) * steps % 1


def place_spanning_nodes(span: GaussianApproximation, unit_points: Any) -> tuple[Any, Any]:
    """Map `unit_points`, shape (n, d), over the population's `span`; return them and the log Jacobians."""
    scale, reach = (2.0, 3.5) if unit_points.shape[-1] == 1 else (1.5, 1.8)
    t = reach * (2 * unit_points - 1)
    log_jacobians = small_linalg.sum_last_axis(
        jnp.log(2 * reach * scale * jnp.cosh(t))
    ) + small_linalg.log_det(span.scale)
    return span.transform_offsets(scale * jnp.sinh(t)), log_jacobians


def estimate_span(
    latent: LatentConditional, frame: GaussianApproximation | None = None
) -> GaussianApproximation:
    """The population's centre and width. Without moments, its density is scanned outward from `frame`."""
    if (guess := latent.population_approximation) is not None:
        return guess
    frame = latent.approximate_posterior() if frame is None else frame
    axes = np.eye(latent.size)
    distances = np.sinh(np.linspace(-16, 16, 129))[:, None] * jnp.diagonal(frame.scale)
    points = frame.centre + distances[:, :, None] * axes
    logs = _replace_nan(jax.vmap(jax.vmap(latent.compute_log_population_density))(points))
    is_inside = (logs > logs.max(axis=0) - 8) | _find_local_maxima(logs)
    low, high = (extreme(jnp.where(is_inside, distances, 0.0), axis=0) for extreme in (jnp.min, jnp.max))
    return GaussianApproximation(
        frame.centre + (low + high) / 2, jnp.maximum((high - low) / 6, distances[65]) * axes
    )


def find_peaks(latent: LatentConditional, search: PeakSearch | None) -> Peaks:
    """The peaks of ``latent.log_joint``, by decreasing mass; with no `search`, only the default one."""
    if search is None:
        frames = jax.tree.map(lambda array: array[None], latent.approximate_posterior())
    else:
        # Every start iterates until the slowest is done, and one that starts on a grid needs few steps.
        max_iterations = 10 if search.node_count else 20
        frames = jax.vmap(lambda start: latent.fit_approximation(start, max_iterations))(
            _choose_starts(latent, search)
        )
    log_masses = jax.vmap(latent.log_joint)(frames.centre) + small_linalg.log_det(frames.scale)
    is_valid = jnp.isfinite(log_masses) & jnp.isfinite(frames.scale).all(axis=(1, 2))
    log_masses = jnp.where(is_valid, log_masses, -jnp.inf)
    if search is None:
        return Peaks(frames, log_masses)
    log_volumes, indices = small_linalg.log_det(frames.scale), np.arange(len(log_masses))
    is_near = small_linalg.squared_norm(frames.standardise_points(frames.centre[:, None])) < 1
    is_similar = is_near & is_near.T & (jnp.abs(log_volumes[:, None] - log_volumes) < 0.7 * latent.size)
    is_duplicate = (is_similar & is_valid & (indices < indices[:, None])).any(axis=1)
    log_masses, order = _select_largest(jnp.where(is_duplicate, -jnp.inf, log_masses), search.peak_count)
    order = jnp.where(log_masses > -jnp.inf, order, order[0])
    return Peaks(jax.tree.map(lambda array: array[order], frames), log_masses)


def find_all_peaks(latent: LatentConditional, search: PeakSearch | None) -> Peaks:
    """The peaks of every mixture component of `latent`, along one axis."""
    peaks = latent.map_components(lambda component: find_peaks(component, search))
    frames, log_masses = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), peaks)
    order = jnp.where(log_masses > -jnp.inf, np.arange(len(log_masses)), log_masses.argmax())
    return Peaks(jax.tree.map(lambda array: array[order], frames), log_masses)


def place_peak_nodes(peaks: Peaks, offsets: Any) -> tuple[Any, Any]:
    """The nodes at `offsets`, shape (n, d), about each peak, and the log of Jacobian times partition.

    The shapes returned are (K, n, d) and (K, n).
    """
    points = jax.vmap(lambda frame: frame.transform_offsets(offsets))(peaks.frames)
    log_volumes = small_linalg.log_det(peaks.frames.scale)[:, None]
    if len(points) == 1:
        return points, jnp.broadcast_to(log_volumes, points.shape[:2])
    # Where no peak has finite mass, the first takes the whole integral, so that a NaN density is reported.
    peaks = peaks._replace(log_masses=peaks.log_masses.at[0].max(-1e300))
    log_masses = peaks.log_masses - peaks.log_masses[0]
    kernels = peaks._replace(log_masses=log_masses).compute_log_kernels(points)
    largest = kernels.max(axis=-1)
    log_sums = largest + jnp.log(small_linalg.sum_last_axis(jnp.exp(kernels - largest[..., None])))
    log_partition = log_masses[:, None] - small_linalg.squared_norm(offsets) / 2 - log_volumes - log_sums
    return points, log_volumes + jnp.minimum(log_partition, 0.0)


def mask_overflow(log_terms: Any, offsets: Any) -> Any:
    """`log_terms`, shape (K, n), with −∞ for NaN, except within 8 standard deviations of the main peak."""
    is_core = (np.arange(len(log_terms)) == 0)[:, None] & (small_linalg.squared_norm(offsets) <= 64)
    return jnp.where(is_core | jnp.isfinite(log_terms), log_terms, -jnp.inf)


def compute_nodes(
    latent: LatentConditional,
    constant: LatentConditional,
    search: PeakSearch | None,
    offsets: Any,
    log_weights: Any,
) -> tuple[Any, Any]:
    """A quadrature rule on every peak of every component.

    Parameters
    ----------
    hidden, constant
        The object, and the same object with parameters that are constant under differentiation.
    search
        The search within each component; None where each has one peak.
    offsets, log_weights
        The rule in standard deviations, shapes (n, d) and (n,).

    Returns
    -------
    points, log_terms
        The coordinates, shape (m, d), and the log of each node's term in the integral, shape (m,).
    """

    def place_nodes(component: LatentConditional) -> tuple[Any, Any, Any]:
        points, log_factors = place_peak_nodes(find_peaks(component, search), offsets)
        log_factors += log_weights
        log_terms = mask_overflow(jax.vmap(jax.vmap(component.log_joint))(points) + log_factors, offsets)
        return points.reshape(-1, latent.size), log_factors.ravel(), log_terms.ravel()

    points, log_factors, log_terms = constant.map_components(place_nodes)
    # A node that overflows would make the gradient NaN even at zero weight, so it moves to the largest term.
    is_negligible = log_terms < log_terms.max() - _NEGLIGIBLE_LOG_RATIO
    best_component, best_node = jnp.unravel_index(log_terms.argmax(), log_terms.shape)
    points = jnp.where(is_negligible[..., None], points[best_component, best_node], points).reshape(
        -1, latent.size
    )
    components = jnp.where(is_negligible, best_component, np.arange(len(log_terms))[:, None]).ravel()
    log_joints = jax.vmap(lambda index, u: latent.select_component(index).log_joint(u))(components, points)
    return points, log_joints + jnp.where(is_negligible, -jnp.inf, log_factors).ravel()


def _choose_starts(latent: LatentConditional, search: PeakSearch) -> GaussianApproximation:
    """Stacked starting frames: the usual one, the population's, the measured values, and spanning nodes."""
    d, span, default_start = latent.size, estimate_span(latent), latent.choose_start()
    points = place_spanning_nodes(span, create_lattice(search.node_count or search.start_count, d))[0]
    if search.node_count:
        logs = _replace_nan(jax.vmap(latent.log_joint)(points))
        logs, order = _select_largest(jnp.where(_find_local_maxima(logs), logs, -jnp.inf), search.start_count)
        order = jnp.where(logs > -jnp.inf, order, order[0])
        points, scales = points[order], jnp.asarray(jnp.gradient(points[:, 0]))[order, None, None] / 2
    else:
        scales = jnp.broadcast_to(span.scale / 16, (len(points), d, d))
    starts = [
        (default_start.centre[None], default_start.scale[None]),
        (span.centre[None], span.scale[None]),
        (points, scales),
    ]
    measured = latent.row[latent.levels.key]
    if measured.ndim and measured.shape[1:] == latent.shape:  # each row of a group may have its own peak
        centres = jax.vmap(latent.unconstrain_value)(measured.reshape(-1, d)[: search.start_count])
        centres = jnp.where(jnp.isfinite(centres), centres, span.centre)
        starts.append((centres, jnp.broadcast_to(span.scale / 16, (len(centres), d, d))))
    return GaussianApproximation(*(jnp.concatenate(arrays) for arrays in zip(*starts, strict=True)))


def _select_largest(values: Any, count: int) -> tuple[Any, Any]:
    """The `count` largest values and their indices. On a CPU, `jax.lax.top_k` sorts all of them."""

    def remove_largest(remaining: Any, _: None) -> tuple[Any, tuple]:
        index = remaining.argmax()
        return jnp.where(np.arange(len(values)) == index, -jnp.inf, remaining), (remaining[index], index)

    return jax.lax.scan(remove_largest, values, length=count)[1]


def _find_local_maxima(logs: Any) -> Any:
    """A mask of the local maxima along the first axis."""
    edge = jnp.full_like(logs[:1], -jnp.inf)
    return (logs > jnp.concatenate([edge, logs[:-1]])) & (logs >= jnp.concatenate([logs[1:], edge]))


def _replace_nan(logs: Any) -> Any:
    return jnp.where(jnp.isfinite(logs), logs, -jnp.inf)
