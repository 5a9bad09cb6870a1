"""Draws averaged over planet counts, for planning."""

from collections.abc import Mapping

import numpy as np

from astroinfer.sdk import Average, Draws, average_draws
from astroinfer_rv.model.priors import PLANET_PARAMETER_NAMES


def average_over_counts(
    draws_by_count: Mapping[int, Draws],
    count_probabilities: Mapping[int, float],
    best_values: Mapping[str, float],
    known_count: int,
) -> Average:
    """Combine the draws of all planet counts into one model, in which an absent planet has K = 0.

    Each planet takes the index of the planet in `best_values` nearest in period, so that an index identifies
    one signal.

    Parameters
    ----------
    draws_by_count
        Posterior draws for each planet count, shape (chains, draws) per parameter.
    count_probabilities
        Posterior probability of each planet count.
    best_values
        The maximum-likelihood draw of the most probable count.
    known_count
        Number of planets whose indices are fixed by priors.

    Returns
    -------
    Average
        The draws, shape (4, draws), with the planet count as the extra parameter ``planets``.
    """
    max_count = max(draws_by_count)

    def embed(label: str, draws: Draws) -> Draws:
        count = int(label)
        embedded = _assign_planet_indices(
            draws, count, draws_by_count[max_count], max_count, best_values, known_count
        )
        return embedded | {"planets": np.full(len(next(iter(draws.values()))), float(count))}

    draws_by_label = {str(count): draws for count, draws in draws_by_count.items()}
    probabilities = {str(count): probability for count, probability in count_probabilities.items()}
    return Average({"planets": max_count}, average_draws(draws_by_label, probabilities, embed))


def _assign_planet_indices(
    selected_draws: Draws,
    planet_count: int,
    max_count_draws: Draws,
    max_count: int,
    best_values: Mapping[str, float],
    known_count: int,
) -> dict[str, np.ndarray]:
    """Match each draw's planets greedily to `max_count` indices, and fill the unused indices."""
    rows = np.arange(len(next(iter(selected_draws.values()))))
    base_names = [
        name.removesuffix("[0]")
        for name in max_count_draws
        if name.endswith("[0]") and name[:-3] in PLANET_PARAMETER_NAMES
    ]
    assigned = {
        name: selected_draws.get(name, np.full(len(rows), np.median(values)))
        for name, values in max_count_draws.items()
    }
    distance = np.empty((len(rows), planet_count, max_count))
    for i, target_index in np.ndindex(planet_count, max_count):
        target_period = best_values.get(f"period[{target_index}]")
        distance[:, i, target_index] = (
            np.abs(np.log(selected_draws[f"period[{i}]"] / target_period))
            if target_period
            else 100 + target_index
        )
        if min(i, target_index) < known_count:
            distance[:, i, target_index] = 0 if i == target_index else np.inf
    source_indices = np.full((len(rows), max_count), planet_count)  # `planet_count` marks an absent planet
    for _ in range(planet_count):
        i, target_index = np.divmod(
            distance.reshape(len(rows), planet_count * max_count).argmin(axis=1), max_count
        )
        source_indices[rows, target_index] = i
        distance[rows, i] = np.inf
        distance[rows, :, target_index] = np.inf
    for base, target_index in (
        (base, target_index) for base in base_names for target_index in range(max_count)
    ):
        fill_value = (
            0
            if base in ("k", "msini", "mass_function")
            else np.median(max_count_draws[f"{base}[{target_index}]"])
        )
        choices = np.array(
            [*(selected_draws[f"{base}[{i}]"] for i in range(planet_count)), np.full(len(rows), fill_value)]
        )
        assigned[f"{base}[{target_index}]"] = choices[source_indices[:, target_index], rows]
    return assigned
