"""Incremental updates of a run: concatenation of data sets, and importance reweighting of the draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from astroinfer.design.forecast import Forecast
from astroinfer.errors import InputError
from astroinfer.inference.convergence import check_convergence
from astroinfer.inference.optimize.newton import find_mode
from astroinfer.inference.resampling import compute_weights_ess, resample_systematic
from astroinfer.model.design import Offer
from astroinfer.model.modes import ModeSearchResult, deduplicate_modes
from astroinfer.model.posterior import Posterior
from astroinfer.model.whole_data import WholeDataLikelihood
from astroinfer.runs.diagnostics import compute_diagnostics, unwrap
from astroinfer.runs.run import Run
from astroinfer.tables.roles import Dataset, Role

_MIN_ESS_FRACTION = 0.05
_MAX_EXCESS_SURPRISAL = np.log(50)  # a mode discarded by the old run could then regain at most 1%
_MAX_NEW_ROWS = 200
_SAME_EPOCH_DAYS, _TIME_SYSTEM_SHIFT_DAYS = 10 / 86400, 10 / 1440


def concatenate_datasets(
    old: Dataset, new: Dataset, roles: Sequence[Role], time_offset: float | None
) -> Dataset:
    """Concatenate two data sets on the old time axis, to which the priors and the epoch refer.

    Parameters
    ----------
    old
        The run's data.
    new
        The additional data. If there is a time column, rows already in `old` are dropped.
    roles
        The model's roles.
    time_offset
        Offset in days for data that declare none.

    Returns
    -------
    Dataset
        The combined data.
    """
    from astroinfer.tables import times

    shared_names = old.columns.keys() & new.columns.keys()
    if repeatable := {role.description for role in roles if role.repeatable}:
        # Such columns, activity indicators for one, are blank in the rows of the files that lack them.
        strict_names = {
            role.name + suffix
            for role in roles
            if role.description not in repeatable
            for suffix in ("", "_error")
        }
        names = [name for name in old.columns | new.columns if name not in strict_names]
        old, new = (
            replace(
                data,
                columns=data.columns
                | {n: np.full(len(data), np.nan) for n in names if n not in data.columns},
            )
            for data in (old, new)
        )
    for name in sorted(old.columns.keys() ^ new.columns.keys()):
        with_column, without_column = ("run's", "new") if name in old.columns else ("new", "run's")
        raise InputError(
            f"The {with_column} data have a column for {name}, but the {without_column} data do not. Both "
            "must, or neither."
        )
    for name in (name for name in old.arrays if "." not in name and old.arrays[name].ndim):
        raise InputError(
            f"The run's '{name}' is not a column, so rows cannot be added to it. Fit all the data."
        )
    columns, notes, system, offset = dict(new.columns), [], old.time_system, old.time_offset
    time_roles = [role.name for role in roles if role.kind == "time" and role.name in columns]
    for name in time_roles:
        time_axes = [
            times.TimeAxis(source, np.sort(dataset.columns[name]), dataset.time_system, dataset.time_offset)
            for source, dataset in (("the run", old), (", ".join(new.sources), new))
        ]
        undeclared = old.time_offset is None or new.time_offset is None
        shifts, system, offset, alignment_notes = times.align_time_axes(
            time_axes, time_offset if undeclared else None
        )
        columns[name] = columns[name] + (shifts[1] - shifts[0])
        system = old.time_system if shifts[0] and old.time_system == "MJD" else system
        offset = None if offset is None else offset + shifts[0]
        notes += [note for note in alignment_notes if not any(shifts) or "converted" not in note]
    if time_roles:  # Without times, equal rows may well be different observations.
        numeric = [
            name for name, column in columns.items() if column.dtype.kind == "f" and name in shared_names
        ]
        old_rows, new_rows = (
            np.column_stack([source_columns[name] for name in numeric]).round(6)
            for source_columns in (old.columns, columns)
        )
        old_row_bytes = {row.tobytes() for row in old_rows}
        is_new = np.array([row.tobytes() not in old_row_bytes for row in new_rows])
        if not is_new.any():
            raise InputError(f"The run already has every row of {', '.join(new.sources)}. Give new data.")
        if not is_new.all():
            notes.append(f"{np.sum(~is_new)} of the rows given are in the run already, and are counted once.")
        columns = {name: column[is_new] for name, column in columns.items()}
        _check_epochs_are_new(old.columns, columns, time_roles[0], roles, ", ".join(new.sources))
    return Dataset(
        {name: np.concatenate([column, columns[name]]) for name, column in old.columns.items()},
        tuple(dict.fromkeys((*old.sources, *new.sources))),
        tuple(dict.fromkeys((*old.notes, *new.notes, *notes))),
        system,
        offset,
        {role: unit for role, unit in old.units.items() if new.units.get(role) == unit},
        column_names=old.column_names,
        arrays=new.arrays,
        file_labels=old.file_labels | new.file_labels,
    )


def _check_epochs_are_new(
    old: Mapping[str, np.ndarray],
    new: Mapping[str, np.ndarray],
    time: str,
    roles: Sequence[Role],
    source: str,
) -> None:
    """Refuse re-reduced measurements, which would count an observation twice.

    A row with labels that the run knows, such as its instrument, is compared with those labels' rows. A row
    with other labels is compared with all rows, since a file's name may have become its label.
    """
    label_roles = [role.name for role in roles if role.kind == "label" and role.name in new]
    old_labels, new_labels = (
        reduce(
            np.strings.add,
            (np.strings.add(columns[name], "|") for name in label_roles),
            np.full(len(columns[time]), ""),
        )
        for columns in (old, new)
    )
    is_repeat = np.zeros(len(new_labels), dtype=bool)
    for label in np.unique(new_labels):
        rows, same_label = new_labels == label, old_labels == label
        epochs = np.unique(old[time][same_label] if same_label.any() else old[time])
        cadence = np.median(np.diff(epochs)) if len(epochs) > 1 else np.inf
        distances = _get_nearest_distances(new[time][rows], epochs)
        is_repeat[rows] = distances < min(_SAME_EPOCH_DAYS, cadence / 4)
        # A new reduction may also change the time system, which moves every epoch by a few minutes.
        is_shifted = distances < min(_TIME_SYSTEM_SHIFT_DAYS, cadence / 4)
        if is_shifted.sum() >= max(3, len(epochs) / 2):
            is_repeat[rows] = is_shifted
    if is_repeat.any():
        raise InputError(
            f"{source} has different values at {is_repeat.sum():,} of the run's epochs, the first at "
            f"{new[time][is_repeat][0]:.5f}. An update would count those observations twice. If the data "
            "were re-reduced, fit the new file without --update; if they are other observations, fit all "
            "the files together."
        )


def _get_nearest_distances(values: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    padded = np.concatenate([[-np.inf], sorted_values, [np.inf]])
    index = np.searchsorted(padded, values)
    return np.minimum(values - padded[index - 1], padded[index] - values)


@dataclass(frozen=True)
class ImportanceUpdate:
    """A run's draws in the coordinates of the new posterior, weighted by the new data's likelihood."""

    run: Run
    points: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_run(
        cls, run: Run, old: Posterior, new: Posterior, rng: np.random.Generator
    ) -> ImportanceUpdate | None:
        """Compute importance weights for the run's draws.

        Parameters
        ----------
        run
            The fitted run.
        old
            The posterior that the run sampled.
        new
            The posterior with the additional rows.
        rng
            Random number generator.

        Returns
        -------
        ImportanceUpdate | None
            None if reweighting is unreliable, as when the new posterior is much narrower or is displaced.
        """
        # These rows cannot be forecast one at a time.
        if new.likelihood.survey_integral or isinstance(new.likelihood, WholeDataLikelihood):
            return None
        new_row_count = len(new.likelihood) - len(old.likelihood)
        if (
            old.parameters != new.parameters
            or new.likelihood.owner is not None
            or not 0 < new_row_count <= _MAX_NEW_ROWS
        ):
            return None
        draws = run.draws
        points = new.coordinates(draws)
        log_weights = (
            new.check(new.evaluate(points)).log_likelihood
            - old.evaluate(old.coordinates(draws)).log_likelihood
        )
        log_weight_sum = np.logaddexp.reduce(log_weights)
        weights = np.exp(log_weights - log_weight_sum) if np.isfinite(log_weight_sum) else None
        if weights is None or compute_weights_ess(weights) < _MIN_ESS_FRACTION * len(weights):
            return None
        subsample = {name: values[:: 1 + len(values) // 1000] for name, values in draws.items()}
        offer = Offer({name: column[-new_row_count:] for name, column in new.likelihood.rows.items()})
        forecast = Forecast.from_posterior(old, offer, subsample, 1)
        expected_log_likelihood = sum(forecast.simulate(row, rng)[1].mean() for row in range(new_row_count))
        return (
            cls(run, points, weights)
            if expected_log_likelihood - log_weight_sum + np.log(len(log_weights)) < _MAX_EXCESS_SURPRISAL
            else None
        )

    def resample_run(self, ess: int, rng: np.random.Generator) -> Run | None:
        """Resample the draws, preserving their order so that duplicates lower the ESS.

        Parameters
        ----------
        ess
            Target effective sample size.
        rng
            Random number generator.

        Returns
        -------
        Run | None
            The updated run, or None if it fails the convergence check.
        """
        run, indices = self.run, resample_systematic(self.weights, rng)
        if (
            run.objects
            or run.stats["mode"].any()
            or not any(quantity.r_hat for quantity in run.quantities.values())
        ):
            return None
        draws = {
            name: values.ravel()[indices].reshape(values.shape) for name, values in run.posterior.items()
        }
        diagnostics = {
            name: compute_diagnostics(unwrap(draws[name]) if quantity.circular else draws[name])
            for name, quantity in run.quantities.items()
            if quantity.ess_bulk
        }
        if check_convergence(diagnostics, ess):
            return None
        quantities = {
            n: replace(q, **diagnostics[n]._asdict()) if n in diagnostics else q
            for n, q in run.quantities.items()
        }
        return replace(
            run, posterior=draws, quantities=quantities, stats={"mode": run.stats["mode"]}, ess=ess
        )

    def search_modes(self, posterior: Posterior, rng: np.random.Generator) -> ModeSearchResult:
        """Find the new posterior's modes by optimising from a few draws of each old mode.

        Parameters
        ----------
        posterior
            The posterior density.
        rng
            Random number generator.
        """
        labels, starts = self.run.stats["mode"].ravel(), []
        for weights in (self.weights * (labels == label) for label in np.unique(labels)):
            if weights.sum() > 0:
                starts += list(self.points[resample_systematic(weights, rng, 4)])
        modes = deduplicate_modes((find_mode(posterior, start) for start in starts), posterior.space.angles)
        return ModeSearchResult(tuple(modes), log_copies=self.run.details.get("log_copies", 0.0))
