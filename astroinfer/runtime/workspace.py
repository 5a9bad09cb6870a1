"""A directory of a job's completed records, from which a repeated command resumes."""

import hashlib
import json
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from astroinfer.errors import InputError
from astroinfer.files import make_directory, write_atomically

_MANIFEST = "job.json"


class Workspace:
    """Stores records atomically. A record is arrays and scalars in nested tuples and dicts.

    Parameters
    ----------
    job
        What the records depend on, by names for error messages. A directory of another job is rejected.
    force
        Whether to delete earlier work.
    directory
        The workspace's directory.
    """

    def __init__(self, directory: Path, job: Mapping[str, Any], force: bool = False) -> None:
        self.directory, self.job = directory, {name: hash_record(value) for name, value in job.items()}
        if force:
            self.remove()
        self.manifest = self.read_manifest(directory)
        for name in (
            name for name in self.job if self.manifest and self.manifest.get(name) != self.job[name]
        ):
            raise InputError(
                f"{directory} holds earlier work on this output, but its {name} differed. Restore that, "
                "choose another output, or add --force to start afresh."
            )

    @staticmethod
    def read_manifest(directory: Path) -> dict[str, Any]:
        """Return the manifest of the job in `directory`; empty if there is none."""
        try:
            return dict(json.loads((directory / _MANIFEST).read_text(encoding="utf-8")))
        except FileNotFoundError:
            return {}
        except OSError, ValueError, TypeError:
            return {"damaged": True}

    def initialise(self, **metadata: Any) -> None:
        """Create the directory and manifest if they are missing. `metadata` is text or numbers to store."""
        if not self.manifest:
            self.manifest = self.job | metadata
            with write_atomically(make_directory(self.directory) / _MANIFEST, force=True) as temporary_path:
                temporary_path.write_text(json.dumps(self.manifest), encoding="utf-8")

    def write_record(self, name: str, record: Any) -> None:
        """Store `record` under `name`."""
        arrays: list[np.ndarray] = []
        structure = json.dumps(_encode_record(record, arrays))
        with (
            write_atomically(self._get_record_path(name), force=True) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            np.savez(file, *arrays, shape=np.frombuffer(structure.encode(), np.uint8))

    def read_record(self, name: str) -> Any:
        """Return the record stored under `name`; None if it is missing or damaged."""
        try:
            with np.load(self._get_record_path(name), allow_pickle=False) as file:
                return _decode_record(json.loads(file["shape"].tobytes()), file)
        except OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile:
            return None

    def remove(self) -> None:
        """Delete the directory, if it has a manifest."""
        if (self.directory / _MANIFEST).exists():  # otherwise the directory is not a workspace
            shutil.rmtree(self.directory, ignore_errors=True)

    def _get_record_path(self, name: str) -> Path:
        # Two processes may start different jobs in one directory at once, so the job is part of the name.
        return self.directory / f"{hash_record((self.job, name))}.npz"


def hash_record(value: Any) -> str:
    """Return a hash of `value`, which has the form of a record."""
    arrays: list[np.ndarray] = []
    digest = hashlib.sha256(json.dumps(_encode_record(value, arrays), sort_keys=True).encode())
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()[:32]


def _encode_record(record: Any, arrays: list[np.ndarray]) -> list[Any]:
    """Return the structure of `record` as JSON values, and append its arrays to `arrays`."""
    if isinstance(record, Mapping):
        return ["dict", [[str(name), _encode_record(value, arrays)] for name, value in record.items()]]
    if isinstance(record, tuple | list):
        return ["tuple", [_encode_record(value, arrays) for value in record]]
    if hasattr(record, "dtype"):
        arrays.append(np.asarray(record))
        return ["array", f"arr_{len(arrays) - 1}"]
    return ["plain", record if isinstance(record, str | int | float | None) else repr(record)]


def _decode_record(structure: list[Any], arrays: Mapping[str, np.ndarray]) -> Any:
    """Invert `_encode_record`."""
    kind, content = structure
    if kind == "dict":
        return {name: _decode_record(value, arrays) for name, value in content}
    if kind == "tuple":
        return tuple(_decode_record(value, arrays) for value in content)
    return arrays[content] if kind == "array" else content
