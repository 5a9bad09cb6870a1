"""A multimodal posterior and its evidence, by repeated SMC runs with proposals fitted to the earlier runs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import numpy as np

from astroinfer.inference.mixture_fitting import fit_mixture
from astroinfer.inference.smc.block_moves import BlockPosterior, Kernels, run_block_smc
from astroinfer.inference.smc.round_pool import SMCResult, SMCRoundPool
from astroinfer.inference.student_t_mixture import StudentTMixture
from astroinfer.runtime.checkpoints import run_checkpointed_step

_DEFENSIVE_WEIGHT = 0.06  # weight of the birth mixture, for modes that earlier rounds missed
_MAX_LOG_DEFICIT = 8.0  # in ln Z, of a first round that later proposals still cover
_MAX_EVIDENCE_ROUNDS, _MAX_TOTAL_ROUNDS = 7, 24


class AdaptiveBlockSMC(SMCRoundPool, ABC):
    """Rounds of `run_block_smc`. A subclass supplies the first proposal, and labels each block's modes.

    Construction runs the first round.

    Parameters
    ----------
    posterior
        The posterior to sample.
    proposals
        One or more alternatives for the first round, each a mixture for each block. Each gets its own run,
        so that a mode that needs more tempering is not lost to one that needs less.
    particle_count
        Particles in each round.
    is_expensive
        Whether the posterior is expensive to evaluate. The first round then has half the particles, and the
        evidence is refined to 0.2 in ln Z instead of 0.08.
    rng
        Source of random numbers.

    Attributes
    ----------
    birth_mixtures
        For each block, a mixture that covers every mode that it may have.
    background_mixtures
        For each block, the density of the points outside its labelled modes; None to fit one.
    fitted_mixtures
        For each block, the mixture fitted to `recent_rounds`.
    evaluations
        Those of the particles of `recent_rounds`.
    """

    birth_mixtures: list[StudentTMixture]
    background_mixtures: list[StudentTMixture | None]

    def __init__(
        self,
        posterior: BlockPosterior,
        proposals: Sequence[Sequence[StudentTMixture]],
        particle_count: int,
        is_expensive: bool,
        rng: np.random.Generator,
    ) -> None:
        self.posterior, self.rng, self.particle_count = posterior, rng, particle_count // (1 + is_expensive)
        first_rounds = [self._run_smc(proposal, None, 2, 2) for proposal in proposals]
        best = max(first_rounds, key=lambda result: result.log_evidence)
        super().__init__(best, *((0.2, 1) if is_expensive else ()))
        self.recent_rounds = [
            r for r in first_rounds if r.log_evidence > best.log_evidence - _MAX_LOG_DEFICIT
        ]
        self.particle_count = particle_count
        self._fit_proposals()

    @abstractmethod
    def label_modes(self, points: np.ndarray) -> np.ndarray:
        """Return each block's mode, shape (points, blocks): 0 for the most probable, and −1 for none."""

    @abstractmethod
    def compute_resolution(self, points: np.ndarray) -> np.ndarray:
        """Return the `resolution` of `fit_mixture`, with the shape of `points`."""

    @abstractmethod
    def select_joint_blocks(self, labels: np.ndarray) -> tuple[list[int], np.ndarray]:
        """Return the blocks that also move together, and the label of each point's joint mode."""

    @abstractmethod
    def sort_exchangeable_blocks(self, points: np.ndarray) -> np.ndarray:
        """Return `points`, which `evaluations` describes, permuted so that each block tracks one mode."""

    @abstractmethod
    def update_birth_mixtures(self) -> None:
        """Search for modes that `points` may lack, before a round."""

    def run_round(self) -> None:
        """Run one more SMC round, and refit the proposals."""
        self.update_birth_mixtures()
        proposal = [
            StudentTMixture.from_mixtures([(1 - _DEFENSIVE_WEIGHT, fitted), (_DEFENSIVE_WEIGHT, birth)])
            for fitted, birth in zip(self.fitted_mixtures, self.birth_mixtures, strict=True)
        ]
        round_number = self.round_count + 1
        is_exploratory = not self.accepted_rounds and round_number % 2 == 0
        sweep_count = 1 + (round_number - len(self.accepted_rounds)) // 3 + is_exploratory
        result = self._run_smc(proposal, None if is_exploratory else self.kernels, 6, sweep_count)
        self.add_round(result, is_exploratory)
        self._fit_proposals()

    def refine_evidence(self, budget: float) -> None:
        """Run rounds until the evidence is steady, or the work limit times `budget` is reached."""
        while not self.has_steady_evidence and self.round_count < _MAX_EVIDENCE_ROUNDS * budget:
            self.run_round()

    def extend_draws(self, ess: int, budget: float) -> bool:
        """Run one more round towards `ess`; return False instead at the work limit times `budget`."""
        if self.round_count >= _MAX_TOTAL_ROUNDS * budget:
            return False
        # A large target ESS needs more particles, as do rare narrow modes, on which rounds disagree.
        self.particle_count = max(
            self.particle_count, 4 * min(ess // 8, 2**13), 256 << min(self.round_count // 5, 4)
        )
        self.run_round()
        return True

    def _run_smc(
        self,
        proposal: Sequence[StudentTMixture],
        kernels: Kernels | None,
        oversampling: int,
        sweep_count: int,
    ) -> SMCResult:
        """Run SMC from `oversampling` draws per particle; if `kernels` is None, refit them at each step."""

        def run_with_seed(seed: int) -> tuple:
            rng, count = np.random.default_rng(seed), self.particle_count
            round_kernels = kernels or partial(self._fit_kernels, rng=rng)
            return tuple(
                run_block_smc(
                    self.posterior, proposal, round_kernels, oversampling * count, count, sweep_count, rng
                )
            )

        return SMCResult(*run_checkpointed_step(run_with_seed, int(self.rng.integers(2**62))))

    def _fit_proposals(self) -> None:
        """Fit the proposals and the kernels to the recent rounds."""
        points, self.evaluations = (
            np.concatenate([getattr(result, name) for result in self.recent_rounds])
            for name in ("points", "evaluations")
        )
        self.points = self.sort_exchangeable_blocks(points)
        self.kernels = self._fit_kernels(self.points, self.rng)
        self.fitted_mixtures = [mixture for _, mixture in self.kernels[: len(self.posterior.blocks)]]

    def _fit_kernels(self, points: np.ndarray, rng: np.random.Generator) -> Kernels:
        """Fit a mixture to each block, and one to the joint blocks."""
        blocks, labels = self.posterior.blocks, self.label_modes(points)
        resolution = self.compute_resolution(points)
        kernels = [
            (block, fit_mixture(points[:, block], labels[:, i], resolution[:, block], background, rng))
            for i, (block, background) in enumerate(zip(blocks, self.background_mixtures, strict=True))
        ]
        joint_blocks, joint_labels = self.select_joint_blocks(labels)
        if len(joint_blocks) > 1:
            block = np.concatenate([blocks[i] for i in joint_blocks])
            kernels.append(
                (block, fit_mixture(points[:, block], joint_labels, resolution[:, block], None, rng))
            )
        return kernels
