"""Metropolis jumps. A cloud's distance may be multimodal, and its likelihood nearly piecewise constant."""

from collections.abc import Callable
from functools import partial

import numpy as np

from astroinfer.sdk import BlockDensity

_SHIFT_SCALES = np.array([0.03, 0.15, 0.6, 2, 4, 6])
_MAX_CHEAP_STAR_COUNT = 2000


def build_jumps(density: BlockDensity) -> list[Callable]:
    """Return the jumps that follow each trajectory on `density`; fewer if it has many stars."""
    names = np.array(density.posterior.space.coordinates)[density.is_free]
    priors = {parameter.name: parameter.prior for parameter in density.posterior.parameters}

    def find_indices(*prefixes: str) -> np.ndarray:
        return np.concatenate([np.flatnonzero(np.strings.startswith(names, prefix)) for prefix in prefixes])

    is_cheap, clouds = len(density) <= _MAX_CHEAP_STAR_COUNT, find_indices("cloud_distance")
    if not len(clouds):
        steps = find_indices("step_distance")
        return [partial(_propose_shift, steps, None)] if len(steps) and is_cheap else []
    layers = [find_indices("ebv_0", "cloud_ebv"), find_indices("sigma_e", "cloud_sigma")]
    # Exchanges need equal distance priors, and logarithmic coordinates for every layer.
    can_exchange = (
        len({priors[name] for name in names[clouds]}) == 1
        and len(layers[0]) == len(layers[1]) == len(clouds) + 1
        and all((priors[name].low, priors[name].high) == (0, np.inf) for name in names[np.ravel(layers)])
    )
    shift = partial(_propose_shift, clouds, np.array(layers) if can_exchange else None)
    jumps: list[Callable] = [shift] * (2 + 2 * len(clouds) if is_cheap else 1)
    return jumps + [partial(_propose_split, np.array(layers))] * len(clouds) if can_exchange else jumps


def _propose_shift(
    distances: np.ndarray, layers: np.ndarray | None, z: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Shift one distance. A cloud may give its dust to one layer and take as much from another."""
    proposal, cloud, log_jacobian = z.copy(), rng.integers(len(distances)), 0.0
    proposal[distances[cloud]] += (shift := rng.normal() * _SHIFT_SCALES[rng.integers(len(_SHIFT_SCALES))])
    if layers is None:
        return proposal, 0.0
    if abs(shift) > 0.3:
        count = len(distances) + 2  # the last index means no layer
        others = np.delete(np.eye(count)[:, :-1], cloud + 1, axis=0)
        # Moving outwards, a cloud leaves its dust in a layer; the reverse move takes it back.
        recipient, donor = others[rng.integers([count - 2, count - 1])][:: 1 if shift > 0 else -1]
        for indices, power in list(zip(layers, (1, 2), strict=True))[: 1 + (rng.uniform() < 0.3)]:
            values = np.exp(power * z[indices])  # reddenings add, and so do variances
            if (values := values + values[cloud + 1] * (recipient - donor)).min() <= 0:
                return z, -np.inf
            proposal[indices] = np.log(values) / power
            log_jacobian += power * (z[indices] - proposal[indices]).sum()
    indices = np.vstack([distances, layers[:, 1:]])
    proposal[indices] = proposal[indices[:, np.argsort(proposal[distances])]]
    return proposal, log_jacobian


def _propose_split(layers: np.ndarray, z: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Redivide the reddening or the variance of two adjacent layers: a shear, of unit Jacobian."""
    kind, cloud = int(rng.uniform() < 0.7), rng.integers(layers.shape[1] - 1)
    pair, power, proposal = layers[kind, cloud : cloud + 2], kind + 1, z.copy()
    proposal[pair[1]] += rng.normal(0, 1.5)
    proposal[pair] += (np.logaddexp(*power * z[pair]) - np.logaddexp(*power * proposal[pair])) / power
    return proposal, 0.0
