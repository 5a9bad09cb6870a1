"""Updating draws from one posterior to a nearby one, by sequential Monte Carlo (Del Moral et al. 2006).

The particles are only reweighted if their ESS stays high. Otherwise the change is tempered, and after each
stage they are resampled and moved until decorrelated. This needs no gradient, mode search or new program,
so simulations can run thousands of updates. It cannot recover a mode that has lost all its particles.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.errors import ModelError
from astroinfer.inference.importance.weights import ImportanceWeights
from astroinfer.inference.resampling import compute_weights_ess, resample_systematic
from astroinfer.inference.smc.rejuvenation import PROPOSAL_DOF, LogDensity, rejuvenate_particles
from astroinfer.inference.smc.tempering import MIN_LOG_RATIO, run_tempering
from astroinfer.inference.student_t_mixture import StudentTMixture
from astroinfer.model.modes import Mode
from astroinfer.model.posterior import Posterior, PosteriorSpec
from astroinfer.runtime.compilation import compiled, pad

_MIN_REWEIGHTING_ESS = 0.7  # ESS per particle above which reweighting suffices
_MIN_STAGE_ESS = 0.3  # ESS per particle after one tempering stage
_MAX_STAGES = 500
_MAX_CORRELATION = 0.08  # rank correlation with the initial positions; the tails need it this low


@dataclass(frozen=True)
class ParticleSet:
    """Weighted draws of a posterior.

    Attributes
    ----------
    posterior
        The posterior that the particles represent.
    points
        Coordinates, shape (n, d).
    weights
        Normalised weights, shape (n,).
    is_decorrelated
        False if the last rejuvenation ended before the particles were decorrelated, so the ESS is
        overstated.
    """

    posterior: Posterior
    points: np.ndarray
    weights: np.ndarray
    is_decorrelated: bool = True

    @classmethod
    def from_modes(
        cls, posterior: Posterior, modes: Sequence[Mode], size: int, rng: np.random.Generator
    ) -> ParticleSet:
        """Create particles by tempering from a Student t mixture at the modes.

        Parameters
        ----------
        posterior
            The posterior, with d coordinates.
        modes
            The modes. Their masses are approximate, so minor modes are oversampled.
        size
            The number of particles.
        rng
            The random generator.

        Returns
        -------
        ParticleSet
            Equally weighted particles.
        """
        weights = np.exp(
            (np.array([mode.log_mass for mode in modes]) - max(other.log_mass for other in modes)) / 2
        )
        proposal = StudentTMixture.from_modes(modes, weights, PROPOSAL_DOF, posterior.space.angles)
        return _temper_particles(
            posterior, proposal.sample(rng, size), None, lambda z: proposal.evaluate_density(z)[0], rng
        )

    @property
    def ess(self) -> float:
        """The effective sample size of the weights."""
        return compute_weights_ess(self.weights)

    def update_posterior(self, posterior: Posterior, rng: np.random.Generator) -> ParticleSet:
        """Update the particles to another posterior.

        Parameters
        ----------
        posterior
            A posterior with the same parameters and coordinates.
        rng
            The random generator.

        Returns
        -------
        ParticleSet
            Particles of `posterior`.
        """
        updated = _temper_particles(
            posterior, self.points, self.weights, compile_log_density(self.posterior), rng
        )
        return (
            replace(updated, is_decorrelated=self.is_decorrelated)
            if updated.points is self.points
            else updated
        )

    def draw_values(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Resample the particles, and convert them to parameter values.

        Parameters
        ----------
        rng
            The random generator.

        Returns
        -------
        dict
            Equally weighted draws of the likelihood's parameters by full name, each of shape (n,).
        """
        return self.posterior.named(
            _compile_evaluator(self.posterior)(self.points[resample_systematic(self.weights, rng)])[:, 1:]
        )


def compile_log_density(posterior: Posterior) -> LogDensity:
    """Compile a posterior's log density, without gradients.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.

    Returns
    -------
    callable
        Maps coordinates, shape (n, d), to log densities, shape (n,).
    """
    evaluate = _compile_evaluator(posterior)

    def compute_log_density(points: np.ndarray) -> np.ndarray:
        log_densities = evaluate(points)[:, 0]
        if np.isnan(log_densities).any():
            posterior.check(posterior.evaluate(points[np.isnan(log_densities)][:1]))
        return np.fmax(log_densities, -1e300)

    return compute_log_density


def _compile_evaluator(posterior: Posterior) -> LogDensity:
    likelihood = posterior.likelihood
    data = likelihood.padded()
    row_count = min(
        len(data["weight"]), max(16, 1 << (len(likelihood) - 1).bit_length())
    )  # less than for fits
    data |= {name: data[name][:row_count] for name in (*likelihood.rows, "weight")}
    arguments = jax.device_put({"numbers": dict(posterior.numbers), "data": data})
    batch_size = max(1, min(512, 2**16 // row_count))
    program = compiled(
        _evaluate_batch,
        posterior.form,
        arguments,
        np.zeros((batch_size, posterior.size)),
        portable=likelihood.portable,
    )

    def evaluate(points: np.ndarray) -> np.ndarray:
        batches = (
            pad(points[start : start + batch_size], batch_size) for start in range(0, len(points), batch_size)
        )
        return np.concatenate([np.asarray(program(arguments, batch)) for batch in batches])[: len(points)]

    return evaluate


def _evaluate_batch(spec: PosteriorSpec, arguments: Mapping[str, Any], points: Any) -> Any:
    def evaluate_point(z: Any) -> Any:
        params, prior_terms, log_likelihood = spec.compute_density_terms(z, arguments)
        return jnp.append(prior_terms.sum() + log_likelihood, spec.space.flatten(params))

    return jax.vmap(evaluate_point)(points)


def _temper_particles(
    posterior: Posterior,
    points: np.ndarray,
    weights: np.ndarray | None,
    initial_log_density: LogDensity,
    rng: np.random.Generator,
) -> ParticleSet:
    """Move `points` to `posterior`. If they have `weights`, reweighting alone is tried first."""
    final_log_density, size, is_decorrelated = compile_log_density(posterior), len(points), True
    log_ratios = final_log_density(points) - initial_log_density(points)
    if weights is not None:
        in_support = (weights > 0) & (log_ratios > MIN_LOG_RATIO)
        reweighted = ImportanceWeights.from_log_weights(
            np.log(weights, out=np.full(size, -np.inf), where=in_support) + log_ratios
        )
        if reweighted.efficiency > _MIN_REWEIGHTING_ESS:
            return ParticleSet(posterior, points, reweighted.weights)

    def move_particles(indices: np.ndarray, beta: float) -> None:
        nonlocal points, is_decorrelated, log_ratios

        def compute_tempered_log_density(z: np.ndarray) -> np.ndarray:
            return beta * final_log_density(z) + ((1 - beta) * initial_log_density(z) if beta < 1 else 0)

        max_correlation = _MAX_CORRELATION * (3 if beta < 1 else 1)
        points, is_decorrelated = rejuvenate_particles(
            points[indices], compute_tempered_log_density, posterior.space.angles, rng, max_correlation
        )
        if beta < 1:
            log_ratios = final_log_density(points) - initial_log_density(points)

    result = run_tempering(
        lambda: log_ratios,
        move_particles,
        size,
        rng,
        initial_weights=weights,
        ess_fraction=_MIN_STAGE_ESS,
        max_steps=_MAX_STAGES,
    )
    if result.failure_reason:
        raise ModelError(f"SMC update failed: {result.failure_reason}.")
    return ParticleSet(posterior, points, np.full(size, 1 / size), is_decorrelated)
