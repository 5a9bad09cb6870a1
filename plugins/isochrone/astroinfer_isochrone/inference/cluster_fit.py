"""Fitting a cluster: mode search from the initial estimates, then adaptive importance sampling."""

from collections.abc import Sequence

import numpy as np

from astroinfer.sdk import (
    ImportanceKernel,
    InputError,
    Mode,
    ModeSearchResult,
    Parameter,
    Posterior,
    Problem,
    build_laplace_mode,
    deduplicate_modes,
    find_mode_by_differences,
    refine_mode,
    thread_map,
)
from astroinfer_isochrone.model import cluster
from astroinfer_isochrone.model.transforms import build_transforms

_MAIN_PARAMETERS = ("log_age", "feh", "distance", "ebv")
_MAX_STARTS, _MAX_MODES, _MAX_LOG_MASS_DEFICIT = 6, 4, 10.0
_MAIN_WIDTH, _OTHER_WIDTH = 0.05, 0.3  # initial, in the unconstrained coordinates


class ClusterKernel(ImportanceKernel):
    """Adaptive importance sampling of the model ``cluster``, for `problem` and its resolved `parameters`."""

    stratified_name = "log_age"

    def __init__(self, problem: Problem, parameters: Sequence[Parameter]) -> None:
        self.problem, self.parameters = problem, parameters

    def find_modes(self) -> tuple[Posterior, Sequence[Mode]]:
        """Return the posterior and its modes."""
        likelihood = cluster.build_likelihood(self.problem)
        posterior = Posterior.of(self.parameters, likelihood, build_transforms(self.parameters))
        return posterior, search_modes(self.problem, posterior, self.rng).modes


def search_modes(problem: Problem, posterior: Posterior, rng: np.random.Generator) -> ModeSearchResult:
    """Find the modes of `posterior`.

    The main parameters are optimised from grid candidates of different ages, and then all parameters from the
    best optima.
    """
    candidates, values = cluster.list_candidates(problem), {}
    for parameter in (parameter for parameter in posterior.parameters if parameter.free):
        initial_values = [
            getattr(candidate, parameter.name, parameter.prior.spread[0]) for candidate in candidates
        ]
        values[parameter.name] = np.clip(
            initial_values, *parameter.prior.quantile(np.array([1e-3, 1 - 1e-3]))
        )
    points, starts = posterior.coordinates(values), list[int]()
    for i in np.argsort(-posterior.evaluate(points, False).log_density):
        if all(abs(candidates[i].log_age - candidates[j].log_age) > 0.1 for j in starts):
            starts.append(i)
    names = [name for name, _ in posterior.space.families]
    scale = np.diag(np.where(np.isin(names, _MAIN_PARAMETERS), _MAIN_WIDTH, _OTHER_WIDTH))
    is_main = np.isin(names, (*_MAIN_PARAMETERS, "spread", "field_fraction")) | (np.arange(len(names)) == 0)

    def extend_scale(mode: Mode) -> Mode:
        return Mode(mode.position, np.hstack([mode.scale, scale[:, ~is_main]]), mode.log_mass)

    optima = thread_map(
        lambda i: find_mode_by_differences(posterior, points[i], scale[:, is_main], 4), starts[:_MAX_STARTS]
    )
    optima = deduplicate_modes(map(extend_scale, optima), posterior.space.angles)
    if not optima:
        raise InputError("No isochrone that the priors allow comes near these stars. Check the priors.")
    # Freeing the model errors raises every mode about equally, so refine only those near the best.
    optima = [mode for mode in optima if mode.log_mass > optima[0].log_mass - 2 * _MAX_LOG_MASS_DEFICIT]
    modes = [find_mode_by_differences(posterior, optima[0].position, optima[0].scale, 3)]
    for optimum in optima[1:_MAX_MODES]:  # the best mode's widths let the others converge without a Hessian
        z, log_density = refine_mode(posterior, optimum.position, modes[0].scale, 4)
        mode = build_laplace_mode(z, modes[0].scale, log_density)
        is_distinct = len(deduplicate_modes([*modes, mode], posterior.space.angles)) > len(modes)
        if is_distinct and mode.log_mass > modes[0].log_mass - _MAX_LOG_MASS_DEFICIT:
            modes.append(find_mode_by_differences(posterior, z, mode.scale, 2))
    modes = deduplicate_modes(modes, posterior.space.angles)
    return ModeSearchResult(
        tuple(mode for mode in modes if mode.log_mass > modes[0].log_mass - _MAX_LOG_MASS_DEFICIT)
    )
