"""What astroinfer needs of JAX's internals. None of it changes a program that astroinfer did not lower.

JAX has no public interface for these, which is one reason why its version is capped. Importing this module
installs two wrappers, which pass every other call through unchanged.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
from jax._src import compiler
from jax._src.interpreters import mlir
from jax.extend.mlir.dialects import chlo

from astroinfer.runtime.scope import is_scope_active

BACKEND_OPTION_PREFIX = "astroinfer_backend:"
"""Marks a compiler option as an entry of XLA's map ``xla_backend_extra_options``."""

# JAX's own ln Γ and ψ are exact to the last bit, and take several times as long to compile as all the rest
# of a sampler. XLA's are good to ten digits or more.
LOWERING_RULES = (
    (jax.lax.lgamma_p, lambda _, x: [chlo.lgamma(x)]),
    (jax.lax.digamma_p, lambda _, x: [chlo.digamma(x)]),
)
LOWERING_PARAMETERS = mlir.LoweringParameters(override_lowering_rules=LOWERING_RULES)  # ty: ignore[invalid-argument-type]


def _wrap_get_compile_options(original: Callable[..., Any]) -> Callable[..., Any]:
    """Accept options with `BACKEND_OPTION_PREFIX`, which XLA otherwise takes only from ``XLA_FLAGS``."""

    @wraps(original)
    def get_compile_options(*args: Any, **kwargs: Any) -> Any:
        overrides = kwargs.get("env_options_overrides") or {}
        names = [name for name in overrides if name.startswith(BACKEND_OPTION_PREFIX)]
        if not names:
            return original(*args, **kwargs)
        kwargs["env_options_overrides"] = {name: overrides[name] for name in overrides if name not in names}
        options = original(*args, **kwargs)
        message = options.SerializeAsString()
        for name in names:  # parsing concatenated protocol buffers merges them
            message += _encode_backend_option(name.removeprefix(BACKEND_OPTION_PREFIX), overrides[name])
        return type(options).ParseFromString(message)

    return get_compile_options


def _encode_backend_option(name: str, value: str) -> bytes:
    """Encode a ``CompileOptionsProto`` that holds one entry, of under 100 bytes, of the map."""

    def encode_field(tag: bytes, payload: bytes) -> bytes:
        return tag + bytes([len(payload)]) + payload

    message = encode_field(b"\x0a", name.encode()) + encode_field(b"\x12", value.encode())
    # Fields 500, 3 and 3: xla_backend_extra_options, in debug_options, in executable_build_options.
    for tag in (b"\xa2\x1f", b"\x1a", b"\x1a"):
        message = encode_field(tag, message)
    return message


def _wrap_add_host_callback(original: Callable[..., None]) -> Callable[..., None]:
    """Run our programs' callbacks in float64. XLA calls them on its own threads, which are in no scope."""

    @wraps(original)
    def add_host_callback(context: Any, callback: Any) -> None:
        def call_in_float64(*args: Any) -> Any:
            with jax.enable_x64(True):
                return callback(*args)

        original(context, call_in_float64 if is_scope_active() and callable(callback) else callback)

    return add_host_callback


compiler.get_compile_options = _wrap_get_compile_options(compiler.get_compile_options)  # ty: ignore[invalid-assignment]
mlir.ModuleContext.add_host_callback = _wrap_add_host_callback(mlir.ModuleContext.add_host_callback)  # ty: ignore[invalid-assignment]
