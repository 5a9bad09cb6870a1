"""Each object's integral under every quadrature rule, and checks that are independent of its fitted peaks.

Rules with the same centre miss the same peaks. So nodes that span the population first screen each object
for further peaks, and the dense reference search runs only on objects that fail the screen.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.inference.hierarchical.selection_normaliser import MAX_DRIFT, MAX_OFFSET
from astroinfer.model import small_linalg
from astroinfer.model.hierarchical import peaks
from astroinfer.model.hierarchical.latent_conditional import LatentConditional
from astroinfer.model.hierarchical.quadrature import INITIAL_RULE, RULES_BY_DIMENSION, QuadratureRule
from astroinfer.model.posterior import Posterior, PosteriorSpec

# Objects times nodes in one check; a random subset represents a larger catalogue.
_MAX_EVALUATIONS = 2_000_000
_MAX_REFERENCE_OBJECTS, _REFERENCE_STRIDE = 128, 3  # the reference search takes every third point
_REFERENCE_RULES = {1: QuadratureRule(97, 6), 2: QuadratureRule(21, 3.2), 3: QuadratureRule(9)}
_SCREEN_NODES = 128  # for each true value; they shift at random between objects and parameter values
_RADIAL_STEP = 0.03  # of the distance to the peak: the node spacing of the finest one-dimensional rule
_MIN_FINITE_NODES = 3


class RuleComparison(NamedTuple):
    """The result of `compare_rules`.

    Attributes
    ----------
    search
        The cheapest peak search that the reference confirms; None where each component has one peak.
    errors
        Each rule's total log-likelihood minus the finest rule's, shape (points, rules).
    failure_reason
        Why no search could be confirmed, or empty.
    """

    search: peaks.PeakSearch | None
    errors: np.ndarray
    failure_reason: str = ""


def is_negligible(errors: np.ndarray) -> bool:
    """Whether `errors` in the total ln L, one for each point, move neither the posterior nor the evidence."""
    return bool(np.isfinite(errors).all() and errors.std() < MAX_DRIFT and abs(errors.mean()) < MAX_OFFSET)


def compare_rules(posterior: Posterior, points: np.ndarray) -> RuleComparison:
    """Select the peak search, and measure each quadrature rule's error under it.

    Parameters
    ----------
    posterior
        A hierarchy. Its current search is tried first, and then the larger ones.
    points
        Coordinates that represent the posterior, shape (points, parameters).

    Returns
    -------
    RuleComparison
        The search, the errors and any failure reason.
    """
    marginal: Any = posterior.likelihood.outcome
    d, object_count = len(marginal.levels.true), len(posterior.likelihood)
    rules, rng = _get_rules(d), np.random.default_rng(0)
    *searches, reference_search = (None, *peaks.get_peak_searches(d))
    node_count = sum(len(rule.compute_nodes(d)[0]) for rule in rules) * marginal.component_count
    rows = rng.permutation(object_count)[: max(_MAX_EVALUATIONS // max(node_count, 1000), 64)]
    reference, reference_rule, failure_reason = None, _REFERENCE_RULES.get(d, INITIAL_RULE), ""
    suspects = np.arange(len(rows))

    for search in searches[searches.index(marginal.search) :]:
        if search:  # the screen's failures come first among the rows that are retained
            order = np.concatenate([suspects, np.setdiff1d(np.arange(len(rows)), suspects)])
            order = order[: max(len(rows) // search.peak_count, _MAX_REFERENCE_OBJECTS)]
            rows, suspects = rows[order], np.arange(min(len(suspects), len(order)))
        integrals, is_suspect = _evaluate_rules(posterior, rows, points, search, rules)
        is_possible = (integrals[..., -1] != -np.inf).all(axis=1)
        totals = integrals[is_possible].sum(axis=1) * object_count / len(rows)
        errors = totals - totals[:, -1:]
        if reference is None:
            suspects = np.flatnonzero(is_suspect.any(axis=0) | bool(search))
            if not len(suspects):
                return RuleComparison(search, errors)
            scale = object_count / len(rows) * max(len(suspects) / _MAX_REFERENCE_OBJECTS, 1)
            suspects = suspects[:_MAX_REFERENCE_OBJECTS]
            reference, is_unresolved = _evaluate_rules(
                posterior, rows[suspects], points[::_REFERENCE_STRIDE], reference_search, (reference_rule,)
            )
            if is_unresolved.mean() > 0.5:
                failure_reason = (
                    "the density of the true values is zero at nearly every node that spans the population, "
                    "so further peaks cannot be excluded. Compute it in logarithms, as with jnp.logaddexp"
                )
                return RuleComparison(search, errors, failure_reason)
        with np.errstate(invalid="ignore"):
            compared = integrals[::_REFERENCE_STRIDE, suspects]
            differences = np.where(compared == reference, 0, compared - reference)
        differences = scale * differences.sum(axis=1)
        if any(is_negligible(differences[:, index]) for index in (rules.index(reference_rule), -1)):
            return RuleComparison(search, errors)
    failure_reason = (
        "the true values have separate peaks that the search does not resolve: a denser search changes ln L "
        f"by {np.abs(differences[:, -1]).max():.2g}. Write them as a Mixture distribution"
    )
    return RuleComparison(search, errors, failure_reason)


def _get_rules(dimension: int) -> tuple[QuadratureRule, ...]:
    return RULES_BY_DIMENSION.get(dimension, (INITIAL_RULE,))


def _evaluate_rules(
    posterior: Posterior, rows: np.ndarray, points: np.ndarray, search: Any, rules: tuple[QuadratureRule, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The log integrals, shape (points, rows, rules), and the screening flags, shape (points, rows)."""
    marginal: Any = posterior.likelihood.outcome
    subset = posterior.of_rows(rows).with_likelihood(
        outcome=replace(marginal, rule=INITIAL_RULE, search=search)
    )
    shape = (len(points), len(subset.arguments["data"]["weight"]), len(marginal.levels.true))
    shifts = np.random.default_rng(1).uniform(size=shape)
    program = subset.program(_integrate_objects, points[0], shifts[0], static=rules)
    results = [jax.device_get(program(z, shift)) for z, shift in zip(points, shifts, strict=True)]
    integrals, flags = (np.array(arrays)[:, : len(rows)] for arrays in zip(*results, strict=True))
    return integrals, flags


def _integrate_objects(
    static: tuple[PosteriorSpec, tuple], arguments: Mapping[str, Any], z: Any, shifts: Any
) -> Any:
    """Each object's log integral by rule, and a flag: it fails the screen, or the search sees only zeros."""
    spec, rules = static
    marginal: Any = spec.outcome
    data, d, search = arguments["data"], len(marginal.levels.true), marginal.search
    params = spec.space.forward(z, arguments["numbers"], data)[0]
    rule_offsets, log_weights = zip(*(rule.compute_nodes(d) for rule in rules), strict=True)
    offsets, edges = np.vstack(rule_offsets), np.cumsum([len(array) for array in rule_offsets])
    lattice = peaks.create_lattice(
        (search.node_count or search.start_count) if search else _SCREEN_NODES * d, d
    )

    def integrate_component(conditional: LatentConditional, shift: Any) -> tuple[Any, Any, Any]:
        component_peaks = peaks.find_peaks(conditional, search)
        frame = jax.tree.map(lambda array: array[0], component_peaks.frames)
        nodes, log_factors = peaks.place_peak_nodes(component_peaks, offsets)
        outer, log_jacobians = peaks.place_spanning_nodes(
            peaks.estimate_span(conditional, frame), (lattice + shift) % 1
        )
        inner = outer[:0] if search else outer + _RADIAL_STEP * (frame.centre - outer)
        log_terms = jax.vmap(conditional.log_joint)(jnp.vstack([outer, inner, nodes.reshape(-1, d)]))
        log_outer, log_inner, log_terms = jnp.split(log_terms, [len(outer), len(outer) + len(inner)])
        log_terms = peaks.mask_overflow(log_terms.reshape(log_factors.shape) + log_factors, offsets)
        terms = jnp.split(log_terms + np.concatenate(log_weights), edges[:-1], axis=1)
        integrals = jnp.stack([jax.nn.logsumexp(array) for array in terms])
        is_finite = jnp.isfinite(log_outer)
        if search:
            return integrals, is_finite.sum() < _MIN_FINITE_NODES, -jnp.inf
        # A single peak falls along every ray. The finest one-dimensional rule resolves a slow rise itself.
        is_beyond = (
            small_linalg.squared_norm(frame.standardise_points(outer)) > np.abs(offsets).max() ** 2 / 4
        )
        max_rise = jnp.where(is_beyond | (d > 1), 0.01, 0.3) + 1e-9 * jnp.abs(log_outer)
        is_rising = is_finite & ~(log_outer - log_inner < max_rise)
        tail_terms = jnp.where(
            is_finite & is_beyond & (d in RULES_BY_DIMENSION), log_outer + log_jacobians, -jnp.inf
        )
        return integrals, is_rising.any() | ~is_finite.any(), tail_terms.max() - np.log(len(outer))

    def integrate_object(row: Mapping[str, Any], shift: Any) -> tuple[Any, Any]:
        integrals, flags, log_tails = LatentConditional(marginal.levels, params, row).map_components(
            lambda component: integrate_component(component, shift)
        )
        integrals = jax.nn.logsumexp(integrals, axis=0) if len(integrals) > 1 else integrals[0]
        return integrals, flags.any() | (log_tails.max() > integrals[-1] + np.log(1e-4))

    width = len(offsets) * search.peak_count**2 + len(lattice) if search else 1
    return marginal.map_objects(integrate_object, data, shifts, width=width)
