"""Data validation, and conversion of a data set to the forward model's likelihood."""

import numpy as np

from astroinfer.sdk import InputError, Likelihood, Problem
from astroinfer_rv.model.forward_model import build_velocity_distribution
from astroinfer_rv.model.indicators import standardise_indicator
from astroinfer_rv.model.instruments import label_rows, list_instruments
from astroinfer_rv.model.latent_activity import infer_latent_activity
from astroinfer_rv.model.noise import find_night_boundary
from astroinfer_rv.model.priors import resolve_parameters
from astroinfer_rv.model.settings import get_epoch, get_planet_count, get_trend_frame
from astroinfer_rv.model.stability import compute_log_allowed_fraction

_SPIKE_SIGMA, _SPIKE_WINDOW = 6, 5


def validate_data(problem: Problem) -> None:
    """Raise `InputError` if the velocities are constant, or if no instrument has two epochs.

    Parameters
    ----------
    problem
        The data, options and user priors.
    """
    data, source = problem.data, ", ".join(problem.data.sources) or "The table"
    masks = [data.columns["instrument"] == label for label in np.unique(data.columns["instrument"])]
    # Each instrument has its own zero point, so only differences within an instrument measure an orbit.
    if not any(np.ptp(data.columns["time"][mask]) for mask in masks):
        raise InputError(
            f"{source}: no instrument has velocities at more than one epoch ({len(data):,} in all), so they "
            "cannot show an orbit. Add observations, or check the time column."
        )
    if len(data) >= len(masks) + 2 and not any(np.ptp(data.columns["rv"][mask]) for mask in masks):
        raise InputError(
            f"{source}: the velocities are constant ({data.columns['rv'][0]:g} m/s), without the "
            "scatter that their errors imply, so they are not measurements. "
            "Choose another column with --column rv=NAME."
        )


def build_likelihood(problem: Problem) -> Likelihood:
    """Build the likelihood of the velocities given the orbits, offsets, trend and activity terms.

    Parameters
    ----------
    problem
        The data, options and user priors.

    Returns
    -------
    Likelihood
        Its rows hold the times (days), velocities and errors (m/s), one-hot instruments, standardised
        indicators, and those of `build_activity_rows`.
    """
    columns, options, time = problem.data.columns, problem.options, problem.data.columns["time"]
    rows = {role: columns[role] for role in ("time", "rv", "rv_error")}
    rows["instrument"] = (label_rows(problem)[:, None] == list_instruments(problem)).astype(float)
    if names := options["indicators"]:
        rows["indicators"] = np.column_stack([standardise_indicator(problem.data, name) for name in names])
    constants = {
        "epoch": get_epoch(problem),
        "centre": float(time.mean()),
        "active": np.ones(get_planet_count(problem)),
    }
    if options["noise"] == "auto":
        rows |= build_activity_rows(problem, time) | {"gain_mask": 1.0 - _find_spikes(rows)}
        constants["night_boundary"] = find_night_boundary(time)
    if options["trend"] == "auto":
        constants["trend_origin"], constants["trend_span"] = get_trend_frame(problem)
    if options["stability"] and get_planet_count(problem) > 1:
        constants["log_allowed_fraction"] = compute_log_allowed_fraction(resolve_parameters(problem))
        constants["forbids_crossing"] = 1.0
    sequence = "time" if options["noise"] in ("auto", "sho") else ""
    return Likelihood(build_velocity_distribution, "rv", rows, constants, portable=True, sequence=sequence)


def build_activity_rows(problem: Problem, time: np.ndarray) -> dict[str, np.ndarray]:
    """Build the row arrays that ``noise=auto`` adds.

    Parameters
    ----------
    problem
        The data, options and user priors.
    time
        The rows' times in days, shape (n,).

    Returns
    -------
    dict[str, ndarray]
        ``gain_mask`` of ones; ``latent_scale``, shape (n, 2); and, if there are indicators, ``latent``, shape
        (n, 3). `LatentActivity.evaluate` defines the last two. Empty for another noise model.
    """
    if problem.options["noise"] != "auto":
        return {}
    rows = {"gain_mask": np.ones(len(time)), "latent_scale": np.ones((len(time), 2))}
    if activity := infer_latent_activity(problem):
        rows["latent"], rows["latent_scale"] = activity.evaluate(time)
    return rows


def _find_spikes(rows: dict[str, np.ndarray]) -> np.ndarray:
    """Return a mask of the few velocities that are far from the running median of their instrument."""
    scores = np.zeros(len(rows["time"]))
    for mask in rows["instrument"].T > 0:
        indices = np.flatnonzero(mask)[np.argsort(rows["time"][mask], kind="stable")]
        if len(indices) >= 2 * _SPIKE_WINDOW:
            rv = rows["rv"][indices]
            windows = np.lib.stride_tricks.sliding_window_view(np.pad(rv, 2, mode="reflect"), _SPIKE_WINDOW)
            neighbours = np.delete(windows, 2, axis=1)
            deviations = np.abs(rv - np.median(neighbours, axis=1))
            scale = np.hypot(1.4826 * np.median(deviations), rows["rv_error"][indices])
            scores[indices] = deviations / (scale + 1e-12)
    max_count = max(3, len(scores) // 50)
    return (scores > _SPIKE_SIGMA) & (scores >= np.sort(scores)[-min(max_count, len(scores))])
