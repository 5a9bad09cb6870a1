"""Importance weights: their normalisation, smoothing, ESS, evidence, convergence and resampling."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from astroinfer.inference.convergence import check_convergence
from astroinfer.inference.importance.psis import MAX_PARETO_K, smooth_log_weights
from astroinfer.inference.resampling import compute_weights_ess, resample_systematic
from astroinfer.runs.diagnostics import ConvergenceDiagnostics


@dataclass(frozen=True)
class ImportanceWeights:
    """The weights of n draws from a proposal.

    Attributes
    ----------
    weights
        Shape (n,). They sum to 1, or are all 0 if no draw has a positive weight.
    ess
        Their effective sample size.
    log_evidence
        The log of the mean unsmoothed weight: an estimate of ln Z if the proposal is normalised.
    pareto_k
        The Pareto shape of the weights' tail; None if they were not smoothed.
    """

    weights: np.ndarray
    ess: float
    log_evidence: float
    pareto_k: float | None

    @classmethod
    def from_log_weights(cls, log_weights: np.ndarray, smooth: bool = False, **fields: Any) -> Self:
        """Normalise log weights.

        Parameters
        ----------
        log_weights
            ln target − ln proposal at each draw, shape (n,). NaN counts as a zero weight.
        smooth
            Whether to apply Pareto smoothing.
        fields
            The further fields of a subclass.

        Returns
        -------
        ImportanceWeights
            The weights and their statistics.
        """
        maximum, pareto_k = np.fmax.reduce(log_weights), math.inf if smooth else None
        if not np.isfinite(maximum):
            return cls(np.zeros(len(log_weights)), 0.0, -math.inf, pareto_k, **fields)
        weights = np.fmax(np.exp(log_weights - maximum), 0).astype(float)
        total = weights.sum()
        if smooth:
            smoothed, pareto_k = smooth_log_weights(np.fmax(log_weights, -np.inf))
            weights = np.exp(smoothed)
        else:
            weights /= total
        log_evidence = float(maximum) + math.log(total / len(weights))
        return cls(weights, compute_weights_ess(weights), log_evidence, pareto_k, **fields)

    @property
    def efficiency(self) -> float:
        """The ESS divided by the number of draws."""
        return self.ess / len(self.weights)

    @property
    def has_heavy_tail(self) -> bool:
        """Whether the Pareto k is too large for the estimates to be reliable."""
        return self.pareto_k is not None and self.pareto_k > MAX_PARETO_K

    def compute_mean(self, values: np.ndarray) -> float:
        """Return the weighted mean of `values`, shape (n,), which may be NaN where the weight is zero."""
        return float(np.where(self.weights > 0, values, 0) @ self.weights)

    def check_convergence(self, ess: int) -> str:
        """Check the ESS against the target `ess`, and the Pareto k; return any failure reason."""
        if self.has_heavy_tail:
            return f"the importance weights have a Pareto k of {self.pareto_k:.2f}, above {MAX_PARETO_K}"
        return check_convergence({"the importance sample": ConvergenceDiagnostics(self.ess)}, ess)

    def resample(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Draw `size` indices by systematic resampling in a random order. Duplicates are adjacent."""
        order = rng.permutation(len(self.weights))
        return order[resample_systematic(self.weights[order], None, size)]
