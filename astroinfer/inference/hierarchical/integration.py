"""Selection of the quadrature rules for a hierarchy's integrals, and measurement of their error.

Errors in the objects' terms accumulate, so each rule is assessed by the error in the total log-likelihood.
Its variation over the posterior shifts the parameters by that many standard deviations, and its mean
shifts the evidence.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from astroinfer.errors import ModelError
from astroinfer.inference.hierarchical import selection_normaliser
from astroinfer.inference.hierarchical.integral_checks import compare_rules, is_negligible
from astroinfer.inference.optimize import secant, subsampled_mode_search
from astroinfer.inference.sampler import Finder
from astroinfer.model.hierarchical.censoring import find_censored_index
from astroinfer.model.hierarchical.latent_conditional import LatentConditional
from astroinfer.model.hierarchical.marginal_likelihood import MarginalLikelihood
from astroinfer.model.hierarchical.quadrature import INITIAL_RULE, RULES_BY_DIMENSION
from astroinfer.model.modes import ModeSearchResult
from astroinfer.model.names import format_named_values
from astroinfer.model.posterior import Posterior, PosteriorSpec

_CHECK_POINT_COUNT = 12


def select_quadrature(
    posterior: Posterior, search_modes: Finder
) -> tuple[Posterior, ModeSearchResult | None]:
    """Refine the quadrature rules until they are accurate around the dominant mode.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    search_modes
        The mode search.

    Returns
    -------
    posterior : Posterior
        The posterior with the selected rules. Its likelihood's `doubt` is set if none is accurate enough.
    search_result : ModeSearchResult or None
        The modes, if they were needed to select the rules.
    """
    marginal = posterior.likelihood.outcome
    track_modes = subsampled_mode_search.track_modes
    if posterior.likelihood.survey_integral:
        search_modes = (
            secant.search_modes if search_modes is subsampled_mode_search.search_modes else search_modes
        )
        track_modes = secant.track_modes
    elif not isinstance(marginal, MarginalLikelihood):
        return posterior, None
    else:
        is_closed, component_count, censored_index = _inspect_levels(posterior)
        marginal = replace(
            marginal,
            rule=None if is_closed else INITIAL_RULE,
            component_count=component_count,
            censored_index=censored_index,
        )
        posterior = posterior.with_likelihood(outcome=marginal)
        if is_closed and not marginal.levels.selection:
            return posterior, None
        selection_normaliser.check_object_selection(posterior)
    rng = np.random.default_rng(0)
    search_result = search_modes(posterior, rng)
    while True:
        dominant_mode = max(search_result.modes, key=lambda mode: mode.log_mass)
        steps = rng.normal(size=(_CHECK_POINT_COUNT // 2, posterior.size)) @ dominant_mode.scale.T
        finer, failure_reason = refine_quadrature(
            posterior, dominant_mode.position + np.vstack([steps, -steps])
        )
        if finer is posterior:
            return posterior.with_likelihood(
                doubt=failure_reason
            ) if failure_reason else posterior, search_result
        # Modes found without some peaks are not valid starting points once those peaks are included.
        has_new_peaks = _get_peak_search(finer) != _get_peak_search(posterior)
        posterior = finer
        search_result = search_modes(finer, rng) if has_new_peaks else track_modes(finer, search_result)
        if failure_reason:
            return posterior.with_likelihood(doubt=failure_reason), search_result


def verify_quadrature(posterior: Posterior, draws: np.ndarray, rng: np.random.Generator) -> Posterior:
    """Check the accuracy of the integrals at posterior draws.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    draws
        Coordinates, shape (..., d).
    rng
        The random generator.

    Returns
    -------
    Posterior
        The same object if no change is needed; otherwise a posterior to sample again.
    """
    levels = posterior.likelihood.levels
    if not (levels or posterior.likelihood.integral) or posterior.likelihood.doubt:
        return posterior
    points = rng.permutation(draws.reshape(-1, posterior.size))[:_CHECK_POINT_COUNT]
    if levels and levels.marginal and levels.measurement and not posterior.likelihood.portable:
        if not _inspect_levels(posterior, use_marginal=False)[0]:  # the objects' draws need all the peaks
            comparison = compare_rules(posterior, points)
            if comparison.failure_reason:
                return posterior.with_likelihood(doubt=comparison.failure_reason, has_unverified_peaks=True)
            if comparison.search != _get_peak_search(posterior):
                return _replace_marginal(posterior, search=comparison.search)
        _check_declared_marginal(posterior, points[0])
    finer, failure_reason = refine_quadrature(posterior, points)
    return finer.with_likelihood(doubt=failure_reason) if failure_reason else finer


def describe_marginalisation(posterior: Posterior) -> list[str]:
    """Describe how the true values were marginalised.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.

    Returns
    -------
    list of str
        One note, or none if there are no true values or the integration failed.
    """
    likelihood, levels = posterior.likelihood, posterior.likelihood.levels
    if levels is None or not levels.measurement or likelihood.doubt:
        return []
    rule = getattr(likelihood.outcome, "rule", None)
    method = "with the model's marginal" if levels.marginal else "exactly, as both levels are Gaussian"
    if rule and getattr(likelihood.outcome, "is_multimodal", False):
        rule = f"{rule} on each of their separate peaks"
    return [f"The true values were integrated out {f'by {rule}' if rule else method}."]


def _inspect_levels(posterior: Posterior, use_marginal: bool = True) -> tuple[bool, int, int | None]:
    """Whether the objects need no quadrature, their number of mixture components, and `censored_index`."""
    marginal: Any = posterior.likelihood.outcome
    if not marginal.levels.measurement:
        return True, 1, None
    is_declared = bool(use_marginal and marginal.levels.marginal and not marginal.levels.cut)
    if is_declared and posterior.likelihood.portable:  # tracing would undo the saving of a stored trace
        return True, 1, None
    results = []

    def inspect_object(conditional: LatentConditional) -> None:
        is_closed = is_declared or conditional.is_linear_gaussian
        index = None if is_closed or marginal.levels.marginal else find_censored_index(conditional)
        results.append((is_closed or index is not None, conditional.component_count, index))

    def trace_objects(z: Any, arguments: Mapping[str, Any]) -> None:
        params = posterior.space.forward(z, arguments["numbers"], arguments["data"])[0]
        marginal.map_objects(
            lambda row: inspect_object(LatentConditional(marginal.levels, params, row)), arguments["data"]
        )

    jax.eval_shape(trace_objects, np.zeros(posterior.size), posterior.arguments)
    return results[0]


def _get_peak_search(posterior: Posterior) -> Any:
    return getattr(posterior.likelihood.outcome, "search", None)


def _replace_marginal(posterior: Posterior, **changes: Any) -> Posterior:
    """`posterior` with these fields of its `MarginalLikelihood`; the same object if none of them changes."""
    marginal: Any = posterior.likelihood.outcome
    changed = replace(marginal, **changes)
    return posterior if changed == marginal else posterior.with_likelihood(outcome=changed)


def refine_quadrature(posterior: Posterior, points: np.ndarray) -> tuple[Posterior, str]:
    """Refine the quadrature rules if their error at `points` is too large.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    points
        Coordinates that represent the posterior, shape (n, d).

    Returns
    -------
    posterior : Posterior
        The refined posterior, or the same object if it is not refined.
    failure_reason : str
        Why no rule is accurate enough; otherwise empty.
    """
    marginal: Any = posterior.likelihood.outcome
    if posterior.likelihood.integral:
        finer, failure_reason = selection_normaliser.refine_normaliser(posterior, points)
        if finer is not posterior or not posterior.likelihood.levels:
            return finer, failure_reason
    if marginal.rule is None:
        return posterior, ""
    d = len(marginal.levels.true)
    search, errors, failure_reason = compare_rules(posterior, points)
    if search != marginal.search:  # the rule was chosen for other peaks, and the modes must be found again
        posterior = _replace_marginal(posterior, search=search, rule=INITIAL_RULE)
    if failure_reason:
        return posterior.with_likelihood(has_unverified_peaks=True), failure_reason
    if d not in RULES_BY_DIMENSION:
        return (
            posterior,
            f"each object has {d} true values, and quadrature takes at most {max(RULES_BY_DIMENSION)}",
        )
    current_marginal: Any = posterior.likelihood.outcome
    for k in range(RULES_BY_DIMENSION[d].index(current_marginal.rule), len(RULES_BY_DIMENSION[d]) - 1):
        if is_negligible(errors[:, k]):
            return _replace_marginal(posterior, rule=RULES_BY_DIMENSION[d][k]), ""
    if search != marginal.search:
        return posterior, ""
    return (
        posterior,
        f"quadrature over the true values leaves an error of {np.abs(errors[:, -2]).max():.2g} in ln L",
    )


def _check_declared_marginal(posterior: Posterior, z: np.ndarray) -> None:
    """Raise ModelError if the declared marginal disagrees with quadrature on the first 64 objects."""
    likelihood, subset = posterior.likelihood, posterior.of_rows(slice(64))
    declared, computed = jax.device_get(subset.program(_compute_both_marginals, z)(z))
    if np.median(np.abs(declared - computed)) > 0.01:
        i = int(np.abs(declared - computed).argmax())
        raise ModelError(
            f"{getattr(likelihood.levels.marginal, 'location', 'The marginal')} gives object {i + 1} a "
            f"log-likelihood of {declared[i]:.4g} at {format_named_values(subset.named(subset.values(z)))}, "
            f"but the population and the measurement give {computed[i]:.4g}. Correct it, or leave it out."
        )


def _compute_both_marginals(spec: PosteriorSpec, arguments: Mapping[str, Any], z: Any) -> tuple[Any, Any]:
    marginal: Any = spec.outcome
    params = spec.space.forward(z, arguments["numbers"], arguments["data"])[0]
    rules = RULES_BY_DIMENSION.get(len(marginal.levels.true))
    numerical = replace(
        marginal, levels=replace(marginal.levels, marginal=None), rule=rules[-1] if rules else None
    )

    def compute_object_marginals(row: Mapping[str, Any]) -> tuple[Any, Any]:
        declared = marginal.compute_log_marginal(params, row)
        can_integrate = rules or LatentConditional(numerical.levels, params, row).is_linear_gaussian
        return declared, numerical.compute_log_marginal(params, row) if can_integrate else declared

    return marginal.map_objects(compute_object_marginals, arguments["data"])
