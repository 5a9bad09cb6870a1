"""The evidence of a sampled posterior, by bridge sampling of each of its modes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from astroinfer.inference.hierarchical.selection_normaliser import get_log_likelihood_error
from astroinfer.inference.importance.bridge_sampling import Evidence, bridge, fit_gaussian
from astroinfer.inference.target import Target, sample_angle_periods
from astroinfer.model.modes import Mode
from astroinfer.model.posterior import Posterior

_MIN_DRAWS = 40  # per coordinate, to bridge a mode separately


def split_by_mode(
    posterior: Posterior, points: np.ndarray, mode_labels: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return the coordinates of each mode's draws, by decreasing weight, with angles unwrapped.

    Parameters
    ----------
    posterior
        The density that was sampled.
    points, mode_labels
        The draws' coordinates, shape (..., d), and the index of each one's mode.
    rng
        The random generator.
    """
    points, labels = points.reshape(-1, posterior.size), mode_labels.ravel()
    mode_points = (points[labels == label] for label in np.unique(labels))
    return [
        sample_angle_periods(z, np.angle(np.exp(1j * z).mean(axis=0)), posterior.space.angles, rng)
        for z in mode_points
    ]


def fit_modes(mode_points: list[np.ndarray]) -> list[Mode]:
    """Fit a Gaussian to each array of `split_by_mode`. One with too few draws has the first's covariance."""
    return [
        Mode(
            z.mean(axis=0), fit_gaussian(z if len(z) > 5 * z.shape[1] else mode_points[0])[1], np.log(len(z))
        )
        for z in mode_points
    ]


def estimate_bridge_evidence(
    posterior: Posterior,
    modes: list[Mode],
    mode_points: list[np.ndarray],
    mode_labels: np.ndarray,
    details: Mapping[str, Any],
    rng: np.random.Generator,
) -> Evidence:
    """Estimate ln Z, summed over the modes and the permutations of exchangeable labels.

    Parameters
    ----------
    posterior
        The density that was sampled.
    modes, mode_points
        From `fit_modes` and `split_by_mode`.
    mode_labels
        The index of each draw's mode.
    details
        The fit's `Run.details`, with the modes' weights and the error of any selection integral.
    rng
        The random generator.
    """
    posterior.require_proper_prior("The evidence")
    sizes = np.array([len(points) for points in mode_points])
    large_modes = [i for i, size in enumerate(sizes) if i == 0 or size >= _MIN_DRAWS * posterior.size]
    # Fewer for large data sets.
    max_draws = int(np.clip(2e8 / len(posterior.likelihood) / posterior.size, 200, 4000))
    mode_evidences = [
        bridge(Target(posterior, modes[i], modes[:i] + modes[i + 1 :]), mode_points[i], rng, max_draws)
        for i in large_modes
    ]
    values, errors = np.transpose(mode_evidences)
    total = np.logaddexp.reduce(values)
    # Small modes contribute through their weights, which the fit estimated by bridge sampling.
    mode_table = details.get("modes", [{"weight": 1.0}])
    labels = np.unique(mode_labels)[large_modes]
    small_mode_errors = [mode["weight_error"] for label, mode in enumerate(mode_table) if label not in labels]
    value = total - np.log(sum(mode_table[label]["weight"] for label in labels))
    error = np.linalg.norm(
        [*(errors * np.exp(values - total)), *small_mode_errors, get_log_likelihood_error(details)]
    )
    return Evidence(float(value + details.get("log_copies", 0)), float(error))
