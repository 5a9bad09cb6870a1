"""The JAX settings that astroinfer computes under, scoped to its own calls.

JAX keeps its settings by thread, so every thread and process that runs a model enters `numerical_scope`.
Importing this module does not import JAX.
"""

import os
import threading
import warnings
from collections.abc import Generator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

CACHE_DIRECTORY = Path(os.environ.get("ASTROINFER_CACHE") or user_cache_path("astroinfer"))
MAX_CACHE_BYTES = 500_000_000


class _ProcessState:
    """The changes that JAX and Python allow only process-wide. They are undone when the last scope exits."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.scope_count = 0
        self.owns_process = False
        self.uses_own_cache = False
        self.warning_filter: Any = None

    def acquire(self) -> None:
        import jax

        with self.lock:
            self.scope_count += 1
            if self.scope_count > 1:
                return
            if self.owns_process:  # read once, when JAX creates its CPU client
                jax.config.update("jax_cpu_enable_async_dispatch", False)
            self.uses_own_cache = not jax.config.values["jax_compilation_cache_dir"]
            # A damaged or read-only cache costs only time.
            warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
            self.warning_filter = warnings.filters[0]

    def release(self) -> None:
        from jax.experimental.compilation_cache import compilation_cache

        with self.lock:
            self.scope_count -= 1
            if self.scope_count:
                return
            with suppress(ValueError):
                warnings.filters.remove(self.warning_filter)  # ty: ignore[missing-attribute]
            if self.uses_own_cache:  # JAX would otherwise keep writing the host's programs to our directory
                compilation_cache.reset_cache()


_PROCESS = _ProcessState()
_THREAD = threading.local()


def claim_process() -> None:
    """Allow settings that last for the whole process. For the command line and its local workers."""
    _PROCESS.owns_process = True


def is_scope_active() -> bool:
    """Return whether the calling thread is inside `numerical_scope`."""
    return getattr(_THREAD, "depth", 0) > 0


@contextmanager
def numerical_scope() -> Generator[None]:
    """Compute in float64, with JAX's default promotion and random-number rules and the compile cache.

    A context manager, or with parentheses a decorator. It is reentrant, and applies to the calling thread.
    """
    import jax
    from jax._src import config  # the cache settings have no public context managers
    from jaxlib.xla_client import execution_stream_id

    with ExitStack() as stack:
        _PROCESS.acquire()
        stack.callback(_PROCESS.release)
        settings = [
            jax.enable_x64(True),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
            jax.default_prng_impl("threefry2x32"),
            jax.threefry_partitionable(True),
            # Asynchronous dispatch runs one stream's programs in sequence, so each thread has its own.
            execution_stream_id(threading.get_native_id()),
        ]
        if _PROCESS.uses_own_cache:
            settings += [
                config.compilation_cache_dir(str(CACHE_DIRECTORY / "compiled")),
                config.compilation_cache_max_size(MAX_CACHE_BYTES),
                config.persistent_cache_min_compile_time_secs(0.0),
            ]
        for setting in settings:
            stack.enter_context(setting)
        _THREAD.depth = getattr(_THREAD, "depth", 0) + 1
        try:
            yield
        finally:
            _THREAD.depth -= 1
