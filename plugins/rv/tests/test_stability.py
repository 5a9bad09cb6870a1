"""The constraint on crossing orbits, and the stability criteria."""

import numpy as np
import pytest

from astroinfer.errors import InputError
from astroinfer.sdk import Parameter, resolve
from astroinfer_rv.model.stability import assess_stability, compute_log_allowed_fraction

EARTH_MASSES_PER_SUN = 332946


def declare_orbits(*orbits):
    elements = (("period", "ecc"),) * len(orbits)
    pairs = enumerate(zip(elements, orbits, strict=True))
    return resolve(
        [Parameter(f"{n}[{i}]", prior) for i, pair in pairs for n, prior in zip(*pair, strict=True)], {}
    )


@pytest.mark.parametrize("planet_count", [2, 5])
def test_allowed_fraction_is_that_of_hard_rods(planet_count):
    """At one eccentricity each orbit covers a fixed length in log period."""
    length = 1.5 * np.log(1.3 / 0.7) / np.log(1e4)
    actual = compute_log_allowed_fraction(declare_orbits(*[("LogUniform(1, 1e4)", 0.3)] * planet_count))
    assert actual == pytest.approx(planet_count * np.log(1 - (planet_count - 1) * length), abs=0.03)


def test_priors_with_only_crossing_orbits_stop():
    with pytest.raises(InputError, match="stability=false"):
        compute_log_allowed_fraction(declare_orbits((10, 0.5), (12, "Uniform(0, 0.1)")))


def assess_pair(outer_axis, ecc, mass):
    draws = {"a[0]": 1, "a[1]": outer_axis, "ecc[0]": 0, "ecc[1]": ecc}
    draws |= {"msini[0]": mass[0] * EARTH_MASSES_PER_SUN, "msini[1]": mass[1] * EARTH_MASSES_PER_SUN}
    return assess_stability({name: np.array([float(x)]) for name, x in draws.items()}, 2, 1.0)[0]


@pytest.mark.parametrize(("factor", "expected"), [(0.95, 0), (1.05, 1)])
def test_hill_limit_of_circular_orbits_is_gladmans(factor, expected):
    assert assess_pair(1 + factor * 2.40 * np.cbrt(2e-6), 0, (1e-6, 1e-6))["hill"] == expected


@pytest.mark.parametrize(("ecc", "expected"), [(0.49, 1), (0.51, 0)])
def test_amd_limit_of_a_test_particle_is_where_it_reaches_the_planet(ecc, expected):
    assert assess_pair(2, ecc, (1e-3, 1e-9))["amd"] == expected
