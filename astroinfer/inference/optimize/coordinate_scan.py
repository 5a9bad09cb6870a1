"""A global search along one narrow coordinate with many peaks, such as a period or a line's wavelength.

The grid spans the prior, and is refined wherever the likelihood oscillates from point to point. One Newton
step in the other coordinates then scores each point, which fits linear amplitudes exactly.
"""

from typing import NamedTuple

import numpy as np

from astroinfer.model.modes import Mode
from astroinfer.model.posterior import Posterior

_BLOCK_INTERVALS, _INITIAL_BLOCKS = 32, 4
_MAX_RESOLVED_TURNS = 11  # of a block's 31 inner points. Independent values give 21 ± 2.3.
_MIN_RUGGED_PEAKS = 5
_EDGE_PROBABILITY = 1e-6
_MAX_STEP = 1.5
_BATCH_SIZE, _SAMPLE_SIZE = 4096, 64


class Scan(NamedTuple):
    """The result of `scan_coordinate`.

    Attributes
    ----------
    starts
        The peaks, by decreasing score, shape (peaks, d). There are none if the profile is smooth.
    is_resolved
        Whether the grid resolves the profile.
    """

    starts: np.ndarray
    is_resolved: bool = True


def scan_coordinate(
    posterior: Posterior, mode: Mode, index: int, max_points: int, peak_count: int, rng: np.random.Generator
) -> Scan:
    """Scan one coordinate over its prior, with the others at a mode.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    mode
        The best mode so far.
    index
        The coordinate.
    max_points, peak_count
        The largest size of the grid, and the number of peaks to return.
    rng
        Jitters the grid, so that it cannot alias.
    """

    def build_points(levels: np.ndarray) -> np.ndarray:
        points = np.tile(mode.position, (len(levels), 1))
        points[:, index] = np.log(levels / (1 - levels))
        return points

    def evaluate_levels(levels: np.ndarray) -> np.ndarray:
        batches = np.array_split(levels.ravel(), 1 + levels.size // _BATCH_SIZE)
        values = [posterior.evaluate_densities(build_points(batch)).log_likelihood for batch in batches]
        return np.nan_to_num(np.concatenate(values), nan=-1e300, neginf=-1e300).reshape(levels.shape)

    count = _INITIAL_BLOCKS * _BLOCK_INTERVALS
    grid = (np.arange(count + 1) + np.pad(rng.uniform(-0.2, 0.2, count - 1), 1)) / count
    grid = np.clip(grid, _EDGE_PROBABILITY, 1 - _EDGE_PROBABILITY)
    profile = evaluate_levels(grid)
    if _count_turns(profile) < 2 * _MIN_RUGGED_PEAKS:
        return Scan(np.zeros((0, posterior.size)))
    all_levels, blocks = [grid], _split_blocks(np.array([grid, profile])[:, None])
    while (blocks := blocks[:, _count_turns(blocks[1]) > _MAX_RESOLVED_TURNS]).size:
        if (count := count + blocks.shape[1] * _BLOCK_INTERVALS) > max_points:
            break
        spacing = np.diff(blocks[0])
        all_levels.append(midpoints := blocks[0, :, :-1] + spacing * rng.uniform(0.4, 0.6, spacing.shape))
        refined = np.empty((2, blocks.shape[1], 2 * _BLOCK_INTERVALS + 1))
        refined[..., ::2], refined[..., 1::2] = blocks, [midpoints, evaluate_levels(midpoints)]
        blocks = _split_blocks(refined)

    levels = np.sort(np.concatenate([array.ravel() for array in all_levels]))
    step_matrix = _select_step_matrix(posterior, mode, index, build_points(rng.choice(levels, _SAMPLE_SIZE)))
    batches = np.array_split(levels, 1 + len(levels) // _BATCH_SIZE)
    scores = np.concatenate([_take_step(posterior, step_matrix, build_points(batch))[1] for batch in batches])
    padded = np.pad(scores, 1, constant_values=-np.inf)
    peaks = np.flatnonzero((scores > padded[:-2]) & (scores >= padded[2:]))
    points = build_points(levels[peaks[np.argsort(-scores[peaks])[:peak_count]]])
    return Scan(_take_step(posterior, step_matrix, points)[0] if len(points) else points, not blocks.size)


def _count_turns(values: np.ndarray) -> np.ndarray:
    """Count the local extrema along the last axis, ignoring changes as small as rounding errors."""
    changes = np.diff(values)
    signs = np.sign(changes) * (np.abs(changes) > 1e-11 * (1 + np.abs(values[..., 1:])))
    return np.count_nonzero(signs[..., 1:] * signs[..., :-1] < 0, axis=-1)


def _split_blocks(rows: np.ndarray) -> np.ndarray:
    """Split levels and values, shape (2, n, 32 k + 1), into blocks that share their ends: (2, n k, 33)."""
    windows = np.lib.stride_tricks.sliding_window_view(rows, _BLOCK_INTERVALS + 1, axis=-1)
    return windows[:, :, ::_BLOCK_INTERVALS].reshape(2, -1, _BLOCK_INTERVALS + 1)


def _select_step_matrix(posterior: Posterior, mode: Mode, index: int, points: np.ndarray) -> np.ndarray:
    """Return the inverse curvature over the coordinates whose Newton step improves `points`; shape (d, d).

    A noise scale is left out, since its step would absorb the misfit that the amplitudes' step removes. For a
    diagonal scale, the result is the diagonal.
    """
    is_moved = np.arange(posterior.size) != index
    if mode.scale.ndim == 1:
        return is_moved * mode.scale**2
    inverse = np.linalg.inv(mode.scale)

    def build_matrix(mask: np.ndarray) -> np.ndarray:
        matrix, root = np.zeros((posterior.size,) * 2), np.linalg.inv(np.linalg.qr(inverse[:, mask]).R)
        matrix[np.ix_(mask, mask)] = root @ root.T
        return matrix

    def compute_score(mask: np.ndarray) -> float:
        return float(np.median(_take_step(posterior, build_matrix(mask), points)[1]))

    best_score = compute_score(is_moved)
    for other in np.flatnonzero(is_moved):
        mask = is_moved & (np.arange(posterior.size) != other)
        if (score := compute_score(mask)) > best_score:
            is_moved, best_score = mask, score
    return build_matrix(is_moved)


def _take_step(
    posterior: Posterior, step_matrix: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the better of each point and its Newton step, and the log density there."""
    evaluation = posterior.evaluate(points)
    gradients = np.nan_to_num(evaluation.gradient, posinf=0.0, neginf=0.0)
    steps = gradients @ step_matrix if step_matrix.ndim == 2 else gradients * step_matrix
    moved = points + np.clip(steps, -_MAX_STEP, _MAX_STEP)
    before, after = (
        np.nan_to_num(item.log_density, nan=-np.inf)
        for item in (evaluation, posterior.evaluate_densities(moved))
    )
    return np.where((after > before)[:, None], moved, points), np.maximum(before, after)
