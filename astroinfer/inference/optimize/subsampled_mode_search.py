"""Mode search on a random subset of many independent objects."""

from dataclasses import replace

import numpy as np

from astroinfer.inference.optimize.newton import find_mode, search_from_prior
from astroinfer.model.modes import ModeSearchResult, deduplicate_modes
from astroinfer.model.posterior import Posterior

_MIN_COST = 40_000  # below it, compiling a second program takes longer than the search
_MIN_SUBSET_ROWS, _SUBSAMPLING_FACTOR = 2048, 32


def search_modes(posterior: Posterior, rng: np.random.Generator) -> ModeSearchResult:
    """Run the default mode search. A large hierarchy is searched on a subset, then optimised on all rows.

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
    likelihood = posterior.likelihood
    subset_size = max(_MIN_SUBSET_ROWS, len(likelihood) // _SUBSAMPLING_FACTOR)
    if not likelihood.levels or likelihood.cost < _MIN_COST or len(likelihood) < 4 * subset_size:
        return search_from_prior(posterior, rng)
    subset = posterior.of_rows(rng.permutation(len(likelihood))[:subset_size])
    return track_modes(
        posterior,
        search_from_prior(subset.weighted(np.full(subset_size, len(likelihood) / subset_size)), rng),
    )


def track_modes(posterior: Posterior, previous: ModeSearchResult) -> ModeSearchResult:
    """Find the modes of a posterior by Newton's method, starting from those of a similar one.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    previous
        The modes of the similar posterior.

    Returns
    -------
    ModeSearchResult
        The new modes, from a new search if none is found from `previous`.
    """
    modes = deduplicate_modes(
        (find_mode(posterior, mode.position) for mode in previous.modes), posterior.space.angles
    )
    return (
        replace(previous, modes=tuple(modes))
        if modes
        else search_from_prior(posterior, np.random.default_rng(0))
    )
