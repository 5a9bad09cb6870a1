"""Atomic file output that never replaces an input, and replaces other files only on request."""

import hashlib
import inspect
import os
import uuid
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from itertools import count
from pathlib import Path
from typing import Any

from astroinfer.errors import InputError

PathLike = str | os.PathLike[str]

_OUTPUT_PARAMETERS = frozenset({"output", "draws", "objects", "map", "folder"})
_INPUT_FILES: ContextVar[dict[tuple[int, int], str] | None] = ContextVar("input_files", default=None)


@contextmanager
def track_inputs() -> Generator[None]:
    """Refuse, inside this context, every output that is a registered input. Nested contexts share inputs."""
    input_files = _INPUT_FILES.get()
    token = _INPUT_FILES.set({} if input_files is None else input_files)
    try:
        yield
    finally:
        _INPUT_FILES.reset(token)


def protect_inputs[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public function, so that no file named by a non-output argument can be replaced."""
    signature = inspect.signature(function)

    @wraps(function)
    def call_protected(*args: P.args, **kwargs: P.kwargs) -> T:
        with track_inputs():
            for name, value in (signature.bind_partial(*args).arguments | kwargs).items():
                if name not in _OUTPUT_PARAMETERS:
                    register_inputs(value)
            return function(*args, **kwargs)

    return call_protected


def register_inputs(value: Any) -> None:
    """Record the files that `value` names, by device and inode, which links to a file share."""
    if (input_files := _INPUT_FILES.get()) is not None:
        for path in find_named_files(value):
            if identity := _get_file_identity(path):
                input_files.setdefault(identity, str(path))


def find_named_files(value: Any, depth: int = 6) -> Iterator[Path]:
    """Yield the existing files that `value` names: as a path, by a ``path`` attribute, or in a container."""
    if isinstance(value, str | os.PathLike):
        with suppress(ValueError):
            if os.path.isfile(path := os.path.expanduser(value)):
                yield Path(path)
    elif depth and isinstance(value, Mapping):
        for item in value.values():
            if not (isinstance(item, list | tuple) and len(item) > 10_000):  # a column of data
                yield from find_named_files(item, depth - 1)
    elif depth and isinstance(value, list | tuple):
        for item in value:
            yield from find_named_files(item, depth - 1)
    elif isinstance(path := getattr(value, "path", None), Path):
        yield from find_named_files(path)


def hash_file(path: PathLike) -> str:
    """Return the SHA-256 hash of a file's content; empty if it cannot be read."""
    with suppress(OSError), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


def check_output(path: PathLike, force: bool = False) -> Path:
    """Validate an output path. Call it before the computation starts.

    Parameters
    ----------
    path
        The file to be written.
    force
        Whether an existing output may be replaced.

    Returns
    -------
    Path
        `path`, with ``~`` expanded.
    """
    path = Path(os.path.expanduser(path))
    if "\0" in str(path) or len(os.fsencode(path.name)) > 240:  # leaves room for suffixes such as .work
        raise InputError(f"{str(path)!r} is too long for a file name, or holds a null. Choose another name.")
    if path.is_dir():
        raise InputError(f"{path} is a directory. Give the name of a file.")
    if (identity := _get_file_identity(path)) and (input_name := (_INPUT_FILES.get() or {}).get(identity)):
        raise InputError(
            f"The output {path} already exists as the input {input_name}. An input is never replaced, even "
            "with --force. Choose another name."
        )
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a device, pipe or socket. Give the name of a regular file.")
    if os.path.lexists(path) and not force:
        raise InputError(f"{path} already exists. Choose another name, or add --force to replace it.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: there is no directory {path.parent}. Create it first.")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: the directory is read-only. Choose another.")
    return path


def find_unused_path(path: PathLike) -> Path:
    """Return `path` if it does not exist, or else the first unused one of ``NAME-2``, ``NAME-3``, ..."""
    path = Path(path)
    names = (path if n == 1 else path.with_stem(f"{path.stem}-{n}") for n in count(1))
    return next(name for name in names if not os.path.lexists(name))


@contextmanager
def write_atomically(path: PathLike, force: bool = False) -> Generator[Path]:
    """Yield a temporary path, and rename it to `path` on success. `force` allows replacing a file."""
    path = check_output(path, force)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        # A link fails if the name exists, so two processes cannot both take it.
        if force or not _create_link(temporary_path, path):
            temporary_path.replace(check_output(path, force))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _create_link(source: Path, target: Path) -> bool:
    """Create a hard link; False if `target` exists or the file system has no links."""
    try:
        os.link(source, target)
    except OSError:
        return False
    return True


def _get_file_identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError, ValueError:
        return None
    return status.st_dev, status.st_ino


def make_directory(path: PathLike) -> Path:
    """Create the directory `path` and its parents if necessary, and return it."""
    path = Path(os.path.expanduser(path))
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the directory {path}: {error.strerror}. Choose another.") from None
    return path
