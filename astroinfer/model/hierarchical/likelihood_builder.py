"""Construction of a likelihood with one row per object from `Levels` and data columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from astroinfer.errors import InputError, ModelError
from astroinfer.model.hierarchical import selection_quadrature
from astroinfer.model.hierarchical.levels import Levels
from astroinfer.model.hierarchical.marginal_likelihood import MarginalLikelihood
from astroinfer.model.likelihood import Likelihood

MAX_CELLS = 20_000_000
_MIN_CONSTANT_FRACTION, _MAX_TIE_PROBABILITY = 0.8, 1e-3
MAX_LATENT_DIMENSION = 8  # the linear algebra is unrolled, so compile time is cubic in the dimension


def hierarchy(
    levels: Levels,
    columns: Mapping[str, np.ndarray],
    *,
    group: str = "",
    constants: Mapping[str, Any] | None = None,
    **likelihood_fields: Any,
) -> Likelihood:
    """Build the likelihood of a hierarchical model, for ``astroinfer_likelihood`` to return.

    Parameters
    ----------
    columns
        The data by role. A measurement is missing where it, or its ``_error``, is NaN.
    group
        A column of labels. Rows with one label measure one object, and its columns are then vectors.
    levels
        The model's distributions.
    constants
        Additional values that every row receives.
    **likelihood_fields
        Other fields of `Likelihood`.

    Returns
    -------
    Likelihood
        The likelihood, with one row per object.
    """
    if len(levels.true) > MAX_LATENT_DIMENSION:
        raise ModelError(
            f"An object may have at most {MAX_LATENT_DIMENSION} true values, not {len(levels.true)}."
        )
    rows = {name: column for name, column in columns.items() if column.dtype.kind != "U"}
    missing_masks = {name: np.isnan(rows[name] + rows.get(f"{name}_error", 0)) for name in levels.observed}
    for name, is_missing in missing_masks.items():
        if is_missing.all():
            raise InputError(f"The column for '{name}' has no usable values.")
        for role in {name, f"{name}_error"} & rows.keys():  # masked entries only need a valid value
            rows[role] = np.where(is_missing, rows[role][is_missing.argmin()], rows[role])
    stack_columns = (
        (lambda arrays: arrays[0]) if len(missing_masks) == 1 else (lambda arrays: np.stack(arrays, axis=-1))
    )
    rows[levels.key] = stack_columns([rows.pop(name) for name in missing_masks])
    rows["seen"] = ~stack_columns(list(missing_masks.values()))
    owner = labels = None
    if group:
        labels, owner, rows = _group_rows(columns[group], rows)
        _check_repeats(levels, rows, group)
    if rows["seen"].all():
        del rows["seen"]
    constants = dict(constants or {})
    if levels.selection:
        _check_selection(levels, rows)
        integral = likelihood_fields["integral"] = selection_quadrature.build_box_integral(levels.selection)
        constants |= integral.constants(0)
    return Likelihood(
        MarginalLikelihood(levels, tuple(rows)),
        levels.key,
        rows,
        constants,
        owner=owner,
        labels=labels,
        **likelihood_fields,
    )


def index_within_groups(owner: np.ndarray) -> np.ndarray:
    """Return each row's index within its object, given the object index of each row, `owner`."""
    order, counts = np.argsort(owner, kind="stable"), np.bincount(owner)
    indices = np.empty_like(owner)
    indices[order] = np.arange(len(owner)) - np.repeat(counts.cumsum() - counts, counts)
    return indices


def _group_rows(names: np.ndarray, rows: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray, dict]:
    """Return the group labels, each row's group index, and columns padded to (groups, largest size)."""
    _, first_rows, owner = np.unique(names, return_index=True, return_inverse=True)
    owner, first_rows = np.argsort(np.argsort(first_rows))[owner], np.sort(first_rows)
    counts = np.bincount(owner)
    if len(counts) * counts.max() > MAX_CELLS:
        raise InputError(
            f"{len(counts):,} groups times the {counts.max():,} rows of "
            f"'{names[first_rows[counts.argmax()]]}' "
            f"is above the limit of {MAX_CELLS:,}. Average the rows of the largest groups first."
        )
    index = np.repeat(first_rows[:, None], counts.max(), axis=1)
    index[owner, index_within_groups(owner)] = np.arange(len(owner))
    grouped = {name: column[index] for name, column in rows.items()}
    grouped["seen"][np.arange(counts.max()) >= counts[:, None]] = False
    return names[first_rows], owner, grouped


def _check_repeats(levels: Levels, rows: Mapping[str, np.ndarray], group: str) -> None:
    """Refuse an observed column that holds one measurement of each group, copied to its rows by a join."""
    shape = (*rows["seen"].shape[:2], len(levels.observed))
    for j, name in enumerate(levels.observed):
        values, is_observed = (rows[key].reshape(shape)[..., j] for key in (levels.key, "seen"))
        counts, largest = is_observed.sum(axis=1), np.where(is_observed, values, -np.inf).max(axis=1)
        is_constant = (counts > 1) & (largest == np.where(is_observed, values, np.inf).min(axis=1))
        repeat_count = int((counts[is_constant] - 1).sum())
        if not repeat_count or is_constant.sum() < _MIN_CONSTANT_FRACTION * (counts > 1).sum():
            continue
        # Counts and rounded values can tie by coincidence, about as often as two groups share a value.
        frequencies = np.unique(largest[counts > 0], return_counts=True)[1] / (counts > 0).sum()
        is_improbable = (frequencies @ frequencies) ** repeat_count < _MAX_TIE_PROBABILITY
        is_fractional = (largest[is_constant] % 1 != 0).any()
        is_binary = np.isin(largest[is_constant], (0, 1)).all()
        if (is_improbable and not is_binary) or (is_fractional and repeat_count >= 3):
            source = getattr(levels.measurement or levels.marginal, "location", "The measurement")
            raise InputError(
                f"{source} takes each row's '{name}' as a separate measurement, but it is constant within "
                f"each {group}, so one datum would count up to {counts[is_constant].max()} times. Keep it in "
                f"one row of each {group}, and leave the others blank."
            )


def _check_selection(levels: Levels, rows: Mapping[str, np.ndarray]) -> None:
    """Validate the selection's limits, and check that every object has a positive selection probability."""
    assert levels.selection
    limits, is_measured = levels.selection.limits, levels.selection.kind == "measured"
    names = levels.observed if is_measured else levels.true
    if len(limits) != len(names) or len(names) not in selection_quadrature.PANEL_COUNTS:
        raise ModelError(
            f"The selection needs limits for each of {', '.join(names)}, and takes at most "
            f"{max(selection_quadrature.PANEL_COUNTS)} quantities."
        )
    if not all(-np.inf < low < high < np.inf for low, high in limits):
        raise ModelError(
            "The selection's limits must be finite and rising. Put an open end beyond the population."
        )
    if not is_measured:
        return
    values = rows[levels.key].reshape(len(rows[levels.key]), -1)
    if "seen" in rows or values.shape[1] != len(names):
        raise InputError("A selection on measured values needs each of them once for every object.")
    check_selectable(
        levels, rows, selection_quadrature.compute_shared_probabilities(levels.selection, values)
    )


def check_selectable(levels: Levels, rows: Mapping[str, np.ndarray], probabilities: np.ndarray) -> None:
    """Raise InputError unless S at each object's measurement, `probabilities`, is positive."""
    values = rows[levels.key].reshape(len(rows[levels.key]), -1)
    unselectable = np.flatnonzero(~(probabilities > 0))
    if len(unselectable):
        raise InputError(
            f"{len(unselectable)} objects could not have been selected, such as row {unselectable[0] + 1} "
            f"with {levels.key} = {', '.join(f'{value:g}' for value in values[unselectable[0]])}. "
            "Remove them, or correct the selection."
        )
