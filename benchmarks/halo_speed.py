"""The halo's fit to 1,000 effective draws, whole process, beside vectorised NumPy and emcee.

Usage: halo_speed.py [stripe82=FILE] [commands] [large] [million]; by default the last two.
`commands` times plan and check beside the fit, for tracers with a spread of 1 mag behind dust.
FILE is the table of
RR Lyrae stars of Sesar et al. (2010), with the columns id, ra, dec, rExt and d first.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import ASTROINFER, BENCHMARK_DIRECTORY, get_peer_python, measure_command

sys.path.append(str(BENCHMARK_DIRECTORY.parent / "plugins/halo/tests"))
from halo_reference import make_broken_power_law, simulate_mock, simulate_tracer_mock

STRIPE = """[options]
density = "broken"
r_sun = "8 kpc"
fields = [{ box = { frame = "icrs", lon = [-50, 59], lat = [-1.25, 1.25] }, distance = [5, 110] }]
[priors]
q = 1
"""
CONES = """[options]
density = "broken"
fields = [
    { cone = { frame = "galactic", lon = 0, lat = 90, radius = 50 }, distance = [5, 60] },
    { cone = { frame = "icrs", lon = 350, lat = -5, radius = 30 }, distance = [5, 40], completeness = 0.6 },
]
"""
API_SCRIPT = """import json, sys, astroinfer
run = astroinfer.fit("halo", sys.argv[1], config=sys.argv[2], seed=1, progress=False)
print(json.dumps(run.summary().to_dict()))"""


def compare_with_peer(survey, data, settings, directory):
    python = get_peer_python("halo", "emcee==3.1.6", "astropy", "scipy")
    peer_cost = measure_command(python, BENCHMARK_DIRECTORY / "peers/halo_emcee.py", survey, data)
    print(
        "  NumPy and emcee:", peer_cost, "ESS {ess:.0f}, {ms_a_call:.2f} ms a call".format(**peer_cost.json)
    )
    (directory / "settings.toml").write_text(settings)
    command = (*ASTROINFER, "fit", "halo", data, "-c", directory / "settings.toml", "--json")
    cache = directory / "cache"
    cold, *warm = (measure_command(*command, "--seed", seed, cache=cache) for seed in range(4))
    api = measure_command(sys.executable, "-c", API_SCRIPT, data, directory / "settings.toml", cache=cache)
    for label, cost in (
        ("cold", cold),
        ("warm", sorted(warm, key=lambda measurement: measurement.cpu)[1]),
        ("Python, warm", api),
    ):
        parameters = cost.json["parameters"]
        shift = max(
            abs(parameters[name]["median"] - x) / parameters[name]["sd"]
            for name, x in peer_cost.json["medians"].items()
        )
        print(f"  {label:>15}: {cost} {peer_cost.cpu / cost.cpu:5.1f}x, shift {shift:.2f} sd")


def write_catalogue(star_count, directory):
    stars = simulate_mock(
        np.random.default_rng(1), star_count, make_broken_power_law(2.5, 4.2, 25), 0.7, radius_range=(4, 110)
    )
    table = np.column_stack(list(stars.values()))
    np.savetxt(directory / "stars.csv", table, "%.6f", ",", header=",".join(stars), comments="")
    return directory / "stars.csv"


def benchmark_million_stars(directory):
    (directory / "settings.toml").write_text(CONES)
    command = (
        *ASTROINFER,
        "fit",
        "halo",
        write_catalogue(10**6, directory),
        "-c",
        directory / "settings.toml",
        "--json",
    )
    cost = measure_command(*command, "--seed", 1, cache=directory / "cache")
    descriptions = (
        f"{name} {row['median']:.4f} ± {row['sd']:.4f}" for name, row in cost.json["parameters"].items()
    )
    print(f"  cold: {cost}; status {cost.status}; {', '.join(descriptions)}")


def benchmark_commands(directory):
    stars = simulate_tracer_mock(np.random.default_rng(1), 5000, 3.0, 0.7, polar_extinction=0.06)
    data, run, candidates = (directory / name for name in ("stars.csv", "run.nc", "fields.csv"))
    np.savetxt(data, np.column_stack(list(stars.values())), "%.6f", ",", header=",".join(stars), comments="")
    candidates.write_text(
        "l,b,depth\n" + "".join(f"{lon},{lat},100\n" for lon in (0, 90, 180) for lat in (10, 40))
    )
    fields = "fields={all_sky = true, min_abs_b = 20, magnitude = [14, 20]}"
    for command in (
        ("fit", "halo", data, "--set", fields, "--seed", 1, "-o", run, "--force"),
        ("plan", run, "--candidates", candidates, "--about", "q", "--count", 3),
        ("check", run),
    ):
        for label in ("cold", "warm"):
            print(
                f"  {command[0]:>5}, {label}: "
                f"{measure_command(*ASTROINFER, *command, cache=directory / 'cache')}",
                flush=True,
            )


if __name__ == "__main__":
    for name, _, file in (argument.partition("=") for argument in sys.argv[1:] or ("large", "million")):
        print(name)
        with tempfile.TemporaryDirectory() as scratch_directory:
            if name == "stripe82":
                compare_with_peer(name, Path(file).resolve(), STRIPE, Path(scratch_directory))
            elif name == "large":
                compare_with_peer(
                    "cones", write_catalogue(10**5, Path(scratch_directory)), CONES, Path(scratch_directory)
                )
            else:
                {"million": benchmark_million_stars, "commands": benchmark_commands}[name](
                    Path(scratch_directory)
                )
