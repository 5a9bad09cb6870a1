"""Summaries of the draws: the profile's credible band, separate modes, and unconstrained parameters."""

from typing import Any

import numpy as np

from astroinfer.sdk import QUANTILES, Draws, Objects, compute_diagnostics, statistics
from astroinfer_extinction.model.profiles import Profile, compute_step_limits, stack_vector_draws
from astroinfer_extinction.model.stars import Stars

_BAND_POINT_COUNT, _BAND_DRAW_COUNT = 160, 2000
_BREAK_LEVELS = np.array(
    [0, 0.005, 0.01, 0.025, 0.05, *np.linspace(0.08, 0.92, 22), 0.95, 0.975, 0.99, 0.995, 1]
)
_MIN_MODE_WEIGHT, _MIN_LOG_DISTANCE_GAP = 0.01, 0.08


def thin_draws(draws: Draws, max_count: int) -> dict[str, np.ndarray]:
    """Flatten draws and thin them evenly.

    Parameters
    ----------
    draws
        Posterior draws by parameter name.
    max_count
        Maximum number of draws to return.

    Returns
    -------
    dict[str, np.ndarray]
        One-dimensional draws by name.
    """
    return {name: values.ravel()[:: -(-values.size // max_count)] for name, values in draws.items()}


def compute_profile_band(profile: Profile, edges: np.ndarray, draws: Draws, stars: Stars) -> dict[str, Any]:
    """Compute the profile's quantiles against distance.

    Parameters
    ----------
    profile
        The profile law and the distance variable.
    edges
        Cell edges in pc, increasing, shape (cells + 1,).
    draws
        Posterior draws by parameter name.
    stars
        The measurements.

    Returns
    -------
    dict[str, Any]
        ``distance`` in pc, each quantile in mag, and ``reliable``, the range with stars on both sides.
    """
    distances_pc = np.geomspace(edges[0], 2 * edges[-1], _BAND_POINT_COUNT)
    draws = thin_draws(draws, _BAND_DRAW_COUNT)
    params = stack_vector_draws(draws)
    # Further points resolve each cloud or step, so that the band can be interpolated.
    breaks = (
        compute_step_limits(params)
        if "step_distance" in params
        else params.get("cloud_distance", np.zeros((1, 0)))
    )
    break_quantiles = (
        np.quantile(np.vstack(breaks) if breaks.ndim == 3 else breaks, _BREAK_LEVELS, axis=0)
        if breaks.size
        else []
    )
    distances_pc = np.union1d(distances_pc, np.clip(break_quantiles, *distances_pc[[0, -1]]))
    distances_pc = np.unique(distances_pc.round(3))
    quantiles = np.quantile(
        profile.compute_curves(draws, edges, distances_pc), list(QUANTILES.values()), axis=0
    )
    table = dict(zip(QUANTILES, quantiles.round(5).tolist(), strict=True))
    return {"distance": distances_pc.tolist(), **table, "reliable": list(stars.get_reliable_range())}


def label_modes(draws: Draws) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """Assign draws to modes by the gaps in each cloud distance.

    Parameters
    ----------
    draws
        Posterior draws by parameter name.

    Returns
    -------
    labels : ndarray
        Mode index of each draw, by decreasing weight, with the shape of the draws.
    table : list
        Weight, its error and distance statistics of each mode; empty if there is only one.
    """
    names = [name for name in draws if name.startswith("cloud_distance[")]
    segment_indices = {
        name: np.searchsorted(_find_gaps(np.log(draws[name].ravel())), np.log(draws[name])) for name in names
    }
    segment_indices = {name: segment for name, segment in segment_indices.items() if segment.any()}
    labels = np.zeros(draws["sigma_e"].shape, int)
    for segment in segment_indices.values():
        labels = np.unique(labels * (segment.max() + 1) + segment, return_inverse=True)[1].reshape(
            labels.shape
        )
    counts = np.bincount(labels.ravel())
    if len(counts) == 1 or np.sum(counts > _MIN_MODE_WEIGHT * labels.size) == 1:
        return 0 * labels, []
    # The rarest combinations are merged, since the core supports at most eight modes.
    labels = np.minimum(np.argsort(np.argsort(-counts, kind="stable"))[labels], 7)
    table = []
    for label in range(labels.max() + 1):
        in_mode = labels == label
        weight = in_mode.mean()
        error = np.sqrt(weight * (1 - weight) / (compute_diagnostics(in_mode.astype(float)).ess_bulk or 1))
        mode_statistics = {name: statistics(draws[name][in_mode]) for name in segment_indices}
        table.append({"weight": float(weight), "weight_error": float(error), "parameters": mode_statistics})
    return labels, table


def _find_gaps(values: np.ndarray) -> list[float]:
    """Return the midpoints of nearly empty intervals wider than both sides' summed interquartile ranges."""
    sorted_values = np.sort(values)
    window, min_count = max(1, len(values) // 200), max(10, int(_MIN_MODE_WEIGHT * len(values)))
    if len(values) < 2 * min_count + window + 1 or not np.ptp(values):
        return []
    gaps = (sorted_values[window:] - sorted_values[:-window])[min_count:-min_count]
    i = min_count + int(gaps.argmax())
    near, far = sorted_values[: i + 1], sorted_values[i + window :]
    widths = sum(np.ptp(np.quantile(segment, [0.25, 0.75])) for segment in (near, far))
    if gaps.max() < max(widths, _MIN_LOG_DISTANCE_GAP):
        return []
    return [*_find_gaps(near), (near[-1] + far[0]) / 2, *_find_gaps(far)]


def build_notes(stars: Stars, reliable_range: list[float], draws: Draws, objects: Objects) -> list[str]:
    """Describe the constrained range, the unconstrained parameters and the outliers.

    Parameters
    ----------
    stars
        The measurements.
    reliable_range
        Its two ends, in pc.
    draws
        Posterior draws by parameter name.
    objects
        The table of stars.

    Returns
    -------
    list[str]
        Notes for the summary.
    """
    near, far = stars.get_reliable_range()
    notes = [
        f"The stars constrain the profile from {near:.4g} to {far:.4g} pc; outside, it follows the prior."
    ]
    if reliable_range[1] < far:
        notes[0] = (
            f"The profile is reliable from {near:.4g} to {reliable_range[1]:.4g} pc. Farther out, reddened "
            "stars appear to be missing, as under a magnitude limit, so it is probably too low."
        )
    for i, name in enumerate(name for name in draws if name.startswith("step_distance[")):
        total = 1 + sum(values for key, values in draws.items() if key.startswith("step_ratio["))
        low, median, high = np.quantile(draws[name], [0.16, 0.5, 0.84])
        ebv = np.median(draws["ebv_far"] * draws[f"step_ratio[{i}]"] / total)
        notes.append(f"The reddening steps by {ebv:.2g} mag at {median:.4g} pc ({low:.4g} to {high:.4g}).")
    if "alpha" in draws and np.ptp(draws["alpha"]):
        low, high = 1000 * np.quantile(draws["alpha"], [0.16, 0.84])
        if high > far and high > 2 * low:
            notes.append(
                "alpha and e_max are not constrained, only their ratio: the reddening does not level off "
                "among these stars."
            )
        elif low < near / 3:
            notes.append(
                "alpha is not constrained from below: the reddening has levelled off at the first star."
            )
    for name in (name for name in draws if name.startswith("cloud_distance[")):
        low, high = np.quantile(draws[name], [0.025, 0.975])
        if np.log(high / low) > 0.5 * np.log(far / near) > 0:
            notes.append(f"{name} is not constrained: 95% of it spans {low:.4g} to {high:.4g} pc.")
    for name in (name for name in draws if "sigma" in name and np.ptp(draws[name])):
        low, median, high = np.quantile(draws[name], [0.025, 0.5, 0.975])
        if median > 4 * low and median / low > high / median:
            notes.append(
                f"{name} has only an upper limit, about {high:.2g}; below that it follows its prior."
            )
    if outlier_count := int((objects.columns["flag"] != "").sum()):
        notes.append(
            f"{outlier_count:,} of the {len(stars):,} stars are probably outliers; --objects flags them."
        )
    return notes
