"""Run every speed benchmark in sequence. Usage: everything.py [DIRECTORY].

DIRECTORY adds the ones that need data which are not distributed with astroinfer: rv/ as for
rv_discovery_speed.py, extinction/orion_near.csv and halo/stripe82_rrlyrae.dat.gz.
"""

import subprocess
import sys
from pathlib import Path

from harness import BENCHMARK_DIRECTORY

BUNDLED_DATA_COMMANDS = (
    "rv_speed.py",
    "rv_discovery_speed.py 51peg",
    "rv_discovery_speed.py hd164922",
    "rv_discovery_speed.py sho",
    "hierarchy.py 1e4",
    "hierarchy.py 1e5",
    "hierarchy.py 1e6 --no-peer",
    "evidence.py speed",
    "plan_speed.py",
    "plan_year.py",
    "isochrone_speed.py star catalogue brutus cluster asteca stream",
    "extinction_speed.py map=200 stars=100000",
    "halo_speed.py",
    "batch.py workers",
    "batch.py binaries",
    "batch.py items hd164922 ruprecht147 shrinkage two-cones",
    "batch.py catalogue 1000000 250",
    "sweep.py",
)
EXTERNAL_DATA_COMMANDS = (
    "rv_discovery_speed.py eprv3 {}/rv",
    "rv_discovery_speed.py sparse {}/rv",
    "extinction_speed.py cloud {}/extinction/orion_near.csv",
    "halo_speed.py stripe82={}/halo/stripe82_rrlyrae.dat.gz",
)

if __name__ == "__main__":
    data_directories, failed_commands = [Path(argument).resolve() for argument in sys.argv[1:2]], []
    for command in BUNDLED_DATA_COMMANDS + EXTERNAL_DATA_COMMANDS * len(data_directories):
        print(f"\n## {command.format(*data_directories)}", flush=True)
        script, *arguments = (token.format(*data_directories) for token in command.split())
        if subprocess.run([sys.executable, BENCHMARK_DIRECTORY / script, *arguments]).returncode:
            failed_commands.append(command)
    sys.exit(f"Failed: {'; '.join(failed_commands)}" if failed_commands else 0)
