"""The three profile laws, and their discretisation to cells in which the reddening is linear.

The functions take NumPy or JAX arrays, so that the fit, the simulator and the summaries share them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from astroinfer.sdk import Data, Draws, Params, by_base
from astroinfer_extinction.model.magnitude_limit import apply_selection
from astroinfer_extinction.model.stars import count_inner_edges, pc_to_x, x_to_pc

KNOT_COUNT, TREND_COUNT = 9, 8
# The smooth part of ln dE/ds is a Gaussian process in ln s: its standard deviation, its correlation length,
# and the standard deviation of an added slope.
_TREND_SD, _TREND_LENGTH, _TREND_SLOPE_SD = 1.0, 0.8, 0.7
# Beyond the last edge: the median of dE/ds in mag/pc, and the standard deviation of its logarithm.
_EXTRAPOLATION_SLOPE_PRIOR = 1e-5, 2.5
_MAX_EXTRAPOLATION_SLOPE = 3e-3
_MIN_STEP_DEPTH = 1e-3  # in ln distance; single precision resolves no less


class Cells(NamedTuple):
    """Intervals of the measured variable x. Fields have shape (cells,), or (cells, stars) in a map.

    Attributes
    ----------
    centre, width
        In the unit of x.
    star_density
        Fraction of all stars per unit of x.
    ebv, slope
        The stars' mean E(B-V) at the centre in mag, with any zero point, and its derivative in x.
    variance
        Variance of their true reddenings about that line, in mag².
    """

    centre: Any
    width: Any
    star_density: Any
    ebv: Any
    slope: Any
    variance: Any


class DustGrid(NamedTuple):
    """The discretised model: everything that the likelihood needs from the parameters.

    Attributes
    ----------
    cells
        The cells between the fixed edges, split at each cloud and at both ends of each step.
    star_densities
        Fraction of all stars per unit of x between the fixed edges, shape (edges - 1,).
    outlier_params
        The outliers' fraction, centre (mag) and width (mag).
    """

    cells: Cells
    star_densities: Any
    outlier_params: Any


@dataclass(frozen=True)
class Profile:
    """A profile law and a distance variable; part of the key of each compiled program.

    Attributes
    ----------
    name
        ``monotone``, ``saturating`` or ``clouds``.
    parallax
        Whether x is minus the parallax.
    """

    name: str
    parallax: bool

    def build_grid(self, params: Params, constants: Data) -> DustGrid:
        """Discretise the model at one set of parameter values.

        Parameters
        ----------
        params
            Parameter values by base name.
        constants
            From `build_constants`, and from `MagnitudeSelection.get_constants` if there is a limit.

        Returns
        -------
        DustGrid
            The cells, as the selection leaves them, and the outlier parameters.
        """
        xp = params["crowding"].__array_namespace__()
        edges = xp.asarray(pc_to_x(constants["edges"], self.parallax))
        weights = xp.exp(constants["log_widths"] + constants["hat_basis"] @ params["crowding"])
        star_densities = weights / weights.sum() / xp.diff(edges)
        nodes = _insert_nodes(edges, self._get_breaks(params, constants))
        centre, width = (nodes[1:] + nodes[:-1]) / 2, xp.diff(nodes)
        is_inside = (edges[:-1] <= centre[:, None]) & (centre[:, None] <= edges[1:])
        sides = np.array([[-0.5], [0.5]])
        ebv, slope, variance = self._evaluate_law(params, constants, centre, width)
        ebv = ebv + params["zero_point"] if "zero_point" in params else ebv
        if "luminosity" in params:
            moduli = pc_to_x(x_to_pc(centre + sides * width, self.parallax), False)
            table = constants["log_seen"] + params["luminosity"] @ constants["log_seen_modes"]
            ends, variance = apply_selection(table, constants, moduli, ebv + sides * slope * width, variance)
            ebv, slope = (ends[0] + ends[1]) / 2, (ends[1] - ends[0]) / xp.maximum(width, 1e-9)
        cells = Cells(
            centre,
            width,
            is_inside.astype(float) @ star_densities,
            ebv,
            slope,
            (variance[0] + variance[1]) / 2,
        )
        outlier_params = xp.stack([params[f"outlier_{name}"] for name in ("fraction", "centre", "width")])
        return DustGrid(cells, star_densities, outlier_params)

    def _get_breaks(self, params: Params, constants: Data) -> Any:
        """Return x at each cloud, or at both ends of each step; an unused one is at 1 pc or nearer."""
        if "cloud_distance" in params:
            distances, is_used = params["cloud_distance"], get_slot_mask(params["cloud_distance"], constants)
            return pc_to_x(distances * is_used + 1e-3 * ~is_used, self.parallax)
        if "step_distance" in params:
            is_used = get_slot_mask(params["step_distance"], constants)
            return pc_to_x(compute_step_limits(params) * is_used + 1e-3 * ~is_used, self.parallax).ravel()
        return None

    def _evaluate_law(self, params: Params, constants: Data, centre: Any, width: Any) -> tuple[Any, Any, Any]:
        """Return each cell's E(B-V) and slope, and the variance at its two ends, shape (2, cells)."""
        xp, sides = centre.__array_namespace__(), np.array([[-0.5], [0.5]])
        variance = xp.full((2, len(centre)), params["sigma_e"] ** 2)
        if self.name == "saturating":
            low, high = evaluate_saturating(params, x_to_pc(centre + sides * width, self.parallax))
            middle = evaluate_saturating(params, x_to_pc(centre, self.parallax))
            return (low + 4 * middle + high) / 6, (high - low) / width, variance
        if self.name == "monotone":
            ebv, slope = self._evaluate_monotone(params, constants, centre)
            return ebv, slope, variance + (params["sigma_ratio"] * (ebv + sides * slope * width)) ** 2
        ebv = params["ebv_0"] + 0 * centre
        if "cloud_distance" in params:
            is_behind = self._find_clouds_in_front(params, constants, centre)
            ebv, variance = (
                ebv + is_behind @ params["cloud_ebv"],
                variance + is_behind @ params["cloud_sigma"] ** 2,
            )
        return ebv, 0 * centre, variance

    def _find_clouds_in_front(self, params: Params, constants: Data, x: Any) -> Any:
        """Return 1 where a point is behind a cloud and otherwise 0, shape (..., points, clouds)."""
        cloud_x = pc_to_x(params["cloud_distance"], self.parallax)[..., None, :]
        return ((x[:, None] > cloud_x) & get_slot_mask(cloud_x, constants)).astype(float)

    def _evaluate_monotone(self, params: Params, constants: Data, x: Any) -> tuple[Any, Any]:
        """Return E(B-V) and its derivative in x, shape (..., points), from the first edge outwards."""
        xp = params["dust"].__array_namespace__()
        increments = compute_diffuse_increments(params, constants)
        edges = xp.asarray(pc_to_x(constants["edges"], self.parallax))
        ebv, slope = _sum_ramps(x, edges[:-1], edges[1:], increments[..., 1:])
        ebv, total = ebv + increments[..., :1], 1.0
        if "step_distance" in params:
            ratios = params["step_ratio"] * get_slot_mask(params["step_ratio"], constants)
            step_ebv, step_slope = _sum_ramps(x, *pc_to_x(compute_step_limits(params), self.parallax), ratios)
            ebv, slope, total = ebv + step_ebv, slope + step_slope, 1 + ratios.sum(axis=-1)
        scale = xp.asarray(params["ebv_far"] / total)[..., None]
        return scale * ebv, scale * slope

    def compute_curves(self, draws: Draws, edges: np.ndarray, distances_pc: np.ndarray) -> np.ndarray:
        """Evaluate the profile for each draw, in NumPy, without the zero point or any selection.

        Parameters
        ----------
        draws
            Draws by parameter name, shape (draws,).
        edges
            Cell edges in pc, increasing, shape (cells + 1,).
        distances_pc
            Increasing distances in pc, shape (distances,).

        Returns
        -------
        np.ndarray
            E(B-V) in mag, shape (draws, distances).
        """
        params, constants = stack_vector_draws(draws), build_constants(edges)
        x = pc_to_x(distances_pc, self.parallax)
        if self.name == "saturating":
            return evaluate_saturating(
                {name: params[name][:, None] for name in ("e_max", "alpha")}, distances_pc
            )
        if self.name == "monotone":
            ebv = self._evaluate_monotone(params, constants, x)[0] * np.minimum(distances_pc / edges[0], 1)
            return ebv + sample_extrapolations(edges[-1], distances_pc, len(ebv), np.random.default_rng(0))
        ebv = np.tile(params["ebv_0"][:, None], len(x))
        if "cloud_distance" in params:
            ebv += np.matvec(self._find_clouds_in_front(params, constants, x), params["cloud_ebv"])
        return ebv


def get_slot_mask(values: Any, constants: Data) -> Any:
    """Return which of the clouds or steps along the last axis of `values` are in use, shape (slots,)."""
    return np.arange(values.shape[-1]) < constants["used_slots"]


def compute_step_limits(params: Params) -> Any:
    """Return the near and the far end of each step in pc, shape (2, ..., steps)."""
    xp = params["step_distance"].__array_namespace__()
    half_ratio = xp.exp(xp.minimum(params["step_depth"] + _MIN_STEP_DEPTH, 4.0) / 2)
    return xp.stack([params["step_distance"] / half_ratio, params["step_distance"] * half_ratio])


def _sum_ramps(x: Any, low: Any, high: Any, rise: Any) -> tuple[Any, Any]:
    """Return the sum at `x` of ramps that gain `rise` from `low` to `high`, and its derivative."""
    xp = rise.__array_namespace__()
    fraction = (x[:, None] - low[..., None, :]) / (high - low)[..., None, :]
    is_inside = ((fraction >= 0) & (fraction < 1)).astype(float)
    return xp.matvec(xp.clip(fraction, 0, 1), rise), xp.matvec(is_inside, rise / (high - low))


def _insert_nodes(edges: Any, breaks: Any) -> Any:
    """Merge `breaks`, clipped to the range, into `edges`. Ranks compile to less code than a sort does."""
    if breaks is None:
        return edges
    xp = breaks.__array_namespace__()
    nodes = xp.concatenate([edges, xp.clip(breaks, edges[0], edges[-1])])
    is_earlier = np.tri(len(nodes), k=-1, dtype=bool)
    ranks = ((nodes < nodes[:, None]) | ((nodes == nodes[:, None]) & is_earlier)).sum(axis=1)
    return (np.arange(len(nodes))[:, None] == ranks).astype(float) @ nodes


def compute_diffuse_increments(params: Params, constants: Data) -> Any:
    """Compute the diffuse dust in front of the first edge and in each cell.

    Parameters
    ----------
    params
        ``dust``, ``beyond`` and optionally ``dust_trend``, with any leading axes.
    constants
        From `build_constants`.

    Returns
    -------
    array
        Shape (..., cells + 1), normalised so that the elements of ``dust`` sum to one.
    """
    xp, inner_count = params["dust"].__array_namespace__(), params["dust"].shape[-1]
    inner, outer = xp.exp(params["dust"]), xp.exp(params["beyond"])
    if "dust_trend" not in params:
        return xp.concatenate([inner / inner.sum(axis=-1, keepdims=True), outer], axis=-1)
    shares = constants["cell_lengths"] * xp.exp(params["dust_trend"] @ constants["trend_basis"])
    shares = shares / shares[..., : inner_count - 1].sum(axis=-1, keepdims=True)
    weights = xp.concatenate(
        [inner[..., :1], xp.concatenate([inner[..., 1:], outer], axis=-1) * shares], axis=-1
    )
    return weights / weights[..., :inner_count].sum(axis=-1, keepdims=True)


def sample_extrapolations(
    last_edge: float, distances_pc: np.ndarray, draw_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw the reddening that accrues beyond the stars, with slopes that are typical of Galactic dust.

    Parameters
    ----------
    last_edge
        Where the extrapolation starts, in pc.
    distances_pc
        Increasing distances in pc, shape (distances,).
    draw_count
        Number of draws.
    rng
        Random number generator.

    Returns
    -------
    np.ndarray
        E(B-V) in mag, shape (draw_count, distances); zero up to `last_edge`.
    """
    interval_count = int(np.ceil(np.log(max(distances_pc[-1] / last_edge, 1)) / np.log(1.2)))
    edges, (median, log_sd) = last_edge * 1.2 ** np.arange(1 + interval_count), _EXTRAPOLATION_SLOPE_PRIOR
    # Most of the variance is common to a draw's intervals, so the band spans both zero and much more dust.
    slopes = rng.lognormal(np.log(median), log_sd, draw_count) * rng.lognormal(
        0, 0.7, (interval_count, draw_count)
    )
    lengths = np.clip(distances_pc - edges[:-1, None], 0, np.diff(edges)[:, None])
    return np.minimum(slopes, _MAX_EXTRAPOLATION_SLOPE).T @ lengths


def stack_vector_draws(draws: Draws) -> dict[str, Any]:
    """Return `draws` by base name, with the elements of each vector parameter along a last axis."""
    return by_base(draws, lambda elements: np.stack(elements, axis=-1))


def evaluate_saturating(params: Mapping[str, Any], distances_pc: Any) -> Any:
    """Evaluate E = e_max (1 − exp(−s / alpha)) in mag, for ``alpha`` in kpc and distances s in pc."""
    ratio = -distances_pc / (1000 * params["alpha"])
    return -params["e_max"] * ratio.__array_namespace__().expm1(ratio)


def build_constants(edges: np.ndarray) -> dict[str, np.ndarray]:
    """Build the constants of `Profile.build_grid`.

    The log number of stars per magnitude of modulus is linear between knots that are evenly spaced in cell
    index.

    Parameters
    ----------
    edges
        Cell edges in pc, increasing, shape (cells + 1,).

    Returns
    -------
    dict[str, np.ndarray]
        ``edges``; ``log_widths`` and ``cell_lengths`` (pc), shape (cells,); ``hat_basis``, shape (cells,
        knots); ``trend_basis``, shape (trends, cells); and ``used_slots``, a limit on the clouds or steps.
    """
    log_edges = np.log(edges)
    centres = (log_edges[1:] + log_edges[:-1]) / 2
    knots = np.interp(np.linspace(0, len(edges) - 1, count_knots(edges)), np.arange(len(edges)), log_edges)
    hat_basis = [np.interp(centres, knots, basis_vector) for basis_vector in np.eye(len(knots))]
    separations = np.sqrt(3) * np.abs(centres - centres[:, None]) / _TREND_LENGTH
    covariance = _TREND_SD**2 * (1 + separations) * np.exp(-separations)  # Matérn 3/2
    covariance += _TREND_SLOPE_SD**2 * np.outer(centres, centres)
    # A constant has no effect, so it is projected out.
    inner_count = count_inner_edges(len(edges)) - 1
    projection = np.eye(len(centres)) - (np.arange(len(centres)) < inner_count) / inner_count
    variances, modes = np.linalg.eigh(projection @ covariance @ projection.T)
    modes = (modes * np.sign(modes[-1]) * np.sqrt(np.maximum(variances, 0))).T[::-1]
    return {
        "edges": edges,
        "log_widths": np.log(np.diff(log_edges)),
        "cell_lengths": np.diff(edges),
        "hat_basis": np.transpose(hat_basis),
        "trend_basis": modes[: count_trends(edges)].copy(),
        "used_slots": np.array(np.inf),
    }


def count_knots(edges: Any) -> int:
    """Return the number of ``crowding`` parameters for the cell `edges`."""
    return min(len(edges) - 1, KNOT_COUNT if len(edges) <= 33 else 2 * KNOT_COUNT - 1)


def count_trends(edges: Any) -> int:
    """Return the number of ``dust_trend`` parameters for the cell `edges`."""
    return min(len(edges) - 2, TREND_COUNT)
