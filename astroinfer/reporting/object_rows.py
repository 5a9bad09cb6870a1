"""Per-object rows for the tables of a report."""

from typing import NamedTuple

from astroinfer.runs.objects import Objects
from astroinfer.runs.run import Run

_LABEL_COLUMNS = ("id", "group", "source", "row")


class ObjectRow(NamedTuple):
    """One object. `values` has the median, q16 and q84 of each of the run's quantities."""

    label: str
    values: list[dict[str, float]]
    flag: str


def is_pooled_catalogue(run: Run) -> bool:
    """Return whether the run is a catalogue, whose parameters only pool those of its independent objects.

    Parameters
    ----------
    run
        The fitted run.
    """
    if not (run.objects and run.objects.quantities):
        return False
    return len(run.objects.columns["flag"]) > 1 and run.quantities.keys() <= set(run.objects.quantities)


def get_first_rows(objects: Objects, count: int) -> list[ObjectRow]:
    """Return the first objects, labelled by an identifier column or else by row number.

    Parameters
    ----------
    objects
        The run's per-object results.
    count
        Maximum number of objects.
    """
    columns, object_count = objects.columns, len(objects.columns["flag"])
    labels = next((columns[name] for name in _LABEL_COLUMNS if name in columns), range(1, object_count + 1))

    def get_quantiles(name: str, row: int) -> dict[str, float]:
        return {level: float(columns[f"{name}_{level}"][row]) for level in ("q16", "median", "q84")}

    return [
        ObjectRow(
            str(labels[i]), [get_quantiles(name, i) for name in objects.quantities], str(columns["flag"][i])
        )
        for i in range(min(object_count, count))
    ]
