"""``astroinfer simulate``."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from astroinfer.api import setup
from astroinfer.errors import InputError
from astroinfer.files import PathLike, check_output, protect_inputs, write_atomically
from astroinfer.inference.simulation import create_template_dataset, simulate_dataset
from astroinfer.model.definition import Problem
from astroinfer.runs.summary import format_text_table
from astroinfer.runtime.scope import numerical_scope
from astroinfer.tables.write import check_table_suffix, write_table

MAX_ROWS = 10_000_000


@dataclass(frozen=True, repr=False, eq=False)
class Simulation:
    """Simulated data, and the parameter values that generated them.

    Attributes
    ----------
    columns
        The table, which `astroinfer.fit` takes, with any true values beside the measurements.
    """

    model: str
    columns: Mapping[str, np.ndarray]
    parameters: Mapping[str, float]
    seed: int
    path: Path | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of the JSON output."""
        row_count, file = len(next(iter(self.columns.values()))), self.path and str(self.path)
        return {
            "model": self.model,
            "n_data": row_count,
            "seed": self.seed,
            "parameters": self.parameters,
            "file": file,
        }

    def __repr__(self) -> str:
        table = format_text_table(
            [["parameter", "value"], *([name, f"{x:.10g}"] for name, x in self.parameters.items())]
        )
        return "{model}: {n_data} simulated data, seed {seed}\n\n".format(**self.to_dict()) + table


@numerical_scope()
@protect_inputs
def simulate(
    model: setup.ModelLike,
    like: Any = None,
    *,
    n: int | None = None,
    error: float | None = None,
    options: Mapping[str, Any] | None = None,
    priors: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    units: Mapping[str, str] | None = None,
    tables: Mapping[str, Any] | None = None,
    config: PathLike | None = None,
    seed: int | None = None,
    output: PathLike | None = None,
    force: bool = False,
    **more_options: Any,
) -> Simulation:
    """Draw parameters from their priors, and then data. A number as a prior fixes a parameter.

    Parameters
    ----------
    model
        A registered name, or the path of a model file.
    like
        Data whose times, errors and other columns are kept, while the measurements are drawn anew.
    n
        The number of rows: by default those of `like`, which are otherwise resampled; without it, 100.
    error
        Every measurement's error: by default those of `like`; without it, 1.
    seed
        The random seed. By default a new one is drawn and recorded.
    output
        A table to write. The other keywords are those of `astroinfer.fit`.
    force
        Whether an existing output may be replaced.

    Returns
    -------
    Simulation
    """
    if n is not None and not (1 <= n <= MAX_ROWS and n == int(n)):
        raise InputError(f"-n is {n}, but must be a whole number from 1 to {MAX_ROWS:,}.")
    if error is not None and not 0 < error < np.inf:
        raise InputError(f"--error is {error}, but must be above zero.")
    if output:
        check_table_suffix(check_output(output, force))
    options = {**(options or {}), **more_options}
    settings = setup.load_settings(
        config, options=options, priors=priors, columns=columns, units=units, tables=tables
    )
    registry, seed = setup.load_registry(model, settings["priors"]), setup.resolve_seed(seed)
    rng, definition = np.random.default_rng(seed), setup.get_model(registry, model)
    if like is None or (isinstance(like, tuple) and not like):
        if settings["tables"]:
            raise InputError("--table needs the main table too. Give it with --like.")
        data = create_template_dataset(definition, int(n or 100), rng)
        problem = Problem(
            definition, data, definition.resolve_options(settings["options"]), settings["priors"]
        )
        problem = setup.prepare_problem(problem)
    else:
        problem = setup.build_problem(registry, model, [like], settings)
    problem = definition.prepare_simulation(problem) if definition.prepare_simulation else problem
    row_count = len(problem.data)
    row_indices = (
        np.sort(rng.integers(row_count, size=int(n))) if n and n != row_count else np.arange(row_count)
    )
    table = {name: column[row_indices] for name, column in problem.data.columns.items()}
    table |= {
        name: np.full(len(row_indices), float(error)) for name in table if error and name.endswith("_error")
    }
    parameters, simulated_columns = simulate_dataset(
        registry, replace(problem, data=replace(problem.data, columns=table)), rng
    )
    table = {name: column for name, column in table.items() if column.ndim == 1}
    if output:
        column_units = {
            role.name + suffix: role.unit for role in definition.roles for suffix in ("", "_error")
        }
        with write_atomically(output, force) as temporary_path:
            write_table(table | simulated_columns, temporary_path, column_units, format_from=Path(output))
    return Simulation(
        definition.name, table | simulated_columns, parameters, seed, Path(output) if output else None
    )
