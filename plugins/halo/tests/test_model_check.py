"""The model check of halo fits."""

import numpy as np
import pytest

import astroinfer

SETTINGS = {"fields": {"all_sky": True, "min_abs_b": 30, "distance": ["3 kpc", "40 kpc"]}, "seed": 1}


@pytest.fixture(scope="module")
def stars():
    columns = astroinfer.simulate("halo", n=500, priors={"slope": 3, "q": 0.7}, **SETTINGS).columns
    return {name: columns[name] for name in ("l", "b", "distmod", "distmod_error")}


def check_stars(stars):
    return astroinfer.fit("halo", stars, ess=200, substructure="none", progress=False, **SETTINGS).model_check


def test_a_smooth_halo_passes(stars):
    assert check_stars(stars).passed


@pytest.mark.parametrize(
    ("clump", "phrase"), [({"l": 80, "b": 50}, "counts on the sky"), ({"distmod": 16}, "counts in distance")]
)
def test_an_overdensity_is_named(stars, clump, phrase):
    rng, is_moved = np.random.default_rng(2), np.arange(500) < 75
    moved = {name: np.where(is_moved, rng.normal(x, 0.02, 500), stars[name]) for name, x in clump.items()}
    assert phrase in check_stars(stars | moved).failures[0]
