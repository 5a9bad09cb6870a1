"""The density that a sampler targets: the posterior restricted to one mode.

Two smooth partitions of unity make it a proper, unimodal density, and change no expectation:

* Among modes. Mode i gets the posterior times q_i / Σ q_j, where q_j is a Student t around mode j (after
  Pompe, Holmes & Łatuszyński 2020). The terms sum to the posterior however much they overlap.

* Among the periods of an angle. Its density is periodic, so it is multiplied by a window whose copies, 2π
  apart, sum to one.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from astroinfer.model.modes import Mode, subtract_periodic
from astroinfer.model.posterior import Posterior, PosteriorSpec
from astroinfer.model.whole_data import WholeDataLikelihood

MAX_MODES = 8
_WINDOW_EDGE_WIDTH = 0.3  # radians
_DOF = 8


def compute_log_partition(z: Any, region: Mapping[str, Any]) -> Any:
    """Compute the log of the product of both partitions of unity.

    Parameters
    ----------
    z
        Coordinates: shape (d,) in JAX, or (..., d) in NumPy.
    region
        The arrays of `Target.region`.

    Returns
    -------
    array
        Shape (...).
    """
    xp = z.__array_namespace__()
    step = (z - region["centre"]) / _WINDOW_EDGE_WIDTH
    log_window = -(
        xp.logaddexp(0.0, step - np.pi / _WINDOW_EDGE_WIDTH)
        + xp.logaddexp(0.0, -step - np.pi / _WINDOW_EDGE_WIDTH)
    )
    log_weight = log_window @ region["angles"]
    if "positions" in region:
        steps = subtract_periodic(z[..., None, :], region["positions"], region["angles"])
        squared_distance = (xp.einsum("mij,...mj->...mi", region["inverses"], steps) ** 2).sum(axis=-1)
        log_kernels = region["log_peaks"] - (_DOF + z.shape[-1]) / 2 * xp.log1p(squared_distance / _DOF)
        max_log_kernel = log_kernels.max(axis=-1)
        log_weight = (
            log_weight
            + log_kernels[..., 0]
            - max_log_kernel
            - xp.log(xp.exp(log_kernels - max_log_kernel[..., None]).sum(axis=-1))
        )
    return log_weight


def compute_partition_gradient(z: np.ndarray, region: Mapping[str, np.ndarray]) -> np.ndarray:
    """Compute the gradient of `compute_log_partition` in NumPy, at `z` of shape (n, d)."""
    step, half_width = (z - region["centre"]) / _WINDOW_EDGE_WIDTH, np.pi / _WINDOW_EDGE_WIDTH
    slopes = -(np.tanh((step - half_width) / 2) + np.tanh((step + half_width) / 2)) / 2
    gradient = slopes / _WINDOW_EDGE_WIDTH * region["angles"]
    if "positions" not in region:
        return gradient
    steps = subtract_periodic(z[:, None], region["positions"], region["angles"])
    whitened, exponent = np.einsum("mij,nmj->nmi", region["inverses"], steps), _DOF + z.shape[-1]
    squared_distance = (whitened**2).sum(axis=-1)
    log_kernels = region["log_peaks"] - exponent / 2 * np.log1p(squared_distance / _DOF)
    weights = np.exp(log_kernels - np.logaddexp.reduce(log_kernels, axis=1, keepdims=True))
    factors = (weights - np.eye(MAX_MODES)[0]) * exponent / (_DOF + squared_distance)
    return gradient + np.einsum("nm,mij,nmi->nj", factors, region["inverses"], whitened)


def compute_log_target(
    spec: PosteriorSpec, arguments: Mapping[str, Any], region: Mapping[str, Any], z: Any
) -> Any:
    """Compute a target's log density inside a compiled program.

    Parameters
    ----------
    spec
        The static description of the posterior.
    arguments
        The prior parameters and the data, as `Posterior.arguments`.
    region
        The arrays of `Target.region`.
    z
        Coordinates, shape (d,).

    Returns
    -------
    array
        The unnormalised log density, a scalar.
    """
    return spec.log_density(z, arguments) + compute_log_partition(z, region)


@dataclass(frozen=True)
class Target:
    """The posterior restricted to one mode by a smooth partition of unity.

    Attributes
    ----------
    posterior
        The whole posterior.
    mode
        The mode to sample.
    others
        The other modes, among which the rest of the posterior is partitioned.
    """

    posterior: Posterior
    mode: Mode
    others: Sequence[Mode] = ()

    @cached_property
    def region(self) -> dict[str, np.ndarray]:
        """The arrays that define the partitions of unity."""
        region = {"centre": self.mode.position, "angles": self.posterior.space.angles.astype(float)}
        if self.others:
            modes = [self.mode, *self.others]
            padding_count = MAX_MODES - len(modes)
            log_peaks = [mode.log_mass - np.linalg.slogdet(mode.scale)[1] for mode in modes]
            region["log_peaks"] = np.array(log_peaks + [-np.inf] * padding_count)
            modes += [self.mode] * padding_count
            region["positions"] = np.array([mode.position for mode in modes])
            region["inverses"] = np.linalg.inv([mode.scale for mode in modes])
        return region

    def allowance(self, ess: int) -> float:
        """Return a sampler's evaluation limit: about 40 s of one core per 1,000 effective draws.

        A model of the whole data set, whose size is known from its program, gets 100 s.
        The time is estimated from the problem's size, not measured, so that a seed reproduces a run.

        Parameters
        ----------
        ess
            The target effective sample size.

        Returns
        -------
        float
            The number of evaluations at a budget of 1.
        """
        if isinstance(likelihood := self.posterior.likelihood, WholeDataLikelihood):
            microseconds = 2 + likelihood.operation_count / 300 + self.posterior.size / 20
            return max(ess, 1000) * max(100_000 / microseconds, 600)
        microseconds = 2 + len(self.posterior.likelihood) * self.posterior.size / 500
        return max(ess, 1000) * max(40_000 / microseconds, 500)

    def log_density(self, z: np.ndarray) -> np.ndarray:
        """Evaluate the unnormalised log density.

        Parameters
        ----------
        z
            Coordinates, shape (n, d).

        Returns
        -------
        numpy.ndarray
            Shape (n,); -inf outside the support.
        """
        log_densities = self.posterior.check(
            self.posterior.evaluate(z, False)
        ).log_density + compute_log_partition(z, self.region)
        return np.where(np.isnan(log_densities), -np.inf, log_densities)

    def scatter(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Draw initial points from the mode's Gaussian, moving those of very low density towards the mode.

        Parameters
        ----------
        rng
            The random generator.
        size
            The number of points.

        Returns
        -------
        numpy.ndarray
            Coordinates, shape (size, d).
        """
        steps, scale = rng.normal(size=(size, self.posterior.size)), self.mode.scale
        steps = steps @ scale.T if scale.ndim == 2 else steps * scale
        min_log_density = self.log_density(self.mode.position[None])[0] - 2 * self.posterior.size - 5
        for _ in range(30):
            is_too_low = self.log_density(self.mode.position + steps) < min_log_density
            if not is_too_low.any():
                break
            steps[is_too_low] /= 2
        return self.mode.position + steps

    def program(
        self, function: Callable[..., Any], *example: Any, static: Hashable = None
    ) -> Callable[..., Any]:
        """Compile ``function(spec, arguments, region, *arrays)`` as a function of the arrays alone.

        `example` gives the arrays' shapes and types. If `static` is given, the first argument of
        `function` is ``(spec, static)``.
        """
        program = self.posterior.program(function, self.region, *example, static=static)
        return lambda *arrays: program(self.region, *arrays)


def sample_angle_periods(
    z: np.ndarray, centre: np.ndarray, angles: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Shift each angle by a multiple of 2π drawn from its window, to match the distribution of a `Target`.

    Parameters
    ----------
    z
        Coordinates, shape (n, d).
    centre
        The centre of the windows, shape (d,).
    angles
        Whether each coordinate is an angle, shape (d,).
    rng
        The random generator.

    Returns
    -------
    numpy.ndarray
        The shifted coordinates, shape (n, d).
    """
    # Without clipping, 1 draw in 20,000 of even a precise angle would shift by 2π and distort a Gaussian fit.
    jitter = np.clip(rng.logistic(scale=_WINDOW_EDGE_WIDTH, size=z.shape), -2.2, 2.2)
    return centre + subtract_periodic(z + jitter, centre, angles) - jitter
