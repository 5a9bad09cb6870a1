"""Importance sampling with a proposal stratified along one parameter, for a funnel-shaped posterior.

Where the data show no break in a power law, the spread of the two slopes varies a hundredfold with the
break's position, and chains seldom cross between the branches. Conditional on that parameter the others
are nearly Gaussian, so one Gaussian per stratum of its prior is a proposal that covers the whole
posterior.
"""

from collections.abc import Sequence

import numpy as np

from astroinfer.inference.convergence import StoppingCriteria
from astroinfer.inference.importance.population_monte_carlo import run_population_monte_carlo
from astroinfer.inference.optimize.newton import find_mode
from astroinfer.inference.sampler import SamplerResult
from astroinfer.model.modes import Mode
from astroinfer.model.posterior import Posterior
from astroinfer.runs.diagnostics import ConvergenceDiagnostics

_PRIOR_PROBABILITIES = 1 / (1 + np.exp(-np.linspace(-6, 6, 41)))  # the prior CDF at each stratum
_MIN_FUNNEL_WIDTH = 0.1  # in the coordinate; a single narrower mode is cheaper to sample directly
_MAX_LOG_MASS_DROP = 12.0  # strata further below the largest log mass are dropped


def has_funnel(posterior: Posterior, modes: Sequence[Mode], name: str) -> bool:
    """Test whether a parameter is free, and unconstrained enough to form a funnel.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    modes
        The modes, with the dominant one first.
    name
        The parameter's name.

    Returns
    -------
    bool
        Whether stratified importance sampling should be tried.
    """
    if name not in posterior.space.coordinates:
        return False
    width = np.linalg.norm(modes[0].scale[posterior.space.coordinates.index(name)])
    return bool(len(modes) > 1 or width > _MIN_FUNNEL_WIDTH)


def sample_stratified(
    posterior: Posterior,
    modes: Sequence[Mode],
    name: str,
    criteria: StoppingCriteria,
    rng: np.random.Generator,
) -> tuple[SamplerResult, dict[str, float]]:
    """Sample the whole posterior by adaptive importance sampling from a stratified proposal.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    modes
        The modes, with the dominant one first.
    name
        The parameter along which the proposal is stratified.
    criteria
        The target ESS and the budget.
    rng
        The random generator.

    Returns
    -------
    result : SamplerResult
        The draws.
    log_evidence : dict
        The ``value`` and ``error`` of ln Z.
    """
    components = _fit_strata(posterior, modes[0].position, name)
    max_log_mass = max(component.log_mass for component in components)
    components += [
        Mode(mode.position, mode.scale, max_log_mass + mode.log_mass - modes[0].log_mass) for mode in modes
    ]
    components = [mode for mode in components if mode.log_mass > max_log_mass - _MAX_LOG_MASS_DROP]
    result = run_population_monte_carlo(posterior, components, criteria, rng)
    values = posterior.values(result.points)
    diagnostics = dict.fromkeys(criteria.monitor(values), ConvergenceDiagnostics(result.ess, result.ess))
    stats = {"mode": np.zeros(values.shape[:2], dtype=int)}
    note = f"auto chose importance sampling, stratified across the whole prior of {name}."
    return (
        SamplerResult(
            "importance",
            result.points,
            values,
            diagnostics,
            stats,
            result.failure_reason,
            (note,),
            result.details,
        ),
        result.log_evidence,
    )


def _fit_strata(posterior: Posterior, start: np.ndarray, name: str) -> list[Mode]:
    """Fit a Gaussian to each stratum, starting from its neighbour's mode and extending towards the next."""
    axis = posterior.space.coordinates.index(name)
    prior = next(parameter.prior for parameter in posterior.parameters if parameter.name == name)
    values = posterior.named(posterior.values(start)) | {name: prior.quantile(_PRIOR_PROBABILITIES)}
    positions, free = posterior.coordinates(values)[:, axis], np.arange(posterior.size) != axis
    nearest_index, conditional_modes = int(np.abs(positions - start[axis]).argmin()), {}
    for order in (range(nearest_index, len(positions)), range(nearest_index - 1, -1, -1)):
        z = start
        for i in order:
            z = np.where(free, z, positions[i])
            conditional_modes[i] = find_mode(posterior, z, free, steps=8, gain=0.05)
            z = conditional_modes[i].position
    steps = np.gradient([conditional_modes[i].position for i in sorted(conditional_modes)], axis=0)
    components = []
    for i, prior_mass in enumerate(np.gradient(_PRIOR_PROBABILITIES)):
        scale = np.where(free, conditional_modes[i].scale, 0.6 * steps[i][:, None])
        components.append(
            Mode(conditional_modes[i].position, scale, conditional_modes[i].log_mass + np.log(prior_mass))
        )
    return components
