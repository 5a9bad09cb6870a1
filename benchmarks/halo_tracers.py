"""The halo's fits to tracers of unequal luminosity and to halos with a stream, on independent mocks.

Usage: halo_tracers.py [calibration] [streams]; by default both.
"""

import sys
from functools import partial

import numpy as np
from halo_accuracy import print_coverage  # this also puts halo_reference on the path
from halo_reference import HIGH_LATITUDES, add_stream, simulate_tracer_mock

import astroinfer

fit_halo = partial(astroinfer.fit, "halo", fields=HIGH_LATITUDES, dust="none", progress=False)
STREAMS = {
    "thin": {"pole": (40, 10), "length": 100, "width": 1, "distances": (35, 45)},
    "near": {"pole": (200, -15), "length": 120, "width": 2, "distances": (7, 10)},
    "Sagittarius-like": {"pole": (274, -14), "length": 360, "width": 5, "distances": (20, 55)},
    "curved": {"pole": (120, 30), "length": 150, "width": 2, "distances": (25, 50), "latitude": 35},
    "satellite": {"pole": (300, 20), "length": 5, "width": 1.5, "distances": (50, 50)},
}


def measure_calibration(fit_count=100):
    """Fit 500 tracers with a spread of 1 mag under the default priors, and report the truths' ranks."""
    rng, ranks, masked_count = np.random.default_rng(0), [], 0
    for seed in range(fit_count):
        truth = {"slope": rng.uniform(2.5, 3.8), "q": rng.uniform(0.5, 1.1)}
        run = fit_halo(simulate_tracer_mock(rng, 500, *truth.values()), ess=200, seed=seed)
        ranks += [[np.mean(run.draws[name] < x) for name, x in truth.items()]] * run.converged
        masked_count += bool(run.options["substructure"])
    print(f"calibration: {len(ranks)} of {fit_count} fits converged; {masked_count} found substructure")
    print_coverage(truth, ranks)


def measure_streams():
    """Report how far a stream with 10% of the stars moves the slope, in standard deviations."""
    rng = np.random.default_rng(1)
    fit_candles = partial(fit_halo, absolute_magnitude=0.6, ess=400, seed=1)
    for star_count in (450, 4500):
        stars = simulate_tracer_mock(rng, star_count, 3.0, 0.7, spread=0)
        del stars["magnitude"]
        smooth = fit_candles(stars).draws["slope"].mean()
        for name, stream in STREAMS.items():
            catalogue = add_stream(rng, stars, 0.1, **stream)
            masked, unmasked = (fit_candles(catalogue, substructure=value) for value in ("auto", "none"))
            shifts = [
                (run.draws["slope"].mean() - smooth) / run.draws["slope"].std() for run in (masked, unmasked)
            ]
            print(
                f"{name}, {len(unmasked.data)} stars: {shifts[0]:+.2f}, or {shifts[1]:+.2f} unmasked; "
                f"{len(masked.options['substructure'])} masks leave {len(masked.data)} stars",
                flush=True,
            )


if __name__ == "__main__":
    for check in sys.argv[1:] or ("calibration", "streams"):
        {"calibration": measure_calibration, "streams": measure_streams}[check]()
