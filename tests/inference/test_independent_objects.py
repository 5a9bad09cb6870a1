"""The driver of catalogues of independent objects, on normal posteriors."""

import sys

import cloudpickle
import numpy as np
import pytest

from astroinfer.inference import independent_objects
from astroinfer.sdk import (
    ConvergenceThresholds,
    KernelLattice,
    StoppingCriteria,
    WeightedDraws,
    fit_objects,
    make_object_rng,
    pool_objects,
)


def fit_block(columns, seed, draw_count):
    """Sample a unit normal about each `x`, with evidence 1, from a proposal of standard deviation `width`."""
    draws, ess, log_evidence = [], [], []
    for x, width in zip(columns["x"], columns["width"], strict=True):
        rng = make_object_rng(seed, np.array([x]))

        def draw_batch(size, x=x, width=width, rng=rng):
            z = rng.normal(size=size)
            return np.array([z**2 * (1 - width**2) / 2 + np.log(width), x + width * z])

        weighted = WeightedDraws.from_rows(draw_batch(200)).extend(draw_batch, 500, 5000)
        draws.append(weighted.draw_rows(rng, draw_count)[1])
        ess.append(weighted.ess)
        log_evidence.append(weighted.log_evidence)
    return {"ess": np.array(ess), "log_evidence": np.array(log_evidence)}, {"mean": np.array(draws)}


def fit_table(x, width):
    columns, criteria = {"x": x, "width": width + 0 * x}, StoppingCriteria(500, dict)
    return fit_objects(fit_block, columns, ["mean"], {"mean": ""}, criteria, np.random.default_rng(0))


def test_each_object_reaches_its_target_whatever_its_block():
    x = np.arange(150.0)
    objects, pooled = fit_table(x, 3)
    np.testing.assert_allclose(objects.draws["mean"].mean(axis=1), x, atol=0.25)
    assert objects.columns["ess"].min() >= 500 and objects.columns["ess"].max() < 700
    assert fit_table(x[[140, 3]], 3)[0].draws["mean"].tolist() == objects.draws["mean"][[140, 3]].tolist()
    result = pool_objects(objects, pooled, 500, ConvergenceThresholds())
    assert not result.failure_reason and abs(result.log_evidence["value"]) < 3 * result.log_evidence["error"]


def test_a_poor_proposal_stops_at_the_draw_limit_and_is_unconverged():
    result = pool_objects(*fit_table(np.arange(3.0), 300), 500, ConvergenceThresholds())
    assert "too low in 3 of 3" in result.failure_reason


@pytest.mark.slow
def test_worker_processes_give_the_same_result(monkeypatch):
    expected = fit_table(np.arange(200.0), 2)[0]
    monkeypatch.setattr(independent_objects, "_MIN_OBJECTS_PER_WORKER", 50)
    monkeypatch.setattr(independent_objects, "get_core_count", lambda: 2)
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    np.testing.assert_array_equal(fit_table(np.arange(200.0), 2)[0].draws["mean"], expected.draws["mean"])


def test_the_cells_of_a_lattice_add_up_to_the_whole_box():
    lattice, rng = KernelLattice((2, 3, 4), np.ones((8, 12, 16))), np.random.default_rng(0)
    geometry = np.vstack([np.indices((2, 3, 4)).reshape(3, -1), lattice.centre, lattice.cholesky]).repeat(
        2000, 1
    )
    z = rng.logistic(scale=0.6, size=(3, geometry.shape[1]))
    position, log_weight = lattice.locate_points(geometry, z)
    weights = np.exp(log_weight) * (2.4 * np.cosh(z / 1.2) ** 2).prod(axis=0) / 2000
    assert weights.sum() == pytest.approx(24, rel=0.01)
    np.testing.assert_allclose(position**2 @ weights / 24, np.array([4, 9, 16]) / 3, rtol=0.02)
