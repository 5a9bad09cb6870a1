"""Benchmark utilities: whole-process measurement, and an environment for each peer."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
RV_CASES_DIRECTORY = BENCHMARK_DIRECTORY.parent / "plugins/rv/astroinfer_rv/cases"
PEER_DIRECTORY = Path(os.environ.get("ASTROINFER_PEERS", BENCHMARK_DIRECTORY / ".peers"))
PEER_PYTHON = os.environ.get("ASTROINFER_PEER_PYTHON", sys.executable)  # some peers need an older one
ASTROINFER = (sys.executable, "-m", "astroinfer")
WHITE_NOISE = {"noise": "white", "trend": 0, "stability": False}  # the rv model that the peers fit
WHITE_NOISE_FLAGS = tuple(
    word for name, value in WHITE_NOISE.items() for word in ("--set", f"{name}={value}")
)


@dataclass(frozen=True)
class Measurement:
    cpu: float
    wall: float
    megabytes: float
    status: int
    output: str

    @property
    def json(self):
        """The JSON document that ends the output."""
        return json.loads(self.output[("\n" + self.output).rindex("\n{") :])

    def __str__(self):
        return f"{self.cpu:7.2f} s CPU {self.wall:7.2f} s wall {self.megabytes:5.0f} MB"


def measure_command(*command, cache=None):
    """Run `command` in an empty directory. The run is cold if `cache` is new, and warm if it is reused."""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    environment |= {"ASTROINFER_CACHE": str(cache)} if cache else {}
    with tempfile.TemporaryDirectory() as working_directory, tempfile.TemporaryFile("w+") as stdout:
        with tempfile.TemporaryFile("w+") as stderr:
            start = time.perf_counter()
            process = subprocess.Popen(
                list(map(str, command)), stdout=stdout, stderr=stderr, cwd=working_directory, env=environment
            )
            _, status, usage = os.wait4(process.pid, 0)
            wall, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
            if process.returncode not in (0, 3):
                stderr.seek(0)
                raise RuntimeError(f"{command} failed:\n{stderr.read()[-3000:]}")
        stdout.seek(0)
        megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        return Measurement(
            usage.ru_utime + usage.ru_stime, wall, megabytes, process.returncode, stdout.read()
        )


def get_peer_python(name, *requirements):
    """Return the interpreter of the peer's virtual environment, which is created on first use."""
    python, marker_path = PEER_DIRECTORY / name / "bin/python", PEER_DIRECTORY / name / "installed"
    if not marker_path.exists():
        subprocess.run([PEER_PYTHON, "-m", "venv", PEER_DIRECTORY / name], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        marker_path.touch()
    return python
