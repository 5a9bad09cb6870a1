"""A check that a run file preserves the run, and is sufficient to rebuild the model."""

import json
import tempfile
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from astroinfer.runs import storage
from astroinfer.testing.trial import CheckFailedError, Trial


def check_round_trip(trial: Trial) -> str:
    """Save and load the run, then compare every field, the re-parsed options and the posterior density."""
    run = trial.run
    for name in ("options", "details"):
        try:
            json.dumps(getattr(run, name))
        except TypeError as error:
            raise CheckFailedError(
                f"the run's {name} must be plain numbers, text, lists and dicts: {error}"
            ) from None
    with tempfile.TemporaryDirectory() as directory:
        loaded = replace(
            storage.load_run(storage.save_run(run, Path(directory, "run.nc")).path or ""), path=run.path
        )
    if location := _find_difference(run, loaded, "run"):
        raise CheckFailedError(f"{location} changes in the run file")
    options = trial.problem.model.resolve_options(loaded.options)
    if location := _find_difference({name: run.options[name] for name in options}, options, "options"):
        raise CheckFailedError(
            f"{location} changes when it is parsed again. An Option's parser must accept its own result"
        )
    if not trial.has_likelihood:
        return "every field comes back"
    rebuilt, points = replace(trial, run=loaded).posterior, trial.points[:8]
    before, after = (item.evaluate(points).log_density for item in (trial.posterior, rebuilt))
    if not np.allclose(before, after, rtol=1e-9, atol=1e-6):
        raise CheckFailedError(
            "the model rebuilt from the file has another density. Its hooks must depend only on the problem"
        )
    return "every field comes back, and rebuilds the same posterior"


def _find_difference(before: Any, after: Any, location: str) -> str:
    """Return the location of the first difference, or "". Tuples and lists compare equal."""
    if is_dataclass(before):
        pairs = [
            (f"{location}.{f.name}", getattr(before, f.name), getattr(after, f.name)) for f in fields(before)
        ]
    elif isinstance(before, dict) and isinstance(after, dict) and before.keys() == after.keys():
        pairs = [(f"{location}[{key!r}]", item, after[key]) for key, item in before.items()]
    elif isinstance(before, list | tuple) and isinstance(after, list | tuple) and len(before) == len(after):
        pairs = [(f"{location}[{i}]", item, after[i]) for i, item in enumerate(before)]
    else:
        is_float = all(np.asarray(item).dtype.kind == "f" for item in (before, after))
        return "" if np.array_equal(before, after, equal_nan=is_float) else location
    return next(filter(None, (_find_difference(old, new, name) for name, old, new in pairs)), "")
