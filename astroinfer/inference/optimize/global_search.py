"""The mode search for a user's model: multi-start optimisation, then scans of narrow coordinates."""

from collections.abc import Callable
from functools import partial

import numpy as np

from astroinfer.errors import InputError, ModelError
from astroinfer.inference.optimize import subsampled_mode_search
from astroinfer.inference.optimize.coordinate_scan import scan_coordinate
from astroinfer.inference.optimize.lbfgs import maximise_lbfgs
from astroinfer.inference.optimize.newton import find_mode
from astroinfer.inference.optimize.ridges import describe_ridge
from astroinfer.inference.target import MAX_MODES
from astroinfer.model.modes import Mode, ModeSearchResult, deduplicate_modes
from astroinfer.model.posterior import Posterior
from astroinfer.model.whole_data import WholeDataLikelihood

_MAX_NEWTON_SIZE = 40
_CANDIDATE_COUNT, _LBFGS_STARTS, _LBFGS_EVALUATIONS, _PROBE_COUNT = 128, 6, 60, 8
_MAX_NARROW_WIDTH, _MAX_SCANNED_WIDTH = 0.03, 0.5  # in coordinates whose priors have widths of 1 to 2
_MAX_CHEAP_COST = 10_000
_MAX_SCANNED_COORDINATES, _MAX_SCANS = 16, 4
_SCAN_COST, _MIN_SCAN_POINTS, _MAX_SCAN_POINTS = 2e8, 4096, 400_000
_PEAK_COUNT, _MAX_POOR_PEAKS, _NEGLIGIBLE_LOG_MASS = 24, 6, 20.0
# Under noise, the peaks beyond those optimised hold about five times the mass of those beyond `MAX_MODES`.
_MAX_TAIL_WEIGHT = 0.004


def needs_pilot(posterior: Posterior) -> bool:
    """Return whether `search_modes` gives only starts for `run_pilot`, as the Laplace approximation fails."""
    likelihood = posterior.likelihood
    is_suitable = isinstance(likelihood, WholeDataLikelihood) and likelihood.traceable
    return is_suitable and (posterior.size > _MAX_NEWTON_SIZE or bool(posterior.is_centring_adaptive.any()))


def search_modes(posterior: Posterior, rng: np.random.Generator) -> ModeSearchResult:
    """Find the modes of a user's model.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    rng
        The random generator.

    Returns
    -------
    ModeSearchResult
        The distinct modes; or, if the posterior `needs_pilot`, local maxima with diagonal scales.
    """
    is_whole_data, is_large = isinstance(posterior.likelihood, WholeDataLikelihood), needs_pilot(posterior)
    tolerant = posterior.with_likelihood(tolerates_nan=True)
    starts = posterior.draw_starts(rng, _CANDIDATE_COUNT) if is_whole_data else np.zeros((0, posterior.size))
    log_densities = _evaluate_starts(posterior, starts) if is_whole_data else np.zeros(0)
    optimise = partial(_find_maximum, tolerant, rng) if is_large else partial(find_mode, tolerant)
    if is_large:
        modes = [optimise(starts[index]) for index in np.argsort(-log_densities)[:_LBFGS_STARTS]]
    else:
        modes = list(subsampled_mode_search.search_modes(tolerant if is_whole_data else posterior, rng).modes)
    modes, failure_reason = _scan_narrow_coordinates(tolerant, _rank_modes(posterior, modes), optimise, rng)
    return ModeSearchResult(
        tuple(modes), failure_reason, ridge="" if is_large else describe_ridge(posterior, modes[0])
    )


def _evaluate_starts(posterior: Posterior, starts: np.ndarray) -> np.ndarray:
    """Return the log density at `starts`, which is −∞ where it is unusable; raise if it is so at all."""
    try:
        evaluation = posterior.evaluate_densities(starts)
    except InputError:
        raise
    except (ValueError, NotImplementedError) as error:
        raise ModelError(
            f"JAX cannot differentiate the model: {str(error).partition(chr(10))[0].rstrip('.')}. Use "
            "jax.lax.scan for loops; or, for a log_likelihood, set traceable = False."
        ) from error
    is_usable = np.isfinite(evaluation.log_density) & np.isfinite(evaluation.gradient).all(axis=1)
    if np.isfinite(evaluation.log_density).any() and not is_usable.any():
        raise ModelError(
            "The gradient of the model is NaN at every point tried. Look for a NaN in the unused branch of "
            "jnp.where, a masked blank, or the square root of zero."
        )
    if np.isnan(evaluation.log_likelihood).all():
        posterior.check(evaluation)
    if not is_usable.any():
        explain = posterior.likelihood.explain
        raise ModelError(
            "The likelihood is zero at every point tried. "
            f"{explain({}, {}) if explain else 'Check the priors.'}"
        )
    return np.where(is_usable, evaluation.log_density, -np.inf)


def _rank_modes(posterior: Posterior, modes: list[Mode]) -> list[Mode]:
    if needs_pilot(posterior):
        return sorted(modes, key=lambda mode: -mode.log_mass)
    return deduplicate_modes(modes, posterior.space.angles)


def _find_maximum(posterior: Posterior, rng: np.random.Generator, z: np.ndarray) -> Mode:
    """Approach a maximum by L-BFGS. The result has a diagonal scale, and the log density as its mass."""

    def evaluate_point(point: np.ndarray) -> tuple[float, np.ndarray]:
        evaluation = posterior.evaluate(point[None])
        is_usable = np.isfinite(evaluation.gradient).all()
        return evaluation.log_density[0] if is_usable else -np.inf, evaluation.gradient[0]

    def estimate_scale(point: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Equilibrate the Hessian, from its products with random signs."""
        for _ in range(3):
            steps = 1e-4 * scale * rng.choice([-1.0, 1.0], (_PROBE_COUNT, len(point)))
            gradients = posterior.evaluate(np.vstack([point, point + steps])).gradient
            norms = np.sqrt((((gradients[1:] - gradients[0]) * scale / 1e-4) ** 2).mean(axis=0))
            scale = np.minimum(scale / np.sqrt(np.where(np.isfinite(norms), norms + 1e-12, 1e4)), 1.0)
        return scale

    scale, log_density = estimate_scale(z, np.full(len(z), 1e-2)), -np.inf
    for _ in range(4):
        previous = log_density
        z, log_density, _ = maximise_lbfgs(evaluate_point, z, scale, 0.1, _LBFGS_EVALUATIONS)
        scale = estimate_scale(z, scale)
        if not log_density > previous + 2:
            break
    return Mode(z, scale, log_density)


def _scan_narrow_coordinates(
    posterior: Posterior, modes: list[Mode], optimise: Callable[[np.ndarray], Mode], rng: np.random.Generator
) -> tuple[list[Mode], str]:
    """Add the modes that scans find, and return them with any reason why they may be incomplete."""
    scale = modes[0].scale
    widths = scale if scale.ndim == 1 else 1 / np.linalg.norm(np.linalg.inv(scale), axis=0)
    # A spurious peak, such as one at a long period, can be far wider than the true one.
    should_scan_widely = scale.ndim == 2 and (len(modes) > 1 or posterior.likelihood.cost < _MAX_CHEAP_COST)
    max_width = _MAX_SCANNED_WIDTH if should_scan_widely else _MAX_NARROW_WIDTH
    is_candidate = (widths < max_width) & ~posterior.is_centring_adaptive
    is_candidate &= [
        name.partition("[")[0] not in posterior.improper_names for name in posterior.space.coordinates
    ]
    pending = [index for index in np.argsort(widths) if is_candidate[index]][:_MAX_SCANNED_COORDINATES]
    evaluations_per_point = 1 if posterior.likelihood.traceable else posterior.size
    max_points = int(
        np.clip(
            _SCAN_COST / posterior.likelihood.cost / evaluations_per_point, _MIN_SCAN_POINTS, _MAX_SCAN_POINTS
        )
    )
    scan_counts, unresolved = dict[int, int](), set[int]()
    while pending:
        index, previous_best = pending.pop(0), modes[0].log_mass
        scan = scan_coordinate(posterior, modes[0], index, max_points, _PEAK_COUNT, rng)
        if not len(scan.starts):
            continue
        scan_counts[index], poor_count = scan_counts.get(index, 0) + 1, 0
        for start in scan.starts:
            mode = optimise(start)
            modes = _rank_modes(posterior, [*modes, mode])
            if (
                poor_count := poor_count + (mode.log_mass < modes[0].log_mass - _NEGLIGIBLE_LOG_MASS)
            ) >= _MAX_POOR_PEAKS:
                break
        unresolved -= {index}
        unresolved |= {index} if not scan.is_resolved and poor_count < _MAX_POOR_PEAKS else set()
        if modes[0].log_mass > previous_best + 3:  # the earlier scans were conditional on a poor fit
            pending += [
                i
                for i, count in scan_counts.items()
                if i != index and i not in pending and count < _MAX_SCANS
            ]
    names = posterior.space.coordinates
    for index in unresolved:
        return modes, (
            f"the likelihood has more peaks in {names[index]} than {max_points:,} points resolve. Narrow its "
            "prior; and for a period, measure times from the middle of the data"
        )
    weights = np.exp([mode.log_mass - modes[0].log_mass for mode in modes])
    if scan_counts and scale.ndim == 2 and weights[MAX_MODES:].sum() > _MAX_TAIL_WEIGHT * weights.sum():
        return modes, (
            f"the posterior has many comparable peaks in {', '.join(names[index] for index in scan_counts)}, "
            "as when there is no significant signal. Try narrower priors, or more data"
        )
    return modes, ""
