"""Thread pools. Compiled programs release the GIL, so threads run them in parallel."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context

from astroinfer.runtime.scope import numerical_scope

IN_PARALLEL_TASK = ContextVar("in_parallel_task", default=False)
"""True inside one of several parallel tasks, which then uses only one core."""


def get_core_count() -> int:
    """Return the number of cores that the current task may use."""
    if IN_PARALLEL_TASK.get():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_map[T, U](function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """Apply a function to each item on a thread pool; inside a parallel task, sequentially.

    Parameters
    ----------
    function
        A function of one item.
    items
        The inputs.

    Returns
    -------
    list
        The results, in the order of `items`.
    """
    return list(iterate_thread_map(function, items))


def iterate_thread_map[T, U](function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Yield the results of `thread_map` in order, as they become available."""
    if get_core_count() == 1:
        yield from map(function, items)
        return
    context = copy_context()
    context.run(IN_PARALLEL_TASK.set, True)
    scoped_function = numerical_scope()(function)  # JAX's settings are by thread
    with ThreadPoolExecutor(get_core_count()) as pool:
        yield from pool.map(lambda item: context.copy().run(scoped_function, item), items)
