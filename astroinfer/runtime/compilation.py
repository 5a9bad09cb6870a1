"""Compiling JAX programs, with caches that persist between processes.

Two caches share one directory. JAX's holds machine code, keyed on the program itself. Ours holds the traced
program, so that a warm start neither traces nor imports NumPyro and BlackJAX. A stale trace would give a
wrong result, so it is keyed on the loaded source of every package involved, and used only for code marked
`portable`: code that depends on nothing but its arguments and its own package's source. A package whose files
have changed since the process started gets no stored traces.
"""

import dataclasses
import hashlib
import os
import re
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import cache, lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import numpy as np

from astroinfer.errors import InputError
from astroinfer.files import write_atomically
from astroinfer.runtime.jax_extensions import BACKEND_OPTION_PREFIX, LOWERING_PARAMETERS, LOWERING_RULES
from astroinfer.runtime.scope import CACHE_DIRECTORY, numerical_scope
from astroinfer.runtime.sources import get_loaded_modules, hash_loaded_package

MAX_TRACES = 500
IF_POSSIBLE = "if possible"
"""A value of `portable` for a user's code, whose trace is stored only if JAX can serialise it."""

_COMPILER_OPTIONS: dict[str, Any] = {
    # Splitting one small array over threads costs more than it saves; whole chains go to threads instead.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    # Handing float64 sums to the YNNPACK library makes them several times slower.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # A loop over small arrays becomes one routine, which compiles and runs faster.
    f"{BACKEND_OPTION_PREFIX}xla_cpu_small_while_loop_byte_threshold": "4000000",
}
_MODULE_SPECS: dict[str, Any] = {}


def compiled(
    function: Callable[..., Any], static: Hashable, *example: Any, portable: bool | str = False
) -> Callable[..., Any]:
    """Compile ``function(static, *arrays)`` for arrays with the shapes and dtypes of `example`.

    Parameters
    ----------
    function
        A function that JAX can trace.
    static
        The compile-time constants: frozen dataclasses, tuples, text, numbers and functions.
    example
        Arrays, or plain dicts and tuples of them.
    portable
        Whether the traced program may be reused by other processes; or `IF_POSSIBLE`.

    Returns
    -------
    callable
        A function of the arrays alone.
    """
    leaves, tree = jax.tree.flatten(example)
    shapes = tuple((np.shape(leaf), np.result_type(getattr(leaf, "dtype", leaf)).name) for leaf in leaves)
    return _compile(function, static, tree, shapes, portable)


def discard_reloaded_programs(packages: Iterable[str]) -> None:
    """Clear the programs in memory if a module of `packages` has been reloaded since the last call."""
    specs = {module.__name__: module.__spec__ for name in packages for module in get_loaded_modules(name)}
    if any(_MODULE_SPECS.get(name, spec) is not spec for name, spec in specs.items()):
        _compile.cache_clear()
        jax.clear_caches()
    _MODULE_SPECS.update(specs)


def tight_loop(count: Any, step: Callable[[Any, Any], Any], start: Any) -> Any:
    """Run `jax.lax.fori_loop` as one XLA routine, to avoid dispatching many small operations singly.

    Parameters
    ----------
    count
        The number of iterations, which may be traced.
    step
        The loop body, ``step(i, state) -> state``.
    start
        The initial state.

    Returns
    -------
    pytree
        The final state.
    """
    from jax.experimental.xla_metadata import xla_metadata_call

    def loop(count: Any, start: Any) -> Any:
        return jax.lax.fori_loop(0, count, step, start)

    return xla_metadata_call(loop, xla_cpu_small_call="true", inlineable="false")(count, start)


def bucket(size: int) -> int:
    """Return the padded length for `size` rows, so that data sets of similar size share one program.

    Parameters
    ----------
    size
        The number of rows.

    Returns
    -------
    int
        A power of two from 64 to 1,024; above that, at most 1.25 times `size`.
    """
    granularity = 1 << max(6, (size - 1).bit_length() - (0 if size <= 1024 else 3))
    return -(-size // granularity) * granularity


def pad(array: np.ndarray, length: int) -> np.ndarray:
    """Pad an array along its first axis by repeating its last row.

    Parameters
    ----------
    array
        Shape (rows, ...).
    length
        The padded length, at least ``rows``.

    Returns
    -------
    ndarray
        Shape (length, ...).
    """
    return np.concatenate([array, np.repeat(array[-1:], length - len(array), axis=0)])


@lru_cache(maxsize=256)
@numerical_scope()
def _compile(
    function: Callable[..., Any], static: Hashable, tree: Any, shapes: tuple, portable: bool | str
) -> Callable[..., Any]:
    program = jax.jit(partial(function, static))
    arguments = jax.tree.unflatten(tree, [jax.ShapeDtypeStruct(*shape) for shape in shapes])
    if portable:
        try:
            program = _load_trace(program, arguments, (function, static, str(tree), shapes))
        except (TypeError, ValueError, NotImplementedError) as error:
            # A user's code may have no key or no stored form. Tracing it again raises any other error.
            if portable != IF_POSSIBLE or isinstance(error, InputError):
                raise
    lowered = program.trace(*arguments).lower(_private_parameters=LOWERING_PARAMETERS)
    machine_code = lowered.compile(compiler_options=_COMPILER_OPTIONS)
    return _CompiledProgram(machine_code, (function, static, tree, shapes, portable))


def _load_trace(program: Any, arguments: tuple, identity: tuple) -> Any:
    """Return `program` as a call of its stored trace, which is made and stored if there is none."""
    packages = {"astroinfer"}
    description = _build_cache_key((*identity, _get_library_versions()), {}, packages)
    path = _get_trace_path(description, packages)
    trace = _read_trace(path) if path else None
    if not trace:
        exported = jax.export.export(program, _override_lowering_rules=LOWERING_RULES)(*arguments)
        trace = bytes(exported.serialize())
        is_reusable = not re.search(r"\w\[", str(exported.out_tree))  # not if keyed by a user's labels
        # Tracing may import more modules, so the files are checked again.
        if path and is_reusable and path == _get_trace_path(description, packages):
            _write_trace(path, trace)
    return jax.jit(jax.export.deserialize(bytearray(trace)).call)


class _CompiledProgram(partial):
    """A compiled executable, which is pickled as the arguments that recompile it."""

    compile_arguments: tuple

    def __new__(cls, machine_code: Callable[..., Any], compile_arguments: tuple) -> _CompiledProgram:
        program = super().__new__(cls, machine_code)
        program.compile_arguments = compile_arguments
        return program

    def __call__(self, /, *arguments: Any) -> Any:
        if jax.enable_x64.value:
            return self.func(*arguments)
        with numerical_scope():
            return self.func(*arguments)

    def __reduce__(self) -> tuple:
        return _compile, self.compile_arguments


def _get_trace_path(description: str, packages: Iterable[str]) -> Path | None:
    """Return the file of a program's trace; None if the loaded source of a package is unknown."""
    hashes = [hash_loaded_package(package) for package in sorted(packages)]
    if None in hashes:
        return None
    key = repr((description, hashes, f"x64={jax.enable_x64.value}"))
    return CACHE_DIRECTORY / "traced" / hashlib.sha256(key.encode()).hexdigest()


def _read_trace(path: Path) -> bytes | None:
    """Return a cached trace; None if it is missing or fails its checksum."""
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    return None


def _write_trace(path: Path, trace: bytes) -> None:
    """Cache a trace with its checksum, and evict the oldest beyond `MAX_TRACES`."""
    with suppress(OSError, InputError):  # a cache that cannot be written costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path, force=True) as temporary_path:
            temporary_path.write_bytes(hashlib.sha256(trace).digest() + trace)
        for evicted_path in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-MAX_TRACES]:
            evicted_path.unlink()


def _build_cache_key(value: Any, labels: dict[str, int], packages: set[str]) -> str:
    """Return text that changes whenever the program built from `value` could, given `packages`' source.

    A user's label, as in ``offset[HARPS]``, counts only by its order of appearance, so that another
    star's instruments reuse the trace. The package of each function and class is added to `packages`.
    """
    if isinstance(value, str) and (name := re.fullmatch(r"(\w+)\[(.*\D.*)\]", value)):
        return f"{name[1]}#{labels.setdefault(name[2], len(labels))}"
    if source_key := getattr(value, "source_key", ""):  # an object that is built from a user's file
        return source_key
    if isinstance(value, frozenset):
        return repr(sorted(value))
    if isinstance(value, tuple):
        return f"({','.join(_build_cache_key(item, labels, packages) for item in value)})"
    if isinstance(value, FunctionType | type) and "<" not in value.__qualname__:
        packages.add(value.__module__.partition(".")[0])
        return f"{value.__module__}.{value.__qualname__}"
    if dataclasses.is_dataclass(value):
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return _build_cache_key((type(value), *fields), labels, packages)
    if isinstance(value, str | int | float | None):
        return repr(value)
    raise TypeError(f"portable programs take module-level functions and frozen dataclasses, not {value!r}")


@cache
def _get_library_versions() -> tuple[str, ...]:
    return (jax.default_backend(), *map(version, ("jax", "jaxlib", "numpy", "numpyro", "blackjax", "scipy")))
