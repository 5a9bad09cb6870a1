"""A hash of Python functions and the values that they use, for a model that has no file."""

import hashlib
import sysconfig
from collections.abc import Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_MAX_DEPTH = 12
_LIBRARY_DIRECTORIES = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib", "platlib"))


def hash_definitions(definitions: Mapping[str, Any]) -> str:
    """Return the SHA-256 hash of `definitions`: bytecode, defaults, closures and the globals in use.

    File names and line numbers do not count, so running a notebook's cell again keeps the hash.
    """
    digest = hashlib.sha256()
    for token in _iterate_tokens(dict(sorted(definitions.items())), set(), 0):
        digest.update(hashlib.sha256(token if isinstance(token, bytes) else token.encode()).digest())
    return digest.hexdigest()


def calls_numpyro_sample(function: Any) -> bool:
    """Return whether `function`, or a function of the user's that it names, appears to declare a site."""
    tokens = {token for token in _iterate_tokens(function, set(), 0) if isinstance(token, str)}
    return "numpyro.primitives.sample" in tokens or {"module numpyro", "name sample"} <= tokens


def _iterate_tokens(value: Any, visited: set[int], depth: int) -> Iterator[str | bytes]:
    def descend(*children: Any) -> Iterator[str | bytes]:
        for child in children:
            yield from _iterate_tokens(child, visited, depth + 1)

    if isinstance(value, str | bytes | int | float | complex | range | None):
        yield repr(value)
    elif isinstance(value, ModuleType):
        yield f"module {value.__name__}"
    elif isinstance(value, type) or depth > _MAX_DEPTH:
        yield getattr(value, "__qualname__", "")
    elif isinstance(value, CodeType):
        yield value.co_code
        yield from (f"name {name}" for name in (*value.co_names, *value.co_varnames))
        yield from descend(*value.co_consts)
    elif isinstance(value, Mapping):
        yield from descend(*(item for pair in value.items() for item in pair))
    elif isinstance(value, list | tuple):
        yield from descend(len(value), *value)
    elif isinstance(value, set | frozenset):
        yield repr(sorted(item for item in map(repr, value) if " at 0x" not in item))
    elif hasattr(type(value), "__array__"):
        array = np.asarray(value)
        yield f"{array.dtype} {array.shape}"
        yield from descend(array.tolist()) if array.dtype.hasobject else [array.tobytes()]
    elif id(value) not in visited:
        visited.add(id(value))
        if isinstance(value, FunctionType) and not value.__code__.co_filename.startswith(
            _LIBRARY_DIRECTORIES
        ):
            used_globals = {name: value.__globals__.get(name) for name in _list_names(value.__code__)}
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            yield from descend(
                value.__code__, value.__defaults__, value.__kwdefaults__, closure, used_globals
            )
        elif isinstance(value, partial):
            yield from descend(value.func, value.args, value.keywords)
        elif isinstance(value, MethodType):
            yield from descend(value.__func__, value.__self__)
        elif hasattr(value, "__wrapped__"):
            yield from descend(value.__wrapped__)
        elif callable(value) and hasattr(value, "__name__"):
            yield f"{getattr(value, '__module__', '')}.{value.__name__}"
        else:  # private attributes are often caches
            attributes = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
            yield from descend(type(value), attributes, getattr(type(value), "__call__", None))  # noqa: B004


def _list_names(code: CodeType) -> list[str]:
    nested = (name for item in code.co_consts if isinstance(item, CodeType) for name in _list_names(item))
    return [*code.co_names, *nested]
