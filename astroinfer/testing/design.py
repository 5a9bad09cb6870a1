"""Checks that the design hook offers valid candidates whose outcomes agree with the likelihood."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from astroinfer.design.candidates import ObservingWindow
from astroinfer.design.forecast import DRAWS_PER_BATCH, NODES_PER_BATCH, Forecast, OutcomeKind
from astroinfer.design.gain import estimate_gains
from astroinfer.design.planning_target import PlanningTarget
from astroinfer.design.utility_functions import TotalInformationGain
from astroinfer.model.correlated import Correlated
from astroinfer.model.design import Design, Offer
from astroinfer.model.names import by_base
from astroinfer.model.predictive import compute_pointwise_log_likelihood
from astroinfer.runtime.progress import ignore_progress
from astroinfer.tables.roles import Dataset
from astroinfer.tables.units import parse_unit
from astroinfer.testing.trial import MAX_Z_SCORE, CheckFailedError, NotApplicableError, Trial, compute_z_score

_CANDIDATE_COUNT = 8
_MAX_CDF_DIFFERENCE = 2.7 / np.sqrt(DRAWS_PER_BATCH)  # exceeded with probability 1e-6 (Kolmogorov)


def check_design(trial: Trial) -> str:
    """Check shapes and costs, that each outcome's sampler follows its density, and that gains are ≥ 0."""
    target, rng = _build_planning_target(trial), trial.rng()
    for table in _iterate_candidate_tables(trial, target):
        table = _select_rows(table, _select_indices(len(table)))
        _check_offer(target.design.offer(table, target.draws), len(table))
        forecast = target.build_subsampled_forecast(table, DRAWS_PER_BATCH)
        estimates = estimate_gains(forecast, TotalInformationGain(), rng, ignore_progress)
        bits = estimates.value / np.log(2)
        for row in {0, int(np.argmax(bits))}:
            (_check_vector if forecast.kind == OutcomeKind.VECTOR else _check_scalar)(forecast, row, rng)
        if not (np.isfinite(bits) & (estimates.value > -MAX_Z_SCORE * estimates.error - 1e-3)).all():
            raise CheckFailedError(f"a candidate's gain is {bits.min():.3g} bits")
        if bits.max() > 1e-6:  # with zero gain, the outcomes may not depend on the model
            return f"outcomes follow their densities, and gain up to {bits.max():.2g} bits"
    raise NotApplicableError("the data suggest no informative candidates; give some with --candidates")


def _check_offer(offer: Offer, candidate_count: int) -> None:
    for columns in (
        offer.rows,
        offer.filled,
        offer.local,
        {} if offer.cost is None else {"cost": offer.cost},
    ):
        for name in (name for name, column in columns.items() if np.shape(column)[:1] != (candidate_count,)):
            raise CheckFailedError(
                f"the offer's {name} has the shape {np.shape(columns[name])}, for {candidate_count} "
                "candidates"
            )
    if offer.cost is not None and not np.all((offer.cost > 0) & np.isfinite(offer.cost)):
        raise CheckFailedError("the offer's costs are not all finite and above zero")


def check_forecast(trial: Trial) -> str:
    """Check that the design's forecast for the observed rows equals their likelihood.

    Log-density differences between two outcomes are compared, so factors independent of the outcome
    cancel.
    """
    target, posterior = _build_planning_target(trial), trial.posterior
    likelihood, design, columns = posterior.likelihood, target.design, trial.run.data.columns
    observed, table = likelihood.rows[likelihood.observed], _convert_data_to_candidates(trial, design)
    if table is None or observed.ndim > 1 or len(likelihood) != len(table):
        raise NotApplicableError("the candidates are not more rows like the data's")
    draws = {name: values[:1] for name, values in trial.run.draws.items()}
    params = by_base({name: draws[name][0] for name in posterior.space.names}, np.array)
    if isinstance(likelihood.outcome(params, posterior.arguments["data"]), Correlated):
        raise NotApplicableError(
            "the noise is correlated, so an observation made again is not like the first"
        )
    indices = _select_indices(len(table))
    forecast = target.build_subsampled_forecast(_select_rows(table, indices), 1)
    rng, simulated = trial.rng(), observed.copy()
    simulated[indices] = [forecast.simulate(i, rng)[0][0] for i in range(len(indices))]
    simulated_posterior = posterior.with_likelihood(rows={**likelihood.rows, likelihood.observed: simulated})
    expected = (
        compute_pointwise_log_likelihood(simulated_posterior, draws)
        - compute_pointwise_log_likelihood(posterior, draws)
    )[0, indices]
    pairs = (
        forecast.log_density(i, np.array([observed[row], simulated[row]])) for i, row in enumerate(indices)
    )
    actual = np.array([np.diff(pair[:, 0])[0] for pair in pairs])
    if (is_mismatch := ~np.isclose(actual, expected, rtol=1e-3, atol=1e-3)).any():
        unstated = {
            name
            for name in columns.keys() - {likelihood.observed, *table.columns}
            if columns[name].dtype.kind != "U" and np.ptp(columns[name]) > 0
        }
        if unstated := {name for name in unstated if _affects_likelihood(trial, name)}:
            raise NotApplicableError(
                f"the data have {', '.join(sorted(unstated))}, which a candidate cannot state"
            )
        raise CheckFailedError(
            f"offered row {indices[is_mismatch.argmax()] + 1} of the data again, the design forecasts "
            "something other than the likelihood does. Make Offer.rows as the likelihood's rows are made"
        )
    return f"{len(indices)} rows of the data, offered again, are forecast as the likelihood has them"


def _affects_likelihood(trial: Trial, name: str) -> bool:
    """Return whether the likelihood's rows depend on the column `name`."""
    data, rows = trial.problem.data, trial.posterior.likelihood.rows
    data = replace(data, columns=data.columns | {name: np.roll(data.columns[name], 1)})
    permuted_rows = trial.registry.get_likelihood(replace(trial.problem, data=data)).rows
    return not all(np.array_equal(values, permuted_rows[key]) for key, values in rows.items())


def _build_planning_target(trial: Trial) -> PlanningTarget:
    if trial.registry.find_design(trial.problem) is None:
        raise NotApplicableError("the model has no astroinfer_design hook")
    return PlanningTarget.from_run(
        trial.registry, trial.run.model, trial.run, ObservingWindow(trial.candidates), DRAWS_PER_BATCH
    )


def _select_indices(count: int) -> np.ndarray:
    """Return evenly spaced indices below `count`."""
    return np.unique(np.linspace(0, count - 1, _CANDIDATE_COUNT).astype(int))


def _select_rows(table: Dataset, indices: np.ndarray) -> Dataset:
    return Dataset({name: column[indices] for name, column in table.columns.items()})


def _iterate_candidate_tables(trial: Trial, target: PlanningTarget) -> Iterator[Dataset]:
    """Yield the user's table, else the design's default, else the data's rows and a sweep across them."""
    design = target.design
    if trial.candidates is not None:
        yield target.candidates.table
    elif design.menu:
        yield design.menu
    elif table := _convert_data_to_candidates(trial, design):
        yield table
        if design.axis in table.columns and {r.name for r in design.roles if r.required} <= {design.axis}:
            limits = np.nanmin(table.columns[design.axis]), np.nanmax(table.columns[design.axis])
            yield Dataset({design.axis: np.linspace(*limits, _CANDIDATE_COUNT)})


def _convert_data_to_candidates(trial: Trial, design: Design) -> Dataset | None:
    """Return the data's rows as candidates; None if a required column is absent."""
    data, columns = trial.run.data.columns, {}
    units = {role.name + suffix: role.unit for role in trial.problem.model.roles for suffix in ("", "_error")}
    for role in design.roles:
        for name in {role.name, role.name + "_error" * role.measured} & data.keys():
            data_unit, design_unit = parse_unit(units.get(name, "")), parse_unit(role.unit)
            columns[name] = (
                data[name] * data_unit.to(design_unit)
                if data_unit and design_unit and data_unit != design_unit
                else data[name]
            )
    is_complete = all(role.name in columns for role in design.roles if role.required)
    return Dataset(columns) if columns and is_complete else None


def _select_draws(forecast: Forecast, draws: np.ndarray) -> Forecast:
    return replace(
        forecast,
        params={name: values[draws] for name, values in forecast.params.items()},
        local={name: values[:, draws] for name, values in forecast.local.items()},
    )


def _check_scalar(forecast: Forecast, row: int, rng: np.random.Generator) -> None:
    """At one draw, compare the integrated density with the empirical cdf of simulated outcomes."""
    single_draw = _select_draws(forecast, np.zeros(DRAWS_PER_BATCH, dtype=int))
    values = np.sort(single_draw.simulate(row, rng)[0])
    if not np.isfinite(values).all() or (values[0] == values[-1] and forecast.kind != OutcomeKind.COUNT):
        raise CheckFailedError(f"candidate {row + 1}'s outcome is not finite, or has no noise")
    nodes = np.unique(values[np.linspace(10, DRAWS_PER_BATCH - 11, 2 * NODES_PER_BATCH).astype(int)])
    if is_enumerated := forecast.kind == OutcomeKind.COUNT and nodes[-1] - nodes[0] < 16 * NODES_PER_BATCH:
        nodes = np.arange(nodes[0], nodes[-1] + 1)
    density = np.exp(single_draw.log_density(row, nodes)[:, 0])
    empirical_cdf = np.searchsorted(values, nodes, side="right") / DRAWS_PER_BATCH
    if is_enumerated:
        differences = density.cumsum() - (empirical_cdf - np.mean(values < nodes[0]))
    else:  # the lower sum, so that an empty interval between two modes is not overcounted
        differences = np.cumsum(np.minimum(density[1:], density[:-1]) * np.diff(nodes)) - (
            empirical_cdf[1:] - empirical_cdf[0]
        )
    if not np.abs(differences).max() < _MAX_CDF_DIFFERENCE:
        raise CheckFailedError(
            f"candidate {row + 1}'s simulated outcomes do not follow its density, or that is not normalised: "
            f"their cumulative probabilities differ by {np.abs(differences).max():.2g}"
        )


def _check_vector(forecast: Forecast, row: int, rng: np.random.Generator) -> None:
    """Simulate from two draws equally, and check that the density ratio predicts each outcome's source."""
    size = 4 * NODES_PER_BATCH
    two_draws = _select_draws(forecast, np.arange(size) % 2 * (forecast.size // 2))
    log_densities = two_draws.log_density(row, two_draws.simulate(row, rng)[0])
    probability = np.exp(log_densities[:, 1] - np.logaddexp(log_densities[:, 0], log_densities[:, 1]))
    residuals = np.arange(size) % 2 - probability
    if (
        not np.abs(compute_z_score(np.array([residuals, residuals * (probability - 0.5)]))).max()
        < MAX_Z_SCORE
    ):
        raise CheckFailedError(f"candidate {row + 1}'s simulated outcomes do not follow its density")
