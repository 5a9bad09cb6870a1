"""Observation design: candidate velocities, whose outcome is the likelihood's, jitter included."""

from dataclasses import replace
from functools import partial

import numpy as np

from astroinfer.sdk import Dataset, Design, Draws, Offer, Problem, Role
from astroinfer_rv.model.instruments import label_rows, list_instruments
from astroinfer_rv.model.likelihood import build_activity_rows

_NEW_OFFSET_SCALE = 100  # prior scale of a new instrument's offset, in units of the velocity range


def declare_candidate_roles(time: Role, rv: Role, instrument: Role) -> tuple[Role, ...]:
    """Declare the columns of a candidate table.

    Parameters
    ----------
    time, rv, instrument
        The model's roles for the data.

    Returns
    -------
    tuple[Role, ...]
        A required time, and an optional error and instrument.
    """
    error_description = "by default the median of the instrument's last 20"
    return (
        time,
        Role(
            "rv_error",
            rv.error_aliases,
            unit=rv.unit,
            required=False,
            positive=True,
            description=error_description,
        ),
        replace(
            instrument,
            per_file=False,
            description="by default the one used last; a new one has an unknown offset",
        ),
    )


def build_design(problem: Problem) -> Design:
    """Build the observation design of one star.

    Parameters
    ----------
    problem
        The data, options and user priors.

    Returns
    -------
    Design
        A design over candidate times.
    """
    return Design(
        problem.model.candidates,
        partial(_build_offer, problem),
        axis="time",
        target=problem.options["target"],
    )


def _build_offer(problem: Problem, candidates: Dataset, draws: Draws) -> Offer:
    """Convert `candidates` to likelihood rows, with default errors and instruments where omitted."""
    data = problem.data
    known_instruments, columns, notes = list_instruments(problem), candidates.columns, []
    order = np.argsort(data.columns["time"], kind="stable")
    labels, errors = label_rows(problem)[order], data.columns["rv_error"][order]
    candidate_instruments = columns.get("instrument", np.full(len(candidates), labels[-1]))
    candidate_instruments = label_rows(problem, candidate_instruments, columns["time"])
    is_new = ~np.isin(candidate_instruments, known_instruments)
    proxy_instruments = np.where(is_new, labels[-1], candidate_instruments)
    one_hot = (proxy_instruments[:, None] == known_instruments).astype(float)
    error = columns.get(
        "rv_error", one_hot @ [np.median(errors[labels == name][-20:]) for name in known_instruments]
    )
    if "instrument" not in columns and len(known_instruments) > 1:
        notes.append(f"The instrument is assumed to be {labels[-1]}, the one used last.")
    if "rv_error" not in columns:
        notes.append(
            "Each error is assumed to be the median of the instrument's last 20; jitter is added to it."
        )

    offset_variance = is_new * (_NEW_OFFSET_SCALE * (np.ptp(data.columns["rv"]) + errors.max())) ** 2
    if is_new.any():
        notes.append(
            f"The run has no data from {', '.join(dict.fromkeys(candidate_instruments[is_new]))} (it has "
            f"{', '.join(known_instruments)}). "
            f"A new instrument's offset is unknown, so one velocity alone is uninformative: plan several "
            f"with --count. Its jitter is assumed to be that of {labels[-1]}."
        )
    rows = {"time": columns["time"], "rv_error": np.sqrt(error**2 + offset_variance), "instrument": one_hot}
    rows |= build_activity_rows(problem, columns["time"])
    if names := problem.options["indicators"]:
        rows["indicators"] = np.zeros((len(candidates), len(names)))
        notes.append("The activity indicators are assumed to be measured too, at their mean values.")
    return Offer(
        rows=rows,
        filled={"rv_error": error, "instrument": candidate_instruments},
        shared_noise=(lambda i: offset_variance * (candidate_instruments == candidate_instruments[i]))
        if is_new.any()
        else None,
        notes=notes,
    )
