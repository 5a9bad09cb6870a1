"""Joint gains against the linear-Gaussian closed form."""

from itertools import combinations

import numpy as np
import pytest

from astroinfer.design.gain import estimate_gains
from astroinfer.design.schedule import GreedySelector, TimeSlots, select_observations
from astroinfer.design.utility_functions import MarginalInformationGain, TotalInformationGain


def build_selector(forecast, utility=None, cost=1.0, shared_noise=None):
    rng, utility = np.random.default_rng(0), utility or TotalInformationGain()
    return GreedySelector(
        forecast,
        utility,
        estimate_gains(forecast, utility, rng),
        cost * np.ones(len(forecast)),
        rng,
        shared_noise,
        4000,
    )


def assert_conditional_gains_match(linear_model, selections, noise, target_indices=()):
    """Assert that each gain matches the conditional closed form, and some differ from the individual gain."""
    rows = [selection.row for _, selection in selections]
    totals = [
        linear_model.compute_exact_information(rows[:n], noise[np.ix_(rows[:n], rows[:n])], target_indices)
        for n in range(1, len(rows) + 1)
    ]
    value, error = np.array([selection[1:3] for _, selection in selections]).T
    assert np.all(np.abs(value - np.diff([0, *totals])) < 3 * error)
    assert np.any(
        np.abs(
            value
            - [
                linear_model.compute_exact_information([r], noise[np.ix_([r], [r])], target_indices)
                for r in rows
            ]
        )
        > 3 * error
    )
    return totals[-1]


@pytest.mark.parametrize("error", [1.5, 0.02])
def test_greedy_selection_is_near_optimal(linear_model, error):
    selections, stop_reason = select_observations([build_selector(linear_model.build_forecast(error))], 3)
    total = assert_conditional_gains_match(linear_model, selections, error**2 * np.eye(9))
    assert (selections[-1][1].method, stop_reason) == ("gaussian", "")
    subset_gains = [
        linear_model.compute_exact_information(list(rows), error**2 * np.eye(3))
        for rows in combinations(range(9), 3)
    ]
    top_individual_rows = np.argsort(
        [-linear_model.compute_exact_information([i], error**2 * np.eye(1)) for i in range(9)]
    )[:3]
    assert total > max(subset_gains) - 0.1
    assert (
        total > linear_model.compute_exact_information(list(top_individual_rows), error**2 * np.eye(3))
        or error > 1
    )


def test_marginal_information_gain(linear_model):
    selections, _ = select_observations(
        [
            build_selector(
                linear_model.build_forecast(), MarginalInformationGain(linear_model.draws[None, :, 2:])
            )
        ],
        4,
    )
    assert_conditional_gains_match(linear_model, selections, np.eye(9), target_indices=[2])


def test_correlated_noise(linear_model):
    noise = 0.1 * np.eye(9) + 0.9 * np.exp(-0.5 * np.subtract.outer(linear_model.x, linear_model.x) ** 2)
    selections, _ = select_observations(
        [build_selector(linear_model.build_forecast(), shared_noise=lambda i: noise[i])], 5
    )
    assert_conditional_gains_match(linear_model, selections, noise)
    with pytest.raises(AssertionError):
        assert_conditional_gains_match(linear_model, selections, np.eye(9))


def test_unknown_offset_gives_the_first_observation_no_gain(linear_model):
    noise = np.eye(9) + 1e6
    selections, _ = select_observations(
        [build_selector(linear_model.build_forecast(np.sqrt(1 + 1e6)), shared_noise=lambda i: noise[i])], 3
    )
    assert_conditional_gains_match(linear_model, selections, noise)
    assert selections[0][1].value < 1e-3
    assert {selection.row for _, selection in selections[:2]} == {0, 8}


def test_gain_per_cost_determines_ranking_and_stopping(linear_model):
    cost = np.where(np.abs(linear_model.x) > 1.2, 10.0, 1.0)
    selections, stop_reason = select_observations(
        [build_selector(linear_model.build_forecast(), cost=cost)], 9, min_gain=0.25
    )
    assert stop_reason == "cost"
    assert selections[0][1].row == 6
    assert all(selection.value >= 0.25 and cost[selection.row] == 1 for _, selection in selections)


def test_objects_share_time_without_overlap(linear_model):
    slots = [
        TimeSlots(linear_model.x, linear_model.x + 0.9),
        TimeSlots(linear_model.x + 0.1, linear_model.x + 0.6, gap=1.0),
    ]
    selections, stop_reason = select_observations(
        [build_selector(linear_model.build_forecast(0.5)), build_selector(linear_model.build_forecast(0.4))],
        18,
        slots,
    )
    intervals = np.array(
        sorted((slots[i].start[selection.row], slots[i].end[selection.row]) for i, selection in selections)
    )
    assert stop_reason == "full"
    assert {i for i, _ in selections} == {0, 1}
    assert np.all(intervals[1:, 0] >= intervals[:-1, 1] - 1e-9)
    assert (
        np.diff(sorted(slots[1].start[selection.row] for i, selection in selections if i)).min() >= 1 - 1e-9
    )
