"""Fitting a catalogue of independent objects: blocks, workers, checkpoints, stopping and the result."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from astroinfer.errors import InputError
from astroinfer.inference.convergence import ConvergenceThresholds, StoppingCriteria, check_object_convergence
from astroinfer.inference.importance.weights import ImportanceWeights
from astroinfer.inference.resampling import resample_systematic
from astroinfer.inference.results import InferenceResult
from astroinfer.runs.diagnostics import ConvergenceDiagnostics
from astroinfer.runs.objects import Objects
from astroinfer.runtime.checkpoints import run_checkpointed_step
from astroinfer.runtime.executor import LostResult, map_unordered
from astroinfer.runtime.threads import get_core_count

type Columns = dict[str, np.ndarray]
type BlockFitter = Callable[[Columns, int, int], tuple[Columns, Columns]]
"""Takes some rows' columns, a seed and a draw count. Returns a table, and draws of shape (rows, count)."""

MAX_OBJECTS = 2_000_000
_MAX_BLOCK_OBJECTS, _MAX_BLOCK_DRAWS = 64, 200_000
_MIN_OBJECTS_PER_WORKER = 1500  # repays the start-up of a process
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 192, 8192
_MIN_ESS_FRACTION = 0.2  # of the target, for an object to count as converged
_MAX_SCALED_DISTANCE = 3.0  # Kolmogorov-Smirnov distance, in units of its sampling scale


@dataclass(frozen=True)
class WeightedDraws(ImportanceWeights):
    """Importance draws of one object.

    Attributes
    ----------
    rows
        Shape (quantities, draws). The first row is the log weight.
    """

    rows: np.ndarray

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> Self:
        """Normalise the log weights in the first of `rows`, shape (quantities, draws)."""
        return cls.from_log_weights(rows[0], rows=rows)

    def extend(self, draw_batch: Callable[[int], np.ndarray], target_ess: float, max_draws: float) -> Self:
        """Add draws from the same proposal until their ESS reaches a target.

        Parameters
        ----------
        draw_batch
            Takes a number of draws, and returns their `rows`.
        target_ess, max_draws
            Sampling stops when either is reached.
        """
        draws = self
        while draws.ess < target_ess and (count := len(draws.weights)) < max_draws:
            required = min(count * min(1.02 * target_ess / max(draws.ess, 1) - 1, 2), max_draws - count)
            batch_count = int(required // _MAX_BATCH_SIZE) + 1
            size = max(int(required) // batch_count, _MIN_BATCH_SIZE)
            draws = self.from_rows(np.hstack([draws.rows, *(draw_batch(size) for _ in range(batch_count))]))
        return draws

    def draw_rows(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Return `size` equally weighted columns of `rows`, in random order."""
        return self.rows.take(rng.permutation(resample_systematic(self.weights, rng, size)), axis=1)


def make_object_rng(seed: int, measurements: np.ndarray) -> np.random.Generator:
    """Create a generator that does not depend on an object's row, or on the other objects.

    Parameters
    ----------
    seed
        That of the whole fit.
    measurements
        The object's own values. NaN is ignored.
    """
    digest = hashlib.blake2b(measurements[np.isfinite(measurements)].tobytes(), digest_size=8).digest()
    return np.random.default_rng([seed, int.from_bytes(digest)])


def has_few_draws(ess: np.ndarray, target_ess: float) -> np.ndarray:
    """Return the mask of objects whose effective sample size `ess` is far below `target_ess`."""
    return ess < _MIN_ESS_FRACTION * target_ess


def fit_objects(
    fit_block: BlockFitter,
    columns: Mapping[str, np.ndarray],
    stored_names: Sequence[str],
    units: Mapping[str, str],
    criteria: StoppingCriteria,
    rng: np.random.Generator,
) -> tuple[Objects, Columns]:
    """Fit every row of a table, in blocks, with checkpoints. A large table is shared among processes.

    Parameters
    ----------
    fit_block
        Fits some rows. It must be picklable, and should not hold the table.
    columns
        The table, with one row per object.
    stored_names
        The quantities of which each object keeps 32 to 512 draws.
    units
        The unit of each of the model's parameters. These are pooled over the objects.
    criteria
        The target ESS of each object, and the progress callback.
    rng
        The random generator.

    Returns
    -------
    objects : Objects
        The table of results, and the stored draws.
    pooled : dict of ndarray
        Draws of each parameter, shape (objects, draws).
    """
    count, seed = len(next(iter(columns.values()))), int(rng.integers(2**63))
    if count > MAX_OBJECTS:
        raise InputError(f"One run fits at most {MAX_OBJECTS:,} objects, not {count:,}. Split the table.")
    draw_count = int(1.5 * max(criteria.ess, 500))
    sizes = (
        dict.fromkeys(stored_names, int(np.clip(1e7 // count, 32, 512))),
        dict.fromkeys(units, min(draw_count, -(-2 * draw_count // count))),
    )
    stored, pooled = ({name: np.empty((count, n), np.float32) for name, n in size.items()} for size in sizes)
    block_size = max(1, min(_MAX_BLOCK_OBJECTS, _MAX_BLOCK_DRAWS // draw_count))
    completed: dict[int, tuple] = {}
    results: Iterator | None = None

    def get_block(start: int, seed: int) -> tuple:
        nonlocal results  # the workers start at the first block that has no checkpoint
        results = results or map_unordered(
            partial(_fit_and_thin, fit_block, seed, draw_count, sizes),
            (
                (first, {name: column[first : first + block_size] for name, column in columns.items()})
                for first in range(start, count, block_size)
            ),
            max(1, min(get_core_count(), (count - start) // _MIN_OBJECTS_PER_WORKER)),
        )
        while start not in completed:
            (first, _), result = next(results)
            if isinstance(result, LostResult):
                raise InputError(f"The workers died on the rows from {first + 1:,}. Give them more memory.")
            completed[first] = result
        return completed.pop(start)

    tables = []
    for start in range(0, count, block_size):
        criteria.progress("Fitting objects", start / count)
        table, *block_draws = run_checkpointed_step(get_block, start, seed)
        tables.append(table)
        for destination, draws in zip((stored, pooled), block_draws, strict=True):
            for name, values in draws.items():
                destination[name][start : start + block_size] = values
    table = {name: np.concatenate([block[name] for block in tables]) for name in tables[0]}
    return Objects(table, stored, units), pooled


def pool_objects(
    objects: Objects, pooled: Columns, target_ess: float, thresholds: ConvergenceThresholds
) -> InferenceResult:
    """Combine the fits of independent objects into one result.

    Parameters
    ----------
    objects, pooled
        As `fit_objects` returns them. The table has the columns ``ess`` and ``log_evidence``. An object
        without a posterior has NaN draws.
    target_ess, thresholds
        The criteria of convergence.

    Returns
    -------
    InferenceResult
        Its draws pool the objects that have a posterior, and its evidence is the product of theirs.
    """
    ess, is_fitted = objects.columns["ess"], np.isfinite(next(iter(pooled.values()))[:, 0])
    draws = {name: values[is_fitted].reshape(1, -1).astype(float) for name, values in pooled.items()}
    shape = next(iter(draws.values())).shape
    if failure_reason := check_object_convergence(~has_few_draws(ess[ess > 0], target_ess), thresholds):
        failure_reason += ", as when the measurements fit no model. Check them, or raise --budget"
    diagnostics = ConvergenceDiagnostics(float(min(ess[0], shape[1])) if len(ess) == 1 else None)
    # An object's ln Z has an error of about one over the square root of its effective sample size.
    evidence = {
        "value": float(objects.columns["log_evidence"][ess > 0].sum()),
        "error": float(np.sum(1 / ess[ess > 0]) ** 0.5),
    }
    return InferenceResult(
        "importance",
        draws,
        dict.fromkeys(draws, diagnostics),
        {"mode": np.zeros(shape, dtype=int)},
        failure_reason,
        objects=objects,
        log_evidence=evidence,
    )


def compare_marginals(
    draws: Mapping[str, np.ndarray], reference: Mapping[str, np.ndarray], sample_sizes: Sequence[float]
) -> str:
    """Check one sampler's draws against importance draws of the same posterior.

    Parameters
    ----------
    draws, reference
        Draws by name. Every quantity that varies in `reference` is compared.
    sample_sizes
        The effective sample sizes of the two.

    Returns
    -------
    str
        A failure reason if any marginal distribution differs, or else the empty string.
    """
    from scipy.stats import ks_2samp

    limit = _MAX_SCALED_DISTANCE * sum(1 / size for size in sample_sizes) ** 0.5
    for name in (name for name, values in reference.items() if np.ptp(values) > 0):
        distance = ks_2samp(draws[name].ravel(), reference[name].ravel(), method="asymp").statistic
        if distance > limit:
            return (
                f"the distribution function of {name} differs from that of importance sampling by "
                f"{distance:.2f} (limit {limit:.2f}), as when a mode is missed. Use --sampler auto"
            )
    return ""


def _fit_and_thin(
    fit_block: BlockFitter, seed: int, draw_count: int, sizes: Sequence[Mapping[str, int]], block: tuple
) -> tuple:
    """Fit `block`, a first row and columns. Return its table, and the leading draws for each of `sizes`."""
    table, draws = fit_block(block[1], seed, draw_count)
    return table, *({name: draws[name][:, :n].copy() for name, n in size.items()} for size in sizes)
