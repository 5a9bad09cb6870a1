"""Every command for every model, on simulated data of two sizes, as whole processes.

Usage: sweep.py [MODEL...] [small] [large] [--seed N]; by default all. Prints rows of a Markdown table, in
seconds of CPU. Each model starts from an empty compile cache, and the large size inherits the small one's.
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness import ASTROINFER, measure_command

API_SCRIPT = (
    "import astroinfer, sys; astroinfer.fit(sys.argv[1], sys.argv[2], config=sys.argv[3], progress=False)"
)
COMMANDS = ("simulate", "fit cold", "fit warm", "Python", "summary", "compare", "check", "plan", "report")
CONE_OPTION = (
    'fields = [{ cone = { frame = "galactic", lon = 40, lat = 60, radius = 25 }, distance = [4, 70] }]'
)


@dataclass(frozen=True)
class Job:
    """One model's inputs. `alternative_flags` define the second fit, which `compare` uses."""

    row_count: int
    true_priors: str = ""
    alternative_flags: str = ""
    plan_flags: str = ""
    options: str = ""
    simulation_flags: str = ""


JOBS = {
    "gaussian": Job(300, "mu=3 sigma=2", "--prior sigma=1"),
    "groups": Job(300, "mu=3", "--prior mu=0"),
    "coin": Job(300, "p=0.3", "--prior p=Beta(20,20)"),
    "polynomial": Job(60, "", "--set degree=2", "--start -2 --end 2 --step 0.01"),
    "mixture": Job(150),
    "rv": Job(
        60,
        "period=37.3 k=9 ecc=0.3 jitter=1.5 offset=0",
        "--set planets=0",
        "--start 1000 --end 1500 --step 1",
        simulation_flags="--set planets=1 --set noise=white --set trend=0",
    ),
    "isochrone": Job(
        200, "mass=LogUniform(0.6,3) distance=LogUniform(100,3000)", "--prior feh=0", "--about age"
    ),
    "cluster": Job(150, "log_age=8.9 feh=-0.1 distance=600 ebv=0.15", "--prior feh=0.3", "--about log_age"),
    "extinction": Job(
        300,
        "alpha=0.6 e_max=0.5 sigma_e=0.03",
        "--set profile=saturating",
        "--start 100 --end 2000 --step 50",
        simulation_flags="--set profile=saturating --error 0.05",
    ),
    "halo": Job(
        1000, "slope=2.8 q=0.8", "--set density=broken", "--start 0 --end 350 --step 10", CONE_OPTION
    ),
}


def measure_model(model, row_count, directory, seed):
    job, cells, peak_megabytes = JOBS[model], {}, 0
    data, settings, run, alternative_run = (
        directory / f"{row_count}{suffix}" for suffix in (".ecsv", ".toml", ".nc", "-alternative.nc")
    )
    settings.write_text(f"[options]\n{job.options}\n")

    def record_command(label, *command):
        nonlocal peak_megabytes
        try:
            measurement = measure_command(*command, cache=directory / "cache")
        except RuntimeError as error:
            print(f"{model}, {label}: {str(error)[-400:].strip()}", file=sys.stderr)
            cells[label] = "crashed" if "Traceback" in str(error) else "refused"
        else:
            cells[label], peak_megabytes = (
                f"{measurement.cpu:.1f}" + " (unconverged)" * (measurement.status == 3),
                max(peak_megabytes, measurement.megabytes),
            )

    simulation_flags = [
        token for assignment in job.true_priors.split() for token in ("--prior", assignment)
    ] + job.simulation_flags.split()
    common_flags = ("-c", settings, "--seed", seed, "--force", "-o")
    record_command(
        "simulate", *ASTROINFER, "simulate", model, "-n", row_count, *simulation_flags, *common_flags, data
    )
    for label in ("fit cold", "fit warm"):
        record_command(label, *ASTROINFER, "fit", model, data, *common_flags, run)
    record_command("Python", sys.executable, "-c", API_SCRIPT, model, data, settings)
    record_command("summary", *ASTROINFER, "summary", run, "--draws", "draws.csv")
    if job.alternative_flags:
        record_command(
            "alternative",
            *ASTROINFER,
            "fit",
            model,
            data,
            *job.alternative_flags.split(),
            *common_flags,
            alternative_run,
        )
        record_command("compare", *ASTROINFER, "compare", run, alternative_run)
    record_command("check", *ASTROINFER, "check", run)
    record_command("plan", *ASTROINFER, "plan", run, *job.plan_flags.split())
    record_command(
        "report",
        *ASTROINFER,
        "report",
        run,
        *job.plan_flags.split(),
        "-o",
        directory / "report.html",
        "--force",
    )
    row = (
        f"`{model}`",
        f"{row_count:,}",
        *(cells.get(name, "") for name in COMMANDS),
        f"{peak_megabytes:.0f}",
    )
    print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    arguments = sys.argv[1:]
    seed = arguments[arguments.index("--seed") + 1] if "--seed" in arguments else 1
    scales = [n for size, n in (("small", 1), ("large", 10)) if size in arguments] or (1, 10)
    print(f"| Model | Rows | {' | '.join(COMMANDS)} | Peak MB |\n{'|---' * (len(COMMANDS) + 3)}|")
    for model in [argument for argument in arguments if argument in JOBS] or JOBS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            for scale in scales:
                measure_model(model, scale * JOBS[model].row_count, Path(temporary_directory), seed)
