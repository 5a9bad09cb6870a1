"""Pooling the particles and evidence of repeated SMC runs, whose proposals adapt between rounds."""

import math
from typing import NamedTuple

import numpy as np

_MAX_ROUND_ERROR = 0.3  # rounds with a larger error in ln Z are rejected
_MAX_ERROR_RATIO = 2.5  # earlier rounds are discarded if their error exceeds the latest by this factor
_HISTORY_LENGTH = 10  # rounds


class SMCResult(NamedTuple):
    """The result of one SMC run.

    Attributes
    ----------
    points
        Equally weighted particles, shape (n, d); those with a common ancestor are adjacent.
    evaluations
        The model's values at each particle, shape (n, ...).
    log_evidence, log_evidence_error
        ln Z and its standard error.
    step_count
        Number of tempering steps.
    """

    points: np.ndarray
    evaluations: np.ndarray
    log_evidence: float
    log_evidence_error: float
    step_count: int


class SMCRoundPool:
    """The rounds of an adaptive SMC sampler, starting with an exploratory one.

    Attributes
    ----------
    tolerance, min_round_count
        The standard error of a steady ln Z, and the number of rounds after the first that it needs.
    last_round
        The latest round.
    round_count
        Number of rounds after the first.
    accepted_rounds
        The rounds that contribute to the draws and the evidence.
    recent_rounds
        The rounds to which proposals should be fitted. There are several, since one may have no particle in a
        low-probability mode.
    is_stable
        Whether the latest round was precise, and found no mode that the earlier ones missed.
    """

    def __init__(self, first_round: SMCResult, tolerance: float = 0.08, min_round_count: int = 2) -> None:
        self.tolerance, self.min_round_count = tolerance, min_round_count
        self.last_round, self.round_count, self.is_stable = first_round, 0, False
        self.accepted_rounds: list[SMCResult] = []
        self.recent_rounds = [first_round]

    def add_round(self, result: SMCResult, is_exploratory: bool = False) -> None:
        """Add a round, and discard the earlier ones that it supersedes.

        Parameters
        ----------
        result
            The new round.
        is_exploratory
            Whether its kernels adapted to its own particles. That biases ln Z, so the round is not accepted.
        """
        (log_evidence, error), new_error = self.log_evidence, result.log_evidence_error
        # A significant increase in ln Z means that all earlier rounds missed a mode.
        found_new_mode = result.log_evidence - log_evidence > 0.3 + 4 * math.hypot(new_error, error)
        if found_new_mode:
            self.accepted_rounds, self.recent_rounds = [], []
        self.last_round, self.round_count = result, self.round_count + 1
        self.recent_rounds = [*self.recent_rounds, result][-_HISTORY_LENGTH:]
        self.is_stable = (
            not found_new_mode and self.round_count >= self.min_round_count and new_error < _MAX_ROUND_ERROR
        )
        if not is_exploratory and new_error < _MAX_ROUND_ERROR:
            self.accepted_rounds = [
                earlier
                for earlier in self.accepted_rounds
                if earlier.log_evidence_error < _MAX_ERROR_RATIO * new_error
            ] + [result]

    @property
    def result_rounds(self) -> list[SMCResult]:
        """The accepted rounds, or the last round if none is accepted."""
        return self.accepted_rounds or [self.last_round]

    @property
    def log_evidence(self) -> tuple[float, float]:
        """ln Z, and the larger of its within-round and between-round standard errors."""
        values, errors = np.transpose(
            [(result.log_evidence, result.log_evidence_error) for result in self.result_rounds]
        )
        mean, n = np.logaddexp.reduce(values) - np.log(len(values)), len(values)
        between_round_error = np.exp(values - mean).std(ddof=1) / np.sqrt(n) if n > 1 else 0.0
        return float(mean), float(max(np.linalg.norm(errors) / n, between_round_error))

    @property
    def has_steady_evidence(self) -> bool:
        """Whether the rounds agree and the error of ln Z is within the tolerance."""
        return self.is_stable and self.log_evidence[1] < self.tolerance
