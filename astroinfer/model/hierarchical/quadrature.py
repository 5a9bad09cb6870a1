"""Quadrature rules for one object's latent value, in standard deviations about its mode."""

from dataclasses import dataclass
from itertools import product

import numpy as np


@dataclass(frozen=True)
class QuadratureRule:
    """A tensor-product quadrature rule.

    Attributes
    ----------
    size
        The number of nodes per axis.
    half_range
        Zero for adaptive Gauss-Hermite (Liu & Pierce 1994). Otherwise the trapezoid rule in t over
        ±`half_range`, with nodes at sinh t, which covers heavy tails and secondary peaks.
    """

    size: int
    half_range: float = 0.0

    def __str__(self) -> str:
        return f"{self.size}-point {'sinh-trapezoid' if self.half_range else 'Gauss-Hermite'} quadrature"

    def compute_nodes(self, d: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the nodes in `d` dimensions, shape (k, d), and their log weights, shape (k,)."""
        if d not in RULES_BY_DIMENSION:  # the degree-3 spherical rule, which serves only to start a chain
            points = np.sqrt(d) * np.vstack([np.eye(d), -np.eye(d)])
            return points, np.full(2 * d, d / 2 * (1 + np.log(2 * np.pi)) - np.log(2 * d))
        if self.half_range:
            t, step = np.linspace(-self.half_range, self.half_range, self.size, retstep=True)
            axis, log_weights = np.sinh(t), np.log(step * np.cosh(t))
        else:
            axis, weights = np.polynomial.hermite_e.hermegauss(self.size)
            log_weights = np.log(weights) + axis**2 / 2
        return np.array(list(product(axis, repeat=d))), np.sum(list(product(log_weights, repeat=d)), axis=1)


INITIAL_RULE = QuadratureRule(5)
RULES_BY_DIMENSION = {
    1: (
        INITIAL_RULE,
        QuadratureRule(9),
        QuadratureRule(15),
        QuadratureRule(25, 3.5),
        QuadratureRule(49, 4.5),
        QuadratureRule(97, 6),
        QuadratureRule(241, 8),
        QuadratureRule(600, 10),
    ),
    2: (
        INITIAL_RULE,
        QuadratureRule(9),
        QuadratureRule(15),
        QuadratureRule(21, 3.2),
        QuadratureRule(35, 4),
        QuadratureRule(64, 5.5),
    ),
    3: (INITIAL_RULE, QuadratureRule(9), QuadratureRule(22, 3.2)),
}
"""By dimension, the rules in order of cost. The last is only a reference for the others' errors."""
