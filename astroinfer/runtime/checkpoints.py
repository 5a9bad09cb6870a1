"""Checkpoints of one long fit.

A fit is deterministic given its seed, so it resumes by replay: the result of each expensive step that was
already completed is looked up by the step's inputs. The result equals that of an uninterrupted fit.
"""

import threading
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copy import deepcopy
from itertools import count, takewhile
from typing import Any

from astroinfer.errors import InputError, OutputError
from astroinfer.runtime.workspace import Workspace, hash_record

INTERVAL_SECONDS = 30.0  # seconds between checkpoints; a shorter fit writes none


class _Journal:
    """The step results of a fit, written to a workspace in segments."""

    def __init__(self, workspace: Workspace, seed: int) -> None:
        self.workspace, self.seed, self.lock = workspace, seed, threading.Lock()
        self.stored_results, self.pending_results, self.segment_count = dict[str, Any](), dict[str, Any](), 0
        for segment in takewhile(bool, (workspace.read_record(str(i)) for i in count())):
            self.stored_results |= segment
            self.segment_count += 1
        self.last_save_time = time.monotonic()

    def add_result(self, key: str, result: Any) -> None:
        with self.lock:
            self.pending_results[key] = result
            if time.monotonic() > self.last_save_time + INTERVAL_SECONDS:
                self.write_segment()

    def write_segment(self) -> None:
        with suppress(InputError):  # a full disk costs only the checkpoint
            self.workspace.initialise(seed=self.seed)
            self.workspace.write_record(str(self.segment_count), self.pending_results)
            self.segment_count += 1
        self.pending_results, self.last_save_time = {}, time.monotonic()


_JOURNAL: ContextVar[_Journal | None] = ContextVar("journal", default=None)


@contextmanager
def enable_checkpoints(workspace: Workspace, seed: int) -> Generator[None]:
    """Checkpoint the steps inside this context to `workspace`, and remove them on success."""
    journal = _Journal(workspace, seed)
    token = _JOURNAL.set(journal)
    try:
        yield
    except KeyboardInterrupt:
        if journal.segment_count and journal.pending_results:
            with journal.lock:
                journal.write_segment()
        raise
    except OutputError as error:
        if error.result.path:  # the run was saved under another name
            workspace.remove()
        raise
    finally:
        _JOURNAL.reset(token)
    workspace.remove()


def run_checkpointed_step[T](function: Callable[..., T], *inputs: Any) -> T:
    """Return ``function(*inputs)``, or its checkpointed result from an interrupted fit.

    Within one fit, the inputs must tell the result: give a random key among them. They and the result are
    arrays and plain values, in tuples and dicts.

    Parameters
    ----------
    function
        The step. It returns arrays and scalars, in tuples and dicts.
    inputs
        Arrays and scalars, in tuples and dicts. Within one fit they must determine the result, so include a
        random key.

    Returns
    -------
    object
        The result of `function`.
    """
    if (journal := _JOURNAL.get()) is None:
        return function(*inputs)
    if (key := hash_record(inputs)) in journal.stored_results:
        return journal.stored_results.pop(key)
    result = function(*inputs)
    journal.add_result(key, deepcopy(result))  # the caller may change it before it is saved
    return result
