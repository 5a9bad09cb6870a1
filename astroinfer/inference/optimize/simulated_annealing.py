"""Global mode search by SciPy's generalised simulated annealing."""

import numpy as np

from astroinfer.inference.optimize.newton import find_mode
from astroinfer.model.modes import ModeSearchResult, deduplicate_modes
from astroinfer.model.posterior import Posterior


def search_modes(posterior: Posterior, rng: np.random.Generator) -> ModeSearchResult:
    """Search for modes by generalised simulated annealing over the priors' range, until two runs agree.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    rng
        The random generator.

    Returns
    -------
    ModeSearchResult
        The distinct modes.
    """
    from scipy.optimize import dual_annealing

    def compute_energy(z: np.ndarray) -> float:
        log_density = posterior.check(posterior.evaluate(z[None], gradient=False)).log_density[0]
        return -log_density if np.isfinite(log_density) else 1e100

    draws, modes, log_densities = posterior.sample_prior(rng, 256), [], []
    bounds = list(zip(draws.min(axis=0), draws.max(axis=0), strict=True))
    for _ in range(6):
        modes.append(
            find_mode(
                posterior,
                dual_annealing(compute_energy, bounds, maxiter=500, no_local_search=True, seed=rng).x,
            )
        )
        log_densities.append(-compute_energy(modes[-1].position))
        if runs_agree := np.sum(np.array(log_densities) > max(log_densities) - 0.05) > 1:
            break
    failure_reason = (
        "" if runs_agree else "no two of six annealing runs found the same highest peak. Try narrower priors"
    )
    return ModeSearchResult(tuple(deduplicate_modes(modes, posterior.space.angles)), failure_reason)
