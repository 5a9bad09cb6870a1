"""Reading an update's data with the columns and units that the earlier run's data were read with."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from astroinfer.api import setup
from astroinfer.errors import InputError
from astroinfer.model.definition import Model
from astroinfer.runs.run import Run
from astroinfer.tables.roles import Dataset


def read_update_data(
    run: Run, model: Model, inputs: Sequence[Any], settings: setup.Settings
) -> tuple[Dataset, dict[str, Any]]:
    """Read the new tables of an update. `settings` and the tables' declarations override the run's.

    Parameters
    ----------
    run
        The run to update.
    model
        Its model.
    inputs
        The new tables, or their paths.
    settings
        The tables ``options``, ``priors``, ``columns`` and ``units``.

    Returns
    -------
    data
        The new rows, with a note of what was inherited.
    record
        The entries of the new run's `given` that the next update inherits from.
    """
    unit_history = _merge_units(run.given.get("input_units", {}), run.given.get("units", {}), run.data.units)
    # A role's own unit is left to be assumed, so that the reader still stops at evidence of another.
    model_units = {role.name: role.unit for role in model.roles}
    default_units = {
        role: units[0]
        for role, units in unit_history.items()
        if len(units) == 1
        and role not in settings["units"]
        and _parse_unit(units[0]) != _parse_unit(model_units.get(role.removesuffix("_error"), ""))
    }
    # A column chosen for a role pairs only with the error column that was chosen with it.
    named_roles = {role for name in settings["columns"] for role in (name, f"{name}_error")}
    named_roles |= {role for group in model.alternatives if named_roles & set(group) for role in group}
    run_columns = run.data.inferred_columns | run.given.get("input_columns", run.given.get("columns", {}))
    inherited_columns = {role: name for role, name in run_columns.items() if role not in named_roles}
    notes = []
    while True:
        columns = inherited_columns | settings["columns"]
        try:
            data = setup.read_dataset(model, inputs, settings | {"columns": columns}, default_units)
            break
        except InputError as error:
            missing_roles = [
                r for r, name in inherited_columns.items() if f"Unknown column '{name}'" in str(error)
            ]
            if not missing_roles:
                raise
            name = inherited_columns.pop(missing_roles[0])
            notes.append(
                f"The new data lack the run's column '{name}', so {missing_roles[0]} is matched by name."
            )
    for role, units in unit_history.items():
        if len(units) > 1 and role in data.columns and role not in data.units | settings["units"]:
            raise InputError(
                f"The run's files gave '{role}' in {' and in '.join(units)}, and the new data declare no "
                f"unit. Add --unit {role}=UNIT."
            )
    for role in model.roles:
        if role.per_file and (data.file_labels or run.data.file_labels):
            from astroinfer.tables.file_labels import match_file_labels

            data = match_file_labels(run.data, data, role.name)
    if inherited_columns:
        choices = ", ".join(f"{role}={name}" for role, name in inherited_columns.items())
        notes.append(f"The new data were read with the run's columns: {choices}.")
    record = {
        "input_units": _merge_units(unit_history, settings["units"], data.units),
        "input_columns": {role: str(name) for role, name in (run_columns | settings["columns"]).items()},
    }
    return replace(data, notes=(*data.notes, *notes)), record


def _merge_units(history: dict[str, list[str]], *tables: dict[str, Any]) -> dict[str, list[str]]:
    """Add the units in `tables` to the distinct units of each role in `history`."""
    merged = {role: list(units) for role, units in history.items()}
    for role, unit in (item for table in tables for item in table.items()):
        if _parse_unit(str(unit)) not in map(_parse_unit, merged.setdefault(role, [])):
            merged[role].append(str(unit))
    return merged


def _parse_unit(text: str) -> Any:
    from astropy.units import Unit

    return Unit(text, parse_strict="silent")  # ty: ignore[unknown-argument]
