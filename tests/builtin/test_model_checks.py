"""The built-in models' NumPy replicates, against data that are simulated independently at known values."""

from types import SimpleNamespace

import numpy as np
import pytest

from astroinfer.builtin import bounded_populations, groups
from astroinfer.comparison.model_check import combine_discrepancies
from astroinfer.sdk import Dataset, Problem

ROW_COUNT = 200
# Detection in proportion to x turns Beta(2, 5) into Beta(3, 5).
POPULATIONS = {
    "beta": (
        bounded_populations.BETA,
        {"a": 2, "b": 5},
        [[0, 0], [1, 1]],
        lambda rng: rng.beta(3, 5, ROW_COUNT),
    ),
    "histogram": (
        bounded_populations.HISTOGRAM,
        {"fraction[0]": 0.8, "fraction[1]": 0.2},
        None,
        lambda rng: (rng.uniform(size=ROW_COUNT) + rng.binomial(1, 0.2, ROW_COUNT)) / 2,
    ),
    "groups": (
        groups.MODEL,
        {"mu": 0.3, "sigma": 0.1, "scatter": 0.04},
        None,
        lambda rng: rng.normal(np.repeat(rng.normal(0.3, 0.1, ROW_COUNT // 4), 4), 0.04),
    ),
}


@pytest.mark.parametrize("name", POPULATIONS)
def test_the_true_population_passes_and_its_mirror_image_fails(name):
    model, values, detection, sample_population = POPULATIONS[name]
    rng, errors = np.random.default_rng(1), np.full(ROW_COUNT, 0.03)

    def check_values(true_values):
        labels = (np.arange(ROW_COUNT) // 4).astype(str)
        data = Dataset({"x": rng.normal(true_values, errors), "x_error": errors, "group": labels})
        draws = {key: np.full(10, float(value)) for key, value in values.items()}
        run = SimpleNamespace(data=data, draws=draws, details={"edges": [0, 0.5, 1]})
        return combine_discrepancies(model.check(Problem(model, data, {"detection": detection}), run, rng))

    assert sum(bool(check_values(sample_population(rng)).passed) for _ in range(100)) >= 98
    assert check_values(1 - sample_population(rng)).passed is False
