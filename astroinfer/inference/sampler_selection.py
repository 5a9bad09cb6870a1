"""The built-in samplers, their requirements, and the automatic choice among them."""

from dataclasses import replace
from functools import partial

import numpy as np

from astroinfer.errors import ModelError
from astroinfer.inference import minibatch
from astroinfer.inference.convergence import StoppingCriteria, check_convergence
from astroinfer.inference.importance import laplace
from astroinfer.inference.importance.bridge_sampling import fit_gaussian
from astroinfer.inference.importance.laplace import correct_gaussian
from astroinfer.inference.mcmc import (
    ensemble,
    gibbs,
    hmc,
    likelihood_estimators,
    metropolis,
    nuts,
    pseudo_marginal,
    subsampled_hmc,
)
from astroinfer.inference.optimize import advi, expectation_maximisation, map_estimate, simulated_annealing
from astroinfer.inference.optimize.global_search import needs_pilot
from astroinfer.inference.sampler import Sampler, SamplerResult
from astroinfer.inference.smc import tempered
from astroinfer.inference.target import Target
from astroinfer.model.posterior import Posterior
from astroinfer.model.whole_data import WholeDataLikelihood

MIN_LAPLACE_COST = 1000  # density terms per evaluation, from which Laplace's approximation is tried
_MIN_EFFICIENCY = 0.5
_MIN_COSTLY_EFFICIENCY = 0.25  # with a peak search, or in plain NumPy, MCMC costs more than this loss
_MIN_REFIT_EFFICIENCY = 0.06
_MAX_OWN_PARETO_K = 0.55  # a user's model may have any tails, and from 0.5 the weights have infinite variance
_MAX_NUTS_NODES = 150  # for each object
_MAX_CHEAP_COST = 10_000
_MAX_ENSEMBLE_DIMENSION = 50
_MAX_REFITS = 2
_MAX_METROPOLIS_DIMENSION = 6
_MIN_FALLBACK_BUDGET = 0.2  # to try a second sampler; minor modes have a smaller budget


def sample_auto(target: Target, criteria: StoppingCriteria, rng: np.random.Generator) -> SamplerResult:
    """Run the cheapest sampler that passes its convergence check, and note the choice and the reason.

    Parameters
    ----------
    target
        The density to sample: the posterior restricted to one mode.
    criteria
        The target ESS and the budget.
    rng
        The random generator.

    Returns
    -------
    SamplerResult
        The draws, their diagnostics and any failure reason.
    """
    likelihood = target.posterior.likelihood
    if likelihood.doubt and likelihood.levels and getattr(likelihood.outcome, "rule", None):
        return _add_selection_note(
            gibbs.sample_gibbs(target, criteria, rng), f"gibbs, since {likelihood.doubt}"
        )
    is_expensive = getattr(likelihood.outcome, "rule", None) or not likelihood.traceable
    note_suffix = ""
    is_large_survey = likelihood.survey_integral and len(likelihood) >= MIN_LAPLACE_COST
    is_own_model = isinstance(likelihood, WholeDataLikelihood) or (
        likelihood.levels and not likelihood.portable
    )
    is_costly_hierarchy = likelihood.levels and (is_expensive or likelihood.cost >= MIN_LAPLACE_COST)
    should_try_laplace = is_large_survey or is_own_model or is_costly_hierarchy
    if should_try_laplace and (result := _try_laplace(target, criteria, rng, bool(is_own_model))):
        check_summary = "Pareto k {pareto_k:.2f}, efficiency {efficiency:.0%}".format(**result.details)
        if not result.failure_reason:
            return _add_selection_note(
                result, f"laplace with importance weights: the posterior is nearly Gaussian ({check_summary})"
            )
        note_suffix = f", after laplace failed its check ({check_summary})"
    if not likelihood.traceable:
        return _add_selection_note(
            metropolis.sample_metropolis(target, criteria, rng),
            f"metropolis, which needs no gradient{note_suffix}",
        )
    if likelihood.survey_integral and target.posterior.size <= _MAX_METROPOLIS_DIMENSION:
        result = metropolis.sample_metropolis(target, replace(criteria, budget=criteria.budget / 5), rng)
        if not result.failure_reason:
            return _add_selection_note(
                result, f"metropolis, which is exact, and quickest with few parameters{note_suffix}"
            )
    if _is_joint_sampling_cheaper(target.posterior):
        result = gibbs.sample_gibbs(target, replace(criteria, budget=criteria.budget / 5), rng)
        if not result.failure_reason:
            return _add_selection_note(
                result, f"gibbs, which is cheaper here than NUTS on the quadrature{note_suffix}"
            )
    nuts_result = nuts.sample_nuts(target, criteria, rng)
    is_limited_by_divergences = (
        not check_convergence(nuts_result.diagnostics, criteria.ess)
        or nuts_result.stats["diverging"].mean() > 0.1
    )
    is_small = target.posterior.size <= _MAX_ENSEMBLE_DIMENSION
    if not (
        nuts_result.failure_reason
        and is_limited_by_divergences
        and is_small
        and criteria.budget >= _MIN_FALLBACK_BUDGET
    ):
        return _add_selection_note(
            nuts_result, f"nuts, which is exact and uses the model's gradient{note_suffix}"
        )
    ensemble_result = ensemble.sample_ensemble(target, criteria, rng)
    if ensemble_result.failure_reason:
        return replace(
            nuts_result,
            failure_reason=f"NUTS kept diverging, and with emcee {ensemble_result.failure_reason}",
        )
    return _add_selection_note(ensemble_result, "emcee, since NUTS kept diverging")


def _try_laplace(
    target: Target, criteria: StoppingCriteria, rng: np.random.Generator, is_own_model: bool
) -> SamplerResult | None:
    """Importance-sample from the mode's Gaussian, refitting it if that helps; None where it does not suit."""
    posterior, likelihood = target.posterior, target.posterior.likelihood
    if needs_pilot(posterior):
        return None
    # A peak search makes the curvature at the mode noisy, and a skewed posterior is not centred on its mode.
    is_multimodal = getattr(likelihood.outcome, "rule", None) and getattr(
        likelihood.outcome, "is_multimodal", False
    )
    is_costly = is_multimodal or not likelihood.traceable
    min_efficiency = _MIN_COSTLY_EFFICIENCY if is_costly else _MIN_EFFICIENCY
    # Where draws cost little beside compilation, more of them halve the Monte Carlo error.
    is_cheap = is_own_model and not is_costly and likelihood.cost < _MAX_CHEAP_COST
    settings = laplace.ImportanceSettings(min_efficiency, min_ess=3000 if is_cheap else 1000)
    settings = (
        settings._replace(max_pareto_k=_MAX_OWN_PARETO_K) if is_own_model and not is_multimodal else settings
    )
    gaussian = target.mode.position, target.mode.scale
    try:
        for remaining in reversed(range(1 + _MAX_REFITS * bool(is_multimodal or is_own_model))):
            training = result = correct_gaussian("laplace", target, *gaussian, criteria, rng, settings)
            efficiency = result.details["efficiency"]
            if not (result.failure_reason and remaining) or (
                efficiency < _MIN_REFIT_EFFICIENCY and not is_multimodal
            ):
                break
            settings = settings._replace(
                tail_factor=2 if result.details["pareto_k"] > _MAX_OWN_PARETO_K else settings.tail_factor
            )
            training_ess = 30 * posterior.size
            if efficiency > 2 * _MIN_REFIT_EFFICIENCY and training_ess > efficiency * result.points.shape[1]:
                training_settings = settings._replace(min_efficiency=_MIN_REFIT_EFFICIENCY, min_ess=0)
                training = correct_gaussian(
                    "laplace", target, *gaussian, replace(criteria, ess=training_ess), rng, training_settings
                )
            points = training.points.reshape(-1, posterior.size)
            if len(np.unique(points, axis=0)) < 5 * posterior.size:
                break
            gaussian = fit_gaussian(points)
    except ModelError:
        if not (isinstance(likelihood, WholeDataLikelihood) and likelihood.traceable):
            raise
        return None  # a NaN in the proposal's tails; NUTS reports any that the posterior reaches
    return result


def _is_joint_sampling_cheaper(posterior: Posterior) -> bool:
    """Return whether the quadrature that was found necessary has too many nodes to differentiate."""
    likelihood, marginal = posterior.likelihood, posterior.likelihood.outcome
    if not getattr(marginal, "rule", None) or getattr(marginal, "is_multimodal", False):
        return False
    is_plain = (
        likelihood.weights is None and not likelihood.levels.selection and likelihood.levels.measurement
    )
    return bool(is_plain) and likelihood.cost > _MAX_NUTS_NODES * len(likelihood)


def _add_selection_note(result: SamplerResult, reason: str) -> SamplerResult:
    return replace(result, notes=(f"auto chose {reason}.", *result.notes))


def _check_marginal(posterior: Posterior) -> str:
    likelihood = posterior.likelihood
    failure_reason = (
        likelihood.doubt if likelihood.levels and getattr(likelihood.outcome, "rule", None) else ""
    )
    return (
        failure_reason
        and f"it needs the objects integrated out, but {failure_reason}. Use gibbs, or declare the marginal"
    )


def _check_gradient(posterior: Posterior) -> str:
    reason = "it needs gradients, and the model is plain NumPy. Use auto, metropolis, emcee or gibbs"
    return "" if posterior.likelihood.traceable else reason


def _check_latent_variables(posterior: Posterior) -> str:
    levels = posterior.likelihood.levels
    return (
        ""
        if levels and levels.measurement
        else "it works on each object's true value, and this fit has none. Use auto"
    )


def _check_min_rows(posterior: Posterior) -> str:
    row_count = len(posterior.likelihood)
    if isinstance(posterior.likelihood, WholeDataLikelihood):
        return "the model takes the whole data set, and not a subsample. Use auto"
    return f"it needs {minibatch.MIN_ROWS} rows or more, not {row_count}. Use auto" * (
        row_count < minibatch.MIN_ROWS
    )


def _check_max_rows(posterior: Posterior) -> str:
    row_count = len(posterior.likelihood)
    return f"it takes at most {tempered.MAX_ROWS:,} rows, not {row_count:,}. Use auto" * (
        row_count > tempered.MAX_ROWS
    )


_GRADIENT_CHECKS = (_check_marginal, _check_gradient)
SAMPLERS = (
    Sampler("auto", sample_auto),
    Sampler("nuts", nuts.sample_nuts, _GRADIENT_CHECKS),
    Sampler("hmc", hmc.sample_hmc, _GRADIENT_CHECKS),
    Sampler("metropolis", metropolis.sample_metropolis, (_check_marginal,)),
    Sampler("gibbs", gibbs.sample_gibbs, (_check_latent_variables,)),
    Sampler("emcee", ensemble.sample_ensemble, (_check_marginal,)),
    Sampler("smc", tempered.sample_smc, (_check_marginal, _check_max_rows), tempered.search_modes),
    Sampler("laplace", laplace.sample_laplace, (_check_marginal,)),
    Sampler("vi", advi.sample_advi, _GRADIENT_CHECKS),
    Sampler("vi-meanfield", partial(advi.sample_advi, full_rank=False), _GRADIENT_CHECKS),
    Sampler("subsample", subsampled_hmc.sample_subsampled_hmc, (*_GRADIENT_CHECKS, _check_min_rows)),
    Sampler(
        "pseudo-marginal",
        pseudo_marginal.sample_pseudo_marginal,
        (likelihood_estimators.check_estimator_support,),
    ),
    Sampler("noisy", pseudo_marginal.sample_noisy, (likelihood_estimators.check_estimator_support,)),
    Sampler("map", map_estimate.find_map_estimate, (_check_marginal,), point=True),
    Sampler(
        "anneal",
        partial(map_estimate.find_map_estimate, name="anneal"),
        (_check_marginal,),
        simulated_annealing.search_modes,
        point=True,
    ),
    Sampler("em", expectation_maximisation.run_em, (_check_latent_variables, _check_marginal), point=True),
)
