"""Identifying the code that a process has loaded, for the keys of cached traces and of resumable work."""

import hashlib
import os
import sys
import time
from functools import lru_cache
from pathlib import Path
from types import ModuleType

_STARTUP_SECONDS = 0.015  # exceeds the start time's resolution, and is less than an interpreter's start-up


def _get_process_start_time() -> float:
    if sys.platform != "linux":
        import psutil

        return psutil.Process().create_time()
    # psutil rounds the boot time to a second, which would mark a file written just before as changed.
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    except OSError:
        return 0.0
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


_START_TIME = _get_process_start_time() + _STARTUP_SECONDS


def get_loaded_modules(package: str) -> list[ModuleType]:
    """Return the imported modules of a top-level `package`, in the order that their imports finished."""
    modules = sys.modules.copy()
    return [module for name, module in modules.items() if name.partition(".")[0] == package and module]


def list_package_files(package: str, include_data: bool = False) -> list[Path]:
    """Return the Python files of an imported top-level `package`, and with `include_data` all its files."""
    module = sys.modules.get(package)
    if not hasattr(module, "__path__"):
        return [Path(file)] if (file := getattr(module, "__file__", None)) else []
    files = []
    for root in module.__path__:
        for directory, subdirectories, names in os.walk(root):
            subdirectories[:] = [name for name in subdirectories if name != "__pycache__" and name[0] != "."]
            files += [Path(directory, name) for name in names if include_data or name.endswith(".py")]
    return sorted(files)


def hash_loaded_package(package: str, include_data: bool = False) -> str | None:
    """Hash the files of an imported package, if they are certain to be the code that is loaded.

    Parameters
    ----------
    package
        A top-level package or module.
    include_data
        Whether files other than Python source count.

    Returns
    -------
    str or None
        None if the package has no files, or if one was changed or removed after the process started.
    """
    files = list_package_files(package, include_data)
    loaded_files = filter(None, (vars(module).get("__file__") for module in get_loaded_modules(package)))
    try:
        statuses = (os.stat(file) for file in {*map(str, files), *loaded_files})
        if not files or any(max(status.st_mtime, status.st_ctime) > _START_TIME for status in statuses):
            return None
        return _hash_files(tuple(files))
    except OSError:
        return None


@lru_cache(maxsize=32)
def _hash_files(files: tuple[Path, ...]) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(os.fsencode(file.name) + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()
