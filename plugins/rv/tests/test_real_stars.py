"""Fits of published data against RadVel and known orbits."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

import astroinfer
from astroinfer_rv.plugin import CASE_DIRECTORY

fit_white_noise = partial(astroinfer.fit, "rv", noise="white", trend=0, stability=False)

# RadVel 1.6.9 under the cases' priors: the 16th, 50th and 84th percentiles.
RADVEL = {
    "hd164922": {
        "period[0]": (75.689, 75.730, 75.777),
        "k[0]": (1.94, 2.19, 2.49),
        "ecc[0]": (0.16, 0.28, 0.46),
        "t_conj[0]": (2456276.5, 2456279.1, 2456282.2),
        "period[1]": (1194.4, 1198.6, 1202.9),
        "k[1]": (6.97, 7.22, 7.47),
        "ecc[1]": (0.055, 0.091, 0.128),
        "t_conj[1]": (2456755.4, 2456770.8, 2456785.8),
    },
    "k2-24": {"k[0]": (3.45, 4.47, 5.43), "k[1]": (2.32, 3.54, 4.64)},
}


def list_mismatches(run, reference):
    mismatches = []
    for name, (low, median, high) in reference.items():
        row = run.summary().parameters[name]
        is_shifted = abs(row["median"] - median) > 0.25 * (high - low) / 2
        if is_shifted or abs((row["q84"] - row["q16"]) / (high - low) - 1) > 0.2:
            mismatches.append(name)
    return mismatches


@pytest.mark.parametrize("case", RADVEL)
@pytest.mark.parametrize("sampler", ["nuts", pytest.param("emcee", marks=pytest.mark.slow)])
def test_posteriors_match_radvel(case, sampler):
    run = astroinfer.case.run(case, sampler=sampler, seed=1)
    assert run.converged
    assert list_mismatches(run, RADVEL[case]) == []


def test_comparison_rejects_wrong_ephemeris():
    run = astroinfer.case.run("k2-24", priors={"t_conj[0]": 2076}, seed=1, ess=200)
    assert "k[0]" in list_mismatches(run, RADVEL["k2-24"])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("files", "best_fit"), [("51Peg.rv", (4.230732, 56.0, 0.013)), ("HD106252_*.txt", (1533.6, 139.2, 0.483))]
)
def test_orbit_is_recovered_without_initial_values(files, best_fit, seed):
    run = fit_white_noise(sorted(CASE_DIRECTORY.glob(files)), planets=1, seed=seed)
    assert run.converged
    for name, value in zip(("period[0]", "k[0]", "ecc[0]"), best_fit, strict=True):
        row = run.summary().parameters[name]
        assert row["q2.5"] < value < row["q97.5"]


def test_binary_with_velocities_in_km_per_second():
    path = Path(__file__).parents[3] / "data/rv/Kepler16.rdb"
    with pytest.raises(astroinfer.InputError, match="--unit"):
        fit_white_noise(path, planets=1)
    run = fit_white_noise(path, planets=1, units={"rv": "km/s"}, stellar_mass="0.654+-0.017", seed=1)
    medians = [np.median(run.draws[name]) for name in ("period[0]", "k[0]", "ecc[0]")]
    assert medians == pytest.approx([41.07773, 13675, 0.160], rel=2e-3)
    # The star's error dominates: d ln m / d ln M = 2 (1 - x) / (3 - 2x), x = m / (M + m).
    mass = run.draws["msini[0]"] / 332946
    mass_fraction = mass.mean() / (0.654 + mass.mean())
    assert mass.std() / mass.mean() == pytest.approx(
        0.017 / 0.654 * 2 * (1 - mass_fraction) / (3 - 2 * mass_fraction), rel=0.1
    )
