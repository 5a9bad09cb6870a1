"""The core's samplers on any likelihood: integrate out, search for modes, sample each mode, and derive."""

from dataclasses import replace
from functools import partial

import numpy as np

from astroinfer.errors import InputError
from astroinfer.inference.convergence import StoppingCriteria
from astroinfer.inference.evidence import estimate_bridge_evidence, fit_modes, split_by_mode
from astroinfer.inference.hierarchical import (
    centring,
    integration,
    interim_reweighting,
    object_posteriors,
    selection_normaliser,
)
from astroinfer.inference.importance import stratified
from astroinfer.inference.importance.bridge_sampling import Evidence
from astroinfer.inference.kernel import Kernel
from astroinfer.inference.multimodal import MultimodalResult, sample_modes
from astroinfer.inference.optimize import global_search, subsampled_mode_search
from astroinfer.inference.optimize.proposal_search import search_from_proposal
from astroinfer.inference.results import InferenceResult
from astroinfer.inference.sampler import Finder, Sampler
from astroinfer.inference.target import Target
from astroinfer.model.definition import Draws, Problem, Structure
from astroinfer.model.hierarchical.interim_priors import INTERIM_PRIOR_COLUMN, build_interim_prior_likelihood
from astroinfer.model.modes import ModeSearchResult
from astroinfer.model.posterior import Posterior
from astroinfer.registry.discovery import Registry
from astroinfer.runs.diagnostics import unwrap
from astroinfer.runs.objects import IDENTIFIER

_REDUCED_BUDGET_FACTOR = 0.1  # for a run that cannot converge, or that has a fallback kernel
_RIDGE_EVALUATIONS = 150_000
_MIN_RELATIVE_RANGE = 1e-14  # below it, a derived quantity is a constant with rounding errors


class GenericKernel(Kernel):
    """One of the core's samplers, as the kernel of a problem.

    Parameters
    ----------
    registry, problem
        The plugins, and the variant to fit.
    algorithm
        The sampler.
    seed
        That of the fit, for derived quantities.
    search
        Replaces the model's mode search.
    """

    def __init__(
        self,
        registry: Registry,
        problem: Problem,
        algorithm: Sampler,
        seed: int,
        search: Finder | None = None,
    ) -> None:
        self.name = algorithm.name
        self._run_sampler = partial(_run_sampler, registry, problem, algorithm, seed, search)

    def sample(self, criteria: StoppingCriteria) -> InferenceResult:
        """Search for the modes, and sample them until `criteria` are met."""
        result = self._run_sampler(criteria, self.rng, has_fallback=False)
        assert result, "only a run with a fallback gives no result"
        self._result = result
        return result

    def try_sampling(self, criteria: StoppingCriteria) -> InferenceResult | None:
        """Sample on a reduced budget, and return None as soon as the search or the sampler fails."""
        return self._run_sampler(criteria, self.rng, has_fallback=True)

    def collect_draws(self) -> Draws:
        """Return the draws of the latest `sample`."""
        return self._result.draws

    def estimate_evidence(self) -> Evidence:
        """Estimate ln Z by bridge sampling; its error is infinite if the draws have not converged."""
        result = self._result
        assert result.posterior and result.points is not None
        if result.log_evidence:
            evidence = Evidence(**result.log_evidence)
        else:
            labels = result.stats["mode"]
            mode_points = split_by_mode(result.posterior, result.points, labels, self.rng)
            evidence = estimate_bridge_evidence(
                result.posterior, fit_modes(mode_points), mode_points, labels, result.details, self.rng
            )
        return evidence._replace(error=np.inf) if result.failure_reason else evidence


def assemble_posterior(registry: Registry, problem: Problem) -> tuple[Posterior, Structure]:
    """Call the model's hooks, apply the user's priors, and marginalise a hierarchy's true values.

    Parameters
    ----------
    registry
        The loaded plugins.
    problem
        The model, data, options and priors.

    Returns
    -------
    posterior : Posterior
        The posterior, with quadrature rules of sufficient accuracy.
    structure : Structure
        The model's structure. If the modes were needed to select the rules, its `search` returns them.
    """
    posterior, structure = _build_declared_posterior(registry, problem)
    posterior, search_result = integration.select_quadrature(
        posterior, structure.search or subsampled_mode_search.search_modes
    )
    structure = selection_normaliser.add_total_count(posterior, structure)
    return posterior, replace(structure, search=lambda *_: search_result) if search_result else structure


def _build_declared_posterior(
    registry: Registry, problem: Problem, for_sampling: bool = False
) -> tuple[Posterior, Structure]:
    parameters = registry.resolve_priors(problem)
    likelihood = (registry.find_sampling_likelihood if for_sampling else registry.find_likelihood)(problem)
    if likelihood is None and (kernel := registry.find_kernel(problem, parameters)):
        raise InputError(f"This does not suit {problem.model.name}: {kernel.exclusive_reason}.")
    likelihood = registry.get_likelihood(problem) if likelihood is None else likelihood
    structure = registry.get_structure(problem, parameters)
    if structure.proposal and not structure.search:
        structure = replace(structure, search=partial(search_from_proposal, structure.proposal))
    likelihood = (
        build_interim_prior_likelihood(likelihood)
        if INTERIM_PRIOR_COLUMN in problem.data.columns
        else likelihood
    )
    return Posterior.of(likelihood.coordinates or parameters, likelihood, structure.charts), structure


def _run_sampler(
    registry: Registry,
    problem: Problem,
    algorithm: Sampler,
    seed: int,
    search: Finder | None,
    criteria: StoppingCriteria,
    rng: np.random.Generator,
    has_fallback: bool,
) -> InferenceResult | None:
    """Run a core sampler. With `has_fallback`, return None as soon as the search or the sampler fails."""
    posterior, structure = _build_declared_posterior(registry, problem, for_sampling=True)
    parameters = {parameter.name: parameter for parameter in posterior.parameters}

    def build_draws(values: np.ndarray) -> dict[str, np.ndarray]:
        draws = posterior.named(values)
        if structure.derive:
            draws |= structure.derive(draws, np.random.default_rng([seed, 1]))
        return {name: draws[name] for name in parameters}

    def get_monitored_draws(values: np.ndarray) -> dict[str, np.ndarray]:
        return {
            name: unwrap(draws) if parameters[name].circular else draws
            for name, draws in build_draws(values).items()
            if parameters[name].free or np.ptp(draws) > _MIN_RELATIVE_RANGE * abs(draws.flat[0])
        }

    criteria = replace(criteria, monitor=get_monitored_draws)
    custom_search = search or structure.search
    _check_requirements(algorithm, posterior, problem)
    criteria.progress("Searching", 0.0)
    posterior, search_result = integration.select_quadrature(
        posterior, custom_search or subsampled_mode_search.search_modes
    )
    structure = selection_normaliser.add_total_count(posterior, structure)
    _check_requirements(algorithm, posterior, problem)
    levels = posterior.likelihood.levels
    if algorithm.search and not custom_search:
        search_result = algorithm.search(posterior, rng)
    elif problem.model.sha256 and not (custom_search or search_result or (levels and levels.true)):
        search_result = global_search.search_modes(posterior, rng)
        if global_search.needs_pilot(posterior):
            posterior, search_result = _run_pilot(posterior, search_result, algorithm, criteria, rng)
    search_result = search_result or (custom_search or subsampled_mode_search.search_modes)(posterior, rng)
    if has_fallback and (search_result.failure_reason or search_result.use_fallback):
        return None
    criteria = replace(criteria, budget=criteria.budget * (_REDUCED_BUDGET_FACTOR if has_fallback else 1))
    while True:  # the draws may reach regions where the integrals need finer rules
        _check_requirements(algorithm, posterior, problem)
        merged = _sample_posterior(posterior, search_result, algorithm, criteria, rng, structure.funnel)
        finer = integration.verify_quadrature(posterior, merged.sample.points, rng)
        if finer is posterior:
            break
        posterior = finer

    result, likelihood = merged.sample, posterior.likelihood
    normaliser_details, normaliser_notes = selection_normaliser.describe_normaliser(posterior, result.points)
    details = {**structure.details, **normaliser_details, **result.details}
    notes = [
        *search_result.notes,
        *[f"The model is not identified: {search_result.ridge}."]
        * bool(search_result.ridge and not result.failure_reason),
        *structure.notes,
        *integration.describe_marginalisation(posterior),
        *normaliser_notes,
        *result.notes,
    ]
    avoids_quadrature = result.is_joint and not merged.modes and not likelihood.has_unverified_peaks
    failure_reason = (
        search_result.failure_reason
        or result.failure_reason
        or ("" if avoids_quadrature else likelihood.doubt)
    )
    failure_reason = likelihood.doubt if likelihood.has_unverified_peaks else failure_reason
    if search_result.ridge and failure_reason:
        failure_reason = f"{search_result.ridge}. Fix one of them with --prior, or fit the combination"
    if has_fallback and failure_reason:
        return None
    if merged.modes:
        details["modes"] = list(merged.modes)
        notes.append(
            f"The posterior has {len(merged.modes)} separate modes. The parameters shown are those of the "
            f"heaviest, with {merged.modes[0]['weight']:.1%} of the probability; the draws cover them all."
        )
    if search_result.log_copies:
        details["log_copies"] = search_result.log_copies
    if INTERIM_PRIOR_COLUMN in problem.data.columns:
        object_results, reweighting_details, reweighting_failure = interim_reweighting.diagnose_reweighting(
            posterior, problem.data.columns["source"], result.points, rng
        )
        details, failure_reason = details | reweighting_details, reweighting_failure or failure_reason
    else:
        object_results = object_posteriors.summarise_objects(
            posterior, result.values, criteria, rng, problem.data.columns.get(IDENTIFIER)
        )
    if evidence := merged.log_evidence:
        error = np.hypot(evidence["error"], selection_normaliser.get_log_likelihood_error(details))
        evidence = {"value": evidence["value"] + search_result.log_copies, "error": float(error)}
    return InferenceResult(
        result.sampler,
        build_draws(result.values),
        result.diagnostics,
        result.stats,
        failure_reason,
        tuple(notes),
        details,
        object_results,
        evidence,
        posterior=posterior,
        points=result.points,
    )


def _run_pilot(
    posterior: Posterior,
    search_result: ModeSearchResult,
    algorithm: Sampler,
    criteria: StoppingCriteria,
    rng: np.random.Generator,
) -> tuple[Posterior, ModeSearchResult]:
    if posterior.size > centring.MAX_DENSE_SIZE and algorithm.name not in ("auto", "nuts", "map"):
        raise InputError(
            f"The sampler {algorithm.name} takes at most {centring.MAX_DENSE_SIZE} parameters of such a "
            f"model, not {posterior.size:,}. Use auto."
        )
    if algorithm.point:
        return posterior, search_result
    criteria.progress("Warming up", 0.0)
    return centring.run_pilot(posterior, search_result, rng)


def _check_requirements(algorithm: Sampler, posterior: Posterior, problem: Problem) -> None:
    for reason in filter(None, (check(posterior) for check in algorithm.needs)):
        raise InputError(f"The sampler {algorithm.name} does not suit {problem.model.name}: {reason}.")


def _sample_posterior(
    posterior: Posterior,
    search_result: ModeSearchResult,
    algorithm: Sampler,
    criteria: StoppingCriteria,
    rng: np.random.Generator,
    funnel: str,
) -> MultimodalResult:
    cannot_converge = search_result.failure_reason or posterior.likelihood.has_unverified_peaks
    criteria = replace(criteria, budget=criteria.budget * (_REDUCED_BUDGET_FACTOR if cannot_converge else 1))
    if search_result.ridge:  # a straight ridge needs few evaluations, and a curved one may never converge
        allowance = Target(posterior, search_result.modes[0]).allowance(1000)
        criteria = replace(
            criteria, budget=criteria.budget * min(_RIDGE_EVALUATIONS / allowance, _REDUCED_BUDGET_FACTOR)
        )
    if algorithm.name == "auto" and stratified.has_funnel(posterior, search_result.modes, funnel):
        result, evidence = stratified.sample_stratified(posterior, search_result.modes, funnel, criteria, rng)
        if not result.failure_reason:
            return MultimodalResult(result, log_evidence=evidence)
    if not algorithm.point:
        return sample_modes(posterior, search_result.modes, algorithm, criteria, rng)
    estimates = [algorithm.sample(Target(posterior, mode), criteria, rng) for mode in search_result.modes[:8]]
    best = max(estimates, key=lambda estimate: estimate.stats["lp"].max())
    return MultimodalResult(replace(best, stats={**best.stats, "mode": np.zeros((1, 1), dtype=int)}))
