"""Memberships, masses and flags of a ``cluster`` fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from astroinfer.sdk import (
    InferenceResult,
    Objects,
    Parameter,
    Problem,
    by_base,
)
from astroinfer_isochrone.model import cluster, grid_files
from astroinfer_isochrone.model.cluster_likelihood import ClusterStarDistribution
from astroinfer_isochrone.model.cluster_sequence import build_segments

WEAK_AGE_WIDTH = 0.4
"""The width of the 95% interval in log age beyond which the age is flagged."""
_OBJECT_DRAWS, _MASSES_PER_DRAW, _BLOCK_STARS = 32, 6, 128


def summarise_members(problem: Problem, draws: Mapping[str, np.ndarray], rng: np.random.Generator) -> Objects:
    """Return each star's class probabilities, mass quantiles in Msun and flag, averaged over `draws`."""
    likelihood, count = cluster.build_likelihood(problem, include_all=True), len(problem.data)
    class_probabilities, masses = np.zeros((count, 4)), np.empty((_OBJECT_DRAWS, _MASSES_PER_DRAW, count))
    for i in range(_OBJECT_DRAWS):
        params, segments = by_base({name: values[0, i] for name, values in draws.items()}, np.array), None
        for start in range(0, count, _BLOCK_STARS):
            block = slice(start, start + _BLOCK_STARS)
            rows = {name: column[block] for name, column in likelihood.rows.items()}
            distribution = ClusterStarDistribution(params, {**likelihood.constants, **rows})
            segments = segments or build_segments(params, distribution.data)
            kernels, norm = distribution.compute_segment_densities(segments, rows["measurements"])
            densities = distribution.compute_joint_densities(segments, rows["measurements"], kernels, norm)
            class_probabilities[block] += (
                densities / (densities.sum(axis=1, keepdims=True) + 1e-300) / _OBJECT_DRAWS
            )
            centre, half_width = segments.mass[
                :, distribution.draw_segments(segments, kernels, _MASSES_PER_DRAW, rng)
            ]
            masses[i, :, block] = centre + half_width * rng.uniform(-1, 1, centre.shape)
    columns = problem.data.columns
    table: dict[str, np.ndarray] = {
        name: columns[name] for name in ("id", "ra", "dec", "l", "b") if name in columns
    }
    p_member = class_probabilities[:, :3].sum(axis=1)
    table |= {
        "p_member": p_member,
        "p_binary": class_probabilities[:, 1],
        "p_straggler": class_probabilities[:, 2],
    }
    has_photometry = likelihood.rows["seen"][:, :-1].any(axis=1)
    quantiles = np.where(has_photometry, np.percentile(masses, [15.87, 50, 84.13], axis=(0, 1)), np.nan)
    table |= dict(zip(("mass_q16", "mass_median", "mass_q84"), quantiles, strict=True))
    flag_masks = [~likelihood.rows["seen"].any(axis=1), p_member < 0.5, cluster.find_cool_stars(problem)]
    return Objects(
        table | {"flag": np.select(flag_masks, ["no_data", "field", "cool"], "")}, units={"mass": "Msun"}
    )


def collect_flags_and_notes(
    problem: Problem, parameters: Sequence[Parameter], draws: Mapping[str, np.ndarray], objects: Objects
) -> tuple[list[str], tuple[str, ...]]:
    """Return the names of the flags that the fit raises, and the notes for the user."""
    grid, flag_messages = grid_files.load_grid(problem.options["grid"]), {}
    notes = list(grid.notes)
    if cool_count := int(cluster.find_cool_stars(problem).sum()):
        notes.append(
            f"{cool_count:,} stars are as faint as dwarfs below {cluster.COOL_TEFF:,} K, which models fit "
            "badly. They get memberships, but do not count in the fit unless cool_stars=true."
        )
    if outlier_count := int(cluster.get_initial_estimates(problem.data.columns).is_outlier.sum()):
        notes.append(
            f"{outlier_count:,} magnitudes are left out: they disagree with their star's others, as if "
            "saturated."
        )
    low, high = np.quantile(draws["log_age"], [0.025, 0.975])
    if high - low > WEAK_AGE_WIDTH:
        flag_messages["weak_age"] = (
            f"The age is weakly constrained: its 95% interval is {low:.2f} to {high:.2f}, as when no star is "
            "near the turn-off. Add the brightest members."
        )
    for parameter, nodes in zip(parameters, (grid.log_age, grid.feh), strict=False):
        if (
            parameter.free
            and np.mean(np.abs(draws[parameter.name][..., None] - nodes[[0, -1]]).min(axis=-1) < 0.03) > 0.1
        ):
            flag_messages["grid_edge"] = (
                f"{parameter.name} lies at the edge of the grid, so the result depends on it."
            )
    scatter, member_fraction = np.median(draws["scatter"]), objects.columns["p_member"].mean()
    if scatter > 3 * max(problem.options["floor"], 0.02):
        flag_messages["poor_fit"] = (
            f"The members scatter by {scatter:.2f} mag about the isochrone, far above the models' errors. "
            "These stars may not be one population."
        )
    if member_fraction < 0.3:
        flag_messages["few_members"] = (
            f"Only {member_fraction:.0%} of the stars are members. Select them by proper motion first."
        )
    return list(flag_messages), (*notes, *flag_messages.values())


def add_members(problem: Problem, result: InferenceResult, rng: np.random.Generator) -> InferenceResult:
    """Add the table of members, the flags and their notes to a cluster's fit by any sampler.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.
    result
        The fit.
    rng
        The random generator.
    """
    assert result.posterior, "every sampler of a cluster works on its posterior"
    # The table uses the first draws of the first chain, which must be spread over the whole run.
    draws = result.draws
    if result.sampler != "importance":
        order = rng.permutation(
            np.resize(np.arange(result.stats["mode"].size), max(result.stats["mode"].size, 1000))
        )
        draws = {name: values.reshape(1, -1)[:, order] for name, values in draws.items()}
    objects = summarise_members(problem, draws, rng)
    flags, notes = collect_flags_and_notes(problem, result.posterior.parameters, draws, objects)
    details = {"flags": flags, "members": float(objects.columns["p_member"].sum()), "shrinkage": False}
    return replace(
        result, notes=(*result.notes, *notes), details={**result.details, **details}, objects=objects
    )
