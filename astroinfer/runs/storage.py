"""The run file: NetCDF in ArviZ's layout. docs/run-file.md gives the format.

It is written with h5netcdf alone, because importing xarray and pandas would add a fifth to a short fit.
"""

import io
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np

from astroinfer.errors import InputError
from astroinfer.files import PathLike, write_atomically
from astroinfer.model.names import split_name
from astroinfer.runs.model_check import NOT_RECORDED, ModelCheck
from astroinfer.runs.objects import Objects
from astroinfer.runs.run import Average, ParameterMetadata, Run
from astroinfer.tables.roles import Dataset

FORMAT_VERSION = 1
_JSON_FIELDS = ("model", "options", "sampler", "seed", "ess", "doubt", "log_evidence", "details", "versions")
_DRAW_DIMENSIONS = ("chain", "draw")
_RENAMED_UNITS = {
    "Earth masses": "earthMass"
}  # in files of release 0.1.0, in a form that astropy cannot parse


def save_run(run: Run, path: PathLike, force: bool = False) -> Run:
    """Write a run file atomically.

    Parameters
    ----------
    run
        The run to save.
    path
        The file to write.
    force
        Whether an existing output may be replaced.

    Returns
    -------
    Run
        `run`, with its `path` set.
    """
    record = {name: getattr(run, name) for name in (*_JSON_FIELDS, "notes", "conventions", "sha256", "given")}
    record["quantities"] = {name: asdict(metadata) for name, metadata in run.quantities.items()}
    record["data"] = asdict(replace(run.data, columns={}, arrays={}))
    del record["data"]["arrays"]
    record["arrays"] = {name: array.shape for name, array in run.data.arrays.items()}
    record["model_check"] = asdict(run.model_check)
    tables = {row: table for row, table in (("object", run.objects), ("pixel", run.pixels)) if table}
    for row, table in tables.items():
        record[f"{row}s"] = {"columns": list(table.columns), "units": table.units}
    if run.average:
        record["average"] = {"options": run.average.options, "names": list(run.average.draws)}
    content = io.BytesIO()  # HDF5 crashes if a disk fills up under it
    with h5netcdf.File(content, "w") as file:
        file.attrs["astroinfer_format"] = FORMAT_VERSION
        file.attrs["astroinfer_run"] = json.dumps(record)
        _write_draws(file.create_group("posterior"), run.posterior)
        _write_draws(file.create_group("sample_stats"), run.stats)
        _write_rows(file.create_group("observed_data"), "row", run.data.columns)
        if run.data.arrays:
            _write_arrays(file.create_group("constant_data"), run.data.arrays)
        if run.average:
            _write_draws(file.create_group("model_average"), run.average.draws)
        for row, table in tables.items():
            _write_rows(file.create_group(f"{row}s"), row, table.columns)
            if table.draws:
                _write_rows(file.create_group(f"{row}_draws"), row, table.draws)
    with write_atomically(path, force) as temporary_path:
        temporary_path.write_bytes(content.getbuffer())
    return replace(run, path=Path(path).expanduser())


def load_run(path: PathLike) -> Run:
    """Read the run file at `path`. Raise `InputError` if it is missing, damaged or of a newer format."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give the .nc file that `astroinfer fit` wrote.")
    try:
        with h5py.File(path, "r") as file:
            format_version = int(np.ravel(file.attrs["astroinfer_format"])[0])
            if format_version > FORMAT_VERSION:
                raise InputError(
                    f"{path} has run format {format_version}, from a newer astroinfer. Upgrade to read it."
                )
            return _read_run(file, path)
    except InputError:
        raise
    except OSError, LookupError, ValueError, TypeError, RuntimeError:
        raise InputError(
            f"{path} is not an astroinfer run, or is damaged. Give the .nc file that `astroinfer fit` wrote."
        ) from None


def _read_run(file: h5py.File, path: Path) -> Run:
    record = json.loads(file.attrs["astroinfer_run"])
    data: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in record["data"].items()
    }
    data["columns"] = _read_rows(file["observed_data"], "row")
    data["arrays"] = {
        name: _read_variable(file[f"constant_data/array_{i}"]).reshape(shape)
        for i, (name, shape) in enumerate(record.get("arrays", {}).items())
    }
    posterior, average = _read_draws(file["posterior"]), record.get("average")
    if average:
        draws = _read_draws(file["model_average"])
        average = Average(average["options"], {name: draws[name] for name in average["names"]})
    check = record.get("model_check") or asdict(NOT_RECORDED)
    return Run(
        **{name: record[name] for name in _JSON_FIELDS},
        data=Dataset(**data),
        quantities={
            name: ParameterMetadata(**fields | {"unit": _RENAMED_UNITS.get(fields["unit"], fields["unit"])})
            for name, fields in record["quantities"].items()
        },
        posterior={name: posterior[name] for name in record["quantities"]},
        stats=_read_draws(file["sample_stats"]),
        notes=tuple(record["notes"]),
        conventions=tuple(record["conventions"]),
        path=path,
        objects=_read_objects(file, record, "object"),
        pixels=_read_objects(file, record, "pixel"),
        average=average,
        sha256=record.get("sha256", ""),
        given=record.get("given", {}),
        model_check=ModelCheck(check["passed"], tuple(check["failures"]), check["reason"]),
    )


def _read_objects(file: h5py.File, record: Mapping[str, Any], row: str) -> Objects | None:
    """Read the table whose dimension is `row`, with its draws; None if the run has none."""
    if not (layout := record.get(f"{row}s")):
        return None
    columns = _read_rows(file[f"{row}s"], row)
    draws = _read_rows(file[f"{row}_draws"], row) if f"{row}_draws" in file else {}
    return Objects({name: columns[name] for name in layout["columns"]}, draws, layout["units"])


def _write_rows(group: Any, dimension: str, columns: Mapping[str, np.ndarray]) -> None:
    """Write table columns along `dimension`. A second axis holds a sample for each row."""
    for name, column in columns.items():
        dimensions = (dimension, "sample")[: column.ndim]
        for axis, length in zip(dimensions, column.shape, strict=True):
            if axis not in group.dimensions:
                group.dimensions[axis] = length
        _write_variable(group, name, dimensions, column)


def _write_arrays(group: Any, arrays: Mapping[str, np.ndarray]) -> None:
    """Write `arrays` flattened and numbered. Their names, which may be any text, are in the record."""
    for i, array in enumerate(arrays.values()):
        if (dimension := f"element_{array.size}") not in group.dimensions:
            group.dimensions[dimension] = array.size
        _write_variable(group, f"array_{i}", (dimension,), array.ravel())


def _read_rows(group: h5py.Group, dimension: str) -> dict[str, np.ndarray]:
    return {
        name: _read_variable(column) for name, column in group.items() if name not in (dimension, "sample")
    }


def _write_draws(group: Any, draws: Mapping[str, np.ndarray]) -> None:
    """Write draws. Indexed elements share a variable, whose coordinate has their labels (any text)."""
    for name, length in zip(_DRAW_DIMENSIONS, next(iter(draws.values())).shape, strict=True):
        _write_coordinate(group, name, np.arange(length))
    vectors: dict[str, dict[str, np.ndarray]] = {}
    for name, values in draws.items():
        base, index = split_name(name)
        if index is None:
            _write_variable(group, name, _DRAW_DIMENSIONS, values)
        else:
            vectors.setdefault(base, {})[index] = values
    for base, elements in vectors.items():
        _write_coordinate(group, f"{base}_index", np.array(list(elements)))
        _write_variable(
            group, base, (*_DRAW_DIMENSIONS, f"{base}_index"), np.stack(list(elements.values()), axis=-1)
        )


def _read_draws(group: h5py.Group) -> dict[str, np.ndarray]:
    draws = {}
    for name, variable in group.items():
        if variable.ndim == 2:
            draws[name] = _read_variable(variable)
        elif variable.ndim == 3:
            elements = zip(
                _read_variable(group[f"{name}_index"]),
                np.moveaxis(_read_variable(variable), -1, 0),
                strict=True,
            )
            draws |= {f"{name}[{index}]": values for index, values in elements}
    return draws


def _write_coordinate(group: Any, name: str, values: np.ndarray) -> None:
    group.dimensions[name] = len(values)
    _write_variable(group, name, (name,), values)


def _write_variable(group: Any, name: str, dimensions: tuple[str, ...], values: np.ndarray) -> None:
    if values.dtype.kind in "UO":
        group.create_variable(name, dimensions, h5py.string_dtype(), data=values.astype(object))
    elif values.dtype.kind == "b":  # NetCDF has no booleans; this is how xarray marks them
        group.create_variable(name, dimensions, data=values.astype("i1")).attrs["dtype"] = "bool"
    else:
        group.create_variable(name, dimensions, data=values, fletcher32=True)


def _read_variable(variable: h5py.Dataset) -> np.ndarray:
    if h5py.check_string_dtype(variable.dtype):
        return variable.asstr()[...].astype(str)
    return variable[...].astype(bool) if "dtype" in variable.attrs else variable[...]
