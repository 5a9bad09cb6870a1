"""Hamiltonian Monte Carlo on a `BlockDensity`, alternating with a model's own Metropolis jumps.

With many rows, trajectories follow a coreset, and their result is accepted on the exact density: a surrogate
transition (Liu 2001, Monte Carlo Strategies in Scientific Computing, section 9.4.3). Only the trajectories
are compiled, so a model writes its jumps in NumPy.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from astroinfer.inference.block_density import CHUNK_SIZE, BlockDensity
from astroinfer.inference.convergence import ConvergenceReport, StoppingCriteria
from astroinfer.inference.coreset import build_coreset
from astroinfer.inference.importance.bridge_sampling import Evidence, bridge
from astroinfer.inference.kernel import IncrementalKernel
from astroinfer.inference.results import InferenceResult
from astroinfer.model.modes import Mode
from astroinfer.runtime.checkpoints import run_checkpointed_step

type Jump = Callable[[np.ndarray, np.random.Generator], tuple[np.ndarray, float]]
"""Takes a point and a generator; returns a proposal, and the log Hastings ratio with the Jacobian."""

CHAIN_COUNT = 4
_ADAPTATION_WINDOWS = (6, 10, 16, 28)  # transitions before each update of the mass matrix
_TARGET_ACCEPTANCE, _TRAJECTORY_LENGTH, _MAX_STEPS = 0.83, 2.4, 48
_CORESET_SIZE, _MIN_CORESET_SAVING, _PILOT_POINT_COUNT = 256, 2.5, 192
_MAX_CORESET_ERROR = 0.9  # standard deviation in ln L
_WARM_UP_TOLERANCE = 10.0  # in ln L; chains may explore where the coreset needs calibration
_MAX_STORED_DRAWS = 2000  # per chain, before thinning
# Work is counted in gradients of one row. The limit, for an ESS of 1,000, is about a minute of one core.
_CALL_COST, _VALUE_COST, _BASE_COST_LIMIT, _COST_LIMIT_PER_ROW = 150, 0.4, 1e8, 5e3
_MIN_CHECKPOINTED_ROWS, _DRAWS_PER_CHECKPOINT = 10_000, 100


class _State(NamedTuple):
    """Each chain's position, and the log density and the gradient that trajectories follow."""

    position: np.ndarray
    log_density: np.ndarray
    gradient: np.ndarray

    def select(self, mask: np.ndarray, other: _State) -> _State:
        """Return this state for the chains in `mask`, and `other` for the rest."""
        return _State(*(np.where(mask, a.T, b.T).T for a, b in zip(self, other, strict=True)))


class CoresetHMC:
    """Chains with a common mass matrix and step size, which change only during `warm_up`.

    Parameters
    ----------
    density
        The exact density.
    modes
        By decreasing mass. The chains start in them, and jump by their differences.
    jumps
        Each is proposed once after every trajectory.
    rng
        The random generator.

    Attributes
    ----------
    cost
        The work since the warm-up, in gradients of one row.
    thinning
        The number of transitions for each draw.
    """

    def __init__(
        self, density: BlockDensity, modes: Sequence[Mode], jumps: Sequence[Jump], rng: np.random.Generator
    ) -> None:
        self.density, self.surrogate, self.modes, self.rng = density, density, modes, rng
        self.jumps = [*jumps, *[self._propose_mode_jump] * (len(modes) > 1)]
        self.scale, self.step_size, self.cost, self.thinning = modes[0].scale, 0.25, 0.0, 1
        self._trajectory_count = 1
        starts = [mode.position for mode in modes if mode.log_mass > modes[0].log_mass - 3]
        self._position = np.resize(starts, (CHAIN_COUNT, density.size))
        self._log_density = density.log_density(self._position)

    def warm_up(self) -> None:
        """Adapt the coreset, the mass matrix and the step size."""
        density, rng, size = self.density, self.rng, _CORESET_SIZE
        points, log_densities = self._position, self._log_density
        if len(density) > _MIN_CORESET_SAVING * size:
            offsets = rng.normal(size=(_PILOT_POINT_COUNT, density.size)) @ self.scale.T
            points = self.modes[0].position + np.linspace(1, 0.3, len(offsets))[:, None] * offsets
            log_densities = density.log_density(points)
        for index, length in enumerate((*_ADAPTATION_WINDOWS, 10)):
            uses_coreset = len(density) > min(_MIN_CORESET_SAVING * size, CHUNK_SIZE)
            self.surrogate = (
                build_coreset(density, points, log_densities, size, rng) if uses_coreset else density
            )
            self._reset_state()
            records, step_sizes = [], []
            for i in range(length):
                proposal, exact, acceptance = self._run_transition(_WARM_UP_TOLERANCE)
                records.append((*proposal, exact, self._state.position, self._state.gradient))
                log_change = 2 * (acceptance - _TARGET_ACCEPTANCE) / (1 + i + 2 * index) ** 0.5
                self.step_size = float(np.clip(self.step_size * np.exp(log_change), 0.01, 1.0))
                step_sizes.append(self.step_size)
            self.step_size = float(np.median(step_sizes[length // 3 :]))
            proposals, approximate, _, exact, *draws = map(np.concatenate, zip(*records, strict=True))
            points, log_densities = np.vstack([points, proposals]), np.append(log_densities, exact)
            if index < len(_ADAPTATION_WINDOWS):
                self.scale = update_scale(self.scale, *(x[2 * CHAIN_COUNT :] for x in draws))
                size *= 2 if index > 1 and np.std(exact - approximate) > _MAX_CORESET_ERROR else 1
        # Where the exact density dominates the cost, more trajectories make each of its evaluations count.
        self._trajectory_count = int(np.clip(len(density) / (12 * len(self.surrogate)), 1, 4))
        self.cost = 0.0

    def draw_samples(self, draw_count: int) -> np.ndarray:
        """Return the log density and the position of further draws, shape (chains, draw_count, 1 + d)."""
        tables = []
        for start in range(0, draw_count, _DRAWS_PER_CHECKPOINT):
            job = (min(_DRAWS_PER_CHECKPOINT, draw_count - start), int(self.rng.integers(2**62)))
            is_slow = len(self.density) >= _MIN_CHECKPOINTED_ROWS
            table, self.cost = run_checkpointed_step(self._draw, *job) if is_slow else self._draw(*job)
            self._position, self._log_density = table[:, -1, 1:], table[:, -1, 0]
            tables.append(table)
        return np.concatenate(tables, axis=1)

    def _draw(self, draw_count: int, seed: int) -> tuple[np.ndarray, float]:
        """Return draws that depend only on `seed` and the position, and the cost so far."""
        parent_rng, self.rng, rows = self.rng, np.random.default_rng(seed), []
        self._reset_state()
        for _ in range(draw_count):
            for _ in range(self.thinning):
                self._run_transition()
            rows.append(np.column_stack([self._log_density, self._position]))
        self.rng = parent_rng
        return np.stack(rows, axis=1), self.cost

    def _reset_state(self) -> None:
        self._state = _State(self._position, *self.surrogate.evaluate(self._position))

    def _run_transition(self, tolerance: float = 0.0) -> tuple[_State, np.ndarray, float]:
        """Advance the chains; return the proposal, its exact log density, and the HMC acceptance."""
        proposal, acceptance = self._state, 0.0
        for _ in range(self._trajectory_count):
            proposal, acceptance = self._run_trajectory(proposal)
        is_exact = self.surrogate is self.density
        exact = proposal.log_density if is_exact else self._evaluate_exactly(proposal.position)
        log_ratio = (exact - proposal.log_density) - (self._log_density - self._state.log_density)
        is_accepted = self._accept(log_ratio + tolerance) | is_exact
        self._state = proposal.select(is_accepted, self._state)
        self._position = self._state.position
        self._log_density = np.where(is_accepted, exact, self._log_density)
        for jump in self.jumps:
            points, log_ratios = map(np.array, zip(*(jump(z, self.rng) for z in self._position), strict=True))
            log_densities = self._evaluate_exactly(points)
            if (is_accepted := self._accept(log_densities - self._log_density + log_ratios)).any():
                self._position = np.where(is_accepted[:, None], points, self._position)
                self._log_density = np.where(is_accepted, log_densities, self._log_density)
        if self._position is not self._state.position:
            self._reset_state()
        return proposal, exact, acceptance

    def _run_trajectory(self, start: _State) -> tuple[_State, float]:
        """Take one HMC step on the surrogate; return the state and the mean acceptance probability."""
        rng, (position, log_density, gradient) = self.rng, start
        step_count = int(
            np.ceil(min(_TRAJECTORY_LENGTH / self.step_size, _MAX_STEPS) * rng.uniform(0.5, 1.4))
        )
        # An occasional much smaller step escapes regions of high curvature.
        factors = np.where(rng.uniform(size=CHAIN_COUNT) < 0.15, 0.35, rng.uniform(0.8, 1.2, CHAIN_COUNT))
        momentum = rng.normal(size=position.shape)
        initial_energy = (momentum**2).sum(axis=1) / 2 - log_density
        log_density, gradient, position, momentum = self.surrogate.integrate(
            position, gradient, momentum, self.scale, self.step_size * factors, step_count
        )
        with np.errstate(all="ignore"):
            log_ratio = initial_energy - (momentum**2).sum(axis=1) / 2 + log_density
        log_ratio[np.isnan(log_ratio)] = -np.inf
        self.cost += CHAIN_COUNT * step_count * (len(self.surrogate) + _CALL_COST)
        # A smaller step would not avoid a joint constraint, so such rejections do not adapt the step size.
        probabilities = np.where(log_density == -np.inf, _TARGET_ACCEPTANCE, np.exp(np.minimum(log_ratio, 0)))
        end = _State(position, log_density, gradient)
        return end.select(self._accept(log_ratio), start), float(probabilities.mean())

    def _accept(self, log_ratio: np.ndarray) -> np.ndarray:
        return log_ratio > -self.rng.exponential(size=CHAIN_COUNT)

    def _evaluate_exactly(self, points: np.ndarray) -> np.ndarray:
        self.cost += len(points) * _VALUE_COST * (len(self.density) + _CALL_COST)
        return self.density.log_density(points)

    def _propose_mode_jump(self, z: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Shift by the difference of the best mode and another, in either direction."""
        difference = self.modes[int(rng.integers(1, len(self.modes)))].position - self.modes[0].position
        return z + rng.choice([-1, 1]) * difference, 0.0


def update_scale(scale: np.ndarray, points: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Estimate a square root of the inverse mass matrix.

    The matrix is the geometric mean of the positions' covariance and the inverse of the gradients'
    covariance. For a Gaussian their sampling errors cancel, so it needs far fewer points than either.

    Parameters
    ----------
    scale
        The previous estimate, shape (d, d), towards which the new one is shrunk.
    points, gradients
        Draws, and the gradient of the log density at each; shape (n, d).

    Returns
    -------
    ndarray
        Shape (d, d).
    """
    d, sample_weight = len(scale), len(points) / (len(points) + len(scale) / 2)
    position_covariance, gradient_covariance = (
        sample_weight * np.atleast_2d(np.cov(samples)) + (1 - sample_weight) * np.eye(d)
        for samples in (np.linalg.solve(scale, points.T), (gradients @ scale).T)
    )
    root = np.linalg.cholesky(gradient_covariance)
    eigenvalues, eigenvectors = np.linalg.eigh(root.T @ position_covariance @ root)
    return scale @ np.linalg.solve(root.T, eigenvectors * np.maximum(eigenvalues, 1e-12) ** 0.25)


class CoresetHMCKernel(IncrementalKernel):
    """A kernel that runs `CoresetHMC`. A subclass sets the attributes in `start`, and collects the draws.

    Attributes
    ----------
    density, modes, jumps
        As in `CoresetHMC`.
    log_copies
        Added to ln Z: for modes that differ only in their labels, or to normalise a joint constraint.
    """

    density: BlockDensity
    modes: Sequence[Mode]
    jumps: Sequence[Jump] = ()
    log_copies: float = 0.0
    _chains: CoresetHMC | None = None

    @property
    def points(self) -> np.ndarray:
        """The coordinates of the draws so far, shape (chains, draws, d)."""
        return self._table[..., 1:]

    def advance(self, criteria: StoppingCriteria, report: ConvergenceReport | None) -> bool:
        """Warm up if necessary, and lengthen the chains, thinning them as they grow."""
        if (chains := self._chains) is None:
            criteria.progress("Warming up", 0.0)
            chains = self._chains = CoresetHMC(self.density, self.modes, self.jumps, self.rng)
            chains.warm_up()
            self._table = np.zeros((CHAIN_COUNT, 0, 1 + self.density.size))
        cost_limit = _BASE_COST_LIMIT + _COST_LIMIT_PER_ROW * len(self.density)
        if report is None:
            draw_count = max(100, criteria.ess // CHAIN_COUNT) - self._table.shape[1]
        elif chains.cost > criteria.budget * max(criteria.ess, 1000) / 1000 * cost_limit:
            return False
        else:
            if self._table.shape[1] > max(_MAX_STORED_DRAWS, criteria.ess):
                self._table, chains.thinning = self._table[:, 1::2], 2 * chains.thinning
            draw_count = int(self._table.shape[1] * report.get_growth(0.25))
        if draw_count > 0:
            self._table = np.concatenate([self._table, chains.draw_samples(draw_count)], axis=1)
        return True

    def estimate_evidence(self) -> Evidence:
        """Estimate ln Z by bridge sampling; before any draws, by Laplace's method, with an error of 2."""
        if self._chains is None:
            log_mass = np.logaddexp.reduce([mode.log_mass for mode in self.modes])
            return Evidence(float(log_mass) + self.log_copies, 2.0)
        target: Any = self.density
        evidence = bridge(target, self.points, self.rng, int(np.clip(3e5 / len(target), 96, 2000)))
        return evidence._replace(value=evidence.value + self.log_copies)

    def complete_result(self, result: InferenceResult) -> InferenceResult:
        """Add the log densities."""
        details = {"log_copies": self.log_copies} if self.log_copies else {}
        return replace(result, stats={**result.stats, "lp": self._table[..., 0]}, details=details)
