"""One SMC run on a posterior whose coordinates form blocks, some of them exchangeable.

The initial proposal is a product of mixtures, one for each block. With an accurate proposal this reduces to
importance sampling followed by a few MCMC moves; a poorer proposal takes more tempering steps.

With n exchangeable blocks the posterior has n! copies of each mode, of which a proposal covers only some. The
weights sum over every labelling of a point, through the permanent of the matrix of each mixture's density at
each block. That counts the copies exactly for any overlap of the mixtures.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from astroinfer.errors import InputError
from astroinfer.inference.smc.round_pool import SMCResult
from astroinfer.inference.smc.tempering import run_tempering
from astroinfer.inference.student_t_mixture import StudentTMixture

Kernels = Sequence[tuple[np.ndarray, StudentTMixture]]  # coordinate indices, and a fit to their marginal


class BlockPosterior(Protocol):
    """A posterior over `nonlinear_size` coordinates, followed by `linear_size` nearly standard normal ones.

    Attributes
    ----------
    blocks
        A partition of the indices of the nonlinear coordinates.
    groups
        Indices of blocks that are exchangeable. A block in no group is distinct.
    """

    blocks: list[np.ndarray]
    groups: list[list[int]]
    nonlinear_size: int
    linear_size: int

    def evaluate_points(self, points: np.ndarray) -> np.ndarray:
        """Return one row for each of `points`: its log density, then any values to keep."""


def run_block_smc(
    model: BlockPosterior,
    proposal: Sequence[StudentTMixture],
    kernels: Kernels | Callable[[np.ndarray], Kernels],
    proposal_count: int,
    particle_count: int,
    sweep_count: int,
    rng: np.random.Generator,
) -> SMCResult:
    """Temper draws from `proposal` to the posterior, and estimate the evidence.

    Parameters
    ----------
    model
        The posterior.
    proposal
        One mixture for each of ``model.blocks``.
    kernels
        Metropolis-Hastings blocks with their mixtures; or a function that fits them to the particles at each
        step, which explores better but biases ln Z slightly.
    proposal_count
        Number of initial draws.
    particle_count
        Number of particles after resampling.
    sweep_count
        Passes through the kernels per tempering step.
    rng
        Source of random numbers.

    Returns
    -------
    SMCResult
        The particles and ln Z.
    """
    points = rng.normal(size=(proposal_count, model.nonlinear_size + model.linear_size))
    for block, mixture in zip(model.blocks, proposal, strict=True):
        points[:, block] = mixture.sample(rng, proposal_count)
    particles = _ParticleSet(model, proposal, points)

    def move_particles(indices: np.ndarray, beta: float) -> None:
        particles.state = {name: values[indices] for name, values in particles.state.items()}
        current_kernels = kernels if isinstance(kernels, Sequence) else kernels(particles.state["points"])
        for block, mixture in list(current_kernels) * sweep_count:
            particles.move_block(block, mixture, beta, rng)

    result = run_tempering(lambda: particles.state["log_weights"], move_particles, particle_count, rng)
    if not math.isfinite(result.log_evidence):
        raise InputError("The likelihood is zero at every point tried within the priors. Widen the priors.")
    return SMCResult(
        particles.state["points"],
        particles.state["evaluations"],
        result.log_evidence,
        result.log_evidence_error,
        result.step_count,
    )


def compute_log_permanent(log_matrices: np.ndarray) -> np.ndarray:
    """Compute the log permanent of each matrix, by dynamic programming over row subsets.

    Parameters
    ----------
    log_matrices
        Logs of the matrix entries, shape (points, n, n).

    Returns
    -------
    ndarray
        Shape (points,).
    """
    n, column_max = log_matrices.shape[1], log_matrices.max(axis=1, keepdims=True)
    matrix = np.exp(log_matrices - column_max).transpose(1, 2, 0).copy()
    sums = {0: np.ones(len(log_matrices))}
    for subset in range(1, 2**n):  # bit mask of the rows matched with the leading columns
        rows = [i for i in range(n) if subset >> i & 1]
        sums[subset] = np.sum([sums[subset ^ 1 << i] * matrix[i, len(rows) - 1] for i in rows], axis=0)
    return np.log(sums[2**n - 1] + 1e-300) + column_max.sum(axis=(1, 2))


class _ParticleSet:
    """Particles with their proposal log densities and log importance weights."""

    def __init__(
        self, model: BlockPosterior, proposal: Sequence[StudentTMixture], points: np.ndarray
    ) -> None:
        self.model, self.proposal = model, proposal
        grouped = {i for group in model.groups for i in group}
        self.groups = [*model.groups, *([i] for i in range(len(model.blocks)) if i not in grouped)]
        empty_densities = np.zeros((len(points), len(proposal), len(proposal)))
        self.state = self._compute_state(points, empty_densities, np.arange(model.nonlinear_size))

    def move_block(
        self, block: np.ndarray, mixture: StudentTMixture, beta: float, rng: np.random.Generator
    ) -> None:
        """Make one Metropolis-Hastings move in `block`: an independence or a random-walk proposal."""
        current, nonlinear_size = self.state, self.model.nonlinear_size
        points, count = current["points"].copy(), len(current["points"])
        points[:, block], log_acceptance = mixture.propose_moves(points[:, block], rng)

        # Preconditioned Crank-Nicolson move of the linear coordinates, which preserves their standard normal
        # density.
        rotation = rng.choice([0, 0.02, 0.1, 0.5, np.pi / 2], (count, 1), p=[0.2, 0.1, 0.1, 0.2, 0.4])
        points[:, nonlinear_size:] = np.cos(rotation) * points[:, nonlinear_size:] + np.sin(
            rotation
        ) * rng.normal(size=points[:, nonlinear_size:].shape)
        proposed = self._compute_state(points, current["log_densities"].copy(), block)
        log_acceptance += (
            proposed["log_proposal"]
            - current["log_proposal"]
            + beta * (proposed["log_weights"] - current["log_weights"])
        )
        accepted = np.flatnonzero(-rng.exponential(size=count) < log_acceptance)
        for name, values in current.items():
            values[accepted] = proposed[name][accepted]

    def _compute_state(
        self, points: np.ndarray, log_densities: np.ndarray, changed_indices: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Evaluate `points`, updating `log_densities` only for blocks that contain `changed_indices`."""
        model, evaluations = self.model, self.model.evaluate_points(points)
        linear = points[:, model.nonlinear_size :]
        log_weights = (
            evaluations[:, 0]
            + (np.einsum("ni,ni->n", linear, linear) + model.linear_size * np.log(2 * np.pi)) / 2
        )
        for group in self.groups:
            for j in (j for j in group if np.isin(model.blocks[j], changed_indices).any()):
                for i in group:
                    log_densities[:, i, j] = self.proposal[i].evaluate_density(points[:, model.blocks[j]])[0]
            log_weights += math.lgamma(len(group) + 1) - compute_log_permanent(
                log_densities[:, group][:, :, group]
            )
        log_proposal = np.einsum("nii->n", log_densities)
        log_weights[log_proposal < -1e200] = -np.inf
        return {
            "points": points,
            "evaluations": evaluations,
            "log_densities": log_densities,
            "log_proposal": log_proposal,
            "log_weights": log_weights,
        }
