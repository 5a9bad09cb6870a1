"""Running independent fits on local cores, or on the workers of a Dask cluster."""

import os
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, lru_cache
from importlib.metadata import entry_points, version
from itertools import chain, islice
from typing import Any

import numpy as np

from astroinfer.errors import InputError
from astroinfer.runtime.scope import claim_process, numerical_scope
from astroinfer.runtime.threads import IN_PARALLEL_TASK, get_core_count, iterate_thread_map

_CLIENT: ContextVar[Any] = ContextVar("client", default=None)
_QUEUE_DEPTH = 3  # items queued for each worker: enough to keep it busy, and few enough to bound the memory


class LostResult:
    """The placeholder for an item whose worker died on every attempt, as when memory runs out."""


@contextmanager
def cluster(scheduler: Any) -> Generator[None]:
    """Run batches, campaigns, refits, calibrations and maps on Dask, inside this context.

    Parameters
    ----------
    scheduler
        A scheduler's address, or a Client. None changes nothing.
    """
    with ExitStack() as stack:
        if isinstance(scheduler, str):
            try:
                from distributed import Client
            except ImportError:
                raise InputError("A scheduler needs Dask. Run: pip install distributed") from None
            try:
                scheduler = stack.enter_context(Client(scheduler, timeout=10, set_as_default=False))
            except OSError, ValueError:
                raise InputError(
                    f"No Dask scheduler answers at {scheduler}. Start one, or leave --scheduler out."
                ) from None
        if scheduler is not None:
            stack.callback(_CLIENT.reset, _CLIENT.set(scheduler))
        yield


def seeded_map[T, U](
    function: Callable[[T, np.random.Generator], U],
    items: Sequence[T],
    rng: np.random.Generator,
    report: Callable[[float], None] = lambda fraction: None,
) -> list[U]:
    """Map a function over independent fits that share a model, on threads or on the Dask cluster.

    Each item has its own generator, so the results do not depend on where it runs.

    Parameters
    ----------
    function
        Called as ``function(item, rng)``.
    items
        The inputs.
    rng
        The generator that the items' generators are spawned from.
    report
        Called with the completed fraction after each item.

    Returns
    -------
    list
        The results, in the order of `items`.
    """
    jobs, results = list(enumerate(zip(items, rng.spawn(len(items)), strict=True))), {}

    def run_job(job: tuple) -> U:
        return function(*job[1])

    completed: Iterable[tuple[Any, Any]]
    if _CLIENT.get() and not IN_PARALLEL_TASK.get():
        completed = map_unordered(run_job, jobs)
    else:  # the first job runs alone, and compiles the programs for the others
        completed = zip(
            jobs, chain(map(run_job, jobs[:1]), iterate_thread_map(run_job, jobs[1:])), strict=True
        )
    for job, result in completed:
        if isinstance(result, LostResult):
            raise InputError("The workers died on one of the fits. Give them more memory.")
        results[job[0]] = result
        report(len(results) / len(jobs))
    return [results[i] for i in range(len(jobs))]


def map_unordered[T, U](
    function: Callable[[T], U], items: Iterable[T], workers: int | None = None
) -> Generator[tuple[T, U | LostResult]]:
    """Apply `function` to `items` on the Dask cluster if there is one, or else on local processes.

    Parameters
    ----------
    function
        A function of one item, which cloudpickle can serialise.
    items
        The inputs, which are consumed lazily.
    workers
        The number of local processes; by default one per core.

    Returns
    -------
    generator of tuple
        Each item with its result or a `LostResult`, in order of completion.
    """
    items, client = iter(items), _CLIENT.get()
    first_items = list(islice(items, 2))
    items, workers = chain(first_items, items), workers or get_core_count()
    if not client and (workers == 1 or len(first_items) < 2):
        yield from ((item, function(item)) for item in items)
        return
    import cloudpickle

    job = _get_package_versions(), cloudpickle.dumps(function)
    yield from _map_on_dask(client, job, items) if client else _map_on_processes(workers, job, items)


def _map_on_dask[T](client: Any, job: tuple, items: Iterator[T]) -> Iterator[tuple[T, Any]]:
    from distributed import KilledWorker

    job_future = client.submit(pickle.loads, pickle.dumps(job))  # the scheduler can send it again
    with client.get_executor(pure=False) as pool:
        pending: dict[Future, T] = {}
        try:
            for future in _iterate_completed(
                pool, job_future, items, pending, lambda: sum(client.nthreads().values())
            ):
                is_lost = isinstance(future.exception(), KilledWorker)
                yield pending.pop(future), LostResult() if is_lost else future.result()
        finally:
            pool.shutdown(wait=False)


def _map_on_processes[T](workers: int, job: tuple, items: Iterator[T]) -> Iterator[tuple[T, Any]]:
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(
        workers, env={"OPENBLAS_NUM_THREADS": "1"}, initializer=_initialise_worker, initargs=(os.getpid(),)
    )
    pending: dict[Future, T] = {}
    try:
        for future in _iterate_completed(pool, job, items, pending, lambda: workers):
            result = future.result()
            yield pending.pop(future), result
    except BrokenExecutor:  # a worker died and broke the pool: retry items singly to find the cause
        if len(pending) == 1 and workers == 1:
            yield next(iter(pending.values())), LostResult()
        else:
            for item in pending.values():
                yield from _map_on_processes(1, job, iter([item]))
        yield from _map_on_processes(workers, job, items)
    finally:
        pool.shutdown(kill_workers=True)


def _iterate_completed[T](
    pool: Executor,
    job: Any,
    items: Iterator[T],
    pending: dict[Future, T],
    get_worker_count: Callable[[], int],
) -> Iterator[Future]:
    """Submit items, and yield their futures as they complete. The caller removes each from `pending`."""
    import cloudpickle

    while True:
        for item in islice(items, max(_QUEUE_DEPTH * max(get_worker_count(), 1) - len(pending), 0)):
            # Registered first, so that the item is not lost if the pool has just broken.
            pending[placeholder := Future[Any]()] = item
            pending[pool.submit(_run_on_worker, job, cloudpickle.dumps(item))] = pending.pop(placeholder)
        if not pending:
            return
        yield from wait(pending, timeout=5, return_when=FIRST_COMPLETED).done


@numerical_scope()  # before unpickling, which may create arrays
def _run_on_worker(job: tuple[dict[str, str], bytes], item: bytes) -> Any:
    """Check the worker's package versions, and apply the job's function to a pickled item."""
    client_versions, worker_versions = job[0], _get_package_versions()
    for name in (name for name in client_versions if client_versions[name] != worker_versions.get(name)):
        raise InputError(
            f"A worker has {name} {worker_versions.get(name, 'missing')}, but this machine has "
            f"{client_versions[name]}. Install the same versions everywhere, and restart the workers."
        )
    context = copy_context()
    context.run(IN_PARALLEL_TASK.set, True)
    return context.run(_unpickle_function(job[1]), pickle.loads(item))


@lru_cache(maxsize=2)
def _unpickle_function(function: bytes) -> Callable[[Any], Any]:
    """Unpickle a function once per worker, so that its programs compile once."""
    return pickle.loads(function)


@cache
def _get_package_versions() -> dict[str, str]:
    plugins = {
        entry.dist.name: entry.dist.version for entry in entry_points(group="astroinfer") if entry.dist
    }
    return {"astroinfer": version("astroinfer")} | plugins


def _initialise_worker(parent_pid: int) -> None:
    """Make a local worker ignore SIGINT, which its parent handles, and exit when the parent does."""
    import signal
    import threading
    import time

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(1)
        os._exit(1)

    claim_process()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
