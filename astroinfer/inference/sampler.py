"""The interface and the result types that all samplers share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from astroinfer.inference.convergence import StoppingCriteria
from astroinfer.inference.target import Target, compute_log_partition
from astroinfer.model.modes import ModeSearchResult
from astroinfer.model.posterior import Posterior
from astroinfer.runs.diagnostics import ConvergenceDiagnostics

Finder = Callable[[Posterior, np.random.Generator], ModeSearchResult]


@dataclass(frozen=True)
class SamplerResult:
    """The output of one sampler on one target.

    Attributes
    ----------
    sampler
        The name of the sampler.
    points
        Equally weighted coordinates, shape (chains, draws, d).
    values
        The parameter values at `points`, as `Evaluation.values`.
    diagnostics
        ESS and R-hat by parameter name.
    stats
        Per-draw statistics, shape (chains, draws), under ArviZ's names.
    failure_reason
        Why the sampler did not converge, and what to try. Empty if it converged.
    notes
        Sentences for the run's summary.
    details
        Entries for `Run.details`.
    is_joint
        Whether the latent variables were sampled too, so that the result does not depend on quadrature.
    """

    sampler: str
    points: np.ndarray
    values: np.ndarray
    diagnostics: Mapping[str, ConvergenceDiagnostics]
    stats: Mapping[str, np.ndarray] = field(default_factory=dict)
    failure_reason: str = ""
    notes: tuple[str, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    is_joint: bool = False


@dataclass(frozen=True)
class Sampler:
    """An algorithm that ``--sampler`` can select.

    Attributes
    ----------
    name
        The value of ``--sampler``.
    sample
        Samples a `Target` until the `StoppingCriteria` are met.
    needs
        Checks, each of which returns why the algorithm does not suit a posterior, or an empty string.
    search
        The mode search to use if the model defines none.
    point
        Whether the result is a point estimate instead of draws.
    """

    name: str
    sample: Callable[[Target, StoppingCriteria, np.random.Generator], SamplerResult]
    needs: tuple[Callable[[Posterior], str], ...] = ()
    search: Finder | None = None
    point: bool = False


def draw_key_data(rng: np.random.Generator) -> np.ndarray:
    """Draw the raw data of a JAX random key, to pass to a compiled program.

    Parameters
    ----------
    rng
        The random generator.

    Returns
    -------
    numpy.ndarray
        Unsigned 32-bit integers, shape (2,).
    """
    return rng.integers(2**32, size=2, dtype=np.uint32)


def wrap_key_data(key_data: Any) -> Any:
    """Convert raw key data to a JAX random key.

    Parameters
    ----------
    key_data
        The result of `draw_key_data`, shape (2,).

    Returns
    -------
    jax.Array
        A Threefry key.
    """
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


def evaluate_target(target: Target, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Evaluate a target without gradients.

    Parameters
    ----------
    target
        The density to sample: the posterior restricted to one mode.
    z
        Coordinates, shape (n, d).

    Returns
    -------
    log_densities : numpy.ndarray
        Shape (n,); -inf outside the support.
    values : numpy.ndarray
        The parameter values, as `Evaluation.values`.
    """
    evaluation = target.posterior.check(target.posterior.evaluate(z, gradient=False))
    log_densities = evaluation.log_density + compute_log_partition(z, target.region)
    return np.where(np.isnan(log_densities), -np.inf, log_densities), evaluation.values
