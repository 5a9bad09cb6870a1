"""Interrupted fits, full disks, damaged files and limits."""

import resource
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest

import astroinfer
from astroinfer.errors import InputError
from astroinfer.inference.mcmc import nuts
from astroinfer.runtime import checkpoints

DATA = {"heads": np.arange(30) < 9}


def test_interrupted_fit_resumes_to_identical_draws(tmp_path, monkeypatch):
    calls, limit, output = [], 12, tmp_path / "run.nc"

    def run_interruptible_step(program, *inputs):
        def count_calls(*inputs):
            if len(calls) >= limit:
                raise KeyboardInterrupt
            calls.append(1)
            return program(*inputs)

        return checkpoints.run_checkpointed_step(count_calls, *inputs)

    monkeypatch.setattr(checkpoints, "INTERVAL_SECONDS", 0.0)
    monkeypatch.setattr(nuts, "run_checkpointed_step", run_interruptible_step)
    with pytest.raises(KeyboardInterrupt):
        astroinfer.fit("coin", DATA, output=output)
    assert not output.exists()
    with pytest.raises(InputError, match="data differed"):
        astroinfer.fit("coin", {"heads": np.arange(30) < 8}, output=output)

    limit = np.inf
    resumed = astroinfer.fit("coin", DATA, output=output)
    total, calls = len(calls), []
    assert np.array_equal(astroinfer.fit("coin", DATA, seed=resumed.seed).draws["p"], resumed.draws["p"])
    assert len(calls) == total and list(tmp_path.iterdir()) == [output]


def test_full_disk_preserves_earlier_run(tmp_path):
    original_bytes = astroinfer.fit("coin", DATA, seed=1, output=tmp_path / "run.nc").path.read_bytes()
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, original_limits[1]))
    try:
        with pytest.raises(InputError, match="Cannot write"):
            astroinfer.fit("coin", DATA, seed=2, output=tmp_path / "run.nc", force=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [original_bytes]


def test_runs_that_are_damaged_newer_or_without_their_plugin(command):
    path = astroinfer.fit("coin", DATA, seed=1, output="run.nc").path
    Path("cut.nc").write_bytes(path.read_bytes()[:5000])
    assert "damaged" in command("summary", "cut.nc").err
    with h5py.File(path, "r+") as file:
        file.attrs["astroinfer_run"] = file.attrs["astroinfer_run"].replace('"coin"', '"quasar"')
    assert command("summary", path).status == 0
    assert "quasar" in command("check", path).err
    with h5py.File(path, "r+") as file:
        file.attrs["astroinfer_format"] = 99
    assert "newer astroinfer" in command("summary", path).err


def test_limit_error_reports_required_memory():
    with pytest.raises(InputError, match=r"300\.0 GB"):
        astroinfer.fit("coin", DATA, ess=10**8)
