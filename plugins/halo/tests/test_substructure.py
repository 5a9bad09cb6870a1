"""The search for streams and satellites."""

import numpy as np
import pytest
from halo_reference import (
    CONES,
    HIGH_LATITUDES,
    add_stream,
    make_broken_power_law,
    simulate_mock,
    simulate_tracer_mock,
)

from astroinfer.api import setup

PLUGINS = setup.load_registry()


def build_problem(stars, **options):
    settings = setup.load_settings(None, options={"fields": HIGH_LATITUDES, "dust": "none"} | options)
    return setup.build_problem(PLUGINS, "halo", [stars], settings)


@pytest.mark.parametrize(
    "stream",
    [
        {"pole": (70, -20), "length": 140, "width": 2, "distances": (25, 45), "latitude": 20},
        {"pole": (10, 30), "length": 4, "width": 1, "distances": (12, 12)},
    ],
)
def test_stream_is_masked_and_most_of_the_halo_is_kept(stream):
    rng = np.random.default_rng(0)
    halo = simulate_tracer_mock(rng, 900, 3.0, 0.7)
    stars = add_stream(rng, halo, 0.1, **stream)
    problem = build_problem(stars)
    is_kept = np.isin(stars["magnitude"], problem.data.columns["magnitude"])
    assert is_kept[900:].sum() < 8 and is_kept[:900].mean() > 0.8
    assert "Substructure was found" in problem.data.notes[0]
    assert len(build_problem(stars, substructure="none").data) == 1000
    # An update prepares its new rows under the stored options.
    inherited = build_problem(halo, substructure=problem.options["substructure"])
    assert len(inherited.data) == is_kept[:900].sum() and inherited.options == problem.options


def test_sparse_mock_of_steep_halo_gives_no_false_detection():
    rng = np.random.default_rng(2)
    assert not any(
        build_problem(simulate_tracer_mock(rng, 300, 4.2, 0.9)).options["substructure"] for _ in range(3)
    )


def test_smooth_halo_that_differs_from_the_density_law_is_not_masked():
    def rotate_and_flatten(x, y, z):
        return 0.8 * x - 0.6 * 0.7 * y, 0.6 * x + 0.8 * 0.7 * y, z

    profile = make_broken_power_law(2, 5, 20)
    stars = simulate_mock(np.random.default_rng(1), 4000, profile, 0.5, transform=rotate_and_flatten)
    assert build_problem(stars, fields=CONES).options["substructure"] == []
