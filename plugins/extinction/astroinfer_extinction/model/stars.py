"""The stars of a sightline, and the distance cells that cover them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from astroinfer.sdk import InputError, Problem, kpc_of, modulus_of

# Maximum offset of a star from the allowed distances, in units of its error.
MAX_DISTANCE_SIGMAS = 6.0
MODULUS_PER_LOG_DISTANCE = 5 / np.log(10)
_MIN_MODULUS_ERROR = 0.01  # mag; no cloud is thinner than half a percent of its distance
MIN_MODULUS, MAX_MODULUS = -5.0, 25.0  # moduli of 1 pc and 1 Mpc


@dataclass(frozen=True)
class Stars:
    """Distance and reddening measurements with Gaussian errors; arrays have shape (stars,).

    Attributes
    ----------
    x, x_error
        The distance modulus in mag or, if `parallax`, minus the parallax in mas; and its error. Either
        increases with distance.
    ebv, ebv_error
        E(B-V) and its error, in mag.
    correlation
        Correlation of the errors of `x` and `ebv`.
    parallax
        Whether `x` is minus the parallax.
    """

    x: np.ndarray
    x_error: np.ndarray
    ebv: np.ndarray
    ebv_error: np.ndarray
    correlation: np.ndarray
    parallax: bool

    @classmethod
    def from_columns(cls, columns: Mapping[str, np.ndarray]) -> Stars:
        """Build the measurements from prepared columns.

        The error of a ``distance`` is treated as fractional, so that no distance is negative.

        Parameters
        ----------
        columns
            Columns by role, from `prepare_problem`.

        Returns
        -------
        Stars
            The measurements, with the error floor added in quadrature.
        """
        correlation = columns.get("correlation", -columns.get("parallax_correlation", 0 * columns["ebv"]))
        if "parallax" in columns:
            x, error = -columns["parallax"], columns["parallax_error"]
        elif "distmod" in columns:
            x, error = columns["distmod"], columns["distmod_error"]
        else:
            x, error = modulus_of(columns["distance"]), columns["distance_error"] / columns["distance"]
            error = MODULUS_PER_LOG_DISTANCE * error
        error_floor = _MIN_MODULUS_ERROR * (
            np.abs(x) / MODULUS_PER_LOG_DISTANCE if "parallax" in columns else 1
        )
        total_error = np.hypot(error, error_floor)
        correlation = correlation * error / total_error
        return cls(x, total_error, columns["ebv"], columns["ebv_error"], correlation, "parallax" in columns)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: Any) -> Stars:
        arrays = (self.x, self.x_error, self.ebv, self.ebv_error, self.correlation)
        x, x_error, ebv, ebv_error, correlation = (array[index] for array in arrays)
        return Stars(x, x_error, ebv, ebv_error, correlation, self.parallax)

    def estimate_modulus(self, sigma_offset: float = 0.0) -> np.ndarray:
        """Estimate each star's distance modulus.

        A parallax below its error is raised to about that error, where it stops constraining the distance.

        Parameters
        ----------
        sigma_offset
            Outward offset, in units of `x_error`.

        Returns
        -------
        np.ndarray
            Moduli in mag, shape (stars,).
        """
        x = self.x + sigma_offset * self.x_error
        if self.parallax:
            x = modulus_of(1 / np.maximum(-x, self.x_error / (1 + max(sigma_offset, 0))))
        return np.clip(x, MIN_MODULUS, MAX_MODULUS)

    def get_reliable_range(self) -> tuple[float, float]:
        """Return the distance range that has stars on both sides.

        Returns
        -------
        tuple[float, float]
            Distances in pc with five stars, or a twentieth of them if that is fewer, in front and behind.
        """
        sorted_moduli, skip_count = np.sort(self.estimate_modulus()), min(4, len(self) // 20)
        return float(modulus_to_pc(sorted_moduli[skip_count])), float(
            modulus_to_pc(sorted_moduli[-1 - skip_count])
        )


def modulus_to_pc(modulus: Any) -> Any:
    """Convert distance moduli to distances.

    Parameters
    ----------
    modulus
        Distance moduli in mag.

    Returns
    -------
    array
        Distances in pc.
    """
    return 1000 * kpc_of(modulus)


def pc_to_x(distances_pc: Any, parallax: bool) -> Any:
    """Convert distances to the measured variable x, in NumPy or JAX.

    Parameters
    ----------
    distances_pc
        Distances in pc.
    parallax
        If true, x is minus the parallax in mas; otherwise it is the distance modulus in mag.

    Returns
    -------
    array
        x, with the shape of `distances_pc`.
    """
    return (
        -1000 / distances_pc
        if parallax
        else MODULUS_PER_LOG_DISTANCE * distances_pc.__array_namespace__().log(distances_pc / 10)
    )


def x_to_pc(x: Any, parallax: bool) -> Any:
    """Convert the measured variable x to distances; the inverse of `pc_to_x`.

    Parameters
    ----------
    x
        Values of the measured variable.
    parallax
        If true, x is minus the parallax in mas; otherwise it is the distance modulus in mag.

    Returns
    -------
    array
        Distances in pc.
    """
    return -1000 / x if parallax else modulus_to_pc(x)


def estimate_profile(stars: Stars, moduli: np.ndarray) -> np.ndarray:
    """Estimate a non-decreasing profile from the medians of groups of consecutive stars.

    Parameters
    ----------
    stars
        The measurements.
    moduli
        Distance moduli in mag, shape (n,).

    Returns
    -------
    np.ndarray
        E(B-V) in mag, shape (n,).
    """
    star_moduli = stars.estimate_modulus()
    groups = np.array_split(np.argsort(star_moduli), int(np.clip(len(stars) ** 0.5 / 1.2, 2, 100)))
    median_moduli, median_ebv = np.transpose(
        [(np.median(star_moduli[group]), np.median(stars.ebv[group])) for group in groups]
    )
    median_ebv = (np.maximum.accumulate(median_ebv) + np.minimum.accumulate(median_ebv[::-1])[::-1]) / 2
    return np.interp(moduli, median_moduli, np.maximum(median_ebv, 0))


def count_inner_edges(edge_count: int) -> int:
    """Count the edges that have enough stars behind them to constrain the reddening.

    Parameters
    ----------
    edge_count
        Total number of edges.

    Returns
    -------
    int
        The number of inner edges.
    """
    return edge_count - max(1, edge_count // 6)


def compute_cell_edges(stars: Stars, cell_count: int, limits: list[float] | None = None) -> list[float]:
    """Compute edges that cover every star, denser where stars are dense or the reddening rises.

    Parameters
    ----------
    stars
        The measurements.
    cell_count
        Number of cells.
    limits
        First and last edge in pc; by default from the data.

    Returns
    -------
    list[float]
        The ``cell_count + 1`` edges in pc.
    """
    star_moduli = np.sort(stars.estimate_modulus())
    if limits:
        low, high = modulus_of(np.array(limits) / 1000)
    elif not np.ptp(star_moduli):  # the placeholders of a simulation
        low, high = star_moduli[0] - 3.5, star_moduli[0] + 3.5
    else:
        # Quantiles keep stars with very large errors, which fit any distance, from extending the range.
        low = min(np.quantile(stars.estimate_modulus(-2), 0.02), star_moduli[0]) - 0.3
        high = max(np.quantile(stars.estimate_modulus(2), 0.98), star_moduli[-1]) + 0.3
    modulus_grid = np.linspace(low, high, 2000)
    measure = np.linspace(0, 1, len(modulus_grid))
    if np.ptp(star_moduli):
        ebv_estimate = estimate_profile(stars, modulus_grid)
        # A narrow cell would bias a sharp cloud towards it, so the cell widths are smoothed.
        smoothing_width = np.median(stars.estimate_modulus(0.5) - stars.estimate_modulus(-0.5)) / 2 + 0.02
        shifts = smoothing_width * np.linspace(-2.5, 2.5, 41)
        weights = np.exp(-((shifts / smoothing_width) ** 2) / 2)
        ebv_estimate = np.average(
            [np.interp(modulus_grid + shift, modulus_grid, ebv_estimate) for shift in shifts],
            axis=0,
            weights=weights,
        )
        noise = np.median(stars.ebv_error) / len(stars) ** 0.25
        levels = np.linspace(0, 1, 17)
        measure += np.interp(modulus_grid, np.quantile(star_moduli, levels), levels) + ebv_estimate / (
            np.ptp(ebv_estimate) + 3 * noise
        )
    background_count = min(max(20, len(stars) // 20), len(stars) // 4)
    anchor = (
        np.interp(np.sort(stars.estimate_modulus(-0.5))[-1 - background_count], modulus_grid, measure)
        if np.ptp(star_moduli)
        else 0.85
    )
    ends = measure[0] + np.ptp(measure) * np.array([0, 0.4, 0.95, 1])
    measure_knots = [ends[0], np.clip(anchor, ends[1], ends[2]), ends[3]]
    edges = np.interp(
        np.interp(
            np.arange(cell_count + 1), [0, count_inner_edges(cell_count + 1) - 1, cell_count], measure_knots
        ),
        measure,
        modulus_grid,
    )
    min_offsets = min(_MIN_MODULUS_ERROR, (high - low) / cell_count) * np.arange(cell_count + 1)
    return [
        float(f"{edge:.5g}")
        for edge in modulus_to_pc(np.maximum.accumulate(edges - min_offsets) + min_offsets)
    ]


def check_edges_cover_stars(problem: Problem) -> None:
    """Raise an InputError if a star of `problem` lies over MAX_DISTANCE_SIGMAS errors outside the edges."""
    stars, edges = Stars.from_columns(problem.data.columns), np.array(problem.options["edges"])
    low, high = pc_to_x(edges[[0, -1]], stars.parallax)
    outside_indices = np.flatnonzero(
        np.maximum(low - stars.x, stars.x - high) > MAX_DISTANCE_SIGMAS * stars.x_error
    )
    if len(outside_indices):
        raise InputError(
            f"{len(outside_indices):,} stars, such as number {outside_indices[0] + 1}, cannot lie between "
            f"the edges, {edges[0]:g} and {edges[-1]:g} pc. Fit all the stars together with the option "
            "edges wider or left out."
        )
