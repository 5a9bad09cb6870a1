"""Settings and fixtures for the tests of the core and of every plugin."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("ASTROINFER_CACHE", str(Path(__file__).parent / ".pytest_cache" / "programs"))

from astroinfer.runtime.scope import numerical_scope  # reads ASTROINFER_CACHE


@dataclass
class CommandResult:
    """The exit status, standard output and standard error of a command."""

    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(scope="session", autouse=True)
def float64_scope():
    """Tests call internals directly, which expect the scope that the public functions enter."""
    with numerical_scope():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Test modules may create arrays when they are imported."""
    with numerical_scope():
        return (yield)


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Run the command line in an empty directory, in this process so that compiled programs are shared."""
    from astroinfer.cli import main

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["astroinfer", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code or 0, *capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    return run_command
