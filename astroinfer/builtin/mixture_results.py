"""Summaries of a mixture's draws: the density with credible bands, the component count and memberships."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from astroinfer.inference.mcmc import dirichlet_process
from astroinfer.inference.mcmc.dirichlet_process import MixtureState
from astroinfer.inference.sampler import draw_key_data, wrap_key_data
from astroinfer.runs.objects import intervals
from astroinfer.runs.summary import QUANTILES
from astroinfer.runtime.compilation import compiled
from astroinfer.sdk import COLOURS, Discrepancy, Objects, Problem, Run, check_counts, new_figure

_DRAW_COUNT, _GRID_SIZE = 400, 161


class Standardisation(NamedTuple):
    """The axis names, and the origin and width, shape (d,), that standardise the data for the sampler."""

    axes: Sequence[str]
    origin: np.ndarray
    width: np.ndarray


def compute_moments(states: MixtureState, scaling: Standardisation) -> dict[str, np.ndarray]:
    """Return the number of occupied components, and their overall mean and standard deviation on each
    axis.
    """
    weights, means, variances = _unscale_occupied(states, scaling)
    mean = (weights * means).sum(axis=-2)
    sd = np.sqrt((weights * (variances + (means - mean[..., None, :]) ** 2)).sum(axis=-2))
    draws = {"components": (states.counts > 0).sum(axis=-1).astype(float)}
    for kind, values in (("mean", mean), ("sd", sd)):
        draws |= {f"{kind}[{axis}]": values[..., j] for j, axis in enumerate(scaling.axes)}
    return draws


def summarise_chains(
    states: MixtureState, scaling: Standardisation, data: Any, object_count: int, rng: np.random.Generator
) -> tuple:
    """Summarise the chains.

    Parameters
    ----------
    states
        The draws, with leading axes (chains, draws).
    scaling
        The standardisation of the data.
    data
        The padded data of the sampler.
    object_count
        The number of points before padding.
    rng
        The random generator.

    Returns
    -------
    tuple
        The run's details, notes and `Objects`.
    """
    states = MixtureState(*(field.reshape(-1, *field.shape[2:]) for field in states))
    occupied = (states.counts > 0).sum(axis=1)
    probabilities = np.bincount(occupied) / len(occupied)
    thinned = MixtureState(
        *(field[np.linspace(0, len(occupied) - 1, _DRAW_COUNT).astype(int)] for field in states)
    )
    program = compiled(
        _sample_objects, None, data, tuple(field[0] for field in thinned), draw_key_data(rng), portable=True
    )

    def sample_objects(state: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        true_values, responsibilities = jax.device_get(program(data, tuple(state), draw_key_data(rng)))
        return scaling.origin + scaling.width * true_values[:object_count], responsibilities[:, :object_count]

    true_values = np.stack([sample_objects(state)[0] for state in zip(*thinned, strict=True)], axis=1)
    columns: dict[str, np.ndarray] = {}
    for j, axis in enumerate(scaling.axes):
        columns |= intervals(f"{axis}_true", true_values[..., j])
    modal_indices = rng.permutation(np.flatnonzero(occupied == probabilities.argmax()))[:_DRAW_COUNT]
    memberships, table = _match_labels(
        [MixtureState(*(field[i] for field in states)) for i in modal_indices], sample_objects, scaling
    )
    columns |= {f"membership[{k}]": values for k, values in enumerate(memberships)}
    columns |= {"component": memberships.argmax(axis=0), "flag": np.full(object_count, "")}
    details = {
        "component_count": {
            str(k): float(probability) for k, probability in enumerate(probabilities) if probability
        },
        "components": table,
        "density": _compute_density_bands(thinned, scaling, np.asarray(data["points"])),
    }
    count_text = ", ".join(
        f"{k} ({probability:.0%})" for k, probability in enumerate(probabilities) if probability >= 0.01
    )
    notes = [
        f"The number of occupied components is {count_text}. Memberships are for {probabilities.argmax()}."
    ]
    for k, row in enumerate(table):
        location_text = ", ".join(
            f"{axis} = {row['mean'][axis]:.5g} with sd {row['sd'][axis]:.3g}" for axis in scaling.axes
        )
        notes.append(f"Component {k} has weight {row['weight']:.3f}, at {location_text}.")
    return details, tuple(notes), Objects(columns)


def check_model(problem: Problem, run: Run, rng: np.random.Generator) -> list[Discrepancy]:
    """Compare the counts along each axis with those of the fitted components, convolved with the errors."""
    components, columns, tests = run.details["components"], problem.data.columns, []
    weights, sample_size = np.array([row["weight"] for row in components]), 4 * len(problem.data) + 1000
    labels = rng.choice(len(weights), sample_size, p=weights / weights.sum())
    cause = (
        "the density probably has sharp features that Gaussians cannot follow, or the errors are too large"
    )
    for axis in components[0]["mean"]:
        means, sds = np.array([(row["mean"][axis], row["sd"][axis]) for row in components])[labels].T
        simulated = rng.normal(means, np.hypot(sds, rng.choice(columns[f"{axis}_error"], sample_size)))
        tests += check_counts(columns[axis][:, None], simulated[:, None], f"in {axis}", cause)
    return tests


def create_plots(problem: Problem, run: Run) -> dict[str, Any]:
    """Plot the density along each axis over the measurements, and the posterior of the component count."""
    densities, probabilities = run.details["density"], run.details["component_count"]
    figure = new_figure(3 + 5 * len(densities), 3.6)
    *panels, count_panel = figure.subplots(1, len(densities) + 1, width_ratios=[5] * len(densities) + [2.5])
    for axes, (name, band) in zip(panels, densities.items(), strict=True):
        axes.hist(run.data.columns[name], 40, density=True, color="0.85", label="measured")
        for low, high in (("q2.5", "q97.5"), ("q16", "q84")):
            axes.fill_between(band["grid"], band[low], band[high], color=COLOURS[0], alpha=0.25, lw=0)
        axes.plot(band["grid"], band["median"], color=COLOURS[0], label="true: 68% and 95%")
        axes.set(xlabel=name, ylabel="density")
        axes.legend(frameon=False)
    count_panel.bar(list(probabilities), list(probabilities.values()), color=COLOURS[0])
    count_panel.set(xlabel="occupied components", ylabel="probability")
    return {"density": figure}


def _unscale_occupied(
    states: MixtureState, scaling: Standardisation
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return weights, means and variances in data units, each broadcasting to shape (..., K, d)."""
    weights = (np.exp(states.log_weights) * (states.counts > 0))[..., None]
    variances = scaling.width**2 * np.diagonal(states.covariances, axis1=-2, axis2=-1)
    return (
        weights / weights.sum(axis=-2, keepdims=True),
        scaling.origin + scaling.width * states.means,
        variances,
    )


def _compute_density_bands(
    states: MixtureState, scaling: Standardisation, points: np.ndarray
) -> dict[str, dict[str, list[float]]]:
    """Return the posterior quantiles of the marginal density on a grid along each axis."""
    weights, means, variances = (array[..., None] for array in _unscale_occupied(states, scaling))
    grids = (
        scaling.origin
        + scaling.width * np.linspace(points.min(axis=0) - 0.3, points.max(axis=0) + 0.3, _GRID_SIZE)
    ).T
    curves = (weights * np.exp(-((grids - means) ** 2) / variances / 2) / np.sqrt(2 * np.pi * variances)).sum(
        axis=1
    )
    bands = np.quantile(curves, list(QUANTILES.values()), axis=0)
    return {
        axis: {"grid": grids[j].tolist(), **dict(zip(QUANTILES, bands[:, j].tolist(), strict=True))}
        for j, axis in enumerate(scaling.axes)
    }


def _match_labels(
    states: Sequence[MixtureState], sample_objects: Any, scaling: Standardisation
) -> tuple[np.ndarray, list[dict]]:
    """Return mean memberships and a component table, after matching labels by membership overlap."""
    from scipy.optimize import linear_sum_assignment

    membership_sum: Any = None
    rows = []
    for index, state in enumerate(states):
        occupied = np.flatnonzero(state.counts)
        responsibilities = sample_objects(state)[1][occupied] + 1e-300
        responsibilities /= responsibilities.sum(axis=0)
        order = (
            np.arange(len(occupied))
            if not index
            else linear_sum_assignment(membership_sum @ responsibilities.T, maximize=True)[1]
        )
        membership_sum = responsibilities[order] + (membership_sum if index else 0)
        rows.append(np.array(np.broadcast_arrays(*_unscale_occupied(state, scaling)))[:, occupied[order]])
    weights, means, variances = np.median(rows, axis=0)
    order = np.argsort(means[:, 0])
    table = [
        {
            "weight": float(weights[k, 0]),
            "mean": dict(zip(scaling.axes, means[k].tolist(), strict=True)),
            "sd": dict(zip(scaling.axes, np.sqrt(variances[k]).tolist(), strict=True)),
        }
        for k in order
    ]
    return membership_sum[order] / len(states), table


def _sample_objects(static: None, data: Any, fields: tuple, key: Any) -> tuple[Any, Any]:
    """Draw each point's latent value, and compute its component responsibilities."""
    state, keys = MixtureState(*fields), jax.random.split(wrap_key_data(key))
    responsibilities = dirichlet_process.compute_responsibilities(state, data)
    return dirichlet_process.sample_true_values(
        keys[1], state, dirichlet_process.sample_assignments(keys[0], responsibilities), data
    ), responsibilities
